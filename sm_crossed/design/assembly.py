"""The design: a model's arrays on its fitted rows, assembled from a recipe and the variables' values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
from scipy import sparse

from ..formula import INTERCEPT, Term, quote
from ..support import CrossedError, DataError, Floats, Indices, Note, collected_notes, record
from ..support.basis import Basis
from .coding.columns import Coding, Subterm, choose_coding
from .recipe import Recipe
from .rows import ENDS, FittedRows, Response
from .source import SUPPLIED, Source
from .tables.relatedness import correlation_among
from .tables.table import is_renumbered
from .tables.values import Values
from .terms.builder import beside_thresholds
from .terms.groupings import Grouping
from .terms.predictors import MEAN, FixedTerm, GroupedTerm, Observations, Predictor, PredictorRows, TermRows
from .terms.times import ResidualRows

# The one variable of a fixed part that is given as bare columns.
BARE_COLUMNS = "(columns)"
_ADVICE = "Drop the incomplete rows first, so that both models are fitted to the same ones."


@record
class Design:
    """The fitted rows' arrays.

    `response` (rows,) holds numbers, 0 and 1 for Booleans, level codes for labels, or the successes out of `trials`.
    A censored one has a value between each row's `ends`.
    It is NaN if the source has none. `root_weights` are the square roots of `weights` over their mean; a generalised
    model has none. `basis.columns` is root_weights · (fixed - fixed_centre) @ basis.transform.
    `predictors` has the rows of each of the recipe's. `notes` are the warnings that building it called for.
    """

    source: Source
    recipe: Recipe
    rows: FittedRows
    values: dict[str, Values]
    response: Floats
    weights: Floats | None
    root_weights: Floats | None
    predictors: dict[str, PredictorRows]
    trials: Floats | None = None
    residual: ResidualRows | None = None
    notes: tuple[Note, ...] = ()

    def __len__(self) -> int:
        return len(self.response)

    @cached_property
    def index(self) -> pd.Index:
        index = self.rows.table.index
        return index[self.rows.fitted] if len(self) < len(index) else index

    @property
    def fixed(self) -> Floats:
        return self.predictors[MEAN].columns

    @property
    def basis(self) -> Basis:
        return self.predictors[MEAN].basis

    @property
    def offset(self) -> Floats | None:
        return self.predictors[MEAN].offset

    @cached_property
    def random_rows(self) -> tuple[TermRows, ...]:
        """Those of each of the recipe's `random_terms`."""
        return tuple(rows for predictor in self.predictors.values() for rows in predictor.random)

    @property
    def submodels(self) -> dict[str, PredictorRows]:
        return {name: rows for name, rows in self.predictors.items() if name != MEAN}

    @property
    def ends(self) -> Floats | None:
        """Those of a censored response (rows × 2)."""
        return cast(Floats | None, self.values.get(ENDS))

    @property
    def offset_or_zero(self) -> Floats:
        return np.zeros(len(self)) if self.offset is None else self.offset

    @property
    def roots_or_one(self) -> Floats:
        return np.ones(len(self)) if self.root_weights is None else self.root_weights

    @property
    def net_response(self) -> Floats:
        return self.response if self.offset is None else self.response - self.offset

    @property
    def mean_weight(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.mean())

    @cached_property
    def sampling_correlation(self) -> sparse.csr_array | None:
        """That of the known sampling errors (rows × rows), if they have any. `weights` are their precisions."""
        matrix = self.source.sampling_matrix
        if matrix is None:
            return None
        return correlation_among(matrix, self.rows.found[quote(SUPPLIED["sampling_places"])].astype(int), self.index)

    @cached_property
    def counts(self) -> Floats | None:
        """How many equal rows each one stands for (rows,), where a generalised model's weights are frequencies."""
        response = Response(self.response, self.recipe.response_form)
        return frequencies(self.weights, response, self.recipe.family, bool(self.submodels))

    @property
    def fixed_centre(self) -> Floats:
        """The columns' means (columns,) where thresholds take the intercept's place, and zeros otherwise."""
        return self.fixed.mean(axis=0) if self.recipe.has_thresholds else np.zeros(self.fixed.shape[1])

    @property
    def observations(self) -> Observations:
        """What `assemble` needs, beside the recipe, to give this design again."""
        codes = {}
        entries = {}
        for term, rows in zip(self.recipe.random_terms, self.random_rows, strict=True):
            codes[term.grouping.name] = rows.codes
            if (own := rows.values if term.coding is None else rows.member_weights) is not None:
                entries[term.grouping.name] = own
        offsets = {name: rows.offset for name, rows in self.predictors.items()}
        response = (self.response, self.trials, self.weights)
        return Observations(*response, self.values, codes, entries, offsets, self.residual)

    @property
    def level_codes(self) -> dict[str, Indices]:
        """Each row's level (rows,) of each grouping factor, and of the residual structure's ids, by their names.

        It is for work that takes levels to be independent, and refuses those that are not.
        """
        for name, grouping in self.recipe.groupings.items():
            if grouping.relatedness is not None and not grouping.series:
                raise CrossedError(f"This needs independent levels, but those of {name!r} have a known covariance.")
        return {name: self.codes_of(grouping) for name, grouping in self.recipe.factors.items() if not grouping.series}

    def codes_of(self, grouping: Grouping) -> Indices:
        """Each row's level of a factor, or of the ids of a series or of the residual structure."""
        for points in self.recipe.groupings.values():
            if points.series and points.series.axis.ids is grouping:
                return points.series.ids[self.codes_of(points)]
        if grouping.name not in self.recipe.groupings and self.residual is not None:
            return self.residual.ids
        if grouping.membership is not None:
            raise CrossedError(f"This needs each row to have one level, but it has several of {grouping.name}.")
        codes = self.observations.codes[grouping.name]
        if codes.shape[1] > 1:
            raise CrossedError(f"The variance component {grouping.name!r} has arbitrary columns, and so no groups.")
        return codes[:, 0]

    def population_mean(self, fixed_effects: Floats, held: Mapping[int, Floats]) -> Floats:
        """The linear predictor (rows,) without noise. `held` has the effects of the mean's random terms by position."""
        return self.fixed @ fixed_effects + self.offset_or_zero + self.effects_on(MEAN, held)

    def effects_on(self, predictor: str, held: Mapping[int, Floats]) -> Floats:
        """What some smooths' effects, by position, add to one predictor (rows,)."""
        added = np.zeros(len(self))
        for position, effects in held.items():
            if self.recipe.random_terms[position].predictor == predictor:
                rows = self.random_rows[position]
                added += np.vecdot(effects[rows.codes[:, 0]], rows.values)
        return added

    def with_offsets(self, added: Mapping[str, Floats]) -> "Design":
        """With these (rows,) added to some predictors' offsets."""
        predictors = dict(self.predictors)
        for name, values in added.items():
            old = predictors[name]
            predictors[name] = replace(old, offset=values if old.offset is None else old.offset + values)
        return replace(self, predictors=predictors)

    def in_fixed_columns(self, position: int) -> Floats:
        """Each of a random term's columns as a combination of the fixed ones (columns, fixed), or zeros if it is none.

        This carries effects on centred columns over to the coefficients that they change.
        """
        rows = self.random_rows[position]
        term = self.recipe.random_terms[position]
        # No intercept takes the centres, there is no one level, or the coefficients are another predictor's.
        if self.recipe.has_thresholds or rows.codes.shape[1] > 1 or term.predictor != MEAN:
            return np.zeros((len(term.names), self.fixed.shape[1]))
        columns = rows.values * self.roots_or_one[:, None]
        projections = self.basis.columns.T @ columns
        left = np.linalg.norm(columns - self.basis.columns @ projections, axis=0)
        is_spanned = left <= 1e-9 * np.linalg.norm(columns, axis=0)
        return (self.basis.transform @ projections * is_spanned).T

    def with_fixed(self, terms: Sequence[Term], keeps_smooths: bool = True) -> "Design":
        """With these fixed terms, coded anew. Their variables must be among the model's."""
        terms = beside_thresholds(terms, self.recipe.has_thresholds)
        coding = choose_coding(terms, self.values)
        design = self._with_coding(terms, coding + self.recipe.fixed.smooth_part if keeps_smooths else coding)
        return replace(design, source=replace(self.source, formula=design.recipe.text))

    def with_columns(self, matrix: Floats, names: Sequence[str]) -> "Design":
        """With a fixed part of bare columns (rows, columns). It can be fitted, but cannot code new rows."""
        term = (BARE_COLUMNS,)
        coding = Coding((Subterm(term, term, (None,), (len(names),)),), tuple(names))
        if self.recipe.has_thresholds:
            coding = Coding((Subterm(INTERCEPT, INTERCEPT, (), ()), *coding.blocks), ("Intercept", *names))
        source = replace(self.source, is_outdated=True)
        design = replace(self, source=source, values=self.values | {BARE_COLUMNS: matrix})
        return design._with_coding(tuple(block.term for block in coding.blocks), coding)

    def _with_coding(self, terms: tuple[Term, ...], coding: Coding) -> "Design":
        formula = replace(self.recipe.formula, fixed=terms)
        design = replace(self, recipe=replace(self.recipe, formula=formula, text=str(formula)))
        return design.with_fixed_term(FixedTerm.whole(coding, self.recipe.has_thresholds))

    def with_fixed_term(self, term: FixedTerm) -> "Design":
        """Columns that the others determine are dropped without a warning."""
        with collected_notes():
            alone, rows = Predictor((term,)).on_rows(self.observations, self.root_weights, MEAN)
        predictors = self.predictors | {MEAN: replace(rows, random=self.predictors[MEAN].random)}
        return replace(self, recipe=self.recipe.with_mean(alone.fixed), predictors=predictors)

    def with_random_terms(self, pairs: Sequence[tuple[GroupedTerm, TermRows]]) -> "Design":
        """Each is given with its rows."""
        new = [part for part, _ in pairs]
        written = tuple(part.term for part in new if part.origin == "bar" and part.term and part.predictor == MEAN)
        recipe = replace(self.recipe.with_mean(random=new), formula=replace(self.recipe.formula, random=written))
        source = self.source
        if [(part.term, part.names) for part in new] != [(part.term, part.names) for part in self.recipe.random_terms]:
            source = replace(source, is_outdated=True)
            recipe = replace(recipe, text=str(recipe.formula))
        predictors = {
            name: replace(old, random=tuple(rows for part, rows in pairs if part.predictor == name))
            for name, old in self.predictors.items()
        }
        return replace(self, source=source, recipe=recipe, predictors=predictors)

    def with_response(self, values: Floats) -> "Design":
        """With a simulated response (rows,), in the form that `response` has."""
        if self.recipe.is_censored:
            raise CrossedError(
                "Simulated responses cannot be refitted, since the model does not say how they would be censored. "
                "Use confint() and likelihood ratios, or censor the draws of simulate() yourself."
            )
        values = np.asarray(values, dtype=float)
        simulated = np.full(len(self.rows.table), np.nan)
        simulated[self.rows.fitted] = values
        return replace(self, response=values, source=replace(self.source, simulated=simulated))

    def take(self, rows: Indices, codes: Mapping[str, Indices] | None = None) -> "Design":
        """With the fitted rows at these positions, which may repeat. Levels that are left without rows are dropped.

        `codes` gives the chosen rows new levels, under names from `level_codes`.
        Raises a DataError if the rows do not determine all of the model's columns.
        """
        if not len(rows):
            raise DataError("No rows are left.")
        source, selected = selected_rows(self.source, self.rows, rows)
        if codes:
            source = replace(source, is_outdated=True)
        recipe, observations = with_present_levels(self.recipe, self.observations.take(rows), codes or {})
        with collected_notes() as lost:
            design = assemble(source, recipe, selected, observations)
        if lost:
            raise DataError(f"These rows do not determine all of the model's effects. {lost[0].message}")
        return design


def frequencies(weights: Floats | None, response: Response, family: str | None, has_submodels: bool) -> Floats | None:
    """A generalised model's whole weights, unless they are the trials of proportions."""
    if weights is None or family is None or not np.allclose(weights, np.rint(weights), rtol=2e-7):
        return None
    could_be_trials = response.form == "numbers" and family in ("binomial", "betabinomial")
    # A binomial's zeros and ones have the same likelihood either way, unless a zero part takes whole rows.
    is_tally = family == "binomial" and not has_submodels and np.isin(response.values, (0, 1)).all()
    return None if could_be_trials and not is_tally else np.rint(weights)


def assemble(source: Source, recipe: Recipe, rows: FittedRows, observed: Observations) -> Design:
    """The arrays that a recipe makes of these values. `source` and `rows` are only kept, and nothing is evaluated.

    Columns that the values do not determine are dropped from the recipe, with a warning.
    """
    count = len(observed.response)
    root_weights = None
    if observed.weights is not None and recipe.family is None:
        root_weights = np.sqrt(observed.weights / observed.weights.mean())

    predictors = {}
    arrays = {}
    for name, whole in recipe.predictors.items():
        predictors[name], arrays[name] = whole.on_rows(observed, root_weights if name == MEAN else None, name)
    if arrays[MEAN].columns.shape[1] >= count and recipe.family is None:
        raise DataError(
            f"{len(recipe.names):,} fixed effects fit the {count:,} rows exactly, leaving no variance to estimate."
        )
    return Design(
        source=source,
        recipe=replace(recipe, predictors=predictors),
        rows=rows,
        values=observed.values,
        response=observed.response,
        weights=observed.weights,
        root_weights=root_weights,
        predictors=arrays,
        trials=observed.trials,
        residual=observed.residual,
    )


def selected_rows(source: Source, rows: FittedRows, chosen: Indices) -> tuple[Source, FittedRows]:
    """`chosen` are positions among the fitted rows."""
    places = np.flatnonzero(rows.fitted)[chosen]
    found = {text: values[chosen] for text, values in rows.found.items()}
    if (np.diff(places) > 0).all():
        # A plain selection needs no copy of the table.
        table = rows.table
        fitted = np.zeros(len(table), dtype=bool)
        fitted[places] = True
        source = replace(source, only=fitted)
    else:
        table = rows.table.take(places)
        fitted = np.ones(len(table), dtype=bool)
        source = replace(source.on_rows(table, places), is_cut=True)
    return source, FittedRows(table, rows.scope, rows.variables, found, fitted, rows.missing, rows.weightless)


def with_present_levels(
    recipe: Recipe, observed: Observations, new_codes: Mapping[str, Indices]
) -> tuple[Recipe, Observations]:
    """Each factor with only the levels that have rows. One that is named in `new_codes` has those as its levels."""
    groupings = {term.grouping.name: term.grouping for term in recipe.random_terms}
    codes = {}
    for name, grouping in groupings.items():
        groupings[name], codes[name] = _renumbered(grouping, observed.codes[name], new_codes.get(name))
    random = [replace(term, grouping=groupings[term.grouping.name]) for term in recipe.random_terms]
    residual = recipe.residual
    places = observed.residual
    if residual is not None and places is not None:
        if residual.by is not None and not np.bincount(places.by, minlength=len(residual.by)).all():
            raise DataError(f"These rows leave a level of {residual.by.name!r} in {residual} without data.")
        ids, id_codes = _renumbered(residual.ids, places.ids, new_codes.get(residual.ids.name))
        residual = replace(residual, ids=ids)
        places = replace(places, ids=id_codes)
    return replace(recipe.with_mean(random=random), residual=residual), replace(observed, codes=codes, residual=places)


def _renumbered(grouping: Grouping, codes: Indices, new_codes: Indices | None) -> tuple[Grouping, Indices]:
    if grouping.relatedness is not None:
        return grouping, codes  # A level without rows still links its relatives.
    if new_codes is not None:
        codes = np.reshape(new_codes, codes.shape)
        count = int(codes.max()) + 1
        grouping = replace(grouping, levels=(pd.RangeIndex(count),), cells=np.arange(count)[:, None])
    present = np.bincount(codes.ravel(), minlength=len(grouping)) > 0
    if present.all():
        return grouping, codes
    return replace(grouping, cells=grouping.cells[present]), (np.cumsum(present) - 1)[codes]


def check_comparable(first: Design, second: Design) -> Indices:
    """Gives the place in `second` of each row of `first`."""
    if len(first) != len(second):
        raise DataError(f"The fits use different rows: {len(first):,} and {len(second):,} of them. {_ADVICE}")
    order = _matching_rows(first, second)
    if order is None:
        raise DataError(f"The fits use different rows, though equally many. {_ADVICE}")
    our_response, our_weights = _observed(first)
    their_response, their_weights = _observed(second)
    if not np.allclose(our_response, their_response[order], rtol=1e-12, atol=0):
        names = " and ".join(dict.fromkeys(design.recipe.response_name for design in (first, second)))
        raise DataError(f"The fits have different responses or rows ({names}), so they cannot be compared.")
    if (first.recipe.variances or second.recipe.variances) and not _has_same_errors(first, second, order):
        raise DataError("The fits have different sampling variances, which are data, so they cannot be compared.")
    if first.recipe.family is None and second.recipe.family is None:
        # The residual variance absorbs the scale of a linear model's weights.
        their_weights = their_weights * our_weights.mean() / their_weights.mean()
    elif None in (first.recipe.family, second.recipe.family) and (our_weights != 1).any():
        raise DataError("mixedlm's weights are precisions and mixedglm's count rows, so the fits cannot be compared.")
    if not np.allclose(our_weights, their_weights[order], rtol=1e-9, atol=0):
        raise DataError("The fits have different weights or numbers of trials, so they cannot be compared.")
    return order


def _has_same_errors(first: Design, second: Design, order: Indices) -> bool:
    """Whether both have known sampling errors with one covariance, as far as one product with it shows."""

    def times(design: Design, vector: Floats) -> Floats:
        sds = _observed(design)[1] ** -0.5
        correlation = design.sampling_correlation
        return sds * (sds * vector if correlation is None else correlation @ (sds * vector))

    probe = np.random.default_rng(0).uniform(1, 2, len(first))
    is_same = np.allclose(times(first, probe[order]), times(second, probe)[order], rtol=1e-9, atol=0)
    return bool(first.recipe.variances and second.recipe.variances and is_same)


def _observed(design: Design) -> tuple[Floats, Floats]:
    """The response's ends (rows × 2) and the weights, with successes out of trials as a proportion and its weight."""
    weights = np.ones(len(design)) if design.weights is None else design.weights
    trials = np.ones(len(design)) if design.trials is None else design.trials
    exact = design.response / np.maximum(trials, 1)
    return np.column_stack([exact, exact]) if design.ends is None else design.ends, weights * trials


def _matching_rows(first: Design, second: Design) -> Indices | None:
    """The place in `second` of each row of `first`, or None if they are other rows."""
    have_one_table = first.rows.table.index.equals(second.rows.table.index)
    if have_one_table and not np.array_equal(first.rows.fitted, second.rows.fitted):
        return None
    order = np.arange(len(first))
    if not first.index.equals(second.index):
        if first.index.is_unique and second.index.is_unique and first.index.isin(second.index).all():
            order = np.asarray(second.index.get_indexer(first.index))
        elif not (is_renumbered(first.index) or is_renumbered(second.index)):
            return None
    # Rows that lost their labels to reset_index are known by their response and the factors that both fits use.
    for name in _grouping_variables(first) & _grouping_variables(second):
        ours, _ = pd.factorize(first.rows.group(name).codes)
        theirs, _ = pd.factorize(second.rows.group(name).codes[order])
        if not np.array_equal(ours, theirs):
            return None
    return order


def _grouping_variables(design: Design) -> set[str]:
    terms = design.recipe.noise_terms.values()
    return {name for term in terms if term.origin == "bar" for name in term.grouping.variables}
