"""A model's variables on its fitted rows: with the recipe, all that is needed to assemble the design."""

from collections.abc import Mapping
from dataclasses import field

from ..support.types import Floats, Indices, record
from .recipe import ResidualRows
from .tables.values import Values


@record
class Observations:
    """Plain arrays, each with a first axis of rows. No formula is evaluated to use them."""

    response: Floats
    trials: Floats | None
    offset: Floats | None
    weights: Floats | None
    # Each predictor by its text: numbers (rows, columns), or labels.
    values: dict[str, Values]
    # By the name of each grouping factor, the rows' levels (rows, memberships).
    codes: dict[str, Indices]
    # By the same names, the weights of multiple membership, or the entries of a component with arbitrary columns.
    entries: dict[str, Floats] = field(default_factory=dict)
    submodel_offsets: Mapping[str, Floats | None] = field(default_factory=dict)
    residual: ResidualRows | None = None

    def take(self, rows: Indices) -> "Observations":
        def taken(values: Floats | None) -> Floats | None:
            return None if values is None else values[rows]

        residual = self.residual
        if residual is not None:
            residual = ResidualRows(residual.ids[rows], residual.visits[rows], residual.times[rows], residual.by[rows])
        return Observations(
            response=self.response[rows],
            trials=taken(self.trials),
            offset=taken(self.offset),
            weights=taken(self.weights),
            values={name: values[rows] for name, values in self.values.items()},
            codes={name: codes[rows] for name, codes in self.codes.items()},
            entries={name: entries[rows] for name, entries in self.entries.items()},
            submodel_offsets={name: taken(offset) for name, offset in self.submodel_offsets.items()},
            residual=residual,
        )
