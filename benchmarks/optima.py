"""How often each tool misses the best optimum of a hard design: python -m benchmarks.optima RSCRIPT [COUNT]"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import sm_crossed as smc
from sm_crossed.objectives.gaussian.optimum import Deviance
from sm_crossed.optimise.trust_region import minimise
from sm_crossed.support.threads import limited_threads

from .random_designs import random_design

RESTARTS = 24
# The optimiser's other starts were designed on seeds below this one.
FIRST_SEED = 10_000


def ours_and_restarts(design):
    """Our deviance, whether it came with a convergence warning, and the best from random starts."""
    try:
        with warnings.catch_warnings(action="ignore", category=smc.CrossedWarning):
            fit = smc.mixedlm(design.formula, design.data).fit(reml=design.reml)
    except Exception as error:
        print(f"Seed {design.seed}: {error!r}", file=sys.stderr)
        return np.nan, 0, np.nan
    at, rng = fit._fit.likelihood, np.random.default_rng(design.seed)
    width = at.problem.pattern.width
    roots = rng.normal(size=(RESTARTS, width, width)) * 10 ** rng.uniform(-2, 1.3, (RESTARTS, width, 1))
    starts = at.problem.by_span(roots @ roots.mT / width, lambda span, block: span.structure.nearest(block, 1e-6))
    with limited_threads():
        return (
            -2 * fit.llf,
            not fit.converged,
            minimise(Deviance(at.problem, at.responses, design.reml), starts).value.min(),
        )


def main(rscript, count="1000"):
    designs = [random_design(FIRST_SEED + number) for number in range(int(count))]
    with tempfile.TemporaryDirectory() as folder:
        for design in designs:
            design.data.to_csv(Path(folder, f"{design.seed}.csv"), index=False, float_format="%.17g")
        listing = pd.DataFrame([(d.seed, d.formula, d.reml) for d in designs], columns=["seed", "formula", "reml"])
        listing.to_csv(Path(folder, "designs.csv"), index=False)
        output = subprocess.check_output([rscript, "optima.R", folder], cwd=Path(__file__).parent, text=True)
    theirs, ours = np.loadtxt(output.splitlines()), np.array(Parallel(-1)(map(delayed(ours_and_restarts), designs)))
    best = np.nanmin([theirs[:, 0], ours[:, 0], ours[:, 2]], axis=0)
    print("| Tool | Over 10⁻⁴ above the best | Over 0.1 | Errors | Convergence warnings at the best optimum |")
    print("|---|--:|--:|--:|--:|")
    for name, (deviance, warned) in {"sm_crossed": ours.T[:2], "lme4": theirs.T}.items():
        gap = deviance - best
        counts = (gap > 1e-4, gap > 0.1, np.isnan(gap), (gap <= 1e-4) & (warned > 0))
        print(f"| {name} | {' | '.join(f'{found.mean():.1%}' for found in counts)} |")
    for design, gap, restart_gap in zip(designs, ours[:, 0] - best, ours[:, 2] - best, strict=True):
        if gap > 1e-4:
            print(f"Missed: seed {design.seed}, {design.kind}, by {gap:.3g}; the restarts by {restart_gap:.3g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
