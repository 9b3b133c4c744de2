"""A smooth as it is written: `s(x, k = 20)`, `te(x, z)` or `ti(x, z)`, in mgcv's spelling."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..support.errors import FormulaError
from .tokens import Token, spell

FUNCTIONS = ("s", "te", "ti", "t2")
OPTIONS = ("k", "bs", "m", "by", "period")
# Of these, te() is patsy's product of columns, which has no penalty.
_PATSY_BASES = ("cr", "cc", "bs", "ns", "poly")
# mgcv's other arguments, each with what to do instead.
_LACKING = {
    "fx": "For a spline with no penalty, write ns(x, df = 5).",
    "sp": "Smoothness is always estimated. For a curve of fixed complexity, write ns(x, df = 5).",
    "id": "For curves that share their smoothness, write s(x, g, bs = 'fs').",
    "knots": "For the ends of a cyclic smooth, write period = c(0, 12).",
    "d": "Each variable is a margin of its own. For a map with one scale, write s(x, z).",
    "pc": "Smooths are centred. For differences from one point, use emmeans().contrast('control').",
}


@dataclass(frozen=True)
class SmoothCall:
    """`function(variables, options, by = by)`. Each option is a name and the text of its value."""

    function: str
    variables: tuple[str, ...]
    options: tuple[tuple[str, str], ...] = ()
    by: str | None = None

    def __str__(self) -> str:
        options = [*self.options, *([("by", self.by)] if self.by else [])]
        return f"{self.function}({', '.join([*self.variables, *map(' = '.join, options)])})"

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for smooths that a model could not tell apart, and that `update` takes for the same."""
        return self.function, frozenset(self.variables), self.by

    @property
    def needs(self) -> tuple[str, ...]:
        """All the variables that it reads."""
        return (*self.variables, self.by) if self.by else self.variables


def read_smooth(function: str, arguments: Sequence[Sequence[Token]]) -> SmoothCall | None:
    """From the tokens of each argument. None for patsy's `te`."""
    calls = [argument[0].text for argument in arguments if len(argument) > 1 and argument[1].text == "("]
    if function == "te" and set(calls).intersection(_PATSY_BASES):
        return None
    if function == "t2":
        raise FormulaError("t2() is not offered. Write te(), whose smoothness is estimated in each direction too.")
    variables = []
    options: dict[str, str] = {}
    for argument in arguments:
        if len(argument) > 2 and argument[1].text == "=":
            name = argument[0].text
            if name not in OPTIONS or name in options:
                cause = f"has {name} twice" if name in options else f"has no argument {name}"
                raise FormulaError(f"{function}() {cause}. It takes {', '.join(OPTIONS)}. {_LACKING.get(name, '')}")
            options[name] = spell(argument[2:])
        elif argument and not (len(argument) == 1 and argument[0].kind in ("number", "string")):
            variables.append(spell(argument))
        else:
            raise FormulaError(f"{function}() takes variables, and then options by name, as in {function}(x, k = 20).")
    if not variables or len(set(variables)) < len(variables):
        raise FormulaError(f"{function}() needs one or more variables, each named once.")
    by = options.pop("by", None)
    return SmoothCall(function, tuple(variables), tuple(options.items()), by)
