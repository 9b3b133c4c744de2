"""Text to terms and back. Nothing here sees the data."""

from .parser import parse, parse_terms
from .terms import INTERCEPT, Formula, RandomTerm, Term, term_name, variable_name, variables_of
from .tokens import quote

__all__ = [
    "INTERCEPT",
    "Formula",
    "RandomTerm",
    "Term",
    "parse",
    "parse_terms",
    "quote",
    "term_name",
    "variable_name",
    "variables_of",
]
