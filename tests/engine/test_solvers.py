"""Both solvers, forced on random designs, give the same fit."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import sm_crossed as smc
from benchmarks.random_designs import untidy_design
from sm_crossed.support import costs

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")

TWO = "y ~ x + z + (1 | g) + (1 | h)"
# Each design's formula, and how far from its own place a level of g meets those of h.
DESIGNS = {
    "well connected": (TWO, 200),
    "weakly connected": (TWO, 2),
    "disconnected": (TWO, 0),
    "slopes": ("y ~ x + z + (x | g) + (x || h)", 200),
    "nested and crossed": (TWO + " + (1 | cluster) + (1 | day)", 200),
}


def simulate(reach, rows=4000, first=300, second=200):
    rng = np.random.default_rng(reach)
    g = rng.integers(first, size=rows)
    near = g * second // first
    h = (near + rng.integers(-reach, reach + 1, rows)) % second if reach else near // 4 * 4 + rng.integers(4, size=rows)
    data = pd.DataFrame({"g": g, "h": h, "cluster": h // 20, "day": rng.integers(7, size=rows)})
    data["x"] = rng.normal(size=rows)
    data["z"] = rng.normal(size=second)[h]
    data["w"] = rng.uniform(0.5, 2, rows)
    data["y"] = 0.1 * data.x + rng.normal(size=rows)
    for name in ("g", "h", "cluster", "day"):
        data["y"] += rng.normal(0, 0.5, first)[data[name]] + rng.normal(0, 0.2, first)[data[name]] * data.x
    return data


@pytest.fixture
def sampling_only(monkeypatch):
    """As in a huge model, where no Cholesky factor is affordable and neither is a solve for each effect."""
    monkeypatch.setattr(costs, "ASSEMBLED_ENTRY", np.inf)
    monkeypatch.setattr(costs, "UNNOTICED_SECONDS", 0.02)


def assert_trustworthy(found, exact):
    assert found._fit.problem.pattern.plan.iterative
    assert not exact._fit.problem.pattern.plan.iterative
    assert found.converged
    assert (abs(found.params - exact.params) < 0.02 * exact.bse).all()
    np.testing.assert_allclose(found.bse_fe, exact.bse_fe, rtol=0.005)
    assert exact.llf_error == 0
    assert abs(found.llf - exact.llf) <= min(0.05, 4 * found.llf_error + 1e-7)


@pytest.mark.parametrize("design", DESIGNS)
def test_sampled_fits_are_within_their_stated_errors(design, sampling_only):
    formula, reach = DESIGNS[design]
    model = smc.mixedlm(formula, simulate(reach), weights="w" if reach == 2 else None)
    exact, found = (model.fit(reml=design != "slopes", solver=solver) for solver in ("exact", "iterative"))
    assert found.llf_error > 0
    assert_trustworthy(found, exact)
    np.testing.assert_allclose(found.coef_table()["df"], exact.coef_table()["df"], rtol=0.02)
    np.testing.assert_allclose(found.fittedvalues, exact.fittedvalues, atol=2e-3)


@pytest.mark.parametrize("design", ["weakly connected", "nested and crossed"])
def test_an_affordable_cholesky_factor_leaves_no_error(design):
    formula, reach = DESIGNS[design]
    data = simulate(reach, rows=1500)
    exact, found = (smc.mixedlm(formula, data).fit(solver=solver) for solver in ("exact", "iterative"))
    assert found.llf_error == 0
    assert_trustworthy(found, exact)
    pd.testing.assert_frame_equal(found.ranef(), exact.ranef(), rtol=1e-4, atol=1e-5)


def test_a_sampled_fit_repeats_exactly_and_serves_what_follows(sampling_only):
    data = simulate(200)
    exact, found, again = (smc.mixedlm(TWO, data).fit(solver=name) for name in ("exact", "iterative", "iterative"))
    assert found.llf == again.llf
    pd.testing.assert_series_equal(found.params, again.params, check_exact=True)
    np.testing.assert_allclose(found.ranef()["sd"], exact.ranef()["sd"], rtol=0.02)
    new = data.assign(h=data.h.to_numpy()[::-1])
    errors = [fit.get_prediction(new, random=True).se_mean for fit in (found, exact)]
    np.testing.assert_allclose(*errors, rtol=0.02)
    np.testing.assert_allclose(found.anova(test="lrt")["chisq"], exact.anova(test="lrt")["chisq"], atol=0.01)


def test_auto_keeps_small_models_exact_and_leaves_stages_for_large_ones():
    assert not smc.mixedlm(TWO, simulate(200)).fit()._fit.problem.pattern.plan.iterative
    large = smc.mixedlm(TWO, simulate(2, rows=30_000, first=8000, second=6000)).fit()
    assert large._fit.problem.pattern.plan.iterative
    assert large.llf_error == 0


def test_an_unknown_solver_is_refused():
    with pytest.raises(smc.CrossedError, match="solver must be"):
        smc.mixedlm(TWO, simulate(0, rows=1000)).fit(solver="cg")


@pytest.mark.filterwarnings("ignore::sm_crossed.IdentifiabilityWarning")
def test_large_variances_do_not_cost_the_residual_sum_its_digits():
    """Cross-products alone leave this design's deviance uncertain by 0.05, and its fit unconverged."""
    design = untidy_design(1271)
    assert smc.mixedlm(design.formula, design.data).fit(reml=design.reml).converged


def test_cross_products_of_halved_rows_equal_those_of_all(monkeypatch):
    model = partial(smc.mixedlm, "y ~ x + (x | g) + (1 | h)", simulate(200, first=30, second=20), weights="w")
    whole = model().fit()
    monkeypatch.setattr(costs, "ENTRIES_PER_GRAM", 100)
    assert model().fit().llf == pytest.approx(whole.llf, abs=1e-8)


def test_auto_takes_a_sparse_factor_where_that_beats_stages(monkeypatch):
    model = partial(smc.mixedlm, "y ~ x + z + (x | g) + (1 | h)", simulate(2, rows=5000, first=1500, second=700))
    exact = model().fit(solver="exact")
    monkeypatch.setattr(costs, "SPARSE_FROM_SECONDS", 0)
    monkeypatch.setattr(costs, "SPARSE_SHARE_OF_TIME", 10)
    found = model().fit()
    assert_trustworthy(found, exact)
    assert found.llf == pytest.approx(exact.llf, abs=1e-7)
    for ddf in ("satterthwaite", "kenward-roger"):
        pd.testing.assert_frame_equal(found.coef_table(ddf), exact.coef_table(ddf), rtol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_sampled_fit_finds_a_zero_variance(seed, sampling_only):
    data = simulate(200)
    noise = np.random.default_rng(seed).normal(size=len(data))
    # With some of their means taken out, the levels of h vary less than chance would have them.
    data["y"] = np.sin(data.g) + noise - 0.3 * pd.Series(noise).groupby(data.h).transform("mean")
    with pytest.warns(smc.SingularFitWarning):
        exact, found = (smc.mixedlm(TWO, data).fit(solver=name) for name in ("exact", "iterative"))
    assert exact.varcorr().sdcor[1] == found.varcorr().sdcor[1] == 0
