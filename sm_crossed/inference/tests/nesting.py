"""Whether one model is a special case of another, as a likelihood-ratio test needs. Every part of both counts."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from ...covariance import kinds
from ...design import Design, Relatedness, check_comparable, is_within
from ...design.terms.predictors import MEAN, GroupedTerm, TermRows
from ...fit.fitted import Fitted
from ...support import Floats, Indices

# The families that each one has as limits.
LIMITS = {"negativebinomial": "poisson", "nbinom1": "poisson", "betabinomial": "binomial", "t": "gaussian"}
# Random terms are not examined if that would take more numbers than this.
MOST_NUMBERS = 5e7


def part_not_nested(smaller: Fitted, larger: Fitted) -> str | None:
    """A clause that says what the `smaller` model has and the `larger` cannot have, if anything is found."""
    inner, outer = smaller.design, larger.design
    order = check_comparable(inner, outer)
    if not _has_family(smaller, larger) or smaller.link.name != larger.link.name:
        return "it has another family or link"
    # Thresholds stand for an intercept.
    columns = np.column_stack([outer.fixed, np.full(len(outer), outer.recipe.has_thresholds)])[order]
    if "nominal" in outer.submodels:
        columns = np.hstack([columns, outer.submodels["nominal"].columns[order]])
    if not _spans(columns, inner.fixed):
        return "it has fixed effects that the other lacks"
    if not _spans(columns, (inner.offset_or_zero - outer.offset_or_zero[order])[:, None]):
        return "it has another offset"
    for name in inner.submodels.keys() | outer.submodels.keys():
        if not _has_submodel(inner, outer, name, order):
            return f"it has another model for the {name.replace('_', ' ')}"
    if not _has_residuals(inner, outer, order):
        return "it has another structure for the residuals"
    if part := _part_lacking(inner, larger, order):
        return f"the other cannot give the covariances of {part}"
    slack = 1e-3 + 3 * (larger.estimates.deviance_error + smaller.estimates.deviance_error)
    return "it fits better" if larger.estimates.deviance > smaller.estimates.deviance + slack else None


def _spans(columns: Floats, wanted: Floats) -> bool:
    """Whether each of the `wanted` columns is a combination of the others."""
    lengths = np.linalg.norm(columns, axis=0)
    scaled = columns[:, lengths > 0] / lengths[lengths > 0]
    left = wanted - scaled @ np.linalg.lstsq(scaled, wanted, rcond=1e-13)[0]
    spread = np.linalg.norm(wanted - wanted.mean(axis=0), axis=0) + 1e-4 * np.linalg.norm(wanted, axis=0)
    return bool((np.linalg.norm(left, axis=0) <= 1e-5 * spread).all())


def _has_family(smaller: Fitted, larger: Fitted) -> bool:
    ours, theirs = smaller.response_model.name, larger.response_model.name
    if ours == theirs:
        return larger.recipe.fixed_dispersion in (None, smaller.recipe.fixed_dispersion)
    return larger.recipe.fixed_dispersion is None and LIMITS.get(theirs) == ours


def _has_submodel(inner: Design, outer: Design, name: str, order: Indices) -> bool:
    if name not in inner.submodels and name != "dispersion":
        return name != "hurdle"  # Extra zeros and nominal effects can vanish, whereas a hurdle replaces the zeros.

    def predictor(design: Design) -> tuple[Floats, Floats]:
        own = design.submodels.get(name)
        columns = np.ones((len(design), 1)) if own is None else own.columns
        return columns, np.zeros(len(design)) if own is None or own.offset is None else own.offset

    if name != "dispersion" and name not in outer.submodels:
        return False
    (wanted, our_offset), (columns, their_offset) = predictor(inner), predictor(outer)
    columns = np.column_stack([columns, np.full(len(outer), outer.recipe.has_thresholds)])
    if outer.residual is not None and outer.recipe.residual is not None:
        # A structure has variances of its own.
        visits = outer.residual.visits * (not outer.recipe.residual.homogeneous)
        cells = np.unique(visits * (outer.residual.by.max() + 1) + outer.residual.by, return_inverse=True)[1]
        columns = np.hstack([columns, np.eye(cells.max() + 1)[cells]])
    return _spans(columns[order], np.column_stack([wanted, our_offset - their_offset[order]]))


def _has_residuals(inner: Design, outer: Design, order: Indices) -> bool:
    ours, theirs = inner.recipe.residual, outer.recipe.residual
    if ours is None or inner.residual is None or len(outer.random_rows) > len(inner.random_rows):
        return True  # Further random terms may give such correlations.
    if theirs is None or outer.residual is None:
        return False
    if not is_within(inner.residual.ids, outer.residual.ids[order]):
        return False
    if not is_within(outer.residual.by[order], inner.residual.by):
        return False
    if not ours.homogeneous and theirs.homogeneous and "dispersion" not in outer.submodels:
        return False
    # Two visits have one correlation under any structure.
    return len(theirs.visits) <= 2 or kinds()[theirs.structure].includes(ours.structure)


def _part_lacking(inner: Design, larger: Fitted, order: Indices) -> GroupedTerm | None:
    """A term whose ZΣZ′ is no sum of the other model's, for some Σ. Each is known by what it makes of one vector."""
    outer = larger.design
    count = sum(len(part.names) ** 2 for part in outer.recipe.random_terms)
    if outer.recipe.residual and kinds()[outer.recipe.residual.structure].is_free:
        count += len(outer.recipe.residual.visits) ** 2
    if count * len(outer) > MOST_NUMBERS:
        return None
    generator = np.random.default_rng(0)
    probe = generator.standard_normal(len(outer))
    products = {name: [0 * probe] for name in (*inner.predictors, *outer.predictors)}
    products[MEAN] = [probe * (larger.response_model.name == "gaussian")]  # What a normal residual adds.
    for part, rows in zip(outer.recipe.random_terms, outer.random_rows, strict=True):
        products[part.predictor] += _covariances_times(part, rows, probe)
    products[MEAN] += _residual_covariances_times(outer, probe)
    for part, rows in zip(inner.recipe.random_terms, inner.random_rows, strict=True):
        if part.grouping.series and not any(other.grouping.series for other in outer.recipe.random_terms):
            return part
        rivals = [other for other in outer.recipe.random_terms if other.grouping.name == part.grouping.name]
        # Among the same columns, its correlations may have a form that the other term's cannot have.
        has_pattern = len(part.names) > 2 and part.covariance_structure.is_correlated
        is_comparable = has_pattern and len(rivals) == 1 and part.names == rivals[0].names
        if is_comparable and not rivals[0].covariance_structure.includes(part.structure):
            return part
        own = np.column_stack([*_covariances_times(part, rows, probe[order])])
        if part.covariance_structure.linear_basis() is None:
            own = own[:, : len(part.names)].sum(axis=1, keepdims=True)  # Equal variances, and no correlation.
        if not _spans(np.column_stack(products[part.predictor])[order], own):
            return part
    return None


def _residual_covariances_times(design: Design, vector: Floats) -> Iterator[Floats]:
    """As `_covariances_times`, for those covariances of a residual structure that random terms could have too."""
    places, residual = design.residual, design.recipe.residual
    if places is None or residual is None:
        return
    kind = kinds()[residual.structure]
    if kind.includes("cs") or len(residual.visits) <= 2:
        yield np.bincount(places.ids, vector)[places.ids]
    for visit in range(len(residual.visits) if kind.is_free else 0):
        of_visit = np.bincount(places.ids, vector * (places.visits == visit))[places.ids]
        yield from (of_visit * (places.visits == other) for other in range(len(residual.visits)))


def _covariances_times(part: GroupedTerm, rows: TermRows, vector: Floats) -> Iterator[Floats]:
    """ZΣZ′ times a vector, for each Σ of a basis of the term's covariances.

    A structure that is not linear has the basis of all covariances, with the variances first.
    """
    size = len(part.names)
    basis = part.covariance_structure.linear_basis()
    if basis is None:
        pairs = [(row, row - lag) for lag in range(size) for row in range(lag, size)]
        basis = np.array([np.outer(*np.eye(size)[list(pair)]) for pair in pairs])
        basis = np.maximum(basis, basis.mT)
    values = rows.values.reshape(*rows.codes.shape, size)  # rows × memberships × size
    if part.covariance_structure.is_free and rows.basis is not None:
        values = values @ rows.basis.transform  # The same covariances, in columns where no digits cancel.
    places = np.arange(len(vector)).repeat(rows.codes.shape[1]), rows.codes.ravel()
    shape = len(vector), len(part.grouping)
    by_column = [sparse.csr_array((values[..., column].ravel(), places), shape) for column in range(size)]
    sums = np.column_stack([vector @ matrix for matrix in by_column])  # levels × size
    if isinstance(related := part.grouping.relatedness, Relatedness):
        half = spsolve_triangular(related.root.T.tocsr(), sums[related.order], lower=False)
        sums[related.order] = spsolve_triangular(related.root, half, lower=True)
    if series := part.grouping.series:  # It includes an intercept for each id, as well as one for each point.
        yield np.bincount(series.ids, sums[:, 0])[series.ids[rows.codes[:, 0]]]
    for covariance in basis:
        yield np.sum([matrix @ effects for matrix, effects in zip(by_column, covariance @ sums.T, strict=True)], axis=0)
