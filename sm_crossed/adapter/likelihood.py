"""The log likelihood and its derivatives at any parameters, and the response's distribution, as stock gives them."""

from typing import Any, NoReturn

import numpy as np
from scipy.linalg import solve_triangular
from statsmodels.regression.mixed_linear_model import MixedLMParams
from statsmodels.tools.rng_qrng import check_random_state

from ..covariance import spectrum
from ..design.assembly import Design
from ..fit.estimates import pattern_covariance
from ..fit.population import Population
from ..inference.resampling.bootstrap import seeds_for
from ..kinds.linear.likelihood import Likelihood
from ..kinds.linear.problem import LinearProblem
from ..support.errors import CrossedError
from ..support.types import Floats, record
from .layout import ParamsLayout


@record
class StockLikelihood:
    """Covariances are relative to σ², which is profiled out. With no `fixed` effects given, so are they."""

    design: Design
    problem: LinearProblem
    layout: ParamsLayout
    reml: bool

    def read(self, params: Any, use_sqrt: bool, has_fe: bool) -> tuple[Floats | None, list[Floats]]:
        """The fixed effects, if they are given, and each random term's covariance."""
        if isinstance(params, MixedLMParams):
            return params.fe_params if has_fe else None, self.layout.split(params.cov_re, params.vcomp)
        values = np.asarray(params, dtype=float)
        width = self.design.fixed.shape[1] * has_fe
        return values[:width] if has_fe else None, self.layout.unpack(values[width:], use_sqrt)

    def covariance(self, covariances: list[Floats]) -> Floats:
        """The engine's Σ."""
        return pattern_covariance(self.problem.pattern, roots_of(covariances), 1 / self.design.mean_weight)

    def at(self, fixed: Floats | None, covariances: list[Floats]) -> Likelihood:
        transform = self.problem.fixed_transform
        held = None
        if fixed is not None:
            held = np.eye(len(transform))[None], solve_triangular(transform, np.asarray(fixed, dtype=float))[None]
        responses = self.problem.responses(self.design.net_response[None])
        return Likelihood(self.problem, responses, self.reml, self.covariance(covariances), held=held)

    def _directions(self) -> Floats:
        """The change in the engine's Σ for each packed parameter, in the engine's order."""
        pattern = self.problem.pattern
        directions = np.zeros((1, pattern.parameter_count, pattern.width, pattern.width))
        for part, term in zip(self.design.recipe.random_terms, pattern.terms, strict=True):
            basis = term.structure.linear_basis()
            if basis is None or term.structure.shares_correlations:
                raise NotImplementedError(
                    f"score and hessian do not cover {part}. Use loglike, or cov_params() of a fit."
                )
            inverse = np.linalg.inv(term.transform)
            directions[0, term.parameters, term.columns, term.columns] = inverse @ basis @ inverse.T
        return directions * self.design.mean_weight

    def _fixed_score(self, at: Likelihood) -> Floats:
        """X′V⁻¹(y − Xβ), for the orthonormal X."""
        return -at.multiplier[0]

    def score(self, fixed: Floats | None, covariances: list[Floats], use_sqrt: bool) -> tuple[Floats, Floats]:
        """For the fixed effects, and for the packed covariance parameters."""
        at = self.at(fixed, covariances)
        score = np.einsum("sij,ij->s", self._directions()[0], at.covariance_gradient[0]) / -2
        if use_sqrt:
            score = score @ self._sqrt_jacobian(covariances)
        fixed_score = np.linalg.solve(self.problem.fixed_transform.T, self._fixed_score(at)) / at.scale[0]
        return fixed_score, score

    def _sqrt_jacobian(self, covariances: list[Floats]) -> Floats:
        """The packed values are quadratic in the factors' entries, so a central difference is exact."""
        roots = self.layout.pack([_cholesky(covariance) for covariance in covariances])

        def packed(values: Floats) -> Floats:
            return self.layout.pack(self.layout.unpack(values, use_sqrt=True))

        return np.array([packed(roots + step) - packed(roots - step) for step in np.eye(len(roots))]).T / 2

    def hessian(self, fixed: Floats | None, covariances: list[Floats]) -> Floats:
        """In the fixed effects and the packed covariances themselves, not their roots."""
        at = self.at(fixed, covariances)
        directions = self._directions()
        quadratic, products = (part[0] for part in at.residual_products(directions))
        with_fixed = products[:, :-1]  # covariance parameters × p
        # The first and second derivatives of the residual sum of squares, whose logarithm is in the deviance.
        slopes = np.append(2 * self._fixed_score(at), products[:, -1])
        squares = np.block([[np.linalg.inv(at.fixed_covariance[0]), with_fixed.T], [with_fixed, quadratic]])
        hessian = (2 * squares - np.outer(slopes, slopes) / at.residual_sum[0]) / at.scale[0]
        width = with_fixed.shape[1]
        hessian[width:, width:] -= at.trace_products(directions)[0]
        to_data = np.eye(len(hessian))
        to_data[:width, :width] = np.linalg.inv(self.problem.fixed_transform)
        return to_data.T @ hessian @ to_data / -2


def roots_of(covariances: list[Floats]) -> list[Floats]:
    """A factor of each of the caller's covariance matrices, whatever the units of its columns."""
    roots = []
    for covariance in covariances:
        sizes = np.sqrt(abs(covariance.diagonal())) + 1e-300
        scaled = covariance / sizes / sizes[:, None]
        if np.linalg.eigvalsh(scaled)[0] < -1e-8:
            raise CrossedError("A covariance matrix must be positive semidefinite, and a variance cannot be negative.")
        axes, sds = spectrum(scaled)
        roots.append(sizes[:, None] * axes * sds)
    return roots


def _cholesky(covariance: Floats) -> Floats:
    """A lower triangular factor, which a singular matrix has too."""
    axes, sds = spectrum(covariance)
    upper = np.asarray(np.linalg.qr((axes * sds).T, mode="r"))
    return upper.T * np.where(upper.diagonal() < 0, -1, 1)


def _refused(name: str) -> Any:
    def refuse(self: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} treats rows as independent, which they are not. Use cov_params() or parametric_bootstrap()."
        )

    return property(refuse)


class WithoutRowScores:
    """The members of statsmodels' results that need a likelihood that is a sum over rows."""

    score_obsv, covjac, covjhj, bsejac, bsejhj = map(_refused, ("score_obsv", "covjac", "covjhj", "bsejac", "bsejhj"))

    def get_nlfun(self, fun: Any) -> NoReturn:
        raise NotImplementedError("Use parametric_bootstrap(n, statistic=fun) for a function of the parameters.")


@record
class Distribution:
    """`mean` is Xβ, and `noise` is a population with no fixed effects."""

    mean: Floats
    noise: Population

    def rvs(self, n: Any = None, rng: Any = None) -> Floats:
        """One draw of all the rows. As in statsmodels, `n` is ignored, and no `rng` means NumPy's global state."""
        seed = int.from_bytes(check_random_state(rng).bytes(16))
        return self.mean + self.noise.draw(seeds_for(1, seed))[0]
