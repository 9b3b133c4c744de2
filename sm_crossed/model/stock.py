"""The members that a model inherits from statsmodels, each made to work on any design or to name its replacement."""

from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from statsmodels.regression.mixed_linear_model import MixedLM, VCSpec

from ..adapter import outwards
from ..adapter.likelihood import Distribution, StockLikelihood, roots_of
from ..design.tables.values import Labels
from ..fit.population import Population
from ..fit.response import IndependentNormal
from ..formula import quote
from ..kinds.linear.optimum import prepare
from ..kinds.linear.problem import LinearProblem
from ..support.types import Floats
from .common import CommonModel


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
        design = self._rows
        return (
            outwards.given_components(design, design.rows.group(quote(str(design.source.groups))))
            if self.k_vc
            else VCSpec([], [], [])
        )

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

    @property
    def _likelihood(self) -> StockLikelihood:
        return StockLikelihood(self._rows, self._problem, self._layout, self.reml)

    def _read(self, params: Any, profile_fe: bool) -> tuple[Floats | None, list[Floats]]:
        """As in stock, a packed vector has no fixed effects, so that they are zero unless profiled."""
        _, covariances = self._likelihood.read(params, self.use_sqrt, has_fe=False)
        return None if profile_fe else getattr(params, "fe_params", np.zeros(self.k_fe)), covariances

    def loglike(self, params: Any, profile_fe: bool = True) -> float:
        """The log likelihood with σ² profiled out, by the criterion in `reml`."""
        return float(-self._likelihood.at(*self._read(params, profile_fe)).deviance[0] / 2)

    def score(self, params: Any, profile_fe: bool = True) -> Floats:
        """The gradient of `loglike`. The parameters are as in statsmodels."""
        fixed, packed = self._likelihood.score(*self._read(params, profile_fe), self.use_sqrt)
        return packed if profile_fe else np.append(fixed, packed)

    def score_full(self, params: Any, calc_fe: bool) -> tuple[Floats, Floats, Floats]:
        """The gradient in the fixed effects, in `cov_re` and in `vcomp`, as in statsmodels."""
        return self._scores(params, calc_fe, use_sqrt=False)

    def score_sqrt(self, params: Any, calc_fe: bool = True) -> tuple[Floats, Floats, Floats]:
        """As `score_full`, in the square roots of the covariances."""
        return self._scores(params, calc_fe, use_sqrt=True)

    def _scores(self, params: Any, calc_fe: bool, use_sqrt: bool) -> tuple[Floats, Floats, Floats]:
        fixed, packed = self._likelihood.score(*self._read(params, profile_fe=False), use_sqrt)
        return fixed * calc_fe, packed[: self.k_re2], packed[self.k_re2 :]

    def hessian(self, params: Any) -> tuple[Floats, bool]:
        """The Hessian, and whether the covariance is singular."""
        likelihood = self._likelihood
        fixed, covariances = likelihood.read(params, self.use_sqrt, has_fe=True)
        singular = any(np.linalg.matrix_rank(block) < len(block) for block in covariances)
        return likelihood.hessian(fixed, covariances), singular

    def get_fe_params(self, cov_re: Any, vcomp: Any, tol: float = 1e-10) -> tuple[Floats, bool]:
        """The estimates at these relative covariances. They are right at singular ones too, so the flag is False."""
        at = self._likelihood.at(None, self._layout.split(cov_re, vcomp))
        return self._problem.fixed_transform @ at.fixed_effects[0], False

    def get_scale(self, fe_params: Any, cov_re: Any, vcomp: Any) -> float:
        """The estimate of σ² at these fixed effects and relative covariances."""
        return float(
            self._likelihood.at(fe_params, self._layout.split(cov_re, vcomp)).scale[0] * self._rows.mean_weight
        )

    def get_distribution(self, params: Any, scale: float, exog: Any) -> Distribution:
        """An object whose `rvs` draws a response."""
        likelihood = self._likelihood
        fixed, covariances = likelihood.read(params, use_sqrt=False, has_fe=True)
        design = self._rows
        mean = np.asarray(self.exog if exog is None else exog) @ np.asarray(fixed)
        roots = [scale**0.5 * root for root in roots_of(covariances)]
        pattern = self._problem.pattern
        return Distribution(mean, Population(design, pattern, np.zeros(self.k_fe), roots, IndependentNormal(scale)))

    def fit_regularized(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Penalties are not supported. Use model.to_statsmodels().fit_regularized(...).")
