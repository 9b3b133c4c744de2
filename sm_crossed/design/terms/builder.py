"""The term builder: from a model's formulas, and statsmodels' arguments, to the terms of all its predictors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from ...covariance import STRUCTURES, Autoregressive, Unstructured
from ...formula import INTERCEPT, BarTerm, Formula, Term, parse, quote, term_name, variable_name, variables_of
from ...formula.parser import parse_residual, parse_submodel, parse_terms
from ...formula.terms import ResidualTerm
from ...support import DataError, Floats, FormulaError, Indices, limits, record
from ..coding.columns import Coding, centred_spellings, choose_coding, column_counts, evaluated_variables
from ..coding.contrasts import check_argument, with_contrast
from ..rows import FittedRows
from ..source import Component, Source
from ..tables.values import Labels, Values, as_predictor, factors_among
from . import components
from .groupings import Grouping, group_name, grouped_rows, membership_of, required_variables
from .predictors import MEAN, FixedTerm, GroupedTerm, Predictor
from .smooths import WHOLE, Smooth, SmoothTerm, as_bar_term, curves_factor, options_of
from .times import check_not_mmrm_spelling, coding_of, is_series, series_grouping, time_factor, with_declared_levels


@record
class Request:
    """A random term to be built. `group_name` replaces the name that the term's own text would give its factor."""

    term: BarTerm
    origin: str = "bar"
    component: str = ""
    group_name: str = ""
    predictor: str = MEAN


# A variance component that no bar term equals is its name and its columns.
Wanted = Request | tuple[str, Component]


@record
class Formulas:
    """All of a source's formulas, parsed. `requests` are the predictors' bar terms, and the term of `re_formula`."""

    predictors: dict[str, Formula]
    requests: list[Request]
    components: dict[str, tuple[Term, ...]]
    residual: ResidualTerm | None
    # By predictor. They are known once the variables have been evaluated.
    smooths: Mapping[str, Sequence[Smooth]] = field(default_factory=dict)

    def with_smooths(self, rows: FittedRows, outside: Mapping[str, Any]) -> "Formulas":
        """With each smooth's options evaluated. One that is a random effect by another name becomes a bar term."""
        predictors, requests = dict(self.predictors), list(self.requests)
        smooths: dict[str, list[Smooth]] = {name: [] for name in predictors}
        for name, formula in self.predictors.items():
            for call in formula.smooths:
                options = options_of(call, rows, outside)
                if term := as_bar_term(call, options, rows):
                    requests.insert(len(predictors[name].random), Request(term, predictor=name))
                    rest = tuple(other for other in predictors[name].smooths if other is not call)
                    predictors[name] = replace(formula, random=(*predictors[name].random, term), smooths=rest)
                else:
                    smooths[name].append(Smooth(call, options, curves_factor(call, options, rows)))
        return replace(self, predictors=predictors, requests=requests, smooths=smooths)

    @property
    def variables(self) -> list[str]:
        """All but the response."""
        terms = [term for formula in self.predictors.values() for term in (*formula.fixed, formula.offsets)]
        terms += [call.needs for formula in self.predictors.values() for call in formula.smooths]
        for request in self.requests:
            terms += [tuple(evaluated_variables(request.term.terms)), required_variables(request.term.group)]
        terms += [term for listed in self.components.values() for term in listed]
        if self.residual is not None:
            terms += [(self.residual.time,), self.residual.group, self.residual.by]
        return variables_of(terms)

    def further_variables(self, rows: FittedRows) -> Iterator[str]:
        """Those that decide no row's place in the fit: the column in a component's C(), and a member without weight."""
        yield from (grouped_column(text, rows) for terms in self.components.values() for text in variables_of(terms))
        for request in self.requests:
            if membership := membership_of(request.term.group):
                yield from membership.members


def parse_all(source: Source, has_smooths: bool = True) -> Formulas:
    main = parse(source.formula, has_smooths=has_smooths)
    if source.groups is None and (source.re_formula is not None or source.vc_formula):
        raise FormulaError("re_formula and vc_formula need groups=. Or write the terms with bars: (1 + x | g).")
    components = {name: parse_terms(text) for name, text in source.vc_formula.items()}
    for name, terms in components.items():
        if not terms:
            raise FormulaError(f"The variance component {name!r} has no columns.")
    predictors = {MEAN: main} | {name: parse_submodel(name, text) for name, text in source.submodels.items()}
    if "nominal" in predictors:
        predictors[MEAN] = _beside_nominal(source, main, predictors["nominal"].fixed)
    requests = [Request(term, predictor=name) for name, formula in predictors.items() for term in formula.random]
    residual = None if source.residual is None else parse_residual(source.residual)
    return Formulas(predictors, [*requests, *_re_formula_request(source, main)], components, residual)


def _beside_nominal(source: Source, main: Formula, nominal: Sequence[Term]) -> Formula:
    """A nominal term moves each threshold on its own, which includes all that it could do in the mean."""
    if source.family != "ordinal":
        raise FormulaError(f"nominal= is for family='ordinal', not {source.family!r}.")
    outermost = [term for term in main.fixed if term and not any(set(other) > set(term) for other in main.fixed)]
    repeated = [term for term in outermost if set(term) in map(set, nominal)]
    return replace(main, fixed=tuple(term for term in main.fixed if term not in repeated))


def _re_formula_request(source: Source, formula: Formula) -> list[Request]:
    usual = "0" if source.vc_formula or source.components else "1"
    text = usual if source.re_formula is None else source.re_formula
    # To patsy, an empty formula is an intercept.
    if source.groups is None or not (terms := parse_terms("1" if text == "" else text)):
        return []
    term = BarTerm(terms, (quote(source.groups),))
    if any(term.identity == other.identity for other in formula.random):
        raise FormulaError(f"groups= adds the random term {term}, which the formula has already. Use one of the two.")
    return [Request(term, "re", group_name=source.group_name)]


def grouped_column(text: str, rows: FittedRows) -> str:
    """`item` for `C(item)`, so that a component and a bar term on one column share a factor."""
    expression = rows.variables[text].expression
    plain = re.fullmatch(r"_n0 \( _c0 \)", expression.source) and expression.names == (("C", True),)
    return quote(expression.columns[0]) if plain else text


def component_requests(source: Source, formulas: Mapping[str, Sequence[Term]], rows: FittedRows) -> Iterator[Wanted]:
    """Each variance component as a bar term where one is equal to it, and as a sparse matrix otherwise."""
    groups_text = quote(str(source.groups))
    groups = rows.group(groups_text)
    for name, terms in formulas.items():
        values = {text: as_predictor(rows.variables[text].name, rows.found[text]) for term in terms for text in term}
        outer = (groups_text,) * (len(groups.levels) > 1)
        by_group = any(components.differs_by_group(rows.variables[text]) for text in values)
        if (by_group and outer) or not components.has_plain_contrasts(terms, values):
            yield name, components.from_blocks(name, *components.coded_by_group(terms, rows, groups), groups)
        elif term := components.as_random_term(terms, values, outer):
            group = tuple(dict.fromkeys(grouped_column(text, rows) for text in term.group))
            yield Request(replace(term, group=group), "vc", name, source.group_name if group == outer else name)
        else:
            yield name, components.treatment_coded(terms, values, groups)
    for name, component in source.components.items():
        yield name, replace(component, matrix=component.matrix[np.flatnonzero(rows.fitted)])


def term_builder(source: Source, formulas: Formulas, rows: FittedRows) -> "TermBuilder":
    """With the values of every variable that is coded into columns, once it is known that those will fit in memory."""
    wanted = [*formulas.requests, *(component_requests(source, formulas.components, rows) if source.groups else ())]
    requests = [item for item in wanted if isinstance(item, Request) and not is_series(item.term, rows)]
    fixed = {name: formula.fixed for name, formula in formulas.predictors.items() if formula.fixed}
    subjects = {name: "The fixed part" if name == MEAN else f"The {name} formula" for name in fixed}
    sized = [(subjects[name], terms, limits.FIXED_COLUMNS) for name, terms in fixed.items()]
    sized += [("A random term", request.term.terms, limits.RANDOM_COLUMNS) for request in requests]
    all_terms = [term for _, terms, _ in sized for term in terms]
    for smooth in (smooth for own in formulas.smooths.values() for smooth in own):
        all_terms.append(tuple(name for name in smooth.call.needs if name != smooth.factor))
    values = _with_contrasts({text: rows.predictor(text) for text in evaluated_variables(all_terms)}, source, rows)
    check_not_mmrm_spelling([request.term for request in requests], factors_among(values))
    for request in requests:
        name = time_factor(request.term, values)
        # A factor that is used as nothing but a time can be predicted at a level that has no rows.
        if name is not None and sum(name in evaluated_variables([term]) for term in all_terms) == 1:
            # In any other structure, a later time would need parameters of its own.
            forecasts = request.term.structure == Autoregressive.name and request.term.homogeneous
            values[name] = with_declared_levels(name, values[name], rows, forecasts)  # type: ignore[arg-type]
    for subject, terms, limit in sized:
        counts = column_counts(terms, values)
        total = sum(counts)
        widest = f"{term_name(terms[counts.index(max(counts))])} alone has {max(counts):,}."
        limits.require_at_most(total, limit, subject, "or more columns", f"{widest} Is it meant as a grouping factor?")
        limits.require_memory(4.0 * len(rows.fitted) * total, f"{subject} has {total:,} columns; {widest}")
    return TermBuilder(source, rows, values, wanted, formulas.smooths)


def _with_contrasts(values: dict[str, Values], source: Source, rows: FittedRows) -> dict[str, Values]:
    """The argument `contrasts` knows `factor(dose)` by that name, and also as `dose`."""
    coded = dict(values)
    factors = set()
    for text, found in values.items():
        columns = rows.variables[text].expression.columns
        names = [variable_name(text), *(columns if len(columns) == 1 else ())]
        if isinstance(found, Labels):
            coded[text] = with_contrast(found, names, source.contrasts, rows.scope.patsy_meanings)
            factors.update(names)
    numbers = {variable_name(text) for text, found in values.items() if not isinstance(found, Labels)}
    check_argument(source.contrasts, factors, numbers, source.table)
    return coded


@record
class TermBuilder:
    """Makes each predictor's terms with all their columns, from the variables' `values` on the fitted `rows`.

    Its random terms share their grouping factors. Those leave the `codes` and `entries` of `Observations`.
    """

    source: Source
    rows: FittedRows
    values: dict[str, Values]
    wanted: Sequence[Wanted]
    smooths: Mapping[str, Sequence[Smooth]] = field(default_factory=dict)
    codes: dict[str, Indices] = field(default_factory=dict)
    entries: dict[str, Floats] = field(default_factory=dict)
    groupings: dict[frozenset[str], Grouping] = field(default_factory=dict)

    def __post_init__(self) -> None:
        requests = [item for item in self.wanted if isinstance(item, Request) and not is_series(item.term, self.rows)]
        curves = [smooth.factor for own in self.smooths.values() for smooth in own if smooth.factor]
        requests += [Request(BarTerm((), (factor,))) for factor in curves]
        # A factor takes its name from its intercept's component.
        for request in sorted(requests, key=lambda request: INTERCEPT not in request.term.terms):
            group = request.term.group
            if frozenset(group) not in self.groupings:
                name = self._unused(request.group_name or group_name(group))
                relatedness = self.source.covariances.get(name)
                grouping, self.codes[name], weights = grouped_rows(self.rows, group, name, relatedness)
                self.groupings[frozenset(group)] = grouping
                if weights is not None:
                    self.entries[name] = weights

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in self.codes else name

    def predictor(self, name: str, formula: Formula, counts: Floats | None = None) -> Predictor:
        """Its smooths are centred over the rows, each taken as often as its one of `counts` says."""
        has_thresholds = self.source.family == "ordinal"  # They fix the origin and the unit of the latent scale.
        coding = choose_coding(beside_thresholds(formula.fixed, has_thresholds), self.values)
        random = [self._random(item) for item in self.wanted if getattr(item, "predictor", MEAN) == name]
        for smooth in self.smooths.get(name, ()):
            trends, terms = self._smooth(smooth, counts)
            coding += trends
            random += terms
        random = [term.in_predictor(name) for term in random]
        return Predictor((FixedTerm.whole(coding, has_thresholds), *random), formula.offsets)

    def _smooth(self, smooth: Smooth, counts: Floats | None) -> tuple[Coding, list[SmoothTerm]]:
        if smooth.factor is None:
            self.codes[WHOLE.name] = np.zeros((int(self.rows.fitted.sum()), 1), dtype=int)
        grouping = self.groupings[frozenset([smooth.factor])] if smooth.factor else WHOLE
        is_ordered = smooth.call.by is not None and getattr(self.rows.found[smooth.call.by], "ordered", False)
        return smooth.terms(self.values, counts, grouping, is_ordered)

    def offset(self, name: str, formula: Formula) -> Floats | None:
        """A predictor's summed offsets (rows,). The mean's include the argument `offset`."""
        argument = [quote(self.source.offset)] if name == MEAN and self.source.offset else []
        offsets = [self.rows.numbers(text, "An offset") for text in (*formula.offsets, *argument)]
        return np.sum(offsets, axis=0) if offsets else None

    def _series(self, request: Request) -> GroupedTerm:
        term = request.term
        if request.predictor != MEAN or membership_of(term.group) or group_name(term.group) in self.source.covariances:
            raise FormulaError(f"The series {term} must be in the mean's formula, with one independent id to a row.")
        grouping, codes = series_grouping(term, self.rows)
        grouping = replace(grouping, name=self._unused(grouping.name))
        self.codes[grouping.name] = codes
        coding = choose_coding((INTERCEPT,), {})
        return GroupedTerm(grouping, coding.names, term.structure, True, term, coding, np.arange(1))

    def _random(self, item: Wanted) -> GroupedTerm:
        if isinstance(item, Request) and is_series(item.term, self.rows):
            return self._series(item)
        if isinstance(item, Request):
            term = self.bar_term(item, self.groupings[frozenset(item.term.group)])
            return replace(term, names=self.source.re_names) if term.origin == "re" and self.source.re_names else term
        name = self._unused(item[0])
        groups = self.rows.group(quote(str(self.source.groups)))
        term, self.codes[name], self.entries[name] = components.component_part(*item, groups)
        return replace(term, grouping=replace(term.grouping, name=name))

    def bar_term(self, request: Request, grouping: Grouping) -> GroupedTerm:
        term = request.term
        kind = STRUCTURES[term.structure]
        coding = coding_of(term, self.values, self.rows)
        width = len(coding.names)
        limits.require_at_most(width, limits.RANDOM_COLUMNS, f"The random term {term}", "columns")
        if term.rank > width:
            raise FormulaError(f"{term} asks for a rank of {term.rank}, but its columns allow at most d = {width}.")
        if grouping.membership is not None and width > 1:
            raise FormulaError(
                f"{term} has {width} columns, but a term with mm() can have only one. Give each effect a term of its "
                f"own, as in (1 | {term.group[0]}) + (0 + x | {term.group[0]})."
            )
        # Two variances and one correlation are any 2 × 2 covariance, which can be whitened.
        is_free = kind.shares_correlations and width > 1 and kind(width, term.homogeneous).is_saturated
        structure = Unstructured.name if is_free else term.structure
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
            centred=centred_spellings(term.terms, self.values) if STRUCTURES[structure].is_free and width > 1 else {},
        )


def beside_thresholds(terms: Sequence[Term], has_thresholds: bool) -> tuple[Term, ...]:
    """Thresholds act as an intercept, whether or not the formula has one."""
    return (INTERCEPT, *terms) if has_thresholds and INTERCEPT not in terms else tuple(terms)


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
    # Only some models estimate a residual variance, and levels that are related or shared can be told from it.
    if source.family or source.variances or part.grouping.relatedness or part.grouping.membership:
        return
    if levels == rows and INTERCEPT in part.term.terms:
        raise DataError(
            f"The grouping factor {name!r} has one row for each level, so its variance cannot be told from the "
            "residual's. Remove the term, or fit the data before they were averaged. A meta-analysis needs variances=."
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
