"""Time and memory as synthetic models grow: python -m benchmarks.scale [CASE ...]"""

import multiprocessing
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

import sm_crossed as smc

from .data import crossed, nested

TWO, THREE = "y ~ x + (1 | g) + (1 | h)", "y ~ x + (x | pupil) + (x | room) + (x | school)"
CASES = {
    "rows-1x": ("500,000 rows, 2,000 × 200 levels", lambda: crossed(500_000, 2000, 200), TWO),
    "rows-10x": ("5,000,000 rows, the same levels", lambda: crossed(5_000_000, 2000, 200), TWO),
    "levels-1x": ("200,000 rows, 20,000 × 200 levels", lambda: crossed(200_000, 20_000, 200), TWO),
    "levels-10x": ("2,000,000 rows, 200,000 × 200 levels", lambda: crossed(2_000_000, 200_000, 200), TWO),
    "nested-1x": ("200,000 rows, three nested factors with slopes", lambda: nested(200_000), THREE),
    "nested-10x": ("2,000,000 rows, the same", lambda: nested(2_000_000), THREE),
    "even": ("10,000,000 rows, 100,000 × 2,000 even levels", lambda: crossed(10**7, 10**5, 2000, skew=0), TWO),
    "skewed": ("10,000,000 rows, 100,000 × 2,000 log-normal levels", lambda: crossed(10**7, 10**5, 2000), TWO),
    "square": ("500,000 rows, 15,000 × 15,000 levels", lambda: crossed(500_000, 15_000, 15_000, skew=0.5), TWO),
}


def measure(name):
    label, load, formula = CASES[name]
    data, process, done = load(), psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    smc.mixedlm(formula, data).fit().bse_fe  # noqa: B018
    seconds = time.perf_counter() - start
    done.set()
    return f"| {label} | {seconds:.3g} | {(max(sizes) - sizes[0]) / 1e9:.2f} |"


if __name__ == "__main__":
    print("| Model | Seconds | GB beyond the data |\n|---|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_processes:
        for line in fresh_processes.map(measure, sys.argv[1:] or CASES):
            print(line, flush=True)
