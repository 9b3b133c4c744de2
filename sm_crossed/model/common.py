"""What the models of every kind share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from statsmodels.base.model import LikelihoodModel

from .. import saving
from ..adapter.private import ArrayData, FrameData, ModelArrays
from ..covariance import spectrum
from ..design import Design, Source, build_design
from ..fit.fitted import Fitted
from ..fit.robust import with_cr2
from ..inference.prediction.values import bare_rows
from ..measures.singularity import singular_note
from ..results.base import CrossedResultsWrapper
from ..results.simulation import AssumedModel, assumed_model
from ..support import ConvergenceWarning, CrossedError, Floats, FormulaError, Note, SingularFitWarning, issue, warn


class CommonModel(LikelihoodModel):
    _results_class: ClassVar[Any]
    _arrays: ModelArrays
    # Why the model cannot be fitted, if its data have no response.
    _missing_response: str | None = None
    use_sqrt = True
    reml = False
    # For saving: its class's name in a file, the witnesses of a model without rows, and the warnings on opening it.
    _saved_as: ClassVar[str]
    _witnesses: Mapping[str, Any] = {}
    _cautions: Sequence[Note] = ()

    def __init_subclass__(cls) -> None:
        """A class with results of its own is a kind of model. Its subclasses are saved as that kind."""
        if "_results_class" in vars(cls) and cls.__module__.startswith("sm_crossed."):
            cls._saved_as = cls.__name__
            saving.MODELS[cls.__name__] = cls

    @classmethod
    def _of(cls, design: Design | ModelArrays, use_sqrt: bool = True) -> Self:
        model = cls.__new__(cls)
        model._arrays = ModelArrays.of(design) if isinstance(design, Design) else design
        model.use_sqrt = use_sqrt
        return model

    @classmethod
    def _from_source(cls, source: Source, use_sqrt: bool = True) -> Self:
        """Data without the response still make a model, for `assume`."""
        try:
            return cls._of(build_design(source), use_sqrt)
        except FormulaError as error:
            try:
                model = cls._of(build_design(replace(source, has_response=False)), use_sqrt)
            except CrossedError:
                raise error from error.__cause__
            model._missing_response = str(error)
            return model

    @classmethod
    def _results_of(cls, fit: Fitted, use_sqrt: bool, options: Mapping[str, Any]) -> Any:
        """The results of a fit that was made from another one."""
        return cls._of(fit.design, use_sqrt)._results(fit, options)

    def _results(self, fit: Fitted, options: Mapping[str, Any], full_output: bool = False) -> Any:
        self.reml = fit.estimates.reml
        if options.get("cov_type") == "CR2" and not fit.robust:
            fit = with_cr2(fit, options["cluster"])
        if fit.other_names:
            self.data = FrameData(self._arrays, fit.other_names)
        return CrossedResultsWrapper(self._results_class(self, fit, options, full_output))

    def _design_to_fit(self) -> Design:
        if self._missing_response:
            raise FormulaError(self._missing_response)
        return self._rows

    _recipe = property(lambda self: self._arrays.recipe)
    _rows = property(lambda self: self._arrays.rows)
    _layout = property(lambda self: self._arrays.layout)
    _origin = property(lambda self: self._arrays.origin)
    endog = property(lambda self: self._arrays.endog)
    exog = property(lambda self: self._arrays.exog)
    exog_re = property(lambda self: self._arrays.exog_re)
    k_constant = property(lambda self: self._arrays.k_constant)
    weights = property(lambda self: self._rows.weights)
    nobs = property(lambda self: self._arrays.row_count)
    k_fe = property(lambda self: len(self._recipe.names))

    @cached_property
    def data(self) -> ArrayData:
        return ArrayData(self._arrays) if self._origin == "arrays" else FrameData(self._arrays)

    @property
    def formula(self) -> str:
        """The response and the fixed part, as patsy would read them. Like stock, an array model has none."""
        return self._arrays.formula

    @property
    def crossed_formula(self) -> str:
        """The formula as it was given, with its bar terms."""
        return self._arrays.given_formula

    def assume(
        self,
        fixed: Mapping[str, float] | None = None,
        sd: Mapping[str, Any] | None = None,
        cor: Mapping[str, Any] | None = None,
        sigma: float | None = None,
        *,
        others: Mapping[str, float] | None = None,
    ) -> AssumedModel:
        """Parameters in place of a fit, to plan a study. The data need no response.

        Parameters
        ----------
        fixed : dict, optional
            Coefficients by label. Those left out are zero.
        sd : dict
            For each grouping factor, a dict with the SD of each of its effects, or one number for them all.
        cor : dict, optional
            For a grouping factor, one correlation for all pairs of its effects, or a dict with pairs as keys.
        sigma : float, optional
            A linear model's residual SD, by default 1.
        others : dict, optional
            The parameters of a family, a dispersion or a residual structure, named as in `confint()`.

        Returns
        -------
        AssumedModel
            It has `simulate` and `power`.

        Examples
        --------
        >>> model = smc.mixedlm("y ~ x + (x | subject)", design)
        >>> plan = model.assume({"x": 0.5}, sd={"subject": {"Intercept": 1, "x": 0.7}}, cor={"subject": 0.3})
        >>> plan.power("x", levels={"subject": [20, 40, 60]})
        """
        return assumed_model(self._rows, fixed, sd, cor, sigma, others)

    def predict(self, params: Any, exog: Any = None) -> Floats:
        """The fixed part. For the model's own rows, that includes any offset."""
        self._recipe.refuse_smooths("params leaves out a smooth's bends", "Use the predict() or emmeans() of a fit")
        fixed = np.asarray(getattr(params, "fe_params", params))[: self.k_fe]
        if exog is None:
            return self._rows.fixed @ fixed + self._rows.offset_or_zero
        if self._recipe.has_offset:
            raise CrossedError(
                "The model has an offset, which a bare matrix does not give. Use the fit's predict() or emmeans()."
            )
        return bare_rows(self._recipe, exog) @ fixed

    def information(self, params: Any) -> NoReturn:
        raise NotImplementedError("Use cov_params() of a fit.")

    def __copy__(self) -> Self:
        model = object.__new__(type(self))
        model.__dict__ = dict(vars(self))
        return model

    def __deepcopy__(self, memo: Any = None) -> Self:
        """The design never changes, and can be shared. What was cached from it is made again."""
        model = type(self)._of(self._arrays, self.use_sqrt)
        for name in ("reml", "_missing_response", "_witnesses", "_cautions"):
            setattr(model, name, getattr(self, name))
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return saving.restore_model, (saving.model_record(self),)


def warn_about(fit: Fitted, has_step_limit: bool) -> None:
    if not fit.estimates.converged:
        advice = " Raise maxiter, or leave it out." if has_step_limit else ""
        message = f"The fit did not converge in {fit.estimates.steps} steps. Do not rely on its estimates.{advice}"
        warn(message, ConvergenceWarning)
    issue(fit.notes)
    if fit.is_singular():
        warn(singular_note(fit), SingularFitWarning)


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
