"""What must hold for any data: the dense likelihood, invariances, the ANOVA estimators and patsy's columns."""

import warnings

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.regression.mixed_linear_model import MixedLMParams

import sm_crossed as smc
from tests import dense
from tests.helpers import assert_same_fit, fit

pytestmark = pytest.mark.usefixtures("one_thread")

seeds = st.integers(0, 10**6)
SLOPES = "y ~ x + z + (1 + x | g) + (1 + z || h)"


def simulate(seed, rows=150):
    rng = np.random.default_rng(seed)
    g, h, (x, z) = rng.permutation(rows) % 15, rng.integers(14, size=rows), rng.normal(size=(2, rows))
    effects = rng.normal(size=(4, 15)) * rng.choice([0, 0.5, 1.5], (4, 1))
    y = 1 + x + effects[0, g] + effects[1, g] * x + effects[2, h] + effects[3, h] * z + rng.normal(size=rows)
    factors = {"a": rng.choice(["p", "q", "r"], rows), "b": rng.random(rows) < 0.5, "k": rng.integers(3, size=rows)}
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "h": h, "w": rng.uniform(0.5, 2, rows), **factors})


@given(seeds, st.booleans())
def test_a_fit_has_the_dense_likelihood_and_effects(seed, reml):
    data = simulate(seed)
    result = fit(SLOPES, data, reml, weights="w")
    fixed, relative = patsy.dmatrix("x + z", data), result.cov_re.to_numpy() / result.scale
    parts = (data.g, fixed[:, [0, 1]], relative[:2, :2]), (data.h, fixed[:, [0, 2]], relative[2:, 2:])
    random = sum(dense.term_covariance(codes.to_numpy(), *rest) for codes, *rest in parts)
    total, y = np.diag(1 / data.w) + random, data.y.to_numpy()
    estimates, covariance, _ = dense.gls(y, fixed, total)
    assert -2 * result.llf == pytest.approx(dense.deviance(y, fixed, total, reml), rel=1e-9)
    assert_allclose(result.fe_params, estimates, atol=1e-7)
    assert_allclose(result.bse_fe, np.sqrt(result.scale * covariance.diagonal()), rtol=1e-7)
    assert_allclose(
        result.fittedvalues, fixed @ estimates + random @ np.linalg.solve(total, y - fixed @ estimates), atol=1e-7
    )


@given(
    seeds, st.sampled_from([1e-4, 1, 1e5]), st.sampled_from([0, 2000]), st.sampled_from([(1e-8, 0), (1, 1e9), (1e6, 0)])
)
def test_units_and_origins_do_not_matter(seed, unit, origin, response):
    data, (stretch, shift) = simulate(seed), response
    plain = fit(SLOPES, data, reml=False)
    moved = fit(
        SLOPES, data.assign(x=unit * (data.x + origin), z=data.z / unit, y=stretch * data.y + shift), reml=False
    )
    assert moved.llf + len(data) * np.log(stretch) == pytest.approx(plain.llf, abs=1e-4)
    assert moved.is_singular() == plain.is_singular()
    assert_allclose(moved.fe_params[1:] * [unit, 1 / unit] / stretch, plain.fe_params[1:], atol=1e-4)
    assert_allclose(moved.coef_table()[["t", "df"]][1:], plain.coef_table()[["t", "df"]][1:], rtol=1e-3, atol=1e-3)


@given(seeds)
def test_row_order_term_order_and_labels_do_not_matter(seed):
    data = simulate(seed)
    other = data.sample(frac=1, random_state=seed).assign(
        g=lambda d: "g" + (7 * d.g % 15).astype(str), h=lambda d: -d.h / 2
    )
    first, second = fit(SLOPES, data), fit("y ~ (z || h) + z + (x + 1 | g) + x", other)
    assert_same_fit(first, second)
    assert first.is_singular() == second.is_singular()
    assert_allclose(first.fittedvalues, second.fittedvalues.sort_index(), atol=1e-4)


@given(seeds)
def test_double_bars_equal_their_spelled_out_terms(seed):
    data = simulate(seed)
    short, spelled = fit("y ~ x + (x + z || g)", data), fit("y ~ x + (1 | g) + (0 + x | g) + (0 + z | g)", data)
    assert_same_fit(short, spelled)
    pd.testing.assert_frame_equal(short.varcorr(), spelled.varcorr(), atol=1e-5)
    pd.testing.assert_frame_equal(short.ranef(), spelled.ranef(), atol=1e-5)


@given(seeds, st.integers(4, 9), st.integers(4, 9), st.integers(2, 3))
def test_balanced_designs_equal_the_anova_estimators(seed, rows, columns, repeats):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=(rows, columns, repeats)) + 2 * np.arange(rows)[:, None, None] - 3 * np.arange(columns)[:, None]
    g, h, _ = np.indices(y.shape).reshape(3, -1)
    by_row, by_column = y.mean((1, 2), keepdims=True), y.mean((0, 2), keepdims=True)
    within = ((y - by_row - by_column + y.mean()) ** 2).sum() / (y.size - rows - columns + 1)
    expected = [means.var(ddof=1) - within * means.size / y.size for means in (by_row, by_column)]
    result = fit("y ~ (1 | g) + (1 | h)", {"y": y.ravel(), "g": g, "h": h})
    assert_allclose(result.varcorr().vcov, [*expected, within], rtol=2e-5)


VARIABLES = [
    "x",
    "z",
    "a",
    "b",
    "C(k)",
    "C(k, Sum)",
    "C(a, Treatment('q'))",
    "np.exp( x/2 )",
    "bs(z, df=4)",
    "center(w)",
]
operands = st.sampled_from(VARIABLES)
expressions = st.recursive(
    operands,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("++*:/-"), inner) | st.builds("({} + z)**2".format, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=80)
@given(expressions, st.sampled_from(["", "0 + ", "- 1 + "]))
def test_columns_and_names_are_patsys(terms, intercept):
    data = simulate(0, 400)
    try:
        expected = patsy.dmatrix(intercept + terms, data, return_type="dataframe")
    except (patsy.PatsyError, AssertionError):
        return  # No columns at all, or an interaction with nothing.
    with warnings.catch_warnings(action="ignore", category=smc.CrossedWarning):
        model = smc.mixedlm(f"y ~ {intercept}{terms} + (1 | g)", data)
    assert list(model._recipe.fixed.names) == list(expected.columns)
    assert_allclose(model.exog, expected[model.exog_names], atol=1e-12)
    assert np.linalg.matrix_rank(expected) == model.k_fe
    assert_allclose(patsy.dmatrices(model.formula, data)[1], expected, atol=1e-12)


@settings(max_examples=8)
@given(seeds, st.booleans(), st.sampled_from(["(1 + x | g)", "(1 | g) + (1 + z || h)", "(1 + x | g) + (1 | g:k)"]))
def test_stock_has_the_same_likelihood_and_no_better_optimum(seed, reml, random):
    ours = fit(f"y ~ x + {random}", simulate(seed, 120), reml)
    stock, rng = ours.model.to_statsmodels(), np.random.default_rng(seed)
    root, variances = rng.normal(size=(stock.k_re, stock.k_re)), rng.uniform(0.1, 2, stock.k_vc)
    theirs = MixedLMParams.from_components(cov_re=root @ root.T + 0.1 * np.eye(stock.k_re), vcomp=variances)
    whole = np.diag(np.append(np.zeros(stock.k_re), variances))
    whole[: stock.k_re, : stock.k_re] = theirs.cov_re
    assert ours.model.loglike(MixedLMParams.from_components(cov_re=whole)) == pytest.approx(
        stock.loglike(theirs), rel=1e-9
    )
    with warnings.catch_warnings(action="ignore"):
        found = stock.fit(reml=reml, method="bfgs").params_object
    whole = np.diag(np.append(np.zeros(stock.k_re), found.vcomp))
    whole[: stock.k_re, : stock.k_re] = found.cov_re
    assert ours.model.loglike(MixedLMParams.from_components(cov_re=whole)) < ours.llf + 1e-7
