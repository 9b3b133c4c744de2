"""What 0.1.0's functions learned, in today's form, so that `model.formula` can write out its centres and scales."""

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...design.expressions.reading import RANGE, Expression
from .operators import UNTOUCHED


def todays_state(expression: Expression, learned: dict[int, Any]) -> dict[int, Any]:
    if not learned:
        return {}
    tree = expression.tree
    state = {}
    for number, call in enumerate(_calls(tree.root), start=1):
        entry = _entry(learned.get(number))
        if entry and call in tree.numbers:
            state[tree.numbers[call]] = entry
    return state


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    """In the order in which 0.1.0 numbered them. To it, `2:4` was no call."""
    if isinstance(node, UNTOUCHED):
        return
    for child in ast.iter_child_nodes(node):
        yield from _calls(child)
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) != RANGE:
        yield node


def _entry(learned: Any) -> dict[str, Any] | None:
    match learned:
        case int() | float() | np.number():
            return {"summary": learned}
        case {"centre": centre, "spread": spread}:
            return {"memory": {"centre": centre, "spread": spread}}
        case {"degree": degree, "raw": True}:
            return {"memory": {"degree": degree}}
        case {"centre": centre, "degree": degree, "state": {"alpha": means, "norms2": squares}}:
            lengths = np.sqrt([1, *(squares[power] for power in range(degree + 1))])
            shifts = [means[power] for power in range(degree)]
            memory = {"centre": centre, "degree": degree, "shifts": shifts, "norms": lengths[1:] / lengths[:-1]}
            return {"memory": memory}
    return None
