"""The members that results inherit from statsmodels, each made to work on any fit or to name its replacement."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from statsmodels.regression.mixed_linear_model import MixedLMParams, MixedLMResults, MixedLMResultsWrapper
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, WaldTestResults

from .. import saving
from ..adapter import effects, hypotheses
from ..adapter.likelihood import parameter_covariance
from ..adapter.private import prepare_results
from ..fit.fitted import Fit
from ..inference import prediction
from ..inference.contrasts import Contrasts, contrasts_of, fixed_covariance
from ..inference.profile import profile_at_ratios
from ..report.summary import Summary, summarise
from ..support.arrays import Floats
from ..support.errors import CrossedError

if TYPE_CHECKING:
    from ..model.linear import CrossedLM


def _refused(name: str) -> Any:
    def refuse(self: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} treats rows as independent, which they are not. Use cov_params() or parametric_bootstrap()."
        )

    return property(refuse)


class StockResults(MixedLMResults):
    model: "CrossedLM"
    cov_pen = None

    def __init__(self, model: "CrossedLM", fit: Fit, ddf: str, free: Any = None, full_output: bool = False) -> None:
        prepare_results(self)
        estimates = fit.estimates
        self.model, self._fit, self.ddf, self.freepat = model, fit, ddf, free
        self.scale, self.llf, self.nobs = estimates.scale, -estimates.deviance / 2, estimates.rows
        self.reml, self.method, self.converged = estimates.reml, "REML" if estimates.reml else "ML", estimates.converged
        self.use_t, self.use_sqrt = ddf != "asymptotic", model.use_sqrt
        self.k_fe, self.k_re, self.k_re2, self.k_vc = model.k_fe, model.k_re, model.k_re2, model.k_vc
        self.df_resid = self.nobs - self.k_fe
        record = {"converged": estimates.converged, "iterations": estimates.steps, "gain": estimates.gain}
        self.hist = [record] if full_output else None

    # Arrays are made anew on each access, so that nothing a caller does to one can change the results.
    fe_params: Any = property(lambda self: self._fit.fixed_effects.copy())
    cov_re: Any = property(lambda self: self.model._layout.cov_re(self._fit.covariances))
    cov_re_unscaled: Any = property(lambda self: self.cov_re / self.scale)
    vcomp: Any = property(lambda self: self.model._layout.vcomp(self._fit.covariances))
    fittedvalues: Any = property(lambda self: self._fit.fitted_values.copy())
    resid: Any = property(lambda self: self._fit.design.response - self._fit.fitted_values)
    bse_fe: Any = property(lambda self: np.sqrt(fixed_covariance(self._fit, self.ddf).diagonal()))
    aic: float = property(lambda self: self._fit.criteria[0])  # type: ignore[assignment]
    bic: float = property(lambda self: self._fit.criteria[1])  # type: ignore[assignment]
    k_constant: Any = property(lambda self: self.model.k_constant)
    llf: float = None  # type: ignore[assignment]

    @property
    def params(self) -> Any:
        return np.append(
            self._fit.fixed_effects, self.model._layout.pack([block / self.scale for block in self._fit.covariances])
        )

    @property
    def params_object(self) -> MixedLMParams:
        return MixedLMParams.from_components(self.fe_params, self.cov_re_unscaled, vcomp=self.vcomp / self.scale)

    @cached_property
    def _parameter_covariance(self) -> Floats:
        return parameter_covariance(self._fit, self.model._layout)

    @property
    def cov_params_default(self) -> Floats:
        return block_diag(fixed_covariance(self._fit, self.ddf), self._parameter_covariance)

    @property
    def normalized_cov_params(self) -> Floats:
        return self.cov_params_default / self.scale

    @property
    def bse_re(self) -> Any:
        """The standard errors of the covariance parameters, which are ratios to σ², times σ²."""
        units = [1.0 if entry.row is None else self.scale for entry in self.model._layout.entries]
        return np.sqrt(self._parameter_covariance.diagonal()) * units

    @cached_property
    def _contrasts(self) -> Contrasts:
        return contrasts_of(self._fit, self.ddf)

    @property
    def df_resid_inference(self) -> Floats:
        """Each fixed effect's degrees of freedom. The covariance parameters have z tests."""
        return np.append(self._contrasts.degrees(np.eye(self.k_fe)), np.full(self.k_re2 + self.k_vc, np.inf))

    @cached_property
    def random_effects(self) -> dict[Hashable, pd.Series]:
        return effects.random_effects(self._fit, self.model._layout)

    @cached_property
    def random_effects_cov(self) -> dict[Hashable, pd.DataFrame]:
        return effects.random_effects_cov(self._fit, self.model._layout)

    @property
    def hessv(self) -> Floats:
        likelihood = self.model._likelihood(self.reml)
        return likelihood.hessian(*likelihood.read(self.params_object, use_sqrt=False, has_fe=True))

    def summary(
        self,
        yname: str | None = None,
        xname_fe: Sequence[str] | None = None,
        xname_re: Sequence[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
    ) -> Summary:
        """All that lme4's summary shows, with tests by `ddf`. `xname_re` has one name for each covariance parameter."""
        layout, names = self.model._layout, {}
        if xname_re is not None:
            if len(xname_re) != len(layout.entries):
                raise CrossedError(f"xname_re should be a list of length {len(layout.entries)}.")
            names = {
                (e.position, e.row): name for e, name in zip(layout.entries, xname_re, strict=True) if e.row == e.column
            }
        return summarise(self._fit, self.ddf, alpha, self.model._origin == "formula", yname, xname_fe, names, title)

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def _constraints(self, r_matrix: Any) -> tuple[Floats, Floats, bool]:
        """R and q, and whether only fixed effects take part."""
        rows, values = hypotheses.read_constraints(r_matrix, self.model.data.param_names, self.k_fe)
        return rows, values, not rows[:, self.k_fe :].any()

    def t_test(self, r_matrix: Any, use_t: bool | None = None) -> ContrastResults:
        """Test each row of a matrix, or each constraint in a string such as "x = 0, a = b"."""
        rows, values, only_fixed = self._constraints(r_matrix)
        if not only_fixed:
            return hypotheses.t_results(rows @ self.params, values, np.sqrt(self.cov_params(rows).diagonal()), None)
        rows, use_t = rows[:, : self.k_fe], self.use_t if use_t is None else use_t
        contrasts = contrasts_of(self._fit, "satterthwaite") if use_t and self.ddf == "asymptotic" else self._contrasts
        return hypotheses.t_results(
            contrasts.estimates(rows), values, contrasts.errors(rows), contrasts.degrees(rows) if use_t else None
        )

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """Test all the constraints at once: by F under `ddf`, or by χ². A covariance of your own has infinite df."""
        (rows, values, only_fixed), use_f = self._constraints(r_matrix), self.use_t if use_f is None else use_f
        if only_fixed and cov_p is None and invcov is None and df_constraints is None:
            contrasts = self._contrasts if use_f else replace(self._contrasts, method="asymptotic")
            rank, degrees, statistic, _ = contrasts.f_test(rows[:, : self.k_fe], values)
            return hypotheses.wald_results(statistic, rank, degrees if use_f else None, scalar)
        covariance = np.asarray(self.cov_params() if cov_p is None else cov_p)
        covariance = rows[:, : len(covariance)] @ covariance @ rows[:, : len(covariance)].T
        test = hypotheses.plain_wald(rows @ self.params - values, covariance, invcov, df_constraints)
        return hypotheses.wald_results(*test, np.inf if use_f else None, scalar)

    def wald_test_terms(
        self, skip_single: bool = False, extra_constraints: Any = None, combine_terms: Any = None, scalar: bool = True
    ) -> WaldTestResults:
        """Test each term's coefficients, as they are coded. `anova()` gives tests that do not depend on the coding."""
        return hypotheses.term_tests(self, self._fit, skip_single, extra_constraints or (), combine_terms or ())

    def t_test_pairwise(
        self, term_name: str, method: Any = "hs", alpha: float = 0.05, factor_labels: Any = None
    ) -> MultiCompResult:
        return hypotheses.pairwise_tests(self, self._fit, term_name, method, alpha, factor_labels)

    def predict(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        random: prediction.Random = False,
        new_levels: str = "raise",
        offset: Any = None,
    ) -> Any:
        """The fixed part, with any offset. `random=True` adds all the random effects, and a list those of some factors.

        `new_levels="zero"` gives an unseen level an effect of zero. A row with a missing value is NaN.
        """
        cases = self._cases(exog, transform, offset)
        values = prediction.predict(cases, random, new_levels)
        return (
            values
            if cases.index is None or (exog is None and self.model._origin == "arrays")
            else pd.Series(values, cases.index)
        )

    def get_prediction(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        random: prediction.Random = False,
        new_levels: str = "raise",
        offset: Any = None,
        weights: Any = None,
    ) -> prediction.Prediction:
        """`predict` with standard errors and intervals, through `.summary_frame()`.

        The interval for an observation adds the residual variance over `weights`, and that of each effect left out.
        """
        return prediction.predict_with_errors(
            self._cases(exog, transform, offset), random, new_levels, self.ddf, weights
        )

    def _cases(self, exog: Any, transform: bool, offset: Any) -> prediction.Cases:
        return prediction.cases_of(self._fit, exog, transform and self.model._origin == "formula", offset)

    def profile_re(
        self,
        re_ix: Any,
        vtype: str,
        num_low: int = 5,
        dist_low: float = 1.0,
        num_high: int = 5,
        dist_high: float = 1.0,
        **fit_kwargs: Any,
    ) -> Floats:
        """Rows of a variance and its profile log likelihood, on statsmodels' grid. `confint()` gives the interval."""
        layout, parts = self.model._layout, self._fit.recipe.parts
        choices: dict[Any, tuple[int, int]] = {parts[position].component: (position, 0) for position in layout.in_vcomp}
        if vtype != "vc":
            choices = dict(
                enumerate((position, row) for position in layout.in_cov_re for row in range(len(parts[position].names)))
            )
        if vtype not in ("re", "vc") or re_ix not in choices:
            raise CrossedError(f"vtype must be 're' or 'vc', and re_ix one of {list(choices)}.")
        position, row = choices[re_ix]
        variance = self._fit.covariances[position][row, row]
        if dist_low >= variance:
            raise CrossedError(
                f"dist_low is too large: the variance is {variance:g}. Try a smaller value, or confint()."
            )
        steps = np.append(np.linspace(-dist_low, 0, num_low + 1), np.linspace(0, dist_high, num_high + 1)[1:])
        return profile_at_ratios(self._fit, position, row, (variance + steps) / self.scale)

    def remove_data(self) -> None:
        """Drop every row. The estimates, their tests, the summary and predictions for new rows still work."""
        if self._fit.has_rows:
            stripped = saving.restore_results(
                saving.results_record(self, with_rows=False), self._fit.recipe.scope.names
            )
            self.__dict__ = stripped.__dict__

    def __deepcopy__(self, memo: Any = None) -> Any:
        """The wrapper passes this call on, so the copy is wrapped. The fit never changes, and can be shared."""
        twin = object.__new__(type(self))
        twin.__dict__ = {name: value for name, value in vars(self).items() if not name.startswith("random_effects")}
        prepare_results(twin)
        return MixedLMResultsWrapper(twin)

    def __reduce__(self) -> tuple[Any, ...]:
        return saving.restore_results, (saving.results_record(self, self._fit.has_rows),)

    score_obsv, covjac, covjhj, bsejac, bsejhj = map(_refused, ("score_obsv", "covjac", "covjhj", "bsejac", "bsejhj"))

    def bootstrap(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Resampling rows is wrong for grouped data. Use parametric_bootstrap().")

    def get_nlfun(self, fun: Any) -> NoReturn:
        raise NotImplementedError("Use parametric_bootstrap(n, statistic=fun) for a function of the parameters.")

    def initialize(self, model: Any, params: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Results never change once made. Use update() or model.fit() for new ones.")
