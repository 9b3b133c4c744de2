"""An ordinal response needs an order that someone chose."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sm_crossed as smc
from tests.fixtures.format2_faults import SCALE, series


def study():
    data = series()[["id", "x", "rating"]]
    data["score"] = data.rating.map(SCALE.index)
    return data.assign(grade=data.score.map("ABC".__getitem__))


def model(response, data):
    return smc.mixedglm(f"{response} ~ x + (1 | id)", data, "ordinal")


def in_polars(data, name, dtype):
    return pl.DataFrame(data.to_dict("list")).with_columns(pl.col(name).cast(dtype))


def in_arrow(data, ordered):
    rating = pa.DictionaryArray.from_arrays(data.score.to_numpy(), SCALE, ordered=ordered)
    return pa.table({"id": data.id, "x": data.x, "rating": rating})


@pytest.mark.parametrize(
    ("response", "table"),
    [
        ("rating", lambda data: data),
        ("rating", lambda data: data.astype({"rating": "category"})),
        ("rating", lambda data: data.assign(rating=data.rating.replace("mid", 2.0).astype("category"))),
        ("rating", lambda data: in_polars(data, "rating", pl.Categorical)),
        ("rating", lambda data: in_arrow(data, False)),
        ("rating", lambda data: in_arrow(data, False).to_pandas(types_mapper=pd.ArrowDtype)),
        ("factor(rating)", lambda data: in_arrow(data, False)),
        *[(f"{name}(rating)", lambda data: data) for name in ("factor", "as.factor", "C", "ordered")],
        ("relevel(rating, 'low')", lambda data: data),
        ("rating.astype('category')", lambda data: data),
    ],
)
def test_an_order_that_nobody_chose_is_refused(response, table):
    data = study().astype({"rating": object})
    with pytest.raises(smc.DataError, match=r"pd\.Categorical\(data\['rating'\], categories=.*ordered=True"):
        model(response, table(data))


@pytest.mark.parametrize(
    ("response", "table"),
    [
        ("rating", lambda data: data.assign(rating=pd.Categorical(data.rating, SCALE))),
        ("grade", lambda data: data.assign(grade=pd.Categorical(data.grade, ordered=True))),
        ("grade", lambda data: in_polars(data, "grade", pl.Enum(["A", "B", "C"]))),
        ("rating", lambda data: in_arrow(data, True)),
        ("factor(grade, levels = c('A', 'B', 'C'))", lambda data: data),
        ("ordered(rating, c('low', 'mid', 'high'))", lambda data: data),
        ("factor(score, labels = c('a', 'b', 'c'))", lambda data: data),
        ("factor(score)", lambda data: data),
        ("pd.cut(score, 3, labels = ['a', 'b', 'c'])", lambda data: data),
    ],
)
def test_a_chosen_order_gives_the_fit_of_its_scores(response, table):
    assert (model(response, table(study())).endog == study().score).all()
