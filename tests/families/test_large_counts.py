"""Counts in the billions: densities against 60-digit arithmetic, and fits against the models that they tend to."""

from decimal import Decimal, localcontext

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from sm_crossed.families import Outcomes, choose_family


def log_gamma(x):
    shifted = x + 100
    stirling = (shifted - Decimal("0.5")) * shifted.ln() - shifted + 1 / (12 * shifted) - 1 / (360 * shifted**3)
    return stirling + Decimal(np.log(2 * np.pi) / 2) - sum((x + j).ln() for j in range(100))


def log_beta(a, b):
    return log_gamma(a) + log_gamma(b) - log_gamma(a + b)


def exact(name, y, n, eta, log_phi):
    odds, phi = eta.exp(), log_phi.exp()
    if name == "poisson":
        return y * eta - odds - log_gamma(y + 1)
    if name == "negativebinomial":
        return y * eta + phi * log_phi - (y + phi) * (odds + phi).ln() - log_beta(y + 1, phi) - (y + phi).ln()
    choose = -log_beta(y + 1, n - y + 1) - (n + 1).ln()
    if name == "binomial":
        return choose + y * eta - n * (1 + odds).ln()
    a, b = phi * odds / (1 + odds), phi / (1 + odds)
    return choose + log_beta(a + y, b + n - y) - log_beta(a, b)


@pytest.mark.parametrize("log_phi", [1.5, 25.0])
@pytest.mark.parametrize("name", ["poisson", "negativebinomial", "binomial", "betabinomial"])
def test_densities_keep_their_digits(name, log_phi):
    family = choose_family(name)
    trials = np.array([9, 4e12, 3e12, 1e12, 1e12]) if name in ("binomial", "betabinomial") else None
    rows = Outcomes(np.array([0, 3, 1e12, 1e12 - 2, 1e12]), trials)
    eta = family.start_eta(rows) + 1e-6
    found = family.log_density(rows, eta, np.array([log_phi])[: len(family.parameters(rows))])
    with localcontext(prec=60):
        arguments = zip(*np.broadcast_arrays(rows.values, rows.trials_or_one, eta, log_phi), strict=True)
        expected = [float(exact(name, *map(Decimal, row))) for row in arguments]
    assert_allclose(found, expected, rtol=0, atol=1e-7)


def study(scale):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": np.arange(160) % 20, "h": rng.integers(0, 8, 160), "x": rng.normal(size=160)})
    effects = rng.normal(0, 0.5, 20), rng.normal(0, 0.2, 8)
    mean = scale * np.exp(0.3 * data.x + effects[0][data.g] + effects[1][data.h])
    counts = {"y": rng.poisson(mean), "failures": rng.poisson(scale, 160), "z": rng.poisson(rng.gamma(5, mean / 5))}
    return data.assign(**counts), effects


@pytest.mark.parametrize("scale", [1e9, 1e10])
@pytest.mark.parametrize(("response", "family"), [("y", "poisson"), ("cbind(y, failures)", "binomial")])
def test_huge_counts_show_the_effects_exactly(response, family, scale):
    data, effects = study(scale)
    fit = smc.mixedglm(f"{response} ~ x + (1 | g) + (1 | h)", data, family).fit()
    assert fit.converged
    assert fit.fe_params["x"] == pytest.approx(0.3, abs=1e-4)
    # Only the two factors' common level is unknown. It costs each variance its share of one degree of freedom.
    variances = fit.varcorr().vcov.to_numpy()
    levels = np.array([20, 8])
    of_mean = variances / levels
    squares = [len(each) * each.var() for each in effects]
    assert_allclose(variances * (levels - 1 + of_mean / of_mean.sum()), squares, rtol=2e-3)


def test_a_negative_binomial_of_huge_counts_is_the_gamma():
    data, _ = study(1e13)
    counts, amounts = (smc.mixedglm("z ~ x + (1 | g)", data, name).fit() for name in ("negativebinomial", "gamma"))
    assert counts.converged
    assert counts.llf == pytest.approx(amounts.llf, abs=1e-5)
    assert_allclose(counts.coef_table()[["estimate", "se"]], amounts.coef_table()[["estimate", "se"]], rtol=1e-4)


def test_a_cell_of_zeros_among_huge_counts_has_no_bound():
    data, _ = study(1e9)
    data["z"] *= data.h != 0
    with pytest.warns(smc.IdentifiabilityWarning, match="no bound"):
        fit = smc.mixedglm("z ~ x + I(h == 0) + (1 | g)", data, "negativebinomial").fit()
    assert fit.converged
    assert fit.bse_fe.isna().tolist().count(True) == 1
