"""Weights, offsets and other options reach the numbers that are derived from a fit, as their definitions say."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import sm_crossed as smc
from tests.options import definitions
from tests.options.cases import case_of

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")


def test_new_rows_add_up_all_the_offsets_of_a_predictor():
    rows = case_of("inflated", 0, ()).rows
    formula = "y ~ x + offset(exposure) + offset(log(w)) + (1 | id)"
    fit = smc.mixedglm(formula, rows, "poisson", zero_inflation="~ 1 + offset(shift) + offset(exposure)").fit(nagq=1)
    new = rows[:6].assign(exposure=0.5, w=3.0)
    count_mean = 3.0 * np.exp(fit.fe_params["Intercept"] + fit.fe_params["x"] * new.x + 0.5)
    odds_of_zero = np.exp(fit.coef_table(part="zero_inflation").estimate["Intercept"] + new["shift"] + 0.5)
    assert_allclose(fit.predict(new), count_mean / (1 + odds_of_zero))


def test_separate_regressions_take_weights_and_an_offset():
    rows = case_of("linear", 0, ()).rows
    found = smc.lmlist("y ~ x + offset(exposure) | arm", rows, weights="w")
    for arm, own in rows.groupby("arm"):
        expected = smf.wls("I(y - exposure) ~ x", own, weights=own.w).fit()
        assert_allclose([found.params.loc[arm], found.bse.loc[arm]], [expected.params, expected.bse])


@pytest.mark.parametrize("options", [("weights",), ("offset_term",), ("offset_column", "weights")], ids="-".join)
def test_r2_has_the_rows_mean_variance_and_no_credit_for_an_offset(options):
    case = case_of("linear", 0, options)
    fit = case.fit()
    fixed = np.var(fit.model.exog @ fit.fe_params, ddof=1)
    between = fit.varcorr().vcov[0]
    within = np.mean(fit.scale / definitions.weights_of(case, case.rows))
    assert_allclose(fit.r2_nakagawa(), np.array([fixed, fixed + between]) / (fixed + between + within))
    assert_allclose(fit.icc(), between / (between + within))


def test_the_icc_with_extra_zeros_is_at_the_null_models_lognormal_mean():
    case = case_of("inflated", 0, ()).changed(zero_inflation="~ 1")
    fit = case.fit()
    null = case.fit(formula="y ~ 1 + (1 | id)")
    rate = stats.lognorm(null.varcorr().sdcor[0], scale=np.exp(null.fe_params["Intercept"])).mean()
    odds_of_zero = np.exp(fit.coef_table(part="zero_inflation").estimate["Intercept"])
    # 1 + variance/mean² is E[y²]/E[y]², and each of those moments is Poisson's over (1 + odds).
    within = np.log((1 + odds_of_zero) * (1 + 1 / rate))
    between = fit.varcorr().vcov[0]
    assert_allclose(fit.icc(), between / (between + within), rtol=1e-4)


def test_ordinal_deviance_residuals_count_each_weight_once():
    case = case_of("ordinal", 0, ("counts",))
    fit = case.fit()
    response = definitions.Response(case, case.rows, definitions.other_coefficients(case, fit))
    log_chances = response.log_density(fit.predict(random=True, which="linear").to_numpy())
    assert_allclose(fit.resid_deviance**2, -2 * case.rows["count"] * log_chances)


def test_each_form_of_a_dispersion_has_the_delta_methods_error():
    fit = smc.mixedglm("y ~ x + (1 | id)", case_of("gamma", 0, ()).rows, "gamma").fit(nagq=1)
    log_shape, error = fit.coef_table(part="dispersion").loc["Intercept", ["estimate", "se"]]
    shown = {words[0]: words[1:] for words in map(str.split, str(fit.summary()).splitlines()) if words}
    for name, power in {"shape": 1, "dispersion": -1, "sigma": -0.5}.items():
        value = np.exp(power * log_shape)
        assert_allclose(np.array(shown[name], dtype=float), [value, abs(power) * value * error], rtol=1e-3)


def test_power_and_an_update_keep_the_chosen_clusters():
    case = case_of("linear", 0, ("cr2",))
    rows = case.rows.assign(site=case.rows.id.str[1:].astype(int) // 4)
    fit = case.fit(rows, cluster="site")
    study = rows.assign(y=fit.simulate(1, seed=2)[0])
    by_site, by_id = (case.fit(study, cluster=name).pvalues["x"] for name in ("site", "id"))
    assert abs(np.log(by_site / by_id)) > 0.1
    assert [fit.power("x", 1, alpha=share * by_site, seed=2).power for share in (0.99, 1.01)] == [0, 1]
    assert_allclose(fit.update(data=study).pvalues["x"], by_site, rtol=1e-4)


@pytest.mark.parametrize(("kind", "weights"), [("linear", "weights"), ("cs", "weights"), ("nbinom1", "counts")])
def test_a_terms_likelihood_ratio_keeps_weights_and_offsets(kind, weights):
    case = case_of(kind, 0, (weights, "offset_column"))
    smaller = case.fit_by_ml(formula=case.formula.replace(" + x", ""))
    chisq = 2 * (case.fit_by_ml().llf - smaller.llf)
    assert_allclose(case.fit().anova(test="lrt").chisq["x"], chisq, atol=1e-3)


@pytest.mark.filterwarnings("ignore::sm_crossed.CrossedWarning")
def test_the_bootstraps_p_is_a_share_of_the_replicates_that_could_be_fitted():
    # With two events in all, some replicates have none.
    rows = pd.DataFrame({"g": np.arange(24) // 6, "x": np.tile(np.arange(6.0), 4), "y": 0})
    rows.loc[[3, 11], "y"] = 1

    def both(rows):
        return [smc.mixedglm(f"y ~ {fixed} + (1 | g)", rows, "poisson").fit(nagq=1) for fixed in ("1", "x")]

    def gain(rows):
        smaller, larger = both(rows)
        return larger.llf - smaller.llf

    smaller, larger = both(rows)
    gains = np.array([gain(rows.assign(y=y)) for _, y in smaller.simulate(12, seed=1).items() if y.any()])
    test = smc.anova(smaller, larger, bootstrap=12, seed=1).iloc[1]
    assert test.failed == 12 - len(gains) > 0
    as_large = (gains >= gain(rows) - 1e-6).sum()
    assert 0 < as_large < len(gains)
    assert test.p_bootstrap == pytest.approx((1 + as_large) / (1 + len(gains)))
