"""The caller's data: a private copy of each column that a model uses, with rows known by position."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from ...support.arrays import Indices, Mask
from ...support.errors import DataError
from ...support.record import record


@record
class Table:
    """`columns` holds the ones read so far. The rest stay in `frame`, for a later formula that wants them."""

    frame: pd.DataFrame
    columns: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: object) -> bool:
        return name in self.columns or name in self.frame.columns

    def __getitem__(self, name: str) -> Any:
        if name not in self.columns:
            column = self.frame[name]
            if column.ndim > 1:
                raise DataError(f"The data has {column.shape[1]} columns named {name!r}. Rename or drop all but one.")
            self.columns[name] = plain(column)
        return self.columns[name]

    @property
    def index(self) -> pd.Index:
        return self.frame.index

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*map(str, self.frame.columns), *self.columns]))

    def copy(self) -> "Table":
        return Table(self.frame, dict(self.columns))

    def take(self, rows: Indices) -> "Table":
        return Table(self.frame.iloc[rows], {name: values[rows] for name, values in self.columns.items()})

    def missing(self, name: str) -> Mask:
        return np.asarray(pd.isna(self[name]))

    def has_rows_of(self, old: "Table") -> bool:
        """Whether each row's label still names the same row of `old`. Filtering or sorting can renumber them."""
        if not self.index.isin(old.index).all():
            return False
        if not (is_renumbered(self.index) and old.index.is_unique):
            return True
        places, ours, theirs = old.index.get_indexer(self.index), self.copy(), old.copy()
        repeated = {name for table in (self, old) for name in table.frame.columns[table.frame.columns.duplicated()]}
        shared = [name for name in self.frame.columns if name in old and name not in repeated]
        pairs = [(_hashes(ours[name]), _hashes(theirs[name][places])) for name in shared]
        changed = [pair for pair in pairs if not np.array_equal(*pair)]
        if len(self) < len(old) or len(changed) == len(pairs):
            return not changed
        # With all the rows there, some columns may have been edited. One that was only reordered gives a sort away.
        return not any(np.array_equal(*np.sort(pair)) for pair in changed)

    def add(self, name: str, values: Any, argument: str) -> None:
        """Take in a vector that was given beside the data, matching a Series by its index."""
        self.columns[name] = plain(self.aligned(values, argument))

    def aligned(self, values: Any, argument: str) -> pd.Series:
        if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
            values = values.iloc[:, 0]
        if isinstance(values, pd.Series) and not values.index.equals(self.index):
            unique = values.index.is_unique and self.index.is_unique
            # Made from bare values, it may be meant by position, which is how statsmodels reads it.
            made_up = values.name is None and argument == "groups" and is_renumbered(values.index)
            if made_up or not unique or not self.index.isin(values.index).all():
                raise DataError(
                    f"{argument} is a Series whose index does not match the data's rows one to one. "
                    "Take it from the same data, or pass its .to_numpy() if the order is already right."
                )
            values = values.reindex(self.index)
        if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
            values = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
            values = values[:, 0] if values.shape[1:] == (1,) else values
        if values.shape != (len(self),):
            raise DataError(
                f"{argument} must have one value for each of the {len(self):,} rows, not shape {values.shape}."
            )
        return pd.Series(values, copy=False)

    def positions(self, subset: Any) -> Indices:
        """The rows that a Boolean mask or a list of index labels selects."""
        if isinstance(subset, str) or np.ndim(subset) != 1:
            raise DataError("subset must be a Boolean mask, such as data.rt < 2000, or a list of index labels.")
        if pd.api.types.infer_dtype(subset) == "boolean":
            return np.flatnonzero(self.aligned(subset, "subset").astype("boolean").fillna(False))
        labels = pd.Index(subset)
        if len(labels) == len(self) > 2 and labels.isin([0, 1]).all():
            raise DataError("subset has zeros and ones, which would be read as row labels. Make it Boolean.")
        if len(absent := labels[~labels.isin(self.index)]):
            raise DataError(f"subset names {len(absent):,} rows that the data's index lacks, such as {absent[0]!r}.")
        return self.index.get_indexer_for(labels if self.index.is_unique else labels.unique())


def is_renumbered(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))


def _hashes(values: Any) -> Indices:
    return pd.util.hash_pandas_object(pd.Series(values, copy=False), index=False, categorize=False).to_numpy()


def read_table(data: Any) -> Table:
    if isinstance(data, pd.DataFrame):
        return Table(data.copy(deep=False))
    try:
        if isinstance(data, Mapping | np.ndarray):
            return Table(pd.DataFrame(data))
        frame = nw.from_native(data).lazy().collect()
        return Table(pd.DataFrame({column.name: _from_narwhals(column) for column in frame.iter_columns()}))
    except (TypeError, ValueError) as error:
        raise DataError(f"data must be a data frame, or a dict of equally long columns: {error}") from None


def _from_narwhals(column: nw.Series[Any]) -> Any:
    """Through NumPy, since to_pandas needs pyarrow."""
    if isinstance(column.dtype, nw.Enum):
        return pd.Categorical(column.to_numpy(), categories=column.dtype.categories)
    return pd.Categorical(column.to_numpy()) if column.dtype == nw.Categorical else column.to_numpy()


def plain(column: pd.Series) -> Any:
    """A copy in one of few types: int64, float64, bool, Categorical, and pandas' arrays for text and the rest."""
    dtype = column.dtype
    if isinstance(dtype, pd.ArrowDtype) and dtype.type is pd.CategoricalDtype.type:
        return column.array.__arrow_array__().to_pandas().array
    if dtype.kind == "O" and not isinstance(dtype, pd.StringDtype | pd.CategoricalDtype):
        objects = column.to_numpy(object, copy=True)
        inferred = pd.api.types.infer_dtype(objects)
        if inferred == "string":
            return objects
        if inferred in ("floating", "mixed-integer-float", "decimal", "empty"):
            return column.astype(object).where(column.notna(), np.nan).to_numpy(float)
        column = column.astype({"integer": "Int64", "boolean": "boolean"}.get(inferred, object))
    kind = column.dtype.kind
    if kind == "f":
        return (
            column.to_numpy(float, copy=True)
            if isinstance(dtype, np.dtype)
            else column.to_numpy(float, na_value=np.nan, copy=True)
        )
    if kind in "iub":
        if not isinstance(column.dtype, np.dtype) and column.hasnans:
            return column.astype("boolean" if kind == "b" else "Int64").array.copy()
        return column.to_numpy(bool if kind == "b" else np.int64, copy=True)
    return column.array.copy() if column.dtype != object else column.to_numpy(copy=True)
