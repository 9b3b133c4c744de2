"""A family with known parameters, as the distribution of a response given its linear predictor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ...design import MEAN, Design, examples
from ...design.rows import ENDS
from ...families import Family, Outcomes, OwnParameter
from ...fit.response import Conditions, Evidence, Generators, Observed, ResponseModel
from ...support import CrossedError, DataError, Floats, Indices, Mask, record, require_memory
from .setup import NUMBERS_PER_ROW, family_of
from .stacked import predictor_places


@record
class FamilyResponse(ResponseModel):
    """`own` (k,) holds the family's own parameters, in the data's units."""

    family: Family
    own: Floats
    is_normal = False
    name = property(lambda self: self.family.name)
    is_discrete = property(lambda self: self.family.is_discrete)
    link = property(lambda self: self.family.link)
    categories = property(lambda self: self.family.levels)
    point_masses = property(lambda self: self.family.point_masses)

    def shifted(self, change: Floats) -> "FamilyResponse":
        return replace(self, own=self.own + change)

    def draw(self, design: Design, linear: Floats, generators: Generators) -> Floats:
        family = self.family
        rows = family.outcomes(design)
        pairs = zip(linear, generators, strict=True)
        values = [family.draw(rows, one, self.own, generator) for one, generator in pairs]
        return family.as_response(design, np.array(values))

    def is_valid(self, linear: Floats) -> Mask:
        lower, upper = self.family.eta_bounds
        return (lower < linear) & (linear < upper)

    def repeated_rows(self, design: Design) -> Indices | None:
        counts = self.family.outcomes(design).frequencies
        if counts is None:
            return None
        total = counts.sum()
        numbers = total * (NUMBERS_PER_ROW + 4 * design.fixed.shape[1])
        require_memory(numbers, f"Its weights count {total:,.0f} rows, and a simulation draws each of them.")
        return np.arange(len(design)).repeat(counts.astype(int))

    def mean(self, linear: Floats, conditions: Conditions) -> Floats:
        return self.family.mean(Outcomes.for_new_rows(linear.shape[-1], conditions.submodels), linear, self.own)

    def zero_probability(self, linear: Floats, conditions: Conditions, trials: Floats | float | None) -> Floats:
        counts = None if trials is None else np.broadcast_to(trials, linear.shape[-1])
        rows = Outcomes.for_new_rows(linear.shape[-1], conditions.submodels, counts)
        is_missing = np.isnan(linear + (0 if counts is None else counts))
        return np.where(is_missing, np.nan, self.family.zero_probability(rows, linear, self.own))

    def has_density(self, conditions: Conditions) -> Mask:
        totals = sum(columns.sum(axis=1) + offset for columns, offset in conditions.submodels.values())
        return np.asarray(np.greater(conditions.weights, 0) & ~np.isnan(totals))

    def observed(self, new: Observed, fitted: Callable[[], Design]) -> Evidence:
        design = fitted()
        response, trials, conditions = new.response, new.trials, new.conditions.take(new.rows)

        # Beneath the fitted rows, the new ones meet just the checks that those met.
        def stacked(old: Floats | None, added: Floats | float | None) -> Any:
            return None if old is None else np.append(old, np.broadcast_to(np.asarray(added), response.shape))

        both = replace(
            design,
            response=stacked(design.response, response),
            trials=stacked(design.trials, trials),
            weights=stacked(design.weights, conditions.weights),
            predictors={MEAN: design.predictors[MEAN]},
        )
        if design.ends is not None:
            both = replace(both, values={ENDS: np.vstack([design.ends, np.asarray(trials)])})
        family, rows = self.family.observe(both)
        if family.levels is not None and len(unseen := family.levels.difference(self.family.levels)):
            raise DataError(
                f"The new rows' {design.recipe.response_name} has {examples(unseen.tolist())}, but the fit knows only "
                f"{examples(self.family.levels.tolist(), 8)}."
            )
        rows = rows.take(np.arange(len(design), len(both)))
        rows = replace(rows, submodels=Outcomes.for_new_rows(len(response), conditions.submodels).submodels)

        places = predictor_places(self.family, rows, new.parts)

        def at(linear: Floats) -> tuple[Outcomes, Floats, Floats]:
            mean, *added = np.split(linear, 1 + len(places))
            return rows.with_offsets(dict(zip(new.parts, added, strict=True))), mean, self.own

        def density(linear: Floats) -> tuple[float, Floats, sparse.csr_array]:
            found = self.family.derivatives(*at(linear), 2, 2 if places else 0)
            scores = np.concatenate([found[1], *(found[0, place] for place in places)])
            weights = -np.concatenate([found[2], *(found[0, place, place] for place in places)])
            return found[0].sum(), scores, sparse.diags_array(np.maximum(weights, 0), format="csr")

        return Evidence(density, by_row=lambda linear: self.family.log_density(*at(linear)))

    def probabilities(self, linear: Floats, conditions: Conditions) -> Floats:
        rows = Outcomes.for_new_rows(linear.shape[-1], conditions.submodels)
        return self.family.probabilities(rows, linear, self.own)


def own_names(parameters: Sequence[OwnParameter]) -> list[str]:
    """Their names in the table of all parameters."""
    return [own.name if own.part == "thresholds" else f"{own.part}: {own.name}" for own in parameters]


def assumed_response(design: Design, values: Mapping[str, float]) -> FamilyResponse:
    """From a value for each of the family's own parameters, under the name that `confint()` gives it."""
    family = family_of(design.recipe)
    thresholds = sum(not name.startswith(("nominal: ", "dispersion: ")) for name in values)
    if design.recipe.has_thresholds:
        observed = design
        if not design.source.has_response:  # The categories are then 1, 2, ...: one more than there are thresholds.
            if not thresholds:
                raise CrossedError("An ordinal model needs its thresholds, as in others={'1|2': -1, '2|3': 0.5}.")
            observed = design.with_response(1 + np.arange(len(design)) % (thresholds + 1))
        family, _ = family.observe(observed)
    names = own_names(family.parameters(family.outcomes(design)))
    if set(values) != set(names):
        needed = f"a value for each of {', '.join(map(repr, names))} in others=" if names else "no further values"
        raise CrossedError(f"This {family.name} model takes {needed}, and was given {sorted(values) or 'none'}.")
    own = np.array([values[name] for name in names])
    if design.recipe.has_thresholds and (np.diff(own[:thresholds]) <= 0).any():
        raise CrossedError(f"The thresholds {names[:thresholds]} must rise, but are {own[:thresholds].tolist()}.")
    return FamilyResponse(family, own)
