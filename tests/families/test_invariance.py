"""The order of the rows, their tallying and the units of the input change no result and no warning."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc
from benchmarks.generalised_optima import random_case
from sm_crossed.families import Outcomes, choose_family

from .cases import EVERY, example


def fitted(model, **options):
    """The fit, and its warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return model.fit(**options), " ".join(str(each.message) for each in caught)


def table(groups=20, size=6, seed=2):
    rng = np.random.default_rng(seed)
    count = groups * size
    rows = pd.DataFrame({"g": np.arange(groups).repeat(size), "row": range(count), "x": rng.integers(2, size=count)})
    rows["f"] = rng.choice(list("abc"), count)
    eta = 0.4 * rows.x + rng.normal(0, 0.6, groups)[rows.g]
    return rows.assign(
        y=2 * eta + rng.normal(size=count),
        events=rng.poisson(np.exp(eta + rng.normal(0.5, 0.6, count))),
        yes=rng.binomial(1, special.expit(eta)),
        k=rng.binomial(4, special.expit(eta + rng.normal(size=count))),
        amount=np.ceil(rng.gamma(3, np.exp(eta))),
    )


@pytest.mark.parametrize(("seed", "runs_on"), [(526, True), (3, False)])
@pytest.mark.slow
def test_rare_events_give_one_answer_in_any_order(seed, runs_on):
    """Laplace's variance is huge in both. Only in the second does the likelihood have a finite maximum."""
    case = random_case(seed)
    orders = [case._replace(data=case.data.sample(frac=1, random_state=order)) for order in range(3)]
    fits, texts = zip(*(fitted(each.model()) for each in orders), strict=True)
    assert len(set(texts)) == 1
    assert ("no bound on the variance of g" in texts[0]) == runs_on
    assert_allclose([fit.llf for fit in fits], fits[0].llf, atol=1e-5)
    opened = smc.CrossedGLMResults.load(_saved(fits[0]))
    assert ("no bound on the variance" in " ".join(str(opened.summary()).split())) == runs_on


def _saved(fit):
    file = io.BytesIO()
    fit.save(file)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("zero_part", [{}, {"hurdle": "~ 1"}])
def test_a_dispersion_that_can_collapse_is_reported(zero_part):
    """With one row of level c that is not zero, the mean fits that level exactly."""
    rows = table(6, 5)
    few = rows.assign(amount=rows.amount * ((rows.f != "c") | ~rows.f.duplicated()))
    many = rows.assign(amount=rows.amount * (rows.row % 10 > 0) * (1 + rows.row / 100))
    for data, is_reported in ((few, True), (few[::-1], True), (many, False)):
        model = smc.mixedglm("amount ~ y + (1 | g)", data, "gaussian", link="log", dispersion="~ f", **zero_part)
        assert ("may have no maximum" in fitted(model, nagq=1, maxiter=30)[1]) == is_reported


@pytest.mark.parametrize(("link", "part"), [("sqrt", "zero_inflation"), ("identity", "hurdle")])
def test_an_edge_is_reported_with_a_zero_part(link, part):
    rows = table(10)
    rows["events"] = np.where(rows.f == "c", int(part == "hurdle"), rows.events + 1) * (rows.row % 5 > 0)
    model = smc.mixedglm("events ~ f + (1 | g)", rows, "poisson", link=link, **{part: "~ 1"})
    assert "The log link has no such edge" in fitted(model)[1]


def test_an_exposure_without_its_log_is_named():
    rows = table().assign(days=np.linspace(1, 100, 120))
    assert "give its log" in fitted(smc.mixedglm("events ~ offset(days) + (1 | g)", rows, "poisson"))[1]
    assert not fitted(smc.mixedglm("events ~ offset(log(days)) + (1 | g)", rows, "poisson"))[1]
    with pytest.raises(smc.DataError, match="The offset runs from 100 to"):
        smc.mixedglm("events ~ (1 | g)", rows, "poisson", offset=100 * rows.days).fit()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (1 | g)", {}),
        ("y ~ x + (x | g)", {}),
        ("y ~ x + (1 | g)", {"dispersion": "~ x"}),
        ("events ~ x + (1 | g)", {"family": "poisson"}),
    ],
)
def test_the_units_of_a_known_covariance_change_nothing(formula, options):
    rows = table()
    markers = np.random.default_rng(0).normal(size=(20, 40))

    def results(unit):
        known = {"g": pd.DataFrame(unit * markers @ markers.T / 40)}
        build = smc.mixedglm if "family" in options else smc.mixedlm
        fit, _ = fitted(build(formula, rows, covariances=known, **options))
        prediction = fit.get_prediction(rows[:3]).summary_frame()
        tables = [fit.coef_table(), fit.ranef()[["estimate", "sd"]], fit.cov_re * unit, fit.r2_nakagawa(), prediction]
        tables += [fit.llf, fit.converged, fit.is_singular(), fit.icc(), fit.simulate(1, seed=1)]
        return np.concatenate([np.asarray(each, dtype=float).ravel() for each in tables])

    expected = results(1)
    for unit in (1e-8, 1e8):
        assert_allclose(results(unit), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("response", "family", "options"),
    [
        ("yes", "binomial", {}),
        ("I(yes > 0)", "binomial", {}),
        ("cbind(yes, 1 - yes)", "binomial", {}),
        ("cbind(k, 4 - k)", "binomial", {}),
        ("cbind(k, 4 - k)", "betabinomial", {}),
        ("events", "poisson", {}),
        ("events", "negativebinomial", {"hurdle": "~ 1"}),
        ("amount", "gamma", {}),
        ("k", "ordinal", {}),
    ],
)
def test_tallied_rows_have_the_measures_of_rows_written_out(response, family, options):
    rows = table(10, 30)
    name = next(name for name in ("yes", "events", "amount", "k") if name in response)
    tally = rows.groupby(["g", "x", name]).size().rename("w").reset_index()
    formula = f"{response} ~ x + (1 | g)"
    written = smc.mixedglm(formula, rows, family, **options).fit(nagq=1)
    tallied = smc.mixedglm(formula, tally, family, weights="w", **options).fit(nagq=1)
    assert_allclose(tallied.overdispersion(), written.overdispersion(), rtol=1e-3)
    assert_allclose(tallied.r2_nakagawa(), written.r2_nakagawa(), rtol=1e-3)
    assert_allclose(tallied.icc(), written.icc(), rtol=1e-3)
    assert np.isnan(written.overdispersion().p.dispersion) == (name == "yes" or family == "ordinal")


def test_rows_that_are_certain_to_be_zero_leave_the_tests_of_the_others():
    rows = table(24, 12)
    rows["events"] *= rows.f != "a"
    every, others = (
        fitted(smc.mixedglm("events ~ f + (1 | g)", data, "poisson"), nagq=1)[0].overdispersion()
        for data in (rows, rows[rows.f != "a"])
    )
    assert every.expected.zeros == pytest.approx(others.expected.zeros + (rows.f == "a").sum(), rel=1e-4)
    assert_allclose(np.log(every.p), np.log(others.p), rtol=1e-2)


def test_an_intercept_for_each_row_is_residual_variance():
    rows = table()
    fit = smc.mixedglm("cbind(k, 4 - k) ~ x + (1 | g) + (1 | row)", rows, "binomial").fit(nagq=1)
    variances = fit.varcorr().set_index("group").vcov
    fixed = fit.fe_params["x"] ** 2 * np.var(rows.x.repeat(4), ddof=1)
    residual = variances["row"] + np.pi**2 / 3
    assert variances["row"] > 0.3
    assert_allclose(fit.r2_nakagawa(), np.array([fixed, fixed + variances.g]) / (fixed + variances.g + residual))
    assert fit.icc().to_dict() == pytest.approx({"g": variances.g / (variances.g + residual)})
    assert fit.icc(average=6).g == pytest.approx(variances.g / (variances.g + residual / 6))
    with pytest.raises(smc.CrossedError, match="only effects for each row"):
        fit.update(". ~ . - (1 | g)").icc()


def test_a_level_of_one_tallied_row_is_shared_by_the_rows_that_it_counts():
    rows = table(8, 5)
    formula = "events ~ x + (1 | row)"
    tallied = smc.mixedglm(formula, rows.assign(w=3), "poisson", weights="w").fit(nagq=1)
    written = smc.mixedglm(formula, pd.concat([rows] * 3), "poisson").fit(nagq=1)
    assert_allclose(tallied.r2_nakagawa(), written.r2_nakagawa(), rtol=1e-4)


@pytest.mark.parametrize(("name", "link", "part"), [case for case in EVERY if case[0] in ("nbinom1", "betabinomial")])
def test_kurtosis_is_the_sum_over_the_responses(name, link, part):
    family, rows, eta, own = example(name, link, part)
    values = np.arange(2000.0)[:, None].repeat(len(rows), axis=1)
    every = rows.with_values(values if rows.trials is None else np.minimum(values, rows.trials))
    chances = np.exp(family.log_density(every, eta, own)) * (every.values == values)
    expected = (chances * family.pearson_residuals(every, eta, own) ** 4).sum(axis=0)
    assert_allclose(family.kurtosis(rows, eta, own), expected, rtol=1e-6)


@pytest.mark.parametrize("precision", [0.1, 3, 300, 1e5])
def test_the_beta_binomials_integral_is_the_sum_of_its_probabilities(precision):
    values = np.array([-1, 0, 1, 10, 100, 300, 500, 990, 999, 1000.0])[:, None]
    means = np.array([0.002, 0.1, 0.5, 0.97])
    rows = Outcomes(np.zeros(4), np.full(4, 1000.0))
    found = choose_family("betabinomial").cdf(rows, special.logit(means), np.log([precision]), values)
    assert_allclose(found, stats.betabinom.cdf(values, 1000, means * precision, (1 - means) * precision), atol=1e-8)
