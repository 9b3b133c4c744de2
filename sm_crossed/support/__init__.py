"""What every layer uses: errors, limits, threads, progress and algebra on stacks of matrices."""

from .display import Displayed, NotedFrame, html_of, noted, primed, progress
from .errors import (
    ConvergenceWarning,
    CrossedError,
    CrossedWarning,
    DataError,
    DataWarning,
    FormulaError,
    IdentifiabilityWarning,
    LimitError,
    Note,
    SingularFitWarning,
    collected_notes,
    issue,
    outside_frames,
    warn,
)
from .limits import fits_in_memory, limited_threads, require_memory
from .types import Floats, Indices, Mask, record
