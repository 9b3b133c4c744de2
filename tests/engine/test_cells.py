"""Cross-products by cell, and by kind of pair, give the fits that a product for each row gives."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from sm_crossed.algebra.reweighting import CellReweighting, KindReweighting, Reweighting
from sm_crossed.support import costs

CURVES = "s(t, k = 5) + s(t, id, bs = 'fs', m = 1, k = 4) + (1 | item)"


@pytest.fixture(scope="module")
def data():
    """Series with gaps, in shuffled rows."""
    rng = np.random.default_rng(2)
    subject, item, t = np.indices((6, 4, 12)).reshape(3, -1)
    mean = np.sin(t / 2) + rng.normal(size=6)[subject] * np.cos(t / 4) + rng.normal(size=4)[item] / 2
    table = pd.DataFrame({"id": subject, "item": item, "t": t, "arm": np.array(["a", "b"])[subject % 2]})
    table["y"] = mean + np.convolve(rng.normal(size=len(t) + 1), [0.5, 0.3], "valid")
    table["count"] = rng.poisson(np.exp(1 + mean / 2))
    return table.assign(w=rng.uniform(0.5, 2, len(t)), when=t + rng.uniform(0, 0.5, len(t))).sample(260, random_state=1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"residual": "ar1(t | id:item)", "weights": "w"}, KindReweighting),
        ({"residual": "ar1(t | id:item, by = arm)"}, KindReweighting),
        ({"residual": "cs(t | id:item, hom = TRUE)", "dispersion": "~ arm"}, KindReweighting),
        ({"dispersion": "~ arm", "weights": "w"}, KindReweighting),
        ({"residual": "ou(when | id:item)"}, CellReweighting),
        ({"family": "poisson"}, CellReweighting),
    ],
)
def test_the_same_fit_as_row_by_row(data, arguments, expected, monkeypatch):
    def fitted():
        if "family" in arguments:
            fit = smc.mixedglm(f"count ~ arm + {CURVES}", data, **arguments).fit()
            return fit, type(fit._fit.prepared.problem.maps)
        fit = smc.mixedlm(f"y ~ arm + {CURVES}", data, **arguments).fit()
        return fit, type(fit._fit.setup.problem.random)

    monkeypatch.setattr(costs, "MANY_ROW_PRODUCTS", 0)
    fit, route = fitted()
    monkeypatch.setattr(costs, "WIDE_ROW", 1000)
    plain, plain_route = fitted()
    assert (route, plain_route) == (expected, Reweighting)
    assert fit.converged
    assert fit.llf == pytest.approx(plain.llf, abs=1e-7)
    assert_allclose(fit.coef_table(), plain.coef_table(), rtol=1e-3)
