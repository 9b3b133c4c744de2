import contextlib
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sm_crossed as smc
from sm_crossed.formula import parse
from tests.data import load


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("y~x+(x|g)", "y ~ x + (1 + x | g)"),
        ("y ~ (1|g)", "y ~ 1 + (1 | g)"),
        ("y ~ (1|g) + x - 1", "y ~ 0 + x + (1 | g)"),
        ("y ~ -1 + x + (x - 1 | g)", "y ~ 0 + x + (0 + x | g)"),
        ("y ~ (a*b | g)", "y ~ 1 + (1 + a + b + a:b | g)"),
        ("y ~ (1 | a/b/c)", "y ~ 1 + (1 | a) + (1 | b:a) + (1 | c:b:a)"),
        ("y ~ (x || a/b)", "y ~ 1 + (1 + x || a) + (1 + x || b:a)"),
        ("y ~ (1 | a:b)", "y ~ 1 + (1 | a:b)"),
        ("y ~ x +\n  ((1 | g) + (0 + x | g))", "y ~ x + (1 | g) + (0 + x | g)"),
        ("y ~ (a + b + c)^2 - a:c", "y ~ a + b + c + a:b + b:c"),
        ("y ~ a/b + c %in% a", "y ~ a + a:b + c:a"),
        ("y*1000 ~ I(x^2) + offset(z/2)", "y * 1000 ~ I(x ^ 2) + offset(z / 2)"),
        ("-1000/rt ~ `a b` + `x` + log(resp.1)", "-1000 / rt ~ `a b` + x + log(resp.1)"),
        ("y ~ (x>1) + I(a | b)", "y ~ (x > 1) + I(a | b)"),
        ("y ~ diag(x | g) + us(x | h)", "y ~ 1 + diag(1 + x | g) + (1 + x | h)"),
        ("y ~ toep(0 + t | g, hom=F) + toep(t | h, hom=T)", "y ~ 1 + toep(0 + t | g) + toep(1 + t | h, hom = TRUE)"),
        ("y ~ ar1(0 + t | g, hom=TRUE) + cs(t | h, hom = T)", "y ~ 1 + ar1(0 + t | g) + cs(1 + t | h, hom = TRUE)"),
    ],
)
def test_meaning(text, meaning):
    assert str(parse(text)) == meaning


@pytest.mark.parametrize(
    ("change", "meaning"),
    [
        (". ~ . + z", "y ~ x + z + (1 + x || g) + (1 | h)"),
        ("~ . - (1 | h)", "y ~ x + (1 + x || g)"),
        (". ~ . - (0 + x | g) - x", "y ~ 1 + (1 || g) + (1 | h)"),
        ("log(.) ~ . * z", "log(y) ~ x + z + x:z + (1 + x || g) + (1 | h)"),
        (". ~ . - (1 | h) + (x | h) - 1", "y ~ 0 + x + (1 + x || g) + (1 + x | h)"),
    ],
)
def test_update(change, meaning):
    assert str(parse(change, parse("y ~ x + (x || g) + (1 | h)"))) == meaning


@pytest.mark.parametrize(
    ("text", "message", "place"),
    [
        ("y ~ x + 1 | g", "brackets of its own", 10),
        ("y ~ (1 | g) + (1 | g)", "appears twice", 14),
        ("y ~ x + (1 | g", "never closed", 8),
        ("y ~ x) + (1 | g)", "closes nothing", 5),
        ("y ~ x (1 | g)", "Put a \\+", 6),
        ("y ~ x + + ", "term is missing", 10),
        ("y ~ my x", "backticks", 7),
        ("y ~ x * (1 | g)", "only be added", 6),
        ("y ~ 2 * x", "Only 0 and 1", 4),
        ("y ~ (0 | g)", "effects that vary", 5),
        ("y ~ (x | 1)", "grouping factor", 9),
        ("y ~ (1 | a | b)", "one bar", 11),
        ("y ~ cs(x | g, rho=1)", "only option", 14),
        ("y ~ . + (1 | g)", "update", 4),
        ("y ~ d$x", "no meaning", 5),
        ("x + (1 | g)", "needs one ~", 0),
    ],
)
def test_errors_point_at_the_place(text, message, place):
    with pytest.raises(smc.FormulaError, match=message) as caught:
        parse(text)
    assert str(caught.value).splitlines()[-1] == " " * (4 + place) + "^"


@pytest.mark.parametrize("change", [". ~ . - (1 | g)", ". ~ . - z"])
def test_update_cannot_remove_what_is_not_there(change):
    with pytest.raises(smc.FormulaError, match="remove"):
        parse(change, parse("y ~ x + (x | g)"))


def test_a_bare_power_warns_that_it_is_no_square():
    with pytest.warns(smc.CrossedWarning, match=r"I\(x\^2\)"):
        assert str(parse("y ~ x + x^2")) == "y ~ x"


names = st.sampled_from(["x", "a", "b", "resp.RT", "`a b`", "log( x+1 )", "I(x^2)", "C(a, Sum)", "Größe", "(x>1)"])
sums = st.recursive(
    names, lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+*:/"), inner), max_leaves=4
)
bars = st.builds(
    str.format,
    st.sampled_from(
        ["({}{} | {})", "({}{} || {})", "cs({}{} | {})", "ar1({}{} | {}, hom=F)", "diag({}{} | {}, hom=T)"]
    ),
    st.sampled_from(["", "0 + ", "1 + "]),
    sums,
    st.sampled_from(["g", "g:h", "g/h", "`my group`"]),
)


@settings(max_examples=100)
@given(st.sampled_from(["y", "y*1000", "-1/`r t`"]), st.sampled_from(["", "0 +"]), sums, bars)
def test_printing_and_parsing_round_trip(response, intercept, fixed, random):
    formula = parse(f"{response} ~ {intercept} {fixed} + {random}")
    assert parse(str(formula)) == formula


PIECES = [
    *"()()++*:/-^|,.~=`'[]!<01 9",
    "||",
    "x",
    "a",
    "y",
    "w",
    "item",
    "log",
    "I",
    "C",
    "cs",
    "poly",
    "scale",
    "%in%",
]
PIECES += ["offset", "hom", "TRUE", "lambda", "(1|item)", "np.", "factor", "Q", "1e999", "é"]
fragments = st.lists(st.sampled_from(PIECES), max_size=9).map("".join)
frames = st.sampled_from(
    ["{}", "y ~ {} + (1|item)", "{} ~ (1|item)", "y ~ ({}|item)", "y ~ (1|{})", "y ~ I({}) + (1|item)"]
)


@settings(max_examples=600)
@given(frames, fragments | st.text(max_size=12))
def test_any_string_gives_a_model_or_one_of_our_errors(frame, text):
    with contextlib.suppress(smc.CrossedError), warnings.catch_warnings(action="ignore"):
        assert isinstance(smc.mixedlm(frame.format(text), load("unbalanced")), smc.CrossedLM)
