"""A synthetic trial with dropout, from its table to Kenward-Roger contrasts: python -m benchmarks.trial --rscript R"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import sm_crossed as smc


def trial(subjects, visits, seed=0):
    """Each visit loses 3% of the subjects for good, and 3% of the rest miss it."""
    random = np.random.default_rng(seed)
    times = np.arange(visits)
    sds = 1 + times / visits
    covariance = np.outer(sds, sds) * (0.3 + 0.7 * 0.7 ** abs(times[:, None] - times))
    baseline = random.normal(size=(subjects, 1))
    is_active = np.arange(subjects)[:, None] % 2
    change = 0.4 * baseline + 0.03 * times * is_active + random.multivariate_normal(0 * times, covariance, subjects)
    is_seen = (times < random.geometric(0.03, (subjects, 1))) & (random.random(change.shape) > 0.03)
    subject, visit = np.nonzero(is_seen)
    return pd.DataFrame(
        {
            "id": [f"s{number}" for number in subject],
            "arm": np.where(is_active[subject, 0], "active", "placebo"),
            "visit": [f"v{number + 1:02}" for number in visit],
            "baseline": baseline[subject, 0],
            "change": change[is_seen],
        }
    )


def contrasts(data):
    fit = smc.mixedlm("change ~ baseline + arm * visit", data, residual="us(visit | id)").fit(ddf="kenward-roger")
    return -2 * fit.llf, fit.emmeans("arm", by="visit").pairs()[["estimate", "se", "df"]].to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", help="to time mmrm too")
    parser.add_argument("--limit", type=float, default=240, help="the most seconds to wait for R")
    parser.add_argument("--subjects", type=int, default=5000)
    parser.add_argument("--visits", type=int, default=12)
    arguments = parser.parse_args()
    data = trial(arguments.subjects, arguments.visits)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        deviance, table = contrasts(data)
        times.append(time.perf_counter() - start)
    print(f"{len(data):,} rows: {min(times):.3f} s")
    if not arguments.rscript:
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trial.csv"
        data.to_csv(path, index=False)
        command = [arguments.rscript, Path(__file__).with_suffix(".R"), path]
        try:
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=arguments.limit).stdout
        except subprocess.TimeoutExpired:
            print(f"mmrm: stopped after {arguments.limit:.0f} s, at {arguments.limit / min(times):.0f} times as long")
            return
    theirs = json.loads(output)
    estimates, errors, degrees = np.array(theirs["contrasts"]).T
    print(f"mmrm: {theirs['seconds']:.1f} s, which is {theirs['seconds'] / min(times):.0f} times as long")
    print(f"Our deviance less mmrm's: {deviance - theirs['deviance']:+.1e}")
    print(f"Largest differences: {abs((table[:, 0] - estimates) / errors).max():.1e} SE in an estimate, ", end="")
    print(f"{abs(table[:, 1] / errors - 1).max():.1e} of an SE, {abs(table[:, 2] / degrees - 1).max():.1e} of the df")


if __name__ == "__main__":
    main()
