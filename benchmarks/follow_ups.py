"""What each follow-up table costs, in fits of its model: python -m benchmarks.follow_ups [ROWS ...]"""

import sys
import time

import numpy as np
import pandas as pd

import sm_crossed as smc

FORMULA = "log(y) ~ dose * group + dose * x + (1 + x | subject) + (1 | item)"
TABLES = {
    "anova": lambda fit: fit.anova(),
    "anova, type 2": lambda fit: fit.anova(2),
    "emmeans": lambda fit: fit.emmeans("dose", "group").table,
    "proportional": lambda fit: fit.emmeans("dose", weights="proportional").table,
    "back_transform": lambda fit: fit.emmeans("dose").back_transform().table,
    "random factor": lambda fit: fit.emmeans("subject").table,
    "emtrends": lambda fit: fit.emtrends("x", "dose").table,
    "pairs": lambda fit: fit.emmeans("dose", "group").pairs(),
    "poly": lambda fit: fit.emmeans("dose", "group").contrast("poly"),
    "interaction": lambda fit: fit.emmeans(["dose", "group"]).contrast("interaction"),
    "Dunnett": lambda fit: fit.emmeans("dose").contrast("control", "mvt"),
    "pairs by mvt": lambda fit: fit.emmeans("dose").pairs("mvt"),
    "joint_tests": lambda fit: fit.emmeans("dose", "group").joint_tests(),
    "letters": lambda fit: fit.emmeans("dose").letters(),
    "smc.table": lambda fit: str(smc.table(fit)),
    "row influence": lambda fit: fit.influence(group=False),
    "icc of a mean": lambda fit: fit.icc(average={"item": 4}),
    "icc with intervals": lambda fit: fit.icc(interval=True),
    "average": lambda fit: fit.average("dose", "group").pairs(),
    "average_slopes": lambda fit: fit.average_slopes("x", "dose").table,
    "test": lambda fit: fit.emtrends("x", "dose").test(within=0.1),
    "effect_size": lambda fit: fit.emmeans("dose").effect_size(),
    "reliability": lambda fit: fit.reliability("subject"),
    "compare": lambda fit: smc.compare(fit, fit),
}
BINARY = "I(y > 1) ~ dose * group + x + (1 | subject)"
BINARY_TABLES = {
    "binary: average": lambda fit: fit.average("dose", "group").pairs(),
    "binary: average_slopes": lambda fit: fit.average_slopes("x", "group").table,
    "binary: on the grid": lambda fit: fit.emmeans("dose", random="average").table,
}
COUNTS = "floor(pmin(y, 20)) ~ dose + x + (1 | subject)"
COUNT_TABLES = {
    "hurdle: average": lambda fit: fit.average("dose").table,
    "hurdle: anova of the part": lambda fit: fit.anova(part="hurdle"),
    "hurdle: zeros": lambda fit: fit.predict(which="zero", random="average"),
}
MODELS = [
    (lambda data: smc.mixedlm(FORMULA, data).fit(), TABLES),
    (lambda data: smc.mixedglm(BINARY, data, "binomial").fit(), BINARY_TABLES),
    (lambda data: smc.mixedglm(COUNTS, data, "poisson", hurdle="~ dose + x").fit(), COUNT_TABLES),
]


def synthetic(rows):
    generator = np.random.default_rng(0)
    subjects = rows // 25
    items = int(rows**0.5)
    subject = generator.integers(subjects, size=rows)
    item = generator.integers(items, size=rows)
    x = generator.normal(size=rows)
    effects = generator.normal(size=(subjects, 2))[subject]
    y = effects[:, 0] + effects[:, 1] * x + generator.normal(size=items)[item] + generator.normal(size=rows)
    dose = generator.choice(list("abcd"), rows)
    group = np.where(subject % 2, "old", "young")
    return pd.DataFrame({"y": np.exp(y), "x": x, "dose": dose, "group": group, "subject": subject, "item": item})


def seconds(work, *arguments):
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def costs_in_fits(fitter, tables, data):
    fits = []
    found = {name: [] for name in tables}
    for name, table in list(tables.items()) * 2:
        # A fresh fit each time, so that each table pays for its own degrees of freedom.
        fitting, fit = seconds(fitter, data)
        fits.append(fitting)
        found[name].append(seconds(table, fit)[0])
    return pd.Series({name: min(times) / np.median(fits) for name, times in found.items()})


if __name__ == "__main__":
    costs = {}
    for rows in map(int, sys.argv[1:] or [1000, 100_000]):
        data = synthetic(rows)
        costs[f"{rows:,} rows"] = pd.concat(costs_in_fits(*model, data) for model in MODELS)
    print(pd.DataFrame(costs).round(2).to_string())
