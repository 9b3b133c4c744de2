"""Smooths against mgcv, against the dense penalised likelihood, and through the methods of a fit."""

import copy
import io
import json
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import optimize, stats

import sm_crossed as smc
from sm_crossed.inference.smooths import _tail
from sm_crossed.support.errors import CrossedError, DataWarning

MGCV = json.loads((Path(__file__).parent / "fixtures" / "smooths.json").read_text())
DATA = pd.DataFrame(MGCV["data"]).astype({"rank": pd.CategoricalDtype(ordered=True)})
ROWS = DATA.dropna()
NEW = pd.DataFrame(MGCV["new"])
INSIDE = NEW[1:4]
BY = "y ~ f + s(x, by = f, k = 7) + (1 | g)"


@cache
def fitted(formula, family=None, **arguments):
    if family not in (None, "gaussian"):
        return smc.mixedglm(formula, DATA, family=family, **arguments).fit(ddf="asymptotic")
    return smc.mixedlm(formula, DATA, **arguments).fit()


@pytest.mark.parametrize("case", MGCV["cases"], ids=lambda case: case["formula"])
def test_as_mgcv(case):
    formula = case["formula"].replace("'cc', k", "'cc', period = c(0, 12), k")
    fit = fitted(formula, case["family"], **{"weights": "w"} if case["weights"] else {})
    with pytest.warns(DataWarning, match="outside its fitted range"):
        curve = fit.get_prediction(NEW.assign(w=1), which="linear")
    assert_allclose((curve.predicted_mean - case["estimate"]) / case["se"], 0, atol=1e-3)
    # A generalised fit's errors allow for those of the variances too.
    assert_allclose(curve.se_mean, case["se"], rtol=1e-4 if case["family"] == "gaussian" else 5e-3)
    table = fit.smooth_table().loc[case["smooths"]]
    assert_allclose(table.edf, case["edf"], atol=1e-3)
    assert_allclose(table.ref_df, case["ref_df"], atol=1e-3)
    # mgcv's p has an absolute error of some millionths.
    assert_allclose(table.p, case["p"], rtol=1e-3, atol=4e-6)
    assert fit._fit.conditional_deviance == pytest.approx(-2 * case["loglik"], abs=1e-2)
    # mgcv also counts a term of the second order in the variances' errors.
    assert fit.aic == pytest.approx(case["aic"], abs=2.5)
    assert fit.aic > 2 * (case["total_edf"] - case["loglik"]) - 1e-2
    if "rank" not in formula:  # R codes an ordered factor by polynomials.
        assert fit.fe_params["Intercept"] == pytest.approx(case["intercept"], abs=1e-4)


def test_the_dense_penalised_likelihood():
    """A smoothing spline is Gaussian process regression on an integrated Wiener process (Wahba 1978)."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"id": np.arange(96) // 8, "t": np.arange(96) % 8}).drop([3, 20, 21, 95])
    data["x"] = np.array([0, 0.1, 0.25, 0.4, 0.5, 0.7, 0.85, 1])[data.t]
    data["y"] = (
        np.sin(5 * data.x) + rng.normal(size=12)[data.id] + np.convolve(rng.normal(size=93), [0.3, 0.2], "valid")
    )
    fit = smc.mixedlm("y ~ s(x, k = 8) + (1 | id)", data, residual="ar1(t | id)").fit()

    x, t, y = (data[name].to_numpy() for name in "xty")
    least = np.minimum.outer(x, x)
    kernel = least**2 * (3 * np.maximum.outer(x, x) - least) / 6
    same = np.equal.outer(data.id.to_numpy(), data.id.to_numpy())
    line = np.column_stack([np.ones(len(x)), (x - x.mean()) / x.std()])

    def at(parameters):
        wiggles, between, within = np.exp(parameters[:3])
        precision = np.linalg.inv(
            wiggles * kernel + same * (between + within * np.tanh(parameters[3]) ** abs(t[:, None] - t))
        )
        information = line.T @ precision @ line
        trend = line @ np.linalg.solve(information, line.T @ precision @ y)
        deviance = (y - trend) @ precision @ (y - trend) + (len(y) - 2) * np.log(2 * np.pi)
        deviance += np.linalg.slogdet(information)[1] - np.linalg.slogdet(precision)[1]
        return deviance, trend + wiggles * kernel @ precision @ (y - trend)

    deviance, curve = at(optimize.minimize(lambda parameters: at(parameters)[0], [4, 0, -2, 0.4]).x)
    assert -2 * fit.llf == pytest.approx(deviance, abs=1e-6)
    assert_allclose(fit.predict(data), curve, atol=1e-4)


@pytest.mark.parametrize(
    "smooth", ["s(x)", "s(x, bs = 'cr')", "s(x, bs = 'cc')", "s(x, bs = 'ps')", "te(x, z)", "s(x, g, bs = 'fs', k = 4)"]
)
def test_units_origins_and_the_order_of_rows_do_not_matter(smooth):
    fit = fitted(f"y ~ {smooth}")
    moved = DATA.assign(x=1e9 + 1e5 * DATA.x, z=DATA.z / 1e6, y=1e3 * DATA.y - 5e4)[::-1]
    other = smc.mixedlm(f"y ~ {smooth}", moved).fit()
    assert_allclose((other.fittedvalues[::-1] + 5e4) / 1e3, fit.fittedvalues, atol=1e-5)
    assert_allclose(other.smooth_table(), fit.smooth_table(), rtol=2e-3)


def test_a_straight_line_is_an_ordinary_answer():
    data = pd.DataFrame({"x": np.arange(40) // 2, "y": np.arange(40) // 2 + np.tile([-1, 1], 20)})
    fit = smc.mixedlm("y ~ s(x)", data).fit()
    assert not fit.is_singular()
    row = fit.smooth_table().iloc[0]
    assert row.edf == pytest.approx(1)
    assert row.p == pytest.approx(stats.linregress(data.x, data.y).pvalue, rel=1e-6)


def test_tail_probabilities_keep_their_digits():
    for statistic, count in [(0.01, 1), (3, 1), (200, 1), (2, 6), (300, 9), (80, 100)]:
        assert _tail(statistic, np.ones(count), np.inf) == pytest.approx(stats.chi2.sf(statistic, count), rel=1e-7)
        assert _tail(statistic, np.ones(count), 7) == pytest.approx(stats.f.sf(statistic / count, count, 7), rel=1e-7)


def test_a_basis_that_is_too_small_is_found():
    x = np.linspace(0, 1, 300)
    data = pd.DataFrame(
        {"x": x, "y": 9 * (x - 0.5) ** 2 + np.sin(25 * x) / 2 + np.random.default_rng(0).normal(0, 0.3, 300)}
    )
    assert "k may be too small for s(x)" in str(smc.mixedlm("y ~ s(x, k = 3)", data).fit().summary())
    assert smc.mixedlm("y ~ s(x, k = 25)", data).fit().smooth_table().k_p.item() > 0.05


def test_means_slopes_and_predictions_agree():
    fit = fitted(BY)
    at = {"x": [12, 20, 27]}
    means = fit.emmeans("f", by="x", at=at)
    grid = means.table.index.to_frame(index=False)
    curve = fit.get_prediction(grid)
    assert_allclose(means.table[["estimate", "se", "df"]].T, [curve.predicted_mean, curve.se_mean, curve.df])
    slopes = (fit.predict(grid.assign(x=grid.x + 1e-3)) - fit.predict(grid.assign(x=grid.x - 1e-3))) / 2e-3
    assert_allclose(fit.emtrends("x", "f", by="x", at=at).table.estimate, slopes, rtol=1e-5)
    assert "outside its fitted range" in str(fit.emmeans("x", at={"x": [5, 20]}))


def test_fixed_effects_keep_their_df():
    fit = fitted("y ~ f + s(x) + (1 | g)")
    contrast = fit.emmeans("f").contrast("control").iloc[0]
    assert_allclose(contrast[["estimate", "se", "df"]], fit.coef_table().loc["f[T.mid]", ["estimate", "se", "df"]])
    for table in (fit.anova(), fit.anova(type=1), fit.drop1()):
        assert table.index.tolist() == ["f"]
    assert fit.ranova().index.tolist() == ["(1 | g)"]
    assert fit.varcorr().group.tolist() == ["g", "Residual"]
    assert fit.cov_re.shape == (1, 1)


def test_a_difference_curve_has_a_simultaneous_band():
    means = fitted(BY).emmeans("f", by="x", at={"x": np.linspace(11, 29, 12), "f": ["low", "top"]})
    band, pointwise = means.pairs("mvt"), means.pairs("none")
    widths = (band.upper - band.estimate) / band.se
    # Scheffé's bound holds for every function of the two curves' 14 coefficients.
    assert (widths > (pointwise.upper - pointwise.estimate) / band.se + 0.3).all()
    assert (widths < stats.chi2.ppf(0.95, 14) ** 0.5).all()


def test_a_smooth_is_part_of_the_mean():
    fit = fitted("y ~ s(x) + (1 | g)")
    draws = np.asarray(fit.simulate(400, seed=1))
    between, within = fit.varcorr().vcov
    assert_allclose(draws.mean(axis=1), fit.predict(), atol=5 * ((between + within) / 400) ** 0.5)
    assert draws.var(axis=1).mean() == pytest.approx(between + within, rel=0.05)
    explained = fit.predict().var()
    assert fit.r2_nakagawa().marginal == pytest.approx(explained / (explained + between + within), rel=1e-3)
    assert list(fit.parametric_bootstrap(3, seed=1).draws) == fit.confint("wald").index.tolist()


def test_levels_curves_are_noise():
    fit = fitted("y ~ s(x) + s(x, g, bs = 'fs', m = 1, k = 5)")
    assert_allclose(fit.predict(ROWS, random=True), fit.fittedvalues)
    assert_allclose(fit.predict(INSIDE.assign(g="new"), new_levels="zero"), fit.predict(INSIDE))
    assert fit.ranova().index.tolist() == ["s(x,g)"]


def test_update_adds_and_removes_smooths():
    size = 6
    fit = fitted("y ~ s(x) + (1 | g)")
    wider = fit.update(". ~ . - s(x) + s(x, k = size) + s(month, bs = 'cc', period = c(0, 2 * size))")
    assert wider.smooth_table().max_edf.tolist() == [size - 1, 8]
    assert wider.update(subset=DATA.z > 0.1).smooth_table().max_edf.tolist() == [size - 1, 8]
    assert fit.update(". ~ . - s(x) + x").llf == pytest.approx(fitted("y ~ x + s(g, bs = 're')").llf)


def test_a_trend_that_is_given_twice_changes_nothing():
    assert_allclose(fitted("y ~ x + s(x)").predict(INSIDE), fitted("y ~ s(x)").predict(INSIDE), atol=1e-6)


@pytest.mark.parametrize("remove_data", [False, True])
@pytest.mark.parametrize("formula", [BY, "y ~ s(x, month, k = 20)", "y ~ ti(x, z) + s(x, g, bs = 'fs', m = 1, k = 4)"])
def test_saving(formula, remove_data):
    fit = fitted(formula)
    file = io.BytesIO()
    copy.copy(fit).save(file, remove_data)
    file.seek(0)
    loaded = smc.load(file)
    assert str(loaded.summary()) == str(fit.summary())
    rows = ROWS[:4]
    assert_allclose(loaded.get_prediction(rows).summary_frame(), fit.get_prediction(rows).summary_frame(), rtol=1e-6)


def test_plots_show_the_fitted_curves():
    fit = fitted("y ~ s(x)")
    x, y = fit.plot_smooths().axes[0].lines[-1].get_data()
    assert_allclose(y + fit.fe_params["Intercept"], fit.predict({"x": x}), atol=1e-9)
    assert len(fitted(BY).plot_smooths("s(x)", data=False).axes) == 3
    assert fitted("y ~ te(x, z)").plot_smooths().axes[0].get_ylabel() == "z"
    pyplot.close("all")


def test_te_of_patsys_bases_stays_patsys():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = smc.mixedlm("y ~ te(cr(x, 3), cr(z, 3)) + (1 | g)", ROWS).fit()
    assert len(fit.fe_params) == 9


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(round(z, 1), k = 15)", "only 10 distinct values. Write k = 10"),
        ("s(f)", "f is a factor"),
        ("s(x, fx = TRUE)", "no argument fx"),
        ("s(x, xt = 2)", "no argument xt"),
        ("s(x, bs = 'ad')", "bs must be one of"),
        ("s(x, bs = cr)", "quotation marks"),
        ("s(x, 20)", "by name"),
        ("s(x, k = 2)", "at least 3"),
        ("s(x, k = 4.5)", "whole"),
        ("s(x, k = c(4, 5))", "one value"),
        ("s(x, period = c(0, 1))", "cyclic"),
        ("te(x, z, bs = 'cc', period = c(0, 1))", "for each cycle"),
        ("s(x, z, bs = 'cr')", r"use te\(\)"),
        ("s(x, bs = 'cr', m = 1)", "m = 2"),
        ("s(x, z, m = 1)", "over half"),
        ("s(x, I(2 * x))", "determine each other"),
        ("s(x, bs = 'fs')", "for each level"),
        ("s(x, z, bs = 're')", "needs a factor"),
        ("t2(x, z)", r"Write te\(\)"),
        ("s(x):f", "by = f"),
        ("s(x) + s(x, k = 5)", "already has"),
        ("(s(x) | g)", "bs = 'fs'"),
    ],
)
def test_errors_name_the_cause(terms, message):
    with pytest.raises(CrossedError, match=message):
        smc.mixedlm(f"y ~ {terms}", DATA)


def test_a_papers_table_tests_whole_smooths():
    fit = fitted(BY)
    table = smc.table(fit)
    rows = table.frame.loc["edf: " + fit.smooth_table().index, ["Model 1: estimate", "Model 1: p"]]
    assert_allclose(rows, fit.smooth_table()[["edf", "p"]])
    assert "trend" not in str(table)


def test_a_generalised_model_counts_its_smooths_variances():
    line, surface = (fitted(f"count ~ {terms}", "poisson") for terms in ("x + z", "te(x, z)"))
    # The surface adds the product of the lines, and a variance for each margin.
    assert smc.anova(line, surface).npar.tolist() == [3, 6]


def test_a_smooth_that_the_data_cannot_identify_is_named_once():
    data = ROWS.assign(f=np.where(np.arange(len(ROWS)) < 2, "rare", "usual"))
    with pytest.warns(smc.IdentifiabilityWarning, match=r"variance of s\(x\):frare: other"):
        smc.mixedlm("y ~ f + s(x, by = f)", data).fit()


def test_what_would_leave_out_a_smooth_is_refused():
    fit = fitted("y ~ s(x) + (1 | g)")
    for call in [
        lambda: fit.update(cov_type="CR2"),
        lambda: fit.model.predict(fit.params),
        lambda: fit.predict(fit.model.exog, transform=False),
        lambda: fit.model.assume(sd={"g": 1}),
        lambda: fit.power("s(x)"),
        fit.model.to_statsmodels,
    ]:
        with pytest.raises(CrossedError, match=r"smooth|s\(x\)"):
            call()


@pytest.mark.parametrize(("response", "family"), [("y", None), ("count", "poisson")])
def test_averages_include_the_smooths(response, family):
    fit = fitted(f"{response} ~ f + s(x) + (1 | g)", family)
    averages = fit.average("f").table.estimate
    assert averages["top"] == pytest.approx(fit.predict(ROWS.assign(f="top"), random="average").mean())
    point = fit.emmeans("f", at={"x": 12}, random="average").table.loc["top"]
    curve = fit.get_prediction({"f": ["top"], "x": [12]}, random="average")
    assert_allclose([point.estimate, point.se], [curve.predicted_mean[0], curve.se_mean[0]], rtol=1e-4)


def test_a_surface_has_slopes_where_some_of_its_columns_vanish():
    fit = fitted("y ~ te(x, z)")
    below, above = fit.predict({"x": [14.999, 15.001], "z": [ROWS.z.mean()] * 2})
    assert fit.emtrends("x", at={"x": 15}).table.estimate.item() == pytest.approx((above - below) / 0.002, rel=1e-5)


def test_statsmodels_arguments_can_stand_beside_a_smooth():
    fit = smc.mixedlm("y ~ s(x)", DATA, groups="g", re_formula="1", vc_formula={"f": "0 + C(f)"}).fit()
    assert fit.llf == pytest.approx(fitted("y ~ s(x) + (1 | g) + (1 | g:f)").llf)
    assert len(fit.random_effects) == ROWS.g.nunique() + ROWS.groupby(["g", "f"]).ngroups


def test_a_cubic_spline_keeps_its_digits_on_very_uneven_knots():
    """With a knot at each value it is the smoothing spline, as the full thin plate spline is."""
    x = np.exp(np.linspace(-6, 6, 12)).repeat(5)
    data = pd.DataFrame({"x": x, "y": np.sqrt(x) + np.random.default_rng(0).normal(0, 0.3, 60)})
    cubic, thin = (smc.mixedlm(f"y ~ s(x, k = 12, bs = '{name}')", data).fit() for name in ("cr", "tp"))
    assert_allclose(cubic.fittedvalues, thin.fittedvalues, atol=1e-4)


def test_known_variances_are_not_rescaled_in_the_aic():
    fit = smc.mixedlm("y ~ s(x)", ROWS.assign(vi=0.4 / ROWS.w), variances="vi").fit()
    density = stats.norm.logpdf(fit.resid, scale=np.sqrt(0.4 / ROWS.w)).sum()
    assert fit._fit.conditional_deviance == pytest.approx(-2 * density)
