"""Effect sizes, reliabilities, rankings, the zero part and autocorrelations, against their textbook formulas."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc
from tests.kinds import fit_of, model_of, study

ROWS = study().dropna()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def one_way(groups=8, size=6):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"g": np.arange(groups).repeat(size), "arm": np.tile(["a", "b"], groups * size // 2)})
    return data.assign(y=rng.normal(size=groups)[data.g] + rng.normal(size=len(data)))


def mean_squares(data, residuals, df):
    means = residuals.groupby(data.g).transform("mean")
    return ((means - means.mean()) ** 2).sum() / 7, ((residuals - means) ** 2).sum() / df


@pytest.mark.parametrize(("random", "residual"), [(" + (1 | g)", None), ("", "cs(visit | g, hom = TRUE)")])
def test_an_effect_size_has_the_total_sd_with_satterthwaites_df(random, residual):
    data = one_way().assign(visit=np.tile(np.arange(6), 8))
    means = smc.mixedlm("y ~ arm" + random, data, residual=residual).fit(ddf="satterthwaite").emmeans("arm")
    between, within = mean_squares(data, data.y - data.y.groupby(data.arm).transform("mean"), 39)
    total = between / 6 + 5 * within / 6
    edf = total**2 / ((between / 6) ** 2 / 7 + (5 * within / 6) ** 2 / 39)
    difference, se = means.pairs().iloc[0, :2]
    expected = np.array([difference, np.sqrt(se**2 + difference**2 / (2 * edf))]) / total**0.5
    assert_allclose(means.effect_size().iloc[0, :2], expected, rtol=1e-5)
    assert f"on {edf:.4g} df" in means.effect_size().attrs["notes"][-1]
    assert_allclose(means.effect_size(2).iloc[0, :2], [difference / 2, se / 2])


def test_an_effect_size_under_a_link_is_latent():
    fit = fit_of("labels")
    sd = np.sqrt(1 + fit.varcorr().vcov.sum())
    assert_allclose(fit.emmeans("arm").effect_size().estimate, -fit.fe_params.iloc[1] / sd)
    for means in (fit.average("arm"), fit_of("gamma").emmeans("arm")):
        with pytest.raises(smc.CrossedError, match="Give sigma="):
            means.effect_size()


@pytest.mark.parametrize("count", [1, 4])
def test_the_icc_has_its_exact_interval(count):
    data = one_way()
    between, within = mean_squares(data, data.y, 40)
    ratios = (between / within / stats.f.ppf([0.95, 0.05], 7, 40) - 1) / 6
    table = smc.mixedlm("y ~ (1 | g)", data).fit().icc(count, interval=True, alpha=0.1)
    assert_allclose(table.loc["g", ["lower", "upper"]], ratios / (ratios + 1 / count), rtol=1e-5)


def test_the_agreement_of_raters_has_fleiss_and_shrouts_interval():
    data = one_way().assign(rater=np.tile(np.arange(6), 8))
    data["y"] += data.rater / 2
    raters = data.y.groupby(data.rater).transform("mean")
    targets, error = mean_squares(data, data.y - raters, 35)
    judges = ((raters - raters.mean()) ** 2).sum() / 5
    rho, lower, upper = smc.mixedlm("y ~ (1 | g) + (1 | rater)", data).fit().icc(interval=True).loc["g"]
    parts = np.array([6 * rho * judges, (8 * (1 + 5 * rho) - 6 * rho) * error])
    f = stats.f.ppf([0.975, 0.025], 7, parts.sum() ** 2 / (parts**2 / [5, 35]).sum())
    assert_allclose([lower, upper], 8 * (targets - f * error) / (f * (6 * judges + 34 * error) + 8 * targets), 1e-4)


@pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
def test_an_icc_of_zero_is_not_taken_as_known():
    data = one_way().assign(vi=1.0)
    data["y"] -= data.y.groupby(data.g).transform("mean")
    ratio = (1 / stats.f.ppf(0.025, 7, 1e6) - 1) / 6
    table = smc.mixedlm("y ~ (1 | g)", data, variances="vi").fit().icc(interval=True)
    assert_allclose(table.loc["g"], [0, 0, ratio / (1 + ratio)], atol=1e-5)


def test_a_category_added_later_gives_words_no_order():
    words = pd.cut(ROWS.y, 3, labels=["poor", "fair", "good"]).astype(str).astype("category")
    with pytest.raises(smc.DataError, match="no order but that of the alphabet"):
        smc.mixedglm("word ~ x + (1 | id)", ROWS.assign(word=words.cat.add_categories("excellent")), "ordinal")


@pytest.mark.parametrize("is_related", [False, True])
def test_reliability_compares_the_errors_of_differences_with_their_spread(is_related):
    kinship = 0.5 ** abs(np.arange(9) - np.arange(9)[:, None]) if is_related else np.eye(9)
    covariances = {"item": pd.DataFrame(kinship)} if is_related else None
    fit = smc.mixedlm("y ~ arm + x + (1 | id) + (1 | item)", study(), covariances=covariances).fit()

    def of_differences(covariance):
        return (covariance.diagonal() + covariance.diagonal()[:, None] - 2 * covariance).sum()

    variance = fit.varcorr().set_index("group").vcov["item"]
    expected = 1 - of_differences(fit.ranef_cov("item").to_numpy()) / of_differences(variance * kinship)
    assert_allclose(fit.reliability("item"), expected)


def test_the_reliability_of_balanced_groups_is_that_of_their_means():
    fit = smc.mixedlm("y ~ (1 | g)", one_way()).fit()
    assert_allclose(fit.reliability(), fit.icc(average=6)["g"])


def test_candidates_are_ranked_by_ml():
    models = {name: model_of("linear", formula=f"y ~ {name} + (1 | id)", data=ROWS) for name in ("arm", "x", "arm * x")}
    fits = {name: model.fit() for name, model in models.items()}
    by_ml = {name: model.fit(reml=False) for name, model in models.items()}
    sizes = pd.Series([4, 4, 6], list(models))
    aicc = pd.Series({name: fit.aic for name, fit in by_ml.items()}) + 2 * sizes * (sizes + 1) / (len(ROWS) - sizes - 1)
    table = smc.compare(fits, criterion="aicc")
    assert table.index.tolist() == aicc.sort_values().index.tolist()
    assert_allclose(table.aicc, aicc.sort_values())
    assert_allclose(table.weight, special.softmax(-aicc.sort_values().to_numpy() / 2), rtol=1e-5)
    assert smc.anova({"full": fits["arm * x"], "x": fits["x"]}).index.tolist() == ["x", "full"]
    assert str(smc.table(fits)) == str(smc.table(*fits.values(), labels=list(fits)))
    with pytest.raises(smc.DataError, match="different rows"):
        smc.compare({"all": model_of("linear", formula="y ~ (1 | id)").fit(), "x": fits["x"]})


def test_the_probability_of_a_zero():
    data = study()
    fit = smc.mixedglm("count ~ x + (1 | id)", data, "poisson", zero_inflation="~ arm").fit(nagq=1)
    extra = special.expit(fit.coef_table(part="zero_inflation").estimate.cumsum().to_numpy())[
        1 * (data.arm == "treated")
    ]
    eta = fit.predict(data, which="linear").to_numpy()
    assert_allclose(fit.predict(data, which="zero"), extra + (1 - extra) * np.exp(-np.exp(eta)))
    nodes, densities = np.polynomial.hermite_e.hermegauss(120)
    own = np.exp(-np.exp(eta[:, None] + fit.varcorr().sdcor[0] * nodes)) @ densities / densities.sum()
    found = fit.get_prediction(data, which="zero", random="average").summary_frame()
    assert_allclose(found["mean"], extra + (1 - extra) * own, rtol=1e-6)
    assert (found.dropna().eval("0 < mean_ci_lower < mean < mean_ci_upper < 1")).all()
    with pytest.raises(smc.CrossedError, match="is for counts"):
        fit_of("linear").predict(which="zero")


def test_no_success_in_so_many_trials():
    fit = fit_of("binomial")
    expected = (1 - fit.predict()) ** ROWS.trials
    shares = smc.mixedglm("I(hits / trials) ~ arm + x + (1 | id) + (1 | item)", ROWS, "binomial", weights="trials")
    for found in (fit.predict(which="zero"), fit.predict(ROWS, which="zero"), shares.fit(nagq=1).predict(which="zero")):
        assert_allclose(found, expected, rtol=1e-4)
    with pytest.raises(smc.DataError, match="number of trials"):
        fit.predict(ROWS[["arm", "x"]], which="zero")


@pytest.mark.parametrize("part", ["hurdle", "dispersion"])
def test_another_predictors_terms_have_wald_tests_that_no_coding_changes(part):
    data = study().assign(third=lambda rows: (rows.visit // 4).astype(str))

    def fit(contrasts):
        if part == "dispersion":
            return smc.mixedlm("y ~ x + (1 | id)", data, dispersion="~ arm * third", contrasts=contrasts).fit()
        arguments = {"hurdle": "~ arm * third", "contrasts": contrasts}
        return smc.mixedglm("count ~ x + (1 | id)", data, "negativebinomial", **arguments).fit(nagq=1)

    centred = fit("sum")
    names = [name for name in centred.params.index if name.startswith(f"{part}: third")]
    values = centred.params[names]
    expected = values @ np.linalg.solve(centred.cov_params().loc[names, names], values)
    assert_allclose(fit("treatment").anova(part=part).loc["third", ["num_df", "chisq"]], [2, expected], rtol=1e-4)
    with pytest.raises(smc.CrossedError, match="no formula for 'zero_inflation'"):
        centred.anova(part="zero_inflation")


def test_predictions_join_the_callers_own_kind_of_table():
    fit = fit_of("ordinal")
    assert_allclose(fit.with_predictions(ROWS).predicted, fit.predict())
    found = fit.with_predictions(pl.DataFrame(ROWS[["arm", "x"]].to_dict("list")), "p", which="prob")
    assert isinstance(found, pl.DataFrame)
    assert_allclose(found["p_good"], fit.predict(which="prob")["good"])
    with pytest.raises(smc.CrossedError, match="column 'x' already"):
        fit.with_predictions(ROWS, "x")


def test_autocorrelations_keep_the_gaps_in_a_series():
    fit = fit_of("serial")
    wide = ROWS.assign(r=fit.resid_pearson).pivot(index="visit", columns="id", values="r")
    expected = [np.nanmean(wide * wide.shift(lag)) / np.nanmean(wide**2) for lag in (1, 2, 3)]
    lines = {line.get_label(): line for line in fit.plot_acf(lags=3).axes[0].lines}
    assert_allclose(lines["Before whitening"].get_ydata(), expected)
    assert "After whitening" in lines
    with pytest.raises(smc.CrossedError, match="two rows at one time"):
        fit_of("linear").plot_acf("item", "visit")


def test_residuals_along_a_column():
    fit = fit_of("linear")
    trend = fit.plot_diagnostics(against="visit").axes[0].lines[1]
    assert_allclose(trend.get_ydata(), fit.resid_pearson.groupby(ROWS.visit).mean() / fit.scale**0.5)
    labels = fit.plot_diagnostics(against="arm").axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == ["control", "treated"]


def test_contrasts_are_drawn_as_rows_or_as_a_curve():
    fit = fit_of("binomial")
    pairs = fit.average("arm").pairs(ratios=True)
    point, null = pairs.plot().axes[0].lines
    assert_allclose([point.get_xdata()[0], null.get_xdata()[0]], [pairs.estimate.item(), 1])
    assert fit.average("arm").pairs(within=0.2).plot().axes[0].get_title() == "Contrasts with 90% intervals"
    along = fit.average("arm", "x", at={"x": np.linspace(-2, 2, 9)}).contrast("control", alternative="greater")
    axes = along.plot().axes[0]
    assert_allclose(axes.lines[0].get_ydata(), along.estimate)
    assert np.isfinite(axes.collections[0].get_paths()[0].vertices).all()


def test_autocorrelations_within_a_column_that_the_model_lacks():
    data = one_way()
    residuals = (data.y - data.y.mean()).to_numpy().reshape(8, 6)
    fit = smc.mixedlm("y ~ 1", data).fit()
    (found,) = fit.plot_acf("g", lags=1).axes[0].lines[0].get_ydata()
    assert found == pytest.approx(np.mean(residuals[:, 1:] * residuals[:, :-1]) / np.mean(residuals**2))
    with pytest.raises(smc.CrossedError, match="no column 'id'"):
        fit.plot_acf("id")


def test_lags_are_labelled_with_the_step_of_the_residuals_time():
    fit = smc.mixedlm("y ~ arm", one_way().assign(ms=np.tile(np.arange(6) * 50, 8)), residual="ar1(ms | g)").fit()
    assert fit.plot_acf().axes[0].get_xlabel() == "Lag, in steps of 50"


def test_a_meta_analysis_is_diagnosed_by_its_deleted_residuals():
    data = one_way().assign(row=np.arange(48), vi=np.linspace(0.01, 0.2, 48))
    fit = smc.mixedlm("y ~ 1 + (1 | row)", data, variances="vi").fit()
    weights = 1 / (data.vi + fit.varcorr().vcov[0])
    rest = weights.sum() - weights
    deleted = (data.y - (weights @ data.y - weights * data.y) / rest) / np.sqrt(1 / weights + 1 / rest)
    assert_allclose(fit.plot_diagnostics().axes[1].lines[0].get_ydata(), np.sort(deleted), rtol=1e-6)


def test_a_dispersions_terms_are_tested_beside_a_residual_structure():
    data = one_way().assign(visit=np.tile(np.arange(6), 8))
    fit = smc.mixedlm("y ~ 1", data, residual="ar1(visit | g)", dispersion="~ arm + visit").fit()
    assert_allclose(fit.anova(part="dispersion").chisq, fit.coef_table(part="dispersion").t ** 2)


def test_a_lag_that_finds_no_row_says_why():
    with pytest.raises(smc.FormulaError, match="no two rows of a series are 1 apart"):
        smc.mixedlm("y ~ lag(y, by = g, time = ms)", one_way().assign(ms=np.tile(np.arange(6) * 50, 8)))


def test_a_spreadsheets_last_row_of_totals_is_pointed_out():
    data = pd.DataFrame({"study": [*"abc", "Total"], "yi": [0.1, 0.5, 0.9, 1.5], "vi": [0.01, 0.02, 0.03, 0.06]})
    with pytest.warns(smc.DataWarning, match="The last row's study is 'Total'"):
        smc.mixedlm("yi ~ 1 + (1 | study)", data, variances="vi")
    smc.mixedlm("yi ~ 1 + (1 | study)", data.assign(study=["a", "Total"] * 2), variances="vi")


def test_autocorrelations_follow_a_latent_series_own_ids_and_times():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(90) // 30, "t": 2 * (np.arange(90) % 30)})
    data["y"] = np.sin(data.t / 6 + data.g) + rng.normal(0, 0.5, 90)
    fit = smc.mixedlm("y ~ ou(t | g)", data.sample(frac=1, random_state=0)).fit()
    residuals = fit.resid.sort_index().to_numpy().reshape(3, 30)
    (found,) = fit.plot_acf(lags=1).axes[0].lines[0].get_ydata()
    assert found == pytest.approx(np.mean(residuals[:, 1:] * residuals[:, :-1]) / np.mean(residuals**2))
