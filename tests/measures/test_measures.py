import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.data import load, real
from tests.helpers import assert_same_fit, fit


def test_coef_adds_the_fixed_effects(data):
    found = fit("y ~ x + (1 + w | subject) + (1 | item)", data)
    effects = found.ranef("subject").pivot(index="level", columns="term", values="estimate")
    expected = effects.assign(Intercept=effects.Intercept + found.fe_params["Intercept"], x=found.fe_params["x"])
    assert_allclose(found.coef("subject"), expected[["w", "Intercept", "x"]])


@pytest.mark.parametrize("origin", [0, 4.5, 20])
def test_explained_variance_does_not_depend_on_the_origin(origin):
    data = load("lme4:sleepstudy")
    found = fit("Reaction ~ Days + (Days | Subject)", data.assign(Days=data.Days - origin), reml=False)
    assert found.r2_snijders_bosker().level1.item() == pytest.approx(0.286, abs=1e-3)


def test_a_nested_factor_blurs_the_means_of_its_groups():
    data = load("lme4:Pastes")
    table = fit("strength ~ (1 | batch/cask)", data).r2_snijders_bosker()
    assert table.mspe["batch"] == pytest.approx(data.groupby("batch").strength.mean().var(), rel=1e-5)
    assert_allclose(table[["level1", "level2", "level1_total"]], 0, atol=1e-6)


def test_a_null_model_must_have_the_same_criterion_and_the_factor(data):
    found = fit("y ~ x + (1 | item) + (1 | subject)", data)
    with pytest.raises(smc.CrossedError, match="one criterion"):
        found.r2_snijders_bosker(found.update(". ~ . - x", reml=False))
    with pytest.raises(smc.CrossedError, match="no random term for 'item'"):
        found.r2_snijders_bosker(fit("y ~ (1 | subject)", data))


def test_shares_are_defined_on_singular_fits():
    found = fit("Yield ~ (1 | Batch)", load("lme4:Dyestuff2"))
    assert_allclose([*found.r2_nakagawa(), *found.icc()], 0, atol=1e-12)


def test_the_report_names_each_cause(data):
    reading = smc.datasets.reading_times()
    report = fit("logrt ~ so + (so | subject) + (so | item)", reading).singularity()
    assert report.terms.to_numpy().tolist() == [["item", 2, 1, "a correlation of +1 between 'Intercept' and 'so'"]]
    report = fit("Yield ~ (1 | Batch)", load("lme4:Dyestuff2")).singularity()
    assert (report.terms.cause.item(), report.suggestion) == ("a zero variance for 'Intercept'", "Yield ~ 1")
    healthy = fit("y ~ x + (1 | item)", data)
    assert healthy.singularity().suggestion is None
    assert len(healthy.simplify().steps) == 1


@pytest.mark.parametrize("slopes", ["a * b", "C(a, Sum) + poly(base, 2)", "0 + a + base"])
def test_dropping_single_columns_of_a_factor_costs_no_likelihood(data, slopes):
    start = fit(f"y ~ a + x + (1 | subject) + ({slopes} || item)", data)
    result = start.simplify()
    assert start.is_singular()
    assert not result.fit.is_singular()
    assert_same_fit(result.fit, start, rtol=1e-4)
    assert_same_fit(fit(result.formula, data), start, rtol=1e-4)
    assert result.steps.npar.is_monotonic_decreasing


def test_simplify_keeps_the_rows_of_a_variable_that_it_drops(data):
    data.loc[:4, "base"] = np.nan
    result = fit("y ~ x + (1 | subject) + (base | item)", data).simplify()
    assert "base" not in result.formula
    assert result.fit.nobs == 255


def test_simplify_restores_a_supported_correlation():
    rng = np.random.default_rng(4)
    group, (x, z, noise) = np.arange(900) // 30, rng.normal(size=(3, 900))
    intercepts, own = rng.normal(size=(2, 30))
    columns = np.column_stack([np.ones(900), x, z]).reshape(30, 30, 3)
    # Noise with no component along z within any group makes that variance exactly zero.
    noise = (noise.reshape(30, 30, 1) - columns @ np.linalg.pinv(columns) @ noise.reshape(30, 30, 1)).ravel()
    data = {"y": intercepts[group] + (intercepts + 0.7 * own)[group] * x + noise, "x": x, "z": z, "g": group}
    steps = fit("y ~ x + z + (x + z | g)", data).simplify().steps
    assert list(steps.change) == [
        "start",
        "drop the correlations by g",
        "drop center(z) by g",
        "correlate Intercept, center(x) by g",
    ]
    assert steps.formula.iloc[-1] == "y ~ x + z + (1 + x | g)"


@pytest.mark.slow
def test_simplify_on_kb07():
    data, effects = real("kb07", "the R package RePsychLing"), "S + P + C + SP + SC + PC + SPC"
    result = fit(f"RTtrunc ~ {effects} + ({effects} | subj) + ({effects} | item)", data, reml=False).simplify()
    assert not result.fit.is_singular()
    assert result.steps.chisq.iloc[-1] == pytest.approx(16, abs=1)
    assert "(1 + P | item)" in result.formula


@pytest.mark.parametrize("arguments", [{}, {"weights": np.tile([1, 1.1], 15)}])
def test_simplify_ends_at_least_squares_when_nothing_survives(arguments):
    data = load("lme4:Dyestuff2")
    result = fit("Yield ~ 1", data, groups="Batch", **arguments).simplify()
    assert type(result.fit.model) is (sm.WLS if arguments else sm.OLS)
    assert result.fit.params.item() == pytest.approx(np.average(data.Yield, **arguments))
    assert "No random effect survives" in repr(result)


@pytest.mark.parametrize("link", ["log", "inverse_squared"])
def test_simplify_ends_at_a_glm_with_the_same_link(link):
    data = pd.DataFrame({"g": np.arange(8).repeat(4), "y": [1.0, 2.0, 3.0, 6.0] * 8})
    with pytest.warns(smc.SingularFitWarning):
        found = smc.mixedglm("y ~ 1 + (1 | g)", data, "inversegaussian", link=link).fit(nagq=1)
    expected = {"log": np.log(3), "inverse_squared": 1 / 9}[link]
    assert found.simplify().fit.params.item() == pytest.approx(expected)


def test_influence_is_an_exact_refit_with_weights(data):
    found = fit("y ~ x + (x | subject) + (1 | item)", data, weights="w")
    without = found.update(data=data[data.item != "i05"])
    expected = (without.fe_params - found.fe_params) / without.bse_fe
    pd.testing.assert_series_equal(
        found.influence("item").loc["i05"][1:], expected.add_prefix("dfb_"), atol=1e-4, check_names=False
    )


def test_coef_matches_a_term_in_either_order(data):
    assert list(fit("y ~ x * w + (0 + w:x | subject)", data).coef()) == ["Intercept", "x", "w", "x:w"]


def test_a_dropped_column_stays_out_of_the_suggestion(data):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=20)[pd.factorize(data.subject)[0]]
    data = data.assign(y=effects * (1 + data.x) + rng.normal(0, 0.01, len(data)), twice=2 * data.x)
    with pytest.warns(smc.IdentifiabilityWarning, match="twice"):
        found = fit("y ~ x + (x + twice | subject)", data)
    assert found.singularity(tol=0.5).suggestion == "y ~ x + (1 + center(x) || subject)"


@pytest.mark.parametrize("slopes", ["a * b", "0 + a + b", "a / b", "b + b:x"])
def test_simplify_does_not_depend_on_reference_levels_or_origins(data, slopes):
    formula = f"y ~ a * b + x + (1 | item) + ({slopes} | subject)"
    cell = data.groupby(["a", "b"]).ngroup() % 3 - 1
    data["y"] += np.sin(data.groupby("subject").ngroup()) * cell * np.where(data.b == "yes", 1, -1)
    other = data.assign(
        a=pd.Categorical(data.a, ["r", "p", "q"]), b=pd.Categorical(data.b, ["yes", "no"]), x=data.x + 50
    )
    first, second = (fit(formula, rows).simplify() for rows in (data, other))
    assert len(first.steps) > 1
    assert list(first.steps.npar) == list(second.steps.npar)
    assert_allclose(first.steps.deviance, second.steps.deviance, atol=1e-4)
    assert_same_fit(fit(first.formula, data), first.fit)
    drops = first.steps[first.steps.change.str.match("drop (?!the correlations)")]
    assert_allclose(drops.chisq, 0, atol=1e-4)


def test_balanced_codes_are_centred_between_their_two_values():
    reading = smc.datasets.reading_times()[3:]
    formula = "logrt ~ so + (1 | subject) + (so | item)"
    assert fit(formula, reading).singularity(tol=0.1).suggestion.endswith("(1 + so || item)")
    zero_one = reading.assign(so=(reading.so + 1) / 2)
    assert fit(formula, zero_one).singularity(tol=0.1).suggestion.endswith("(1 + I(so - 0.5) || item)")


def test_coef_gives_each_levels_own_line_when_the_effects_are_centred(data):
    found = fit("y ~ a + x + (a + center(x) || subject)", data)
    own = found.coef("subject")
    assert list(own) == list(found.fe_params.index)
    assert_allclose(np.vecdot(own.loc[data.subject].to_numpy(), found.model.exog), found.fittedvalues)
