"""Build each random term's grouping and columns, from a bar term or from statsmodels' arguments."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from ..formula import INTERCEPT, RandomTerm, Term, quote, term_name
from ..support import limits
from ..support.arrays import Floats, Indices, Mask
from ..support.basis import Basis, orthonormalise
from ..support.errors import CrossedWarning, DataError, DataWarning, IdentifiabilityWarning, warn
from ..support.record import record
from . import components
from .coding import Coding
from .recipe import Grouping, RandomPart
from .rows import Rows
from .source import Component, Source
from .tables.labels import Labels, combine, examples
from .tables.values import Values, as_predictor


@record
class PartRows:
    """A random term on the fitted rows: each row's level and values, and their basis if they are correlated.

    `codes` has one column, except in a variance component that gives a row several levels.
    """

    codes: Indices
    values: Floats
    basis: Basis | None = None


@record
class Request:
    """A random term to be built. `group_name` replaces the name that the term's own text would give its factor."""

    term: RandomTerm
    origin: str = "bar"
    component: str = ""
    group_name: str = ""


def grouped_column(text: str, rows: Rows) -> str:
    """`item` for `C(item)`, so that a component and a bar term on one column share a factor."""
    expression = rows.variables[text].expression
    plain = re.fullmatch(r"_n0 \( _c0 \)", expression.source) and expression.names == (("C", True),)
    return quote(expression.columns[0]) if plain else text


def component_requests(
    source: Source, formulas: Mapping[str, Sequence[Term]], rows: Rows
) -> Iterator[Request | tuple[str, Component]]:
    """Each variance component as a bar term where one is equal to it, and as a sparse matrix otherwise."""
    groups_text = quote(str(source.groups))
    groups = rows.group(groups_text)
    for name, terms in formulas.items():
        values = {text: as_predictor(rows.variables[text].name, rows.found[text]) for term in terms for text in term}
        outer = (groups_text,) * (len(groups.levels) > 1)
        by_group = any(rows.variables[text].state or not rows.variables[text].row_wise for text in values)
        if (by_group and outer) or not components.has_plain_contrasts(terms, values):
            expressions = {text: rows.variables[text].expression for text in values}
            coded = components.coded_by_group(terms, expressions, rows.fitted_table(), rows.scope, groups)
            yield name, components.from_blocks(name, *coded, groups)
        elif term := components.as_random_term(terms, values, outer):
            group = tuple(dict.fromkeys(grouped_column(text, rows) for text in term.group))
            yield Request(replace(term, group=group), "vc", name, source.group_name if group == outer else name)
        else:
            yield name, components.treatment_coded(terms, values, groups)
    for name, component in source.components.items():
        yield name, replace(component, matrix=component.matrix[np.flatnonzero(rows.fitted)])


def grouping_of(rows: Rows, group: Term, name: str) -> tuple[Grouping, Indices]:
    """The factor that combines these variables, and each row's level as a column."""
    parts = [rows.group(text) for text in group]
    codes, cells = combine(parts)
    return Grouping(name, group, tuple(part.levels for part in parts), cells), codes[:, None]


@record
class PartBuilder:
    rows: Rows
    values: Mapping[str, Values]
    root_weights: Floats | None
    _factors: dict[frozenset[str], tuple[Grouping, Indices]] = field(default_factory=dict)

    def factor(self, request: Request) -> tuple[Grouping, Indices]:
        group = request.term.group
        if frozenset(group) not in self._factors:
            name = request.group_name or term_name(group)
            while any(name == grouping.name for grouping, _ in self._factors.values()):
                name += "_"
            self._factors[frozenset(group)] = grouping_of(self.rows, group, name)
        return self._factors[frozenset(group)]

    def build(self, request: Request, coding: Coding) -> tuple[RandomPart, PartRows]:
        term, (grouping, codes) = request.term, self.factor(request)
        limits.require_at_most(len(coding.names), limits.RANDOM_COLUMNS, f"The random term {term}", "columns")
        limits.require_memory(6.0 * len(codes) * len(coding.names), f"The term {term} has {len(coding.names)} columns.")
        columns, basis = coding.matrix(self.values, len(codes)), None
        # Two variances and one correlation are any 2 × 2 covariance, which can be whitened.
        is_free = len(coding.names) == 2 and term.structure in ("cs", "ar1") and not term.homogeneous
        structure = "us" if is_free else term.structure
        if term.structure in ("cs", "ar1"):
            _check_occasions(term, coding, self.values)
        if structure == "ar1":
            _check_order(coding, self.values)
        if structure == "us" and len(coding.names) > 1:
            basis = orthonormalise(columns, self.root_weights, lambda: coding.centred_shares(self.values))
        kept = basis.kept if basis else np.flatnonzero(columns.any(axis=0))
        if not len(kept):
            raise DataError(f"The columns of {term} are zero in all the fitted rows. Remove the term.")
        if len(kept) < len(coding.names):
            dropped = examples([name for column, name in enumerate(coding.names) if column not in kept])
            warn(
                f"Dropped {dropped} from {term}: it is zero, or the term's other columns determine it.",
                IdentifiabilityWarning,
            )
            columns = columns[:, kept]
        names = tuple(coding.names[column] for column in kept)
        part = RandomPart(
            grouping, names, structure, term.homogeneous, term, coding, kept, request.origin, request.component
        )
        return part, PartRows(codes, columns, basis)


def _check_occasions(term: RandomTerm, coding: Coding, values: Mapping[str, Values]) -> None:
    has_factor = any(isinstance(values[name], Labels) for name in coding.variables)
    if len(coding.names) == 1:
        cause = "has one column, and so no correlation"
    elif term.structure == "ar1" and has_factor and INTERCEPT in term.terms:
        cause = "takes the intercept and each contrast for a point in time"
    else:
        return
    warn(f"{term} {cause}. For an effect at each time, write 0 + factor(time) before the bar.", CrossedWarning)


def _check_order(coding: Coding, values: Mapping[str, Values]) -> None:
    """In `ar1` the order of the levels is the model, and text sorts "10" before "2"."""
    for name in coding.variables:
        if isinstance(labels := values[name], Labels) and not labels.categorical and labels.levels.dtype.kind == "O":
            texts = [*map(str, labels.levels)]
            padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), text) for text in texts]
            if padded != sorted(padded):
                order = f"ar1 takes the levels of {name} in the order {examples(texts)}."
                warn(f"{order} For another, make the column a Categorical, or use numbers with C().", DataWarning)


def check_levels(part: RandomPart, rows: int, has_components: bool) -> None:
    levels, name = len(part.grouping), part.grouping.name
    if levels == 1 and part.term and not (has_components and part.origin != "bar"):
        raise DataError(
            f"The grouping factor {name!r} has one level, {part.grouping.labels.tolist()[0]!r}, and so no variance."
        )
    if levels == rows and part.term and INTERCEPT in part.term.terms:
        raise DataError(
            f"The grouping factor {name!r} has one row for each level, so its variance cannot be told from the "
            "residual's. Remove the term, or fit the data before they were averaged."
        )
    if part.origin == "bar" and levels * (len(part.names) if part.structure == "us" else 1) >= rows:
        raise DataError(
            f"{part} has {levels * len(part.names):,} random effects for {rows:,} rows, so its variances cannot be "
            "told from the residual's. Remove a slope, or drop the correlations with ||."
        )


def with_columns(part: RandomPart, rows: PartRows, kept: Mask) -> tuple[RandomPart, PartRows]:
    names = tuple(name for name, keep in zip(part.names, kept, strict=True) if keep)
    return replace(part, names=names, kept=part.kept[kept]), PartRows(rows.codes, rows.values[:, kept])


def intercept_of(part: RandomPart, rows: PartRows) -> tuple[RandomPart, PartRows]:
    intercept = replace(part, names=("Intercept",), structure="us", homogeneous=False, kept=np.arange(1))
    return intercept, PartRows(rows.codes, np.ones((len(rows.codes), 1)))


def times_term(values: Floats, matrix: Floats) -> Floats:
    """A term's values times a matrix of its size. A term of size 1 has a value for each of a row's levels."""
    return values * matrix[0, 0] if len(matrix) == 1 else values @ matrix
