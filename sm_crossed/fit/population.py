"""A model with known parameters, from which responses are drawn."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..algebra.pattern import Pattern
from ..design.build import Design
from ..support.arrays import Floats
from ..support.record import record
from .estimates import pattern_covariance
from .response import ResponseModel
from .solve import pattern_of

Seeds = Sequence[np.random.SeedSequence]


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

    def draw(self, seeds: Seeds) -> Floats:
        """Responses (seeds × rows) with new effects. A seed each makes a draw the same however work is divided."""
        generators = [np.random.default_rng(seed) for seed in seeds]
        fixed_part = self.design.fixed @ self.fixed_effects + self.design.offset_or_zero
        linear = np.tile(fixed_part, (len(seeds), 1))
        if self.pattern is not None:
            normal = np.array([generator.standard_normal(self.pattern.effects) for generator in generators])
            effects = self.pattern.draw_effects(pattern_covariance(self.pattern, self.roots), normal)
            linear += (self.pattern.random @ effects.T).T
        return self.response_model.draw(self.design, linear, generators)
