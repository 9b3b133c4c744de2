"""The parameter space that all objectives share: structured covariance blocks, then unbounded parameters.

A *state* is a point of the space: the block-diagonal matrix Σ, flattened, then the unbounded parameters.
A *step* has each block's θ, then the unbounded parameters. θ belongs to the *charts* around one Σ,
so a step means something only beside the state that it starts from.
Every array has a leading batch axis.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..algebra.pattern import Block
from ..covariance import Structure
from ..support import Floats, Indices, record
from .trust_region import Local, Objective

# A variance this small beside its sampling noise costs no likelihood to drop.
NEGLIGIBLE = 1e-9
# And one of about this share of its standard error costs less than a rough search can see.
ROUGHLY_NEGLIGIBLE = 1e-3


@record
class Space:
    """`blocks` in the order of their parameters, then a number of `unbounded` parameters.

    Σ has at least `least_width` columns. One that no block owns stays zero.
    """

    blocks: tuple[Block, ...] = ()
    unbounded: int = 0
    least_width: int = 0

    @classmethod
    def of(cls, terms: tuple[Block, ...], unbounded: int = 0) -> "Space":
        """The space whose Σ is that of a pattern's terms."""
        return cls(terms, unbounded, least_width=1)

    def with_block(self, structure: Structure, noise: float, levels: int) -> "Space":
        """With one more block, which comes last in Σ and in θ."""
        columns = slice(self.width, self.width + structure.size)
        parameters = slice(self.theta_count, self.theta_count + structure.parameter_count)
        block = Block(structure, columns, parameters, structure.identity, noise, levels)
        return replace(self, blocks=(*self.blocks, block))

    @cached_property
    def width(self) -> int:
        return max((block.columns.stop for block in self.blocks), default=self.least_width)

    @cached_property
    def theta_count(self) -> int:
        """The number of covariance parameters. A step has `unbounded` more."""
        return sum(block.structure.parameter_count for block in self.blocks)

    def states(self, covariance: Floats, unbounded: Floats | None = None) -> Floats:
        """From Σ (batch × width × width) and the unbounded parameters (batch × unbounded)."""
        flat = covariance.reshape(len(covariance), self.width**2)
        return flat if unbounded is None else np.concatenate([flat, unbounded], axis=1)

    def covariance(self, states: Floats) -> Floats:
        """Σ (batch × width × width)."""
        return states[:, : self.width**2].reshape(len(states), self.width, self.width)

    def rest(self, states: Floats) -> Floats:
        """The unbounded parameters (batch × unbounded)."""
        return states[:, self.width**2 :]

    def charts(self, states: Floats) -> "Charts":
        return Charts(self, self.covariance(states))

    def by_block(self, states: Floats, change: Callable[[Block, Floats], Floats]) -> Floats:
        """New states, in which each block is a function of itself and its present matrices."""
        old = self.covariance(states)
        new = np.zeros(old.shape)
        for block in self.blocks:
            block.of(new)[...] = change(block, block.of(old))
        return self.states(new, self.rest(states))

    def move(self, states: Floats, steps: Floats) -> Floats:
        """The states after `steps` (batch × (θ + unbounded))."""
        moved = self.by_block(states, lambda block, own: block.structure.move(own, steps[:, block.parameters]))
        self.rest(moved)[...] += steps[:, self.theta_count :]
        return moved

    def inside(self, states: Floats, clearance: float = 1) -> Floats:
        """Nearby states that are clear of the boundary, by a multiple of the sampling noise.

        The blocks of `states` may be any symmetric matrices, so this turns a guess into a start.
        """
        return self.by_block(states, lambda block, own: block.structure.inside(own, clearance * block.noise))

    def clear_of_boundary(self, covariance: Floats, clearance: float = 1) -> Floats:
        """The same for a batch of Σ alone."""
        return self.covariance(self.inside(self.states(covariance), clearance))

    def in_data_units(self, changes: Floats) -> list[tuple[Floats, Floats]]:
        """Changes in Σ, as two factors of those in each block in the data's units."""
        return [(block.transform @ block.of(changes), block.transform) for block in self.blocks]

    def open_directions(self, covariance: Floats) -> Floats:
        """∂Σ/∂θ a little inside the boundary, in units of `step_scale`. They span a linear structure."""
        charts = Charts(self, self.clear_of_boundary(covariance))
        return charts.directions * charts.step_scale[..., None, None]

    def snap(self, states: Floats, is_rough: bool = False) -> Floats:
        """The states with each negligible variance set to zero. A search that `is_rough` stops further from that."""

        def snapped(block: Block, own: Floats) -> Floats:
            share = ROUGHLY_NEGLIGIBLE / block.levels**0.5 if is_rough else NEGLIGIBLE
            return block.structure.snap(own, share * block.noise)

        return self.by_block(states, snapped)


class SpaceObjective(Objective):
    space: Space

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        return self.space.move(states, steps)


class WithTerm(SpaceObjective):
    """An objective plus a `term`, which gives its own model at some states, with the exact Hessian or a cheaper one."""

    def __init__(self, objective: SpaceObjective, term: Callable[[Floats, bool], Local]) -> None:
        self.objective = objective
        self.term = term
        self.space = objective.space
        self.tolerance = objective.tolerance

    def local(self, states: Floats, members: Indices, exact: bool) -> Local:
        return self.objective.local(states, members, exact).plus(self.term(states, exact))

    def move(self, states: Floats, steps: Floats, members: Indices) -> Floats:
        return self.objective.move(states, steps, members)


class Charts:
    """The parameters θ around a batch of Σ, and the chain rule from Σ to them.

    Σ = axes · diag(sds²) · axes′, where no SD is quite zero.
    """

    def __init__(self, space: Space, covariance: Floats) -> None:
        self.space = space
        self.covariance = covariance
        self._own = [block.structure.chart(block.of(covariance), block.noise) for block in space.blocks]
        self.axes = np.zeros(covariance.shape)  # batch × width × width
        self.sds = np.ones(covariance.shape[:-1])  # batch × width
        # How far each θ moves before the likelihood changes its shape (batch × θ).
        self.step_scale = np.empty((len(covariance), space.theta_count))
        for block, chart in zip(space.blocks, self._own, strict=True):
            self.axes[:, block.columns, block.columns] = chart.axes
            self.sds[:, block.columns] = chart.sds
            self.step_scale[:, block.parameters] = chart.step_scale

    @cached_property
    def directions(self) -> Floats:
        """∂Σ/∂θ (batch × θ × width × width)."""
        width = self.space.width
        directions = np.zeros((*self.step_scale.shape, width, width))
        for block, chart in zip(self.space.blocks, self._own, strict=True):
            directions[:, block.parameters, block.columns, block.columns] = chart.directions
        return directions

    def slopes(self, gradient: Floats) -> Floats:
        """The gradient in θ (batch × θ) of a function with this `gradient` in Σ."""
        batch, count = self.step_scale.shape
        entries = self.space.width**2
        return np.vecdot(self.directions.reshape(batch, count, entries), gradient.reshape(batch, 1, entries))

    def curvature(self, gradient: Floats) -> Floats:
        """What the charts' own bending adds to that function's Hessian in θ (batch × θ × θ)."""
        batch, count = self.step_scale.shape
        curvature = np.zeros((batch, count, count))
        for block, chart in zip(self.space.blocks, self._own, strict=True):
            curvature[:, block.parameters, block.parameters] = chart.curvature(block.of(gradient))
        return curvature

    def local(
        self,
        value: Floats,
        covariance_gradient: Floats,
        rest_gradient: Floats,
        hessian: Floats,
        rest_scale: Floats | float,
        rounding: Floats,
    ) -> Local:
        """An objective's quadratic model, as the optimiser takes it.

        `covariance_gradient` is the symmetric G with d value = tr(G dΣ); only its blocks are read.
        `rest_gradient` is batch × unbounded. `hessian` is along `directions` and then the unbounded
        parameters, as if Σ were linear in θ. `rest_scale` is a long step in each unbounded parameter.
        """
        count = self.space.theta_count
        gradient = np.concatenate([self.slopes(covariance_gradient), rest_gradient], axis=1)
        hessian = hessian.copy()
        hessian[:, :count, :count] += self.curvature(covariance_gradient)
        step_scale = np.empty(gradient.shape)
        step_scale[:, :count] = self.step_scale
        step_scale[:, count:] = rest_scale
        return Local(value, gradient, hessian, step_scale, rounding)
