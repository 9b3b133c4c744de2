"""F tests of linear hypotheses under each method for the df, and the table of them for the fixed terms."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ...design import MEAN, Recipe
from ...fit.fitted import Fitted
from ...fit.uncertainty import MOST_DEGREES, Uncertainty
from ...formula import Term, term_name, variable_name
from ...support import CrossedError, Floats, noted, record
from .hypotheses import as_mean, pivot_columns, term_columns, term_hypotheses, type_three_of


class FTest(NamedTuple):
    num_df: int
    den_df: float
    F: float
    p: float


@record
class Tester:
    """Tests of hypotheses Lθ = q, whose rows L (tests × coefficients) are as `uncertainty` takes them."""

    fit: Fitted
    uncertainty: Uncertainty

    def f_test(self, rows: Floats, values: Floats | float = 0.0, *, keep_basis: bool = False) -> FTest:
        """As `test_as_written`, but a term's type 3 hypothesis has the same df however it is written."""
        test = self.test_as_written(rows, values, keep_basis=keep_basis)
        if self.uncertainty.method != "satterthwaite" or test.num_df < 2 or np.isnan(test.F):
            return test
        gradients = self.uncertainty.gradients
        for known in self._type_three:
            if len(known) == test.num_df and _spans(gradients(known), gradients(rows)):
                degrees = self.test_as_written(known, keep_basis=True).den_df
                return test._replace(den_df=degrees, p=_upper_tail(test.F, test.num_df, degrees))
        return test

    def test_as_written(self, rows: Floats, values: Floats | float = 0.0, *, keep_basis: bool = False) -> FTest:
        """Rows that repeat others add nothing.

        Satterthwaite's df depend on the basis of the rows. They are therefore found for the reduced echelon form,
        which is the same for every way to write a hypothesis, unless `keep_basis` vouches for the one given.
        """
        uncertainty = self.uncertainty
        gradients = uncertainty.gradients(rows)
        whitening = _whitening(gradients)
        rank = len(whitening)
        if not rank or not uncertainty.has_error(gradients).all():
            return FTest(rank, np.nan, np.nan, np.nan)
        excess = whitening @ (uncertainty.estimates(rows) - values)
        independent = whitening @ gradients
        covariance = independent @ uncertainty.covariance @ independent.T
        # A robust covariance has a rank under the number of clusters.
        relative = np.linalg.solve(independent @ uncertainty.unadjusted @ independent.T, covariance)
        if not np.isfinite(relative).all() or np.linalg.eigvals(relative).real.min() < 1e-10:
            return FTest(rank, np.nan, np.nan, np.nan)
        statistic = float(excess @ np.linalg.solve(covariance, excess)) / rank
        if uncertainty.method == "asymptotic":
            degrees = np.inf
        elif uncertainty.method == "kenward-roger" and rank > 1:
            degrees, factor = self._kenward_roger(independent)
            statistic *= factor
        elif uncertainty.sensitivity.degrees is not None and rank > 1:
            statistic, degrees = uncertainty.sensitivity.degrees.joint(independent, excess, statistic)
        elif self._ignores_basis:
            degrees = self._pooled_degrees(independent, rank)
        else:
            basis = rows if keep_basis or rank == 1 else self._echelon_form(whitening @ rows)
            degrees = self._pooled_degrees(uncertainty.gradients(basis), rank)
        return FTest(rank, degrees, statistic, _upper_tail(statistic, rank, degrees))

    @cached_property
    def _type_three(self) -> Sequence[Floats]:
        return type_three_of(self.fit)

    @property
    def _ignores_basis(self) -> bool:
        """A factor under `||` promises results that no order of levels changes, which lmerTest's basis would break."""
        codings = [part.coding for part in self.fit.recipe.random_terms if part.coding]
        return any(block.exchangeable for coding in codings for block in coding.blocks)

    def _echelon_form(self, rows: Floats) -> Floats:
        """Of independent rows. Each column is measured in its coefficient's error, so that units do not matter."""
        scaled = rows * np.linalg.norm(self.uncertainty.transform[: rows.shape[1]], axis=1)
        pivots = pivot_columns(scaled / abs(scaled).max())[: len(rows)]
        return np.linalg.solve(rows[:, pivots], rows) if len(pivots) == len(rows) else rows

    def _pooled_degrees(self, gradients: Floats, rank: int) -> float:
        """Fai and Cornelius (1996): match the mean of F to that of its independent squared t statistics."""
        # The gradients' own scales can differ vastly, so their covariance is factored in an orthonormal basis.
        basis, coordinates = np.linalg.qr(gradients.T)
        variances, directions = np.linalg.eigh(basis.T @ self.uncertainty.covariance @ basis)
        axes = np.linalg.svd(coordinates.T @ directions * np.sqrt(variances.clip(min=0)), full_matrices=False)[0]
        degrees = self.uncertainty.degrees(axes[:, :rank].T @ gradients)
        if np.allclose(degrees, degrees[0], rtol=0, atol=1e-8):
            return float(degrees.mean())
        return 2.0 if degrees.min() <= 2 else float(2 + rank / (1 / (degrees - 2)).sum())

    def _kenward_roger(self, gradients: Floats) -> tuple[float, float]:
        """The degrees of freedom and the factor for F, in the notation of Kenward and Roger (1997)."""
        rank = len(gradients)
        uncertainty = self.uncertainty
        in_fixed = uncertainty.in_fixed(gradients)
        slopes = in_fixed @ uncertainty.sensitivity.slopes @ in_fixed.T
        changes = np.linalg.solve(gradients @ uncertainty.unadjusted @ gradients.T, slopes)
        a1 = (np.einsum("sii->s", changes) ** 2).sum()
        a2 = np.einsum("sij,sji->", changes, changes)
        if a2 < 1 / MOST_DEGREES:  # The covariance is known, as in a meta-analysis without heterogeneity.
            return np.inf, 1.0
        if abs(a1 - rank * a2) < 1e-9 * a1:  # The test is exact, and the general form can be 0/0.
            return 2 * rank / a2, 1.0
        b = (a1 + 6 * a2) / (2 * rank)
        g = ((rank + 1) * a1 - (rank + 4) * a2) / ((rank + 2) * a2)
        c1, c2, c3 = np.array([g, rank - g, rank + 2 - g]) / (3 * rank + 2 * (1 - g))
        rho = ((1 - a2 / rank) / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (rank * (1 - c3 * b))
        degrees = 4 + (rank + 2) / (rank * rho - 1)
        return degrees, degrees * (1 - a2 / rank) / (degrees - 2)


def _upper_tail(statistic: float, rank: int, degrees: float) -> float:
    """Of the F distribution, whose denominator may have infinite df."""
    return special.chdtrc(rank, rank * statistic) if np.isinf(degrees) else special.fdtrc(rank, degrees, statistic)


def _whitening(rows: Floats) -> Floats:
    """W (rank × rows), such that W @ `rows` is an orthonormal basis for them."""
    lengths = np.linalg.norm(rows, axis=1)
    lengths[lengths == 0] = 1
    left, singular_values, _ = np.linalg.svd(rows / lengths[:, None], full_matrices=False)
    rank = int((singular_values > 1e-10).sum())
    return (left[:, :rank] / singular_values[:rank]).T / lengths


def _spans(basis: Floats, rows: Floats) -> bool:
    """Whether each of the `rows` is a combination of those in `basis`."""
    orthonormal = np.linalg.qr(basis.T)[0]
    outside = rows - rows @ orthonormal @ orthonormal.T
    return bool((np.linalg.norm(outside, axis=1) <= 1e-6 * np.linalg.norm(rows, axis=1)).all())


TYPES = {"1": 1, "2": 2, "3": 3, "I": 1, "II": 2, "III": 3}


def type_named(kind: int | str) -> int:
    if str(kind).upper() not in TYPES:
        raise CrossedError(f"type must be 1, 2 or 3, not {kind!r}. To compare fits, use smc.anova(fit0, fit1).")
    return TYPES[str(kind).upper()]


def term_table(fit: Fitted, kind: int, ddf: str, part: str = MEAN) -> pd.DataFrame:
    """As in `coef_table`, small-sample df are for the nominal part, and for predictors that can have effects."""
    if part not in fit.recipe.predictors:
        raise CrossedError(f"This model has no formula for {part!r}. Choose from {list(fit.recipe.predictors)}.")
    has_df = part in (MEAN, "nominal", *fit.recipe.random_predictors)
    tester = Tester(fit, fit.uncertainty(ddf if has_df else "asymptotic"))
    design = fit.design if part == MEAN else as_mean(fit.design, part)
    hypotheses = term_hypotheses(design, kind)
    if part != MEAN:
        # A nominal column has an effect on each threshold, and beside `residual=` a constant has none of its own.
        labels = [(one.part, one.label) for one in fit.other_coefficients]
        cuts = [f"{label}." for owner, label in labels if owner == "thresholds"] if part == "nominal" else [""]
        own = [[(part, cut + name) == label for label in labels] for name in design.recipe.names for cut in cuts]
        for term, rows in hypotheses.items():
            hypotheses[term] = np.pad(np.kron(rows, np.eye(len(cuts))) @ own, ((0, 0), (len(fit.fixed_effects), 0)))
    is_wald = part != MEAN or not fit.response_model.is_normal
    if kind == 2 and is_wald:
        hypotheses = {term: _apart_from_relatives(term, hypotheses, tester.uncertainty) for term in hypotheses}
    test = tester.test_as_written if kind == 3 else tester.f_test
    tests = [test(rows, keep_basis=True) for rows in hypotheses.values()]
    table = pd.DataFrame(tests, pd.Index([*map(term_name, hypotheses)], name="term"), FTest._fields)
    if is_wald:
        table.insert(3, "chisq", table.num_df * table.F)
    return noted(table, notes_on_zeros(design.recipe) if kind > 1 else [])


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
        others = [term for term in terms if covariate not in term]
        affected = [term_name(term) for term in others if any(set(term) < wider for wider in interactions)]
        if affected:
            name = variable_name(covariate)
            tests = "those terms are tested" if len(affected) > 1 else "that term is tested"
            notes.append(f"{name} interacts with {', '.join(affected)}, so {tests} where {name} is 0.")
    return notes
