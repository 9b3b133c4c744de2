import io
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.helpers import fit

NASTY = r"<b>a_b%$\x{"


@pytest.fixture
def nasty(data):
    data = data.assign(a=data.a + NASTY + "$", item=data.item + NASTY + "$").rename(
        columns={"item": "<i>", "base": "$<u>_^$"}
    )
    return fit("y ~ a + (`$<u>_^$` | `<i>`)", data)


def test_users_text_stays_text_in_html(nasty):
    shown = [
        nasty,
        nasty.summary(),
        nasty.singularity(),
        nasty.simplify(),
        nasty.emmeans("a"),
        nasty.parametric_bootstrap(3, 0),
    ]
    for value in shown:
        tree = ElementTree.fromstring(f"<div>{value._repr_html_()}</div>")
        assert {element.tag for element in tree.iter()}.isdisjoint({"b", "i", "u"})
        assert tree.find(".//table") is not None
    assert NASTY in "".join(ElementTree.fromstring(f"<div>{nasty.summary().as_html()}</div>").itertext())


def test_users_text_stays_text_in_latex(nasty):
    assert r"\textless{}b\textgreater{}a\_b\%\$\textbackslash{}x\{" in nasty.summary().as_latex()
    assert "<" not in nasty.summary().as_latex()


def test_every_plot_draws_with_awkward_labels(nasty):
    methods = nasty.plot_ranef, nasty.plot_shrinkage, nasty.plot_correlation, nasty.plot_diagnostics, nasty.plot_groups
    for draw in (*methods, nasty.emmeans("a").plot):
        figure = draw()
        assert isinstance(figure, Figure)
        figure.savefig(io.BytesIO(), format="svg")


def test_summary_options(data):
    summary = fit("y ~ x + (1 | item)", data).summary("Score", ["mean", "slope"], ["between"], "Title", alpha=0.1)
    assert all(word in str(summary) for word in ("Score", "between", "Title", "[0.05"))
    assert list(summary.tables[1].index) == ["mean", "slope"]


def test_caterpillars_show_the_effects_and_their_intervals(data):
    found = fit("y ~ x + (1 | item)", data)
    effects = found.ranef().sort_values("estimate")
    (axes,) = found.plot_ranef().axes
    ends = np.array(axes.collections[0].get_segments())[..., 0]
    assert_allclose(ends, effects.estimate.to_numpy()[:, None] + np.outer(effects.sd, [-1.959964, 1.959964]), atol=1e-6)
    assert [label.get_text() for label in axes.get_yticklabels()] == list(effects["level"])
    assert_allclose(found.plot_ranef(add_fixed=True).axes[0].lines[0].get_xdata(), np.sort(found.coef().Intercept))


def test_shrinkage_runs_from_the_separate_regressions_to_the_mixed_model():
    data = smc.datasets.reading_times()
    found, separate = fit("logrt ~ so + (so || subject)", data), smc.lmlist("logrt ~ so | subject", data)
    _, own, mixed = found.plot_shrinkage("subject").axes[0].lines[:3]
    assert_allclose(own.get_xydata(), separate.params)
    assert_allclose(mixed.get_xydata(), found.coef("subject"))
    panels = separate.plot().axes
    assert len(panels) == 42
    assert_allclose(panels[0].lines[2].get_ydata(), separate.params.loc[1] @ np.array([[1, 1], [-1, 1]]))


def test_long_work_shows_progress_in_a_notebook_but_not_in_a_log(data, capsys, monkeypatch):
    found = fit("y ~ x + (1 | item)", data)
    monkeypatch.setattr("sm_crossed.support.display.SECONDS_BEFORE_SHOWING", 0)
    found.parametric_bootstrap(5, seed=0)
    assert capsys.readouterr().err == ""
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    found.parametric_bootstrap(5, seed=0)
    assert "Bootstrap" in capsys.readouterr().err
