"""The fixed part of a formula, spelled for the tools that read `model.formula` with patsy."""

import ast
from collections.abc import Mapping

from ..formula import Formula
from .expressions import Expression


def patsy_formula(formula: Formula, expressions: Mapping[str, Expression], r_scale: bool) -> str:
    def spelling(text: str) -> str:
        tree = _Translator(r_scale).visit(ast.parse(expressions[text].for_patsy, mode="eval").body)
        spelled = ast.unparse(tree)
        return spelled if isinstance(tree, ast.Name | ast.Call | ast.Subscript | ast.Attribute) else f"I({spelled})"

    return str(Formula(spelling(formula.response), tuple(tuple(map(spelling, term)) for term in formula.fixed)))


class _Translator(ast.NodeTransformer):
    def __init__(self, r_scale: bool) -> None:
        self.r_scale = r_scale

    def visit(self, node: ast.AST) -> ast.AST:
        match self.generic_visit(node):
            case ast.BoolOp(op=op, values=[result, *others]):
                for other in others:
                    result = ast.BinOp(result, ast.BitAnd() if isinstance(op, ast.And) else ast.BitOr(), other)
                return result
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _call("np.logical_not", operand)
            case ast.Compare(left=left, ops=[ast.In()], comparators=[right]):
                return _call("np.isin", left, right)
            case ast.Call(func=ast.Name("c"), args=items):
                return ast.List(items)
            case ast.Call(func=ast.Attribute(ast.Name("np"), "log"), args=[value, *base], keywords=named) if (
                base or named
            ):
                return ast.BinOp(_call("np.log", value), ast.Div(), _call("np.log", (base or [named[0].value])[0]))
            case ast.Call(func=ast.Name("scale"), args=arguments, keywords=named) if self.r_scale:
                named = [
                    ast.keyword("rescale" if option.arg == "scale" else option.arg, option.value) for option in named
                ]
                return ast.Call(ast.Name("standardize"), arguments, [*named, ast.keyword("ddof", ast.Constant(1))])
        return node


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function), list(arguments), [])
