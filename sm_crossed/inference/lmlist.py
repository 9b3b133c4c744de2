"""One least-squares regression for each group."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..design.build import Design, build_design
from ..design.parts import grouping_of
from ..design.source import caller_names, source_of
from ..formula import term_name
from ..formula.parser import parse_grouped
from ..support.arrays import Floats, Indices
from ..support.display import Displayed
from ..support.errors import FormulaError, IdentifiabilityWarning, warn
from ..support.record import record
from .contrasts import check_alpha, critical_t, two_sided_p
from .regressions import by_group

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@record
class LmList(Displayed):
    """`params` and `bse` have a row a group, with NaN for what a group's rows cannot estimate.

    Each group's standard errors use its own residual variance, `scale`.
    """

    params: pd.DataFrame
    bse: pd.DataFrame
    scale: pd.Series
    design: Design
    codes: Indices
    fitted: Floats

    def t_test(self, alpha: float = 0.05) -> pd.DataFrame:
        """For each coefficient, a one-sample t test of its mean across the groups."""
        check_alpha(alpha)
        estimate, se, df = self.params.mean(), self.params.sem(), self.params.count() - 1
        t, half = estimate / se, critical_t(df, alpha) * se
        columns = {"estimate": estimate, "se": se, "df": df, "t": t, "p": two_sided_p(t, df)}
        return pd.DataFrame({**columns, "lower": estimate - half, "upper": estimate + half})

    def plot(self, x: str | None = None, *, levels: Any = None) -> "Figure":
        """A panel a group, with its rows, its own line and the pooled one. `x` chooses the predictor."""
        from ..report.panels import plot_panels

        return plot_panels(self.design, self.codes, self.params.index, {"own regression": self.fitted}, x, levels)

    def sections(self) -> list[str | pd.DataFrame]:
        return [f"{self.design.recipe.formula}, for each {self.params.index.name}", self.params]


def lmlist(formula: str, data: Any, *, subset: Any = None, weights: Any = None, eval_env: Any = 0) -> LmList:
    """Fit `y ~ x | group`: the regression of y on x within each group."""
    plain, group = parse_grouped(formula)
    source = source_of(str(plain), data, caller_names(eval_env), {"weights": weights}, subset=subset)
    design = build_design(replace(source, patsy_meanings=False), beside=group)
    if not design.fixed.shape[1]:
        raise FormulaError("The regression has no columns.")
    grouping, column = grouping_of(design.rows, group, term_name(group))
    codes, labels = column[:, 0], grouping.labels.rename(grouping.name)
    estimates, errors, scale, fitted = by_group(design.fixed, design.net_response, codes, design.weights)
    if lost := np.isnan(estimates).any(axis=1).sum():
        warn(
            f"{lost:,} of {len(labels):,} groups have too few distinct rows for some coefficients, which are NaN.",
            IdentifiabilityWarning,
        )
    params, bse = (pd.DataFrame(values, labels, design.recipe.names) for values in (estimates, errors))
    return LmList(params, bse, pd.Series(scale, labels, name="scale"), design, codes, fitted)
