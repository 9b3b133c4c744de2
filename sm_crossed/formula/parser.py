"""Read lme4's formula language, with mgcv's smooths."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from ..covariance import STRUCTURES, Diagonal, ReducedRank, Unstructured, kinds
from ..support import CrossedWarning, FormulaError, limits, warn
from .terms import INTERCEPT, BarTerm, Formula, Membership, ResidualTerm, SmoothCall, Sum, Term, add
from .tokens import Token, closing_brackets, fault, spell, tokenise

_SMOOTH_FUNCTIONS = ("s", "te", "ti", "t2")
_BARS = ("|", "||")
_COMPARISONS = ("<", ">", "<=", ">=", "==", "!=")
_TRUTH = {"TRUE": True, "T": True, "True": True, "FALSE": False, "F": False, "False": False}
_OPTION_FORMS = {"hom": "hom = TRUE or hom = FALSE", "by": "by = factor", "d": "d = a whole number from 1"}
# mmrm's own structures, each with the nearest of ours and its option.
_MMRM = {
    "csh": ("cs", ""),
    "toeph": ("toep", ""),
    "ar1h": ("ar1", ", hom = FALSE"),
    "sp_exp": ("ou", ""),
    **dict.fromkeys(["ad", "adh", "sp_gau"], ("us", "")),
}
# From the loosest binding to the tightest, between + and ^.
_PRODUCTS: tuple[dict[str, Callable[[Sum, Sum], Sum]], ...] = (
    {"*": Sum.cross, "/": Sum.nest},
    {"%in%": Sum.within},
    {":": Sum.interact},
)


def parse(text: str, previous: Formula | None = None, has_smooths: bool = True) -> Formula:
    """Parse `response ~ terms`. A dot stands for the same side of the `previous` formula.

    Unless it `has_smooths`, `s` and `te` are functions like any other, as they were for the earliest saved fits.
    """
    parser = _Parser(text, previous, has_smooths)
    tildes = parser.find(("~",), 0, len(parser.tokens))
    if len(tildes) != 1:
        place = parser.tokens[tildes[1]].start if tildes else 0
        raise fault(text, place, "A formula needs one ~ between the response and the terms, as in y ~ x + (1 | g).")
    response = parser.response(tildes[0])
    return parser.sum(tildes[0] + 1, len(parser.tokens)).formula(response)


def parse_grouped(text: str) -> tuple[Formula, Term]:
    """Parse `y ~ x | group`."""
    parser = _Parser(text, None)
    bars = parser.find(("|",), 0, len(parser.tokens))
    groups = parser.sum(bars[0] + 1, len(parser.tokens)).terms if len(bars) == 1 else ()
    formula = parse(text[: parser.tokens[bars[0]].start]) if len(groups) == 1 else None
    if formula is None or formula.random or formula.smooths:
        raise FormulaError(f"Write one grouping factor after one bar, as in 'y ~ x | subject', not {text!r}.")
    return formula, groups[0]


def parse_terms(text: str) -> tuple[Term, ...]:
    """Parse a formula that has no response and no random terms, such as a `re_formula`."""
    right = _Parser(text, None).one_sided()
    if not right.is_plain:
        raise FormulaError(f"Random terms, smooths and offsets belong in the main formula, not in {text!r}.")
    return right.all_terms


def parse_submodel(name: str, text: str) -> Formula:
    """Parse the one-sided formula of a predictor beside the mean, such as the argument `dispersion`."""
    if not isinstance(text, str):
        raise FormulaError(f"{name} must be a one-sided formula such as '~ 1' or '~ x', not {text!r}.")
    return _Parser(text, None).one_sided().formula("")


def parse_residual(text: str) -> ResidualTerm:
    """Parse a residual structure, such as `us(visit | id, by = arm)`."""
    if not isinstance(text, str):
        raise FormulaError(f"residual must be a string such as 'us(visit | id)', not {text!r}.")
    return _Parser(text, None).residual()


def read_membership(variable: str) -> Membership | None:
    """Parse `mm(first, second, weights = c(w1, w2))`. None for a variable that is no call of `mm`."""
    if not variable.startswith("mm("):
        return None
    arguments = _Parser(variable, None).arguments()
    options = {tokens[0].text: spell(tokens[2:]) for tokens in arguments if tokens[2:] and tokens[1].text == "="}
    members = tuple(spell(tokens) for tokens in arguments if not tokens[2:] or tokens[1].text != "=")
    is_scaled = _TRUTH.get(options.pop("scale", "TRUE"))
    listed = options.pop("weights", "")
    if options or is_scaled is None:
        raise FormulaError(f"{variable}: the only options are weights = c(...) and scale = FALSE.")
    weights = tuple(map(spell, _Parser(listed, None).arguments())) if listed.startswith(("c(", "cbind(")) else ()
    if len(members) < 2 or (listed and len(weights) != len(members)):
        form = "mm(first, second), or mm(first, second, weights = c(w1, w2)) with a weight for each"
        raise FormulaError(f"{variable} cannot be read. Write {form}.")
    return Membership(members, weights, is_scaled)


class _Parser:
    """Each method reads the tokens from `start` up to `stop`."""

    def __init__(self, text: str, previous: Formula | None, has_smooths: bool = True) -> None:
        if not isinstance(text, str):
            raise FormulaError(f"A formula must be a string such as 'y ~ x + (1 | g)', not a {type(text).__name__}.")
        self.text = text
        self.previous = previous
        self.has_smooths = has_smooths
        self.tokens = tokenise(text)
        self.closing = closing_brackets(text, self.tokens)

    def fault(self, index: int, message: str) -> FormulaError:
        return fault(self.text, self.tokens[index].start if index < len(self.tokens) else len(self.text), message)

    def find(self, symbols: tuple[str, ...], start: int, stop: int) -> list[int]:
        """Where these symbols stand outside all brackets."""
        found = []
        while start < stop:
            if self.tokens[start].text in symbols:
                found.append(start)
            start = self.closing.get(start, start) + 1
        return found

    def arguments(self) -> list[list[Token]]:
        """The tokens of each argument, if the text is one call and none is empty."""
        last = len(self.tokens) - 1
        found = [self.tokens[start + 1 : stop] for start, stop in pairwise([1, *self.find((",",), 2, last), last])]
        return found if self.closing.get(1) == last and all(found) else []

    def response(self, stop: int) -> str:
        tokens = self.tokens[:stop]
        if self.previous:
            old = tokenise(self.previous.response)
            if [token.text for token in tokens] in ([], ["."]):
                return self.previous.response
            bracketed = [Token("symbol", "(", 0), *old, Token("symbol", ")", 0)] if old[1:] else old
            tokens = [part for token in tokens for part in (bracketed if token.text == "." else [token])]
        if not tokens:
            raise self.fault(0, "The response is missing before ~.")
        if bars := self.find(_BARS, 0, stop):
            raise self.fault(bars[0], "Random terms belong after the ~.")
        return spell(tokens)

    def sum(self, start: int, stop: int) -> Sum:
        if bars := self.find(_BARS, start, stop):
            raise self.fault(bars[0], "A random term needs brackets of its own, as in y ~ x + (1 | g).")
        signs = self.find(("+", "-"), start, stop)
        parts: list[Sum] = []
        seen: set[tuple[object, ...]] = set()
        negative = False
        for first, last in zip([start, *(sign + 1 for sign in signs)], [*signs, stop], strict=True):
            if first < last or last == stop:
                part = self.product(first, last, 0)
                if negative:
                    parts = [self.difference(add(parts), part, first)]
                    seen = {term.identity for term in parts[0].random} | {call.identity for call in parts[0].smooths}
                else:
                    self.note_random_terms(part, seen, first)
                    parts.append(part)
                negative = False
            # Signs in a row multiply, as in a - -b.
            if last < stop and self.tokens[last].text == "-":
                negative = not negative
        return add(parts)

    def difference(self, left: Sum, right: Sum, index: int) -> Sum:
        result = left.subtract(right)
        if right.offsets and result.offsets == left.offsets:
            raise self.fault(index, "There is no such offset to remove. To subtract one, write + offset(-x).")
        if self.previous and right.terms and result.terms == left.terms:
            raise self.fault(index, f"The model has no such term to remove. Its formula is {self.previous}.")
        return result

    def note_random_terms(self, part: Sum, seen: set[tuple[object, ...]], index: int) -> None:
        for term in part.random:
            if term.identity in seen:
                raise self.fault(index, f"The random term {term} appears twice. Remove one of them.")
            seen.add(term.identity)
        for call in part.smooths:
            if call.identity in seen:
                raise self.fault(index, f"The model already has a smooth of the variables of {call}. Remove one.")
            seen.add(call.identity)

    def product(self, start: int, stop: int, level: int) -> Sum:
        if level == len(_PRODUCTS) or self.closing.get(start, start) == stop - 1:
            return self.power(start, stop)
        places = self.find(tuple(_PRODUCTS[level]), start, stop)
        limits.require_at_most(len(places), limits.FORMULA_NESTING, "A term", "operators in a row")
        result = self.product(start, places[0] if places else stop, level + 1)
        for place, end in zip(places, [*places[1:], stop], strict=False):
            right = self.product(place + 1, end, level + 1)
            self.check_multipliable(result, start, place, place)
            self.check_multipliable(right, place + 1, end, place)
            operator = _PRODUCTS[level][self.tokens[place].text]
            result = operator(result, right)
        return result

    def check_multipliable(self, side: Sum, start: int, stop: int, place: int) -> None:
        if not side.is_plain and not any(token.text == "." for token in self.tokens[start:stop]):
            smooths = "Smooths can only be added. For one at each level of f, write f + s(x, by = f)."
            raise self.fault(place, smooths if side.smooths else "Random terms and offsets can only be added, with +.")
        if not side.terms:
            raise self.fault(place, "A number cannot be part of an interaction. For arithmetic, write I(1 / x).")

    def power(self, start: int, stop: int) -> Sum:
        places = self.find(("^", "**"), start, stop)
        if not places:
            return self.atom(start, stop)
        base = self.atom(start, places[0])
        exponent = self.tokens[stop - 1].text
        if places != [stop - 2] or not exponent.isdecimal() or not 0 < float(exponent) < 1000:
            message = "Between terms, ^ takes a whole number: (a + b)^2. For arithmetic, write I(x^0.5)."
            raise self.fault(places[0], message)
        self.check_multipliable(base, start, places[0], places[0])
        if len(base.terms) == 1 and int(exponent) > 1:
            name = ":".join(base.terms[0])
            warn(f"As in R, {name}^{exponent} is just {name}. For a power, write I({name}^{exponent}).", CrossedWarning)
        return base.power(int(exponent))

    def atom(self, start: int, stop: int) -> Sum:
        if start >= stop:
            raise self.fault(start, "A term is missing here.")
        first = self.tokens[start]
        if first.text == "(" and self.closing[start] == stop - 1:
            return self.bracketed(start, stop)
        if first.kind == "number" and start + 1 == stop:
            if first.text not in ("0", "1"):
                raise self.fault(start, "Only 0 and 1 can be terms. For arithmetic, write I(2 * x).")
            return Sum(intercept=first.text == "1")
        if first.text == "." and start + 1 == stop:
            if not self.previous:
                raise self.fault(start, "A dot is only understood in update(). Name the columns here.")
            old = self.previous
            terms = tuple(term for term in old.fixed if term != INTERCEPT)
            return Sum(terms, None if INTERCEPT in old.fixed else False, old.random, old.offsets, old.smooths)
        self.check_variable(start, stop)
        if self.closing.get(start + 1) == stop - 1 and self.tokens[start + 1].text == "(":
            if first.text == "offset":
                return Sum(offsets=(spell(self.tokens[start:stop]),))
            if self.has_smooths and first.text in _SMOOTH_FUNCTIONS and (smooth := self.smooth(start, stop)):
                return smooth
            if first.text in (*kinds(), *_MMRM) and self.find(_BARS, start + 2, stop - 1):
                return self.structured(start, stop)
            if self.find(_BARS, start + 2, stop - 1) and self.tokens[start + 2].text in ("0", "1"):
                message = f"Put a + before this random term, or use one of the structures {', '.join(STRUCTURES)}."
                raise self.fault(start + 1, message)
        return Sum(((spell(self.tokens[start:stop]),),))

    def smooth(self, start: int, stop: int) -> Sum | None:
        ends = [start + 1, *self.find((",",), start + 2, stop - 1), stop - 1]
        call = read_smooth(self.tokens[start].text, [self.tokens[first + 1 : last] for first, last in pairwise(ends)])
        if call is None:
            return None
        is_random_effect = call.options in ((("bs", "'re'"),), (("bs", '"re"'),))
        if is_random_effect and call.function == "s" and len(call.needs) == 1:
            return Sum(random=(BarTerm((INTERCEPT,), call.variables),))
        return Sum(smooths=(call,))

    def check_variable(self, start: int, stop: int) -> None:
        """A variable is a name, with any calls, subscripts and attributes after it."""
        if self.tokens[start].kind not in ("name", "quoted"):
            string = self.tokens[start].kind == "string"
            place = self.closing[start] + 1 if self.tokens[start].text == "(" else start
            advice = "Quote a column's name with backticks: `my name`." if string else "For arithmetic, use I(...)."
            raise self.fault(place, f"A + is missing here, or this is not a term. {advice}")
        index = start + 1
        while index < stop:
            token = self.tokens[index]
            if token.text not in ("(", "[") and not (token.kind == "name" and token.text.startswith(".")):
                advice = "Write arithmetic and comparisons in I(...), and a name with spaces in backticks."
                raise self.fault(index, f"An operator such as + is missing here. {advice}")
            index = self.closing.get(index, index) + 1

    def bracketed(self, start: int, stop: int) -> Sum:
        if self.find(_BARS, start + 1, stop - 1):
            return self.random(start + 1, stop - 1, None, False)
        if self.find(_COMPARISONS, start + 1, stop - 1):
            return Sum(((spell(self.tokens[start:stop]),),))
        return self.sum(start + 1, stop - 1)

    def one_sided(self) -> Sum:
        tildes = self.find(("~",), 0, len(self.tokens))
        if tildes not in ([], [0]):
            raise self.fault(tildes[-1], "This formula takes no response. Start it with the ~.")
        return self.sum(len(tildes), len(self.tokens))

    def structured(self, start: int, stop: int) -> Sum:
        name = self.tokens[start].text
        if name in _MMRM:
            ours, option = _MMRM[name]
            # mmrm's arm / id gives each arm parameters of its own.
            inside = re.sub(r"\| (\S+) / ([^\s,]+)", r"| \2, by = \1", spell(self.tokens[start + 2 : stop - 1]))
            argument = f"residual='{ours}({inside}{option})'"
            advice = f"It is not offered, but {argument} includes it" if ours == "us" else f"Pass it as {argument}"
            raise self.fault(start, f"{name}() is a structure for the residuals. {advice}.")
        end, options = self.options(start + 2, stop - 1, ("d" if name == ReducedRank.name else "hom",))
        rank = 2 if name == ReducedRank.name else 0  # As in glmmTMB.
        if "d" in options:
            text = spell(self.tokens[slice(*options["d"])]).removesuffix("L")
            if not text.isdecimal() or not (rank := int(text)):
                raise self.fault(options["d"][0], f"The rank d must be a whole number from 1, not {text!r}.")
        return self.random(start + 2, end, name, self.homogeneous(name, options), rank)

    def residual(self) -> ResidualTerm:
        stop = len(self.tokens)
        start = 1 if stop and self.tokens[0].text == "~" else 0
        correlated = [name for name, kind in kinds().items() if kind.is_correlated and kind is not ReducedRank]
        if self.closing.get(start + 1) != stop - 1 or self.tokens[start].text not in correlated:
            names = ", ".join(correlated)
            advice = (
                "mmrm's csh, toeph and ar1h are those with hom = FALSE, its sp_exp is ou, and us includes its ad. "
                "For unequal variances alone, use dispersion='~ visit'."
            )
            raise self.fault(start, f"residual takes one of the structures {names}, as in us(visit | id). {advice}")
        name = self.tokens[start].text
        end, options = self.options(start + 2, stop - 1, ("hom", "by"))
        bars = self.find(_BARS, start + 2, end)
        if len(bars) != 1 or self.tokens[bars[0]].text != "|":
            raise self.fault(start + 2, f"Give the time, one bar and the subject, as in {name}(visit | id).")
        time = self.one_term(start + 2, bars[0], "Before the bar, name the one variable that holds the visit or time.")
        if len(time) > 1:
            raise self.fault(start + 2, "The time must be one variable. To combine two, write interaction(a, b).")
        advice = f"For parameters of each arm's own, write {name}(visit | id, by = arm)."
        group = self.one_term(bars[0] + 1, end, f"After the bar, give one grouping factor: id, or site:id. {advice}")
        by = self.one_term(*options["by"], "by takes one factor: arm, or arm:sex.") if "by" in options else ()
        return ResidualTerm(name, time[0], group, self.homogeneous(name, options), by)

    def one_term(self, start: int, stop: int, message: str) -> Term:
        found = self.sum(start, stop)
        if len(found.terms) != 1 or not found.is_plain:
            raise self.fault(start, message)
        return found.terms[0]

    def options(self, start: int, stop: int, allowed: tuple[str, ...]) -> tuple[int, dict[str, tuple[int, int]]]:
        """Where a call's first argument ends, and where the value of each `name = value` after it starts and stops."""
        ends = [*self.find((",",), start, stop), stop]
        options: dict[str, tuple[int, int]] = {}
        for comma, end in pairwise(ends):
            name = self.tokens[comma + 1].text
            if name not in allowed or name in options or self.tokens[comma + 2].text != "=":
                forms = " and ".join(_OPTION_FORMS[option] for option in allowed)
                raise self.fault(comma + 1, f"The only option{'s are' if allowed[1:] else ' is'} {forms}.")
            options[name] = (comma + 3, end)
        return ends[0], options

    def homogeneous(self, structure: str, options: dict[str, tuple[int, int]]) -> bool:
        allowed = kinds()[structure].homogeneous_choices
        if "hom" not in options:
            return allowed[0]
        start, stop = options["hom"]
        value = _TRUTH.get(self.tokens[start].text) if stop == start + 1 else None
        if value is None or value not in allowed:
            choices = " or ".join(f"hom = {str(choice).upper()}" for choice in allowed)
            raise self.fault(start - 2, f"The only option is {choices} in {structure}().")
        return value

    def random(self, start: int, stop: int, structure: str | None, homogeneous: bool, rank: int = 0) -> Sum:
        bar, *others = self.find(_BARS, start, stop)
        if others:
            raise self.fault(others[0], "A random term has one bar. For nesting, write (1 | school/class).")
        double = self.tokens[bar].text == "||"
        if double and structure not in (None, Diagonal.name):
            raise self.fault(bar, f"Inside {structure}(), use a single bar.")
        effects = self.sum(start, bar)
        groups = self.sum(bar + 1, stop)
        if effects.smooths:
            raise self.fault(start, "For a curve for each level of g, write s(x, g, bs = 'fs', m = 1), with no bar.")
        if not effects.is_plain or not effects.all_terms:
            raise self.fault(start, "Before the bar, give the effects that vary: 1, 1 + x or 0 + x.")
        if not groups.is_plain or not groups.terms or groups.intercept is not None:
            raise self.fault(bar + 1, "After the bar, give the grouping factor: g, a:b or a/b.")
        if structure and kinds()[structure].is_continuous:
            if [*map(len, effects.terms)] != [1]:
                raise self.fault(start, "Before the bar, name the one variable that holds the time, as in ou(t | g).")
            effects = Sum(effects.terms, intercept=False)
        # lme4 names the inner factor of a/b "b:a".
        nested = any(token.text == "/" for token in self.tokens[bar:stop])
        structure = structure or (Diagonal.name if double else Unstructured.name)
        named = (group[::-1] if nested else group for group in groups.terms)
        terms = (BarTerm(effects.all_terms, group, structure, homogeneous, double, rank) for group in named)
        return Sum(random=tuple(terms))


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
            if name not in ("k", "bs", "m", "by", "period") or name in options:
                cause = f"has {name} twice" if name in options else f"has no argument {name}"
                raise FormulaError(f"{function}() {cause}. It takes k, bs, m, by, period. {_LACKING.get(name, '')}")
            options[name] = spell(argument[2:])
        elif argument and not (len(argument) == 1 and argument[0].kind in ("number", "string")):
            variables.append(spell(argument))
        else:
            raise FormulaError(f"{function}() takes variables, and then options by name, as in {function}(x, k = 20).")
    if not variables or len(set(variables)) < len(variables):
        raise FormulaError(f"{function}() needs one or more variables, each named once.")
    by = options.pop("by", None)
    return SmoothCall(function, tuple(variables), tuple(options.items()), by)
