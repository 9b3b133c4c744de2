"""A derived model keeps every option, and a comparison looks at every part of both models."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import sm_crossed as smc
from tests.kinds import study

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
DATA = study().dropna().assign(other=lambda data: data.visit % 5, half=lambda data: data.visit // 6)
MARKERS = np.random.default_rng(0).normal(size=(9, 30))
KINSHIP = pd.DataFrame(MARKERS @ MARKERS.T / 30)


def fitted(formula, family=None, **arguments):
    if family is None:
        return smc.mixedlm(formula, DATA, **arguments).fit()
    return smc.mixedglm(formula, DATA, family, **arguments).fit(nagq=1)


@pytest.mark.parametrize(
    ("family", "first", "change"),
    [
        (None, {}, {"residual": "ar1(visit | id)", "weights": DATA.w}),
        (None, {"weights": "w", "dispersion": "~ arm"}, {"weights": None, "contrasts": "sum"}),
        (None, {"offset": DATA.w}, {"offset": "visit", "covariances": {"item": KINSHIP}}),
        ("poisson", {"offset": "w"}, {"hurdle": "~ arm"}),
        ("poisson", {"hurdle": "~ 1"}, {"hurdle": None, "zero_inflation": "~ 1", "family": "negativebinomial"}),
        ("poisson", {}, {"link": "sqrt"}),
    ],
)
def test_update_changes_any_argument_and_keeps_the_rest(family, first, change):
    formula = "count ~ arm + (1 | item)"
    updated = fitted(formula, family, **first).update(**change)
    direct = fitted(formula, **{"family": family, **first, **change})
    pd.testing.assert_series_equal(updated.params, direct.params)


def test_update_changes_the_options_of_the_fit_and_refuses_anothers():
    fit = fitted("y ~ arm + (1 | id)")
    assert_allclose(fit.update(cov_type="CR2").bse, fit.model.fit(cov_type="CR2").bse)
    with pytest.raises(smc.CrossedError, match=r"hurdle= is an argument of smc\.mixedglm"):
        fit.update(hurdle="~ 1")


def test_another_family_keeps_a_link_that_was_chosen():
    fit = fitted("cbind(hits, trials - hits) ~ x + (1 | item)", "binomial", link="probit")
    assert fit.update(family="betabinomial").model.link == "probit"
    assert fitted("time ~ x + (1 | item)", "gamma").update(family="gaussian").model.link == "identity"


@pytest.mark.parametrize(("response", "weights"), [("cbind(k, n - k)", None), ("k / n", "n")])
def test_a_plain_glm_has_the_likelihood_of_its_trials(response, weights):
    data = pd.DataFrame({"g": np.arange(12) // 3, "k": np.tile([1, 2, 4], 4), "n": np.tile([5, 6, 7], 4)})
    simple = smc.mixedglm(f"{response} ~ 1 + (1 | g)", data, "binomial", weights=weights).fit().simplify().fit
    assert_allclose(simple.llf, stats.binom.logpmf(data.k, data.n, 7 / 18).sum())


def test_simplify_keeps_the_clusters_of_a_factor_that_it_drops():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"school": np.arange(240) // 20, "class": np.arange(240) // 5, "x": rng.normal(size=240)})
    data["y"] = 2 * data.x * rng.normal(size=12)[data.school] + 2 * rng.normal(size=48)[data["class"]]
    data["y"] -= data.groupby("school").y.transform("mean")
    simple = smc.mixedlm("y ~ x + (1 | school) + (1 | class)", data).fit(cov_type="CR2").simplify().fit
    direct = smc.mixedlm("y ~ x + (1 | class)", data).fit(cov_type="CR2", cluster="school")
    assert_allclose(simple.coef_table(), direct.coef_table(), rtol=1e-4)
    data["y"] -= data.groupby("class").y.transform("mean")
    fit = smc.mixedlm("y ~ x + (1 | class)", data).fit(cov_type="CR2")
    assert_allclose(fit.simplify().fit.bse["x"], fit.bse["x"])


def test_simplify_integrates_as_a_first_fit_would():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": np.arange(600) // 2, "h": np.arange(600) % 2})
    data["y"] = 2.5 * rng.normal(size=300)[data.g] + rng.logistic(size=600) > 0
    with pytest.warns(smc.CrossedWarning):
        simple = smc.mixedglm("y ~ 1 + (1 | g) + (1 | h)", data, "binomial").fit().simplify().fit
    direct = smc.mixedglm("y ~ 1 + (1 | g)", data, "binomial").fit()
    assert simple.nagq == direct.nagq > 1
    assert_allclose(simple.params, direct.params)


SMALL = "count ~ x + (1 | item)"
LARGE = "count ~ x + arm + visit + (1 | item)"
POISSON = {"family": "poisson"}


@pytest.mark.parametrize(
    ("part", "small", "ours", "large", "theirs"),
    [
        ("offset", SMALL, {"offset": "w"}, LARGE, {}),
        ("fixed effects", "count ~ w + (1 | item)", {}, LARGE, {}),
        ("family or link", SMALL, POISSON | {"link": "sqrt"}, LARGE, POISSON),
        ("family or link", SMALL, {"family": "nbinom1"}, LARGE, {"family": "negativebinomial"}),
        ("hurdle", SMALL, POISSON, LARGE, POISSON | {"hurdle": "~ 1"}),
        ("zero inflation", SMALL, POISSON | {"zero_inflation": "~ 1"}, LARGE, POISSON),
        ("dispersion", SMALL, {"dispersion": "~ x"}, LARGE, {"dispersion": "~ arm"}),
        ("residuals", SMALL, {"residual": "ar1(visit | id)"}, LARGE, {}),
        ("covariances", SMALL, {"covariances": {"item": KINSHIP}}, LARGE, {}),
        ("covariances", "y ~ (x | id)", {}, "y ~ x + arm + w + visit", {"residual": "cs(visit | id)"}),
        ("covariances", "y ~ ar1(0 + factor(other) | id)", {}, "y ~ x + cs(0 + factor(other) | id)", {}),
        ("covariances", "count ~ x + (1 | other)", {}, LARGE, {}),
        ("covariances", "count ~ x + (x | item)", {}, LARGE + " + (0 + x | item)", {}),
        (
            "covariances",
            "count ~ (1 | mm(item, other))",
            {},
            "count ~ x + (1 | mm(item, other, weights = c(9, 1)))",
            {},
        ),
    ],
)
def test_anova_names_the_part_that_is_not_nested(part, small, ours, large, theirs):
    with pytest.warns(smc.CrossedWarning, match=f"not nested.*{part}"):
        smc.anova(fitted(small, **ours), fitted(large, **theirs))


@pytest.mark.parametrize(
    ("small", "ours", "large", "theirs"),
    [
        (SMALL, {"offset": "visit"}, LARGE, {}),
        (SMALL, POISSON, LARGE, {"family": "negativebinomial", "zero_inflation": "~ 1"}),
        (SMALL, {"covariances": {"item": KINSHIP}}, LARGE, {"covariances": {"item": 5 * KINSHIP}}),
        ("y ~ (1 | item) + (1 | item:arm)", {}, "y ~ (0 + arm | item)", {}),
        ("y ~ (1 + I(x + 2000) || item)", {}, "y ~ (x | item)", {}),
        ("y ~ (1 | id)", {}, "y ~ ar1(0 + factor(half) | id)", {}),
        ("y ~ (1 | id)", {}, "y ~ x", {"residual": "cs(visit | id)"}),
        ("y ~ (1 | id)", {"dispersion": "~ arm"}, "y ~ (1 | id)", {"residual": "ar1(visit | id, by = arm)"}),
    ],
)
def test_anova_is_silent_about_nested_models(small, ours, large, theirs):
    assert smc.anova(fitted(small, **ours), fitted(large, **theirs)).df.iloc[1] > 0


@pytest.mark.parametrize(
    ("response", "family"), [("count", "poisson"), ("1 * (count > 4)", "binomial"), ("rating", "ordinal")]
)
def test_frequency_weights_equal_the_rows_written_out(response, family):
    formula = f"{response} ~ arm * x + offset(log(w)) + (1 | id)"
    tallied = smc.mixedglm(formula, DATA, family, weights="trials", offset="w").fit(nagq=1)
    written = smc.mixedglm(formula, DATA.loc[DATA.index.repeat(DATA.trials)], family, offset="w").fit(nagq=1)
    for measure in (
        lambda fit: fit.bic,
        lambda fit: fit.drop1(),
        lambda fit: fit.anova(1),
        lambda fit: fit.emmeans("arm").table,
        lambda fit: fit.r2_nakagawa(),
    ):
        assert_allclose(measure(tallied), measure(written), rtol=1e-3)


def test_a_plain_glm_counts_frequencies():
    data = pd.DataFrame({"g": np.arange(12) // 3, "y": np.tile([1.0, 2, 4], 4), "w": np.tile([2, 1, 3], 4)})
    simple = smc.mixedglm("y ~ 1 + (1 | g)", data, "gamma", weights="w").fit().simplify().fit
    written = data.y.repeat(data.w)
    assert_allclose(simple.bse, sm.GLM(written, np.ones(24), sm.families.Gamma(sm.families.links.Log())).fit().bse)
