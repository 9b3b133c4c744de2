"""How often each tool misses the best optimum of a hard design.

    python -m benchmarks.optima RSCRIPT [COUNT]

With - for RSCRIPT, lme4 is left out.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import sm_crossed as smc
from sm_crossed.kinds.linear.optimum import Deviance, find_optima
from sm_crossed.optimise.trust_region import minimise
from sm_crossed.support.limits import limited_threads

from .random_designs import random_design, untidy_design

RESTARTS = 24
# The optimiser's other starts were designed on seeds below this one.
FIRST_SEED = 10_000
SETS = {"Small": random_design, "Untidy": untidy_design}


def ours_and_restarts(design):
    """Our deviance, whether it came with a convergence warning, a batched refit's deviance, and the restarts' best."""
    try:
        with warnings.catch_warnings(action="ignore", category=smc.CrossedWarning):
            fit = smc.mixedlm(design.formula, design.data).fit(reml=design.reml, ddf="asymptotic")
    except Exception as error:
        print(f"Seed {design.seed}: {error!r}", file=sys.stderr)
        return np.nan, 0, np.nan, np.nan
    at = fit._fit.likelihood
    space = at.problem.space
    rng = np.random.default_rng(design.seed)
    sds = 10 ** rng.uniform(-2.5, 1.3, (RESTARTS, space.width, 1))
    roots = rng.normal(size=(RESTARTS, space.width, space.width)) * sds
    starts = space.inside(space.states(roots @ roots.mT / space.width), 1e-5)
    with limited_threads():
        restarted = minimise(Deviance(at.problem, at.responses, design.reml), starts).value.min()
        twice = at.problem.responses(np.tile(design.data.y, (2, 1)))
        batched = find_optima(at.problem, twice, design.reml).likelihood.deviance[0]
    return -2 * fit.llf, not fit.converged, batched, restarted


def by_lme4(designs, rscript):
    """A row for each design: its deviance, and whether it came with a convergence warning."""
    with tempfile.TemporaryDirectory() as folder:
        for design in designs:
            design.data.to_csv(Path(folder, f"{design.seed}.csv"), index=False, float_format="%.17g")
        listing = pd.DataFrame([(d.seed, d.formula, d.reml) for d in designs], columns=["seed", "formula", "reml"])
        listing.to_csv(Path(folder, "designs.csv"), index=False)
        output = subprocess.check_output([rscript, "optima.R", folder], cwd=Path(__file__).parent, text=True)
    return np.loadtxt(output.splitlines())


def report(name, designs, rscript):
    ours, warned, batched, restarted = np.array(Parallel(-1)(map(delayed(ours_and_restarts), designs))).T
    tools = {"sm_crossed": (ours, warned), "sm_crossed, in a batch": (batched, np.zeros(len(designs)))}
    if rscript != "-":
        tools["lme4"] = tuple(by_lme4(designs, rscript).T)
    best = np.nanmin([restarted, *(deviance for deviance, _ in tools.values())], axis=0)
    for tool, (deviance, warning) in tools.items():
        gap = deviance - best
        counts = (gap > 1e-4, gap > 0.1, np.isnan(gap), (gap <= 1e-4) & (warning > 0))
        print(f"| {name} | {tool} | {' | '.join(f'{found.mean():.1%}' for found in counts)} |", flush=True)
    for design, gap, batched_gap in zip(designs, ours - best, batched - best, strict=True):
        if max(gap, batched_gap) > 1e-4:
            print(
                f"Seed {design.seed}, {design.kind}: missed by {gap:.3g}, {batched_gap:.3g} in a batch", file=sys.stderr
            )


def main(rscript, count="1000"):
    print("| Designs | Tool | Over 10⁻⁴ above the best | Over 0.1 | Errors | Convergence warnings at the best |")
    print("|---|---|--:|--:|--:|--:|")
    for name, make in SETS.items():
        report(name, [make(FIRST_SEED + number) for number in range(int(count))], rscript)


if __name__ == "__main__":
    main(*sys.argv[1:])
