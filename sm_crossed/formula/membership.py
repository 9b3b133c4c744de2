"""`mm(first, second, weights = c(w1, w2))`: a grouping factor of which a row has several levels."""

from typing import NamedTuple

from ..support.errors import FormulaError
from .tokens import Token, closing_brackets, spell, tokenise

_FORM = "Write mm(first, second), or mm(first, second, weights = c(w1, w2)) with a weight for each."


class Membership(NamedTuple):
    """The variables that hold a row's levels, and those or the numbers that hold their `weights`, if any.

    If `is_scaled`, a row's weights are divided by their sum.
    """

    members: tuple[str, ...]
    weights: tuple[str, ...] = ()
    is_scaled: bool = True

    @property
    def name(self) -> str:
        return f"mm({', '.join(self.members)})"


def read_membership(variable: str) -> Membership | None:
    """None for a variable that is no call of `mm`."""
    if not variable.startswith("mm("):
        return None
    members = []
    options = {}
    for argument in _arguments(variable, tokenise(variable)):
        if len(argument) > 2 and argument[1].text == "=":
            options[argument[0].text] = argument[2:]
        else:
            members.append(spell(argument))
    weights = options.pop("weights", None)
    scale = spell(options.pop("scale")) if "scale" in options else "TRUE"
    if options or scale not in ("TRUE", "FALSE", "True", "False", "T", "F"):
        raise FormulaError(f"{variable}: the only options are weights = c(...) and scale = FALSE.")
    if weights is not None and weights[0].text not in ("c", "cbind"):
        raise FormulaError(f"{variable} cannot be read. {_FORM}")
    texts = () if weights is None else tuple(map(spell, _arguments(variable, weights)))
    if len(members) < 2 or (weights is not None and len(texts) != len(members)):
        raise FormulaError(f"{variable} cannot be read. {_FORM}")
    return Membership(tuple(members), texts, scale.startswith("T"))


def _arguments(variable: str, call: list[Token]) -> list[list[Token]]:
    """The tokens of each argument of a call."""
    closing = closing_brackets(variable, call)
    arguments: list[list[Token]] = [[]]
    index = 2
    while index < len(call) - 1:
        end = closing.get(index, index) + 1
        if call[index].text == ",":
            arguments.append([])
        else:
            arguments[-1] += call[index:end]
        index = end
    if closing.get(1) != len(call) - 1 or not all(arguments):
        raise FormulaError(f"{variable} cannot be read. {_FORM}")
    return arguments
