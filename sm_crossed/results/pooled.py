"""`smc.pool`, and what it returns."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from ..inference.coefficients import part_table
from ..inference.means.marginal_means import Names
from ..inference.pooling import PooledFit, check_poolable
from ..inference.tests.f_tests import term_table, type_named
from ..measures.effects import covariance_table
from ..report.summary import Summary, summarise_pooled
from ..support.choices import Ddf, PartName
from ..support.display import noted
from ..support.errors import CrossedError
from .base import fit_inside
from .means import MeansMethods


def pool(fits: Iterable[Any]) -> "PooledResults":
    """Combine the fits of one model to several imputed tables, by Rubin's rules.

    Parameters
    ----------
    fits : list of results
        Two or more, of any one kind. The tables may come from `fit.impute`, or from any other tool. Fits whose
        coefficients would mean different things are refused.

    Examples
    --------
    >>> pooled = smc.pool([fit.update(data=table) for table in fit.impute(50, seed=1)])
    >>> pooled.emmeans("arm", by="visit").pairs()
    """
    fits = list(fits) if isinstance(fits, Iterable) else []
    if len(fits) < 2:
        raise CrossedError("smc.pool takes a list of at least two fits, one for each imputed table.")
    check_poolable([fit_inside(results) for results in fits])
    if len(methods := {results.ddf for results in fits}) > 1:
        raise CrossedError(f"The fits differ in their ddf: {sorted(methods)}. Fit them all with one.")
    return PooledResults(fits)


class PooledResults(MeansMethods):
    """What `smc.pool` returns. Its tests have Barnard and Rubin's df, which start from each fit's own.

    Its marginal means are each fit's own, pooled. They hold an imputed covariate at its mean over all the tables.

    Attributes
    ----------
    fits : list of results
        The fits that were pooled.
    """

    ddf = "rubin"

    def __init__(self, fits: list[Any]) -> None:
        self.fits = fits

    def __reduce__(self) -> tuple[Any, ...]:
        return pool, (self.fits,)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    @cached_property
    def _fit(self) -> PooledFit:
        return PooledFit([*map(fit_inside, self.fits)], [results.ddf for results in self.fits])

    def _with(self, ddf: str | None) -> PooledFit:
        return self._fit if ddf is None else PooledFit(self._fit.fits, [fit._method(ddf) for fit in self.fits])

    def summary(self, alpha: float = 0.05) -> Summary:
        """The pooled coefficients and the mean variances, with `.as_text()`, `.as_html()` and `.as_latex()`.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> print(pooled.summary())
        """
        fit = self._fit
        notes = ["The df are Barnard and Rubin's. FMI is the fraction of missing information. Variances are means."]
        notes += dict.fromkeys(note.message for one in fit.fits for note in one.notes)
        if fit.recipe.smooths:
            notes.append("The smooths are not shown. For a pooled curve, use emmeans() with at=.")
        if singular := sum(one.is_singular() for one in fit.fits):
            notes.append(f"{singular} of the {len(fit.fits)} fits are singular.")
        return summarise_pooled(fit, alpha, self.coef_table().fmi, notes)

    def coef_table(
        self, ddf: Ddf | None = None, alpha: float = 0.05, *, part: str = "mean", exponentiate: bool = False
    ) -> pd.DataFrame:
        """`estimate, se, df, t, p, lower, upper` and `fmi`, the fraction of missing information.

        Parameters
        ----------
        ddf : str, optional
            The method for each fit's own errors and df, by default the fits'.
        alpha, part, exponentiate
            As for a single fit.

        Examples
        --------
        >>> pooled.coef_table().fmi.max()
        """
        fit = self._with(ddf)
        table = part_table(fit, part, self.ddf, alpha, exponentiate)
        parts = np.array(["mean"] * len(fit.fixed_effects) + [one.part for one in fit.other_coefficients])
        return table.assign(fmi=fit.rubin.missing_information(fit.uncertainty().transform[parts == part]))

    def varcorr(self) -> pd.DataFrame:
        """The means of the fits' variances and covariances, with the SDs and correlations of those.

        Examples
        --------
        >>> pooled.varcorr()
        """
        return covariance_table(self._fit.recipe, self._fit.covariances, self._fit.residual_row)

    def anova(
        self, type: Literal[1, 2, 3, "I", "II", "III"] = 3, ddf: Ddf | None = None, *, part: PartName = "mean"
    ) -> pd.DataFrame:
        """Tests of the fixed terms by the statistic D1, a row a term: `num_df, den_df, F, p`.

        Parameters
        ----------
        type, ddf, part
            As for a single fit.

        Examples
        --------
        >>> pooled.anova()
        """
        fit = self._with(ddf)
        table = term_table(fit, type_named(type), self.ddf, part)
        fit.check_hypotheses(type_named(type), part)
        return noted(table.drop(columns="chisq", errors="ignore"), table.attrs["notes"])

    def _means(self, factors: Names, by: Names, at: Any, ddf: Ddf | None, alpha: float, **options: Any) -> Any:
        return self._fit.means(lambda at: [fit._means(factors, by, at, ddf, alpha, **options) for fit in self.fits], at)
