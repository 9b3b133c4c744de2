"""Format 2 is format 3 with fewer fields. Its fits keep their numbers, and warn where those came from a fault."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..design import Design, Recipe, are_same, build_quietly, examples
from ..design.rows import FittedRows, has_chosen_order, is_alphabetical
from ..design.terms.times import ResidualRows, check_not_mmrm_spelling
from ..formula import parse, variables_of
from ..support import CrossedError, CrossedWarning, Note, collected_notes


def with_todays_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Format 2 never kept the rows that `subset` left out. Every other new field has a default."""
    for design in (record["design"], record.get("fit", {}).get("design")):
        if design:
            design["source"]["is_cut"] = design["source"]["subset"] is not None
    return record


def cautions(contents: dict[str, Any]) -> tuple[Note, ...]:
    recipe = contents["recipe"]
    design = contents["design"]
    with collected_notes():  # They were given when it was fitted.
        checks = (_order, _step, _spelling, _smooths, _other_rows)
        causes = [cause for check in checks for cause in check(recipe, design)]
    opening = "This was saved by an earlier release, and keeps the numbers that it had there."
    return tuple(Note(f"{opening} {cause}", CrossedWarning) for cause in causes)


def _order(recipe: Recipe, design: Design | None) -> Iterator[str]:
    levels = recipe.response_levels
    if not recipe.has_thresholds or levels is None:
        return
    text = recipe.formula.response
    if design is None:  # Only the rows tell whether the column was declared as ordered.
        is_doubtful = is_alphabetical(levels) and not recipe.variables[text].lists_levels
    else:
        is_doubtful = not has_chosen_order(text, design.rows)
    if is_doubtful:
        yield (
            f"It ranks {recipe.response_name} in alphabetical order: {examples(levels.tolist(), 8)}. Unless that is "
            "the scale's order, they are wrong. Make the column an ordered Categorical, and call update(data=...)."
        )


def _step(recipe: Recipe, design: Design | None) -> Iterator[str]:
    """With an odd step, the fit was right, and only gave its correlation for a unit of time."""
    residual = recipe.residual
    if residual is None or residual.structure != "ar1" or not residual.is_numeric:
        return
    # Without the rows, the visits stand for one subject's.
    zeros = np.zeros(len(residual.times), dtype=int)
    rows = ResidualRows(zeros, zeros, residual.times, zeros) if design is None else design.residual
    assert rows is not None
    step = np.gcd.reduce(np.rint(rows.gaps).astype(np.int64))
    if step and step % 2 == 0:
        yield (
            f"{residual} counted in steps of 1 where the times are {step} apart, and so could not find a negative "
            "correlation. Fit the model again, as with update(), for the correlation over one step."
        )


def _spelling(recipe: Recipe, design: Design | None) -> Iterator[str]:
    try:
        check_not_mmrm_spelling(recipe.formula.random, recipe.levels)
    except CrossedError as error:
        yield f"They are not those of mmrm's model, and its formula is now refused. {error}"


def _smooths(recipe: Recipe, design: Design | None) -> Iterator[str]:
    for text in variables_of(recipe.formula.fixed):
        with suppress(CrossedError):
            if parse(f"y ~ {text}").smooths:
                yield f"Its {text} is a column with no penalty, whereas update() would now fit a smooth."


def _other_rows(recipe: Recipe, design: Design | None) -> Iterator[str]:
    if design is None:
        if names := [variable.name for variable in recipe.variables.values() if not variable.row_wise]:
            yield (
                f"{names[0]} depends on other rows, but did not see any that subset= left out, or incomplete ones "
                "under groups=. If there were such rows, they are wrong: fit the model again."
            )
    elif design.source.is_cut:
        if names := [variable.name for variable in recipe.variables.values() if variable.reads_other_rows]:
            yield (
                f"They came from a fault: {names[0]} depends on other rows, but did not see those that subset= left "
                "out. The file lacks those rows, so build the model again from the whole table."
            )
    elif recipe.scope.patsy_meanings and design.rows.missing:
        with suppress(CrossedError):  # A call that is now refused says so when it is made again.
            for cause in unseen_row_causes(design.rows, build_quietly(design.source).rows):
                yield f"They came from a fault. {cause} Fit the model again, as with update(), for the right ones."


def unseen_row_causes(saved: FittedRows, todays: FittedRows) -> Iterator[str]:
    """For each variable that reads other rows, and that today has other values or leaves other rows to be fitted."""
    has_same_rows = np.array_equal(todays.fitted, saved.fitted)
    for text, variable in todays.variables.items() if saved.scope.patsy_meanings and saved.missing else ():
        if variable.reads_other_rows and not (has_same_rows and are_same(saved.found[text], todays.found[text])):
            yield f"{variable.name} depends on other rows, but did not see the incomplete ones."
