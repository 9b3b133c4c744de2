"""Likelihoods with several modes. From its first start, each fit here ends in a worse one.

A witness is a rough covariance near the better mode. Its deviance, by a formula that shares nothing
with the engine, is a bound that the fit must meet.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from benchmarks.random_designs import untidy_design
from tests import dense
from tests.helpers import fit


def witness_deviance(y, fixed, terms, reml):
    """`terms` has each term's codes, values, and a factor of its relative covariance."""
    parts = []
    for codes, values, root in terms:
        places = codes[:, None] * len(root) + np.arange(len(root))
        rows = np.arange(len(y)).repeat(len(root))
        parts.append(sparse.csr_array(((values @ root).ravel(), (rows, places.ravel()))))
    random = sparse.hstack(parts)
    penalised = (random.T @ random).toarray() + np.eye(random.shape[1])
    both = np.column_stack([fixed, y])
    sums = random.T @ both
    pivots = np.linalg.cholesky(both.T @ both - sums.T @ np.linalg.solve(penalised, sums)).diagonal() ** 2
    degrees = len(y) - reml * fixed.shape[1]
    determinants = np.linalg.slogdet(penalised)[1] + reml * np.log(pivots[:-1]).sum()
    return determinants + degrees * (1 + np.log(2 * np.pi * pivots[-1] / degrees))


WITNESSES = {
    "one-way": (1641, {"g": [[0.86]]}),
    "50,000 rows, crossed": (1415, {"g": [[1.24]], "h": [[1.12]]}),
    "nested": (2640, {"g": [[1.06]]}),
    "slope": (2065, {"g": [[2.8, 0], [-0.76, 0.29]]}),
    "50,000 rows, a long valley": (10031, {"g": [[3.73, 0], [1.238, 0.012]]}),
    "crossed slopes": (901, {"g": [[2.4, 0], [0.62, 0.05]], "h": [[0.15, 0], [0, 0.92]]}),
}


@pytest.mark.parametrize(("seed", "roots"), WITNESSES.values(), ids=WITNESSES)
def test_small_and_large_levels_that_disagree(seed, roots):
    design = untidy_design(seed)
    data = design.data
    fixed = np.column_stack([np.ones(len(data)), data.x, data.z])
    terms = [(data[name].to_numpy(), fixed[:, : len(root)], np.array(root)) for name, root in roots.items()]
    found = fit(design.formula, data, design.reml)
    assert found.converged
    assert -2 * found.llf <= witness_deviance(data.y, fixed, terms, design.reml)


def test_each_refit_in_a_batch_finds_its_own_mode():
    """One stray id, whose outlier grows until the mode with a large variance is the better."""
    rng = np.random.default_rng(0)
    g = np.append(np.arange(14).repeat(20), 14)
    responses = rng.normal(size=(6, len(g))) + 0.1 * rng.normal(size=15)[g]
    responses[:, -1] = [14, 0, 9, 16, 11, 12]
    ones = np.ones((len(g), 1))
    sds = np.append(0, np.geomspace(0.02, 8, 80))
    curves = np.array([[witness_deviance(y, ones, [(g, ones, [[sd]])], True) for sd in sds] for y in responses])
    best_sds = sds[curves.argmin(axis=1)]
    assert best_sds.min() < 0.5 < 2 < best_sds.max()
    for start in responses[[1, 3]]:
        refits = fit("y ~ (1 | g)", {"y": start, "g": g})._fit.refit_responses(responses)
        assert (refits.deviances <= curves.min(axis=1) + 1e-8).all()
        np.testing.assert_allclose(refits.deviances, curves.min(axis=1), atol=0.05)


@pytest.mark.parametrize("random", ["(x || g)", "(1 | g) + (0 + x | g)"])
@pytest.mark.parametrize("shift", [3, 12])
def test_uncorrelated_effects_of_an_uncentred_slope(random, shift):
    """Either variance can explain the spread at the centre, or both can be large and nearly cancel."""
    rng = np.random.default_rng(0)
    g = np.arange(20).repeat(5)
    time = np.tile(np.arange(5.0) - 2, 20)
    y = rng.normal(size=100) + 3 * rng.normal(size=20)[g] * time
    fixed = np.column_stack([np.ones(100), time + shift])
    bound = witness_deviance(y, fixed, [(g, fixed, np.diag([3 * shift, 3]))], True)
    assert -2 * fit(f"y ~ x + {random}", {"y": y, "x": time + shift, "g": g}).llf <= bound


def weak_occasions(seed):
    rng = np.random.default_rng(seed)
    g, time, _ = np.indices((16, 3, 2)).reshape(3, -1)
    y = rng.normal(size=96) + 0.3 * rng.normal(size=(16, 3))[g, time]
    return pd.DataFrame({"g": g, "time": time, "y": y})


def test_a_correlation_that_a_zero_variance_hides():
    """The first start ends with no variance, although a small one with the right correlation fits better."""
    data = weak_occasions(16)
    random = 0.038 * np.equal.outer(data.g.to_numpy(), data.g.to_numpy())
    bound = dense.deviance(data.y.to_numpy(), np.ones((96, 1)), np.eye(96) + random, True)
    assert -2 * fit("y ~ cs(0 + C(time) | g, hom = TRUE)", data).llf <= bound


@pytest.mark.parametrize("structure", ["cs", "ar1", "toep"])
def test_unequal_variances_with_a_shared_correlation(structure):
    data = weak_occasions(4)
    sds = np.array([0.48, 0.33, 0])
    random = dense.term_covariance(data.g.to_numpy(), np.eye(3)[data.time], np.outer(sds, sds))
    bound = dense.deviance(data.y.to_numpy(), np.ones((96, 1)), np.eye(96) + random, True)
    assert -2 * fit(f"y ~ {structure}(0 + C(time) | g, hom = FALSE)", data).llf <= bound


def test_a_profile_with_two_branches_follows_the_lower():
    data = weak_occasions(3)
    term = "cs(0 + C(time) | g)"
    found = fit(f"y ~ {term}", data, reml=False)
    end = found.confint(parameters="Intercept").lower.item()
    held = fit(f"y ~ 0 + {term}", data, reml=False, offset=np.full(len(data), end))
    assert 2 * (found.llf - held.llf) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)
