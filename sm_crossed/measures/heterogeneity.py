"""How much more a meta-analysis's effect sizes vary than their sampling errors explain."""

import numpy as np
import pandas as pd
from scipy import special

from ..fit.fitted import Fitted, relied_on
from ..support.errors import CrossedError
from .explained import factor_variances


def check_meta_analysis(fit: Fitted, instead: str) -> None:
    if not fit.recipe.variances:
        raise CrossedError(
            f"This is for a meta-analysis, whose sampling variances are known: smc.mixedlm(..., variances='vi'). "
            f"For this model, use {instead}."
        )


def heterogeneity(fit: Fitted) -> pd.Series:
    check_meta_analysis(fit, "icc() and ranova()")
    if len(fit.recipe.noise_terms) < len(fit.recipe.random_terms):
        raise CrossedError("Q has no known distribution beside a smooth. Use a fixed spline, such as ns(x, 3).")
    design = relied_on(fit).design
    whitened = fit.whiten(np.column_stack([design.basis.columns / design.roots_or_one[:, None], design.net_response]))
    # The last entry of the triangle is the length of what least squares leaves of the response.
    q = np.asarray(np.linalg.qr(whitened, mode="r"))[-1, -1] ** 2
    df = len(design) - design.fixed.shape[1]
    variances = pd.Series({f"I2|{name}": found.row for name, found in factor_variances(fit).items()}, dtype=float)
    shares = variances / (variances.sum() + fit.residual_variance)
    # With no variance to estimate, Q gives the moment estimate.
    total = shares.sum() if len(shares) else 1 - df / max(q, df)
    return pd.Series({"Q": q, "df": df, "p": special.chdtrc(df, q), "I2": total, **shares}, name="heterogeneity")
