"""A generalised model's optimum in the data's units, as the shared tables hold it."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd

from ..support.types import Floats
from .estimates import Estimates, roots_and_eigenvalues
from .generalised_notes import unbounded_parameters
from .generalised_optimum import Optimum
from .generalised_problem import Prepared
from .generalised_response import own_names
from .parameters import Parameter, Part


def estimates_at(prepared: Prepared, optimum: Optimum) -> Estimates:
    design = prepared.design
    space = prepared.problem.space
    width = design.fixed.shape[1]
    roots, eigenvalues = roots_and_eigenvalues(prepared.pattern, space.covariance(optimum.state))
    return Estimates(
        reml=False,
        deviance=optimum.deviance,
        scale=1.0,
        coefficients=space.rest(optimum.state)[0, :width] * np.sqrt(len(design)),
        covariance=optimum.information.covariance[:width, :width] * len(design),
        transform=design.basis.transform,
        roots=roots,
        eigenvalues=eigenvalues,
        rows=len(design),
        missing=design.rows.missing,
        weightless=design.rows.weightless,
        converged=optimum.converged,
        gain=optimum.gain,
        steps=optimum.steps,
        deviance_error=float(optimum.at.factorisation.log_determinant_error[0]),
        unbounded=tuple(np.flatnonzero(unbounded_parameters(prepared, optimum)[:width]).tolist()),
        counted=None if design.counts is None else int(design.counts.sum()),
    )


def own_parameters(prepared: Prepared, optimum: Optimum, values: Floats, joint_covariance: Floats) -> list[Parameter]:
    """The family's own, whose places follow β's. One that is unbounded has NaN for its error."""
    errors = np.where(
        unbounded_parameters(prepared, optimum), np.nan, np.sqrt(joint_covariance.diagonal().clip(0))
    ).tolist()
    own = prepared.problem.family.parameters(prepared.rows)
    rows = []
    places = range(len(errors) - len(own), len(errors))
    for place, name, one, value in zip(places, own_names(own), own, values.tolist(), strict=True):
        part = cast(Part, one.part)
        rows.append(Parameter(name, part, "coefficient", value, errors[place], (place,), label=one.name))
    return rows


def dispersion_tables(prepared: Prepared, own: Sequence[Parameter]) -> dict[str, pd.DataFrame]:
    """A constant dispersion, under each name that the family has for it."""
    values = np.array([parameter.estimate for parameter in own])
    rows = {}
    for quantity in prepared.problem.family.reported(prepared.rows, values):
        error = abs(quantity.power) * quantity.value * own[quantity.position].error
        rows[quantity.name] = [f"{quantity.value:.4g}", f"{error:.4g}"]
    return {"Dispersion": pd.DataFrame(rows, ["Estimate", "Std.Err."]).T} if rows else {}
