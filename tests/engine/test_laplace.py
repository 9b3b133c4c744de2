"""Laplace's deviance against a dense calculation, and its derivatives against differences."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import sm_crossed as smc
from sm_crossed.kinds.generalised.objective import LaplaceDeviance
from sm_crossed.kinds.generalised.search import ONLY
from sm_crossed.kinds.generalised.setup import prepare


def synthetic(rows=180, seed=0):
    random = np.random.default_rng(seed)
    pupil = np.arange(rows) // 6
    data = pd.DataFrame({"pupil": pupil, "school": pupil // 5, "item": random.integers(7, size=rows)})
    data["x"] = random.normal(size=rows)
    data["f"] = random.choice(["a", "b", "c"], rows)
    data["w"] = random.uniform(0.5, 2, rows)
    linear = 0.3 * data.x + random.normal(0, 0.6, rows)[pupil] + random.normal(0, 0.4, 7)[data["item"]]
    data["binary"] = random.random(rows) < special.expit(linear)
    data["hits"] = random.binomial(6, special.expit(linear + random.normal(size=rows)))
    data["count"] = random.poisson(np.exp(1 + linear) * random.gamma(3, 1 / 3, rows)) * (random.random(rows) > 0.2)
    data["amount"] = random.gamma(20, np.exp(linear / 3) / 20)
    data["share"] = special.expit(linear + random.normal(0, 0.5, rows))
    data["rating"] = np.digitize(linear + random.logistic(size=rows), [-1, 0, 1.5])
    return data


def prepared(formula, family, **options):
    return prepare(smc.mixedglm(formula, synthetic(), family, **options)._design_to_fit())


MODELS = [
    ("binary ~ x + (x | pupil) + (1 | item)", "binomial", {"link": "probit"}),
    ("binary ~ x + (1 | school/pupil)", "binomial", {"link": "cloglog", "weights": "w"}),
    ("cbind(hits, 6 - hits) ~ x + (x || pupil)", "betabinomial", {}),
    ("count ~ x + offset(log(w)) + cs(0 + f | school)", "poisson", {"hurdle": "~ x"}),
    ("count ~ x + (1 | pupil) + (1 | item)", "negativebinomial", {"zero_inflation": "~ 1", "dispersion": "~ x"}),
    ("amount ~ x + (1 | pupil) + (x | item)", "gamma", {"link": "identity"}),
    ("share ~ x + ar1(0 + f | pupil)", "beta", {}),
    ("rating ~ x + (x | school) + (1 | item)", "ordinal", {"link": "probit"}),
]


@pytest.mark.parametrize("formula, family, options", MODELS)
def test_derivatives_equal_differences(formula, family, options):
    model = prepared(formula, family, **options)
    space = model.problem.space
    state = space.inside(model.start, 0.5)
    objective = LaplaceDeviance(model.problem, model.first_guess)
    objective.at(state, ONLY)
    local = objective.local(state, ONLY, exact=True)

    # Along a few random directions, five values give the slope and the curvature.
    steps = np.random.default_rng(1).normal(size=(4, local.gradient.shape[1])) * local.step_scale
    size = 4e-3
    moves = (size * np.arange(-2, 3)[:, None, None] * steps).reshape(20, -1)
    values = objective.at(space.move(state.repeat(20, axis=0), moves), ONLY.repeat(20)).at.value.reshape(5, 4)
    slopes = np.array([1, -8, 0, 8, -1]) @ values / (12 * size)
    curvatures = np.array([-1, 16, -30, 16, -1]) @ values / (12 * size**2)
    assert_allclose(steps @ local.gradient[0], slopes, rtol=1e-4)
    assert_allclose(np.vecdot(steps @ local.hessian[0], steps), curvatures, rtol=1e-4)


def test_the_deviance_is_laplaces_approximation():
    data = synthetic()
    fit = smc.mixedglm("binary ~ x + (1 | pupil) + (1 | item)", data, "binomial", link="probit").fit(nagq=1)
    sds = np.sqrt([covariance[0, 0] for covariance in fit._fit.covariances])
    assert sds.min() > 0.1
    scaled = np.hstack([pd.get_dummies(data[name]) * sd for name, sd in zip(["pupil", "item"], sds, strict=True)])
    signs = 2 * data.binary.to_numpy() - 1
    fixed = (fit.fe_params["Intercept"] + fit.fe_params["x"] * data.x).to_numpy()

    def rows_at(effects):
        signed = signs * (fixed + scaled @ effects)
        ratio = np.exp(stats.norm.logpdf(signed) - special.log_ndtr(signed))
        return special.log_ndtr(signed).sum(), signs * ratio, ratio * (signed + ratio)

    mode = optimize.root(lambda effects: scaled.T @ rows_at(effects)[1] - effects, np.zeros(37), tol=1e-12).x
    density, _, weights = rows_at(mode)
    determinant = np.linalg.slogdet(np.eye(37) + scaled.T * weights @ scaled)[1]
    assert -2 * fit.llf == pytest.approx(-2 * density + mode @ mode + determinant, abs=1e-7)
