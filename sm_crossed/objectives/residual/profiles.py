"""What profiles need beyond the shared ones: a fixed effect, or a serial correlation, held at a target."""

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from ...covariance.residual import Serial
from ...optimise.held import HeldLinear
from ...optimise.profile import Profile
from ...optimise.space import Space
from ...optimise.trust_region import Local
from ...support.types import Floats, Indices
from .likelihood import ResidualLikelihood
from .objective import ResidualDeviance


class HeldSerial(HeldLinear):
    """The reported parameter of a serial correlation, whose own is the unbounded one at `position`."""

    def __init__(self, space: Space, position: int, serial: Serial) -> None:
        super().__init__(space, np.eye(space.unbounded)[position])
        self.serial = serial

    def rate(self, target: float) -> float:
        return float(self.serial.unbounded_slope(np.array(target)))

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        super().restore(covariance, rest, float(self.serial.unbounded(np.array(target))))


class FixedProfile(Profile):
    """Under ML, of some `combinations` (members × p) of β. Holding one makes an offset of a column of X."""

    def __init__(self, optimum: ResidualLikelihood, combinations: Floats, highest_start: float) -> None:
        super().__init__(optimum.problem.space, optimum.state[None], optimum.deviance, len(combinations), highest_start)
        self.problem = optimum.problem
        self.combinations = combinations

    def constrained(self, states: Floats, members: Indices, targets: Floats, exact: bool) -> tuple[Local, Floats]:
        found = [self._held(*point, exact) for point in zip(states, self.combinations[members], targets, strict=True)]
        models, slopes = zip(*found, strict=True)
        return Local(*map(np.concatenate, zip(*models, strict=True))), np.array(slopes)

    def _held(self, state: Floats, combination: Floats, target: float, exact: bool) -> tuple[Local, float]:
        problem = self.problem
        fixed = problem.rows.columns[:, :-1]
        column = fixed @ combination / (combination @ combination)
        response = problem.rows.columns[:, -1] - (target - combination @ problem.fitted_part) * column
        free = fixed @ null_space(combination[None] / np.linalg.norm(combination))
        rows = replace(problem.rows, columns=np.column_stack([free, response]))
        objective = ResidualDeviance(replace(problem, rows=rows, fitted_part=np.zeros(free.shape[1])), reml=False)
        local = objective.local(state[None], np.zeros(1, dtype=int), exact)
        if not np.isfinite(local.value[0]):
            return local, np.nan
        at = objective.expansion(state).at
        whitened = at.root.solve(np.column_stack([column * at.inverse_sds[:, 0], at.residuals[:, -1]]))
        return local, -2 * (whitened[:, 0] @ whitened[:, 1]) / problem.unit
