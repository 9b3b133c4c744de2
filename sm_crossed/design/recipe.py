"""Everything about a model's columns that outlives its rows, and that codes new data the way the fit did."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import patsy

from ..formula import Formula, Term, variable_name
from ..support import CrossedError, DataError, Floats, Indices, record
from .coding.columns import Coding, design_info
from .expressions.reading import Scope
from .expressions.variables import Variable
from .rows import read_ends
from .tables.table import Table, read_table
from .tables.values import Labels, Values, as_labels, as_numbers, check_same_type, examples
from .terms.groupings import Grouping, read_members
from .terms.predictors import MEAN, FixedTerm, GroupedTerm, Predictor
from .terms.smooths import SmoothTerm
from .terms.times import Residual, ResidualRows


@record
class Recipe:
    """`predictors` has the mean first, and then any of the dispersion and of the zeros.

    `levels` has those of each categorical variable. `weights`, `offset` and `variances` name those arguments' columns.
    `response_form` is "numbers", "boolean", "text", "categorical", "pair" or "interval"; labels have `response_levels`.
    `text` is the formula as it was typed.
    """

    formula: Formula
    scope: Scope
    variables: dict[str, Variable]
    levels: dict[str, pd.Index]
    predictors: dict[str, Predictor]
    weights: str | None
    offset: str | None
    family: str | None = None
    link: str | None = None
    fixed_dispersion: float | None = None
    response_form: str = "numbers"
    response_levels: pd.Index | None = None
    residual: Residual | None = None
    text: str = ""
    own_family: Any = None
    variances: str | None = None

    @cached_property
    def fixed_term(self) -> FixedTerm:
        """The mean's. The next five members describe its columns."""
        return self.predictors[MEAN].fixed

    @property
    def fixed(self) -> Coding:
        return self.fixed_term.coding

    @property
    def kept(self) -> Indices:
        return self.fixed_term.kept

    @property
    def is_censored(self) -> bool:
        return self.response_form == "interval"

    @property
    def has_thresholds(self) -> bool:
        """Whether thresholds between the response's categories take the intercept's place."""
        return self.fixed_term.has_thresholds

    @cached_property
    def names(self) -> list[str]:
        return list(self.fixed_term.names)

    @property
    def owners(self) -> list[Term]:
        return self.fixed_term.owners

    @cached_property
    def random_terms(self) -> tuple[GroupedTerm, ...]:
        """Those whose effects the engine integrates out, the mean's first. A fit's roots and modes have this order."""
        return tuple(term for predictor in self.predictors.values() for term in predictor.terms[1:])

    @property
    def random_predictors(self) -> list[str]:
        """The predictors beside the mean that have such terms."""
        return [name for name, predictor in self.submodels.items() if predictor.terms[1:]]

    @cached_property
    def noise_terms(self) -> dict[int, GroupedTerm]:
        """Those that are a grouping factor's noise, and not part of the population's mean, by their positions."""
        return {position: term for position, term in enumerate(self.random_terms) if not term.in_population_mean}

    def noise_in(self, predictor: str) -> dict[int, GroupedTerm]:
        return {position: term for position, term in self.noise_terms.items() if term.predictor == predictor}

    @cached_property
    def smooths(self) -> dict[int, SmoothTerm]:
        """The smooths among the random terms, by their positions. Levels' curves are noise terms too."""
        return {position: term for position, term in enumerate(self.random_terms) if isinstance(term, SmoothTerm)}

    @cached_property
    def mean_smooths(self) -> dict[int, GroupedTerm]:
        """The random terms, of any predictor, that are part of the population's mean."""
        return {position: term for position, term in enumerate(self.random_terms) if term.in_population_mean}

    def refuse_smooths(self, cause: str, advice: str) -> None:
        """For work that takes the fixed columns to be the whole of the population's mean."""
        if self.mean_smooths:
            raise CrossedError(f"{cause}, and this model has {next(iter(self.mean_smooths.values()))}. {advice}.")

    def beyond_smooths(self, table: Table, terms: Iterable[GroupedTerm]) -> list[str]:
        """A note on each covariate that new rows take outside the range on which one of these terms was fitted."""
        notes = {}
        for block in (term.block for term in terms if isinstance(term, SmoothTerm)):
            for name, (lowest, highest) in zip(block.covariates, block.ranges.T, strict=True):
                if any(column not in table for column in self.columns_read([name])):
                    continue
                values = np.asarray(self.values([name], table)[name])
                slack = 1e-9 * (highest - lowest)
                if ((values < lowest - slack) | (values > highest + slack)).any():
                    notes[name] = (
                        f"Some values of {variable_name(name)} are outside its fitted range, {lowest:.4g} to "
                        f"{highest:.4g}. There a smooth is extrapolated, which its errors do not fully allow for."
                    )
        return list(notes.values())

    @property
    def submodels(self) -> dict[str, Predictor]:
        """The predictors beside the mean."""
        return {name: predictor for name, predictor in self.predictors.items() if name != MEAN}

    def with_mean(self, fixed: FixedTerm | None = None, random: Iterable[GroupedTerm] | None = None) -> "Recipe":
        """With other fixed effects in the mean, or with other random terms, each in its own predictor."""
        terms = self.random_terms if random is None else tuple(random)
        predictors = {}
        for name, old in self.predictors.items():
            first = fixed if fixed and name == MEAN else old.fixed
            predictors[name] = replace(old, terms=(first, *(term for term in terms if term.predictor == name)))
        return replace(self, predictors=predictors)

    @property
    def has_offset(self) -> bool:
        return bool(self.offset or self.formula.offsets)

    @property
    def response_name(self) -> str:
        return variable_name(self.formula.response)

    @property
    def outcome_name(self) -> str:
        """What the mean is of. Of a binary response's two labels, it names the one that is modelled."""
        if self.response_levels is None or self.has_thresholds:
            return self.response_name
        return f"P({self.response_name} = {self.response_levels[-1]})"

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        return {term.grouping.name: term.grouping for term in self.noise_terms.values()}

    @property
    def factors(self) -> dict[str, Grouping]:
        """The grouping factors, then the ids of any series and of a residual structure that are not among those."""
        others = [grouping.series.axis.ids for grouping in self.groupings.values() if grouping.series]
        others += [self.residual.ids] if self.residual else []
        return self.groupings | {ids.name: ids for ids in others if ids.name not in self.groupings}

    def grouping(self, name: str) -> Grouping:
        for grouping in self.groupings.values():
            if isinstance(name, str) and sorted(name.split(":")) == sorted(grouping.name.split(":")):
                return grouping
        raise CrossedError(f"{name!r} is not a grouping factor of this model. Choose from {list(self.groupings)}.")

    def columns_read(self, variables: Iterable[str]) -> list[str]:
        """The data's columns that these variables read, each once."""
        return list(dict.fromkeys(column for name in variables for column in self.variables[name].expression.columns))

    def values(self, names: Iterable[str], table: Table) -> dict[str, Values]:
        """Predictors on new rows, with factors in the fit's levels."""
        values: dict[str, Values] = {}
        for name in names:
            found = self._on(name, table)
            if name in self.levels:
                values[name] = _in_levels(variable_name(name), found, self.levels[name])
            else:
                values[name] = as_numbers(variable_name(name), found, "This predictor")
        return values

    def columns(self, coding: Coding, table: Table) -> Floats:
        return coding.matrix(self.values(coding.variables, table), len(table))

    def offsets(self, table: Table, predictor: str = MEAN) -> Floats:
        """The sum of a formula's `offset()` terms."""
        total = np.zeros(len(table))
        for name in self.predictors[predictor].offsets:
            total += as_numbers(variable_name(name), self._on(name, table), "An offset")[:, 0]
        return total

    def _on(self, name: str, table: Table) -> Any:
        return self.variables[name].on_new_rows(table, self.scope)

    def response_on(self, table: Table) -> tuple[Floats, Floats | None]:
        """New rows' response (rows,) as `Design.response` has it, NaN where it is missing, and any trials or ends."""
        variable = self.variables.get(self.formula.response)
        if variable is None:
            raise CrossedError("This model was built without a response, so it cannot read one from new rows.")
        found = variable.on_new_rows(table, self.scope)
        if self.is_censored:
            return read_ends(variable.name, found)
        if self.response_levels is not None:
            codes = _in_levels(variable.name, found, self.response_levels).codes
            return np.where(codes < 0, np.nan, codes), None
        numbers = as_numbers(variable.name, found, "The response")
        return numbers[:, 0], numbers.sum(axis=1) if self.response_form == "pair" else None

    def predictor_columns(self, name: str, table: Table) -> tuple[Floats, Floats]:
        """A predictor's kept fixed columns (rows, columns) and its offset (rows,). An inestimable row is NaN."""
        fixed = self.predictors[name].fixed
        columns = self.columns(fixed.coding, table)
        columns[~fixed.estimable(columns)] = np.nan
        return columns[:, fixed.kept], self.offsets(table, name)

    def residual_rows(self, table: Table) -> ResidualRows:
        """New rows' places in the residual structure. A code is -1 for a missing value, and -2 for an unseen one.

        A numeric time keeps its value even if the fit has not seen it. Any other unknown time is NaN.
        Rows without a column of ids are of new ones.
        """
        residual = self.residual
        assert residual is not None
        visits, times = residual.place(self._on(residual.term.time, table))
        has_ids = all(column in table for column in self.columns_read(residual.ids.variables))
        ids = self.level_codes(residual.ids, table) if has_ids else np.full(len(table), -2)
        by = np.zeros(len(table), dtype=int) if residual.by is None else self.level_codes(residual.by, table)
        return ResidualRows(ids, visits, times, by)

    def level_codes(self, grouping: Grouping, table: Table) -> Indices:
        """Each new row's level: -1 where a value is missing, and -2 where the fit has not seen it."""
        if grouping.membership is not None:
            raise CrossedError(f"This needs each row to have one level, but it has several of {grouping.name}.")
        pairs = zip(grouping.variables, grouping.levels, strict=True)
        codes = np.array([_among(variable_name(name), self._on(name, table), levels) for name, levels in pairs])
        places = pd.MultiIndex.from_arrays(grouping.cells.T).get_indexer(pd.MultiIndex.from_arrays(codes))
        return np.where((codes == -1).any(axis=0), -1, np.where(places < 0, -2, places))

    def term_codes(self, term: GroupedTerm, table: Table) -> Indices:
        """New rows' levels (rows, memberships), coded as in `level_codes`. A term of the mean has one level."""
        if term.in_population_mean:
            return np.zeros((len(table), 1), dtype=int)
        if term.grouping.membership is None:
            return self.level_codes(term.grouping, table)[:, None]
        return self.members(term.grouping, table)[0]

    def members(self, grouping: Grouping, table: Table) -> tuple[Indices, Floats]:
        """With multiple membership: new rows' levels, coded as in `level_codes`, and weights (rows, members)."""
        assert grouping.membership is not None
        members, weights = read_members(grouping.membership, lambda text: self._on(text, table))
        return _among(grouping.name, members, grouping.labels), weights

    @cached_property
    def design_info(self) -> patsy.DesignInfo:
        def evaluate(name: str, data: Mapping[str, Any]) -> Any:
            values = self.values([name], read_table(data))[name]
            return pd.Categorical.from_codes(values.codes, values.levels) if isinstance(values, Labels) else values

        return design_info(self.fixed, self.kept, self.levels, evaluate)


def _in_levels(name: str, found: Any, levels: pd.Index) -> Labels:
    codes, unseen = as_labels(found).recoded(levels)
    if unseen:
        raise DataError(f"{name!r} has {examples(unseen)}, but the fit knows only {examples(levels.tolist(), 8)}.")
    return Labels(codes, levels)


def _among(name: str, found: Any, levels: pd.Index) -> Indices:
    codes, unseen = as_labels(found).recoded(levels)
    check_same_type(name, unseen, levels)
    return codes
