"""What every covariance structure must do, and the Toeplitz structure from formula to intervals."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats

import sm_crossed as smc
from sm_crossed.covariance import STRUCTURES, structure_named
from sm_crossed.covariance.stationary import OneCorrelation
from tests import dense
from tests.helpers import fit

pytestmark = pytest.mark.usefixtures("one_thread")

SHAPES = [(name, 4, False, None) for name in STRUCTURES if name != "rr"]
SHAPES += [(name, 4, True, None) for name, kind in STRUCTURES.items() if True in kind.homogeneous_choices]
SHAPES += [("diag", 4, False, ("a", "b", "b", "c")), ("rr", 4, False, None, 2)]


@pytest.fixture(params=SHAPES, ids=str)
def structure(request):
    return structure_named(*request.param)


@pytest.fixture
def covariance(structure):
    half = np.random.default_rng(0).normal(size=(2, 4, 6))
    return structure.nearest(half @ half.mT / 6, 0.1)


def test_a_chart_has_the_derivatives_of_its_moves(structure, covariance):
    rng = np.random.default_rng(1)
    chart = structure.chart(covariance, 0.1)
    step = rng.normal(0, 1e-4, (2, structure.parameter_count))
    gradient = rng.normal(size=(2, 4, 4))
    gradient += gradient.mT
    up = structure.move(covariance, step)
    down = structure.move(covariance, -step)
    assert_allclose((up - down) / 2, np.einsum("bs,bsij->bij", step, chart.directions), atol=1e-10)
    bend = np.einsum("bs,bst,bt->b", step, chart.curvature(gradient), step)
    assert_allclose(((up + down - 2 * covariance) * gradient).sum((1, 2)), bend, rtol=1e-4)
    assert_allclose(chart.axes * chart.sds[:, None] ** 2 @ chart.axes.mT, covariance, atol=1e-12)
    assert_allclose(structure.chart(covariance[:1], 0.1).directions, chart.directions[:1], atol=1e-12)


def test_any_step_gives_a_covariance_matrix(structure, covariance):
    steps = np.random.default_rng(2).normal(0, 3, (40, structure.parameter_count))
    moved = structure.move(covariance.repeat(20, axis=0), steps)
    variances = np.linalg.eigvalsh(moved)
    assert (variances[:, 0] >= -1e-12 * variances[:, -1]).all()


def test_the_parameters_rebuild_the_matrix(structure, covariance):
    assert len({row.name for row in structure.parameters("wxyz")}) == structure.parameter_count
    if structure.name == "rr":  # Its parameters leave some signs open.
        return
    rebuilt = structure.assemble(structure.variances(covariance), structure.correlations(covariance))
    assert_allclose(rebuilt, covariance, atol=1e-12)


def test_each_parameter_can_be_set(structure, covariance):
    old = covariance[0]
    for row in structure.parameters("wxyz", old):
        if row.kind == "sd":
            new = structure.with_scaled_sd(old, structure.identity, row, 2)
            assert_allclose(new[row.entries], 4 * old[row.entries])
        else:
            new = structure.with_correlation(old, structure.identity, row, 0.97)
            assert_allclose((new / np.sqrt(np.outer(new.diagonal(), new.diagonal())))[row.entries], 0.97)
        assert_allclose(structure.nearest(new[None], 0)[0], new, atol=1e-10)


@pytest.mark.parametrize("homogeneous", [True, False])
@pytest.mark.slow
def test_a_toeplitz_term_against_dense_likelihoods(homogeneous):
    rng = np.random.default_rng(5)
    g, time, _ = np.indices((20, 3, 2)).reshape(3, -1)[:, rng.random(120) < 0.9]
    effects = rng.multivariate_normal(np.zeros(3), 4 * linalg.toeplitz([1, 0.1, -0.3]), 20)
    y = effects[g, time] + rng.normal(size=len(g))
    found = fit(f"y ~ toep(0 + C(time) | g, hom = {str(homogeneous).upper()})", {"y": y, "g": g, "time": time}, False)

    def deviance(values):
        *sds, first, second = values
        covariance = linalg.toeplitz([1, first, second]) * np.outer(sds, sds)
        random = dense.term_covariance(g, np.eye(3)[time], covariance)
        return dense.deviance(y, np.ones((len(y), 1)), np.eye(len(y)) + random, False)

    bounds = [(0.5, 5)] * (1 if homogeneous else 3) + [(-0.7, 0.7), (-0.7, 0.7)]
    best = optimize.minimize(deviance, np.mean(bounds, axis=1), bounds=bounds)
    assert -2 * found.llf == pytest.approx(best.fun, abs=1e-5)
    assert_allclose(found.params[["toep lag1 Corr", "toep lag2 Corr"]], best.x[-2:], atol=1e-3)
    end = found.confint(parameters="cor_lag2|g").upper.item()
    held = optimize.minimize(deviance, best.x, bounds=[*bounds[:-1], (end, end)])
    assert held.fun - best.fun == pytest.approx(stats.chi2.ppf(0.95, 1), abs=2e-3)


class MovingAverage(OneCorrelation):
    """Only neighbours are correlated."""

    name = "ma1"
    homogeneous_choices = (True, False)
    is_ordered = True

    @property
    def lowest_correlation(self):
        return -0.5

    @property
    def correlation_entries(self):
        return np.eye(self.size, k=-1, dtype=bool)[None]

    def correlations_at(self, angles):
        return -np.cos(2 * angles) / 2

    def angles_of(self, correlations):
        return np.arccos(np.clip(-2 * correlations, -1, 1)) / 2

    def by_lag(self, correlations):
        return (np.arange(self.size) == 0) + (np.arange(self.size) == 1) * correlations


@pytest.mark.parametrize("in_residuals", [False, True])
def test_a_new_structure_takes_one_class(in_residuals, monkeypatch):
    monkeypatch.setitem(STRUCTURES, "ma1", MovingAverage)
    rng = np.random.default_rng(6)
    g, time, _ = np.indices((30, 4, 1 if in_residuals else 2)).reshape(3, -1)
    y = rng.multivariate_normal(np.zeros(4), 4 * linalg.toeplitz([1, 0.3, 0, 0]), 30)[g, time] + rng.normal(size=len(g))
    data = {"y": y, "g": g, "time": time}
    if in_residuals:
        found = fit("y ~ time", data, False, residual="ma1(time | g)")
    else:
        found = fit("y ~ time + ma1(0 + C(time) | g)", data, False)

    def deviance(values):
        random = dense.term_covariance(g, np.eye(4)[time], values[0] * linalg.toeplitz([1, values[1], 0, 0]))
        noise = 0 if in_residuals else np.eye(len(y))
        return dense.deviance(y, np.column_stack([np.ones(len(y)), time]), random + noise, False)

    best = optimize.minimize(deviance, [4, 0], bounds=[(0.5, 20), (-0.5, 0.5)])
    again = pickle.loads(pickle.dumps(found))
    assert -2 * again.llf == pytest.approx(best.fun, abs=1e-5)
    assert f"{best.x[1]:.2f}" in str(smc.table(again))
    assert "time" in str(again.summary())
    if in_residuals:
        larger = fit("y ~ time + I(time^2)", data, False, residual="ma1(time | g)")
        assert smc.anova(again, larger).df.iloc[1] == 1
    intervals = again.confint()
    lower = intervals.lower[intervals.index.str.startswith("cor|")].item()
    held = optimize.minimize(deviance, best.x, bounds=[(0.5, 20), (lower, lower)])
    assert held.fun - best.fun == pytest.approx(stats.chi2.ppf(0.95, 1), abs=2e-3)
