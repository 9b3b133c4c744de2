"""The scikit-learn estimators."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import sm_crossed as smc
from sm_crossed.sklearn import MixedClassifier, MixedRegressor
from tests.kinds import study

DATA = study().dropna()
X = DATA[["arm", "x", "id", "item"]]
FORMULA = "~ arm + x + (1 | id) + (1 | item)"
# These checks' data leave no variance to estimate, or have more columns than rows. The models refuse that.
DEGENERATE = {
    MixedRegressor: {
        "check_estimators_pickle",
        "check_pipeline_consistency",
        "check_regressors_no_decision_function",
        "check_sample_weight_equivalence_on_dense_data",
        "check_sample_weights_not_overwritten",
        "check_sample_weights_shape",
    },
    MixedClassifier: {"check_sample_weight_equivalence_on_dense_data"},
}


@pytest.mark.filterwarnings("ignore::sm_crossed.CrossedWarning", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", DEGENERATE)
@pytest.mark.slow
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator("~ . + x0 + (1 | I(x0 > mean(x0)))"), on_fail=None)
    failed = {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}
    assert set(failed) <= DEGENERATE[estimator]
    assert all(isinstance(error, smc.DataError) for error in failed.values())


def test_a_known_level_has_its_effects_and_a_new_one_none():
    estimator = MixedRegressor("~ . + (1 | id) + (1 | item)").fit(X, DATA.y, sample_weight=DATA.w)
    fit = smc.mixedlm(f"y {FORMULA}", DATA, weights="w").fit()
    assert_allclose(estimator.predict(X), fit.fittedvalues)
    assert_allclose(estimator.predict(pl.from_pandas(X.assign(id="new"))), fit.predict(DATA, random=["item"]))


def test_classes_and_counts_have_their_families_predictions():
    binary = MixedClassifier(FORMULA).fit(X, DATA.answer)
    chances = smc.mixedglm(f"answer {FORMULA}", DATA, "binomial").fit().fittedvalues
    assert_allclose(binary.predict_proba(X)[:, 1], chances)
    assert list(binary.predict(X)) == list(np.where(chances > 0.5, "yes", "no"))
    ordinal = MixedClassifier(FORMULA, family="ordinal").fit(X, DATA.rating)
    chances = smc.mixedglm(f"rating {FORMULA}", DATA, "ordinal").fit().predict(which="prob", random=True)
    assert_allclose(ordinal.predict_proba(X), chances[["best", "fair", "good", "poor"]])
    counts = MixedRegressor(FORMULA, family="poisson", fit_options={"nagq": 1}).fit(X, DATA["count"])
    assert_allclose(counts.predict(X), smc.mixedglm(f"count {FORMULA}", DATA, "poisson").fit(nagq=1).fittedvalues)


def test_pipelines_and_grid_searches_over_groups():
    scaler = make_column_transformer(
        (StandardScaler(), ["x"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(scaler.set_output(transform="pandas"), MixedRegressor(FORMULA))
    folds = {"groups": X.id, "cv": GroupKFold(3)}
    plain = cross_val_predict(MixedRegressor(FORMULA), X, DATA.y, **folds)
    assert_allclose(cross_val_predict(pipeline, X, DATA.y, **folds), plain, rtol=1e-6)
    search = GridSearchCV(pipeline, {"mixedregressor__formula": ["~ 1 + (1 | id)", FORMULA]}, cv=GroupKFold(3))
    assert search.fit(X, DATA.y, groups=X.id).best_params_ == {"mixedregressor__formula": FORMULA}


def test_mistakes_are_refused():
    gaps = X.assign(x=X.x.mask(X.x > 2))
    for call, message in [
        (lambda: MixedRegressor(f"y {FORMULA}").fit(X, DATA.y), "The response is y"),
        (lambda: MixedRegressor(FORMULA).fit(gaps, DATA.y), "missing value"),
        (lambda: MixedRegressor(FORMULA).fit(X, DATA.y).predict(gaps), "missing predictor"),
        (lambda: MixedClassifier(FORMULA).fit(X, DATA.rating), "family='ordinal'"),
    ]:
        with pytest.raises(smc.CrossedError, match=message):
            call()


@pytest.mark.slow
def test_the_package_does_not_import_scikit_learn():
    code = "import sys, sm_crossed; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_dot_includes_a_column_that_is_named_like_an_argument():
    frame = DATA[["x", "id"]].assign(degree=DATA.w)
    estimator = MixedRegressor("~ . + poly(x, degree = 2) + (1 | id)").fit(frame, DATA.y)
    assert "degree" in estimator.fit_.fe_params
