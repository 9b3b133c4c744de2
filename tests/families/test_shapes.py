"""The Tweedie, t and ordered beta families: against glmmTMB, at their limits, and where the t has several modes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc
from sm_crossed.families import Outcomes, choose_family
from tests.families.cases import example
from tests.families.laws import Tweedie

FIXTURE = json.loads((Path(__file__).parents[1] / "fixtures" / "further.json").read_text())
DATA, R = pd.DataFrame(FIXTURE["data"]), FIXTURE["fits"]


def assert_as_in_r(fit, parts, expected):
    table = pd.concat([fit.coef_table("asymptotic", part=part) for part in parts])
    assert fit.llf == pytest.approx(expected["llf"], abs=1e-4)
    assert_allclose(table.estimate, expected["estimate"], atol=1e-3)
    assert_allclose(table.se, expected["se"], rtol=3e-3)


@pytest.mark.parametrize(
    ("family", "start", "weights"),
    [("tweedie", "mass ~ offset(log(hours)) +", "w"), ("t", "score ~", None), ("orderedbeta", "cover ~", "w")],
)
def test_fits_are_glmmtmbs(family, start, weights):
    model = smc.mixedglm(f"{start} a + x + (1 | subject) + (1 | item)", DATA, family, dispersion="~ b", weights=weights)
    assert_as_in_r(model.fit(nagq=1), ("mean", "dispersion", "shape"), R[family])


@pytest.mark.parametrize("logit", [-4.0, -1.0, 0.0, 3.0])
def test_the_tweedie_series_holds_from_few_terms_to_thousands(logit):
    family = choose_family("tweedie")
    y = np.geomspace(0.05, 300, 60)
    arguments = Outcomes(y), np.log(1.02 * y), np.array([np.log(0.15), logit])
    law = Tweedie(1.02 * y, 0.15, logit, terms=2600)
    assert_allclose(family.log_density(*arguments), np.log(law.pdf(y)), atol=2e-9)
    assert_allclose(family.cdf(*arguments, y), law.cdf(y), atol=1e-9)


@pytest.mark.parametrize(("name", "link"), [("tweedie", "log"), ("orderedbeta", "logit")])
def test_kurtosis_is_that_of_the_draws(name, link):
    family, rows, eta, own = example(name, link, count=1, varying=False)
    etas = eta.repeat(100_000)
    many = Outcomes(family.draw(rows, etas, own, np.random.default_rng(0)))
    fourth = family.pearson_residuals(many, etas, own) ** 4
    assert abs(fourth.mean() - family.kurtosis(rows, eta, own)) < 4 * stats.sem(fourth)


def test_tweedie_deviances_are_a_glms():
    family, rows, eta, own = example("tweedie", "log", varying=False)
    stock = sm.families.Tweedie(var_power=1 + special.expit(own[-1]))
    assert_allclose(family.deviance_residuals(rows, eta, own), stock.resid_dev(rows.values, np.exp(eta)), rtol=1e-7)


@pytest.mark.parametrize(("family", "simpler"), [("tweedie", "gamma"), ("t", "gaussian"), ("orderedbeta", "beta")])
def test_a_limit_is_the_simpler_model(family, simpler):
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"g": np.arange(150) % 15, "x": rng.normal(size=150)})
    eta = 0.4 * data.x + rng.normal(0, 0.5, 15)[data.g]
    noise = rng.uniform(-1, 1, 150)
    data["y"] = special.expit(eta + noise) if simpler == "beta" else eta + noise
    if simpler == "gamma":
        data["y"] = rng.gamma(3 / np.exp(eta), np.exp(2 * eta))
    fit, limit = (smc.mixedglm("y ~ x + (1 | g)", data, name).fit(nagq=1) for name in (family, simpler))
    assert "on a boundary" in str(fit.summary())
    assert fit.llf == pytest.approx(limit.llf, abs=1e-5)
    assert_allclose(fit.get_prediction().summary_frame(), limit.get_prediction().summary_frame(), rtol=1e-3, atol=1e-4)


def long_tailed(size, df, sd, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.arange(40).repeat(size), "x": rng.normal(size=40 * size)})
    return data.assign(y=1e4 + 0.3 * data.x + rng.normal(0, sd, 40)[data.g] + rng.standard_t(df, len(data)))


@pytest.mark.parametrize(("size", "df", "sd", "seed"), [(2, 2, 3, 1), (4, 2, 3, 2), (4, 3, 1, 3), (3, 2, 3, 4)])
def test_the_t_has_the_exact_integral_and_each_levels_highest_mode(size, df, sd, seed):
    data = long_tailed(size, df, sd, seed)
    data.loc[data.g == 0, "y"] += 25  # A level whose rows may all be outliers.
    fit = smc.mixedglm("y ~ x + (1 | g)", data, "t").fit()
    intercept, slope, variance, log_sigma, log_df = fit.params
    effects = np.linspace(-35, 35, 3501)[:, None]
    errors = (data.y - intercept - slope * data.x).to_numpy() - effects
    rows = stats.t.logpdf(errors, np.exp(log_df), scale=np.exp(log_sigma))
    joint = rows.reshape(-1, 40, size).sum(axis=-1) + stats.norm.logpdf(effects, scale=np.sqrt(variance))
    assert fit.converged
    assert fit.llf == pytest.approx(special.logsumexp(joint, axis=0, b=0.02).sum(), abs=0.05)
    assert_allclose(fit.ranef().estimate, effects[joint.argmax(axis=0), 0], atol=0.02)
    assert fit.model.loglike(fit.params, fit.nagq) == pytest.approx(fit.llf, abs=1e-6)


def test_a_t_without_a_variance_refuses_what_needs_one():
    fit = smc.mixedglm("y ~ x + (1 | g)", long_tailed(20, 1.2, 1, 0), "t").fit(nagq=1)
    assert "df" in str(fit.summary())
    assert stats.kstest(fit.resid_quantile(0), "norm").pvalue > 0.01
    with pytest.raises(smc.CrossedError, match="df has none"):
        fit.r2_nakagawa()


@pytest.mark.parametrize(
    ("response", "family", "options", "message"),
    [
        ("I(mass - 0.25)", "tweedie", {}, r"cannot be negative.*-0\.25"),
        ("I(100 * cover)", "orderedbeta", {}, "from 0 to 1.*rows have"),
        ("round(cover)", "orderedbeta", {}, "never between"),
        ("mass", "tweedie", {"hurdle": "~ 1"}, "takes no zero_inflation or hurdle"),
        ("score", "t", {"hurdle": "~ 1"}, "takes no zero_inflation or hurdle"),
        ("mass", sm.families.Tweedie(var_power=1.5), {}, "fixed power"),
    ],
)
def test_refusals(response, family, options, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedglm(f"{response} ~ x + (1 | subject)", DATA, family, **options)


def test_likelihoods_in_different_measures_are_not_ranked():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(120) % 12, "w": rng.integers(1, 4, 120)})
    data["y"] = rng.gamma(rng.poisson(np.exp(rng.normal(0, 0.7, 12))[data.g]))
    formula = "y ~ (1 | g)"
    linear = smc.mixedlm(formula, data).fit(reml=False)
    tweedie = smc.mixedglm(formula, data, "tweedie").fit()
    hurdle = smc.mixedglm(formula, data, "gamma", hurdle="~ 1").fit()
    assert len(smc.compare(tweedie, hurdle)) == 2
    for with_zeros in tweedie, hurdle:
        with pytest.raises(smc.CrossedError, match="a probability and another a density"):
            smc.compare(linear, with_zeros)
        assert "exact zeros" in str(smc.table(linear, with_zeros))
    weighted = smc.mixedlm(formula, data, weights="w").fit(), smc.mixedglm(formula, data, "gaussian", weights="w").fit()
    with pytest.raises(smc.DataError, match="precisions"):
        smc.anova(*weighted)
    assert "weights count" in str(smc.table(*weighted))
