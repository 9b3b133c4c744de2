"""The fixed part of a formula, spelled for the tools that read `model.formula` with patsy."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..formula import Formula
from .expressions.functions import polynomial_coefficients
from .expressions.operators import UNTOUCHED
from .expressions.variables import Variable


def patsy_formula(formula: Formula, variables: Mapping[str, Variable], stock_text: str | None) -> str:
    """`stock_text` is the formula of a call without bars. It is kept where patsy reads it alike."""

    def spelling(text: str, state: Mapping[int, Any]) -> str:
        tree = _Translator(state).visit(ast.parse(variables[text].expression.for_patsy, mode="eval").body)
        spelled = ast.unparse(tree)
        return spelled if isinstance(tree, ast.Name | ast.Call | ast.Subscript | ast.Attribute) else f"I({spelled})"

    def bare(text: str) -> str:
        return re.sub(r"""[\s'"]""", "", text)

    texts = [formula.response, *(text for term in formula.fixed for text in term)]
    is_plain = stock_text and not (formula.random or formula.offsets or re.search(r"[\^%]|poly\(", stock_text))
    if stock_text and is_plain and all(bare(spelling(text, {})) == bare(text) for text in texts):
        return stock_text
    spelled = {text: spelling(text, variables[text].state) for text in texts}
    return str(Formula(spelled[formula.response], tuple(tuple(map(spelled.__getitem__, t)) for t in formula.fixed)))


class _Translator(ast.NodeTransformer):
    """What a call learned from the fitted rows is written out, since other tools apply the text to new ones."""

    def __init__(self, state: Mapping[int, Any]) -> None:
        self.state, self.calls = state, 0

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, UNTOUCHED):
            return node
        node = self.generic_visit(node)
        if isinstance(node, ast.Call) and ast.unparse(node.func) != "Q":
            self.calls += 1
            if written := _written_out(self.state.get(self.calls), node):
                return ast.parse(written, mode="eval").body
        match node:
            case ast.BoolOp(op=op, values=[result, *others]):
                for other in others:
                    result = ast.BinOp(result, ast.BitAnd() if isinstance(op, ast.And) else ast.BitOr(), other)
                return result
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _call("np.logical_not", operand)
            case ast.Compare(left=left, ops=[ast.In()], comparators=[right]):
                return _call("np.isin", left, right)
            case ast.Call(func=ast.Name("c"), args=items):
                return ast.List(
                    [one for item in items for one in (item.elts if isinstance(item, ast.List) else [item])]
                )
            case ast.Call(func=ast.Attribute(ast.Name("np"), "log"), args=[value, *base], keywords=named) if (
                base or named
            ):
                return ast.BinOp(_call("np.log", value), ast.Div(), _call("np.log", (base or [named[0].value])[0]))
        return node


def _written_out(learned: Any, call: ast.Call) -> str | None:
    first = f"({ast.unparse(call.args[0])})" if call.args else ""
    match learned:
        case int() | float() | np.number():
            return repr(np.asarray(learned).item())
        case {"centre": centre, "spread": spread}:
            return f"({first} - {np.asarray(centre).tolist()}) / {np.asarray(spread).tolist()}"
        case {"centre": centre, "degree": degree}:
            return f"np.dot(np.vander({first} - {centre}, {degree + 1}), {polynomial_coefficients(learned).tolist()})"
    return None


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function), list(arguments), [])
