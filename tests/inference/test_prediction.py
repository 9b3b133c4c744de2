import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests import dense
from tests.helpers import fit


def test_new_rows_are_coded_as_the_fitted_ones_were(data):
    found = fit("y ~ C(a, Sum) + scale(x) + poly(base, 2) + I(w - w.mean()) + (1 | item)", data)
    new = data[data.a != "p"].iloc[::-7].astype({"a": pd.CategoricalDtype(["r", "q"])})
    new.loc[new.index[0], "x"], new.loc[new.index[1], "a"], new.loc[new.index[2], "item"] = np.nan, np.nan, None
    expected = found.fittedvalues[new.index].mask(new.isna().any(axis=1))
    pd.testing.assert_series_equal(found.predict(new, random=True), expected)
    assert found.predict(new).isna().sum() == 2
    assert found.predict(data.iloc[5]).item() == pytest.approx(found.predict(data.iloc[5].to_dict()).item())


def test_unseen_levels(data):
    found = fit("y ~ a + (1 | item) + (1 | subject)", data)
    with pytest.raises(smc.DataError, match="'a' has 'z', but the fit knows only 'p', 'q', 'r'"):
        found.predict(data.assign(a="z"))
    with pytest.raises(smc.DataError, match=r"not seen 'new' of 'item'.*new_levels='zero'"):
        found.predict(data.assign(item="new"), random=True)
    with pytest.raises(smc.CrossedError, match="not a grouping factor"):
        found.predict(data, random=["a"])
    unseen = found.predict(data.assign(item="new"), random=True, new_levels="zero")
    assert_allclose(unseen, found.predict(data.drop(columns="item"), random=["subject"]))


def test_a_function_of_the_whole_column_is_not_silently_repeated(data):
    with pytest.raises(smc.FormulaError, match="depends on the other rows"):
        fit("y ~ x.rank() + (1 | item)", data).predict(data[:3])


def test_offsets(data):
    named, given = fit("y ~ x + (1 | item)", data, offset="base"), fit("y ~ x + (1 | item)", data, offset=data.base)
    expected = named.fe_params @ np.array([np.ones(260), data.x]) + data.base
    for predicted in (named.predict(), named.predict(data), given.predict(data, offset="base")):
        assert_allclose(predicted, expected)
    with pytest.raises(smc.DataError, match="Pass offset="):
        given.predict(data)
    with pytest.raises(smc.CrossedError, match="has an offset"):
        named.model.predict(named.params, named.model.exog)


def test_errors_come_from_the_mixed_model_equations(data):
    found = fit("y ~ x + (1 | subject) + (1 | item)", data, weights="w")
    random = [dense.effects_matrix(pd.factorize(data[name])[0], np.ones((260, 1))) for name in ("subject", "item")]
    columns, variances = np.hstack([found.model.exog, *random]), np.diag(found.cov_re)
    precision = columns.T * data.w.to_numpy() @ columns / found.scale + np.diag(
        [0, 0, *np.repeat(1 / variances, [20, 12])]
    )
    expected = np.vecdot(columns @ np.linalg.inv(precision), columns)
    full = found.get_prediction(data, random=True, weights="w")
    assert_allclose(full.se_mean**2, expected)
    assert_allclose(full.se_obs**2, expected + found.scale / data.w)
    population = found.get_prediction(data[["x"]], weights=1)
    assert_allclose(population.se_obs**2 - population.se_mean**2, found.scale + variances.sum())
    assert list(population.summary_frame())[:3] == ["mean", "mean_se", "mean_ci_lower"]


def test_a_factor_as_numbers_keeps_the_fitted_levels(data):
    found = fit("y ~ as.numeric(w) + (1 | item)", data.astype({"w": "category"}))
    assert found.predict({"w": [4.0]}).item() == pytest.approx(found.fe_params @ np.array([1, 4]))


def test_observation_intervals_use_the_weights_column(data):
    found = fit("y ~ x + (1 | item)", data, weights="w")
    for prediction in (found.get_prediction(), found.get_prediction(data), found.get_prediction(weights=data.w[::-1])):
        unexplained = prediction.se_obs**2 - prediction.var_pred_mean
        assert_allclose(unexplained, found.scale / data.w + found.cov_re.iloc[0, 0])


def test_an_offset_may_be_a_list(data):
    found, new = fit("y ~ x + (1 | item)", data, offset="base"), data.head(2)
    assert_allclose(found.predict(new, offset=new.base.tolist()), found.predict().head(2))


def test_no_rows(data):
    found = fit("y ~ a + (x | subject) + (1 | item)", data)
    assert found.get_prediction(data.head(0), random=True).summary_frame().shape == (0, 6)


def test_an_id_of_another_type_is_not_a_new_level(data):
    data["id"] = pd.factorize(data.item)[0]
    for fitted, new in ((int, str), (str, int), (str, float)):
        found = fit("y ~ x + (1 | id)", data.astype({"id": fitted}))
        with pytest.raises(smc.DataError, match="same type"):
            found.predict(data.astype({"id": new}), random=True, new_levels="zero")
