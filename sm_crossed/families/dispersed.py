"""What the families with a dispersion share. It has a log link, and a linear predictor of its own."""

from abc import abstractmethod

import numpy as np

from ..support.types import Floats
from .family import FAR, Family, Limit, OwnParameter, Reported
from .outcomes import Outcomes


class Dispersed(Family):
    """The one other predictor is the log of the first quantity in `powers`, as in glmmTMB.

    `powers` names each quantity to report, with the power of the first that it is.
    `limit` is a direction of the predictor, and the simpler model that lies that way.
    """

    powers: tuple[tuple[str, float], ...]
    limit: tuple[int, str] | None = None

    @property
    def dispersion_name(self) -> str:
        return self.powers[0][0]

    def parameters(self, rows: Outcomes) -> tuple[OwnParameter, ...]:
        return tuple(OwnParameter(name, "dispersion") for name in rows.submodel("dispersion").names)

    def columns(self, rows: Outcomes) -> list[Floats]:
        return [rows.submodel("dispersion").columns]

    def predictors(self, rows: Outcomes, own: Floats) -> list[Floats]:
        return [rows.submodel("dispersion").at(own)]

    def dispersion(self, rows: Outcomes, own: Floats) -> Floats:
        """The first quantity in `powers`: (..., rows or 1)."""
        return np.exp(self.predictors(rows, own)[0])

    def reported(self, rows: Outcomes, own: Floats) -> list[Reported]:
        """Nothing, if a formula lets the dispersion vary."""
        submodel = rows.submodel("dispersion")
        if submodel.names != ("Intercept",) or submodel.offset.any():
            return []
        return [Reported(name, float(np.exp(power * own[0])), 0, power) for name, power in self.powers]

    def limits(self, rows: Outcomes) -> tuple[Limit, ...]:
        submodel = rows.submodel("dispersion")
        if self.limit is None or not submodel.can_be_constant():
            return ()
        direction, description = self.limit
        values = submodel.nearest(direction * FAR)
        return (Limit("dispersion", np.arange(len(values)), direction, values, description),)

    def start(self, rows: Outcomes, eta: Floats) -> Floats:
        estimate = self.moment_estimate(rows, self.link.inverse(eta))
        return rows.submodel("dispersion").nearest(float(np.log(estimate)))

    @abstractmethod
    def moment_estimate(self, rows: Outcomes, mean: Floats) -> float:
        """A rough value of the first quantity in `powers`, given the rows' means."""
