"""The standard errors and intervals of predictions."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...design import MEAN
from ...families.links import LOGIT, Link
from ...fit.uncertainty import Uncertainty
from ...support import CrossedError, Displayed, Floats, IdentifiabilityWarning, Indices, record, warn
from ..coefficients import check_alpha, critical_t
from .values import Predictions

# Slopes are central differences over this share of a standard error.
STEP = 1e-4
# And curvatures in a logit or a log over this much.
WIDE_STEP = 1e-2


@record
class Prediction(Displayed):
    """Predicted means with their standard errors. `se_obs` is for a new observation of a normal response.

    `bound` gives the mean so many standard errors away, on the link's scale, so that it stays a possible mean.
    """

    predicted_mean: Floats
    se_mean: Floats
    se_obs: Floats | None
    df: Floats
    row_labels: pd.Index | None
    bound: Callable[[Floats], Floats]

    @property
    def var_pred_mean(self) -> Floats:
        return self.se_mean**2

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> Floats:
        """Lower and upper ends (rows × 2).

        Parameters
        ----------
        obs : bool
            For a new observation, not for the mean.
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> fit.get_prediction(new).conf_int(obs=True)
        """
        check_alpha(alpha)
        critical = critical_t(self.df, alpha)
        if not obs:
            return np.sort(np.column_stack([self.bound(-critical), self.bound(critical)]))
        if self.se_obs is None:
            raise CrossedError("Intervals for an observation are for normal responses. Take quantiles of simulate().")
        half = critical * self.se_obs
        return np.column_stack([self.predicted_mean - half, self.predicted_mean + half])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """`mean, mean_se, mean_ci_lower, mean_ci_upper`, and for a normal response `obs_ci_lower, obs_ci_upper`.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> fit.get_prediction(new).summary_frame()
        """
        columns = {"mean": self.predicted_mean, "mean_se": self.se_mean}
        columns["mean_ci_lower"], columns["mean_ci_upper"] = self.conf_int(alpha=alpha).T
        if self.se_obs is not None:
            columns["obs_ci_lower"], columns["obs_ci_upper"] = self.conf_int(True, alpha).T
        return pd.DataFrame(columns, self.row_labels)

    def sections(self) -> list[str | pd.DataFrame]:
        return [self.summary_frame()]


def predict_with_errors(predictor: Predictions, ddf: str) -> Prediction:
    cases = predictor.cases
    linear = _linear_errors(predictor, cases.fit.uncertainty(ddf))
    degrees = linear.uncertainty.degrees(linear.gradients)
    is_normal = cases.fit.response_model.is_normal
    if predictor.which in ("prob", "zero") or (predictor.which == "mean" and not is_normal):
        return _through_link(predictor, linear, degrees)
    mean = predictor.linear
    se = np.where(linear.uncertainty.has_error(linear.gradients), np.sqrt(linear.variance), np.nan)
    se_obs = np.sqrt(se**2 + _unexplained(predictor)) if is_normal else None
    return Prediction(mean, se, se_obs, degrees, cases.index, lambda errors: mean + errors * se)


@record
class LinearErrors:
    """The errors in some rows' linear predictors.

    `gradients` (rows × k) are those of the fixed part. `net` is what is left of them once the predicted effects and
    residuals have made up for an error in β. The effects add the variance `of_effects` (rows,), given β.
    """

    uncertainty: Uncertainty
    gradients: Floats
    net: Floats
    of_effects: Floats

    @property
    def variance(self) -> Floats:
        return self.uncertainty.variances(self.net) + self.of_effects


def _linear_errors(predictor: Predictions, uncertainty: Uncertainty) -> LinearErrors:
    fit = predictor.cases.fit
    gradients = uncertainty.gradients(predictor.cases.fixed)
    net = gradients.copy()
    in_fixed = uncertainty.in_fixed(net)  # A view.
    if predictor.carried:
        in_fixed -= predictor.carried[0] @ (fit.design.fixed @ fit.estimates.transform)
    response, variances = _effect_errors(predictor, {MEAN: np.ones(len(net))}, net.shape[1])
    return LinearErrors(uncertainty, gradients, net - response, np.where(np.isnan(predictor.linear), np.nan, variances))


def scaled_effects(predictor: Predictions, slopes: Mapping[str, Floats]) -> dict[int, tuple[Indices, Floats]]:
    """The included terms, with their columns times a function's `slopes` (rows,) in their own predictors."""
    terms = predictor.cases.fit.recipe.random_terms
    return {
        position: (codes, columns * slopes.get(terms[position].predictor, np.zeros(1))[:, None])
        for position, (codes, columns) in predictor.included.items()
    }


def _effect_errors(predictor: Predictions, slopes: Mapping[str, Floats], width: int) -> tuple[Any, Any]:
    """How far the effects lower that function as each coefficient rises (rows × k), and the variance they add."""
    fit = predictor.cases.fit
    terms = scaled_effects(predictor, slopes)
    if not terms:
        return 0.0, 0.0
    if terms.keys() <= fit.recipe.mean_smooths.keys() and not predictor.carried:
        # The population's curve needs none of the fitted rows. Other predictors' smooths, if left out, come last.
        columns = np.hstack([columns for _, columns in terms.values()])
        columns = np.pad(columns, ((0, 0), (0, len(fit.smoothing.modes) - columns.shape[1])))
        return columns @ fit.smoothing.response, np.vecdot(columns @ fit.smoothing.covariance, columns)
    posterior = fit.posterior
    effects = posterior.design_rows(terms, len(predictor.linear))
    if predictor.carried:
        effects = (effects - predictor.carried[0] @ posterior.pattern.random).tocsr()
    variances = posterior.covariances(effects) + predictor.innovations * slopes[MEAN] ** 2
    return posterior.response(effects, width), variances


def _unexplained(predictor: Predictions) -> Floats:
    """The variance of a residual, and of each effect that the prediction lacks."""
    cases = predictor.cases
    try:
        total: Any = cases.fit.response_model.normal_variance(cases.weighted_conditions())
        if predictor.carried:
            total = total * predictor.carried[1]
        for position in cases.fit.recipe.noise_terms:
            total = total + predictor.unknown_variance(position)
    except CrossedError as error:
        warn(
            f"The intervals for new observations are NaN, since they need more columns. {error}", IdentifiabilityWarning
        )
        return np.full(1, np.nan)
    return total


def _through_link(predictor: Predictions, linear: LinearErrors, degrees: Floats) -> Prediction:
    """With "prob", it has a row for each case and category."""
    fit, index = predictor.cases.fit, predictor.cases.index
    mean = predictor.values()
    se, slope = _delta_method(predictor, linear)
    if predictor.which == "prob":
        rows, count = mean.shape
        labels = (pd.RangeIndex(rows) if index is None else index).repeat(count)
        categories = pd.Index(np.tile(np.asarray(fit.response_model.categories), rows), name="category")
        index = pd.DataFrame(index=labels).set_index(categories, append=True).index
        mean, se, degrees = mean.ravel(), se.T.ravel(), degrees.repeat(count)
    if predictor.which != "mean":
        return Prediction(mean, se, None, degrees, index, _bound_on_link(LOGIT, mean, se))
    if fit.recipe.submodels.keys() & {"zero_inflation", "hurdle"}:
        # With the zeros' probability held, the linear predictor alone cannot reach every possible mean.
        return Prediction(mean, se, None, degrees, index, _bound_on_link(fit.link, mean, se))
    # All of the error is carried to the linear predictor, where it is nearest to normal.
    with np.errstate(divide="ignore", invalid="ignore"):
        linear_se = np.where(slope == 0, np.sqrt(linear.variance) + se, se / abs(slope))
    return Prediction(mean, se, None, degrees, index, lambda errors: predictor.values(shift=errors * linear_se))


def _bound_on_link(link: Link, mean: Floats, se: Floats) -> Callable[[Floats], Floats]:
    with np.errstate(divide="ignore", invalid="ignore"):
        linear = link(mean)
        linear_se = np.where(np.isinf(linear), 0 * se, se / abs(link.slope(linear)))
    lowest = link.positive_from + np.finfo(float).tiny
    return lambda errors: link.inverse(np.maximum(linear + errors * linear_se, lowest))


def _delta_method(predictor: Predictions, linear: LinearErrors) -> tuple[Floats, Floats]:
    """The predictions' errors, and their slopes in the linear predictor. Both are (rows,), or categories × rows."""
    fit = predictor.cases.fit
    uncertainty = linear.uncertainty
    step = STEP * np.sqrt(np.where(linear.variance > 0, linear.variance, 1))
    slope = (predictor.values(shift=step) - predictor.values(shift=-step)).T / (2 * step)
    in_others = slopes_in_others(predictor, uncertainty, slope.shape)
    net = slope[..., None] * linear.net + in_others  # (categories ×) rows × k
    gradients = slope[..., None] * linear.gradients + in_others
    of_effects = slope**2 * linear.of_effects
    if fit.recipe.random_predictors:  # The errors of all the predictors' effects go together.
        slopes = {MEAN: slope} | {name: slope_in_part(predictor, name) for name in fit.recipe.random_predictors}
        for category in np.ndindex(slope.shape[:-1]):
            own = {name: values[category] for name, values in slopes.items()}
            response, of_effects[category] = _effect_errors(predictor, own, net.shape[-1])
            net[category] = gradients[category] - response
    total = np.vecdot(net @ uncertainty.covariance, net) + of_effects
    if predictor.is_average and fit.recipe.noise_terms:
        # The population's mean depends on the variances too, whose errors go with the coefficients'.
        through = through_variances(predictor, predictor.expansion()[2])
        for change, through_variance in zip(fit.variance_errors.coefficients, through, strict=True):
            total += through_variance * (through_variance + 2 * net @ change)
    has_error = uncertainty.has_error(gradients)
    if uncertainty.flat:  # A mean that has run to the end of its range no longer shows a slope.
        has_error &= gradients.any(axis=-1)
    return np.where(has_error, np.sqrt(total.clip(0)), np.nan), slope


def through_variances(predictor: Predictions, in_variance: Floats) -> Iterator[Floats]:
    """How the population's means change along each of the variances' errors. `in_variance` is from `expansion`."""
    slopes = {MEAN: in_variance}
    for part in predictor.averaged_parts:  # A mean's slope in a normal's variance is half its curvature in the centre.
        down, here, up = (_moved(predictor, part, step) for step in (-WIDE_STEP, 0, WIDE_STEP))
        slopes[part] = (up - 2 * here + down) / (2 * WIDE_STEP**2)
    errors = predictor.cases.fit.variance_errors
    for index in range(len(errors.coefficients)):
        change = [(left[index], right) for left, right in errors.factors]
        yield np.sum([slope * predictor.effect_variance_under(change, part) for part, slope in slopes.items()], axis=0)


def _moved(predictor: Predictions, part: str, step: float) -> Floats:
    return predictor.values(conditions=predictor.conditions.with_offsets({part: step})).T


def slope_in_part(predictor: Predictions, part: str) -> Floats:
    """That of the predictions in another predictor: (rows,), or categories × rows."""
    return (_moved(predictor, part, STEP) - _moved(predictor, part, -STEP)) / (2 * STEP)


def slopes_in_others(predictor: Predictions, uncertainty: Uncertainty, shape: tuple[int, ...]) -> Floats:
    """The predictions' slopes (*shape × k) in the coefficients that follow β, with zeros in β's places."""
    model = predictor.cases.fit.response_model
    width = predictor.cases.fixed.shape[1]
    flat = uncertainty.flat
    sizes = np.linalg.norm(flat.axes, axis=1) if flat else np.sqrt(uncertainty.covariance.diagonal())
    slopes = np.zeros((*shape, len(sizes)))
    parts = np.array([parameter.part for parameter in predictor.cases.fit.other_coefficients])
    is_left = np.ones(len(parts), dtype=bool)
    # One step in a predictor's offset serves all of its coefficients.
    for part, (columns, _) in predictor.conditions.submodels.items():
        if part == "nominal":  # It has coefficients for each threshold.
            continue
        places = np.flatnonzero(parts == part)[: columns.shape[1]]
        slopes[..., width + places] = slope_in_part(predictor, part)[..., None] * columns
        is_left[places] = False
    for place in width + np.flatnonzero(is_left):
        change = STEP * sizes[place] * (np.arange(width, len(sizes)) == place)
        up, down = (predictor.values(model.shifted(sign * change)) for sign in (1, -1))
        slopes[..., place] = (up - down).T / (2 * STEP * sizes[place])
    return slopes
