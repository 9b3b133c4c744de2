"""`fit.impute`, against the conditional distributions that dense algebra and quadrature give."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sm_crossed as smc
from sm_crossed.inference import imputation
from tests.kinds import KINDS, model_of, study

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
COLUMNS = {"binomial": "hits", "labels": "answer", "inflated": "count", "gamma": "time", "ordinal": "rating"}
TERMS = "arm + x + (1 | id)"


def with_gaps(column="y"):
    """Subject s03 is never observed."""
    data = study().dropna()
    return data.assign(**{column: data[column].mask((np.arange(len(data)) % 12 == 5) | (data.id == "s03"))})


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_fills_its_gaps_and_nothing_else(kind):
    column = COLUMNS.get(kind, "y")
    data = with_gaps(column)
    before = data.copy()
    fit = model_of(kind, data).fit()
    tables = fit.impute(2, 1)
    pd.testing.assert_frame_equal(data, before)
    for table in tables:
        pd.testing.assert_frame_equal(table.assign(**{column: table[column].mask(data[column].isna())}), data)
    assert not tables[0][column].equals(tables[1][column])
    refits = [fit.update(data=table) for table in tables]
    assert refits[0].nobs == len(data)
    pooled = smc.pool(refits)
    assert (abs(pooled.coef_table().estimate - fit.fe_params) < 1.5 * fit.bse_fe).all()
    assert pooled.emmeans("arm").pairs().p.item() == pytest.approx(pooled.anova().p["arm"])
    assert "pooled over 2 imputations" in str(pooled)
    assert "Rubin's rules" in str(smc.table(fit, pooled))
    assert (pooled.average("arm").table.se > 0).all()


def same(values):
    return np.equal.outer(values.to_numpy(), values.to_numpy())


@pytest.mark.parametrize("case", ["slopes", "ar1", "us", "related"])
def test_normal_draws_have_the_dense_conditional_distribution(case):
    data = with_gaps().query("visit < 5" if case == "us" else "visit < 9")
    fixed = "y ~ arm + x + offset(w)"
    scales = np.outer(data.w, data.w) ** -0.5
    if case == "slopes":
        fit = smc.mixedlm(f"{fixed} + (x | id) + (1 | item)", data, weights="w").fit()
        a, b, ab, item, residual = fit.varcorr().vcov
        z = np.column_stack([np.ones(len(data)), data.x])
        total = z @ [[a, ab], [ab, b]] @ z.T * same(data.id) + item * same(data["item"]) + np.diag(residual / data.w)
    elif case == "related":
        ids = sorted(set(data.id))
        kinship = pd.DataFrame(2 * 0.6 ** abs(np.subtract.outer(range(24), range(24))), ids, ids)
        fit = smc.mixedlm(f"{fixed} + (1 | id)", data, covariances={"id": kinship}).fit()
        variance, residual = fit.varcorr().vcov
        total = variance * kinship.loc[data.id, data.id].to_numpy() + residual * np.eye(len(data))
    else:
        random = " + (1 | item)" * (case == "ar1")
        fit = smc.mixedlm(fixed + random, data, weights="w", residual=f"{case}(visit | id)").fit()
        total = fit.residual_cov().loc[data.visit, data.visit].to_numpy() * same(data.id) * scales
        total += fit.varcorr().vcov[0] * same(data["item"]) if random else 0
    # A flat prior for β is the limit of a wide one.
    x = np.column_stack([np.ones(len(data)), data.arm == "treated", data.x])
    total = total + 1e6 * x @ x.T
    seen = data.y.notna().to_numpy()
    slopes = np.linalg.solve(total[seen][:, seen], total[seen][:, ~seen]).T
    mean = data.w[~seen] + slopes @ (data.y - data.w)[seen]
    covariance = total[~seen][:, ~seen] - slopes @ total[seen][:, ~seen]

    inner = fit._fit
    table = inner.design.rows.table.take(np.argsort(~seen, kind="stable"))
    rows = imputation.Rows.of(inner, table, "y")

    class Unit:
        """Its normal numbers are 0 but for one, so that the draws, which are linear in them, give a root."""

        def __init__(self, place):
            self.place = place

        def standard_normal(self, size=None, out=None):
            out = np.empty(size) if out is None else out
            out.flat = np.arange(out.size) == self.place
            self.place -= out.size
            return out

    def draw(generator):
        return imputation._given_observed(inner, inner.design, rows, 0.0, generator)

    centre = draw(counter := Unit(-1))
    assert_allclose(centre, mean, atol=1e-5)
    if case in ("us", "ar1"):
        root = np.array([draw(Unit(place)) - centre for place in range(-1 - counter.place)])
        assert_allclose(root.T @ root, covariance, atol=1e-5)
    else:
        generator = np.random.default_rng(0)
        draws = np.array([draw(generator) - centre for _ in range(150)])
        assert np.mean(np.vecdot(draws @ np.linalg.inv(covariance), draws)) == pytest.approx(len(mean), rel=0.08)


def test_binary_draws_follow_the_skewed_distribution_of_a_subjects_effect():
    rng = np.random.default_rng(0)
    y = (rng.normal(0, 3, (4000, 1)) + rng.logistic(size=(4000, 3)) > 0).astype(float)
    y[1000:, 2] = np.nan
    fit = smc.mixedglm("y ~ 1 + (1 | id)", pd.DataFrame({"y": y.ravel(), "id": np.arange(12000) // 3}), "binomial")
    fit = fit.fit(nagq=15)
    drawn = np.mean([table.y.to_numpy()[3002::3] for table in fit.impute(4, 1)], axis=0)
    nodes = np.linspace(-8, 8, 401)
    chance = special.expit(fit.fe_params.iloc[0] + fit.varcorr().sdcor[0] * nodes)
    for successes in (0, 2):
        expected = np.average(chance, weights=stats.norm.pdf(nodes) * stats.binom.pmf(successes, 2, chance))
        # The normal approximation alone is out by 0.06.
        assert drawn[y[1000:, :2].sum(axis=1) == successes].mean() == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    ("response", "transform"),
    [
        ("log(time + 1)", lambda d: np.log(d.time + 1)),
        ("I(time - w)", lambda d: d.time - d.w),
        ("I(w - 2 * time)", lambda d: d.w - 2 * d.time),
    ],
)
def test_a_transformed_response_is_written_in_its_columns_units(response, transform):
    data = with_gaps("time")
    (table,) = smc.mixedlm(f"{response} ~ {TERMS}", data).fit().impute(1, 2)
    (plain,) = smc.mixedlm(f"z ~ {TERMS}", data.assign(z=transform(data))).fit().impute(1, 2)
    assert_allclose(transform(table), plain.z, atol=1e-7)


def test_proportions_booleans_and_integers_keep_their_form():
    data = with_gaps("hits")
    data = data.assign(share=data.hits / data.trials, hits=data.hits.astype("Int64"))
    data["many"] = data.hits > 2
    (counts,) = smc.mixedglm(f"cbind(hits, trials - hits) ~ {TERMS}", data, "binomial").fit().impute(1, 3)
    (shares,) = smc.mixedglm(f"share ~ {TERMS}", data, "binomial", weights=data.trials).fit().impute(1, 3)
    assert counts.hits.dtype == "Int64" and list(shares) == list(data)
    assert_allclose(shares.share * data.trials, counts.hits.astype(float))
    (flags,) = smc.mixedglm(f"many ~ {TERMS}", data, "binomial").fit().impute(1, 3)
    assert flags.many.dtype == "boolean" and flags.many.notna().all()
    assert (smc.mixedlm(f"hits ~ {TERMS}", data).fit().impute(1, 3)[0].hits % 1).any()


def test_a_shift_moves_only_the_imputed_rows_whatever_the_table():
    data = with_gaps()
    data["delta"] = 2.0 * (data.arm == "treated")
    fit = smc.mixedlm(f"y ~ {TERMS}", data, residual="ar1(visit | id)").fit()
    (plain,) = fit.impute(1, 4)
    for shift, expected in [(-1, -1), ("delta", data.delta), (data.delta[::-1], data.delta)]:
        assert_allclose(fit.impute(1, 4, shift=shift)[0].y - plain.y, expected * data.y.isna(), atol=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(fit)).impute(1, 4)[0].y, plain.y, atol=1e-4)
    (foreign,) = fit.update(data=pl.from_pandas(data)).impute(1, 4)
    assert list(foreign) == list(data)
    assert_allclose(foreign.y, plain.y)


def test_rows_outside_the_model_stay_missing():
    data = with_gaps()
    data.loc[data.index[data.y.isna()][0], "x"] = np.nan
    inside = data.index != data.index[data.y.isna()][1]
    with pytest.warns(smc.DataWarning, match="1 of the .* cannot be imputed"):
        (table,) = smc.mixedlm(f"y ~ {TERMS}", data, subset=inside).fit().impute(1, 1)
    assert list(table.index[table.y.isna()]) == list(data.index[data.y.isna()][:2])


def test_what_cannot_be_imputed_is_refused():
    data = with_gaps("hits").assign(misses=lambda d: d.trials - d.hits, many=lambda d: np.sign(d.hits))
    fit = smc.mixedlm(f"hits ~ {TERMS}", data).fit()
    for call, message in [
        (lambda: fit.update("y ~ .").impute(), "No row has a missing y"),
        (lambda: fit.update("I(hits > 2) ~ .").impute(), "does not give one of hits"),
        (lambda: fit.update(". ~ . + ave(hits, item)").impute(), "reads hits itself"),
        (lambda: fit.impute(shift="detla"), "no column 'detla'"),
        (lambda: fit.impute(shift=np.nan), "needs a number"),
        (lambda: smc.mixedglm(f"cbind(hits, misses) ~ {TERMS}", data, "binomial").fit().impute(), "how many trials"),
        (lambda: smc.mixedglm(f"many ~ {TERMS}", data, "binomial", weights="trials").fit().impute(), "row of its own"),
    ]:
        with pytest.raises(smc.CrossedError, match=message):
            call()
