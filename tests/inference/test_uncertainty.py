"""Every route to a standard error reads one joint covariance."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import sm_crossed as smc
from tests.kinds import fit_of, model_of, study

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.IdentifiabilityWarning")


@pytest.fixture
def empty():
    """Synthetic. Nothing is counted in the control rows, which are all at the lowest rating."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"g": np.arange(24).repeat(12), "a": np.tile(["control", "p", "q"], 96)})
    eta = 0.3 * (data.a == "q") + rng.normal(0, 0.5, 24)[data.g]
    is_treated = data.a != "control"
    mean = np.exp(1.5 + eta) * is_treated
    rating = np.digitize(2 * eta + rng.logistic(size=288), [-1, 1]) * is_treated
    return data.assign(y=rng.poisson(mean), z=rng.poisson(mean) * (rng.random(288) < 0.6), rating=rating)


@pytest.mark.parametrize("coding", ["a", "0 + a", "C(a, Sum)", "relevel(a, 'q')"])
@pytest.mark.parametrize(("response", "family"), [("y", "poisson"), ("rating", "ordinal")])
def test_an_empty_level_leaves_the_others_as_if_it_were_not_there(empty, coding, response, family):
    fit = smc.mixedglm(f"{response} ~ {coding} + (1 | g)", empty, family).fit(nagq=1)
    rest = smc.mixedglm(f"{response} ~ a + (1 | g)", empty[empty.a != "control"], family).fit(nagq=1)
    pairs = fit.emmeans("a").pairs()
    assert_allclose(pairs.loc["p - q"], rest.emmeans("a").pairs().loc["p - q"], rtol=1e-3)
    assert pairs.se.drop("p - q").isna().all()
    errors = fit.get_prediction(empty[:3]).se_mean
    assert np.isnan(errors[0])
    assert_allclose(errors[1:], rest.get_prediction(empty[1:3]).se_mean, rtol=1e-3)
    assert_allclose(fit.bse[: fit.k_fe], fit.coef_table().se)
    assert_allclose(fit.pvalues[: fit.k_fe], fit.coef_table().p)
    assert_allclose(fit.bse["g Var"], rest.bse["g Var"], rtol=5e-3)


def test_a_difference_of_unbounded_coefficients_has_a_test_also_without_the_rows(empty):
    fit = smc.mixedglm("y ~ a + (1 | g)", empty, "poisson").fit(nagq=1)
    rest = smc.mixedglm("y ~ a + (1 | g)", empty[empty.a != "control"], "poisson").fit(nagq=1)
    fit.remove_data()
    assert fit.bse[:3].isna().all()
    assert_allclose(fit.t_test([0, -1, 1]).sd, rest.bse["a[T.q]"], rtol=1e-3)
    assert_allclose(fit.wald_test([0, -1, 1]).pvalue, rest.pvalues["a[T.q]"], rtol=1e-2)


@pytest.mark.parametrize("hurdle", ["~ a", "~ 0 + a"])
def test_predictions_do_not_depend_on_the_coding_of_an_unbounded_zero_part(empty, hurdle):
    fit = smc.mixedglm("z ~ 1 + (1 | g)", empty, "poisson", hurdle=hurdle).fit(nagq=1)
    rest = smc.mixedglm("z ~ 1 + (1 | g)", empty[empty.a != "control"], "poisson", hurdle="~ a").fit(nagq=1)
    assert_allclose(fit.get_prediction(empty[1:3]).se_mean, rest.get_prediction(empty[1:3]).se_mean, rtol=1e-3)


def test_what_has_no_test_gets_no_verdict(empty):
    fit = smc.mixedglm("y ~ a + (1 | g)", empty, "poisson").fit(nagq=1)
    means = fit.emmeans("a")
    assert means.back_transform().pairs().p.isna().tolist() == [True, True, False]
    assert means.letters().letters["control"] == ""
    pairs = fit.t_test_pairwise("a").result_frame
    assert pairs["reject-hs"].tolist() == [False, False, True]
    assert_allclose(pairs["pvalue-hs"], means.pairs().p)


@pytest.mark.parametrize("shift", [0, 40])
def test_ordinal_errors_with_effects_come_from_the_joint_curvature(shift):
    data = study().dropna()
    data["x"] += shift
    fit = smc.mixedglm("rating ~ x + (1 | item)", data, "ordinal").fit(nagq=1)
    rating, x, item = data.rating.cat.codes.to_numpy(), data.x.to_numpy() - shift, data.item.to_numpy()

    def chances(values):
        """From the slope, three thresholds and nine effects."""
        return np.diff(expit(values[1:4] - (values[0] * x + values[4:][item])[:, None]), prepend=0, append=1)

    def penalised(values):
        return (
            np.log(chances(values)[np.arange(len(x)), rating]).sum() - values[4:] @ values[4:] / 2 / fit.params.iloc[1]
        )

    slope = fit.fe_params.item()
    values = np.concatenate([[slope], fit.params[2:] - shift * slope, fit.ranef().estimate])
    gradient = approx_fprime(values, lambda values: chances(values)[:5, 0], centered=True)
    expected = np.sqrt(np.vecdot(gradient @ np.linalg.inv(-approx_hess(values, penalised)), gradient))
    # Laplace's covariance of the coefficients also allows for the variance's error.
    assert_allclose(fit.get_prediction(data[:5], random=True, which="prob").se_mean[::4], expected, rtol=0.02)


def test_the_joint_covariance_inverts_the_likelihoods_curvature():
    fit = fit_of("inflated")
    expected = np.linalg.inv(-approx_hess(fit.params.to_numpy(), fit.model.loglike, epsilon=1e-3))
    errors = np.sqrt(expected.diagonal())
    assert_allclose(fit.cov_params() / np.outer(errors, errors), expected / np.outer(errors, errors), atol=5e-3)
    row = np.arange(1.0, len(errors) + 1)
    assert_allclose(fit.t_test(row).sd, np.sqrt(row @ expected @ row), rtol=5e-3)


@pytest.mark.parametrize("kind", ["linear", "serial", "gamma"])
def test_a_fit_that_did_not_converge_claims_no_precision(kind):
    with pytest.warns(smc.ConvergenceWarning):
        fit = model_of(kind).fit(maxiter=0)
    found = [fit.bse, fit.bse_fe, fit.bse_re, fit.pvalues, fit.coef_table().se, fit.anova().p, fit.confint("wald")]
    found += [fit.emmeans("arm").pairs().se, fit.get_prediction().se_mean]
    assert all(np.isnan(np.asarray(values)).all() for values in found)


def test_wald_intervals_have_kenward_and_rogers_errors():
    fit = model_of("linear").fit(ddf="kenward-roger")
    assert_allclose(fit.confint("wald").dropna(), fit.coef_table()[["lower", "upper"]])


def test_a_robust_fit_has_robust_intervals_by_every_method():
    fit = model_of("serial").fit(cov_type="CR2")
    expected = fit.coef_table()[["lower", "upper"]]
    assert_allclose(fit.confint("bootstrap", n=3, seed=1).loc[expected.index], expected)
    with pytest.warns(smc.CrossedWarning, match="not robust"):
        fit.parametric_bootstrap(2, seed=1)


def test_a_robust_error_from_one_cluster_is_missing_on_every_route():
    data = study().assign(alone=lambda data: data.id == "s01")
    fit = smc.mixedlm("y ~ x + alone + (1 | id)", data).fit(cov_type="CR2")
    found = [fit.bse.iloc[1], fit.coef_table().se.iloc[1], fit.coef_table("asymptotic").se.iloc[1]]
    assert np.isnan(found).all()


def test_an_ordinal_mean_at_the_origin_has_an_interval():
    frame = fit_of("ordinal").get_prediction({"arm": ["control"], "x": [0.0]}).summary_frame().iloc[0]
    assert frame.mean_ci_upper - frame.mean_ci_lower == pytest.approx(2 * 1.96 * frame.mean_se, rel=0.05)


@pytest.mark.parametrize("term", ["ifelse(visit >= 3, 1, 0)", "pmax(visit - 3, 0)", "as.integer(visit / 3)"])
def test_a_step_or_a_corner_has_no_slope(term):
    fit = smc.mixedlm(f"y ~ visit + {term} + (1 | id)", study()).fit()
    with pytest.raises(smc.CrossedError, match="step or a corner at visit = 3"):
        fit.emtrends("visit", at={"visit": 3})
    assert_allclose(fit.emtrends("visit", at={"visit": 2}).table.estimate, fit.fe_params["visit"])
