"""Leverages, prediction errors of effects and reliabilities, against the dense equations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import block_diag

import sm_crossed as smc
from tests.helpers import fit


@pytest.fixture
def henderson(data):
    """A fit, its columns [X Z], and the inverse of the mixed model equations."""
    found = fit("y ~ x + (x | subject) + (1 | item)", data, weights="w")
    subjects, items = (pd.get_dummies(data[name]).to_numpy(float) for name in ("subject", "item"))
    fixed = found.model.exog
    columns = np.hstack([fixed, (subjects[:, :, None] * fixed[:, None]).reshape(len(data), -1), items])
    covariance = found.cov_re.to_numpy()
    precisions = [np.linalg.inv(covariance[:2, :2])] * subjects.shape[1]
    prior = block_diag(np.zeros((2, 2)), *precisions, np.eye(items.shape[1]) / covariance[2, 2])
    weights = data.w.to_numpy() / found.scale
    return found, columns, weights, np.linalg.inv(columns.T * weights @ columns + prior)


def test_row_influence_is_that_of_the_hat_matrix(henderson):
    found, columns, weights, inverse = henderson
    leverage = weights * np.vecdot(columns @ inverse, columns)
    studentised = found.resid * np.sqrt(weights / (1 - leverage))
    table = found.influence(group=False)
    assert_allclose(table.leverage, leverage)
    assert_allclose(table.student_resid, studentised)
    assert_allclose(table.cooks_d, studentised**2 * leverage / (1 - leverage) / 2)


def test_prediction_errors_of_effects_allow_for_the_fixed_effects(henderson):
    found, _, _, inverse = henderson
    by_subject = found.ranef_cov("subject")
    assert by_subject.index.names == ["subject", "term"]
    assert_allclose(by_subject, inverse[2:42, 2:42], atol=1e-10)
    assert_allclose(found.ranef_cov("item"), inverse[42:, 42:], atol=1e-10)


def test_reliability_of_a_mean_is_shrout_and_fleiss():
    """Their 1979 example has ICC(2,1) = .29, ICC(2,4) = .62, ICC(1,1) = .17 and ICC(1,4) = .44."""
    scores = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]
    ratings = pd.DataFrame({"y": np.ravel(scores), "target": np.arange(24) // 4, "rater": np.arange(24) % 4})
    two_way = fit("y ~ (1 | target) + (1 | rater)", ratings)
    one_way = fit("y ~ (1 | target)", ratings)
    found = [two_way.icc(), two_way.icc(average={"rater": 4}), one_way.icc(), one_way.icc(average=4)]
    assert [shares["target"] for shares in found] == pytest.approx([0.29, 0.62, 0.17, 0.44], abs=0.005)
    with pytest.raises(smc.CrossedError, match="'judge' is not a grouping factor"):
        two_way.icc(average={"judge": 4})


def test_averaging_over_a_factor_averages_over_its_interactions(data):
    found = fit("y ~ (1 | subject) + (1 | item) + (1 | subject:time)", data)
    subject, item, occasion, residual = found.varcorr().vcov
    expected = subject / (subject + item / 5 + occasion / 2 + residual / 10)
    assert found.icc(average={"item": 5, "time": 2})["subject"] == pytest.approx(expected)


def counts(seed, extra=0.0, zeros=0.0):
    rng = np.random.default_rng(seed)
    group = np.arange(400) // 8
    mean = np.exp(0.6 + rng.normal(0, 0.6, 50)[group] + rng.normal(0, extra, 400))
    y = rng.poisson(mean) * (rng.random(400) >= zeros)
    return smc.mixedglm("y ~ (1 | g)", {"y": y, "g": group}, "poisson").fit(nagq=1).overdispersion()


def test_overdispersion_is_calibrated_and_finds_what_is_there():
    tables = [counts(seed) for seed in range(40)]
    for row in ("dispersion", "zeros"):
        assert np.mean([table.ratio[row] for table in tables]) == pytest.approx(1, abs=0.04)
        assert stats.binomtest(sum(table.p[row] < 0.05 for table in tables), 40, 0.05, "greater").pvalue > 0.01
    assert counts(0, extra=0.6).p.dispersion < 1e-4
    assert counts(0, zeros=0.3).p.zeros < 1e-3


def test_replicates_divide_only_the_residual_variance(data):
    found = fit("y ~ (1 | subject) + (1 | item)", data)
    subject, item, residual = found.varcorr().vcov
    expected = subject / (subject + item / 5 + residual / 15)
    assert found.icc(average={"item": 5, "Residual": 3})["subject"] == pytest.approx(expected)
    with pytest.raises(smc.CrossedError, match="average=4"):
        fit("y ~ (1 | subject)", data).icc(average={"subject": 4})


def test_a_new_levels_group_mean_is_that_of_both_tables(data):
    data = data.assign(level=data.groupby("subject").x.transform("mean"))
    is_new = data.subject == data.subject.iloc[0]
    given = data[is_new].iloc[:-1]
    wanted = data[is_new].iloc[-1:]
    within = fit("y ~ center(x, by = subject) + ave(x, subject) + (center(x, by = subject) | subject)", data[~is_new])
    by_hand = fit("y ~ I(x - level) + level + (I(x - level) | subject)", data[~is_new])
    with pytest.warns(smc.DataWarning, match="rows at hand"):
        found = within.predict(wanted, given=given)
    assert_allclose(found, by_hand.predict(wanted, given=given), rtol=1e-6)


def test_a_fit_with_an_infinite_effect_has_no_r2(data):
    data = data.assign(high=(data.y > 12) & (data.a != "p"))
    with pytest.warns(smc.CrossedWarning):
        found = smc.mixedglm("high ~ a + (1 | subject)", data, "binomial").fit(nagq=1)
    with pytest.raises(smc.CrossedError, match="no finite estimate"):
        found.r2_nakagawa()
    assert "R² marginal" not in smc.table(found).frame.index
