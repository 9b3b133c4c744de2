"""Reduced-rank terms and latent series, against dense derivations on synthetic data."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal, stats
from statsmodels.tools.numdiff import approx_hess3

import sm_crossed as smc
from sm_crossed.design.terms import builder
from sm_crossed.support import costs
from tests.data import real
from tests.helpers import fit

pytestmark = pytest.mark.usefixtures("one_thread")


def laplace(y, fixed_part, loadings):
    """The log likelihood of Poisson counts whose effects are `loadings` times standard normal ones."""
    modes = np.zeros(loadings.shape[1])
    for _ in range(50):
        mean = np.exp(fixed_part + loadings @ modes)
        curvature = loadings.T * mean @ loadings + np.eye(len(modes))
        step = np.linalg.solve(curvature, loadings.T @ (y - mean) - modes)
        if abs(step).max() < 1e-11:
            break
        modes += step / max(1, abs(loadings @ step).max())
    return stats.poisson.logpmf(y, mean).sum() - (modes @ modes + np.linalg.slogdet(curvature)[1]) / 2


def survey(seed, species, sites=12):
    rng = np.random.default_rng(seed)
    g, f, _ = np.indices((sites, species, 2)).reshape(3, -1)
    effects = (rng.normal(size=(sites, 3)) @ rng.normal(0, 0.6, (3, species)))[g, f]
    return pd.DataFrame(
        {"g": g, "f": f.astype(str), "count": rng.poisson(np.exp(effects)), "y": rng.normal(effects, 0.7)}
    )


def test_a_wide_reduced_rank_has_laplaces_likelihood_and_errors():
    data = survey(0, 7)
    found = smc.mixedglm("count ~ rr(0 + f | g, d = 1)", data, family="poisson").fit(nagq=1)
    variances, axes = np.linalg.eigh(found.cov_re)

    def likelihood(values):
        return laplace(data["count"].to_numpy(), values[0], np.eye(12)[data.g] * values[1:][data.f.astype(int), None])

    optimum = np.append(found.fe_params, axes[:, -1] * variances[-1] ** 0.5)
    assert_allclose(found.llf, likelihood(optimum), atol=1e-6)
    assert_allclose(found.bse_fe**2, -np.linalg.inv(approx_hess3(optimum, likelihood, 1e-3))[0, 0], rtol=1e-3)
    assert found.aic == pytest.approx(2 * 8 - 2 * found.llf)
    assert not found.is_singular()


@pytest.mark.parametrize("rank", [1, 2, 4])
def test_a_balanced_reduced_rank_is_principal_components(rank):
    """Given σ², the best loadings are the cell means' leading axes (Tipping and Bishop 1999)."""
    data = survey(1, 4, sites=30)
    cells = data.groupby(["g", "f"]).y
    spread = np.linalg.eigvalsh(np.cov(cells.mean().unstack().T, ddof=0))[::-1] * 2
    within = cells.var().sum()

    def deviance(scale):
        variances = np.where(np.arange(4) < rank, np.maximum(spread, scale), scale)
        between = 30 * (np.log(variances) + spread / variances).sum()
        return between + 120 * np.log(scale) + within / scale + 240 * np.log(2 * np.pi)

    found = fit(f"y ~ f + rr(0 + f | g, d = {rank})", data, reml=False)
    assert_allclose(-2 * found.llf, optimize.minimize_scalar(deviance, bounds=(0.1, 5)).fun, atol=1e-6)
    assert found.aic + 2 * found.llf == pytest.approx(2 * (5 + 4 * rank - rank * (rank - 1) // 2))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("rr(0 + f | g, d = 5)", "a rank of 5, but its columns allow at most d = 4"),
        ("rr(0 + f | g, d = 0)", "whole number from 1, not '0'"),
        ("rr(0 + f | g, d = 1.5)", "not '1.5'"),
    ],
)
def test_a_wrong_rank_is_refused(term, message):
    with pytest.raises(smc.FormulaError, match=message):
        smc.mixedlm(f"y ~ {term}", survey(0, 4))


def test_a_reduced_rank_finds_the_better_of_two_ordinations():
    """The log likelihood and the slope are glmmTMB's. Another optimum has −902.57 and −3.01."""
    data = real("salamanders", "the R package glmmTMB")
    found = smc.mixedglm("count ~ spp + mined + rr(0 + spp | site, d = 2)", data, "poisson").fit(nagq=1)
    assert found.llf == pytest.approx(-898.563, abs=1e-3)
    assert found.fe_params.iloc[-1] == pytest.approx(-1.94, abs=0.01)


def test_a_reduced_rank_starts_where_the_data_show_no_variance():
    data = survey(0, 3).assign(count=np.tile([2, 3], 36))
    with pytest.warns(smc.SingularFitWarning):
        found = smc.mixedglm("count ~ rr(0 + f | g, d = 1)", data, "poisson").fit()
    assert found.llf == pytest.approx(stats.poisson.logpmf(data["count"], 2.5).sum())


def test_simplify_lowers_a_rank_and_keeps_one_beside_a_singular_term():
    data = survey(1, 7, sites=4)  # Four sites about their mean span at most three axes.
    wide = fit("y ~ f + rr(0 + f | g, d = 5)", data)
    simpler = wide.simplify()
    rank = np.linalg.matrix_rank(wide.cov_re, 1e-6)
    assert 0 < rank <= 3
    assert simpler.formula == f"y ~ f + rr(0 + f | g, d = {rank})"
    assert simpler.fit.llf == pytest.approx(wide.llf, abs=1e-5)
    assert "no χ² distribution" in str(smc.anova(simpler.fit, wide))
    beside = fit(f"{simpler.formula} + (1 | g)", data)
    assert beside.singularity().suggestion == simpler.formula


def test_the_reliability_of_an_effect_in_two_terms_is_that_of_their_sum():
    """With two columns, a rank of 1 and a variance for each make any covariance."""
    data = survey(1, 2, sites=30)
    expected = fit("y ~ f + (0 + f | g)", data).reliability("g", "f[0]")
    for terms in ("rr(0 + f | g, d = 1) + diag(0 + f | g)", "diag(0 + f | g) + rr(0 + f | g, d = 1)"):
        with warnings.catch_warnings(action="ignore", category=smc.IdentifiabilityWarning):
            assert fit(f"y ~ f + {terms}", data).reliability("g", "f[0]") == pytest.approx(expected, rel=1e-4)


def correlations(first, second, kernel):
    distances = abs(first.t.to_numpy()[:, None] - second.t.to_numpy())
    return kernel(distances) * (first.g.to_numpy()[:, None] == second.g.to_numpy())


def series(times, ids, kernel):
    """Some times are left out and others repeated, in shuffled rows."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(ids).repeat(len(times)), "t": np.tile(times, ids)})
    data["u"] = np.linalg.cholesky(correlations(data, data, kernel)) @ rng.normal(0, 0.8, len(data))
    data = data.sample(frac=1.3, replace=True, random_state=0, ignore_index=True)
    return data.assign(y=rng.normal(data.u, 0.5), count=rng.poisson(np.exp(data.u)), h=rng.integers(0, 6, len(data)))


UNEVEN = np.random.default_rng(1).exponential(size=30).cumsum()
SERIES = {
    "ou(t | g)": (UNEVEN, 3, lambda rate: lambda distance: np.exp(-rate * distance), 0.3),
    "ar1(0 + factor(t, levels = 0:209) | g)": (np.arange(210), 1, lambda cor: lambda lag: cor**lag, -0.7),
}


@pytest.mark.parametrize("term", SERIES)
def test_a_linear_series_is_the_gaussian_process_and_forecasts_as_that(term):
    times, ids, kernel, truth = SERIES[term]
    data = series(times, ids, kernel(truth))
    found = fit(f"y ~ {term}", data, reml=False)

    def covariance(values):
        return values[0] ** 2 * correlations(data, data, kernel(values[1])) + values[2] ** 2 * np.eye(len(data))

    def likelihood(values):
        root = np.linalg.cholesky(covariance(values))
        return (
            stats.norm.logpdf(np.linalg.solve(root, data.y - found.fe_params.item())).sum()
            - np.log(root.diagonal()).sum()
        )

    optimum = found.varcorr().sdcor.to_numpy()
    assert_allclose(found.llf, likelihood(optimum), atol=1e-5)
    assert all(likelihood(optimum + step) < found.llf for step in 0.003 * np.vstack([np.eye(3), -np.eye(3)]))

    new = (
        pd.DataFrame({"g": 0, "t": np.append(times[-12:], times[0])})
        if ids == 1
        else data[:6].assign(t=[-2, 0.5, 7, 12, 40, times[3]])
    )
    across = optimum[0] ** 2 * correlations(new, data, kernel(optimum[1]))
    precision = np.linalg.inv(covariance(optimum))
    weights = across @ precision
    left = 1 - weights.sum(axis=1)
    variances = optimum[0] ** 2 - np.vecdot(weights, across) + left**2 / precision.sum()
    predicted = found.get_prediction(new, random=True)
    assert_allclose(predicted.predicted_mean, weights @ data.y + left * found.fe_params.item(), atol=1e-5)
    assert_allclose(predicted.se_mean**2, variances, rtol=1e-4)


def test_counts_have_laplaces_likelihood_and_the_units_of_time_change_only_the_rate():
    times, ids, kernel, truth = SERIES["ou(t | g)"]
    data = series(times, ids, kernel(truth))
    found = smc.mixedglm("count ~ ou(t | g)", data, family="poisson").fit(nagq=1)
    points = data.drop_duplicates(["g", "t"])

    def likelihood(values):
        root = np.linalg.cholesky(values[1] * correlations(points, points, kernel(values[2])))
        return laplace(data["count"].to_numpy(), values[0], correlations(data, points, np.logical_not) @ root)

    assert_allclose(found.llf, likelihood(found.params.to_numpy()), atol=1e-5)
    assert_allclose(
        found.cov_params(), -np.linalg.inv(approx_hess3(found.params.to_numpy(), likelihood, 1e-3)), rtol=0.01
    )
    for rate in found.confint(parameters="rate|g:t").iloc[0]:
        held = optimize.minimize(lambda two, rate=rate: -likelihood([two[0], np.exp(two[1]), rate]), [0, 0], tol=1e-3)
        assert 2 * (found.llf + held.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.01)
    dated = found.update(data=data.assign(t=pd.Timestamp("2020") + pd.to_timedelta(7 * data.t, "D")))
    assert_allclose([dated.llf, *dated.params], [found.llf, *found.params / [1, 1, 7 * 86400]], rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "arguments", "fitting", "border"),
    [
        ("y ~ (1 | g)", {}, {}, 0),
        ("y ~ s(t, k = 4)", {}, {}, 60),
        ("y ~ 1", {"dispersion": "~ h"}, {"ddf": "kenward-roger"}, 60),
        ("y ~ h", {}, {"cov_type": "CR2"}, 60),
        ("count ~ (1 | h)", {"family": "poisson"}, {"nagq": "ep"}, 60),
    ],
)
def test_a_series_answers_as_a_column_for_each_time_does(monkeypatch, formula, arguments, fitting, border):
    data = series(np.arange(12), 8, lambda lag: 0.6**lag)
    new = pd.DataFrame({"g": [0, 1, 99], "t": [5, 11, 3], "h": 1})

    def answers():
        model = (smc.mixedglm if "family" in arguments else smc.mixedlm)(
            f"{formula} + ar1(0 + factor(t) | g)", data, **arguments
        )
        with warnings.catch_warnings(action="ignore", category=smc.SingularFitWarning):
            found = model.fit(**fitting)
        predicted = found.get_prediction(new, new_levels="zero").summary_frame()
        tables = [found.aic, found.coef_table()[["estimate", "se", "df"]], predicted, found.resid_quantile(1)]
        return np.concatenate([np.ravel(table) for table in tables])

    by_columns = answers()
    monkeypatch.setattr(builder, "is_series", lambda term, rows: term.structure == "ar1")
    monkeypatch.setattr(costs, "WIDEST_CHAIN_BORDER", border)
    assert_allclose(answers(), by_columns, rtol=3e-3, atol=1e-3)


def test_a_long_series_is_simulated_forecast_and_imputed_with_its_correlation():
    rng = np.random.default_rng(0)
    y = signal.lfilter([0.6], [1, -0.8], rng.normal(size=1500)) + rng.normal(0, 0.3, 1500)
    data = pd.DataFrame({"g": 1, "t": 5 * np.arange(1500), "y": np.where(np.arange(1500) % 10 == 5, np.nan, y)})
    found = fit("y ~ ar1(0 + factor(t) | g)", data)
    sd, cor, _ = found.varcorr().sdcor
    draws = found.simulate(20, seed=1).reindex(data.index) - found.fe_params.item()
    assert np.nanmean(draws * draws.shift(2)) == pytest.approx((sd * cor) ** 2, rel=0.1)

    later = found.predict(pd.DataFrame({"g": 1, "t": 5 * np.array([1499, 1502])}), random=True) - found.fe_params.item()
    assert later[1] == pytest.approx(later[0] * cor**3, rel=1e-5)
    with pytest.raises(smc.DataError, match="nor whole steps"):
        found.predict(pd.DataFrame({"g": [1], "t": [7502]}), random=True)

    gaps = data[data.y.isna()]
    expected = found.get_prediction(gaps, random=True)
    imputed = np.array([table.y[gaps.index] for table in found.impute(4, 1)])
    assert np.std((imputed - expected.predicted_mean) / expected.se_obs) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ou(t + h | g)", "the one variable that holds the time"),
        ("ou(factor(t) | g)", "needs numbers or dates"),
        ("ou(g | g:h)", "has one time"),
    ],
)
def test_a_series_without_times_is_refused(term, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm(f"y ~ {term}", series(np.arange(5), 3, lambda lag: 0.5**lag))


@pytest.mark.parametrize("ids", [1, 4])
def test_a_series_that_would_close_its_gaps_says_so(ids):
    data = series(np.arange(30), ids, lambda lag: 0.5**lag).query("t != 7")
    with pytest.warns(smc.DataWarning, match="closes the gap after .*6"):
        smc.mixedlm("y ~ ar1(0 + factor(t) | g)", data)
    smc.mixedlm("y ~ ar1(0 + factor(t, levels = 0:29) | g)", data)


def test_what_a_series_has_no_answer_for_is_refused():
    found = fit("y ~ ou(t | g)", series(UNEVEN, 3, lambda distance: np.exp(-0.3 * distance)))
    with pytest.raises(smc.CrossedError, match="gives the rate"):
        found.model.assume({}, sd={"g:t": 1}, sigma=1)
    with pytest.raises(smc.CrossedError, match="only at its fitted points"):
        found.emmeans(["g", "t"])
    with pytest.raises(smc.CrossedError, match="latent series"):
        found.r2_snijders_bosker()
