"""F tests, Kenward-Roger where R is no oracle, and comparisons of fits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sm_crossed as smc
from sm_crossed.inference.means.multiplicity import multivariate_t_tail, tukey_p
from tests import dense
from tests.data import load
from tests.helpers import fit


def dense_kenward_roger(fixed, pieces, values):
    """Standard errors and df for V = Σ valueᵢ pieceᵢ, from equations in Kenward and Roger (1997)."""
    precision = np.linalg.inv(np.tensordot(values, pieces, 1))
    weighted = precision @ fixed
    phi = np.linalg.inv(fixed.T @ weighted)
    projected = (precision - weighted @ phi @ weighted.T) @ pieces
    w = 2 * np.linalg.inv(np.einsum("aij,bji->ab", projected, projected))
    p = weighted.T @ pieces @ weighted
    bias = sum(
        w[a, b] * (weighted.T @ pieces[a] @ precision @ pieces[b] @ weighted - p[a] @ phi @ p[b])
        for a, b in np.ndindex(w.shape)
    )
    slopes = np.einsum("aii->ai", phi @ p @ phi)
    return np.sqrt(np.diag(phi + 2 * phi @ bias @ phi)), 2 * np.diag(phi) ** 2 / np.einsum(
        "ai,ab,bi->i", slopes, w, slopes
    )


@pytest.mark.parametrize(
    ("term", "patterns"),
    [
        ("diag(0 + b | subject)", [np.diag([1, 0]), np.diag([0, 1])]),
        ("diag(0 + b | subject, hom = TRUE)", [np.eye(2)]),
        ("cs(0 + b | subject, hom = TRUE)", [np.eye(2), 1 - np.eye(2)]),
    ],
)
def test_kenward_roger_with_weights_and_structures(data, term, patterns):
    found = fit(f"y ~ x + arm + {term} + (1 | item)", data, weights=100 * data.w)
    subject, item, columns = data.subject.to_numpy(), data.item.to_numpy(), found.model.exog_re
    pieces = [dense.term_covariance(subject, columns[:, :2], pattern) for pattern in patterns]
    pieces += [1.0 * (item[:, None] == item), np.diag(0.01 / data.w)]
    values = [found.cov_re.to_numpy()[:2, :2][pattern > 0][0] for pattern in patterns] + [
        found.cov_re.iloc[2, 2],
        found.scale,
    ]
    table = found.coef_table(ddf="kenward-roger")
    assert_allclose([table.se, table.df], dense_kenward_roger(found.model.exog, np.array(pieces), values), rtol=1e-7)


def test_kenward_roger_refuses_what_it_does_not_cover(data):
    with pytest.raises(smc.CrossedError, match="REML"):
        fit("y ~ x + (1 | item)", data, reml=False).anova(ddf="kenward-roger")
    with pytest.raises(smc.CrossedError, match=r"ar1\(0 \+ time \| subject\)"):
        fit("y ~ x + ar1(0 + time | subject)", data).coef_table(ddf="kenward-roger")


def test_degrees_of_freedom_at_a_zero_variance():
    found = fit("Yield ~ (1 | Batch)", load("lme4:Dyestuff2"))
    assert [found.coef_table(ddf).df.item() for ddf in ("satterthwaite", "kenward-roger")] == pytest.approx([29, 5])


@pytest.mark.parametrize("coding", ["Sum", "Helmert", "Treatment(1)"])
def test_f_tests_do_not_depend_on_the_coding(data, coding):
    plain = fit("y ~ a * b + a * x + (1 | subject)", data)
    coded = fit(f"y ~ C(a, {coding}) * C(b, {coding}) + C(a, {coding}) * x + (1 | subject)", data)
    assert_allclose(coded.anova(), plain.anova(), rtol=1e-5)
    for kind in (1, 2):
        assert_allclose(coded.anova(kind).F, plain.anova(kind).F, rtol=1e-5)


def test_anova_orders_by_size_and_refits_by_ml(data):
    small, large = (fit(f"y ~ {terms} + (1 | item)", data) for terms in ("x", "x + a"))
    table = smc.anova(large, small)
    assert list(table) == ["npar", "aic", "bic", "loglik", "deviance", "chisq", "df", "p"]
    assert list(table.index) == ["fit1", "fit0"]
    assert_allclose(table.loglik, [one.update(reml=False).llf for one in (small, large)])
    shuffled = large.update(data=data.sample(frac=1, random_state=0))
    assert_allclose(smc.anova(shuffled, small), table, rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "change", "arguments", "message"),
    [
        ("y ~ x", lambda d: d[1:], {}, "259 and 258|different rows"),
        ("y ~ base", lambda d: d, {}, "equally many"),
        ("log(y) ~ x", lambda d: d, {}, "different responses"),
        ("y ~ x", lambda d: d, {"weights": "w"}, "different weights"),
    ],
)
def test_fits_that_cannot_be_compared(data, formula, change, arguments, message):
    data.loc[1, "x"], data.loc[2, "base"] = np.nan, np.nan
    data.loc[2, ["y", "item"]] = data.loc[1, ["y", "item"]]
    first, second = fit("y ~ x + (1 | item)", data), fit(f"{formula} + (1 | item)", change(data), **arguments)
    with pytest.raises(smc.DataError, match=message):
        smc.anova(first, second)
    with pytest.raises(smc.DataError, match=message):
        first.r2_snijders_bosker(null=second)


def test_update(data):
    found = fit("y ~ x + (1 | item) + (1 | subject)", data, weights=data.w, reml=False)
    changed = found.update(". ~ . + a - (1 | item)", data[20:])
    assert changed.llf == pytest.approx(fit("y ~ x + a + (1 | subject)", data[20:], weights="w", reml=False).llf)


def test_separate_regressions_equal_least_squares(data):
    data = data.assign(x=data.x + 1e6)[~((data.item == "i03") & (data.b == "yes"))]
    with pytest.warns(smc.IdentifiabilityWarning, match="1 of 12 groups"):
        found = smc.lmlist("y ~ b + x | item", data)
    assert found.params.loc["i03"].isna().tolist() == [False, True, False]
    for item, columns in (("i03", ["x"]), ("i04", ["b[T.yes]", "x"])):
        rows = data[data.item == item].assign(**{"b[T.yes]": lambda d: d.b == "yes"})
        centred = rows[columns] - rows[columns].mean()
        slopes, squares = np.linalg.lstsq(centred.astype(float), rows.y - rows.y.mean())[:2]
        errors = np.sqrt(
            np.diag(np.linalg.inv((centred.T @ centred).astype(float))) * squares / (len(rows) - len(columns) - 1)
        )
        assert_allclose(pd.concat([found.params.loc[item, columns], found.bse.loc[item, columns]]), [*slopes, *errors])


def test_custom_contrasts_of_marginal_means(data):
    means = fit("y ~ a * b + (1 | item)", data).emmeans("a", by="b")
    table = means.table.estimate.unstack()
    found = means.contrast({"ends": [1, 0, -1], "middle": {"q": 1, "p": -0.5, "r": -0.5}})
    assert_allclose(found.estimate.unstack(), [table.loc["p"] - table.loc["r"], 1.5 * (table.loc["q"] - table.mean())])
    with pytest.raises(smc.CrossedError, match="one weight for each of the 3 means"):
        means.contrast([1, -1])
    with pytest.raises(smc.CrossedError, match="how y was transformed"):
        means.back_transform()


def test_update_keeps_the_subset(data):
    found = fit("y ~ x + (1 | item)", data, subset=data.x > 1)
    assert found.update(". ~ . + z", data.assign(z=data.base)[::-1]).nobs == found.nobs
    with pytest.raises(smc.DataError, match="subset"):
        found.update(data=pd.concat([data, data], ignore_index=True))


def test_anova_warns_of_fits_that_are_not_nested(data):
    with pytest.warns(smc.CrossedWarning, match="not nested"):
        smc.anova(fit("y ~ base + (1 | item)", data), fit("y ~ x + a + (1 | item)", data))


def test_one_row_determines_no_intercept_away_from_zero(data):
    with pytest.warns(smc.IdentifiabilityWarning):
        found = smc.lmlist("y ~ x | item", data.assign(item=["alone", *data.item[1:]]))
    assert found.params.loc["alone"].isna().all()
    assert found.t_test().df.tolist() == [11, 11]


def test_drop1_without_an_intercept_keeps_the_mean(data):
    assert_allclose(
        fit("y ~ 0 + a + b + (1 | item)", data).drop1(), fit("y ~ a + b + (1 | item)", data).drop1(), rtol=1e-6
    )


@pytest.mark.parametrize("count", [3, 6, 30])
def test_tukeys_p_equals_scipys_double_integral(count):
    t, df = np.array([0.3, 2, 3.5, 6, 15, 3, 4.5]), np.array([7.5, 1.2, 20, 40, 2, np.inf, 900])
    assert_allclose(tukey_p(count, t, df), stats.studentized_range.sf(np.sqrt(2) * t, count, df), rtol=1e-4)


def test_chi_squared_is_z_squared_under_kenward_roger(data):
    found = smc.mixedlm("y ~ x + (1 | subject) + (1 | item)", data).fit(ddf="kenward-roger")
    z = found.fe_params["x"] / found.bse_fe["x"]
    assert found.wald_test("x = 0", use_f=False).statistic == pytest.approx(z**2, rel=1e-10)


@pytest.mark.parametrize("terms", ["a + b", "a * b + x", "b + time + a:x"])
def test_type_2_is_the_same_without_an_intercept(data, terms):
    without, usual = (fit(f"y ~ {start} + {terms} + (1 | item)", data).anova(2) for start in (0, 1))
    assert_allclose(without[["num_df", "F"]], usual[["num_df", "F"]], rtol=1e-6)


@pytest.mark.parametrize("terms", ["a", "x + b + a"])
def test_one_hypothesis_has_one_df(data, terms):
    found = fit(f"y ~ {terms} + diag(a | subject)", data)
    for kind in (1, 2):
        assert_allclose(found.anova(kind).loc["a"], found.anova(3).loc["a"], rtol=1e-9)
    bases = ["a[T.q] = 0, a[T.r] = 0", "a[T.q] = a[T.r], 100 * a[T.r] = 0", "a[T.q] = a[T.r], a[T.r] = 0, a[T.q] = 0"]
    assert np.ptp([found.f_test(basis).df_denom for basis in bases]) < 1e-8


@pytest.mark.parametrize("terms", ["a", "a + x"])
@pytest.mark.parametrize("contrasts", ["treatment", "helmert"])
def test_f_test_of_a_term_has_the_df_of_anova(data, terms, contrasts):
    found = fit(f"y ~ {terms} + diag(a | subject)", data, contrasts=contrasts)
    test = found.f_test(np.eye(found.k_fe)[1:3])
    assert_allclose([test.df_denom, test.fvalue, test.pvalue], found.anova().loc["a", ["den_df", "F", "p"]], rtol=1e-9)


@pytest.mark.parametrize("tails", [1, 2])
@pytest.mark.parametrize("count", [2, 9, 20])
def test_the_multivariate_t_equals_dunnetts_integral(count, tails):
    """With correlations of ½, the tests are independent given the control's mean and the estimate of the SD."""
    t = np.array([-0.5 if tails == 1 else 0.5, 1.5, 2.5, 3.5, 5])
    control = np.linspace(-8, 8, 101)
    limits = np.sqrt(2) * t[:, None, None] * np.sqrt(stats.chi2.isf((np.arange(2000)[:, None] + 0.5) / 2000, 60) / 60)
    inside = stats.norm.cdf(limits - control) - (tails == 2) * stats.norm.cdf(-limits - control)
    expected = 1 - np.average(inside**count, axis=2, weights=stats.norm.pdf(control)).mean(axis=1)
    found = multivariate_t_tail(1 + np.eye(count), tails)(t, np.full(5, 60))
    assert_allclose(found, expected, atol=2e-3)
    assert_allclose(found, expected, rtol=0.03)


def test_under_double_bars_no_df_depends_on_the_order_of_levels(data):
    orders = (data.assign(a=pd.Categorical(data.a, np.roll(sorted(set(data.a)), shift))) for shift in (0, 1))
    first, second = (fit("y ~ a * b + (a || subject)", rows) for rows in orders)
    for kind in (1, 2, 3):
        assert_allclose(first.anova(kind), second.anova(kind), rtol=1e-5)


def test_a_probability_is_not_compared_with_a_density(data):
    data = data.assign(count=data.y.round() ** 2)
    counts = smc.mixedglm("count ~ x + (1 | subject)", data, "poisson").fit(nagq=1)
    normal = fit("count ~ x + (1 | subject)", data, reml=False)
    with pytest.raises(smc.CrossedError, match="density"):
        smc.anova(counts, normal)
    assert "discrete family" in str(smc.table(counts, normal))
