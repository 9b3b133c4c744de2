"""`smc.pool`, against mice and mitml on tables that mice imputed."""

import json
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import zscore

import sm_crossed as smc

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
FIXTURES = Path(__file__).parent.parent / "fixtures"
R = json.loads((FIXTURES / "pooled.json").read_text())
LINEAR = "y ~ a + arm + x + offset(base) + (1 | subject) + (1 | item)"
COLUMNS = ["estimate", "se", "df", "fmi"]


@cache
def tables():
    found = []
    for imputed in R["imputed"]:
        table = pd.read_csv(FIXTURES / "synthetic_unbalanced.csv")
        for name, rows in R["gaps"].items():
            table.loc[rows, name] = imputed[name]
        found.append(table.assign(high=table.y > 12))
    return found


@cache
def linear():
    return smc.pool(smc.mixedlm(LINEAR, table, weights="w").fit() for table in tables())


@cache
def binary():
    models = (smc.mixedglm("high ~ a + x + (1 | subject)", table, "binomial") for table in tables())
    return smc.pool(model.fit(nagq=9, ddf="asymptotic") for model in models)


def test_a_linear_model_agrees_with_mice_and_mitml():
    pooled = linear()
    assert_allclose(pooled.coef_table()[COLUMNS], R["linear"], rtol=1e-4)
    assert_allclose(pooled.varcorr().vcov, R["variances"], rtol=1e-4)
    assert_allclose(pooled.anova().loc["a", ["F", "num_df", "den_df", "p"]], R["linear_a"], rtol=1e-4)
    means = pooled.emmeans("a")
    assert_allclose(means.table[COLUMNS[:3]], np.array(R["means"])[:, :3], rtol=1e-4)
    assert_allclose(means.pairs()[COLUMNS[:3]], np.array(R["pairs"])[:, :3], rtol=1e-4)


def test_a_generalised_model_agrees_with_mitml():
    assert_allclose(binary().coef_table()[COLUMNS], R["binary"], rtol=1e-3)
    for pooled, name in [(binary(), "binary_a"), (smc.pool(binary().fits[:2]), "binary_a_of_two")]:
        assert_allclose(pooled.anova().loc["a", ["F", "num_df", "den_df", "p"]], R[name], rtol=2e-3)


def test_another_predictors_terms_are_tested():
    models = [smc.mixedlm("y ~ x + (1 | subject)", table, dispersion="~ a + x") for table in tables()[:3]]
    pooled = smc.pool(model.fit() for model in models)
    tests = pooled.anova(part="dispersion")
    slope = pooled.coef_table(part="dispersion").loc["x"]
    assert_allclose(tests.loc["x", ["F", "den_df", "p"]], [slope.t**2, slope.df, slope.p])
    # Robust errors and df are for the mean alone.
    assert_allclose(smc.pool(model.fit(cov_type="CR2") for model in models).anova(part="dispersion"), tests)
    with pytest.raises(smc.CrossedError, match="depend on the predictors' values"):
        pooled.anova(1, part="dispersion")


def test_a_null_of_zero_is_the_default_where_no_mean_can_be_zero():
    for means in (binary().average("a"), binary().fits[0].emmeans("a").back_transform()):
        assert_allclose(means.test(0), means.test(0.5))
        assert_allclose(means.test(0, within=0.1), means.test(0.5, within=0.1))


def test_every_route_gives_one_number():
    pooled = linear()
    slope = pooled.coef_table().loc["x"]
    assert_allclose(pooled.emtrends("x").table.iloc[0, :3], slope[:3], rtol=1e-6)
    assert_allclose(pooled.anova().loc["x", ["den_df", "p"]], slope[["df", "p"]])
    assert_allclose(pooled.emmeans("a").joint_tests().loc["a"], pooled.anova().loc["a"])
    assert_allclose(smc.table(pooled).frame.loc["x"], slope[["estimate", "se", "lower", "upper", "p"]])
    assert "AIC" not in str(smc.table(pooled)) + str(pooled)
    assert_allclose(smc.pool(pooled.fits[::-1]).anova(2), pooled.anova(2))
    assert_allclose(pickle.loads(pickle.dumps(pooled)).coef_table(), pooled.coef_table(), rtol=1e-6)


def test_risk_differences_follow_rubins_rules():
    each = pd.concat([fit.average("a").pairs().iloc[:1] for fit in binary().fits])
    variance = (each.se**2).mean() + 1.2 * each.estimate.var()
    assert_allclose(binary().average("a").pairs().iloc[0, :2], [each.estimate.mean(), variance**0.5])


@pytest.mark.parametrize("options", [{"ddf": "kenward-roger"}, {"cov_type": "CR2"}])
def test_each_fit_brings_its_own_errors_and_df(options):
    fits = [smc.mixedlm("y ~ arm + x + (1 | subject)", table).fit(**options) for table in tables()[:3]]
    each = pd.DataFrame([fit.coef_table().loc["x"] for fit in fits])
    between = 4 / 3 * each.estimate.var()
    total = (each.se**2).mean() + between
    complete = each.df.mean()
    observed = complete * (complete + 1) / (complete + 3) * (1 - between / total)
    df = 1 / ((between / total) ** 2 / 2 + 1 / observed)
    assert_allclose(smc.pool(fits).coef_table().loc["x", ["se", "df"]], [total**0.5, df])


def test_an_empty_cell_leaves_the_other_means():
    with pytest.warns(smc.IdentifiabilityWarning):
        fits = [smc.mixedlm("y ~ a * b + (1 | item)", one.query("a != 'r' or b != 'yes'")).fit() for one in tables()]
        table = smc.pool(fits).emmeans(["a", "b"]).table
        expected = np.mean([fit.emmeans(["a", "b"]).table.estimate for fit in fits], axis=0)
    assert_allclose(table.estimate, expected)
    assert list(table.se.isna()) == [False] * 5 + [True]


def test_a_coefficient_that_is_unbounded_in_one_fit_has_no_error():
    separated = tables()[1].assign(high=lambda table: table.high & (table.a != "r"))
    first = binary().fits[0]
    with pytest.warns(smc.CrossedWarning):
        pooled = smc.pool([first, first.update(data=separated)])
    assert list(pooled.coef_table().se.isna()) == [False, False, True, False]
    assert list(pooled.emmeans("a").pairs().se.isna()) == [False, True, True]


@pytest.mark.parametrize(
    ("terms", "changes", "message"),
    [
        ("x", {"formula": ". ~ . + b"}, "its formula"),
        ("a", {"contrasts": "sum"}, "its parameters"),
        ("x", {"reml": False}, "its criterion"),
        ("x", {"weights": "w"}, "its weights"),
        ("x", {"prior": "weak"}, "its prior"),
        ("x", {"variances": "w"}, "its known variances"),
        ("x", {"ddf": "kenward-roger"}, "their ddf"),
        ("x", {"dispersion": "~ arm"}, "its other formulas"),
        ("x", {"subset": np.arange(260) > 0}, "its number of rows"),
        ("a", {"data": tables()[1].replace({"a": {"p": "o"}})}, "the levels of a"),
        ("scale(x)", {}, r"what scale\(x\) learned"),
        ("poly(x, 2)", {}, r"what poly\(x, 2\) learned"),
        ("bs(x, df=4)", {}, "learned"),
        ("I(x - mean(x))", {}, "learned"),
        ("s(x)", {}, r"what s\(x\) learned"),
        ("zscore(x)", {}, "learned"),
        ("ave(scale(x), subject)", {}, "learned"),
    ],
)
def test_fits_that_do_not_match_are_refused_by_name(terms, changes, message):
    fit = smc.mixedlm(f"y ~ {terms} + (1 | subject)", tables()[0], eval_env={"zscore": zscore}).fit()
    with pytest.raises(smc.CrossedError, match=message):
        smc.pool([fit, fit.update(**{"data": tables()[1], **changes})])


def test_other_mistakes_are_refused():
    fit = binary().fits[0]
    models = [smc.mixedlm("y ~ C(b, [[-1], [k]]) + (1 | item)", tables()[0], eval_env={"k": k}) for k in (1, 2)]
    for call, message in [
        (lambda: smc.pool([fit]), "at least two"),
        (lambda: smc.pool(fit), "at least two"),
        (lambda: smc.pool(tables()), "Expected a fit"),
        (lambda: smc.pool([fit, fit.update(link="probit")]), "its family"),
        (lambda: smc.pool(model.fit() for model in models), "the coding"),
        (lambda: linear().anova(1), "type=3"),
        (lambda: smc.anova(linear(), linear()), "Expected a fit"),
    ]:
        with pytest.raises(smc.CrossedError, match=message):
            call()


def test_transforms_that_mean_the_same_in_every_fit_are_pooled():
    formula = "y ~ s(w, k = 3) + poly(base, 2) + center(x, subject) + ave(x, subject) + (1 | subject)"
    fits = [smc.mixedlm(formula, table.sample(frac=1, random_state=n)).fit() for n, table in enumerate(tables()[:2])]
    assert_allclose(smc.pool(fits).coef_table().estimate, (fits[0].fe_params + fits[1].fe_params) / 2)
