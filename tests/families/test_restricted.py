"""REML for generalised models, against glmmTMB, the linear model and a dense derivation. The data are synthetic."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.data import FIXTURES

DATA = pd.DataFrame(json.loads((FIXTURES / "generalised.json").read_text())["data"])
STORED = json.loads((FIXTURES / "restricted.json").read_text())
CROSSED = "a + b + x + (1 | subject) + (1 | item)"


def sds(fit):
    return fit.varcorr().query("term2.isna() and group != 'Residual'").sdcor


@pytest.mark.parametrize("name", STORED["cases"])
def test_against_glmmtmb(name):
    case = STORED["cases"][name]
    fit = smc.mixedglm(case["formula"], DATA, **case["arguments"]).fit(nagq=1, reml=True)
    assert fit.converged
    assert_allclose(fit.llf, case["llf"], atol=2e-5, rtol=0)
    assert_allclose(fit.fe_params, case["estimate"], atol=1e-4)
    assert_allclose(fit.bse_fe, case["se"], rtol=1e-3)
    assert_allclose(sds(fit), case["sds"], rtol=1e-3)


def test_the_test_of_the_only_random_term():
    case = STORED["ranova"]
    table = smc.mixedglm(case["formula"], DATA, "gamma").fit(reml=True).ranova()
    assert_allclose(table.loglik, case["llf"][1], atol=2e-5)
    assert_allclose(table.chisq, -2 * np.diff(case["llf"]), atol=5e-5)


def test_the_gaussian_family_is_the_linear_model():
    linear = smc.mixedlm(f"amount ~ {CROSSED}", DATA).fit()
    fit = smc.mixedglm(f"amount ~ {CROSSED}", DATA, "gaussian").fit(reml=True)
    assert_allclose(fit.llf, linear.llf, atol=1e-5, rtol=0)
    assert_allclose(fit.fe_params, linear.fe_params, rtol=1e-4)
    assert_allclose(sds(fit), sds(linear), rtol=1e-4)


def test_thresholds_are_integrated_out_as_an_intercept_is():
    binary = smc.mixedglm(f"hit ~ {CROSSED}", DATA, "binomial").fit(nagq=1, reml=True)
    ordinal = smc.mixedglm(f"hit ~ {CROSSED}", DATA, "ordinal").fit(nagq=1, reml=True)
    assert_allclose(ordinal.llf, binary.llf, atol=1e-5, rtol=0)
    table = pd.concat([ordinal.coef_table(part="thresholds"), ordinal.coef_table()])
    assert_allclose(table.estimate * [-1, 1, 1, 1, 1], binary.fe_params, atol=1e-4)
    assert_allclose(table.se, binary.bse_fe, rtol=1e-3)


def test_reversed_ratings_reverse_the_fit():
    fits = [smc.mixedglm(f"{y} ~ {CROSSED}", DATA, "ordinal").fit(reml=True) for y in ("rating", "I(6 - rating)")]
    assert_allclose(fits[0].llf, fits[1].llf, atol=1e-5, rtol=0)
    assert_allclose(fits[0].fe_params, -fits[1].fe_params, atol=1e-4)


def test_separation_is_reported_as_it_is_under_ml():
    data = DATA.assign(hit=DATA.hit.where(DATA.a != "r", 1))
    with pytest.warns(smc.IdentifiabilityWarning, match=r"no bound on 'a\[T.r\]'"):
        fit = smc.mixedglm(f"hit ~ {CROSSED}", data, "binomial").fit(nagq=1, reml=True)
    assert fit.converged
    assert fit.bse_fe.isna().tolist() == [False, False, True, False, False]


def test_fixed_effects_are_compared_by_ml():
    model = smc.mixedglm(f"count ~ {CROSSED}", DATA, "poisson")
    fit = model.fit(nagq=1, reml=True)
    by_ml = model.fit(nagq=1)
    assert_allclose(fit.drop1().chisq, by_ml.drop1().chisq, atol=1e-4)
    assert_allclose(smc.anova(fit.update(". ~ . - x"), fit).chisq.iloc[1], by_ml.drop1().chisq["x"], atol=1e-4)


def test_a_saved_fit_keeps_its_criterion():
    fit = smc.mixedglm(f"rating ~ {CROSSED}", DATA, "ordinal").fit(reml=True)
    again = pickle.loads(pickle.dumps(fit))
    assert "fit by REML" in str(again.summary())
    assert_allclose(again.bse, fit.bse, rtol=1e-4)
    assert_allclose(again.update().llf, fit.llf, atol=1e-6, rtol=0)


def test_the_iterative_solver():
    model = smc.mixedglm(f"count ~ {CROSSED}", DATA, "poisson")
    exact, iterative = (model.fit(nagq=1, reml=True, solver=solver) for solver in ("exact", "iterative"))
    assert_allclose(iterative.fe_params, exact.fe_params, atol=1e-3)
    assert_allclose(iterative.bse_fe, exact.bse_fe, rtol=1e-2)


def test_quadrature_is_refused():
    with pytest.raises(smc.CrossedError, match="REML takes Laplace's"):
        smc.mixedglm("hit ~ x + (1 | subject)", DATA, "binomial").fit(nagq=9, reml=True)


@pytest.mark.parametrize(("response", "family"), [("count", "negativebinomial"), ("rating", "ordinal")])
def test_the_bootstrap_refits_by_reml(response, family):
    fit = smc.mixedglm(f"{response} ~ x + (1 | item)", DATA, family).fit(reml=True)
    draws = fit.parametric_bootstrap(3, seed=1).draws
    for replicate, values in fit.simulate(3, seed=1).items():
        refit = fit.update(data=DATA.assign(**{response: values}))
        assert_allclose(
            draws.loc[replicate, ["sd_Intercept|item", "x"]], [*sds(refit), refit.fe_params["x"]], atol=1e-4
        )


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("I(x > 0) ~ x + (1 | item)", {"family": "binomial"}, "no bound on"),
        ("I(count + (b == 'yes')) ~ x + (1 | item)", {"family": "poisson", "hurdle": "~ b"}, "no bound on"),
        ("hit ~ a + (1 | a)", {"family": "binomial"}, "cannot"),
    ],
)
def test_what_the_data_cannot_determine_is_named(formula, arguments, message):
    with warnings.catch_warnings(record=True, action="always") as caught:
        smc.mixedglm(formula, DATA, **arguments).fit(nagq=1, reml=True)
    assert any(message in str(one.message) for one in caught if one.category is smc.IdentifiabilityWarning)
