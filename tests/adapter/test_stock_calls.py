"""A call that stock accepts gives stock's labels and layout, and its estimates where it converges."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams, MixedLMResults, MixedLMResultsWrapper
from statsmodels.regression.tests.results import lme_r_results

import sm_crossed as smc
from tests.data import load
from tests.helpers import assert_same_fit, fit

pytestmark = pytest.mark.usefixtures("one_thread")

ONE_GROUP = np.ones(260)
CALLS = {
    "intercept": {"groups": "subject"},
    "vector": {"groups": load("unbalanced").subject},
    "categories": {"groups": pd.Categorical(load("unbalanced").item, [f"i{k:02}" for k in range(11, -1, -1)])},
    "slopes": {"groups": "subject", "re_formula": "~x"},
    "slope alone": {"groups": "item", "re_formula": "0 + C(b)"},
    "nested": {"groups": "subject", "re_formula": "1", "vc_formula": {"when": "0 + C(time)", "slope": "0 + x"}},
    "no intercept": {"groups": "subject", "vc_formula": {"when": "0 + time"}},
    "crossed": {
        "groups": ONE_GROUP,
        "vc_formula": {"subject": "0 + C(subject)", "item": "0 + C(item)", "by x": "0 + C(subject):x"},
    },
    "interaction": {"groups": "subject", "vc_formula": {"cell": "0 + C(time):C(b)"}},
    "treatment coded": {"groups": "subject", "vc_formula": {"when": "C(time)"}},
    "arbitrary": {"groups": "subject", "re_formula": "1", "vc_formula": {"mixed": "0 + C(time) + x + b:w"}},
    "sum coded": {"groups": "item", "vc_formula": {"coded": "C(b, Sum)"}},
    "centred by group": {"groups": "subject", "re_formula": "1", "vc_formula": {"slope": "0 + center(x)"}},
}


def stock_fit(model, **options):
    with warnings.catch_warnings(action="ignore"):
        # From its own start, stock's BFGS often stops short.
        start = model.fit(method="nm", **{"maxiter": 60, **options}).params_object
        return model.fit(start, method="bfgs", gtol=1e-9, **options)


def assert_like_stock(ours, stock, ratio_mark=""):
    assert isinstance(ours, MixedLMResultsWrapper)
    assert isinstance(ours._results, MixedLMResults)
    assert isinstance(ours.model, MixedLM)
    assert ours.llf == pytest.approx(stock.llf, abs=1e-6)
    for name in ("params", "fe_params", "cov_re", "cov_re_unscaled", "vcomp", "scale", "fittedvalues", "resid"):
        found, expected = getattr(ours, name), getattr(stock, name)
        assert isinstance(found, pd.Series | pd.DataFrame) == isinstance(expected, pd.Series | pd.DataFrame), name
        assert_allclose(found, expected, rtol=1e-4, atol=1e-4, err_msg=name)
        labels = [list(axis) for axis in getattr(expected, "axes", ())]
        if name == "params" and ratio_mark:
            labels[0][ours.k_fe :] = [label + ratio_mark for label in labels[0][ours.k_fe :]]
        assert [list(axis) for axis in getattr(found, "axes", ())] == labels
    assert_allclose(ours.bse[ours.k_fe :], stock.bse[ours.k_fe :], rtol=2e-3)
    assert list(ours.random_effects) == list(stock.random_effects)
    for group, effects in stock.random_effects.items():
        pd.testing.assert_series_equal(ours.random_effects[group], effects, atol=1e-3, check_index_type=False)
        assert_allclose(ours.random_effects_cov[group], stock.random_effects_cov[group], atol=1e-3)
    for name in ("k_fe", "k_re", "k_re2", "k_vc", "k_params", "n_groups", "group_labels", "row_indices", "exog_names"):
        assert getattr(ours.model, name) == getattr(stock.model, name), name


@pytest.mark.parametrize("call", CALLS)
def test_formula_calls_and_conversions(data, call):
    stock = stock_fit(smf.mixedlm("y ~ x + a", data, **CALLS[call]))
    ours = smc.mixedlm("y ~ x + a", data, **CALLS[call]).fit()
    assert_like_stock(ours, stock)
    converted = smc.from_statsmodels(stock)
    assert_like_stock(converted, stock)
    assert_allclose(converted.predict(data[:5]), stock.predict(data[:5]), rtol=1e-5)
    assert converted.r2_nakagawa().to_numpy() == pytest.approx(ours.r2_nakagawa().to_numpy(), abs=1e-5)
    assert ours.model.to_statsmodels().loglike(stock.params_object) == pytest.approx(stock.llf)
    model = ours.model
    assert type(model)(model.endog, model.exog, **model._get_init_kwds()).fit().llf == pytest.approx(ours.llf)


@pytest.mark.parametrize("convert", [np.asarray, lambda frame: frame])
@pytest.mark.parametrize("random", ["default", "exog_re", "exog_vc"])
def test_the_array_constructor(data, convert, random):
    options = {"exog_re": convert(sm.add_constant(data.x))} if random == "exog_re" else {}
    if random == "exog_vc":
        options = {"exog_vc": smf.mixedlm("y ~ 1", data, **CALLS["arbitrary"]).exog_vc}
    arrays = convert(data.y), convert(sm.add_constant(data[["x", "w"]])), convert(data.subject)
    stock = stock_fit(MixedLM(*arrays, **options), reml=False)
    ours = smc.CrossedLM(*arrays, **options).fit(reml=False)
    assert_like_stock(ours, stock)
    assert_like_stock(smc.from_statsmodels(stock), stock)
    assert (ours.aic, ours.bic) == pytest.approx((stock.aic, stock.bic))
    assert_allclose(ours.predict(arrays[1][:3]), stock.predict(arrays[1][:3]), rtol=1e-5)
    assert "Dependent variable:" in str(ours.summary())


def test_the_crossed_idiom_is_the_crossed_model(data):
    idiom, bars = fit("y ~ x", data, **CALLS["crossed"]), fit("y ~ x + (x || subject) + (1 | item)", data)
    assert_same_fit(idiom, bars)
    pd.testing.assert_frame_equal(
        idiom.r2_snijders_bosker().sort_index(), bars.r2_snijders_bosker().sort_index(), atol=1e-5
    )
    assert_allclose(idiom.predict(data, random=True), bars.fittedvalues, atol=1e-4)


def test_bars_and_stock_arguments_together(data):
    both = fit("y ~ x + (1 | item)", data, **CALLS["nested"])
    assert_same_fit(both, fit("y ~ x + (1 | item) + (x || subject) + (1 | subject:time)", data))
    variances = ["item: Intercept", "subject: Intercept", "slope", "when"]
    assert list(both.params.index[2:]) == [f"{name} Var/scale" for name in variances]
    assert (list(both.cov_re), len(both.vcomp)) == (["item: Intercept", "subject: Intercept"], 2)
    assert list(both.random_effects["subject", "s01"].index) == ["Intercept", "x"]


def test_one_bar_term_has_stocks_layout(data):
    stock = stock_fit(smf.mixedlm("y ~ x", data, **CALLS["slopes"]))
    assert_like_stock(fit("y ~ x + (x | subject)", data), stock, ratio_mark="/scale")


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("use_sqrt", [True, False])
def test_likelihood_and_derivatives_at_any_parameters(data, reml, use_sqrt):
    call = {**CALLS["slopes"], "vc_formula": {"when": "0 + C(time)"}}
    ours, stock = smc.mixedlm("y ~ x", data, **call), smf.mixedlm("y ~ x", data, **call)
    stock_fit(stock, maxiter=1)
    ours.reml, stock.reml, ours.use_sqrt, stock.use_sqrt = reml, reml, use_sqrt, use_sqrt
    at = MixedLMParams.from_components(np.array([10, 0.5]), np.array([[1, -0.2], [-0.2, 0.3]]), vcomp=np.array([0.4]))
    for method, arguments in [("loglike", (False,)), ("loglike", ()), ("score", (False,)), ("score", ())]:
        assert_allclose(
            getattr(ours, method)(at.copy(), *arguments), getattr(stock, method)(at.copy(), *arguments), rtol=1e-7
        )
    packed = at.get_packed(use_sqrt)
    assert ours.loglike(packed) == pytest.approx(stock.loglike(packed))
    assert_allclose(np.hstack(ours.score_full(at, True)), np.hstack(stock.score_full(at, True)), rtol=1e-7)
    assert_allclose(ours.get_fe_params(at.cov_re, at.vcomp)[0], stock.get_fe_params(at.cov_re, at.vcomp)[0])
    assert ours.get_scale(at.fe_params, at.cov_re, at.vcomp) == pytest.approx(
        stock.get_scale(at.fe_params, at.cov_re, at.vcomp)
    )
    at.fe_params = stock.get_fe_params(at.cov_re, at.vcomp)[0]
    assert_allclose(ours.hessian(at)[0], stock.hessian(at)[0], rtol=1e-6)


def test_profile_re(data):
    stock = stock_fit(smf.mixedlm("y ~ x", data, groups="subject"))
    options = {"num_low": 2, "dist_low": 0.5, "num_high": 2, "dist_high": 1.0}
    with warnings.catch_warnings(action="ignore"):
        expected = stock.profile_re(0, "re", **options)
    assert_allclose(smc.from_statsmodels(stock).profile_re(0, "re", **options), expected, rtol=1e-4)


@pytest.mark.parametrize("criterion", ["ml", "reml"])
@pytest.mark.parametrize("covariance", ["drf", "irf"])
@pytest.mark.parametrize("number", range(12))
def test_the_r_values_in_statsmodels_own_suite(number, covariance, criterion):
    recorded = {
        name: getattr(lme_r_results, f"{name}_{criterion}_{covariance}_{number}", None)
        for name in ("coef", "vcov", "cov_re", "scale", "loglike")
    }
    data = pd.read_csv(Path(lme_r_results.__file__).with_name(f"lme{number:02}.csv"))
    random = data.filter(like="exog_re")
    if recorded["coef"] is None:
        assert (covariance, random.shape[1]) == ("irf", 1)
        return
    free = MixedLMParams.from_components(np.ones(1), np.eye(random.shape[1])) if covariance == "irf" else None
    with warnings.catch_warnings(action="ignore", category=smc.SingularFitWarning):
        found = smc.CrossedLM(data.endog, data.filter(like="exog_fe"), data.groups, random).fit(
            reml=criterion == "reml", free=free
        )
    assert found.llf == pytest.approx(recorded["loglike"][0], rel=1e-6)
    assert found.scale == pytest.approx(recorded["scale"][0], rel=1e-4)
    assert_allclose(found.fe_params, recorded["coef"], atol=1e-4)
    assert_allclose(found.cov_re, recorded["cov_re"], atol=2e-4)
    assert_allclose(found.cov_params().iloc[: found.k_fe, : found.k_fe], recorded["vcov"], atol=1e-5)


def test_the_examples_in_statsmodels_documentation():
    """The pig and spruce models of its mixed-model notebook. The values are the ones that its suite records from R."""
    pigs = load("geepack:dietox")
    intercept = smc.mixedlm("Weight ~ Time", pigs, groups=pigs["Pig"]).fit(method=["lbfgs"])
    assert_allclose(
        [*intercept.fe_params, intercept.scale, intercept.llf], [15.723523, 6.942505, 11.36692, -2404.775], rtol=1e-5
    )
    model = smc.mixedlm("Weight ~ Time", pigs, groups=pigs["Pig"], re_formula="~Time")
    slopes = model.fit(method=["lbfgs"])
    assert_allclose([*slopes.fe_params, slopes.scale, slopes.llf], [15.738650, 6.939014, 6.03745, -2217.047], rtol=1e-4)
    independent = model.fit(free=MixedLMParams.from_components(np.ones(2), np.eye(2)), method=["lbfgs"])
    assert_same_fit(independent, fit("Weight ~ Time + (Time || Pig)", pigs))
    assert independent.params["Group x Time Cov"] == 0
    assert independent.aic == pytest.approx(2 * (5 - independent.llf))
    trees = load("MASS:Sitka").assign(Intercept=1)
    exog = trees[["Intercept", "Time"]]
    spruce = smc.CrossedLM(trees["size"], exog, groups=trees["tree"], exog_re=exog["Intercept"]).fit()
    assert_same_fit(spruce, fit("size ~ Time + (1 | tree)", trees))
    assert slopes.profile_re(0, "re", dist_low=0.1, dist_high=0.1)[:, 1].argmax() == 5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"REML": False}, TypeError, "reml=False"),
        ({"cov_pen": object()}, NotImplementedError, "to_statsmodels"),
        ({"fe_pen": object()}, NotImplementedError, "to_statsmodels"),
        ({"free": MixedLMParams.from_components(np.array([1, 0]), np.ones((2, 2)))}, NotImplementedError, "offset"),
        ({"start_params": False}, smc.CrossedError, "reml=False"),
        ({"ddf": "residual"}, smc.CrossedError, "satterthwaite"),
        ({"ddf": "kenward-roger", "reml": False}, smc.CrossedError, "REML"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(data, options, error, message):
    with pytest.raises(error, match=message):
        smc.mixedlm("y ~ x", data, **CALLS["slopes"]).fit(**options)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ (x | subject) + (1 | item)", r"\(1 \+ x \| subject\)"),
        ("y ~ ar1(0 + time | subject)", "ar1"),
        ("y ~ offset(x) + (1 | item)", "offset"),
    ],
)
def test_stock_cannot_express(data, formula, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm(formula, data).to_statsmodels()
