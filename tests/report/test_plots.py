"""What the plots draw, read back from their axes."""

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.data import load
from tests.helpers import fit


@pytest.fixture(scope="module")
def growth():
    return fit("distance ~ Sex * age + (age | Subject)", load("nlme:Orthodont"))


def test_four_factors_take_an_axis_lines_and_a_grid_of_panels(data):
    means = fit("y ~ a * b + arm + time + (1 | item)", data).emmeans(["a", "b"], ["arm", "time"])
    panels = means.plot().axes
    assert len(panels) == 8
    assert panels[3].get_title() == "arm: treated\ntime: t1"
    table = means.table.xs(("yes", "treated", "t1"), level=["b", "arm", "time"])
    assert_allclose(panels[3].lines[1].get_ydata(), table.estimate)
    assert_allclose(np.array(panels[3].collections[1].get_segments())[..., 1], table[["lower", "upper"]])
    (axes,) = means.plot("time", trace=["a", "b", "arm"]).axes
    assert len({str(line.get_color()) for line in axes.lines}) == 12
    with pytest.raises(smc.CrossedError, match="share out"):
        means.plot("a", trace="a")


def test_raw_means_are_on_the_scale_shown(data):
    dots = fit("log(y) ~ b + (1 | item)", data).emmeans("b").back_transform().plot(data="subject").axes[0].lines[0]
    geometric = np.exp(np.log(data.y).groupby([data.b, data.subject]).mean())
    for place, level in enumerate(["no", "yes"]):
        assert_allclose(np.sort(dots.get_ydata()[dots.get_xdata().round() == place]), np.sort(geometric[level]))


def test_one_panel_plots_draw_on_the_users_axes(growth, data):
    figure, panels = pyplot.subplots(5)
    assert growth.emmeans("Sex", "age", {"age": [8, 14]}).plot(ax=panels[0]) is figure
    growth.plot_shrinkage(ax=panels[1])
    growth.plot_correlation(ax=panels[2])
    growth.plot_groups(levels=["F01"], ax=panels[3])
    fit("y ~ (1 | item)", data).plot_ranef(ax=panels[4])
    assert all(axes.lines for axes in panels)
    assert pyplot.get_fignums() == [figure.number]
    with pytest.raises(smc.CrossedError, match="This plot has 2"):
        growth.plot_ranef(ax=panels[0])


def test_own_regressions_are_lmlists_beside_other_fixed_effects(growth):
    data = load("nlme:Orthodont")
    separate = smc.lmlist("distance ~ age | Subject", data).params
    _, own, mixed = growth.plot_shrinkage().axes[0].lines[:3]
    assert_allclose(own.get_xydata(), separate)
    assert_allclose(mixed.get_xydata(), smc.lmlist("v ~ age | Subject", data.assign(v=growth.fittedvalues)).params)
    figure = growth.plot_groups(levels=["M02"])
    assert figure.get_supxlabel().startswith("age")
    line = figure.axes[0].lines[-1]
    assert_allclose(line.get_ydata(), np.polyval(separate.loc["M02"].to_numpy()[::-1], line.get_xdata()))


def test_groups_are_drawn_along_a_random_slope_that_is_a_factor(data):
    assert fit("y ~ x + b + (b | item)", data).plot_groups(levels=["i01"]).get_supxlabel().startswith("b ")


def test_raw_means_are_of_the_rows_and_the_exposure_that_the_means_are_at(data):
    data = data.assign(count=(data.y * data.w).round())
    found = smc.mixedglm("count ~ a + b + offset(log(w)) + (1 | subject)", data, "poisson").fit(nagq=1)
    figure = found.emmeans("a", at={"w": 1, "b": "no"}).back_transform().plot(data="subject")
    sums = data[data.b == "no"].groupby(["a", "subject"])[["count", "w"]].sum()
    assert sorted(figure.axes[0].lines[0].get_ydata()) == pytest.approx(sorted(sums["count"] / sums.w))
