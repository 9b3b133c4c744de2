import warnings

import numpy as np
from numpy.testing import assert_allclose

import sm_crossed as smc


def fit(formula, data, reml=True, **arguments):
    """A fit that must give no warning but that of being singular."""
    with warnings.catch_warnings(action="ignore", category=smc.SingularFitWarning):
        return smc.mixedlm(formula, data, **arguments).fit(reml=reml)


def assert_same_fit(first, second, rtol=1e-5):
    """The same model under other labels."""
    assert_allclose(first.llf, second.llf, atol=1e-7, rtol=1e-10)
    assert_allclose(np.sort(first.fe_params), np.sort(second.fe_params), rtol=rtol, atol=1e-7)
    assert_allclose(np.sort(first.bse_fe), np.sort(second.bse_fe), rtol=10 * rtol)
    assert_allclose(first.scale, second.scale, rtol=10 * rtol)
