"""Smooths as terms. What the penalty leaves free joins the fixed columns, and the rest is a term with a covariance.

The engine then chooses a smooth's smoothness as it does any variance (Wood 2004, 2011).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from math import comb
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space, solve_triangular

from ...covariance.factored import Penalty, TensorPenalty
from ...formula import INTERCEPT, BarTerm, variable_name
from ...formula.terms import SmoothCall
from ...support import DataError, Floats, FormulaError, Indices, limits, record
from ..coding.columns import Coding, Effect, Subterm
from ..expressions.evaluation import Evaluation
from ..expressions.reading import Scope
from ..rows import FittedRows
from ..tables.table import Table
from ..tables.values import Labels, Values
from . import smooth_bases as bases
from .groupings import Grouping
from .predictors import GroupedTerm, Observations, TermRows

BASES = ("tp", "cr", "cc", "ps", "fs", "re")
# The smooths of the population's mean are the effects of this factor's one level.
WHOLE = Grouping("(smooths)", (), (pd.Index(["all"]),), np.zeros((1, 1), dtype=int))


@record
class SmoothColumns(Subterm):
    """The products of the `margins`' columns, times `weights`. Each margin takes an equal share of the `covariates`.

    They are multiplied by the variable `by`, or are zero outside its `level`. `ranges` (2 × covariates) has the
    least and the greatest fitted values, which are infinite for a cyclic margin.
    """

    covariates: tuple[str, ...] = ()
    margins: tuple[bases.Margin, ...] = ()
    weights: Floats = None  # type: ignore[assignment]
    ranges: Floats = None  # type: ignore[assignment]
    by: str | None = None
    level: int | None = None
    is_smooth = True

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.covariates, self.by) if self.by else self.covariates

    def points(self, values: Mapping[str, Any]) -> Floats:
        return np.hstack([values[name] for name in self.covariates])

    def at(self, points: Floats) -> Floats:
        """The columns (points × width), where `by` is 1 or at its level."""
        shares = np.hsplit(points, len(self.margins))
        return _row_products([margin(own) for margin, own in zip(self.margins, shares, strict=True)]) @ self.weights

    def multipliers(self, values: Mapping[str, Values]) -> Floats:
        """What `by` multiplies each row by (rows × 1)."""
        by = values[self.by] if self.by else np.ones((1, 1))
        return np.where(by.codes < 0, np.nan, by.codes == self.level)[:, None] if isinstance(by, Labels) else by

    def fill(self, target: Floats, values: Mapping[str, Values]) -> None:
        points, places = distinct_points(self.points(values))
        target[...] = self.at(np.where(np.isfinite(points), points, np.nan)).T.take(places, axis=1)
        if self.by:
            target *= self.multipliers(values).T


def distinct_points(points: Floats) -> tuple[Floats, Indices]:
    """The distinct rows, and the place of each row among them. A time course has few, however many its rows."""
    places = np.zeros(len(points), dtype=int)
    for column in points.T:
        codes, found = pd.factorize(column, use_na_sentinel=False)
        places = pd.factorize(places * len(found) + codes)[0] if places.any() else codes
    distinct = np.empty((places.max(initial=-1) + 1, points.shape[1]))
    distinct[places] = points
    return distinct, places


def _row_products(matrices: Sequence[Floats]) -> Floats:
    def product(left: Floats, right: Floats) -> Floats:
        return (left[:, :, None] * right[:, None]).reshape(len(left), left.shape[1] * right.shape[1])

    return reduce(product, matrices)


@record
class SmoothTerm(GroupedTerm):
    """A smooth's penalised columns, or with a factor's levels as its `grouping`, all the columns of their curves.

    `penalties` (variances × columns) has the precision that each column gets from each of its variances.
    """

    penalties: Floats = None  # type: ignore[assignment]
    is_smooth = True

    @property
    def in_population_mean(self) -> bool:  # type: ignore[override]
        return not self.grouping.variables

    @property
    def block(self) -> SmoothColumns:
        assert self.coding is not None and isinstance(self.coding.blocks[0], SmoothColumns)
        return self.coding.blocks[0]

    @cached_property
    def variance_names(self) -> tuple[str, ...]:
        """The penalised columns share one. A level's curve has another for each column that those leave out."""
        pairs = zip(self.names, self.penalties[0], strict=True)
        return tuple(str(self) if is_wiggly or self.in_population_mean else name for name, is_wiggly in pairs)

    @cached_property
    def effects(self) -> list[Effect]:
        return [Effect(str(self), self.block.term, tuple(range(len(self.names))))]

    @cached_property
    def covariance_structure(self) -> Penalty:
        if len(self.block.margins) > 1:
            return TensorPenalty(len(self.names), True, None, self.penalties)
        return Penalty(len(self.names), False, self.variance_names)

    def on_rows(self, observed: Observations, root_weights: Floats | None, predictor: str) -> tuple[Any, TermRows]:
        codes = observed.codes[self.grouping.name]
        limits.require_memory(4.0 * len(codes) * len(self.names), f"{self} has {len(self.names)} columns.")
        columns = self.columns(observed.values, len(codes))
        if not columns.any():
            raise DataError(f"{self} is zero in all the fitted rows. Remove it.")
        return self, TermRows(codes, columns)

    def __str__(self) -> str:
        return self.component


# ---- From a call to its terms


def options_of(call: SmoothCall, rows: FittedRows, outside: Mapping[str, Any]) -> dict[str, Floats]:
    """Each option's values (values,). They may use the caller's names, but not the data's columns."""
    found = {}
    for name, text in call.options:
        try:
            found[name] = np.atleast_1d(_constant(text, rows.scope, outside))
        except Exception as error:
            advice = "Put the basis in quotation marks" if name == "bs" else "Give numbers"
            raise FormulaError(f"In {call}, {name} = {text} cannot be evaluated. {advice}.") from error
        values = found[name]
        if name == "bs":
            if not np.isin(values.astype(str), BASES).all():
                raise FormulaError(f"In {call}, bs must be one of {', '.join(map(repr, BASES))}, in quotation marks.")
        elif values.dtype.kind not in "fiu" or not np.isfinite(values).all():
            raise FormulaError(f"In {call}, {name} must be given as numbers.")
        elif name != "period" and ((values % 1).any() or values.min() < 1):
            raise FormulaError(f"In {call}, {name} must be whole and at least 1.")
    return found


def _constant(text: str, scope: Scope, outside: Mapping[str, Any]) -> Any:
    table = Table(pd.DataFrame())
    expression = scope.read(text, table, outside)
    return np.asarray(Evaluation(expression, {}, -1, table, scope, {}, False).operand(expression.tree.root)).tolist()


def as_bar_term(call: SmoothCall, options: Mapping[str, Floats], rows: FittedRows) -> BarTerm | None:
    """`s(g, bs = "re")` is (1 | g), and `s(g, x, bs = "re")` is (0 + x | g). Any other smooth gives None."""
    if "re" not in options.get("bs", ()):
        return None
    if len(options) > 1 or len(options["bs"]) > 1 or call.function != "s":
        raise FormulaError(f"In {call}, bs = 're' goes only in s(), and with no k, m or period.")
    factors = tuple(name for name in call.variables if len(call.variables) == 1 or _is_factor(name, rows))
    if not factors:
        raise DataError(f"{call} needs a factor, but all its variables are numbers. Write factor() around the groups.")
    slope = tuple(name for name in call.needs if name not in factors)
    is_by_factor = call.by is not None and _is_factor(call.by, rows)
    return BarTerm((slope or INTERCEPT,), factors, "diag" if is_by_factor else "us")


def _is_factor(text: str, rows: FittedRows) -> bool:
    return isinstance(rows.found[text], Labels) or rows.found[text].dtype.kind in "ObU"


def curves_factor(call: SmoothCall, options: Mapping[str, Floats], rows: FittedRows) -> str | None:
    """The variable whose levels each have a curve: the one factor, or else the last, which may be coded as numbers."""
    if "fs" not in options.get("bs", ()):
        return None
    if len(call.variables) < 2 or len(options["bs"]) > 1 or call.function != "s":
        raise FormulaError(f"{call} cannot be read. For a curve for each level of g, write s(x, g, bs = 'fs').")
    return next((name for name in call.variables if _is_factor(name, rows)), call.variables[-1])


@record
class Smooth:
    """A `call` with its evaluated `options`, and the variable whose levels each have a curve, if any."""

    call: SmoothCall
    options: Mapping[str, Floats]
    factor: str | None

    @property
    def covariates(self) -> tuple[str, ...]:
        return tuple(name for name in self.call.variables if name != self.factor)

    def terms(
        self, values: Mapping[str, Values], counts: Floats | None, grouping: Grouping, is_ordered: bool
    ) -> tuple[Coding, list[SmoothTerm]]:
        """Its fixed columns and its terms: one, or one for each level of `by`. An ordered one's first has none."""
        by = values[self.call.by] if self.call.by else None
        if isinstance(by, np.ndarray) and by.shape[1] > 1:
            raise DataError(f"In {self.call}, by must be one column.")
        whole, free, penalties = self._columns(values, counts)
        # A smooth leaves its constant to the intercept, unless a number multiplies it.
        has_constant = self.call.function != "ti" and not (isinstance(by, np.ndarray) and np.ptp(by) > 0)
        fixed = slice(0) if self.factor else slice(int(has_constant), free)
        label = f"{self.call.function}({','.join(map(variable_name, self.call.variables))})"
        labels: dict[int | None, str] = {None: label if by is None else f"{label}:{variable_name(str(self.call.by))}"}
        if isinstance(by, Labels):
            labels = {code: f"{labels[None]}{level}" for code, level in enumerate(by.levels) if code or not is_ordered}

        blocks, fixed_names, terms = [], [], []
        for level, label in labels.items():
            own = replace(whole, term=(label,), level=level)
            if count := fixed.stop - (fixed.start or 0):
                margins = tuple(one.without_knots() if isinstance(one, bases.ThinPlate) else one for one in own.margins)
                blocks.append(replace(own, margins=margins, weights=own.weights[:, fixed], widths=(count,)))
                fixed_names += [f"{label}[trend{f' {n + 1}' if count > 1 else ''}]" for n in range(count)]
            weights = own.weights[:, free:]
            names = [f"{label}[{n + 1}]" for n in range(weights.shape[1])]
            precisions = penalties
            if self.factor:
                weights = np.hstack([weights, own.weights[:, :free]])
                names += [f"{label}[{f'trend {n}' if n else 'height'}]" for n in range(free)]
                precisions = np.pad(penalties, ((0, 0), (0, free)))
            coding = Coding((replace(own, weights=weights, widths=(len(names),)),), tuple(names))
            kept = np.arange(len(names))
            term = SmoothTerm(grouping, coding.names, "diag", False, None, coding, kept, "smooth", label)
            terms.append(replace(term, penalties=precisions))
        return Coding(tuple(blocks), tuple(fixed_names)), terms

    def _columns(self, values: Mapping[str, Values], frequencies: Floats | None) -> tuple[SmoothColumns, int, Floats]:
        """All of its columns, how many of the first are unpenalised, and the penalties (margins × the others)."""
        for name in self.covariates:
            if isinstance(found := values[name], Labels):
                raise DataError(
                    f"{self.call} needs numbers, but {variable_name(name)} is a factor. For a smooth at each of its "
                    f"levels, write by = {name}; for random curves, bs = 'fs'; and for random intercepts, bs = 're'."
                )
            if found.shape[1] > 1:
                raise DataError(f"In {self.call}, {name} has {found.shape[1]} columns, and must have one.")
        points, places = distinct_points(np.hstack([values[name] for name in self.covariates]))  # type: ignore[misc]
        counts = np.bincount(places, frequencies)
        counts = counts / counts.sum()
        shares = [points] if self.call.function == "s" else np.hsplit(points, points.shape[1])
        spectra = [self._spectrum(own, counts, place, len(shares)) for place, own in enumerate(shares)]
        margins, axes, by_margin = zip(*spectra, strict=True)
        # In the margins' axes, the penalty of each is diagonal in their products too.
        penalties = np.reshape(np.meshgrid(*by_margin, indexing="ij"), (len(margins), -1))
        limits.require_at_most(penalties.shape[1], limits.SMOOTH_COLUMNS, str(self.call), "columns", "Lower its k.")
        is_free = ~penalties.any(axis=0)
        weights = reduce(np.kron, axes)
        free, wiggly, penalties = weights[:, is_free], weights[:, ~is_free], penalties[:, ~is_free]
        if len(margins) == 1:
            wiggly, penalties = wiggly / np.sqrt(penalties), np.ones(penalties.shape)

        # The unpenalised columns are made orthonormal over the rows, and the others orthogonal to them. That centres
        # the smooth, and makes its fixed coefficients its least-squares trend.
        columns = _row_products([margin(own) for margin, own in zip(margins, shares, strict=True)])
        columns *= np.sqrt(counts)[:, None]
        triangle = np.linalg.qr(columns @ free)[1]
        if (abs(triangle.diagonal()) < 1e-7).any():
            raise DataError(f"The variables of {self.call} determine each other. Use a smooth of one of them.")
        free = free @ solve_triangular(triangle, np.diag(np.sign(triangle.diagonal())))
        wiggly = wiggly - free @ ((columns @ free).T @ (columns @ wiggly))
        wiggly /= np.linalg.norm(columns @ wiggly)  # So its SD is that of the wiggles that it gives a row.

        is_cyclic = np.resize(np.equal(self.options.get("bs", [""]), "cc"), points.shape[1])
        if "period" in self.options and not is_cyclic.any():
            raise FormulaError(f"In {self.call}, period is for a cyclic smooth. Add bs = 'cc'.")
        ranges = np.where(is_cyclic, [[-np.inf], [np.inf]], [points.min(axis=0), points.max(axis=0)])
        weights = np.hstack([free, wiggly])
        whole = SmoothColumns((), (), (), (), frozenset(), self.covariates, margins, weights, ranges, self.call.by)
        return whole, free.shape[1], penalties

    def _option(self, name: str, place: int, count: int) -> Any:
        """Its value for the margin at one `place` of `count`, or None."""
        given = self.options.get(name)
        if given is not None and len(given) not in (1, count):
            raise FormulaError(f"In {self.call}, {name} needs one value{', or one for each variable' * (count > 1)}.")
        return None if given is None else given[place % len(given)].item()

    def _period(self, place: int, count: int) -> Floats | None:
        """The ends of a cyclic margin, if they are given."""
        if "period" not in self.options:
            return None
        is_cyclic = np.resize(self.options["bs"] == "cc", count)
        ends = self.options["period"]
        if len(ends) != 2 * is_cyclic.sum() or (ends[::2] >= ends[1::2]).any():
            raise FormulaError(f"In {self.call}, period needs a start and an end for each cycle, as in c(0, 12).")
        return ends.reshape(-1, 2)[is_cyclic[:place].sum()]

    def _spectrum(self, points: Floats, counts: Floats, place: int, count: int) -> tuple[bases.Margin, Floats, Floats]:
        """The margin at one `place` of `count`, axes in which its penalty is diagonal, and that diagonal, zeros first.

        `counts` are the shares of the rows that are at its `points`.
        """
        is_product = self.call.function != "s"
        name = self._option("bs", place, count) or ("cr" if is_product else "tp")
        margin, root, order = self._margin(points, "tp" if name == "fs" else name, place, count)
        columns = margin(points)
        # A margin of ti() has only the combinations of its columns that sum to zero over the rows.
        axes = null_space((counts @ columns)[None]) if self.call.function == "ti" else np.eye(columns.shape[1])
        if count > 1 and name in ("tp", "ps"):
            # So that a margin's penalty means the same whatever its basis, its coefficients are values at even steps.
            axes = axes @ np.linalg.inv(margin(np.linspace(points.min(), points.max(), len(axes.T))[:, None]) @ axes)
        _, sizes, vectors = np.linalg.svd(root @ axes)
        penalties = np.pad(sizes**2, (0, len(vectors) - len(sizes)))[::-1]
        axes = axes @ vectors[::-1].T

        # The penalty leaves polynomials free, and those axes are turned to follow them, from the constant up.
        centred = points - counts @ points
        trends = bases.polynomials(centred / np.sqrt(counts @ centred**2), order)
        trends = (trends - counts @ trends)[:, 1:] if self.call.function == "ti" else trends
        free = trends.shape[1]
        rotation, triangle = np.linalg.qr(np.linalg.lstsq(columns @ axes[:, :free], trends)[0])
        axes[:, :free] = axes[:, :free] @ rotation * np.sign(triangle.diagonal())
        penalties[:free] = 0
        return margin, axes, penalties / penalties[free]

    def _margin(self, points: Floats, name: str, place: int, count: int) -> tuple[bases.Margin, Floats, int]:
        """A basis, a root of its penalty, and the degree of the lowest polynomial that this penalises."""
        variables = points.shape[1]
        orders = self.options.get("m") if name == "ps" and count == 1 else self._option("m", place, count)
        if variables > 1 and name != "tp":
            raise FormulaError(f"In {self.call}, bs = {name!r} is for one variable. For a surface of those, use te().")
        if name in ("cr", "cc") and orders not in (None, 2):
            raise FormulaError(f"In {self.call}, bs = {name!r} always has m = 2. For another, use bs = 'tp' or 'ps'.")
        orders = np.atleast_1d((variables + 3) // 2 if orders is None else orders).astype(int)
        degree, order = int(orders[0]) + 1, 1 if name == "cc" else int(orders[-1])
        if 2 * order <= variables or len(orders) > 2 or order > degree + 1:
            rule = "one order or two, as in c(2, 1)" if name == "ps" else "over half the number of variables"
            raise FormulaError(f"In {self.call}, m must be {rule}.")
        free = comb(order + variables - 1, variables)
        usual = free + (8, 27, 100)[min(variables, 3) - 1] if name == "tp" else 10
        size = int(self._option("k", place, count) or (usual if self.call.function == "s" else 5))
        least = {"tp": free + 1, "cr": 3, "cc": 4, "ps": max(degree, order) + 1}[name]
        if size < least:
            raise FormulaError(f"In {self.call}, k must be at least {least}.")
        limits.require_at_most(size, limits.SMOOTH_COLUMNS, str(self.call), "columns", "Lower its k.")

        spans = np.ptp(points, axis=0)
        rounded = np.round((points - points.min(axis=0)) / np.where(spans > 0, spans, 1), bases.KNOT_DECIMALS)
        distinct = points[np.unique(rounded[:, 0] if variables == 1 else rounded, axis=0, return_index=True)[1]]
        period = self._period(place, count) if name == "cc" else None
        if not spans.all():
            raise DataError(f"In {self.call}, a variable has the same value in every fitted row.")
        if (most := len(distinct) + (period is not None)) < size:
            subject = ", ".join(map(variable_name, self.covariates if count == 1 else self.covariates[place:][:1]))
            advice = f"Write k = {most} or less." if most >= least else "So few are best fitted as a factor or a line."
            raise DataError(
                f"{self.call} has k = {size}, but {subject} has only {len(distinct)} distinct values. {advice}"
            )
        if variables > 1 and np.linalg.matrix_rank(bases.polynomials(rounded, order), rtol=1e-7) < free:
            raise DataError(f"The variables of {self.call} determine each other. Use a smooth of one of them.")
        if name == "tp":
            return *bases.thin_plate(distinct, size, order), order
        if name == "ps":
            return *bases.p_spline(distinct, size, degree, order), order
        return *(bases.cubic(distinct, size) if name == "cr" else bases.cyclic(distinct, size, period)), order
