"""How often tests reject a null smooth, and how much of a curve its bands cover.

python -m benchmarks.smooth_errors [TRIALS]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy import signal, special

import sm_crossed as smc

GRID = np.linspace(0.02, 0.98, 25)


def truth(x):
    return np.sin(2 * np.pi * x) + np.exp(-(((x - 0.6) / 0.15) ** 2)) / 2


def scattered(generator, null, family=None, subjects=30, visits=8):
    """y follows x, and the smooth `null` is zero."""
    subject = np.arange(subjects).repeat(visits)
    x, z = generator.random((2, len(subject)))
    linear = truth(x) + generator.normal(0, 0.6, subjects)[subject]
    draws = {
        None: linear + generator.normal(0, 0.8, len(x)),
        "poisson": generator.poisson(np.exp(linear)),
        "binomial": generator.binomial(1, special.expit(linear)),
    }
    data = pd.DataFrame({"id": subject, "x": x, "z": z, "y": draws[family]})
    formula = f"y ~ s(x) + {null} + (1 | id)"
    fit = (smc.mixedglm(formula, data, family) if family else smc.mixedlm(formula, data)).fit()
    return fit, pd.DataFrame({"x": GRID, "z": 0.5})


def courses(generator, subjects=20, trials=4, points=25):
    """Two arms of subjects with curves of their own, and AR(1) errors. The arms do not differ."""
    subject, trial, t = np.indices((subjects, trials, points)).reshape(3, -1)
    x = t / (points - 1)
    waves = np.array([np.cos(np.pi * k * x) / max(k, 1) for k in range(7)]).T
    shocks = generator.normal(size=(subjects * trials, points)) * np.r_[1, np.full(points - 1, 0.8)]
    y = truth(x) + np.vecdot(generator.normal(0, 0.5, (subjects, 7))[subject], waves)
    y += signal.lfilter([1], [1, -0.6], shocks).ravel()
    data = pd.DataFrame({"id": subject, "trial": trial, "t": t, "x": x, "y": y})
    data["arm"] = pd.Categorical(subject % 2, ordered=True)
    formula = "y ~ arm + s(x) + s(x, by = arm) + s(x, id, bs = 'fs', m = 1)"
    return smc.mixedlm(formula, data, residual="ar1(t | id:trial)").fit(), pd.DataFrame({"x": GRID, "arm": 0})


DESIGNS = {
    "normal, s(z)": lambda generator: scattered(generator, "s(z)"),
    "normal, cyclic": lambda generator: scattered(generator, "s(z, bs = 'cc')"),
    "normal, ti(x, z)": lambda generator: scattered(generator, "s(z) + ti(x, z)"),
    "counts, s(z)": lambda generator: scattered(generator, "s(z)", "poisson"),
    "binary, s(z)": lambda generator: scattered(generator, "s(z)", "binomial", 40, 12),
    "time courses, by": courses,
}


def trial(design, generator):
    fit, grid = design(generator)
    lower, upper = fit.get_prediction(grid, which="linear").conf_int().T
    found = {
        "converged": fit.converged,
        "rejected": fit.smooth_table().p.dropna().iloc[-1] < 0.05,
        "covered": np.mean((lower < truth(GRID)) & (truth(GRID) < upper)),
    }
    found["straight"] = fit.smooth_table().edf["s(x)"] < 1.05
    found["covered if curved"] = np.nan if found["straight"] else found["covered"]
    if "arm" in grid:
        found["band missed"] = (fit.emmeans("arm", by="x", at={"x": GRID}).pairs("mvt").p < 0.05).any()
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore", smc.SingularFitWarning)
    warnings.simplefilter("ignore", smc.DataWarning)  # The grid can pass the last row.
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    generator = np.random.default_rng(0)
    found = {name: pd.DataFrame(trial(one, generator) for _ in range(trials)).mean() for name, one in DESIGNS.items()}
    print(pd.DataFrame(found).T.round(3).to_string(na_rep=""))
