"""All of a model's formulas, parsed and checked against each other."""

from ..formula import (
    Formula,
    RandomTerm,
    ResidualTerm,
    Term,
    parse,
    parse_residual,
    parse_submodel,
    parse_terms,
    quote,
    variables_of,
)
from ..support.errors import FormulaError
from ..support.types import record
from .coding import evaluated_variables
from .groupings import membership_of
from .memberships import required_variables
from .parts import Request
from .source import Source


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
    term = RandomTerm(terms, (quote(source.groups),))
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
