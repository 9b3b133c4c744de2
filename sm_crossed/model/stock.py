"""The members that a model inherits from statsmodels, each made to work on any design or to name its replacement."""

from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from scipy.linalg import block_diag, solve_triangular
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams, VCSpec
from statsmodels.tools.rng_qrng import check_random_state

from ..adapter import outwards
from ..covariance import spectrum
from ..design.tables.values import Labels
from ..fit.estimates import pattern_covariance
from ..fit.population import Population
from ..fit.response import IndependentNormal
from ..formula import quote
from ..inference.resampling.bootstrap import seeds_for
from ..kinds.linear.likelihood import Likelihood
from ..kinds.linear.optimum import prepare
from ..kinds.linear.problem import LinearProblem
from ..support.types import Floats, record
from .common import CommonModel, roots_of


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
    def group_labels(self) -> list[Any]:
        return self._groups.levels.tolist()

    @cached_property
    def row_indices(self) -> dict[Any, list[int]]:
        return dict(zip(self.group_labels, map(np.ndarray.tolist, self._groups.rows_by_level()), strict=True))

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
        width = len(self._problem.fixed_transform)  # A model that stock cannot describe is refused here.
        if isinstance(params, MixedLMParams):
            return params.fe_params, self._layout.split(params.cov_re, params.vcomp)
        fixed, packed = np.split(np.asarray(params, dtype=float), [width * has_fe])
        return fixed if has_fe else np.zeros(width), self._layout.unpack(packed, use_sqrt)

    def _at(self, fixed: Floats | None, covariances: list[Floats]) -> Likelihood:
        """σ² is profiled out. With no `fixed` effects given, so are they."""
        problem = self._problem
        held = None
        if fixed is not None:
            held = np.eye(self.k_fe)[None], solve_triangular(problem.fixed_transform, np.asarray(fixed, float))[None]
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
        in_fixed = np.linalg.solve(self._problem.fixed_transform.T, -at.multiplier[0]) / at.scale[0]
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
        to_data = block_diag(np.linalg.inv(self._problem.fixed_transform), np.eye(len(quadratic)))
        singular = any(np.linalg.matrix_rank(block) < len(block) for block in covariances)
        return to_data.T @ hessian @ to_data / -2, singular

    def get_fe_params(self, cov_re: Any, vcomp: Any, tol: float = 1e-10) -> tuple[Floats, bool]:
        """The estimates at these relative covariances. They are right at singular ones too, so the flag is False."""
        at = self._at(None, self._layout.split(cov_re, vcomp))
        return self._problem.fixed_transform @ at.fixed_effects[0], False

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
