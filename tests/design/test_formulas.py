"""A formula pasted from R means what it means in R, and one from statsmodels what it means there."""

import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.helpers import assert_same_fit, fit


def halve(values):
    return values / 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y*1000", lambda d: d.y * 1000),
        ("-1000/y", lambda d: -1000 / d.y),
        ("y - base", lambda d: d.y - d.base),
        ("y^2", lambda d: d.y**2),
        ("-k^2", lambda d: -(d.k**2)),
        ("2 * k %% 3 + 10 * -k %/% 2 * 3", lambda d: 2 * (d.k % 3) + 30 * (-d.k // 2)),
        ("y * k %in% 2:4", lambda d: d.y * d.k.between(2, 4)),
        ("x / max(x, 10) - min(x, y)", lambda d: d.x / 10 - min(d.x.min(), d.y.min())),
        ("k^-1", lambda d: 1 / d.k),
        ("k %% 2 + k %/% 3", lambda d: d.k % 2 + d.k // 3),
        ("log(y) + sqrt(y) + exp(x) + abs(x)", lambda d: np.log(d.y) + d.y**0.5 + np.exp(d.x) + abs(d.x)),
        ("log(y, 2) + log(y, base = 10)", lambda d: np.log2(d.y) + np.log10(d.y)),
        ("scale(x)", lambda d: (d.x - d.x.mean()) / d.x.std()),
        ("scale(x, scale = FALSE)", lambda d: d.x - d.x.mean()),
        ("x - mean(x, na.rm = TRUE)", lambda d: d.x - d.x.mean()),
        ("(x > 1) + (x > 2)", lambda d: 1 * (d.x > 1) + (d.x > 2)),
        ("y * (x > 1 & k < 3 | !(w > 1))", lambda d: d.y * ((d.x > 1) & (d.k < 3) | (d.w <= 1))),
        ("y * (a %in% c('p', 'q'))", lambda d: d.y * (d.a != "r")),
        ("ifelse(a == 'p', y, -y)", lambda d: d.y.where(d.a == "p", -d.y)),
        ("halve(np.log(Q('y')))", lambda d: np.log(d.y) / 2),
        ("big * big * 1e-24", lambda d: d.k**2),
    ],
)
def test_arithmetic_on_the_left_and_in_terms(data, text, expected):
    data["k"] = np.arange(len(data), dtype="int8") % 5 + 1
    data["big"] = data.k.astype(int) * 10**12
    left, right = smc.mixedlm(f"{text} ~ (1 | item)", data), smc.mixedlm(f"base ~ I({text}) + (1 | item)", data)
    assert_allclose(left.endog, expected(data), atol=1e-12)
    assert_allclose(right.exog[:, 1], expected(data), atol=1e-12)


@pytest.mark.parametrize(
    "formula",
    [
        "y*1000 ~ I(k^2) + log(w) + log(w + 1, 2) + (1 | item)",
        "log(y) ~ scale(x) * factor(k) + (1 | item)",
        "y ~ poly(Q('x'), 3) + center(w) + I(base - mean(base)) + (1 | item)",
        "y ~ pmax(x, w, 1) + round(x / 7, digits = 1) + I(k %in% -1:2) + poly(w, 2, raw = TRUE) + (1 | item)",
        "y ~ scale(x)[, 1] + poly(base, 3)[, 2:3] + ifelse(is.na(x), 0, base * w) + (1 | item)",
        "y ~ `a b` + I(x > 1 & k < 3) + I(a %in% c('p')) + C(k, contr.sum) + (x | item)",
    ],
)
def test_other_tools_can_read_the_formula_with_patsy(data, formula):
    data["k"], data["a b"] = np.arange(len(data)) % 5, data.base
    model = smc.mixedlm(formula, data)
    response, fixed = patsy.dmatrices(model.formula, data)
    assert_allclose(response[:, 0], model.endog)
    assert_allclose(fixed, model.exog, atol=1e-12)
    assert_allclose(patsy.dmatrix(model.data.model_spec, data), model.exog)
    assert_allclose(patsy.dmatrices(model.formula, data[:50])[1], model.exog[:50], atol=1e-12)
    assert (model.data.formula, model.crossed_formula) == (model.formula, formula)


@pytest.mark.parametrize("name", ["resp.RT", "`a b`", "yield", "class", "C", "I", "T", "Größe", "log", "np", "x.1"])
def test_awkward_column_names(data, name):
    column = name.strip("`")
    renamed = data.rename(columns={"w": column})
    found = fit(
        f"y ~ {name} + np.sqrt(y * 0 + {name}) + log({name}):C(b) + (1 | item)", renamed.assign(**{column: data.x + 9})
    )
    assert column in found.fe_params
    assert_same_fit(found, fit("y ~ v + sqrt(v) + log(v):C(b) + (1 | item)", data.assign(v=data.x + 9)))
    assert_same_fit(fit(f"y ~ (1 | {name})", data.rename(columns={"item": column})), fit("y ~ (1 | item)", data))


def test_factor_takes_levels_and_labels(data):
    model = smc.mixedlm(
        "y ~ factor(a, levels = c('r', 'q', 'p'), labels = c('R', 'Q', 'P')) + relevel(b, 'yes') + (1 | item)", data
    )
    assert [name.rpartition("[")[2] for name in model.exog_names[1:]] == ["T.Q]", "T.P]", "T.no]"]


def test_scale_skips_missing_values_and_sees_rows_that_are_dropped_later(data):
    data.loc[:9, "x"], data.loc[10:29, "y"] = np.nan, np.nan
    assert_allclose(
        smc.mixedlm("y ~ scale(x) + (1 | item)", data).exog[:, 1], ((data.x - data.x.mean()) / data.x.std())[30:]
    )
    kept = data.x[30:]
    assert_allclose(
        smc.mixedlm("y ~ scale(x)", data, groups="item").exog[:, 1], (kept - kept.mean()) / kept.std(ddof=0)
    )


def test_a_diagonal_term_is_a_sum_of_dummies(data):
    found = fit("y ~ a + diag(a | subject)", data)
    assert found.varcorr().term2.isna().all()
    assert_same_fit(
        found, fit("y ~ a + (1 | subject) + (0 + dummy(a, 'q') | subject) + (0 + dummy(a, 'r') | subject)", data)
    )


def test_the_callers_own_names(data):
    outer, knot, scale = data.base.sample(frac=1, random_state=1), 2.0, "not a function"  # noqa: F841
    model = smc.mixedlm("y ~ outer + I(x - knot) + scale(w) + (1 | item)", data)
    assert_allclose(model.exog[:, 1:3], np.column_stack([data.base, data.x - knot]))
    assert smc.mixedlm("y ~ f(x) + (1 | item)", data, eval_env={"f": np.sign}).exog[:, 1].max() == 1


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + (1 | subjct)", "no column 'subjct'. Did you mean subject"),
        ("y ~ log(Base) + (1 | item)", "no column 'Base'. Did you mean base"),
        ("y ~ time.x2 + (1 | item)", "time.x2"),
        ("y ~ sum + (1 | item)", "no column 'sum'"),
        ("y ~ lg(x) + (1 | item)", r"calls lg\(\)"),
        ("y ~ I(x +) + (1 | item)", "not an expression"),
        ("y ~ C(a, Treatment('z')) + (1 | item)", "contrast"),
        ("y ~ frame.x + (1 | item)", "data frame 'frame'"),
        ("a ~ x + (1 | item)", "must be numeric"),
    ],
)
def test_errors_name_the_cause(data, formula, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm(formula, data, eval_env={"frame": pd.DataFrame()})


def test_rs_contrasts_take_a_count_and_a_position(data):
    data["k"] = np.arange(len(data)) % 4 + 2
    model = smc.mixedlm("y ~ C(k, contr.treatment(4, base = 3)) + C(a, contr.sum(3)) + (1 | item)", data)
    assert [name.rpartition("[")[2] for name in model.exog_names[1:]] == ["T.2]", "T.3]", "T.5]", "S.p]", "S.q]"]


def test_ar1_warns_when_text_is_out_of_numeric_order(data):
    with pytest.warns(smc.DataWarning, match="'t0', 't1', 't10', 't2'"):
        smc.mixedlm("y ~ ar1(0 + time | subject)", data.replace({"t3": "t10"}))


def test_a_series_may_be_a_lookup_table(data):
    names = {"means": data[["x", "w"]].mean(), "scores": pd.Series({"p": 1, "q": 2, "r": 5})}
    model = smc.mixedlm("y ~ I(x - means['x']) + a.map(scores)", data, groups="item", eval_env=names)
    assert_allclose(model.exog[:, 1:], np.column_stack([data.x - data.x.mean(), data.a.map(names["scores"])]))
    assert model.formula == "y ~ I(x - means['x']) + a.map(scores)"
    assert_allclose(pickle.loads(pickle.dumps(model)).exog, model.exog)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I(k %in% c(1:2, 4))", lambda d: d.k.isin([1, 2, 4]) * 1.0),
        ("I(log(x) > 0)", lambda d: (d.x > 1).where(d.x > 0) * 1.0),
        ("I(is.na(x) | w > 1)", lambda d: (d.x.isna() | (d.w > 1)).where(d.x.isna() | d.w.notna()) * 1.0),
        ("I(!is.na(x) & !(w > 1))", lambda d: (d.x.notna() & (d.w <= 1)).where(d.x.isna() | d.w.notna()) * 1.0),
        ("I(x > 0 & w > 1)", lambda d: (d.x.convert_dtypes() > 0) & (d.w.convert_dtypes() > 1)),
        ("I(a %in% c('p', 'q'))", lambda d: d.a.isin(["p", "q"])),
        ("I(a %in% c('p', NA))", lambda d: (d.a == "p") | d.a.isna()),
        ("ifelse(a == 'p', x, 0)", lambda d: d.x.where(d.a == "p", 0).where(d.a.notna())),
    ],
)
def test_missing_values_pass_through_logic_as_in_r(data, text, expected):
    data["k"] = np.arange(len(data)) % 5
    data.loc[::7, "x"], data.loc[::5, "w"], data.loc[::11, "a"] = np.nan, np.nan, None
    found, column = fit(f"y ~ {text} + (1 | item)", data), expected(data).dropna().astype(float)
    assert found.fittedvalues.index.equals(column.index)
    assert_allclose(found.model.exog[:, 1], column)


def test_a_level_is_the_same_whether_stored_as_an_integer_or_a_float(data):
    data["k"] = np.arange(len(data)) % 5
    found = fit("y ~ dummy(k, '2') + (1 | item)", data)
    assert_allclose(found.model.exog[:, 1], data.k == 2)
    assert_allclose(found.predict(data.astype({"k": float})), found.predict(data))


def test_relevel_remembers_its_levels(data):
    found, others = fit("y ~ relevel(a, 'q') + (1 | item)", data), data.a != "q"
    assert_allclose(found.predict(data[others]), found.predict()[others])


@pytest.mark.parametrize("seed", range(8))
def test_a_median_split_is_never_repeated_on_other_rows(data, seed):
    found = fit("y ~ pd.qcut(x, 2, labels=False) + (1 | item)", data.sample(frac=1, random_state=seed))
    with pytest.raises(smc.FormulaError, match="depends on the other rows"):
        found.predict(data.head(20))


@pytest.mark.parametrize(
    ("term", "message"), [("ar1(0 + x | subject)", "one column"), ("ar1(time + x | subject)", "intercept")]
)
def test_ar1_without_an_effect_for_each_time(data, term, message):
    with pytest.warns(smc.CrossedWarning, match=message):
        smc.mixedlm(f"y ~ {term}", data)


@pytest.mark.parametrize("convert", [lambda d: d, lambda d: d.convert_dtypes()])
@pytest.mark.parametrize(
    "text",
    [
        "factor(k) == '2'",
        "k == '2'",
        "'2' == k",
        "factor(k) %in% c('2', '9')",
        "as.character(k) == '2'",
        "flag == 'TRUE'",
        "flag",
        "digit == 2",
        "dummy(k, '2')",
        "dummy(flag, 'TRUE')",
        "as.numeric(relevel(factor(k), '2')) == 1",
    ],
)
def test_a_level_matches_whatever_its_type(data, text, convert):
    k = pd.Series(np.arange(len(data)) % 4).where(data.index > 0)
    data = data.assign(k=k, flag=(k == 2).where(k.notna()), digit=k.map("{:.0f}".format, na_action="ignore"))
    found = fit(f"y ~ ifelse({text}, x, w) + I(({text}) * w) + (1 | item)", convert(data))
    expected = np.column_stack([np.where(k == 2, data.x, data.w), (k == 2) * data.w])
    assert_allclose(found.model.exog[found.fittedvalues.index > 0, 1:], expected[1:])


def test_dummy_as_in_lme4(data):
    for text in ("dummy(a)", "dummy(a, c('q', 'r'))"):
        assert_same_fit(fit(f"y ~ {text} + (1 | item)", data), fit("y ~ a + (1 | item)", data))
    with pytest.raises(smc.FormulaError, match="'Q' is not a level"):
        fit("y ~ dummy(a, 'Q') + (1 | item)", data)


def test_the_first_part_of_an_interaction_varies_fastest(data):
    found = fit("y ~ as.numeric(interaction(a, b)) + (1 | item)", data)
    a, b = (pd.factorize(data[name], sort=True)[0] for name in "ab")
    assert_allclose(found.model.exog[:, 1], 1 + a + 3 * b)


@pytest.mark.parametrize(
    "term",
    [
        "scale(x) + I(base - base.mean())",
        "round(x + 0.005, 2) + I(2 * k % 3)",
        "I(x - x[0]) + I(base[::-1].to_numpy())",
        "x.shift(1).fillna(0)",
        "I((x > 1) & ~(w > 1)) + np.where(a == 'p', x, 0)",
        "bs(x, df=4) + cr(base, df=3, constraints='center')",
        "C(k // 2, levels=[2, 1, 0])",
    ],
)
def test_a_call_without_bars_has_patsys_columns(data, term):
    data["k"] = np.arange(len(data)) % 5
    expected = patsy.dmatrix(term, data)
    model = smc.mixedlm(f"y ~ {term}", data, groups="item")
    assert model.exog_names == expected.design_info.column_names
    assert_allclose(model.exog, expected, atol=1e-12)


def visits_data(labels):
    rng = np.random.default_rng(0)
    g, visit, _ = np.indices((20, len(labels), 2)).reshape(3, -1)
    y = rng.normal(size=(20, len(labels))).cumsum(axis=1)[g, visit] + rng.normal(size=len(g))
    return {"y": y, "g": g, "visit": np.array(labels)[visit]}


@pytest.mark.parametrize(
    "labels, term, doubt",
    [
        (["pre", "mid", "post"], "visit", "only alphabetical"),
        (["Day 7", "Week 2", "Month 1"], "visit", "only alphabetical"),
        (["Week 1", "Week 2", "Follow-up"], "visit", "only alphabetical"),
        (["t1", "t2", "t10"], "factor(visit)", "'t10' before 't2'"),
    ],
)
def test_visits_whose_order_is_a_guess(labels, term, doubt):
    with pytest.warns(smc.DataWarning, match=doubt):
        fit(f"y ~ 1 + ar1(0 + {term} | g)", visits_data(labels))


@pytest.mark.parametrize("labels", [["Baseline", "Week 1", "Week 2"], ["1_pre", "2_mid", "3_post"], ["A", "B", "C"]])
def test_visits_that_sort_by_time(labels):
    assert_same_fit(*(fit("y ~ 1 + ar1(0 + factor(visit) | g)", visits_data(own)) for own in (labels, [1, 2, 3])))
    fit("y ~ 1 + ar1(0 + visit | g)", visits_data(labels))


@pytest.mark.parametrize("in_residuals", [False, True])
def test_a_text_visit_without_responses_keeps_its_place(in_residuals):
    data = pd.DataFrame(visits_data(["V1", "V2", "V3", "V4"]))[:: 2 if in_residuals else 1]
    data["y"] = data.y.mask(data.visit == "V2")
    formula = "y ~ 1" if in_residuals else "y ~ 1 + ar1(0 + visit | g)"
    arguments = {"residual": "ar1(visit | g)"} if in_residuals else {}
    declared = fit(formula, data.astype({"visit": "category"}).dropna(), **arguments)
    assert_same_fit(fit(formula, data, **arguments), declared)
    assert abs(fit(formula, data.dropna(), **arguments).llf - declared.llf) > 0.01
