"""Terms to columns. patsy chooses the contrasts, names and order, so they are those of `smf.mixedlm`."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import patsy

from ..formula import Term, variable_name, variables_of
from ..support.arrays import Floats, Indices
from ..support.errors import FormulaError
from ..support.record import record
from .tables.labels import Labels
from .tables.values import Values

MOST_LEVELS_KEPT = 100


@record
class Block:
    """Part of a term: the product of its `variables`, with a matrix of `contrasts` (levels × columns) for factors."""

    term: Term
    variables: Term
    contrasts: tuple[Floats | None, ...]
    widths: tuple[int, ...]

    @property
    def width(self) -> int:
        return prod(self.widths)

    def combinations(self) -> Iterator[tuple[int, ...]]:
        """For each of the block's columns, the column that each variable contributes."""
        return (combination[::-1] for combination in product(*map(range, self.widths[::-1])))


@record
class Coding:
    blocks: tuple[Block, ...]
    names: tuple[str, ...]

    @property
    def variables(self) -> list[str]:
        return variables_of(block.term for block in self.blocks)

    @cached_property
    def term_of_column(self) -> list[Term]:
        return [block.term for block in self.blocks for _ in range(block.width)]

    def owners(self, columns: Indices) -> list[Term]:
        return [self.term_of_column[column] for column in columns]

    def matrix(self, values: Mapping[str, Values], rows: int) -> Floats:
        """A missing value, or a code under 0, gives NaN."""
        columns, start = np.empty((len(self.names), rows)), 0
        for block in self.blocks:
            factors = [_columns(values[v], c) for v, c in zip(block.variables, block.contrasts, strict=True)]
            *others, last = factors or [np.ones((1, 1))]
            earlier = others[0] if others else np.ones((1, 1))
            for other in others[1:]:
                earlier = (other[:, None] * earlier).reshape(-1, rows)
            target = columns[start : start + block.width].reshape(len(last), len(earlier), rows)
            np.multiply(last[:, None], earlier, out=target)
            start += block.width
        return columns.T

    def centred_shares(self, values: Mapping[str, Values]) -> Floats:
        """How much shorter each column would be if its numeric variables were centred."""
        numeric = {name: v for name in self.variables if not isinstance(v := values[name], Labels)}
        shares = {name: v.std(axis=0) / (np.sqrt((v**2).mean(axis=0)) + 1e-300) for name, v in numeric.items()}
        return np.array(
            [
                prod(
                    shares[name][column]
                    for name, column in zip(block.variables, columns, strict=True)
                    if name in shares
                )
                for block in self.blocks
                for columns in block.combinations()
            ]
        )


def _columns(values: Values, contrast: Floats | None) -> Floats:
    if not isinstance(values, Labels):
        return values.T
    assert contrast is not None
    return np.column_stack([contrast.T, np.full((contrast.shape[1], 2), np.nan)]).take(values.codes, axis=1)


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


def column_counts(terms: Sequence[Term], values: Mapping[str, Values]) -> list[int]:
    """At least how many columns each term has, found without building any contrast."""
    widths = {name: len(v.levels) - 1 if isinstance(v, Labels) else v.shape[1] for name, v in values.items()}
    return [prod(widths[name] for name in term) for term in terms]


class _Kind(NamedTuple):
    """All that patsy may see of a variable, since it would loop over the rows. `spelling` tells 1 from 1.0 and True."""

    name: str
    width: int
    levels: tuple[Any, ...] | None = None
    spelling: str = ""
    contrast: Any = None

    def sample(self, _: object) -> Any:
        return np.ones((1, self.width)) if self.levels is None else patsy.builtins.C([], self.contrast, self.levels)


def choose_coding(terms: Sequence[Term], values: Mapping[str, Values]) -> Coding:
    kinds = []
    for name in variables_of(terms):
        if isinstance(found := values[name], Labels):
            levels = tuple(found.levels.tolist())
            kinds.append(_Kind(name, len(levels), levels, repr(levels), found.contrast))
        else:
            kinds.append(_Kind(name, found.shape[1]))
    # Asking patsy adds a tenth to a small fit, which a loop over responses would pay each time.
    keepable = all(kind.contrast is None and kind.width <= MOST_LEVELS_KEPT for kind in kinds)
    return (_ask_patsy if keepable else _ask_patsy.__wrapped__)(tuple(terms), tuple(kinds))


@lru_cache(maxsize=64)
def _ask_patsy(terms: tuple[Term, ...], kinds: tuple[_Kind, ...]) -> Coding:
    factors = {kind.name: PatsyFactor(kind.name, kind.sample) for kind in kinds}
    described = [patsy.Term([factors[name] for name in term]) for term in terms]
    try:
        (info,) = patsy.design_matrix_builders([described], lambda: [{}], patsy.EvalEnvironment([{}]))
    except (patsy.PatsyError, ValueError, AttributeError, TypeError, IndexError) as error:
        raise FormulaError(f"A contrast does not suit the levels that the fitted rows have: {error}") from error
    return Coding(tuple(_blocks(info)), tuple(info.column_names))


def _blocks(info: patsy.DesignInfo) -> Iterator[Block]:
    for term, subterms in info.term_codings.items():
        for subterm in subterms:
            coded = [subterm.contrast_matrices.get(factor) for factor in subterm.factors]
            contrasts = tuple(contrast and contrast.matrix for contrast in coded)
            widths = tuple(
                info.factor_infos[factor].num_columns if contrast is None else contrast.shape[1]
                for factor, contrast in zip(subterm.factors, contrasts, strict=True)
            )
            yield Block(tuple(f.text for f in term.factors), tuple(f.text for f in subterm.factors), contrasts, widths)


def design_info(
    coding: Coding, kept: Indices, levels: Mapping[str, Any], evaluate: Callable[[str, Any], Any]
) -> patsy.DesignInfo:
    """The coding as the object that statsmodels keeps in `data.model_spec`. With columns dropped, just their names."""
    if len(kept) < len(coding.names):
        return patsy.DesignInfo([coding.names[column] for column in kept])
    factors = {name: PatsyFactor(name, lambda data, name=name: evaluate(name, data)) for name in coding.variables}  # type: ignore[misc]
    infos, codings = {}, OrderedDict[Any, list[Any]]()
    for block in coding.blocks:
        matrices = {}
        for name, contrast, width in zip(block.variables, block.contrasts, block.widths, strict=True):
            if contrast is None:
                infos[factors[name]] = patsy.FactorInfo(factors[name], "numerical", {}, num_columns=width)
            else:
                infos[factors[name]] = patsy.FactorInfo(
                    factors[name], "categorical", {}, categories=levels[name].tolist()
                )
                matrices[factors[name]] = patsy.ContrastMatrix(contrast, [f"[{column}]" for column in range(width)])
        subterm = patsy.SubtermInfo([factors[name] for name in block.variables], matrices, block.width)
        codings.setdefault(patsy.Term([factors[name] for name in block.term]), []).append(subterm)
    return patsy.DesignInfo(list(coding.names), infos, codings)
