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
}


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


if __name__ == "__main__":
    costs = {}
    for rows in map(int, sys.argv[1:] or [1000, 100_000]):
        data = synthetic(rows)
        fits = []
        tables = {name: [] for name in TABLES}
        for name, table in list(TABLES.items()) * 2:
            # A fresh fit each time, so that each table pays for its own degrees of freedom.
            fitting, fit = seconds(lambda data: smc.mixedlm(FORMULA, data).fit(), data)
            fits.append(fitting)
            tables[name].append(seconds(table, fit)[0])
        typical = np.median(fits)
        costs[f"{rows:,} rows, fit {typical:.3f} s"] = {name: min(found) / typical for name, found in tables.items()}
    print(pd.DataFrame(costs).round(2).to_string())
