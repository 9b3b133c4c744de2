"""What formulas and designs must know about each named covariance structure."""

from typing import NamedTuple

from ..covariance import STRUCTURES, Structure


class StructureRule(NamedTuple):
    # Whether it can be a random term, and whether it can be the residuals' structure.
    for_effects: bool
    for_residuals: bool
    # The values that `hom` may take, with the default first.
    homogeneous: tuple[bool, ...]
    # Its correlations follow a pattern among the columns, which must therefore stay as they are.
    patterned: bool = False
    # Its correlations depend on the distance between times, so their order and any gaps matter.
    in_time: bool = False
    # That distance must be a whole number.
    whole_steps: bool = False


def _rule(kind: type[Structure]) -> StructureRule:
    default = kind.homogeneous_by_default
    return StructureRule(
        for_effects=True,
        for_residuals=kind.is_correlated,
        homogeneous=(False,) if kind.is_free else (default, not default),
        patterned=kind.shares_correlations,
        in_time=kind.is_ordered,
        whole_steps=kind.is_ordered,
    )


STRUCTURE_RULES = {name: _rule(kind) for name, kind in STRUCTURES.items()}
# Continuous time has no columns, and so no random term.
STRUCTURE_RULES["ou"] = StructureRule(False, True, (True,), patterned=True, in_time=True)
EFFECT_STRUCTURES = [name for name, rule in STRUCTURE_RULES.items() if rule.for_effects]
RESIDUAL_STRUCTURES = [name for name, rule in STRUCTURE_RULES.items() if rule.for_residuals]
