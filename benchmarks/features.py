"""Time each feature on a fresh fit, beside its R counterpart: python -m benchmarks.features RSCRIPT [INPUT ...]

With - for RSCRIPT, R is left out.
"""

import io
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from matplotlib import pyplot

import sm_crossed as smc

from .data import crossed, published
from .trial import trial
from .worker import best_time


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png")
    pyplot.close(figure)


class Input(NamedTuple):
    """`factor` is a fixed one and `group` a random one. `left_out` has features that R has no memory for."""

    kind: str
    load: Callable
    formula: str
    factor: str
    group: str
    replicates: int
    left_out: tuple = ()


MODELS = {
    "linear": smc.mixedlm,
    "binomial": partial(smc.mixedglm, family="binomial"),
    "repeated": partial(smc.mixedlm, residual="us(visit | id)"),
}
NOT_APPLICABLE = {
    "linear": (),
    "binomial": ("Kenward-Roger", "r2_snijders_bosker"),
    "repeated": ("ranef", "coef", "r2_snijders_bosker", "r2_nakagawa", "ranova", "plot_ranef"),
}


def features(case, data):
    actions = {
        "summary": lambda fit: str(fit.summary()),
        "Kenward-Roger": lambda fit: fit.coef_table("kenward-roger"),
        "ranef": lambda fit: fit.ranef(),
        "coef": lambda fit: fit.coef(case.group),
        "predict": lambda fit: fit.predict(data, random=True),
        "get_prediction": lambda fit: fit.get_prediction(data, random=True).summary_frame(),
        "r2_snijders_bosker": lambda fit: fit.r2_snijders_bosker(),
        "r2_nakagawa": lambda fit: fit.r2_nakagawa(),
        "anova": lambda fit: fit.anova(),
        "drop1": lambda fit: fit.drop1(),
        "ranova": lambda fit: fit.ranova(),
        "emmeans": lambda fit: fit.emmeans(case.factor).pairs(),
        "confint": lambda fit: fit.confint(),
        "simulate 100": lambda fit: fit.simulate(100, seed=1),
        "bootstrap": lambda fit: fit.parametric_bootstrap(case.replicates, seed=1),
        "influence": lambda fit: fit.influence(case.group),
        "plot_ranef": lambda fit: drawn(fit.plot_ranef()),
        "plot_diagnostics": lambda fit: drawn(fit.plot_diagnostics()),
        "save and load": lambda fit: pickle.loads(pickle.dumps(fit)),
    }
    return {label: action for label, action in actions.items() if label not in NOT_APPLICABLE[case.kind]}


def insteval():
    return published("lme4", "InstEval").assign(age=lambda data: "a" + data.studage.astype(str))


def answers(rows, *levels):
    """Synthetic right and wrong answers, in three conditions."""
    data = crossed(rows, *levels, skew=0.3)
    return data.assign(y=1 * (data.y > -0.5), f=np.random.default_rng(7).choice(["a", "b", "c"], rows))


PATIENCE = 20
BOOK = "logrt ~ so + (so | subject) + (so || item)"
RATINGS = "y ~ service + age + (1 | s) + (1 | d) + (1 | dept)"
TRIAL = "change ~ baseline + arm * visit"
INPUTS = {
    "book-m4": Input("linear", smc.datasets.reading_times, BOOK, "so", "subject", 100),
    "insteval": Input("linear", insteval, RATINGS, "age", "dept", 10, ("Kenward-Roger", "get_prediction")),
    "binary-small": Input("binomial", partial(answers, 1500, 40, 30), "y ~ x + f + (x | g) + (1 | h)", "f", "h", 100),
    "binary-large": Input(
        "binomial",
        partial(answers, 50_000, 2000, 200, 12),
        "y ~ x + f + (1 | g) + (1 | h) + (1 | k)",
        "f",
        "k",
        10,
        ("get_prediction",),
    ),
    "trial-small": Input("repeated", partial(trial, 150, 4), TRIAL, "arm", "id", 100),
    "trial-large": Input("repeated", partial(trial, 1000, 8), TRIAL, "arm", "id", 10),
}


def on_fresh_fits(action, refit):
    """Each run has a fit of its own, so that none gains from what an earlier one computed."""
    times, start = [], time.perf_counter()
    while len(times) < 7 and time.perf_counter() - start < 2:
        fit, begin = refit(), time.perf_counter()
        action(fit)
        times.append(time.perf_counter() - begin)
    return min(times)


def compare_with_r(name, rscript):
    """For each feature: our seconds, and how many times as long R takes."""
    case = INPUTS[name]
    data = case.load()

    def refit():
        return MODELS[case.kind](case.formula, data).fit()

    ours = {"fit": best_time(refit)[0]}
    ours |= {label: on_fresh_fits(action, refit) for label, action in features(case, data).items()}
    wanted = [label for label in ours if label not in case.left_out and rscript != "-"]
    theirs = {}
    if wanted:
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            data.to_csv(file.name, index=False)
            task = [file.name, case.kind, case.formula, case.factor, case.group, str(case.replicates), str(PATIENCE)]
            output = subprocess.check_output([rscript, "features.R", *task, *wanted], cwd=Path(__file__).parent)
        theirs = dict(zip(wanted, map(float, output.split()), strict=True))
    cells = {}
    for label, seconds in ours.items():
        other = theirs.get(label, np.nan)
        ratio = f"> {rounded(PATIENCE / seconds)}" if np.isinf(other) else rounded(other / seconds)
        cells[label] = rounded(seconds) if np.isnan(other) else f"{rounded(seconds)} ({ratio}×)"
    return cells


def print_features(names, rscript):
    table = pd.DataFrame({name: compare_with_r(name, rscript) for name in names}).fillna("")
    print(f"| Feature | {' | '.join(names)} |\n|---{'|--:' * len(names)}|")
    for label, cells in table.iterrows():
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def rounded(value):
    return f"{float(f'{value:.2g}'):g}"


def compare_with_stock():
    book, items = smc.datasets.reading_times(), crossed(10_000, 500, 200, skew=0)
    parts = {f"{name}{slope}": f"0 + C({name}){slope}" for name in ("subject", "item") for slope in ("", ":so")}
    calls = {
        "The book's m2": ("logrt ~ so", book, {"groups": np.ones(len(book)), "vc_formula": parts}),
        "10,000 rows, 500 × 200 levels": (
            "y ~ x",
            items,
            {"groups": np.ones(len(items)), "vc_formula": {"g": "0 + C(g)", "h": "0 + C(h)"}},
        ),
        "100,000 small groups": ("y ~ x", crossed(400_000, 100_000, skew=0), {"groups": "g"}),
    }
    print("\n| Stock-style call | Seconds | Stock, seconds | Ratio | Stock's deviance gap |\n|---|--:|--:|--:|--:|")
    for label, (formula, data, options) in calls.items():
        (seconds, fit), (stock_seconds, stock) = (
            best_time(lambda module=module: module.mixedlm(formula, data, **options).fit())  # noqa: B023
            for module in (smc, smf)
        )
        print(
            f"| {label} | {seconds:.2g} | {stock_seconds:.3g} | {stock_seconds / seconds:.0f}× "
            f"| {2 * (fit.llf - stock.llf):.1g} |",
            flush=True,
        )


def time_the_import():
    script = "import statsmodels.formula.api, time\n"
    script += "start = time.perf_counter()\nimport sm_crossed\nprint(time.perf_counter() - start)"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))
    print(f"\nImporting the package after statsmodels.formula.api takes {seconds:.3f} s.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    pyplot.switch_backend("agg")
    chosen = sys.argv[2:] or [*INPUTS, "stock", "import"]
    print_features([name for name in chosen if name in INPUTS], sys.argv[1])
    if "stock" in chosen:
        compare_with_stock()
    if "import" in chosen:
        time_the_import()
