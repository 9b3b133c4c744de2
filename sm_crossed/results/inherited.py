"""The members that all results inherit from statsmodels, each made to work on any fit or to name its replacement."""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, WaldTestResults

from ..adapter import hypotheses, outwards
from ..adapter.layout import ParamsLayout
from ..adapter.private import prepare_results
from ..fit.fitted import Fitted
from ..fit.uncertainty import Uncertainty
from ..inference.coefficients import fixed_covariance
from ..inference.tests.f_tests import Tester
from ..kinds import kind_of
from ..report.summary import Summary, summarise
from ..support import CrossedError, Floats
from .base import SavingMembers


def _refused(name: str) -> Any:
    def refuse(self: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} treats rows as independent, which they are not. Use cov_params() or parametric_bootstrap()."
        )

    return property(refuse)


class InheritedMembers(SavingMembers, LikelihoodModelResults):
    """`params` has the fixed effects, the random terms' covariance parameters, then any other coefficients."""

    # These hide statsmodels' lazy properties.
    llf: float = np.nan
    aic: float = cast(Any, property(lambda self: self._fit.criteria[0]))
    bic: float = cast(Any, property(lambda self: self._fit.criteria[1]))
    if TYPE_CHECKING:  # statsmodels computes these, and its wrapper labels them.
        bse: pd.Series
        tvalues: pd.Series
        pvalues: pd.Series

        def conf_int(self, alpha: float = 0.05) -> pd.DataFrame: ...

    def __init__(self, model: Any, fit: Fitted, options: Mapping[str, Any], full_output: bool = False) -> None:
        prepare_results(self)
        estimates = fit.estimates
        self._model = model
        self._fit = fit
        self._options = options
        self.ddf = kind_of(fit.recipe).ddf_for(fit.recipe, options)
        self.use_t = self.ddf != "asymptotic"
        self.scale = estimates.scale
        self.llf = -estimates.deviance / 2
        self.llf_error = estimates.deviance_error / 2
        self.nobs = estimates.rows
        self.reml = estimates.reml
        self.method = "REML" if estimates.reml else "ML"
        self.cov_type = "CR2" if fit.robust else "nonrobust"
        self.converged = estimates.converged
        self.k_fe = model.k_fe
        self.df_resid = estimates.sample_size - self.k_fe
        record = {"converged": estimates.converged, "iterations": estimates.steps, "gain": estimates.gain}
        self.hist = [record] if full_output else None

    @property
    def model(self) -> Any:
        """Once a later fit has set the model to another criterion, these results keep a copy with their own."""
        if self._model.reml != self.reml:
            self._model = copy(self._model)
            self._model.reml = self.reml
        return self._model

    @property
    def _layout(self) -> ParamsLayout:
        return self._model._layout

    # Arrays are made anew on each access, so that nothing a caller does to one can change the results.
    fe_params: pd.Series = property(lambda self: self._fit.fixed_effects.copy())
    bse_fe: pd.Series = property(lambda self: np.sqrt(fixed_covariance(self._fit, self.ddf).diagonal()))
    cov_re: pd.DataFrame = property(lambda self: self._layout.cov_re(self._fit.covariances))
    vcomp: Any = property(lambda self: self._layout.vcomp(self._fit.covariances))
    fittedvalues: pd.Series = property(lambda self: self._fit.fitted_values.copy())
    resid: pd.Series = property(lambda self: self._fit.response_residuals.copy())
    k_constant: Any = property(lambda self: self.model.k_constant)

    @property
    def _relative_covariances(self) -> list[Floats]:
        return [covariance / self.scale for covariance in self._fit.covariances]

    @property
    def params(self) -> pd.Series:
        others = [parameter.estimate for parameter in self._fit.other_coefficients]
        return np.concatenate([self._fit.fixed_effects, self._layout.pack(self._relative_covariances), others])

    @cached_property
    def _parameter_covariance(self) -> Floats:
        """That of each packed covariance parameter with the coefficients of `Uncertainty`, and then with each other."""
        fit = self._fit
        if not fit.recipe.random_terms:
            return np.empty((0, len(self.params)))
        errors = fit.variance_errors
        root = self._layout.changes(self._relative_covariances, errors.covariances)
        return root @ np.hstack([errors.coefficients, root.T])

    @property
    def _joint_uncertainty(self) -> Uncertainty:
        """That of all the `params`, with the covariance parameters last."""
        uncertainty = self._fit.uncertainty(self._fit.method_for_errors(self.ddf))
        with_coefficients, among = np.hsplit(self._parameter_covariance, [len(uncertainty.coefficients)])
        return uncertainty.extended(self._layout.pack(self._relative_covariances), with_coefficients, among)

    def _variances_last(self, rows: Floats) -> Floats:
        fixed, variances, others = np.hsplit(rows, [self.k_fe, self.k_fe + len(self._layout.entries)])
        return np.hstack([fixed, others, variances])

    @property
    def cov_params_default(self) -> Floats:
        return self._joint_uncertainty.covariance_of(self._variances_last(np.eye(len(self.params))))

    @property
    def normalized_cov_params(self) -> Floats:
        return self.cov_params_default / self.scale

    @property
    def bse_re(self) -> pd.Series:
        """The standard errors of the covariance parameters in `params`, times σ² for those that are ratios to it."""
        units = [1.0 if entry.row is None else self.scale for entry in self._layout.entries]
        return np.sqrt(self.cov_params_default.diagonal()[self.k_fe : self.k_fe + len(units)]) * units

    @property
    def df_resid_inference(self) -> Floats:
        """Each coefficient's degrees of freedom. The covariance parameters have z tests."""
        uncertainty = self._fit.uncertainty(self.ddf)
        return np.insert(uncertainty.degrees(uncertainty.transform), [self.k_fe] * len(self._layout.entries), np.inf)

    @cached_property
    def random_effects(self) -> dict[Hashable, pd.Series]:
        return outwards.random_effects(self._fit, self._layout)

    @cached_property
    def random_effects_cov(self) -> dict[Hashable, pd.DataFrame]:
        return outwards.random_effects_cov(self._fit, self._layout)

    def summary(
        self,
        yname: str | None = None,
        xname_fe: Sequence[str] | None = None,
        xname_re: Sequence[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
    ) -> Summary:
        """All that lme4's summary shows. It prints as text, and has `.as_html()` and `.as_latex()`.

        Parameters
        ----------
        yname, xname_fe, xname_re, title : optional
            Other names for the response, the fixed effects, each covariance parameter, and the whole.
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> print(fit.summary())
        """
        layout = self._layout
        names = {}
        if xname_re is not None:
            if len(xname_re) != len(layout.entries):
                raise CrossedError(f"xname_re should be a list of length {len(layout.entries)}.")
            pairs = zip(layout.entries, xname_re, strict=True)
            names = {(entry.position, entry.row): name for entry, name in pairs if entry.row == entry.column}
        formula = None
        if self.model._origin == "formula":
            # The caller's own text is the shortest, unless an argument has added or changed a random term.
            is_whole = all(part.origin in ("bar", "smooth") for part in self._fit.recipe.random_terms)
            formula = self.model.crossed_formula if is_whole else str(self._fit.recipe.formula)
        return summarise(self._fit, self.ddf, alpha, formula, yname, xname_fe, names, title)

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def _constraints(self, r_matrix: Any) -> tuple[Floats, Floats]:
        """R and q in Rθ = q, over all the `params`."""
        return hypotheses.read_constraints(r_matrix, self.model.data.param_names, self.k_fe)

    def _for_rows(self, rows: Floats, ddf: str) -> tuple[Uncertainty, Floats]:
        """What tests some rows over the `params`, and the rows as it takes them. Only coefficients have finite df."""
        if self._has_variances(rows):
            return self._joint_uncertainty, self._variances_last(rows)
        return self._fit.uncertainty(ddf), self._variances_last(rows)[:, : rows.shape[1] - len(self._layout.entries)]

    def _has_variances(self, rows: Floats) -> bool:
        return bool(rows[:, self.k_fe : self.k_fe + len(self._layout.entries)].any())

    def t_test(self, r_matrix: Any, use_t: bool | None = None) -> ContrastResults:
        """Test each of some linear hypotheses, under the fit's `ddf`.

        Parameters
        ----------
        r_matrix : str, matrix or (matrix, values)
            A matrix may cover the fixed effects alone.
        use_t : bool, optional
            False gives z tests.

        Examples
        --------
        >>> fit.t_test("x = 0, a = b")
        """
        rows, values = self._constraints(r_matrix)
        use_t = (self.use_t if use_t is None else use_t) and not self._has_variances(rows)
        ddf = self._method("auto") if use_t and self.ddf == "asymptotic" else self.ddf
        uncertainty, rows = self._for_rows(rows, ddf)
        degrees = uncertainty.degrees(uncertainty.gradients(rows)) if use_t else None
        return hypotheses.t_results(uncertainty.estimates(rows), values, uncertainty.errors(rows), degrees)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """Test some linear hypotheses at once: by F under the fit's `ddf`, or by χ².

        Parameters
        ----------
        r_matrix : str, matrix or (matrix, values)
            As in `t_test`.
        cov_p, invcov, df_constraints : optional
            As in statsmodels. A covariance of your own has infinite df.
        use_f : bool, optional
            False gives χ².
        scalar : bool
            False gives the statistic as a 1 × 1 array.

        Examples
        --------
        >>> fit.wald_test("a = 0, b = 0")
        """
        rows, values = self._constraints(r_matrix)
        use_f = self.use_t if use_f is None else use_f
        if cov_p is None and invcov is None and df_constraints is None:
            uncertainty, rows = self._for_rows(rows, self.ddf)
            tester = Tester(self._fit, uncertainty if use_f else replace(uncertainty, method="asymptotic"))
            rank, degrees, statistic, _ = tester.f_test(rows, values)
            return hypotheses.wald_results(statistic, rank, degrees if use_f else None, scalar)
        covariance = np.asarray(self.cov_params() if cov_p is None else cov_p)
        covariance = rows[:, : len(covariance)] @ covariance @ rows[:, : len(covariance)].T
        excess = rows @ self.params - values
        inverse = np.linalg.pinv(covariance) if invcov is None else invcov
        rank = df_constraints or np.linalg.matrix_rank(covariance)
        return hypotheses.wald_results(float(excess @ inverse @ excess / rank), rank, np.inf if use_f else None, scalar)

    def wald_test_terms(
        self, skip_single: bool = False, extra_constraints: Any = None, combine_terms: Any = None, scalar: bool = True
    ) -> WaldTestResults:
        """Test each term's coefficients, as they are coded. `anova()` gives tests that do not depend on the coding.

        Parameters
        ----------
        skip_single, extra_constraints, combine_terms, scalar
            As in statsmodels.

        Examples
        --------
        >>> fit.wald_test_terms().table
        """
        return hypotheses.term_tests(self, self._fit, skip_single, extra_constraints or (), combine_terms or ())

    def t_test_pairwise(
        self, term_name: str, method: Any = "hs", alpha: float = 0.05, factor_labels: Any = None
    ) -> MultiCompResult:
        """Compare each pair of a factor's levels, by its own coefficients. `emmeans` allows for interactions.

        Parameters
        ----------
        term_name, method, alpha, factor_labels
            As in statsmodels.

        Examples
        --------
        >>> fit.t_test_pairwise("condition").result_frame
        """
        return hypotheses.pairwise_tests(self, self._fit, term_name, method, alpha, factor_labels)

    # These need a likelihood that is a sum over rows.
    score_obsv, covjac, covjhj, bsejac, bsejhj = map(_refused, ("score_obsv", "covjac", "covjhj", "bsejac", "bsejhj"))

    def get_nlfun(self, fun: Any) -> NoReturn:
        raise NotImplementedError("Use parametric_bootstrap(n, statistic=fun) for a function of the parameters.")

    def bootstrap(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Resampling rows is wrong for grouped data. Use parametric_bootstrap().")

    def initialize(self, model: Any, params: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Results never change once made. Use update() or model.fit() for new ones.")
