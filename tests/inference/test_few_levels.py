"""The weak prior, and intervals and likelihood ratios with few groups, on synthetic data."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import sm_crossed as smc


def groups(between, count=8, size=10):
    """Balanced, with these mean squares: `between` for the groups within the two arms, and 1 for the rows."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(count // 2, 2))
    means = (means - means.mean(axis=0)).ravel()
    rows = rng.normal(size=(count, size))
    rows -= rows.mean(axis=1, keepdims=True)
    means *= np.sqrt(between * (count - 2) / size / (means @ means))
    rows *= np.sqrt(count * (size - 1) / (rows**2).sum())
    g = np.arange(count).repeat(size)
    return pd.DataFrame({"g": g, "x": g % 2, "t": np.tile(np.arange(size), count), "y": means[g] + rows.ravel()})


def separated():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(12).repeat(15), "a": np.tile(list("pqr"), 60), "x": rng.normal(size=180)})
    drawn = rng.binomial(1, special.expit(data.x + rng.normal(0, 1, 12)[data.g]))
    return data.assign(y=np.where(data.a == "r", 1, drawn))


def test_a_singular_fit_moves_to_the_mode_of_the_penalised_criterion():
    model = smc.mixedlm("y ~ x + (1 | g)", groups(0.5))
    with pytest.warns(smc.SingularFitWarning, match="prior='weak'"):
        plain = model.fit()
    fit = model.fit(prior="weak")

    def criterion(ratio):
        """Of REML, less a constant, at this ratio of the groups' variance to the rows'."""
        return 6 * np.log1p(10 * ratio) + 78 * np.log(72 + 3 / (1 + 10 * ratio))

    best = optimize.minimize_scalar(lambda r: criterion(r) + np.log1p(10 / r), bounds=(1e-4, 5)).x
    assert_allclose(fit.cov_re.iloc[0, 0] / fit.scale, best, rtol=2e-3)
    assert_allclose(2 * (plain.llf - fit.llf), criterion(best) - criterion(0), rtol=2e-3)
    assert_allclose(fit.ranova().chisq, 0, atol=1e-6)
    assert_allclose(fit.drop1().deviance, plain.drop1().deviance)
    assert (fit.parametric_bootstrap(20, seed=0).draws["sd_Intercept|g"] > 0.01).all()
    intervals = [one.confint("bootstrap", n=50, seed=0).loc["sd_Intercept|g"] for one in (fit, plain)]
    assert_allclose(*intervals, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda data: smc.mixedlm("y ~ x + (t | g)", data),
        lambda data: smc.mixedlm("y ~ x + (t | g)", data, dispersion="~ x"),
        lambda data: smc.mixedglm("y ~ x + (t | g)", data, "gaussian"),
    ],
)
def test_the_prior_has_no_units_in_any_kind_of_model(build):
    data = groups(0.5)
    fit = build(data).fit(prior="weak")
    moved = build(data.assign(y=1000 * data.y + 5000, t=data.t / 60 + 3)).fit(prior="weak")
    assert not fit.is_singular()
    assert_allclose(moved.fittedvalues, 1000 * fit.fittedvalues + 5000, rtol=1e-5)
    again = pickle.loads(pickle.dumps(fit))
    assert_allclose(again.update().params, fit.params, atol=1e-5)
    fit.remove_data()
    assert "weak, on covariances" in str(pickle.loads(pickle.dumps(fit)).summary())


def test_separated_coefficients_are_the_mode_under_a_normal_prior():
    data = separated()
    model = smc.mixedglm("y ~ a + x + (1 | g)", data, "binomial")
    with pytest.warns(smc.IdentifiabilityWarning, match="prior='weak'"):
        model.fit()
    fit = model.fit(nagq=1, prior="weak")
    assert_allclose(fit.llf, model.loglike(fit.params), atol=1e-6, rtol=0)

    def criterion(fixed):
        return np.var(model.exog @ fixed) / 2.5**2 - 2 * model.loglike([*fixed, fit.params.iloc[-1]])

    assert_allclose(optimize.approx_fprime(fit.fe_params, criterion, 1e-5), 0, atol=2e-3)
    assert np.isfinite(fit.confint()).all(axis=None)


@pytest.mark.parametrize("options", [{}, {"reml": True}, {"nagq": 9}])
@pytest.mark.parametrize("family", ["binomial", "ordinal"])
def test_the_prior_ignores_coding(family, options):
    data = separated()
    fit = smc.mixedglm("y ~ a + x + (1 | g)", data, family).fit(prior="weak", **options)
    recoded = smc.mixedglm("y ~ a + I(50 * x + 9) + (1 | g)", data, family, contrasts="sum")
    assert np.isfinite(fit.bse).all()
    assert_allclose(recoded.fit(prior="weak", **options).fittedvalues, fit.fittedvalues, atol=1e-4)


def test_an_unknown_prior():
    with pytest.raises(smc.CrossedError, match="prior must be 'weak' or None"):
        smc.mixedlm("y ~ x + (1 | g)", groups(3)).fit(prior="strong")


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("between", [2, 40])
def test_bootstrap_intervals_are_the_exact_ones_of_a_balanced_design(between, reml):
    fit = smc.mixedlm("y ~ x + (1 | g)", groups(between)).fit(reml=reml)
    table = fit.confint("bootstrap", n=4000, seed=0)
    half = stats.t.ppf(0.975, 6) * np.sqrt(between / 20)
    assert_allclose(table.loc["x"], [-half, half], rtol=0.08)
    ends = 6 * between / stats.chi2.ppf([0.975, 0.025], 6)
    assert_allclose(table.loc["sd_Intercept|g"], np.sqrt((ends - 1).clip(0) / 10), rtol=0.15, atol=0.02)
    assert_allclose(table.loc["sigma"], np.sqrt(72 / stats.chi2.ppf([0.975, 0.025], 72)), rtol=0.02)


@pytest.mark.parametrize("count", [8, 40])
def test_tables_of_likelihood_ratios_say_when_the_levels_are_few(count):
    fit = smc.mixedlm("y ~ x + (1 | g)", groups(3, count)).fit()
    for table in (fit.confint(), fit.drop1(), fit.anova(test="lrt"), smc.anova(fit, fit.update(". ~ . - x"))):
        assert (f"With only {count} levels of g" in repr(table)) == (count == 8)
