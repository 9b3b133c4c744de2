"""`smc.table`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..inference.contrasts import check_alpha
from ..report.model_table import ModelTable, note_on, notes_on_criteria, rows_of
from ..support.errors import CrossedError
from .common import fit_inside


def table(
    *fits: Any,
    labels: Sequence[str] | Mapping[str, str] | None = None,
    names: Sequence[str] | None = None,
    alpha: float = 0.05,
    exponentiate: bool = False,
    digits: int = 2,
) -> ModelTable:
    """Models side by side: estimates, intervals and p, variances in the data's units, counts and R².

    Parameters
    ----------
    *fits : results
        One or more fits, of any kinds.
    labels : list or dict, optional
        A list names the models. A dict renames predictors, coefficients, grouping factors or whole rows.
    names : list, optional
        Names the models, where `labels` is a dict.
    alpha : float
        0.05 gives 95% intervals.
    exponentiate : bool
        Show the fixed effects of generalised models as odds or rate ratios.
    digits : int
        The least number of decimals. A small number gets more.

    Returns
    -------
    ModelTable
        It prints as text, and has `.as_html()`, `.as_latex()`, `.as_markdown()` and `.frame`.

    Examples
    --------
    >>> print(smc.table(null, full, labels=["Null", "Full"]))
    >>> smc.table(full, labels={"so": "Object relative"}).as_latex()
    """
    if not fits:
        raise CrossedError("smc.table needs at least one fit.")
    check_alpha(alpha)
    renamed = {key: str(text) for key, text in labels.items()} if isinstance(labels, Mapping) else {}
    if labels is not None and not isinstance(labels, Mapping):
        names = labels
    if names is None:
        names = [f"Model {number}" for number in range(1, len(fits) + 1)]
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(set(names)) != len(fits) or len(names) != len(fits):
        raise CrossedError(f"The {len(fits)} fits need as many different names, not {names}.")
    models = {}
    notes = []
    for name, results in zip(names, fits, strict=True):
        fit = fit_inside(results)
        as_ratios = exponentiate and fit.recipe.family is not None
        models[name] = rows_of(fit, results.ddf, alpha, as_ratios, renamed)
        notes.append(note_on(name, fit, results.ddf, as_ratios))
        if len({(row.section, row.label) for row in models[name]}) < len(models[name]) and renamed:
            raise CrossedError(f"labels gives two rows of {name} the same name.")
    notes += notes_on_criteria([fit_inside(results) for results in fits])
    return ModelTable(models, notes, alpha, digits)
