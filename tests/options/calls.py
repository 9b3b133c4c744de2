"""A call of every public member of the results, and a way to compare what two fits return.

A new member is a line of `CALLS`. A test fails until it has one.
"""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import sm_crossed as smc
from tests.options.cases import SLOPE, SMOOTH

REFUSALS = (smc.CrossedError, NotImplementedError)


def always(case):
    return True


def never(case):
    return False


class Call(NamedTuple):
    """`run` takes a fit and its case. It must answer where it `works`, and may refuse elsewhere.

    Its `traits` are words among these. "rows": it needs the fit's rows. "table": it depends on how the table lays the
    observations out in rows. "slow": each case makes only one such call. "draws": it fits simulated responses.
    """

    run: Callable
    traits: str = ""
    works: Callable = always


def members(names, traits="", works=always):
    return {name: Call(lambda fit, case, name=name: getattr(fit, name), traits, works) for name in names.split()}


def methods(names, *arguments, traits="", works=always):
    return {
        name: Call(lambda fit, case, name=name: getattr(fit, name)(*arguments), traits, works) for name in names.split()
    }


def is_linear(case):
    return not case.family


def is_plain(case):
    return not case.has("family", "residual", "dispersion", "variances")


def has_plain_groups(case):
    return is_plain(case) and has_effects(case) and "mm(" not in case.random


def trusts_likelihood(case):
    return not case.has("cr2")


def has_effects(case):
    return bool(case.random)


def has_smooth(case):
    return SMOOTH in case.random + case.arguments.get("dispersion", "")


def is_additive(case):
    """Whether its covariance is linear in its parameters."""
    return not case.random.startswith(("rr(", "ou(", "ar1("))


def has_levels(case):
    return has_effects(case) or case.has("residual")


def has_subject_effects(case):
    return "| id" in case.random


def has_grid(case):
    return is_linear(case) or "mm(" not in case.random


def group_of(case):
    if case.random.startswith("ou("):
        return "id:wave"
    return "id" if has_subject_effects(case) else "item"


def factor_of(case):
    return "id" if case.has("residual") or has_subject_effects(case) else group_of(case)


def means(fit, case):
    found = fit.emmeans("dose", by="arm", weights="proportional")
    return [found.table, found.pairs(), found.joint_tests(), found.contrast("poly")]


def is_observed(case):
    return not case.is_censored


def can_impute(case):
    return is_observed(case) and not case.has("separation", "counts", "count_vector")


def imputed(fit, case):
    """The pooled coefficients, after some responses are taken out and drawn again."""
    gapped = fit.update(data=case.data.assign(y=case.data.y.mask(case.data.index.isin(case.rows.index[5::17]))))
    return smc.pool([gapped.update(data=table) for table in gapped.impute(2, 1)]).coef_table()


def predictions(fit, case, **arguments):
    rows = case.new_rows
    return fit.get_prediction(rows, **case.values_for(rows), **arguments).summary_frame()


# Those with a check of their own, since they change the fit or make another.
CHECKED_APART = {"save", "load", "remove_data", "update", "model"}
# What follows a colon only tells several calls of one member apart.
CALLS = {
    **members("params bse tvalues pvalues fe_params bse_fe bse_re cov_re vcomp scale llf llf_error aic bic converged"),
    **members("cov_params_default normalized_cov_params df_resid_inference ddf use_t cov_type reml method hist"),
    **members("k_fe"),
    **members("k_constant", "rows"),
    **members("k_re k_re2 k_vc cov_pen freepat use_sqrt cov_re_unscaled", works=is_linear),
    **members("nagq", works=attrgetter("family")),
    **members("nobs df_resid", "table"),
    **members("random_effects random_effects_cov", "rows", has_effects),
    **members("fittedvalues resid resid_pearson", "rows table"),
    **members("resid_deviance", "rows table", is_linear),
    **members("hessv", "rows", lambda case: is_plain(case) and not has_smooth(case) and is_additive(case)),
    **methods("smooth_table", traits="table", works=has_smooth),
    **methods("plot_smooths", traits="rows table slow", works=has_smooth),
    **members("bsejac bsejhj covjac covjhj df_modelwc", "rows", never),
    **methods("bootstrap score_obsv", works=never),
    **methods("initialize", None, None, works=never),
    **methods("conf_int cov_params coef_table varcorr is_singular"),
    **methods("ranef", traits="rows", works=has_effects),
    **methods("r2_nakagawa icc", traits="rows", works=lambda case: case.random and not case.has("separation")),
    **methods(
        "r2_snijders_bosker",
        traits="rows slow",
        works=has_plain_groups,
    ),
    **methods("drop1", traits="rows slow", works=trusts_likelihood),
    **methods("ranova", traits="rows slow", works=has_effects),
    **methods("overdispersion", traits="rows slow", works=lambda case: case.family and is_observed(case)),
    **methods("nominal_test", traits="rows slow", works=lambda case: case.kind == "ordinal" and not case.has("cr2")),
    **methods("resid_quantile", 1, traits="rows table"),
    **methods("simulate", 2, 1, traits="rows table"),
    **methods("heterogeneity", traits="rows", works=lambda case: case.has("variances")),
    **methods("plot_forest", traits="rows slow", works=lambda case: case.has("variances")),
    **methods("plot_diagnostics", traits="rows table slow"),
    **methods("plot_ranef", traits="rows slow", works=has_effects),
    **methods("plot_correlation", "id", traits="rows slow", works=lambda case: case.random == SLOPE),
    **methods(
        "plot_shrinkage", "id", traits="rows slow", works=lambda case: is_linear(case) and group_of(case) == "id"
    ),
    "plot_groups": Call(
        lambda fit, case: fit.plot_groups(factor_of(case), "x", levels=case.rows[factor_of(case)][:1]),
        "rows table slow",
        lambda case: has_levels(case) and case.family != "ordinal",
    ),
    "params_object": Call(lambda fit, case: fit.params_object.fe_params, works=is_linear),
    "get_nlfun": Call(lambda fit, case: fit.get_nlfun(np.exp), works=never),
    "summary": Call(lambda fit, case: fit.summary().as_text(), "table"),
    "summary: smc.table": Call(lambda fit, case: smc.table(fit).frame.drop("Observations"), "rows"),
    "t_test": Call(lambda fit, case: attrgetter("effect", "sd", "pvalue")(fit.t_test("x = 0.1"))),
    "f_test": Call(lambda fit, case: fit.f_test(np.eye(fit.k_fe)[1:3]).pvalue),
    "wald_test": Call(lambda fit, case: fit.wald_test(np.eye(fit.k_fe)[1:3], use_f=False).pvalue),
    "wald_test_terms": Call(lambda fit, case: fit.wald_test_terms().table),
    "t_test_pairwise": Call(
        lambda fit, case: fit.t_test_pairwise("dose").result_frame, works=lambda case: not case.has("empty")
    ),
    "anova": Call(lambda fit, case: [fit.anova(kind) for kind in (1, 2, 3)], "rows"),
    "anova: lrt": Call(lambda fit, case: fit.anova(test="lrt"), "rows slow", trusts_likelihood),
    "emmeans": Call(means, "rows"),
    "emtrends": Call(lambda fit, case: fit.emtrends("x", "arm").table, "rows"),
    "emmeans: average": Call(lambda fit, case: fit.emmeans("arm", random="average").table, "rows", has_grid),
    "emmeans: tests": Call(lambda fit, case: fit.emmeans("dose").test(within=1), "rows"),
    "emmeans: sizes": Call(lambda fit, case: fit.emmeans("dose").effect_size(), "rows", is_linear),
    "average": Call(lambda fit, case: [fit.average("dose", "arm").table, fit.average("dose").pairs()], "rows"),
    "average_slopes": Call(lambda fit, case: fit.average_slopes("x").table, "rows"),
    "reliability": Call(
        lambda fit, case: fit.reliability(group_of(case)), "rows", lambda case: case.random and "ou(" not in case.random
    ),
    "plot_acf": Call(lambda fit, case: fit.plot_acf(factor_of(case)), "rows table slow", has_levels),
    "with_predictions": Call(
        lambda fit, case: fit.with_predictions(case.new_rows, **case.values_for(case.new_rows)).predicted
    ),
    "coef": Call(lambda fit, case: fit.coef(group_of(case)), works=has_effects),
    "ranef_cov": Call(lambda fit, case: fit.ranef_cov(group_of(case)), "rows", has_effects),
    "residual_cov": Call(lambda fit, case: fit.residual_cov("s01"), "rows", lambda case: case.has("residual")),
    "singularity": Call(lambda fit, case: fit.singularity().terms, works=has_effects),
    "simplify": Call(lambda fit, case: fit.simplify().fit.llf, "rows slow", has_effects),
    "predict": Call(lambda fit, case: fit.predict(case.new_rows, **case.values_for(case.new_rows))),
    "predict: effects": Call(
        lambda fit, case: fit.predict(case.new_rows, random=True, **case.values_for(case.new_rows)), "rows"
    ),
    "get_prediction": Call(predictions),
    "get_prediction: effects": Call(lambda fit, case: predictions(fit, case, random=True), "rows"),
    "get_prediction: average": Call(lambda fit, case: predictions(fit, case, random="average"), "rows"),
    "confint: wald": Call(lambda fit, case: fit.confint("wald")),
    "confint": Call(lambda fit, case: fit.confint(parameters=[fit.confint("wald").index[0], "x"]), "rows slow"),
    "profile_re": Call(
        lambda fit, case: fit.profile_re(0, "re", 1, 1e-3, 1, 1e-3),
        "rows slow",
        lambda case: is_plain(case) and case.random and "item" not in case.random,
    ),
    "parametric_bootstrap": Call(
        lambda fit, case: fit.parametric_bootstrap(2, seed=1).draws, "rows slow draws", is_observed
    ),
    "impute": Call(imputed, "rows slow draws table", can_impute),
    "power": Call(lambda fit, case: fit.power("x", 3, effect=0.1, alpha=0.3, seed=1), "rows slow draws", is_observed),
    "influence": Call(lambda fit, case: fit.influence(factor_of(case)), "rows slow", has_levels),
    "influence: rows": Call(lambda fit, case: fit.influence(False), "rows table", is_plain),
}


def names_of(*, having=(), lacking=()):
    return [
        name
        for name, call in CALLS.items()
        if set(having) <= set(call.traits.split()) and not set(lacking) & set(call.traits.split())
    ]


def answer(name, fit, case):
    """What a call returns, or the class of a refusal where one is allowed."""
    call = CALLS[name]
    try:
        return call.run(fit, case)
    except (*REFUSALS, AttributeError) as error:
        is_absent = not hasattr(type(fit._results), name.partition(":")[0])
        if call.works(case) or not (is_absent or isinstance(error, REFUSALS)):
            raise
        return type(error).__name__


def assert_same(first, second, tolerance, name=""):
    """Equal labels and words, and numbers within a tolerance that is both relative and absolute."""
    if isinstance(first, Figure):
        first, second = ([axes.dataLim.get_points() for axes in figure.axes] for figure in (first, second))
    if isinstance(first, pd.DataFrame | pd.Series):
        assert list(first.index) == list(second.index), name
    if isinstance(first, pd.DataFrame | dict):
        assert list(first) == list(second), name
        for key in first:
            assert_same(first[key], second[key], tolerance, f"{name}, {key}")
    elif isinstance(first, list | tuple):
        for one, other in zip(first, second, strict=True):
            assert_same(one, other, tolerance, name)
    elif np.asarray(first).dtype.kind in "fiu":
        assert_allclose(first, second, rtol=tolerance, atol=tolerance, err_msg=name)
    else:
        # A text's decimals are left out, since the least difference can change how one is rounded and padded.
        texts = [re.sub(r"-?\d+\.\d+|\s", "", str(np.asarray(value).tolist())) for value in (first, second)]
        assert texts[0] == texts[1], name
