"""The fixed part of a formula, spelled for the tools that read `model.formula` with patsy."""

import ast
import keyword
import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from ...formula import Formula
from .functions import CONSTANTS, ELEMENTWISE
from .reading import ALL_ROWS, RANGE, Expression
from .transforms import orthonormal_polynomials
from .variables import Variable

# What patsy must read in place of R's names.
_CALLED = {name: f"np.{ufunc}" for name, ufunc in ELEMENTWISE.items()}
_CALLED |= {"log": "np.log", "round": "np.round", "mean": "np.mean", "median": "np.median", "ifelse": "np.where"}
_CALLED |= {"pmin": "np.minimum", "pmax": "np.maximum", "is.na": "pd.isna", "factor": "C", "as.factor": "C"}
_UNCALLED = {name: repr(value) for name, value in CONSTANTS.items() if isinstance(value, bool)}
_UNCALLED |= {"pi": "np.pi", "NA": "np.nan", "Inf": "np.inf"}
# Only where they are not called, since their arguments mean other things to patsy.
_UNCALLED |= {"contr.sum": "Sum", "contr.treatment": "Treatment", "contr.helmert": "Helmert", "contr.poly": "Poly"}
_UNCALLED |= {"contr.sdif": "Diff"}


def patsy_formula(formula: Formula, variables: Mapping[str, Variable], stock_text: str | None) -> str:
    """`stock_text` is the formula of a call without bars. It is kept where patsy reads it alike."""
    texts = [formula.response, *(text for term in formula.fixed for text in term)]
    if stock_text and not (formula.random or formula.offsets or re.search(r"[\^%]|poly\(", stock_text)):
        as_written = (_bare(_spelled(variables[text], {})) == _bare(text) for text in texts if text)
        if all(as_written):
            return stock_text
    spelled = {text: text and _spelled(variables[text], variables[text].state) for text in texts}
    fixed = tuple(tuple(spelled[text] for text in term) for term in formula.fixed)
    return str(Formula(spelled[formula.response], fixed))


def _bare(text: str) -> str:
    return re.sub(r"""[\s'"]""", "", text)


def _column(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"Q({name!r})"


def _spelled(variable: Variable, state: Mapping[int, Any]) -> str:
    expression = variable.expression
    if expression.is_column:
        return _column(expression.columns[0])
    root = ast.parse(expression.source, mode="eval").body  # A copy that may be changed.
    numbers = [expression.tree.numbers.get(node, -1) for node in ast.walk(expression.tree.root)]
    learned = {node: state[number] for node, number in zip(ast.walk(root), numbers, strict=True) if number in state}
    tree = _Translator(expression, learned).visit(root)
    spelled = ast.unparse(tree)
    return spelled if isinstance(tree, ast.Name | ast.Call | ast.Subscript | ast.Attribute) else f"I({spelled})"


class _Translator(ast.NodeTransformer):
    """What a node learned from the fitted rows is written out, since other tools apply the text to new ones."""

    def __init__(self, expression: Expression, learned: Mapping[ast.AST, Any]) -> None:
        self.expression = expression
        self.learned = learned

    def visit(self, node: ast.AST) -> ast.AST:
        learned = self.learned.get(node, {})
        node = self.generic_visit(node)
        written = _written_out(learned, node)
        if written:
            return ast.parse(written, mode="eval").body
        return ast.Name(self._name(node)) if isinstance(node, ast.Name) else _in_numpy(node)

    def _name(self, node: ast.Name) -> str:
        column = self.expression.column_at(node)
        if column is not None:
            return _column(column)
        name, called = self.expression.name_at(node)
        if name in self.expression.callers_names:
            return name
        return (_CALLED if called else _UNCALLED).get(name, name.replace(".", "_"))


def _in_numpy(node: ast.AST) -> ast.AST:
    """R's operators, and the functions whose arguments NumPy would read in another way."""
    match node:
        case ast.BoolOp(op=op, values=values):
            bitwise = ast.BitAnd() if isinstance(op, ast.And) else ast.BitOr()
            return reduce(lambda left, right: ast.BinOp(left, bitwise, right), values)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _call("np.logical_not", operand)
        case ast.Compare(left=left, ops=[ast.In()], comparators=[right]):
            return _call("np.isin", left, right)
        case ast.Call(func=ast.Name("c"), args=items):
            return _call("np.hstack", ast.List(items))
        case ast.Call(func=ast.Name(name), args=[first, last]) if name == RANGE:
            ends = [ast.unparse(first), ast.unparse(last)]
            return ast.Name("np.linspace({0}, {1}, abs(({1}) - ({0})) + 1, dtype=int)".format(*ends))
        case ast.Subscript(value=matrix, slice=ast.Tuple(elts=[ast.Name(name), places])) if name == ALL_ROWS:
            return ast.Name(f"np.column_stack([{ast.unparse(matrix)}])[:, ({ast.unparse(places)}) - 1]")
        case ast.Call(func=ast.Name("np.log"), args=[value, *base], keywords=named) if base or named:
            return ast.BinOp(_call("np.log", value), ast.Div(), _call("np.log", (base or [named[0].value])[0]))
        case ast.Call(func=ast.Name("np.minimum" | "np.maximum" as name), args=parts, keywords=[]):
            return reduce(lambda left, right: _call(name, left, right), parts)
        case ast.Call(func=ast.Name("np.round"), args=given, keywords=named):
            return _call("np.round", *given, *(option.value for option in named))
    return node


def _written_out(learned: Mapping[str, Any], node: ast.AST) -> str | None:
    if isinstance(learned.get("summary"), int | float | np.number):
        number = np.asarray(learned["summary"]).item()
        return repr(number) if np.isfinite(number) else f"float('{number}')"
    if not (isinstance(node, ast.Call) and node.args):
        return None
    x = f"({ast.unparse(node.args[0])})"
    memory = learned.get("memory", {})
    match memory:
        case {"centre": centre, "spread": spread}:
            return f"({x} - {np.asarray(centre).tolist()}) / {np.asarray(spread).tolist()}"
        case {"centre": centre, "degree": degree}:
            polynomials = orthonormal_polynomials(np.polynomial.Polynomial([0, 1]), memory)
            coefficients = np.column_stack([np.pad(one.coef, (0, degree - one.degree())) for one in polynomials])
            return f"np.dot(np.vander({x} - {centre}, {degree + 1}), {coefficients[::-1].tolist()})"
        case {"degree": degree} if len(memory) == 1:
            return f"np.vander({x} * 1.0, {degree + 1}, increasing=True)[:, 1:]"
    return None


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function), list(arguments), [])
