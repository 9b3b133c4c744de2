"""A term has R's values, or those of its precomputed column, on fitted and on new rows. Otherwise it is refused."""

import datetime
import json
import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sm_crossed as smc
from sm_crossed.design.expressions.functions import OWN_FUNCTIONS
from sm_crossed.design.expressions.inverse import inverse_of
from sm_crossed.design.expressions.reading import Scope
from sm_crossed.design.expressions.variables import learn
from sm_crossed.design.tables.table import read_table
from sm_crossed.design.tables.values import Labels, as_labels, is_numeric, level_text
from tests.data import FIXTURES
from tests.helpers import assert_same_fit, fit

R = json.loads((FIXTURES / "expressions.json").read_text())


def r_data():
    data = pd.DataFrame(R["data"]).astype({"m": "Int64", "b": "boolean"})
    data["date"] = pd.to_datetime(data.date)
    data["moment"] = pd.to_datetime(data.moment)
    data["u"] = pd.Categorical(data.u, ["low", "none", "mid", "high"])
    data["o"] = pd.Categorical(data.o, ["low", "mid", "high"], ordered=True)
    return data


class Term:
    """A term's values on the rows that it learns from, and then on others."""

    def __init__(self, text, data, **names):
        table = read_table(data)
        self.scope = Scope({}, patsy_meanings=False)
        self.variable, self.values = learn(self.scope.read(text, table, names), table, self.scope, None)

    def on(self, data):
        return self.variable.on_new_rows(read_table(data), self.scope)


def as_matrix(values):
    return pd.DataFrame(values).astype("Float64").to_numpy(float, na_value=np.nan)


def as_texts(values):
    labels = as_labels(values)
    return [None if code < 0 else level_text(labels.levels[code]) for code in labels.codes]


def assert_equal_values(found, expected):
    if is_numeric(expected):
        assert_allclose(as_matrix(found), as_matrix(expected), rtol=1e-9, atol=1e-12)
    else:
        assert as_texts(found) == as_texts(expected)


def is_plain(value):
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return all(map(is_plain, value))
    return type(value).__module__ in ("builtins", "numpy", "datetime")


@pytest.mark.parametrize("text", R["values"])
def test_rs_values(text):
    data = r_data()
    term = Term(text, data)
    expected = R["values"][text]
    if "numbers" in expected:
        assert_equal_values(term.values, np.array(expected["numbers"], dtype=float))
    else:
        assert as_texts(term.values) == expected["values"]
    if "levels" in expected:
        assert list(map(level_text, as_labels(term.values).levels)) == expected["levels"]
    assert is_plain(term.variable.state)
    # New rows lack some levels, and their factors come as text.
    for rows in ([10, 3, 1], [4]):
        new = data.iloc[rows].astype({"u": object, "o": object})
        assert_equal_values(term.on(new), term.values[np.array(rows)])


def test_the_table_has_every_function_of_rs():
    from_elsewhere = {"C", "center", "standardize", "coded", "column", "lag", "interval"}
    called = {name for name in OWN_FUNCTIONS if any(f"{name}(" in text for text in R["values"])}
    assert called == set(OWN_FUNCTIONS) - from_elsewhere


@pytest.mark.parametrize("text", R["extended"])
def test_bases_extend_as_rs_do(text):
    assert_allclose(Term(text, r_data()).on({"x": R["new"]}), R["extended"][text], atol=1e-10)


@pytest.mark.parametrize(
    "text",
    [
        "bs(x, df=6, include_intercept=True)",
        "bs(x, knots=[0, 1], degree=0)",
        "bs(np.maximum(x, 0.5), df=6)",
        "bs(np.minimum(x, 0.5), df=6)",
        "bs(x, 5, lower_bound=-9, upper_bound=9)",
        "cr(x, df=4)",
        "cc(x, df=3, constraints='center')",
        "te(cr(x, df=3), cr(p, df=3))",
        "standardize(x, ddof=1)",
        "standardize(x, center=False)",
        "center(x)",
    ],
)
def test_patsys_values(text):
    data = r_data()
    term = Term(text, data)
    expected = np.asarray(patsy.dmatrix(f"0 + {text}", data))
    assert_equal_values(term.values, expected)
    assert is_plain(term.variable.state)
    gaps = data.assign(x=data.x.mask(data.index == 1))[:3]
    assert_equal_values(term.on(gaps), expected[:3] * [[1], [np.nan], [1]])


@pytest.mark.parametrize("name", sorted(set(OWN_FUNCTIONS) - {"cbind"}))
def test_an_unknown_argument_is_refused_by_name(name):
    with pytest.raises(smc.FormulaError, match=r"has no argument 'no\.such'"):
        Term(f"{name}(x, no.such = 1)", r_data())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exp(x, k)", "too many"),
        ("np.exp(x, k)", "would overwrite"),
        ("x - x[1]", "counts positions from 1"),
        ("x - x[1:3].sum()", "counts positions from 1"),
        ("c(5, 6, 7)[1] * x", "counts positions from 1"),
        ("poly(x, 2)[1]", "counts positions from 1"),
        ("poly(x, 2)[, -1]", "from 1 to 2"),
        ("poly(x, p)", "one column"),
        ("x * c(1, 2)", "shapes"),
        ("f == c('low', 'mid')", "shapes"),
        ("dummy(m, 2)", "in quotes"),
        ("factor(f, c('low', 'mid'))", "'high' is not among the levels"),
        ("factor(f, exclude = 'low')", "no argument 'exclude'"),
        ("u + 1", "needs numbers"),
        ("f * 2", "needs numbers"),
        ("log(date)", "as.numeric"),
        ("date > 5", "as.numeric"),
        ("0 < x < 1", "chained"),
        ("ave(x, 'h')", "without quotes"),
        ("ns(pmax(x, 2), 4)", "on the boundary"),
        ("x.groupby(h).rolling(2).mean()", "order of its groups"),
        ("held['x']", "inside one of your objects"),
        ("x - np.median(k)", "cannot cope with missing values"),
        ("as.Date(s)", "pd.to_datetime"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(smc.FormulaError, match=message):
        Term(text, r_data(), held={"x": np.arange(12.0)})


def from_least(values):
    return values - values.min()


def capped(values):
    return values.clip(upper=values.quantile(0.9))


def overwritten(values):
    values[:] = values * 2
    return values


def zscore(values):
    return (values - values.mean()) / values.std()


def where_known(condition, *columns):
    return condition.astype(float).where(pd.concat(columns, axis=1).notna().all(axis=1))


# Each term, its precomputed column, and whether new rows must get values and not a refusal.
PRECOMPUTED = [
    ("scale(x) * scale(k)", lambda d: zscore(d.x) * zscore(d.k), True),
    ("x - mean(k) / sd(x * k)", lambda d: d.x - d.k.mean() / (d.x * d.k).std(), True),
    ("x - k.median() + np.nanmax(x)", lambda d: d.x - d.k.median() + d.x.max(), True),
    ("x - k[x > 0].sum() + len(x)", lambda d: d.x - d.k[d.x > 0].sum() + len(d), True),
    ("k.clip(*k.quantile([0.1, 0.9]).to_numpy())", lambda d: d.k.clip(*d.k.quantile([0.1, 0.9])), True),
    ("k.fillna(k.mean()) + x", lambda d: d.k.fillna(d.k.mean()) + d.x, True),
    ("k.combine_first(x)", lambda d: d.k.combine_first(d.x), True),
    ("np.fmax(x, k)", lambda d: np.fmax(d.x, d.k), True),
    ("np.where(x > 0, k, 0)", lambda d: d.k.where(d.x > 0, 0).where(d.x.notna()), True),
    ("np.select([x > 0, k > 0], [1, 2])", lambda d: (2 * (d.k > 0)).mask(d.x > 0, 1) + 0 * d.x * d.k, True),
    ("(k > 0).astype(int)", lambda d: where_known(d.k > 0, d.k), True),
    ("k - np.median(k)", lambda d: d.k - d.k.median(), True),
    ("squares[g] + squares.loc[g]", lambda d: 2 * d.g**2, True),
    ("k.astype(int)", lambda d: np.trunc(d.k), True),
    ("np.exp(k > 0)", lambda d: np.exp(where_known(d.k > 0, d.k)), True),
    ("f.str.startswith('l')", lambda d: where_known(d.f == "low", d.f), True),
    ("f.map(lambda word: word[0])", lambda d: d.f.str[0], True),
    ("f.fillna('none')", lambda d: d.f.fillna("none"), True),
    ("f.astype('category').cat.codes", lambda d: d.f.rank(method="dense") - 1, True),
    ("as.numeric(factor(f))", lambda d: d.f.rank(method="dense"), True),
    ("coded(f, {'low': -1, 'high': 1})", lambda d: d.f.map({"low": -1, "mid": 0, "high": 1}), True),
    ("overwritten(x) + x", lambda d: 3 * d.x, True),
    ("center(k, by = g)", lambda d: d.k - d.k.groupby(d.g).transform("mean"), True),
    ("ave(k, f)", lambda d: d.k.groupby(d.f).transform("mean"), True),
    ("scale(center(x, by = f)) + ave(k, g)", lambda d: zscore(d.x - d.x.groupby(d.f).transform("mean")) + d.k.groupby(d.g).transform("mean"), True),  # noqa: E501
    ("k.groupby(g).shift(1)", lambda d: d.k.groupby(d.g).shift(1), False),
    ("k.groupby(g).transform('mean') * x", lambda d: d.k.groupby(d.g).transform("mean") * d.x, False),
    ("k.ffill()", lambda d: d.k.ffill(), False),
    ("k.cumsum()", lambda d: d.k.cumsum(), False),
    ("k.sort_values().cumsum() + x", lambda d: d.k.sort_values().cumsum() + d.x, False),
    ("k.rank()", lambda d: d.k.rank(), False),
    ("from_least(g)", lambda d: from_least(d.g), False),
    ("capped(k)", lambda d: capped(d.k), False),
    ("g.duplicated()", lambda d: d.g.duplicated(), False),
    ("g %in% round(x)", lambda d: d.g.isin(d.x.round()), False),
]  # fmt: skip


@pytest.mark.parametrize(("text", "precomputed", "repeats"), PRECOMPUTED, ids=[case[0] for case in PRECOMPUTED])
@settings(max_examples=4)
@given(seed=st.integers(0, 10**6), shares=st.tuples(*[st.sampled_from([0.2, 0, 0.5])] * 3))
def test_a_term_equals_its_precomputed_column(text, precomputed, repeats, seed, shares):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=60), "k": 3 * rng.normal(size=60), "g": rng.integers(1, 6, 60)})
    data["f"] = np.resize(["low", "mid", "high"], 60)
    for name, share in zip("xkf", shares, strict=True):
        data[name] = data[name].mask(rng.random(60) < share)
    squares = pd.Series({number: number**2 for number in range(5, 0, -1)})
    expected = precomputed(data).to_numpy()
    term = Term(text, data, from_least=from_least, capped=capped, overwritten=overwritten, squares=squares)
    assert_equal_values(term.values, expected)
    assert is_plain(term.variable.state)
    rows = rng.choice(60, rng.integers(1, 9), replace=False)
    try:
        assert_equal_values(term.on(data.iloc[rows]), expected[rows])
    except smc.FormulaError as error:
        assert not repeats and "depends on the other rows" in str(error)


def test_a_dependence_that_only_new_rows_show_is_refused():
    term = Term("x.ffill()", r_data())
    assert_equal_values(term.on({"x": [1.0, 2.0]}), np.array([1.0, 2.0]))
    with pytest.raises(smc.FormulaError, match="depends on the other rows"):
        term.on({"x": [1.0, None, 2.0]})


def test_a_function_that_turns_gaps_into_values_is_named():
    with pytest.warns(smc.DataWarning, match="gives a value to 3 rows where its input is missing"):
        Term("is_high(k)", r_data(), is_high=lambda values: (values > 1) * 1.0)


def test_a_new_group_is_centred_on_its_own_rows():
    data = r_data()
    with pytest.warns(smc.DataWarning, match="new group 'w'"):
        found = Term("center(x, by = h)", data).on({"x": [1, 2, 6, 5], "h": ["u", "w", "w", None]})
    assert_allclose(found, [1 - data.x[data.h == "u"].mean(), -2, 2, np.nan])


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_times_keep_their_fitted_unit_whatever_their_storage(unit):
    data = r_data().assign(span=lambda d: d.date - d.date.min(), clock=lambda d: d.moment.dt.time)
    noon = pd.Series([datetime.datetime(1970, 1, 3, 12)]).dt.as_unit(unit)
    assert Term("as.numeric(date)", data).on({"date": noon}) == [2.5]
    assert Term("as.numeric(date)", data).on({"date": [datetime.date(1970, 1, 3)]}) == [2]
    assert Term("as.numeric(moment)", data).on({"moment": noon.dt.normalize()}) == [2 * 86_400]
    assert Term("as.numeric(span)", data).on({"span": noon - noon.dt.normalize()}) == [0.5]
    assert Term("as.numeric(clock)", data).on({"clock": noon.dt.time}) == [43_200]
    with pytest.raises(smc.FormulaError, match="must both hold dates"):
        Term("as.numeric(date)", data).on({"date": [18_000]})


def test_zoned_dates_count_days_and_zoned_times_count_from_utc():
    days = pd.Series(pd.date_range("1970-01-02", periods=3, tz="Asia/Tokyo"))
    assert_allclose(Term("as.numeric(t)", {"t": days}).values, [1, 2, 3])
    assert_allclose(Term("as.numeric(t)", {"t": days + pd.Timedelta(hours=9)}).values, [86_400, 172_800, 259_200])


@pytest.mark.parametrize(
    ("text", "constant", "change"),
    [
        ("coded(a, v)", {"p": -1, "q": 1}, lambda v: v.update(p=5)),
        ("bs(x, knots=v)", [1.0, 2.0], lambda v: v.pop()),
        ("I(x * v[0][1])", [np.array([1.0, 2.0])], lambda v: v[0].fill(7)),
        ("a.map(v)", pd.Series({"p": 1.0, "q": 2.0, "r": 5.0}), lambda v: v.update(v * 2)),
    ],
)
def test_a_fit_keeps_its_own_copy_of_a_constant(data, text, constant, change):
    found = fit(f"y ~ {text} + (1 | item)", data, eval_env={"v": constant})
    change(constant)
    assert_allclose(found.predict(data), found.predict())


def test_a_callers_matrix_is_data(data):
    scores = data[["x", "base"]].to_numpy(copy=True)
    scores[3, 1] = np.nan
    found = fit("y ~ scores + (1 | item)", data, eval_env={"scores": scores}, subset=data.w > 0.5)
    assert_same_fit(found, fit("y ~ x + base + (1 | item)", data.drop(3).query("w > 0.5")))
    assert_allclose(found.predict({"scores": np.eye(2)}), found.fe_params.iloc[0] + found.fe_params.iloc[1:])
    with pytest.raises(smc.DataError, match="3 columns in the new rows, and 2 in the fit"):
        found.predict({"scores": np.eye(3)})
    found.remove_data()
    saved = pickle.dumps(found)
    assert not any(value.tobytes() in saved for value in scores[4:, 0] if value != 1)  # Any hypothesis holds a 1.


def test_a_summary_is_remembered_without_the_rows_behind_it():
    data = r_data()
    state = Term("x - np.mean(x.to_numpy()[h == 'u'])", data).variable.state
    assert list(state.values()) == [{"summary": pytest.approx(data.x[data.h == "u"].mean())}]


def test_the_columns_that_a_term_reads_as_factors():
    term = Term("as.numeric(interaction(h, m)) * center(x, by = n) + ave(p, b) + as.numeric(C(k > 1))", r_data())
    assert term.variable.factor_columns == {"h", "m", "n", "b"}
    assert isinstance(Term("C(m)", r_data()).values, Labels)


@pytest.mark.parametrize(
    "text",
    [
        *["log(p + 5)", "log(p, 10)", "np.log2(3 * p)", "log1p(p)", "-1000 / p", "I(1 - p / 4)", "sqrt(p)", "p^-0.5"],
        *["(p^0.3 - 1) / 0.3", "qlogis(p)", "asin(sqrt(p))", "scale(log(p))", "p / max(p)", "2^-p", "(p - 1)^3"],
    ],
)
def test_a_response_is_inverted_as_written(text):
    term = Term(text, r_data())
    inverse = inverse_of(term.variable, term.scope)
    assert_allclose(inverse(term.values), r_data().p)
    step = 1e-6 * abs(term.values[:3]).max()
    differences = (inverse(term.values[:3] + step) - inverse(term.values[:3] - step)) / (2 * step)
    assert_allclose(inverse.slope(term.values[:3]), differences, rtol=1e-6)


@pytest.mark.parametrize("text", ["p", "I(p)", "p - x", "p * p", "abs(p)", "p.rank()", "log(p)", "qlogis(p, 1)"])
def test_a_response_that_cannot_be_inverted(text):
    term = Term(text, r_data(), log=np.cos)
    assert inverse_of(term.variable, term.scope) is None


@pytest.mark.parametrize("text", ["poly(x, 2)", "cr(x, 3, constraints='center')", "I(a > 'p')", "a.str.count('p')"])
@pytest.mark.parametrize("random", [{"formula": " + (1 | item)"}, {"formula": "", "groups": "item"}])
def test_a_new_row_with_nothing_in_it(data, text, random):
    found = fit(f"y ~ {text}{random['formula']}", data, groups=random.get("groups"))
    assert found.predict({"x": None, "a": None}).isna().tolist() == [True]


def test_whole_numbers_stay_exact_and_never_overflow():
    data = {"t": [4 * 10**18 + 1, 4 * 10**18 + 2]}
    assert Term("t %% 10 + (t - 4000000000000000000)", data).values.tolist() == [2, 4]
    assert_allclose(Term("t + t + t", data).values, 1.2e19)
    assert Term("t %/% 0", data).values.tolist() == [np.inf, np.inf]


@pytest.mark.parametrize("text", ["date.astype('int64')", "pd.to_numeric(date)", "I(date - start).astype('int64')"])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_python_code_gets_new_times_in_the_fitted_unit(text, unit):
    data = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=12), "start": pd.Timestamp("2019-01-01")})
    term = Term(text, data.astype("datetime64[ms]"))
    new = read_table(data[:3].astype(f"datetime64[{unit}]"))
    assert_allclose(term.variable.on_new_rows(new, term.scope), term.values[:3])


def test_a_running_maximum_is_not_taken_for_row_wise():
    assert not Term("k.cummax()", {"k": [1, 2, 1, 3, 1, 3]}).variable.row_wise


@pytest.mark.parametrize(
    "text, right",
    [
        ("dose > 0.2", "001"),
        ("0.1 == dose", "100"),
        ("dose %in% c(0.1, 0.3)", "101"),
        ("dose.between(0.2, right=0.3)", "011"),
        ("dose.isin([0.1, 0.3])", "101"),
        ("dose.isin(c(0.1, 0.2))", "110"),
        ("dose.gt(0.2)", "001"),
    ],
)
def test_single_precision_compares_as_it_was_typed(text, right):
    values = Term(f"I({text})", {"dose": np.array([0.1, 0.2, 0.3], np.float32)}).values
    assert values.tolist() == [digit == "1" for digit in right]


def test_a_threshold_just_under_a_value_stays_under_it():
    assert Term("I(dose > 0.5 - 1e-9)", {"dose": [0.25, 0.5]}).values.tolist() == [False, True]


def test_rs_packages_may_be_named(data):
    named = fit("y ~ splines::ns(x, 2) + C(a, MASS::contr.sdif(3)[, 2:1]) + (1 | subject)", data)
    codes = np.array([[-1, -2], [-1, 1], [2, 1]]) / 3
    assert_same_fit(named, fit("y ~ ns(x, 2) + C(a, codes) + (1 | subject)", data, eval_env={"codes": codes}))


@pytest.mark.parametrize("text", ["h.map(lambda word: word.upper())", "I([word.upper() for word in h])"])
def test_a_name_that_the_code_binds_has_its_methods(text):
    data = r_data()
    assert as_texts(Term(text, data).values) == data.h.str.upper().tolist()
