"""The standard errors and intervals of predictions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..families.links import LOGIT, Link
from ..support.arrays import Floats
from ..support.display import Displayed
from ..support.errors import CrossedError, IdentifiabilityWarning, warn
from ..support.record import record
from .contrasts import check_alpha, contrasts_of, critical_t
from .prediction import Predictor

# Slopes are central differences over this share of a standard error.
STEP = 1e-4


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


def predict_with_errors(predictor: Predictor, ddf: str, weights: Any) -> Prediction:
    cases = predictor.cases
    if weights is not None and cases.fit.recipe.residual:
        predictor = replace(predictor, weights=cases.conditions(weights).weights)
    contrasts = contrasts_of(cases.fit, ddf)
    fixed = cases.fixed @ contrasts.transform  # rows × p
    degrees = contrasts.orthonormal_degrees(fixed)
    fixed, variance = _net_of_effects(predictor, fixed)
    variance = variance + np.vecdot(fixed @ contrasts.sensitivity.covariance, fixed)
    variance = np.where(np.isnan(predictor.linear), np.nan, variance)
    if predictor.which == "prob":
        return _of_categories(predictor, fixed, variance, degrees)
    if cases.fit.recipe.family and predictor.which == "mean":
        return _through_link(predictor, fixed, variance, degrees)
    mean = predictor.linear
    se = np.sqrt(variance)
    se_obs = None if cases.fit.recipe.family else np.sqrt(variance + _unexplained(predictor, weights))
    return Prediction(mean, se, se_obs, degrees, cases.index, lambda errors: mean + errors * se)


def _net_of_effects(predictor: Predictor, fixed: Floats) -> tuple[Floats, Floats]:
    """How the linear predictor's error moves with β's (rows × p), and the variance that the effects add (rows,)."""
    fit = predictor.cases.fit
    carried = predictor.carried[0] if predictor.carried else None
    if carried is not None:
        fixed = fixed - carried @ (fit.design.fixed @ fit.estimates.transform)
    if not predictor.included:
        return fixed, np.zeros(len(fixed))
    posterior = fit.posterior
    effects = posterior.design_rows(predictor.included, len(fixed))
    if carried is not None:
        effects = (effects - carried @ posterior.pattern.random).tocsr()
    # An error in β is partly made up by the effects, which are estimated from what β leaves.
    return fixed - effects @ posterior.fixed_response, posterior.covariances(effects)


def _unexplained(predictor: Predictor, weights: Any) -> Floats:
    """The variance of a residual, and of each effect that the prediction lacks."""
    cases = predictor.cases
    try:
        total: Any = cases.fit.response_model.normal_variance(cases.conditions(weights))
        if predictor.carried:
            total = total * predictor.carried[1]
        for position in range(len(cases.fit.recipe.parts)):
            total = total + predictor.unknown_variance(position)
    except CrossedError as error:
        if weights is not None:
            raise
        warn(
            f"The intervals for new observations are NaN, since they need more columns. {error}", IdentifiabilityWarning
        )
        return np.full(1, np.nan)
    return total


def _through_link(predictor: Predictor, fixed: Floats, variance: Floats, degrees: Floats) -> Prediction:
    fit = predictor.cases.fit
    mean = predictor.values()
    se, slope = _delta_method(predictor, fixed, variance)
    if fit.recipe.submodels.keys() & {"zero_inflation", "hurdle"}:
        # With the zeros' probability held, the linear predictor alone cannot reach every possible mean.
        return Prediction(mean, se, None, degrees, predictor.cases.index, _bound_on_link(fit.link, mean, se))
    # All of the error is carried to the linear predictor, where it is nearest to normal.
    with np.errstate(divide="ignore", invalid="ignore"):
        linear_se = np.where(slope == 0, np.sqrt(variance), se / abs(slope))
    return Prediction(
        mean, se, None, degrees, predictor.cases.index, lambda errors: predictor.values(shift=errors * linear_se)
    )


def _of_categories(predictor: Predictor, fixed: Floats, variance: Floats, degrees: Floats) -> Prediction:
    """A row for each case and category."""
    chances = predictor.values()  # rows × categories
    rows, count = chances.shape
    se = _delta_method(predictor, fixed, variance)[0].T.ravel()
    cases = predictor.cases
    labels = pd.RangeIndex(rows) if cases.index is None else cases.index
    categories = np.tile(np.asarray(cases.fit.response_model.categories), rows)
    index = pd.DataFrame(index=labels.repeat(count)).set_index(pd.Index(categories, name="category"), append=True).index
    mean = chances.ravel()
    return Prediction(mean, se, None, degrees.repeat(count), index, _bound_on_link(LOGIT, mean, se))


def _bound_on_link(link: Link, mean: Floats, se: Floats) -> Callable[[Floats], Floats]:
    with np.errstate(divide="ignore", invalid="ignore"):
        linear = link(mean)
        linear_se = np.where(np.isinf(linear), 0, se / abs(link.slope(linear)))
    lowest = link.positive_from + np.finfo(float).tiny
    return lambda errors: link.inverse(np.maximum(linear + errors * linear_se, lowest))


def _delta_method(predictor: Predictor, fixed: Floats, variance: Floats) -> tuple[Floats, Floats]:
    """The errors, from the linear predictor's `variance` and the other parameters', and the slopes in that predictor.

    Both are (rows,), or categories × rows.
    """
    fit = predictor.cases.fit
    step = STEP * np.sqrt(variance) + 1e-300
    slope = (predictor.values(shift=step) - predictor.values(shift=-step)).T / (2 * step)

    joint = fit.joint_covariance
    width = fixed.shape[1]
    own = joint[width:, width:]
    slopes = np.zeros((*slope.shape, len(own)))
    for index, error in enumerate(np.sqrt(own.diagonal())):
        if error > 0:
            change = STEP * error * np.eye(len(own))[index]
            up, down = (predictor.values(fit.response_model.shifted(sign * change)) for sign in (1, -1))
            slopes[..., index] = (up - down).T / (2 * change[index])
    own = np.nan_to_num(own)
    mixed = np.vecdot(fixed @ np.nan_to_num(joint[:width, width:]), slopes)
    total = slope**2 * variance + 2 * slope * mixed + np.vecdot(slopes @ own, slopes)
    if predictor.is_average and fit.link.name != "identity":
        # The population's mean depends on the variances too, whose errors go with the coefficients'.
        in_spread = (predictor.values(spread=1 + STEP) - predictor.values(spread=1 - STEP)).T / (2 * STEP)
        in_variance = in_spread / np.maximum(predictor.total_effect_variance, 1e-100)
        coefficients, factors = fit.joint_changes
        for index, change in enumerate(coefficients):
            by_term = [(left[index], right) for left, right in factors]
            through_coefficients = slope * (fixed @ change[:width]) + slopes @ change[width:]
            through_variance = in_variance * predictor.effect_variance_under(by_term)
            total += through_variance * (through_variance + 2 * through_coefficients)
    return np.sqrt(total.clip(0)), slope
