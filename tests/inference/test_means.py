"""Marginal means, trends and their follow-up tests: against emmeans and afex, or against another way to write them."""

import json
import warnings
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sm_crossed as smc
from sm_crossed.inference.means.multiplicity import compact_letters
from tests.data import FIXTURES, load, real
from tests.helpers import fit

STORED = json.loads((FIXTURES / "means.json").read_text())
FORMULAS = {
    "factorial": "y ~ a * b * arm + time * x + (1 | subject) + (1 | item)",
    "curved": "y ~ a * poly(x, 2) + b * x + (1 | subject)",
    "nested": "y ~ arm / site + a * arm + (1 | subject)",
    "empty": "y ~ a * b + (1 | subject)",
    "weighted": "y ~ a * b + (1 | subject)",
    "logged": "log(y + 5) ~ a + (1 | subject)",
    "covariate": "y ~ a * b + a * x + (1 | subject) + (1 | item)",
}


def extended(name="unbalanced"):
    """With the columns that means.R adds."""
    data = load(name)
    sites = (data.item.str[1:].astype(int) + 1) % np.where(data.arm == "control", 2, 3)
    return data.assign(
        site=data.arm + sites.astype(str),
        high=1 * (data.y > 12),
        count=(data.y * data.w).round(),
        grade=np.digitize(data.y, [10.5, 12, 14]),
    )


@cache
def model(name):
    data = extended("unbalanced-empty-cell" if name == "empty" else "unbalanced")
    with warnings.catch_warnings(action="ignore", category=smc.IdentifiabilityWarning):
        return fit(FORMULAS[name], data, weights="w" if name == "weighted" else None)


def by_b():
    return model("factorial").emmeans("a", by="b")


def times():
    return model("factorial").emmeans("time")


CALLS = {
    "proportional": lambda: model("factorial").emmeans("a", weights="proportional").table,
    "outer": lambda: model("factorial").emmeans("a", weights="outer").table,
    "cells": lambda: model("factorial").emmeans("a", "b", weights="cells").table,
    "some_levels": lambda: (
        model("factorial").emmeans("b", at={"a": ["p", "r"], "x": [0, 3]}, weights="proportional").table
    ),
    "prior_weights": lambda: model("weighted").emmeans("a", weights="proportional").table,
    "overall": lambda: model("factorial").emmeans().table,
    "reverse": lambda: times().pairs(reverse=True),
    "across_holm": lambda: by_b().pairs("holm", across_by=True),
    "across_tukey": lambda: by_b().pairs(across_by=True),
    "poly": lambda: times().contrast("poly"),
    "consec": lambda: by_b().contrast("consec", "sidak"),
    "control": lambda: by_b().contrast("control", "bonferroni", control="q"),
    "interaction": lambda: model("factorial").emmeans(["a", "b"], "arm").contrast("interaction"),
    "products": lambda: model("curved").emmeans(["a", "x"], at={"x": [1, 2, 3]}).contrast(["consec", "poly"]),
    "greater": lambda: by_b().contrast("consec", "bonferroni", alternative="greater", null=0.2),
    "less": lambda: by_b().contrast("consec", alternative="less"),
    "mvt_control": lambda: times().contrast("control", "mvt"),
    "mvt_across": lambda: by_b().pairs("mvt", across_by=True),
    "mvt_greater": lambda: times().contrast("control", "mvt", alternative="greater"),
    "joint": lambda: model("factorial").emmeans(["a", "b"], "arm").joint_tests(),
    "joint_empty": lambda: model("empty").emmeans(["a", "b"]).joint_tests(),
    "slopes": lambda: model("factorial").emtrends("x", "time").table,
    "slope_pairs": lambda: model("factorial").emtrends("x", "time").pairs(),
    "curve_slopes": lambda: model("curved").emtrends("x", "a", "x", {"x": [0, 4]}).table,
    "nested_parent": lambda: model("nested").emmeans("arm").table,
    "nested_other": lambda: model("nested").emmeans("a").table,
    "nested_child": lambda: model("nested").emmeans("site").table,
    "nested_pairs": lambda: model("nested").emmeans("site", "arm").pairs(),
    "nested_proportional": lambda: model("nested").emmeans("arm", weights="proportional").table,
    "shifted_log": lambda: model("logged").emmeans("a").back_transform().table,
    "lrt": lambda: model("covariate").anova(3, test="lrt"),
}


def assert_as_stored(ours, name, rtol, atol):
    theirs = pd.DataFrame(STORED[name]).replace("NA", "nan").astype(float)
    assert_allclose(ours[theirs.columns], theirs, rtol=rtol, atol=atol)


@pytest.mark.parametrize("name", CALLS)
def test_agreement_with_r(name):
    # Both integrate the multivariate t by sampling, and R's joint tests are rounded to three decimals.
    atol = {"mvt": 4e-3, "joint": 6e-4}.get(name.partition("_")[0], 2e-5)
    assert_as_stored(CALLS[name](), name, 2e-4, atol)


@pytest.mark.parametrize("name", ["proportional", "outer", "cells", "curve_slopes", "nested_other"])
def test_a_large_grid_is_averaged_term_by_term(name, monkeypatch):
    monkeypatch.setattr("sm_crossed.inference.means.grid.SMALL_GRID", 0)
    assert_as_stored(CALLS[name](), name, 2e-4, 2e-5)


def test_the_grid_of_many_factors_is_never_built(data):
    """It would have 4³⁰ cells."""
    codes = np.random.default_rng(0).choice(list("abcd"), (30, len(data)))
    factors = {f"f{number}": column for number, column in enumerate(codes)}
    found = fit(f"y ~ b + {' + '.join(factors)} + (1 | item)", data.assign(**factors))
    expected = found.fe_params["Intercept"] + found.fe_params.filter(like="f").sum() / 4
    assert found.emmeans("b").table.estimate["no"] == pytest.approx(expected)


def test_mvt_for_all_pairs_of_a_balanced_design_is_tukeys_method():
    """Their correlation matrix is singular."""
    means = fit("angle ~ factor(temp) + (1 | recipe:replicate)", load("lme4:cake")).emmeans(
        "temp", at={"temp": [175, 185, 195, 205]}
    )
    found = means.pairs("mvt")
    assert_allclose(found[["p", "lower"]], means.pairs()[["p", "lower"]], atol=2e-3, rtol=5e-3)
    assert found.equals(means.pairs("mvt"))


@pytest.mark.parametrize(
    ("values", "cubic"), [([0, 1, 2, 3], [-1, 3, -3, 1]), ([0, 1, 2, 3, 4, 5], [-5, 7, 4, -4, -7, 5])]
)
def test_polynomials_have_the_textbooks_weights(data, values, cubic):
    means = fit("y ~ poly(x, 3) + (1 | item)", data).emmeans("x", at={"x": values})
    assert means.contrast("poly").estimate["cubic"] == pytest.approx(means.table.estimate @ cubic)


def test_joint_tests_of_all_factors_are_the_type_3_tests(data):
    found = fit("y ~ a * b + arm + (a | subject)", data)
    joint = found.emmeans(["a", "b", "arm"]).joint_tests()
    assert list(joint.index) == ["a", "b", "arm", "a:b"]
    assert_allclose(joint, found.anova(), rtol=1e-6)


def test_joint_tests_of_slopes_leave_out_what_the_model_fixes_at_zero(data):
    found = fit("y ~ a * x + b + (1 | subject)", data)
    assert_allclose(found.emtrends("x", ["a", "b"]).joint_tests(), found.anova().loc[["a:x"]], rtol=1e-6)


@pytest.mark.parametrize("term", ["x", "I(x + 1e6)", "log(x + 10)", "center(x, by = item)"])
def test_a_slope_is_the_derivative(data, term):
    found = fit(f"y ~ {term} + (1 | subject)", data)
    derivative = 1 / (data.x.mean() + 10) if "log" in term else 1
    assert found.emtrends("x").table.estimate.item() == pytest.approx(derivative * found.fe_params.iloc[1], rel=1e-5)


def test_letters_show_which_pairs_differ():
    means = fit("angle ~ recipe + factor(temp) + (1 | recipe:replicate)", load("lme4:cake")).emmeans("temp", "recipe")
    for recipe, table in means.letters().groupby("recipe"):
        shared = [bool(set(first) & set(second)) for first, second in combinations(table.letters, 2)]
        assert shared == list(means.pairs().p.xs(recipe, level="recipe") >= 0.05)
        assert 0 < sum(shared) < len(shared)
    assert compact_letters(np.array([3, 1, np.nan, 2]), np.array([1, 0, 0, 0, 0, 0], bool)) == ["b", "a", "", "ab"]


def test_a_random_factors_means_and_their_differences_solve_the_mixed_model_equations(data):
    found = fit("y ~ arm + b + x + (1 | subject) + (1 | item)", data)
    dummies = [pd.get_dummies(data[name], dtype=float) for name in ("subject", "item")]
    columns = np.hstack([found.model.exog, *dummies])
    penalties = np.r_[
        np.zeros(4), np.repeat(found.scale / found.varcorr().set_index("group").vcov[["subject", "item"]], [20, 12])
    ]
    inverse = np.linalg.inv(columns.T @ columns + np.diag(penalties))
    means = found.emmeans("subject")
    arms = data.groupby("subject").arm.first()
    assert sorted(means.index) == list(arms.items())
    subjects = means.index.get_level_values("subject")
    rows = np.zeros((20, 36))
    rows[:, :4] = [[1, arms[subject] != "control", 0.5, data.x.mean()] for subject in subjects]
    rows[np.arange(20), 4 + arms.index.get_indexer(subjects)] = 1
    for table, weights in ((means.table, rows), (means.contrast("consec"), np.diff(rows, axis=0))):
        assert_allclose(table.estimate, weights @ inverse @ columns.T @ data.y, atol=1e-8)
        assert_allclose(table.se**2, found.scale * np.vecdot(weights @ inverse, weights), rtol=1e-7)


def test_a_random_factors_slopes_are_its_coefficients(data):
    found = fit("y ~ x + (x | subject)", data)
    assert_allclose(found.emtrends("x", "subject").table.estimate, found.coef().x, rtol=1e-8)


def test_a_combination_without_rows_has_the_variance_of_its_effect():
    data = load("nlme:Machines").query("Worker != 1 or Machine != 'B'")
    found = fit("score ~ Machine + (1 | Worker) + (1 | Worker:Machine)", data)
    table = found.emmeans("Machine", "Worker").table
    predicted = found.get_prediction(table.index.to_frame(), random=True, new_levels="zero")
    assert_allclose(table.estimate, predicted.predicted_mean)
    assert_allclose(table.se**2, predicted.se_obs**2 - found.scale)


@pytest.mark.parametrize("random", ["diag(0 + factor(k) | subject)", "(1 | subject) + (1 | k)"])
def test_a_covariate_is_at_its_mean_whatever_the_random_part_makes_of_it(data, random):
    data["k"] = data.x.abs().round().clip(upper=3) ** 2
    found = fit(f"y ~ b * k + {random}", data)
    assert_allclose(found.emmeans("b").table.estimate, found.predict({"b": ["no", "yes"], "k": [data.k.mean()] * 2}))


@pytest.mark.parametrize("weights", ["equal", "proportional"])
@pytest.mark.parametrize(
    "term", ["gaps.fillna('q')", "some_gaps.fillna('q')", "ifelse(is.na(gaps), 'q', gaps)", "C(codes.fillna(1))"]
)
def test_a_level_made_of_missing_values(data, term, weights):
    data["gaps"] = data.a.mask(data.a == "q")
    data["some_gaps"] = data.a.mask((data.a == "q") & (data.x > 2))
    data["codes"] = data.gaps.map({"p": 0, "r": 5})
    ours, plain = (fit(f"y ~ b * {a} + (1 | item)", data).emmeans("b", weights=weights).table for a in (term, "a"))
    assert_allclose(ours, plain, rtol=1e-5)


def test_interaction_of_a_numeric_column(data):
    data["dose"] = data.a.map({"p": 0, "q": 1, "r": 5})
    joined = fit("y ~ interaction(b, dose) + (1 | item)", data)
    assert_allclose(joined.emmeans("b").table, fit("y ~ b * a + (1 | item)", data).emmeans("b").table, rtol=1e-5)
    partial = joined.update(data=data.query("dose != 5 or b != 'yes'"))
    with pytest.warns(smc.IdentifiabilityWarning, match="1 of 3"):
        assert partial.emmeans("dose").table.estimate.isna().tolist() == [False, False, True]


def test_nested_levels_whose_labels_repeat():
    data = extended()
    data["number"] = "n" + data.site.str[-1]
    with pytest.warns(smc.IdentifiabilityWarning):
        found = fit("y ~ arm / number + a * arm + (1 | subject)", data)
    assert_allclose(found.emmeans("arm").table, model("nested").emmeans("arm").table, rtol=1e-5)


@pytest.mark.parametrize(
    ("response", "inverse"),
    [
        ("log(y + 5)", lambda v: np.exp(v) - 5),
        ("log(y / 1000, 3)", lambda v: 1000 * 3**v),
        ("1000 / y", lambda v: 1000 / v),
        ("-1 / y", lambda v: -1 / v),
        ("sqrt(y) * 2", lambda v: v**2 / 4),
    ],
)
def test_back_transform_inverts_the_response_as_written(data, response, inverse):
    means = fit(f"{response} ~ a + (1 | item)", data).emmeans("a")
    linear = means.table
    table = means.back_transform().table
    assert_allclose(table.estimate, inverse(linear.estimate))
    assert_allclose(table[["lower", "upper"]], np.sort(inverse(linear[["lower", "upper"]])))
    step = 1e-4 * linear.se
    assert_allclose(table.se, abs(inverse(linear.estimate + step) - inverse(linear.estimate - step)) / 2e-4, rtol=1e-6)
    with pytest.raises(smc.CrossedError, match="as it is written"):
        means.back_transform("log")


@pytest.mark.parametrize("response", ["log10(y)", "-log(y / 1000)", "scale(log(y))"])
def test_ratios_do_not_depend_on_how_the_logarithm_is_written(data, response):
    ours, plain = (fit(f"{y} ~ a + (1 | item)", data).emmeans("a") for y in (response, "log(y)"))
    options = {"null": 1.1, "alternative": "less", "ratios": True}
    assert_allclose(ours.contrast("consec", **options), plain.contrast("consec", **options), rtol=1e-5)
    assert_allclose(plain.contrast("consec", **options).t, plain.contrast("consec", null=np.log(1.1)).t)


def test_tables_say_what_was_done(data):
    pairs = by_b().pairs("holm", across_by=True).round(2)
    for text in (repr(pairs), pairs._repr_html_()):
        assert "Averaged over arm, time, with equal weights." in text
        assert f"At x = {data.x.mean():.6g}." in text
        assert "adjusted for 6 tests by Holm" in text
    assert "x interacts with time, so that term is tested where x is 0." in repr(model("factorial").anova())
    assert "site is nested in arm" in repr(model("nested").emmeans("arm"))
    coded = fit("y ~ dose + (1 | item)", data.assign(dose=data.a.map({"p": 1, "q": 2, "r": 3})))
    assert "write C(dose)" in repr(coded.emmeans("dose"))
    assert "mathjax_ignore" in by_b()._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model("factorial").emmeans("a", weights="flat"), "weights must be"),
        (lambda: model("factorial").emmeans("base"), "not a column"),
        (lambda: model("factorial").emmeans("a", "a"), "outside of by"),
        (lambda: model("factorial").emmeans("a", at={"b": "maybe"}), "maybe"),
        (lambda: model("nested").emmeans("arm", at={"site": "nowhere"}), "nowhere"),
        (lambda: model("factorial").emmeans("x").pairs(), "nothing to compare"),
        (lambda: model("factorial").emtrends("a"), r"Choose from \['x'\]"),
        (lambda: model("logged").emmeans("a").pairs(ratios=True), "Ratios are for"),
        (lambda: model("factorial").emtrends("x").back_transform(), "slope"),
        (lambda: model("factorial").anova(2, test="lrt"), "type 3"),
        (lambda: by_b().contrast("interaction"), "two or more crossed"),
        (lambda: by_b().contrast("helmert"), "takes one of"),
        (lambda: by_b().contrast("control", control="z"), "control must be"),
        (lambda: by_b().contrast({"c": {"p": 1, "z": -1}}), "one weight for each"),
        (lambda: by_b().contrast("consec", "tukey"), "mvt"),
        (lambda: by_b().contrast("consec", alternative="bigger"), "alternative"),
        (lambda: fit("(y - 12)^2 ~ a + (1 | item)", extended()).emmeans("a").back_transform(), "No inverse"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(smc.CrossedError, match=message):
        call()


@cache
def generalised(family):
    formula = {
        "binomial": "high ~ a * b + x + (1 | subject)",
        "poisson": "count ~ a + offset(log(w)) + x + (1 | item)",
        "ordinal": "grade ~ a * b + x + (1 | subject)",
    }[family]
    with warnings.catch_warnings(action="ignore", category=smc.SingularFitWarning):
        return smc.mixedglm(formula, extended(), family=family).fit(nagq=1)


GENERALISED_CALLS = {
    "logits": lambda: generalised("binomial").emmeans("a").table,
    "probabilities": lambda: generalised("binomial").emmeans("a").back_transform().table,
    "odds_ratios": lambda: generalised("binomial").emmeans("a").pairs(ratios=True),
    "risk_differences": lambda: generalised("binomial").emmeans("a").back_transform().pairs(),
    "binary_lrt": lambda: generalised("binomial").anova(3, test="lrt"),
    "rates": lambda: generalised("poisson").emmeans("a").back_transform().table,
    "latent": lambda: generalised("ordinal").emmeans("a", "b").table,
    "latent_joint": lambda: generalised("ordinal").anova().drop("x"),
}


@pytest.mark.parametrize("name", GENERALISED_CALLS)
def test_generalised_models_agree_with_r(name):
    assert_as_stored(GENERALISED_CALLS[name](), name, 5e-4, 6e-4 if "joint" in name else 1e-4)


def test_an_ordinal_models_terms_are_adjusted_for_its_thresholds():
    found = generalised("ordinal")
    assert found.anova(3, test="lrt").chisq["a:b"] == pytest.approx(found.drop1().chisq["a:b"], abs=1e-4)
    assert found.anova().chisq["x"] == pytest.approx(found.coef_table().t["x"] ** 2)
    assert found.anova(1).F["a:b"] == pytest.approx(found.anova(3).F["a:b"])
    with pytest.raises(smc.CrossedError, match="which='prob'"):
        found.emmeans("a").back_transform()


def test_a_separated_level_has_no_wald_test():
    data = extended()
    data.loc[data.a == "r", "high"] = 0
    with pytest.warns(smc.CrossedWarning):
        found = smc.mixedglm("high ~ a + b + (1 | subject)", data, family="binomial").fit()
    assert found.anova().p.isna().tolist() == [True, False]
    assert found.emmeans("a").pairs().p.isna().tolist() == [False, True, True]


def test_a_residual_structure_has_the_means_of_the_equal_mixed_model():
    data = load("nlme:Orthodont").drop([3, 10, 50])
    mixed = fit("distance ~ Sex * C(age) + (1 | Subject)", data)
    marginal = fit("distance ~ Sex * C(age)", data, residual="cs(age | Subject, hom = TRUE)")
    marginal = marginal.update(ddf="satterthwaite")
    for call in (lambda found: found.emmeans("age", "Sex").contrast("poly"), lambda found: found.anova(test="lrt")):
        assert_allclose(call(marginal), call(mixed), rtol=1e-3)


def test_robust_errors_reach_the_follow_ups_or_are_refused(data):
    found = smc.mixedlm("y ~ b + (1 | subject)", data).fit(cov_type="CR2", cluster="subject")
    assert_allclose(found.emmeans("b").pairs(reverse=True), found.coef_table()[1:])
    smaller = found.update(". ~ . - b")
    for call in (lambda: found.emmeans("subject"), lambda: found.anova(test="lrt"), lambda: smc.anova(smaller, found)):
        with pytest.raises(smc.CrossedError, match="CR2"):
            call()


def test_afexs_mixed_model_vignette():
    """The values that it prints for its final model."""
    data = real("fhch2010", "the R package afex")
    formula = "log(rt) ~ task * stimulus * density * frequency + (stimulus + frequency || id) + (task | item)"
    found = fit(formula, data, subset=data.correct == 1, contrasts="sum")
    terms = ["task", "task:frequency", "task:stimulus:density:frequency"]
    assert_allclose(
        found.anova().loc[terms, ["den_df", "F"]], [[43.51, 13.68], [74.09, 82.77], [578.77, 11.72]], atol=0.01
    )
    assert_allclose(found.anova(test="lrt").chisq[terms], [12.44, 53.81, 11.71], atol=0.01)
    options = {"by": ["stimulus", "task"], "ddf": "asymptotic"}
    pairs = found.emmeans("frequency", **options).pairs("holm", reverse=True, across_by=True)
    assert_allclose(pairs.t, [6.619, 3.807, -13.823, 3.941], atol=1e-3)
    joint = found.emmeans(["density", "frequency"], **options).joint_tests()
    assert_allclose(joint.F["density:frequency"], [14.806, 1.669, 3.656, 0.196], atol=2e-3)


@pytest.mark.parametrize("groups", [["subject"], ["subject", "b"]])
@pytest.mark.parametrize("weights", ["equal", "proportional"])
def test_group_means_are_held_as_their_columns_would_be(data, groups, weights):
    data["between"] = data.groupby(groups).x.transform("mean")
    data["within"] = data.x - data.between
    formula = "y ~ {between} * {within} + arm * {within} + I({within}^2) + b + (1 | subject)"
    stored = fit(formula.format(between="between", within="within"), data)
    names = ", ".join(groups)
    written = fit(formula.format(between=f"ave(x, {names})", within=f"center(x, by = interaction({names}))"), data)
    predictions = written.predict(data)
    for ours, theirs in [
        (written.emmeans("arm", "b", weights=weights), stored.emmeans("arm", "b", weights=weights)),
        (written.emmeans("arm", at={"x": 2}), stored.emmeans("arm", at={"within": 2 - data.x.mean()})),
        (written.emtrends("x", "arm"), stored.emtrends("within", "arm")),
    ]:
        assert_allclose(ours.table, theirs.table, rtol=1e-5, atol=1e-7)
    assert written.predict(data).equals(predictions)


def test_joint_tests_have_the_df_of_anova(data):
    found = fit("y ~ a + diag(a | subject)", data, contrasts="sum")
    assert_allclose(found.emmeans("a").joint_tests(), found.anova(), rtol=1e-9)


def test_other_spellings_of_an_adjustment():
    assert by_b().contrast("pairwise", "tukey").equals(by_b().pairs())
    assert by_b().contrast("control", "dunnett").equals(by_b().contrast("control", "mvt"))


def test_slopes_that_cannot_differ_have_no_joint_test():
    with pytest.raises(smc.CrossedError, match="slopes cannot differ by b"):
        model("covariate").emtrends("x", "b").joint_tests()


def test_a_related_level_without_rows_has_a_mean(data):
    ids = [*data.subject.unique(), "unmeasured"]
    related = pd.DataFrame(0.5 ** abs(np.subtract.outer(*2 * [np.arange(len(ids))])), ids, ids)
    found = fit("y ~ 1 + (1 | subject)", data, covariances={"subject": related})
    expected = found.coef("subject").Intercept
    assert_allclose(found.emmeans("subject").table.estimate[ids], expected[ids])


def test_members_have_no_means(data):
    found = fit("y ~ a + (1 | mm(subject, partner))", data.assign(partner=np.roll(data.subject, 40)))
    with pytest.raises(smc.CrossedError, match="several levels a row"):
        found.emmeans("subject")


def test_tukeys_intervals_are_each_on_their_own_df():
    table = model("factorial").emmeans(["a", "arm"]).pairs().sort_values("df").iloc[[0, 5, -1]]
    assert table.df.max() > 5 * table.df.min()
    critical = stats.studentized_range.isf(0.05, len(model("factorial").emmeans(["a", "arm"]).table), table.df)
    assert_allclose((table.upper - table.estimate) / table.se, critical / np.sqrt(2), rtol=1e-5)


def test_joint_tests_of_nested_factors_are_the_type_3_tests():
    joint = model("nested").emmeans(["arm", "site", "a"]).joint_tests()
    assert joint.index.tolist() == ["arm", "a", "arm:site", "arm:a"]
    assert_allclose(joint, model("nested").anova(), rtol=1e-6)


def test_effects_are_the_coefficients_of_sum_coding(data):
    found = fit("y ~ a + b + (1 | subject)", data, contrasts="sum")
    assert_allclose(found.emmeans("a").contrast("eff")[:-1], found.coef_table().filter(like="a[", axis=0))


def test_by_alone_names_the_means():
    assert model("covariate").emtrends("x", by="a").table.equals(model("covariate").emtrends("x", "a").table)


def test_outer_weights_count_within_the_parent_of_a_nested_factor():
    """The two are alike where the factors averaged over do not interact, as they are in emmeans."""
    outer, proportional = (model("nested").emmeans("arm", weights=name).table for name in ("outer", "proportional"))
    assert_allclose(outer, proportional)


def test_a_table_of_random_means_needs_no_covariances_among_them(data, monkeypatch):
    sparse_cells = data[(data.subject != "s04") | (data.b != "no")]
    found = fit("y ~ b + x + (1 | subject) + (x | subject:b)", sparse_cells)
    means = found.emmeans(["subject", "b"])
    with monkeypatch.context() as patch:
        patch.delattr("sm_crossed.fit.effects.Posterior.covariance_blocks")
        table = means.table
    assert_allclose(table, means.contrast(np.eye(len(table)))[table.columns])
