"""statsmodels' tests of linear hypotheses, with the fit's own degrees of freedom."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import patsy
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, WaldTestResults, t_test_multi
from statsmodels.stats.multitest import multipletests

from ..fit.fitted import Fitted
from ..formula import term_name
from ..support import CrossedError, Floats


def read_constraints(constraints: Any, names: list[str], width: int) -> tuple[Floats, Floats]:
    """R and q in Rθ = q, over all the `names`. A matrix may cover just the first `width`, the fixed effects."""
    matrix, *values = constraints if isinstance(constraints, tuple) else (constraints,)
    if not isinstance(matrix, str | dict) and np.asarray(matrix).dtype.kind in "fiub":
        matrix = np.atleast_2d(np.asarray(matrix, dtype=float))
        if matrix.shape[1] not in (width, len(names)):
            raise CrossedError(
                f"r_matrix should have {width} columns, one for each fixed effect, not {matrix.shape[1]}."
            )
        right = np.broadcast_to(np.ravel(values[0] if values and values[0] is not None else 0.0), len(matrix))
        return np.pad(matrix, ((0, 0), (0, len(names) - matrix.shape[1]))), right
    try:
        found = patsy.DesignInfo(names).linear_constraint(constraints)
    except patsy.PatsyError as error:
        raise CrossedError(f"{error}\nThe parameters are {names}.") from None
    return found.coefs, found.constants[:, 0]


def t_results(effect: Floats, values: Floats, errors: Floats, degrees: Floats | None) -> ContrastResults:
    """One test has the shapes that stock gives it."""
    errors = errors.reshape(1, 1) if len(errors) == 1 else errors
    with np.errstate(divide="ignore", invalid="ignore"):
        t = (effect - values) / errors
    if degrees is None:
        return ContrastResults(effect=effect, statistic=t, sd=errors, df_denom=np.inf, distribution="norm")
    return ContrastResults(effect=effect, t=t, sd=errors, df_denom=degrees[0] if len(degrees) == 1 else degrees)


def wald_results(statistic: Any, rank: float, degrees: float | None, scalar: bool) -> ContrastResults:
    """`statistic` is F. With no `degrees`, it is reported as χ²."""
    statistic = statistic if scalar else np.full((1, 1), statistic)
    total = statistic * rank
    chi_square = ContrastResults(chi2=total, df_denom=rank, statistic=total, distribution="chi2", distargs=(rank,))
    if degrees is None:
        return chi_square
    results = ContrastResults(F=statistic, df_denom=degrees, df_num=rank)
    if np.isinf(degrees):
        results.pvalue = chi_square.pvalue
    return results


def term_tests(
    results: Any, fit: Fitted, skip_single: bool, extra: Iterable[Any], combined: Sequence[str]
) -> WaldTestResults:
    """A test of each term's coefficients, of those of all terms named with each of `combined`, and of `extra`."""
    owners = np.array([*map(term_name, fit.recipe.owners)], dtype=object)
    smooths = set(map(str, fit.recipe.smooths.values()))  # Their coefficients here are only their trends.
    identity = np.eye(len(owners))
    constraints = [(name, identity[owners == name]) for name in dict.fromkeys(owners) if name not in smooths]
    constraints = [(name, rows) for name, rows in constraints if len(rows) > skip_single]
    constraints += [(part, identity[[part in name for name in owners]]) for part in combined]
    rows = {}
    for name, constraint in [*constraints, *extra]:
        test = results.wald_test(constraint)
        rank = test.df_num if results.use_t else test.df_denom  # Stock keeps the df of χ² in df_denom.
        rows[name] = {"statistic": test.statistic, "pvalue": test.pvalue, "df_constraint": int(rank)}
        if results.use_t:
            rows[name]["df_denom"] = test.df_denom
    table = pd.DataFrame.from_dict(rows, orient="index")
    return WaldTestResults(None, "F" if results.use_t else "chi2", None, table=table)


def pairwise_tests(
    results: Any, fit: Fitted, name: str, method: Any, alpha: float, labels: Sequence[str] | None
) -> MultiCompResult:
    """Each difference of two levels of a factor, from the coefficients of its main effect."""
    recipe = fit.recipe
    main_effects = (block for block in recipe.fixed.blocks if len(block.term) == 1 and block.term[0] in recipe.levels)
    blocks = {term_name(block.term): block for block in main_effects}
    if name not in blocks:
        raise CrossedError(f"{name!r} is not a factor's main effect. Choose from {list(blocks)}, or use emmeans().")
    block = blocks[name]
    coding = block.contrasts[0]
    levels = recipe.levels[block.term[0]].tolist()
    assert coding is not None
    if labels is not None and len(labels) != len(levels):
        raise CrossedError(f"factor_labels should have length {len(levels)}.")
    first, second = np.triu_indices(len(levels), 1)
    rows = np.zeros((len(first), len(recipe.fixed.names)))
    rows[:, [term == block.term for term in recipe.fixed.term_of_column]] = coding[second] - coding[first]
    if not recipe.fixed_term.estimable(rows).all():
        raise CrossedError(f"Some differences of {name!r} depend on columns that the fit dropped. Use emmeans().")
    shown = levels if labels is None else labels
    names = [f"{shown[j]}-{shown[i]}" for i, j in zip(first.tolist(), second.tolist(), strict=True)]
    rows = np.pad(rows[:, recipe.kept], ((0, 0), (0, len(results.params) - len(recipe.kept))))
    frame = t_test_multi(results, rows, method=method, alpha=alpha, contrast_names=names)
    is_tested = frame.iloc[:, 3].notna().to_numpy()
    for way in [method] if isinstance(method, str) else method:
        if is_tested.any() and not is_tested.all():  # A pair without a test does not count among the tests.
            adjusted = multipletests(frame.iloc[is_tested, 3], alpha, way)
            frame.loc[is_tested, f"reject-{way}"], frame.loc[is_tested, f"pvalue-{way}"] = adjusted[:2]
        frame.loc[~is_tested, f"reject-{way}"], frame.loc[~is_tested, f"pvalue-{way}"] = False, np.nan
    return MultiCompResult(
        result_frame=frame, contrasts=rows, term=name, contrast_labels=names, term_encoding_matrix=coding
    )
