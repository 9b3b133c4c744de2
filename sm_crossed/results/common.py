"""The methods that the results of every kind of model have. Each delegates to a function of a `Fitted`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal, Self, Unpack

import numpy as np
import pandas as pd

from ..design import Design, caller_names
from ..fit.fitted import SINGULAR_TOLERANCE, Fitted
from ..fit.robust import cluster_name, with_errors_of
from ..inference.coefficients import part_table
from ..inference.imputation import impute
from ..inference.intervals import intervals
from ..inference.means.marginal_means import Names
from ..inference.resampling import Bootstrap, Seed, bootstrap, level_influence, row_influence, seeds_for
from ..inference.smooths import smooth_table
from ..inference.tests import ratios
from ..inference.tests.f_tests import term_table, type_named
from ..measures import effects
from ..measures.singularity import Simplification, Singularity, simplify, singularity
from ..support import CrossedError, CrossedWarning, Floats, warn
from ..support.choices import Changes, Ddf, PartName
from .means import MarginalMeans, MeansMethods
from .measures import MeasureMethods
from .plots import PlotMethods
from .prediction import PredictionMethods
from .simulation import SimulationMethods
from .updating import MODEL_ARGUMENTS, updated_design


class CommonMethods(MeansMethods, MeasureMethods, PlotMethods, PredictionMethods, SimulationMethods):
    _population: Any = property(lambda self: self._fit.population)

    def _fit_design(self, design: Design) -> Fitted:
        return with_errors_of(self._fit.refit(design), self._fit)

    def _means(self, factors: Names, by: Names, at: Any, ddf: Ddf | None, alpha: float, **options: Any) -> Any:
        return MarginalMeans.of(self._fit, factors, by, at, self._method(ddf), alpha, **options)

    def _sibling(self, **options: Any) -> Callable[[Fitted], Any]:
        """Makes results like these of another fit. It holds no rows, so a worker process can be sent it."""
        return partial(type(self.model)._results_of, use_sqrt=self.model.use_sqrt, options={**self._options, **options})

    def coef_table(
        self,
        ddf: Ddf | None = None,
        alpha: float = 0.05,
        *,
        part: Literal["mean", "dispersion", "zero_inflation", "hurdle", "shape", "thresholds", "nominal"] = "mean",
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """The coefficients, with their tests and intervals.

        Parameters
        ----------
        ddf : {"auto", "satterthwaite", "kenward-roger", "asymptotic"}, optional
            By default the fit's own.
        alpha : float
            0.05 gives 95% intervals.
        part : {"mean", "dispersion", "zero_inflation", "hurdle", "shape", "thresholds", "nominal"}
            Whose coefficients. A dispersion or a zero part has z tests, unless it has random effects.
        exponentiate : bool
            Give odds or rate ratios, with standard errors by the delta method.

        Returns
        -------
        DataFrame
            `estimate, se, df, t, p, lower, upper`, a row a coefficient. With infinite `df`, `t` is z.

        Examples
        --------
        >>> fit.coef_table(alpha=0.01)
        """
        return part_table(self._fit, part, self._method(ddf), alpha, exponentiate)

    def smooth_table(self) -> pd.DataFrame:
        """Each smooth's effective df, Wood's test that it is zero, and a check that its `k` is large enough.

        Returns
        -------
        DataFrame
            `edf, max_edf, ref_df, F, p, k_index, k_p`, a row a smooth, with `chisq` for `F` in a generalised model.
            A `k_index` under 1, with a small `k_p` and an `edf` near `max_edf`, calls for a larger `k`.

        Examples
        --------
        >>> fit.smooth_table().loc["s(time)", "edf"]
        """
        return smooth_table(self._fit)

    def varcorr(self) -> pd.DataFrame:
        """The random effects' variances with their SDs, and their covariances with their correlations.

        Returns
        -------
        DataFrame
            `group, term1, term2, vcov, sdcor`, as in lme4. `term2` is missing on the rows of variances.

        Examples
        --------
        >>> fit.varcorr().query("group == 'subject'")
        """
        return effects.covariance_table(self._fit.recipe, self._fit.covariances, self._fit.residual_row)

    def ranef(self, group: str | None = None) -> pd.DataFrame:
        """Each level's effects: their conditional modes, and their SDs given the fixed effects.

        Parameters
        ----------
        group : str, optional
            One grouping factor, in place of all.

        Returns
        -------
        DataFrame
            `group, level, term, estimate, sd`.

        Examples
        --------
        >>> fit.ranef("item").nlargest(3, "estimate")
        """
        return effects.effect_table(self._fit, self._groupings(group))

    def ranef_cov(self, group: str | None = None) -> pd.DataFrame:
        """The covariance of the errors in predicting a factor's effects, with the fixed effects' uncertainty.

        Parameters
        ----------
        group : str, optional
            Needed if the model has several grouping factors.

        Returns
        -------
        DataFrame
            Square, and labelled by level; with several effects a level, by level and term.

        Examples
        --------
        >>> errors = fit.ranef_cov("variety")
        >>> errors.loc["A", "A"] + errors.loc["B", "B"] - 2 * errors.loc["A", "B"]  # of the difference A - B
        """
        return effects.prediction_error_covariance(self._fit, self._grouping(group))

    def residual_cov(self, level: Hashable = None) -> pd.DataFrame:
        """The covariance of one subject's residuals, labelled by visit.

        Parameters
        ----------
        level : optional
            A level of the structure's `by`, or an id, for that subject's own visits.

        Examples
        --------
        >>> fit.residual_cov("placebo")
        """
        return self._fit.residual_cov(level)

    def coef(self, group: str | None = None) -> pd.DataFrame:
        """The fixed effects plus one factor's random effects, a row a level.

        Parameters
        ----------
        group : str, optional
            Needed if the model has several grouping factors.

        Examples
        --------
        >>> fit.coef("subject")["so"]
        """
        return effects.coefficients_by_level(self._fit, self._grouping(group))

    def update(
        self,
        formula: str | None = None,
        data: Any = None,
        reml: bool | None = None,
        *,
        subset: Any = None,
        **arguments: Unpack[Changes],
    ) -> Self:
        """A new fit, with some things changed.

        Parameters
        ----------
        formula : str, optional
            A dot stands for what the old formula has on that side.
        data : table, optional
            In place of the old data.
        reml : bool, optional
            By default the fit's own criterion.
        subset : mask or index labels, optional
            The rows to keep, of those that the fit has. A mask may cover the data's rows, or the fitted ones, as
            `resid` does.
        **arguments
            Any other argument of the model or of its `fit`, such as `weights`, `hurdle`, `family` or `ddf`. None takes
            one away. Those that are not named are kept.

        Examples
        --------
        >>> fit.update(". ~ . + x - (1 | item)")
        >>> fit.update(subset=fit.resid.abs() < 1)
        >>> fit.update(residual="ar1(visit | id)")
        """
        of_model = {name: value for name, value in arguments.items() if name in MODEL_ARGUMENTS}
        design = updated_design(self.model._rows, formula, data, subset, of_model, caller_names())
        options = dict(self._options) if reml is None else {**self._options, "reml": reml}
        forbids_correction = not options.get("reml", True) or arguments.get("cov_type") == "CR2"
        if str(options.get("ddf")).lower() == "kenward-roger" and forbids_correction:
            options["ddf"] = "satterthwaite"
        if "cov_type" in arguments:
            options.pop("cluster", None)
        options |= {name: value for name, value in arguments.items() if name not in of_model}
        given = {name: value for name, value in options.items() if value is not None}
        return type(self.model)._of(design, use_sqrt=self.model.use_sqrt).fit(**given)

    def is_singular(self, tol: float = SINGULAR_TOLERANCE) -> bool:
        """lme4's test for a covariance on its boundary, made free of units, origin and column order.

        Parameters
        ----------
        tol : float
            The least SD, relative to the residual's, that counts as more than zero.

        Examples
        --------
        >>> final = fit.simplify().fit if fit.is_singular() else fit
        """
        return self._fit.is_singular(tol)

    def singularity(self, tol: float = SINGULAR_TOLERANCE) -> Singularity:
        """A report on each degenerate term: `.terms`, `.components`, and `.suggestion`, the next simpler formula.

        Parameters
        ----------
        tol : float
            As in `is_singular`.

        Examples
        --------
        >>> fit.update(fit.singularity().suggestion)
        """
        return singularity(self._fit, tol)

    def simplify(self, tol: float = SINGULAR_TOLERANCE, alpha: float = 0.05) -> Simplification:
        """Simplify the random terms until the fit is not singular. The result has `.fit`, `.formula` and `.steps`.

        Parameters
        ----------
        tol : float
            As in `is_singular`.
        alpha : float
            Dropped correlations are restored if they are significant at this level.

        Examples
        --------
        >>> fit.simplify().fit.summary()
        """
        fit = self._fit
        # The simpler model has the effects of `free` in its formula, and must not choose other clusters for itself.
        options: dict[str, Any] = {"free": None} if self._options.get("free") else {}
        if fit.robust:
            options["cluster"] = cluster_name(fit.design, fit.robust.cluster)
        return simplify(fit, tol, alpha, self._sibling(**options))

    def anova(
        self,
        type: Literal[1, 2, 3, "I", "II", "III"] = 3,
        ddf: Ddf | None = None,
        *,
        test: Literal["F", "lrt"] = "F",
        part: PartName = "mean",
    ) -> pd.DataFrame:
        """Tests of the fixed terms, a row a term: `num_df, den_df, F, p`.

        Parameters
        ----------
        type : {3, 2, 1}
            Each term given all others, given those that do not contain it, or given those before it.
        ddf : str, optional
            The method for the df, by default the fit's. A generalised model has Wald's `chisq`, `num_df` × F.
        test : {"F", "lrt"}
            "lrt" refits by ML without each term of type 3, and gives the columns of `drop1`.
        part : {"mean", "dispersion", "zero_inflation", "hurdle", "nominal"}
            The formula whose terms are tested. Without random effects, a dispersion or zero part has χ² tests.

        Examples
        --------
        >>> fit.anova(3, test="lrt")
        """
        kind = type_named(type)
        if str(test).lower() == "f":
            return term_table(self._fit, kind, self._method(ddf), part)
        if str(test).lower() != "lrt":
            raise CrossedError(f"test must be 'F' or 'lrt', not {test!r}.")
        if kind != 3 or ddf is not None or part != "mean":
            raise CrossedError(
                "test='lrt' is of type 3, for the mean, and has no ddf. For others, use drop1() or smc.anova()."
            )
        return ratios.likelihood_ratios(self._fit)

    def drop1(self) -> pd.DataFrame:
        """Likelihood-ratio tests by ML, a row for the model without each fixed term that no other contains.

        Examples
        --------
        >>> fit.drop1()[["chisq", "df", "p"]]
        """
        return ratios.drop_fixed_terms(self._fit)

    def ranova(self) -> pd.DataFrame:
        """Likelihood-ratio tests by the fit's own criterion, a row for the model without each random effect.

        Examples
        --------
        >>> fit.ranova()[["chisq", "df", "p"]]
        """
        return ratios.drop_random_terms(self._fit)

    def confint(
        self,
        method: Literal["profile", "bootstrap", "wald"] = "profile",
        alpha: float = 0.05,
        *,
        parameters: str | Sequence[str] | None = None,
        n: int = 1000,
        seed: Seed = None,
        n_jobs: int | None = None,
    ) -> pd.DataFrame:
        """Intervals for the SDs, the correlations, the residuals' or the family's parameters, and the fixed effects.

        Parameters
        ----------
        method : {"profile", "bootstrap", "wald"}
            Profiles are of the ML deviance, as in lme4, and are too narrow with few groups. The bootstrap allows for
            that. Wald intervals are NaN for SDs and correlations. They use normal quantiles, unless the fit's `ddf`
            corrects its errors, as Kenward and Roger's method and a generalised model's default do. With robust
            errors or a prior, every method gives the fixed effects their t intervals.
        alpha : float
            0.05 gives 95% intervals.
        parameters : str or list, optional
            Some rows, such as ``"sd_Intercept|subject"``, in place of all.
        n, seed, n_jobs
            As in `parametric_bootstrap`.

        Returns
        -------
        DataFrame
            `lower, upper`, a row a parameter.

        Examples
        --------
        >>> fit.confint(parameters=["sigma", "so"])
        """
        return intervals(
            self._fit, method, self.ddf, alpha, parameters, lambda fit: bootstrap(fit, seeds_for(n, seed), n_jobs, None)
        )

    def parametric_bootstrap(
        self, n: int = 1000, seed: Seed = None, n_jobs: int | None = 1, *, statistic: Callable[[Any], Any] | None = None
    ) -> Bootstrap:
        """Refit simulated responses. The result has `.draws`, `.estimate`, `.failed` and `.conf_int()`.

        Parameters
        ----------
        n : int
            The number of replicates.
        seed : int or numpy.random.Generator, optional
            The same seed gives the same draws for any `n_jobs`, and the same responses as `simulate`.
        n_jobs : int
            The number of processes, as in joblib.
        statistic : callable, optional
            Takes each refit to a number, a Series or a table, in place of the parameters.

        Examples
        --------
        >>> fit.parametric_bootstrap(1000, seed=1, statistic=lambda refit: refit.icc()).conf_int()
        """
        as_results = self._sibling()
        measured = None if statistic is None else lambda fit: statistic(as_results(fit))
        found = bootstrap(self._fit, seeds_for(n, seed), n_jobs, measured)
        if self._fit.robust:
            warn(
                "The bootstrap draws from the model's own covariance, so its spread is not robust as CR2's errors are.",
                CrossedWarning,
            )
        return found

    def impute(self, n: int = 20, seed: Seed = None, *, shift: Any = 0.0, n_jobs: int | None = 1) -> list[pd.DataFrame]:
        """Copies of the model's table, with its missing responses drawn from the model.

        A draw is given the observed rows of its levels and of its subject, and each copy has parameters of its own.
        Only rows that the table has are filled, so it needs one for each missed visit.

        Parameters
        ----------
        n : int
            The number of copies. Each costs a refit.
        seed : int or numpy.random.Generator, optional
            The same seed gives the same random numbers for any `shift` and any `n_jobs`.
        shift : float, str or vector
            Added to the linear predictor of each imputed row, for a tipping point: a number, or a column.
        n_jobs : int
            The number of processes, as in joblib.

        Returns
        -------
        list of DataFrame
            For `smc.pool`. The response's column keeps its form: for ``log(y)``, it holds y.

        Examples
        --------
        >>> tables = fit.impute(50, seed=1, shift=2.0 * (data.arm == "active"))
        >>> smc.pool([fit.update(data=table) for table in tables]).coef_table()
        """
        return impute(self._fit, seeds_for(n, seed), shift, n_jobs)

    def resid_quantile(self, seed: Seed = None) -> pd.Series:
        """Each response against its prediction from the other rows, as a score that is standard normal under the model.

        In a linear model, it is NaN for a row that has a coefficient of its own.

        Parameters
        ----------
        seed : int or numpy.random.Generator, optional
            For the randomisation that a discrete response needs.

        Examples
        --------
        >>> fit.resid_quantile(seed=1).groupby(data.condition).std()
        """
        return self._by_row(self._fit.quantile_residuals(np.random.default_rng(seeds_for(1, seed)[0])))

    def _by_row(self, values: Floats) -> Any:
        return pd.Series(values, self._fit.design.index)

    def influence(self, group: str | bool | None = None, n_jobs: int | None = 1) -> pd.DataFrame:
        """How far each level of a factor, or each row, moves the fit.

        Parameters
        ----------
        group : str or False, optional
            The factor whose levels are left out in turn. False, or a model with no factor, gives single rows.
        n_jobs : int
            The number of processes, as in joblib.

        Returns
        -------
        DataFrame
            For levels, Cook's distance `cooks_d` and each DFBETAS, `dfb_...`. For rows, `leverage`,
            `student_resid` and `cooks_d`.

        Examples
        --------
        >>> fit.influence("subject").nlargest(3, "cooks_d")
        """
        if group is False or (group is None and not self._fit.recipe.factors):
            return row_influence(self._fit)
        grouping = self._factor(None if group is True else group)
        codes = self._fit.design.codes_of(grouping)
        return level_influence(self._fit, codes, grouping.labels.rename(grouping.name), n_jobs)
