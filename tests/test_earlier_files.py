"""Files that earlier releases saved must open with the numbers that those releases gave."""

import io
import json
import pickle
import re
import warnings
import zipfile

import numpy as np
import patsy
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.data import FIXTURES
from tests.fixtures import format2
from tests.fixtures.format1_cases import CASES, fitted, new_rows, outputs
from tests.saved_kinds import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.CrossedWarning")
# The rest are computed again, from derivatives or from other fits.
EXACT = {"llf": 0, "params": 1e-14, "aic": 1e-14, "new": 1e-10}


def stored(name, archive="format1.zip"):
    with zipfile.ZipFile(FIXTURES / archive) as files:
        return files.read(name)


def opened(content):
    """The fit, and the warnings that it opens with."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        return smc.load(io.BytesIO(content)), [str(warning.message) for warning in caught]


def assert_outputs(found, expected):
    assert found.pop("names") == expected["names"]
    for method, values in found.items():
        if expected[method] is not None:
            assert values is not None, method
            rtol = EXACT.get(method, 1e-5)
            assert_allclose(values, expected[method], rtol=rtol, atol=rtol / 100, err_msg=method)


@pytest.mark.parametrize("form", ["rows", "bare"])
@pytest.mark.parametrize("name", CASES)
def test_a_fit_of_format_1_keeps_its_numbers_and_names_any_fault(name, form):
    case = CASES[name]
    expected = json.loads(stored(f"{name}/{form}.json"))
    fit, messages = opened(stored(f"{name}/{form}.pickle"))
    if case.cause and (form == "rows" or case.shows_bare):
        assert len(messages) == 1
        assert re.search(case.cause, messages[0])
    else:
        assert not messages
    assert_outputs(outputs(fit, name, form == "rows"), expected)
    assert "Random effects" in str(fit.summary())

    again, repeated = opened(pickle.dumps(fit))
    assert repeated == messages
    assert_same_predictions(again, name, expected)
    if form == "rows":
        again.remove_data()
        assert_same_predictions(opened(pickle.dumps(again))[0], name, expected)


def assert_same_predictions(fit, name, expected):
    assert fit.llf == expected["llf"]
    if expected["new"] is not None:
        assert_allclose(fit.predict(new_rows(name)), expected["new"], rtol=1e-10)


@pytest.mark.parametrize("name", ["double bars", "short matrix", "pmax", "gaps in a lag", "ar1 gap", "stray id"])
def test_update_gives_todays_meanings(name):
    fit, _ = opened(stored(f"{name}/rows.pickle"))
    today = fitted(name)
    assert abs(fit.llf - today.llf) > 0.01
    for updated in (fit.update(), fit.update(". ~ .")):
        assert updated.llf == pytest.approx(today.llf, abs=1e-6)
        assert not opened(pickle.dumps(updated))[1]


@pytest.mark.parametrize("name", ["double bars", "lists", "date labels", "long ids"])
def test_a_fit_with_earlier_meanings_has_every_method(name):
    fit, _ = opened(stored(f"{name}/rows.pickle"))
    assert len(fit.anova()) == len(fit.wald_test_terms().table) - 1
    assert len(fit.ranova()) > 0
    assert len(fit.ranef()) > 0
    assert fit.simulate(2, seed=1).shape == (fit.nobs, 2)
    assert fit.get_prediction(random=True).summary_frame().notna().all(axis=None)


def test_a_date_in_a_fit_of_format_1_warns_of_its_unit():
    fit, _ = opened(stored("dates/bare.pickle"))
    with pytest.warns(smc.DataWarning, match="unit"):
        fit.predict(new_rows("dates"))


def test_a_model_of_format_1_keeps_its_columns():
    model, messages = opened(stored("double bars/model.pickle"))
    assert "reference level" in messages[0]
    assert model.fit().llf == pytest.approx(json.loads(stored("double bars/rows.json"))["llf"], abs=1e-6)


def test_a_formula_for_patsy_keeps_what_format_1_learned():
    fit, _ = opened(stored("learned/bare.pickle"))
    new = new_rows("learned")
    columns = patsy.dmatrix(fit.model.formula.partition("~")[2], new, patsy.EvalEnvironment([{"np": np}]))
    assert_allclose(columns @ fit.fe_params.to_numpy(), json.loads(stored("learned/bare.json"))["new"])


@pytest.mark.parametrize("form", ["rows", "bare"])
@pytest.mark.parametrize("name", MODELS)
def test_a_fit_of_format_2_keeps_its_numbers(name, form):
    fit, messages = opened(stored(f"{name}/{form}.pickle", "format2.zip"))
    assert not messages
    assert_outputs(format2.outputs(fit, name), json.loads(stored(f"{name}/outputs.json", "format2.zip")))
