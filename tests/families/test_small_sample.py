"""Small-sample and cluster-robust tests of generalised models, on synthetic data."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import sm_crossed as smc
from tests.data import FIXTURES

DATA = pd.DataFrame(json.loads((FIXTURES / "generalised.json").read_text())["data"])
CROSSED = "a + b + x + (1 | subject) + (1 | item)"
TESTED = ["se", "df"]


def trial(count=8, size=60, sd=0.6, seed=1):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.arange(count), "x": np.arange(count) % 2, "n": size})
    return data.assign(k=rng.binomial(size, special.expit(rng.normal(-0.5, sd, count))))


@pytest.mark.parametrize("reml", [False, True])
def test_the_gaussian_family_has_the_linear_models_tests(reml):
    formula = "amount ~ a + b + x + (x | subject) + (1 | item)"
    linear = smc.mixedlm(formula, DATA).fit()
    fit = smc.mixedglm(formula, DATA, "gaussian").fit(reml=reml)
    assert_allclose(fit.coef_table()[TESTED], linear.coef_table()[TESTED], rtol=1e-3)
    assert_allclose(fit.anova().den_df, linear.anova().den_df, rtol=1e-3)


def test_one_step_gives_the_errors_of_reml_where_levels_are_many():
    """The errors of ML are 0.8% smaller here."""
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"g": np.arange(120).repeat(100), "x": np.arange(120).repeat(100) % 2})
    data["y"] = rng.normal(size=120)[data.g] + rng.normal(size=len(data))
    linear = smc.mixedlm("y ~ x + (1 | g)", data).fit().coef_table()
    table = smc.mixedglm("y ~ x + (1 | g)", data, "gaussian").fit().coef_table()
    assert_allclose(table.se, linear.se, rtol=5e-4)
    assert_allclose(table.df, 118, atol=5)


def test_large_clusters_give_the_t_test_of_their_logits():
    data = trial(size=200_000)
    table = smc.mixedglm("cbind(k, n - k) ~ x + (1 | g)", data, "binomial").fit().coef_table()
    variance = special.logit(data.k / data.n).groupby(data.x).var().mean()
    assert_allclose(table.loc["x", TESTED], [np.sqrt(variance / 2), 6], rtol=1e-3)


def test_the_correction_goes_on_from_the_accurate_likelihood():
    """Laplace's SD is far too small for these triples. The criterion is minimised here through `loglike`."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"g": np.arange(40).repeat(3), "x": np.arange(40).repeat(3) % 2})
    data["y"] = rng.binomial(1, special.expit(rng.normal(0, 2.5, 40)[data.g]))
    model = smc.mixedglm("y ~ x + (1 | g)", data, "binomial")
    fit = model.fit(nagq=25, ddf="asymptotic")
    weights = (fit.fittedvalues * (1 - fit.fittedvalues)).groupby(data.g).sum().to_numpy()

    def arms(variance):
        return (1 / (variance + 1 / weights)).reshape(-1, 2).sum(axis=0)

    expected_variance = 2 / np.sum((fit.params.iloc[2] + 1 / weights) ** -2.0)
    share = expected_variance / fit.bse.iloc[2] ** 2

    def criterion(params):
        return share * np.log(arms(params[2])).sum() - 2 * model.loglike(params, 25)

    restricted = optimize.minimize(criterion, fit.params, method="BFGS", options={"eps": 1e-6, "gtol": 1e-5}).x[2]
    growth = (1 / arms(restricted) - 1 / arms(fit.params.iloc[2])).sum()
    assert_allclose(fit.coef_table(ddf="auto").se["x"] ** 2 - fit.bse_fe["x"] ** 2, growth, rtol=5e-3)


@pytest.mark.parametrize(("family", "cuts"), [("binomial", [0]), ("ordinal", [-1, 1])])
def test_a_few_rows_for_each_subject_give_about_the_df_of_the_subjects_means(family, cuts):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(160).repeat(3), "x": np.arange(160).repeat(3) % 2})
    data["y"] = np.digitize(rng.normal(0, 2, 160)[data.g] + rng.logistic(size=480), cuts)
    fit = smc.mixedglm("y ~ x + (1 | g)", data, family).fit()
    assert fit.coef_table().df["x"] == pytest.approx(158, rel=0.25)


def test_which_fits_have_it():
    model = smc.mixedglm("cbind(k, n - k) ~ x + (1 | g)", trial(), "binomial")
    glmer, corrected = model.fit(nagq=1), model.fit(nagq=1, ddf="auto")
    fits = [glmer, model.fit(ddf="asymptotic"), corrected, model.fit(), model.fit(nagq=9), glmer.update(nagq="auto")]
    assert [fit.ddf for fit in fits] == 2 * ["asymptotic"] + 4 * ["satterthwaite"]
    assert (corrected.params == glmer.params).all()
    assert (corrected.bse_fe > 1.1 * glmer.bse_fe).all()
    with pytest.raises(smc.CrossedError, match="for linear models"):
        model.fit(ddf="kenward-roger")


@pytest.mark.parametrize("cov_type", ["nonrobust", "CR2"])
def test_every_route_gives_one_test(cov_type):
    fit = smc.mixedglm("rating ~ b + x + (1 | item)", DATA, "ordinal").fit(cov_type=cov_type)
    row = fit.coef_table().loc["b[T.yes]"]
    p = [fit.pvalues["b[T.yes]"], fit.anova().p["b"], fit.emmeans("b").pairs().p.iloc[0], fit.t_test("b[T.yes]").pvalue]
    assert_allclose(p, row.p, rtol=1e-8)
    for intervals in (fit.conf_int(), fit.confint("wald")):
        assert_allclose(intervals.loc["b[T.yes]"], row[["lower", "upper"]], rtol=1e-8)
    assert_allclose(fit.pvalues.iloc[-4:], fit.coef_table(part="thresholds").p, rtol=1e-8)


@pytest.mark.parametrize("cov_type", ["nonrobust", "CR2"])
def test_a_threshold_is_tested_as_an_intercept_is(cov_type):
    binary, ordinal = (
        smc.mixedglm("hit ~ a + x + (1 | item)", DATA, family).fit(cov_type=cov_type)
        for family in ("binomial", "ordinal")
    )
    table = pd.concat([ordinal.coef_table(part="thresholds"), ordinal.coef_table()])
    assert_allclose(table[TESTED], binary.coef_table()[TESTED], rtol=2e-3)


def test_the_gaussian_family_has_the_linear_models_cr2():
    formula = "amount ~ a + b + x + (1 | item)"
    linear = smc.mixedlm(formula, DATA).fit(reml=False, cov_type="CR2")
    fit = smc.mixedglm(formula, DATA, "gaussian").fit(cov_type="CR2")
    assert_allclose(fit.coef_table()[TESTED], linear.coef_table()[TESTED], rtol=1e-4)
    assert_allclose(fit.anova().den_df, linear.anova().den_df, rtol=1e-4)


def test_cr2_allows_for_a_slope_that_the_model_lacks():
    """Each cluster's own log odds ratio is precise, so the right error is nearly that of their mean."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(30).repeat(2), "x": np.tile([-0.5, 0.5], 30), "n": 5000})
    slopes = rng.normal(0, 0.3, 30)
    data["k"] = rng.binomial(5000, special.expit(rng.normal(0, 0.2, 30)[data.g] + slopes[data.g] * data.x))
    fit = smc.mixedglm("cbind(k, n - k) ~ x + (1 | g)", data, "binomial").fit(cov_type="CR2")
    assert_allclose(fit.coef_table().loc["x", TESTED], [slopes.std(ddof=1) / np.sqrt(30), 29], rtol=0.05)


@pytest.mark.parametrize("options", [{}, {"cov_type": "CR2"}, {"reml": True}, {"prior": "weak"}])
def test_merged_rows_equal_counts_and_survive_saving(options):
    counts = trial(size=150)
    rows = counts.loc[counts.index.repeat(150)].reset_index(drop=True)
    rows["y"] = (rows.index % 150 < rows.k).astype(int)
    expected = smc.mixedglm("cbind(k, n - k) ~ x + (1 | g)", counts, "binomial").fit(**options).coef_table()
    fit = smc.mixedglm("y ~ x + (1 | g)", rows, "binomial").fit(**options)
    assert_allclose(fit.coef_table(), expected, rtol=1e-3)
    assert_allclose(pickle.loads(pickle.dumps(fit)).coef_table(), expected, rtol=1e-3)
    fit.remove_data()
    assert_allclose(pickle.loads(pickle.dumps(fit)).coef_table(), expected, rtol=1e-3)


@pytest.mark.parametrize("cov_type", ["nonrobust", "CR2"])
def test_separation_leaves_the_tests_of_the_other_rows(cov_type):
    data = DATA.assign(hit=DATA.hit.where(DATA.a != "r", 1))
    formula = "hit ~ a + x + (1 | item)"
    with pytest.warns(smc.IdentifiabilityWarning):
        fit = smc.mixedglm(formula, data, "binomial").fit(nagq=1, ddf="auto", cov_type=cov_type)
    others = smc.mixedglm(formula, data.query("a != 'r'"), "binomial").fit(nagq=1, ddf="auto", cov_type=cov_type)
    assert np.isnan(fit.bse_fe["a[T.r]"])
    assert_allclose(fit.coef_table().drop("a[T.r]")[TESTED], others.coef_table()[TESTED], rtol=5e-3)


def test_a_variance_that_only_ml_puts_at_zero():
    """The means' sum of squares is 7 sampling variances: under the 8 that ML needs, and over the 6 of REML."""
    means = np.sqrt(7 / 8 / 2) * np.array([1, 1, -1, -1, 1, 1, -1, -1])
    data = pd.DataFrame({"g": np.arange(8).repeat(2), "x": np.arange(8).repeat(2) % 2})
    data["y"] = means[data.g] + np.tile([1, -1], 8) / np.sqrt(2)
    with warnings.catch_warnings(action="ignore", category=smc.SingularFitWarning):
        fit = smc.mixedglm("y ~ x + (1 | g)", data, "gaussian").fit()
    assert fit.is_singular()
    assert_allclose(fit.coef_table().loc["x", TESTED], [np.sqrt(7 / 6 / 4), 6], rtol=1e-3)


def test_the_iterative_solver():
    model = smc.mixedglm(f"count ~ {CROSSED}", DATA, "negativebinomial")
    exact, iterative = (model.fit(1, ddf="auto", solver=solver).coef_table() for solver in ("exact", "iterative"))
    assert_allclose(iterative.se, exact.se, rtol=1e-2)
    assert_allclose(iterative.df["Intercept"], exact.df["Intercept"], rtol=0.05)


def test_repeated_measures_have_kenward_and_rogers_method():
    fit = smc.mixedlm("amount ~ b + x", DATA, residual="cs(item | subject)").fit()
    others = [fit.update(reml=False), fit.update(cov_type="CR2", cluster="subject")]
    assert [one.ddf for one in (fit, *others)] == ["kenward-roger", "satterthwaite", "satterthwaite"]


def test_robust_errors_claim_nothing_of_an_estimate_that_a_prior_holds():
    """No event in five rows, beside one in five elsewhere: Fisher's p is over 0.5."""
    data = pd.DataFrame({"g": np.arange(200) % 20, "rare": np.arange(200) < 5})
    rng = np.random.default_rng(1)
    data["y"] = ~data.rare & (rng.normal(-1.5, 0.7, 20)[data.g] + rng.logistic(size=200) > 0)
    model = smc.mixedglm("y ~ rare + (1 | g)", data, "binomial")
    plain, robust = (model.fit(prior="weak", cov_type=kind) for kind in ("nonrobust", "CR2"))
    assert robust.pvalues.iloc[1] > 0.4
    assert robust.bse.iloc[1] == pytest.approx(plain.bse.iloc[1], rel=0.01)
