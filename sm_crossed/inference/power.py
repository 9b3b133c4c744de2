"""The power of a fixed term's test, by simulation, for a chosen effect and chosen numbers of levels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ..design.assembly import Design
from ..fit.fitted import Fitted
from ..fit.population import Population, Seeds, columns_named, is_name_of, with_effects
from ..fit.robust import with_errors_of
from ..support.errors import CrossedError, DataError
from ..support.types import Floats, record
from .contrasts import check_alpha
from .f_tests import Tester
from .refitting import in_parallel, report_failures
from .resizing import resized
from .term_hypotheses import term_hypotheses
from .term_ratios import constrained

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
