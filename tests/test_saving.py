import copy
import io
import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.regression.mixed_linear_model import MixedLMParams

import sm_crossed as smc
from tests.data import FIXTURES, load
from tests.helpers import fit

RICH = "log(y) ~ C(a, Sum) * scale(x) + bs(base, df=4) + I(w - mean(w)) + poly(w, 2)[:, 1]"
RICH += " + offset(x / 99) + (x | subject) + (1 | item:b)"
MODELS = {
    "rich": lambda d: fit(RICH, d, weights=d.w, subset=d.base > -2),
    "structured": lambda d: fit("y ~ x + ar1(0 + time | subject)", d, reml=False),
    "stock": lambda d: fit(
        "y ~ x", d, groups=d.subject, re_formula="1", vc_formula={"when": "0 + C(time)", "c": "C(b)"}
    ),
    "free": lambda d: smc.mixedlm("y ~ x", d, "x", groups="subject").fit(
        free=MixedLMParams.from_components(np.ones(2), np.eye(2)), ddf="kenward-roger"
    ),
}


def reopened(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def awkward(data):
    data.loc[3, "x"] = np.nan
    index = pd.MultiIndex.from_arrays([pd.date_range("2020", periods=260, tz="UTC"), data.a.astype("category")])
    return data.astype({"item": "category"}).set_axis(index)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_fit_is_whole(awkward, name, tmp_path):
    original = MODELS[name](awkward)
    original.save(tmp_path / "fit.pickle")
    for other in (smc.load(tmp_path / "fit.pickle"), copy.deepcopy(original)):
        assert (other.llf, other.ddf, str(other.summary())) == (original.llf, original.ddf, str(original.summary()))
        pd.testing.assert_series_equal(other.params, original.params, check_exact=True)
        pd.testing.assert_series_equal(other.fittedvalues, original.fittedvalues)
        for method in ("ranef", "anova", "ranova", "conf_int"):
            pd.testing.assert_frame_equal(getattr(other, method)(), getattr(original, method)(), atol=1e-6)
    assert reopened(original.model).exog.tolist() == original.model.exog.tolist()


@pytest.mark.parametrize("name", MODELS)
def test_without_its_rows_a_fit_still_predicts_and_prints(awkward, name):
    original, stripped = MODELS[name](awkward), MODELS[name](awkward)
    model, new = stripped.model, awkward.iloc[10:13]
    stripped.remove_data()
    assert model.endog is not None
    assert awkward.y.iloc[10].tobytes() in pickle.dumps(original)
    assert awkward.y.iloc[10].tobytes() not in pickle.dumps(stripped)
    for other in (stripped, reopened(stripped)):
        assert other.model.endog is None
        assert str(other.summary()) == str(original.summary())
        assert_allclose(other.conf_int(), original.conf_int())
        assert_allclose(other.t_test("Intercept = 1").pvalue, original.t_test("Intercept = 1").pvalue)
        assert_allclose(other.predict(new, random=name != "stock"), original.predict(new, random=name != "stock"))
        with pytest.raises(smc.CrossedError, match="remove_data"):
            other.drop1()


@pytest.mark.parametrize("remove_data", [False, True])
def test_the_record_is_plain_data(data, remove_data):
    file = io.BytesIO()
    MODELS["rich"](data).save(file, remove_data)
    texts = [text for _, text, _ in pickletools.genops(file.getvalue()) if isinstance(text, str) and len(text) < 60]
    modules = {
        text for text in texts if text.partition(".")[0] in ("sm_crossed", "pandas", "patsy", "scipy", "formulaic")
    }
    assert modules == {"sm_crossed.saving"}


def test_a_callers_function_is_found_again_in_a_new_process(tmp_path):
    start = "import sm_crossed as smc; data = smc.datasets.reading_times()\n"
    script = f"""{start}
def speed(rt): return 1000 / rt
fit = smc.mixedlm("speed(rawRT) ~ so + (1 | subject)", data).fit()
"""
    loading = f"""{start}
for definition in ("", "def speed(rt): return 2000 / rt", "def speed(rt): return 1000 / rt"):
    exec(definition)
    try: print(smc.load("fit.pickle").update(". ~ . - so").nobs)
    except smc.CrossedError as error: print(error)
"""
    for code in (script + "fit.save('fit.pickle')", loading):
        output = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    gone, changed, found = output.stdout.splitlines()
    assert "'speed', from __main__, which cannot be found" in gone
    assert "must have changed its meaning since: ['speed']" in changed
    assert found == "672"


@pytest.mark.parametrize("name", ["format1", "format1_without_rows"])
def test_files_from_earlier_releases_open(name):
    """Each holds MODELS["rich"] of the unbalanced data, as the release that introduced its format saved it."""
    data = load("unbalanced")
    saved, fresh = smc.load(FIXTURES / f"{name}.pickle"), MODELS["rich"](data)
    assert_allclose(saved.coef_table(), fresh.coef_table(), rtol=1e-4, atol=1e-6)
    assert_allclose(saved.predict(data[:5], random=True), fresh.predict(data[:5], random=True), rtol=1e-6)
    assert "Random effects" in str(saved.summary())


def test_a_later_format_is_refused(data):
    restore, (record,) = fit("y ~ (1 | item)", data)._results.__reduce__()
    with pytest.raises(smc.CrossedError, match="later release"):
        restore({**record, "format": record["format"] + 1})
