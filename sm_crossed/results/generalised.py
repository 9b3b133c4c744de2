"""The results of a generalised model."""

from typing import Any, NoReturn

import numpy as np
import pandas as pd

from ..adapter.likelihood import WithoutRowScores
from ..inference.refitting import Seed, seeds_for
from ..kinds.generalised.fit import GeneralisedFit
from ..kinds.generalised.overdispersion import overdispersion
from ..support.types import Floats
from .common import CommonMethods
from .inherited import InheritedMembers


class CrossedGLMResults(CommonMethods, WithoutRowScores, InheritedMembers):
    """A fitted generalised mixed model. `model.fit()` returns it inside statsmodels' wrapper, which labels its arrays.

    Random effects and their SDs are on the scale of the link, and tests are z and χ².
    """

    _fit: GeneralisedFit

    @property
    def nagq(self) -> int:
        """The number of quadrature points a dimension that the fit used: 1 is Laplace's approximation."""
        return self._fit.nagq

    @property
    def resid_pearson(self) -> pd.Series:
        """Each row's residual over its SD, given the modes. As in a GLM, a constant dispersion is left out of that."""
        fit = self._fit
        return self._by_row(
            fit.pearson_residuals * np.sqrt(fit.family.scale(fit.prepared.rows, fit.response_model.own))
        )

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed root of each row's deviance, given the modes."""
        return self._by_row(self._fit.deviance_residuals)

    def resid_quantile(self, seed: Seed = None) -> pd.Series:
        """Quantile residuals, which are standard normal under the model.

        Parameters
        ----------
        seed : int or numpy.random.Generator, optional
            For the randomisation that a discrete response needs.

        Examples
        --------
        >>> fit.resid_quantile(seed=1).groupby(data.condition).std()
        """
        return self._by_row(self._fit.quantile_residuals(np.random.default_rng(seeds_for(1, seed)[0])))

    def overdispersion(self) -> pd.DataFrame:
        """Whether the response varies as much as the family says, and has as many zeros.

        Returns
        -------
        DataFrame
            `observed, expected, ratio, p`, with two-sided tests. The row `dispersion` is for the sum of squared
            Pearson residuals, and `zeros` for their count. A test that has no meaning for the family is NaN.

        Examples
        --------
        >>> fit.overdispersion().loc["dispersion", ["ratio", "p"]]
        """
        return overdispersion(self._fit)

    def profile_re(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("profile_re is for linear models. Use confint().")

    def _by_row(self, values: Floats) -> Any:
        return pd.Series(values, self._fit.design.index)
