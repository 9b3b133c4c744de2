"""The figures that the book and Quené's note print, each to 0.1% or one unit of its last digit."""

import json
import warnings

import numpy as np
import pytest
import statsmodels.formula.api as smf

import sm_crossed as smc
from sm_crossed.measures.effects import coefficient_errors
from sm_crossed.measures.explained import explained_at_level
from tests import data as datasets

BOOK, QUENE = json.loads((datasets.FIXTURES / "documents.json").read_text(encoding="utf-8")).values()
SOURCE = "the R package lingpsych, as df_gg05e1 (add so = ±1 for objgap and subjgap, and logrt = log(rawRT))"


def assert_printed(values, printed):
    if isinstance(printed, dict):
        values, printed = [values[name] for name in printed], list(printed.values())
    for value, text in zip(np.atleast_1d(values), np.atleast_1d(printed), strict=True):
        assert value == pytest.approx(float(text), rel=1e-3, abs=10.0 ** -len(text.partition(".")[2]))


def assert_model(fit, printed, document):
    variances = fit.varcorr()
    own = variances.term2.isna()
    assert_printed(variances.vcov[own], printed["variances"])
    assert_printed(variances.sdcor[own], printed["sds"])
    assert_printed(variances.sdcor[~own], printed["correlations"])
    for column in ("estimate", "se", "t"):
        assert_printed(fit.coef_table()[column], printed[column])
    assert fit.nobs == document["rows"]
    assert fit.is_singular() == printed.get("singular", False)
    assert fit.ranef().groupby("group")["level"].nunique().to_dict().items() <= document["levels"].items()


@pytest.fixture(params=["synthetic", "real"])
def reading(request):
    return smc.datasets.reading_times() if request.param == "synthetic" else datasets.real("gg05e1", SOURCE)


def book_fit(name, data):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = smc.mixedlm(BOOK["models"][name]["formula"], data).fit()
    assert [warning.category for warning in caught] == [smc.SingularFitWarning] * (name == "m3")
    return fit


@pytest.mark.parametrize("name", BOOK["models"])
def test_book_models(name, reading):
    assert_model(book_fit(name, reading), BOOK["models"][name], BOOK)


def test_book_summary_of_m4(reading):
    text = str(book_fit("m4", reading).summary())
    assert f"REML criterion:  {BOOK['m4_criterion']}\n" in text
    assert "subject, 42; item, 16" in text
    assert_printed(float(text.split()[-1]), BOOK["m4_fixed_correlation"])


def test_book_scaled_residuals():
    quantiles = book_fit("m4", datasets.real("gg05e1", SOURCE)).summary().tables[3]
    assert_printed(quantiles.iloc[0].astype(float), BOOK["m4_scaled_residuals"])


def test_book_subject_effects(reading):
    assert_printed(book_fit("m0", reading).ranef().estimate[:10], BOOK["m0_subject_effects"])


def test_book_sd_of_a_subjects_own_intercept(reading):
    """With 16 rows a subject, the error in β + u has variance (kσ² + (1 − k)σ²/42)/16, for shrinkage k."""
    fit = book_fit("m0", reading)
    between, within = map(float, BOOK["models"]["m0"]["variances"])
    share = between / (between + within / 16)
    expected = np.sqrt(within / 16 * (share + (1 - share) / 42))
    assert coefficient_errors(fit._fit, 0) == pytest.approx(expected, rel=1e-3)
    assert_printed(expected, "0.092")


def test_book_separate_regressions(reading):
    separate = smc.lmlist("logrt ~ so | subject", reading)
    assert_printed(separate.params.loc[1], BOOK["subject_1_regression"])
    assert_printed(separate.t_test().loc["so"], BOOK["slope_test"])


def test_book_aggregated_model_is_the_paired_test(reading):
    means = reading.groupby(["subject", "condition"], as_index=False).logrt.mean()
    fit = smc.mixedlm("logrt ~ condition + (1 | subject)", means).fit()
    assert_printed(fit.coef_table().iloc[1], BOOK["aggregated"])
    assert_printed(fit.emmeans("condition").pairs().iloc[0], BOOK["paired_test"])


def test_book_pooled_regression(reading):
    fit = smf.ols("logrt ~ so", reading).fit()
    found = {"estimate": fit.params, "se": fit.bse, "t": fit.tvalues, "sigma": fit.scale**0.5, "r2": fit.rsquared}
    found |= {"adjusted_r2": fit.rsquared_adj, "F": fit.fvalue, "p": fit.f_pvalue}
    for name, printed in BOOK["pooled_regression"].items():
        assert_printed(found[name], printed)


def test_book_repair_of_m3_is_m4(reading):
    fit, formula = book_fit("m3", reading), BOOK["models"]["m4"]["formula"]
    assert fit.singularity().suggestion == formula
    assert fit.simplify().formula == formula
    assert_model(fit.simplify().fit, BOOK["models"]["m4"], BOOK)


def test_book_effect_in_milliseconds(reading):
    intercept, slope = map(float, BOOK["models"]["m0"]["estimate"])
    difference = book_fit("m4", reading).emmeans("so").back_transform("log").contrast([-1, 1]).estimate.item()
    assert difference == pytest.approx(np.exp(intercept + slope) - np.exp(intercept - slope), rel=1e-3)


@pytest.fixture(scope="module")
def quene():
    empty = smc.mixedlm(QUENE["models"]["m00"]["formula"], smc.datasets.vowel_quantity()).fit(reml=False)
    return empty, empty.update(".~.+quantity")


def test_quene_models_and_their_test(quene):
    table = smc.anova(*quene)
    for fit, printed, (_, row) in zip(quene, QUENE["models"].values(), table.iterrows(), strict=True):
        assert_model(fit, printed, QUENE)
        assert row[list(printed["criteria"])].to_numpy() == pytest.approx(
            [*map(float, printed["criteria"].values())], abs=1
        )
    assert_printed(table.iloc[1], QUENE["test"])


def test_quene_explained_variance(quene):
    empty, full = quene
    assert full.r2_snijders_bosker().n["item"] == pytest.approx(float(QUENE["harmonic_mean"]), abs=1e-5)
    for null in (None, empty):
        assert_printed(full.r2_snijders_bosker(null, "item", n=97).loc["item"], QUENE["item_r2_with_n_97"])


def test_quene_arithmetic_from_his_printed_variances():
    (_, null_items, null_rows), (_, items, rows) = (
        map(float, model["variances"]) for model in QUENE["models"].values()
    )
    for level, n in (("level1", 1), ("level2", 97)):
        assert_printed(explained_at_level(rows, items, null_rows, null_items, n), QUENE["item_r2_with_n_97"][level])
