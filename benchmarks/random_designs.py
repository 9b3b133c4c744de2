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
