"""Profile intervals against a dense search, and simulation against the model's own moments."""

import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import sm_crossed as smc
from sm_crossed.inference.resampling import resized
from sm_crossed.kinds.linear import fit as linear
from tests import dense
from tests.data import load
from tests.helpers import fit


def test_profile_ends_of_a_singular_fit_are_where_the_deviance_has_risen_enough():
    data = smc.datasets.reading_times().query("subject <= 8")
    found = fit(
        "logrt ~ so + (so | item)", data.assign(logrt=data.logrt + 0.04 * (data.item - 8) * (2 + data.so)), reml=False
    )
    assert found.is_singular()
    ends, y, fixed = found.confint(alpha=0.1), found.model.endog, found.model.exog

    def deviance(values):
        first, rho, second, sigma = values
        block = np.array([[first**2, rho * first * second], [rho * first * second, second**2]])
        total = sigma**2 * np.eye(len(y)) + dense.term_covariance(data.item.to_numpy(), fixed, block)
        return np.linalg.slogdet(2 * np.pi * total)[1] + dense.gls(y, fixed, total)[2]

    assert ends.upper.iloc[1] == 1
    for row, end in [(0, "lower"), (0, "upper"), (1, "lower"), (2, "lower"), (3, "upper")]:
        bounds = [(0, 2), (-1, 1), (0, 2), (0.1, 2)]
        bounds[row] = (ends[end].iloc[row],) * 2
        best = optimize.minimize(deviance, ends.mean(axis=1)[:4], bounds=bounds)
        assert best.fun + 2 * found.llf == pytest.approx(stats.chi2.ppf(0.9, 1), abs=2e-3)


def test_wald_intervals_and_chosen_rows(data):
    found = fit("y ~ x + (1 | item)", data)
    wald = found.confint("wald")
    assert_allclose(wald.loc["x"], found.fe_params["x"] + stats.norm.ppf([0.025, 0.975]) * found.bse_fe["x"])
    assert wald.loc["sigma"].isna().all()
    pd.testing.assert_frame_equal(found.confint(parameters=["x", "sigma"]), found.confint().loc[["x", "sigma"]])


def test_simulated_responses_have_the_models_moments(data):
    data = data[:60]
    found = fit("y ~ x + offset(base) + (x | subject) + (1 | item)", data, weights="w")
    draws, blocks, columns = found.simulate(6000, seed=1), found.cov_re.to_numpy(), found.model.exog_re
    expected = np.diag(found.scale / data.w) + dense.term_covariance(
        data.subject.to_numpy(), columns[:, :2], blocks[:2, :2]
    )
    expected += dense.term_covariance(data.item.to_numpy(), columns[:, 2:], blocks[2:, 2:])
    whitened = np.linalg.solve(np.linalg.cholesky(expected), draws.sub(found.predict(), axis=0))
    assert_allclose(whitened @ whitened.T / 6000, np.eye(60), atol=5 * np.sqrt(2 / 6000))
    assert draws.index.equals(data.index)


def test_bootstrap_draws_are_fits_to_the_simulated_responses(data):
    found = fit("y ~ x + offset(base) + (x | subject) + (1 | item)", data, weights="w")
    draws, responses = found.parametric_bootstrap(4, seed=3).draws, found.simulate(4, seed=3)
    explained = found.parametric_bootstrap(4, seed=3, statistic=lambda refit: refit.r2_snijders_bosker())
    assert list(draws) == list(found.confint("wald").index)
    for number, response in responses.items():
        with warnings.catch_warnings(action="ignore", category=smc.SingularFitWarning):
            refit = found.update(data=data.assign(y=response))
        assert_allclose(draws.iloc[number], [*refit.varcorr().sdcor[[0, 2, 1, 3, 4]], *refit.fe_params], atol=1e-4)
        assert explained.draws["item", "level2"][number] == pytest.approx(
            refit.r2_snijders_bosker().level2["item"], abs=1e-4
        )
    assert explained.conf_int().loc["item"].shape == (6, 2)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_seed_gives_the_same_draws_on_any_workers():
    from distributed import Client

    found = fit("Reaction ~ Days + (1 | Subject)", load("lme4:sleepstudy"))
    expected = found.parametric_bootstrap(520, seed=7).draws
    pd.testing.assert_frame_equal(found.parametric_bootstrap(520, seed=7, n_jobs=2).draws, expected, check_exact=True)
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        with joblib.parallel_config(backend="dask"):
            draws = found.parametric_bootstrap(520, seed=7, n_jobs=-1).draws
        assert client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1] > 0
    pd.testing.assert_frame_equal(draws, expected, check_exact=True)


def test_failed_replicates_are_counted_and_reported(data, monkeypatch):
    found, refit = fit("y ~ x + (1 | item)", data), linear.find_optima

    def every_fifth_fails(*arguments):
        optima = refit(*arguments)
        optima.found.certified[::5] = False
        return optima

    monkeypatch.setattr(linear, "find_optima", every_fifth_fails)
    with pytest.warns(smc.ConvergenceWarning, match="4 of 20 refits"):
        result = found.parametric_bootstrap(20, seed=0)
    assert (result.failed, len(result.draws)) == (4, 16)


def test_bootstrap_likelihood_ratio_test_approaches_the_exact_one():
    """In a balanced design the ratio is a function of an exact t statistic."""
    data = load("lme4:sleepstudy").query("Days in (1, 2)")
    small, large = (fit(f"Reaction ~ {terms} + (1 | Subject)", data) for terms in ("1", "Days"))
    exact = stats.ttest_rel(data.Reaction[::2], data.Reaction[1::2]).pvalue
    assert smc.anova(small, large, bootstrap=1000, seed=1).p_bootstrap.iloc[1] == pytest.approx(exact, abs=0.045)


@pytest.mark.parametrize(("effect", "subjects"), [(0, 18), (12, 10), (12, 36)])
def test_power_is_that_of_the_paired_t_test(effect, subjects):
    found = fit("Reaction ~ Days + (1 | Subject)", load("lme4:sleepstudy").query("Days in (1, 2)"))
    shift, critical = effect / np.sqrt(2 * found.scale / subjects), stats.t.ppf(0.975, subjects - 1)
    exact = stats.ncf.sf(critical**2, 1, subjects - 1, shift**2) if effect else 0.05
    power = found.power("Days", 400, effect=effect, levels={"Subject": subjects}, seed=2)
    assert power.power == pytest.approx(exact, abs=3 * np.sqrt(exact * (1 - exact) / 400))
    assert power.lower < power.power < power.upper


def test_resizing_keeps_a_latin_square_balanced_and_nested_factors_nested():
    crossed = fit("logrt ~ so + (so | subject) + (1 | item)", smc.datasets.reading_times())
    design = resized(crossed._fit.design, {"subject": 14, "item": 32})
    assert [len(design), *map(len, design.recipe.groupings.values())] == [14 * 32, 14, 32]
    assert_allclose(np.bincount(design.level_codes["item"], design.fixed[:, 1]), 0, atol=1e-12)
    nested = fit("strength ~ (1 | batch/cask)", load("lme4:Pastes"))
    assert [len(g) for g in resized(nested._fit.design, {"batch": 25}).recipe.groupings.values()] == [25, 75]


@pytest.mark.parametrize(
    ("term", "powers"), [("ar1(0 + time | subject)", 9), ("cs(0 + time | subject, hom = TRUE)", 1)]
)
def test_profile_ends_of_a_structure(data, term, powers):
    data = data[:120]
    found = fit(f"y ~ x + {term}", data, reml=False)
    ends, lags = found.confint()[:3], abs(np.arange(4)[:, None] - np.arange(4)).clip(max=powers)

    def deviance(values):
        random = dense.term_covariance(data.subject.to_numpy(), found.model.exog_re, values[0] ** 2 * values[1] ** lags)
        total = values[2] ** 2 * np.eye(len(data)) + random
        return np.linalg.slogdet(2 * np.pi * total)[1] + dense.gls(found.model.endog, found.model.exog, total)[2]

    assert list(ends.index) == ["sd|subject", "cor|subject", "sigma"]
    for row, end in [(0, "lower"), (0, "upper"), (1, "lower"), (2, "upper")]:
        bounds = [(0.1, 5), (-0.3, 1), (0.1, 5)]
        bounds[row] = (ends[end].iloc[row],) * 2
        best = optimize.minimize(deviance, ends.mean(axis=1), bounds=bounds)
        assert best.fun + 2 * found.llf == pytest.approx(stats.chi2.ppf(0.95, 1), abs=2e-3)


def test_profile_ends_of_a_fixed_effect_with_weights(data):
    found = fit("y ~ a + x + (1 + x | subject) + (1 | item)", data, reml=False, weights="w")
    for end in found.confint(parameters="x").loc["x"]:
        held = fit("y ~ a + (1 + x | subject) + (1 | item)", data, reml=False, weights="w", offset=end * data.x)
        assert 2 * (found.llf - held.llf) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-4)


def test_a_profile_that_crosses_the_cutoff_just_short_of_zero():
    data = load("nlme:Orthodont")
    found, without = (fit(f"distance ~ age + ({terms} | Subject)", data, reml=False) for terms in ("age", "1"))
    assert 3.9 < 2 * (found.llf - without.llf) < 4.3
    assert 0 < found.confint().lower["sd_age|Subject"] < 0.02


def test_a_statistic_may_refit_its_replicate(data):
    found = fit("log(y) ~ x + (1 | item)", data)
    slopes = found.parametric_bootstrap(3, seed=1, statistic=lambda refit: refit.update(". ~ . - x").llf).draws
    expected = [fit("y ~ (1 | item)", data.assign(y=response)).llf for _, response in found.simulate(3, seed=1).items()]
    assert_allclose(slopes.statistic, expected)


def test_power_reads_an_effect_by_name(data):
    found = fit("y ~ a + (1 | item)", data)
    by_name, in_order = (found.power("a", 40, effect=e, seed=1) for e in ({"a[T.r]": 0, "a[T.q]": 0.8}, [0.8, 0]))
    assert by_name.equals(in_order)


def test_the_sign_of_an_autocorrelation_is_open_without_the_middle_variance():
    rng = np.random.default_rng(0)
    g, t, _ = np.indices((60, 3, 4))
    effects, noise = np.zeros((60, 3, 1)), rng.normal(size=g.shape)
    effects[:, ::2, 0] = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 60)
    noise[:, 1] -= noise[:, 1].mean(axis=1, keepdims=True)
    data = {"g": g.ravel(), "t": t.ravel(), "y": (effects + noise).ravel()}
    found = fit("y ~ C(t) + ar1(0 + C(t) | g, hom = FALSE)", data)
    assert found.confint(parameters="cor|g").to_numpy().tolist() == [[-1, 1]]
    assert found.model.loglike(found.params_object) == pytest.approx(found.llf, abs=1e-6)
