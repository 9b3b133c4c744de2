"""Models side by side."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

import sm_crossed as smc
from tests.helpers import fit
from tests.kinds import fit_of, study

AWKWARD = r"<b>a_b% & $x$ |*\#"


@pytest.fixture
def pair(data):
    return fit("y ~ (1 | subject)", data), fit("y ~ x + (x | subject)", data)


def test_the_frame_has_each_models_numbers_in_the_datas_units(pair):
    null, full = pair
    frame = smc.table(null, full, labels=["Null", "Full"]).frame
    assert list(frame.filter(like="Full: ").loc["x"]) == list(
        full.coef_table().loc["x", ["estimate", "se", "lower", "upper", "p"]]
    )
    assert frame.filter(like="Null: ").loc["x"].isna().all()
    estimates = frame[["Null: estimate", "Full: estimate"]]
    assert estimates.loc["Variance: x | subject", "Full: estimate"] == pytest.approx(full.cov_re.iloc[1, 1])
    assert list(estimates.loc["Residual variance"]) == [null.scale, full.scale]
    assert list(estimates.loc["Levels: subject"]) == [20, 20]
    assert list(estimates.index).index("Residual variance") == list(estimates.index).index("Observations") - 1


def test_labels_stay_text(pair):
    table = smc.table(*pair, labels={"x": AWKWARD}, names=["A", AWKWARD])
    assert str(table).count(AWKWARD) == 5
    texts = []
    parser = HTMLParser()
    parser.handle_data = texts.append
    parser.feed(table.as_html())
    assert texts.count(AWKWARD) == 2
    assert r"\textless{}b\textgreater{}a\_b\% \& \$x\$ \textbar{}{*}\textbackslash{}\#" in table.as_latex()
    rows = [line for line in table.as_markdown().splitlines() if line.startswith("|")]
    assert {len(re.findall(r"(?<!\\)\|", row)) for row in rows} == {8}
    assert "<b>" not in table.as_markdown()


def test_small_units_keep_their_digits(data):
    found = fit("I(y / 1e5) ~ x + (1 | subject)", data)
    shown = float(next(line for line in str(smc.table(found)).splitlines() if line.startswith("x ")).split()[1])
    assert abs(shown - found.fe_params["x"]) < 0.1 * found.bse_fe["x"]


def test_ratios_and_other_parts():
    counts = fit_of("inflated")
    estimates = smc.table(counts, exponentiate=True).frame["Model 1: estimate"]
    assert estimates["x"] == pytest.approx(np.exp(counts.fe_params["x"]))
    assert estimates["Zero inflation: Intercept"] == counts.params["zero_inflation: Intercept"]
    assert "Residual variance" not in estimates.index


def test_names_must_match_the_fits(pair):
    with pytest.raises(smc.CrossedError, match="as many different names"):
        smc.table(*pair, labels=["only one"])


def test_long_labels_take_several_lines(pair):
    label = "task[lexdec - mean]:stimulus[nonword - mean]:density[high - mean]:frequency[high - mean]"
    table = smc.table(*pair, labels={"x": label})
    body = str(table).split("Model 1:")[0]
    assert max(map(len, body.splitlines())) < 120
    assert all(body.count(piece) == 3 for piece in label.split(":"))
    assert r"\quad density" in table.as_latex()
    assert label in table.frame.index
    assert label in table.as_html()


@pytest.mark.parametrize(
    ("structure", "variance", "correlation"),
    [
        ("us", "Residual variance: 3", "Residual correlation: 1, 3"),
        ("toep", None, "Residual correlation: lag 2"),
        ("cs", None, "Residual correlation: any two rows"),
    ],
)
def test_a_residual_structure_is_spelt_out(structure, variance, correlation):
    generator = np.random.default_rng(0)
    ids = np.arange(40).repeat(3)
    y = generator.normal(size=40)[ids] + generator.normal(size=120)
    visits = {"y": y, "id": ids, "visit": np.tile([1, 2, 3], 40), "arm": np.where(ids % 2, "drug", "placebo")}
    found = fit("y ~ arm", visits, residual=f"{structure}(visit | id, by = arm, hom = {variance is None})")
    estimates = smc.table(found).frame["Model 1: estimate"]
    for arm in ("drug", "placebo"):
        matrix = found.residual_cov(arm).to_numpy()
        suffix = f" | id, arm = {arm}"
        assert estimates[(variance or "Residual variance") + suffix] == pytest.approx(matrix[2, 2])
        assert estimates[correlation + suffix] == pytest.approx(matrix[0, 2] / np.sqrt(matrix[0, 0] * matrix[2, 2]))


def test_criteria_that_cannot_be_compared_have_a_note(pair):
    assert "only among REML fits" in str(smc.table(*pair))
    assert "AIC and BIC" not in str(smc.table(*(found.update(reml=False) for found in pair)))


def test_a_rate_of_decay_is_not_a_variance():
    generator = np.random.default_rng(0)
    y = generator.normal(size=(40, 3)).cumsum(axis=1).ravel()
    visits = {"y": y, "id": np.arange(40).repeat(3), "day": np.tile([1, 2, 4], 40)}
    found = fit("y ~ 1", visits, residual="ou(day | id)")
    matrix = found.residual_cov().to_numpy()
    rate = smc.table(found).frame["Model 1: estimate"]["Correlation's rate of decay | id"]
    assert rate == pytest.approx(-np.log(matrix[0, 1] / matrix[0, 0]))


def test_labels_of_predictors_reach_their_coefficients(data):
    found = smc.mixedlm("y ~ b * x + (1 | subject)", data).fit()
    index = smc.table(found, labels={"b": "Cue", "x": "Age", "Age": "no second step"}).frame.index
    assert index[:4].tolist() == ["Intercept", "Cue[T.yes]", "Age", "Cue[T.yes]:Age"]


def test_names_open_no_list_and_need_no_font(data):
    table = smc.table(smc.mixedlm("y ~ x + (1 | subject)", data).fit(), labels=["1. α ≥ 2--3"])
    assert "\n1\\. α" in table.as_markdown()
    assert r"1. \ensuremath{{}\alpha} \ensuremath{{}\geq} 2-{}-3" in table.as_latex()


@pytest.mark.parametrize(
    ("response", "arguments", "part"),
    [("rating", {"family": "ordinal", "nominal": "~ arm"}, "nominal"), ("count", {"family": "t"}, "shape")],
)
def test_every_part_has_its_rows(response, arguments, part):
    found = smc.mixedglm(f"{response} ~ x", study().dropna(), **arguments).fit()
    expected = found.coef_table(part=part).estimate.add_prefix(f"{part.capitalize()}: ")
    assert smc.table(found).frame["Model 1: estimate"][expected.index].tolist() == pytest.approx(expected.tolist())
