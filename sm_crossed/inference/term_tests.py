"""The table of F tests of the fixed terms."""

import numpy as np
import pandas as pd

from ..design.recipe import Recipe
from ..fit.fitted import Fitted
from ..fit.uncertainty import Uncertainty
from ..formula import Term, term_name, variable_name
from ..support.display import noted
from ..support.errors import CrossedError
from ..support.types import Floats
from .f_tests import FTest, Tester
from .term_hypotheses import term_columns, term_hypotheses

TYPES = {"1": 1, "2": 2, "3": 3, "I": 1, "II": 2, "III": 3}


def type_named(kind: int | str) -> int:
    if str(kind).upper() not in TYPES:
        raise CrossedError(f"type must be 1, 2 or 3, not {kind!r}. To compare fits, use smc.anova(fit0, fit1).")
    return TYPES[str(kind).upper()]


def term_table(fit: Fitted, kind: int, ddf: str) -> pd.DataFrame:
    tester = Tester(fit, fit.uncertainty(ddf))
    hypotheses = term_hypotheses(fit.design, kind)
    if kind == 2 and not fit.response_model.is_normal:
        hypotheses = {term: _apart_from_relatives(term, hypotheses, tester.uncertainty) for term in hypotheses}
    test = tester.test_as_written if kind == 3 else tester.f_test
    tests = [test(rows, keep_basis=True) for rows in hypotheses.values()]
    table = pd.DataFrame(tests, pd.Index([*map(term_name, hypotheses)], name="term"), FTest._fields)
    if not fit.response_model.is_normal:
        table.insert(3, "chisq", table.num_df * table.F)
    return noted(table, notes_on_zeros(fit.recipe) if kind > 1 else [])


def _apart_from_relatives(term: Term, hypotheses: dict[Term, Floats], uncertainty: Uncertainty) -> Floats:
    """A term's rows, made uncorrelated with those of the terms that contain it, as in car's tests of type 2.

    The design alone cannot do this, since the rows of a generalised model differ in their precision.
    """
    relatives = [rows for other, rows in hypotheses.items() if set(other) > set(term)]
    if not relatives:
        return hypotheses[term]
    given = np.vstack(relatives)
    own, theirs = uncertainty.gradients(hypotheses[term]), uncertainty.gradients(given)
    covariance = uncertainty.covariance
    # Under separation, some combinations of the relatives have no variance that could be shared.
    slopes = own @ covariance @ theirs.T @ np.linalg.pinv(theirs @ covariance @ theirs.T, hermitian=True)
    return hypotheses[term] - slopes @ given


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
            tests = "those terms are tested" if len(affected) > 1 else "that term is tested"
            notes.append(f"{name} interacts with {', '.join(affected)}, so {tests} where {name} is 0.")
    return notes
