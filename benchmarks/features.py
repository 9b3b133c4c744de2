"""Time each feature on a fresh fit, beside its R counterpart: python -m benchmarks.features RSCRIPT [INPUT ...]"""

import io
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import statsmodels.formula.api as smf
from matplotlib import pyplot

import sm_crossed as smc

from .data import crossed, published
from .worker import best_time


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png")
    pyplot.close(figure)


def features(data, factor, group, replicates):
    return {
        "summary": lambda fit: str(fit.summary()),
        "Kenward-Roger": lambda fit: fit.coef_table("kenward-roger"),
        "ranef": lambda fit: fit.ranef(),
        "coef": lambda fit: fit.coef(group),
        "fittedvalues": lambda fit: fit.fittedvalues,
        "predict": lambda fit: fit.predict(data, random=True),
        "get_prediction": lambda fit: fit.get_prediction(data, random=True).summary_frame(),
        "r2_snijders_bosker": lambda fit: fit.r2_snijders_bosker(),
        "r2_nakagawa": lambda fit: fit.r2_nakagawa(),
        "anova": lambda fit: fit.anova(),
        "drop1": lambda fit: fit.drop1(),
        "ranova": lambda fit: fit.ranova(),
        "emmeans": lambda fit: fit.emmeans(factor).pairs(),
        "confint": lambda fit: fit.confint(),
        "simulate 100": lambda fit: fit.simulate(100, seed=1),
        "bootstrap": lambda fit: fit.parametric_bootstrap(replicates, seed=1),
        "influence": lambda fit: fit.influence(group),
        "plot_ranef": lambda fit: drawn(fit.plot_ranef()),
        "plot_diagnostics": lambda fit: drawn(fit.plot_diagnostics()),
        "save and load": lambda fit: pickle.loads(pickle.dumps(fit)),
    }


PATIENCE = 150
# The data, the formula, a fixed factor, a grouping factor, the bootstrap's replicates, and what R has no memory for.
INPUTS = {
    "book-m4": (smc.datasets.reading_times, "logrt ~ so + (so | subject) + (so || item)", "so", "subject", 1000, []),
    "insteval": (
        lambda: published("lme4", "InstEval").assign(age=lambda d: "a" + d.studage.astype(str)),
        "y ~ service + age + (1 | s) + (1 | d) + (1 | dept)",
        "age",
        "dept",
        10,
        ["Kenward-Roger", "get_prediction"],
    ),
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
    load, formula, factor, group, replicates, too_large = INPUTS[name]
    data = load()

    def refit():
        return smc.mixedlm(formula, data).fit()

    ours = {"fit": best_time(refit)[0]}
    ours |= {label: on_fresh_fits(action, refit) for label, action in features(data, factor, group, replicates).items()}
    wanted = [label for label in ours if label not in too_large]
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        data.to_csv(file.name, index=False)
        command = [rscript, "features.R", file.name, formula, factor, group, str(replicates), str(PATIENCE), *wanted]
        output = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    theirs = dict(zip(wanted, map(float, output.split()), strict=True))
    print(f"\n| {name} | Seconds | In fits | R, seconds | Against R |\n|---|--:|--:|--:|--:|")
    for label, seconds in ours.items():
        other = np.minimum(theirs.get(label, np.nan), PATIENCE)
        over = "> " * bool(other == PATIENCE)
        beside = " | " if np.isnan(other) else f"{over}{other:.3g} | {over}{rounded(other / seconds)}×"
        shown = f"bootstrap {replicates:,}" if label == "bootstrap" else label
        print(f"| {shown} | {rounded(seconds)} | {rounded(seconds / ours['fit'])} | {beside} |", flush=True)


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
    for name in sys.argv[2:] or [*INPUTS, "stock", "import"]:
        if name in INPUTS:
            compare_with_r(name, sys.argv[1])
        else:
            {"stock": compare_with_stock, "import": time_the_import}[name]()
