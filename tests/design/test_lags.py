"""`lag`, against a column made by a join."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.kinds import study

LAG = "lag(x, by = id, time = visit)"


def joined(column="x", k=1):
    data = study().assign(high=lambda rows: rows.w > 1)
    earlier = data.set_index(["id", "visit"])[column]
    return data.assign(
        before=earlier.reindex(pd.MultiIndex.from_arrays([data.id, data.visit - k])).array,
        date=pd.date_range("2024-03-25 09:00", periods=12, tz="Europe/Paris")[data.visit],
        wave=pd.Categorical.from_codes(data.visit, list("abcdefghijkl")[::-1]),
        hours=data.visit / 10,
    )


def fit(term, data, **arguments):
    return smc.mixedlm(f"y ~ visit + {term} + (1 | id)", data, **arguments).fit()


@pytest.mark.parametrize(
    ("term", "column", "k"),
    [
        (LAG, "x", 1),
        ("lag(y, 2, by = id, time = visit)", "y", 2),
        ("lag(x, k = -1, by = interaction(id, arm), time = date)", "x", -1),
        ("lag(x, 0.3, by = id, time = hours)", "x", 3),
        ("lag(answer, by = id, time = wave)", "answer", 1),
        ("lag(rating, by = id, time = visit)", "rating", 1),
        ("lag(high, by = id, time = visit)", "high", 1),
    ],
)
def test_a_lag_is_its_column(term, column, k):
    data = joined(column, k)
    lagged, stored = fit(term, data), fit("before", data)
    assert_allclose(lagged.fe_params, stored.fe_params)
    new = data.query("visit in (4, 5)")
    assert_allclose(lagged.predict(new), stored.predict(new))
    assert_allclose(lagged.emmeans().table, stored.emmeans().table)
    assert_allclose(lagged.average_slopes("visit").table, stored.average_slopes("visit").table)


def test_a_lag_sees_the_rows_that_the_model_leaves_out():
    data = joined()
    chosen = data.visit % 2 == 1
    lagged = pickle.loads(pickle.dumps(fit(LAG, data, subset=chosen)))
    assert_allclose(lagged.fe_params, fit("before", data[chosen]).fe_params)
    assert_allclose(lagged.update(". ~ . + x").llf, fit("before + x", data[chosen]).llf)
    stock = [smc.mixedlm(f"y ~ {term}", data, groups="id", missing="drop").fit() for term in (LAG, "before")]
    assert_allclose(stock[0].fe_params, stock[1].fe_params)


def test_new_rows_look_among_themselves_and_then_into_the_fit():
    data = joined()
    lagged = fit(LAG, data)
    last = data.dropna().query("visit == 11").iloc[0]
    new = pd.DataFrame({"id": last.id, "visit": [12, 13, 15], "x": [7.0, np.nan, 0]})
    expected = np.array([[1, 12, last.x], [1, 13, 7], [1, 15, np.nan]]) @ lagged.fe_params
    assert_allclose(lagged.predict(new), expected)
    assert_allclose(lagged.emtrends(lagged.fe_params.index[2]).table.estimate, lagged.fe_params.iloc[2])
    lagged.remove_data()
    assert_allclose(lagged.predict(new), [np.nan, *expected[1:]])
    assert np.array(last.x, ">f8").tobytes() not in pickle.dumps(lagged)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("lag(x)", "a column and its time"),
        ("lag(x, by = 'id', time = visit)", "without quotes"),
        ("lag(x, by = arm, time = visit)", "same id and time"),
        ("lag(x, by = id, time = answer)", "needs numbers"),
    ],
)
def test_refusals(term, message):
    with pytest.raises(smc.FormulaError, match=message):
        fit(term, study())
