"""The design of an updated model."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from ..design import Design, build_design
from ..design.editing import updated_source
from ..design.source import Source, vector_columns
from ..design.tables.relatedness import read_covariances
from ..families import Family, describe_family
from ..support import CrossedError

SUBMODELS = ("dispersion", "zero_inflation", "hurdle", "nominal")
ONLY_GENERALISED = ("family", "link", "zero_inflation", "hurdle", "nominal")
VECTORS = ("weights", "offset", "variances")
MODEL_ARGUMENTS = {*VECTORS, "residual", "contrasts", "covariances", *SUBMODELS, *ONLY_GENERALISED}


def updated_design(
    design: Design,
    formula: str | None,
    data: Any,
    subset: Any,
    arguments: Mapping[str, Any],
    outside: Mapping[str, Any],
) -> Design:
    is_same = formula is None and data is None and subset is None and not arguments
    # A fit saved under an earlier meaning of its formula is rebuilt even if nothing is changed.
    if is_same and not design.recipe.scope.has_earlier_meanings:
        return design
    # An old vector that is replaced need not suit the new data.
    replaced: dict[str, Any] = {name: None for name in VECTORS if name in arguments}
    if "variances" in arguments:
        replaced |= {"sampling_matrix": None, "sampling_places": None}
    source = updated_source(replace(design, source=replace(design.source, **replaced)), formula, data, outside)
    if arguments:
        source = _with_arguments(replace(source, outside={**outside, **source.outside}), arguments)
    if subset is None:
        return build_design(source)
    # The table's rows that the fit's own subset kept. `only` and `simulated` follow them.
    old = np.arange(len(source.table)) if source.subset is None else source.subset
    if data is None and np.shape(subset) == (len(design),) and np.asarray(subset).dtype == bool:
        chosen = old[design.rows.fitted][design.rows.fitted_table().positions(subset)]
    else:
        chosen = source.table.positions(subset)
    kept = np.isin(old, chosen)
    only, simulated = (None if values is None else values[kept] for values in (source.only, source.simulated))
    return build_design(replace(source, subset=old[kept], only=only, simulated=simulated))


def _with_arguments(source: Source, arguments: Mapping[str, Any]) -> Source:
    for name in ("residual", "variances") if source.family else ONLY_GENERALISED:
        if name in arguments:
            function = "smc.mixedlm" if source.family else "smc.mixedglm"
            raise CrossedError(f"{name}= is an argument of {function}. Build a new model with that.")
    table = source.table.copy()
    changes = vector_columns(table, {name: arguments[name] for name in VECTORS if name in arguments})
    formulas = source.submodels | {name: arguments[name] for name in SUBMODELS if name in arguments}
    changes["submodels"] = {name: text for name, text in formulas.items() if text is not None}
    changes |= {name: deepcopy(arguments[name]) for name in ("residual", "contrasts") if name in arguments}
    if "covariances" in arguments:
        changes["covariances"] = read_covariances(arguments["covariances"])
    if "covariances" in arguments or "contrasts" in arguments:
        changes["patsy_meanings"] = None  # The factors that they name are checked as in a first call.
    if "family" in arguments:
        # A link that was chosen is kept, whereas the old family's default gives way to the new one's.
        was_chosen = source.link != describe_family(source.own_family or source.family)[1]
        family = describe_family(arguments["family"], arguments.get("link", source.link if was_chosen else None))
        changes["own_family"] = arguments["family"] if isinstance(arguments["family"], Family) else None
        changes["family"], changes["link"], changes["fixed_dispersion"] = family
    elif "link" in arguments:
        _, changes["link"], _ = describe_family(source.family, arguments["link"])
    return replace(source, table=table, **changes)
