"""Censored responses: against survival's `survreg`, against direct integration, and what they refuse."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc
from tests.families.test_shapes import DATA, R, assert_as_in_r

TIMES = DATA.fillna({"lower": -np.inf, "upper": np.inf}).dropna()
LAWS = {
    "gaussian": lambda eta, sigma: stats.norm(eta, sigma),
    "lognormal": lambda eta, sigma: stats.lognorm(sigma, scale=np.exp(eta)),
    "weibull": lambda eta, sigma: stats.weibull_min(1 / sigma, scale=np.exp(eta)),
}
FORMULA = "interval(lower, upper) ~ x + (1 | subject)"


@pytest.mark.parametrize("family", LAWS)
def test_fits_are_survregs(family):
    fit = smc.mixedglm("interval(lower, upper) ~ a + x + offset(log(hours) / 10)", TIMES, family, weights="w").fit()
    assert_as_in_r(fit, ("mean", "dispersion"), R[family])


@pytest.mark.parametrize("family", LAWS)
def test_the_likelihood_is_the_integral_and_is_at_its_peak(family):
    fit = smc.mixedglm(FORMULA, TIMES, family).fit(nagq=25)
    nodes, width = np.linspace(-7, 7, 141, retstep=True)
    levels = pd.get_dummies(TIMES.subject).to_numpy(float)

    def llf(intercept, slope, variance, log_sigma):
        law = LAWS[family](intercept + slope * TIMES.x.to_numpy() + variance**0.5 * nodes[:, None], np.exp(log_sigma))
        rows = np.where(TIMES.lower == TIMES.upper, law.pdf(TIMES.lower), law.sf(TIMES.lower) - law.sf(TIMES.upper))
        by_level = np.log(rows + 1e-300) @ levels + stats.norm.logpdf(nodes)[:, None]
        return special.logsumexp(by_level, axis=0, b=width).sum()

    params = fit.params.to_numpy()
    assert fit.llf == pytest.approx(llf(*params), abs=1e-6)
    slopes = [llf(*params + step) - llf(*params - step) for step in np.diag(fit.bse) / 100]
    assert_allclose(slopes, 0, atol=1e-4)


def test_equal_ends_are_the_plain_response_and_zero_is_an_open_end():
    plain, exact = (
        smc.mixedglm(f"{y} ~ x + (1 | subject)", DATA, "gaussian").fit() for y in ("score", "interval(score, score)")
    )
    assert_allclose(exact.coef_table(), plain.coef_table(), rtol=1e-4, atol=1e-12)
    from_zero = smc.mixedglm(FORMULA, TIMES.assign(lower=TIMES.lower.clip(0)), "weibull").fit()
    assert from_zero.llf == pytest.approx(smc.mixedglm(FORMULA, TIMES, "weibull").fit().llf, abs=1e-6)


def test_a_detection_limit_far_from_zero_with_rows_that_merge():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.integers(0, 30, 3000), "x": rng.integers(0, 2, 3000)})
    y = np.round(1e6 + data.x + rng.normal(0, 3, 30)[data.g] + rng.normal(size=3000))
    data = data.assign(lower=np.where(y < 1e6, -np.inf, y - 0.5), upper=np.maximum(y, 1e6 - 1) + 0.5)
    fit = smc.mixedglm("interval(lower, upper) ~ x + (1 | g)", data, "gaussian").fit()
    apart = smc.mixedglm(
        "interval(lower - 1e6, upper - 1e6) ~ x + (1 | g)", data, "gaussian", offset=rng.normal(0, 1e-9, 3000)
    ).fit()
    assert fit.llf == pytest.approx(apart.llf, abs=1e-3)
    assert abs(fit.fe_params["x"] - 1) < 3 * fit.bse_fe["x"]
    assert stats.kstest(fit.resid_quantile(0)[data.lower > 0], "norm").statistic < 0.15
    assert fit.resid.isna().all()


def test_draws_are_not_censored_and_are_not_refitted():
    fit = smc.mixedglm(FORMULA, TIMES, "weibull").fit()
    draws = fit.simulate(200, seed=0)
    assert draws.to_numpy().mean() == pytest.approx(fit.predict(random="average").mean(), rel=0.02)
    assert stats.kstest(fit.resid_quantile(0), "norm").pvalue > 0.01
    with pytest.raises(smc.CrossedError, match="how they would be censored"):
        fit.parametric_bootstrap(5)


def test_fits_with_other_ends_are_not_compared():
    fit = smc.mixedglm(FORMULA, TIMES, "gaussian").fit()
    exact = smc.mixedglm("y ~ x + a + (1 | subject)", TIMES.assign(y=fit.model.endog), "gaussian").fit()
    with pytest.raises(smc.DataError, match="different responses"):
        smc.anova(fit, exact)


def test_a_missing_end_is_not_dropped_in_silence():
    with pytest.warns(smc.DataWarning, match="For an open end"):
        smc.mixedglm(FORMULA, DATA, "weibull")


@pytest.mark.parametrize(
    ("ends", "family", "message"),
    [
        ((7.5, 2), "gaussian", r"1 of 190 rows.*lower end above its upper one: \(7.5, 2.0\)"),
        ((-np.inf, np.inf), "gaussian", "no finite end"),
        ((0, np.inf), "weibull", "says nothing"),
        ((-1.5, 2), "lognormal", r"negative.*-1\.5"),
        ((0, 0), "weibull", "must be positive"),
        ((1, 2), "gamma", "is for the families"),
        ((1, 2), "binomial", "is for the families"),
    ],
)
def test_refusals(ends, family, message):
    data = TIMES.copy()
    data.loc[data.index[0], ["lower", "upper"]] = ends
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedglm(FORMULA, data, family)


def test_mixedlm_points_to_mixedglm():
    with pytest.raises(smc.DataError, match="mixedglm"):
        smc.mixedlm(FORMULA, TIMES)


@pytest.mark.parametrize("family", ["lognormal", "weibull"])
def test_a_duration_with_a_random_dispersion_has_no_population_mean(family):
    rng = np.random.default_rng(1)
    g = np.arange(20).repeat(15)
    data = pd.DataFrame({"g": g, "y": np.exp(rng.normal(0, np.exp(rng.normal(0, 0.5, 20))[g]))})
    with pytest.raises(smc.CrossedError, match="infinite"):
        smc.mixedglm("y ~ 1", data, family, dispersion="~ (1 | g)").fit().average()
