"""Text to terms and back. Nothing here sees the data."""

from .parser import parse
from .terms import INTERCEPT, BarTerm, Formula, Term, term_name, variable_name, variables_of
from .tokens import quote

__all__ = ["INTERCEPT", "BarTerm", "Formula", "Term", "parse", "quote", "term_name", "variable_name", "variables_of"]
