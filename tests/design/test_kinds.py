"""The designs of generalised models and residual structures, and the designs derived from others."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sm_crossed as smc
from sm_crossed.design.assembly import assemble, check_comparable
from sm_crossed.design.build import build_design, build_quietly
from sm_crossed.design.source import source_of
from sm_crossed.design.tables.table import read_table


@pytest.fixture
def trial():
    """Synthetic: 12 subjects at 4 visits, shuffled, with some rows absent."""
    rng = np.random.default_rng(0)
    subject = np.arange(12).repeat(4)
    week = np.tile([0, 1, 2, 5], 12)
    frame = pd.DataFrame(
        {
            "id": [f"s{number}" for number in subject],
            "arm": np.where(subject % 2, "drug", "placebo"),
            "week": week,
            "visit": pd.Categorical(week, range(6)),
            "x": rng.normal(size=48),
            "w": rng.uniform(1, 3, 48),
            "y": rng.normal(size=48),
            "k": rng.integers(0, 4, 48),
        }
    )
    return frame.sample(44, random_state=0)


def design_of(formula, data, weights=None, **options):
    return build_design(
        source_of(formula, data, {"cbind": lambda *v: np.column_stack(v)}, {"weights": weights}, **options)
    )


@pytest.mark.parametrize(
    "response, form, values, levels",
    [
        ("k", "numbers", lambda d: d.k, None),
        ("I(y > 0)", "boolean", lambda d: d.y > 0, None),
        ("arm", "text", lambda d: d.arm == "placebo", ["drug", "placebo"]),
        ("visit", "categorical", lambda d: d.week.clip(upper=3), [0, 1, 2, 5]),
        ("cbind(k, 5 - k)", "pair", lambda d: d.k, None),
    ],
)
def test_forms_of_response(trial, response, form, values, levels):
    design = design_of(f"{response} ~ x + (1 | id)", trial, "w", family="binomial")
    assert design.recipe.response_form == form
    assert_array_equal(design.response, values(trial))
    assert levels is None or list(design.recipe.response_levels) == levels
    assert (design.trials == 5).all() if form == "pair" else design.trials is None
    assert design.root_weights is None


def test_thresholds_take_the_place_of_the_intercept(trial):
    with pytest.warns(smc.IdentifiabilityWarning, match="Dropped 'one'"):
        design = design_of("k ~ 0 + arm + one + x + (1 | id)", trial.assign(one=1.0), family="ordinal")
    assert design.recipe.names == ["arm[T.placebo]", "x"]
    assert design.recipe.fixed_term.dropped == ["one"]
    assert_allclose((design.fixed - design.fixed_centre) @ design.basis.transform, design.basis.columns, atol=1e-12)
    assert design.with_fixed([("x",)]).recipe.names == ["x"]
    assert design.with_fixed([()]).fixed.shape == (44, 0)
    assert design.with_columns(design.fixed[:, :1], ["a"]).recipe.names == ["a"]


def test_a_submodel_shares_the_mask_and_codes_new_rows(trial):
    trial.loc[trial.index[:3], "w"] = np.nan
    design = design_of("y ~ x", trial, submodels={"dispersion": "~ arm + offset(log(w))"})
    rest = trial[3:]
    assert design.recipe.submodels["dispersion"].fixed.names == ("Intercept", "arm[T.placebo]")
    assert_array_equal(design.submodels["dispersion"].columns[:, 1], rest.arm == "placebo")
    assert_allclose(design.submodels["dispersion"].offset, np.log(rest.w))
    columns, offset = design.recipe.predictor_columns("dispersion", read_table({"arm": ["placebo"], "w": [np.e]}))
    assert_allclose([*columns[0], *offset], [1, 1, 1])


@pytest.mark.parametrize("text", ["ar1(visit | id, by = arm)", "ou(week | arm:id, by = arm)"])
def test_visits_keep_their_distances(trial, text):
    design = design_of("y ~ x", trial, residual=text)
    assert_array_equal(design.residual.times, trial.week)
    assert_array_equal(design.residual.by, trial.arm == "placebo")
    assert str(design.recipe.residual) == text
    again = design.recipe.residual_rows(read_table(trial[::-1]))
    for name in ("ids", "visits", "times", "by"):
        assert_array_equal(getattr(again, name)[::-1], getattr(design.residual, name))
    assert (design.recipe.residual_rows(read_table(trial.drop(columns="id"))).ids == -2).all()


@pytest.mark.parametrize(
    "text, message",
    [
        ("us(visit | arm)", "at most one row for each arm and visit"),
        ("us(visit | id, by = k)", "'k' must be constant within each id"),
        ("ar1(I(week + x / 9) | id)", "whole steps apart"),
        ("cs(visit | x)", "no residuals to correlate"),
        ("diag(visit | id)", "one of the structures"),
        ("ou(week | id, hom = FALSE)", "hom = TRUE in ou"),
        ("us(visit + x | id)", "one variable"),
        ("us(visit | id, group = arm)", "by = factor"),
        ("us(visit)", "one bar"),
        ("", "one of the structures"),
    ],
)
def test_a_residual_structure_that_does_not_suit_is_refused(trial, text, message):
    with pytest.raises(smc.CrossedError, match=message):
        design_of("y ~ x", trial, residual=text)


def test_an_effect_for_each_row_points_to_the_residual_argument(trial):
    with pytest.raises(smc.DataError, match=r"residual='us\(visit \| id\)'"):
        design_of("y ~ x + (0 + visit | id)", trial)


def test_a_design_needs_no_response(trial):
    design = design_of("absent ~ x + (1 | id)", trial, has_response=False)
    assert_array_equal(build_design(design.with_response(trial.y).source).response, trial.y)


def assert_same_design(ours, right):
    assert ours.recipe.names == right.recipe.names
    assert ours.index.equals(right.index)
    assert_array_equal(ours.response, right.response)
    assert_allclose(ours.basis.columns, right.basis.columns, atol=1e-12)
    assert_array_equal(ours.random_rows[0].codes, right.random_rows[0].codes)
    assert_allclose(ours.random_rows[0].basis.columns, right.random_rows[0].basis.columns, atol=1e-12)
    assert ours.recipe.random_terms[0].grouping.labels.equals(right.recipe.random_terms[0].grouping.labels)
    assert_array_equal(ours.residual.ids, right.residual.ids)
    assert_array_equal(ours.submodels["dispersion"].columns, right.submodels["dispersion"].columns)


def test_derived_designs_equal_those_built_afresh(trial):
    def build(data, fixed="arm * x"):
        formula = f"y ~ {fixed} + (x | id)"
        return design_of(formula, data, "w", residual="ar1(week | id)", submodels={"dispersion": "~ arm"})

    design = build(trial)
    assert_same_design(assemble(design.source, design.recipe, design.rows, design.observations), design)
    rows = np.flatnonzero(trial.id != "s3")
    derived = [
        (design.take(rows), build(trial.iloc[rows])),
        (design.take(rows[::-1]), build(trial.iloc[rows[::-1]])),
        (design.with_fixed([("arm",)]), build(trial, "0 + arm")),
        (design.with_response(trial.k), build(trial.assign(y=trial.k))),
    ]
    for ours, right in derived:
        assert_same_design(ours, right)
        assert_same_design(build_design(ours.source), right)


def test_repeated_rows_can_have_new_levels(trial):
    design = design_of("y ~ arm + (1 | id)", trial, residual="ar1(week | id)")
    codes = design.level_codes["id"]
    doubled = design.take(np.tile(np.arange(44), 2), {"id": np.append(codes, codes + 12)})
    assert len(doubled.recipe.grouping("id")) == len(doubled.recipe.residual.ids) == 24
    with pytest.raises(smc.DataError, match="arm"):
        design.take(np.flatnonzero(trial.arm == "drug"))


def test_notes_are_left_to_the_caller(trial):
    design = build_quietly(source_of("y ~ x + I(2 * x) + (1 | id)", trial, {}, {}))
    assert [note.category for note in design.notes] == [smc.IdentifiabilityWarning]


def test_generalised_fits_are_comparable_only_with_the_same_trials(trial):
    def design(response, weights=None):
        return design_of(f"{response} ~ x + (1 | id)", trial.assign(n=5, twice=10), weights, family="binomial")

    check_comparable(design("cbind(k, 5 - k)"), design("I(k / 5)", "n"))
    with pytest.raises(smc.DataError, match="different weights"):
        check_comparable(design("I(k / 5)", "n"), design("I(k / 5)", "twice"))


def test_new_rows_give_their_response_in_the_fits_codes(trial):
    recipe = design_of("arm ~ x + (1 | id)", trial, family="binomial").recipe
    assert_array_equal(recipe.response_on(read_table({"arm": ["placebo", None]}))[0], [1, np.nan])
