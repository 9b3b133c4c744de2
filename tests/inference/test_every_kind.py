"""One body of inference: each method agrees with fresh fits, or with the others, for every kind of model."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.base.model import LikelihoodModel, LikelihoodModelResults

import sm_crossed as smc
from tests.kinds import KINDS, fit_of, model_of, study

pytestmark = pytest.mark.parametrize("kind", KINDS)


def refitted(kind, data=None, formula=None):
    model = model_of(kind, data, formula)
    with warnings.catch_warnings(action="ignore", category=smc.SingularFitWarning):
        return model.fit(reml=False) if isinstance(model, smc.CrossedLM) else model.fit(nagq=1)


def test_statsmodels_members_agree_with_the_tables(kind):
    fit = fit_of(kind)
    assert isinstance(fit.model, LikelihoodModel)
    assert isinstance(fit._results, LikelihoodModelResults)
    table = fit.coef_table()
    fixed = table.index
    for member, column in ((fit.params, "estimate"), (fit.bse, "se"), (fit.tvalues, "t"), (fit.pvalues, "p")):
        assert_allclose(member[fixed], table[column])
    assert_allclose(fit.conf_int().loc[fixed], table[["lower", "upper"]])
    assert list(fit.params.index) == list(fit.bse.index) == list(fit.cov_params())
    assert (fit.bse > 0).all()
    assert fit.t_test("x = 0").pvalue == pytest.approx(table.p["x"])
    assert fit.anova().p["x"] == pytest.approx(table.p["x"], rel=1e-6)
    assert fit.aic == pytest.approx(-2 * fit.llf + 2 * len(fit.confint("wald")))
    assert fit.resid.index.equals(study().dropna().index)
    assert f"{-2 * fit.llf:.1f}" in str(fit.summary())


def test_likelihood_ratios_equal_those_of_fresh_fits(kind):
    fit = fit_of(kind)
    smaller = refitted(kind, study().dropna(), KINDS[kind][1].replace(" + x", ""))
    chisq = 2 * (fit.llf - smaller.llf)
    assert fit.drop1().chisq["x"] == pytest.approx(chisq, abs=1e-4)
    assert smc.anova(fit, smaller).chisq.iloc[1] == pytest.approx(chisq, abs=1e-4)
    if "item" in KINDS[kind][1]:
        without = refitted(kind, formula=KINDS[kind][1].replace(" + (1 | item)", ""))
        assert fit.ranova().chisq["(1 | item)"] == pytest.approx(2 * (fit.llf - without.llf), abs=1e-4)


def test_a_profile_ends_where_an_offset_costs_the_quantile(kind):
    fit = fit_of(kind)
    for end in fit.confint(parameters="x").iloc[0]:
        held = refitted(kind, formula=KINDS[kind][1].replace(" + x", f" + offset({end!r} * x)"))
        assert 2 * (fit.llf - held.llf) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=2e-3)


def test_replicates_are_fits_of_the_simulated_responses(kind):
    fit = fit_of(kind)
    draws = fit.parametric_bootstrap(3, seed=2).draws
    response = KINDS[kind][1].split()[0].removeprefix("cbind(").rstrip(",")
    again = refitted(kind, study().dropna().assign(**{response: fit.simulate(3, seed=2)[1]}))
    assert_allclose(draws.loc[1, again.fe_params.index], again.fe_params, atol=1e-3)
    own = fit.parametric_bootstrap(3, seed=2, statistic=lambda refit: refit.llf).draws
    assert own.statistic[1] == pytest.approx(again.llf, abs=1e-4)


@pytest.mark.slow
def test_influence_and_subsets_equal_fresh_fits(kind):
    fit = fit_of(kind)
    data = study()
    without = refitted(kind, data[data.id != "s03"])
    assert fit.update(subset=data.id != "s03").llf == pytest.approx(without.llf, abs=1e-5)
    assert fit.update(subset=data.dropna().id != "s03").llf == pytest.approx(without.llf, abs=1e-5)
    expected = (without.fe_params["x"] - fit.fe_params["x"]) / without.bse_fe["x"]
    assert fit.influence("id").dfb_x["s03"] == pytest.approx(expected, abs=1e-3)


def test_predictions_of_the_fitted_rows(kind):
    fit = fit_of(kind)
    data = study()
    assert_allclose(fit.predict(data).dropna(), fit.predict())
    assert fit.predict(data).isna().equals(data.x.isna())
    assert_allclose(fit.predict(random=True), fit.fittedvalues)
    frame = fit.get_prediction(data.dropna()[:9]).summary_frame()
    assert_allclose(frame["mean"], fit.predict()[:9])
    assert (frame.mean_ci_lower < frame["mean"]).all()
    assert (frame["mean"] < frame.mean_ci_upper).all()


def test_a_subject_given_as_new_gets_its_own_effects(kind):
    fit = fit_of(kind)
    rows = study().query("id == 's05'")
    first = rows.assign(id="new")
    later = rows.dropna().assign(visit=rows.visit + 12)
    expected = fit.predict(later, random=True, which="linear")
    assert_allclose(fit.predict(later.assign(id="new"), given=first, which="linear"), expected, atol=1e-5)


def test_the_average_prediction_is_the_mean_of_simulations(kind):
    fit = fit_of(kind)
    draws = fit.simulate(600, seed=1)
    if isinstance(draws[0].dtype, pd.CategoricalDtype):
        draws = draws.apply(lambda column: column.cat.codes + (kind == "ordinal"))
    if kind == "binomial":
        draws = draws.div(study().dropna().trials, axis=0)
    means = draws.mean()
    assert abs(means.mean() - fit.predict(random="average").mean()) < 3.5 * means.sem()


def test_the_standard_error_of_a_prediction_matches_the_covariance(kind):
    fit = fit_of(kind)
    row = study().dropna()[:1]
    linear = fit.get_prediction(row, which="linear")
    columns = fit.model.exog[:1]
    variance = columns @ fit.cov_params().to_numpy()[: fit.k_fe, : fit.k_fe] @ columns.T
    assert linear.var_pred_mean == pytest.approx(variance.item())


@pytest.mark.slow
def test_power_is_near_the_wald_approximation(kind):
    fit = fit_of(kind)
    found = fit.power("x", 40, effect=2 * fit.bse_fe["x"], seed=3)
    assert found.failed == 0
    assert stats.binomtest(round(40 * found.power), 40, stats.norm.sf(-0.04)).pvalue > 0.002


def test_shares_of_variance_and_the_table(kind):
    fit = fit_of(kind)
    r2 = fit.r2_nakagawa()
    assert fit.icc().sum() == pytest.approx((r2.conditional - r2.marginal) / (1 - r2.marginal))
    frame = smc.table(fit).frame.rename(columns=lambda name: name.removeprefix("Model 1: "))
    assert_allclose(frame.loc[fit.fe_params.index, ["estimate", "p"]], fit.coef_table()[["estimate", "p"]])
    assert frame.estimate["Variance: Intercept | id"] == pytest.approx(fit.varcorr().vcov[0])
    errors = np.sqrt(np.diag(fit.ranef_cov("id")))
    assert (errors > fit.ranef("id").sd).all()
