"""The model: statsmodels' MixedLM, on this package's design and engine."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMResults, MixedLMResultsWrapper, VCSpec

from . import saving
from .adapter import inwards, outwards
from .adapter.arguments import check_start, most_steps_of, refuse_unknown, with_free_pattern
from .adapter.layout import Layout
from .adapter.likelihood import StockLikelihood
from .adapter.private import ArrayData, FrameData, results_inside
from .arrays import Floats
from .design.build import Design, build_design
from .design.labels import Labels
from .design.recipe import Recipe
from .design.source import Source, caller_names, source_of
from .engine.problem import Problem
from .errors import ConvergenceWarning, CrossedError, IdentifiabilityWarning, SingularFitWarning, warn
from .fitted import Fit, check_kenward_roger, fit_design, without_rows
from .formula import quote
from .inference.contrasts import method_named
from .inference.prediction import bare_rows
from .inference.simulation import Distribution
from .measures.singularity import singular_note
from .results import CrossedLMResults
from .solve import prepare


class CrossedLM(MixedLM):
    """A linear mixed model with any number of crossed or nested random terms.

    Build one with `smc.mixedlm`, or from arrays with `MixedLM`'s own arguments.
    """

    fe_pen = re_pen = cov_pen = None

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

    def _set_up(
        self, design: Design | Recipe, use_sqrt: bool = True, origin: str = "formula", rows: int = 0
    ) -> "CrossedLM":
        """A recipe alone, with the `origin` and number of `rows` that it had, makes a model without data."""
        self._design = design if isinstance(design, Design) else None
        self._recipe = design.recipe if isinstance(design, Design) else design
        self._origin = self._design.source.origin if self._design else origin
        self._layout = layout = Layout(self._recipe.parts, self._origin != "formula")
        self.use_sqrt, self.reml = use_sqrt, True
        self.nobs = self.n_totobs = len(self._design) if self._design else rows
        self.k_fe, self.k_re, self.k_vc = len(self._recipe.names), len(layout.re_names), len(layout.in_vcomp)
        self.k_re2 = len(layout.entries) - self.k_vc
        self.k_params = self.k_fe + self.k_re2
        data_class = ArrayData if self._origin == "arrays" else FrameData
        self.data = data_class(self, self._recipe.names + layout.labels, layout.re_names)
        return self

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

    @property
    def _rows(self) -> Design:
        if self._design is None:
            raise without_rows()
        return self._design

    @cached_property
    def _problem(self) -> Problem:
        return prepare(self._rows)

    @property
    def formula(self) -> str:
        """The response and the fixed part, as patsy would read them. Like stock, an array model has none."""
        if self._origin != "formula":
            raise AttributeError("A model built from arrays has no formula.")
        return self._recipe.patsy_formula(self.crossed_formula)

    @property
    def crossed_formula(self) -> str:
        """The formula as it was given, with its bar terms."""
        return self._design.source.formula if self._design else str(self._recipe.formula)

    @property
    def endog(self) -> Floats | None:
        return self._design.response if self._design else None

    @property
    def exog(self) -> Floats | None:
        return self._design.fixed if self._design else None

    @property
    def weights(self) -> Floats | None:
        return self._rows.weights

    @cached_property
    def exog_re(self) -> Floats | None:
        """The columns that `cov_re` belongs to."""
        return (
            np.hstack([self._rows.parts[position].values for position in self._layout.in_cov_re]) if self.k_re else None
        )

    @cached_property
    def exog_vc(self) -> VCSpec:
        design = self._rows
        return (
            outwards.given_components(design, design.rows.group(quote(str(design.source.groups))))
            if self.k_vc
            else VCSpec([], [], [])
        )

    @cached_property
    def k_constant(self) -> int:
        columns, roots = self._rows.basis.columns, self._rows.root_weights
        constant = np.ones(self.nobs) if roots is None else roots
        return int(np.allclose(columns @ (columns.T @ constant), constant))

    @cached_property
    def _groups(self) -> Labels:
        return outwards.stock_groups(self._rows)

    @cached_property
    def groups(self) -> Any:
        """The independent groups, as in statsmodels. With crossed factors, all the rows form one."""
        return np.asarray(self._groups.levels[self._groups.codes])

    @cached_property
    def group_labels(self) -> list[Any]:
        return self._groups.levels.tolist()

    @cached_property
    def row_indices(self) -> dict[Any, list[int]]:
        return {
            label: rows.tolist() for label, rows in zip(self.group_labels, self._groups.rows_by_level(), strict=True)
        }

    n_groups = property(lambda self: len(self._groups.levels))
    endog_li = cached_property(lambda self: self.group_list(self.endog))
    exog_li = cached_property(lambda self: self.group_list(self.exog))
    exog_re_li = cached_property(lambda self: self.group_list(self.exog_re))
    exog_re2_li = cached_property(lambda self: self.exog_re_li and [block.T @ block for block in self.exog_re_li])

    def _get_init_kwds(self) -> dict[str, Any]:
        """statsmodels hands these back to the constructor, or to `from_formula` with other data."""
        formula = {"formula": self.crossed_formula} if self._origin == "formula" else {}
        return {"groups": self.groups, "use_sqrt": self.use_sqrt, "like": self, **formula}

    def _likelihood(self, reml: bool | None = None) -> StockLikelihood:
        return StockLikelihood(self._rows, self._problem, self._layout, self.reml if reml is None else reml)

    def _read(self, params: Any, profile_fe: bool) -> tuple[Floats | None, list[Floats]]:
        """As in stock, a packed vector has no fixed effects, so that they are zero unless profiled."""
        _, covariances = self._likelihood().read(params, self.use_sqrt, has_fe=False)
        return None if profile_fe else getattr(params, "fe_params", np.zeros(self.k_fe)), covariances

    def loglike(self, params: Any, profile_fe: bool = True) -> float:
        """The log likelihood with σ² profiled out, by the criterion in `reml`."""
        return float(-self._likelihood().at(*self._read(params, profile_fe)).deviance[0] / 2)

    def score(self, params: Any, profile_fe: bool = True) -> Floats:
        fixed, packed = self._likelihood().score(*self._read(params, profile_fe), self.use_sqrt)
        return packed if profile_fe else np.append(fixed, packed)

    def score_full(self, params: Any, calc_fe: bool) -> tuple[Floats, Floats, Floats]:
        return self._scores(params, calc_fe, use_sqrt=False)

    def score_sqrt(self, params: Any, calc_fe: bool = True) -> tuple[Floats, Floats, Floats]:
        return self._scores(params, calc_fe, use_sqrt=True)

    def _scores(self, params: Any, calc_fe: bool, use_sqrt: bool) -> tuple[Floats, Floats, Floats]:
        fixed, packed = self._likelihood().score(*self._read(params, profile_fe=False), use_sqrt)
        return fixed * calc_fe, packed[: self.k_re2], packed[self.k_re2 :]

    def hessian(self, params: Any) -> tuple[Floats, bool]:
        """The Hessian, and whether the covariance is singular."""
        likelihood = self._likelihood()
        fixed, covariances = likelihood.read(params, self.use_sqrt, has_fe=True)
        return likelihood.hessian(fixed, covariances), any(
            np.linalg.matrix_rank(block) < len(block) for block in covariances
        )

    def get_fe_params(self, cov_re: Any, vcomp: Any, tol: float = 1e-10) -> tuple[Floats, bool]:
        """The estimates at these relative covariances. They are right at singular ones too, so the flag is False."""
        at = self._likelihood().at(None, self._layout.split(cov_re, vcomp))
        return self._problem.fixed_transform @ at.fixed_effects[0], False

    def get_scale(self, fe_params: Any, cov_re: Any, vcomp: Any) -> float:
        return float(
            self._likelihood().at(fe_params, self._layout.split(cov_re, vcomp)).scale[0] * self._rows.mean_weight
        )

    def predict(self, params: Any, exog: Any = None) -> Floats:
        """The fixed part. For the model's own rows, that includes any offset."""
        fixed = np.asarray(getattr(params, "fe_params", params))[: self.k_fe]
        if exog is None:
            return self._rows.fixed @ fixed + (self._rows.response - self._rows.net_response)
        if self._recipe.offset or self._recipe.formula.offsets:
            raise CrossedError("The model has an offset, which a bare matrix does not give. Use the fit's predict.")
        return bare_rows(self._recipe, exog) @ fixed

    def get_distribution(self, params: Any, scale: float, exog: Any) -> Distribution:
        """An object whose `rvs` draws a response."""
        likelihood = self._likelihood()
        fixed, covariances = likelihood.read(params, use_sqrt=False, has_fe=True)
        mean = (
            np.asarray(self.exog if exog is None else exog) @ np.asarray(fixed)
            + self._rows.response
            - self._rows.net_response
        )
        return Distribution(mean, self._problem, likelihood.covariance(covariances), scale / self._rows.mean_weight)

    def fit_regularized(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Penalties are not supported. Use model.to_statsmodels().fit_regularized(...).")

    def information(self, params: Any) -> NoReturn:
        raise NotImplementedError("Use hessian(params), or cov_params() of a fit.")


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
