"""`smc.anova`, `smc.compare`, `smc.table` and `smc.pool`, which take several fits."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd

from ..fit.fitted import Fitted
from ..inference.coefficients import check_alpha, part_table
from ..inference.means.marginal_means import Names
from ..inference.pooling import PooledFit, check_poolable
from ..inference.resampling import Seed, bootstrap_p, seeds_for
from ..inference.tests import ratios
from ..inference.tests.f_tests import term_table, type_named
from ..measures.effects import covariance_table
from ..report.model_table import ModelTable, model_table
from ..report.summary import Summary, summarise_pooled
from ..support import CrossedError, noted
from ..support.choices import Criterion, Ddf, PartName
from .base import fit_inside
from .means import MeansMethods


def table(
    *fits: Any,
    labels: Sequence[str] | Mapping[str, str] | None = None,
    names: Sequence[str] | None = None,
    alpha: float = 0.05,
    exponentiate: bool = False,
    digits: int = 2,
) -> ModelTable:
    """Models side by side: estimates, intervals and p, variances in the data's units, counts and R².

    Parameters
    ----------
    *fits : results
        One or more fits, pooled or of any kinds, or one dict of them by name.
    labels : list or dict, optional
        A list names the models. A dict renames predictors, coefficients, grouping factors or whole rows.
    names : list, optional
        Names the models, where `labels` is a dict.
    alpha : float
        0.05 gives 95% intervals.
    exponentiate : bool
        Show the fixed effects as odds or rate ratios, as `coef_table` does. Beside a model with a link or a `log(y)`
        response, one with neither is left as it is.
    digits : int
        The least number of decimals. A small number gets more.

    Returns
    -------
    ModelTable
        It prints as text, and has `.as_html()`, `.as_latex()`, `.as_markdown()` and `.frame`.

    Examples
    --------
    >>> print(smc.table(null, full, labels=["Null", "Full"]))
    >>> smc.table(full, labels={"so": "Object relative"}).as_latex()
    """
    if len(fits) == 1 and isinstance(fits[0], Mapping):
        names = list(fits[0]) if names is None else names
        fits = tuple(fits[0].values())
    if not fits:
        raise CrossedError("smc.table needs at least one fit.")
    check_alpha(alpha)
    renamed = {key: str(text) for key, text in labels.items()} if isinstance(labels, Mapping) else {}
    if labels is not None and not isinstance(labels, Mapping):
        names = labels
    if names is None:
        names = [f"Model {number}" for number in range(1, len(fits) + 1)]
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(set(names)) != len(fits) or len(names) != len(fits):
        raise CrossedError(f"The {len(fits)} fits need as many different names, not {names}.")
    inside = [results._fit if isinstance(results, PooledResults) else fit_inside(results) for results in fits]
    methods = [results.ddf for results in fits]
    return model_table(dict(zip(names, inside, strict=True)), methods, alpha, exponentiate, renamed, digits)


def anova(*fits: Any, bootstrap: int = 0, seed: Seed = None, n_jobs: int | None = 1) -> pd.DataFrame:
    """Likelihood-ratio tests between nested fits, from the smallest.

    REML fits are refitted by ML, as in lme4, and generalised ones by one integration.

    Parameters
    ----------
    *fits : results
        Two or more fits to the same rows, or one dict of them by name.
    bootstrap : int
        With so many replicates, `p_bootstrap` refers each statistic to simulations from the smaller model.
    seed, n_jobs
        As in `parametric_bootstrap`.

    Returns
    -------
    DataFrame
        `npar, aic, bic, loglik, deviance, chisq, df, p`, with rows named as in the dict, or by their places.

    Examples
    --------
    >>> smc.anova(fit.update(". ~ . - so"), fit)
    """
    ordered = ratios.on_one_criterion(_named(fits))
    table = ratios.compare(ordered)
    if bootstrap:
        tests = [bootstrap_p(*pair, seeds_for(bootstrap, seed), n_jobs) for pair in pairwise(ordered.values())]
        table[["p_bootstrap", "failed"]] = [(np.nan, 0), *tests]
    return table


def compare(*fits: Any, criterion: Criterion = "aic") -> pd.DataFrame:
    """Rank candidate models, nested or not, by their information criteria.

    As in `smc.anova`, REML fits are refitted by ML, and generalised ones with a common integration.

    Parameters
    ----------
    *fits : dict or results
        One dict of fits to the same rows by name, or two or more fits.
    criterion : {"aic", "aicc", "bic"}
        The one that gives the order, the differences and the weights. AICc and BIC count the rows.

    Returns
    -------
    DataFrame
        `npar, loglik, aic, aicc, bic, delta, weight`, from the best model.

    Examples
    --------
    >>> smc.compare({"additive": additive, "interaction": full}, criterion="aicc")
    """
    return ratios.ranking(ratios.on_one_criterion(_named(fits)), criterion)


def _named(fits: Sequence[Any]) -> dict[str, Fitted]:
    if len(fits) == 1 and isinstance(fits[0], Mapping):
        return {name: fit_inside(fit) for name, fit in fits[0].items()}
    return {f"fit{place}": fit_inside(fit) for place, fit in enumerate(fits)}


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


pool.__module__ = "sm_crossed"  # A pickle of pooled results names it, and must outlive a move.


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
