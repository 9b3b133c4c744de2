"""Models side by side."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

import sm_crossed as smc
from tests.helpers import fit
from tests.kinds import fit_of

AWKWARD = r"<b>a_b% & $x$ |*\#"


@pytest.fixture
def pair(data):
    return fit("y ~ (1 | subject)", data), fit("y ~ x + (x | subject)", data)


def test_the_frame_has_each_models_numbers_in_the_datas_units(pair):
    null, full = pair
    frame = smc.table(null, full, labels=["Null", "Full"]).frame
    assert list(frame.loc["x", "Full"]) == list(full.coef_table().loc["x", ["estimate", "se", "lower", "upper", "p"]])
    assert frame.loc["x", "Null"].isna().all()
    estimates = frame.xs("estimate", axis=1, level=1)
    assert estimates.loc["Variance: x | subject", "Full"] == pytest.approx(full.cov_re.iloc[1, 1])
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
    frame = smc.table(counts, exponentiate=True).frame["Model 1"]
    assert frame.estimate["x"] == pytest.approx(np.exp(counts.fe_params["x"]))
    assert frame.estimate["Zero inflation: Intercept"] == counts.params["zero_inflation: Intercept"]
    assert "Residual variance" not in frame.index


def test_names_must_match_the_fits(pair):
    with pytest.raises(smc.CrossedError, match="as many different names"):
        smc.table(*pair, labels=["only one"])
