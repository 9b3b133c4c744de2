"""False positives of generalised models' tests with few levels, and how often their intervals cover. All synthetic.

    python benchmarks/few_levels.py RUNS [--designs PATTERN] [--methods z,default,CR2,profile,lrt,bootstrap] [--jobs N]

Each figure is the percentage of runs in which a true null effect, between clusters or between items, is rejected at 5%.
An interval rejects where it leaves out zero. "z" is `fit(nagq=1)`, whose numbers are glmer's and glmmTMB's.
"""

import argparse
import re
import warnings
from functools import partial

import joblib
import numpy as np
import pandas as pd
from scipy import special

import sm_crossed as smc

FAMILIES = {"binary": "binomial", "count": "poisson", "gamma": "gamma", "ordinal": "ordinal"}


def response(rng, kind, eta):
    if kind == "binary":
        return rng.binomial(1, special.expit(eta - 0.5))
    if kind == "count":
        return rng.poisson(np.exp(eta + 0.5))
    if kind == "gamma":
        return rng.gamma(3, np.exp(eta) / 3)
    return np.searchsorted([-1.5, 0, 1], eta + rng.logistic(size=len(eta)))


def clusters(count, size, sd, rng):
    """A trial with half of the clusters in each arm, whose sizes vary by a factor of three."""
    cluster = np.arange(count).repeat(np.maximum(rng.uniform(0.5, 1.5, count) * size, 1).round().astype(int))
    data = pd.DataFrame({"cluster": cluster, "x": cluster % 2 - 0.5})
    return data, "y ~ x + (1 | cluster)", rng.normal(0, sd, count)[cluster]


def nested(count, families, sd, rng):
    """Families of two within the clusters, with an SD of 1.5. Laplace's approximation is poor for binary responses."""
    family = np.arange(count * families).repeat(2)
    data = pd.DataFrame({"family": family, "cluster": family // families, "x": family // families % 2 - 0.5})
    eta = rng.normal(0, sd, count)[data.cluster] + rng.normal(0, 1.5, count * families)[family]
    return data, "y ~ x + (1 | cluster) + (1 | family)", eta


def crossed(subjects, items, sd, rng):
    """Every subject sees every item, and has a slope for the items' condition."""
    subject, item = np.indices((subjects, items)).reshape(2, -1)
    data = pd.DataFrame({"subject": subject, "item": item, "x": item % 2 - 0.5})
    intercepts, slopes = rng.normal(0, sd, (2, subjects))
    eta = intercepts[subject] + slopes[subject] * data.x.to_numpy() + rng.normal(0, sd, items)[item]
    return data, "y ~ x + (x || subject) + (1 | item)", eta


DESIGNS = {
    "6 clusters of 100": partial(clusters, 6, 100, 0.5),
    "8 clusters of 100": partial(clusters, 8, 100, 0.5),
    "12 clusters of 30": partial(clusters, 12, 30, 0.5),
    "20 clusters of 30 with an SD of 0.2": partial(clusters, 20, 30, 0.2),
    "40 clusters of 30": partial(clusters, 40, 30, 0.5),
    "40 clusters of 4 with an SD of 1.5": partial(clusters, 40, 4, 1.5),
    "10 clusters of 20 pairs": partial(nested, 10, 20, 0.8),
    "24 subjects by 8 items": partial(crossed, 24, 8, 0.8),
    "12 subjects by 16 items": partial(crossed, 12, 16, 0.5),
}


def interval_p(fit, method):
    lower, upper = fit.confint(method, parameters="x", n=399, seed=0).iloc[0]
    return np.nan if np.isnan([lower, upper]).any() else float(lower <= 0 <= upper)


METHODS = {
    "z": lambda model: model.fit(nagq=1).coef_table().p["x"],
    "default": lambda model: model.fit().coef_table().p["x"],
    "REML": lambda model: model.fit(reml=True).coef_table().p["x"],
    "CR2": lambda model: model.fit(cov_type="CR2").coef_table().p["x"],
    "lrt": lambda model: model.fit().drop1().p["x"],
    "profile": lambda model: interval_p(model.fit(), "profile"),
    "bootstrap": lambda model: interval_p(model.fit(), "bootstrap"),
}


def run(design, kind, methods, seed):
    """Each method's p-value, which is NaN where it does not apply or gives none."""
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    data, formula, eta = design(rng)
    model = smc.mixedglm(formula, data.assign(y=response(rng, kind, eta)), FAMILIES[kind])
    return [np.nan if name == "CR2" and "item" in data else METHODS[name](model) for name in methods]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=int)
    parser.add_argument("--designs", default="", help="a regular expression for the rows, such as 'binary, 8'")
    parser.add_argument("--methods", default="z,default", type=lambda text: text.split(","))
    parser.add_argument("--jobs", default=1, type=int)
    asked = parser.parse_args()
    print(f"| Design | {' | '.join(asked.methods)} | Without a result |\n|---|{'--:|' * (len(asked.methods) + 1)}")
    for kind in FAMILIES:
        for name, design in DESIGNS.items():
            if re.search(asked.designs, f"{kind}, {name}"):
                tasks = (joblib.delayed(run)(design, kind, asked.methods, seed) for seed in range(asked.runs))
                p = pd.DataFrame(joblib.Parallel(asked.jobs)(tasks))
                rates = " | ".join(f"{rate:.1%}" for rate in (p < 0.05).sum() / p.count())
                lost = p.dropna(axis=1, how="all").isna().any(axis=1).sum()
                print(f"| {kind}, {name} | {rates.replace('nan%', '')} | {lost} |", flush=True)


if __name__ == "__main__":
    main()
