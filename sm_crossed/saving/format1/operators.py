"""0.1.0's operators, and the compilation that sends an expression's operators and calls through them."""

import ast
import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from .columns import like

# Code that may run many times cannot have one number for each of its calls.
UNTOUCHED = (ast.Lambda, ast.comprehension, ast.ListComp, ast.GeneratorExp, ast.DictComp)


@lru_cache(maxsize=512)
def compiled(source: str, text: str) -> CodeType:
    """The code, with every call passed through `_call` and the operators through `OPERATORS`."""
    return compile(ast.fix_missing_locations(_Rewriter().visit(ast.parse(source, mode="eval"))), text, "eval")


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.calls = 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, UNTOUCHED):
            return node
        match self.generic_visit(node):
            case ast.Call(func=function, args=arguments, keywords=keywords):
                self.calls += 1
                return ast.Call(
                    ast.Name("_call", ast.Load()), [ast.Constant(self.calls), function, *arguments], keywords
                )
            case ast.BinOp(left=left, op=op, right=right) if f"_{type(op).__name__}" in OPERATORS:
                operands = [left, right]
            case ast.BoolOp(op=op, values=operands):
                pass
            case ast.UnaryOp(op=ast.Not() | ast.USub() as op, operand=operand):
                operands = [operand]
            case ast.Compare(left=left, ops=[op], comparators=[right]) if f"_{type(op).__name__}" in OPERATORS:
                operands = [left, right]
            case _:
                return node
        return ast.Call(ast.Name(f"_{type(op).__name__}", ast.Load()), operands, [])


def _arithmetic(function: Callable[..., Any], widened: str) -> Callable[..., Any]:
    """NumPy adds Booleans as `or` and lets integers overflow, so arrays of the `widened` kinds become floats."""
    return lambda *operands: function(
        *(x * 1.0 if hasattr(x, "dtype") and x.dtype.kind in widened else x for x in operands)
    )


def _unknown_where(missing: Any, result: Any) -> Any:
    if np.ndim(result) != 1:
        return result
    return pd.Series(result, dtype="boolean").mask(np.asarray(missing)) if missing.any() else result.astype(bool)


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """NumPy finds a missing value unequal to everything, and R finds the answer missing."""

    def apply(left: Any, right: Any) -> Any:
        missing = np.logical_or(pd.isna(left), pd.isna(right))
        return _unknown_where(missing, function(like(right, left), like(left, right)))

    return apply


def _is_in(values: Any, options: Any) -> pd.Series:
    values = pd.Series(values)
    options = np.atleast_1d(np.asarray(options, dtype=object))
    examples = values.drop_duplicates()
    found = values.isin([like(examples, option) for option in options])
    return (found | (values.isna() & pd.isna(options).any())).astype(bool)


def _logical(function: np.ufunc, settled_by: bool) -> Callable[..., Any]:
    """A missing operand leaves the answer missing, unless another one settles it."""

    def apply(*operands: Any) -> Any:
        known = (
            pd.Series(x).astype("Float64").fillna(1.0 - settled_by).astype(bool) if np.ndim(x) == 1 else x
            for x in operands
        )
        result = reduce(function, known)
        return _unknown_where(reduce(np.logical_or, map(pd.isna, operands)) & (result != settled_by), result)

    return apply


OPERATORS = {
    "_Add": _arithmetic(operator.add, "b"),
    "_Sub": _arithmetic(operator.sub, "b"),
    "_USub": _arithmetic(operator.neg, "b"),
    "_Mult": _arithmetic(operator.mul, "bi"),
    "_Pow": lambda base, exponent: np.power(base * 1.0, exponent),
    "_And": _logical(np.logical_and, settled_by=False),
    "_Or": _logical(np.logical_or, settled_by=True),
    "_Not": lambda operand: _comparison(operator.eq)(operand, 0),
    "_Eq": _comparison(operator.eq),
    "_NotEq": _comparison(operator.ne),
    "_Lt": _comparison(operator.lt),
    "_LtE": _comparison(operator.le),
    "_Gt": _comparison(operator.gt),
    "_GtE": _comparison(operator.ge),
    "_In": _is_in,
}
