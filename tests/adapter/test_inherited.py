"""Every inherited member works or names its replacement, and statsmodels' own tools give right numbers."""

import inspect
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.imputation import mice
from statsmodels.iolib.summary2 import summary_col
from statsmodels.stats.mediation import Mediation

import sm_crossed as smc
from tests.data import load
from tests.helpers import fit

CROSSED, SINGULAR = "y ~ a + x + (x | subject) + (1 | item)", "y ~ a + x + (base | subject) + (base || item)"
STOCK = smf.mixedlm("y ~ x", load("unbalanced"), groups="subject").fit()
REFUSED = {
    "fit_regularized",
    "information",
    "bootstrap",
    "get_nlfun",
    "overdispersion",
    "score_obsv",
    "covjac",
    "covjhj",
    "bsejac",
    "bsejhj",
}


def public(value):
    return [name for name in dir(value) if not name.startswith("_")]


def assert_finite(value):
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            assert_finite(part)
    elif isinstance(value, float | np.ndarray | pd.Series | pd.DataFrame) and np.asarray(value).dtype.kind == "f":
        assert np.isfinite(np.asarray(value)).all()
    elif hasattr(value, "pvalue"):
        assert_finite(np.asarray(value.pvalue))


@pytest.fixture(scope="module", params=[CROSSED, SINGULAR])
def result(request):
    found = fit(request.param, load("unbalanced"))
    assert found.is_singular() == (request.param == SINGULAR)
    return found


def arguments_for(result):
    at, saved = result.params_object, io.BytesIO()
    result.save(saved)
    saved.seek(0)
    return {
        **dict.fromkeys(["loglike", "score", "score_sqrt", "hessian", "information"], (at,)),
        **dict.fromkeys(["t_test", "f_test", "wald_test"], ("x = 0",)),
        "score_full": (at, True),
        "get_fe_params": (at.cov_re, at.vcomp),
        "get_scale": (at.fe_params, at.cov_re, at.vcomp),
        "get_distribution": (result.params, result.scale, None),
        "group_list": (result.model.endog,),
        "from_formula": (CROSSED, load("unbalanced")),
        "t_test_pairwise": ("a",),
        "profile_re": (0, "re", 1, 0.1, 1, 0.1),
        "get_nlfun": (sum,),
        "save": (io.BytesIO(),),
        "load": (saved,),
    }


@pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
@pytest.mark.parametrize("side", ["model", "results"])
def test_every_inherited_member(result, side):
    own = {"predict": (result.params,)} if side == "model" else {"initialize": (result.model, result.params)}
    arguments, refused = arguments_for(result) | own, REFUSED | ({"initialize"} & set(own))
    for name in public(STOCK.model if side == "model" else STOCK):

        def use(name=name):
            member = getattr(
                result.model if side == "model" else result.update() if name == "remove_data" else result, name
            )
            return member(*arguments.get(name, ())) if inspect.ismethod(member) else member

        if name in refused:
            with pytest.raises(NotImplementedError, match="Use "):
                use()
        else:
            assert_finite(use())


def test_the_model_agrees_with_its_results_even_on_the_boundary(result):
    model, at = result.model, result.params_object
    assert_allclose([model.loglike(at), model.loglike(at, profile_fe=False)], result.llf)
    assert_allclose(model.get_fe_params(at.cov_re, at.vcomp)[0], result.fe_params)
    assert model.get_scale(at.fe_params, at.cov_re, at.vcomp) == pytest.approx(result.scale)
    assert_allclose(model.score(at), 0, atol=1e-3)
    assert_allclose(result.bse_re, result.bse[result.k_fe :] * result.scale)
    assert type(model)(model.endog, model.exog, **model._get_init_kwds()).k_re2 == model.k_re2


@pytest.mark.parametrize("ddf", ["satterthwaite", "kenward-roger", "asymptotic"])
def test_ddf_governs_every_test_and_interval(data, ddf):
    found = smc.mixedlm(CROSSED, data).fit(ddf=ddf)
    table = fit(CROSSED, data).coef_table(ddf=ddf)
    assert_allclose(
        np.column_stack([found.bse, found.tvalues, found.pvalues, found.conf_int()])[:4],
        table[["se", "t", "p", "lower", "upper"]],
    )
    assert_allclose(found.t_test(np.eye(4)).summary_frame(), table.drop(columns="df"))
    assert_allclose(found.bse_fe, table.se)
    p = [
        found.f_test("x = 0").pvalue,
        found.wald_test([0, 0, 0, 1]).pvalue,
        found.anova().p["x"],
        found.t_test("x").pvalue,
    ]
    assert_allclose([*p, found.emmeans("x", at={"x": [1, 0]}).pairs().p.item()], table.p["x"])
    assert found.wald_test_terms().table.pvalue["a"] == pytest.approx(found.anova().p["a"])
    assert f"{table.p['x']:.4f}" in str(found.summary())
    assert np.isinf(table.df).all() == (ddf == "asymptotic")


def test_hypotheses_with_values_and_on_variances(result):
    z = (result.fe_params["x"] - 0.2) / result.bse_fe["x"]
    assert result.t_test("x = 0.2", use_t=False).pvalue == pytest.approx(2 * stats.norm.sf(abs(z)))
    assert result.wald_test(([0, 0, 0, 1], 0.2), use_f=False).statistic == pytest.approx(z**2)
    ratio = "subject: Intercept Var/scale"
    assert result.t_test(ratio).pvalue == pytest.approx(result.pvalues[ratio])
    assert result.f_test("x = 0, 2 * x = 0").df_num == 1


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
def test_pairwise_tests_under_either_formula_engine(result, engine, monkeypatch, data):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", engine)
    found, expected = result.t_test_pairwise("a", "holm").result_frame, result.emmeans("a").pairs("holm")
    assert list(found.index) == ["q-p", "r-p", "r-q"]
    assert_allclose(found[["coef", "std err", "pvalue-holm"]], expected[["estimate", "se", "p"]] * [-1, 1, 1])
    assert_allclose(result.predict(data), result.model.exog @ result.fe_params)


def test_results_never_change(data):
    model = smc.mixedlm(CROSSED, data)
    first, expected = model.fit(), fit(CROSSED, data)
    model.fit(reml=False)
    first._results.fe_params[:] = 0
    assert first.llf == expected.llf
    pd.testing.assert_frame_equal(first.coef_table(), expected.coef_table())


def test_summary_col(result):
    table = summary_col([result, STOCK], float_format="%.4f").tables[0].iloc[:, 0]
    row = table.index.get_loc("x")
    assert list(table.iloc[row : row + 2]) == [f"{result.fe_params['x']:.4f}", f"({result.bse_fe['x']:.4f})"]


def test_mice_pools_by_rubins_rules(data):
    numeric = data[["y", "x", "w"]].assign(subject=pd.factorize(data.subject)[0], item=pd.factorize(data.item)[0])
    numeric.loc[:14, "x"] = np.nan
    imputation = mice.MICE("y ~ x + (1 | subject) + (1 | item)", smc.CrossedLM, mice.MICEData(numeric, rng=1))
    pooled = imputation.fit(n_burnin=1, n_imputations=4)
    estimates, errors = (
        np.array([getattr(one, name)["x"] for one in imputation.results_list]) for name in ("fe_params", "bse_fe")
    )
    assert pooled.params[1] == pytest.approx(estimates.mean())
    assert pooled.bse[1] ** 2 == pytest.approx((errors**2).mean() + 1.25 * estimates.var(ddof=1))


def test_mediation_gives_the_product_of_the_paths(data):
    numeric = data[["y", "w", "subject"]].assign(m=data.x + data.w)
    outcome, mediator = (
        smc.mixedlm(f, numeric.assign(m=numeric.m + data.y.groupby(data.subject).transform("mean")), groups="subject")
        for f in ("y ~ w + m", "m ~ w")
    )
    expected = outcome.fit().fe_params["m"] * mediator.fit().fe_params["w"]
    found = Mediation(outcome, mediator, "w", "m").fit(n_rep=30, rng=0)
    assert found.ACME_avg.mean() == pytest.approx(expected, abs=0.1)


def test_importing_changes_nothing_in_statsmodels():
    assert smf.mixedlm.__self__ is sm.MixedLM
    assert not hasattr(STOCK, "is_singular")


def test_random_effects_serve_wherever_a_dict_of_series_does(data):
    def fresh():
        return smc.mixedlm("y ~ x", data, groups="subject").fit().random_effects

    expected = pd.DataFrame(STOCK.random_effects)
    readings = [
        lambda effects: effects,
        dict,
        lambda effects: {**effects},
        lambda effects: effects | {},
        lambda effects: {} | effects,
        lambda effects: effects.copy(),
        lambda effects: pickle.loads(pickle.dumps(effects)),
        lambda effects: pd.concat(effects, axis=1),
        lambda effects: pd.DataFrame.from_dict(effects, orient="index").T,
        lambda effects: {key: effects.pop(key) for key in list(effects)},
        lambda effects: {key: effects.setdefault(key) for key in effects},
        lambda effects: dict(reversed([effects.popitem() for _ in list(effects)])),
    ]
    for read in readings:
        pd.testing.assert_frame_equal(pd.DataFrame(read(fresh())), expected, atol=1e-3)


def test_a_linear_fit_s_residuals_follow_from_its_weights_and_covariance(data):
    weighted = fit("y ~ x + (1 | subject)", data, weights="w")
    assert_allclose(weighted.resid_pearson, weighted.resid * np.sqrt(data.w))

    data = data.assign(visit=data.groupby("subject").cumcount()).query("visit < 4")
    serial = fit("y ~ x", data, residual="ar1(visit | subject)")
    covariance = serial.residual_cov().to_numpy()
    assert_allclose(serial.resid_pearson, serial.resid / np.sqrt(covariance[0, 0]))
