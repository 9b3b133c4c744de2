"""A model's arrays and labels as statsmodels has them. The model and its `data` both read from here."""

import ast
from functools import cached_property

import numpy as np
import patsy

from ..design.assembly import Design
from ..design.patsy_text import patsy_formula
from ..design.recipe import Recipe
from ..fit.fitted import without_rows
from ..formula import Formula
from ..support.types import Floats, record
from .layout import Layout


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
    def layout(self) -> Layout:
        return Layout(self.recipe.parts, self.origin != "formula", ratios=self.recipe.family is None)

    @property
    def given_formula(self) -> str:
        return self.design.source.formula if self.design else self.recipe.text or str(self.recipe.formula)

    @cached_property
    def formula(self) -> str:
        if self.origin != "formula":
            raise AttributeError("A model built from arrays has no formula.")
        return _with_contrasts(self.recipe, self.recipe.patsy_formula(self.given_formula))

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
        return np.hstack([self.rows.parts[position].values for position in positions]) if positions else None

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
