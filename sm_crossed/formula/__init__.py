"""Text to terms and back. Nothing here sees the data."""

from .membership import Membership, read_membership
from .parser import parse, parse_residual, parse_submodel, parse_terms
from .terms import (
    INTERCEPT,
    Formula,
    RandomTerm,
    ResidualTerm,
    Term,
    read_contrasts,
    term_name,
    variable_name,
    variables_of,
)
from .tokens import quote

__all__ = [
    "INTERCEPT",
    "Formula",
    "Membership",
    "RandomTerm",
    "ResidualTerm",
    "Term",
    "parse",
    "parse_residual",
    "parse_submodel",
    "parse_terms",
    "quote",
    "read_contrasts",
    "read_membership",
    "term_name",
    "variable_name",
    "variables_of",
]
