"""A likelihood-ratio test of every fixed term, also of those in an interaction, as R's afex gives."""

import numpy as np
import pandas as pd

from ..design.assembly import Design
from ..fit.fitted import Fitted
from ..formula import term_name
from ..support.display import noted
from ..support.errors import CrossedError
from ..support.types import Floats
from .comparison import criterion, ratio_table
from .term_hypotheses import term_hypotheses
from .term_tests import notes_on_zeros


def likelihood_ratios(fit: Fitted) -> pd.DataFrame:
    """Each smaller model holds a type 3 hypothesis true, which is what dropping sum-coded columns does."""
    if fit.robust:
        raise CrossedError("Likelihood ratios rely on the model's covariance, which CR2 does not. Use test='F'.")
    full = fit.by_ml
    hypotheses = term_hypotheses(fit.design, 3)
    smaller = [criterion(full.refit(constrained(full.design, rows))) for rows in hypotheses.values()]
    index = pd.Index([*map(term_name, hypotheses)], name="term")
    table = ratio_table(smaller, [criterion(full)] * len(index), index, fit.estimates.sample_size)
    return noted(
        table, ["Likelihood ratios by ML, a row for the model without each term.", *notes_on_zeros(fit.recipe)]
    )


def constrained(design: Design, rows: Floats) -> Design:
    """The design under Lβ = 0. The free directions are found among orthonormal columns, where no digits cancel."""
    basis = design.basis
    free = np.linalg.qr((rows @ basis.transform).T, mode="complete")[0][:, len(rows) :]  # p × (p - df)
    columns = basis.columns @ free / design.roots_or_one[:, None]
    return design.with_columns(columns, [f"column {number}" for number in range(free.shape[1])])
