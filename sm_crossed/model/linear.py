"""The linear model: statsmodels' MixedLM, on this package's design and engine."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Unpack

import numpy as np
from scipy.linalg import block_diag, solve_triangular
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams, MixedLMResults, VCSpec
from statsmodels.tools.rng_qrng import check_random_state

from ..adapter import inwards, outwards
from ..adapter.inwards import check_start, most_steps_of, refuse_unknown, with_free_pattern
from ..adapter.private import ModelArrays, results_inside
from ..covariance import spectrum
from ..design import Labels, Source, build_design, caller_names, source_of
from ..fit.estimates import pattern_covariance
from ..fit.kind import Options
from ..fit.population import Population
from ..fit.prior import check_prior
from ..fit.response import IndependentNormal
from ..fit.robust import robust_options
from ..formula import quote
from ..inference.resampling import seeds_for
from ..kinds import kind_of
from ..kinds.linear.fit import check_kenward_roger
from ..kinds.linear.likelihood import Likelihood, LinearProblem
from ..kinds.linear.optimum import prepare
from ..results.fits import CrossedLMResults
from ..support import CrossedError, Floats, record
from ..support.choices import CovType, Ddf, Missing, NoOthers, OptimiserOptions, Prior, Scheme, Solver
from .common import CommonModel, roots_of, warn_about


@record
class Distribution:
    """`mean` is Xβ, and `noise` is a population with no fixed effects."""

    mean: Floats
    noise: Population

    def rvs(self, n: Any = None, rng: Any = None) -> Floats:
        """One draw of all the rows. As in statsmodels, `n` is ignored, and no `rng` means NumPy's global state."""
        seed = int.from_bytes(check_random_state(rng).bytes(16))
        return self.mean + self.noise.draw(seeds_for(1, seed))[0]


class StockModel(CommonModel, MixedLM):
    """The members that statsmodels has, each made to work on any design or to name its replacement."""

    fe_pen = re_pen = cov_pen = None
    reml = True
    n_totobs = property(lambda self: self.nobs)
    k_re = property(lambda self: len(self._layout.re_names))
    k_vc = property(lambda self: len(self._layout.in_vcomp))
    k_re2 = property(lambda self: len(self._layout.entries) - self.k_vc)
    k_params = property(lambda self: self.k_fe + self.k_re2)

    @cached_property
    def _problem(self) -> LinearProblem:
        if not self._rows.source.is_plain_linear:
            raise NotImplementedError(
                "statsmodels' parameters cannot describe a residual structure, a dispersion or known variances. "
                "Use the llf, cov_params() and simulate() of a fit."
            )
        # Outside a fit, nothing would refine a sampled likelihood, or state its error.
        return prepare(self._rows, "exact")

    @cached_property
    def exog_vc(self) -> VCSpec:
        if not self.k_vc:
            return VCSpec([], [], [])
        return outwards.given_components(self._rows, self._rows.rows.group(quote(str(self._rows.source.groups))))

    @cached_property
    def _groups(self) -> Labels:
        return outwards.stock_groups(self._rows)

    @cached_property
    def groups(self) -> Any:
        """The independent groups, as in statsmodels. With crossed factors, all the rows form one."""
        return np.asarray(self._groups.levels[self._groups.codes])

    @cached_property
    def row_indices(self) -> dict[Any, list[int]]:
        return dict(zip(self.group_labels, map(np.ndarray.tolist, self._groups.rows_by_level()), strict=True))

    group_labels = cached_property(lambda self: self._groups.levels.tolist())
    n_groups = property(lambda self: len(self._groups.levels))
    endog_li = cached_property(lambda self: self.group_list(self.endog))
    exog_li = cached_property(lambda self: self.group_list(self.exog))
    exog_re_li = cached_property(lambda self: self.group_list(self.exog_re))
    exog_re2_li = cached_property(lambda self: self.exog_re_li and [block.T @ block for block in self.exog_re_li])

    def _get_init_kwds(self) -> dict[str, Any]:
        """statsmodels hands these back to the constructor, or to `from_formula` with other data."""
        formula = {"formula": self.crossed_formula} if self._origin == "formula" else {}
        return {"groups": self.groups, "use_sqrt": self.use_sqrt, "like": self, **formula}

    def _read(self, params: Any, use_sqrt: bool, has_fe: bool) -> tuple[Floats, list[Floats]]:
        """The fixed effects, which are zero if a vector lacks them, and each random term's covariance over σ²."""
        width = len(self._problem.basis.transform)  # A model that stock cannot describe is refused here.
        if isinstance(params, MixedLMParams):
            return params.fe_params, self._layout.split(params.cov_re, params.vcomp)
        fixed, packed = np.split(np.asarray(params, dtype=float), [width * has_fe])
        return fixed if has_fe else np.zeros(width), self._layout.unpack(packed, use_sqrt)

    def _at(self, fixed: Floats | None, covariances: list[Floats]) -> Likelihood:
        """σ² is profiled out. With no `fixed` effects given, so are they."""
        problem = self._problem
        held = None
        if fixed is not None:
            held = np.eye(self.k_fe)[None], solve_triangular(problem.basis.transform, np.asarray(fixed, float))[None]
        covariance = pattern_covariance(problem.pattern, roots_of(covariances), 1 / self._rows.mean_weight)
        return Likelihood(problem, problem.responses(self._rows.net_response[None]), self.reml, covariance, held=held)

    def loglike(self, params: Any, profile_fe: bool = True) -> float:
        """The log likelihood with σ² profiled out, by the criterion in `reml`."""
        fixed, covariances = self._read(params, self.use_sqrt, has_fe=False)
        return float(-self._at(None if profile_fe else fixed, covariances).deviance[0] / 2)

    def score(self, params: Any, profile_fe: bool = True) -> Floats:
        """The gradient of `loglike`. The parameters are as in statsmodels."""
        return np.concatenate(self._scores(params, True, self.use_sqrt, profile_fe)[1 if profile_fe else 0 :])

    def score_full(self, params: Any, calc_fe: bool) -> tuple[Floats, Floats, Floats]:
        """The gradient in the fixed effects, in `cov_re` and in `vcomp`, as in statsmodels."""
        return self._scores(params, calc_fe, use_sqrt=False)

    def score_sqrt(self, params: Any, calc_fe: bool = True) -> tuple[Floats, Floats, Floats]:
        """As `score_full`, in the square roots of the covariances."""
        return self._scores(params, calc_fe, use_sqrt=True)

    def _scores(
        self, params: Any, calc_fe: bool, use_sqrt: bool, profile_fe: bool = False
    ) -> tuple[Floats, Floats, Floats]:
        fixed, covariances = self._read(params, self.use_sqrt, has_fe=False)
        at = self._at(None if profile_fe else fixed, covariances)
        packed = np.einsum("sij,ij->s", self._directions()[0], at.covariance_gradient[0]) / -2
        if use_sqrt:
            packed = packed @ self._sqrt_jacobian(covariances)
        # The multiplier is −X′V⁻¹(y − Xβ), for the orthonormal X.
        in_fixed = np.linalg.solve(self._problem.basis.transform.T, -at.multiplier[0]) / at.scale[0]
        return in_fixed * calc_fe, packed[: self.k_re2], packed[self.k_re2 :]

    def _directions(self) -> Floats:
        """The change in the engine's Σ for each packed parameter, in the engine's order."""
        pattern = self._problem.pattern
        directions = np.zeros((1, pattern.parameter_count, pattern.width, pattern.width))
        for part, term in zip(self._recipe.random_terms, pattern.terms, strict=True):
            basis = term.structure.linear_basis()
            if basis is None or term.structure.shares_correlations:
                raise NotImplementedError(
                    f"score and hessian do not cover {part}. Use loglike, or cov_params() of a fit."
                )
            inverse = np.linalg.inv(term.transform)
            directions[0, term.parameters, term.columns, term.columns] = inverse @ basis @ inverse.T
        return directions * self._rows.mean_weight

    def _sqrt_jacobian(self, covariances: list[Floats]) -> Floats:
        """The packed values are quadratic in the factors' entries, so a central difference is exact."""
        roots = self._layout.pack([_cholesky(covariance) for covariance in covariances])

        def packed(values: Floats) -> Floats:
            return self._layout.pack(self._layout.unpack(values, use_sqrt=True))

        return np.array([packed(roots + step) - packed(roots - step) for step in np.eye(len(roots))]).T / 2

    def hessian(self, params: Any) -> tuple[Floats, bool]:
        """The Hessian, in the covariances themselves and not their roots, and whether one of them is singular."""
        fixed, covariances = self._read(params, self.use_sqrt, has_fe=True)
        at = self._at(fixed, covariances)
        directions = self._directions()
        quadratic, products = (part[0] for part in at.residual_products(directions))
        with_fixed = products[:, :-1]  # covariance parameters × p
        # The first and second derivatives of the residual sum of squares, whose logarithm is in the deviance.
        slopes = np.append(-2 * at.multiplier[0], products[:, -1])
        squares = np.block([[np.linalg.inv(at.fixed_covariance[0]), with_fixed.T], [with_fixed, quadratic]])
        hessian = (2 * squares - np.outer(slopes, slopes) / at.residual_sum[0]) / at.scale[0]
        hessian[self.k_fe :, self.k_fe :] -= at.trace_products(directions)[0]
        to_data = block_diag(np.linalg.inv(self._problem.basis.transform), np.eye(len(quadratic)))
        singular = any(np.linalg.matrix_rank(block) < len(block) for block in covariances)
        return to_data.T @ hessian @ to_data / -2, singular

    def get_fe_params(self, cov_re: Any, vcomp: Any, tol: float = 1e-10) -> tuple[Floats, bool]:
        """The estimates at these relative covariances. They are right at singular ones too, so the flag is False."""
        at = self._at(None, self._layout.split(cov_re, vcomp))
        return self._problem.basis.transform @ at.fixed_effects[0], False

    def get_scale(self, fe_params: Any, cov_re: Any, vcomp: Any) -> float:
        """The estimate of σ² at these fixed effects and relative covariances."""
        return float(self._at(fe_params, self._layout.split(cov_re, vcomp)).scale[0] * self._rows.mean_weight)

    def get_distribution(self, params: Any, scale: float, exog: Any) -> Distribution:
        """An object whose `rvs` draws a response."""
        fixed, covariances = self._read(params, use_sqrt=False, has_fe=True)
        mean = np.asarray(self.exog if exog is None else exog) @ np.asarray(fixed)
        roots = [scale**0.5 * root for root in roots_of(covariances)]
        noise = Population(self._rows, self._problem.pattern, np.zeros(self.k_fe), roots, IndependentNormal(scale))
        return Distribution(mean, noise)

    def fit_regularized(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Penalties are not supported. Use model.to_statsmodels().fit_regularized(...).")


def _cholesky(covariance: Floats) -> Floats:
    """A lower triangular factor, which a singular matrix has too."""
    axes, sds = spectrum(covariance)
    upper = np.asarray(np.linalg.qr((axes * sds).T, mode="r"))
    return upper.T * np.where(upper.diagonal() < 0, -1, 1)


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
