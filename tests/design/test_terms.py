"""Predictors as lists of terms: one builder for all, and what it means for a term to belong to the mean."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from sm_crossed.design.assembly import assemble
from sm_crossed.design.build import evaluate
from sm_crossed.design.source import source_of
from sm_crossed.design.terms.predictors import GroupedTerm


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(4)
    subject, item = np.divmod(np.arange(120), 6)
    x = rng.normal(size=120)
    y = x + rng.normal(size=20)[subject] + 2 * rng.normal(size=6)[item] + rng.normal(size=120)
    return pd.DataFrame({"y": y, "x": x, "subject": subject, "item": item, "arm": np.where(subject % 2, "a", "b")})


def test_a_bar_term_in_another_predictor_is_built_like_the_means_and_then_refused(data):
    source = source_of("y ~ x + (1 | subject)", data, {}, {}, submodels={"dispersion": "~ arm + (1 + x | subject)"})
    design = assemble(*evaluate(source))
    fixed, random = design.recipe.predictors["dispersion"].terms
    assert (fixed.names, random.names) == (("Intercept", "arm[T.b]"), ("dispersion: Intercept", "dispersion: x"))
    assert random.grouping is design.recipe.random_terms[0].grouping
    even = design.take(np.flatnonzero(data.subject % 4 < 2))
    assert_allclose(even.predictors["dispersion"].random[0].values[:, 1], data.x[data.subject % 4 < 2])
    with pytest.raises(smc.FormulaError, match=r"For dispersion: \(1 \| item\), use smc.mixedglm"):
        smc.mixedlm("y ~ x + (1 | subject)", data, dispersion="~ (1 | item)")


def test_a_random_term_of_the_mean_is_predicted_explained_and_not_drawn_anew(data, monkeypatch):
    """A ridge on a curve in x, as a term of one level. The expected values solve its mixed-model equations densely."""
    monkeypatch.setattr(GroupedTerm, "in_population_mean", property(lambda term: term.grouping.name == "one"))
    data = data.assign(one=1, y=data.y + 2 * data.x**2)
    fit = smc.mixedlm("y ~ arm + (1 | subject) + diag(0 + x + I(x^2) | one, hom = TRUE)", data).fit()
    assert list(fit.ranova().index) == ["(1 | subject)"]
    subject_variance, ridge_variance, _ = np.concatenate([np.diag(one) for one in fit._fit.covariances])
    fixed = np.column_stack([np.ones(120), data.arm == "b"])
    curve = np.column_stack([data.x, data.x**2])
    noise = subject_variance * np.equal.outer(*[data.subject.to_numpy()] * 2) + fit.scale * np.eye(120)
    intercepts = fixed @ fit.fe_params
    effects = ridge_variance * curve.T @ np.linalg.solve(noise + ridge_variance * curve @ curve.T, data.y - intercepts)
    mean = intercepts + curve @ effects

    assert_allclose(fit.predict(data.drop(columns="one"), random=False), mean, rtol=1e-6)
    by_arm = np.cumsum(fit.fe_params) + effects @ [2, 4]
    assert_allclose(fit.emmeans("arm", at={"x": [2]}).table["estimate"], by_arm, rtol=1e-6)
    explained = mean.var(ddof=1)
    assert_allclose(fit.r2_nakagawa()["marginal"], explained / (explained + noise[0, 0]), rtol=1e-6)
    # The mean of 2,000 draws has an SD of about 0.05.
    assert_allclose(fit.simulate(2000, seed=1).mean(axis=1), mean, atol=0.25)


@pytest.mark.parametrize(
    "term, advice",
    [
        ("cs(visit | arm / subject)", "residual='cs(visit | subject, hom = TRUE, by = arm)'"),
        ("ar1(visit | arm / subject)", "residual='ar1(visit | subject, hom = TRUE, by = arm)'"),
        ("csh(visit | arm / subject)", "residual='cs(visit | subject, by = arm)'"),
        ("cs(visit | subject)", "residual='cs(visit | subject, hom = TRUE)'"),
    ],
)
def test_the_advice_for_mmrms_spelling_keeps_the_subject_and_the_arm_apart(data, term, advice):
    data = data.assign(visit=pd.Categorical(data.item))
    with pytest.raises(smc.FormulaError) as caught:
        smc.mixedlm(f"y ~ x + {term}", data)
    assert advice in str(caught.value)
    assert smc.mixedlm("y ~ x", data, residual=advice.split("'")[1])._recipe.residual.ids.name == "subject"
