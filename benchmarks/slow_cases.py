"""Cases beside the tuned ones, each with a goal: python -m benchmarks.slow_cases [--rscript R] [--huge] [CASE ...]

All the data but InstEval are synthetic.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import sm_crossed as smc

from . import scale, smooths
from .data import crossed, herd, movers, published
from .fits import measure
from .timing import with_peak_memory

INSTEVAL = "y ~ service + studage + (1 | s) + (1 + service || d) + (1 + service | dept)"


def seconds(options, action, repeats=1):
    """The shortest time, and the last result."""
    clock = time.process_time if options.cpu else time.perf_counter
    times = []
    for _ in range(repeats):
        start = clock()
        result = action()
        times.append(clock() - start)
    return min(times), result


def insteval(options):
    data = published("lme4", "InstEval")
    ours, _ = seconds(options, lambda: smc.mixedlm(INSTEVAL, data).fit().bse_fe, 3)
    if not options.rscript:
        yield "InstEval with slopes: lme4's time over ours", f"{ours:.2f} s", "needs --rscript", "≥ 25"
        return
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        data.to_csv(file.name, index=False)
        theirs = measure([options.rscript, "worker.R", file.name, INSTEVAL, "True"], 600)["seconds"]
    yield (
        "InstEval with slopes: lme4's time over ours",
        f"{theirs:.1f} and {ours:.2f} s",
        f"{theirs / ours:.1f}",
        "≥ 25",
    )


def ratings(options):
    def fit_time(*sizes):
        data = crossed(*sizes)
        return seconds(options, lambda: scale.TWO(data).fit().bse_fe, 3)[0]

    larger = fit_time(500_000, 15_000, 15_000)
    for levels in (20_000, 1500), (9000, 7000):
        own = fit_time(300_000, *levels)
        label = "300,000 rows with {:,} × {:,} levels, over 500,000 with 15,000 × 15,000".format(*levels)
        yield label, f"{own:.2f} and {larger:.2f} s", f"{own / larger:.2f}", "≤ 1"


def serial(options):
    load, formula, arguments = smooths.CASES["course-ar1"]
    data = load()
    plain, _ = seconds(options, lambda: smc.mixedlm(formula, data).fit().bse_fe)
    own, _ = seconds(options, lambda: smc.mixedlm(formula, data, **arguments).fit().bse_fe)
    label = f"Crossed curves with AR(1) residuals, {len(data):,} rows, in plain fits"
    yield label, f"{own:.2f} and {plain:.2f} s", f"{own / plain:.1f}", "≤ 2"


def growth(animals=600, visits=4):
    """A pedigree, and each animal's records at several ages, with a heritable slope and correlated residuals."""
    rng = np.random.default_rng(8)
    parents = herd(animals, generations=4)
    data = parents.loc[parents.index.repeat(visits)].assign(age=np.tile(np.arange(visits), animals))
    slopes = herd(animals, generations=4).y.sample(frac=1, random_state=0).to_numpy().repeat(visits)
    noise = rng.normal(size=(animals, visits)).cumsum(axis=1).ravel()
    data = data.assign(y=data.y * (1 + data.age / 4) + slopes * data.age / 4 + noise, visit=data.age.astype(str))
    return data.reset_index(drop=True), smc.pedigree(parents[["id", "sire", "dam"]])


def refits(options):
    data, related = growth()
    model = partial(smc.mixedlm, "y ~ age + (age | id)", data, residual="us(visit | id)", covariances={"id": related})
    own, fit = seconds(options, lambda: model().fit(), 2)
    both, _ = seconds(options, lambda: fit.parametric_bootstrap(2, seed=1))
    label = "A `us` residual with a pedigree slope: a bootstrap refit, in fits"
    yield label, f"{both / 2:.2f} and {own:.2f} s", f"{both / 2 / own:.1f}", "≤ 1"


def ranef(options):
    designs = {
        "100,000 firms": partial(movers, 1_000_000, 100_000),
        "25,000,000 rows": partial(crossed, 25_000_000, 160_000, 60_000),
    }
    smaller = {
        "20,000 firms": partial(movers, 200_000, 20_000),
        "2,500,000 rows": partial(crossed, 2_500_000, 16_000, 6000),
    }
    for label, load in (designs if options.huge else smaller).items():
        data = load()
        own, fit = seconds(options, lambda data=data: scale.TWO(data).fit())
        table, _ = seconds(options, fit.ranef)
        yield f"`ranef` at {label}, in fits", f"{table:.2f} and {own:.2f} s", f"{table / own:.2f}", "≤ 0.3"


def binary(options):
    data = crossed(25_000_000, 160_000, 60_000) if options.huge else crossed(2_500_000, 16_000, 6000)
    time_taken, gigabytes = with_peak_memory(lambda: scale.BINARY(data).fit().bse_fe)
    yield (
        f"{len(data):,} binary rows: bytes a row",
        f"{time_taken:.0f} s",
        f"{1e9 * gigabytes / len(data):.0f}",
        "≤ 240",
    )


CASES = {case.__name__: case for case in (insteval, ratings, serial, refits, ranef, binary)}


def run(options, name):
    warnings.simplefilter("ignore")
    return list(CASES[name](options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rscript", help="an Rscript that has lme4")
    parser.add_argument("--huge", action="store_true", help="25 million rows and 100,000 firms, not a part of them")
    parser.add_argument("--cpu", action="store_true", help="count the processor's time, for a busy machine")
    options = parser.parse_args()
    print("| Case | Times | Result | Goal |\n|---|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_processes:
        for rows in fresh_processes.map(partial(run, options), options.cases):
            for cells in rows:
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
