"""The results of a linear model, which are statsmodels' `MixedLMResults`, and those of a generalised one."""

from typing import Any, Literal, NoReturn

import numpy as np
import pandas as pd
from statsmodels.regression.mixed_linear_model import MixedLMParams, MixedLMResults

from ..inference.tests.ratios import nominal_ratios
from ..kinds.generalised.fit import GeneralisedFit
from ..kinds.generalised.overdispersion import overdispersion
from ..kinds.linear.fit import LinearFit
from ..support import CrossedError, Floats
from .common import CommonMethods
from .inherited import InheritedMembers


class CrossedLMResults(CommonMethods, InheritedMembers, MixedLMResults):
    """A fitted linear mixed model. `model.fit()` returns it inside statsmodels' wrapper, which labels its arrays."""

    cov_pen = None
    freepat: Any = property(lambda self: self._options.get("free"))
    use_sqrt: Any = property(lambda self: self._model.use_sqrt)
    k_re: Any = property(lambda self: self._model.k_re)
    k_re2: Any = property(lambda self: self._model.k_re2)
    k_vc: Any = property(lambda self: self._model.k_vc)
    cov_re_unscaled: Any = property(lambda self: self.cov_re / self.scale)

    @property
    def params_object(self) -> MixedLMParams:
        return MixedLMParams.from_components(self.fe_params, self.cov_re_unscaled, vcomp=self.vcomp / self.scale)

    @property
    def hessv(self) -> Floats:
        return self.model.hessian(self.params_object)[0]

    @property
    def resid_pearson(self) -> pd.Series:
        """Each residual over its SD, as in nlme. Without `residual` or `dispersion`, σ is left out, as in lme4."""
        sigma = np.sqrt(self.scale) if isinstance(self._fit, LinearFit) else 1.0
        return self._by_row(sigma * self._fit.pearson_residuals)

    resid_deviance = resid_pearson

    def overdispersion(self) -> NoReturn:
        raise NotImplementedError("A linear model estimates its dispersion. Check it with plot_diagnostics().")

    def profile_re(
        self,
        re_ix: Any,
        vtype: str,
        num_low: int = 5,
        dist_low: float = 1.0,
        num_high: int = 5,
        dist_high: float = 1.0,
        **fit_kwargs: Any,
    ) -> Floats:
        """Rows of a variance and its profile log likelihood, on statsmodels' grid. `confint()` gives the interval.

        Parameters
        ----------
        re_ix, vtype, num_low, dist_low, num_high, dist_high
            As in statsmodels.

        Examples
        --------
        >>> fit.profile_re(0, "re", dist_low=0.01, dist_high=0.01)
        """
        if not isinstance(self._fit, LinearFit):
            raise NotImplementedError("profile_re is for independent residuals with one variance. Use confint().")
        parts = self._fit.recipe.random_terms
        choices: dict[Any, tuple[int, int]]
        if vtype == "vc":
            choices = {parts[position].component: (position, 0) for position in self._layout.in_vcomp}
        else:
            in_cov_re = self._layout.in_cov_re
            choices = dict(enumerate((p, row) for p in in_cov_re for row in range(len(parts[p].names))))
        if vtype not in ("re", "vc") or re_ix not in choices:
            raise CrossedError(f"vtype must be 're' or 'vc', and re_ix one of {list(choices)}.")
        position, row = choices[re_ix]
        variance = self._fit.covariances[position][row, row]
        if dist_low >= variance:
            raise CrossedError(
                f"dist_low is too large: the variance is {variance:g}. Try a smaller value, or confint()."
            )
        steps = np.append(np.linspace(-dist_low, 0, num_low + 1), np.linspace(0, dist_high, num_high + 1)[1:])
        return self._fit.profile_at_ratios(position, row, (variance + steps) / self.scale)


class CrossedGLMResults(CommonMethods, InheritedMembers):
    """A fitted generalised mixed model. `model.fit()` returns it inside statsmodels' wrapper, which labels its arrays.

    Random effects and their SDs are on the scale of the link.
    """

    _fit: GeneralisedFit

    @property
    def nagq(self) -> int | Literal["ep"]:
        """Its integration: 1 for Laplace's, a number of quadrature points, or "ep" for expectation propagation."""
        return self._fit.nagq

    @property
    def resid_pearson(self) -> pd.Series:
        """Each row's residual over its SD, given the modes. As in a GLM, a constant dispersion is left out of that."""
        fit = self._fit
        is_random = "dispersion" in fit.recipe.random_predictors
        scale = 1 if is_random else fit.family.scale(fit.prepared.rows, fit.response_model.own)
        return self._by_row(fit.pearson_residuals * np.sqrt(scale))

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed root of each row's deviance, given the modes."""
        return self._by_row(self._fit.deviance_residuals)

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

    def nominal_test(self) -> pd.DataFrame:
        """Test an ordinal model's proportional odds: whether each predictor moves all the thresholds alike.

        Returns
        -------
        DataFrame
            `chisq, df, p`: the likelihood ratio for making each term `nominal`. Interactions, and the terms within
            them, are left out.

        Examples
        --------
        >>> fit.nominal_test().p
        """
        return nominal_ratios(self._fit)

    def profile_re(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("profile_re is for linear models. Use confint().")
