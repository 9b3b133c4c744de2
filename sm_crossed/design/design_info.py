"""A coding as the object that statsmodels keeps in `data.model_spec`."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import patsy

from ..formula import variable_name
from ..support.types import Indices
from .coding import Coding


@dataclass(frozen=True)
class PatsyFactor:
    """A variable as patsy's protocol wants it."""

    text: str
    evaluate: Callable[[Any], Any] = field(compare=False)
    origin = None

    def name(self) -> str:
        return variable_name(self.text)

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        return self.evaluate(data)


def design_info(
    coding: Coding, kept: Indices, levels: Mapping[str, pd.Index], evaluate: Callable[[str, Any], Any]
) -> patsy.DesignInfo:
    """`evaluate` gives a named variable's values in some data. With columns dropped, the result has just names."""
    if len(kept) < len(coding.names):
        return patsy.DesignInfo([coding.names[column] for column in kept])
    factors = {name: PatsyFactor(name, partial(evaluate, name)) for name in coding.variables}
    infos = {}
    subterms: OrderedDict[patsy.Term, list[patsy.SubtermInfo]] = OrderedDict()
    for block in coding.blocks:
        matrices = {}
        for name, contrast, width in zip(block.variables, block.contrasts, block.widths, strict=True):
            factor = factors[name]
            if contrast is None:
                infos[factor] = patsy.FactorInfo(factor, "numerical", {}, num_columns=width)
            else:
                infos[factor] = patsy.FactorInfo(factor, "categorical", {}, categories=levels[name].tolist())
                matrices[factor] = patsy.ContrastMatrix(contrast, [f"[{column}]" for column in range(width)])
        subterm = patsy.SubtermInfo([factors[name] for name in block.variables], matrices, block.width)
        subterms.setdefault(patsy.Term([factors[name] for name in block.term]), []).append(subterm)
    return patsy.DesignInfo(list(coding.names), infos, subterms)
