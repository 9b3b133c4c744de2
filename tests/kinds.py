"""One small synthetic study, and a model of it of every kind."""

from functools import cache

import numpy as np
import pandas as pd

import sm_crossed as smc

KINDS = {
    "linear": (smc.mixedlm, "y ~ arm + x + (1 | id) + (1 | item)", {"weights": "w"}),
    "dispersion": (smc.mixedlm, "y ~ arm + x + (1 | id) + (1 | item)", {"dispersion": "~ arm"}),
    "serial": (smc.mixedlm, "y ~ arm + x + (1 | id)", {"residual": "ar1(visit | id)"}),
    "binomial": (smc.mixedglm, "cbind(hits, trials - hits) ~ arm + x + (1 | id) + (1 | item)", {"family": "binomial"}),
    "labels": (smc.mixedglm, "answer ~ arm + x + (1 | id) + (1 | item)", {"family": "binomial", "link": "probit"}),
    "inflated": (
        smc.mixedglm,
        "count ~ arm + x + offset(log(w)) + (1 | id)",
        {"family": "negativebinomial", "zero_inflation": "~ 1"},
    ),
    "gamma": (smc.mixedglm, "time ~ arm + x + (1 | id) + (1 | item)", {"family": "gamma"}),
    "ordinal": (smc.mixedglm, "rating ~ arm + x + (1 | id) + (1 | item)", {"family": "ordinal"}),
}


def study():
    """24 subjects in two arms, with up to 12 visits each, text factors, gaps and a shuffled index."""
    rng = np.random.default_rng(7)
    subject, visit = np.divmod(rng.permutation(24 * 12)[:270], 12)
    item = (subject + visit) % 9
    x = rng.normal(size=270)
    eta = 0.5 * (subject % 2) + 0.4 * x + rng.normal(0, 0.7, 24)[subject] + rng.normal(0, 0.5, 9)[item]
    w = rng.uniform(0.5, 2, 270)
    trials = rng.integers(2, 9, 270)
    latent = eta + rng.logistic(size=270)
    data = pd.DataFrame(
        {
            "id": [f"s{number:02}" for number in subject],
            "item": item,
            "visit": visit,
            "arm": np.where(subject % 2, "treated", "control"),
            "x": x,
            "w": w,
            "y": 5 + eta + rng.normal(size=270),
            "trials": trials,
            "hits": rng.binomial(trials, 1 / (1 + np.exp(-eta))),
            "answer": np.where(latent > 0, "yes", "no"),
            "count": rng.poisson(w * np.exp(1.5 + eta) * rng.gamma(4, 1 / 4, 270)) * (rng.random(270) > 0.25),
            "time": np.exp(eta) * rng.gamma(5, 1 / 5, 270),
            "rating": pd.cut(latent, [-np.inf, -1, 0.3, 1.5, np.inf], labels=["poor", "fair", "good", "best"]),
        },
        rng.permutation(1000)[:270],
    )
    data.loc[data.index[:4], "x"] = np.nan
    return data


def model_of(kind, data=None, formula=None):
    function, own, arguments = KINDS[kind]
    return function(formula or own, study() if data is None else data, **arguments)


@cache
def fit_of(kind):
    model = model_of(kind)
    return model.fit(nagq=1) if KINDS[kind][0] == smc.mixedglm else model.fit(reml=False)
