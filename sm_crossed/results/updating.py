"""The design of an updated model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..design.assembly import Design
from ..design.build import build_design
from ..design.editing import updated_source
from ..support.arrays import Indices


def updated_design(design: Design, formula: str | None, data: Any, subset: Any, outside: Mapping[str, Any]) -> Design:
    # A fit saved under an earlier meaning of its formula is rebuilt even if nothing is changed.
    if formula is None and data is None and subset is None and not design.recipe.scope.has_earlier_meanings:
        return design
    source = updated_source(design, formula, data, outside)
    if subset is None:
        return build_design(source)
    # The table's rows that the fit's own subset kept. `only` and `simulated` follow them.
    old = np.arange(len(source.table)) if source.subset is None else source.subset
    if data is None and _is_mask_of(subset, len(design)):
        chosen = old[design.rows.fitted][design.rows.fitted_table().positions(subset)]
    else:
        chosen = source.table.positions(subset)
    kept = np.isin(old, chosen)
    only = _among(source.only, kept)
    simulated = _among(source.simulated, kept)
    return build_design(replace(source, subset=old[kept], only=only, simulated=simulated))


def _is_mask_of(subset: Any, rows: int) -> bool:
    return np.shape(subset) == (rows,) and np.asarray(subset).dtype == bool


def _among(values: Any, kept: Indices) -> Any:
    return None if values is None else values[kept]
