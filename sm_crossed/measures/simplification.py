"""From a singular model to one that the data support. The fixed effects are never touched."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import pandas as pd
from scipy import special
from statsmodels.regression.linear_model import OLS, WLS

from ..design.build import build_design
from ..design.editing import Piece, formula_with, in_built_order, pieces_of, source_with
from ..design.recipe import RandomPart
from ..fit.fitted import Fit
from ..inference.comparison import criterion, ratio_table
from ..support.display import Displayed
from ..support.errors import CrossedWarning
from ..support.record import record
from .singularity import next_simpler


@record
class Simplification(Displayed):
    """`fit` is the last model. Each row of `steps` tests its model against the one before."""

    fit: Any
    steps: pd.DataFrame
    note: str

    @property
    def formula(self) -> str:
        return self.steps.formula.iloc[-1]

    def sections(self) -> list[str | pd.DataFrame]:
        return [self.steps[["change", "npar", "deviance", "chisq", "df", "p", "singular"]], self.note]


@record
class Step:
    """`fit` is None for a model without random effects."""

    change: str
    pieces: list[Piece]
    fit: Fit | None


def simplify(fit: Fit, tolerance: float, alpha: float, as_results: Callable[[Fit], Any]) -> Simplification:
    steps = simplification_steps(fit, tolerance, alpha)
    table, design = step_table(fit, steps, tolerance), fit.design
    if last := steps[-1].fit:
        return Simplification(as_results(last), table, f"Final model: {table.formula.iloc[-1]}")
    endog = pd.Series(design.net_response, design.index, name=design.recipe.response_name)
    exog = pd.DataFrame(design.fixed, design.index, design.recipe.names)
    model = OLS(endog, exog) if design.weights is None else WLS(endog, exog, design.weights)
    offset = ", of the response less the offset" * (design.offset is not None)
    return Simplification(
        model.fit(), table, f"No random effect survives, so .fit is statsmodels' {type(model).__name__}{offset}."
    )


def simplification_steps(fit: Fit, tolerance: float, alpha: float) -> list[Step]:
    steps = [Step("start", pieces_of(fit.recipe), fit)]
    while (last := steps[-1]).fit and last.fit.is_singular(tolerance):
        pieces, change = next_simpler(last.fit, last.pieces, tolerance)
        steps.append(_step(fit, change, pieces))
    for part in fit.recipe.parts:
        if part.structure != "diag" and steps[-1].fit:
            steps += _restorations(fit, steps[-1], part, tolerance, alpha)
    return steps


def _step(original: Fit, change: str, pieces: Sequence[Piece]) -> Step:
    pieces = in_built_order(original.recipe, pieces)
    if not pieces:
        return Step(change, [], None)
    with warnings.catch_warnings(action="ignore", category=CrossedWarning):  # The first fit has given them.
        design = build_design(source_with(original.design, pieces))
    return Step(change, pieces, original.refit(design))


def _restorations(original: Fit, last: Step, part: RandomPart, tolerance: float, alpha: float) -> Iterator[Step]:
    """Correlate all of a term's surviving effects if the data support that, or else join them two groups at a time."""
    own = [piece for piece in last.pieces if piece.part is part]
    if not own or own[0].structure != "diag" or len(own[0].columns) < 2:
        return
    place = [piece.part is part for piece in last.pieces].index(True)
    before, after = last.pieces[:place], last.pieces[place + 1 :]

    def tried(blocks: list[tuple[int, ...]]) -> tuple[float, Step, list[tuple[int, ...]]]:
        alone = tuple(sorted(block[0] for block in blocks if len(block) == 1))
        pieces = [Piece(part, block, part.structure) for block in blocks if len(block) > 1]
        change = f"correlate {', '.join(part.names[column] for column in blocks[0])} by {part.grouping.name}"
        step = _step(original, change, [*before, *pieces, *[replace(own[0], columns=alone)] * bool(alone), *after])
        assert step.fit and last.fit
        gain, df = (
            last.fit.estimates.deviance - step.fit.estimates.deviance,
            step.fit.parameter_count - last.fit.parameter_count,
        )
        return 1.0 if step.fit.is_singular(tolerance) else special.chdtrc(df, max(gain, 0)), step, blocks

    p, step, _ = tried([own[0].columns])
    if p < alpha:
        yield step
        return
    blocks: list[tuple[int, ...]] = [(column,) for column in own[0].columns]
    while len(blocks) > 2 and part.structure == "us":
        joined = [
            [tuple(sorted(a + b)), *(other for other in blocks if other not in (a, b))]
            for a, b in combinations(blocks, 2)
        ]
        p, step, blocks = min(map(tried, joined), key=lambda result: result[0])
        if p * len(joined) >= alpha:  # The best of many must pass Bonferroni's bar.
            return
        yield (last := step)


def step_table(original: Fit, steps: Sequence[Step], tolerance: float) -> pd.DataFrame:
    models = [criterion(step.fit) if step.fit else original.without_random() for step in steps]
    table = ratio_table(models, [None, *models[:-1]], pd.RangeIndex(len(steps), name="step"), original.estimates.rows)
    table.insert(0, "change", [step.change for step in steps])
    table["singular"] = [bool(step.fit and step.fit.is_singular(tolerance)) for step in steps]
    table["formula"] = [str(formula_with(original.recipe, step.pieces)) for step in steps]
    return table
