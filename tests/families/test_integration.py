"""Nested quadrature and expectation propagation against brute-force integration, and the default's choice of them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc
from sm_crossed.kinds.generalised.propagation import PropagationDeviance
from sm_crossed.kinds.generalised.quadrature import QuadratureDeviance

from ..data import load
from .test_quadrature import ONLY, prepared_for, tilted_start


def synthetic(inner=60, outer=8, most_rows=5, seed=0, sd=1.3):
    """Shuffled rows of `a`, which is nested in `b` and crossed with `c`. `b` is nested in `top`."""
    generator = np.random.default_rng(seed)
    a = generator.permutation(np.arange(inner).repeat(generator.integers(1, most_rows + 1, inner)))
    b = a % outer
    c = generator.integers(0, outer, len(a))
    x, z = generator.normal(size=(2, len(a)))
    eta = 0.5 * x + generator.normal(0, sd, inner)[a] + generator.normal(0, 0.7, (2, outer))[[[0], [1]], [b, c]].sum(0)
    latent = eta + generator.logistic(size=len(a))
    return pd.DataFrame(
        {
            "a": [f"a{code}" for code in a],
            "b": b,
            "c": c,
            "top": b // 2,
            "x": x,
            "z": z,
            "w": generator.uniform(0.5, 2, len(a)),
            "hit": 1 * (latent > 0),
            "hits": generator.binomial(3, special.expit(eta)),
            "rating": np.digitize(latent, [-1, 0, 1.5]),
            "count": generator.poisson(np.exp(0.7 * eta) * generator.gamma(3, 1 / 3, len(a))),
            "amount": generator.gamma(4, np.exp(0.5 * eta) / 4),
            "score": latent,
        }
    )


LINE = np.linspace(-6, 6, 41)
LOG_WEIGHTS = stats.norm.logpdf(LINE) + np.log(LINE[1] - LINE[0])


def logistic(rows, random):
    eta = 0.3 - 0.4 * rows.x.to_numpy() + random
    return special.log_expit(np.where(rows.hit, eta, -eta))


def poisson(rows, random):
    return rows.w.to_numpy() * stats.poisson.logpmf(
        rows["count"], np.exp(0.3 + (rows.z / 4 - 0.4 * rows.x).values + random)
    )


def on_grid(rows, outer, sd, density):
    """The log likelihood at each row of `outer` (nodes × rows), with the intercepts of `a` summed over a fixed grid."""
    total = np.zeros(len(outer))
    for places in rows.groupby("a").indices.values():
        logs = density(rows.iloc[places], outer[:, None, places] + sd * LINE[:, None]).sum(axis=-1)
        total += special.logsumexp(logs + LOG_WEIGHTS, axis=1)
    return total


def over_two(rows, loadings, sd, density):
    """And with two more standard normal effects, which the rows have `loadings` (2 × rows) of."""
    grid = np.stack(np.meshgrid(LINE, LINE), axis=-1).reshape(-1, 2)
    return special.logsumexp(
        on_grid(rows, grid @ loadings, sd, density) + np.add.outer(LOG_WEIGHTS, LOG_WEIGHTS).ravel()
    )


@pytest.mark.parametrize(
    ("formula", "family", "density", "arguments"),
    [("hit ~ x", "binomial", logistic, {}), ("count ~ x + offset(z / 4)", "poisson", poisson, {"weights": "w"})],
)
def test_nested_quadrature_is_the_integral(formula, family, density, arguments):
    data = synthetic(16, 4).query("count < 5")
    model = smc.mixedglm(f"{formula} + (1 | b) + (1 | a)", data, family, **arguments)
    by_level = [on_grid(rows, 0.5 * np.outer(LINE, np.ones(len(rows))), 0.6, density) for _, rows in data.groupby("b")]
    expected = special.logsumexp(np.array(by_level) + LOG_WEIGHTS, axis=1).sum()
    assert model.loglike([0.3, -0.4, 0.25, 0.36], 21) == pytest.approx(expected, abs=1e-5)


def test_nested_quadrature_takes_an_outer_slope():
    data = synthetic(10, 2)
    root = np.array([[0.8, 0], [-0.3, 0.5]])
    prepared = prepared_for("hit ~ x + (1 | a) + (x | b)", data, "binomial")
    state = prepared.state_of([np.array([[1.2]]), root], np.array([0.3, -0.4]))
    expected = sum(
        over_two(rows, root.T @ [np.ones(len(rows)), rows.x], 1.2, logistic) for _, rows in data.groupby("b")
    )
    found = QuadratureDeviance(prepared.problem, prepared.first_guess, points=15).local(state, ONLY, False)
    assert found.value[0] == pytest.approx(-2 * expected, abs=1e-5)


def test_propagation_is_near_the_integral_of_a_crossed_design():
    data = synthetic(25, 2, most_rows=3)
    expected = over_two(data, 0.8 * np.array([data.c == 0, data.c == 1]), 1.5, logistic)
    model = smc.mixedglm("hit ~ x + (1 | a) + (1 | c)", data, "binomial")
    errors = [abs(model.loglike([0.3, -0.4, 1.5**2, 0.8**2], nagq) - expected) for nagq in ("ep", 1)]
    assert errors[0] < min(0.02, errors[1] / 10)


def test_propagation_is_near_the_orthant_probability_of_relatives():
    generator = np.random.default_rng(0)
    kinship = np.kron(np.eye(12), [[1, 0, 0.5], [0, 1, 0.5], [0.5, 0.5, 1]])  # Parents and a child.
    data = pd.DataFrame({"animal": np.arange(36), "hit": generator.integers(0, 2, 36)})
    signs = 2 * data.hit.to_numpy().reshape(12, 3) - 1
    # Sheppard's formula for three normal variables, each with the variance 2 + 1.
    expected = np.log(1 / 8 + np.arcsin(signs[:, :2] * signs[:, 2:] / 3).sum(axis=1) / (4 * np.pi)).sum()
    known = {"animal": pd.DataFrame(kinship)}
    model = smc.mixedglm("hit ~ 1 + (1 | animal)", data, "binomial", link="probit", covariances=known)
    errors = [abs(model.loglike([0, 2], nagq) - expected) for nagq in ("ep", 1)]
    assert errors[0] < min(0.02, errors[1] / 10)


def test_propagation_is_exact_for_normal_rows():
    data = synthetic()
    formula = "score ~ x + (1 | a) + (1 | c)"
    found = smc.mixedglm(formula, data, "gaussian").fit(nagq="ep")
    linear = smc.mixedlm(formula, data).fit(reml=False)
    assert found.llf == pytest.approx(linear.llf, abs=1e-6)
    assert_allclose(found.fe_params, linear.fe_params, atol=1e-4)
    assert_allclose(found.resid_quantile(), linear.resid_quantile(), rtol=5e-3, atol=1e-3)


def differences(objective, state, step):
    """The slope and the curvature along one direction: as the objective has them, and by differences."""
    local = objective.local(state, ONLY, True)
    direction = np.sin(1 + np.arange(local.gradient.shape[1])) * local.step_scale
    ahead, behind = (
        objective.local(objective.space.move(state, sign * step * direction), ONLY, True).value[0] for sign in (1, -1)
    )
    found = np.vecdot(local.gradient, direction)[0], (direction @ local.hessian[0] @ direction.T).item()
    return found, ((ahead - behind) / (2 * step), (ahead - 2 * local.value[0] + behind) / step**2)


@pytest.mark.parametrize(
    ("formula", "family", "points"),
    [
        ("rating ~ x + (1 | top/b/a)", "ordinal", 2),
        ("count ~ x + (x | b) + (x || a)", "negativebinomial", 2),
        ("amount ~ x + (1 | b/a)", "gamma", 13),
    ],
)
def test_nested_quadrature_has_its_derivatives(formula, family, points):
    prepared = prepared_for(formula, synthetic(20, 4, most_rows=9), family)
    objective = QuadratureDeviance(prepared.problem, prepared.first_guess, points=points)
    found, expected = differences(objective, tilted_start(prepared), 1e-4)
    assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "family", "arguments"),
    [
        ("cbind(hits, 3 - hits) ~ x + (1 | a) + (x | c)", "binomial", {"link": "cloglog", "weights": "w"}),
        ("rating ~ x + (1 | a) + (1 | c)", "ordinal", {}),
        ("count ~ x + (1 | a) + (1 | c)", "negativebinomial", {"zero_inflation": "~ z"}),
        ("amount ~ x + offset(z / 9) + (1 | b/a)", "gamma", {"dispersion": "~ z"}),
    ],
)
def test_propagation_has_its_derivatives(formula, family, arguments):
    prepared = prepared_for(formula, synthetic(), family, **arguments)
    objective = PropagationDeviance(prepared.problem, prepared.first_guess)
    found, expected = differences(objective, tilted_start(prepared), 3e-3)
    assert_allclose(found, expected, rtol=5e-3)


CROSSED = "hit ~ x + (1 | a) + (1 | c)"


@pytest.fixture(scope="module")
def sparse_data():
    return synthetic(300, 12, most_rows=3, sd=1.6)


@pytest.fixture(scope="module")
def crossed(sparse_data):
    return smc.mixedglm(CROSSED, sparse_data, "binomial").fit()


def test_the_default_says_what_it_used(sparse_data, crossed):
    assert crossed.nagq == "ep"
    assert "expectation propagation" in str(crossed.summary())
    assert crossed.model.loglike(crossed.params, "ep") == pytest.approx(crossed.llf, abs=1e-6)
    dense = synthetic(12, 12, most_rows=300, sd=0.5)
    assert smc.mixedglm(CROSSED, dense, "binomial").fit().nagq == 1


def test_the_default_is_exact_on_guimmun():
    """The exact estimates are from a fixed grid of 61 × 61 points, and Laplace's SD is 1.04."""
    found = smc.mixedglm("immun ~ kid2p + (1 | comm/mom)", load("mlmRev:guImmun"), "binomial").fit()
    assert found.nagq > 1
    assert_allclose([found.fe_params.iloc[1], found.varcorr().sdcor.max()], [1.67, 2.27], atol=0.01)


def test_compared_fits_share_an_integration(sparse_data, crossed):
    single = smc.mixedglm("hit ~ x + (1 | a)", sparse_data, "binomial")
    expected = 2 * (crossed.llf - single.fit(nagq="ep").llf)
    assert smc.anova(single.fit(), crossed).chisq.iloc[1] == pytest.approx(expected, abs=1e-4)
    assert "expectation propagation" in str(smc.table(single.fit(), crossed))


def test_propagation_gives_one_fit_however_the_rows_are_tallied():
    data = synthetic(80, 4, most_rows=8).assign(x=lambda rows: rows.x > 0)
    cells = data.groupby(["a", "c", "x"]).hit.agg(["sum", "size"]).reset_index()
    written = smc.mixedglm(CROSSED, data, "binomial").fit(nagq="ep")
    tallied = smc.mixedglm(CROSSED.replace("hit", "cbind(sum, size - sum)"), cells, "binomial").fit(nagq="ep")
    assert_allclose(tallied.params, written.params, atol=2e-3)
    assert_allclose(tallied.bse, written.bse, rtol=2e-3)


@pytest.mark.slow
def test_propagation_serves_the_iterative_solver_profiles_refits_and_saving(sparse_data, crossed, tmp_path):
    iterative = crossed.model.fit(nagq="ep", solver="iterative")
    assert (abs(iterative.params - crossed.params) < 0.02 * crossed.bse).all()

    upper = crossed.confint().loc["x"].iloc[-1]
    held = smc.mixedglm(f"hit ~ offset({upper} * x) + (1 | a) + (1 | c)", sparse_data, "binomial").fit(nagq="ep")
    assert 3.8 < 2 * (crossed.llf - held.llf) < 4.1

    responses = crossed.simulate(2, seed=1).to_numpy(dtype=float).T
    alone = smc.mixedglm(CROSSED, sparse_data.assign(hit=responses[1]), "binomial").fit(nagq="ep")
    assert crossed._fit.refit_responses(responses).deviances[1] == pytest.approx(-2 * alone.llf, abs=1e-3)

    crossed.save(tmp_path / "fit")
    opened = smc.load(tmp_path / "fit")
    assert opened.nagq == "ep"
    assert opened.llf == pytest.approx(crossed.llf, abs=1e-7)
    assert_allclose(opened.bse, crossed.bse, rtol=1e-4)


@pytest.mark.parametrize("arguments", [{}, {"nominal": "~ I(z > 0)"}, {"dispersion": "~ z"}])
def test_propagation_finds_ratings_that_a_level_separates(arguments):
    data = synthetic(seed=1)
    data["arm"] = np.array(list("pqr"))[data.index % 3]
    data.loc[data.arm == "q", "rating"] = 3
    with pytest.warns(smc.IdentifiabilityWarning, match="no bound on 'arm.T.q.'"):
        fit = smc.mixedglm("rating ~ arm + x + (1 | a) + (1 | c)", data, "ordinal", **arguments).fit(nagq="ep")
    assert fit.bse_fe.isna().tolist() == [True, False, False]


@pytest.mark.parametrize(("family", "seed"), [("poisson", 2), ("poisson", 10), ("t", 11)])
def test_propagation_settles_where_the_log_density_is_not_concave(family, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"a": np.arange(120).repeat(3), "b": rng.integers(0, 15, 360), "x": rng.normal(size=360)})
    eta = 0.5 * data.x + rng.normal(0, 1.2, 120)[data.a] + rng.normal(0, 0.5, 15)[data.b]
    if family == "t":
        data["y"] = eta + 0.7 * rng.standard_t(3, 360)
    else:
        data["y"] = rng.poisson(np.exp(eta + 1)) * (rng.random(360) > 0.3)
    zeros = None if family == "t" else "~ 1"
    fit = smc.mixedglm("y ~ x + (1 | a) + (1 | b)", data, family, zero_inflation=zeros).fit()
    assert (fit.nagq, fit.converged) == ("ep", True)
    assert fit.fe_params["x"] == pytest.approx(0.5, abs=2.5 * fit.bse_fe["x"])


def test_quadrature_is_refused_for_crossed_factors(crossed):
    with pytest.raises(smc.CrossedError, match="nagq='ep'"):
        crossed.model.fit(nagq=5)


@pytest.mark.parametrize("residual", [None, "ar1(visit | a)"])
def test_a_linear_residual_is_the_error_of_the_other_rows_prediction(residual):
    data = synthetic(40, 4)
    data["visit"] = data.groupby("a").cumcount()
    fit = smc.mixedlm("score ~ x + (1 | c)", data, weights="w", residual=residual).fit()
    correlation = np.eye(len(data))
    if residual:
        within = fit.residual_cov().to_numpy()
        lags = abs(np.subtract.outer(data.visit.values, data.visit.values))
        correlation = np.equal.outer(data.a.values, data.a.values) * (within[0, 1] / within[0, 0]) ** lags
    sds = fit.resid / (fit.resid_pearson if residual else fit.resid_pearson / fit.scale**0.5)
    covariance = correlation * np.outer(sds, sds) + fit.cov_re.iloc[0, 0] * np.equal.outer(data.c.values, data.c.values)
    columns = np.column_stack([np.ones(len(data)), data.x])
    covariance += 1e6 * columns @ columns.T  # A flat prior for β.
    weights = np.linalg.solve(covariance[1:, 1:], covariance[0, 1:])
    expected = (data.score[0] - weights @ data.score[1:]) / np.sqrt(covariance[0, 0] - weights @ covariance[0, 1:])
    assert fit.resid_quantile()[0] == pytest.approx(expected, abs=1e-5)


def test_a_generalised_residual_is_the_quantile_of_the_other_rows_prediction():
    data = synthetic(600, 1, most_rows=2)
    fit = smc.mixedglm("amount ~ x + (1 | a)", data, "gamma", link="log").fit(nagq=15)
    shape = np.exp(fit.params.iloc[-1])
    line = np.linspace(-6, 6, 801)
    means = np.exp(fit.predict(which="linear", random=False).to_numpy()[:, None] + fit.varcorr().sdcor[0] * line)
    law = stats.gamma(shape, scale=means / shape)
    logs = pd.DataFrame(law.logpdf(data.amount.values[:, None]))
    given_others = special.softmax(logs.groupby(data.a).transform("sum") - logs - line**2 / 2, axis=1)
    expected = special.ndtri((given_others * law.cdf(data.amount.values[:, None])).sum(axis=1))
    assert abs(fit.resid_quantile() - expected).mean() < 0.03  # The other row's skewed density is taken as normal.


@pytest.mark.parametrize(
    ("response", "family"), [("hit", "binomial"), ("rating", "ordinal"), ("count", "negativebinomial")]
)
def test_quantile_residuals_are_standard_in_small_groups(response, family):
    fit = smc.mixedglm(f"{response} ~ I(x + 5) + (1 | a)", synthetic(900, 1, most_rows=3, sd=1.6), family).fit()
    assert stats.kstest(fit.resid_quantile(seed=1), "norm").pvalue > 0.01
    assert fit.resid_quantile(seed=1).std() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("subjects", "expected"), [(100, 1), (2500, "ep")])
def test_huge_data_keep_laplaces_fit_only_if_the_levels_are_well_known(monkeypatch, subjects, expected):
    monkeypatch.setattr("sm_crossed.kinds.generalised.integrators.HUGE_ROWS", 0)
    monkeypatch.setattr("sm_crossed.kinds.generalised.integrators.WORTH_LEAVING", 0)
    monkeypatch.setattr("sm_crossed.kinds.generalised.integrators.WORTH_LEAVING", 0)
    generator = np.random.default_rng(3)
    data = pd.DataFrame({"a": generator.integers(subjects, size=10_000), "b": generator.integers(20, size=10_000)})
    eta = generator.normal(0, 1.3, subjects)[data.a] + generator.normal(0, 0.7, 20)[data.b]
    data["y"] = eta > generator.logistic(size=len(data))
    model = smc.mixedglm("y ~ 1 + (1 | a) + (1 | b)", data, "binomial")
    found = model.fit()
    assert found.nagq == expected
    assert_allclose(np.diag(found.cov_re), np.diag(model.fit("ep").cov_re), rtol=0.005)


def test_the_default_sees_a_variance_that_only_laplaces_approximation_holds_at_zero():
    rng = np.random.default_rng(6)
    data = pd.DataFrame({"a": np.arange(200).repeat(4), "b": np.arange(200).repeat(4) % 30})
    effects = rng.normal(0, 1.5, 200)[data.a] + rng.normal(0, 0.5, 30)[data.b]
    data["x"] = rng.normal(size=800)
    data["y"] = data.x - 3 + effects + rng.logistic(size=800) > 0
    model = smc.mixedglm("y ~ x + (1 | a) + (1 | b)", data, "binomial")
    with pytest.warns(smc.SingularFitWarning):
        model.fit(nagq=1)
    exact = model.fit(nagq=25)
    assert (abs(model.fit().params - exact.params) < 0.05 * exact.bse).all()
