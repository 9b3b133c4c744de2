"""A family that the user wrote, against a likelihood that is integrated by brute force."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import sm_crossed as smc
from sm_crossed.families import IDENTITY, Dispersed, Law, Log, exp, softplus


class Logistic(Dispersed):
    name = "logistic"
    links = (IDENTITY,)
    powers = (("spread", 1.0),)
    is_discrete = False
    eta_bounds = (-np.inf, np.inf)

    def jet(self, rows, eta, others):
        (log_spread,) = others
        z = (eta - rows.values) * (-log_spread).through(exp)
        return z - z.through(softplus) * 2.0 - log_spread

    def start_eta(self, rows):
        return rows.values

    def moment_estimate(self, rows, mean):
        return np.std(rows.values - mean) / 1.8

    def law(self, rows, eta, own):
        return Law(stats.logistic, (eta, self.dispersion(rows, own)))

    def variance(self, rows, eta, own):
        return (np.pi * self.dispersion(rows, own)) ** 2 / 3 + 0 * eta


class Exponential(smc.Family):
    name = "exponential"
    links = (Log(),)
    is_discrete = False
    eta_bounds = (-np.inf, np.inf)

    def jet(self, rows, eta, others):
        return -eta - (-eta).through(exp) * rows.values

    def start_eta(self, rows):
        return np.log(rows.values)

    def variance(self, rows, eta, own):
        return np.exp(2 * eta)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.arange(15).repeat(6), "x": rng.normal(size=90)})
    eta = -1 + table.x + rng.normal(size=15)[table.g]
    return table.assign(y=eta + rng.logistic(0, 0.6, 90), wait=rng.exponential(np.exp(eta)))


@pytest.fixture(scope="module")
def found(rows):
    return smc.mixedglm("y ~ x + (1 | g)", rows, Logistic()).fit(nagq=25)


def test_the_optimum_is_that_of_a_sum_over_a_grid(rows, found):
    grid = np.linspace(-8, 8, 401)[:, None]

    def negative_log_likelihood(parameters):
        intercept, slope, variance, log_spread = parameters
        means = intercept + slope * rows.x.to_numpy() + np.sqrt(variance) * grid
        by_level = stats.logistic.logpdf(rows.y, means, np.exp(log_spread)).reshape(-1, 15, 6).sum(axis=2)
        return -special.logsumexp(by_level + stats.norm.logpdf(grid), axis=0, b=0.04).sum()

    best = optimize.minimize(negative_log_likelihood, [-1, 1, 1, -0.5])
    assert found.llf == pytest.approx(-best.fun, abs=1e-6)
    assert_allclose(found.params, best.x, atol=1e-4)


def test_it_predicts_simulates_and_is_kept_by_derived_fits(rows, found):
    assert "logistic, identity link" in str(found.summary())
    assert_allclose(found.predict(rows), found.fe_params["Intercept"] + found.fe_params["x"] * rows.x)
    draws = np.asarray(found.simulate(400, seed=1))
    assert draws.var(axis=1).mean() == pytest.approx(found.cov_re.iloc[0, 0] + found._fit.residual_variance, rel=0.1)
    smaller = smc.mixedglm("y ~ (1 | g)", rows, Logistic()).fit(nagq=25)
    assert found.update(". ~ . - x").llf == pytest.approx(smaller.llf)
    assert np.isfinite(found.parametric_bootstrap(3, seed=1).draws).all(axis=None)
    assert found.overdispersion().p.dispersion > 0.05


@pytest.mark.parametrize("remove_data", [False, True])
def test_it_is_saved_by_reference(rows, found, tmp_path, remove_data):
    pickle.loads(pickle.dumps(found)).save(tmp_path / "fit.pkl", remove_data=remove_data)
    opened = smc.load(tmp_path / "fit.pkl")
    assert opened.llf == found.llf
    assert_allclose(opened.predict(rows), found.predict(rows))


def test_it_takes_a_hurdle_and_needs_a_law_only_to_draw(rows):
    plain = smc.mixedglm("wait ~ x + (1 | g)", rows[rows.x < 1], Exponential()).fit(nagq=1)
    with_zeros = rows.assign(wait=rows.wait * (rows.x < 1))
    hurdle = smc.mixedglm("wait ~ x + (1 | g)", with_zeros, Exponential(), hurdle="~ 1").fit(nagq=1)
    assert_allclose(hurdle.fe_params, plain.fe_params, atol=1e-4)
    with pytest.raises(smc.CrossedError, match="law"):
        plain.simulate(1)


def test_a_family_must_say_what_it_is(rows):
    def without(attribute, **changes):
        members = {name: value for name, value in vars(Exponential).items() if name != attribute and name[0] != "_"}
        return type("Mine", (smc.Family,), members | changes)()

    with pytest.raises(TypeError, match="eta_bounds"):
        without("eta_bounds")
    for family, link, message in [
        (without("is_discrete"), None, "must state its is_discrete"),
        (without("name", name="Gamma"), None, "a name of its own"),
        (Exponential, None, "Call it"),
        (Exponential("log"), None, "smc.families"),
        (Exponential(), "identity", "gives another"),
    ]:
        with pytest.raises(smc.CrossedError, match=message):
            smc.mixedglm("wait ~ x + (1 | g)", rows, family, link=link)
