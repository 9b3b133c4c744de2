"""Agreement with the stored answers of lme4, lmerTest, pbkrtest, emmeans, performance and mitml."""

import json
import re
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.regression.mixed_linear_model import MixedLMParams

import sm_crossed as smc
from tests.data import CASES, FIXTURES, fingerprint, load

STORED = json.loads((FIXTURES / "lme4.json").read_text())
BY_ID = {case["id"]: case for case in CASES}


def cases(check=None):
    chosen = [case["id"] for case in CASES if check is None or check in case["checks"] or check in case]
    return pytest.mark.parametrize("name", chosen)


@cache
def fitted(name):
    case = BY_ID[name]
    with warnings.catch_warnings(action="ignore", category=smc.CrossedWarning):
        model = smc.mixedlm(case["formula"], load(case["data"]), weights=case.get("weights"), offset=case.get("offset"))
        return model.fit(reml=case["reml"]), STORED["cases"][name]


def key(name):
    """One spelling for R's name of a column, term or factor, and for ours."""
    name = re.sub(r"(?<=\d\))\[(\d)\]", lambda match: str(int(match[1]) + 1), str(name))
    return ":".join(sorted(re.sub(r"\[T\.|[][() ]", "", name).split(":")))


def table(rows, like=None):
    """R's rows, in the order of our index."""
    frame = pd.DataFrame(rows)
    frame = frame.set_index(frame.pop("name").map(key)).drop(columns="_row", errors="ignore").astype(float)
    assert like is None or len(frame) == len(like)
    return frame if like is None else frame.loc[[key(name) for name in like]]


def covariances(rows):
    """Each entry of a table like VarCorr's, by its factor and its two terms."""
    return {
        (key(re.sub(r"\.\d$", "", group)), frozenset(key(term) for term in terms if not pd.isna(term))): value
        for group, *terms, value, _ in rows
        if value != 0 or pd.isna(terms[1])
    }


@pytest.mark.parametrize("name", STORED["data"])
def test_the_answers_are_for_these_data(name):
    assert fingerprint(name) == STORED["data"][name]


@cases()
def test_deviance_at_fixed_parameters(name):
    fit, stored = fitted(name)
    entries = covariances(row.values() for row in stored["elsewhere"]["varcorr"])
    variances = fit.varcorr().iloc[:-1].pipe(lambda rows: rows[rows.term2.isna()])
    labels = [(key(group), key(term)) for group, term in zip(variances.group, variances.term1, strict=True)]
    cov_re = np.array([[(g == h) * entries.get((g, frozenset({a, b})), 0) for g, a in labels] for h, b in labels])
    params = MixedLMParams.from_components(cov_re=cov_re / entries["Residual", frozenset()])
    assert -2 * fit.model.loglike(params) == pytest.approx(stored["elsewhere"]["deviance"], rel=1e-8)


@cases()
def test_optimum(name):
    fit, stored = fitted(name)
    assert fit.converged
    assert stored["deviance"] - 1e-4 < -2 * fit.llf < stored["deviance"] + 1e-7
    assert (fit.aic, fit.bic) == pytest.approx((stored["aic"], stored["bic"]), abs=1e-4)
    assert fit.is_singular() == stored["singular"]
    ours, theirs = covariances(fit.varcorr().to_numpy()), covariances(row.values() for row in stored["varcorr"])
    assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5 * fit.scale)


@cases()
def test_effects_and_conditional_sds(name):
    fit, stored = fitted(name)
    ours = {(key(group), key(level), key(term)): values for group, level, term, *values in fit.ranef().to_numpy()}
    for row in stored["ranef"]:
        found = ours[key(row["grpvar"]), key(row["grp"]), key(row["term"])]
        assert found == pytest.approx([row["condval"], row["condsd"]], rel=1e-4, abs=1e-4 * fit.scale**0.5)
    assert_allclose(fit.fittedvalues[:8], stored["fitted"], rtol=1e-5)
    assert_allclose(fit.summary().tables[3].iloc[0].astype(float), stored["quantiles"], atol=6e-4)


def assert_coefficients(ours, rows):
    theirs = table(rows, ours.index).to_numpy()
    assert_allclose(ours[["estimate", "se", "t"]], theirs[:, [0, 1, 3]], rtol=1e-4, atol=1e-5)
    assert_allclose(ours.df, theirs[:, 2], rtol=1e-3)
    assert_allclose(ours.p, theirs[:, 4], rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("name", [name for name, stored in STORED["cases"].items() if "coefficients" in stored])
def test_satterthwaite(name):
    fit, stored = fitted(name)
    assert_coefficients(fit.coef_table(), stored["coefficients"])


@cases("kenward_roger")
def test_kenward_roger(name):
    fit, stored = fitted(name)
    assert_coefficients(fit.coef_table(ddf="kenward-roger"), stored["kenward_roger"])


@cases("anova")
def test_f_tests(name):
    fit, stored = fitted(name)
    for kind, rows in stored["anova"].items():
        ours = fit.anova(ddf="kenward-roger") if kind == "kenward_roger" else fit.anova(type=int(kind))
        theirs = table(rows, ours.index)[["NumDF", "DenDF", "F value", "Pr(>F)"]]
        if kind in ("1", "2"):
            # lmerTest can give one hypothesis other df under each type. Ours are always those of its type 3.
            third = table(stored["anova"]["3"], ours.index)[theirs.columns]
            same = np.isclose(theirs["F value"], third["F value"], rtol=1e-8)
            theirs.loc[same] = third.loc[same].to_numpy()
        if name == "nested-fixed" and kind != "1":
            # lmerTest does not see that the a:b of a/b contains a, and so tests a at the first level of b alone.
            assert theirs["F value"]["a"] == pytest.approx(fit.wald_test_terms().table.statistic["a"], rel=1e-2)
            theirs.loc["a"] = json.loads((FIXTURES / "contrasts.json").read_text())["nested"][kind]
        assert_allclose(ours, theirs, rtol=1e-3, atol=1e-7, err_msg=f"type {kind}")


@cases("tests")
def test_likelihood_ratio_tests(name):
    fit, stored = fitted(name)
    ours = fit.drop1()
    assert len(ours) == len(stored["tests"]["drop1"])
    if len(ours):
        theirs = table(stored["tests"]["drop1"], ours.index)[["npar", "AIC", "LRT", "Pr(Chi)"]]
        assert_allclose(ours[["df", "aic", "chisq", "p"]], theirs, rtol=1e-4, atol=1e-6)
    ours, theirs = fit.ranova().sort_values("loglik"), table(stored["tests"]["ranova"]).sort_values("logLik")
    assert_allclose(ours[["npar", "loglik", "chisq", "df"]], theirs[["npar", "logLik", "LRT", "Df"]], atol=1e-4)


@cases("predict")
def test_predictions(name):
    fit, stored = fitted(name)
    stored, new = stored["predict"], load(BY_ID[name]["data"]).head(8)
    unseen = new.assign(**{column: "new" for column in stored["first"].split(":") if column != "recipe"})
    ours = {
        "fixed": fit.predict(new),
        "all": fit.predict(new, random=True),
        "some": fit.predict(new, random=[stored["first"]]),
        "unseen": fit.predict(unseen, random=True, new_levels="zero"),
        "fixed_se": fit.get_prediction(new).se_mean,
        "all_se": fit.get_prediction(new, random=True).se_mean,
    }
    for kind, values in ours.items():
        # Two terms on one factor trouble lme4's errors as crossed factors do.
        if stored[kind] is not None and (name, kind) != ("sleep-functions", "all_se"):
            assert_allclose(values, stored[kind], rtol=1e-4, err_msg=kind)


@cases("profile")
def test_profile_intervals(name):
    fit, stored = fitted(name)
    rows = {tuple(sorted(map(key, re.split(r"[|_]|(?<!\[T)\.", row["name"])))): row for row in stored["profile"]}
    ours = fit.confint()
    theirs = [rows[tuple(sorted(map(key, re.split(r"[|_]|(?<!\[T)\.", name))))] for name in ours.index]
    theirs = pd.DataFrame(theirs)[["2.5 %", "97.5 %"]].to_numpy()
    if name == "weights":
        # With weights, lme4's intervals for fixed effects collapse onto the estimate. test_intervals.py checks ours.
        ours, theirs = ours[: -fit.k_fe], theirs[: -fit.k_fe]
    assert_allclose((ours.to_numpy() - theirs) / np.diff(theirs), 0, atol=1e-3)


@cases("r2")
def test_nakagawa_and_icc(name):
    fit, stored = fitted(name)
    assert_allclose([*fit.r2_nakagawa()[::-1], fit.icc().sum()], stored["r2"], atol=1e-5)


@cases("mitml")
def test_snijders_bosker_at_level_one(name):
    fit, stored = fitted(name)
    assert fit.r2_snijders_bosker().level1.item() == pytest.approx(stored["mitml"], abs=1e-5)


@cases("pca")
def test_principal_components(name):
    fit, stored = fitted(name)
    for group, spreads in stored["pca"].items():
        assert_allclose(fit.singularity().components.loc[group].sd, spreads, atol=1e-4)


@cases("influence")
def test_influence(name):
    fit, stored = fitted(name)
    stored = stored["influence"]
    ours, theirs = fit.influence(stored["group"]), pd.DataFrame(stored["dfbetas"]).rename(columns=key)
    order = [ours.index.astype(str).get_loc(level) for level in theirs.name]
    assert_allclose(ours.cooks_d.iloc[order], stored["cooks"], rtol=2e-3, atol=1e-5)
    assert_allclose(ours.iloc[order, 1:], theirs[[key(name) for name in fit.fe_params.index]], atol=1e-3)


@cases("emmeans")
def test_marginal_means(name):
    fit, stored = fitted(name)

    def assert_same(ours, theirs, columns):
        assert_allclose(ours[columns], np.array(theirs, dtype=float)[:, -len(columns) :], rtol=1e-3, atol=2e-5)

    for request, theirs in zip(BY_ID[name]["emmeans"], stored["emmeans"], strict=True):
        means = fit.emmeans(request["factors"], request.get("by"), request.get("at"), ddf=request.get("ddf"))
        columns = ["estimate", "se", "df", "lower", "upper"]
        with warnings.catch_warnings(action="ignore", category=smc.IdentifiabilityWarning):
            assert_same(means.table, theirs["table"], columns)
            assert_same(means.pairs(request.get("adjust", "tukey")), theirs["pairs"], [*columns, "t", "p"])
        if request.get("response"):
            means = means.back_transform()
            assert_same(means.table, theirs["response"], columns)
            assert_same(means.pairs(ratios=True).assign(null=1), theirs["ratios"], [*columns, "null", "t", "p"])
            assert_allclose(means.pairs()[["estimate", "se"]], np.array(theirs["differences"])[:, :2], rtol=1e-4)
