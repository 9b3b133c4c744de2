"""`smc.anova`, `smc.compare` and `smc.table`, which take several fits."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from ..fit.fitted import Fitted
from ..inference.coefficients import check_alpha
from ..inference.resampling.bootstrap import Seed, bootstrap_p, seeds_for
from ..inference.tests import ratios
from ..report.model_table import ModelTable, model_table
from ..support.choices import Criterion
from ..support.errors import CrossedError
from .base import fit_inside
from .pooled import PooledResults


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
