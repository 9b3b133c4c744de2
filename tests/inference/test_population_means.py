"""Population means, against integrals and a delta method that are written out here from `cov_params()`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc
from sm_crossed.design.terms.predictors import GroupedTerm
from tests.kinds import KINDS, fit_of, study

NODES, DENSITIES = np.polynomial.hermite_e.hermegauss(80)
DENSITIES /= DENSITIES.sum()
ARMS = ["control", "treated"]
ROWS = study().dropna()


def by_hand(fit, function):
    """A function of the named parameters, with its covariance."""
    covariance = fit.cov_params()
    params = fit.params[covariance.index]
    steps = 1e-4 * np.sqrt(np.diag(covariance))
    slopes = np.transpose([function(params + step) - function(params - step) for step in np.diag(steps)]) / (2 * steps)
    return function(params), slopes @ covariance.to_numpy() @ slopes.T


def mean_of(kind, params, rows):
    """Each row's mean over the random intercepts."""
    eta = params.get("Intercept", 0) + params["arm[T.treated]"] * (rows.arm == "treated") + params["x"] * rows.x
    variance = params.filter(like="Var").sum()
    linear = eta.to_numpy()[:, None] + np.sqrt(variance) * NODES
    if kind == "labels":
        return special.ndtr(eta / np.sqrt(1 + variance))
    if kind == "binomial":
        return special.expit(linear) @ DENSITIES
    if kind == "ordinal":
        return 1 + sum(special.expit(linear - threshold) @ DENSITIES for threshold in params.filter(like="|"))
    if kind == "inflated":
        return rows.w * np.exp(eta + variance / 2) * special.expit(-params["zero_inflation: Intercept"])
    return np.exp(eta + variance / 2)


def average_of(kind, params, **values):
    return np.average(mean_of(kind, params, ROWS.assign(**values)), weights=ROWS.trials if kind == "binomial" else None)


GENERALISED = ["labels", "binomial", "inflated", "gamma", "ordinal"]


@pytest.mark.parametrize("kind", GENERALISED)
def test_means_differences_and_ratios(kind):
    fit = fit_of(kind)
    expected, covariance = by_hand(fit, lambda params: np.array([average_of(kind, params, arm=arm) for arm in ARMS]))
    means = fit.average("arm", ddf="asymptotic")
    assert_allclose(means.table.estimate, expected, rtol=1e-8)
    assert_allclose(means.functions.uncertainty.covariance_of(means.functions.rows), covariance, rtol=1e-5)
    for ratios, value, slopes in [
        (False, -np.diff(expected), [1, -1]),
        (True, expected[0] / expected[1], [1, -1] / expected),
    ]:
        pair = means.pairs(ratios=ratios).iloc[0]
        assert_allclose(pair.estimate, value, rtol=1e-7)
        assert_allclose(pair.se, np.sqrt(slopes @ covariance @ slopes) * (value if ratios else 1), rtol=1e-5)


@pytest.mark.parametrize("kind", GENERALISED)
def test_slopes(kind):
    def slopes(params):
        sides = [[average_of(kind, params, arm=arm, x=ROWS.x + step) for step in (-1e-4, 1e-4)] for arm in ARMS]
        return np.diff(sides).ravel() / 2e-4

    expected, covariance = by_hand(fit_of(kind), slopes)
    table = fit_of(kind).average_slopes("x", "arm", ddf="asymptotic").table
    assert_allclose(table.estimate, expected, rtol=1e-6)
    assert_allclose(table.se, np.sqrt(covariance.diagonal()), rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cell_of_the_grid_is_the_prediction_for_it(kind):
    fit = fit_of(kind)
    table = fit.emmeans(["arm", "x"], at={"x": [2.0]}, random="average").table
    cells = pd.DataFrame({"arm": ARMS, "x": 2.0, "w": ROWS.w.mean()})
    predicted = fit.get_prediction(cells, random="average")
    assert_allclose(table.estimate, predicted.predicted_mean, rtol=1e-8)
    assert_allclose(table.se, predicted.se_mean, rtol=1e-5)


def test_the_grid_is_averaged_on_the_scale_of_the_response():
    fit = fit_of("labels")
    cells = pd.DataFrame({"arm": ARMS, "x": ROWS.x.mean()})
    assert_allclose(fit.emmeans(random="average").table.estimate, mean_of("labels", fit.params, cells).mean())


def test_an_interval_holds_only_possible_means():
    table = fit_of("labels").average("x", at={"x": [-9, 9]}).table
    assert (table.estimate - 2 * table.se).min() < 0 < table.lower.min() < table.upper.max() < 1


def test_a_linear_model_averages_its_columns_and_offsets():
    fit = smc.mixedlm("y ~ arm * I(x^2) + offset(2 * x) + (1 | id)", study(), offset="w", weights="trials").fit()
    rows = [[1, arm, (ROWS.x**2).mean(), arm * (ROWS.x**2).mean()] for arm in (0, 1)]
    test = fit.t_test(np.array(rows))
    table = fit.average("arm").table
    assert_allclose(table.estimate, test.effect + (2 * ROWS.x + ROWS.w).mean())
    assert_allclose(table.se, test.sd)
    assert_allclose(fit.average("arm").pairs(ratios=True).estimate, table.estimate.iloc[0] / table.estimate.iloc[1])
    slope = fit.average_slopes("x", at={"arm": "control"}).table.estimate
    assert_allclose(slope, 2 + 2 * ROWS.x.mean() * fit.fe_params.iloc[2])


def test_random_slopes_offsets_and_a_zero_part_with_columns_of_their_own():
    data = study().assign(exposure=lambda rows: np.log(rows.w), late=lambda rows: rows.visit > 5)
    fit = smc.mixedglm("count ~ arm + (x || id)", data, "poisson", hurdle="~ late", offset="exposure").fit(nagq=1)

    def predicted(**values):
        return fit.predict(data.dropna().assign(**values), random="average").mean()

    assert_allclose(fit.average("late").table.estimate, [predicted(late=False), predicted(late=True)], rtol=1e-8)
    slope = (predicted(x=ROWS.x + 1e-4) - predicted(x=ROWS.x - 1e-4)) / 2e-4
    assert_allclose(fit.average_slopes("x").table.estimate, slope, rtol=1e-5)


def test_a_random_term_of_the_mean_counts_with_its_errors(monkeypatch):
    monkeypatch.setattr(GroupedTerm, "in_population_mean", property(lambda term: term.grouping.name == "one"))
    formula = "count ~ arm + (1 | id) + diag(0 + x + I(x^2) | one, hom = TRUE)"
    fit = smc.mixedglm(formula, ROWS.assign(one=1), "poisson").fit(nagq=1)
    expected = fit.get_prediction(pd.DataFrame({"arm": ARMS, "x": 2.0}), random="average")
    table = fit.average("arm", at={"x": 2.0}).table
    assert_allclose(table.estimate, expected.predicted_mean, rtol=1e-8)
    assert_allclose(table.se, expected.se_mean, rtol=1e-5)
    assert_allclose(fit.average().table.estimate, fit.predict(random="average").mean(), rtol=1e-8)


def test_a_variance_of_zero_leaves_the_plain_probabilities():
    data = pd.DataFrame({"id": np.arange(12).repeat(8), "arm": np.tile(np.repeat(ARMS, 4), 12)})
    with pytest.warns(smc.SingularFitWarning):
        fit = smc.mixedglm("y ~ arm + (1 | id)", data.assign(y=[1, 0, 0, 0, 1, 1, 0, 0] * 12), "binomial").fit(nagq=1)
    assert_allclose(fit.average("arm").table.estimate, [0.25, 0.5], rtol=1e-6)


def test_a_mean_that_needs_an_empty_cell_is_nan():
    data = study().assign(late=lambda rows: rows.visit > 5).query("arm == 'control' or late")
    with pytest.warns(smc.IdentifiabilityWarning):
        fit = smc.mixedglm("answer ~ arm * late + (1 | id)", data, "binomial").fit(nagq=1)
    with pytest.warns(smc.IdentifiabilityWarning, match="1 of 2") as caught:
        table = fit.average("arm").table
    assert len(caught) == 1
    assert table.notna().estimate.tolist() == [True, False]


@pytest.mark.parametrize("kind", ["linear", "binomial"])
def test_the_pooled_means_of_equal_fits_are_their_own(kind):
    fit = fit_of(kind)
    own, pooled = (one.average("arm", "x", at={"x": [0, 1]}) for one in (fit, smc.pool([fit, fit])))
    columns = ["estimate", "se"]
    assert_allclose(pooled.table[columns], own.table[columns])
    assert_allclose(pooled.pairs(ratios=True)[columns], own.pairs(ratios=True)[columns])


def test_means_against_a_value_and_within_a_margin():
    slopes = fit_of("linear").emtrends("x")
    estimate, se, df = slopes.table.iloc[0, :3]
    assert_allclose(slopes.test().p, fit_of("linear").coef_table().p["x"], rtol=1e-5)
    assert_allclose(slopes.test(0.2, "greater").p, stats.t.sf((estimate - 0.2) / se, df))
    assert_allclose(slopes.test(0.5, "greater", within=0.3).p, slopes.test(0.2, "greater").p)
    equivalence = slopes.test(0.4, within=0.15).iloc[0]
    assert_allclose(equivalence.p, max(slopes.test(0.25, "greater").p.item(), slopes.test(0.55, "less").p.item()))
    assert_allclose([equivalence.lower, equivalence.upper], stats.t.interval(0.9, df, estimate, se))


def test_a_null_is_in_the_units_of_the_table():
    logits = fit_of("binomial").emmeans("arm")
    chances = logits.back_transform()
    assert_allclose(chances.test(0.3).p, logits.test(special.logit(0.3)).p)
    assert_allclose(chances.test().p, chances.test(0.5).p)
    sides = [logits.test(special.logit(0.3), "greater").p, logits.test(special.logit(0.7), "less").p]
    assert_allclose(chances.test(0.5, within=0.2).p, np.max(sides, axis=0))
    population = fit_of("binomial").average("arm")
    assert_allclose(population.test(population.table.lower.iloc[0]).p.iloc[0], 0.05)


def test_equivalence_of_a_ratio():
    means = fit_of("gamma").emmeans("arm")
    assert_allclose(means.pairs(ratios=True, within=3).p, means.pairs(within=np.log(3)).p)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.average("id"), "average over id"),
        (lambda fit: fit.average("trials"), "not a column in the fixed part"),
        (lambda fit: fit.emmeans("arm", random=True), "random must be"),
        (lambda fit: fit.average_slopes("arm"), "not a covariate"),
        (lambda fit: fit.average_slopes("x", "arm").pairs(ratios=True), "Ratios are for means"),
        (lambda fit: fit.average("arm").test(-1), "cannot reach -1"),
        (lambda fit: fit.average("arm").pairs(within=-1), "within must be"),
        (lambda fit: fit.average("arm").pairs(ratios=True, within=0.8), "within must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(smc.CrossedError, match=message):
        call(fit_of("binomial"))
