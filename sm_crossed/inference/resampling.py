"""What rests on many refits: the bootstrap, influence and power."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ..design import Design, is_within
from ..fit.fitted import Fitted, relied_on
from ..fit.population import Population, Seeds, columns_named, is_name_of, with_effects, without_weights
from ..fit.robust import with_errors_of
from ..support import (
    ConvergenceWarning,
    CrossedError,
    DataError,
    Displayed,
    Floats,
    IdentifiabilityWarning,
    Indices,
    progress,
    record,
    warn,
)
from ..support.blocks import chunks, runs
from .coefficients import check_alpha
from .tests.f_tests import Tester
from .tests.hypotheses import term_hypotheses
from .tests.ratios import constrained

Seed = int | np.random.Generator | np.random.SeedSequence | None
Measure = Callable[[Fitted], Any]
NUMBERS_PER_BATCH = 1e6
# The first simulated response that can be fitted starts all the refits of a study. So many are tried.
MOST_PILOTS = 20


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

    batches = (items[run] for run in runs(len(items), batch_size))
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


def _count_failures(has_failed: Any) -> int:
    """Warns of them too."""
    if failed := int(np.sum(has_failed)):
        warn(f"{failed:,} of {len(has_failed):,} refits did not converge, and are left out.", ConvergenceWarning)
    return failed


def simulate(population: Population, seeds: Seeds) -> pd.DataFrame:
    """A column a draw. Labels are drawn as labels, and `cbind(successes, failures)` as the successes."""
    design = population.design
    responses = np.empty((len(seeds), len(design)))
    for run in chunks(len(seeds), len(design), NUMBERS_PER_BATCH):
        responses[run] = population.draw(seeds[run])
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
        counts = f"{len(self.draws):,} replicates, {self.failed:,} failed"
        return [f"Parametric bootstrap: {counts}; 95% percentile intervals", table]


def bootstrap(fit: Fitted, seeds: Seeds, n_jobs: int | None, statistic: Measure | None) -> Bootstrap:
    fit, _ = _written_out(relied_on(fit))
    measure = None if statistic is None else lambda refit: _flattened(statistic(refit))
    estimate = measure(fit) if measure else pd.Series({one.name: one.estimate for one in fit.parameters})
    found = in_parallel(partial(_replicates, fit.population, fit, measure), seeds, fit.batch_size, n_jobs, "Bootstrap")
    kept = {replicate: values for replicate, values in enumerate(found) if values is not None}
    failed = _count_failures([values is None for values in found])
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


def _replicates(population: Population, fit: Fitted, measure: Measure | None, seeds: Seeds) -> list[Any]:
    """For each seed, a refit's parameters or its `measure`; None where that refit failed."""
    refits = fit.refit_responses(population.draw(seeds))
    found: list[Any] = [None] * len(seeds)
    for member in np.flatnonzero(~np.isnan(refits.deviances)).tolist():
        found[member] = refits.values[member] if measure is None else measure(refits.fit(member))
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
    order = order[rows].argsort().argsort()  # It takes the smaller model's rows to the larger one's.

    def work(batch: Seeds) -> Floats:
        responses = smaller.population.draw(batch)
        return smaller.refit_responses(responses).deviances - larger.refit_responses(responses[:, order]).deviances

    ratios = np.array(in_parallel(work, seeds, larger.batch_size, n_jobs, "Bootstrap"))
    failed = _count_failures(np.isnan(ratios))
    observed = smaller.estimates.deviance - larger.estimates.deviance
    return (1 + (ratios >= observed - 1e-7).sum()) / (1 + len(ratios) - failed), failed


def level_influence(fit: Fitted, codes: Indices, labels: pd.Index, n_jobs: int | None) -> pd.DataFrame:
    """From a refit without each level. `codes` (rows,) are places among the `labels`."""
    relied_on(fit)
    present, codes = np.unique(codes, return_inverse=True)  # Related levels need not have rows.
    labels = labels[present]
    levels = len(labels)
    width = len(fit.fixed_effects)
    found = in_parallel(partial(_without_each, fit, codes), range(levels), fit.batch_size, n_jobs, "Influence")
    changes, errors = np.hsplit(np.array(found), 2)
    # lme4's form of Cook's distance has the factor (m − p)/m, which is no use with p levels or fewer.
    factor = (levels - width) / levels if levels > width else 1.0
    # Along a direction without a bound, a change only shows where the searches stopped.
    precision = np.linalg.pinv(fit.estimates.covariance, rtol=1e-12 if fit.flat else 0, hermitian=True)
    distances = factor * np.vecdot(changes @ precision, changes) / width
    if lost := np.isnan(distances).sum():
        warn(
            f"Without {lost:,} of the levels the model cannot be fitted, so their rows are NaN.", IdentifiabilityWarning
        )
    values = np.column_stack([distances, changes @ fit.estimates.transform.T / errors])
    return pd.DataFrame(values, labels, ["cooks_d", *(f"dfb_{name}" for name in fit.recipe.names)])


def _without_each(fit: Fitted, codes: Indices, levels: range) -> Floats:
    """For each level: the change in `Estimates.coefficients`, then the refit's standard errors in the data's units."""
    results = np.full((len(levels), 2 * len(fit.fixed_effects)), np.nan)
    for result, level in zip(results, levels, strict=True):
        if refit := fit.try_refit(partial(fit.design.take, np.flatnonzero(codes != level))):
            change = np.linalg.solve(fit.estimates.transform, refit.fixed_effects - fit.fixed_effects)
            errors = refit.uncertainty().errors(np.eye(len(change)))
            result[:] = np.append(change, errors)
    return results


def row_influence(fit: Fitted) -> pd.DataFrame:
    """With the variances held at their estimates, as in lme4."""
    leverage = fit.hat_values
    pearson = fit.pearson_residuals
    try:
        deviance = fit.deviance_residuals
    except CrossedError:  # Not every family has a deviance.
        deviance = pearson
    with np.errstate(divide="ignore", invalid="ignore"):
        odds = leverage / (1 - leverage)
        studentised = np.sign(pearson) * np.sqrt(deviance**2 + odds * pearson**2)
        distances = pearson**2 * odds / (1 - leverage) / len(fit.fixed_effects)
    return pd.DataFrame({"leverage": leverage, "student_resid": studentised, "cooks_d": distances}, fit.design.index)


@record
class Study:
    """A test of `name`, a term or a coefficient, in data from a `population` that are analysed by `fit_design`."""

    population: Population
    fit_design: Callable[[Design], Fitted]
    name: str
    alpha: float
    ddf: str

    @property
    def test(self) -> str:
        is_term = any(is_name_of(term, self.name) for term in self.population.design.recipe.owners)
        return f"{self.name}: {'the type 3 test of the term' if is_term else 'the test of the coefficient'}"

    def with_effect(self, effect: Any) -> "Study":
        """With other values for the tested term's coefficients, in order or by name."""
        if effect is None:
            return self
        fixed_effects = with_effects(self.population.design.recipe, self.population.fixed_effects, self.name, effect)
        return replace(self, population=replace(self.population, fixed_effects=fixed_effects))

    def power(self, levels: Mapping[str, int], seeds: Seeds, n_jobs: int | None) -> pd.Series:
        check_alpha(self.alpha)
        population = self.population.written_out()
        if levels:
            population = population.on(resized(population.design, levels))
        rows = self._hypothesis(population.design)
        pilot = self._pilot(population, seeds)
        pilot.uncertainty(self.ddf)  # A method that does not apply is refused before the work.
        work = partial(_replicates, population, pilot, partial(_p_value, pilot, rows, self.ddf))
        p = np.array(in_parallel(work, seeds, pilot.batch_size, n_jobs, "Power"), dtype=float)
        failed = _count_failures(np.isnan(p))
        values = {"power": np.nan, "lower": np.nan, "upper": np.nan, "n": len(p) - failed, "failed": failed}
        if failed < len(p):
            share = stats.binomtest(int((p < self.alpha).sum()), len(p) - failed)
            values["power"] = share.statistic
            values["lower"], values["upper"] = share.proportion_ci()
        return pd.Series(values, name=self.test)

    def curve(self, levels: Mapping[str, Any], seeds: Seeds, n_jobs: int | None) -> pd.DataFrame:
        """A row for each combination of the numbers of levels."""
        sizes = list(product(*(np.ravel(counts).tolist() for counts in levels.values())))
        if not sizes:
            raise CrossedError("levels needs at least one number for each factor, as in {'subject': [20, 40]}.")
        rows = [self.power(dict(zip(levels, size, strict=True)), seeds, n_jobs) for size in sizes]
        index = pd.MultiIndex.from_tuples(sizes, names=list(levels))
        table = pd.DataFrame(rows).set_axis(index if len(levels) > 1 else index.get_level_values(0))
        return table.astype({"n": int, "failed": int})

    def _pilot(self, population: Population, seeds: Seeds) -> Fitted:
        for seed in seeds[:MOST_PILOTS]:
            try:
                return self.fit_design(population.design.with_response(population.draw([seed])[0]))
            except DataError as error:
                cause = error
        raise DataError(f"The simulated responses cannot be fitted. {cause}")

    def _hypothesis(self, design: Design) -> Floats:
        """Rows (df × p) that are zero under the null hypothesis."""
        for term, rows in term_hypotheses(design, 3).items():
            if is_name_of(term, self.name):
                return rows
        return np.eye(design.fixed.shape[1])[columns_named(design.recipe, self.name)]


def _p_value(pilot: Fitted, rows: Floats, ddf: str, refit: Fitted) -> float:
    fit = with_errors_of(refit, pilot)
    p = Tester(fit, fit.uncertainty(ddf)).test_as_written(rows, keep_basis=True).p
    # An effect that separates the responses has no Wald test. To leave such studies out would lose the clearest.
    if np.isnan(p) and fit.estimates.unbounded and (smaller := fit.try_refit(partial(constrained, fit.design, rows))):
        return stats.chi2.sf(smaller.estimates.deviance - fit.estimates.deviance, len(rows))
    return p


def resized(design: Design, levels: Mapping[str, int]) -> Design:
    """Each new level repeats the rows of an old one, and each factor nested in it gets new levels too."""
    if any(rows.codes.shape[1] > 1 for rows in design.random_rows):
        raise CrossedError("The levels cannot be changed in a model whose rows belong to several levels of a factor.")
    if any(grouping.relatedness is not None for grouping in design.recipe.groupings.values()):
        raise CrossedError(
            "The levels cannot be changed in a model with a known covariance, which says nothing of new ones. "
            "Build the larger design with its own covariance, and use model.assume()."
        )
    for name, count in levels.items():
        if not isinstance(count, int | float | np.number) or count < 2 or count % 1 != 0:
            raise CrossedError(f"The number of levels of {name!r} must be a whole number of at least 2, not {count!r}.")
        codes = design.level_codes
        copied = name if name in codes else design.recipe.grouping(name).name
        columns = design.basis.columns / design.roots_or_one[:, None]
        try:
            design = design.take(*_copy_levels(codes, copied, int(count), columns))
        except DataError:
            raise CrossedError("With so few levels, some of the model's effects cannot be estimated.") from None
    return design


def _copy_levels(codes: dict[str, Indices], name: str, count: int, fixed: Floats) -> tuple[Indices, dict[str, Indices]]:
    """The rows to repeat, and the new codes of the factor and of those nested in it."""
    own = codes[name]
    sizes = np.bincount(own)
    nested = [other for other, values in codes.items() if is_within(values, own)]
    crossed = [values for other, values in codes.items() if other not in nested]
    order = _by_treatment(own, fixed, crossed)
    # An even spacing through that order keeps the conditions and lists in balance.
    sources = order[((np.arange(count) + 0.5) * len(sizes) / count).astype(int)]

    copy = np.repeat(np.arange(count), sizes[sources])  # each new row's level
    rows_of_level = np.split(np.argsort(own, kind="stable"), np.cumsum(sizes)[:-1])
    rows = np.concatenate([rows_of_level[source] for source in sources])
    apart = {other: codes[other][rows] + copy * (codes[other].max() + 1) for other in nested}
    return rows, {other: np.unique(values, return_inverse=True)[1] for other, values in apart.items()}


def _by_treatment(own: Indices, fixed: Floats, crossed: list[Indices]) -> Indices:
    """A factor's levels, sorted so that those which were given the same conditions and items are together."""
    # The cosines are only arbitrary weights, which give each condition, and each crossed level, a number of its own.
    condition = fixed @ np.cos(np.arange(fixed.shape[1]))
    partners = sum((np.cos(values + 1.0) for values in crossed), np.zeros(len(own)))
    sizes = np.bincount(own)
    return np.lexsort([(np.bincount(own, kind) / sizes).round(9) for kind in (condition * partners, condition)])
