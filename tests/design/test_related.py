"""Known covariances among levels, pedigrees and multiple membership, against plain dense algebra."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import sm_crossed as smc
from tests import dense
from tests.helpers import fit
from tests.residual.dense import deviance, reported

pytestmark = pytest.mark.usefixtures("one_thread")

ANIMALS = 60
# The covariance of the fixture `families`, through the engine's route for independent levels.
AS_MEMBERS = "(1 | mm(subject, family, weights = c(1, 1), scale = FALSE))"


def random_parents(rng, count):
    """Overlapping generations, with selfing and unknown parents. Parents come first."""
    parents = np.column_stack(
        [rng.integers(np.maximum(np.arange(count) - 15, 0), np.arange(1, count + 1)) for _ in "sd"]
    )
    return np.where((parents == np.arange(count)[:, None]) | (rng.random((count, 2)) < 0.15), -1, parents)


def tabular(parents):
    """The textbook recursion. An unknown parent takes the last row, of zeros."""
    matrix = np.zeros((len(parents) + 1,) * 2)
    for animal, (sire, dam) in enumerate(parents):
        matrix[animal, :animal] = matrix[:animal, animal] = (matrix[sire, :animal] + matrix[dam, :animal]) / 2
        matrix[animal, animal] = 1 + matrix[sire, dam] / 2
    return matrix[:-1, :-1]


def table_of(parents, spelling=lambda number: f"a{number}", unknown=None):
    named = [[spelling(number) if number >= 0 else unknown for number in column] for column in parents.T]
    return pd.DataFrame({"id": map(spelling, range(len(parents))), "sire": named[0], "dam": named[1]})


@pytest.mark.parametrize(
    "spelling, unknown",
    [
        *((lambda n: f"a{n}", unknown) for unknown in (None, "0", 0, "Unknown")),
        (lambda n: n + 1, 0),
        (lambda n: n + 1, -1),
        (lambda n: n - 5, np.nan),
    ],
)
def test_a_pedigree_gives_the_tabular_matrix(spelling, unknown):
    parents = random_parents(np.random.default_rng(0), 200)
    table = table_of(parents, spelling, unknown)
    # Founders need no row of their own, unless they were selfed.
    is_needed = (table.id != spelling(0)) | (parents == 0).all(axis=1).any()
    found = smc.pedigree(table[is_needed].sample(frac=1, random_state=0).rename(columns={"id": "Animal", "dam": "DAM"}))
    assert len(found.levels) == 200
    assert_allclose(found.to_frame().loc[table.id, table.id], tabular(parents), atol=1e-12)
    assert_allclose(found.inbreeding[table.id], tabular(parents).diagonal() - 1, atol=1e-12)


@pytest.mark.parametrize(
    "columns, message",
    [
        ({"id": list("abcd"), "sire": list("bcdb"), "dam": [None] * 4}, "'b' is its own ancestor.*'b', 'c', 'd', 'b'"),
        ({"id": [1, 1], "sire": [2, 3], "dam": [0, 0]}, "different parents, for 1"),
        ({"id": [1, 2], "sire": [-999, 1], "dam": [-999, -999]}, "-999 has no row, and is both sire and dam"),
        ({"id": [1, None], "sire": [2, 3], "dam": [0, 0]}, "missing in 1 rows"),
        ({"id": [1, 2], "sire": ["2", None], "dam": [0, 0]}, "all or none must be text"),
        ({"id": [1], "sire": [2]}, "no column 'dam'"),
    ],
)
def test_a_faulty_pedigree_is_refused(columns, message):
    with pytest.raises(smc.DataError, match=message):
        smc.pedigree(columns)


@pytest.fixture(scope="module")
def herd():
    """Synthetic: the first ten animals have no rows, and the others from one to four."""
    rng = np.random.default_rng(1)
    parents = random_parents(rng, ANIMALS)
    table = table_of(parents)
    matrix = pd.DataFrame(tabular(parents), table.id.to_numpy(), table.id.to_numpy())
    number = rng.permutation(np.arange(10, ANIMALS).repeat(rng.integers(1, 5, ANIMALS - 10)))
    effects = np.linalg.cholesky(matrix) @ rng.normal(size=(ANIMALS, 2))
    data = pd.DataFrame({"animal": table.id[number].to_numpy(), "x": rng.normal(size=len(number))})
    data["visit"] = data.groupby("animal").cumcount()
    data["pe"] = data.animal
    data["y"] = data.x + effects[number, 0] + data.x * effects[number, 1] + rng.normal(size=ANIMALS)[number]
    data["y"] += rng.normal(size=len(data))
    data["count"] = rng.poisson(np.exp(1 + data.x / 3 + effects[number, 0] / 2))
    return data, table, matrix


def among_rows(matrix, data):
    return matrix.loc[data.animal, data.animal].to_numpy()


def assert_is_the_optimum(found, data, covariance_at, estimates):
    """`covariance_at` gives the rows' covariance over σ², from parameters that have these `estimates`."""

    def deviance(parameters):
        return dense.deviance(data.y.to_numpy(), found.model.exog, covariance_at(*parameters), True)

    assert found.converged
    assert -2 * found.llf == pytest.approx(deviance(estimates), abs=1e-5)
    assert optimize.minimize(deviance, estimates, options={"maxiter": 3}).fun > -2 * found.llf - 1e-5


@pytest.mark.parametrize("form", ["frame", "pedigree"])
def test_slopes_and_a_permanent_effect(herd, form):
    data, table, matrix = herd
    given = smc.pedigree(table) if form == "pedigree" else matrix.iloc[::-1].sample(frac=1, axis=1, random_state=0)
    found = fit("y ~ x + (x | animal) + (1 | pe)", data, covariances={"animal": given})
    columns = found.model.exog

    def covariance_at(first, mixed, second, own):
        loadings = columns @ [[first, 0], [mixed, second]]
        same = data.pe.to_numpy()[:, None] == data.pe.to_numpy()
        return np.eye(len(data)) + loadings @ loadings.T * among_rows(matrix, data) + own**2 * same

    ratios = found.cov_re.to_numpy() / found.scale
    root = np.linalg.cholesky(ratios[:2, :2])
    assert_is_the_optimum(found, data, covariance_at, [*root[np.tril_indices(2)], ratios[2, 2] ** 0.5])


def test_a_singular_matrix_with_one_row_a_level(herd):
    data = herd[0].drop_duplicates("animal")
    rng = np.random.default_rng(2)
    markers = rng.binomial(2, 0.4, (len(data), 20)) * 1.0
    markers[1] = markers[0]  # Identical twins.
    markers -= markers.mean(axis=0)
    data = data.assign(y=data.y + markers @ rng.normal(size=20))
    matrix = pd.DataFrame(markers @ markers.T / 10, data.animal, data.animal)
    found = fit("y ~ x + (1 | animal)", data, covariances={"animal": matrix})
    ratio = found.cov_re.iloc[0, 0] / found.scale
    assert_is_the_optimum(found, data, lambda sd: np.eye(len(data)) + sd**2 * matrix.to_numpy(), [ratio**0.5])


def test_levels_without_rows_get_effects_and_errors(herd):
    data, _, matrix = herd
    found = fit("y ~ x + (1 | animal)", data, covariances={"animal": matrix})
    variance = found.cov_re.iloc[0, 0]
    exog = found.model.exog
    inverse = np.linalg.inv(variance * among_rows(matrix, data) + found.scale * np.eye(len(data)))
    projection = inverse - inverse @ exog @ np.linalg.solve(exog.T @ inverse @ exog, exog.T @ inverse)
    with_rows = variance * matrix[data.animal].to_numpy()
    effects = with_rows @ projection @ data.y
    assert_allclose(found.ranef().set_index("level").estimate[matrix.index], effects, atol=1e-6)
    errors = variance * matrix - with_rows @ projection @ with_rows.T
    assert_allclose(found.ranef_cov("animal").loc[matrix.index, matrix.index], errors, atol=1e-6)
    predicted = found.predict({"x": 0.0, "animal": matrix.index}, random=True)
    assert_allclose(predicted, found.fe_params["Intercept"] + effects, atol=1e-6)
    among = variance * among_rows(matrix, data).diagonal().mean()
    assert found.icc()["animal"] == pytest.approx(among / (among + found.scale))
    assert found.update(". ~ . - x").update(". ~ . + x").llf == pytest.approx(found.llf)

    draws = found.simulate(2000, seed=0).to_numpy()
    assert_allclose(np.cov(draws[:8]), np.linalg.inv(inverse)[:8, :8], atol=0.15 * (variance + found.scale))
    for refused in (lambda: found.power("x", 5, levels={"animal": 80}), lambda: found.predict(data, given=data)):
        with pytest.raises(smc.CrossedError, match=r"independent|known covariance"):
            refused()


@pytest.fixture
def families(data):
    """With the covariance that an effect for each subject and one for each family of four give, if equally variable."""
    family = pd.Series(np.arange(20) // 4, sorted(set(data.subject)))
    matrix = np.eye(20) + (family.to_numpy()[:, None] == family.to_numpy())
    return data.assign(family=data.subject.map(family).astype(str)), pd.DataFrame(matrix, family.index, family.index)


def test_small_sample_inference_equals_that_for_independent_effects(families):
    data, matrix = families
    ours = fit("y ~ arm + x + (1 | subject)", data, covariances={"subject": matrix})
    right = fit(f"y ~ arm + x + {AS_MEMBERS}", data)
    for ddf in ("satterthwaite", "kenward-roger"):
        assert_allclose(ours.coef_table(ddf=ddf), right.coef_table(ddf=ddf), rtol=1e-3, atol=1e-7)
    assert_allclose(ours.confint(), right.confint(), rtol=1e-4)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda a: a.iloc[:-1, :-1], "lacks 1 of the levels in the data: 'a59'"),
        (lambda a: a.where(np.tri(ANIMALS) > 0, 0), "not symmetric"),
        (lambda a: a - np.eye(ANIMALS) / 2, "not positive semidefinite"),
        (lambda a: a.to_numpy(), "must be a DataFrame"),
        (lambda a: a.reset_index(), "must be square"),
        (lambda a: a.reset_index(drop=True), "rows without a column"),
        (lambda a: a.where(a < 1.1), "missing or infinite"),
    ],
)
def test_a_faulty_matrix_is_refused(herd, change, message):
    data, _, matrix = herd
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm("y ~ x + (1 | animal)", data, covariances={"animal": change(matrix)})


def test_a_linear_loglike_is_exact(herd):
    data, _, matrix = herd
    model = smc.mixedlm("y ~ x + (1 | animal)", data, covariances={"animal": matrix})
    covariance = np.eye(len(data)) + 0.7**2 * among_rows(matrix, data)
    expected = dense.deviance(data.y.to_numpy(), model.exog, covariance, True)
    assert -2 * model.loglike([0.7]) == pytest.approx(expected, abs=1e-6)


def test_a_generalised_loglike_is_exact(herd):
    data, _, matrix = herd
    model = smc.mixedglm("y ~ x + (1 | animal)", data, "gaussian", covariances={"animal": matrix})
    covariance = np.eye(len(data)) + 0.5 * among_rows(matrix, data)
    expected = stats.multivariate_normal.logpdf(data.y, 1 + 2 * data.x, covariance)
    assert model.loglike([1, 2, 0.5, 0]) == pytest.approx(expected, abs=1e-6)


def test_a_known_covariance_cannot_go_to_statsmodels(herd):
    model = smc.mixedlm("y ~ x + (1 | animal)", herd[0], covariances={"animal": herd[2]})
    with pytest.raises(smc.CrossedError, match="no known covariance"):
        model.to_statsmodels()


def test_a_covariance_must_name_a_factor(herd):
    with pytest.raises(smc.CrossedError, match=r"names 'animal', but .* \['pe'\]"):
        smc.mixedlm("y ~ x + (1 | pe)", herd[0], covariances={"animal": herd[2]})


@pytest.fixture
def pupils():
    """Synthetic. Some have one school, written twice or with a gap beside it, and only `second` has school 12."""
    rng = np.random.default_rng(3)
    schools = np.column_stack([rng.integers(12, size=150), rng.integers(13, size=150)])
    years = np.column_stack([rng.integers(1, 4, 150), rng.integers(3, size=150)])
    members = (np.eye(13)[schools] * (years / years.sum(axis=1, keepdims=True))[..., None]).sum(axis=1)
    data = pd.DataFrame({"first": schools[:, 0], "second": schools[:, 1], "w1": years[:, 0], "w2": years[:, 1]})
    data["x"] = rng.normal(size=150)
    data["y"] = data.x + members @ rng.normal(size=13) + rng.normal(size=150)
    return data, members


@pytest.mark.parametrize("weights", ["", ", weights = c(w1, w2)"])
def test_multiple_membership(pupils, weights):
    data, members = pupils
    if weights:
        data["second"] = data.second.where(data.w2 > 0)
    else:
        members = (np.eye(13)[data["first"]] + np.eye(13)[data.second]) / 2
    found = fit(f"y ~ x + (1 | mm(first, second{weights}))", data)
    ratio = found.cov_re.iloc[0, 0] / found.scale
    assert_is_the_optimum(found, data, lambda sd: np.eye(150) + sd**2 * members @ members.T, [ratio**0.5])
    effects = found.ranef("mm(first, second)")
    assert list(effects.level) == list(range(13))
    assert_allclose(found.predict(data, random=True), found.predict(data) + members @ effects.estimate)
    assert found.icc().item() == pytest.approx(1 - 1 / (1 + ratio * (members**2).sum(axis=1).mean()))

    new = pd.DataFrame({"x": 0.0, "first": [3, 99], "second": [99, 99], "w1": 1, "w2": 1})
    predicted = found.get_prediction(new, new_levels="zero")
    assert_allclose(predicted.predicted_mean - found.fe_params["Intercept"], [effects.estimate[3] / 2, 0], atol=1e-12)
    assert_allclose(predicted.se_obs**2 - predicted.se_mean**2, found.scale * (1 + ratio * np.array([0.25, 1])))
    with pytest.raises(smc.DataError, match="has not seen '3 or 99'"):
        found.predict(new, random=True)


@pytest.mark.parametrize("written, weights", [("c(1, -1), scale = FALSE", (1, -1)), ("c(1/3, 2/3)", (1 / 3, 2 / 3))])
def test_constant_weights_may_be_signed_or_fractions(pupils, written, weights):
    data = pupils[0]
    members = weights[0] * np.eye(13)[data["first"]] + weights[1] * np.eye(13)[data.second]
    found = fit(f"y ~ x + (1 | mm(first, second, weights = {written}))", data)
    ratio = found.cov_re.iloc[0, 0] / found.scale
    assert_is_the_optimum(found, data, lambda sd: np.eye(150) + sd**2 * members @ members.T, [ratio**0.5])
    assert_allclose(found.predict(data, random=True), found.predict(data) + members @ found.ranef().estimate)


def test_a_row_needs_each_member_that_has_weight(pupils):
    data = pupils[0].assign(second=pupils[0].second.where(pupils[0].w2 == 2))
    assert fit("y ~ x + (1 | mm(first, second, weights = c(w1, w2)))", data).nobs == (data.w2 != 1).sum()


@pytest.mark.parametrize(
    "term, message",
    [
        ("(1 | mm(first))", "cannot be read"),
        ("(1 | mm(first, second, weights = c(w1)))", "a weight for each"),
        ("(1 | mm(first, second, by = x))", "only options"),
        ("(1 | mm(first, second, weights = c(w1, x)))", "negative"),
        ("(x | mm(first, second))", "a term of its own"),
        ("(1 | mm(first, second):w1)", "cannot be combined"),
    ],
)
def test_faulty_memberships_are_refused(pupils, term, message):
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm(f"y ~ x + {term}", pupils[0])


@pytest.mark.parametrize(
    "build, response, options",
    [
        (smc.mixedglm, "I(y > 11)", {"family": "binomial"}),
        (smc.mixedglm, "round(exp(y / 8))", {"family": "poisson"}),
        (smc.mixedlm, "y", {"dispersion": "~ b"}),
        (smc.mixedlm, "y", {"residual": "ar1(trial | item)"}),
    ],
)
def test_every_kind_of_model_takes_a_covariance(families, build, response, options):
    data, matrix = families
    data = data.assign(y=data.y + 2 * np.sin(data.groupby("subject").ngroup()), trial=data.groupby("item").cumcount())
    ours = build(f"{response} ~ arm + x + (1 | subject)", data, covariances={"subject": matrix}, **options).fit()
    right = build(f"{response} ~ arm + x + {AS_MEMBERS}", data, **options).fit()
    assert ours.llf == pytest.approx(right.llf, abs=1e-6)
    assert_allclose(
        ours.coef_table()[["estimate", "se", "df"]], right.coef_table()[["estimate", "se", "df"]], rtol=1e-3
    )


def test_a_pedigree_beside_a_series_and_many_crossed_levels():
    """The series links raters who share no row, so the sparse factor must have room for them."""
    random = np.random.default_rng(0)
    parents = np.vstack([np.full((60, 2), -1), random.integers(60, size=(190, 2))])
    animal = np.arange(250).repeat(3)
    time = np.tile(np.arange(3), 250)
    rater = random.integers(300, size=750)
    related = tabular(parents)[animal][:, animal]

    def covariance(animal_sd, rater_sd, sigma, correlation):
        series = (animal[:, None] == animal) * correlation ** abs(time[:, None] - time)
        return animal_sd**2 * related + rater_sd**2 * (rater[:, None] == rater) + sigma**2 * series

    y = np.linalg.cholesky(covariance(1, 1, 1, 0.5)) @ random.normal(size=750)
    data = pd.DataFrame({"y": y, "animal": animal, "time": time, "rater": rater})
    covariances = {"animal": smc.pedigree(table_of(parents, int, -1))}
    formula = "y ~ 1 + (1 | animal) + (1 | rater)"
    result = smc.mixedlm(formula, data, covariances=covariances, residual="ar1(time | animal)").fit()
    assert len(result._fit.setup.problem.random.pattern.effort.fronts.members) > 1
    total = covariance(*reported(result).values())
    assert_allclose(-2 * result.llf, deviance(y, np.ones((750, 1)), total, True), rtol=0, atol=1e-7)


def test_plots_leave_out_levels_without_rows():
    data = pd.DataFrame({"g": np.array([1, 2, 4]).repeat(4), "x": np.tile(np.arange(4), 3)})
    data["y"] = data.g + data.x + np.random.default_rng(0).normal(0, 0.3, 12)
    result = smc.mixedlm("y ~ x + (1 | g)", data, covariances={"g": pd.DataFrame(np.eye(6) + 0.2)}).fit()
    assert sum(bool(axes.lines) for axes in result.plot_groups().axes) == 3
    assert result.plot_shrinkage().axes
