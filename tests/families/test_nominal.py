"""Ordinal models with nominal and scale effects, against the package ordinal."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.families.test_shapes import DATA, R, assert_as_in_r

PARTS = ("thresholds", "nominal", "mean", "dispersion")


def test_fits_and_probabilities_are_clms():
    fit = smc.mixedglm("rating ~ x", DATA, "ordinal", nominal="~ b", dispersion="~ a", weights="w").fit()
    assert_as_in_r(fit, PARTS, R["clm"])
    assert_allclose(fit.predict(DATA.dropna(subset="x")[:6], which="prob"), R["clm"]["prob"], atol=1e-4)
    fit = smc.mixedglm("rating ~ x", DATA, "ordinal", link="cloglog", nominal="~ a", dispersion="~ b").fit()
    assert_as_in_r(fit, PARTS, R["cloglog"])


def test_a_random_intercept_is_clmm2s():
    fit = smc.mixedglm("rating ~ x + (1 | subject)", DATA, "ordinal", nominal="~ b", dispersion="~ a").fit(nagq=15)
    assert_as_in_r(fit, PARTS, R["clmm2"])


def test_the_test_of_proportional_odds_is_ordinals_by_every_route():
    fit = smc.mixedglm("rating ~ a + b + x", DATA, "ordinal", weights="w").fit()
    with pytest.warns(smc.CrossedWarning, match="With x as nominal, the thresholds cross"):
        table = fit.nominal_test()
    assert_allclose(table, pd.DataFrame(R["odds"])[["chisq", "df", "p"]], rtol=1e-4)
    by_hand = smc.anova(fit, fit.update(nominal="~ a"))
    assert_allclose(by_hand[["chisq", "df"]].iloc[1], [R["odds"]["chisq"][0], R["odds"]["df"][0]], rtol=1e-4)
    assert smc.anova(fit, fit.update(dispersion="~ a")).df.iloc[1] == 2
    assert fit.update(nominal="~ a").update(nominal=None).llf == pytest.approx(fit.llf)


def test_a_nominal_predictors_origin_changes_no_latent_mean():
    fit = smc.mixedglm("rating ~ a + (1 | subject)", DATA, "ordinal", nominal="~ hours").fit(nagq=1, ddf="auto")
    moved = fit.update(nominal="~ I(hours + 1000)")
    assert_allclose(moved.emmeans("a").table, fit.emmeans("a").table, rtol=1e-3, atol=1e-4)


def test_the_probabilities_of_categories_have_robust_errors():
    fit = smc.mixedglm("rating ~ x + (1 | subject)", DATA, "ordinal").fit(nagq=1)
    rows = DATA.dropna(subset="x")[:3]
    own, robust = (one.get_prediction(rows, which="prob").summary_frame() for one in (fit, fit.update(cov_type="CR2")))
    assert_allclose(robust["mean"], own["mean"], rtol=1e-4)
    assert_allclose(robust.mean_se, own.mean_se, rtol=0.5)


def test_crossing_thresholds_are_reported():
    data = DATA.query("b == 'no' or rating != 2")
    with pytest.warns(smc.CrossedWarning) as caught:
        fit = smc.mixedglm("rating ~ x + (1 | subject)", data, "ordinal", nominal="~ b").fit(nagq=1)
    assert any("thresholds cross" in str(one.message) for one in caught)
    assert np.isnan(fit.predict(data.dropna(subset="x")).groupby(data.b).mean()).tolist() == [False, True]
    with pytest.warns(smc.CrossedWarning, match="b has no test"):
        table = smc.mixedglm("rating ~ b + hours", data, "ordinal").fit().nominal_test()
    assert table.p.isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("formula", "family", "nominal", "message"),
    [
        ("rating ~ x", "poisson", "~ b", "is for family='ordinal'"),
        ("rating ~ x * b", "ordinal", "~ b", "already include"),
        ("rating ~ x", "ordinal", "~ b + offset(w)", "no offset"),
        ("rating ~ x", "ordinal", "~ (1 | item)", "Nominal effects are fixed"),
        ("rating ~ x", "ordinal", "~ I(rating > 2 & b == 'no')", r"threshold 1\|2 cannot be estimated"),
    ],
)
def test_refusals(formula, family, nominal, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedglm(formula, DATA, family, nominal=nominal)


def test_a_nominal_terms_wald_test_covers_every_threshold():
    fit = smc.mixedglm("rating ~ x", DATA, "ordinal", nominal="~ a + b", dispersion="~ b").fit()
    table = fit.anova(part="nominal")
    cuts = DATA.rating.nunique() - 1
    assert table.num_df.tolist() == [2 * cuts, cuts]
    for term in "ab":
        own = fit.params.index[fit.params.index.str.contains(f".{term}[", regex=False)]
        wald = fit.params[own] @ np.linalg.solve(fit.cov_params().loc[own, own], fit.params[own])
        assert table.chisq[term] == pytest.approx(wald)


@pytest.mark.parametrize("reml", [False, True])
def test_with_two_categories_a_nominal_effect_is_tested_as_one_of_the_mean(reml):
    data = DATA.assign(high=1 * (DATA.rating > 2), year=2000 + pd.factorize(DATA.subject)[0] % 3)
    plain = smc.mixedglm("high ~ x + year + (1 | subject)", data, "binomial").fit(reml=reml)
    fit = smc.mixedglm("high ~ x + (1 | subject)", data, "ordinal", nominal="~ year").fit(reml=reml)
    columns = ["se", "df", "p"]
    assert_allclose(fit.coef_table(part="nominal")[columns].iloc[0], plain.coef_table().loc["year", columns], rtol=1e-3)
    assert_allclose(fit.anova(part="nominal").loc["year"], plain.anova().loc["year"], rtol=1e-3)
    assert_allclose(fit.influence(False).leverage, plain.influence(False).leverage, rtol=1e-3)


def rated_over_years():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(400) % 20, "x": rng.normal(size=400), "year": rng.integers(-5, 6, 400)})
    latent = data.x + rng.normal(0, 0.7, 20)[data.g] + rng.logistic(size=400) * np.exp(0.06 * data.year)
    return data.assign(y=np.digitize(latent, [-1, 0, 1.5]))


@pytest.mark.parametrize(("mean", "reml"), [("x", False), ("x", True), ("s(x)", True)])
@pytest.mark.parametrize("scales", [("year", "I(year + 30)"), ("I(year > 0)", "I(year <= 0)")])
def test_a_scale_predictors_origin_or_reference_changes_no_probability(mean, reml, scales):
    data = rated_over_years()
    one, other = (
        smc.mixedglm(f"y ~ {mean} + (1 | g)", data, "ordinal", dispersion=f"~ {scale}").fit(nagq=1, reml=reml)
        for scale in scales
    )
    assert_allclose(one.predict(data, which="prob"), other.predict(data, which="prob"), atol=1e-4)


@pytest.mark.parametrize(("shift", "prior"), [(2015, None), (30, "weak")])
def test_a_scale_is_not_extrapolated_to_a_far_origin(shift, prior):
    data = rated_over_years().eval(f"year = year + {shift}")
    with pytest.raises(smc.DataError, match=f"year runs from {shift - 5} to {shift + 5}. Centre it"):
        smc.mixedglm("y ~ x + (1 | g)", data, "ordinal", dispersion="~ year").fit(prior=prior)
