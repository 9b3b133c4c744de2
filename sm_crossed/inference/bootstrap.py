"""The parametric bootstrap."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..fit.fitted import Fit, fit_at_covariance
from ..objectives.gaussian.likelihood import Likelihood
from ..support.arrays import Floats
from ..support.display import Displayed
from ..support.errors import CrossedError
from ..support.progress import progress
from ..support.record import record
from .contrasts import check_alpha
from .parameters import covariance_parameters, parameter_values
from .refitting import in_parallel, report_failures
from .simulation import Population, Seeds, population_of, simulate


@record
class Bootstrap(Displayed):
    """`draws` has a row for each replicate that converged, and `failed` counts the others."""

    draws: pd.DataFrame
    estimate: pd.Series
    failed: int

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Percentile intervals. A correlation's uses the replicates in which it is defined."""
        check_alpha(alpha)
        return self.draws.quantile([alpha / 2, 1 - alpha / 2]).T.set_axis(["lower", "upper"], axis=1)

    def sections(self) -> list[str | pd.DataFrame]:
        table = pd.DataFrame({"estimate": self.estimate, "se": self.draws.std()}).join(self.conf_int())
        return [f"Parametric bootstrap: {len(self.draws):,} replicates, {self.failed:,} failed; 95% intervals", table]


def bootstrap(fit: Fit, seeds: Seeds, n_jobs: int | None, statistic: Callable[[Fit], Any] | None) -> Bootstrap:
    at, work = fit.likelihood, partial(_refits, population_of(fit), fit.estimates.reml)
    rows = in_parallel(work, seeds, fit.problem, n_jobs, "Bootstrap")
    converged = np.flatnonzero(~np.isnan(rows[:, 0]))
    failed = len(rows) - len(converged)
    report_failures(failed, len(rows))
    if statistic is None:
        estimate, draws = _table(fit, _packed(at)).iloc[0], _table(fit, rows[converged]).set_axis(converged)
    else:
        estimate, found = _flattened(statistic(fit)), []
        with progress("Statistic", "fits", len(converged)) as advance:
            for index in converged.tolist():
                covariance = rows[index, -at.covariance.size :].reshape(at.covariance.shape)
                found.append(_flattened(statistic(_replicate(fit, simulate(fit, [seeds[index]])[0], covariance))))
                advance()
        draws = pd.DataFrame(found, converged, dtype=float)
    return Bootstrap(draws.rename_axis("replicate"), estimate.rename("estimate"), failed)


def _packed(at: Likelihood) -> Floats:
    return np.column_stack([at.scale, at.fixed_effects, at.covariance.reshape(len(at.scale), -1)])


def _refits(population: Population, reml: bool, seeds: Seeds) -> Floats:
    optima = population.refit(population.draw(seeds), reml)
    return np.where(optima.converged[:, None], _packed(optima.likelihood), np.nan)


def _table(fit: Fit, rows: Floats) -> pd.DataFrame:
    width, parameters = fit.problem.pattern.width, covariance_parameters(fit)
    scale, coefficients, covariance = (
        rows[:, 0],
        rows[:, 1 : -(width**2)],
        rows[:, -(width**2) :].reshape(-1, width, width),
    )
    values = [parameter_values(parameters, fit.problem, covariance, scale), np.sqrt(scale * fit.design.mean_weight)]
    names = [*(parameter.name for parameter in parameters), "sigma", *fit.recipe.names]
    return pd.DataFrame(np.column_stack([*values, coefficients @ fit.estimates.transform.T]), columns=names)


def _replicate(fit: Fit, response: Floats, covariance: Floats) -> Fit:
    """A fit in its own right, so that a statistic may also update or simplify it."""
    design = fit.design
    simulated = np.full(len(design.rows.table), np.nan)
    simulated[design.rows.fitted] = response
    design = replace(design, response=response, source=replace(design.source, simulated=simulated))
    return fit_at_covariance(design, fit.problem, fit.estimates.reml, covariance)


def _flattened(value: Any) -> pd.Series:
    if isinstance(value, pd.DataFrame):
        return value.select_dtypes("number").stack()
    try:
        return pd.Series(
            {"statistic": value} if np.isscalar(value) else np.ravel(value) if np.ndim(value) > 1 else value,
            dtype=float,
        )
    except (TypeError, ValueError):
        raise CrossedError(
            f"statistic must return numbers, such as a Series or a table, not a {type(value).__name__}."
        ) from None
