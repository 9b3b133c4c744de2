"""Which random terms are degenerate, and the way from there to a model that the data support."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import block_diag
from statsmodels.genmod import families
from statsmodels.genmod.families import links
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import OLS, WLS

from ..covariance import ReducedRank
from ..design import GroupedTerm, build_quietly, editing, examples
from ..design.coding.columns import Effect
from ..design.editing import Written
from ..fit.fitted import SINGULAR_TOLERANCE, Fitted
from ..inference.tests.ratios import criterion, ratio_table
from ..support import Displayed, Floats, Mask, record
from .effects import correlations, parts_of


@record
class Singularity(Displayed):
    """What `singularity()` returns. `terms` has a row for each degenerate term.

    `components` are each factor's principal components, as in lme4's `rePCA`: their `sd` is relative to the
    residual's. `suggestion` is the next simpler formula, if one is needed.
    """

    terms: pd.DataFrame
    components: pd.DataFrame
    suggestion: str | None

    def __bool__(self) -> bool:
        return len(self.terms) > 0

    def sections(self) -> list[str | pd.DataFrame]:
        components: list[str | pd.DataFrame] = ["Principal components of the random effects:", self.components]
        if not self:
            return ["The fit is not singular.", *components]
        return ["The fit is singular.", self.terms, *components, f"Next simpler model: {self.suggestion}"]


class DegenerateTerm(NamedTuple):
    term: str
    group: str
    size: int
    rank: int
    cause: str


def degenerate_terms(fit: Fitted, tolerance: float = SINGULAR_TOLERANCE) -> list[DegenerateTerm]:
    found = []
    for position, part in fit.recipe.noise_terms.items():
        is_zero = fit.estimates.eigenvalues[position] < tolerance**2
        if is_zero.any():
            cause = _cause(part, fit.covariances[position], is_zero)
            rank = int((~is_zero).sum())
            found.append(DegenerateTerm(part.component or str(part), part.grouping.name, len(is_zero), rank, cause))
    return found


def _cause(part: GroupedTerm, covariance: Floats, is_zero: Mask) -> str:
    """`is_zero` marks the negligible eigenvalues, which for uncorrelated columns are in their order."""
    if isinstance(part.covariance_structure, ReducedRank):
        return f"the data support a rank of only {(~is_zero).sum()}"
    if part.covariance_structure.is_correlated and not is_zero.all():
        is_zero = covariance.diagonal() == 0
    if is_zero.any():
        without_variance = dict.fromkeys(part.variance_names[column] for column in np.flatnonzero(is_zero))
        return f"a zero variance for {examples(list(without_variance))}"
    names = part.names
    matrix = correlations(covariance)
    row, column = max(combinations(range(len(names)), 2), key=lambda pair: abs(matrix[pair]))
    if abs(matrix[row, column]) > 0.9999 or len(names) == 2:
        return f"a correlation of {np.sign(matrix[row, column]):+.0f} between {names[row]!r} and {names[column]!r}"
    return "a combination of the effects has zero variance"


def singular_note(fit: Fitted) -> str:
    causes = "; ".join(f"in {found.term}, {found.cause}" for found in degenerate_terms(fit))
    return f"The fit is singular: {causes}. See singularity() and simplify(), or use fit(prior='weak')."


def principal_components(fit: Fitted) -> pd.DataFrame:
    tables = {}
    for name, grouping in fit.recipe.groupings.items():
        roots = [fit.estimates.roots[position][: len(part.names)] for position, part in parts_of(fit, grouping)]
        sds = np.linalg.svd(block_diag(*roots), compute_uv=False) / fit.estimates.scale**0.5
        shares = sds**2 / (sds @ sds or np.nan)
        columns = {"sd": sds, "proportion": shares, "cumulative": shares.cumsum()}
        tables[name] = pd.DataFrame(columns, range(1, len(sds) + 1))
    if not tables:
        return pd.DataFrame(columns=["sd", "proportion", "cumulative"], dtype=float)
    return pd.concat(tables, names=["group", "component"])


def next_simpler(fit: Fitted, tolerance: float) -> tuple[list[list[Written]], str]:
    """What takes the place of each of a singular fit's random terms in the next model, and what has changed."""
    recipe = fit.recipe
    are_zero = [eigenvalues < tolerance**2 for eigenvalues in fit.estimates.eigenvalues]
    terms = [[editing.as_written(part, recipe)] for part in recipe.random_terms]

    for place, part in enumerate(recipe.random_terms):
        rank = int((~are_zero[place]).sum())
        if part.term and 0 < rank < part.term.rank:
            terms[place] = [replace(part.term, rank=rank)]
            return terms, f"lower the rank by {part.grouping.name} to {rank}"

    groups = []
    for place, part in enumerate(recipe.random_terms):
        if part.covariance_structure.is_correlated and are_zero[place].any():
            terms[place] = [editing.without_correlations(part, recipe)]
            groups.append(part.grouping.name)
    if groups:
        return terms, f"drop the correlations by {' and '.join(dict.fromkeys(groups))}"

    vanished = [_vanished(part, is_zero) for part, is_zero in zip(recipe.random_terms, are_zero, strict=True)]
    highest = max(len(effect.owner) for effects in vanished for effect in effects)
    names = []
    for place, part in enumerate(recipe.random_terms):
        dropped = [effect for effect in vanished[place] if part.homogeneous or len(effect.owner) == highest]
        if dropped:
            kept = [effect for effect in part.effects if effect not in dropped]
            terms[place] = editing.with_effects(part, recipe, kept)
            names += [f"{effect.name} by {part.grouping.name}" for effect in dropped]
    return terms, f"drop {', '.join(names)}"


def _vanished(part: GroupedTerm, is_zero: Mask) -> list[Effect]:
    """The effects of an uncorrelated term that have no variance."""
    columns = set(part.kept[np.flatnonzero(is_zero)].tolist())
    return [effect for effect in part.effects if columns.intersection(effect.columns)]


def singularity(fit: Fitted, tolerance: float) -> Singularity:
    terms = pd.DataFrame(degenerate_terms(fit, tolerance), columns=DegenerateTerm._fields).set_index("term")
    suggestion = None
    if len(terms):
        replacements, _ = next_simpler(fit, tolerance)
        pairs = zip(replacements, fit.recipe.random_terms, strict=True)
        suggestion = editing.text_with(fit.recipe, [(term, part.predictor) for own, part in pairs for term in own])
    return Singularity(terms, principal_components(fit), suggestion)


# The families and links that statsmodels' GLM has too, by our names.
_FAMILIES = [families.Binomial, families.Poisson, families.Gamma, families.InverseGaussian, families.Gaussian]
_LINKS = [links.Logit, links.Probit, links.CLogLog, links.Log, links.Sqrt, links.Identity]
_STOCK = {one.__name__.lower(): one for one in _FAMILIES + _LINKS}
_STOCK |= {"inverse": links.InversePower, "inverse_squared": links.InverseSquared}


@record
class Simplification(Displayed):
    """What `simplify()` returns: the last `fit`, its `formula`, and `steps`, each tested against the one before."""

    fit: Any
    steps: pd.DataFrame
    note: str

    @property
    def formula(self) -> str:
        return self.steps.formula.iloc[-1]

    def sections(self) -> list[str | pd.DataFrame]:
        return [self.steps[["change", "npar", "deviance", "chisq", "df", "p", "singular"]], self.note]


class Descendant(NamedTuple):
    """A random `term` of a simpler model, and the term of the first model that is its `origin`."""

    term: Written
    origin: GroupedTerm


@record
class SimplerModel:
    """`terms` are in the order of the fit's parts. `fit` is None for a model that has nothing random left to fit."""

    change: str
    terms: list[Descendant]
    fit: Fitted | None


def simplify(fit: Fitted, tolerance: float, alpha: float, as_results: Callable[[Fitted], Any]) -> Simplification:
    steps = simplification_steps(fit, tolerance, alpha)
    table = step_table(fit, steps, tolerance)
    last = next(step.fit for step in reversed(steps) if step.fit)
    model = None if steps[-1].fit else _plain_model(fit)
    if model is None:
        note = f"Final model: {table.formula.iloc[-1]}"
        if steps[-1].fit is None:
            note = "No random effect survives, so .fit is the last mixed model, whose variances are all zero."
        return Simplification(as_results(last if last is fit else last.as_first_asked()), table, note)
    has_net_response = fit.response_model.is_normal and fit.design.offset is not None
    offset = ", of the response less the offset" if has_net_response else ""
    note = f"No random effect survives, so .fit is statsmodels' {type(model).__name__}{offset}."
    return Simplification(model.fit(), table, note)


def _plain_model(fit: Fitted) -> OLS | WLS | GLM | None:
    """The model without random effects, if statsmodels has it, and has its kind of errors."""
    if fit.robust:
        return None
    design = fit.design
    recipe = fit.recipe
    exog = pd.DataFrame(design.fixed, design.index, recipe.names)
    name = fit.response_model.name
    if fit.response_model.is_normal:
        endog = pd.Series(design.net_response, design.index, name=recipe.response_name)
        return OLS(endog, exog) if design.weights is None else WLS(endog, exog, design.weights)
    if name not in _STOCK or recipe.submodels or recipe.is_censored or recipe.fixed_dispersion is not None:
        return None
    endog = pd.Series(design.response, design.index, name=recipe.response_name)
    weights = np.ones(len(design)) if design.weights is None or design.counts is not None else design.weights
    if design.trials is not None:
        endog = pd.DataFrame({"successes": endog, "failures": design.trials - endog})
    elif name == "binomial" and design.counts is None and design.weights is not None and not endog.isin([0, 1]).all():
        endog = pd.DataFrame({"successes": endog * weights, "failures": (1 - endog) * weights}).round()
        weights = np.ones(len(design))
    family = _STOCK[name](_STOCK[fit.link.name]())
    return GLM(endog, exog, family, offset=design.offset, var_weights=weights, freq_weights=design.counts)


def simplification_steps(fit: Fitted, tolerance: float, alpha: float) -> list[SimplerModel]:
    terms = [Descendant(editing.as_written(part, fit.recipe), part) for part in fit.recipe.random_terms]
    last = SimplerModel("start", terms, fit)
    steps = [last]
    while last.fit is not None and last.fit.is_singular(tolerance):
        replacements, change = next_simpler(last.fit, tolerance)
        terms = [Descendant(new, old.origin) for old, own in zip(last.terms, replacements, strict=True) for new in own]
        last = _step(fit, change, terms)
        steps.append(last)
    for part in fit.recipe.random_terms:
        # Times that have lost a column are no longer evenly spaced.
        if part.covariance_structure.is_correlated and not part.covariance_structure.is_ordered:
            steps += _restorations(fit, steps[-1], part, tolerance, alpha)
    return steps


def _step(original: Fitted, change: str, terms: Sequence[Descendant]) -> SimplerModel:
    # Each predictor has each distinct bar term first, and then the other variance components.
    bars = {(item.origin.predictor, item.term.identity): item for item in terms if not isinstance(item.term, str)}
    ordered = [*bars.values(), *(item for item in terms if isinstance(item.term, str))]
    ordered.sort(key=lambda item: list(original.recipe.predictors).index(item.origin.predictor))
    source = editing.source_with(original.design, [(term, origin.predictor) for term, origin in ordered])
    # Only a model for normal residuals can be fitted without random terms.
    has_residual_model = original.response_model.is_normal and not source.is_plain_linear
    if not (ordered or has_residual_model):
        return SimplerModel(change, [], None)
    return SimplerModel(change, ordered, original.refit(build_quietly(source)))


def _restorations(
    original: Fitted, last: SimplerModel, origin: GroupedTerm, tolerance: float, alpha: float
) -> Iterator[SimplerModel]:
    """Correlate all of a term's surviving effects if the data support that, or else join them two groups at a time."""
    places = [place for place, item in enumerate(last.terms) if item.origin is origin]
    if last.fit is None or not places:
        return
    place = places[0]
    recipe = last.fit.recipe
    part = recipe.random_terms[place]
    if part.covariance_structure.is_correlated or len(part.effects) < 2:
        return
    before = last.terms[:place]
    after = last.terms[place + 1 :]

    def with_groups(groups: list[list[Effect]]) -> SimplerModel:
        """The effects in each group are correlated. The first group is the newest."""
        terms: list[Written] = [editing.correlated(part, recipe, group, origin) for group in groups if len(group) > 1]
        terms += editing.with_effects(part, recipe, [effect for effect in part.effects if [effect] in groups])
        change = f"correlate {', '.join(effect.name for effect in groups[0])} by {part.grouping.name}"
        return _step(original, change, [*before, *(Descendant(term, origin) for term in terms), *after])

    step = with_groups([part.effects])
    if _p_value(last, step, tolerance) < alpha:
        yield step
        return
    groups = [[effect] for effect in part.effects]
    while len(groups) > 2 and origin.covariance_structure.is_free:
        candidates = [_joined(groups, *pair) for pair in combinations(groups, 2)]
        steps = [with_groups(candidate) for candidate in candidates]
        p_values = [_p_value(last, step, tolerance) for step in steps]
        best = p_values.index(min(p_values))
        if p_values[best] * len(candidates) >= alpha:  # The best of many must pass Bonferroni's bar.
            return
        last = steps[best]
        groups = candidates[best]
        yield last


def _joined(groups: list[list[Effect]], first: list[Effect], second: list[Effect]) -> list[list[Effect]]:
    joined = sorted(first + second, key=lambda effect: effect.columns)
    return [joined, *(group for group in groups if group not in (first, second))]


def _p_value(smaller: SimplerModel, larger: SimplerModel, tolerance: float) -> float:
    """Of the likelihood-ratio test, or 1 if the larger model is singular."""
    assert smaller.fit is not None and larger.fit is not None
    if larger.fit.is_singular(tolerance):
        return 1.0
    gain = smaller.fit.estimates.deviance - larger.fit.estimates.deviance
    return float(special.chdtrc(larger.fit.parameter_count - smaller.fit.parameter_count, max(gain, 0)))


def step_table(original: Fitted, steps: Sequence[SimplerModel], tolerance: float) -> pd.DataFrame:
    models = [criterion(step.fit) if step.fit else original.without_random() for step in steps]
    index = pd.RangeIndex(len(steps), name="step")
    table = ratio_table(models, [None, *models[:-1]], index, original.estimates.sample_size)
    table.insert(0, "change", [step.change for step in steps])
    table["singular"] = [bool(step.fit and step.fit.is_singular(tolerance)) for step in steps]
    placed = [[(term, origin.predictor) for term, origin in step.terms] for step in steps]
    table["formula"] = [editing.text_with(original.recipe, terms) for terms in placed]
    return table
