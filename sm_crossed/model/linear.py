"""The model: statsmodels' MixedLM, on this package's design and engine."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMResults, VCSpec

from ..adapter import inwards, outwards
from ..adapter.inwards import check_start, most_steps_of, refuse_unknown, with_free_pattern
from ..adapter.private import ModelArrays, results_inside
from ..design.build import build_design
from ..design.source import Source, caller_names, source_of
from ..fit.kind import Options
from ..fit.prior import check_prior
from ..fit.robust import robust_options
from ..kinds import kind_of
from ..kinds.linear.fit import check_kenward_roger
from ..results.fits import CrossedLMResults
from ..support.choices import CovType, Ddf, Missing, NoOthers, OptimiserOptions, Prior, Scheme, Solver
from ..support.errors import CrossedError
from ..support.types import Floats
from .common import warn_about
from .stock import StockModel


class CrossedLM(StockModel):
    """A linear mixed model with any number of crossed or nested random terms.

    Build one with `smc.mixedlm`, or from arrays with `MixedLM`'s own arguments.
    """

    _results_class = CrossedLMResults

    def __init__(
        self,
        endog: Any,
        exog: Any,
        groups: Any,
        exog_re: Any = None,
        exog_vc: VCSpec | None = None,
        use_sqrt: bool = True,
        missing: Missing = "none",
        *,
        like: "CrossedLM | None" = None,
        formula: str | None = None,
    ) -> None:
        """`like` and `formula` serve statsmodels' cloning: the random terms, weights and offset are `like`'s."""
        if like:
            if groups is not like.groups or exog_re is not None or exog_vc is not None:
                raise CrossedError("A clone keeps its model's random effects. For others, build a new model.")
            _refuse_resampled_rows(like, endog, exog)
            source = inwards.source_like(like._rows, endog, exog)
        else:
            source = inwards.source_of_arrays(endog, exog, groups, exog_re, exog_vc, missing)
        self._arrays = ModelArrays.of(build_design(source))
        self.use_sqrt = use_sqrt

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        re_formula: str | None = None,
        vc_formula: Mapping[str, str] | None = None,
        subset: Any = None,
        use_sparse: bool = False,
        missing: Missing = "drop",
        *,
        groups: Any = None,
        weights: Any = None,
        offset: Any = None,
        contrasts: Scheme | Mapping[str, Any] | None = None,
        residual: str | None = None,
        dispersion: str | None = None,
        covariances: Mapping[str, Any] | None = None,
        variances: Any = None,
        eval_env: Any = None,
        use_sqrt: bool = True,
        like: "CrossedLM | None" = None,
        **unknown: Unpack[NoOthers],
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
        contrasts
            How factors are coded everywhere in the formula: "treatment", "sum", "deviation", "helmert", "sdif" or
            "poly"; or a dict that gives each factor one of those, or a DataFrame with its levels as rows.
        residual
            A correlation among the residuals of one id, such as ``"us(visit | id)"``. The structures are `us`, `cs`,
            `toep`, `ar1` and `ou`. ``by = arm`` inside the brackets gives each arm its own parameters.
        dispersion
            A formula for the log of the residual SD, such as ``"~ sex"``.
        covariances
            For a grouping factor, a known covariance among its levels: a labelled square DataFrame, or the result of
            `smc.pedigree`, as in ``{"animal": A}``.
        variances
            Known sampling variances, in place of an estimated σ², for a meta-analysis: a column's name, a vector, or a
            covariance matrix over the data's rows. That is an array, a sparse one, or a DataFrame labelled as they are.
        eval_env
            Where the formula finds names that are not columns: a dict, or a depth as in statsmodels.

        Examples
        --------
        >>> smc.mixedlm("logrt ~ so + (1 + so | subject) + (1 | item)", smc.datasets.reading_times()).fit()
        """
        refuse_unknown("mixedlm", unknown)
        if like:
            return _Recoded(like, replace(like._rows.source.with_data(data), formula=formula))
        vectors = {"groups": groups, "weights": weights, "offset": offset, "variances": variances}
        source = source_of(
            formula,
            data,
            caller_names(eval_env),
            vectors,
            subset,
            re_formula=re_formula,
            vc_formula=vc_formula,
            missing=missing,
            contrasts=contrasts,
            residual=residual,
            covariances=covariances,
            submodels={"dispersion": dispersion},
        )
        return cls._from_source(source, use_sqrt)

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
        ddf: Ddf = "auto",
        prior: Prior | None = None,
        solver: Solver = "auto",
        cov_type: CovType = "nonrobust",
        cluster: str | None = None,
        **fit_kwargs: Unpack[OptimiserOptions],
    ) -> CrossedLMResults:
        """Fit by REML or ML.

        Parameters
        ----------
        reml : bool
            False fits by maximum likelihood.
        ddf : {"auto", "satterthwaite", "kenward-roger", "asymptotic"}
            The degrees of freedom for all tests of the fixed effects. "auto" is Kenward and Roger's method for a REML
            fit with `residual` and no smooths, and otherwise Satterthwaite's.
        prior : {"weak"}, optional
            Weak penalties that keep the random terms' covariances off their
            boundary. `llf` and all likelihood ratios leave them out.
        solver : {"auto", "exact", "iterative"}
            "auto" chooses by estimated cost. The iterative solver is for huge crossed factors; see `llf_error`.
        cov_type : {"nonrobust", "CR2"}
            "CR2" gives cluster-robust errors with Satterthwaite's df, to every test and interval of the fixed effects.
        cluster : str, optional
            The column whose levels are independent. By default, the factor that holds all the others.
        free : MixedLMParams, optional
            As in statsmodels, but only to ask for a diagonal `cov_re`.
        full_output : bool
            Keep the optimiser's record in `hist`.
        start_params, method, niter_sa, do_cg, **fit_kwargs
            There is one optimiser, with its own start and tolerance, so these change nothing. `maxiter` caps its steps.
        fe_pen, cov_pen
            Refused: use `to_statsmodels()`.

        Returns
        -------
        CrossedLMResults
            Inside statsmodels' wrapper, which passes everything on.

        Examples
        --------
        >>> model.fit(ddf="kenward-roger").summary()
        """
        kind = kind_of(self._recipe)
        most_steps = most_steps_of(fit_kwargs)
        if fe_pen is not None or cov_pen is not None:
            raise NotImplementedError(
                "Penalties are not supported. Use model.to_statsmodels().fit(...) for fe_pen and cov_pen."
            )
        reml = kind.reml_for(self._recipe, reml)
        options = {"reml": reml, "ddf": ddf, "prior": prior, "solver": solver, "free": free}
        options |= robust_options(self._design_to_fit(), cov_type, cluster, ddf)
        check_prior(prior)
        if kind.ddf_for(self._recipe, options) == "kenward-roger":
            check_kenward_roger(self._recipe, reml)
        starts_correlated = check_start(self._layout, self.k_fe, start_params, not self._rows.source.is_plain_linear)
        design = with_free_pattern(self._design_to_fit(), self._layout, free, starts_correlated)
        fit = kind.fit(design, Options(most_steps=most_steps, solver=solver, reml=reml, prior=prior))
        warn_about(fit, "maxiter" in fit_kwargs)
        return self._results(fit, options, full_output)

    def to_statsmodels(self) -> MixedLM:
        """The same model as a stock `MixedLM`. Refuses, naming the term, where stock cannot express it.

        Examples
        --------
        >>> model.to_statsmodels().fit_regularized(alpha=1)
        """
        if not self._rows.source.is_plain_linear:
            raise CrossedError("statsmodels' MixedLM has no residual structures, and estimates one residual variance.")
        return outwards.to_stock(self._rows, self.reml)


def _refuse_resampled_rows(like: CrossedLM, endog: Any, exog: Any) -> None:
    """`Mediation`'s bootstrap moves the rows, and leaves their groups where they were."""
    if np.shape(exog) != like.exog.shape or np.array_equal(exog, like.exog) or np.array_equal(endog, like.endog):
        return
    known = set(map(tuple, np.column_stack([like.endog, like.exog])))
    if known.issuperset(map(tuple, np.column_stack([endog, exog]))):
        raise NotImplementedError(
            "These are the model's own rows, moved away from their groups. Resampling rows is wrong for grouped data. "
            "Use Mediation's method='parametric', or parametric_bootstrap()."
        )


class _Recoded(CrossedLM):
    """A clone on other data, built when first needed.

    `Mediation` makes one with a constant exposure, which could not be fitted, just to read `exog`.
    """

    def __init__(self, like: CrossedLM, source: Source) -> None:
        self._like = like._recipe
        self._source = source
        self.use_sqrt = like.use_sqrt

    @cached_property
    def _arrays(self) -> ModelArrays:  # type: ignore[override]
        return ModelArrays.of(build_design(self._source))

    @property
    def exog(self) -> Floats:
        if "_arrays" in vars(self):
            return self._rows.fixed
        return self._like.columns(self._like.fixed, self._source.table)[:, self._like.kept]


def from_statsmodels(stock: Any) -> Any:
    """A stock `MixedLM` as a `CrossedLM`.

    Parameters
    ----------
    stock : MixedLM or its results
        Results become this package's, refitted by the same criterion.

    Examples
    --------
    >>> smc.from_statsmodels(smf.mixedlm("y ~ x", data, groups="g").fit()).coef_table()
    """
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
