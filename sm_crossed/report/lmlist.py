"""One least-squares regression for each group."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..design import Design, build_design, caller_names, source_of
from ..design.terms.groupings import grouping_of
from ..formula import term_name
from ..formula.parser import parse_grouped
from ..inference.coefficients import check_alpha, t_table
from ..support import Displayed, Floats, FormulaError, IdentifiabilityWarning, Indices, Mask, record, warn
from .figures import Axes, Figure, plot_panels


@record
class LmList(Displayed):
    """What `smc.lmlist` returns. `params` and `bse` have a row a group, with NaN for what its rows cannot estimate.

    Each group's standard errors use its own residual variance, `scale`.
    """

    params: pd.DataFrame
    bse: pd.DataFrame
    scale: pd.Series
    design: Design
    codes: Indices

    def t_test(self, alpha: float = 0.05) -> pd.DataFrame:
        """For each coefficient, a one-sample t test of its mean across the groups.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> smc.lmlist("logrt ~ so | subject", data).t_test()
        """
        check_alpha(alpha)
        df = self.params.count() - 1
        return t_table(self.params.mean(), self.params.sem(), df, df.index, alpha).assign(df=df)

    def plot(self, x: str | None = None, *, levels: Any = None, ax: Axes | None = None) -> Figure:
        """A panel a group, with its rows, its own line and the pooled one.

        Parameters
        ----------
        x, levels, ax
            As for a fit's `plot_groups`.

        Examples
        --------
        >>> smc.lmlist("logrt ~ so | subject", data).plot()
        """
        lines = {"own regression": self.design.response}
        return plot_panels(self.design, self.codes, self.params.index, lines, x, levels, ax)

    def sections(self) -> list[str | pd.DataFrame]:
        return [f"{self.design.recipe.formula}, for each {self.params.index.name}", self.params]


def lmlist(formula: str, data: Any, *, subset: Any = None, weights: Any = None, eval_env: Any = 0) -> LmList:
    """Fit `y ~ x | group`: the regression of y on x within each group.

    Parameters
    ----------
    formula : str
        The regression, a bar, and the grouping factor.
    data, subset, weights, eval_env
        As for `mixedlm`.

    Examples
    --------
    >>> smc.lmlist("logrt ~ so | subject", smc.datasets.reading_times()).params
    """
    plain, group = parse_grouped(formula)
    source = source_of(str(plain), data, caller_names(eval_env), {"weights": weights}, subset=subset)
    design = build_design(replace(source, patsy_meanings=False), beside=group)
    if not design.fixed.shape[1]:
        raise FormulaError("The regression has no columns.")
    grouping, column = grouping_of(design.rows, group, term_name(group))
    codes = column[:, 0]
    labels = grouping.labels.rename(grouping.name)
    estimates, errors, scale = by_group(design.fixed, design.net_response, codes, design.weights)
    if lost := np.isnan(estimates).any(axis=1).sum():
        warn(
            f"{lost:,} of {len(labels):,} groups have too few distinct rows for some coefficients, which are NaN.",
            IdentifiabilityWarning,
        )
    params, bse = (pd.DataFrame(values, labels, design.recipe.names) for values in (estimates, errors))
    return LmList(params, bse, pd.Series(scale, labels, name="scale"), design, codes)


# A column is redundant in a group when the earlier ones leave less than this share of its squared length.
REDUNDANT_SQUARE = 1e-11


def by_group(fixed: Floats, response: Floats, codes: Indices, weights: Floats | None) -> tuple[Floats, Floats, Floats]:
    """Each group's estimates, their errors (both groups × columns), and its residual variance."""
    (rows, width), groups = fixed.shape, codes.max() + 1
    sums = sparse.csc_array((np.ones(rows) if weights is None else weights, codes, np.arange(rows + 1)), (groups, rows))
    columns, uncentre = np.column_stack([fixed, response]), np.tile(np.eye(width, width + 1), (groups, 1, 1))
    if (fixed[:, 0] == 1).all():
        totals = sums @ columns
        means = totals[:, 1:] / totals[:, :1]
        columns[:, 1:] -= means[codes]
        uncentre[:, 0, 1:] = -means
    gram = np.stack([sums @ (columns * column[:, None]) for column in columns.T], axis=1)
    floors = REDUNDANT_SQUARE * np.einsum("gii->gi", gram)[:, :-1] + 1e-26 * (sums @ fixed**2)
    inverse, kept = _inverse_of_independent(gram[:, :-1, :-1], floors)
    centred = (inverse @ gram[:, :-1, -1:])[..., 0]
    degrees = np.bincount(codes) - kept.sum(axis=1)
    residuals = columns[:, -1] - np.vecdot(columns[:, :-1], centred[codes])
    scale = sums @ residuals**2 / np.where(degrees > 0, degrees, np.nan)
    to_data = uncentre[..., :-1]
    estimates = (to_data @ centred[..., None])[..., 0] - uncentre[..., -1]
    errors = np.sqrt(np.vecdot(to_data @ inverse, to_data) * scale[:, None])
    # A coefficient that would move with a dropped one is not determined either.
    open_directions = to_data @ (np.eye(width) - inverse @ gram[:, :-1, :-1]) * ~kept[:, None]
    sizes = np.sqrt((fixed**2).mean(axis=0))
    known = (abs(open_directions) * sizes[:, None] < 1e-7 * sizes).all(axis=2)
    return np.where(known, estimates, np.nan), np.where(known, errors, np.nan), scale


def _inverse_of_independent(gram: Floats, floors: Floats) -> tuple[Floats, Mask]:
    """Border each inverse with one column at a time, passing over those that the earlier ones explain."""
    inverse, kept = np.zeros(gram.shape), np.empty(floors.shape, dtype=bool)
    for column in range(gram.shape[1]):
        direction = -(inverse @ gram[:, column, :, None])[..., 0]
        direction[:, column] = 1
        pivot = np.vecdot(direction, gram[:, column])
        kept[:, column] = pivot > floors[:, column]
        inverse += direction[:, None] * direction[..., None] / np.where(kept[:, column], pivot, np.inf)[:, None, None]
    return inverse, kept
