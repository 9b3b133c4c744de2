"""A design with other numbers of levels, each new level a copy of an old one."""

from collections.abc import Mapping

import numpy as np

from ..design.assembly import Design
from ..design.terms.groupings import enclosing
from ..support.errors import CrossedError, DataError
from ..support.types import Floats, Indices


def resized(design: Design, levels: Mapping[str, int]) -> Design:
    """Each new level repeats the rows of an old one, and each factor nested in it gets new levels too."""
    if any(rows.codes.shape[1] > 1 for rows in design.parts):
        raise CrossedError("The levels cannot be changed in a model whose rows belong to several levels of a factor.")
    if any(grouping.relatedness is not None for grouping in design.recipe.groupings.values()):
        raise CrossedError(
            "The levels cannot be changed in a model with a known covariance, which says nothing of new ones. "
            "Build the larger design with its own covariance, and use model.assume()."
        )
    for name, count in levels.items():
        if not isinstance(count, int | float | np.number) or count < 2 or count % 1 != 0:
            raise CrossedError(f"The number of levels of {name!r} must be a whole number of at least 2, not {count!r}.")
        codes = design.level_codes
        copied = name if name in codes else design.recipe.grouping(name).name
        columns = design.basis.columns / design.roots_or_one[:, None]
        try:
            design = design.take(*_copy_levels(codes, copied, int(count), columns))
        except DataError:
            raise CrossedError("With so few levels, some of the model's effects cannot be estimated.") from None
    return design


def _copy_levels(codes: dict[str, Indices], name: str, count: int, fixed: Floats) -> tuple[Indices, dict[str, Indices]]:
    """The rows to repeat, and the new codes of the factor and of those nested in it."""
    own = codes[name]
    sizes = np.bincount(own)
    nested = [other for other, values in codes.items() if enclosing(values, values.max() + 1, own) is not None]
    crossed = [values for other, values in codes.items() if other not in nested]
    order = _by_treatment(own, fixed, crossed)
    # An even spacing through that order keeps the conditions and lists in balance.
    sources = order[((np.arange(count) + 0.5) * len(sizes) / count).astype(int)]

    copy = np.repeat(np.arange(count), sizes[sources])  # each new row's level
    starts = np.cumsum(sizes) - sizes
    new_starts = np.cumsum(sizes[sources]) - sizes[sources]
    rows = np.argsort(own, kind="stable")[np.arange(len(copy)) + (starts[sources] - new_starts)[copy]]
    apart = {other: codes[other][rows] + copy * (codes[other].max() + 1) for other in nested}
    return rows, {other: np.unique(values, return_inverse=True)[1] for other, values in apart.items()}


def _by_treatment(own: Indices, fixed: Floats, crossed: list[Indices]) -> Indices:
    """A factor's levels, sorted so that those which were given the same conditions and items are together."""
    # The cosines are only arbitrary weights, which give each condition, and each crossed level, a number of its own.
    condition = fixed @ np.cos(np.arange(fixed.shape[1]))
    partners = sum((np.cos(values + 1.0) for values in crossed), np.zeros(len(own)))
    sizes = np.bincount(own)
    return np.lexsort([(np.bincount(own, kind) / sizes).round(9) for kind in (condition * partners, condition)])
