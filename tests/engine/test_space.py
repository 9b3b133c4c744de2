"""The shared parameter space, on an objective whose optimum is known: a normal sample's deviance."""

import numpy as np
from numpy.testing import assert_allclose

from sm_crossed.covariance import structure_named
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
