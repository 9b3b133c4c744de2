"""The shared parameter space, on an objective whose optimum is known: a normal sample's deviance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sm_crossed.covariance import structure_named
from sm_crossed.optimise.profile import ConstrainedProfile, HeldExponential, HeldLinear, held_entry
from sm_crossed.optimise.space import Charts, Space
from sm_crossed.optimise.trust_region import minimise


class NormalSample:
    """The deviance of independent rows from N(μ, Σ), whose means μ are the unbounded parameters."""

    tolerance = 1e-12

    def __init__(self, rows, structures):
        self.rows = rows
        self.space = Space(unbounded=rows.shape[1])
        for structure in structures:
            self.space = self.space.with_block(structure, noise=0.01, levels=len(rows))

    def local(self, states, members, exact):
        count = len(self.rows)
        charts = Charts(self.space, self.space.covariance(states))
        precision = np.linalg.inv(charts.covariance)
        errors = self.rows - self.space.rest(states)[:, None]
        scores = errors @ precision
        squares = scores.mT @ scores
        total = scores.sum(axis=1)
        value = count * np.linalg.slogdet(charts.covariance)[1] + (scores * errors).sum((1, 2))
        turned = precision[:, None] @ charts.directions
        among = np.einsum("bsij,btjk,bki->bst", charts.directions, turned, 2 * squares - count * precision)
        mixed = 2 * np.einsum("bsij,bj->bsi", turned, total)
        hessian = np.block([[(among + among.mT) / 2, mixed], [mixed.mT, 2 * count * precision]])
        return charts.local(value, count * precision - squares, -2 * total, hessian, 1.0, 1e-14 * abs(value))

    def move(self, states, steps, members):
        return self.space.move(states, steps)

    def fitted(self):
        width = self.space.width
        start = self.space.inside(self.space.states(np.eye(width)[None], np.zeros((1, width))))
        return minimise(self, start)


def sample(width, count=40):
    rng = np.random.default_rng(3)
    return 2 + rng.normal(size=(count, width)) + rng.normal(size=(count, 1))


def test_blocks_and_unbounded_parameters_reach_their_closed_forms():
    rows = sample(5)
    objective = NormalSample(rows, [structure_named("us", 3, False), structure_named("diag", 2, True)])
    found = objective.fitted()
    expected = np.zeros((5, 5))
    expected[:3, :3] = np.cov(rows[:, :3].T, bias=True)
    expected[3:, 3:] = rows[:, 3:].var(axis=0).mean() * np.eye(2)
    assert found.certified[0]
    assert_allclose(objective.space.covariance(found.states)[0], expected, atol=1e-6)
    assert_allclose(objective.space.rest(found.states)[0], rows.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("thorough", [False, True])
def test_profiles_equal_their_closed_forms(thorough):
    rows = sample(3)
    count = len(rows)
    objective = NormalSample(rows, [structure_named("us", 3, False)])
    found = objective.fitted()
    space = objective.space
    held = [
        held_entry(space, (0, 1, 1)),
        held_entry(space, (0, 2, 0)),
        HeldLinear(space, [1, -1, 0]),
        HeldExponential(space, [0, 0, 1], unit=2),
    ]

    def rises(sd, rho, difference, exponential):
        ratio = rows[:, 1].var() / sd**2
        observed = np.corrcoef(rows.T)[2, 0]
        differences = rows[:, 0] - rows[:, 1]
        return count * np.array(
            [
                ratio - np.log(ratio) - 1,
                np.log((1 - rho * observed) ** 2 / (1 - rho**2) / (1 - observed**2)),
                np.log1p((differences.mean() - difference) ** 2 / differences.var()),
                np.log1p((rows[:, 2].mean() - np.log(exponential / 2)) ** 2 / rows[:, 2].var()),
            ]
        )

    targets = np.array([0.9, -0.2, 0.7, 9.0])
    profile = ConstrainedProfile(objective, found.states, found.value[0], held)
    found_rises, slopes = profile.point(np.arange(4), targets, thorough)
    assert_allclose(found_rises, rises(*targets), atol=1e-6)
    assert_allclose(slopes, (rises(*targets + 1e-6) - rises(*targets - 1e-6)) / 2e-6, rtol=1e-3)
