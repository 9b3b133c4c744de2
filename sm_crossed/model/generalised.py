"""The generalised mixed model."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NoReturn, Unpack, cast

import numpy as np

from ..adapter.inwards import most_steps_of, refuse_unknown
from ..design import caller_names, source_of
from ..families import Family, describe_family
from ..fit.kind import Options
from ..fit.prior import check_prior
from ..fit.robust import robust_options
from ..kinds import kind_of
from ..kinds.generalised.optimum import deviance_at
from ..kinds.generalised.setup import Prepared, family_of, prepare
from ..results.fits import CrossedGLMResults
from ..support import CrossedError, Floats
from ..support.choices import (
    CovType,
    FamilyName,
    FamilyObject,
    LinkName,
    LinkObject,
    Missing,
    Nagq,
    NoOthers,
    OptimiserOptions,
    Prior,
    Scheme,
    Solver,
)
from .common import CommonModel, roots_of, warn_about


class CrossedGLM(CommonModel):
    """A generalised linear mixed model with any number of crossed or nested random terms.

    Build one with `smc.mixedglm`.
    """

    _results_class = CrossedGLMResults

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Build a generalised model from a formula, with smc.mixedglm(formula, data, family).")

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        family: FamilyName | FamilyObject,
        *,
        link: LinkName | LinkObject | None = None,
        weights: Any = None,
        offset: Any = None,
        subset: Any = None,
        missing: Missing = "drop",
        dispersion: str | None = None,
        zero_inflation: str | None = None,
        hurdle: str | None = None,
        nominal: str | None = None,
        contrasts: Scheme | Mapping[str, Any] | None = None,
        covariances: dict[str, Any] | None = None,
        eval_env: Any = None,
        **unknown: Unpack[NoOthers],
    ) -> "CrossedGLM":
        """A generalised mixed model from an lme4 formula.

        Parameters
        ----------
        formula : str
            Such as ``"correct ~ x + (x | subject) + (1 | item)"``. It is evaluated as Python code.
            A censored response is ``interval(lower, upper)``.
        data : table
            A pandas, polars or Arrow table, or a dict of columns. It is never changed.
        family : str, statsmodels family or smc.Family
            "binomial", "betabinomial", "poisson", "negativebinomial", "nbinom1", "gamma", "inversegaussian",
            "lognormal", "weibull", "tweedie", "gaussian", "t", "beta", "orderedbeta" or "ordinal". An object brings
            its own link, and any fixed `alpha`.
        link : str, optional
            By default the logit for proportions and ratings, the identity for "gaussian" and "t", and else the log.
        weights : str or vector, optional
            The trials of a binomial proportion. Otherwise they multiply the rows' log densities.
        offset : str or vector, optional
            Added to the linear predictor.
        subset, missing, contrasts, covariances, eval_env
            As in `smc.mixedlm`.
        dispersion, zero_inflation, hurdle : str, optional
            One-sided formulas, as in glmmTMB. Their random effects and smooths are independent of the mean's.
        nominal : str, optional
            For "ordinal": a one-sided formula of predictors that move each threshold on its own, as in `clm`.

        Examples
        --------
        >>> smc.mixedglm("correct ~ so + (so | subject) + (1 | item)", data, "binomial").fit()
        >>> smc.mixedglm("count ~ x + (1 | site)", data, "negativebinomial", zero_inflation="~ 1").fit()
        """
        refuse_unknown("mixedglm", unknown)
        name, link_name, alpha = describe_family(family, link)
        submodels = {"dispersion": dispersion, "zero_inflation": zero_inflation, "hurdle": hurdle, "nominal": nominal}
        source = source_of(
            formula,
            data,
            caller_names(eval_env),
            {"weights": weights, "offset": offset},
            subset=subset,
            missing=missing,
            family=name,
            link=link_name,
            fixed_dispersion=alpha,
            own_family=family if isinstance(family, Family) else None,
            submodels=submodels,
            contrasts=contrasts,
            covariances=covariances,
        )
        model = cls._from_source(source)
        chosen = family_of(model._recipe)
        if not model._missing_response and np.ptp(model._rows.response) > 0:
            # A bad value is named at once. A constant may only hold the place of a response, for `assume`.
            chosen.observe(model._rows)
        return model

    @property
    def family(self) -> str:
        """The family's name."""
        return self._recipe.family

    @property
    def link(self) -> str:
        """The link's name."""
        return self._recipe.link

    def fit(
        self,
        nagq: Nagq = "auto",
        *,
        reml: bool | None = None,
        ddf: Literal["auto", "satterthwaite", "asymptotic"] | None = None,
        prior: Prior | None = None,
        solver: Solver = "auto",
        cov_type: CovType = "nonrobust",
        cluster: str | None = None,
        full_output: bool = False,
        **optimiser: Unpack[OptimiserOptions],
    ) -> CrossedGLMResults:
        """Fit by maximum likelihood or REML.

        Parameters
        ----------
        nagq : int, "ep" or "auto"
            1 is Laplace's approximation, and a larger number that many quadrature points a dimension, for one
            grouping factor or nested ones. "ep" is expectation propagation, for any design. "auto" gives Laplace's
            fit, unless a better one would move an estimate by over 0.1 standard errors; then it uses quadrature with
            enough points where that applies, and otherwise "ep".
        reml : bool, optional
            True integrates the fixed effects out, as glmmTMB does. It takes Laplace's approximation. The default is
            maximum likelihood, unless the model has smooths.
        ddf : {"auto", "satterthwaite", "asymptotic"}, optional
            "auto" is "satterthwaite": errors that allow for few levels, with t and F tests. It changes no estimate.
            "asymptotic" gives z and χ² tests. The default is "auto", but `fit(nagq=1)` alone gives glmer's z tests.
        prior : {"weak"}, optional
            Weak penalties that keep coefficients finite under separation, and covariances off their
            boundary. `llf` and all likelihood ratios leave them out.
        solver, cov_type, cluster, full_output
            As in the `fit` of a model from `smc.mixedlm`.
        **optimiser
            `maxiter` caps its steps. `start_params` changes nothing.

        Returns
        -------
        CrossedGLMResults
            Inside statsmodels' wrapper, which passes everything on.

        Examples
        --------
        >>> model.fit(nagq=15).coef_table(exponentiate=True)
        """
        options: dict[str, Any] = dict(optimiser)
        kind = kind_of(self._recipe)
        kept: dict[str, Any] = {"nagq": nagq, "reml": reml, "ddf": ddf, "prior": prior, "solver": solver}
        kept |= robust_options(self._design_to_fit(), cov_type, cluster, ddf)
        check_prior(prior)
        kind.ddf_for(self._recipe, kept)
        options.pop("start_params", None)  # statsmodels' MICE passes one, but the optimiser has its own.
        reml = kind.reml_for(self._recipe, reml)
        fit = kind.fit(self._design_to_fit(), Options(nagq, most_steps_of(options), solver, reml, prior))
        warn_about(fit, "maxiter" in options)
        return cast(CrossedGLMResults, self._results(fit, kept, full_output))

    def loglike(self, params: Any, nagq: int | Literal["ep"] = 1) -> float:
        """The marginal log-likelihood at any parameters.

        Parameters
        ----------
        params : array_like
            In the order and units of a fit's `params`.
        nagq : int or "ep"
            As in `fit`. 1 is Laplace's approximation.

        Examples
        --------
        >>> model.loglike(fit.params, fit.nagq)
        """
        prepared = self._prepared
        values = np.asarray(params, dtype=float)
        first = len(self._recipe.names)
        last = first + len(self._layout.entries)
        count = last + prepared.problem.own_count
        if values.shape != (count,) or not np.isfinite(values).all():
            raise CrossedError(f"params must be {count} finite numbers, in the order of a fit's params.")
        roots = roots_of(self._layout.unpack(values[first:last]))
        state = prepared.state_of(roots, np.concatenate([values[:first], values[last:]]))
        return -deviance_at(prepared, state, nagq) / 2

    @cached_property
    def _prepared(self) -> Prepared:
        # Outside a fit, nothing would refine a sampled likelihood, or state its error.
        return prepare(self._design_to_fit(), "exact")

    def score(self, params: Any) -> NoReturn:
        """Refused: the engine's derivatives are in parameters of its own."""
        raise NotImplementedError("Use differences of loglike(). A fit's converged says whether the score is zero.")

    def hessian(self, params: Any) -> NoReturn:
        """Refused, as `score` is."""
        raise NotImplementedError("Use cov_params() of a fit.")

    def to_statsmodels(self) -> NoReturn:
        """Refused: only linear models have a counterpart there."""
        raise NotImplementedError("statsmodels' MixedLM is for linear models. Keep this one, from smc.mixedglm.")

    def predict(self, params: Any, exog: Any = None) -> Floats:
        """The mean at random effects of zero, as a fit's `predict` gives it. `exog` has the fixed columns."""
        recipe = self._recipe
        if type(family_of(recipe)).mean is not Family.mean:
            raise NotImplementedError(
                "In this family, or with a zero part, the fixed columns alone do not give the mean, so tools such as "
                "marginaleffects cannot predict. Use the predict(), get_prediction() or emmeans() of a fit."
            )
        return family_of(recipe).link.inverse(super().predict(params, exog))

    def _get_init_kwds(self) -> NoReturn:
        raise NotImplementedError(
            "A generalised model cannot be rebuilt from arrays, as statsmodels' Mediation would. Use a fit's update(), "
            "or parametric_bootstrap(statistic=) for a function of its estimates."
        )
