"""What every kind of result shares: its fit, saving and copying, and the wrapper that labels its arrays."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Self

from statsmodels.regression.mixed_linear_model import MixedLMResultsWrapper

from .. import saving
from ..adapter.private import prepare_results, results_inside
from ..design import Grouping
from ..fit.fitted import Fitted
from ..kinds import kind_of
from ..saving import plain
from ..support import CrossedError, Note


class ResultsBase:
    """`_options` are the arguments of `model.fit` that a new fit of the same kind would take."""

    _fit: Fitted
    _options: Mapping[str, Any]
    model: Any
    ddf: str

    def _method(self, ddf: str | None) -> str:
        recipe = self._fit.recipe
        options = {**self._options, "ddf": ddf}
        return self.ddf if ddf is None else kind_of(recipe).ddf_for(recipe, options)

    def _groupings(self, group: str | None) -> list[Grouping]:
        recipe = self._fit.recipe
        if not recipe.noise_terms:
            raise CrossedError("This model has no random terms. Add one, such as (1 | id), or see residual_cov().")
        return list(recipe.groupings.values()) if group is None else [recipe.grouping(group)]

    def _grouping(self, group: str | None) -> Grouping:
        """A model with one factor needs no name for it."""
        first, *others = self._groupings(group)
        if others:
            raise CrossedError(f"Name one of the grouping factors: {list(self._fit.recipe.groupings)}.")
        return first

    def _factor(self, group: str | None) -> Grouping:
        """A grouping factor, or the ids of a series or of a residual structure."""
        recipe = self._fit.recipe
        if group in recipe.factors:
            return recipe.factors[group]
        if group is None and len(recipe.groupings) == 1 and (series := self._grouping(None).series):
            return series.axis.ids
        if recipe.noise_terms or not recipe.residual:
            return self._grouping(group)
        if group is not None:
            raise CrossedError(f"{group!r} is not a grouping factor of this model. Choose from {list(recipe.factors)}.")
        return recipe.residual.ids


def fit_inside(results: Any) -> Fitted:
    inner = results_inside(results)
    if not isinstance(inner, ResultsBase):
        raise CrossedError(
            f"Expected a fit from smc.mixedlm(...).fit(), not a {type(inner).__name__}. Convert a stock fit with "
            "smc.from_statsmodels. To test against a model without random effects, use fit.ranova()."
        )
    return inner._fit


class CrossedResultsWrapper(MixedLMResultsWrapper):
    """statsmodels' wrapper labels the results' arrays, and passes on all but these members."""

    # marginaleffects and pystout know a statsmodels fit by its module's name alone. No saved file names this class.
    __module__ = MixedLMResultsWrapper.__module__

    save: Any = property(lambda self: results_inside(self).save)
    load: Any = property(lambda self: results_inside(self).load)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def __copy__(self) -> Self:
        return type(self)(copy(results_inside(self)))

    def __deepcopy__(self, memo: Any = None) -> Self:
        return copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return results_inside(self)._reduced(wrapped=True)


class SeenThroughWrapper(type):
    """A wrapper has every member of the results that it holds, so `isinstance` takes it for one of their class."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return super().__instancecheck__(results_inside(instance))


class SavingMembers(ResultsBase, metaclass=SeenThroughWrapper):
    # What a fit that an earlier release saved warns of, each time that it is opened.
    _cautions: Sequence[Note] = ()

    def remove_data(self) -> None:
        """Drop every row. The estimates, their tests, the summary and predictions for new rows still work.

        Examples
        --------
        >>> fit.remove_data()
        """
        if self._fit.has_rows:
            self.__dict__ = vars(saving.without_rows(self))

    def save(self, fname: Any, remove_data: bool = False) -> None:
        """Write the fit to a file that `smc.load` opens, in this release and in every later one.

        Parameters
        ----------
        fname : path or open file
            An existing file is replaced only once the new one is complete. A name that ends in .gz is compressed.
        remove_data : bool
            Leave out the rows. As in statsmodels, this fit then loses them too.

        Examples
        --------
        >>> fit.save("fit.pickle")
        """
        saved = saving.without_rows(self) if remove_data and self._fit.has_rows else self
        plain.write(CrossedResultsWrapper(saved), fname)
        self.__dict__ = vars(saved)

    @classmethod
    def load(cls, fname: Any) -> Self:
        """Open a saved fit of any kind. Loading can run code, so open only files that you trust.

        Parameters
        ----------
        fname : path or open file

        Examples
        --------
        >>> smc.load("fit.pickle").summary()
        """
        loaded = plain.read(fname)
        inner = results_inside(loaded)
        return CrossedResultsWrapper(inner) if isinstance(inner, SavingMembers) else loaded

    def __copy__(self) -> Any:
        """The fit never changes, and can be shared."""
        twin = object.__new__(type(self))
        twin.__dict__ = {name: value for name, value in vars(self).items() if not name.startswith("random_effects")}
        prepare_results(twin)
        return twin

    def __deepcopy__(self, memo: Any = None) -> Any:
        return copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced(wrapped=False)

    def _reduced(self, wrapped: bool) -> tuple[Any, ...]:
        return saving.restore_results, (saving.results_record(self, self._fit.has_rows, wrapped),)
