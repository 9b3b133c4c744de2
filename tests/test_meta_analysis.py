"""Known sampling variances, against metafor and against derivations."""

import io
import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import linalg, optimize, sparse, stats

import sm_crossed as smc
from tests.data import FIXTURES, load

R = json.loads((FIXTURES / "meta.json").read_text())
NESTED = "yi ~ kind + (1 | study) + (1 | esid:study)"


def vaccine():
    data = load("HSAUR:BCG").set_axis(["trial", "ill", "treated", "ill_controls", "controls", "ablat", "year"], axis=1)
    yi = np.log(data.ill / data.treated / (data.ill_controls / data.controls))
    vi = 1 / data.ill - 1 / data.treated + 1 / data.ill_controls - 1 / data.controls
    return data.assign(yi=yi, vi=vi, zone=np.where(data.ablat > 35, "temperate", "hot"))


def synthetic():
    """With a correlation of 0.6 within each study."""
    data = pd.read_csv(FIXTURES / "meta.csv")
    study = data.study.to_numpy()
    return data, np.sqrt(np.outer(data.vi, data.vi)) * (0.6 * (study[:, None] == study) + 0.4 * np.eye(len(data)))


def untidy():
    data, matrix = synthetic()
    data.loc[[1, 39], "yi"] = np.nan
    data.loc[30, "kind"] = None
    return data, matrix


@cache
def fit_of(name):
    whole, _ = synthetic()
    is_paired = (whole.esid < 3) & (whole.study < 17)
    tree = pd.DataFrame(linalg.toeplitz(0.7 ** np.arange(17)), range(1, 18), range(1, 18))
    data, matrix = untidy()
    formula, data, arguments = {
        "common": ("yi ~ zone", vaccine(), {}),
        "random": ("yi ~ 1 + (1 | trial)", vaccine(), {}),
        "regression": ("yi ~ ablat + year + (1 | trial)", vaccine(), {}),
        "multilevel": ("yi ~ 1 + (1 | study) + (1 | id)", whole, {}),
        "multivariate": ("yi ~ 0 + outcome + (0 + outcome | study)", whole, {"variances": matrix, "subset": is_paired}),
        "common_matrix": ("yi ~ 0 + outcome", whole[:10], {"variances": sparse.coo_array(matrix[:10, :10])}),
        "untidy": (NESTED, data, {"variances": matrix, "subset": data.study != 3}),
        "phylogeny": ("yi ~ 1 + (1 | study) + (1 | id)", whole, {"covariances": {"study": tree}}),
    }[name]
    model = smc.mixedlm(formula, data, **{"variances": "vi"} | arguments)
    return model.fit(reml=name not in ("regression", "common_matrix"))


@pytest.mark.parametrize("name", R)
def test_equals_metafor(name):
    fit, r = fit_of(name), R[name]
    assert_allclose([fit.llf, fit.aic], [r["llf"], r["aic"]], atol=1e-6)
    assert_allclose([fit.fe_params, fit.bse_fe], [r["estimate"], r["se"]], rtol=1e-4)
    assert_allclose(fit.varcorr().vcov.tolist(), r["variances"], rtol=1e-4)
    found = fit.heterogeneity()
    assert_allclose(found[["Q", "df", "p"]], [r["Q"], fit.nobs - fit.k_fe, r["p"]], rtol=1e-7)
    # Each row has one of the two outcomes' variances.
    variances = np.array([np.mean(r["variances"][:2])] if name == "multivariate" else r["variances"])
    shares = variances / (variances.sum() + r["typical"])
    assert_allclose(found.iloc[3:], [r.get("I2", shares.sum() or 1 - found.df / found.Q), *shares], rtol=1e-4)


@pytest.mark.parametrize("name", ["random", "multilevel", "regression"])
def test_a_prediction_interval_is_for_a_true_effect_unless_the_row_has_a_variance(name):
    fit = fit_of(name).update(ddf="asymptotic")
    new = pd.DataFrame({"ablat": [30], "year": [1970]})
    true = fit.get_prediction(new)
    assert_allclose(true.conf_int(obs=True)[0], R[name]["prediction"], rtol=1e-4)
    assert_allclose(fit.get_prediction(new.assign(vi=0.3)).se_obs ** 2, true.se_obs**2 + 0.3)


def test_effects_profiles_and_influence_equal_metafors():
    fit = fit_of("random")
    assert_allclose(fit.ranef().estimate, R["random"]["effects"], rtol=1e-4)
    changes = np.array(R["random"]["without_each"]) - fit.fe_params.iloc[0]
    assert_allclose(fit.influence().cooks_d, changes**2 / fit.bse_fe.iloc[0] ** 2 * 12 / 13, rtol=2e-3)
    ends = fit_of("regression").confint().loc["sd_Intercept|trial", ["lower", "upper"]]
    assert_allclose(ends, R["regression"]["profile"], rtol=1e-3, atol=1e-4)


def test_a_new_study_is_shrunk_by_its_own_variance():
    fit = fit_of("random")
    new = pd.DataFrame({"trial": [99], "yi": [0.5], "vi": [0.2]})
    mean, between = fit.fe_params.iloc[0], fit.varcorr().vcov[0]
    assert_allclose(fit.predict(new[["trial"]], given=new), mean + (0.5 - mean) * between / (between + 0.2))
    with pytest.raises(smc.DataError, match="need sampling variances"):
        fit.predict(new, given=new.drop(columns="vi"))


@pytest.mark.parametrize("ddf", ["satterthwaite", "kenward-roger"])
def test_equal_variances_give_students_test(ddf):
    data = vaccine().assign(vi=0.05)
    row = smc.mixedlm("yi ~ 1 + (1 | trial)", data, variances="vi").fit(ddf=ddf).coef_table().iloc[0]
    assert_allclose([row.df, row.p], [12, stats.ttest_1samp(data.yi, 0).pvalue], rtol=1e-5)


@pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
@pytest.mark.parametrize("ddf", ["satterthwaite", "kenward-roger"])
@pytest.mark.parametrize("random", ["", " + (1 | id)"])
def test_without_heterogeneity_moderators_have_the_chi_squared_test(ddf, random):
    data, _ = synthetic()
    fit = smc.mixedlm(f"yi ~ kind{random}", data, variances=100 * data.vi).fit(ddf=ddf)
    null = smc.mixedlm("yi ~ 1", data, variances=100 * data.vi).fit()
    between = null.heterogeneity().Q - fit.heterogeneity().Q
    assert_allclose(fit.anova().p, stats.chi2.sf(between, 2), rtol=1e-6)
    assert_allclose(fit.coef_table().p, fit.coef_table("asymptotic").p, rtol=1e-6)
    assert np.isinf(fit.coef_table().df).all()
    assert fit.heterogeneity().I2 == 0


def dense_parts(fit, data, matrix):
    """X, y, the known covariance, and what multiplies each variance."""
    rows = fit.resid.index
    study = data.study[rows].to_numpy()
    return fit.model.exog, data.yi[rows], matrix[np.ix_(rows, rows)], [study[:, None] == study, np.eye(len(rows))]


def test_degrees_of_freedom_with_a_matrix_are_satterthwaites():
    fit = fit_of("untidy")
    X, y, known, patterns = dense_parts(fit, *untidy())

    def solved(variances):
        V = known + np.tensordot(variances, patterns, 1)
        covariance = np.linalg.inv(X.T @ np.linalg.solve(V, X))
        left = y - X @ covariance @ X.T @ np.linalg.solve(V, y)
        return covariance, np.linalg.slogdet(V)[1] - np.linalg.slogdet(covariance)[1] + left @ np.linalg.solve(V, left)

    at, steps = np.array(R["untidy"]["variances"]), 1e-4 * np.eye(2)
    slopes = np.array([(solved(at + h)[0] - solved(at - h)[0]).diagonal() / 2e-4 for h in steps])
    differences = [
        [sum(a * b * solved(at + a * h + b * k)[1] for a in (1, -1) for b in (1, -1)) for h in steps] for k in steps
    ]
    spread = np.vecdot(slopes, np.linalg.solve(np.array(differences) / 8e-8, slopes), axis=0)
    assert_allclose(fit.coef_table().df, 2 * solved(at)[0].diagonal() ** 2 / spread, rtol=1e-3)


def test_cr2_is_the_sandwich_of_the_whitened_rows():
    fit = fit_of("untidy").update(cov_type="CR2")
    data, matrix = untidy()
    X, y, known, patterns = dense_parts(fit, data, matrix)
    root = np.linalg.cholesky(known + np.tensordot(R["untidy"]["variances"], patterns, 1))
    X, left = np.linalg.solve(root, X), np.linalg.solve(root, y - X @ fit.fe_params)
    bread = np.linalg.inv(X.T @ X)
    scores = []
    for own in np.unique(patterns[0], axis=0):
        values, axes = np.linalg.eigh(np.eye(own.sum()) - X[own] @ bread @ X[own].T)
        scores.append(bread @ X[own].T @ (axes / np.sqrt(abs(values)) * (values > 1e-9)) @ axes.T @ left[own])
    has_error = fit.bse_fe.notna()
    assert has_error.any()
    assert_allclose(fit.bse_fe[has_error], np.linalg.norm(scores, axis=0)[has_error], rtol=1e-4)
    with pytest.raises(smc.DataError, match="links levels of 'id'"):
        smc.mixedlm("yi ~ 1 + (1 | id)", data, variances=matrix).fit(cov_type="CR2")


def test_simulations_have_the_known_covariance():
    fit = fit_of("common_matrix")
    data, matrix = synthetic()
    known = matrix[:10, :10]
    draws = fit.simulate(4000, seed=1).sub(fit.fittedvalues, axis=0)
    assert_allclose(np.cov(np.linalg.solve(np.linalg.cholesky(known), draws)), np.eye(10), atol=0.07)
    first = smc.mixedlm(
        "yi ~ 0 + outcome", data[:10].assign(yi=fit.simulate(1, seed=2).iloc[:, 0]), variances=known
    ).fit()
    assert_allclose(fit.parametric_bootstrap(1, seed=2).draws.iloc[0], first.fe_params)


def test_copies_of_a_study_are_independent():
    """As when power(levels=) enlarges an analysis."""
    fit = fit_of("multilevel").update(". ~ . - (1 | id)", variances=synthetic()[1])
    data, matrix = synthetic()
    twice = pd.concat([data, data.assign(study=data.study + 17)], ignore_index=True)
    design = fit._fit.design.take(np.tile(np.arange(100), 2), {"study": twice.study.to_numpy() - 1})
    expected = fit.update(data=twice, variances=sparse.block_diag([matrix, matrix]))
    assert_allclose(-fit._fit.refit(design).estimates.deviance / 2, expected.llf)


def test_every_form_of_a_matrix_follows_the_rows():
    data, matrix = untidy()
    fit = fit_of("untidy")
    order = np.random.default_rng(0).permutation(len(data))
    labelled = pd.DataFrame(matrix).iloc[order, order[::-1]].rename(columns=str)
    kept = data.study != 3
    shuffled = data.iloc[order]
    others = [
        smc.mixedlm(NESTED, data, variances=labelled, subset=kept).fit(),
        smc.mixedlm(NESTED, data[kept], variances=pd.DataFrame(matrix)).fit(),
        smc.mixedlm(NESTED, shuffled, variances=sparse.csr_matrix(matrix[order][:, order]), subset=kept).fit(),
        smc.mixedlm(NESTED, data, variances=matrix).fit().update(subset=kept),
        smc.mixedlm(NESTED, data, variances="vi", subset=kept).fit().update(variances=matrix),
        fit.update(data=shuffled),
    ]
    assert_allclose([other.llf for other in others], fit.llf)
    assert smc.anova(others[2].update(". ~ . - kind", subset=shuffled.kind.notna()), fit).p.notna().any()
    gap = matrix.copy()
    gap[~kept] = gap[:, ~kept] = np.nan
    assert_allclose(smc.mixedlm(NESTED, data, variances=gap).fit().llf, fit.llf)
    diagonal = [fit.update(variances=given).llf for given in ("vi", data.vi.to_numpy(), np.diag(data.vi))]
    assert_allclose(diagonal, diagonal[0])
    assert_allclose(fit.update(". ~ . - (1 | esid:study)", variances=None).nobs, fit.nobs)


def test_a_saved_fit_keeps_its_matrix():
    fit = fit_of("untidy")
    file = io.BytesIO()
    fit.save(file)
    copy = smc.load(io.BytesIO(file.getvalue()))
    assert_allclose(copy.heterogeneity(), fit.heterogeneity())
    assert_allclose(copy.update(reml=False).llf, fit.update(reml=False).llf)
    new = pd.DataFrame({"kind": ["b"]})
    copy.remove_data()
    assert_allclose(copy.get_prediction(new).se_obs, fit.get_prediction(new).se_obs)
    assert str(copy.summary()) == str(fit.summary())


def test_a_smooth_moderator_equals_mgcvs_with_a_known_scale():
    """gam(z ~ s(id, k = 8), weights = 1 / vi, scale = 1, method = "REML"), and its prediction at id = 20."""
    data, _ = synthetic()
    fit = smc.mixedlm("z ~ s(id, k = 8)", data.assign(z=data.yi + np.sin(data.id / 12)), variances="vi").fit()
    found = fit.get_prediction(pd.DataFrame({"id": [20]}))
    assert_allclose([found.predicted_mean[0], found.se_mean[0]], [1.67805206, 0.04791596], rtol=1e-5)
    with pytest.raises(smc.CrossedError, match="beside a smooth"):
        fit.heterogeneity()


def test_proportional_means_count_effect_sizes():
    fit = fit_of("common")
    shares = vaccine().zone.value_counts(normalize=True)
    means = fit.emmeans("zone").table.estimate
    assert_allclose(fit.emmeans([], weights="proportional").table.estimate, means @ shares)


@pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning")
@pytest.mark.parametrize("seed", [*range(30), 445])  # The last has a second mode.
def test_finds_the_optimum_with_very_unequal_variances(seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([2, 3, 5, 30])
    vi = np.exp(rng.normal(0, 3, count)) * 10.0 ** rng.integers(-6, 6)
    yi = rng.normal(0, np.sqrt(vi + np.median(vi) * rng.choice([0, 1, 100])))

    def deviance(between):
        weights = 1 / (vi + between)
        return -np.log(weights).sum() + weights @ (yi - np.average(yi, weights=weights)) ** 2

    grid = np.geomspace(vi.min() * 1e-6, vi.max() * 1e4, 300)
    best = np.argmin([*map(deviance, grid)])
    least = optimize.minimize_scalar(lambda log: deviance(grid[best] * np.exp(log)), bounds=(-0.3, 0.3)).fun
    fit = smc.mixedlm("yi ~ 1 + (1 | id)", {"yi": yi, "id": np.arange(count)}, variances=vi).fit(reml=False)
    assert_allclose(-2 * fit.llf - count * np.log(2 * np.pi), least, atol=1e-4)


def test_a_variance_that_the_moderators_absorb_is_reported():
    data, _ = synthetic()
    with pytest.warns(smc.CrossedWarning) as caught:
        smc.mixedlm("yi ~ factor(study) + (1 | study / esid)", data, variances="vi").fit()
    assert any("variance of Intercept by study:" in str(warning.message) for warning in caught)


def changed(matrix, row, column, value):
    matrix = matrix.copy()
    matrix[row, column] = value
    return matrix


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda V: {"variances": V[1:, 1:]}, "each of the data's 100 rows"),
        (lambda V: {"variances": changed(V, 4, 4, 0)}, "above zero.*4"),
        (lambda V: {"variances": -V.diagonal()}, "above zero"),
        (lambda V: {"variances": changed(V, 4, 4, np.inf)}, "infinite"),
        (lambda V: {"variances": changed(V, 0, 1, 0)}, "symmetric.*0 and 1"),
        (lambda V: {"variances": changed(V, [0, 1], [1, 0], np.nan)}, "finite.*0 and 1"),
        (lambda V: {"variances": changed(V, [0, 1], [1, 0], 1)}, "not positive definite"),
        (lambda V: {"variances": pd.DataFrame(V, range(1, 101), range(1, 101))}, "do not match the data's index"),
        (lambda V: {"variances": pd.DataFrame(V).add_prefix("V")}, "other labels"),
        (lambda V: {"variances": "kind"}, "Sampling variances"),
        (lambda V: {"variances": "vi", "weights": "vi"}, "cannot go with weights="),
        (lambda V: {"variances": "vi", "dispersion": "~ 1"}, "cannot go with dispersion="),
        (lambda V: {"variances": "vi", "residual": "cs(esid | study)"}, "cannot go with residual="),
    ],
)
def test_bad_variances_are_refused(arguments, message):
    data, matrix = synthetic()
    with pytest.raises(smc.CrossedError, match=message):
        smc.mixedlm(NESTED, data, **arguments(matrix)).fit()


def test_other_refusals():
    fit = fit_of("untidy")
    for other in (fit.update(variances="vi"), fit.update(variances=2 * untidy()[1])):
        with pytest.raises(smc.DataError, match="different sampling variances"):
            smc.anova(fit, other)
    new = synthetic()[0][:3].assign(study=99)
    with pytest.raises(smc.CrossedError, match="cannot be given"):
        fit.predict(new, given=new, weights="vi")
    with pytest.raises(smc.CrossedError, match="for a meta-analysis"):
        smc.mixedlm("yi ~ 1", vaccine()).fit().heterogeneity()
    with pytest.raises(smc.CrossedError, match="sigma"):
        fit.model.assume(sd={"study": 1, "esid:study": 1}, sigma=2)


def test_the_forest_plot_shows_metafors_numbers():
    fit = fit_of("random").update(ddf="asymptotic")
    (axes,) = fit.plot_forest(["trial", "year"], exponentiate=True).axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    numbers = [label.get_text() for label in axes.child_axes[0].get_yticklabels()]
    assert (names[0], names[-1]) == ("1 1948", "Pooled")
    assert (numbers[0], numbers[-1]) == ("0.41 [0.13, 1.26]", "0.49 [0.34, 0.70]")
    assert_allclose(axes.collections[-2].get_segments()[0][:, 0], np.exp(R["random"]["prediction"]), rtol=1e-4)
    # Labels for all the data's rows lose those that were dropped.
    data, _ = untidy()
    (axes,) = fit_of("untidy").plot_forest(data.id.to_numpy()).axes
    kept = data.id[fit_of("untidy").resid.index].astype(str)
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names == [*kept, "Pooled: a", "Pooled: b", "Pooled: c"]
    pyplot.close("all")
