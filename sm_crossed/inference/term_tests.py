"""The table of F tests of the fixed terms."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special

from ..design.recipe import Recipe
from ..fit.fitted import Fitted
from ..formula import Term, term_name, variable_name
from ..support.arrays import Floats
from ..support.display import noted
from ..support.errors import CrossedError, LimitError
from ..support.record import record
from .contrasts import Contrasts, FTest, contrasts_of
from .term_hypotheses import term_columns, term_hypotheses

TYPES = {"1": 1, "2": 2, "3": 3, "I": 1, "II": 2, "III": 3}


def type_named(kind: int | str) -> int:
    if str(kind).upper() not in TYPES:
        raise CrossedError(f"type must be 1, 2 or 3, not {kind!r}. To compare fits, use smc.anova(fit0, fit1).")
    return TYPES[str(kind).upper()]


@record
class Tester:
    """F tests in which a term's type 3 hypothesis has one df, however it is written."""

    fit: Fitted
    contrasts: Contrasts

    @cached_property
    def _type_three(self) -> Sequence[Floats]:
        if not self.fit.has_rows:
            return self.fit.type_three
        try:
            return list(term_hypotheses(self.fit.design, 3).values())
        except LimitError:  # There is then no table of type 3 to agree with.
            return []

    def f_test(self, rows: Floats, values: Floats | float = 0.0, *, keep_basis: bool = False) -> FTest:
        """As `Contrasts.f_test`."""
        test = self.contrasts.f_test(rows, values, keep_basis=keep_basis)
        if self.contrasts.method != "satterthwaite" or test.num_df < 2 or np.isnan(test.F):
            return test
        transform = self.contrasts.transform
        for known in self._type_three:
            if len(known) == test.num_df and _spans(known @ transform, rows @ transform):
                degrees = self.contrasts.f_test(known, keep_basis=True).den_df
                return test._replace(den_df=degrees, p=special.fdtrc(test.num_df, degrees, test.F))
        return test


def term_table(fit: Fitted, kind: int, ddf: str) -> pd.DataFrame:
    contrasts = contrasts_of(fit, ddf)
    hypotheses = term_hypotheses(fit.design, kind)
    if kind == 2 and fit.recipe.family is not None:
        hypotheses = {term: _apart_from_relatives(term, hypotheses, contrasts) for term in hypotheses}
    if kind == 3:
        tests = [contrasts.f_test(rows, keep_basis=True) for rows in hypotheses.values()]
    else:
        tester = Tester(fit, contrasts)
        tests = [tester.f_test(rows, keep_basis=True) for rows in hypotheses.values()]
    table = pd.DataFrame(tests, pd.Index([*map(term_name, hypotheses)], name="term"), FTest._fields)
    if fit.recipe.family is not None:
        table.insert(3, "chisq", table.num_df * table.F)
    return noted(table, notes_on_zeros(fit.recipe) if kind > 1 else [])


def _apart_from_relatives(term: Term, hypotheses: dict[Term, Floats], contrasts: Contrasts) -> Floats:
    """A term's rows, made uncorrelated with those of the terms that contain it, as in car's tests of type 2.

    The design alone cannot do this, since the rows of a generalised model differ in their precision.
    """
    relatives = [rows for other, rows in hypotheses.items() if set(other) > set(term)]
    if not relatives:
        return hypotheses[term]
    given = np.vstack(relatives)
    count = len(given)
    covariance = contrasts.covariance(np.vstack([given, hypotheses[term]]))
    return hypotheses[term] - np.linalg.solve(covariance[:count, :count], covariance[:count, count:]).T @ given


def _spans(basis: Floats, rows: Floats) -> bool:
    """Whether each of the `rows` is a combination of those in `basis`."""
    orthonormal = np.linalg.qr(basis.T)[0]
    outside = rows - rows @ orthonormal @ orthonormal.T
    return bool((np.linalg.norm(outside, axis=1) <= 1e-6 * np.linalg.norm(rows, axis=1)).all())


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
