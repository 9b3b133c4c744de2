"""The model: statsmodels' MixedLM, on this package's design and engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMResults, MixedLMResultsWrapper, VCSpec

from .. import saving
from ..adapter import inwards, outwards
from ..adapter.arguments import check_start, most_steps_of, refuse_unknown, with_free_pattern
from ..adapter.private import results_inside
from ..design.build import Design, build_design
from ..design.recipe import Recipe
from ..design.source import Source, caller_names, source_of
from ..fit.fitted import Fit, check_kenward_roger, fit_design
from ..inference.contrasts import method_named
from ..measures.singularity import singular_note
from ..results.linear import CrossedLMResults
from ..support.arrays import Floats
from ..support.errors import ConvergenceWarning, CrossedError, IdentifiabilityWarning, SingularFitWarning, warn
from .stock import StockModel


class CrossedLM(StockModel):
    """A linear mixed model with any number of crossed or nested random terms.

    Build one with `smc.mixedlm`, or from arrays with `MixedLM`'s own arguments.
    """

    def __init__(
        self,
        endog: Any,
        exog: Any,
        groups: Any,
        exog_re: Any = None,
        exog_vc: VCSpec | None = None,
        use_sqrt: bool = True,
        missing: str = "none",
        *,
        like: "CrossedLM | None" = None,
        formula: str | None = None,
    ) -> None:
        """`like` and `formula` serve statsmodels' cloning: the random terms, weights and offset are `like`'s."""
        if like:
            if groups is not like.groups or exog_re is not None or exog_vc is not None:
                raise CrossedError("A clone keeps its model's random effects. For others, build a new model.")
            source = inwards.source_like(like._rows, endog, exog)
        else:
            source = inwards.source_of_arrays(endog, exog, groups, exog_re, exog_vc, missing)
        self._set_up(build_design(source), use_sqrt)

    @classmethod
    def _of(cls, design: Design | Recipe, **options: Any) -> "CrossedLM":
        return cls.__new__(cls)._set_up(design, **options)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        re_formula: str | None = None,
        vc_formula: Mapping[str, str] | None = None,
        subset: Any = None,
        use_sparse: bool = False,
        missing: str = "drop",
        *,
        groups: Any = None,
        weights: Any = None,
        offset: Any = None,
        eval_env: Any = None,
        use_sqrt: bool = True,
        like: "CrossedLM | None" = None,
        **unknown: Any,
    ) -> "CrossedLM":
        """A model from an lme4 formula, from `smf.mixedlm`'s arguments, or from both.

        Parameters
        ----------
        formula
            Such as ``"y ~ x + (1 + x | subject) + (1 | item)"``. It is evaluated as Python code.
        data
            A pandas or polars frame, or a dict of columns. It is never changed.
        groups, re_formula, vc_formula
            As in statsmodels.
        subset
            A Boolean mask, or index labels.
        use_sparse
            Has no effect: the random effects are always sparse.
        missing
            "drop" leaves out the rows with a missing value; "raise" and "none" refuse them.
        weights, offset
            A column's name or a vector. A row's residual variance is σ² over its weight.
        eval_env
            Where the formula finds names that are not columns: a dict, or a depth as in statsmodels.
        """
        refuse_unknown("mixedlm", unknown)
        if like:
            return _Recoded(like, replace(like._rows.source.with_data(data), formula=formula))
        vectors = {"groups": groups, "weights": weights, "offset": offset}
        source = source_of(formula, data, caller_names(eval_env), vectors, re_formula, vc_formula, subset, missing)
        return cls._of(build_design(source), use_sqrt=use_sqrt)

    def fit(
        self,
        start_params: Any = None,
        reml: bool = True,
        niter_sa: int = 0,
        do_cg: bool = True,
        fe_pen: Any = None,
        cov_pen: Any = None,
        free: Any = None,
        full_output: bool = False,
        method: Any = None,
        *,
        ddf: str = "satterthwaite",
        **fit_kwargs: Any,
    ) -> CrossedLMResults:
        """Fit by REML or ML. The result is statsmodels' wrapper, which passes everything on to a `CrossedLMResults`.

        `ddf` is "satterthwaite", "kenward-roger" or "asymptotic", and governs all tests of the fixed effects.
        There is one optimiser, with its own start and tolerance, so `start_params`, `method`, `niter_sa`, `do_cg`
        and SciPy's options change nothing; `maxiter` caps its steps. `free` may ask for a diagonal `cov_re`.
        """
        ddf, most_steps = method_named(ddf), most_steps_of(fit_kwargs)
        if fe_pen is not None or cov_pen is not None:
            raise NotImplementedError(
                "Penalties are not supported. Use model.to_statsmodels().fit(...) for fe_pen and cov_pen."
            )
        if not isinstance(reml, bool | np.bool_ | int):
            raise CrossedError(f"reml must be True or False, not {reml!r}.")
        if ddf == "kenward-roger":
            check_kenward_roger(self._recipe, reml)
        design = with_free_pattern(self._rows, self._layout, free, check_start(self._layout, self.k_fe, start_params))
        fit = fit_design(design, bool(reml), self._problem if design is self._design else None, most_steps)
        self.reml = bool(reml)
        if not fit.estimates.converged:
            message = f"The fit did not converge in {fit.estimates.steps} steps. Do not rely on its estimates."
            warn(message + " Raise maxiter, or leave it out." * ("maxiter" in fit_kwargs), ConvergenceWarning)
        if fit.identifiability:
            warn(fit.identifiability, IdentifiabilityWarning)
        if fit.is_singular():
            warn(singular_note(fit), SingularFitWarning)
        return self._results(fit, ddf, free, full_output)

    def _results(self, fit: Fit, ddf: str, free: Any = None, full_output: bool = False) -> CrossedLMResults:
        return cast(CrossedLMResults, MixedLMResultsWrapper(CrossedLMResults(self, fit, ddf, free, full_output)))

    def to_statsmodels(self) -> MixedLM:
        """The same model as a stock `MixedLM`. Refuses, naming the term, where stock cannot express it."""
        return outwards.to_stock(self._rows, self.reml)

    def __reduce__(self) -> tuple[Any, ...]:
        return saving.restore_model, (saving.model_record(self),)


class _Recoded(CrossedLM):
    """A clone on other data, built when first needed.

    `Mediation` makes one with a constant exposure, which could not be fitted, just to read `exog`.
    """

    def __init__(self, like: CrossedLM, source: Source) -> None:
        self._waiting = like, source

    @property
    def exog(self) -> Floats:
        recipe, table = self._waiting[0]._recipe, self._waiting[1].table
        return recipe.columns(recipe.fixed, table)[:, recipe.kept]

    def __getattr__(self, name: str) -> Any:
        like, source = self._waiting
        built = CrossedLM._of(build_design(source), use_sqrt=like.use_sqrt)
        self.__class__, self.__dict__ = CrossedLM, built.__dict__
        return getattr(self, name)


def from_statsmodels(stock: Any) -> Any:
    """A stock `MixedLM` as a `CrossedLM`. Stock results become this package's, refitted by the same criterion."""
    inner = results_inside(stock)
    if isinstance(inner, CrossedLM | CrossedLMResults):
        return stock
    if isinstance(inner, MixedLMResults):
        options = {"free": inner.freepat, "cov_pen": inner.cov_pen, "fe_pen": inner.model.fe_pen}
        return from_statsmodels(inner.model).fit(inner.params_object, inner.reml, **options)
    if not isinstance(inner, MixedLM):
        raise CrossedError(f"Expected a statsmodels MixedLM or its results, not a {type(inner).__name__}.")
    model = CrossedLM._of(inwards.design_of_stock(inner), use_sqrt=inner.use_sqrt)
    model.reml = inner.reml
    return model
