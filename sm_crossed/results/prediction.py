"""The results' predictions."""

from typing import Any, Literal, TypedDict, Unpack, overload

import narwhals as nw
import numpy as np
import pandas as pd

from ..inference.prediction.errors import Prediction, predict_with_errors
from ..inference.prediction.given import predictor_given
from ..inference.prediction.values import Cases, Random, cases_of, predictor_for
from ..support import CrossedError, collected_notes, issue
from ..support.choices import NewLevels, Which
from .base import ResultsBase


class PredictOptions(TypedDict, total=False):
    random: Random
    new_levels: NewLevels | None
    offset: Any
    weights: Any
    given: Any


class PredictionMethods(ResultsBase):
    @overload
    def predict(
        self, exog: Any = None, *, which: Literal["prob"], **options: Unpack[PredictOptions]
    ) -> pd.DataFrame: ...

    @overload
    def predict(
        self, exog: Any = None, transform: bool = True, *, which: Which = "mean", **options: Unpack[PredictOptions]
    ) -> pd.Series: ...

    def predict(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        which: Which = "mean",
        random: Random = None,
        new_levels: NewLevels | None = None,
        offset: Any = None,
        weights: Any = None,
        given: Any = None,
    ) -> Any:
        """Predict the response. By default, as in statsmodels, the random effects are zero.

        Parameters
        ----------
        exog : table, optional
            The rows, by default the fitted ones. A row with a missing predictor is NaN.
        transform : bool
            False takes `exog` as a matrix of the fitted columns.
        which : {"mean", "linear", "prob", "zero"}
            The response's mean, the linear predictor, the probability of each ordinal category, or that of a zero.
        random : bool, list or "average", optional
            True adds all the random effects, and a list those of some factors. "average" gives the mean over their
            distribution: the population's mean, which in a generalised model is not the mean at zero effects.
        new_levels : {"raise", "zero"}, optional
            What to do with an unseen level or a missing id. Giving it implies ``random=True``.
        offset : str or vector, optional
            The new rows' offset, if the model was given one as an argument.
        weights : str or vector, optional
            The new rows' weights, where `given` or correlated residuals need them. By default, the fit's own column.
        given : table, optional
            Rows of new levels, with their responses. Those levels' effects are predicted from them, with no refit.
            With `residual=`, they may also be further visits of an id that the fit has seen.

        Returns
        -------
        Series, or a DataFrame for "prob"

        Examples
        --------
        >>> fit.predict(new, new_levels="zero")
        >>> fit.predict(later_visits, given=first_visits)
        """
        if given is None:
            predictor = predictor_for(self._cases(exog, transform, offset, weights), random, new_levels, which)
        else:
            with collected_notes() as notes:  # The tables are read apart and together, and one warning will do.
                predictor = predictor_given(self._fit, exog, given, random, new_levels, which, offset, weights)
            issue(dict.fromkeys(notes))
        values = predictor.values()
        index = predictor.cases.index
        if which == "prob":
            return pd.DataFrame(values, index, self._fit.response_model.categories)
        is_unlabelled = index is None or (exog is None and self.model._origin == "arrays")
        return values if is_unlabelled else pd.Series(values, index)

    def with_predictions(
        self, data: Any, name: str = "predicted", *, which: Which = "mean", **options: Unpack[PredictOptions]
    ) -> Any:
        """A copy of a pandas, polars or Arrow table, in its own library, with a column of predictions.

        Parameters
        ----------
        data : table
        name : str
            That of the new column. With "prob", each category has a column, such as "predicted_good".
        which, **options
            As in `predict`.

        Examples
        --------
        >>> fit.with_predictions(polars_frame, random=True)
        """
        frame = nw.from_native(data, eager_only=True, pass_through=True)
        if not isinstance(frame, nw.DataFrame):
            raise CrossedError(
                f"This takes a pandas, polars or Arrow table, not a {type(data).__name__}. Use predict()."
            )
        found = self.predict(data, which=which, **options)
        columns = dict(found.add_prefix(f"{name}_").items()) if which == "prob" else {name: found}
        if taken := [label for label in columns if label in frame.columns]:
            raise CrossedError(f"The table has a column {taken[0]!r} already. Choose another with name=.")
        backend = frame.implementation
        added = (nw.new_series(label, np.asarray(values), backend=backend) for label, values in columns.items())
        return frame.with_columns(*added).to_native()

    def get_prediction(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        which: Which = "mean",
        random: Random = None,
        new_levels: NewLevels | None = None,
        offset: Any = None,
        weights: Any = None,
    ) -> Prediction:
        """`predict` with standard errors and intervals, through `.summary_frame()`.

        Parameters
        ----------
        exog, transform, which, random, new_levels, offset
            As in `predict`. With random effects, their errors count too, which needs the fit's rows.
        weights : str or vector, optional
            The interval for an observation adds the residual variance over these, and the variance of each effect
            that is left out. By default, the fit's own column of weights.

        Examples
        --------
        >>> fit.get_prediction(new, random=True).summary_frame()
        """
        predictor = predictor_for(self._cases(exog, transform, offset, weights), random, new_levels, which)
        return predict_with_errors(predictor, self.ddf)

    def _cases(self, exog: Any, transform: bool, offset: Any, weights: Any) -> Cases:
        return cases_of(self._fit, exog, transform and self.model._origin == "formula", offset, weights)
