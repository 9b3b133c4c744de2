"""One least-squares regression for each group."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..design.build import build_design
from ..design.source import caller_names, source_of
from ..design.terms.groupings import grouping_of
from ..formula import term_name
from ..formula.parser import parse_grouped
from ..inference.coefficients import check_alpha, t_table
from ..inference.regressions import by_group
from ..support.display import Displayed
from ..support.errors import FormulaError, IdentifiabilityWarning, warn
from ..support.types import Indices, record
from .figures import plot_panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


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

    def plot(self, x: str | None = None, *, levels: Any = None, ax: "Axes | None" = None) -> "Figure":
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
    lost = np.isnan(estimates).any(axis=1).sum()
    if lost:
        warn(
            f"{lost:,} of {len(labels):,} groups have too few distinct rows for some coefficients, which are NaN.",
            IdentifiabilityWarning,
        )
    params, bse = (pd.DataFrame(values, labels, design.recipe.names) for values in (estimates, errors))
    return LmList(params, bse, pd.Series(scale, labels, name="scale"), design, codes)
