"""The standard deviations and correlations that intervals are given for, named as lme4 names them."""

import numpy as np

from ..covariance import Diagonal, OneCorrelation
from ..fit.fitted import Fit
from ..objectives.gaussian.problem import Problem
from ..objectives.gaussian.profiles import Held
from ..support.arrays import Floats
from ..support.record import record


@record
class Parameter:
    """Entry (`row`, `column`) of the covariance of the term at `position`: an SD if the two are equal."""

    name: str
    position: int
    row: int
    column: int

    @property
    def is_correlation(self) -> bool:
        return self.row != self.column

    def held(self, problem: Problem) -> Held:
        return Held(problem.pattern.terms[self.position], self.row, self.column)


def covariance_parameters(fit: Fit) -> list[Parameter]:
    found: dict[str, Parameter] = {}

    def add(name: str, *place: int) -> None:
        while name in found:
            name += "'"
        found[name] = Parameter(name, *place)

    for position, (part, term) in enumerate(zip(fit.recipe.parts, fit.problem.pattern.terms, strict=True)):
        structure, names, group = term.structure, part.names, part.grouping.name
        for column, name in enumerate(names[: len(structure.variance_of_column)]):
            add(f"sd|{group}" if structure.homogeneous else f"sd_{name}|{group}", position, column, column)
            if not isinstance(structure, Diagonal | OneCorrelation):
                for row in range(column + 1, len(names)):
                    add(f"cor_{names[row]}.{name}|{group}", position, row, column)
        if isinstance(structure, OneCorrelation):
            add(f"cor|{group}", position, *structure.clearest_pair(fit.covariances[position]))
    return list(found.values())


def parameter_values(parameters: list[Parameter], problem: Problem, covariance: Floats, scale: Floats) -> Floats:
    """For a batch of the engine's Σ and σ². A correlation with a variance of zero is NaN."""
    functionals = np.array([parameter.held(problem).functionals(problem.pattern.width) for parameter in parameters])
    first, second, mixed = np.einsum("pfij,bij->fbp", functionals, covariance)
    with np.errstate(divide="ignore", invalid="ignore"):
        correlations = np.clip(mixed / np.sqrt(first * second), -1, 1)
    return np.where([p.is_correlation for p in parameters], correlations, np.sqrt(first.clip(0) * scale[:, None]))
