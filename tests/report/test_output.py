"""Printed output and figures say what they are of, and show nothing that is not an estimate."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import sm_crossed as smc
from sm_crossed.report.grid import latex_text, markdown_paragraph, markdown_text

pytestmark = pytest.mark.filterwarnings("ignore::sm_crossed.CrossedWarning")


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    places = np.arange(360)
    rows = pd.DataFrame({"g": places // 6, "month": places % 6, "x": rng.normal(size=360)})
    rows["arm"] = np.where(rows.g % 2, "drug", "placebo")
    rows["visit"] = np.where(rows.month < 3, "early", "late")
    eta = 0.5 * rows.x + 0.5 * rng.normal(size=(60, 6)).cumsum(axis=1).ravel()
    rows["y"] = np.exp(eta + 0.3 * rng.normal(size=360))
    return rows.assign(state=np.where(eta + rng.logistic(size=360) > 0, "poor", "good"), n=rng.poisson(np.exp(eta)))


def estimates_in(*fits, **options):
    return smc.table(*fits, **options).frame["Model 1: estimate"]


@pytest.mark.parametrize("structure", ["ar1", "cs", "toep", "diag"])
def test_a_term_with_one_variance_shows_each_parameter_once(rows, structure):
    fit = smc.mixedglm(f"n ~ x + {structure}(0 + factor(month) | g, hom = TRUE)", rows, "poisson").fit(nagq=1)
    covariance = fit.cov_re.to_numpy() if fit.cov_re.size else np.diag(fit.vcomp)
    lags = {"ar1": 1, "cs": 1, "toep": 5, "diag": 0}[structure]
    expected = [covariance[0, 0], *covariance[0, 1 : 1 + lags] / covariance[0, 0]]
    assert list(estimates_in(fit).filter(like="| g")) == pytest.approx(expected)
    (shown,) = fit.summary().tables[2].to_numpy()
    assert [float(cell) for cell in shown[2 : 2 + lags]] == pytest.approx(expected[1:], abs=0.005)


def test_an_unbounded_coefficient_has_no_number(rows):
    fit = smc.mixedglm("n ~ x + visit + (1 | g)", rows.assign(n=rows.n * (rows.visit == "early")), "poisson").fit(
        nagq=1
    )
    table = smc.table(fit, exponentiate=True)
    assert table.frame.loc["visit[T.late]"].isna().all()
    assert table.frame.loc["x"].notna().all()
    assert ["visit[T.late]", "unbounded"] in [line.split() for line in str(table).splitlines()]


def test_the_frame_is_flat_and_unique_whatever_a_predictor_is_called(rows):
    fit = smc.mixedlm("y ~ AIC + (1 | g)", rows.assign(AIC=rows.x)).fit()
    frame = smc.table(fit).frame
    assert frame.index.is_unique
    assert frame.columns.nlevels == 1
    assert list(frame["Model 1: estimate"][["Fixed effects: AIC", "AIC"]]) == [fit.fe_params["AIC"], fit.aic]


def test_a_logged_response_has_ratios_and_a_plain_one_beside_it_has_none(rows):
    logged, plain = (smc.mixedlm(f"{response} ~ x + (1 | g)", rows).fit() for response in ("log(y)", "y"))
    assert estimates_in(logged, plain, exponentiate=True)["x"] == pytest.approx(np.exp(logged.fe_params["x"]))
    assert estimates_in(plain, logged, exponentiate=True)["x"] == pytest.approx(plain.fe_params["x"])


def test_rivals_share_an_integration_for_their_criteria_alone(rows):
    fine = smc.mixedglm("state ~ 1 + (1 | g)", rows, "binomial").fit(nagq=9)
    model = smc.mixedglm("state ~ x + (1 | g)", rows, "binomial")
    rough = model.fit(nagq=1)
    estimates = estimates_in(rough, fine)
    assert estimates["AIC"] == pytest.approx(model.fit(nagq=9).aic)
    assert estimates["x"] == pytest.approx(rough.fe_params["x"])
    assert "Model 1, Model 2 are by adaptive quadrature, 9 points" in str(smc.table(rough, fine))


def test_the_modelled_label_is_named(rows):
    fit = smc.mixedglm("state ~ x + (1 | g)", rows, "binomial").fit(nagq=1)
    assert fit.fe_params["x"] > 0  # as "poor" was drawn
    for text in (str(fit), str(smc.table(fit)), fit.plot_groups(levels=[0]).get_supylabel()):
        assert "P(state = poor)" in text


def test_headings_of_correlations_differ(rows):
    fit = smc.mixedlm("y ~ arm * visit * x + (1 | g)", rows, contrasts="deviation").fit()
    assert fit.summary().tables[-1].columns.is_unique


def test_latex_is_ascii():
    assert latex_text("R² ± Größe 中") == r"R\textsuperscript{2} \ensuremath{{}\pm} Gr\"{o}\ss{}e \symbol{20013}"


def test_markdown_has_neither_mathematics_nor_links():
    assert markdown_text("[0.1, 0.2]") == "[0.1, 0.2]"
    assert markdown_text("[a](b)") == "[a&#93;(b)"
    assert markdown_paragraph("[a]: b") == "&#91;a]: b"


@pytest.mark.parametrize(("factor", "by"), [("arm", "visit"), ("visit", "arm")])
def test_visits_go_along_the_axis_above_the_notes(rows, factor, by):
    means = smc.mixedlm("y ~ arm * visit + factor(month % 3) + (1 | g)", rows).fit().emmeans(factor, by=by)
    figure = means.plot()
    assert figure.axes[0].get_xlabel() == "visit"
    assert figure.get_supxlabel().split() == " ".join(means.notes).split() != []


def test_slopes_have_a_line_at_zero(rows):
    (axes,) = smc.mixedlm("log(y) ~ arm * x + (1 | g)", rows).fit().emtrends("x", "arm").plot().axes
    assert [0, 0] in [list(line.get_ydata()) for line in axes.lines]


@pytest.mark.parametrize("residual", [None, "ar1(month | g)"])
def test_a_variance_of_zero_has_no_normal_plot(rows, residual):
    centred = rows.assign(x=rows.x - 0.9 * rows.groupby("g").x.transform("mean"))
    fit = smc.mixedlm("x ~ 1 + (1 | g)", centred, residual=residual).fit()
    assert len(fit.plot_diagnostics().axes) == 3


@pytest.mark.parametrize(("backend", "stays_open"), [("inline", False), ("agg", True)])
def test_a_figure_that_a_notebook_has_shown_is_not_shown_again(rows, monkeypatch, backend, stays_open):
    figure = smc.mixedlm("y ~ x + (1 | g)", rows).fit().plot_shrinkage()
    assert pickle.dumps(figure)
    monkeypatch.setattr(pyplot, "get_backend", lambda: backend)
    figure._repr_mimebundle_(include=None, exclude=None)
    assert bool(pyplot.get_fignums()) == stays_open
