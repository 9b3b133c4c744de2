"""What stock's likelihood needs: factors of the caller's covariances, a distribution, and no scores for rows."""

from typing import Any, NoReturn

import numpy as np
from statsmodels.tools.rng_qrng import check_random_state

from ..covariance import spectrum
from ..fit.population import Population
from ..inference.resampling.bootstrap import seeds_for
from ..support.errors import CrossedError
from ..support.types import Floats, record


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


def cholesky(covariance: Floats) -> Floats:
    """A lower triangular factor, which a singular matrix has too."""
    axes, sds = spectrum(covariance)
    upper = np.asarray(np.linalg.qr((axes * sds).T, mode="r"))
    return upper.T * np.where(upper.diagonal() < 0, -1, 1)


def _refused(name: str) -> Any:
    def refuse(self: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} treats rows as independent, which they are not. Use cov_params() or parametric_bootstrap()."
        )

    return property(refuse)


class WithoutRowScores:
    """The members of statsmodels' results that need a likelihood that is a sum over rows."""

    score_obsv, covjac, covjhj, bsejac, bsejhj = map(_refused, ("score_obsv", "covjac", "covjhj", "bsejac", "bsejhj"))

    def get_nlfun(self, fun: Any) -> NoReturn:
        raise NotImplementedError("Use parametric_bootstrap(n, statistic=fun) for a function of the parameters.")


@record
class Distribution:
    """`mean` is Xβ, and `noise` is a population with no fixed effects."""

    mean: Floats
    noise: Population

    def rvs(self, n: Any = None, rng: Any = None) -> Floats:
        """One draw of all the rows. As in statsmodels, `n` is ignored, and no `rng` means NumPy's global state."""
        seed = int.from_bytes(check_random_state(rng).bytes(16))
        return self.mean + self.noise.draw(seeds_for(1, seed))[0]
