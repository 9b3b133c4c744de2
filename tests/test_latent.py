"""Reduced-rank terms and latent series, against dense derivations on synthetic data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_hess3

import sm_crossed as smc
from tests.helpers import fit


def laplace(y, fixed_part, loadings):
    """The log likelihood of Poisson counts whose effects are `loadings` times standard normal ones."""
    modes = np.zeros(loadings.shape[1])
    for _ in range(50):
        mean = np.exp(fixed_part + loadings @ modes)
        curvature = loadings.T * mean @ loadings + np.eye(len(modes))
        step = np.linalg.solve(curvature, loadings.T @ (y - mean) - modes)
        if abs(step).max() < 1e-11:
            break
        modes += step / max(1, abs(loadings @ step).max())
    return stats.poisson.logpmf(y, mean).sum() - (modes @ modes + np.linalg.slogdet(curvature)[1]) / 2


def survey(seed, species, sites=12):
    rng = np.random.default_rng(seed)
    g, f, _ = np.indices((sites, species, 2)).reshape(3, -1)
    effects = (rng.normal(size=(sites, 3)) @ rng.normal(0, 0.6, (3, species)))[g, f]
    return pd.DataFrame(
        {"g": g, "f": f.astype(str), "count": rng.poisson(np.exp(effects)), "y": rng.normal(effects, 0.7)}
    )


def test_a_wide_reduced_rank_has_laplaces_likelihood_and_errors():
    data = survey(0, 7)
    found = smc.mixedglm("count ~ rr(0 + f | g, d = 1)", data, family="poisson").fit(nagq=1)
    variances, axes = np.linalg.eigh(found.cov_re)

    def likelihood(values):
        return laplace(data["count"].to_numpy(), values[0], np.eye(12)[data.g] * values[1:][data.f.astype(int), None])

    optimum = np.append(found.fe_params, axes[:, -1] * variances[-1] ** 0.5)
    assert_allclose(found.llf, likelihood(optimum), atol=1e-6)
    assert_allclose(found.bse_fe**2, -np.linalg.inv(approx_hess3(optimum, likelihood, 1e-3))[0, 0], rtol=1e-3)
    assert found.aic == pytest.approx(2 * 8 - 2 * found.llf)
    assert not found.is_singular()


@pytest.mark.parametrize("rank", [1, 2, 4])
def test_a_balanced_reduced_rank_is_principal_components(rank):
    """Given σ², the best loadings are the cell means' leading axes (Tipping and Bishop 1999)."""
    data = survey(1, 4, sites=30)
    cells = data.groupby(["g", "f"]).y
    spread = np.linalg.eigvalsh(np.cov(cells.mean().unstack().T, ddof=0))[::-1] * 2
    within = cells.var().sum()

    def deviance(scale):
        variances = np.where(np.arange(4) < rank, np.maximum(spread, scale), scale)
        between = 30 * (np.log(variances) + spread / variances).sum()
        return between + 120 * np.log(scale) + within / scale + 240 * np.log(2 * np.pi)

    found = fit(f"y ~ f + rr(0 + f | g, d = {rank})", data, reml=False)
    assert_allclose(-2 * found.llf, optimize.minimize_scalar(deviance, bounds=(0.1, 5)).fun, atol=1e-6)
    assert found.aic + 2 * found.llf == pytest.approx(2 * (5 + 4 * rank - rank * (rank - 1) // 2))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("rr(0 + f | g, d = 5)", "a rank of 5, but its columns allow at most d = 4"),
        ("rr(0 + f | g, d = 0)", "whole number from 1, not '0'"),
        ("rr(0 + f | g, d = 1.5)", "not '1.5'"),
    ],
)
def test_a_wrong_rank_is_refused(term, message):
    with pytest.raises(smc.FormulaError, match=message):
        smc.mixedlm(f"y ~ {term}", survey(0, 4))
