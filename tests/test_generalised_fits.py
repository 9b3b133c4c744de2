"""Generalised fits: what must not matter, the models that they contain, and data that have no ordinary optimum."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize

import sm_crossed as smc
from sm_crossed.algebra import reweighting
from sm_crossed.kinds.generalised import setup as merging
from sm_crossed.kinds.generalised.fit import restore_generalised
from sm_crossed.support.errors import CrossedWarning, IdentifiabilityWarning, SingularFitWarning

from .engine.test_laplace import synthetic

CROSSED = "binary ~ x + (1 | pupil) + (1 | item)"


@pytest.fixture
def data():
    return synthetic()


def laplace(formula, data, family, solver="auto", **options):
    return smc.mixedglm(formula, data, family, **options).fit(nagq=1, solver=solver)


def assert_same_fit(first, second, digits=4):
    assert first.llf == pytest.approx(second.llf, abs=1e-7)
    assert_allclose(first.fe_params, second.fe_params, atol=10.0**-digits * second.bse_fe.min())
    assert_allclose(first.bse_fe, second.bse_fe, rtol=10.0**-digits)
    assert_allclose(first.fittedvalues, second.fittedvalues, rtol=10.0**-digits)


def test_the_gaussian_family_is_the_linear_model_by_ml(data):
    formula = "share ~ x + (1 | pupil) + (1 | item)"
    generalised = laplace(formula, data, "gaussian")
    linear = smc.mixedlm(formula, data).fit(reml=False)
    assert generalised.llf == pytest.approx(linear.llf, abs=1e-8)
    assert_allclose(generalised.fe_params, linear.fe_params, rtol=1e-5)
    assert_allclose(generalised.fittedvalues, linear.fittedvalues, rtol=1e-5)


@pytest.mark.parametrize("response, family", [("count", sm.families.Poisson()), ("ones", sm.families.Binomial())])
def test_a_variance_of_zero_gives_the_glm(data, response, family):
    copies = pd.concat([data.assign(copy=number, ones=1 * data.binary) for number in range(3)], ignore_index=True)
    with pytest.warns(SingularFitWarning):
        fit = laplace(f"{response} ~ x + f + (1 | copy)", copies, family)
    glm = smf.glm(f"{response} ~ x + f", copies, family=family).fit(tol=1e-12)
    assert fit.llf == pytest.approx(glm.llf, abs=1e-8)
    assert_allclose(fit.fe_params[glm.params.index], glm.params, atol=1e-6)
    assert_allclose(fit.bse_fe[glm.params.index], glm.bse, rtol=1e-5)
    assert fit._fit.without_random().deviance == pytest.approx(-2 * glm.llf, abs=1e-8)


@pytest.mark.filterwarnings("ignore::sm_crossed.support.errors.SingularFitWarning")
@pytest.mark.parametrize(
    "response, family, options",
    [("binary", "binomial", {}), ("rating", "ordinal", {}), ("count", "negativebinomial", {"dispersion": "~ x"})],
)
def test_a_predictors_units_and_origin_do_not_matter(data, response, family, options):
    formula = f"{response} ~ x + (x | pupil)"
    plain = laplace(formula, data, family, **options)
    moved = laplace(formula, data.assign(x=3e4 * data.x + 1e9), family, **options)
    assert moved.llf == pytest.approx(plain.llf, abs=1e-7)
    assert 3e4 * moved.fe_params["x"] == pytest.approx(plain.fe_params["x"], rel=1e-4)
    assert 3e4 * moved.bse_fe["x"] == pytest.approx(plain.bse_fe["x"], rel=1e-4)


@pytest.mark.parametrize("link, power", [("identity", 1), ("inverse", -1)])
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_responses_units_do_not_matter(data, link, power, unit):
    formula = "amount ~ x + (1 | pupil)"
    plain = laplace(formula, data, "gamma", link=link)
    scaled = laplace(formula, data.assign(amount=unit * data.amount), "gamma", link=link)
    assert scaled.llf + len(data) * np.log(unit) == pytest.approx(plain.llf, abs=1e-7)
    assert_allclose(scaled.bse_fe, unit**power * plain.bse_fe, rtol=1e-4)


@pytest.mark.parametrize("response, family", [("binary", "binomial"), ("rating", "ordinal"), ("count", "nbinom1")])
def test_merging_equal_rows_changes_nothing(data, response, family, monkeypatch):
    formula = f"{response} ~ I(x > 0) + (1 | item)"
    apart = laplace(formula, data, family, weights="w")
    monkeypatch.setattr("sm_crossed.support.costs.LEAST_ROWS_TO_MERGE", 0)
    merged = laplace(formula, data, family, weights="w")
    assert merged._fit.prepared.problem.pattern.rows < len(data) == apart._fit.prepared.problem.pattern.rows
    assert_same_fit(merged, apart)


def test_rows_that_differ_only_beyond_a_fingerprints_digits_are_not_merged():
    large = np.full((2000, 1), 1e20)
    small = np.arange(2000.0)[:, None] % 2
    assert merging.equal_row_codes([large, small]) is None
    assert len(set(merging.equal_row_codes([small]))) == 2


def test_the_routes_for_large_models_give_the_same_fit(data, monkeypatch):
    dense = laplace(CROSSED, data, "binomial")
    assert_same_fit(laplace(CROSSED, data, "binomial", solver="iterative"), dense, digits=2)
    monkeypatch.setattr(reweighting, "crowded_nodes", lambda stages, _: np.zeros(stages[0].nodes, dtype=bool))
    sparse = laplace(CROSSED, data, "binomial")
    assert not sparse._fit.prepared.problem.maps.takes_batches
    assert_same_fit(sparse, dense)


@pytest.mark.parametrize("response, family", [("binary", "binomial"), ("rating", "ordinal")])
def test_a_separating_cell_is_named_and_leaves_the_rest_as_without_it(data, response, family):
    data[response] = data[response].where(data.f != "c", data[response].max())
    formula = f"{response} ~ x + f + (1 | pupil)"
    with pytest.warns(IdentifiabilityWarning, match=r"no bound on 'f\[T.c\]':"):
        fit = laplace(formula, data, family)
    rest = laplace(formula, data[data.f != "c"], family)
    assert fit.converged
    assert fit._fit.estimates.steps < 15
    assert fit.llf == pytest.approx(rest.llf, abs=1e-6)
    assert_allclose(fit.bse_fe[rest.bse_fe.index], rest.bse_fe, rtol=1e-3)
    assert list(fit.coef_table().query("p.isna()").index) == ["f[T.c]"]


def test_an_outlying_predictor_is_not_separation(data):
    data.loc[data.binary.idxmax(), "x"] = 1e5
    assert not laplace(CROSSED, data, "binomial")._fit.estimates.unbounded


def test_a_response_that_is_constant_within_levels_is_reported(data):
    with pytest.warns(IdentifiabilityWarning, match="never varies within a level of pupil"):
        laplace("I(pupil %% 2) ~ x + (1 | pupil)", data, "binomial")


def test_one_factor_under_two_names_is_reported(data):
    with pytest.warns(IdentifiabilityWarning, match="variances of Intercept by pupil, Intercept by twin"):
        laplace("count ~ x + (1 | pupil) + (1 | twin)", data.assign(twin=-data.pupil), "poisson")


@pytest.mark.parametrize(
    "family, options", [("negativebinomial", {}), ("nbinom1", {}), ("poisson", {"zero_inflation": "~ 1"})]
)
def test_a_limiting_model_is_a_boundary_and_no_failure(data, family, options):
    data["even"] = 2 + 3 * (data.pupil % 3) + data.binary
    poisson = laplace("even ~ x + (1 | pupil)", data, "poisson")
    fit = laplace("even ~ x + (1 | pupil)", data, family, **options)
    assert_same_fit(fit, poisson)
    assert "on a boundary" in str(fit.summary())


def test_refits_come_back_from_a_limit(data):
    data["even"] = 2 + 3 * (data.pupil % 3) + data.binary
    at_limit = laplace("even ~ x + (1 | pupil)", data, "negativebinomial")._fit
    overdispersed = laplace("count ~ x + (1 | pupil)", data, "negativebinomial")
    refits = at_limit.refit_responses(data[["count"]].to_numpy(dtype=float).T)
    assert refits.deviances[0] == pytest.approx(-2 * overdispersed.llf, abs=1e-6)


def test_an_optimum_on_the_edge_of_valid_means_is_found_and_reported():
    random = np.random.default_rng(0)
    dose = np.linspace(0, 1, 40)
    success = random.random(40) < np.exp(1.5 * dose - 1)
    data = pd.DataFrame({"dose": np.tile(dose, 2), "y": np.tile(success, 2), "copy": np.arange(80) // 40})
    with pytest.warns(CrossedWarning) as caught:
        fit = laplace("y ~ dose + (1 | copy)", data, "binomial", link="log")
    assert any("edge of valid means" in str(warning.message) for warning in caught)

    def deviance(slope):  # With a probability of 1 at the highest dose.
        linear = slope * (dose - 1)
        return -4 * (linear[success].sum() + np.log1p(-np.exp(linear[~success])).sum())

    assert fit.converged
    assert -2 * fit.llf == pytest.approx(optimize.minimize_scalar(deviance, bounds=(0.01, 5)).fun, abs=1e-3)
    assert restore_generalised(fit._fit.design, fit._fit.state()).estimates.deviance == pytest.approx(-2 * fit.llf)


def test_an_intercept_for_each_row_needs_counts_or_trials(data):
    data["row"] = np.arange(len(data))
    assert laplace("cbind(hits, 6 - hits) ~ x + (1 | row)", data, "binomial").converged
    with pytest.raises(smc.DataError, match="row has a level for each row"):
        laplace("binary ~ x + (1 | row)", data, "binomial")


@pytest.mark.parametrize("response, family", [("binary", "binomial"), ("rating", "ordinal"), ("amount", "gamma")])
def test_refits_side_by_side_equal_single_ones(data, response, family):
    fit = laplace(f"{response} ~ x + (1 | item)", data, family)._fit
    responses = fit.population.draw(np.random.SeedSequence(0).spawn(4))
    responses[3] = responses[3, 0]  # Cannot be fitted.
    refits = fit.refit_responses(responses)
    assert np.isnan(refits.deviances[3])
    for member in range(3):
        alone = refits.fit(member)
        assert refits.deviances[member] == pytest.approx(alone.estimates.deviance, abs=1e-6)
        assert_allclose(refits.values[member], [parameter.estimate for parameter in alone.parameters], atol=1e-4)


def test_a_fit_is_restored_from_its_state(data):
    fit = laplace("rating ~ x + (1 | item)", data, "ordinal")._fit
    restored = restore_generalised(fit.design, fit.state())
    assert restored.estimates.deviance == pytest.approx(fit.estimates.deviance, abs=1e-9)
    assert_allclose(restored.joint_covariance, fit.joint_covariance, rtol=1e-4, atol=1e-7)
    assert_allclose(restored.linear_predictor, fit.linear_predictor, atol=1e-8)


@pytest.mark.parametrize("nagq", [0, 2.5, "laplace", True])
def test_nagq_is_checked(data, nagq):
    with pytest.raises(smc.CrossedError, match="nagq must be"):
        smc.mixedglm(CROSSED, data, "binomial").fit(nagq=nagq)


def test_what_only_a_linear_model_has_is_refused_with_advice(data):
    fit = laplace(CROSSED, data, "binomial")
    for call in (fit.model.to_statsmodels, fit.profile_re, fit.bootstrap):
        with pytest.raises(NotImplementedError, match=r"mixedglm|confint|parametric_bootstrap"):
            call()


def test_the_summary_labels_gammas_dispersion(data):
    fit = laplace("amount ~ x + (1 | pupil)", data, "gamma")
    shape = np.exp(fit.coef_table(part="dispersion").estimate.iloc[0])
    rows = {line.split()[0]: line.split()[1:] for line in str(fit.summary()).splitlines() if line}
    shown = [float(rows[name][0]) for name in ("shape", "dispersion", "sigma")]
    assert_allclose(shown, [shape, 1 / shape, shape**-0.5], rtol=1e-3)
    assert "Residual" not in rows


def test_a_refit_that_lacks_a_category_has_equal_thresholds(data, monkeypatch):
    for least_rows in (1000, 0):  # Side by side, and then one at a time.
        monkeypatch.setattr("sm_crossed.support.costs.LEAST_ROWS_TO_MERGE", least_rows)
        fit = laplace("rating ~ f + (1 | item)", data, "ordinal")._fit
        ratings = data.rating.to_numpy(dtype=float)
        merged = np.where(ratings == 1, 2, ratings)
        refits = fit.refit_responses(np.array([ratings, merged]))
        direct = laplace("rating ~ f + (1 | item)", data.assign(rating=merged), "ordinal")
        assert_allclose(refits.deviances, [fit.estimates.deviance, -2 * direct.llf])
        thresholds = [parameter.part == "thresholds" for parameter in fit.parameters]
        assert_allclose(
            refits.values[1, thresholds], direct.coef_table(part="thresholds").estimate.iloc[[0, 0, 1]], 1e-3
        )


def test_quadrature_that_never_settles_is_reported():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"level": np.arange(60) // 5, "x": random.normal(size=60)})
    data["y"] = data.x + 2 * random.normal(size=12)[data.level] > 0  # Separated within each level.
    with pytest.warns(CrossedWarning) as caught:
        smc.mixedglm("y ~ x + (1 | level)", data, "binomial").fit()
    assert any("do not settle" in str(warning.message) for warning in caught)
