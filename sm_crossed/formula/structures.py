"""What formulas and designs must know about each named covariance structure."""

from typing import NamedTuple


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


STRUCTURE_RULES = {
    "us": StructureRule(True, True, (False,)),
    "diag": StructureRule(True, False, (False, True)),
    "cs": StructureRule(True, True, (False, True), patterned=True),
    "toep": StructureRule(True, True, (False, True), patterned=True, in_time=True, whole_steps=True),
    "ar1": StructureRule(True, True, (True, False), patterned=True, in_time=True, whole_steps=True),
    "ou": StructureRule(False, True, (True,), patterned=True, in_time=True),
}
EFFECT_STRUCTURES = [name for name, rule in STRUCTURE_RULES.items() if rule.for_effects]
RESIDUAL_STRUCTURES = [name for name, rule in STRUCTURE_RULES.items() if rule.for_residuals]
