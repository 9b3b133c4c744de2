"""Data as people bring them give the clean result, or a message that names the cause."""

import io
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.helpers import assert_same_fit, fit

FORMULA = "y ~ a + x + (1 | subject) + (1 | item)"


def test_one_mask_for_all_missing_values(data):
    data.loc[0, "y"], data.loc[1, "x"], data.loc[2, "a"], data.loc[3, "item"] = np.nan, np.nan, None, None
    data.loc[4, "w"], data.loc[5, "base"], data["unused"] = np.nan, -100, np.nan
    formula = "y ~ a + I(x > 2) + log(base + 9) + (1 | item)"
    found = fit(formula, data, weights="w")
    assert_same_fit(found, fit(formula, data[6:], weights="w"))
    assert found.resid.index.equals(data.index[6:])
    assert "6 of 260 rows dropped for missing values" in str(found.summary())
    with pytest.raises(smc.DataError, match=r"6 rows have a missing value \('y' in 1"):
        smc.mixedlm(formula, data, weights="w", missing="raise")


def test_an_expression_may_handle_missing_values_itself(data):
    data.loc[:9, "x"] = np.nan
    assert smc.mixedlm("y ~ is.na(x) + I(x.fillna(0)) + (1 | item)", data).nobs == len(data)


@pytest.mark.parametrize("formula", ["log(w) ~ (1 | item)", "y ~ scale(log(w)) + (1 | item)", "y ~ (log(w) | item)"])
def test_infinite_values(data, formula):
    data.loc[:2, "w"] = 0
    with pytest.raises(smc.DataError, match=r"log\(w\).* is infinite in 3 of 260 rows"):
        smc.mixedlm(formula, data)


@pytest.mark.parametrize(
    "convert",
    [
        lambda codes: codes * 10**15,
        lambda codes: codes / 3,
        lambda codes: pd.Categorical(codes, range(30, -1, -1)),
        lambda codes: pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(codes, "D"),
        lambda codes: pd.array(codes, "Int64"),
        lambda codes: codes.astype(str),
    ],
)
def test_group_ids_of_any_type(data, convert):
    other = data.assign(subject=convert(pd.factorize(data.subject)[0]))
    found = fit(FORMULA, other)
    assert_same_fit(found, fit(FORMULA, data))
    assert_allclose(found.predict(other, random=True), found.fittedvalues)


def test_colons_in_labels_keep_groups_apart(data):
    data["first"], data["second"] = np.where(data.b == "no", "a:b", "a"), np.where(data.b == "no", "", "b:") + data.item
    found = fit("y ~ (1 | first:second)", data)
    assert_same_fit(found, fit("y ~ (1 | b:item)", data))
    assert found.ranef().level.nunique() == 24


@pytest.mark.parametrize(
    "index", [np.arange(260) // 2, np.arange(260)[::-1], pd.MultiIndex.from_product([range(130), ["u", "v"]])]
)
def test_any_index(data, index):
    other = data.set_axis(index)
    before = other.copy()
    found = fit(FORMULA, other, weights=other.w, subset=other.x > 0)
    assert_same_fit(found, fit(FORMULA, data[data.x > 0], weights="w"))
    assert found.fittedvalues.index.equals(other.index[other.x > 0])
    pd.testing.assert_frame_equal(other, before)


def test_series_are_aligned_by_index(data):
    shuffled = data.sample(frac=1, random_state=0)
    arguments = {"groups": shuffled.item, "weights": shuffled.w, "offset": shuffled.base, "subset": shuffled.x > 0}
    expected = fit("y ~ x + offset(base) + (1 | item)", data[data.x > 0], weights="w")
    assert_same_fit(fit("y ~ x", data, **arguments), expected)
    assert fit(FORMULA, data, subset=data.index[10:]).nobs == 250
    with pytest.raises(smc.DataError, match="weights is a Series whose index does not match"):
        smc.mixedlm(FORMULA, data.set_axis(np.arange(260) // 2), weights=data.w)
    with pytest.raises(smc.DataError, match="one value for each of the 260 rows"):
        smc.mixedlm(FORMULA, data, weights=[1, 2])


def test_later_changes_to_the_frame_do_not_reach_the_fit(data):
    model, expected = smc.mixedlm(FORMULA, data), fit(FORMULA, data)
    data.loc[:, "y"] = 0.0
    assert_same_fit(model.fit().update(". ~ ."), expected)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.astype({"a": object, "item": object, "x": object}),
        lambda d: d.astype({"a": "string", "x": "float32", "k": "uint8"}),
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype({"a": pd.CategoricalDtype(["o", "p", "q", "r", "z"]), "item": "category"}),
        lambda d: d.assign(x=[Decimal(value) for value in d.x]),
        lambda d: {name: np.asarray(column) for name, column in d.items()},
        pl.from_pandas,
        lambda d: pl.from_pandas(d).cast({"a": pl.Categorical, "item": pl.Enum(sorted(set(d.item)))}).lazy(),
        pa.Table.from_pandas,
    ],
)
def test_types_of_frames_and_columns(data, convert):
    data = data.assign(x=(data.x * 4).round() / 4, k=np.arange(260) % 200, flag=data.base > 0)
    data.loc[0, "y"], data.loc[1, "a"] = np.nan, None
    formula = "y ~ a + x + flag + I(k + k) + (1 | item)"
    found, expected = fit(formula, convert(data)), fit(formula, data)
    pd.testing.assert_series_equal(found.fe_params, expected.fe_params)


def test_nullable_columns_with_missing_values_keep_their_labels(data):
    data["k"], data["flag"] = pd.array(np.arange(260) % 3, "Int64"), pd.array(data.base > 0, "boolean")
    data.loc[0, "k"], data.loc[1, "flag"] = pd.NA, pd.NA
    model = smc.mixedlm("y ~ C(k) + flag + (1 | item)", data)
    assert (model.nobs, model.exog_names) == (258, ["Intercept", "C(k)[T.1]", "C(k)[T.2]", "flag[T.True]"])


@pytest.mark.parametrize("formula", [FORMULA, "x ~ (1 | item)", "y ~ log(x + 9) + (1 | item)", "y ~ (x | item)"])
@pytest.mark.parametrize("offender", [".", "1,5", "see note"])
def test_numbers_stored_as_text(data, formula, offender):
    data["x"] = data.x.astype(str)
    data.loc[7, "x"] = offender
    with pytest.raises(smc.DataError, match=f"'x' holds numbers stored as text, because of '{offender}'"):
        smc.mixedlm(formula, data)


def test_real_factors_with_numeric_labels(data):
    grades = data.assign(a=np.resize(["K", "1", "2", "3"], 260))
    odd = data.assign(a=np.resize(["1,5", "2", "."], 260))
    assert smc.mixedlm(FORMULA, grades).k_fe == 5
    assert (
        smc.mixedlm(FORMULA, odd.astype({"a": "category"})).k_fe
        == smc.mixedlm("y ~ C(a) + x + (1 | item)", odd).k_fe
        == 4
    )


@pytest.mark.parametrize("column", ["a", "item"])
def test_labels_that_nearly_match(data, column):
    label = data.loc[0, column]
    data.loc[0, column] = f"{label} "
    with pytest.raises(smc.DataError, match=f"'{label}' and '{label} '.*strip"):
        smc.mixedlm(FORMULA, data)
    assert smc.mixedlm(FORMULA, data.astype({column: "category"})).nobs == 260
    data.loc[0, column] = label.upper()
    with pytest.warns(smc.DataWarning, match="only by case"):
        smc.mixedlm(FORMULA, data)
    data.loc[0, column] = " "
    with pytest.raises(smc.DataError, match="blank labels"):
        smc.mixedlm(FORMULA, data)


@pytest.mark.parametrize(
    ("save", "options", "message"),
    [
        (lambda d: d.to_csv(sep=";"), {}, "sep="),
        (lambda d: d.to_csv(sep=";", decimal=","), {"sep": ";"}, "decimal="),
        (lambda d: d.to_csv(sep=";", decimal=","), {"sep": ";", "decimal": ","}, None),
        (lambda d: d.to_csv().replace(",", ", "), {}, "Did you mean ` y`"),
        (lambda d: d.assign(item=" " + d.item + " ").to_csv(), {}, None),
        (lambda d: d.to_csv() + ",,,,,,,,,,\n" * 3, {}, None),
        (lambda d: d.to_csv() + "260,s01,i01,p,no,control,t0, ,1,1,9\n", {}, "because of ' '"),
    ],
)
def test_files_as_spreadsheets_save_them(data, save, options, message):
    read = pd.read_csv(io.StringIO(save(data)), **options)
    if message:
        with pytest.raises(smc.CrossedError, match=message):
            smc.mixedlm(FORMULA, read)
    else:
        assert_same_fit(fit(FORMULA, read), fit(FORMULA, data))


def test_collinear_columns_are_dropped_and_named(data):
    with pytest.warns(smc.IdentifiabilityWarning, match="Dropped 'total'"):
        found = smc.mixedlm("y ~ x + base + total + w + (1 | item)", data.assign(total=data.x + data.base)).fit()
    pd.testing.assert_frame_equal(found.coef_table(), fit("y ~ x + base + w + (1 | item)", data).coef_table())
    assert "collinear with earlier ones: total" in str(found.summary())
    with pytest.warns(smc.IdentifiabilityWarning, match="1 of 2 values are not estimable"):
        predicted = found.predict({"x": [1, 1], "base": [2, 2], "total": [3, 4], "w": [0, 0]})
    assert predicted.isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        (FORMULA, lambda d: d.assign(item="i"), "'item' has one level"),
        (FORMULA, lambda d: d.assign(item=range(260)), "'item' has one row for each level"),
        ("y ~ (x | item)", lambda d: d.assign(item=np.arange(260) // 2), "260 random effects for 260 rows"),
        (FORMULA, lambda d: d.assign(y=3.0), "is 3 in every fitted row"),
        (FORMULA, lambda d: d.assign(y=2 * d.x + 1), "fixed effects fit y exactly"),
        (FORMULA, lambda d: d.assign(y=d.groupby("item").y.transform("mean") + d.x), "random effects fit y exactly"),
        (FORMULA, lambda d: d.assign(x=np.nan), "No rows are left.*'x' in 260"),
        (FORMULA, lambda d: d.assign(y=np.nan), "response y is missing in all 260.*assume.*drop its column"),
        (FORMULA, lambda d: d.assign(y=0.0), "nothing to explain.*assume.*drop its column"),
        (FORMULA, lambda d: d[:0], "no rows"),
        (FORMULA, lambda d: d.assign(a="p"), "only the level 'p'"),
        (FORMULA, lambda d: d.assign(x=pd.date_range("2020", periods=260)), "convert it to numbers"),
        (FORMULA, lambda d: pd.concat([d, d.x], axis=1), "2 columns named 'x'"),
        (FORMULA, lambda d: "data.csv", "must be a data frame"),
    ],
)
def test_data_that_cannot_be_fitted(data, formula, change, message):
    with pytest.raises(smc.DataError, match=message):
        smc.mixedlm(formula, change(data)).fit()


def test_uncorrelated_slopes_fit_with_two_rows_a_level(data):
    assert fit("y ~ x + (x || pair)", data.sort_values("subject").assign(pair=np.arange(260) // 2)).converged


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize(
    ("formula", "named"),
    [
        ("y ~ (1 | item) + (1 | copy) + (1 | subject)", "of Intercept by item, Intercept by copy:"),
        ("y ~ item + (1 | item) + (1 | subject)", "of Intercept by item:"),
        ("y ~ (1 + treated | subject) + (1 | item)", "treated by subject:"),
        ("y ~ (x | subject) + (base | subject)", "of Intercept by subject, Intercept by subject:"),
    ],
)
def test_variances_that_the_data_cannot_identify(data, formula, named, reml):
    with pytest.warns(smc.IdentifiabilityWarning, match=named):
        found = fit(formula, data.assign(copy="c" + data.item, treated=1 * (data.arm == "treated")), reml)
    assert found.converged
    assert "cannot identify" in str(found.summary())


def test_a_response_centred_within_groups_is_singular_but_identified(data):
    assert fit(
        "y ~ 1 + (1 | subject)", data.assign(y=data.y - data.groupby("subject").y.transform("mean"))
    ).is_singular()


def test_numbers_with_a_unit_and_date_objects(data):
    with pytest.raises(smc.DataError, match="numbers stored as text"):
        smc.mixedlm(FORMULA, data.assign(x=data.x.astype(str) + " ms"))
    assert smc.mixedlm(FORMULA, data.assign(x=data.w.astype(str) + " mg")).k_fe == 6
    with pytest.raises(smc.DataError, match="dates"):
        smc.mixedlm(FORMULA, data.assign(x=pd.date_range("2020", periods=260).date))


def test_groups_made_from_bare_values_are_not_reordered_silently(data):
    shuffled = data.sample(frac=1, random_state=1)
    with pytest.raises(smc.DataError, match="to_numpy"):
        smc.mixedlm("y ~ x", shuffled, groups=pd.Series(shuffled.item.to_numpy()))


@pytest.mark.parametrize("change", [lambda d: d[d.x > 0], lambda d: d.sort_values("x")])
def test_vectors_do_not_follow_renumbered_rows(data, change):
    found = fit("y ~ x", data, groups=data.item.to_numpy())
    assert_same_fit(found.update(data=change(data)), fit("y ~ x", change(data), groups="item"))
    with pytest.raises(smc.DataError, match="renumbered"):
        found.update(data=change(data).reset_index(drop=True))


def test_a_column_outside_the_model_shows_that_rows_were_sorted(data):
    found, moved = fit("y ~ x", data, groups=data.item.to_numpy()), data.sort_values("x", ignore_index=True)
    with pytest.raises(smc.DataError, match="renumbered"):
        found.update(data=moved.assign(y=moved.y - 1, x=moved.x - 1))


def test_vectors_stay_with_edited_rows(data):
    found, edited = fit("y ~ x", data, groups=data.item.to_numpy()), data.assign(y=data.y**2, x=data.x - 1)
    assert_same_fit(found.update(data=edited), fit("y ~ x", edited, groups="item"))


def table_forms(columns):
    """One table, from Python's values, in each library. The factor `f` has declared levels where that can be said."""
    levels = ["low", "none", "mid", "high"]
    kinds = {"id": "Int64", "k": "Int64", "flag": "boolean", "f": pd.CategoricalDtype(levels), "x": float}
    frame = pd.DataFrame({name: pd.Series(values, dtype=kinds.get(name)) for name, values in columns.items()})
    codes = pa.array([None if value is None else levels.index(value) for value in columns["f"]], pa.int8())
    arrow = pa.table({**columns, "f": pa.DictionaryArray.from_arrays(codes, levels)})
    polars = pl.DataFrame(columns).cast({"f": pl.Enum(levels)}).with_columns(unused=pl.struct("x", "id"))
    return [
        frame,
        pa.concat_tables([arrow[:2], arrow[2:]]),
        arrow.to_pandas(types_mapper=pd.ArrowDtype),
        polars,
        {**columns, "f": frame.f.array, "unused": [[1, 2]] * len(frame)},
        {**polars.to_dict(), "x": arrow["x"], "k": arrow["k"].combine_chunks()},
    ]


@settings(max_examples=5)
@given(seed=st.integers(0, 10**6), share=st.sampled_from([0.05, 0]), first_id=st.sampled_from([2**62, 0, -(10**17)]))
def test_every_form_of_a_table_gives_one_fit_and_one_prediction(seed, share, first_id):
    rng = np.random.default_rng(seed)
    ids = rng.integers(8, size=150)
    columns = {
        "id": [first_id + int(code) for code in ids],
        "x": rng.normal(size=150).tolist(),
        "k": rng.integers(3, size=150).tolist(),
        "flag": (rng.random(150) < 0.5).tolist(),
        "f": rng.choice(["low", "mid", "high"], 150).tolist(),
        "text": rng.choice(["b", "a"], 150).tolist(),
        "day": [date(2020, 1, 1) + timedelta(int(days)) for days in rng.integers(99, size=150)],
    }
    columns = {name: [None if rng.random() < share else v for v in values] for name, values in columns.items()}
    columns["y"] = (ids + rng.normal(size=150)).tolist()
    formula = "y ~ x + C(k) + flag + f + text + as.numeric(day) + I(id %% 2) + (1 | id)"
    expected, *others = (fit(formula, form) for form in table_forms(columns))
    assert expected.nobs == sum(None not in row for row in zip(*columns.values(), strict=True))
    assert expected.ranef().level.nunique() == 8
    assert [name for name in expected.fe_params.index if name.startswith("f[")] == ["f[T.mid]", "f[T.high]"]
    for found in others:
        pd.testing.assert_series_equal(found.fe_params, expected.fe_params)
    new = {name: values[:20] for name, values in columns.items()}
    as_rows = [dict(zip(new, row, strict=True)) for row in zip(*new.values(), strict=True)]
    for form in [*table_forms(new), as_rows]:
        assert_allclose(others[2].predict(form, random=True), expected.predict(random=True).reindex(range(20)))


@pytest.mark.parametrize(
    ("first", "convert"),
    [
        (2**63, lambda ids: np.array(ids, dtype=np.uint64)),
        (2**63, lambda ids: pl.Series([None, *ids[1:]], dtype=pl.UInt64)),
        (2**63, lambda ids: pa.array([None, *ids[1:]], pa.uint64())),
        (10**25, lambda ids: pl.Series([None, *ids[1:]], dtype=pl.Int128)),
        (10**25, lambda ids: pa.array([None, *map(Decimal, ids[1:])])),
        (10**25, lambda ids: [np.nan, *ids[1:]]),
        (10**17, lambda ids: [pd.NA, *map(Decimal, ids[1:])]),
        (10**17, lambda ids: np.ma.array(ids, mask=np.arange(len(ids)) == 0)),
    ],
)
def test_long_ids_are_reported_as_given(data, first, convert):
    ids = [first + int(code) for code in pd.factorize(data.item)[0]]
    found = fit("y ~ 1 + (1 | g)", {"y": data.y.to_numpy(), "g": convert(ids)})
    assert found.coef("g").index.tolist() == sorted(set(ids))
    assert_allclose(found.predict({"g": ids[-3:]}, random=True), found.fittedvalues[-3:])


@pytest.mark.parametrize("term", ["(1 | g)", "(1 | factor(g))", "(1 | interaction(g, b))", "C(g) + (1 | subject)"])
def test_floats_too_long_to_be_ids(data, term):
    with pytest.raises(smc.DataError, match="cannot keep such long ids apart"):
        smc.mixedlm(f"y ~ {term}", data.assign(g=1e17 + 8 * pd.factorize(data.item)[0]))


def test_long_ids_in_new_rows_must_not_be_floats(data):
    found = fit("y ~ 1 + (1 | g)", data.assign(g=10**17 + pd.factorize(data.item)[0]))
    with pytest.raises(smc.DataError, match="cannot keep such long ids apart"):
        found.predict(pd.DataFrame({"g": [10**17 + 3, np.nan]}), random=True)


@pytest.mark.parametrize("convert", [pl.Series, pa.array, list, lambda values: pd.array(values, "boolean")])
def test_a_mask_from_any_library(data, convert):
    mask = [None, *(data.x[1:] > 0)]
    assert_same_fit(fit(FORMULA, pl.from_pandas(data), subset=convert(mask)), fit(FORMULA, data[1:].query("x > 0")))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda old: {"groups": old.item},
        lambda old: {"groups": old.item.rename("site")},
        lambda old: {"groups": "item", "weights": 1 / old.w},
        lambda old: {"groups": "item", "offset": old.x - old.base},
        lambda old: {"groups": "item", "eval_env": {"outer": old.base}},
    ],
)
@pytest.mark.parametrize("rows", [260, 100])
def test_a_series_from_before_the_rows_were_renumbered(data, arguments, rows):
    old = data.sample(frac=1, random_state=0)
    new = old[:rows].reset_index(drop=True)
    options = arguments(old)
    with pytest.raises(smc.DataError, match="renumbered"):
        smc.mixedlm("y ~ outer" if "eval_env" in options else "y ~ x", new, **options)


def test_a_series_follows_rows_that_kept_their_labels(data):
    for rows in (data.sort_values("x"), data[data.x > 0]):
        assert_same_fit(fit(FORMULA, rows, weights=1 * data.w), fit(FORMULA, rows, weights="w"))


@pytest.mark.parametrize("spelling", ["({})", "{}-", "–{}", "- {}", "-${}", "<{}", "{}*", "{} (low)"])
def test_numbers_with_signs_and_marks(data, spelling):
    text = [spelling.format(-value) if value < 0 else str(value) for value in (data.x - 2).round(1)]
    with pytest.raises(smc.DataError, match="'x' holds numbers stored as text"):
        smc.mixedlm(FORMULA, data.assign(x=text))


@pytest.mark.parametrize("levels", [["<65", "65+"], ["1", "2", "3+"], ["0.5", "1.5", "placebo"], ["0-9", "10-19"]])
def test_bands_are_factors(data, levels):
    assert smc.mixedlm("y ~ a + (1 | item)", data.assign(a=np.resize(levels, 260))).k_fe == len(levels)


@pytest.mark.parametrize("twin", ["Zoe\u0308 B", "Zo\u00eb\u00a0B", "\ufeffZo\u00eb B"])
def test_labels_that_look_the_same(data, twin):
    with pytest.raises(smc.DataError, match="by encoding"):
        smc.mixedlm(FORMULA, data.replace({"item": {"i01": "Zo\u00eb B", "i02": twin}}))


@pytest.mark.parametrize("column", ["a", "item"])
def test_a_missing_value_code_among_labels(data, column):
    data.loc[:9, column] = "."
    with pytest.warns(smc.DataWarning, match="has the label '.', which is taken as a level"):
        smc.mixedlm(FORMULA, data)


def test_single_precision_ids_merge_sooner(data):
    ids = pd.factorize(data.item)[0].astype("float32")
    assert_same_fit(fit(FORMULA, data.assign(item=ids)), fit(FORMULA, data))
    with pytest.raises(smc.DataError, match="cannot keep such long ids apart"):
        smc.mixedlm(FORMULA, data.assign(item=ids + 10**8))


@pytest.mark.parametrize("term", ["(1 | step)", "factor(step) + (1 | subject)"])
def test_levels_that_differ_only_by_rounding_error(data, term):
    step = np.resize([0.3, 0.1 + 0.2, 0.5, 0.7], len(data))
    with pytest.raises(smc.DataError, match=r"0\.3 and 0\.30000000000000004"):
        fit(f"y ~ {term}", data.assign(step=step))


@pytest.mark.parametrize(
    "convert",
    [
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(),
        lambda columns: pa.table(columns | {"g": pa.array(columns["g"]).dictionary_encode(null_encoding="encode")}),
        lambda columns: pa.table(columns | {"g": pc.run_end_encode(pa.array(columns["g"]))}),
        lambda columns: {name: dict(enumerate(values)) for name, values in columns.items()},
    ],
)
def test_rarer_tables_keep_gaps_and_long_ids(data, convert):
    codes = pd.factorize(data.subject)[0]
    columns = {"y": data.y.tolist(), "g": [None, *(10**17 + codes[1:]).tolist()]}
    assert_same_fit(fit("y ~ 1 + (1 | g)", convert(columns)), fit("y ~ 1 + (1 | subject)", data[1:]))


def test_an_id_in_bytes_is_not_a_new_level(data):
    found = fit("y ~ 1 + (1 | g)", data.assign(g=[f"s{level}" for level in data.subject]))
    with pytest.raises(smc.DataError, match="same type"):
        found.predict({"g": [f"s{data.subject.iloc[0]}".encode()]}, new_levels="zero")


def test_a_column_whose_name_is_not_text(data):
    with pytest.raises(smc.FormulaError, match="not text"):
        fit("y ~ `0` + (1 | subject)", data.rename(columns={"x": 0}))
