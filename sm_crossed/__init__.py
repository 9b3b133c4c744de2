"""Crossed random effects for statsmodels, with lme4's formulas and lme4's answers."""

from collections.abc import Callable
from typing import Any

from . import datasets, families
from .design.coding.contrasts import hypotheses
from .design.tables.relatedness import pedigree
from .families import Family
from .model.generalised import CrossedGLM
from .model.linear import CrossedLM, from_statsmodels
from .report.lmlist import lmlist
from .results.fits import CrossedGLMResults, CrossedLMResults
from .results.several import anova, compare, pool, table
from .support import (
    ConvergenceWarning,
    CrossedError,
    CrossedWarning,
    DataError,
    DataWarning,
    FormulaError,
    IdentifiabilityWarning,
    LimitError,
    SingularFitWarning,
)

__version__ = "0.3.0"
__all__ = [
    "ConvergenceWarning",
    "CrossedError",
    "CrossedGLM",
    "CrossedGLMResults",
    "CrossedLM",
    "CrossedLMResults",
    "CrossedWarning",
    "DataError",
    "DataWarning",
    "Family",
    "FormulaError",
    "IdentifiabilityWarning",
    "LimitError",
    "SingularFitWarning",
    "anova",
    "compare",
    "datasets",
    "families",
    "from_statsmodels",
    "hypotheses",
    "lmlist",
    "load",
    "mixedglm",
    "mixedlm",
    "pedigree",
    "pool",
    "table",
]

mixedlm = CrossedLM.from_formula
mixedglm = CrossedGLM.from_formula
load: Callable[[Any], CrossedLMResults | CrossedGLMResults] = CrossedLMResults.load
