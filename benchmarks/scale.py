"""Time and memory as synthetic models grow: python -m benchmarks.scale [CASE ...]"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import sm_crossed as smc

from .data import counts_in_time, crossed, herd, movers, nested
from .timing import with_peak_memory

TWO = partial(smc.mixedlm, "y ~ x + (1 | g) + (1 | h)")
BINARY = partial(smc.mixedglm, "(y > 0) ~ x + (1 | g) + (1 | h)", family="binomial")
THREE = partial(smc.mixedlm, "y ~ x + (x | pupil) + (x | room) + (x | school)")
SERIES = partial(smc.mixedglm, "y ~ x + ar1(0 + factor(t) | g)", family="poisson")


def animal_model(data):
    return smc.mixedlm("y ~ x + (1 | id)", data, covariances={"id": smc.pedigree(data[["id", "sire", "dam"]])})


CASES = {
    "rows-1x": ("500,000 rows, 2,000 × 200 levels", lambda: crossed(500_000, 2000, 200), TWO),
    "rows-10x": ("5,000,000 rows, the same levels", lambda: crossed(5_000_000, 2000, 200), TWO),
    "levels-1x": ("200,000 rows, 20,000 × 200 levels", lambda: crossed(200_000, 20_000, 200), TWO),
    "levels-10x": ("2,000,000 rows, 200,000 × 200 levels", lambda: crossed(2_000_000, 200_000, 200), TWO),
    "nested-1x": ("200,000 rows, three nested factors with slopes", lambda: nested(200_000), THREE),
    "nested-10x": ("2,000,000 rows, the same", lambda: nested(2_000_000), THREE),
    "square": ("500,000 rows, 15,000 × 15,000 levels", lambda: crossed(500_000, 15_000, 15_000), TWO),
    "ratings-1x": ("2,500,000 rows, 16,000 × 6,000 levels", lambda: crossed(2_500_000, 16_000, 6000), TWO),
    "ratings-10x": ("25,000,000 rows, 160,000 × 60,000 levels", lambda: crossed(25_000_000, 160_000, 60_000), TWO),
    "binary": ("The same, with a binary response", lambda: crossed(25_000_000, 160_000, 60_000), BINARY),
    "movers": ("200,000 workers in 20,000 firms, weakly connected", lambda: movers(200_000, 20_000), TWO),
    "movers-5x": ("1,000,000 workers in 100,000 firms", lambda: movers(1_000_000, 100_000), TWO),
    "series-1x": ("A latent series of 10,000 counts", lambda: counts_in_time(10_000), SERIES),
    "series-10x": ("A latent series of 100,000 counts", lambda: counts_in_time(100_000), SERIES),
    "pedigree": ("A pedigree of 100,000 animals", lambda: herd(100_000), animal_model),
}


def measure(name):
    label, load, model = CASES[name]
    data = load()
    fits = []

    def work():
        fits.append(model(data).fit())
        return fits[0].bse_fe

    seconds, gigabytes = with_peak_memory(work)
    assert fits[0].converged
    return f"| {label} | {seconds:.3g} | {gigabytes:.2f} | {2 * fits[0].llf_error:.1g} |"


if __name__ == "__main__":
    print("| Model | Seconds | GB beyond the data | The deviance's error |\n|---|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_processes:
        for line in fresh_processes.map(measure, sys.argv[1:] or CASES):
            print(line, flush=True)
