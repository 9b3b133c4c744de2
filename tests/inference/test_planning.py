"""Power before any data exist."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sm_crossed as smc

SD = {"subject": {"Intercept": 1, "x": 0.7}}


@pytest.fixture
def plan():
    return pd.DataFrame({"subject": np.arange(20).repeat(8), "x": np.tile([-0.5, 0.5], 80)})


def exact_power(subjects):
    """With balanced rows, the test is a one-sample t test of the subjects' own slopes."""
    shift = 0.5 / np.sqrt((0.7**2 + 4 / 8) / subjects)
    critical = stats.t.ppf(0.975, subjects - 1)
    return stats.nct.sf(critical, subjects - 1, shift) + stats.nct.cdf(-critical, subjects - 1, shift)


def test_a_power_curve_follows_the_noncentral_t(plan):
    assumed = smc.mixedlm("y ~ x + (x | subject)", plan).assume({"x": 0.5}, SD, {"subject": 0.3}, sigma=1)
    curve = assumed.power("x", 400, levels={"subject": [20, 45]}, seed=1)
    for subjects, row in curve.iterrows():
        assert stats.binomtest(round(row.power * row.n), int(row.n), exact_power(subjects)).pvalue > 0.005
    assert "type 3" in curve.attrs["test"]
    assert list(curve.plot().axes[0].lines[0].get_ydata()) == list(curve.power)


def test_simulations_have_the_assumed_moments(plan):
    model = smc.mixedlm("y ~ x + (x | subject)", plan, offset=np.full(160, 3.0))
    draws = model.assume({"x": 0.5}, SD, {"subject": {("x", "Intercept"): -0.6}}, sigma=2).simulate(1500, seed=0)
    pairs = draws.to_numpy().reshape(20, 8, -1)[:, :2].transpose(1, 0, 2).reshape(2, -1)
    z = np.array([[1, -0.5], [1, 0.5]])
    assert pairs.mean(axis=1) == pytest.approx([2.75, 3.25], abs=0.05)
    assert np.cov(pairs) == pytest.approx(z @ [[1, -0.42], [-0.42, 0.49]] @ z.T + 4 * np.eye(2), abs=0.15)


def test_counts_with_an_assumed_dispersion(plan):
    model = smc.mixedglm("y ~ x + (1 | subject)", plan, "negativebinomial")
    others = {"dispersion: Intercept": np.log(2)}
    draws = model.assume({"Intercept": np.log(3)}, {"subject": 0}, others=others).simulate(500, seed=0).to_numpy()
    assert (draws.mean(), draws.var()) == pytest.approx((3, 3 + 9 / 2), rel=0.04)


def test_a_model_without_its_response_cannot_be_fitted(plan):
    with pytest.raises(smc.FormulaError, match="no column 'y'"):
        smc.mixedlm("y ~ x + (1 | subject)", plan).fit()
    with pytest.raises(smc.FormulaError, match="no column 'z'"):
        smc.mixedlm("x ~ z + (1 | subject)", plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fixed": {"z": 1}, "sd": SD}, "'z' is not a fixed effect"),
        ({"sd": {"subject": {"Intercept": 1}}}, "sd needs 'x' by subject"),
        ({"sd": {"subject": {"Intercept": 1, "x": 1, "z": 1}}}, "'z' does not vary"),
        ({}, "sd needs the factor 'subject'"),
        ({"sd": {"item": 1}}, "not a grouping factor"),
        ({"sd": {"subject": -1}}, "must be a number from 0"),
        ({"sd": SD, "cor": {"subject": 1.5}}, "from -1 to 1"),
        ({"sd": SD, "cor": {"subject": {("x", "z"): 0.5}}}, "not a pair"),
        ({"sd": SD, "sigma": "1"}, "sigma must be a number"),
    ],
)
def test_assumptions_are_checked(plan, arguments, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm("y ~ x + (x | subject)", plan).assume(**arguments)


def test_a_term_has_the_test_of_anova_and_a_label_its_own():
    """A pure crossover has no main effect, but large simple effects."""
    cells = pd.DataFrame({"subject": np.arange(12).repeat(4), "a": list("ppqq") * 12, "b": list("uvuv") * 12})
    effects = {"a[T.q]": -2, "b[T.v]": -2, "a[T.q]:b[T.v]": 4}
    assumed = smc.mixedlm("y ~ a * b + (1 | subject)", cells).assume(effects, {"subject": 1})
    assert assumed.power("a", 100, seed=0).power < 0.15
    assert assumed.power("a[T.q]", 100, seed=0).power > 0.95


def test_ordinal_categories_come_from_the_thresholds(plan):
    model = smc.mixedglm("y ~ x + (1 | subject)", plan, "ordinal")
    draws = model.assume(sd={"subject": 0}, others={"1|2": -1, "2|3": 0.5}).simulate(100, seed=0).to_numpy()
    assert [(draws <= 1).mean(), (draws <= 2).mean()] == pytest.approx(stats.logistic.cdf([-1, 0.5]), abs=0.015)
    with pytest.raises(smc.CrossedError, match="needs its thresholds"):
        model.assume(sd={"subject": 1})
    with pytest.raises(smc.CrossedError, match="must rise"):
        model.assume(sd={"subject": 1}, others={"1|2": 1, "2|3": 0})


def test_cor_and_sigma_describe_a_residual_structure(plan):
    model = smc.mixedlm("y ~ x", plan.assign(visit=np.tile(np.arange(8), 20)), residual="ar1(visit | subject)")
    draws = model.assume(cor={"subject": 0.6}, sigma=2).simulate(500, seed=0).to_numpy()
    first_three = draws.reshape(20, 8, -1)[:, :3].transpose(1, 0, 2).reshape(3, -1)
    assert np.cov(first_three)[0] == pytest.approx(4 * 0.6 ** np.arange(3), abs=0.2)


def test_trials_are_read_from_cbind_without_its_successes(plan):
    design = plan.assign(n=np.tile([10, 30], 80))
    model = smc.mixedglm("cbind(k, n - k) ~ x + (1 | subject)", design, "binomial")
    draws = model.assume(sd={"subject": 0}).simulate(50, seed=0)
    assert draws.mean(axis=1).groupby(design.n).mean().tolist() == pytest.approx([5, 15], abs=0.15)
    with pytest.raises(smc.CrossedError, match="how many trials"):
        smc.mixedglm("cbind(hits, misses) ~ x + (1 | subject)", design, "binomial").assume(sd={"subject": 0})


def test_other_ways_to_write_the_assumptions(plan):
    model = smc.mixedlm("y ~ a * x + (x | subject)", plan.assign(a=np.array(list("pqr"))[plan.subject % 3]))
    matrix = pd.DataFrame([[1, 0.3], [0.3, 1]], ["x", "Intercept"], ["x", "Intercept"])
    short = model.assume({"x:a": [1, 2]}, SD, {"subject": matrix})
    long = model.assume({"a[T.q]:x": 1, "a[T.r]:x": 2}, SD, {"subject": 0.3})
    assert short.simulate(seed=0).equals(long.simulate(seed=0))
    assert short.power("x:a", 10, seed=0, levels={"subject": 9.0}).equals(
        long.power("a:x", 10, seed=0, levels={"subject": 9})
    )
    with pytest.raises(smc.CrossedError, match="labelled matrix"):
        model.assume(sd=SD, cor={"subject": matrix.to_numpy()})


def test_a_study_that_separates_the_responses_is_tested_by_its_likelihood_ratio(plan):
    """With no event in one arm and about 40 in the other, every study is significant."""
    model = smc.mixedglm("y ~ arm + (1 | subject)", plan.assign(arm=1 * (plan.x > 0)), "binomial")
    found = model.assume({"Intercept": -12, "arm": 12}, {"subject": 0.5}).power("arm", 5, seed=0)
    assert (found.power, found.failed) == (1, 0)


def test_power_counts_a_row_as_often_as_its_weight(plan):
    """Under the null, one draw for 50 rows alike would reject in most studies."""
    cells = plan.drop_duplicates().assign(count=50)
    model = smc.mixedglm("y ~ x + (1 | subject)", cells, "poisson", weights="count")
    assert model.assume({"Intercept": 1}, {"subject": 0.3}).power("x", 20, seed=0).power <= 0.2
