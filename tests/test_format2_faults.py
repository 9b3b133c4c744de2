"""Files of format 2 keep their numbers, and warn where those came from a fault."""

import json
import pickle
import pickletools
import zipfile

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.data import FIXTURES
from tests.fixtures.format2_faults import CASES, SCALE, outputs, series
from tests.test_earlier_files import opened, stored

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
CAUSES = {
    "alphabetical": "alphabetical order",
    "even_step": "negative correlation",
    "mmrm": "mmrm",
    "lag_groups": "depends on other rows",
    "lag_subset": "depends on other rows",
}


def old(name, form="rows"):
    return opened(stored(f"{name}/{form}.pickle", "format2_faults.zip"))


@pytest.mark.parametrize("form", ["rows", "bare"])
@pytest.mark.parametrize("name", CASES)
def test_the_numbers_stay_and_a_fault_is_named_each_time(name, form):
    fit, messages = old(name, form)
    expected = json.loads(stored(f"{name}/outputs.json", "format2_faults.zip"))
    for output, values in outputs(fit).items():
        assert_allclose(values, expected[output], rtol=1e-10)
    # Without its rows, a file cannot show that none were left out.
    cause = "If there were such rows" if (name, form) == ("lag_whole", "bare") else CAUSES.get(name)
    assert [cause in message for message in messages] == ([True] if cause else [])
    assert opened(pickle.dumps(fit))[1] == messages


@pytest.mark.parametrize("name", ["even_step", "odd_step", "toeplitz", "lag_groups", "lag_whole", "declared"])
def test_update_gives_todays_fit_which_saves_without_a_warning(name):
    updated = old(name)[0].update()
    assert_allclose(updated.params, CASES[name](series()).params, rtol=1e-6)
    assert not opened(pickle.dumps(updated))[1]
    updated.remove_data()
    assert not opened(pickle.dumps(updated))[1]


@pytest.mark.parametrize(("name", "advice"), [("alphabetical", "lowest"), ("mmrm", "0 \\+"), ("lag_subset", "whole")])
def test_update_never_repeats_a_fault(name, advice):
    with pytest.raises(smc.CrossedError, match=advice):
        old(name)[0].update()


def test_an_alphabetical_fit_is_mended_by_declared_data():
    data = series().assign(rating=lambda data: pd.Categorical(data.rating, SCALE))
    assert old("alphabetical")[0].update(data=data).llf == pytest.approx(old("declared")[0].llf)


def our_names(content):
    texts = {text for _, text, _ in pickletools.genops(content) if isinstance(text, str)}
    return {text for text in texts if text.startswith(("sm_crossed.", "restore_"))}


@pytest.mark.parametrize("archive", ["format2.zip", "format2_faults.zip"])
def test_earlier_files_name_no_module_that_may_move(archive):
    with zipfile.ZipFile(FIXTURES / archive) as files:
        for name in (name for name in files.namelist() if name.endswith(".pickle")):
            assert our_names(files.read(name)) == {"sm_crossed.saving", "restore_results"}


def test_one_of_our_functions_in_a_formula_is_saved_by_its_public_name():
    names = {"hypotheses": smc.hypotheses, "wanted": {"b": {"b": 1, "a": -1}, "c": {"c": 1, "a": -1}}}
    fit = smc.mixedlm("y ~ C(visit, hypotheses(wanted)) + (1 | id)", series(), eval_env=names).fit()
    content = pickle.dumps(fit)
    assert our_names(content) == {"sm_crossed.saving", "restore_results"}
    assert_allclose(pickle.loads(content).predict(series()), fit.predict(series()))
