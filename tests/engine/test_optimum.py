"""Optima in hard places: bad scales, boundaries and several modes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.regression.mixed_linear_model import MixedLMParams
from threadpoolctl import threadpool_info

import sm_crossed as smc
from benchmarks.random_designs import random_design
from tests import dense
from tests.data import load
from tests.helpers import assert_same_fit, fit


@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e5])
@pytest.mark.parametrize("spread_of_items", [0.5, None])
def test_a_tiny_residual_variance(ratio, spread_of_items):
    rng = np.random.default_rng(1)
    y = rng.normal(size=(20, 12)) + rng.normal(0, ratio, (20, 1)) + rng.normal(0, spread_of_items or ratio, 12)
    g, h = np.indices(y.shape).reshape(2, -1)
    within = ((y - y.mean(0) - y.mean(1, keepdims=True) + y.mean()) ** 2).sum() / (19 * 11)
    expected = [y.mean(1).var(ddof=1) - within / 12, y.mean(0).var(ddof=1) - within / 20, within]
    found = smc.mixedlm("y ~ (1 | g) + (1 | h)", {"y": y.ravel(), "g": g, "h": h}).fit()
    assert_allclose(found.varcorr().vcov, expected, rtol=1e-3)


def test_timestamps_as_predictors(data):
    moved = fit("y ~ b * x + (x | subject)", data.assign(x=data.x + 1e9))
    plain = fit("y ~ b * x + (x | subject)", data)
    assert moved.llf == pytest.approx(plain.llf, abs=1e-4)
    assert_allclose(moved.coef_table()[2:], plain.coef_table()[2:], rtol=1e-3)
    assert_allclose(moved.get_prediction().se_mean, plain.get_prediction().se_mean, rtol=1e-4)


def test_a_variance_of_exactly_zero():
    data = load("lme4:Dyestuff2")
    with pytest.warns(smc.SingularFitWarning, match="zero variance") as caught:
        found = smc.mixedlm("Yield ~ (1 | Batch)", data).fit()
    assert len(caught) == 1
    assert found.converged
    assert (found.fe_params.item(), found.scale) == pytest.approx((data.Yield.mean(), data.Yield.var()))
    assert not found.cov_re.to_numpy().any()
    assert not found.ranef()[["estimate", "sd"]].to_numpy().any()


def test_weights(data):
    formula = "y ~ x + (x | subject)"
    plain = fit(formula, data, weights="w")
    heavy = fit(formula, data, weights=data.w * 1e8)
    assert (heavy.llf, heavy.scale / 1e8) == pytest.approx((plain.llf, plain.scale))
    for method in ("coef_table", "ranef", "r2_snijders_bosker", "r2_nakagawa", "icc"):
        assert_allclose(
            *(pd.DataFrame(getattr(f, method)()).select_dtypes("number") for f in (heavy, plain)), rtol=1e-5
        )
    data.loc[:9, "w"] = 0
    assert_same_fit(fit(formula, data, weights="w"), fit(formula, data[10:], weights="w"))
    assert "10 rows dropped for a weight of zero" in str(fit(formula, data, weights="w").summary())
    with pytest.raises(smc.DataError, match="negative"):
        smc.mixedlm(formula, data, weights="base")


@pytest.mark.parametrize(("seed", "groups"), [(41, ["g"]), (785, ["g"]), (1115, ["g", "h"])])
def test_the_better_of_two_modes_is_found(seed, groups):
    """From its first start, each of these designs ends in a worse mode than one on this grid."""
    design = random_design(seed)
    data = design.data
    fixed = np.column_stack([np.ones(len(data)), data.x, data.z])
    same = sum(np.equal.outer(data[name].to_numpy(), data[name].to_numpy()) for name in groups)
    best = min(
        dense.deviance(data.y.to_numpy(), fixed, np.eye(len(data)) + v * same, design.reml) for v in (0, 1, 2, 3)
    )
    assert -2 * fit(design.formula, data, design.reml).llf <= best + 1e-6


@pytest.mark.parametrize("seed", range(24))
def test_no_nearby_covariance_is_better(seed):
    design = random_design(seed)
    rng = np.random.default_rng(seed)
    found = fit(design.formula, design.data, design.reml)
    assert found.converged

    def loglike(covariance):
        return found.model.loglike(MixedLMParams.from_components(cov_re=covariance))

    covariance = found.cov_re_unscaled.to_numpy()
    assert loglike(covariance) == pytest.approx(found.llf, abs=1e-6)
    allowed = found.model._layout.cov_re(found.model._layout.unpack(np.ones(found.k_re2))) != 0
    sizes = np.sqrt((found.model.exog_re**2).mean(axis=0))
    for direction in rng.normal(0, 0.03, (6, found.k_re)):
        added = allowed * np.outer(direction / sizes, direction / sizes)
        assert loglike(covariance + added) < found.llf + 1e-7
        assert loglike(covariance * np.outer(1 + direction, 1 + direction)) < found.llf + 1e-7


@pytest.mark.parametrize(
    ("random", "named"),
    [
        ("(0 + C(age) || Subject)", "C.age..14. by Subject, the residual"),
        ("diag(0 + C(age) | Subject, hom = TRUE)", "C.age..14. by Subject, the residual"),
        ("cs(0 + C(age) | Subject, hom = TRUE)", "C.age..14. by Subject, the residual"),
        ("(1 | Subject) + (0 + C(age) || Subject)", "variances of C.age..8. by Subject, C"),
    ],
)
def test_a_ridge_between_effects_and_the_residual_is_named_and_converges(random, named):
    """With one row a visit, the residual variance can pass into each visit's own."""
    with pytest.warns(smc.IdentifiabilityWarning, match=named) as caught:
        found = smc.mixedlm(f"distance ~ age + {random}", load("nlme:Orthodont")).fit()
    assert len(caught) == 1
    assert found.converged


def test_two_waves_cannot_tell_a_slope_from_the_residual():
    waves = load("nlme:Orthodont").query("age in (8, 14)")
    with pytest.warns(smc.IdentifiabilityWarning, match="age by Subject, the residual"):
        found = smc.mixedlm("distance ~ age", waves, groups="Subject", re_formula="~age").fit()
    assert found.converged


def test_a_fit_that_is_cut_short_says_so(data):
    with pytest.warns(smc.ConvergenceWarning, match="did not converge"):
        found = smc.mixedlm("y ~ x + (x | subject) + (b | item)", data).fit(maxiter=0)
    assert not found.converged
    assert "Converged:       No" in str(found.summary())


def test_thread_settings_are_restored(data):
    before = threadpool_info()
    fit("y ~ x + (1 | item)", data).summary()
    assert threadpool_info() == before


@pytest.mark.parametrize("structure", ["cs(Days | Subject)", "ar1(Days | Subject, hom = FALSE)"])
def test_two_columns_with_one_correlation_are_unstructured(structure):
    data = load("lme4:sleepstudy")
    found = fit(f"Reaction ~ Days + {structure}", data.assign(Days=data.Days + 2000))
    assert found.llf == pytest.approx(fit("Reaction ~ Days + (Days | Subject)", data).llf)
