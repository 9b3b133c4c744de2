"""Quadrature against brute-force integration, and its derivatives against finite differences."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc
from sm_crossed.kinds.generalised.objective import LaplaceDeviance
from sm_crossed.kinds.generalised.quadrature import QuadratureDeviance
from sm_crossed.kinds.generalised.setup import prepare

ONLY = np.zeros(1, dtype=int)


def synthetic(levels=14, seed=2):
    """Clusters of 1 to 9 rows, with a response for each family."""
    generator = np.random.default_rng(seed)
    group = generator.permutation(np.arange(levels).repeat(generator.integers(1, 10, levels)))
    x, z = generator.normal(size=(2, len(group)))
    effects = generator.normal(size=(levels, 2))[group]
    eta = 0.2 + 0.5 * x + effects[:, 0] + 0.6 * effects[:, 1] * x
    latent = eta + generator.logistic(size=len(group))
    counts = generator.poisson(np.exp(0.5 + 0.7 * eta) * generator.gamma(3, 1 / 3, len(group)))
    return pd.DataFrame(
        {
            "g": group,
            "x": x,
            "z": z,
            "w": generator.uniform(0.5, 2, len(group)),
            "hit": latent > 0,
            "rating": np.digitize(latent, [-1, 0, 1.5]),
            "count": counts,
            "amount": generator.gamma(4, np.exp(0.5 * eta) / 4),
        }
    )


def prepared_for(formula, data, family, **arguments):
    return prepare(smc.mixedglm(formula, data, family, **arguments)._design_to_fit())


def quadrature(prepared, points, responses=None):
    return QuadratureDeviance(prepared.problem, prepared.first_guess, responses, points=points)


def brute_force(data, root, log_density):
    """The deviance by the trapezium rule on a fixed grid, from `log_density(rows, random part)`."""
    line = np.linspace(-8, 8, 801 if len(root) == 1 else 121)
    grid = np.stack(np.meshgrid(*[line] * len(root)), axis=-1).reshape(-1, len(root))
    log_weights = (stats.norm.logpdf(grid) + np.log(line[1] - line[0])).sum(axis=1)
    total = 0.0
    for _, rows in data.groupby("g"):
        columns = np.column_stack([np.ones(len(rows)), rows.x])[:, : len(root)]
        total += special.logsumexp(log_density(rows, grid @ (columns @ root).T).sum(axis=1) + log_weights)
    return -2 * total


def logistic(rows, random):
    eta = 0.3 - 0.4 * rows.x.to_numpy() + random
    return special.log_expit(np.where(rows.hit, eta, -eta))


def negative_binomial(rows, random):
    mean = np.exp(0.3 - 0.4 * rows.x.to_numpy() + random)
    return rows.w.to_numpy() * stats.nbinom.logpmf(rows["count"], 2, 2 / (2 + mean))


@pytest.mark.parametrize(("term", "root"), [("1", [[1.3]]), ("x", [[1.1, 0], [-0.4, 0.6]]), ("x", [[1, 0], [0.5, 0]])])
@pytest.mark.parametrize("family", ["binomial", "negativebinomial"])
def test_quadrature_is_the_integral(family, term, root):
    data = synthetic()
    root = np.array(root, dtype=float)
    if family == "binomial":
        prepared = prepared_for(f"hit ~ x + ({term} | g)", data, family)
        state = prepared.state_of([root], np.array([0.3, -0.4]))
        expected = brute_force(data, root, logistic)
    else:
        prepared = prepared_for(f"count ~ x + ({term} | g)", data, family, weights="w")
        state = prepared.state_of([root], np.array([0.3, -0.4, np.log(2)]))
        expected = brute_force(data, root, negative_binomial)
    assert_allclose(quadrature(prepared, 41).local(state, ONLY, False).value, expected, rtol=0, atol=1e-7)


MODELS = [
    ("hit ~ x + (1 | g)", "binomial", {"link": "cloglog"}),
    ("hit ~ 1 + (x | g)", "binomial", {}),
    ("rating ~ x + (x | g)", "ordinal", {"link": "probit", "weights": "w"}),
    ("count ~ x + (x || g)", "negativebinomial", {"zero_inflation": "~ z", "dispersion": "~ z"}),
    ("amount ~ x + offset(z / 9) + (x + z | g)", "gamma", {}),
]


def tilted_start(prepared):
    space = prepared.problem.space
    steps = 0.15 * np.cos(np.arange(space.theta_count + space.unbounded))
    return space.move(space.inside(prepared.start), steps[None])


@pytest.mark.parametrize(("formula", "family", "arguments"), MODELS)
def test_one_point_is_laplaces_approximation(formula, family, arguments):
    prepared = prepared_for(formula, synthetic(), family, **arguments)
    state = tilted_start(prepared)
    modes = LaplaceDeviance(prepared.problem, prepared.first_guess).at(state, ONLY).at.linear
    expected = LaplaceDeviance(prepared.problem, modes).local(state, ONLY, True)
    found = quadrature(prepared, 1).local(state, ONLY, True)
    assert_allclose(found.value, expected.value, rtol=1e-10)
    assert_allclose(found.gradient, expected.gradient, atol=1e-6)
    assert_allclose(found.hessian, expected.hessian, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(("formula", "family", "arguments"), MODELS)
def test_the_gradient_is_exact_however_few_the_points(formula, family, arguments):
    prepared = prepared_for(formula, synthetic(), family, **arguments)
    objective = quadrature(prepared, 2)
    state = tilted_start(prepared)
    local = objective.local(state, ONLY, True)
    direction = np.sin(1 + np.arange(local.gradient.shape[1])) * local.step_scale
    step = 1e-4
    ahead, behind = (
        objective.local(objective.space.move(state, sign * step * direction), ONLY, False).value for sign in (1, -1)
    )
    assert_allclose((ahead - behind) / (2 * step), np.vecdot(local.gradient, direction), rtol=1e-6, atol=1e-6)
    curvature = (direction @ local.hessian[0] @ direction.T)[0]
    assert_allclose((ahead - 2 * local.value + behind) / step**2, curvature, rtol=1e-4)


@pytest.mark.parametrize(("formula", "family", "arguments"), MODELS[:2] + MODELS[3:4])
def test_with_many_points_louis_gives_the_hessian(formula, family, arguments, monkeypatch):
    prepared = prepared_for(formula, synthetic(), family, **arguments)
    objective = quadrature(prepared, 21)
    state = tilted_start(prepared)
    louis = objective.local(state, ONLY, False).hessian
    monkeypatch.setattr("sm_crossed.kinds.generalised.quadrature.LOUIS_ERROR", 0)
    assert_allclose(louis, objective.local(state, ONLY, True).hessian, atol=2e-3)


def test_identical_clusters_are_merged_and_a_batch_is_its_members():
    generator = np.random.default_rng(1)
    data = pd.DataFrame({"g": np.arange(1500) // 3, "x": np.arange(1500) % 3})
    data["hit"] = generator.random(1500) < generator.random(500).repeat(3)
    data = data.sample(1400, random_state=1)
    prepared = prepared_for("hit ~ x + (1 | g)", data, "binomial")
    merged = quadrature(prepared, 7)
    assert sum(len(panel.counts) for panel in merged.panels) <= 26
    values = prepared.problem.rows.values
    batch = quadrature(prepared, 7, np.stack([values[::-1], values]))
    together = batch.local(prepared.start.repeat(2, axis=0), np.arange(2), False)
    alone = merged.local(prepared.start, ONLY, False)
    for part, expected in zip(together[:3], alone[:3], strict=True):
        assert_allclose(part[1], expected[0], rtol=1e-8, atol=1e-7)
    assert together.value[0] != pytest.approx(alone.value[0])
