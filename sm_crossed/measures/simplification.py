"""From a singular model to one that the data support. The fixed effects are never touched."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import OLS, WLS

from ..design.build import build_quietly
from ..design.editing import Written, as_written, correlated, formula_with, source_with, with_effects
from ..design.terms.grouped import Effect, GroupedTerm
from ..fit.fitted import Fitted
from ..inference.comparison import criterion, ratio_table
from ..support.display import Displayed
from ..support.types import record
from .singularity import next_simpler

# The families and links that statsmodels' GLM has too.
_GLM_FAMILIES = {
    "binomial": families.Binomial,
    "poisson": families.Poisson,
    "gamma": families.Gamma,
    "inversegaussian": families.InverseGaussian,
    "gaussian": families.Gaussian,
}
_GLM_LINKS = {
    "logit": families.links.Logit,
    "probit": families.links.Probit,
    "cloglog": families.links.CLogLog,
    "log": families.links.Log,
    "sqrt": families.links.Sqrt,
    "identity": families.links.Identity,
    "inverse": families.links.InversePower,
}


@record
class Simplification(Displayed):
    """`fit` is the last model. Each row of `steps` tests its model against the one before."""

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
class Step:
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
    if name not in _GLM_FAMILIES or recipe.submodels or recipe.fixed_dispersion is not None:
        return None
    endog = pd.Series(design.response, design.index, name=recipe.response_name)
    weights = np.ones(len(design)) if design.weights is None or design.counts is not None else design.weights
    if design.trials is not None:
        endog = endog / np.maximum(design.trials, 1)
        weights = weights * design.trials
    family = _GLM_FAMILIES[name](_GLM_LINKS[fit.link.name]())
    return GLM(endog, exog, family, offset=design.offset, var_weights=weights, freq_weights=design.counts)


def simplification_steps(fit: Fitted, tolerance: float, alpha: float) -> list[Step]:
    steps = [Step("start", [Descendant(as_written(part, fit.recipe), part) for part in fit.recipe.parts], fit)]
    last = steps[-1]
    while last.fit is not None and last.fit.is_singular(tolerance):
        replacements, change = next_simpler(last.fit, tolerance)
        terms = [Descendant(new, old.origin) for old, own in zip(last.terms, replacements, strict=True) for new in own]
        last = _step(fit, change, terms)
        steps.append(last)
    for part in fit.recipe.parts:
        # Times that have lost a column are no longer evenly spaced.
        if part.covariance_structure.is_correlated and not part.covariance_structure.is_ordered:
            steps += _restorations(fit, steps[-1], part, tolerance, alpha)
    return steps


def _step(original: Fitted, change: str, terms: Sequence[Descendant]) -> Step:
    # A design has each distinct bar term first, and then the other variance components.
    bars = {item.term.identity: item for item in terms if not isinstance(item.term, str)}
    ordered = [*bars.values(), *(item for item in terms if isinstance(item.term, str))]
    source = source_with(original.design, [item.term for item in ordered])
    # Only a model for normal residuals can be fitted without random terms.
    has_residual_model = original.response_model.is_normal and (source.residual or source.submodels)
    if not (ordered or has_residual_model):
        return Step(change, [], None)
    return Step(change, ordered, original.refit(build_quietly(source)))


def _restorations(original: Fitted, last: Step, origin: GroupedTerm, tolerance: float, alpha: float) -> Iterator[Step]:
    """Correlate all of a term's surviving effects if the data support that, or else join them two groups at a time."""
    places = [place for place, item in enumerate(last.terms) if item.origin is origin]
    if last.fit is None or not places:
        return
    place = places[0]
    recipe = last.fit.recipe
    part = recipe.parts[place]
    if part.covariance_structure.is_correlated or len(part.effects) < 2:
        return
    before = last.terms[:place]
    after = last.terms[place + 1 :]

    def with_groups(groups: list[list[Effect]]) -> Step:
        """The effects in each group are correlated. The first group is the newest."""
        terms: list[Written] = [correlated(part, recipe, group, origin) for group in groups if len(group) > 1]
        terms += with_effects(part, recipe, [effect for effect in part.effects if [effect] in groups])
        change = f"correlate {', '.join(effect.name for effect in groups[0])} by {part.grouping.name}"
        return _step(original, change, [*before, *(Descendant(term, origin) for term in terms), *after])

    step = with_groups([part.effects])
    if _p_value(last, step, tolerance) < alpha:
        yield step
        return
    groups = [[effect] for effect in part.effects]
    while len(groups) > 2 and origin.covariance_structure.is_free:
        candidates = list(_joins(groups))
        steps = [with_groups(candidate) for candidate in candidates]
        p_values = [_p_value(last, step, tolerance) for step in steps]
        best = p_values.index(min(p_values))
        if p_values[best] * len(candidates) >= alpha:  # The best of many must pass Bonferroni's bar.
            return
        last = steps[best]
        groups = candidates[best]
        yield last


def _joins(groups: list[list[Effect]]) -> Iterator[list[list[Effect]]]:
    for first, second in combinations(groups, 2):
        joined = sorted(first + second, key=lambda effect: effect.columns)
        yield [joined, *(group for group in groups if group not in (first, second))]


def _p_value(smaller: Step, larger: Step, tolerance: float) -> float:
    """Of the likelihood-ratio test, or 1 if the larger model is singular."""
    assert smaller.fit is not None and larger.fit is not None
    if larger.fit.is_singular(tolerance):
        return 1.0
    gain = smaller.fit.estimates.deviance - larger.fit.estimates.deviance
    return float(special.chdtrc(larger.fit.parameter_count - smaller.fit.parameter_count, max(gain, 0)))


def step_table(original: Fitted, steps: Sequence[Step], tolerance: float) -> pd.DataFrame:
    models = [criterion(step.fit) if step.fit else original.without_random() for step in steps]
    table = ratio_table(
        models, [None, *models[:-1]], pd.RangeIndex(len(steps), name="step"), original.estimates.sample_size
    )
    table.insert(0, "change", [step.change for step in steps])
    table["singular"] = [bool(step.fit and step.fit.is_singular(tolerance)) for step in steps]
    table["formula"] = [str(formula_with(original.recipe, [item.term for item in step.terms])) for step in steps]
    return table
