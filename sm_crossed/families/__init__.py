"""The families of generalised models, and their links."""

from .choice import choose_family, describe_family
from .family import Derivatives, Family, Limit, OwnParameter, Reported
from .links import IDENTITY, Link
from .outcomes import Outcomes, Pooled

__all__ = [
    "IDENTITY",
    "Derivatives",
    "Family",
    "Limit",
    "Link",
    "Outcomes",
    "OwnParameter",
    "Pooled",
    "Reported",
    "choose_family",
    "describe_family",
]
