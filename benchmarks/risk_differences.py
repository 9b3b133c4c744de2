"""How often 95% intervals from `average` hold the truth: python -m benchmarks.risk_differences [TRIALS]"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy import special

import sm_crossed as smc

NODES, DENSITIES = np.polynomial.hermite_e.hermegauss(60)
# Subjects, visits, and the SD of the subjects' effects.
DESIGNS = [(100, 4, 2.0), (40, 6, 1.0), (16, 20, 1.0)]


def covers(subjects, visits, sd, generator):
    subject = np.arange(subjects).repeat(visits)
    data = pd.DataFrame({"id": subject, "arm": subject % 2, "x": generator.normal(size=len(subject))})
    untreated = -1 + 0.5 * data.x.to_numpy()
    linear = untreated + 1.5 * data.arm + generator.normal(0, sd, subjects)[subject]
    data["y"] = generator.binomial(1, special.expit(linear))
    risks = [np.mean(special.expit(untreated[:, None] + effect + sd * NODES) @ DENSITIES) for effect in (0, 1.5)]
    control, treated = risks / DENSITIES.sum()
    means = smc.mixedglm("y ~ arm + x + (1 | id)", data, "binomial").fit().average("arm")
    tables = {
        "risk": (means.table, control),
        "difference": (means.pairs(reverse=True), treated - control),
        "ratio": (means.pairs(reverse=True, ratios=True), treated / control),
    }
    return {name: table.lower.iloc[0] < truth < table.upper.iloc[0] for name, (table, truth) in tables.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore", smc.SingularFitWarning)
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    generator = np.random.default_rng(0)
    found = {design: pd.DataFrame(covers(*design, generator) for _ in range(trials)).mean() for design in DESIGNS}
    print(pd.DataFrame(found).T.rename_axis(["subjects", "visits", "sd"]).round(3).to_string())
