"""The units of a time change nothing, and mmrm's spellings lead to its models."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.fixtures.format2_faults import series

START = pd.Timestamp("2021-03-01")
CLOCKS = {
    "20": lambda t: 20 * t,
    "20.202": lambda t: 20.202 * t,
    "0.1": lambda t: 0.1 * t,
    "1e-09": lambda t: 1e-9 * t,
    "2e+09": lambda t: 1_700_000_000_000_000_000 + 2_000_000_000 * t,
    "7 days": lambda t: START + pd.to_timedelta(7 * t, "D"),
    "14 days": lambda t: (START + pd.to_timedelta(14 * t, "D")).dt.tz_localize("Europe/Berlin"),
    "0.02 secs": lambda t: pd.to_timedelta(20 * t, "ms"),
}


def fitted(structure, data, time="t"):
    return smc.mixedlm("e ~ x", data, residual=structure.replace("t |", f"{time} |")).fit()


def assert_same_fit(structure, data, rtol=1e-5):
    """On the clock as on t, for a row that a subject lacks too."""
    seen = data.drop([2, 11])
    plain = fitted(structure, seen)
    timed = fitted(structure, seen, "clock")
    assert timed.llf == pytest.approx(plain.llf, abs=1e-6)
    assert_allclose(timed.residual_cov(), plain.residual_cov(), rtol=rtol, atol=1e-6)
    expected = plain.predict(data[:12], random=True)
    assert_allclose(pickle.loads(pickle.dumps(timed)).predict(data[:12], random=True), expected, atol=1e-5)
    return timed


@pytest.mark.parametrize("step", CLOCKS)
@pytest.mark.parametrize("structure", ["ar1(t | id)", "toep(t | id)"])
def test_a_time_is_counted_in_its_common_step(structure, step):
    data = series()
    timed = assert_same_fit(structure, data.assign(clock=CLOCKS[step](data.t)))
    assert f"in steps of {step}" in str(timed.summary())


@pytest.mark.parametrize("step", CLOCKS)
def test_continuous_time_has_any_units(step):
    data = series().assign(e=lambda data: data.y)
    assert_same_fit("ou(t | id)", data.assign(clock=CLOCKS[step](data.t)), rtol=1e-4)


@pytest.mark.parametrize("structure", ["ar1(t | id)", "ar1(t | id, hom = FALSE)", "toep(t | id)"])
def test_rounded_times_keep_their_steps(structure):
    assert_same_fit(structure, series().assign(clock=lambda data: (data.t / 12).round(3)))


def test_each_subject_may_start_at_its_own_time():
    data = series().assign(clock=lambda data: 20 * data.t + 0.37 * data.id)
    assert_allclose(fitted("ar1(t | id)", data, "clock").params, fitted("ar1(t | id)", data).params, rtol=1e-6)


def test_the_step_may_be_shorter_than_every_gap():
    data = series().query("t in (0, 2, 5)").assign(clock=lambda data: 0.3 * data.t)
    timed = fitted("ar1(t | id)", data, "clock")
    assert timed.llf == pytest.approx(fitted("ar1(t | id)", data).llf)
    assert "in steps of 0.3" in str(timed.summary())


def test_times_that_are_only_nearly_even_are_warned_of():
    data = series().assign(clock=lambda data: (data.t * 50 / 3).round())
    with pytest.warns(smc.DataWarning, match="only nearly 16.6 apart"):
        fitted("ar1(t | id)", data, "clock")


@pytest.mark.parametrize(("form", "power"), [("%d/%m/%Y", 1), ("%m-%d-%y", 1), ("%Y-%m-%d", 2)])
def test_dates_left_as_text_are_warned_of(form, power):
    data = series().assign(clock=lambda data: CLOCKS["7 days"](data.t**power).dt.strftime(form))
    with pytest.warns(smc.DataWarning, match="pd.to_datetime"):
        fitted("ar1(t | id)", data, "clock")


def test_even_dates_that_start_with_the_year_may_stay_text():
    assert_same_fit("ar1(t | id)", series().assign(clock=lambda data: CLOCKS["7 days"](data.t).astype(str)))


def test_new_rows_must_have_dates_where_the_fit_had():
    data = series().assign(clock=lambda data: CLOCKS["7 days"](data.t))
    with pytest.raises(smc.DataError, match="must hold dates"):
        fitted("ar1(t | id)", data, "clock").predict(data.assign(clock=3), random=True)


@pytest.mark.parametrize("time", ["t", "visit"])
@pytest.mark.parametrize("structure", ["us", "cs", "toep", "ar1", "ou"])
def test_one_visit_gives_the_ancova(structure, time):
    data = series().query("t == 2")
    fit = smc.mixedlm("y ~ x", data, residual=f"{structure}({time} | id)").fit()
    ancova = smf.ols("y ~ x", data).fit()
    expected = np.column_stack([ancova.params, ancova.bse, [22, 22], ancova.pvalues])
    assert_allclose(fit.coef_table()[["estimate", "se", "df", "p"]], expected, rtol=1e-4)
    assert fit.residual_cov().squeeze() == pytest.approx(ancova.scale)
    assert_allclose(fit.get_prediction(data).predicted_mean, ancova.fittedvalues)
    assert str(pickle.loads(pickle.dumps(fit)).summary()) == str(fit.summary())
    assert np.isfinite(fit.confint()).all(axis=None)


@pytest.mark.parametrize("term", ["cs(visit | id)", "ar1(1 + visit | id)", "toep(visit | id, hom = TRUE)"])
def test_an_intercept_beside_one_factor_is_refused(term):
    with pytest.raises(smc.FormulaError, match=r"residual='\w+\(visit \| id, hom = TRUE\)'.*\(0 \+ visit \| id\)"):
        smc.mixedlm(f"y ~ x + {term}", series())


@pytest.mark.parametrize(
    ("name", "ours"),
    [("csh", "cs(t | id)"), ("ar1h", "ar1(t | id, hom = FALSE)"), ("sp_exp", "ou(t | id)"), ("ad", "us(t | id)")],
)
def test_mmrms_structures_point_to_ours(name, ours):
    with pytest.raises(smc.FormulaError) as error:
        smc.mixedlm(f"y ~ x + {name}(t | id)", series())
    assert f"residual='{ours}'" in str(error.value)


def test_a_declared_time_is_forecast_by_its_correlation():
    data = series().assign(y=lambda data: data.groupby("id").x.cumsum() + data.e, t=lambda data: data.t // 2)
    fit = smc.mixedlm("y ~ 1 + ar1(0 + factor(t, levels = 0:4) | id)", data).fit()
    plain = smc.mixedlm("y ~ 1 + ar1(0 + factor(t) | id)", data).fit()
    assert fit.llf == pytest.approx(plain.llf)
    covariance = np.asarray(plain.cov_re)
    effects = fit.predict({"id": 0, "t": [2, 3, 4]}, random=True) - fit.fe_params.item()
    assert_allclose(effects / effects[0], (covariance[0, 1] / covariance[0, 0]) ** np.arange(3), rtol=1e-4)
