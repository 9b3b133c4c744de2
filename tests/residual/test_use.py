"""Predictions, simulation, robust errors and refusals, for models of the residuals."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import linalg, signal, stats

import sm_crossed as smc
from sm_crossed.kinds.residual.fit import restore_residual
from sm_crossed.support import costs
from tests.dense import deviance, gls
from tests.residual import dense

pytestmark = pytest.mark.usefixtures("one_thread")

FULL = dense.panel(kept=1)
DATA = FULL[:120]
LATER = FULL[120:]


@pytest.fixture(
    scope="module",
    params=[
        "us(week | id)",
        "cs(week | id, hom = TRUE, by = arm)",
        "ou(week | id, by = arm)",
        "ar1(week | id, hom = FALSE)",
    ],
)
def case(request):
    """A fit, and V and R over the fitted rows and then the later ones."""
    model = smc.mixedlm("y ~ x + week + (1 | rater)", DATA, residual=request.param, dispersion="~ x", weights="w")
    fit = model.fit()
    arguments = dense.reported(fit), request.param.split("(")[0]
    rows = dense.Rows(FULL)
    return fit, rows.covariance(*arguments), rows.residual_covariance(*arguments)


def test_missed_visits_have_their_best_linear_predictions_and_errors(case):
    fit, total, _ = case
    fixed = dense.fixed_columns(FULL)
    estimates, uncertainty, _ = gls(DATA.y.to_numpy(), fixed[:120], total[:120, :120])
    slopes = np.linalg.solve(total[:120, :120], total[:120, 120:]).T
    expected = fixed[120:] @ estimates + slopes @ (DATA.y - fixed[:120] @ estimates)
    net = fixed[120:] - slopes @ fixed[:120]
    variances = (total[120:, 120:] - slopes @ total[:120, 120:] + net @ uncertainty @ net.T).diagonal()
    prediction = fit.update(ddf="satterthwaite").get_prediction(LATER, random=True)
    assert_allclose(prediction.predicted_mean, expected, atol=1e-8)
    assert_allclose(prediction.se_obs, np.sqrt(variances), rtol=1e-7)
    assert_allclose(fit.predict(DATA, random=True), fit.fittedvalues)


def test_a_new_subject_is_predicted_from_its_given_rows(case):
    fit, _, residual = case
    first, later = (part.assign(id=part.id + " anew") for part in (DATA, LATER))
    slopes = np.linalg.solve(residual[:120, :120], residual[:120, 120:])
    expected = fit.predict(LATER, random=["rater"]) + fit.resid.to_numpy() @ slopes
    assert_allclose(fit.predict(later, given=first), expected, atol=1e-8)
    with pytest.raises(smc.DataError, match="at most one row of given="):
        fit.predict(later, given=pd.concat([first, first[:1]]))


def test_a_subject_s_covariance_and_whitened_residuals(case):
    fit, _, residual = case
    rows = DATA[DATA.id == DATA.id.mode()[0]].sort_values("week")
    own = residual[np.ix_(rows.index, rows.index)]
    table = fit.residual_cov(rows.id.iloc[0])
    assert list(table.index) == list(rows.week)
    assert_allclose(table, own)
    whitened = np.linalg.solve(np.linalg.cholesky(own), fit.resid[rows.index])
    assert_allclose(fit._fit.scaled_residuals[rows.index], whitened)


def test_simulated_responses_have_the_fitted_covariance(case):
    fit, total, _ = case
    draws = np.asarray(fit.simulate(1500, seed=0)) - np.asarray(fit.predict())[:, None]
    whitened = np.linalg.solve(np.linalg.cholesky(total[:120, :120]), draws)
    # The largest of 7,260 sample covariances, each with an SD of 0.026 or 0.037.
    assert abs(whitened @ whitened.T / 1500 - np.eye(120)).max() < 0.14


def test_a_fit_and_a_population_are_rebuilt_from_its_parameters(case):
    fit, _, _ = case
    again = restore_residual(fit._fit.design, fit._fit.state())
    assert_allclose(again.estimates.deviance, fit._fit.estimates.deviance, rtol=1e-12)
    assert_allclose(again.linear_predictor, fit.fittedvalues)
    values = dense.reported(fit)
    sd = {"rater": values.pop("sd_Intercept|rater")}
    assumed = fit.model.assume(fixed=fit.fe_params, sd=sd, others=values)
    assert_allclose(assumed.simulate(2, seed=1), fit.simulate(2, seed=1))


@pytest.mark.parametrize("residual", ["us(week | id)", "ou(week | id)", "ar1(week | id)"])
def test_units_origins_and_order_change_nothing(residual):
    arguments = {"residual": residual, "dispersion": "~ x", "weights": "w"}
    fit = smc.mixedlm("y ~ x + (1 | rater)", DATA, **arguments).fit()
    moved = DATA.assign(y=1e-6 * DATA.y + 1, x=DATA.x + 300, w=DATA.w * 1e8, week=7 * DATA.week + 10**9)[::-1]
    other = smc.mixedlm("y ~ x + (1 | rater)", moved, **arguments).fit()
    assert_allclose(other.coef_table().loc["x", ["t", "df"]], fit.coef_table().loc["x", ["t", "df"]], rtol=1e-4)


def test_a_long_series_needs_no_square_matrix():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.arange(2).repeat(50_000), "time": np.tile(np.arange(50_000), 2)})
    data["y"] = signal.lfilter([1], [1, 0.6], random.normal(size=len(data)))
    fit = smc.mixedlm("y ~ 1", data, residual="ar1(time | id)").fit(ddf="asymptotic")
    assert_allclose(list(dense.reported(fit).values()), [1 / (1 - 0.6**2) ** 0.5, -0.6], atol=0.01)


def test_large_clusters_need_no_square_matrix():
    """With equal clusters, the estimates are those of the analysis of variance."""
    y = np.random.default_rng(0).normal(size=(4, 30_000)) + np.arange(4)[:, None]
    data = {"y": y.ravel(), "id": np.arange(4).repeat(30_000), "row": np.arange(y.size)}
    fit = smc.mixedlm("y ~ 1", data, residual="cs(row | id, hom = TRUE)").fit()
    within = y.var(axis=1, ddof=1).mean()
    between = y.mean(axis=1).var(ddof=1) - within / 30_000
    assert_allclose(list(dense.reported(fit).values()), [(within + between) ** 0.5, between / (within + between)], 1e-5)
    assert_allclose(fit.coef_table().df, 3, rtol=2e-3)


def test_a_chain_of_levels_along_a_series_needs_no_dense_block(monkeypatch):
    random = np.random.default_rng(0)
    data = pd.DataFrame({"id": 0, "time": np.arange(3000), "day": np.arange(3000) // 3})
    data["y"] = signal.lfilter([1], [1, -0.5], random.normal(size=3000)) + random.normal(size=1000)[data.day]
    model = smc.mixedlm("y ~ 1 + (1 | day)", data, residual="ar1(time | id)")
    chained = model.fit()
    monkeypatch.setattr(costs, "CHAIN_SECONDS", np.inf)
    whole = model.fit()
    assert [fit._fit.setup.problem.random.pattern.plan.iterative for fit in (chained, whole)] == [True, False]
    assert_allclose(chained.llf, whole.llf, rtol=1e-11)
    assert_allclose(chained.coef_table(), whole.coef_table(), rtol=1e-4)


def test_subjects_are_plotted_along_their_visits():
    fit = smc.mixedlm("y ~ x", DATA, residual="us(week | id)").fit()
    assert fit.plot_groups(levels=["s1"], ax=Figure().subplots()).axes[0].get_xlabel() == "week"


def test_compound_symmetry_needs_no_common_visits():
    data = dense.panel(800)
    fit = smc.mixedlm("y ~ week", data[10:], residual="cs(x | id, hom = TRUE)").fit()
    same = smc.mixedlm("y ~ week + (1 | id)", data[10:]).fit()
    assert_allclose(fit.llf, same.llf, rtol=1e-11)
    new = data[:10][data.id[:10].isin(data.id[10:])]
    assert_allclose(*(one.get_prediction(new, random=True).se_obs for one in (fit, same)), rtol=1e-5)
    assert_allclose(fit.predict(new, random=True), same.predict(new, random=True), rtol=1e-5)


def test_a_model_needs_no_fixed_effect():
    fit = smc.mixedlm("y ~ 0 + (1 | rater)", DATA, residual="ar1(week | id)", weights="w").fit()
    total = dense.Rows(DATA).covariance(dense.reported(fit), "ar1")
    assert_allclose(fit.llf, stats.multivariate_normal(cov=total).logpdf(DATA.y))
    assert fit.coef_table().empty


@pytest.mark.parametrize("removed", [0, 0.7])
def test_a_rate_has_no_upper_end_without_correlation(removed):
    noise = pd.Series(np.random.default_rng(2).normal(size=len(DATA)))
    data = DATA.assign(y=noise - removed * noise.groupby(DATA.id).transform("mean"), w=1.0)
    fit = smc.mixedlm("y ~ x + week", data, residual="ou(week | id)").fit(reml=False)
    lower, upper = fit.confint(parameters="rate|residual").iloc[0]
    assert upper == np.inf
    relative = dense.Rows(data).residual_covariance({"sigma": 1, "rate|residual": lower}, "ou")
    rise = deviance(data.y, dense.fixed_columns(data), relative, reml=False) + 2 * fit.llf
    assert_allclose(rise, stats.chi2.ppf(0.95, 1), atol=2e-3)


def test_a_variance_for_each_group_gives_welch_s_test():
    groups = [DATA.y[DATA.arm == arm] for arm in ("drug", "placebo")]
    shares = np.array([group.var() / len(group) for group in groups])
    degrees = shares.sum() ** 2 / (shares**2 / [len(group) - 1 for group in groups]).sum()
    fit = smc.mixedlm("y ~ arm", DATA, dispersion="~ arm").fit()
    assert_allclose(fit.coef_table().iloc[1][["se", "df"]], [shares.sum() ** 0.5, degrees], rtol=1e-5)
    assert_allclose(fit.residual_cov(), np.diag([group.var() for group in groups]), rtol=1e-5)


def test_an_offset_in_the_dispersion_is_a_weight():
    weighted = smc.mixedlm("y ~ x + (1 | id)", DATA, weights="w").fit()
    fit = smc.mixedlm("y ~ x + (1 | id)", DATA, dispersion="~ offset(-log(w) / 2)").fit()
    assert_allclose(fit.llf, weighted.llf, rtol=1e-10)
    assert_allclose(fit.coef_table(), weighted.coef_table(), rtol=1e-3)


@pytest.mark.parametrize(
    "random, residual, cluster",
    [("(1 | id)", None, "id"), ("(1 | id)", None, "site"), ("(1 | site)", "ou(week | id)", None)],
)
def test_cr2_follows_bell_and_mccaffrey(random, residual, cluster):
    model = smc.mixedlm(f"y ~ x + week + {random}", DATA, residual=residual, weights="w")
    fit = model.fit(cov_type="CR2", cluster=cluster)
    values = dense.reported(fit)
    values["dispersion: Intercept"] = 0 if residual else np.log(values["sigma"])
    root = np.linalg.cholesky(dense.Rows(DATA).covariance(values, residual and "ou"))
    fixed = np.linalg.solve(root, dense.fixed_columns(DATA))
    annihilator = np.eye(len(DATA)) - fixed @ np.linalg.pinv(fixed)
    parts = []  # Each cluster's part of the error in β, as a linear function of the whitened response.
    for rows in DATA.groupby(cluster or "site").indices.values():
        correction = linalg.inv(linalg.sqrtm(annihilator[np.ix_(rows, rows)]))
        parts.append(np.linalg.pinv(fixed)[:, rows] @ correction @ annihilator[rows])
    errors = np.array(parts) @ np.linalg.solve(root, DATA.y)
    grams = np.einsum("cpn,dpn->pcd", parts, parts)
    assert_allclose(fit.cov_params().iloc[:3, :3], errors.T @ errors, rtol=1e-6)
    assert_allclose(fit.coef_table().df, grams.trace(0, 1, 2) ** 2 / (grams**2).sum(axis=(1, 2)), rtol=1e-6)


def test_cr2_gives_no_test_of_what_one_cluster_determines():
    fit = smc.mixedlm("y ~ x + I(id == 's3') + (1 | id)", DATA).fit(cov_type="CR2")
    assert list(fit.coef_table().p.isna()) == ["s3" in name for name in fit.fe_params.index]


def test_cr2_refuses_crossed_clusters():
    with pytest.raises(smc.DataError, match="levels of 'rater' cross those of 'id'"):
        smc.mixedlm("y ~ x + (1 | id) + (1 | rater)", DATA).fit(cov_type="CR2", cluster="id")


def test_a_visit_s_variance_of_zero_is_reached_and_saved():
    random = np.random.default_rng(0)
    random.normal(size=151)  # With the later draws, the first visit ends at zero.
    y = random.normal(size=36)[pd.factorize(FULL.id)[0]] * FULL.x + (FULL.week > 0) * random.normal(size=144)
    with pytest.warns(smc.SingularFitWarning, match="residual variance of some rows is estimated as zero"):
        fit = smc.mixedlm("y ~ 1 + (0 + x | id)", FULL.assign(y=y), residual="toep(factor(week) | id)").fit()
    assert fit.converged
    again = restore_residual(fit._fit.design, fit._fit.state())
    assert_allclose(again.estimates.deviance, -2 * fit.llf, atol=1e-6)


def test_a_residual_variance_of_zero_is_reached_and_named():
    random = np.random.default_rng(1)
    data = FULL.assign(effect=random.normal(size=36)[pd.factorize(FULL.id)[0]])
    noise = pd.Series(random.normal(size=len(data))).where(data.week > 0)
    # The first visit's covariance with the others exceeds its own variance.
    data["y"] = data.effect + (2 * (noise - noise.groupby(data.id).transform("mean")) + 0.3 * data.effect).fillna(0)
    with pytest.warns(smc.SingularFitWarning, match="residual variance of some rows is estimated as zero"):
        fit = smc.mixedlm("y ~ 1 + (1 | id)", data, dispersion="~ I(week > 0)").fit()
    assert fit.converged


APART = FULL[FULL.week != np.where(FULL.arm == "drug", 0, 4)]
CHANGES = FULL.assign(y=FULL.y.where(FULL.week > 0, 0))


@pytest.mark.parametrize(
    "terms, data, residual, dispersion, message",
    [
        ("x", APART, "us(week | id)", None, "no id has both '0' and '4'"),
        ("x", APART, "us(week | id, by = arm)", None, "variance at '0' where arm is 'drug'"),
        ("x", APART, "toep(week | id)", None, "no id has two visits that are 4 of its equal steps apart"),
        ("x", FULL[(FULL.arm == "drug") | (FULL.week == 0)], "ou(week | id, by = arm)", None, "no id has two rows"),
        ("(1 | id)", DATA, "us(week | id)", None, r"cannot tell \(1 \| id\) from us\(week \| id\), which absorbs it"),
        ("(1 | rater) + (1 | id)", DATA, "cs(week | id, hom = TRUE)", None, r"cannot tell \(1 \| id\)"),
        ("(0 + week | id)", DATA, "us(week | id)", None, r"cannot tell \(0 \+ week \| id\)"),
        ("x", DATA, "us(week | id)", "~ week", "already has its own variances"),
        ("x", DATA, "ar1(week | id, by = arm)", "~ x + arm", r"already has its own variances .*arm"),
        ("factor(week)", CHANGES, "us(week | id)", None, "baseline of a change from baseline"),
        ("x + factor(week)", CHANGES, "us(week | id)", None, "baseline of a change from baseline"),
        ("I(x == max(x))", DATA, None, "~ I(x == max(x))", "a level with a single row"),
        ("x", FULL[FULL.id.isin(["s1", "s2", "s3"])], "us(week | id)", None, "too few"),
        ("x + (1 | rater)", FULL[FULL.id.isin(["s1", "s2", "s3", "s4", "s5"])], "us(week | id)", None, "no maximum"),
        ("x", DATA, None, "~ 0", "no coefficient"),
        ("x", DATA, "us(x | id)", None, r"use ar1\(\) or ou\(\)"),
    ],
)
def test_an_impossible_model_is_refused_with_its_cause(terms, data, residual, dispersion, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm(f"y ~ {terms}", data, residual=residual, dispersion=dispersion).fit()


def test_given_rows_without_weight_or_visit_do_not_count():
    fit = smc.mixedlm("y ~ x", DATA, residual="us(week | id)", weights="w").fit()
    rows = FULL[FULL.id == "s1"].sort_values("week").assign(id="new")
    flawed = rows[:3].assign(w=[0, 30, 30], week=[0, None, 2])
    expected = fit.predict(rows[3:].assign(w=30), given=flawed[2:])
    assert_allclose(fit.predict(rows[3:].drop(columns="w"), given=flawed), expected)


def test_a_table_names_the_visits_on_both_sides_of_a_gap():
    fit = smc.mixedlm("y ~ x", DATA, residual="toep(week | id)").fit()
    variances = smc.table(fit).frame.iloc[:, 0][[f"Residual variance: {week} | id" for week in dense.WEEKS]]
    assert_allclose(variances, np.diag(fit.residual_cov()))


def test_structures_that_are_not_nested_have_no_valid_test():
    texts = ["cs(week | id, hom = TRUE)", "ar1(week | id, hom = FALSE)", "toep(week | id)"]
    exchangeable, series, banded = (smc.mixedlm("y ~ x + factor(rater)", FULL, residual=text).fit() for text in texts)
    smc.anova(series, banded)
    assert series.update(reml=False).llf > exchangeable.update(reml=False).llf
    with pytest.warns(smc.CrossedWarning, match="not nested"):
        smc.anova(exchangeable, series)


def test_weights_of_new_rows_may_be_an_argument():
    by_name, by_value = (smc.mixedlm("y ~ x", DATA, residual="us(week | id)", weights=w).fit() for w in ("w", DATA.w))
    found = by_value.get_prediction(LATER.drop(columns="w"), random=True, weights=LATER.w.to_numpy())
    assert_allclose(found.summary_frame(), by_name.get_prediction(LATER, random=True).summary_frame())
