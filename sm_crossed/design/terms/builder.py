"""Build each random term's grouping and columns, from a bar term or from statsmodels' arguments."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...covariance import STRUCTURES, Unstructured
from ...formula import (
    INTERCEPT,
    BarTerm,
    Formula,
    ResidualTerm,
    Term,
    parse,
    parse_residual,
    parse_submodel,
    parse_terms,
    quote,
    variables_of,
)
from ...support import limits
from ...support.basis import Basis, orthonormalise
from ...support.errors import DataError, FormulaError, IdentifiabilityWarning, warn
from ...support.types import Floats, Indices, Mask, record
from ..coding.columns import choose_coding, evaluated_variables
from ..rows import FittedRows
from ..source import Component, Source
from ..tables.values import Labels, Values, as_predictor, examples
from . import components
from .grouped import GroupedTerm
from .groupings import GroupedRows, Grouping, group_name, grouped_rows, membership_of, required_variables
from .times import check_occasions, check_order, with_declared_times


@record
class TermRows:
    """A random term on the fitted rows: each row's level and values, and their basis if they are correlated.

    `codes` has one column, unless a row has several levels. `values` then has an entry for each of those, which with
    multiple membership is the term's one column times the row's `member_weights`.
    """

    codes: Indices
    values: Floats
    basis: Basis | None = None
    member_weights: Floats | None = None


@record
class Request:
    """A random term to be built. `group_name` replaces the name that the term's own text would give its factor."""

    term: BarTerm
    origin: str = "bar"
    component: str = ""
    group_name: str = ""


def grouped_column(text: str, rows: FittedRows) -> str:
    """`item` for `C(item)`, so that a component and a bar term on one column share a factor."""
    expression = rows.variables[text].expression
    plain = re.fullmatch(r"_n0 \( _c0 \)", expression.source) and expression.names == (("C", True),)
    return quote(expression.columns[0]) if plain else text


def component_requests(
    source: Source, formulas: Mapping[str, Sequence[Term]], rows: FittedRows
) -> Iterator[Request | tuple[str, Component]]:
    """Each variance component as a bar term where one is equal to it, and as a sparse matrix otherwise."""
    groups_text = quote(str(source.groups))
    groups = rows.group(groups_text)
    for name, terms in formulas.items():
        values = {text: as_predictor(rows.variables[text].name, rows.found[text]) for term in terms for text in term}
        outer = (groups_text,) * (len(groups.levels) > 1)
        by_group = any(components.differs_by_group(rows.variables[text]) for text in values)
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


def groupings_of(requests: Sequence[Request], rows: FittedRows, source: Source) -> dict[frozenset[str], GroupedRows]:
    """Each distinct factor and its rows' levels, by its set of variables."""
    found: dict[frozenset[str], GroupedRows] = {}
    # A factor takes its name from its intercept's component.
    for request in sorted(requests, key=lambda request: INTERCEPT not in request.term.terms):
        group = request.term.group
        if frozenset(group) in found:
            continue
        name = request.group_name or group_name(group)
        while any(name == other.grouping.name for other in found.values()):
            name += "_"
        found[frozenset(group)] = grouped_rows(rows, group, name, source.covariances)
    return found


def choose_part(request: Request, grouping: Grouping, values: Mapping[str, Values], rows: FittedRows) -> GroupedTerm:
    """A random term with all of its columns."""
    term = request.term
    kind = STRUCTURES[term.structure]
    coding = choose_coding(term.terms, values, term.double_bar)
    if kind.shares_correlations:
        check_occasions(term, coding, values)
    if kind.is_ordered:
        coding = with_declared_times(term, coding, values, rows)
    width = len(coding.names)
    limits.require_at_most(width, limits.RANDOM_COLUMNS, f"The random term {term}", "columns")
    if grouping.membership is not None and width > 1:
        raise FormulaError(
            f"{term} has {width} columns, but a term with mm() can have only one. Give each effect a term of its "
            f"own, as in (1 | {term.group[0]}) + (0 + x | {term.group[0]})."
        )
    # Two variances and one correlation are any 2 × 2 covariance, which can be whitened.
    is_free = kind.shares_correlations and width > 1 and kind(width, term.homogeneous).is_saturated
    structure = Unstructured.name if is_free else term.structure
    if kind.is_ordered and width > 2:
        for name in coding.variables:
            check_order(term.structure, name, values[name])
    return GroupedTerm(
        grouping=grouping,
        names=coding.names,
        structure=structure,
        homogeneous=term.homogeneous,
        term=term,
        coding=coding,
        kept=np.arange(width),
        origin=request.origin,
        component=request.component,
        centred=centred_spellings(term.terms, values) if STRUCTURES[structure].is_free and width > 1 else {},
    )


def assemble_part(
    part: GroupedTerm, codes: Indices, values: Mapping[str, Values], root_weights: Floats | None
) -> tuple[GroupedTerm, TermRows]:
    """A term's columns on these rows. It loses those that are zero, or that its other columns determine."""
    coding = part.coding
    assert coding is not None
    limits.require_memory(6.0 * len(codes) * len(coding.names), f"The term {part} has {len(coding.names)} columns.")
    columns = coding.matrix(values, len(codes))
    if len(part.kept) < len(coding.names):
        columns = columns[:, part.kept]
    usable, basis = usable_columns(part, columns, values, root_weights)
    if not len(usable):
        raise DataError(f"The columns of {part} are zero in all the fitted rows. Remove the term.")
    if len(usable) == len(part.names):
        return part, TermRows(codes, columns, basis)
    dropped = examples([name for column, name in enumerate(part.names) if column not in usable])
    warn(
        f"Dropped {dropped} from {part}: it is zero, or the term's other columns determine it.", IdentifiabilityWarning
    )
    smaller = replace(part, names=tuple(part.names[column] for column in usable), kept=part.kept[usable])
    return smaller, TermRows(codes, columns[:, usable], basis)


def usable_columns(
    part: GroupedTerm, columns: Floats, values: Mapping[str, Values], root_weights: Floats | None
) -> tuple[Indices, Basis | None]:
    """Which of a term's columns these rows determine, and their basis if they are freely correlated."""
    coding = part.coding
    if coding is None:
        return np.arange(1), None
    if part.covariance_structure.is_free:
        basis = orthonormalise(columns, root_weights, lambda: coding.centred_shares(values)[part.kept])
        return basis.kept, basis
    if STRUCTURES[part.structure].is_ordered:
        return np.arange(len(part.names)), None
    return np.flatnonzero(columns.any(axis=0)), None


def check_levels(part: GroupedTerm, rows: int, source: Source) -> None:
    """Refuse a term whose variances no data of this shape could give."""
    if part.term is None:
        return
    levels = len(part.grouping)
    name = part.grouping.name
    beside_components = part.origin != "bar" and bool(source.vc_formula or source.components)
    if levels == 1 and not beside_components:
        level = part.grouping.labels.tolist()[0]
        raise DataError(f"The grouping factor {name!r} has one level, {level!r}, and so no variance.")
    # Only some families have a residual variance, and levels that are related or shared can be told from it.
    if source.family is not None or part.grouping.relatedness is not None or part.grouping.membership is not None:
        return
    if levels == rows and INTERCEPT in part.term.terms:
        raise DataError(
            f"The grouping factor {name!r} has one row for each level, so its variance cannot be told from the "
            "residual's. Remove the term, or fit the data before they were averaged."
        )
    correlated_effects = levels * len(part.names) if part.covariance_structure.is_free else levels
    if part.origin == "bar" and correlated_effects >= rows:
        raise DataError(
            f"{part} has {levels * len(part.names):,} random effects for {rows:,} rows, so its variances cannot be "
            f"told from the residual's. {_advice_for_too_many(part)}"
        )


def _advice_for_too_many(part: GroupedTerm) -> str:
    assert part.term is not None and part.coding is not None
    variables = part.coding.variables
    has_factor = any(contrast is not None for block in part.coding.blocks for contrast in block.contrasts)
    if len(variables) == 1 and has_factor:
        structure = f"us({variables[0]} | {':'.join(part.term.group)})"
        return (
            f"For repeated measures with one row a visit, remove the term and pass residual={structure!r}. "
            f"Random effects for 0 + {variables[0]} need several rows a visit."
        )
    return "Remove a slope, or drop the correlations with ||."


def with_columns(part: GroupedTerm, rows: TermRows, kept: Mask) -> tuple[GroupedTerm, TermRows]:
    names = tuple(name for name, keep in zip(part.names, kept, strict=True) if keep)
    return replace(part, names=names, kept=part.kept[kept]), TermRows(rows.codes, rows.values[:, kept])


def intercept_of(part: GroupedTerm, rows: TermRows) -> tuple[GroupedTerm, TermRows]:
    """A random intercept on the same factor."""
    term = part.term and BarTerm((INTERCEPT,), part.term.group)
    coding = part.coding and choose_coding((INTERCEPT,), {})
    intercept = GroupedTerm(
        part.grouping, ("Intercept",), Unstructured.name, False, term, coding, np.arange(1), part.origin, part.component
    )
    return intercept, TermRows(rows.codes, np.ones((len(rows.codes), 1)))


def times_term(values: Floats, matrix: Floats) -> Floats:
    """A term's values times a matrix of its size. A term of size 1 has a value for each of a row's levels."""
    return values * matrix[0, 0] if len(matrix) == 1 else values @ matrix


# A mean under this share of the range is only rounding error.
NEGLIGIBLE_MEAN = 1e-9
# Two values code a balanced factor if the share of rows with each is this close to a half.
BALANCE = 0.1
_ALREADY_CENTRED = re.compile(r"(center|scale|standardize|poly)\([^=]*\)")


def centred_spellings(terms: Sequence[Term], values: Mapping[str, Values]) -> dict[str, str]:
    """How to write, about its centre, each covariate whose origin does not matter while the terms are correlated."""
    factors = {name for name, found in values.items() if isinstance(found, Labels)}
    spellings = {}
    for name in variables_of(terms):
        numbers = values.get(name)
        if isinstance(numbers, np.ndarray) and has_free_origin(name, terms, factors):
            spelling = _about_its_centre(name, numbers)
            if spelling != name:
                spellings[name] = spelling
    return spellings


def has_free_origin(name: str, terms: Sequence[Term], factors: Container[str]) -> bool:
    """Whether the terms span the same columns when a constant is added to this covariate."""

    def is_spanned(margin: set[str]) -> bool:
        return any(margin <= set(term) and all(other in factors for other in set(term) - margin) for term in terms)

    return all(is_spanned(set(term) - {name}) for term in terms if name in term)


def _about_its_centre(name: str, numbers: Floats) -> str:
    if _ALREADY_CENTRED.fullmatch(name):
        return name
    lowest = numbers.min()
    highest = numbers.max()
    is_highest = numbers == highest
    has_two_values = numbers.shape[1] == 1 and (is_highest | (numbers == lowest)).all()
    if has_two_values and abs(is_highest.mean() - 0.5) <= BALANCE:
        # Like a factor, whose levels count alike. Codes of ±1 then stay as they are when a few rows are missing.
        middle = float(lowest + highest) / 2
        if abs(middle) <= NEGLIGIBLE_MEAN * (highest - lowest):
            return name
        return f"I({name} {'-' if middle > 0 else '+'} {abs(middle):.15g})"
    is_centred = (abs(numbers.mean(axis=0)) <= NEGLIGIBLE_MEAN * (highest - lowest)).all()
    return name if is_centred else f"center({name})"


@record
class Formulas:
    """All of a source's formulas, parsed. `requests` are the bar terms and the term of `re_formula`."""

    main: Formula
    requests: list[Request]
    components: dict[str, tuple[Term, ...]]
    submodel_terms: dict[str, tuple[Term, ...]]
    submodel_offsets: dict[str, tuple[str, ...]]
    residual: ResidualTerm | None

    @property
    def variables(self) -> list[str]:
        """All but the response."""
        terms = [*self.main.fixed, self.main.offsets]
        for request in self.requests:
            membership = membership_of(request.term.group)
            group = request.term.group if membership is None else tuple(required_variables(membership))
            terms += [tuple(evaluated_variables(request.term.terms)), group]
        for listed in (*self.components.values(), *self.submodel_terms.values()):
            terms += listed
        terms += self.submodel_offsets.values()
        if self.residual is not None:
            terms.append(tuple(self.residual.variables))
        return variables_of(terms)


def parse_all(source: Source) -> Formulas:
    main = parse(source.formula)
    if source.groups is None and (source.re_formula is not None or source.vc_formula):
        raise FormulaError("re_formula and vc_formula need groups=. Or write the terms with bars: (1 + x | g).")
    components = {name: parse_terms(text) for name, text in source.vc_formula.items()}
    for name, terms in components.items():
        if not terms:
            raise FormulaError(f"The variance component {name!r} has no columns.")
    submodels = {name: parse_submodel(name, text) for name, text in source.submodels.items()}
    return Formulas(
        main=main,
        requests=[*map(Request, main.random), *_re_formula_request(source, main)],
        components=components,
        submodel_terms={name: terms for name, (terms, _) in submodels.items()},
        submodel_offsets={name: offsets for name, (_, offsets) in submodels.items()},
        residual=None if source.residual is None else parse_residual(source.residual),
    )


def _re_formula_request(source: Source, formula: Formula) -> list[Request]:
    if source.groups is None:
        return []
    text = source.re_formula
    if text is None:
        text = "0" if source.vc_formula or source.components else "1"
    # To patsy, an empty formula is an intercept.
    terms = parse_terms("1" if text == "" else text)
    if not terms:
        return []
    term = BarTerm(terms, (quote(source.groups),))
    if any(term.identity == other.identity for other in formula.random):
        raise FormulaError(f"groups= adds the random term {term}, which the formula has already. Use one of the two.")
    return [Request(term, "re", group_name=source.group_name)]


def check_has_random_part(source: Source, formulas: Formulas) -> None:
    if formulas.requests or formulas.components or source.components:
        return
    if source.family is None and not source.is_plain_linear:
        return
    other_way, plain_model = (", or pass groups=", "ols") if source.family is None else ("", "glm")
    raise FormulaError(
        f"{source.formula!r} has no random term. Add one, such as (1 | subject){other_way}. "
        f"For a model without random effects, use statsmodels' {plain_model}."
    )
