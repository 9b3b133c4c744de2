"""How factors are coded: as patsy does by default, as R does for its contrasts, and alike for all levels under ||."""

import json

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sm_crossed as smc
from sm_crossed.design.build import build_design
from sm_crossed.design.coding.columns import choose_coding, lay_out
from sm_crossed.design.source import source_of
from sm_crossed.design.tables.values import as_predictor
from tests.data import FIXTURES, load
from tests.helpers import fit

STORED = json.loads((FIXTURES / "contrasts.json").read_text())
MATRICES = {"one": np.array([[-1], [0.5], [0.5]]), "two": np.array([[1, 3], [0, -1], [0, 2], [-1, 0]])}


def assert_as_in_r(found, stored):
    assert -2 * found.llf == pytest.approx(stored["criterion"], abs=1e-5)
    assert_allclose(found.fe_params, stored["estimates"], rtol=1e-4, atol=1e-6)
    assert_allclose(found.bse_fe, stored["errors"], rtol=1e-4)


@settings(max_examples=50)
@given(
    st.lists(st.lists(st.sampled_from("abcdxz"), max_size=4, unique=True), min_size=1, max_size=6, unique_by=frozenset)
)
def test_columns_are_patsys(terms):
    assume(any(terms))
    rng = np.random.default_rng(0)
    columns = {
        "a": np.array(list("pqrpqr"), dtype=object),
        "b": np.array([True, False] * 3),
        "c": pd.Categorical([1.5, 2, 2, 1.5, 2, 2]),
        "d": pd.Categorical([3, 1, 1, 1, 3, 3], [3, 1]),
        "x": rng.normal(size=6),
        "z": rng.normal(size=(6, 2)),
    }
    described = patsy.ModelDesc([], [patsy.Term(map(patsy.EvalFactor, term)) for term in terms])
    theirs = patsy.dmatrix(described, columns)
    values = {name: as_predictor(name, column) for name, column in columns.items()}
    coding = choose_coding([tuple(term) for term in terms], values)
    assert list(coding.names) == theirs.design_info.column_names
    assert_allclose(coding.matrix(values, 6), theirs)


def test_a_lone_interaction_of_many_factors_is_one_block():
    term = tuple("abcdefghijkl")
    assert lay_out([term], term) == [(term, term, frozenset(term))]


@pytest.mark.parametrize("formula", STORED["formulas"])
def test_contrasts_in_a_formula_are_rs(data, formula):
    assert_as_in_r(fit(formula, data, eval_env=MATRICES), STORED["formulas"][formula])


def test_patsys_contrasts_keep_their_meaning(data):
    assert smc.mixedlm("y ~ 0 + C(b, Sum) + (1 | item)", data).exog_names == ["C(b, Sum)[mean]", "C(b, Sum)[S.no]"]
    assert smc.mixedlm("y ~ C(a, one)", data, groups="item", eval_env=MATRICES).exog.shape[1] == 2


@pytest.mark.parametrize(
    "contrast, message",
    [
        ("one.T", "Transpose it"),
        ("c(1, -1)", r"shape is \(2, 1\)"),
        ("np.eye(3)", "allow 2 columns, not 3"),
        ("c(1, 1, 1)", "constant"),
        ("contr.sum(4)", "is for 4 levels"),
        ("contr.treatment('q')", "number of levels first"),
        ("contr.treatment(3, base = 'q')", r"Treatment\('q'\)"),
        ("contr.treatment(3, base = 0)", "position"),
        ("contr.sum(3, contrasts = FALSE)", "contrasts"),
        ("'summ'", "Choose from"),
        ("log", "give a name"),
    ],
)
def test_contrasts_that_do_not_suit_are_refused(data, contrast, message):
    with pytest.raises(smc.FormulaError, match=message):
        smc.mixedlm(f"y ~ C(a, {contrast}) + (1 | item)", data, eval_env=MATRICES)


@pytest.fixture
def varied(data):
    """With an effect of each subject in each cell of a and b, as contrasts.R adds it."""
    cell = data.groupby(["a", "b"]).ngroup() + 1
    return data.assign(y=data.y + 2 * np.sin((data.groupby("subject").ngroup() + 1) * cell))


def reordered(data):
    return data.assign(a=pd.Categorical(data.a, ["q", "r", "p"]), b=pd.Categorical(data.b, ["yes", "no"]))


def test_double_bars_give_a_term_one_variance(varied):
    found = fit("y ~ a * b + (a * b || subject)", varied)
    assert_as_in_r(found, STORED["double_bar"])
    assert found.aic == pytest.approx(-2 * found.llf + 2 * (6 + 4 + 1))
    assert_allclose(found.predict(reordered(varied), random=True), found.fittedvalues)


@pytest.mark.parametrize("slopes", ["a / b", "a:b", "a:x + b", "a * poly(x, 2)", "contrasts(a):contrasts(b) - 1"])
def test_double_bars_do_not_depend_on_the_order_of_levels(varied, slopes):
    formula = f"y ~ x + ({slopes} || subject)"
    assert fit(formula, reordered(varied)).llf == pytest.approx(fit(formula, varied).llf, abs=1e-6)


@pytest.mark.parametrize("slopes", ["0 + a", "C(a, Treatment)", "C(a, contr.sum) + x"])
def test_double_bars_keep_indicators_and_a_given_coding(varied, slopes):
    literal = fit(f"y ~ x + diag({slopes} | subject)", varied)
    assert fit(f"y ~ x + ({slopes} || subject)", varied).llf == pytest.approx(literal.llf)
    assert "diag(" in literal.update(". ~ . + b").summary().as_text()


@pytest.mark.parametrize("fixed", ["Days", "day"])
def test_a_declared_time_keeps_its_place(fixed):
    days = load("lme4:sleepstudy").query("Days != 5")
    days = days.assign(day=pd.Categorical(days.Days, range(-1, 12)))
    found = fit(f"Reaction ~ {fixed} + ar1(0 + day | Subject)", days)
    # The plain REML criterion, with correlations by the distance in days.
    covariance = found.cov_re.to_numpy()
    rho = covariance[0, 1] / covariance[0, 0]
    distances = abs(days.Days.to_numpy()[:, None] - days.Days.to_numpy())
    same = days.Subject.to_numpy()[:, None] == days.Subject.to_numpy()
    marginal = same * covariance[0, 0] * rho**distances + found.scale * np.eye(len(days))
    exog = found.model.exog
    residuals = days.Reaction - exog @ found.fe_params
    criterion = np.linalg.slogdet(marginal)[1] + np.linalg.slogdet(exog.T @ np.linalg.solve(marginal, exog))[1]
    criterion += residuals @ np.linalg.solve(marginal, residuals) + (len(days) - exog.shape[1]) * np.log(2 * np.pi)
    assert -2 * found.llf == pytest.approx(criterion)
    if fixed == "Days":
        assert np.isfinite(found.predict({"Days": [5], "day": [5], "Subject": [308]}, random=True)).all()


def test_an_empty_re_formula_is_an_intercept(data):
    assert fit("y ~ x", data, groups="item", re_formula="").llf == pytest.approx(fit("y ~ x + (1 | item)", data).llf)


def test_a_dummy_in_a_component_may_be_zero_in_a_whole_group(data):
    found = fit("y ~ x", data, groups="subject", re_formula="1", vc_formula={"control": "0 + dummy(arm, 'control')"})
    assert found.llf == pytest.approx(fit("y ~ x + (1 | subject) + (0 + dummy(arm, 'control') | subject)", data).llf)
    assert len(found.model.exog_vc.mats[0]) == 20


def test_centred_effects_carry_over_to_the_fixed_columns(varied):
    formula = "y ~ a + x + (a + center(x) + w || subject)"
    design = build_design(source_of(formula, varied, {}, {"weights": "w"}))
    assert design.recipe.random_terms[0].is_recoded
    assert_allclose(
        design.fixed @ design.in_fixed_columns(0).T, design.random_rows[0].values * [1, 1, 1, 1, 0], atol=1e-12
    )
