"""Crossed random effects for statsmodels, with lme4's formulas and lme4's answers."""

import gc as _gc

# Importing makes no garbage, but can set off a full collection, which takes half as long again.
_collecting = _gc.isenabled()
_gc.disable()
try:
    from . import datasets
    from .errors import (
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
    from .inference.lmlist import lmlist
    from .model import CrossedLM, from_statsmodels
    from .results import CrossedLMResults, anova
finally:
    if _collecting:
        _gc.enable()

__version__ = "0.1.0"
__all__ = [
    "ConvergenceWarning",
    "CrossedError",
    "CrossedLM",
    "CrossedLMResults",
    "CrossedWarning",
    "DataError",
    "DataWarning",
    "FormulaError",
    "IdentifiabilityWarning",
    "LimitError",
    "SingularFitWarning",
    "anova",
    "datasets",
    "from_statsmodels",
    "lmlist",
    "load",
    "mixedlm",
]

mixedlm = CrossedLM.from_formula
load = CrossedLMResults.load
