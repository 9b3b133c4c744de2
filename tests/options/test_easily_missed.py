"""Numbers that only one mix of options reaches, or that steer a search without showing in its result."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sm_crossed as smc
from sm_crossed.algebra.iterative.solver import _loss
from sm_crossed.covariance import residual
from tests.options import test_any_mix as checks
from tests.options.cases import case_of
from tests.options.paths import paths

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")


def test_a_saved_fit_keeps_its_membership_weights_unscaled():
    case = case_of("binomial", 0, ())
    fit = case.fit()
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(case.rows, random=True), fit.fittedvalues, rtol=1e-5)


def test_power_uses_robust_errors():
    case = case_of("linear", 0, ("cr2",))
    fit = case.fit()
    rows = case.rows.assign(y=fit.simulate(1, seed=2)[0])
    robust, plain = (case.fit(rows, cov_type=errors).pvalues["x"] for errors in ("CR2", "nonrobust"))
    assert abs(np.log(robust / plain)) > 0.1
    assert [fit.power("x", 1, alpha=share * robust, seed=2).power for share in (0.99, 1.01)] == [0, 1]


def test_merged_subjects_keep_their_dispersions_offsets():
    case = case_of("toep", 0, ("other_offsets",))
    with paths(fast=True):
        checks.a_linear_fit_is_dense_least_squares(case, case.fit())


@pytest.mark.parametrize("kind", ["binary", "poisson", "inflated"])
def test_merged_rows_keep_their_offsets_and_pearson_residuals_their_weights(kind):
    case = case_of(kind, 0, ("counts", "offset_column", "ties") + ("other_offsets",) * (kind == "inflated"))
    with paths(fast=True):
        checks.a_generalised_fit_has_the_integral_and_the_residuals_of_its_density(case, case.fit())


def test_a_population_means_error_has_the_covariance_of_slope_and_variance():
    case = case_of("binary", 0, ())
    fit = case.fit()
    assert fit.cov_params().loc["x", "id Var"] > 0.1 * fit.bse["x"] * fit.bse["id Var"]
    checks.a_predictions_error_is_the_delta_methods(case, fit)


def alike_groups(counts):
    """Each group has the same counts, so the variance is zero and the fit is that of one Poisson mean."""
    data = pd.DataFrame({"y": np.tile(counts, 5), "g": np.arange(5).repeat(len(counts))})
    return data.y, smc.mixedglm("y ~ 1 + (1 | g)", data, "poisson").fit(nagq=1).overdispersion()


@pytest.mark.parametrize("spread", [0.9, 1.1])
def test_the_test_of_dispersion_is_two_sided(spread):
    y, table = alike_groups(np.rint(1e4 + 100 * spread * stats.norm.ppf(np.arange(0.5, 40) / 40)))
    law = stats.chi2(len(y) - 1)
    pearson = ((y - y.mean()) ** 2).sum() / y.mean()
    assert table.p["dispersion"] == pytest.approx(2 * min(law.cdf(pearson), law.sf(pearson)), rel=0.02)


@pytest.mark.parametrize("zeros", [12, 19])
def test_the_test_of_zeros_is_two_sided(zeros):
    y, table = alike_groups(np.repeat([0, 1, 2], [zeros, 40 - 2 * zeros, zeros]))
    law = stats.binom(len(y), np.exp(-1))
    assert table.p["zeros"] == pytest.approx(2 * min(law.cdf(5 * zeros), law.sf(5 * zeros - 1)), rel=0.15)


@pytest.mark.parametrize(("size", "least", "most"), [(15, 0.055, 0.09), (8, 0.11, 0.18)])
def test_quadrature_is_chosen_where_it_moves_an_estimate_by_a_tenth_of_an_error(size, least, most):
    rng = np.random.default_rng(0)
    group = np.arange(40).repeat(size)
    data = pd.DataFrame({"g": group, "y": rng.normal(size=40)[group] + rng.logistic(size=len(group)) > 0})
    model = smc.mixedglm("y ~ 1 + (1 | g)", data, "binomial")
    laplace = model.fit(nagq=1)
    shift = (abs(model.fit(nagq=25).params - laplace.params) / laplace.bse).max()
    assert least < shift < most
    assert (model.fit().nagq > 1) == (shift > 0.1)


def test_the_sampling_loss_is_what_an_error_in_the_gradient_costs():
    rng = np.random.default_rng(0)
    information = np.array([[4.0, 30.0], [30.0, 900.0]])
    gradients = rng.normal(size=(2000, 4, 2)) * [1, 20]  # trials × sets × parameters, about a true gradient of zero.
    errors = gradients.mean(axis=1)
    costs = np.vecdot(errors @ np.linalg.inv(information), errors) / 2
    stated = [_loss(sets - sets.mean(axis=0), information) for sets in gradients]
    assert np.mean(stated) == pytest.approx(costs.mean(), rel=0.08)


@pytest.mark.parametrize(
    "serial",
    [
        residual.OrnsteinUhlenbeck(),
        residual.PositiveAutoregression(),
        residual.Autoregression(1),
        residual.Autoregression(3),
        residual.Exchangeable(4, 1e-6),
    ],
    ids=repr,
)
def test_a_serial_correlations_slopes_are_its_derivatives(serial):
    """A profile with a wrong slope mostly still finds its end, by bisection."""
    values, step, distance = np.array([0.2, 0.5, 0.8]), 1e-6, np.array(6.0)
    change = serial.unbounded(values + step) - serial.unbounded(values - step)
    assert_allclose(serial.unbounded_slope(values), change / (2 * step), rtol=1e-6)
    z = serial.unbounded(values)
    assert_allclose(serial.reported(z), values)
    change = serial.correlation(z + step, distance) - serial.correlation(z - step, distance)
    assert_allclose(serial.slope(z, distance), change / (2 * step), rtol=1e-5)


@pytest.mark.filterwarnings("ignore::sm_crossed.IdentifiabilityWarning")
@pytest.mark.parametrize("seed", [2, 7])
def test_a_search_along_a_tail_ends_at_the_fit_without_the_separated_rows(seed):
    case = case_of("ordinal", seed, ("separation",))
    assert case.fit().llf == pytest.approx(case.fit(case.data[case.data.dose != "high"]).llf, abs=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_separation_is_found_beside_a_variance_that_needs_quadrature(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.arange(30).repeat(6), "a": np.tile(list("abc"), 60), "x": rng.normal(size=180)})
    data["y"] = (data.x + rng.normal(0, 5, 30)[data.g] + rng.logistic(size=180) > 0) & (data.a != "c")
    with pytest.warns(smc.IdentifiabilityWarning):
        fit = smc.mixedglm("y ~ a + x + (1 | g)", data, "binomial").fit()
    assert fit.nagq > 1
    assert list(fit.bse.index[fit.bse.isna()]) == ["a[T.c]"]


def test_a_profile_finds_the_branch_on_which_the_dispersion_takes_a_slopes_place():
    case = case_of("gamma", 1, ("gaps", "ties"))
    checks.a_profile_ends_where_an_offset_costs_the_quantile(case, case.fit())
