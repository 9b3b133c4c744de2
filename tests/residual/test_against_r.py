"""mmrm's and nlme's answers, which tests/fixtures/residuals.R writes."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg
from statsmodels.stats import multivariate

import sm_crossed as smc
from tests.data import FIXTURES, load

ANSWERS = json.loads((FIXTURES / "residuals.json").read_text())
TRIAL = pd.DataFrame(ANSWERS["trial"])

REPEATED = {
    "us": "us(visit | id)",
    "us-ml": "us(visit | id)",
    "us-weights": "us(visit | id)",
    "us-by": "us(visit | id, by = arm)",
    "cs": "cs(visit | id, hom = TRUE)",
    "csh": "cs(visit | id)",
    "toep": "toep(visit | id, hom = TRUE)",
    "toeph": "toep(visit | id)",
    "ar1": "ar1(visit | id)",
    "ar1h-by": "ar1(visit | id, hom = FALSE, by = arm)",
    "ou": "ou(week | id)",
}
# R puts the covariate before the factors.
R_ORDER = [0, 8, *range(1, 8)]
TESTS = {
    "satterthwaite": {"ddf": "satterthwaite"},
    "kenward_roger": {"ddf": "kenward-roger"},
    "robust": {"cov_type": "CR2", "cluster": "id"},
}


@cache
def repeated(case, tests="satterthwaite"):
    weights = "w" if case == "us-weights" else None
    model = smc.mixedlm("y ~ base + arm * visit", TRIAL, residual=REPEATED[case], weights=weights)
    return model.fit(reml=case != "us-ml", **TESTS[tests])


@pytest.mark.parametrize("case", REPEATED)
def test_estimates_are_mmrm_s(case):
    fit = repeated(case)
    answer = ANSWERS["mmrm"][case]
    assert fit.converged
    assert_allclose(-2 * fit.llf, answer["deviance"], rtol=0, atol=1e-6)
    assert_allclose(fit.fe_params.iloc[R_ORDER], answer["estimate"], atol=1e-5)
    # For continuous time, mmrm gives the covariance of two rows that are one unit apart.
    covariance = fit.residual_cov().iloc[:2, :2] if case == "ou" else fit.residual_cov()
    assert_allclose(covariance, answer["covariance"], atol=1e-4)


@pytest.mark.parametrize(
    "case, tests", [(case, tests) for case in REPEATED for tests in TESTS if ANSWERS["mmrm"][case][tests]]
)
def test_tests_are_mmrm_s(case, tests):
    fit = repeated(case, tests)
    answer = ANSWERS["mmrm"][case][tests]
    table = fit.coef_table()
    assert_allclose(table.se.iloc[R_ORDER], answer["se"], rtol=2e-5)
    assert_allclose(table.df.iloc[R_ORDER], answer["df"], rtol=1e-4)
    interaction = fit.f_test(np.eye(len(table))[table.index.str.contains(":")])
    if tests == "robust":  # mmrm has the Wald statistic without Hotelling's factor.
        factor = interaction.df_denom / (interaction.df_denom + interaction.df_num - 1)
        assert_allclose(float(interaction.fvalue), answer["F"] * factor, rtol=1e-4)
    else:
        assert_allclose([float(interaction.fvalue), interaction.df_denom], [answer["F"], answer["den_df"]], rtol=1e-4)


def test_a_robust_f_test_of_complete_rows_is_hotelling_s():
    wide = TRIAL.pivot(index="id", columns="visit", values="y").dropna()
    fit = smc.mixedlm("y ~ visit + (1 | id)", TRIAL[TRIAL.id.isin(wide.index)]).fit(cov_type="CR2")
    exact = multivariate.test_mvmean(np.diff(wide))
    assert_allclose(fit.anova().iloc[0], [*exact.df, exact.statistic, exact.pvalue])


def test_a_robust_f_test_has_the_df_of_its_definition():
    """In whitened rows, the estimate is a quadratic form in independent normal numbers."""
    fit = repeated("us", "robust")
    rows = TRIAL.dropna()
    covariance = fit.residual_cov()
    blocks = [covariance.loc[own.visit, own.visit] for _, own in rows.groupby("id")]
    fixed = np.linalg.solve(np.linalg.cholesky(linalg.block_diag(*blocks)), fit.model.exog)
    hypothesis = np.eye(fixed.shape[1])[fit.fe_params.index.str.contains(":")]
    weights = np.linalg.qr((hypothesis @ np.linalg.pinv(fixed)).T)[0].T
    residuals = np.eye(len(fixed)) - fixed @ np.linalg.pinv(fixed)
    scores = np.array(
        [
            weights[:, own] @ linalg.fractional_matrix_power(residuals[own][:, own], -0.5) @ residuals[own]
            for own in rows.groupby("id").indices.values()
        ]
    )
    pairs = np.einsum("isn,jtn->ijst", scores, scores)
    variance = np.einsum("ijst,ijts", pairs, pairs) + np.einsum("ijss,ijtt", pairs, pairs)
    assert fit.f_test(hypothesis).df_denom == pytest.approx(3 * 4 / variance - 2)


@pytest.mark.parametrize("case", ["us", "us-by", "toeph", "ar1", "ar1h-by", "ou"])
def test_missed_visits_are_predicted_as_by_mmrm(case):
    predicted = repeated(case).predict(TRIAL[TRIAL.y.isna()], random=True)
    assert_allclose(predicted, ANSWERS["mmrm"][case]["predicted"], atol=1e-4)


@pytest.mark.parametrize(
    "case, data, formula, residual, dispersion",
    [
        ("orthodont", "Orthodont", "distance ~ age * Sex + (age | Subject)", None, "~ Sex"),
        ("milk", "Milk", "protein ~ Time + (1 | Cow)", "ar1(Time | Cow)", None),
        ("ovary", "Ovary", "follicles ~ Time + (1 | Mare)", "ou(Time | Mare)", "~ Time"),
        (
            "dialyzer",
            "Dialyzer",
            "rate ~ pressure + I(pressure^2)",
            "cs(index | Subject, hom = TRUE)",
            "~ log(pressure)",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
def test_fits_are_nlme_s(case, data, formula, residual, dispersion):
    answer = ANSWERS["nlme"][case]
    fit = smc.mixedlm(formula, load(f"nlme:{data}"), residual=residual, dispersion=dispersion).fit(
        reml=case != "ovary", ddf="satterthwaite"
    )
    assert_allclose(-2 * fit.llf, answer["deviance"], rtol=0, atol=1e-5)
    assert len(fit.confint(method="wald")) == answer["parameters"]
    assert_allclose(np.sort(fit.fe_params), np.sort(answer["estimate"]), rtol=1e-4)
    assert_allclose(np.sort(fit.bse_fe), np.sort(answer["se"]), rtol=1e-4)
    assert_allclose(fit.fittedvalues[:30], answer["fitted"], rtol=1e-4)
    if case != "dialyzer":  # For compound symmetry, nlme whitens by another root.
        # Where series differ in length, nlme can start one a row too early. The first 18 rows are clear of that.
        assert_allclose(fit._fit.scaled_residuals[:18], answer["whitened"][:18], atol=1e-3)
