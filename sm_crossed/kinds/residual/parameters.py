"""The residuals' parameters by name: their rows in the tables, the values that a caller assumes, and their profiles."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from ...covariance.residual import Serial
from ...design import Design
from ...fit.estimates import Parameter, structure_parameters
from ...optimise.profile import Held, HeldExponential, HeldLinear, Profile, held_entry
from ...optimise.space import Space
from ...optimise.trust_region import Local
from ...support import CrossedError, Floats, Indices
from .correlation import NO_MATRICES, Values
from .layout import layout_of
from .likelihood import ResidualLikelihood
from .objective import ResidualDeviance
from .response import DISPERSION, ResidualModel
from .setup import Setup, scales_of

MOST_IN_TRIANGLE = 16
# Once a rate times the shortest distance is this large, no correlation is left, and the rate's profile is level.
MOST_DECAY = 30


def residual_parameters(model: ResidualModel, errors: Floats | None = None) -> list[Parameter]:
    """The structure's SDs and correlations by group, then the dispersion's coefficients, which have these `errors`."""
    layout = model.layout
    rows = []
    if layout.residual is not None:
        subjects = len(layout.residual.ids) // layout.groups
        for group, label in enumerate(layout.group_names):
            name = "residual" if layout.residual.by is None else f"residual:{label}"
            own = _of_matrix if layout.structure else _of_series
            rows += own(model, group, name, subjects)
    for position, column in enumerate(model.kept):
        label = model.recipe.submodels[DISPERSION].fixed.names[column]
        estimate = float(model.coefficients[position])
        error = np.nan if errors is None else float(errors[position])
        name = f"{DISPERSION}: {label}"
        rows.append(Parameter(name, "dispersion", "coefficient", estimate, error, (position,), label=label))
    return [replace(row, name="sigma") if row.name == "sd|residual" else row for row in rows]


def _of_matrix(model: ResidualModel, group: int, name: str, subjects: int) -> list[Parameter]:
    """Their places are a group, a row and a column."""
    structure = model.layout.structure
    assert structure is not None
    matrix = model.values.matrices[group]
    rows = structure_parameters(structure, model.layout.names, name, matrix, structure.identity, subjects)
    # No residual SD can vanish, so none has noise, and none leaves a correlation open.
    return [
        replace(row, part="residual", place=(group, *row.place), noise=float(row.kind != "sd"), pairs=())
        for row in rows
    ]


def _of_series(model: ResidualModel, group: int, name: str, subjects: int) -> list[Parameter]:
    """An SD's place is a group and a visit, and the correlation's is a group."""
    layout = model.layout
    serial = layout.serial
    assert serial is not None and layout.residual is not None
    error = 0.5 / subjects**0.5
    rows = []
    for visit, log_sd in enumerate(model.log_sds.reshape(layout.groups, -1)[group]):
        stem = "sd" if layout.residual.homogeneous else f"sd_{layout.names[visit]}"
        rows.append(Parameter(f"{stem}|{name}", "residual", "sd", float(np.exp(log_sd)), error, (group, visit)))
    estimate = float(serial.reported(model.values.unbounded[group]))
    is_correlation = serial.kind == "correlation"
    error *= 1 - estimate**2 if is_correlation else 1
    own = Parameter(f"{serial.name}|{name}", "residual", serial.kind, estimate, error, (group,), float(is_correlation))
    if not is_correlation:
        own = replace(own, highest=MOST_DECAY / np.diff(layout.residual.times).min())
    return [*rows, replace(own, lowest=serial.lowest)]


def residual_table(model: ResidualModel) -> pd.DataFrame:
    """The structure's parameters as text: a triangle of correlations for each group, or else a list."""
    layout = model.layout
    if layout.structure is None or not layout.structure.is_free or layout.size > MOST_IN_TRIANGLE:
        rows = [row for row in residual_parameters(model) if row.part == "residual"]
        # A large triangle is left to residual_cov().
        rows = [row for row in rows if row.kind == "sd" or not (layout.structure and layout.structure.is_free)]
        return pd.DataFrame({"Estimate": [f"{row.estimate:#.5g}" for row in rows]}, [row.name for row in rows])
    lines = []
    for matrix in model.values.matrices:
        sds = np.sqrt(matrix.diagonal())
        for row, correlations in enumerate(matrix / np.outer(sds, sds)):
            triangle = [f"{correlations[column]:.2f}" if column < row else "" for column in range(len(sds) - 1)]
            lines.append([f"{matrix[row, row]:#.5g}", f"{sds[row]:#.5g}", *triangle])
    index = pd.MultiIndex.from_product([layout.group_names, layout.names]) if layout.groups > 1 else layout.names
    columns = ["Variance", "Std.Dev.", *("" if column else "Corr" for column in range(layout.size - 1))]
    return pd.DataFrame(lines, index, columns)


def assumed_residuals(design: Design, values: Mapping[str, float]) -> ResidualModel:
    """The residuals' distribution with these `values`, under the names that `confint()` gives the parameters."""
    layout, correlation = layout_of(design)
    kept = scales_of(design, layout, correlation).kept
    structure = layout.structure
    matrices = np.tile(structure.identity, (layout.groups, 1, 1)) if structure else NO_MATRICES
    blank = Values(matrices, np.ones(correlation.unbounded))
    log_sds = np.zeros(layout.groups * layout.size if layout.serial else 0)
    model = ResidualModel(design.recipe, layout, blank, log_sds, kept, np.zeros(len(kept)))
    rows = residual_parameters(model)
    values = _completed(rows, values)
    _check_values(rows, values)

    def given(part: str, kind: str | None = None) -> Floats:
        return np.array([values[row.name] for row in rows if row.part == part and kind in (None, row.kind)], float)

    model = replace(model, coefficients=given("dispersion"))
    if layout.serial:
        table = given("residual").reshape(layout.groups, -1)
        with np.errstate(divide="ignore"):
            unbounded = layout.serial.unbounded(table[:, -1])
        return replace(model, values=Values(matrices, unbounded), log_sds=np.log(table[:, :-1]).ravel())
    if structure:
        sds = given("residual", "sd").reshape(layout.groups, -1) @ structure.variance_of_column
        matrices = np.array([_correlations(model, rows, values, group) for group in range(layout.groups)])
        return replace(model, values=Values(matrices * sds[:, :, None] * sds[:, None], blank.unbounded))
    return model


def _completed(rows: list[Parameter], values: Mapping[str, float]) -> dict[str, float]:
    """With "sigma", which is 1 by default, and "cor" for each SD and correlation that has no value of its own."""
    sigma = values.get("sigma", 1.0)
    if not sigma > 0:
        raise CrossedError(f"sigma must be above 0, not {sigma!r}.")
    names = [row.name for row in rows]
    shared = {name: sigma for name in names if name.startswith(("sigma", "sd"))}
    shared |= {name: np.log(sigma) for name in names if name == f"{DISPERSION}: Intercept"}
    known = [*names, "sigma"] if shared else names
    if "cor" in values and any(row.kind == "correlation" for row in rows):
        shared |= {row.name: values["cor"] for row in rows if row.kind == "correlation"}
        known = [*known, "cor"]
    if unknown := [name for name in values if name not in known]:
        raise CrossedError(f"{unknown[0]!r} is not a parameter of the residuals. Give {names} in others=.")
    return shared | dict(values)


def _check_values(rows: list[Parameter], values: Mapping[str, float]) -> None:
    if lacking := [row.name for row in rows if row.name not in values]:
        raise CrossedError(
            f"The residuals of this model need values for {', '.join(map(repr, lacking))}. Give them in others=."
        )
    for row in rows:
        value = values[row.name]
        if row.kind == "sd" and not value > 0:
            raise CrossedError(f"{row.name!r} must be above 0, not {value!r}.")
        if row.kind == "correlation" and not (row.lowest < value < 1 or value == 0):
            raise CrossedError(f"{row.name!r} must be between {row.lowest:.3g} and 1, not {value!r}.")


def _correlations(model: ResidualModel, rows: list[Parameter], values: Mapping[str, float], group: int) -> Floats:
    structure = model.layout.structure
    assert structure is not None
    own = [row for row in rows if row.kind == "correlation" and row.place[0] == group]
    # Each row is read from one of the entries that share its correlation.
    correlations = np.zeros(len(own))
    for row in own:
        correlations[structure.correlation_entries[:, row.place[1], row.place[2]]] = values[row.name]
    matrix = structure.correlation_matrix(correlations)
    if np.linalg.eigvalsh(matrix)[0] <= 0:
        raise CrossedError("No residuals can have these correlations: their matrix is not positive definite.")
    return matrix


def held_for(setup: Setup, parameter: Parameter) -> Held:
    """For any parameter but a fixed effect."""
    problem = setup.problem
    space = problem.space
    layout = setup.layout

    def weights(row: int) -> Floats:
        return np.append(np.zeros(problem.correlation.unbounded), setup.scales.transform[row])

    if parameter.part == "random":
        return held_entry(space, parameter.place)
    if parameter.part == "dispersion":
        return HeldLinear(space, weights(setup.scales.leading + parameter.place[0]))
    group, *within = parameter.place
    if layout.serial is None:
        position = len(problem.random_space.blocks) + group
        return held_entry(space, (position, *within), weights(0))
    if within:
        return HeldExponential(space, weights(group * layout.size + within[0]))
    return HeldSerial(space, group, layout.serial)


def unit_of(setup: Setup, parameter: Parameter) -> float:
    """What the held quantity is multiplied by, to give the parameter. Covariance matrices are relative to σ²."""
    if parameter.kind != "sd":
        return 1.0
    if parameter.part == "random":
        return setup.problem.unit**0.5
    return setup.unit**0.5 if setup.layout.structure else 1.0


class HeldSerial(HeldLinear):
    """The reported parameter of a serial correlation, whose own is the unbounded one at `position`."""

    def __init__(self, space: Space, position: int, serial: Serial) -> None:
        super().__init__(space, np.eye(space.unbounded)[position])
        self.serial = serial

    def rate(self, target: float) -> float:
        return float(self.serial.unbounded_slope(np.array(target)))

    def restore(self, covariance: Floats, rest: Floats, target: float) -> None:
        super().restore(covariance, rest, float(self.serial.unbounded(np.array(target))))


class ResidualFixedProfile(Profile):
    """Under ML, of some `combinations` (members × p) of β. Holding one makes an offset of a column of X."""

    def __init__(self, optimum: ResidualLikelihood, combinations: Floats, highest_start: float) -> None:
        super().__init__(optimum.problem.space, optimum.state[None], optimum.deviance, len(combinations), highest_start)
        self.problem = optimum.problem
        self.combinations = combinations

    def constrained(self, states: Floats, members: Indices, targets: Floats, exact: bool) -> tuple[Local, Floats]:
        found = [self._held(*point, exact) for point in zip(states, self.combinations[members], targets, strict=True)]
        models, slopes = zip(*found, strict=True)
        return Local.joined(models), np.array(slopes)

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
