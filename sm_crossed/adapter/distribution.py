"""The response's distribution, as statsmodels' `get_distribution` gives it."""

from typing import Any

from statsmodels.tools.rng_qrng import check_random_state

from ..fit.population import Population
from ..inference.refitting import seeds_for
from ..support.types import Floats, record


@record
class Distribution:
    """`mean` is Xβ, and `noise` is a population with no fixed effects."""

    mean: Floats
    noise: Population

    def rvs(self, n: Any = None, rng: Any = None) -> Floats:
        """One draw of all the rows. As in statsmodels, `n` is ignored, and no `rng` means NumPy's global state."""
        seed = int.from_bytes(check_random_state(rng).bytes(16))
        return self.mean + self.noise.draw(seeds_for(1, seed))[0]
