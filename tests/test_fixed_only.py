"""A formula with no random term gives lm's, glm's, glm.nb's, clm's or glmmTMB's fit."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sm_crossed as smc
from tests.data import FIXTURES, load

R = json.loads((FIXTURES / "fixed_only.json").read_text())
MODELS = {
    "lm": ("y ~ a + x + offset(w)", {"weights": "w"}),
    "binomial": ("high ~ a + x", {"family": "binomial"}),
    "poisson": ("count ~ a + x + offset(log(w))", {"family": "poisson"}),
    "glm.nb": ("count ~ a + x", {"family": "negativebinomial"}),
    "clm": ("grade ~ a + x", {"family": "ordinal"}),
    "inflated": ("count ~ a + x", {"family": "negativebinomial", "zero_inflation": "~ x"}),
    "gamma": ("y ~ a + x", {"family": "gamma", "link": "log", "dispersion": "~ b"}),
}


@pytest.fixture(scope="module")
def data():
    data = load("unbalanced")
    data.loc[[2, 39], "x"] = np.nan
    count = np.round((data.y - 10).clip(0) ** 2 * data.w)
    return data.assign(high=1 * (data.y > 12), count=count, grade=np.digitize(data.y, [10.5, 12, 14]))


def model_of(name, data, more=""):
    formula, arguments = MODELS[name]
    return (smc.mixedglm if "family" in arguments else smc.mixedlm)(formula + more, data, **arguments)


@pytest.mark.parametrize("name", MODELS)
def test_equals_r(name, data):
    fit = model_of(name, data).fit()
    table = fit.coef_table(None if name == "lm" else "asymptotic")
    assert_allclose([fit.llf, fit.aic], [R[name]["llf"], R[name]["aic"]], atol=1e-5)
    for column in R[name].keys() - {"llf", "aic"}:
        assert_allclose(table[column], R[name][column], rtol=1e-2 if column == "p" else 2e-4, atol=1e-5)
    assert "mixed" not in str(fit.summary())


@pytest.mark.parametrize("ddf", ["satterthwaite", "kenward-roger"])
def test_least_squares_has_its_exact_df(ddf, data):
    fit = model_of("lm", data).fit(ddf=ddf)
    assert_allclose(fit.coef_table().df, fit.nobs - fit.k_fe)
    assert fit.influence().equals(fit.influence(False))


@pytest.mark.parametrize("name", ["lm", "binomial"])
def test_is_the_null_model_of_a_random_term(name, data):
    mixed = model_of(name, data, " + (1 | item)").fit(**{"reml": False} if name == "lm" else {"nagq": 9})
    plain = mixed.update(". ~ . - (1 | item)")
    assert_allclose(smc.anova(plain, mixed).chisq.iloc[1], mixed.ranova().chisq.iloc[0], rtol=1e-6)
    assert_allclose(plain.update(". ~ . + (1 | item)").llf, mixed.llf)


def test_reml_of_a_gaussian_family_is_least_squares(data):
    linear, generalised = smc.mixedlm("y ~ a + x", data), smc.mixedglm("y ~ a + x", data, family="gaussian")
    first, second = linear.fit(), generalised.fit(reml=True)
    assert_allclose([second.llf, *second.bse_fe], [first.llf, *first.bse_fe], rtol=1e-5)


def test_formulas_mean_what_they_do_beside_a_random_term(data):
    """statsmodels would drop incomplete rows before it scales a column."""
    data = data.assign(y=data.y.mask(data.w > data.w.median()))
    plain, mixed = (smc.mixedlm(f"y ~ scale(w){more}", data) for more in ("", " + (1 | item)"))
    assert_allclose(plain.exog, mixed.exog)


@pytest.mark.parametrize("formula", ["y ~ 0", "y ~ 0 + offset(w)"])
def test_a_model_may_have_no_coefficient(formula, data):
    left = data.y - ("offset" in formula) * data.w
    assert_allclose(smc.mixedlm(formula, data).fit().scale, np.mean(left**2))


def test_a_poisson_model_may_have_no_parameter(data):
    fit = smc.mixedglm("count ~ 0 + offset(log(w))", data, family="poisson").fit()
    assert_allclose(fit.llf, stats.poisson.logpmf(data["count"], data.w).sum())
    assert "Log-likelihood" in str(fit.summary())
