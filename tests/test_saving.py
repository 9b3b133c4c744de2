import copy
import datetime
import io
import json
import pickle
import pickletools
import subprocess
import sys
from collections import defaultdict
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

import sm_crossed as smc
from sm_crossed.design.expressions import functions, numeric
from sm_crossed.saving.fields import PACKAGE_KINDS
from sm_crossed.saving.plain import Reader, Writer
from tests.data import FIXTURES
from tests.helpers import fit
from tests.kinds import study
from tests.saved_kinds import MODELS, awkward_study

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")


@cache
def fitted(name):
    return MODELS[name](awkward_study())


def reopened(value):
    return pickle.loads(pickle.dumps(value))


def stripped(results):
    twin = copy.deepcopy(results)
    twin.remove_data()
    return twin


def modules_in(content):
    texts = [text for _, text, _ in pickletools.genops(content) if isinstance(text, str) and len(text) < 60]
    return {
        text for text in texts if text.partition(".")[0] in ("sm_crossed", "pandas", "scipy", "statsmodels", "pytz")
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_fit_is_whole(name):
    original = fitted(name)
    content = pickle.dumps(original)
    assert modules_in(content) == {"sm_crossed.saving"}
    other = pickle.loads(content)
    assert type(other.model) is type(original.model)
    assert (other.llf, other.ddf, str(other.summary())) == (original.llf, original.ddf, str(original.summary()))
    assert_array_equal(other.params, original.params)
    assert_allclose(other.bse, original.bse, rtol=1e-5)
    assert_frame_equal(pd.DataFrame(other.fittedvalues), pd.DataFrame(original.fittedvalues))
    if name != "arrays":
        assert_frame_equal(other.anova(), original.anova(), atol=1e-6)
    if name in ("rich", "coded", "stock", "free", "robust", "related", "residual_by", "binomial"):
        assert_allclose(other.update(". ~ . - arm").llf, original.update(". ~ . - arm").llf, atol=1e-6)
    assert_array_equal(reopened(other.model).exog, original.model.exog)


@pytest.mark.parametrize("name", MODELS)
def test_without_its_rows_a_fit_still_predicts_and_prints(name):
    original = fitted(name)
    data = awkward_study()
    new = original.model.exog[:3] if name == "arrays" else data.iloc[10:13]
    random = name not in ("stock", "arrays") and "residual" not in name
    content = pickle.dumps(stripped(original))
    assert original.model.endog is not None
    assert modules_in(content) == {"sm_crossed.saving"}
    assert not any(value.tobytes() in content for value in data[["y", "x", "when"]].dropna().to_numpy().flat)
    other = reopened(pickle.loads(content))
    assert other.model.endog is None
    assert str(other.summary()) == str(original.summary())
    assert_array_equal(other.conf_int(), original.conf_int())
    assert_array_equal(other.wald_test_terms().table, original.wald_test_terms().table)
    assert_array_equal(other.predict(new, random=random), original.predict(new, random=random))
    if name != "stock":  # One of its components is tied to the fitted rows.
        assert_frame_equal(*(one.get_prediction(new, weights=2).summary_frame() for one in (other, original)))
    assert_frame_equal(other.confint(method="wald"), original.confint(method="wald"))
    assert_frame_equal(smc.table(other).frame[:3], smc.table(original).frame[:3])
    assert reopened(other.model).k_fe == original.k_fe
    with pytest.raises(smc.CrossedError, match="remove_data"):
        other.ranova() if other._fit.recipe.random_terms else other.emmeans("arm")


def test_each_kind_keeps_its_own_members_without_rows():
    def both(name):
        return reopened(stripped(fitted(name))), fitted(name)

    other, original = both("inflated")
    assert other.nagq == original.nagq
    assert_frame_equal(other.coef_table(part="zero_inflation"), original.coef_table(part="zero_inflation"))
    other, original = both("ordinal")
    assert_frame_equal(other.predict(study()[5:9], which="prob"), original.predict(study()[5:9], which="prob"))
    other, original = both("residual_by")
    assert_frame_equal(other.residual_cov(), original.residual_cov())
    assert_frame_equal(other.residual_cov("treated"), original.residual_cov("treated"))
    new = awkward_study()[5:9]
    assert_series_equal(other.predict(new.assign(id="new"), random=True), original.predict(new))
    with pytest.raises(smc.CrossedError, match="remove_data"):
        other.predict(new, random=True)
    other, original = both("free")
    assert_frame_equal(other.coef_table(ddf="satterthwaite"), original.coef_table(ddf="satterthwaite"))


@pytest.mark.parametrize("name", ["rich", "inflated", "residual_by", "robust"])
def test_without_rows_every_member_works_or_says_why(name):
    other = stripped(fitted(name))
    for member in (member for member in dir(other) if member[0] != "_" and not member.startswith("plot")):
        try:
            value = getattr(other, member)
            if callable(value):
                value()
        except (smc.CrossedError, NotImplementedError):
            pass
        except TypeError as error:
            assert "required" in str(error), member


def test_the_records_keep_the_names_that_files_know_them_by():
    """A record is saved under its fields' own names, so renaming one would stop earlier files from opening."""
    kinds = {kind.name: kind for kind in PACKAGE_KINDS}
    for name, fields in json.loads((FIXTURES / "saved_fields.json").read_text()).items():
        assert set(fields.split()) <= set(kinds[name].fields), name


ZONED = pd.date_range("2020-10-24", periods=3, tz="Europe/Berlin", name="day")
# pandas 2 would carry the frequency into other zones, where a day of 25 hours does not fit it.
UNEVEN = pd.DatetimeIndex(ZONED, freq=None)


@pytest.mark.parametrize(
    "index",
    [
        ZONED,
        UNEVEN.tz_convert("dateutil/America/New_York"),
        UNEVEN.tz_convert(datetime.timezone(datetime.timedelta(hours=5.5))),
        ZONED.tz_localize(None).to_period("D"),
        UNEVEN - UNEVEN[0],
        pd.interval_range(0, 3),
        pd.CategoricalIndex(pd.cut([1, 5, np.nan], [0, 2, 6])),
        pd.Index([2**63 + 1, 2, 3], dtype="uint64"),
        pd.Index([10**20, None, 3], dtype=object),
        pd.Index([1, None, 3], dtype="Int64"),
        pd.Index([True, None, False], dtype="boolean"),
        pd.Index(["a", None, "c"], dtype="string"),
        pd.Index(["a", "b", "c"]),
        pd.Index([Decimal("1.5"), (1, 2), ZONED[0]], tupleize_cols=False),
        pd.MultiIndex.from_arrays([ZONED, ["a", None, "a"]]),
        pd.Index(np.arange(-128, 129) * 256),
    ],
    ids=lambda index: str(index.dtype),
)
def test_pandas_objects_become_plain_data(index):
    frame = pd.DataFrame({"a": index.to_flat_index().array, 2: 0.5}, index)
    content = pickle.dumps(Writer()(frame))
    assert not modules_in(content)
    again = Reader()(pickle.loads(content))
    if "tzfile" in str(index.dtype):  # It comes back as pandas' own zone of that name.
        assert str(again.index.tz) == "America/New_York"
        assert_array_equal(again.index.tz_convert(None), index.tz_convert(None))
    else:
        assert_frame_equal(again, frame)


def test_the_callers_constants_are_saved():
    names = {
        "order": pd.Index(["treated", "control"]),
        "bins": pd.IntervalIndex.from_breaks([0, 1, 3]),
        "halves": patsy.ContrastMatrix(np.array([[-0.5], [0.5]]), ["[half]"]),
    }
    data = study()
    original = fit("y ~ C(arm, halves, levels=order) + pd.cut(w, bins) + (1 | id)", data, eval_env=names)
    for other in (reopened(original), reopened(stripped(original))):
        assert_series_equal(other.predict(data), original.predict(data))
    assert reopened(original).update(data=data[:200]).llf == pytest.approx(original.update(data=data[:200]).llf)


def test_unusual_columns_and_constants_are_saved():
    data = study().assign(tags=[["a"] * (number % 4) for number in range(270)])
    names = {"scores": defaultdict(float, treated=1.0)}
    arguments = {"eval_env": names, "contrasts": {"answer": "sum"}}
    original = fit("y ~ arm.map(scores) + tags.apply(len) + (1 | id)", data, **arguments)
    assert_series_equal(reopened(stripped(original)).predict(data), original.predict(data))
    assert (
        reopened(original).update(". ~ . + answer").model.exog_names
        == original.update(". ~ . + answer").model.exog_names
    )


def test_the_callers_rows_leave_with_the_data():
    scores = np.random.default_rng(1).normal(size=(270, 2))
    data = study().assign(name=[f"patient {number}" + "x" * (number % 3) for number in range(270)])
    original = fit("y ~ scores + name.str.len() + log(w) + (1 | id)", data, eval_env={"scores": scores})
    assert scores[9, 0].tobytes() in pickle.dumps(original)
    content = pickle.dumps(stripped(original))
    assert b"patient" not in content
    assert not any(value.tobytes() in content for value in [*scores.flat, *data.w.to_numpy()])


@pytest.mark.parametrize("with_rows", [True, False])
def test_a_callers_function_is_found_again_and_checked(with_rows):
    def speed(time):
        return 1000 / time

    data = study()
    original = smc.mixedlm("y ~ speed(time) + (1 | id)", data).fit()
    content = pickle.dumps(original if with_rows else stripped(original))
    assert_series_equal(pickle.loads(content).predict(data), original.predict(data))

    def load_with_another():
        def speed(time):
            return 1001 / time

        return pickle.loads(content), speed

    with pytest.raises(smc.CrossedError, match=r"must have changed its meaning since: \['speed'\]"):
        load_with_another()
    with pytest.raises(smc.FormulaError, match=r"'speed', from tests.test_saving, which cannot be found"):
        (lambda: pickle.loads(content))()


@pytest.mark.slow
def test_a_scripts_function_is_found_in_a_new_process(tmp_path):
    def speed(time):
        return 1000 / time

    speed.__module__ = "__main__"
    original = smc.mixedlm("y ~ speed(time) + (1 | id)", study()).fit()
    original.save(tmp_path / "fit.pickle")
    script = """
import pandas, sys
def speed(time): return 1000 / time
print(pandas.read_pickle("fit.pickle").llf)
assert not any("format1" in name for name in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(output.stdout) == original.llf


def test_a_later_change_of_meaning_leaves_the_fit_whole(monkeypatch):
    data = study()
    original = fit("y ~ sqrt(w) + (1 | id)", data)
    contents = [pickle.dumps(original), pickle.dumps(stripped(original))]
    monkeypatch.setitem(functions.FUNCTIONS, "sqrt", numeric.elementwise(np.cbrt, False))
    for content in contents:
        with pytest.warns(smc.CrossedWarning, match=r"A function in sqrt\(w\) has changed"):
            other = pickle.loads(content)
        assert_frame_equal(other.coef_table(), original.coef_table())
        with pytest.raises(smc.FormulaError, match="has changed"):
            other.predict(data)


@pytest.mark.parametrize("name", ["fit.pickle", "fit.pickle.gz"])
def test_a_truncated_file_is_named(tmp_path, name):
    path = tmp_path / name
    fitted("rich").save(path)
    assert smc.load(path).llf == fitted("rich").llf
    content = path.read_bytes()
    for length in (0, 30, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(smc.CrossedError, match=name):
            smc.load(str(path))


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    original = copy.deepcopy(fitted("rich"))
    path = tmp_path / "fit.pickle"
    original.save(path)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        with pytest.raises(OSError, match=r"No space.*fit.pickle"):
            original.save(path, remove_data=True)
    assert len(smc.load(path).resid) == len(original.resid) == original.nobs
    assert list(tmp_path.iterdir()) == [path]
    original.save(path, remove_data=True)
    assert original.model.endog is None
    assert smc.load(path).model.endog is None


@pytest.mark.skipif(sys.platform == "win32", reason="It has other links and modes.")
def test_saving_keeps_a_files_link_and_mode(tmp_path):
    target = tmp_path / "target"
    target.touch(0o600)
    (tmp_path / "link").symlink_to(target)
    fitted("rich").save(tmp_path / "link")
    assert target.stat().st_mode & 0o777 == 0o600
    file = io.BytesIO()
    smc.load(target).save(file)
    assert smc.load(io.BytesIO(file.getvalue())).llf == fitted("rich").llf


def test_a_model_without_a_response_is_saved():
    model = reopened(smc.mixedlm("absent ~ arm + (1 | id)", study()))
    assert model.assume(sd={"id": 1}).simulate(2, seed=1).shape == (270, 2)
    with pytest.raises(smc.FormulaError, match="absent"):
        model.fit()


def test_a_later_format_is_refused():
    restore, (record,) = fitted("rich").__reduce_ex__(5)
    with pytest.raises(smc.CrossedError, match="later release"):
        restore({**record, "format": record["format"] + 1})


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_a_function_that_no_module_has(data, copier):
    original = fit("y ~ twice(x) + (1 | subject)", data, eval_env={"twice": lambda x: 2 * x})
    twin = copier(original)
    twin.remove_data()
    assert type(twin) is type(original)
    assert_allclose(twin.predict(data), original.predict())
