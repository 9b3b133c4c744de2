"""Rows that come after the fit pass its checks, and have its weights and offsets."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.kinds import fit_of, study

DATA = study().dropna()
OWN = DATA[DATA.id == "s03"].sort_values("visit")
NEW = OWN.assign(id="new")


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("inflated", {"count": -9}, "-9"),
        ("inflated", {"count": 2.5}, "2.5"),
        ("binomial", {"hits": 20}, "failures"),
        ("gamma", {"time": 0.0}, "positive"),
        ("ordinal", {"rating": "superb"}, "superb"),
        ("linear", {"w": -1.0}, "negative"),
    ],
)
def test_given_refuses_what_a_fit_would(kind, change, message):
    with pytest.raises(smc.DataError, match=message):
        fit_of(kind).predict(NEW, given=NEW.assign(**change))


def test_given_refuses_a_rating_off_the_scale():
    fit = smc.mixedglm("score ~ x + (1 | id)", DATA.assign(score=DATA.rating.cat.codes), "ordinal").fit(nagq=1)
    with pytest.raises(smc.DataError, match="has 7"):
        fit.predict(NEW, given=NEW.assign(score=7))


@pytest.mark.parametrize("family", [None, "binomial", "poisson"])
def test_vectors_of_weights_and_offsets_are_asked_for_and_used(family):
    vectors = {"weights": DATA.trials, "offset": DATA.w}
    if family is None:
        fit = smc.mixedlm("y ~ x + (1 | id)", DATA, **vectors).fit()
    else:
        response = "hits / trials" if family == "binomial" else "count"
        fit = smc.mixedglm(f"{response} ~ x + (1 | id)", DATA, family, **vectors).fit(nagq=1)
    with pytest.raises(smc.DataError, match="Pass theirs as weights="):
        fit.predict(NEW, given=NEW, offset="w")
    found = fit.predict(NEW, given=NEW, offset="w", weights="trials")
    assert_allclose(found, fit.predict(OWN, random=True, offset="w"), rtol=1e-5)


@pytest.mark.parametrize("weights", ["w", DATA.w])
def test_an_observations_interval_needs_its_weight(weights):
    fit = smc.mixedlm("y ~ x + (1 | id)", DATA, weights=weights).fit()
    with pytest.warns(smc.IdentifiabilityWarning, match="Pass theirs as weights="):
        assert np.isnan(fit.get_prediction({"x": [1.0]}).se_obs).all()


@pytest.mark.parametrize("random", ["", " + (1 | id)"])
@pytest.mark.parametrize("repeated", [0, 2])
def test_further_visits_of_a_known_id_are_used_with_its_fitted_ones(random, repeated):
    fit = smc.mixedlm(f"y ~ x{random}", DATA.drop(OWN.index[3:]), residual="ar1(visit | id)", weights="w").fit()
    rows = OWN[:7].assign(y=np.append(OWN.y[:3], [9.0] * 4))
    table = fit.residual_cov()
    covariance = table.loc[rows.visit, rows.visit].to_numpy() / np.sqrt(np.outer(rows.w, rows.w))
    covariance += fit.cov_re.to_numpy().sum()
    means = fit.predict(rows).to_numpy()
    expected = means[6] + covariance[6, :6] @ np.linalg.solve(covariance[:6, :6], rows.y[:6] - means[:6])
    other = DATA[DATA.id == "s04"][:1].assign(visit=12)
    found = fit.predict(pd.concat([rows[6:], other]), given=rows[3 - repeated : 6])
    assert_allclose(found, [expected, fit.predict(other, random=True).item()])


def test_given_rows_that_are_not_used_are_counted():
    with pytest.warns(smc.DataWarning, match="2 rows of given= have no new level"):
        fit_of("gamma").predict(NEW, given=pd.concat([NEW, OWN[:2]]))


def test_power_keeps_studies_that_lack_a_rare_category():
    design = pd.DataFrame({"g": np.arange(20).repeat(4)}).assign(arm=lambda data: data.g % 2)
    model = smc.mixedglm("y ~ arm + (1 | g)", design, "ordinal")
    plan = model.assume({"arm": 1}, sd={"g": 0.5}, others={"1|2": -4.5, "2|3": 0, "3|4": 5.5})
    assert plan.power("arm", 10, seed=1).failed == 0


def test_the_last_row_may_be_of_a_new_id_after_a_known_one():
    rows = [OWN[:1].assign(visit=12), NEW[:1]]
    together, *apart = (fit_of("serial").get_prediction(one, new_levels="zero") for one in (pd.concat(rows), *rows))
    assert_allclose(together.se_mean, [one.se_mean.item() for one in apart])
