"""Rates of rejecting a true null at 5%: python -m benchmarks.false_positives [methods | factorial] [SIMULATIONS]

`methods` compares the ddf methods. Its responses come from the book's m4, fitted to the synthetic reading times,
with the effect set to zero. `factorial` compares random parts, on a synthetic 2 × 2 Latin square with text factors
and no fixed effect.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import sm_crossed as smc

DESIGNS = {"42 subjects × 16 items": {}, "8 subjects × 8 items": {"subject": 8, "item": 8}}
METHODS = ("satterthwaite", "kenward-roger", "asymptotic")

SUBJECTS = 24
ITEMS = 16
# Of the intercept, the two main effects and the interaction, with the factors coded ±½. The residual's is 1.
SUBJECT_SDS = (1.0, 0.5, 0.5, 0.5)
ITEM_SDS = (0.5, 0.3, 0.3, 0.3)


def compare_methods(count: int) -> None:
    fit = smc.mixedlm("logrt ~ so + (1 + so | subject) + (1 + so || item)", smc.datasets.reading_times()).fit()
    print(f"| Design | {' | '.join(METHODS)} | Failed fits |\n|---|--:|--:|--:|--:|")
    for name, levels in DESIGNS.items():
        rates = [fit.power("so", count, effect=0, levels=levels, ddf=ddf, seed=1) for ddf in METHODS]
        cells = (f"{rate.power:.1%} ({rate.lower:.1%} to {rate.upper:.1%})" for rate in rates)
        print(f"| {name} | {' | '.join(cells)} | {max(rate.failed for rate in rates):.0f} |", flush=True)


def latin_square(seed: int) -> pd.DataFrame:
    """Each subject sees each item once, and the four conditions rotate over four lists."""
    rng = np.random.default_rng(seed)
    subject, item = np.divmod(np.arange(SUBJECTS * ITEMS), ITEMS)
    first, second = np.divmod((subject + item) % 4, 2)
    columns = np.column_stack([np.ones(len(item)), first - 0.5, second - 0.5, (first - 0.5) * (second - 0.5)])
    effects = rng.normal(0, SUBJECT_SDS, (SUBJECTS, 4))[subject] + rng.normal(0, ITEM_SDS, (ITEMS, 4))[item]
    return pd.DataFrame(
        {
            "subject": subject,
            "item": item,
            "A": np.array(["a1", "a2"])[first],
            "B": np.array(["b1", "b2"])[second],
            "y": np.vecdot(columns, effects) + rng.normal(size=len(item)),
        }
    )


def p_values(data: pd.DataFrame) -> pd.DataFrame:
    """The p of each term (a column each) under each random part."""

    def fit(term: str):
        return smc.mixedlm(f"y ~ A * B + {term.format('subject')} + {term.format('item')}", data).fit()

    maximal = fit("(A * B | {})")
    fits = {
        "`(A * B \\| g)`": maximal,
        "That, after `simplify()`": maximal.simplify().fit,
        "`(A * B \\|\\| g)`": fit("(A * B || {})"),
        "`diag(A * B \\| g)`, on treatment dummies": fit("diag(A * B | {})"),
    }
    return pd.DataFrame({name: found.anova().p for name, found in fits.items()}).T


def compare_random_parts(count: int) -> None:
    with warnings.catch_warnings(action="ignore", category=smc.SingularFitWarning):
        rates = sum(p_values(latin_square(seed)) < 0.05 for seed in range(count)) / count
    print(f"| Random part, for subjects and items | {' | '.join(rates.columns)} |\n|---|--:|--:|--:|")
    for name, row in rates.iterrows():
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in row)} |")


if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if not word.isdigit()] or ["methods", "factorial"]
    counts = [int(word) for word in sys.argv[1:] if word.isdigit()]
    if "methods" in chosen:
        compare_methods(counts[0] if counts else 5000)
    if "factorial" in chosen:
        compare_random_parts(counts[0] if counts else 2000)
