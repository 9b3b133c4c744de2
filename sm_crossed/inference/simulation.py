"""Draw responses from a model, and refit many of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from statsmodels.tools.rng_qrng import check_random_state

from ..fit.fitted import Fit
from ..objectives.gaussian.likelihood import Likelihood
from ..objectives.gaussian.optimum import Optima, find_optima
from ..objectives.gaussian.problem import Problem
from ..support.arrays import Floats, Indices
from ..support.errors import CrossedError
from ..support.record import record
from .refitting import in_parallel, report_failures

Seed = int | np.random.Generator | np.random.SeedSequence | None
Seeds = Sequence[np.random.SeedSequence]


@record
class Population:
    """A model with known parameters, in the engine's units. Its responses leave out any offset."""

    problem: Problem
    coefficients: Floats
    covariance: Floats
    scale: float

    def draw(self, seeds: Seeds) -> Floats:
        """One response a seed, so that a draw does not depend on how the work is divided."""
        problem = self.problem
        normal = np.empty((len(seeds), sum(problem.pattern.random.shape)))
        for row, seed in zip(normal, seeds, strict=True):
            np.random.default_rng(seed).standard_normal(out=row)
        mean = problem.unweighted(problem.fixed @ self.coefficients)
        return mean + self.scale**0.5 * problem.random_part(self.covariance, normal)

    def refit(self, responses: Floats, reml: bool) -> Optima:
        return find_optima(self.problem, self.problem.responses(responses), reml, self.covariance)


@record
class Distribution:
    """The response's distribution, as statsmodels' `get_distribution` gives it."""

    mean: Floats
    problem: Problem
    covariance: Floats
    scale: float

    def rvs(self, n: Any = None, rng: Any = None) -> Floats:
        """One draw of all the rows. As in statsmodels, `n` is ignored, and no `rng` means NumPy's global state."""
        seed = int.from_bytes(check_random_state(rng).bytes(16))
        noise = Population(self.problem, np.zeros(self.problem.fixed.shape[1]), self.covariance, self.scale)
        return self.mean + noise.draw(seeds_for(1, seed))[0]


def population_of(fit: Fit) -> Population:
    at = fit.likelihood
    return Population(at.problem, at.fixed_effects[0], at.covariance, float(at.scale[0]))


def member_of(batch: Likelihood, member: int) -> Likelihood:
    return Likelihood(
        batch.problem, batch.responses.take(np.array([member])), batch.reml, batch.covariance[member, None]
    )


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


def simulate(fit: Fit, seeds: Seeds) -> Floats:
    population, size, offset = population_of(fit), fit.problem.batch_size, fit.design.offset_or_zero
    responses = np.empty((len(seeds), len(offset)))
    for start in range(0, len(seeds), size):
        np.add(population.draw(seeds[start : start + size]), offset, out=responses[start : start + size])
    return responses


def bootstrap_p(smaller: Fit, larger: Fit, seeds: Seeds, n_jobs: int | None) -> tuple[float, int]:
    """The share of the smaller model's responses with a likelihood ratio at least as large, and the failed refits."""
    first, second = smaller.design, larger.design
    order = (
        np.arange(len(first))
        if np.allclose(first.response, second.response, 1e-12, 0)
        else first.index.get_indexer(second.index)
    )
    shift = first.offset_or_zero[order] - second.offset_or_zero
    work = partial(_likelihood_ratios, population_of(smaller), population_of(larger), order, shift)
    ratios = in_parallel(work, seeds, larger.problem, n_jobs, "Bootstrap")
    failed = int(np.isnan(ratios).sum())
    report_failures(failed, len(ratios))
    observed = smaller.estimates.deviance - larger.estimates.deviance
    return (1 + (ratios >= observed - 1e-7).sum()) / (1 + len(ratios) - failed), failed


def _likelihood_ratios(smaller: Population, larger: Population, order: Indices, shift: Floats, seeds: Seeds) -> Floats:
    responses = smaller.draw(seeds)
    null, full = smaller.refit(responses, False), larger.refit(responses[:, order] + shift, False)
    return np.where(null.converged & full.converged, null.likelihood.deviance - full.likelihood.deviance, np.nan)
