"""The argument `contrasts`, and `hypotheses`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from sm_crossed.design.coding.contrasts import hypotheses
from tests.design.test_coding import STORED, assert_as_in_r
from tests.helpers import fit

SLOPE = {"t3 - t0": {"t3": 1, "t0": -1}, "middle - ends": {"t1": 0.5, "t2": 0.5, "t0": -0.5, "t3": -0.5}}


@pytest.mark.parametrize("name", STORED["named"])
def test_named_contrasts_are_rs_in_fixed_and_random_terms(data, name):
    found = fit("y ~ time * b + diag(b | subject)", data, contrasts=name)
    assert_as_in_r(found, STORED["named"][name])
    assert list(found.anova().index) == ["time", "b", "time:b"]


@pytest.mark.parametrize("name", ["treatment", "sum", "deviation", "helmert", "sdif"])
def test_a_label_is_the_comparison_that_its_coefficient_estimates(data, name):
    found = fit("y ~ time + (1 | subject)", data, contrasts={"time": name})
    levels = ["t0", "t1", "t2", "t3"]
    means = dict(zip(levels, found.predict({"time": levels}), strict=True))
    means["mean"] = np.mean(list(means.values())) if name == "sum" else lambda *values: np.mean(values)
    for label, estimate in found.fe_params[1:].items():
        assert eval(label.removeprefix("time[").removesuffix("]"), means) == pytest.approx(estimate)


@pytest.mark.parametrize("comparisons", [SLOPE, {"t2 - t1": {"t2": 1, "t1": -1}}])
def test_each_hypothesis_is_a_coefficient(data, comparisons):
    found = fit("y ~ time + (1 | subject)", data, contrasts={"time": hypotheses(comparisons)})
    plain = fit("y ~ time + (1 | subject)", data)
    assert_allclose(found.fittedvalues, plain.fittedvalues, rtol=1e-6)
    for label, weights in comparisons.items():
        expected = plain.predict({"time": list(weights)}) @ list(weights.values())
        assert found.fe_params[f"time[{label}]"] == pytest.approx(expected, rel=1e-5)


def test_a_frame_is_matched_by_its_labels_and_copied(data):
    data["dose"] = data.a.map({"p": 0, "q": 5, "r": 10})
    frame = pd.DataFrame({"top": [1.0, 0, 0], "middle": [0.0, 0, 1]}, index=["10", "0", "5"])
    found = fit("y ~ factor(dose) + (1 | subject)", data, contrasts={"dose": frame, "time": "sum"})
    frame.iloc[:] = 7.0
    assert list(found.fe_params.index[1:]) == ["factor(dose)[top]", "factor(dose)[middle]"]
    assert_allclose(found.fe_params, fit("y ~ a + (1 | subject)", data).fe_params.iloc[[0, 2, 1]])
    assert {"time[t0 - mean]", "factor(dose)[top]"} < set(found.update(". ~ . + time").fe_params.index)


def test_a_coding_in_the_formula_comes_first(data):
    model = smc.mixedlm("y ~ C(b, Treatment) + I(x > 2) + (1 | subject)", data, contrasts="deviation")
    assert model.exog_names[1:] == ["C(b, Treatment)[T.yes]", "I(x > 2)[True - False]"]


@pytest.mark.parametrize(
    "contrasts, message",
    [
        ("effect", "Choose from"),
        (["sum"], "a name such as"),
        ({"A": "sum"}, "neither a factor"),
        ({"x": "sum"}, r"factor\(x\)"),
        ({"a": pd.DataFrame({"c": [1, -1]}, ["p", "q"])}, "no row for 'r'"),
        ({"a": pd.DataFrame({"c": [1, -1, 0, 0]}, list("pqrs"))}, "not levels"),
        ({"a": pd.DataFrame({"c": [1, -1, 0]}, list("pqr")).T}, "transpose"),
        ({"a": pd.DataFrame({"c": [1, -1, None]}, list("pqr"))}, "finite"),
        ({"a": hypotheses({"c": {"p": 1, "Q": -1}})}, "not levels"),
    ],
)
def test_contrasts_that_cannot_be_meant_are_refused(data, contrasts, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm("y ~ a + x + (1 | subject)", data, contrasts=contrasts)


@pytest.mark.parametrize(
    "comparisons, message",
    [
        ({"h": {"a": 1, "b": -0.33, "c": -0.66}}, "sum to 0.01"),
        ({"h": {"a": 1, "b": -1}, "again": {"a": -2, "b": 2}}, "'again' is empty, or follows"),
        ({"h": [1, -1]}, "weights for each label"),
        ({"h": {"a": "one", "b": -1}}, "finite numbers"),
    ],
)
def test_hypotheses_must_be_separate_comparisons(comparisons, message):
    with pytest.raises(smc.CrossedError, match=message):
        hypotheses(comparisons)
