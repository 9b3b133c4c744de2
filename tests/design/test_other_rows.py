"""Code that reads other rows equals the column that it gives on the whole table."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.fixtures.format2_faults import series

CODE = [
    "x.shift(1)",
    "x.groupby(id).shift(1)",
    "x.groupby(id).cumsum()",
    "x.groupby(id).transform('mean')",
    "x.rank()",
    "x.diff()",
    "x.ffill()",
    "x.rolling(3).mean()",
    "np.cumsum(t)",
    "np.abs(x - x.mean())",
]


def with_gaps():
    data = series()
    data.loc[[7, 40, 41], "x"] = np.nan
    return data


@pytest.mark.parametrize("how", ["groups", "subset", "both", "update", "saved"])
@pytest.mark.parametrize("code", CODE)
def test_it_equals_its_column(code, how):
    data = with_gaps()
    data["column"] = eval(code, {"np": np}, dict(data))
    expected = smc.mixedlm("y ~ column + (1 | id)", data[data.keep]).fit()
    if how == "groups":
        fit = smc.mixedlm(f"y ~ {code}", data.assign(y=data.y.where(data.keep)), groups="id").fit()
    elif how == "both":
        fit = smc.mixedlm(f"y ~ {code}", data, groups="id", subset=data.keep).fit()
    elif how == "update":
        fit = smc.mixedlm(f"y ~ {code} + (1 | id)", data).fit().update(subset=data.keep)
    else:
        fit = smc.mixedlm(f"y ~ {code} + (1 | id)", data, subset=data.keep).fit()
    if how == "saved":
        fit = pickle.loads(pickle.dumps(fit)).update(". ~ .")
    assert fit.nobs == expected.nobs
    assert_allclose(fit.fe_params, expected.fe_params, rtol=1e-6)


def test_it_is_refused_where_a_file_lacks_the_other_rows():
    data = series()
    fit = pickle.loads(pickle.dumps(smc.mixedlm("y ~ x + (1 | id)", data, subset=data.keep).fit()))
    with pytest.raises(smc.DataError, match="whole table"):
        fit.update(". ~ . + x.shift(1)")


def test_code_that_is_row_wise_need_not_cope_with_the_rows_left_out():
    data = series()
    data["text"] = data.x.astype(str).where(data.keep, "lost")
    fit = smc.mixedlm("y ~ text.astype(float) + (1 | id)", data, subset=data.keep).fit()
    assert fit.llf == pytest.approx(smc.mixedlm("y ~ x + (1 | id)", data[data.keep]).fit().llf)


@pytest.mark.parametrize("term", ["ave(x, id)", "center(x, by = id)"])
def test_a_new_groups_mean_is_noted(term):
    data = series()
    fit = smc.mixedlm(f"y ~ {term} + (1 | id)", data).fit()
    assert_allclose(fit.predict(data[:1]), fit.predict(data)[:1])
    with pytest.warns(smc.DataWarning, match="new group '99'"):
        fit.predict(data[:1].assign(id=99))
