"""A model with known parameters, from which responses are drawn."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..algebra.pattern import Pattern
from ..design.assembly import Design
from ..support.errors import CrossedError
from ..support.types import Floats, Indices, record
from .estimates import pattern_covariance
from .response import Generators, ResponseModel
from .solve import pattern_of

Seeds = Sequence[np.random.SeedSequence]
MOST_REDRAWS = 200


@record
class Population:
    """`fixed_effects` and `roots` are in the data's units, as in `Estimates`. `pattern` is the design's Z."""

    design: Design
    pattern: Pattern | None
    fixed_effects: Floats
    roots: Sequence[Floats]
    response_model: ResponseModel

    def on(self, design: Design) -> "Population":
        """The same parameters for other rows."""
        return replace(
            self, design=design, pattern=self.pattern and pattern_of(design, root_weights=design.root_weights)
        )

    def written_out(self) -> "Population":
        """With a row for each one that the weights count, since each of those has a response of its own."""
        rows = self.response_model.repeated_rows(self.design)
        return self if rows is None else self.on(without_weights(self.design, rows))

    def draw(self, seeds: Seeds) -> Floats:
        """Responses (seeds × rows) with new effects. A seed each makes a draw the same however work is divided."""
        generators = [np.random.default_rng(seed) for seed in seeds]
        fixed_part = self.design.fixed @ self.fixed_effects + self.design.offset_or_zero
        linear = np.tile(fixed_part, (len(seeds), 1))
        if self.pattern is not None:
            linear = self._with_effects(self.pattern, linear, generators)
        return self.response_model.draw(self.design, linear, generators)

    def _with_effects(self, pattern: Pattern, fixed_part: Floats, generators: Generators) -> Floats:
        """Effects that take a mean out of its range have no likelihood, so their levels are drawn again."""
        covariance = pattern_covariance(pattern, self.roots)
        normal = np.array([generator.standard_normal(pattern.effects) for generator in generators])
        for _ in range(MOST_REDRAWS):
            linear = fixed_part + (pattern.random @ pattern.draw_effects(covariance, normal).T).T
            is_invalid = ~self.response_model.is_valid(linear)  # draws × rows
            if not is_invalid.any():
                return linear
            for member in np.flatnonzero(is_invalid.any(axis=1)).tolist():
                places = np.unique(pattern.random[is_invalid[member]].indices)
                normal[member, places] = generators[member].standard_normal(len(places))
        raise CrossedError(
            f"Under the {self.response_model.link.name} link, these parameters give some rows a mean outside the "
            "response's range, so nothing can be drawn. Use smaller effects, or the family's usual link."
        )


def without_weights(design: Design, rows: Indices) -> Design:
    taken = design.take(rows)
    source = replace(taken.source, weights=None)
    return replace(taken, weights=None, source=source, recipe=replace(taken.recipe, weights=None))
