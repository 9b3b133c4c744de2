"""What other libraries read from a fit, and what a fit leaves of their settings."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
import statsmodels.api as sm
import threadpoolctl
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.imputation import mice
from statsmodels.stats.mediation import Mediation

import sm_crossed as smc
from sm_crossed.support import limits
from sm_crossed.support.limits import limited_threads


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    places = np.arange(240)
    rows = pd.DataFrame({"g": places // 4, "visit": places % 4, "arm": places // 4 % 2, "x": rng.normal(size=240)})
    rows["a"] = pd.Categorical(rng.choice(list("pqr"), 240), list("rpq"))
    eta = 0.5 * rows.x + (rows.a == "q") + rng.normal(size=60)[rows.g]
    return rows.assign(y=eta + rng.normal(size=240), hit=1 * (eta + rng.logistic(size=240) > 0))


def as_marginaleffects_predicts(fit, new):
    _, columns = fit.model.data.design_info(pl.from_pandas(new))
    return fit.model.predict(fit.params.to_numpy(), columns)


@pytest.mark.parametrize("contrasts", ["sum", "deviation", "helmert", "sdif", "poly"])
@pytest.mark.parametrize("terms", ["a * x", "factor(a) + x", "0 + a + x"])
def test_patsy_reads_the_fitted_coding_from_the_formula(rows, terms, contrasts):
    model = smc.mixedlm(f"y ~ {terms} + (1 | g)", rows, contrasts=contrasts)
    assert_allclose(patsy.dmatrices(model.formula, rows)[1], model.exog)


@pytest.mark.filterwarnings("ignore::sm_crossed.IdentifiabilityWarning")
@pytest.mark.parametrize("terms", ["a + a:x", "relevel(a, ref = 'q')", "a + x + I(2 * x)", "a + ns(x, 3) + scale(arm)"])
def test_a_few_rows_are_coded_as_they_were_in_the_fit(rows, terms):
    fit = smc.mixedlm(f"y ~ {terms} + (1 | g)", rows, contrasts="sum").fit()
    assert_allclose(as_marginaleffects_predicts(fit, rows[:3]), fit.model.exog[:3] @ fit.fe_params)


def test_a_generalised_model_predicts_its_mean_or_refuses(rows):
    fit = smc.mixedglm("hit ~ x + (1 | g)", rows, "binomial").fit(nagq=1)
    intercept, slope = fit.fe_params
    assert_allclose(as_marginaleffects_predicts(fit, rows[:3]), expit(intercept + slope * rows.x[:3]))
    with pytest.raises(NotImplementedError, match="zero part"):
        smc.mixedglm("visit ~ x + (1 | g)", rows, "poisson", hurdle="~ 1").predict([0, 0], [[1, 0]])
    with pytest.raises(smc.CrossedError, match="offset"):
        smc.mixedglm("visit ~ offset(x) + (1 | g)", rows, "poisson").predict([0], [[1]])
    for name in ("score_obsv", "covjac", "bsejac"):
        with pytest.raises(NotImplementedError, match="treats rows as independent"):
            getattr(fit, name)


@pytest.mark.parametrize(
    ("formula", "kind", "arguments"),
    [
        ("y ~ x", smc.CrossedLM, {"residual": "us(visit | g)"}),
        ("y ~ x + (1 | g)", smc.CrossedLM, {"dispersion": "~ arm"}),
        ("hit ~ x + (1 | g)", smc.CrossedGLM, {"family": "binomial"}),
    ],
)
def test_mice_pools_by_rubins_rules(rows, formula, kind, arguments):
    gappy = rows.drop(columns="a").astype(float).assign(x=rows.x.mask(rows.index % 9 == 0))
    imputer = mice.MICE(formula, kind, mice.MICEData(gappy, rng=1), n_skip=0, init_kwds=arguments)
    pooled = imputer.fit(1, 2)
    slopes, errors = np.array([(fit.fe_params["x"], fit.bse_fe["x"]) for fit in imputer.results_list]).T
    assert pooled.bse[1] ** 2 == pytest.approx((errors**2).mean() + 1.5 * slopes.var(ddof=1))


def test_mediation_refuses_what_it_would_get_wrong(rows):
    mediator = sm.OLS.from_formula("x ~ arm", rows)
    with pytest.raises(NotImplementedError, match="generalised model"):
        Mediation(smc.mixedglm("hit ~ x + arm + (1 | g)", rows, "binomial"), mediator, "arm").fit(n_rep=2)
    with pytest.raises(NotImplementedError, match="Resampling rows"):
        Mediation(smc.mixedlm("y ~ x + arm + (1 | g)", rows), mediator, "arm").fit("bootstrap", n_rep=2)


def test_a_fit_and_its_copies_are_results_of_their_kind(rows):
    fit = smc.mixedlm("y ~ x + (1 | g)", rows).fit()
    for twin in (fit, copy.copy(fit), copy.deepcopy(fit), pickle.loads(pickle.dumps(fit))):
        assert isinstance(twin, smc.CrossedLMResults)
        assert not isinstance(twin, smc.CrossedGLMResults)
        assert str(twin) == str(fit.summary())
        # What pystout and marginaleffects ask.
        assert twin.__module__.startswith("statsmodels")
        assert "statsmodels" in str(type(twin))
    copy.copy(fit).remove_data()
    assert len(fit.resid) == len(rows)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_joblibs_multiprocessing_backend_gives_the_same_draws(rows):
    fit = smc.mixedlm("y ~ x + (1 | g)", rows).fit()
    with joblib.parallel_config(backend="multiprocessing"):
        draws = fit.parametric_bootstrap(2, seed=1, n_jobs=2).draws
    assert_allclose(draws, fit.parametric_bootstrap(2, seed=1).draws)


def blas_threads():
    return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}


def test_overlapping_fits_leave_blas_as_it_was_and_free_to_be_limited():
    def limited():
        with threadpoolctl.threadpool_limits(1):
            return blas_threads()

    def outlast_the_first():
        with limited_threads():
            has_started.set()
            first_has_ended.wait()

    has_started, first_has_ended = threading.Event(), threading.Event()
    before = blas_threads()
    with ThreadPoolExecutor(1) as pool:
        with limited_threads():
            second = pool.submit(outlast_the_first)
            has_started.wait()
            during = blas_threads()
        first_has_ended.set()
        second.result()
        assert during == pool.submit(limited).result() == {1}
    assert blas_threads() == before


def test_a_containers_cached_files_count_as_free(tmp_path):
    files = {"memory.max": "8000", "memory.current": "7800", "memory.stat": "active_file 7000\ninactive_file 100\n"}
    for folder in ("proc/self", "sys/fs/cgroup"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    for name, text in files.items():
        (tmp_path / "sys/fs/cgroup" / name).write_text(text)
    assert list(limits.room_in_containers(tmp_path)) == [7300]
