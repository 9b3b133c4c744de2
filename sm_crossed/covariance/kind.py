"""What formulas and designs know of a covariance structure, before it has a size."""

from collections.abc import Sequence
from typing import ClassVar


class Kind:
    # What a formula calls it.
    name: ClassVar[str]
    # The values that `hom` may take, with the default first.
    homogeneous_choices: ClassVar[tuple[bool, ...]] = (False, True)
    # Whether any Σ is allowed. Recoding the columns, as in whitening, then leaves the model the same.
    is_free: ClassVar[bool] = False
    is_correlated: ClassVar[bool] = True
    # Whether pairs of columns are tied to common correlations, which a zero variance can hide.
    shares_correlations: ClassVar[bool] = False
    # Whether its correlations depend on the distance between times, so that their order and any gaps matter.
    is_ordered: ClassVar[bool] = False
    # Whether that distance may be any number. Such times are not columns, so only residuals can have them.
    is_continuous: ClassVar[bool] = False
    # The other structures that are special cases of it.
    special_cases: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def includes(cls, name: str) -> bool:
        """Whether it can have any correlations that the structure with this `name` can."""
        return cls.is_free or name in (cls.name, *cls.special_cases)

    @classmethod
    def pair_name(cls, visits: Sequence[str], pair: Sequence[int]) -> str:
        """Which residuals a correlation is between. `pair` has the places of two `visits` that have it, or none."""
        if cls.is_ordered and cls.shares_correlations:
            return f"lag {pair[1] - pair[0] if pair else 1}"
        return "any two rows" if cls.shares_correlations else ", ".join(visits[place] for place in pair)


class ContinuousTime(Kind):
    """`ou`, whose correlation is `residual.OrnsteinUhlenbeck`."""

    name = "ou"
    homogeneous_choices = (True,)
    shares_correlations = True
    is_ordered = True
    is_continuous = True
    special_cases = ("ar1",)
