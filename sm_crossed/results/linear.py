"""The results: what this package adds to statsmodels' own."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from ..adapter.private import results_inside
from ..design.build import build_design
from ..design.editing import updated_source
from ..design.source import caller_names
from ..fit.fitted import SINGULAR_TOLERANCE, Fit
from ..inference import comparison, simulation
from ..inference.bootstrap import Bootstrap, bootstrap
from ..inference.contrasts import coefficient_table
from ..inference.influence import influence
from ..inference.intervals import intervals
from ..inference.power import power
from ..inference.simulation import Seed, seeds_for
from ..measures import effects, explained
from ..measures.simplification import Simplification, simplify
from ..measures.singularity import Singularity, singularity
from ..support.errors import CrossedError
from .means import MeansMethods
from .plots import PlotMethods
from .stock import StockResults


class CrossedLMResults(MeansMethods, PlotMethods, StockResults):
    """A fitted mixed model: statsmodels' `MixedLMResults`, with lme4's numbers and the methods below."""

    def _sibling(self, fit: Fit) -> "CrossedLMResults":
        model = type(self.model)._of(fit.design, use_sqrt=self.use_sqrt)
        model.reml = fit.estimates.reml
        return model._results(fit, self.ddf)

    def coef_table(self, ddf: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """A row a fixed effect: `estimate, se, df, t, p, lower, upper`."""
        return coefficient_table(self._fit, self._method(ddf), alpha)

    def varcorr(self) -> pd.DataFrame:
        """Variances with their SDs, and covariances with their correlations: `group, term1, term2, vcov, sdcor`."""
        return effects.variance_table(self._fit)

    def ranef(self, group: str | None = None) -> pd.DataFrame:
        """Conditional modes and conditional SDs: `group, level, term, estimate, sd`."""
        return effects.effect_table(self._fit, self._groupings(group))

    def coef(self, group: str | None = None) -> pd.DataFrame:
        """The fixed effects plus one factor's random effects, a row a level."""
        return effects.coefficients_by_level(self._fit, self._grouping(group))

    def update(self, formula: str | None = None, data: Any = None, reml: bool | None = None) -> "CrossedLMResults":
        """A new fit. In `formula`, a dot stands for what the old one has on that side: ". ~ . + x - (1 | item)"."""
        design, reml = self.model._rows, self.reml if reml is None else reml
        if formula is not None or data is not None:
            design = build_design(updated_source(design, formula, data, caller_names()))
        ddf = "satterthwaite" if self.ddf == "kenward-roger" and not reml else self.ddf
        return type(self.model)._of(design, use_sqrt=self.use_sqrt).fit(reml=reml, free=self.freepat, ddf=ddf)

    def is_singular(self, tol: float = SINGULAR_TOLERANCE) -> bool:
        """lme4's test for a covariance on its boundary, made free of units, origin and column order."""
        return self._fit.is_singular(tol)

    def singularity(self, tol: float = SINGULAR_TOLERANCE) -> Singularity:
        """A report on each degenerate term, with `.suggestion`, the next simpler formula."""
        return singularity(self._fit, tol)

    def simplify(self, tol: float = SINGULAR_TOLERANCE, alpha: float = 0.05) -> Simplification:
        """Follow the suggestions until the fit is not singular, then restore correlations significant at `alpha`."""
        return simplify(self._fit, tol, alpha, self._sibling)

    def r2_snijders_bosker(self, null: Any = None, group: str | None = None, n: float | None = None) -> pd.DataFrame:
        """The reduction in prediction error at levels 1 and 2, a row a grouping factor.

        `null` is by default an intercept and one random intercept for each factor. `n` is the group size at level 2,
        by default the harmonic mean. Negative values are reported as they are.
        """
        grouping = None if group is None else self._grouping(group)
        return explained.snijders_bosker(self._fit, None if null is None else fit_inside(null), grouping, n)

    def r2_nakagawa(self) -> pd.Series:
        """The share of the variance that the fixed effects explain (`marginal`), and all effects (`conditional`)."""
        return explained.nakagawa(self._fit)

    def icc(self) -> pd.Series:
        """Each grouping factor's share of the random plus residual variance."""
        return explained.intraclass_correlations(self._fit)

    def drop1(self) -> pd.DataFrame:
        """Likelihood-ratio tests by ML, a row for the model without each fixed term that no other contains."""
        return comparison.drop_fixed_terms(self._fit)

    def ranova(self) -> pd.DataFrame:
        """Likelihood-ratio tests by the fit's own criterion, a row for the model without each random effect."""
        return comparison.drop_random_terms(self._fit)

    def confint(
        self,
        method: str = "profile",
        alpha: float = 0.05,
        *,
        parameters: str | Sequence[str] | None = None,
        n: int = 1000,
        seed: Seed = None,
        n_jobs: int | None = None,
    ) -> pd.DataFrame:
        """`lower, upper` for the SDs, correlations, sigma and fixed effects, or for those named in `parameters`.

        `method` is "profile" (of the ML deviance, as in lme4), "bootstrap" (with `n` replicates) or "wald" (normal
        quantiles, as in lme4, and NaN for all but the fixed effects).
        """
        return intervals(self._fit, method, alpha, parameters, lambda: self.parametric_bootstrap(n, seed, n_jobs))

    def simulate(self, n: int = 1, seed: Seed = None) -> pd.DataFrame:
        """Responses from the fitted model, with new random effects, a column a draw."""
        return pd.DataFrame(simulation.simulate(self._fit, seeds_for(n, seed)).T, self._fit.design.index, copy=False)

    def parametric_bootstrap(
        self, n: int = 1000, seed: Seed = None, n_jobs: int | None = 1, *, statistic: Callable[[Any], Any] | None = None
    ) -> Bootstrap:
        """Refit `n` simulated responses. `.draws` has the parameters, or what `statistic` returns for each refit."""
        measured = None if statistic is None else lambda fit: statistic(self._sibling(fit))
        return bootstrap(self._fit, seeds_for(n, seed), n_jobs, measured)

    def power(
        self,
        term: str,
        n: int = 1000,
        *,
        effect: Any = None,
        levels: Mapping[str, int] | None = None,
        alpha: float = 0.05,
        ddf: str | None = None,
        seed: Seed = None,
        n_jobs: int | None = 1,
    ) -> pd.Series:
        """The share of `n` simulations in which a term is significant, with its 95% Monte Carlo interval.

        `effect` replaces those coefficients, and `levels`, such as {"subject": 60}, the numbers of levels.
        """
        return power(self._fit, term, seeds_for(n, seed), effect, levels or {}, alpha, self._method(ddf), n_jobs)

    def influence(self, group: str | None = None, n_jobs: int | None = 1) -> pd.DataFrame:
        """Cook's distance, `cooks_d`, and each DFBETAS, `dfb_...`, from refitting without each level of a factor."""
        return influence(self._fit, self._grouping(group), n_jobs)


def fit_inside(results: Any) -> Fit:
    if not isinstance(inner := results_inside(results), CrossedLMResults):
        raise CrossedError(
            f"Expected a fit from smc.mixedlm(...).fit(), not a {type(inner).__name__}. Convert a stock fit with "
            "smc.from_statsmodels. To test against a model without random effects, use fit.ranova()."
        )
    return inner._fit


def anova(*fits: Any, bootstrap: int = 0, seed: Seed = None, n_jobs: int | None = 1) -> pd.DataFrame:
    """Likelihood-ratio tests between nested fits, from the smallest. REML fits are refitted by ML, as in lme4.

    With `bootstrap` replicates, `p_bootstrap` refers each statistic to simulations from the smaller model.
    """
    ordered = comparison.in_order_of_size([*map(fit_inside, fits)])
    table = comparison.compare(ordered)
    if bootstrap:
        tests = [
            simulation.bootstrap_p(*pair, seeds_for(bootstrap, seed), n_jobs) for pair in pairwise(ordered.values())
        ]
        table[["p_bootstrap", "failed"]] = [(float("nan"), 0), *tests]
    return table
