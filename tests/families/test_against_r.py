"""Generalised fits and their inference against glmmTMB, glmer and clmm, on synthetic data."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.data import FIXTURES

STORED = json.loads((FIXTURES / "generalised.json").read_text())
CASES = STORED["cases"]


@cache
def fitted(name):
    case = CASES[name]
    model = smc.mixedglm(case["formula"], pd.DataFrame(STORED["data"]), **case["arguments"])
    return model.fit(nagq=1) if case["nagq"] == 1 else model.fit(nagq=case["nagq"], ddf="asymptotic")


def having(key):
    return pytest.mark.parametrize("name", [name for name, case in CASES.items() if key in case])


@having("llf")
def test_the_likelihood_and_the_sds(name):
    fit = fitted(name)
    case = CASES[name]
    assert fit.converged
    assert fit.nagq == case["nagq"]
    assert_allclose(fit.llf, case["llf"], atol=2e-5, rtol=0)
    if "aic" in case:
        assert_allclose(fit.aic, case["aic"], atol=4e-5, rtol=0)
    variances = fit.varcorr().query("term2.isna()")
    for group, sds in case["sds"].items():
        assert_allclose(variances.sdcor[variances.group == group], sds, rtol=1e-3)


@having("parts")
def test_every_parts_coefficients_and_errors(name):
    for part, expected in CASES[name]["parts"].items():
        table = fitted(name).coef_table(part=part)
        assert_allclose((table.estimate - expected["estimate"]) / table.se, 0, atol=1e-3)
        # clmm's Hessian is by rough differences: its errors are up to 0.3% from the curvature of the profiles.
        assert_allclose(table.se, expected["se"], rtol=5e-3 if name.startswith("ordinal") else 1e-3)


@having("at_zero")
def test_modes_and_predictions(name):
    fit = fitted(name)
    case = CASES[name]
    new = pd.DataFrame(STORED["new"])
    modes = fit.ranef("subject").query("term == 'Intercept'").estimate
    assert_allclose(modes, case["modes"], atol=1e-3 * np.std(case["modes"]))
    assert_allclose(fit.predict(new), case["at_zero"], rtol=3e-4)
    assert_allclose(fit.predict(new, random=True), case["at_modes"], rtol=3e-4)


def test_the_modes_sds():
    assert_allclose(fitted("logit").ranef("subject").sd, CASES["logit"]["mode_sds"], rtol=1e-4)


@having("means")
def test_marginal_means_and_their_ratios(name):
    means = fitted(name).emmeans("a")
    tables = {"link": means.table, "response": means.back_transform().table, "ratios": means.pairs(ratios=True)}
    for scale, expected in CASES[name]["means"].items():
        for column, values in expected.items():
            assert_allclose(tables[scale][column], values, rtol=2e-3, atol=1e-4, err_msg=f"{scale}, {column}")


@having("wald")
def test_walds_tests(name):
    assert_allclose(fitted(name).anova(2).chisq, CASES[name]["wald"], rtol=2e-3)


@having("drop1")
def test_likelihood_ratios(name):
    assert_allclose(fitted(name).drop1().chisq.dropna(), CASES[name]["drop1"], atol=1e-4)


@having("r2")
def test_nakagawas_r2_and_the_icc(name):
    fit = fitted(name)
    assert_allclose(fit.r2_nakagawa()[["marginal", "conditional"]], CASES[name]["r2"], rtol=1e-3)
    assert_allclose(fit.icc()[["subject", "item"]].sum(), CASES[name]["icc"], rtol=1e-3)


@having("pearson")
def test_pearson_residuals(name):
    assert_allclose(fitted(name).resid_pearson[:12], CASES[name]["pearson"], atol=1e-4)


@having("deviance")
def test_deviance_residuals(name):
    assert_allclose(fitted(name).resid_deviance[:12], CASES[name]["deviance"], atol=1e-4)


@having("profile")
def test_profile_intervals(name):
    expected = CASES[name]["profile"]
    found = fitted(name).confint()
    for side in ("lower", "upper"):
        assert_allclose(found[side], expected[side], atol=1e-3)
