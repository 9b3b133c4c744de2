"""Estimated marginal means: predictions on a grid of the predictors, averaged with equal weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..fit.fitted import Fit
from ..support.arrays import Floats
from ..support.display import Displayed
from ..support.errors import CrossedError
from ..support.record import record
from .cases import estimable_rows
from .contrasts import Contrasts, contrasts_of
from .multiplicity import adjusted
from .reference_grid import averaged_rows, grid_index, reference_values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# For each transformation of the response: its inverse, and the inverse's derivative.
INVERSES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "log": (np.exp, np.exp),
    "log2": (np.exp2, lambda x: np.log(2) * np.exp2(x)),
    "log10": (lambda x: 10**x, lambda x: np.log(10) * 10**x),
    "log1p": (np.expm1, np.exp),
    "sqrt": (lambda x: np.maximum(x, 0) ** 2, lambda x: 2 * np.maximum(x, 0)),
}


@record
class MarginalMeans(Displayed):
    """Means for each combination of `factors`, within each combination of `by`."""

    fit: Fit
    contrasts: Contrasts
    rows: Floats
    offset: Floats
    index: pd.Index
    factors: list[str]
    by: list[str]
    alpha: float
    transformation: str | None = None

    @property
    def table(self) -> pd.DataFrame:
        """`estimate, se, df, lower, upper`, a row a mean."""
        table = self._tested(np.eye(len(self.rows)), self.index).drop(columns=["t", "p"])
        return self._transformed(table) if self.transformation else table

    @property
    def response_name(self) -> str:
        columns = self.fit.recipe.variables[self.fit.recipe.formula.response].expression.columns
        name = self.fit.recipe.response_name
        return (
            name
            if not self.transformation
            else columns[0]
            if _transformation_of(self.fit)
            else f"{name}, back-transformed"
        )

    def back_transform(self, transformation: str | None = None) -> "MarginalMeans":
        """The means on the scale of the untransformed response; for a logarithm, geometric means.

        A response such as `log(rt)` is recognised. For a column that holds logarithms already, pass "log".
        """
        recognised = _transformation_of(self.fit)
        if recognised and transformation not in (None, recognised):
            raise CrossedError(
                f"The response is {self.fit.recipe.response_name}, whose transformation is {recognised!r}."
            )
        transformation = transformation or recognised
        if transformation not in INVERSES:
            name = self.fit.recipe.response_name
            raise CrossedError(
                f"Say how {name} was transformed, as in back_transform('log'). Known are {list(INVERSES)}."
            )
        return replace(self, transformation=transformation)

    def pairs(self, adjust: str = "tukey", *, ratios: bool = False) -> pd.DataFrame:
        """Each difference of two means, within each level of `by`. `ratios` is for back-transformed logarithms."""
        labels = [
            " ".join(map(_label, self.factors, row)) for row in self._frame[self.factors][: self._size].to_numpy(object)
        ]
        if len(labels) < 2:
            raise CrossedError(f"There is one mean only. Give {self.factors} several values with at=.")
        unit, sign = np.eye(len(labels)), "/" if ratios else "-"
        pairs = list(combinations(range(len(labels)), 2))
        names = [f"{labels[first]} {sign} {labels[second]}" for first, second in pairs]
        return self._contrasted(
            names, np.array([unit[first] - unit[second] for first, second in pairs]), adjust, ratios
        )

    def contrast(self, weights: Any, adjust: str = "none", *, ratios: bool = False) -> pd.DataFrame:
        """Contrasts of the means within each level of `by`: named weights in a dict, a vector or a matrix."""
        if isinstance(weights, pd.DataFrame):
            weights = dict(weights.iterrows())
        if isinstance(weights, str) or str(adjust).lower() == "tukey":
            raise CrossedError(
                "contrast() takes weights, as in {'a - b': [1, -1]}. For pairs and Tukey's method, use pairs()."
            )
        is_one = all(map(np.isscalar, weights.values() if isinstance(weights, Mapping) else weights))
        named = {0: weights} if is_one else weights if isinstance(weights, Mapping) else dict(enumerate(weights))
        levels = self.index[: self._size].droplevel(self.by) if self.by else self.index
        vectors = [_in_order(vector, levels) for vector in named.values()]
        if any(vector.shape != (self._size,) or np.isnan(vector).any() for vector in vectors):
            raise CrossedError(f"A contrast needs one weight for each of the {self._size} means: {levels.tolist()}.")
        return self._contrasted(list(named), np.array(vectors), adjust, ratios)

    def plot(self) -> "Figure":
        from ..report.plots import plot_marginal_means

        return plot_marginal_means(self.table, self.factors, self.by, self.response_name, self.alpha)

    def sections(self) -> list[str | pd.DataFrame]:
        return [f"Marginal means of {self.response_name}, with {100 * (1 - self.alpha):g}% intervals", self.table]

    @property
    def _frame(self) -> pd.DataFrame:
        return self.index.to_frame(index=False)

    @property
    def _size(self) -> int:
        return len(self._frame[self.factors].drop_duplicates())

    def _tested(self, weights: Floats, index: pd.Index, shift: Floats | float = 0.0) -> pd.DataFrame:
        return self.contrasts.table(
            estimable_rows(self.fit.recipe, weights @ self.rows), index, self.alpha, weights @ self.offset + shift
        )

    def _transformed(self, table: pd.DataFrame) -> pd.DataFrame:
        inverse, slope = INVERSES[str(self.transformation)]
        return table.assign(
            se=table.se * slope(table.estimate), **{c: inverse(table[c]) for c in ("estimate", "lower", "upper")}
        )

    def _contrasted(self, names: list[Any], weights: Floats, adjust: str, ratios: bool) -> pd.DataFrame:
        if ratios and self.transformation not in ("log", "log2", "log10"):
            raise CrossedError("Ratios are for back-transformed logarithms: call back_transform() first.")
        families = self._frame[self.by].iloc[:: self._size]
        weights = sparse.kron(sparse.eye_array(len(families)), sparse.csr_array(weights), format="csr")
        index = pd.Index(names, name="contrast")
        if self.by:
            repeated = families.loc[families.index.repeat(len(names))]
            index = pd.MultiIndex.from_arrays(
                [np.tile(index, len(families)), *(repeated[c] for c in self.by)], names=["contrast", *self.by]
            )
        shift: Floats | float = 0.0
        if self.transformation and not ratios:
            # The delta method: each back-transformed mean is replaced by its tangent.
            inverse, slope = INVERSES[self.transformation]
            means = self.contrasts.estimates(self.rows[:, self.fit.recipe.kept]) + self.offset
            lost = abs(weights) @ ~self.fit.recipe.estimable(self.rows) > 0
            shift = np.where(lost, np.nan, weights @ (inverse(means) - slope(means) * means))
            weights = weights * slope(means)
        table = adjusted(self._tested(weights, index, shift), len(families), self._size, adjust, self.alpha)
        return self._transformed(table) if ratios else table


def _label(name: str, level: Any) -> str:
    return f"{name}={level:g}" if isinstance(level, int | float) and not isinstance(level, bool) else str(level)


def _in_order(weights: Any, levels: pd.Index) -> Floats:
    """Weights by level may leave out the zeros."""
    if isinstance(weights, Mapping) or (
        isinstance(weights, pd.Series) and not isinstance(weights.index, pd.RangeIndex)
    ):
        weights = pd.Series(weights, dtype=float)
        return weights.reindex(levels, fill_value=0).to_numpy() if weights.index.isin(levels).all() else np.empty(0)
    return np.asarray(weights, dtype=float)


def _transformation_of(fit: Fit) -> str | None:
    expression = fit.recipe.variables[fit.recipe.formula.response].expression
    function, *rest = expression.source.split()
    name = expression.for_patsy.split()[0].rpartition(".")[2]
    return name if name in INVERSES and function.startswith("_n0") and rest == ["(", "_c0", ")"] else None


def marginal_means(
    fit: Fit,
    factors: str | Sequence[str],
    by: str | Sequence[str] | None,
    at: Mapping[str, Any] | None,
    ddf: str,
    alpha: float,
) -> MarginalMeans:
    factors, by = (
        [names] if isinstance(names, str) else [] if names is None else list(names) for names in (factors, by)
    )
    reference = reference_values(fit, at or {}, [*factors, *by])
    factors = [name for name in factors if name not in by]
    if not factors or len({*factors, *by}) < len(factors) + len(by):
        raise CrossedError(f"Name at least one predictor outside of by=, and each only once: {list(reference)}.")
    rows, offset = averaged_rows(fit, reference, [*factors, *by])
    index = grid_index({name: reference[name] for name in [*factors, *by]})
    index = index if index.nlevels > 1 else index.get_level_values(0)
    return MarginalMeans(fit, contrasts_of(fit, ddf), rows, offset, index, factors, by, alpha)
