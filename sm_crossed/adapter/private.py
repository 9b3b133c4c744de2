"""A model's arrays and `data` as statsmodels has them, with every use of its private names but those overridden."""

import ast
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.data import ModelData, PandasData, handle_data
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMResultsWrapper, _convert_vc

from ..design import Design, Recipe, read_table
from ..design.expressions.patsy_text import patsy_formula
from ..fit.fitted import without_rows
from ..formula import Formula
from ..kinds import kind_of
from ..support import DataError, Floats, record
from .layout import ParamsLayout


@record
class ModelArrays:
    """Without its rows a model has no `design`. `origin` is as in `Source`."""

    recipe: Recipe
    design: Design | None
    origin: str
    row_count: int

    @classmethod
    def of(cls, design: Design) -> "ModelArrays":
        return cls(design.recipe, design, design.source.origin, len(design))

    @property
    def rows(self) -> Design:
        if self.design is None:
            raise without_rows()
        return self.design

    @cached_property
    def layout(self) -> ParamsLayout:
        return ParamsLayout(self.recipe.random_terms, self.origin != "formula", ratios=kind_of(self.recipe).has_scale)

    @property
    def given_formula(self) -> str:
        return self.design.source.formula if self.design else self.recipe.text or str(self.recipe.formula)

    @cached_property
    def formula(self) -> str:
        if self.origin != "formula":
            raise AttributeError("A model built from arrays has no formula.")
        stock_text = self.given_formula if self.recipe.scope.patsy_meanings else None
        return _with_contrasts(self.recipe, patsy_formula(self.recipe.formula, self.recipe.variables, stock_text))

    @property
    def endog(self) -> Floats | None:
        return self.design.response if self.design else None

    @property
    def exog(self) -> Floats | None:
        return self.design.fixed if self.design else None

    @cached_property
    def exog_re(self) -> Floats | None:
        """The columns that `cov_re` belongs to."""
        positions = self.layout.in_cov_re
        return np.hstack([self.rows.random_rows[position].values for position in positions]) if positions else None

    @cached_property
    def k_constant(self) -> int:
        columns = self.rows.basis.columns
        constant = self.rows.roots_or_one
        return int(np.allclose(columns @ (columns.T @ constant), constant))


def _with_contrasts(recipe: Recipe, text: str) -> str:
    """A formula in patsy's spelling, with the matrix of each factor that the argument `contrasts` coded."""
    coded = {}
    for block in recipe.fixed.blocks:
        for name, matrix in zip(block.variables, block.contrasts, strict=True):
            if matrix is None or np.array_equal(matrix, np.eye(len(matrix))[:, -matrix.shape[1] :]):
                continue  # A number, or a coding that patsy would choose too.
            spelled, _, _ = patsy_formula(Formula(name, ((),)), recipe.variables, None).rpartition(" ~ ")
            call = ast.parse(spelled if spelled.startswith("C(") else f"C({spelled})", mode="eval").body
            assert isinstance(call, ast.Call)
            if len(call.args) == 1 and all(option.arg != "contrast" for option in call.keywords):
                call.args.append(ast.Name(str(matrix.tolist())))
                coded[patsy.EvalFactor(spelled)] = patsy.EvalFactor(ast.unparse(call))
    if not coded:
        return text
    formula = patsy.ModelDesc.from_formula(text)
    terms = [patsy.Term([coded.get(factor, factor) for factor in term.factors]) for term in formula.rhs_termlist]
    return patsy.ModelDesc(formula.lhs_termlist, terms).describe()


class CodingDesignInfo(patsy.DesignInfo):
    """marginaleffects calls a `design_info` that can be called. Otherwise it codes new rows afresh from the formula's
    text, without the fit's levels and knots."""

    def __init__(self, recipe: Recipe) -> None:
        self.__dict__ = dict(vars(recipe.design_info))
        self._recipe = recipe

    def __call__(self, data: Any) -> tuple[None, Floats]:
        """No response, and all the fixed columns, so that `predict` can tell which rows are estimable."""
        return None, self._recipe.columns(self._recipe.fixed, read_table(data))


class ArrayData(ModelData):
    """statsmodels' record of a model's data. It builds a frame only if asked for one."""

    def __init__(self, arrays: ModelArrays, other_names: Sequence[str] = ()) -> None:
        recipe = arrays.recipe
        self._arrays = arrays
        self._param_names = [*recipe.names, *arrays.layout.labels, *other_names]
        self._cache = {"xnames": list(recipe.names), "ynames": recipe.response_name}
        self.exog_re_names = arrays.layout.re_names
        self.exog_re_names_full = arrays.layout.labels
        self.vcomp_names = [part.component for part in recipe.random_terms if part.component]

    endog = orig_endog = property(lambda self: self._arrays.endog)
    exog = orig_exog = property(lambda self: self._arrays.exog)
    exog_re = property(lambda self: self._arrays.exog_re)
    k_constant = property(lambda self: self._arrays.k_constant)
    formula = property(lambda self: self._arrays.formula)
    model_spec = property(lambda self: self._arrays.recipe.design_info)
    design_info = property(lambda self: CodingDesignInfo(self._arrays.recipe))
    row_labels = property(lambda self: self._arrays.rows.index)
    missing_row_idx = property(lambda self: np.flatnonzero(~self._arrays.rows.rows.fitted).tolist())

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self._arrays.rows.rows.fitted_table().to_frame()


class FrameData(ArrayData, PandasData):
    orig_endog = property(lambda self: pd.DataFrame({self.ynames: self.endog}, self.row_labels))
    orig_exog = property(lambda self: pd.DataFrame(self.exog, self.row_labels, self.xnames))


def names_and_index(endog: Any, exog: Any) -> tuple[str, list[str], pd.Index | None]:
    """The labels that statsmodels gives these arrays. Bare ones have no index."""
    try:
        data = handle_data(endog, exog, hasconst=False)
        if data.endog.ndim != 1:
            raise ValueError("endog must be one column")
        return str(data.ynames), [*map(str, data.xnames)], data.row_labels
    except (ValueError, TypeError) as error:
        raise DataError(f"endog and exog must be numeric, with the same rows: {error}") from error


def as_vcspec(exog_vc: Any) -> Any:
    """statsmodels still reads an older form, a dict of dicts."""
    return _convert_vc(exog_vc) if isinstance(exog_vc, dict) else exog_vc


def results_inside(results: Any) -> Any:
    return results._results if isinstance(results, MixedLMResultsWrapper) else results


def prepare_results(results: Any) -> None:
    results._cache, results._data_attr, results._data_in_cache = {}, [], []


def prepare_stock(model: MixedLM, re_names: list[str], reml: bool) -> None:
    """Label its parameters, and set the attributes that `loglike` and `score` read, which only its `fit` would."""
    data = model.data
    data.param_names, data.exog_re_names, data.exog_re_names_full = model._make_param_names(re_names)
    model.reml, model.cov_pen, model._freepat, model._cov_sing = reml, None, None, 0


def formula_names(model: MixedLM) -> dict[str, Any]:
    """The caller's names that patsy captured for a stock model's formula."""
    infos = getattr(model.data.model_spec, "factor_infos", {})
    return {
        name: value
        for info in infos.values()
        for space in info.state["eval_env"]._namespaces
        for name, value in space.items()
        if not getattr(value, "__module__", "").startswith("patsy")
    }
