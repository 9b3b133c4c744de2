"""Whatever the kind of model and its mix of options, every route to a number gives that number.

A new property is a function under `@check`. `SM_CROSSED_SEEDS=2:20 pytest tests/options` tries other draws.
"""

import io
import os
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sm_crossed as smc
from tests.options import definitions
from tests.options.calls import (
    CALLS,
    CHECKED_APART,
    always,
    answer,
    assert_same,
    has_levels,
    has_smooth,
    is_linear,
    names_of,
    trusts_likelihood,
)
from tests.options.cases import KINDS, ONE, OPTIONS, SMOOTH, can_iterate, case_of
from tests.options.paths import paths

# Untidy data earn our warnings. Any other, such as NumPy's, is still an error.
pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore::sm_crossed.CrossedWarning")]

SEEDS = range(*map(int, os.environ.get("SM_CROSSED_SEEDS", "1:2").split(":")))
CASES = [case_of(kind, seed) for seed in SEEDS for kind in KINDS]
# Mixes that a few draws are likely to miss.
CASES += [
    case_of("crossed", 0, ("weights", "offset_column", "empty", "iterative")),
    case_of("ar1", 0, ("weight_vector", "kr")),
    case_of("ordinal", 0, ("count_vector", "separation")),
]
CHECKS = {}
# A copy finds its modes and its curvature anew at the saved optimum. Two searches differ as the certificate allows.
COPY, SEARCH = 1e-4, 2e-3
UNDERFLOW = 1e-300


def check(suits=always, every=1):
    """Run a function of a case and its fit on the cases that it `suits`. A costly one takes `every` second or third."""

    def register(function):
        CHECKS[function] = [case for case in CASES if suits(case)][len(CHECKS) % every :: every]
        return function

    return register


@cache
def fit_of(case):
    return case.fit()


@cache
def slow_calls():
    """One for each case. Of those that work for it, that is the one with the fewest turns, or the fewest chances."""
    chances = {name: sum(map(bool, map(CALLS[name].works, CASES))) for name in names_of(having=["slow"])}
    dealt = {}
    for case in CASES:
        turns = Counter(dealt.values())
        dealt[case] = min((turns[name], chances[name], name) for name in chances if CALLS[name].works(case))[-1]
    return dealt


def calls_for(case, lacking=()):
    left_out = set(names_of(having=["slow"])) - {slow_calls()[case]}
    return [name for name in names_of(lacking=lacking) if name not in left_out]


@cache
def answer_of(case, name):
    return answer(name, fit_of(case), case)


def assert_same_answers(case, other, tolerance, lacking=()):
    """`other` answers as the case's own fit does, in the calls that lack some traits."""
    for name in calls_for(case, lacking):
        assert_same(answer_of(case, name), answer(name, other, case), tolerance, name)


def assert_same_fit(first, second):
    assert_allclose(first.llf, second.llf, atol=1e-4)
    assert (first.ddf, first.cov_type, first.reml) == (second.ddf, second.cov_type, second.reml)
    assert_same(first.coef_table().dropna(), second.coef_table().dropna(), SEARCH)
    assert_same(first.varcorr().vcov, second.varcorr().vcov, SEARCH)


def is_bounded(case):
    return not case.has("separation")


def has_counts(case):
    return case.has("counts", "count_vector")


def is_tally(case):
    """Its rows are drawn as sets of trials: the same distribution as if they were written out, but other draws."""
    return has_counts(case) and case.family == "binomial" and not case.has_trials


def written_out(case):
    """The case with a row for each one that its weights count."""
    if not has_counts(case):
        return case
    return replace(case.changed(weights=None), data=case.data.loc[case.data.index.repeat(case.data["count"])])


def saved_copy(fit):
    file = io.BytesIO()
    fit.save(file)
    file.seek(0)
    return smc.load(file)


# ---- Copies, other spellings of one model, and fast paths.


@check()
def a_saved_copy_answers_as_the_original(case, fit):
    copy = saved_copy(fit)
    assert_same([copy.params, copy.llf], [fit.params, fit.llf], 1e-12)
    assert_same_answers(case, copy, COPY)
    assert_same_fit(copy.update(data=case.data), fit)
    copy.remove_data()
    assert_same_answers(case, saved_copy(copy), COPY, lacking=["rows"])


@check(every=2)
def an_update_keeps_every_option(case, fit):
    assert_same_fit(fit.update(". ~ ."), fit)
    is_kept = case.data.id != "s03"
    assert_same_fit(fit.update(subset=is_kept), case.fit(case.data[is_kept]))


@check(has_counts)
def frequency_weights_equal_the_rows_written_out(case, fit):
    long = written_out(case)
    other = long.fit(long.data.reset_index(drop=True))
    assert_same_fit(other, fit)
    if is_bounded(case):  # Otherwise many answers only show where a search stopped.
        assert_same_answers(case, other, SEARCH, lacking=["table"] + ["draws"] * is_tally(case))


@check()
def fast_paths_equal_plain_ones(case, fit):
    for fast in (True, False):
        with paths(fast):
            other = case.fit()
            assert_same_fit(other, fit)
            if fast and is_bounded(case):
                for name in ("bse", "ranef", "resid_pearson", "get_prediction: effects", "influence: rows", "simulate"):
                    assert_same(answer(name, other, case), answer_of(case, name), SEARCH, name)


@check(can_iterate, every=2)
def solvers_agree(case, fit):
    assert_same_fit(case.fit(solver="exact" if case.has("iterative") else "iterative"), fit)


@check(every=2)
def order_and_coding_change_nothing(case, fit):
    recoded = case.changed(contrasts=None if case.has("contrasts") else "sum")
    other = recoded.fit(case.data[::-1])
    assert_same(other.fittedvalues[::-1], fit.fittedvalues, SEARCH)
    first, second = (one.emmeans("dose", by="arm").pairs() for one in (fit, other))
    assert_same(first.se, second.se, SEARCH)
    assert_same(first.dropna(), second.dropna(), SEARCH)


@check(lambda case: case.family in (None, "gamma", "inversegaussian", "gaussian", "t", "lognormal", "weibull"))
def units_change_nothing(case, fit):
    """Those of the response, of a covariate, of a time and of a known covariance."""
    data = case.data.assign(y=1000 * case.data.y, x=case.data.x / 50, visit=20 * case.data.visit)
    if not case.family or definitions.link_of(case) == "identity":
        data["exposure"] *= 1000
        data["v"] *= 1000**2
    known = {name: 1e4 * matrix for name, matrix in case.arguments.get("covariances", {}).items()}
    other = case.changed(covariances=known or None).fit(data)
    assert_same(other.fittedvalues / 1000, fit.fittedvalues, SEARCH)
    assert_same(other.anova(), fit.anova(), SEARCH)
    assert_same(other.resid_quantile(1), fit.resid_quantile(1), SEARCH)
    assert other.is_singular() == fit.is_singular()
    if case.random:
        assert_same(other.icc(), fit.icc(), SEARCH)
        assert_same(other.r2_nakagawa(), fit.r2_nakagawa(), SEARCH)


# ---- Routes to one number.


@check()
def every_route_gives_a_coefficient_one_test(case, fit):
    table = fit.coef_table()
    fixed = table.index
    for route in (fit.bse, fit.bse_fe, pd.Series(np.sqrt(np.diag(fit.cov_params())), fit.params.index)):
        assert_allclose(route[fixed], table.se)
    assert_allclose(fit.pvalues[fixed], table.p, atol=UNDERFLOW)
    assert_allclose(fit.conf_int().loc[fixed], table[["lower", "upper"]])
    tests = fit.t_test(np.eye(fit.k_fe))
    assert_allclose([tests.sd, tests.pvalue], [table.se, table.p], atol=UNDERFLOW)
    is_corrected = fit.ddf == "kenward-roger" or case.has("cr2", "prior") or case.family
    quantile = stats.t.isf(0.025, table.df) if is_corrected else stats.norm.isf(0.025)
    assert_allclose(fit.confint("wald").upper[fixed], table.estimate + quantile * table.se)
    shown = smc.table(fit).frame.rename(columns=lambda name: name.removeprefix("Model 1: "))
    plain = table.loc[~fixed.str.contains("[trend", regex=False), ["lower", "upper", "p"]]  # A smooth has its own row.
    assert_allclose(shown.loc[plain.index, plain.columns], plain)

    x = table.loc["x"]
    p = [fit.f_test("x = 0").pvalue, fit.anova(2).p["x"], fit.anova(3).p["x"], fit.wald_test_terms().table.pvalue["x"]]
    assert_allclose(p, x.p, rtol=1e-5, atol=UNDERFLOW)
    slope = fit.emtrends("x", at={"dose": "low"}).table.iloc[0]
    assert_allclose(slope[["estimate", "se", "df"]], x[["estimate", "se", "df"]], rtol=1e-5)


@check(lambda case: case.family != "ordinal")
def a_cells_mean_is_its_prediction(case, fit):
    means = fit.emmeans(["arm", "dose"], at={"x": 2.5}).table
    exposure = np.average(case.rows.exposure, weights=case.rows["count"] if has_counts(case) else None)
    cells = means.index.to_frame(index=False).assign(x=2.5, exposure=exposure, shift=0, w=1, count=1)
    if SMOOTH in case.random:
        cells["u"] = np.average(case.rows.u, weights=case.rows["count"] if has_counts(case) else None)
    found = fit.get_prediction(cells, which="linear", **case.values_for(cells)).summary_frame()
    assert_allclose(found[["mean", "mean_se", "mean_ci_upper"]], means[["estimate", "se", "upper"]], rtol=1e-6)


@check()
def fitted_rows_are_predicted_as_new_ones_are(case, fit):
    rows = case.rows
    for random in (False, True):
        own = fit.get_prediction(random=random).summary_frame()
        assert_same(fit.get_prediction(rows, random=random, **case.values_for(rows)).summary_frame(), own, 1e-6)
    assert_same(own["mean"], fit.fittedvalues, 1e-6)


@check(
    lambda case: (
        has_levels(case)
        and not (case.vectors or "mm(" in case.random or "ou(" in case.random or case.has("covariances"))
        and not any("|" in case.arguments[part] for part in case.random_parts)
    )
)
def a_subject_given_as_new_is_predicted_as_itself(case, fit):
    rows = case.rows[case.rows.id == "s04"]
    later = rows.assign(x=rows.x + 1, visit=rows.visit + 4 * (case.kind in ("ar1", "ou")))
    found = fit.predict(later.assign(id="new"), given=rows.assign(id="new"))
    assert_same(found, fit.predict(later, random=True), 1e-4)


@check(lambda case: is_bounded(case) and not case.is_censored, every=2)
def the_bootstrap_and_power_fit_the_simulated_studies(case, fit):
    long = case if is_tally(case) else written_out(case)
    rows = long.rows.reset_index(drop=True)
    responses = (fit if long is case else long.fit(rows)).simulate(2, seed=4)
    refits = [long.fit(rows.assign(y=responses[draw].array)) for draw in responses]
    draws = fit.parametric_bootstrap(2, seed=4).draws
    for draw, refit in enumerate(refits):
        bounded = refit.bse_fe.dropna().index
        assert_same(draws.loc[draw, bounded], refit.fe_params[bounded], SEARCH)
    # A study counts at a level just above its own p, and not at one just below.
    p = refits[0].anova().p["arm"]
    if 1e-12 < p < 0.97:
        assert [fit.power("arm", 1, alpha=share * p, seed=4).power for share in (0.98, 1.02)] == [0, 1]


@check(lambda case: trusts_likelihood(case) and not case.has("prior"), every=3)
def a_profile_ends_where_an_offset_costs_the_quantile(case, fit):
    end = fit.confint(parameters="x").upper["x"]
    held = case.fit_by_ml(case.rows, case.formula.replace(" + x", f" + offset({float(end)!r} * x)"))
    assert 2 * (case.fit_by_ml().llf - held.llf) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=5e-3)


@check(trusts_likelihood, every=3)
def likelihood_ratios_are_those_of_fresh_fits(case, fit):
    smaller = case.fit_by_ml(case.rows, case.formula.replace(" + x", ""))
    chisq = 2 * (case.fit_by_ml().llf - smaller.llf)
    assert_allclose([fit.drop1().chisq["x"], smc.anova(smaller, fit).chisq.iloc[1]], chisq, atol=1e-3)


# ---- Definitions.


@check(is_linear)
def a_linear_fit_is_dense_least_squares(case, fit):
    rows = case.rows
    X = fit.model.exog
    y = rows.y.to_numpy() - definitions.offset_of(case, rows)
    Z, G, modes = definitions.random_design(case, fit, rows)
    R = definitions.residual_covariance(case, fit, rows)
    V = Z @ G @ Z.T + R
    covariance = np.linalg.inv(X.T @ np.linalg.solve(V, X))
    beta = covariance @ X.T @ np.linalg.solve(V, y)
    llf = stats.multivariate_normal.logpdf(y, X @ beta, V)
    llf += fit.reml * np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    assert_allclose(fit.llf, llf, atol=1e-5 + 4 * fit.llf_error)
    assert_allclose(fit.fe_params, beta, atol=1e-5)
    assert_allclose(modes, G @ Z.T @ np.linalg.solve(V, y - X @ beta), atol=1e-5)
    if fit.ddf != "kenward-roger" and not case.has("cr2"):
        assert_allclose(fit.cov_params().iloc[: fit.k_fe, : fit.k_fe], covariance, atol=1e-6)
    sigma = 1 if case.has("residual", "dispersion", "variances") else np.sqrt(fit.scale)
    assert_allclose(fit.resid_pearson, sigma * (y - X @ beta - Z @ modes) / np.sqrt(R.diagonal()), atol=1e-4)


@check(
    lambda case: (
        case.family and is_bounded(case) and not case.has("restricted") and not (has_smooth(case) and case.has("prior"))
    )
)
def a_generalised_fit_has_the_integral_and_the_residuals_of_its_density(case, fit):
    rows = definitions.with_trends(fit, case.rows)
    response_with = partial(definitions.Response, case, rows, definitions.other_coefficients(case, fit))
    other = definitions.other_design(case, fit, rows)
    response = response_with(other[0] @ other[2])
    weights = definitions.weights_of(case, rows)
    fixed_part = fit.model.exog @ fit.fe_params.to_numpy() + definitions.offset_of(case, rows)
    Z, G, modes = definitions.random_design(case, fit, rows)
    llf, step = definitions.laplace(response_with, weights, fixed_part, (Z, G, modes), other)
    if fit.nagq not in (1, "ep"):
        llf = definitions.integrated(response, weights, fixed_part, Z, G)
    if fit.reml:  # The fixed effects are integrated out too.
        curvature = weights * fit.fittedvalues.to_numpy()  # A Poisson's.
        information = fit.model.exog.T @ np.linalg.solve(Z @ G @ Z.T + np.diag(1 / curvature), fit.model.exog)
        llf -= np.linalg.slogdet(information / (2 * np.pi))[1] / 2
    assert_allclose(step, 0, atol=1e-4)
    by_modes = fit.model.loglike(fit.params) if fit.nagq == "ep" else fit.llf  # Its integral is checked on its own.
    assert_allclose(by_modes, llf, atol=2e-3 + 4 * fit.llf_error)

    mean, variance = response.moments(fixed_part + Z @ modes)
    assert_allclose(fit.fittedvalues * (rows.trials if case.has_trials else 1), mean, rtol=1e-6)
    # As in a GLM, these families' residuals leave out a constant dispersion.
    scales = {
        "gamma": 1 / response.phi,
        "inversegaussian": response.phi,
        "tweedie": response.phi,
        "gaussian": response.phi**2,
    }
    scale = 1 if case.has("dispersion") else scales.get(case.family, 1)
    y = np.where(rows.below + rows.above, np.nan, response.y) if case.is_censored else response.y
    assert_allclose(fit.resid_pearson, (y - mean) * np.sqrt(weights * scale / variance), atol=1e-5)


@check(lambda case: case.family and is_bounded(case))
def leverages_are_the_hat_matrixs_under_working_weights(case, fit):
    rows = definitions.with_trends(fit, case.rows)
    Z, _, modes = definitions.other_design(case, fit, rows)
    response = definitions.Response(case, rows, definitions.other_coefficients(case, fit), Z @ modes)
    eta = fit.predict(random=True, which="linear").to_numpy()
    slopes = (response.moments(eta + 1e-5)[0] - response.moments(eta - 1e-5)[0]) / 2e-5
    weights = definitions.weights_of(case, rows) * slopes**2 / response.moments(eta)[1]
    Z, G, _ = definitions.random_design(case, fit, rows)
    X = np.column_stack([fit.model.exog, np.ones(len(rows))])  # An intercept, or the thresholds' common shift.
    X = np.column_stack([X, rows.side]) if case.has("nominal") else X  # And its change with a nominal predictor.
    precision = np.linalg.inv(Z @ G @ Z.T + np.diag(1 / weights))
    left = precision - precision @ X @ np.linalg.pinv(X.T @ precision @ X, 1e-10) @ X.T @ precision
    assert_allclose(fit.influence(False).leverage, 1 - left.diagonal() / weights, atol=1e-5)


@check(lambda case: case.family and is_bounded(case) and not has_smooth(case))
def a_predictions_error_is_the_delta_methods(case, fit):
    rows = case.rows[:4].assign(x=3.0)
    X = fit.model.exog[:4].copy()
    X[:, list(fit.fe_params.index).index("x")] = 3.0
    parts = definitions.other_coefficients(case, fit)
    count = len(fit.params) - fit.k_fe - sum(map(len, parts.values()))
    nodes, masses = np.polynomial.hermite_e.hermegauss(40)

    def predicted(params, random):
        beta, variances, *others = np.split(params, np.cumsum([fit.k_fe, count, *map(len, parts.values())])[:-1])
        moved = {part: pd.Series(values, parts[part].index) for part, values in zip(parts, others, strict=True)}
        eta = (
            X @ beta
            + definitions.offset_of(case, rows)
            + bool(random) * np.sqrt(abs(variances[:1].sum())) * nodes[:, None]
        )
        spread = bool(random) * np.sqrt(abs(variances[1:].sum()))  # That of another predictor's effects.
        others = zip(*np.polynomial.hermite_e.hermegauss(30 if spread else 1), strict=True)
        means = sum(mass * definitions.Response(case, rows, moved, spread * z).moments(eta)[0] for z, mass in others)
        mean = masses @ means / (2 * np.pi)
        return mean / (rows.trials.to_numpy() if case.has_trials else 1)

    params = fit.params.to_numpy()
    for random in (False, "average") if case.random == ONE and not fit.is_singular() else (False,):
        changes = [predicted(params + h, random) - predicted(params - h, random) for h in 1e-5 * np.eye(len(params))]
        slopes = np.array(changes) / 2e-5  # parameters × rows
        errors = np.sqrt(np.diag(slopes.T @ fit.cov_params().fillna(0).to_numpy() @ slopes))
        found = fit.get_prediction(rows, random=random, **case.values_for(rows))
        assert_allclose([found.predicted_mean, found.se_mean], [predicted(params, random), errors], rtol=1e-3)


@check(
    lambda case: (
        case.family and case.random == ONE and is_bounded(case) and not (case.has("restricted") or case.random_parts)
    )
)
def the_default_integration_is_within_a_tenth_of_an_error_of_the_exact_one(case, fit):
    default = case.fit(nagq="auto")
    assert (abs(default.params - case.fit(nagq=41).params) < 0.12 * default.bse).all()
    assert_same_fit(default, case.fit(nagq=default.nagq, ddf=default.ddf))


def trial(case, function):
    """The costliest check, which makes every call, is `slow` in every second case, and with effects in other parts."""
    is_slow = function is a_saved_copy_answers_as_the_original and (CASES.index(case) % 2 or case.random_parts)
    return pytest.param(case, function, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(
    ("case", "function"),
    [trial(case, function) for case in CASES for function, cases in CHECKS.items() if case in cases],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_that(case, function):
    function(case, fit_of(case))


@pytest.mark.parametrize("kind", ["linear", "poisson"])
def test_every_public_member_is_called(kind):
    public = {name for name in dir(case_of(kind, 0).fit()) if not name.startswith("_")}
    assert public - CHECKED_APART - {name.partition(":")[0] for name in CALLS} == set()


def test_the_cases_have_every_option_and_meet_every_check_and_call():
    assert set().union(*(case.options for case in CASES)) == set(OPTIONS)
    assert all(CHECKS.values())
    answered = {name for case in CASES for name in calls_for(case) if CALLS[name].works(case)}
    assert answered == {name for name, call in CALLS.items() if any(map(call.works, CASES))}
