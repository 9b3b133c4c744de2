"""Every structure against the plain dense formulas, with crossed factors, gaps and weights."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import sm_crossed as smc
from sm_crossed.algebra import reweighting
from tests.dense import gls
from tests.residual import dense

DATA = dense.panel()
FIXED = dense.fixed_columns(DATA)
ROWS = dense.Rows(DATA)
Y = DATA.y.to_numpy()

STRUCTURES = [
    None,
    "us(week | id)",
    "cs(week | id)",
    "cs(week | id, hom = TRUE, by = arm)",
    "toep(week | id)",
    "toep(week | id, hom = TRUE)",
    "ar1(week | id)",
    "ar1(week | id, hom = FALSE)",
    "ou(week | id, by = arm)",
]
# The random terms, the dispersion, and REML.
SETTINGS = [
    ("", "~ x", False),
    ("+ (1 | site) + (1 | rater)", "~ x", True),
    ("+ (x | rater)", None, False),
]
CASES = [(residual, *setting) for residual in STRUCTURES for setting in SETTINGS if residual or setting[1]]

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("ignore::sm_crossed.SingularFitWarning"),
]


@cache
def fitted(residual, random, dispersion, reml, ddf="satterthwaite"):
    model = smc.mixedlm(f"y ~ x + week {random}", DATA, residual=residual, dispersion=dispersion, weights="w")
    return model.fit(reml=reml, ddf=ddf)


class Dense:
    """The model as a function of its reported parameters."""

    def __init__(self, fit, residual, reml):
        values = dense.reported(fit)
        self.names = list(values)
        self.optimum = np.array(list(values.values()))
        self.structure = residual and residual.split("(")[0]
        self.reml = reml

    def covariance(self, values):
        return ROWS.covariance(dict(zip(self.names, values, strict=True)), self.structure)

    def deviance(self, values):
        return dense.deviance(Y, FIXED, self.covariance(values), self.reml)

    def slopes(self, function, values, step=1e-4):
        return np.array([function(values + one) - function(values - one) for one in step * np.eye(len(values))]) / (
            2 * step
        )


@pytest.mark.parametrize("residual, random, dispersion, reml", CASES)
def test_the_fit_is_a_minimum_of_the_dense_deviance(residual, random, dispersion, reml):
    fit = fitted(residual, random, dispersion, reml)
    model = Dense(fit, residual, reml)
    assert fit.converged
    assert len(model.names) + 3 == fit._fit.parameter_count
    assert_allclose(-2 * fit.llf, model.deviance(model.optimum), rtol=0, atol=1e-7)
    estimates, uncertainty, _ = gls(Y, FIXED, model.covariance(model.optimum))
    assert_allclose(fit.fe_params, estimates, atol=1e-7)
    assert_allclose(fit.bse_fe, np.sqrt(uncertainty.diagonal()), rtol=1e-6)
    # Along any line the slope is zero. A correlation on its bound stays there.
    is_free = [not (name.startswith("cor") and not abs(value) < 0.9999) for name, value in dense.reported(fit).items()]
    for line in 1e-5 * np.random.default_rng(0).normal(size=(2, len(is_free))) * is_free:
        assert abs(model.deviance(model.optimum + line) - model.deviance(model.optimum - line)) < 1e-7


@pytest.mark.parametrize(
    "case",
    [
        ("ar1(week | id)", "+ (1 | site) + (1 | rater)", "~ x", True),
        ("cs(week | id)", "+ (1 | site) + (1 | rater)", "~ x", True),
        ("cs(week | id, hom = TRUE, by = arm)", "+ (1 | site) + (1 | rater)", "~ x", True),
        ("toep(week | id, hom = TRUE)", "", "~ x", True),
    ],
)
def test_degrees_of_freedom_follow_their_definitions(case):
    model = Dense(fitted(*case), case[0], reml=True)
    precision = np.linalg.inv(model.covariance(model.optimum))
    _, uncertainty, _ = gls(Y, FIXED, model.covariance(model.optimum))

    def gradient(values):
        inverse = np.linalg.inv(model.covariance(values))
        projection = inverse - inverse @ FIXED @ np.linalg.solve(FIXED.T @ inverse @ FIXED, FIXED.T @ inverse)
        scores = projection @ Y
        return np.tensordot(model.slopes(model.covariance, values), projection - np.outer(scores, scores), 2)

    errors = np.linalg.inv(model.slopes(gradient, model.optimum) / 2)
    moved = model.slopes(model.covariance, model.optimum) @ precision @ FIXED  # parameters × rows × p
    first = FIXED.T @ precision @ moved
    slopes = (uncertainty @ first @ uncertainty).diagonal(0, 1, 2)
    degrees = 2 * uncertainty.diagonal() ** 2 / np.einsum("si,st,ti->i", slopes, errors, slopes)
    assert_allclose(fitted(*case).coef_table().df, degrees, rtol=1e-4)
    bias = np.einsum("st,sri,trj->ij", errors, moved, precision @ moved)
    bias -= np.einsum("st,sij,tjk->ik", errors, first, uncertainty @ first)
    adjusted = uncertainty + 2 * uncertainty @ bias @ uncertainty
    assert_allclose(fitted(*case, "kenward-roger").bse_fe, np.sqrt(adjusted.diagonal()), rtol=1e-6)
    place = model.names.index("dispersion: x")
    assert_allclose(fitted(*case).coef_table(part="dispersion").se["x"], errors[place, place] ** 0.5, rtol=1e-4)


@pytest.mark.parametrize(
    "case, names",
    [
        (
            ("ar1(week | id)", "+ (1 | rater)", "~ x", False),
            ["sd_Intercept|rater", "sigma", "cor|residual", "dispersion: x", "x"],
        ),
        (("cs(week | id, hom = TRUE)", "", "~ x", False), ["sigma", "cor|residual", "week"]),
        (("ou(week | id)", "", None, False), ["rate|residual"]),
    ],
)
def test_a_profile_s_end_is_where_the_dense_deviance_has_risen(case, names):
    fit = fitted(*case)
    model = Dense(fit, case[0], reml=False)
    intervals = fit.confint(parameters=names)
    for name, end in zip(names, ["lower", "upper"] * 3, strict=False):
        target = intervals.loc[name, end]

        def held(free, name=name, target=target):
            if name in model.names:
                return model.deviance(np.insert(free, model.names.index(name), target))
            column = list(fit.fe_params.index).index(name)
            return dense.deviance(
                Y - target * FIXED[:, column], np.delete(FIXED, column, 1), model.covariance(free), False
            )

        start = np.delete(model.optimum, model.names.index(name)) if name in model.names else model.optimum
        bounds = [(value - 0.25 * abs(value) - 0.05, value + 0.25 * abs(value) + 0.05) for value in start]
        least = optimize.minimize(held, start, bounds=bounds, method="SLSQP", tol=1e-5).fun
        assert_allclose(least + 2 * fit.llf, stats.chi2.ppf(0.95, 1), atol=2e-3)


@pytest.mark.parametrize(
    "residual, dispersion",
    [
        ("us(week | id, by = arm)", None),
        ("cs(week | id, hom = TRUE)", None),
        ("ar1(week | id)", "~ arm"),
        (None, "~ factor(week)"),
    ],
)
def test_merging_subjects_changes_nothing(residual, dispersion, monkeypatch):
    model = smc.mixedlm(
        "y ~ x + arm * week", dense.panel(300, kept=0.93), residual=residual, dispersion=dispersion, weights="w"
    )
    whole = model.fit(ddf="kenward-roger")
    monkeypatch.setattr("sm_crossed.support.costs.LEAST_NUMBERS_TO_MERGE", 0)
    merged = model.fit(ddf="kenward-roger")
    assert len(merged._fit.setup.problem.rows.columns) < 0.6 * len(whole._fit.setup.problem.rows.columns)
    assert_allclose(merged.llf, whole.llf, rtol=1e-12)
    assert_allclose(*(fit.coef_table()[["estimate", "se", "df"]] for fit in (merged, whole)), rtol=1e-5)
    assert_allclose(merged._fit.scaled_residuals, whole._fit.scaled_residuals, atol=1e-5)


@pytest.mark.parametrize("random", ["+ (1 | id) + (1 | rater)", "+ (1 | rater) + (0 + x | id) + (1 | site)"])
def test_a_sparse_border_takes_pairs_of_rows(random, monkeypatch):
    monkeypatch.setattr(reweighting, "crowded_nodes", lambda stages, _: np.zeros(stages[0].nodes, dtype=bool))
    fit = smc.mixedlm(f"y ~ x + week {random}", DATA, residual="ou(week | id)", weights="w").fit()
    assert not fit._fit.setup.problem.random.takes_batches
    monkeypatch.undo()
    model = Dense(fit, "ou(", reml=True)
    assert_allclose(-2 * fit.llf, model.deviance(model.optimum), rtol=0, atol=1e-7)
    assert abs(model.slopes(model.deviance, model.optimum)).max() < 1e-3


def test_degrees_of_freedom_keep_their_digits_at_a_singular_residual_covariance():
    """The correlation is on its lower bound, and counts as known."""
    random = np.random.default_rng(6)
    subject = np.arange(20).repeat(3)
    visit = np.tile(np.arange(3), 20)
    noise = random.normal(size=(20, 3))
    y = 2 * random.normal(size=20)[subject] + ((noise - noise.mean(axis=1, keepdims=True)) * [2, 3, 4]).ravel()
    data = {"y": y, "id": subject, "visit": visit}
    fit = smc.mixedlm("y ~ visit + (1 | id)", data, residual="cs(visit | id)").fit(ddf="satterthwaite")
    *sds, correlation = dense.reported(fit).values()
    assert_allclose(correlation, -0.5, atol=1e-5)
    fixed = np.column_stack([np.ones(60), visit])

    def covariance(sds):
        return np.kron(np.eye(20), sds[0] ** 2 + np.outer(sds[1:], sds[1:]) * (1.5 * np.eye(3) - 0.5))

    hessian = approx_hess(np.array(sds), lambda sds: dense.deviance(y, fixed, covariance(sds), True))
    slopes = approx_fprime(np.array(sds), lambda sds: gls(y, fixed, covariance(sds))[1].diagonal(), centered=True)
    degrees = fit.bse_fe**4 / np.vecdot(slopes @ np.linalg.inv(hessian), slopes)
    assert_allclose(fit.coef_table().df, degrees, rtol=5e-3)
