"""Slips that need advice of their own."""

import pandas as pd
import pytest

import sm_crossed as smc
from tests.fixtures.format2_faults import series


@pytest.mark.parametrize(("animal", "sire"), [("a1", "a1 "), ("a1", "A1"), ("007", "7"), ("a1", "a1\u200b")])
def test_a_mistyped_parent_is_no_founder(animal, sire):
    table = pd.DataFrame({"id": [animal, "b1", "c1"], "sire": [None, None, sire], "dam": [None, None, "b1"]})
    with pytest.raises(smc.DataError, match="give it a row"):
        smc.pedigree(table)


def test_animals_with_rows_may_differ_by_case():
    table = pd.DataFrame({"id": ["a1", "A1", "c1"], "sire": [None, None, "a1"], "dam": [None, None, "A1"]})
    assert smc.pedigree(table).to_frame().loc["c1", ["a1", "A1"]].tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("trials", [1, 5])
def test_statsmodels_two_columns_point_to_cbind(trials):
    data = series().assign(hits=lambda data: data.t % 2, misses=lambda data: trials - data.hits)
    with pytest.raises(smc.DataError, match=r"cbind\(hits, misses\)"):
        smc.mixedglm("hits + misses ~ x + (1 | id)", data, "binomial").fit()


@pytest.mark.parametrize("spline", ["cc(x, df = 5)", "cr(x, df = 4)"])
def test_a_spline_that_holds_the_intercept_is_no_duplicate(spline):
    with pytest.warns(smc.IdentifiabilityWarning, match="constraints='center'") as caught:
        smc.mixedlm(f"y ~ {spline} + (1 | id)", series())
    assert "duplicated" not in str(caught[0].message)
