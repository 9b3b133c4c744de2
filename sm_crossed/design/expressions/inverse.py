"""Undo a response as it was written, such as `log(y + 5)` or `-1000 / y`."""

import ast
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from ...support import Floats, record
from ..tables.table import Table
from .evaluation import Evaluation
from .functions import ELEMENTWISE
from .reading import Scope
from .variables import Variable


@record
class InverseStep:
    """The inverse of one operation, and its derivative."""

    undo: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]


@record
class Inverse:
    """From a response's scale back to its `column`'s. The `steps` undo the outermost operation first."""

    column: str
    steps: tuple[InverseStep, ...]

    def __call__(self, values: Floats) -> Floats:
        for step in self.steps:
            values = step.undo(values)
        return values

    def slope(self, values: Floats) -> Floats:
        """The derivative, which is negative for a transformation that reverses the order."""
        slope = np.ones(np.shape(values))
        for step in self.steps:
            slope = slope * step.slope(values)
            values = step.undo(values)
        return slope


def _linear(times: float, plus: float) -> InverseStep:
    return InverseStep(lambda v: v * times + plus, lambda v: np.full(np.shape(v), times))


def _exponential(log_base: float) -> InverseStep:
    return InverseStep(lambda v: np.exp(log_base * v), lambda v: log_base * np.exp(log_base * v))


def _logarithm(log_base: float) -> InverseStep:
    return InverseStep(lambda v: np.log(v) / log_base, lambda v: 1 / (v * log_base))


def _root(power: float) -> InverseStep:
    """An odd power keeps the sign. Any other is taken to be of a positive response, and stops at zero."""
    root = 1 / power
    if power % 2 == 1:
        return InverseStep(lambda v: np.sign(v) * np.abs(v) ** root, lambda v: np.abs(v) ** (root - 1) / power)
    return InverseStep(lambda v: np.maximum(v, 0.0) ** root, lambda v: np.maximum(v, 0.0) ** (root - 1) / power)


_LOGIT = InverseStep(special.expit, lambda v: special.expit(v) * special.expit(-v))
# By NumPy's name, if it has one.
_FUNCTIONS: dict[str, tuple[InverseStep, ...]] = {
    "I": (),
    "log": (_exponential(1.0),),
    "log2": (_exponential(np.log(2)),),
    "log10": (_exponential(np.log(10)),),
    "log1p": (_exponential(1.0), _linear(1, -1)),
    "exp": (_logarithm(1.0),),
    "expm1": (_linear(1, 1), _logarithm(1.0)),
    "sqrt": (_root(0.5),),
    "square": (_root(2),),
    "reciprocal": (_root(-1),),
    "qlogis": (_LOGIT,),
    "logit": (_LOGIT,),
    "arcsin": (InverseStep(np.sin, np.cos),),
    "arctanh": (InverseStep(np.tanh, lambda v: 1 / np.cosh(v) ** 2),),
}
# Of y + c, y / c and the like, and then of c + y and c / y. Some constants leave no way back.
_CONSTANT_AFTER: dict[type[ast.operator], Callable[[float], InverseStep | None]] = {
    ast.Add: lambda c: _linear(1, -c),
    ast.Sub: lambda c: _linear(1, c),
    ast.Mult: lambda c: _linear(1 / c, 0) if c else None,
    ast.Div: lambda c: _linear(c, 0) if c else None,
    ast.Pow: lambda c: _root(c) if c else None,
}
_CONSTANT_BEFORE = _CONSTANT_AFTER | {
    ast.Sub: lambda c: _linear(-1, c),
    ast.Div: lambda c: InverseStep(lambda v: c / v, lambda v: -c / v**2),
    ast.Pow: lambda c: _logarithm(np.log(c)) if c > 0 else None,
}


def inverse_of(variable: Variable, scope: Scope) -> Inverse | None:
    """None for a bare column, and for an expression that is not a chain of known steps from one column."""
    expression = variable.expression
    if expression.is_column or len(expression.columns) != 1:
        return None
    constants = Evaluation(expression, {}, -1, Table(pd.DataFrame()), scope, variable.state, learning=False)
    steps: list[InverseStep] = []
    node = expression.tree.root
    while expression.column_at(node) is None:
        undone = _undo(node, constants)
        if undone is None:
            return None
        node = undone[0]
        steps += undone[1]
    return Inverse(expression.columns[0], tuple(steps)) if steps else None


def _constant(node: ast.expr, constants: Evaluation) -> float | None:
    """The node's value if that is one number, such as a remembered mean."""
    try:
        value = constants.operand(node)
    except KeyError:  # It reads the column.
        return None
    return float(value) if isinstance(value, int | float | np.number) else None


def _undo(node: ast.expr, constants: Evaluation) -> tuple[ast.expr, tuple[InverseStep, ...]] | None:
    """The operand that holds the column, and the steps that lead back to it."""
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return operand, (_linear(-1, 0),)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _CONSTANT_AFTER:
            for operand, other, inverses in (left, right, _CONSTANT_AFTER), (right, left, _CONSTANT_BEFORE):
                if (c := _constant(other, constants)) is not None and (step := inverses[type(op)](c)):
                    return operand, (step,)
        case ast.Call(args=[operand, *_]) if (steps := _undo_call(node, constants)) is not None:
            return operand, steps
    return None


def _undo_call(node: ast.Call, constants: Evaluation) -> tuple[InverseStep, ...] | None:
    match constants.state.get(constants.numbers[node], {}).get("memory"):
        case {"centre": centre, "spread": spread}:
            return (_linear(float(spread), float(centre)),)
    name = constants.own_name(node.func)
    others = [*node.args[1:], *(option.value for option in node.keywords)]
    if name == "log" and others:
        base = _constant(others[0], constants)
        return None if base is None else (_exponential(np.log(base)),)
    if name is None and node.func not in constants.numbers:
        function = constants.operand(node.func)
        name = function.__name__ if isinstance(function, np.ufunc) else None
    return None if others else _FUNCTIONS.get(ELEMENTWISE.get(str(name), str(name)))
