"""Random effects and smooths in the dispersion and the zeros: against glmmTMB, separate fits and simulation."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc

FIXTURE = json.loads((Path(__file__).parents[1] / "fixtures" / "predictors.json").read_text())
DATA, R = pd.DataFrame(FIXTURE["data"]), FIXTURE["cases"]


@cache
def fit_of(name):
    case = R[name]
    arguments = dict(case["arguments"])
    reml = arguments.pop("reml", False)
    link = "log" if case["family"] == "gamma" else None
    return smc.mixedglm(case["formula"], DATA, case["family"], link=link, **arguments).fit(nagq=1, reml=reml)


@pytest.mark.parametrize("name", R)
def test_fits_are_glmmtmbs(name):
    fit, expected = fit_of(name), R[name]
    assert fit.converged
    assert fit.llf == pytest.approx(expected["llf"], abs=1e-4)
    zeros = "hurdle" if "hurdle" in expected["arguments"] else "zero_inflation"
    for theirs, estimates in expected["estimate"].items():
        table = fit.coef_table("asymptotic", part={"cond": "mean", "disp": "dispersion", "zi": zeros}[theirs])
        assert_allclose(table.estimate, estimates, atol=1e-3)
        assert_allclose(table.se, expected["se"][theirs], rtol=3e-3)
    assert_allclose(fit.varcorr().query("term2.isna()").sdcor, expected["sds"], atol=2e-3)
    found = fit.get_prediction(DATA[:8], random=True)
    assert_allclose(found.predicted_mean, expected["fitted"], rtol=2e-3)
    # glmmTMB's errors also have the variances' own, which add a little.
    assert_allclose(found.se_mean, expected["fitted_se"], rtol=0.15)
    assert np.median(found.se_mean / expected["fitted_se"]) == pytest.approx(0.985, abs=0.02)


@pytest.mark.parametrize(("group", "nagq"), [("subject", 15), ("item", "ep"), ("item", 1)])
def test_a_hurdle_is_its_two_parts_fitted_apart(group, nagq):
    model = smc.mixedglm("mass ~ x + (1 | subject)", DATA, "gamma", link="log", hurdle=f"~ arm + (1 | {group})")
    both = model.fit(nagq, ddf="auto")
    zeros = smc.mixedglm(f"I(mass == 0) ~ arm + (1 | {group})", DATA, "binomial").fit(nagq, ddf="auto")
    others = smc.mixedglm("mass ~ x + (1 | subject)", DATA[DATA.mass > 0], "gamma", link="log").fit(nagq, ddf="auto")
    assert both.llf == pytest.approx(zeros.llf + others.llf, abs=1e-3)
    columns = ["estimate", "se", "df"]
    assert_allclose(both.coef_table()[columns], others.coef_table()[columns], rtol=5e-3, atol=1e-4)
    assert_allclose(both.coef_table("asymptotic", part="hurdle"), zeros.coef_table("asymptotic"), rtol=5e-3, atol=1e-3)
    # Only a binomial model's own tests discount the doubt about the scale of its logits.
    assert 0.5 < (both.anova(part="hurdle").den_df / zeros.anova().den_df).item() <= 1
    assert_allclose(both.ranef().sd[-len(zeros.ranef()) :], zeros.ranef().sd, rtol=1e-3)
    assert both.ranova().chisq[f"hurdle: (1 | {group})"] == pytest.approx(zeros.ranova().chisq.iloc[0], abs=2e-3)
    rows = DATA[:6].assign(**{group: [*DATA[group][:5], "new"]})
    for how in ({"random": False}, {"random": "average"}, {"new_levels": "zero"}):
        ours, theirs = both.get_prediction(rows, which="zero", **how), zeros.get_prediction(rows, **how)
        assert_allclose(ours.predicted_mean, theirs.predicted_mean, rtol=1e-3)
        assert_allclose(ours.se_mean, theirs.se_mean, rtol=0.03)


def test_simulations_and_averages_take_every_predictors_effects():
    fit = fit_of("hurdle")
    draws = fit.simulate(600, seed=1).to_numpy()
    assert draws.mean() == pytest.approx(fit.predict(random="average").mean(), rel=0.03)
    assert fit.average("x", at={"x": [0]}).table.estimate.item() == pytest.approx(
        fit.predict(DATA[:1].assign(x=0), random="average").item()
    )
    # Two rows of one item are zero together as often as their shared effect says.
    (intercept, slope), sd = fit.coef_table(part="hurdle").estimate, fit.varcorr().sdcor.iloc[-1]
    nodes, masses = special.roots_hermitenorm(30)
    chances = special.expit(intercept + slope * DATA.x.to_numpy()[:, None] + sd * nodes)
    pairs = (DATA.item.to_numpy() == DATA.item.to_numpy()[:, None]) & ~np.eye(len(DATA), dtype=bool)
    is_zero = 1.0 * (draws == 0)
    expected = (chances * masses @ chances.T / masses.sum())[pairs].mean()
    assert (is_zero @ is_zero.T / 600)[pairs].mean() == pytest.approx(expected, abs=0.006)


def test_r2_has_the_mean_residual_variance():
    fit = fit_of("restricted")
    sds = np.exp(fit.coef("subject")["dispersion: Intercept"][DATA.subject].to_numpy())
    assert_allclose(fit.resid_pearson, fit.resid / sds)
    between, of_log_sd = fit.varcorr().vcov
    residual = np.exp(2 * fit.coef_table(part="dispersion").estimate.item() + 2 * of_log_sd)
    assert fit.icc().item() == pytest.approx(between / (between + residual), rel=1e-4)
    assert fit.coef("subject")["dispersion: Intercept"].mean() == pytest.approx(
        np.log(residual) / 2 - of_log_sd, abs=0.06
    )


def test_residuals_and_imputations_follow_each_levels_own_spread():
    rng = np.random.default_rng(0)
    level = np.arange(30).repeat(20)
    sds = np.exp(rng.normal(0, 0.8, 30))[level]
    data = pd.DataFrame({"g": level, "y": rng.normal(size=30)[level] + sds * rng.normal(size=600)})
    is_missing = np.arange(600) % 4 == 0
    fit = smc.mixedglm("y ~ (1 | g)", data.assign(y=data.y.mask(is_missing)), "gaussian", dispersion="~ (1 | g)").fit()
    residuals = fit.resid_quantile(1)
    assert stats.kstest(residuals, "norm").pvalue > 0.1
    assert residuals.std() == pytest.approx(1, abs=0.06)
    drawn = np.array([table.y[is_missing] for table in fit.impute(6, seed=1)])
    assert (drawn.var(axis=0, ddof=1) / sds[is_missing] ** 2).mean() == pytest.approx(1.25, abs=0.3)


def test_a_smooth_in_the_dispersion_finds_its_curve():
    fit = smc.mixedglm("wavy ~ s(x, k = 4) + (1 | subject)", DATA, "gaussian", dispersion="~ arm + s(u, k = 7)").fit()
    assert fit.anova(part="dispersion").p.item() == pytest.approx(fit.coef_table(part="dispersion").p["arm[T.treated]"])
    assert fit.smooth_table().p["dispersion: s(u)"] < 1e-10
    sds = fit.resid / fit.resid_pearson
    assert np.abs(np.log(sds) - np.sin(6 * DATA.u)).mean() < 0.25
    means = fit.emmeans("x", at={"x": [-1, 1]}).table
    assert_allclose(fit.get_prediction({"x": [-1, 1]}, which="linear").se_mean, means.se)
    x, curve = fit.plot_smooths("dispersion: s(u)").axes[0].lines[-1].get_data()
    assert np.ptp((np.interp(DATA.u, x, curve) - np.log(sds))[DATA.arm == "control"]) < 0.01


def test_simplify_drops_a_term_from_its_own_formula():
    data = DATA.assign(pair=np.arange(len(DATA)) % 2)
    with pytest.warns(smc.SingularFitWarning):
        fit = smc.mixedglm(
            "score ~ x + (1 | subject)", data, "gaussian", dispersion="~ (1 | pair) + (1 | subject)"
        ).fit()
    simpler = fit.simplify()
    assert simpler.formula == "score ~ x + (1 | subject), with (1 | subject) in dispersion"
    assert simpler.fit.llf == pytest.approx(fit.llf, abs=1e-4)
    assert list(simpler.fit.varcorr().term1) == ["Intercept", "dispersion: Intercept"]


def test_one_factor_in_two_predictors_is_two_terms():
    in_mean = smc.mixedglm("count ~ (1 | subject) + (1 | item)", DATA, "poisson", zero_inflation="~ arm").fit()
    in_zeros = in_mean.update(". ~ . - (1 | item)", zero_inflation="~ 1 + (1 | item)")
    with pytest.warns(smc.CrossedWarning, match=r"cannot give the covariances of zero_inflation: \(1 \| item\)"):
        assert len(smc.anova(in_zeros, in_mean)) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.update(nagq=7, reml=False), "take Laplace's approximation, and not nagq=7"),
        (lambda fit: fit.update(cov_type="CR2"), "CR2 corrects the mean's equations alone"),
        (lambda fit: fit.update(family="t"), "can have several modes"),
        (lambda fit: fit.predict(DATA[:1], given=DATA[:5]), "given= finds the mean's effects alone"),
        (lambda fit: fit_of("scale_alone").icc(), "the mean, which has no random terms"),
    ],
)
def test_what_cannot_take_them_says_why(call, message):
    with pytest.raises(smc.CrossedError, match=message):
        call(fit_of("restricted"))
