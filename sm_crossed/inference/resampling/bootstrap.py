"""Simulated responses and their refits: the bootstrap of the parameters, a statistic or a likelihood ratio."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ...fit.fitted import Fitted, relied_on
from ...fit.population import Population, Seeds, without_weights
from ...support.display import Displayed, progress
from ...support.errors import ConvergenceWarning, CrossedError, warn
from ...support.types import Floats, Indices, record
from ..coefficients import check_alpha

Seed = int | np.random.Generator | np.random.SeedSequence | None


def seeds_for(count: int, seed: Seed) -> Seeds:
    if not isinstance(count, int | np.integer) or count < 1:
        raise CrossedError(f"The number of simulations must be a positive whole number, not {count!r}.")
    try:
        entropy = np.random.default_rng(seed).integers(2**63, size=2)
    except (TypeError, ValueError):
        raise CrossedError(
            f"seed must be a whole number that is not negative, or a NumPy generator, not {seed!r}."
        ) from None
    return np.random.SeedSequence(entropy.tolist()).spawn(count)


def in_parallel(
    work: Callable[[Any], Any], items: Sequence[Any], batch_size: int, n_jobs: int | None, label: str
) -> list[Any]:
    """`work` gives one result for each of a batch of `items`. The batches are the same for any `n_jobs`."""
    import joblib  # Slow to import, and not needed for a fit.

    batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    backend, _ = joblib.parallel.get_active_backend()
    return_as = "generator"
    if not backend.supports_return_generator:
        # The multiprocessing backend gives its results all at once, and its plain pickle cannot send a fit's closures.
        return_as = "list"
        work = joblib.wrap_non_picklable_objects(work)
    results: list[Any] = []
    with progress(label, "fits", len(items)) as advance:
        for found in joblib.Parallel(n_jobs, return_as=return_as)(map(joblib.delayed(work), batches)):
            results.extend(found)
            advance(len(found))
    return results


def report_failures(failed: int, total: int) -> None:
    if failed:
        warn(f"{failed:,} of {total:,} refits did not converge, and are left out.", ConvergenceWarning)


NUMBERS_PER_BATCH = 1e6


def simulate(population: Population, seeds: Seeds) -> pd.DataFrame:
    """A column a draw. Labels are drawn as labels, and `cbind(successes, failures)` as the successes."""
    design = population.design
    size = int(NUMBERS_PER_BATCH // len(design)) + 1
    responses = np.empty((len(seeds), len(design)))
    for start in range(0, len(seeds), size):
        responses[start : start + size] = population.draw(seeds[start : start + size])
    levels = design.recipe.response_levels
    if design.recipe.response_form == "boolean":
        return pd.DataFrame(responses.T > 0, design.index)
    if levels is None:
        return pd.DataFrame(responses.T, design.index, copy=False)
    dtype = pd.CategoricalDtype(levels, ordered=design.recipe.has_thresholds)
    draws = (pd.Categorical.from_codes(codes, dtype=dtype) for codes in responses.astype(int))
    return pd.DataFrame(dict(enumerate(draws)), design.index)


@record
class Bootstrap(Displayed):
    """A fit's `estimate`, and its `draws`: a row for each replicate that converged. `failed` counts the others."""

    draws: pd.DataFrame
    estimate: pd.Series
    failed: int

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Percentile intervals. A correlation's uses the replicates in which it is defined.

        With few groups they are too narrow, which a fit's `confint("bootstrap")` allows for.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> fit.parametric_bootstrap(1000, seed=1).conf_int(0.1)
        """
        check_alpha(alpha)
        levels = [alpha / 2, 1 - alpha / 2]
        with np.errstate(invalid="ignore"):  # An end beside an infinite draw cannot be interpolated.
            ends = self.draws.quantile(levels).fillna(self.draws.quantile(levels, interpolation="nearest"))
        return ends.T.set_axis(["lower", "upper"], axis=1)

    def sections(self) -> list[str | pd.DataFrame]:
        with np.errstate(invalid="ignore"):
            table = pd.DataFrame({"estimate": self.estimate, "se": self.draws.std()}).join(self.conf_int())
        return [
            f"Parametric bootstrap: {len(self.draws):,} replicates, {self.failed:,} failed; 95% percentile intervals",
            table,
        ]


def bootstrap(fit: Fitted, seeds: Seeds, n_jobs: int | None, statistic: Callable[[Fitted], Any] | None) -> Bootstrap:
    fit, _ = _written_out(relied_on(fit))
    if statistic is None:
        estimate = pd.Series({parameter.name: parameter.estimate for parameter in fit.parameters})
    else:
        estimate = _flattened(statistic(fit))
    found = in_parallel(partial(_replicates, fit, statistic), seeds, fit.batch_size, n_jobs, "Bootstrap")
    kept = {replicate: values for replicate, values in enumerate(found) if values is not None}
    failed = len(found) - len(kept)
    report_failures(failed, len(found))
    draws = pd.DataFrame(list(kept.values()), list(kept), None if statistic else estimate.index, float)
    if statistic is None:  # Draws from an infinite coefficient only show where the searches stop.
        draws[[one.name for one in fit.parameters if one.kind == "coefficient" and fit.is_unbounded(one)]] = np.nan
    return Bootstrap(draws.rename_axis("replicate"), estimate.rename("estimate"), failed)


def _written_out(fit: Fitted) -> tuple[Fitted, Indices]:
    """The fit with a row for each one that its weights count, and the position that each of those had."""
    rows = fit.response_model.repeated_rows(fit.design)
    if rows is None:
        return fit, np.arange(len(fit.design))
    return fit.refit(without_weights(fit.design, rows)), rows


def _replicates(fit: Fitted, statistic: Callable[[Fitted], Any] | None, seeds: Seeds) -> list[Any]:
    """For each seed, the parameters or the statistic of a refit; None where that failed."""
    refits = fit.refit_responses(fit.population.draw(seeds))
    found: list[Any] = [None] * len(seeds)
    for member in np.flatnonzero(~np.isnan(refits.deviances)).tolist():
        found[member] = refits.values[member] if statistic is None else _flattened(statistic(refits.fit(member)))
    return found


def _flattened(value: Any) -> pd.Series:
    if isinstance(value, pd.DataFrame):
        return value.select_dtypes("number").stack()
    if np.isscalar(value):
        value = {"statistic": value}
    try:
        return pd.Series(np.ravel(value) if np.ndim(value) > 1 else value, dtype=float)
    except (TypeError, ValueError):
        raise CrossedError(
            f"statistic must return numbers, such as a Series or a table, not a {type(value).__name__}."
        ) from None


def bootstrap_p(smaller: Fitted, larger: Fitted, seeds: Seeds, n_jobs: int | None) -> tuple[float, int]:
    """The share of the smaller model's responses with a likelihood ratio at least as large, and the failed refits."""
    order = np.arange(len(smaller.design))
    if not np.allclose(smaller.design.response, larger.design.response, 1e-12, 0):
        order = smaller.design.index.get_indexer(larger.design.index)
    smaller, _ = _written_out(smaller)
    larger, rows = _written_out(larger)
    order = order[rows].argsort().argsort()
    work = partial(_likelihood_ratios, smaller, larger, order)
    ratios = np.array(in_parallel(work, seeds, larger.batch_size, n_jobs, "Bootstrap"))
    failed = int(np.isnan(ratios).sum())
    report_failures(failed, len(ratios))
    observed = smaller.estimates.deviance - larger.estimates.deviance
    return (1 + (ratios >= observed - 1e-7).sum()) / (1 + len(ratios) - failed), failed


def _likelihood_ratios(smaller: Fitted, larger: Fitted, order: Indices, seeds: Seeds) -> Floats:
    """`order` takes the smaller model's rows to the larger one's."""
    responses = smaller.population.draw(seeds)
    return smaller.refit_responses(responses).deviances - larger.refit_responses(responses[:, order]).deviances
