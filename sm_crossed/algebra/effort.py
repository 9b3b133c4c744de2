"""How precisely an iterative factorisation is to find its log determinant and traces."""

from ..support.arrays import Floats, Indices
from ..support.record import record
from .fronts import Fronts


@record
class Effort:
    """A fit takes its first steps with the least effort, and `refinement` then decides what more the optimum needs.

    `colours` part the later effects for the probes, and `slow` has directions to eliminate before probing.
    With `fronts` the log determinant is exact, and with `exact_traces` too, nothing is sampled.
    """

    colours: Indices | None = None
    slow: Floats | None = None
    fronts: Fronts | None = None
    exact_traces: bool = False
    # Whether a sparse Cholesky factorisation has been considered already.
    is_refined: bool = False

    def is_exact_within(self, seconds: float) -> bool:
        """Whether nothing is sampled, and a factorisation with its inverse is expected to take no longer than that."""
        return self.exact_traces and self.fronts is not None and 3 * self.fronts.seconds <= seconds
