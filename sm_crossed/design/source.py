"""What the caller asked for, as plain values beside a table: all that is needed to build the model again."""

from collections import ChainMap
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import field, replace
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import sparse

from ..support import CrossedError, DataError, Floats, Indices, Mask, outside_frames, record
from .expressions.reading import unknown_name
from .tables.relatedness import Relatedness, read_covariances, read_matrix
from .tables.table import Table, is_matrix, read_table

# The columns that hold arguments given as vectors.
SUPPLIED = {name: f"({name})" for name in ("groups", "weights", "offset", "variances", "sampling_places")}


@record
class Component:
    """A variance component's columns over all the rows, with the label of each column's group, and its own name."""

    matrix: sparse.csr_array
    groups: pd.Index
    names: pd.Index


@record
class Source:
    """`groups`, `weights` and `offset` name columns of `table`, and `outside` has the caller's own names.

    `subset` chooses rows before variables are evaluated, apart from those that read other rows, and `only` among
    those afterwards. A table that `is_cut` lacks some of the caller's rows, which such variables would need.
    A bootstrap replicate has `simulated` values in place of its response.
    A model whose `origin` is "arrays" or "frames" has a generated formula.
    Its `re_names` label `exog_re`, and `components` hold its `exog_vc`.

    `family`, `link` and `fixed_dispersion` are those of a generalised model, and `own_family` is the caller's object,
    if the family is not the package's. `submodels` has the formula of any
    "dispersion", "zero_inflation" or "hurdle". Unless it `has_response`, the table need not hold one.
    `covariances` has the known covariance among a grouping factor's levels, by the factor's name.
    `variances` names the column of known sampling variances. If they are the diagonal of a `sampling_matrix`, the
    column `sampling_places` has each row's place in that, and so follows any choice of rows.
    It `is_outdated` if its design was given levels or columns that the formula and the table do not describe.
    """

    formula: str
    table: Table
    outside: Mapping[str, Any]
    groups: str | None = None
    re_formula: str | None = None
    vc_formula: dict[str, str] = field(default_factory=dict)
    weights: str | None = None
    offset: str | None = None
    missing: str = "drop"
    subset: Indices | None = None
    only: Mask | None = None
    simulated: Floats | None = None
    patsy_meanings: bool | None = None
    re_names: tuple[str, ...] | None = None
    components: dict[str, Component] = field(default_factory=dict)
    origin: str = "formula"
    family: str | None = None
    link: str | None = None
    fixed_dispersion: float | None = None
    submodels: dict[str, str] = field(default_factory=dict)
    residual: str | None = None
    contrasts: str | Mapping[str, Any] | None = None
    covariances: dict[str, Relatedness] = field(default_factory=dict)
    has_response: bool = True
    is_outdated: bool = False
    is_cut: bool = False
    own_family: Any = None
    variances: str | None = None
    sampling_matrix: sparse.csr_array | None = None
    sampling_places: str | None = None

    @property
    def is_plain_linear(self) -> bool:
        """Whether the residuals are normal and independent, with one variance."""
        return self.family is None and self.residual is None and not self.submodels and self.variances is None

    @property
    def group_name(self) -> str:
        return "Group" if self.groups in (None, SUPPLIED["groups"]) else str(self.groups)

    def on_rows(self, table: Table, places: Indices) -> "Source":
        """With a `table` of just the rows at these `places` among those that any `subset` kept."""
        simulated = None if self.simulated is None else self.simulated[places]
        components = {name: replace(old, matrix=old.matrix[places]) for name, old in self.components.items()}
        return replace(self, table=table, subset=None, only=None, simulated=simulated, components=components)

    def with_data(self, data: Any) -> "Source":
        table = read_table(data)
        if self.components:
            raise CrossedError("The variance components were given as arrays for the old rows. Build a new model.")
        supplied = {name: column for name, column in SUPPLIED.items() if getattr(self, name) == column}
        old_vectors = [*supplied, *["subset"] * (self.subset is not None)]
        if old_vectors and not table.has_rows_of(self.table):
            raise DataError(
                f"The fit's {old_vectors[0]} argument covers its own rows, and the new data has others, or has "
                "renumbered them. Build a new model with smc.mixedlm."
            )
        for argument, column in supplied.items():
            old = pd.Series(self.table[column], self.table.index)
            table.add(column, old, f"The {argument} argument of the old fit", by_label=True)
        subset = None
        if self.subset is not None:
            chosen = pd.Series(np.isin(np.arange(len(self.table)), self.subset), self.table.index)
            subset = np.flatnonzero(table.aligned(chosen, "The subset argument of the old fit", by_label=True))
        return replace(self, table=table, subset=subset, only=None, is_cut=self.is_cut and subset is not None)


def source_of(
    formula: str, data: Any, outside: Mapping[str, Any], vectors: Mapping[str, Any], subset: Any = None, **options: Any
) -> Source:
    """`vectors` has arguments such as `weights`: each None, a column's name, or a vector.

    The `options` are other fields of `Source`, as the caller gave them.
    """
    if (missing := options.get("missing", "drop")) not in ("drop", "raise", "none"):
        raise CrossedError(f"missing must be 'drop', 'raise' or 'none', not {missing!r}.")
    if not isinstance(options.get("vc_formula"), Mapping | None):
        raise CrossedError("vc_formula must be a dict of formulas, such as {'item': '0 + C(item)'}.")
    table = read_table(data)
    options |= vector_columns(table, vectors)
    options |= {name: deepcopy(options[name]) for name in ("own_family", "contrasts") if name in options}
    options["vc_formula"] = dict(sorted((options.get("vc_formula") or {}).items()))
    options["submodels"] = {name: text for name, text in options.get("submodels", {}).items() if text is not None}
    options["covariances"] = read_covariances(options.get("covariances"))
    return Source(formula, table, outside, subset=None if subset is None else table.positions(subset), **options)


def vector_columns(table: Table, vectors: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Source` for the arguments that are not None. One that is a vector is added to the table."""
    columns: dict[str, Any] = {}
    if is_matrix(vectors.get("variances")):
        matrix, places = read_matrix(table, vectors["variances"])
        columns["sampling_matrix"] = matrix
        vectors = {**vectors, "variances": matrix.diagonal()[places], "sampling_places": places}
    for argument, values in vectors.items():
        if isinstance(values, str) and values not in table:
            raise unknown_name(values, table)
        if values is not None:
            columns[argument] = values if isinstance(values, str) else SUPPLIED[argument]
            if not isinstance(values, str):
                table.add(SUPPLIED[argument], values, argument)
    return columns


def caller_names(eval_env: Any = 0) -> Mapping[str, Any]:
    """The names that a formula may use: those of the frame that `eval_env` counts up to, with 1 for the caller."""
    if isinstance(eval_env, patsy.EvalEnvironment):
        return ChainMap(*eval_env._namespaces)
    if isinstance(eval_env, Mapping):
        return eval_env
    if eval_env == -1:
        return {}
    _, frame = next(outside_frames())
    for _ in range((eval_env or 1) - 1):
        frame = frame.f_back or frame
    return ChainMap(frame.f_locals, frame.f_globals)
