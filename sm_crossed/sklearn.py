"""Mixed models as scikit-learn's estimators. Only this module needs scikit-learn."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from .design.tables.table import as_series, read_table
from .formula import quote
from .model.generalised import CrossedGLM
from .model.linear import CrossedLM
from .support import DataError, Floats, FormulaError

__all__ = ["MixedClassifier", "MixedRegressor"]
RESPONSE = "_y"


def _without_dot(formula: str, columns: pd.Index) -> str:
    """A dot stands for every column that the formula does not name, such as those that a pipeline makes."""
    named = re.sub(r"(?<=[,(])\s*\w+\s*=(?!=)", "", formula)  # The k of s(x, k = 5) is no column.
    others = [quote(name) for name in columns if not re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.(])", named)]
    return re.sub(r"(?<=[\s~+*:(])\.(?![\w.])", lambda _: f"({' + '.join(others) or 1})", formula)


@dataclass(eq=False, repr=False)
class _MixedEstimator(BaseEstimator):
    formula: str = "~ ."
    _: KW_ONLY
    family: Any = None
    model_options: Mapping[str, Any] | None = None
    fit_options: Mapping[str, Any] | None = None

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """A frame keeps its columns' types. Those of an array are numbers, with scikit-learn's names x0, x1, ..."""
        is_named = hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)
        if is_named:
            X = read_table(X).to_frame().reset_index(drop=True)
        else:
            X = check_array(X, ensure_min_samples=2 if reset else 1, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        if is_named:
            return X
        return pd.DataFrame(X, columns=getattr(self, "feature_names_in_", [f"x{n}" for n in range(X.shape[1])]))

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        if not isinstance(self.formula, str) or not self.formula.lstrip().startswith("~"):
            raise FormulaError(f"The response is y, so the formula is like '~ x + (1 | g)', not {self.formula!r}.")
        frame = self._frame(X, reset=True)
        check_consistent_length(frame, y, sample_weight)
        # The names in a formula must not depend on who calls fit, which may be a worker of a grid search.
        options = {"eval_env": {}, "missing": "raise", **(self.model_options or {})}
        if sample_weight is not None:
            if "weights" in options:
                raise DataError("Give either sample_weight, or weights in model_options.")
            options["weights"] = np.asarray(sample_weight)
        formula = f"{RESPONSE} {_without_dot(self.formula, frame.columns)}"
        data = frame.assign(**{RESPONSE: y})
        if self.family is None:
            self.fit_: Any = CrossedLM.from_formula(formula, data, **options).fit(**self.fit_options or {})
        else:
            self.fit_ = CrossedGLM.from_formula(formula, data, self.family, **options).fit(**self.fit_options or {})
        return self

    def _predict(self, X: Any, which: str = "mean") -> Any:
        check_is_fitted(self, "fit_")
        frame = self._frame(X, reset=False)
        predictions = self.fit_.predict(frame, which=which, new_levels="zero")
        if gaps := np.count_nonzero(np.isnan(predictions.to_numpy().reshape(len(frame), -1)[:, 0])):
            raise DataError(f"{gaps:,} rows of X have a missing predictor (NaN), or are in a cell with no fitted row.")
        return predictions


class MixedRegressor(RegressorMixin, _MixedEstimator):
    """A mixed model for a numeric y. In predictions a known level has its effects, and a new one has none.

    Parameters
    ----------
    formula : str
        The right side, such as ``"~ x + (1 | g)"``, in the names of X's columns. A dot stands for all the columns
        that it does not name.
    family : str, optional
        One of `smc.mixedglm`'s, such as "poisson". By default the model is linear.
    model_options, fit_options : dict, optional
        Further arguments of the model, such as ``{"residual": "ar1(t | g)"}``, and of its `fit`.

    Attributes
    ----------
    fit_ : results
        The fitted model, with its `summary()` and all else.

    Examples
    --------
    >>> cross_val_score(MixedRegressor("~ x + (1 | g)"), X, y, groups=X.g, cv=GroupKFold(5))
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Rows of X and y are matched by position. `sample_weight` is the model's `weights`."""
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, input_name="y")
        return self._fit(X, y, sample_weight)

    def predict(self, X: Any) -> Floats:
        """The mean of y for each row."""
        return self._predict(X).to_numpy(copy=True)


@dataclass(eq=False, repr=False)
class MixedClassifier(ClassifierMixin, _MixedEstimator):
    """A mixed model for two classes, or for ordered ones. A known level has its effects, and a new one has none.

    Parameters
    ----------
    formula, model_options, fit_options
        As for `MixedRegressor`.
    family : {"binomial", "ordinal"}
        "ordinal" takes any number of classes, as numbers or as an ordered Categorical.

    Attributes
    ----------
    fit_ : results
        The fitted model. A binomial one is for the second of `classes_`.
    classes_ : array
        The sorted labels, which the columns of `predict_proba` follow.

    Examples
    --------
    >>> MixedClassifier("~ x + (1 | g)").fit(X, y).predict_proba(new)
    """

    family: str = field(default="binomial", kw_only=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.family == "ordinal"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Rows of X and y are matched by position. `sample_weight` is the model's `weights`."""
        if self.family not in ("binomial", "ordinal"):
            raise DataError(f"family must be 'binomial' or 'ordinal', not {self.family!r}. Use MixedRegressor.")
        labels = check_array(column_or_1d(y, warn=True), dtype=None, ensure_2d=False, input_name="y")
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        check_consistent_length(labels, sample_weight)
        weights = None if sample_weight is None else np.asarray(sample_weight, float)
        if np.count_nonzero(np.bincount(codes, weights)) == 1:
            raise DataError("y has one class in the rows that have any weight, so there is nothing to explain.")
        if self.family == "ordinal":  # Only y itself knows the order of its labels.
            return self._fit(X, as_series(y).array, sample_weight)
        if len(self.classes_) > 2:
            raise DataError("Only binary classification is supported. For ordered classes, use family='ordinal'.")
        return self._fit(X, codes == 1, sample_weight)

    def predict_proba(self, X: Any) -> Floats:
        """The probability (rows × classes) of each of `classes_`."""
        if self.family == "ordinal":
            return self._predict(X, "prob").reindex(columns=self.classes_, fill_value=0.0).to_numpy(copy=True)
        second = self._predict(X).to_numpy()
        return np.column_stack([1 - second, second])

    def predict(self, X: Any) -> Any:
        """The most probable class of each row."""
        most_probable = self.predict_proba(X).argmax(axis=1)
        return self.classes_[most_probable]
