"""Seeded synthetic designs that are hard to fit: small, unbalanced, maximal, with zero variances and bad scales."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

RANDOM_PARTS = {
    "one-way": "(1 | g)",
    "slope": "(1 + x | g)",
    "uncorrelated": "(1 + x + z || g)",
    "crossed": "(1 | g) + (1 | h)",
    "crossed slopes": "(1 + x | g) + (1 + x | h)",
    "maximal": "(1 + x * z | g) + (1 + x * z | h)",
    "nested": "(1 | g) + (1 | g:h)",
    "nested slopes": "(1 + x | g) + (1 | g:h)",
}


FLAWS = ["stray levels", "large alike beside small variable", "heavy tails", "50,000 rows"]


@dataclass(frozen=True)
class Design:
    seed: int
    kind: str
    formula: str
    reml: bool
    data: pd.DataFrame


def random_design(seed):
    rng = np.random.default_rng(seed)
    kind = list(RANDOM_PARTS)[seed % len(RANDOM_PARTS)]
    while True:
        data = _simulate(rng, kind)
        width = {"maximal": 4, "one-way": 1, "crossed": 1, "nested": 1}.get(kind, 2)
        levels = [data.g.nunique(), data.h.nunique()]
        cells = data.groupby(["g", "h"]).ngroups if "nested" in kind else 0
        if min(levels) > 2 and len(data) > max(width * max(levels), cells) + 5 and cells != levels[0]:
            return Design(seed, kind, f"y ~ x + z + {RANDOM_PARTS[kind]}", bool(rng.integers(2)), data)


def _simulate(rng, kind):
    counts = rng.integers(3, rng.choice([8, 30]), size=2)
    rows = int(counts.max() * rng.uniform(2.5, 15) * (2 if kind == "maximal" else 1))
    skew = rng.choice([0, 1, 2])
    g, h = (rng.choice(count, rows, p=(p := rng.lognormal(0, skew, count)) / p.sum()) for count in counts)
    x, z = rng.normal(size=rows), rng.choice([-1.0, 1.0], rows)
    columns = np.column_stack([np.ones(rows), x, z, x * z])
    y = 1 + 0.5 * x + rng.normal(size=rows)
    for codes in (g, g * counts[1] + h if "nested" in kind else h):
        spreads = rng.choice([0, 0.1, 0.3, 1, 3], size=4) * [1, 0.7, 0.3, 0.3]
        mixing = np.eye(4) + rng.normal(0, 0.5, (4, 4)) * rng.integers(2)
        y += np.vecdot(columns, (rng.normal(size=(codes.max() + 1, 4)) @ mixing * spreads)[codes])
    if rng.random() < 0.3:
        x = x * 10.0 ** rng.integers(-3, 4) if rng.integers(2) or kind == "uncorrelated" else x + rng.choice([10, 2000])
        y = y * 10.0 ** rng.integers(-4, 5) + rng.choice([0, 1000])
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "h": h})


def untidy_design(seed):
    """Many levels, of which the small and the large ones may favour different variances."""
    rng = np.random.default_rng(seed)
    flaw = FLAWS[seed % len(FLAWS)]
    kind = str(rng.choice([name for name in RANDOM_PARTS if name != "maximal"]))
    is_large = flaw == "50,000 rows"
    data = _simulate_untidy(rng, kind, rng.choice(FLAWS[:-1]) if is_large else flaw, is_large)
    return Design(seed, f"{flaw}, {kind}", f"y ~ x + z + {RANDOM_PARTS[kind]}", bool(rng.integers(2)), data)


def _sizes_and_effects(rng, flaw, is_large):
    """Each level's number of rows, and its intercept and slope (levels × 2)."""
    count = int(rng.integers(12, 200 if is_large else 60))
    typical = 50_000 // count if is_large else int(rng.choice([6, 20, 50, 100]))
    sizes = rng.poisson(typical, count) + 1 if rng.integers(2) else np.full(count, typical)
    effects = rng.normal(size=(count, 2)) * rng.choice([0, 0.03, 0.1, 0.3], size=2)
    if flaw == "heavy tails":
        shares = rng.lognormal(0, rng.choice([1, 2, 3]), count)
        sizes = 1 + rng.multinomial(count * typical, shares / shares.sum())
        return sizes, rng.standard_t(rng.choice([1, 2, 3]), (count, 2)) * rng.choice([0.03, 0.1, 0.3, 1], size=2)
    extra = int(rng.integers(1, 4) if flaw == "stray levels" else rng.integers(count // 4, 2 * count))
    extra_sizes = rng.integers(1, rng.choice([2, 4, 8]), extra)
    # Outliers of about this size make the two modes equally good.
    tipping = np.sqrt(count * np.log(typical * 10) / extra_sizes.sum())
    extra_effects = tipping * rng.uniform(0.6, 2) * rng.normal(rng.integers(2), rng.choice([0.2, 1]), (extra, 2))
    extra_effects *= [[1, 0], [1, 0], [0, 1], [1, 1]][rng.integers(4)]
    return np.concatenate([sizes, extra_sizes]), np.concatenate([effects, extra_effects])


def _simulate_untidy(rng, kind, flaw, is_large):
    sizes, effects = _sizes_and_effects(rng, flaw, is_large)
    g = np.arange(len(sizes)).repeat(sizes)
    rows = len(g)
    x = rng.normal(size=rows)
    z = np.where(g % 2 if rng.integers(2) else rng.integers(2, size=rows), 1.0, -1.0)
    y = 1 + 0.5 * x + effects[g, 0] + effects[g, 1] * x + rng.normal(size=rows)
    if "nested" in kind:
        h = rng.integers(3, size=rows)
        codes = 3 * g + h
    else:
        h = codes = rng.integers(rng.integers(12, 40), size=rows)
    if "nested" in kind or "crossed" in kind:
        others = rng.normal(size=(codes.max() + 1, 2)) * rng.choice([0, 0.1, 0.3, 1], size=2)
        y += others[codes, 0] + others[codes, 1] * x * (kind == "crossed slopes")
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "h": h})
