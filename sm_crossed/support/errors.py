"""The package's errors and warnings."""

import warnings

from statsmodels.tools import sm_exceptions

from .callers import outside_frames


class CrossedError(ValueError):
    """A fault in the caller's formula, data or request."""


class FormulaError(CrossedError):
    """The formula cannot be read or evaluated."""


class DataError(CrossedError):
    """The data cannot support the model."""


class LimitError(CrossedError):
    """The model is past a stated limit on size."""


class CrossedWarning(UserWarning):
    """The base of the package's warnings."""


class SingularFitWarning(CrossedWarning):
    """A random-effects covariance matrix was estimated on its boundary."""


class ConvergenceWarning(CrossedWarning, sm_exceptions.ConvergenceWarning):
    """The optimiser stopped without a certificate of an optimum."""


class DataWarning(CrossedWarning):
    """The data can be fitted, but may not be what was meant."""


class IdentifiabilityWarning(CrossedWarning):
    """The data cannot determine a coefficient, a variance or a prediction."""


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that points at the caller's own line, however deep in the package it arises."""
    depth, _ = next(outside_frames(), (1, None))
    warnings.warn(message, category, stacklevel=depth)
