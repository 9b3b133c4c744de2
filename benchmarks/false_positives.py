"""Each ddf method's rate of rejecting a true null at 5%: python -m benchmarks.false_positives [SIMULATIONS]

Responses come from the book's m4, fitted to the synthetic reading times, with the effect set to zero.
"""

import sys

import sm_crossed as smc

DESIGNS = {"42 subjects × 16 items": {}, "8 subjects × 8 items": {"subject": 8, "item": 8}}
METHODS = ("satterthwaite", "kenward-roger", "asymptotic")

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 5000
    fit = smc.mixedlm("logrt ~ so + (1 + so | subject) + (1 + so || item)", smc.datasets.reading_times()).fit()
    print(f"| Design | {' | '.join(METHODS)} | Failed fits |\n|---|--:|--:|--:|--:|")
    for name, levels in DESIGNS.items():
        rates = [fit.power("so", count, effect=0, levels=levels, ddf=ddf, seed=1) for ddf in METHODS]
        cells = (f"{rate.power:.1%} ({rate.lower:.1%} to {rate.upper:.1%})" for rate in rates)
        print(f"| {name} | {' | '.join(cells)} | {max(rate.failed for rate in rates):.0f} |", flush=True)
