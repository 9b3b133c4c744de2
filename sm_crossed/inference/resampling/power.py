"""The power of a fixed term's test, by simulation, for a chosen effect and chosen numbers of levels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ...design.assembly import Design
from ...design.terms.groupings import is_within
from ...fit.fitted import Fitted
from ...fit.population import Population, Seeds, columns_named, is_name_of, with_effects
from ...fit.robust import with_errors_of
from ...support.errors import CrossedError, DataError
from ...support.types import Floats, Indices, record
from ..coefficients import check_alpha
from ..tests.f_tests import Tester
from ..tests.hypotheses import term_hypotheses
from ..tests.ratios import constrained
from .bootstrap import in_parallel, report_failures

# The first simulated response that can be fitted starts all the refits. So many are tried.
MOST_PILOTS = 20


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
        work = partial(_p_values, population, pilot, rows, self.ddf)
        p = np.array(in_parallel(work, seeds, pilot.batch_size, n_jobs, "Power"))
        failed = int(np.isnan(p).sum())
        report_failures(failed, len(p))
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


def _p_values(population: Population, pilot: Fitted, rows: Floats, ddf: str, seeds: Seeds) -> Floats:
    refits = pilot.refit_responses(population.draw(seeds))
    p = np.full(len(seeds), np.nan)
    for member in np.flatnonzero(~np.isnan(refits.deviances)).tolist():
        fit = with_errors_of(refits.fit(member), pilot)
        p[member] = Tester(fit, fit.uncertainty(ddf)).test_as_written(rows, keep_basis=True).p
        if np.isnan(p[member]) and fit.estimates.unbounded:
            p[member] = _likelihood_ratio_p(fit, rows)
    return p


def _likelihood_ratio_p(fit: Fitted, rows: Floats) -> float:
    """An effect that separates the responses has no Wald test. To leave such studies out would lose the clearest."""
    smaller = fit.try_refit(partial(constrained, fit.design, rows))
    if smaller is None:
        return np.nan
    return stats.chi2.sf(smaller.estimates.deviance - fit.estimates.deviance, len(rows))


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
