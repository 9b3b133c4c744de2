"""Synthetic multilevel meta-analyses, beside metafor's rma.mv: python -m benchmarks.meta --rscript R"""

import argparse
import json
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import sm_crossed as smc

SIZES = [(100, 20), (2_000, 200), (20_000, 2_000)]
CORRELATIONS = [0, 0.5]


def effect_sizes(rows, studies, correlation, seed=0):
    """The table, and the covariance of its sampling errors, which have this correlation within a study."""
    random = np.random.default_rng(seed)
    study = np.sort(np.append(np.arange(studies), random.integers(studies, size=rows - studies)))
    vi = random.lognormal(-3, 0.7, rows)
    x = random.normal(size=rows)
    errors = correlation**0.5 * random.normal(size=studies)[study] + (1 - correlation) ** 0.5 * random.normal(size=rows)
    yi = 0.3 + 0.1 * x + random.normal(0, 0.3, studies)[study] + random.normal(0, 0.2, rows) + vi**0.5 * errors
    shared = sparse.csr_array((vi**0.5, (np.arange(rows), study)))
    matrix = correlation * shared @ shared.T + (1 - correlation) * sparse.diags_array(vi)
    return pd.DataFrame({"study": study, "id": np.arange(rows), "x": x, "yi": yi, "vi": vi}), matrix


def analysis(data, variances):
    fit = smc.mixedlm("yi ~ x + (1 | study) + (1 | id)", data, variances=variances).fit()
    fit.coef_table()
    fit.heterogeneity()
    return -2 * fit.llf


def beside_metafor(data, correlation, seconds, deviance, arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "meta.csv"
        data.to_csv(path, index=False)
        command = [arguments.rscript, Path(__file__).with_suffix(".R"), path, str(correlation)]
        try:
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=arguments.limit).stdout
        except subprocess.TimeoutExpired:
            return f"rma.mv stopped after {arguments.limit:.0f} s"
    theirs = json.loads(output)
    ratio = theirs["seconds"] / seconds
    return f"rma.mv {ratio:.1f} times as long; our deviance less its {deviance - theirs['deviance']:+.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", help="to time metafor too")
    parser.add_argument("--limit", type=float, default=120, help="the most seconds to wait for R")
    parser.add_argument("--most-rows", type=int, default=2_000, help="the largest size that R is given")
    arguments = parser.parse_args()
    for rows, studies in SIZES:
        for correlation in CORRELATIONS:
            data, matrix = effect_sizes(rows, studies, correlation)
            run = partial(analysis, data, matrix if correlation else "vi")
            seconds = min(timeit.repeat(run, number=1, repeat=3))
            line = f"{rows:,} effect sizes in {studies:,} studies, correlation {correlation}: {seconds:.3f} s"
            if arguments.rscript and rows <= arguments.most_rows:
                line += f"; {beside_metafor(data, correlation, seconds, run(), arguments)}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
