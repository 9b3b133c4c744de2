"""The table of F tests of the fixed terms."""

import numpy as np
import pandas as pd

from ..design.recipe import Recipe
from ..fit.fitted import Fitted
from ..formula import term_name, variable_name
from ..support.arrays import Floats
from ..support.display import noted
from ..support.errors import CrossedError
from .contrasts import FTest, contrasts_of
from .term_hypotheses import term_columns, term_hypotheses

TYPES = {"1": 1, "2": 2, "3": 3, "I": 1, "II": 2, "III": 3}


def type_named(kind: int | str) -> int:
    if str(kind).upper() not in TYPES:
        raise CrossedError(f"type must be 1, 2 or 3, not {kind!r}. To compare fits, use smc.anova(fit0, fit1).")
    return TYPES[str(kind).upper()]


def term_table(fit: Fitted, kind: int, ddf: str) -> pd.DataFrame:
    contrasts = contrasts_of(fit, ddf)
    hypotheses = term_hypotheses(fit.design, kind)
    if kind != 3 and contrasts.method == "satterthwaite" and any(len(rows) > 1 for rows in hypotheses.values()):
        # A hypothesis that type 3 tests too takes its basis, and so its df.
        for term, rows in term_hypotheses(fit.design, 3).items():
            if _span_the_same(rows @ contrasts.transform, hypotheses[term] @ contrasts.transform):
                hypotheses[term] = rows
    tests = [contrasts.f_test(rows, keep_basis=True) for rows in hypotheses.values()]
    table = pd.DataFrame(tests, pd.Index([*map(term_name, hypotheses)], name="term"), FTest._fields)
    if fit.recipe.family is not None:
        table.insert(3, "chisq", table.num_df * table.F)
    return noted(table, notes_on_zeros(fit.recipe) if kind > 1 else [])


def _span_the_same(first: Floats, second: Floats) -> bool:
    if len(first) != len(second):
        return False
    cosines = np.linalg.qr(first.T)[0].T @ np.linalg.qr(second.T)[0]
    return bool((cosines**2).sum() > len(first) - 1e-12)


def notes_on_zeros(recipe: Recipe) -> list[str]:
    """A term that interacts with a covariate is tested where that covariate is zero."""
    terms = [term for term in term_columns(recipe) if term]
    covariates = [name for name in recipe.fixed.variables if name not in recipe.levels]
    notes = []
    for covariate in covariates:
        interactions = [set(term) for term in terms if covariate in term]
        affected = [
            term_name(term)
            for term in terms
            if covariate not in term and any(set(term) < interaction for interaction in interactions)
        ]
        if affected:
            name = variable_name(covariate)
            notes.append(f"Tested at {name} = 0, for being in an interaction with it: {', '.join(affected)}.")
    return notes
