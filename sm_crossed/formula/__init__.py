"""Text to terms and back. Nothing here sees the data."""

from .parser import parse, parse_residual, parse_submodel, parse_terms
from .terms import (
    INTERCEPT,
    BarTerm,
    Formula,
    Membership,
    ResidualTerm,
    Term,
    read_contrasts,
    read_membership,
    term_name,
    variable_name,
    variables_of,
)
from .tokens import quote

__all__ = [
    "INTERCEPT",
    "BarTerm",
    "Formula",
    "Membership",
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
