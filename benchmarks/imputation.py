"""Imputation and pooling: python -m benchmarks.imputation costs [ROWS ...], or coverage [TRIALS [CASE ...]]

`costs` gives each table's time in fits of its model, for each imputation. `coverage` gives the share of simulated
trials with dropout whose pooled 95% interval holds the true difference at the last visit.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy import special, stats

import sm_crossed as smc

IMPUTATIONS = 5
MODELS = {
    "mmrm": lambda data: smc.mixedlm("y ~ arm * visit", data, residual="us(visit | id)"),
    "slopes": lambda data: smc.mixedlm("y ~ arm * time + (time | id)", data),
    "binary": lambda data: smc.mixedglm("event ~ arm * time + (1 | id)", data, "binomial"),
    "crossed": lambda data: smc.mixedlm("y ~ arm * time + (1 | id) + (1 | rater)", data),
}
TABLES = {
    "summary": lambda pooled: str(pooled),
    "coef_table": lambda pooled: pooled.coef_table(),
    "anova": lambda pooled: pooled.anova(),
    "emmeans": lambda pooled: pooled.emmeans("arm").pairs(),
    "emtrends": lambda pooled: pooled.emtrends("time", "arm").pairs() if "time" in pooled.fits[0].params else None,
    "average": lambda pooled: pooled.average("arm").pairs(),
    "smc.table": lambda pooled: str(smc.table(pooled)),
}
# Subjects, and the model that imputes and analyses.
CASES = {"mmrm, 24": (24, "mmrm"), "mmrm, 100": (100, "mmrm"), "slopes, 40": (40, "slopes"), "binary": (150, "binary")}


def trial(subjects, rng, outcome):
    """Four visits. About 40% of the subjects leave, mostly after a high value, and more of them in one arm."""
    arm = np.arange(subjects)[:, None] % 2
    time = np.arange(4)
    mean = 0.25 * arm * time
    y = mean + rng.normal(size=(subjects, 1)) + rng.normal(0, 0.5, (subjects, 1)) * time + rng.normal(size=mean.shape)
    event = 1.0 * (mean + rng.normal(0, 2, (subjects, 1)) + rng.logistic(size=mean.shape) > 0)
    is_high = event > 0 if outcome == "binary" else y > 0.5
    leaves = rng.random(mean.shape) < np.where(is_high, 0.22 + 0.16 * arm, 0.04)
    is_gone = leaves.cumsum(axis=1) - leaves > 0
    subject, visit = np.divmod(np.arange(mean.size), 4)
    columns = {"y": np.where(is_gone, np.nan, y).ravel(), "event": np.where(is_gone, np.nan, event).ravel()}
    columns |= {"id": subject, "arm": np.where(subject % 2, "b", "a"), "time": visit, "visit": visit.astype(str)}
    return pd.DataFrame(columns | {"rater": rng.integers(int(mean.size**0.5), size=mean.size)})


def seconds(work, *arguments):
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def costs(rows, name):
    data = trial(rows // 4, np.random.default_rng(0), name)

    def fitted(table):
        return MODELS[name](table).fit()

    fitted(data).impute(1)  # The first call imports modules.
    fitting, fit = seconds(fitted, data)
    imputing, tables = seconds(fit.impute)
    found = {"impute": imputing / len(tables) / fitting}
    for label, table in TABLES.items():
        # Fresh fits, so that each table pays for its own degrees of freedom.
        fitting, fits = seconds(lambda: [*map(fitted, tables[:2])])
        found[label] = seconds(lambda table, fits: table(smc.pool(fits)), table, fits)[0] / fitting
    return found


def coverage(trials, subjects, name):
    rng = np.random.default_rng(0)
    truth = 0.75
    if name == "binary":
        effects = np.linspace(-8, 8, 401)
        truth = np.average(special.expit(0.75 + 2 * effects), weights=stats.norm.pdf(effects)) - 0.5
    found = []
    for _ in range(trials):
        try:
            fit = MODELS[name](trial(subjects, rng, name)).fit()
            pooled = smc.pool([fit.update(data=table) for table in fit.impute(IMPUTATIONS, rng)])
        except smc.CrossedError:
            continue
        means = pooled.average("arm", at={"visit": "3"} if name == "mmrm" else {"time": 3})
        found.append(means.pairs(reverse=True).iloc[0])
    table = pd.DataFrame(found)
    return {
        "trials": len(table),
        "coverage": ((table.lower < truth) & (truth < table.upper)).mean(),
        "bias in SDs": (table.estimate.mean() - truth) / table.estimate.std(),
        "SE over SD": (table.se**2).mean() ** 0.5 / table.estimate.std(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", smc.CrossedWarning)
    task, *arguments = sys.argv[1:] or ["costs"]
    if task == "costs":
        sizes = map(int, arguments or [1000, 100_000])
        results = {(rows, name): costs(rows, name) for rows in sizes for name in MODELS}
    else:
        trials, *names = arguments or [500]
        results = {name: coverage(int(trials), *CASES[name]) for name in names or CASES}
    print(pd.DataFrame(results).T.round(3).to_string())
