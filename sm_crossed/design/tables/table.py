"""The caller's data: a private copy of each column that a model uses, with rows known by position.

A column from any library gets one conversion, which keeps missing values, the order of levels and long integers.
"""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import field
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from ...support import DataError, Indices, Mask, record
from .values import FLOAT_WHOLE_LIMIT, is_missing


def as_series(values: Any) -> pd.Series:
    """A vector from pandas, polars, Arrow, NumPy or Python. Anything else is a ValueError."""
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if _is_arrow(values):
        return pd.Series(pd.arrays.ArrowExtensionArray(_decoded(values)))
    if nw.dependencies.is_polars_series(values):
        return _from_polars(nw.from_native(values, series_only=True))
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    # As objects, so that a None does not turn a list of integers into floats.
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"it has shape {array.shape}")
    return pd.Series(array, dtype=object if array.dtype.kind in "OU" else None, copy=False)


def is_vector(values: Any) -> bool:
    """Whether it has a length, and holds its values in order."""
    if isinstance(values, np.ndarray):
        return values.ndim > 0
    known = list | tuple | range | pd.Series | pd.Index | pd.api.extensions.ExtensionArray
    return isinstance(values, known) or _is_arrow(values) or nw.dependencies.is_polars_series(values)


def _is_arrow(values: Any) -> bool:
    arrow = nw.dependencies.get_pyarrow()
    return arrow is not None and isinstance(values, arrow.Array | arrow.ChunkedArray)


def _decoded(values: Any) -> Any:
    """pandas would turn run-length encoded integers into floats, and has no place for a null among the levels."""
    arrow = nw.dependencies.get_pyarrow()
    if arrow.types.is_run_end_encoded(values.type):
        return import_module("pyarrow.compute").run_end_decode(values)
    chunks = getattr(values, "chunks", [values])
    if arrow.types.is_dictionary(values.type) and any(chunk.dictionary.null_count for chunk in chunks):
        return values.cast(values.type.value_type).dictionary_encode()
    return values


def _from_polars(column: nw.Series[Any]) -> pd.Series:
    """Not by `to_pandas`, which needs pyarrow."""
    dtype = column.dtype
    if isinstance(dtype, nw.Enum):
        return pd.Series(pd.Categorical(column.to_numpy(), categories=dtype.categories, ordered=True))
    if isinstance(dtype, nw.Categorical):
        return pd.Series(pd.Categorical(column.to_numpy()))
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return pd.Series(column.to_native().to_numpy()).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype.is_integer() and not isinstance(dtype, nw.Int128 | nw.UInt128):
        return pd.Series(pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy()))
    if dtype.is_float() or isinstance(dtype, nw.Datetime | nw.Duration | nw.Date | nw.Boolean):
        return pd.Series(column.to_numpy())
    return pd.Series(column.to_list(), dtype=object)


def plain(column: pd.Series) -> Any:
    """A copy in one of few types.

    Those are NumPy's float64, int64, uint64, bool and object, and pandas' arrays for categories, text, times,
    and integers or Booleans with gaps.
    """
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind not in "iuf":
        column = column.array.__arrow_array__().to_pandas(date_as_object=False)
    elif isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype == object:
        column = _typed(column)
    is_numpy = isinstance(column.dtype, np.dtype)
    kind = column.dtype.kind
    if kind == "f":
        return column.to_numpy(float, copy=True) if is_numpy else column.to_numpy(float, na_value=np.nan, copy=True)
    if kind in "iub":
        is_long = kind == "u" and column.count() > 0 and int(column.max()) >= 2**63
        dense, nullable = (
            (bool, "boolean") if kind == "b" else (np.uint64, "UInt64") if is_long else (np.int64, "Int64")
        )
        if not is_numpy and column.hasnans:
            return column.astype(nullable).array.copy()
        return column.to_numpy(dense, copy=True)
    return column.to_numpy(copy=True) if column.dtype == object else column.array.copy()


def _typed(column: pd.Series) -> pd.Series:
    """Python objects in the type that they share, if there is one."""
    if pd.api.types.infer_dtype(column) == "string":
        return column
    present = column.notna()
    values = column[present]
    kind = pd.api.types.infer_dtype(values)
    if kind == "boolean":
        return column.where(present, None).astype("boolean")
    if kind == "integer":
        return _integers(column, present)
    if kind in ("floating", "mixed-integer-float", "decimal", "empty"):
        floats = column.where(present, np.nan).astype(float)
        long = column[floats.abs() >= FLOAT_WHOLE_LIMIT]
        are_exact = len(long) > 0 and not any(isinstance(value, float) for value in long)
        if are_exact and np.isfinite(floats[present]).all() and all(value == int(value) for value in values):
            whole = [int(value) if is_present else None for value, is_present in zip(column, present, strict=True)]
            return _integers(pd.Series(whole, column.index, dtype=object), present)
        return floats
    # Times in several zones, or out of pandas' range, stay as they are.
    with contextlib.suppress(ValueError, OverflowError):
        if kind in ("date", "datetime", "datetime64"):
            return pd.to_datetime(column)
        if kind in ("timedelta", "timedelta64"):
            return pd.to_timedelta(column)
    return column.where(present, None)


def _integers(column: pd.Series, present: pd.Series) -> pd.Series:
    """Those too long for 64 bits stay Python's integers."""
    try:
        integers = column.where(present, 0).to_numpy().astype(np.int64)
    except OverflowError:
        return column.where(present, None)
    return pd.Series(pd.arrays.IntegerArray(integers, ~present.to_numpy()))


# Single precision, which is Stata's default, as NumPy, pandas and Arrow name it.
_SINGLE = ("float32", "Float32", "float[pyarrow]")


@record
class Table:
    """A column is converted only when it is first used, so that the others cannot matter.

    `columns` holds those converted so far. The rest wait in `frame`, which also has the rows' labels, or, if they
    came from a dict or from another library, in `foreign`. `chosen` has this table's rows among those of `foreign`.
    A column may be a matrix (rows × columns) of numbers.
    """

    frame: pd.DataFrame
    columns: dict[str, Any] = field(default_factory=dict)
    foreign: Mapping[str, Any] = field(default_factory=dict)
    chosen: Indices | None = None

    @classmethod
    def of(cls, index: pd.Index | Indices | range, columns: Mapping[str, Any]) -> "Table":
        """From columns that are converted already."""
        return cls(pd.DataFrame(index=index), dict(columns))

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: object) -> bool:
        return name in self.columns or name in self.foreign or name in self.frame.columns

    def __getitem__(self, name: str) -> Any:
        if name not in self.columns:
            self.columns[name] = self._from_foreign(name) if name in self.foreign else self._from_frame(name)
        return self.columns[name]

    def _from_frame(self, name: str) -> Any:
        column = self.frame[name]
        if column.ndim > 1:
            raise DataError(f"The data has {column.shape[1]} columns named {name!r}. Rename or drop all but one.")
        return plain(column)

    def _from_foreign(self, name: str) -> Any:
        values = self.foreign[name]
        if pd.api.types.is_scalar(values):
            return plain(as_series([values] * len(self)))
        try:
            column = np.array(values, dtype=float) if is_matrix(values) else plain(as_series(values))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise DataError(f"The column {name!r} cannot be read as one value for each row: {error}.") from None
        return column if self.chosen is None else column[self.chosen]

    @property
    def index(self) -> pd.Index:
        return self.frame.index

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(map(str, [*self.frame.columns, *self.foreign, *self.columns])))

    def copy(self) -> "Table":
        return Table(self.frame, dict(self.columns), self.foreign, self.chosen)

    def take(self, rows: Indices) -> "Table":
        columns = {name: values[rows] for name, values in self.columns.items()}
        chosen = rows if self.chosen is None else self.chosen[rows]
        return Table(self.frame.iloc[rows], columns, self.foreign, chosen)

    def missing(self, name: str) -> Mask:
        return is_missing(self[name])

    def whole_limit(self, name: str) -> int:
        """From where on neighbouring whole numbers shared a float, as the caller stored this column."""
        return 2**24 if str(self._stored_type(name)) in _SINGLE else FLOAT_WHOLE_LIMIT

    def is_unordered_dictionary(self, name: str) -> bool:
        """Whether the caller stored this column as an Arrow dictionary whose order means nothing."""
        return getattr(getattr(self._stored_type(name), "pyarrow_dtype", None), "ordered", None) is False

    def _stored_type(self, name: str) -> Any:
        stored = self.foreign.get(name, self.frame.get(name))
        return as_series(stored).dtype if is_vector(stored) and not is_matrix(stored) else None

    def to_frame(self) -> pd.DataFrame:
        """All the columns that can be read, matrices apart, for tools that want pandas."""
        added = {name: values for name, values in self._readable().items() if name not in self.frame.columns}
        return pd.concat([self.frame, pd.DataFrame(added, self.index)], axis=1) if added else self.frame

    def _readable(self) -> dict[str, Any]:
        table = self.copy()
        found = {}
        for name in dict.fromkeys([*self.frame.columns, *self.foreign, *self.columns]):
            with contextlib.suppress(DataError):
                if table[name].ndim == 1:
                    found[name] = table[name]
        return found

    def has_rows_of(self, old: "Table") -> bool:
        """Whether each row's label still names the same row of `old`. Filtering or sorting can renumber them."""
        if not self.index.isin(old.index).all():
            return False
        if not (is_renumbered(self.index) and old.index.is_unique):
            return True
        places = old.index.get_indexer(self.index)
        theirs = old._readable()
        ours = self._readable()
        pairs = [(_hashes(ours[name]), _hashes(theirs[name][places])) for name in ours if name in theirs]
        changed = [pair for pair in pairs if not np.array_equal(*pair)]
        if len(self) < len(old) or len(changed) == len(pairs):
            return not changed
        # With all the rows there, some columns may have been edited. One that was only reordered gives a sort away.
        return not any(np.array_equal(*np.sort(pair)) for pair in changed)

    def add(self, name: str, values: Any, argument: str, by_label: bool = False) -> None:
        """Take in a vector that was given beside the data."""
        self.columns[name] = plain(self.aligned(values, argument, by_label))

    def aligned(self, values: Any, argument: str, by_label: bool = False) -> pd.Series:
        """A vector in the rows' order. A Series is matched by its index, which `by_label` vouches for."""
        if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
            values = values.iloc[:, 0]
        if isinstance(values, pd.Series) and not values.index.equals(self.index):
            is_matched = values.index.is_unique and self.index.is_unique and self.index.isin(values.index).all()
            if not is_matched or not (by_label or self._shares_labels(values)):
                raise DataError(
                    f"{argument} is a Series whose index does not match the data's rows one to one, or matches "
                    "only because one of the two was renumbered. Take it from the same data. Or pass its "
                    ".to_numpy() if the order is already right, and its .loc[data.index] if the labels are."
                )
            values = values.reindex(self.index)
        needed = f"{argument} must have one value for each of the {len(self):,} rows"
        try:
            series = as_series(values)
        except ValueError as error:
            raise DataError(f"{needed}, but {error}.") from None
        if len(series) != len(self):
            raise DataError(f"{needed}, not {len(series):,}.")
        return series

    def _shares_labels(self, values: pd.Series) -> bool:
        """Labels 0, 1, 2, … may come from `reset_index` or from bare values, and then they name no row."""
        may_be_bare = is_renumbered(values.index) and len(values) == len(self)
        if not (is_renumbered(self.index) or may_be_bare):
            return True
        by_label = _hashes(plain(values.reindex(self.index)))
        by_position = _hashes(plain(values))
        if np.array_equal(by_label, by_position):
            return True
        if isinstance(values.name, str) and values.name in self:
            namesake = _hashes(self.copy()[values.name])
            is_by_label = np.array_equal(namesake, by_label)
            if is_by_label or np.array_equal(namesake, by_position):
                return is_by_label
        # A named Series comes from a table, and data with labels of its own was sorted or filtered from that one.
        return values.name is not None and not is_renumbered(self.index)

    def positions(self, subset: Any) -> Indices:
        """The rows that a Boolean mask or a list of index labels selects."""
        if not is_vector(subset) or (isinstance(subset, np.ndarray) and subset.ndim > 1):
            raise DataError("subset must be a Boolean mask, such as data.rt < 2000, or a list of index labels.")
        is_labels = isinstance(self.index, pd.MultiIndex) and len(subset) > 0 and isinstance(next(iter(subset)), tuple)
        if not is_labels and plain(as_series(subset)).dtype.kind == "b":
            # statsmodels and pandas both read a mask by its labels.
            mask = self.aligned(subset, "subset", by_label=len(subset) == len(self))
            return np.flatnonzero(pd.array(plain(mask), "boolean").to_numpy(bool, na_value=False))
        labels = pd.Index(list(subset) if is_labels else plain(as_series(subset)))
        if len(labels) == len(self) > 2 and not is_labels and labels.isin([0, 1]).all():
            raise DataError("subset has zeros and ones, which would be read as row labels. Make it Boolean.")
        absent = labels[~labels.isin(self.index)]
        if len(absent):
            raise DataError(f"subset names {len(absent):,} rows that the data's index lacks, such as {absent[0]!r}.")
        return self.index.get_indexer_for(labels if self.index.is_unique else labels.unique())


def is_renumbered(index: pd.Index) -> bool:
    return bool(index.equals(pd.RangeIndex(len(index))))


def is_matrix(values: Any) -> bool:
    shape: tuple[int, ...] = getattr(values, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def _hashes(values: Any) -> Indices:
    series = pd.Series(values, copy=False)
    try:
        return pd.util.hash_pandas_object(series, index=False, categorize=False).to_numpy()
    except (TypeError, ValueError):  # Cells that hold lists or records.
        return _hashes(series.map(repr))


def read_table(data: Any) -> Table:
    """From a data frame of any library, a dict of columns, a dict of one row's values, or a list of such dicts."""
    if isinstance(data, pd.DataFrame):
        return Table(data.copy(deep=False))
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    arrow = nw.dependencies.get_pyarrow()
    if arrow is not None and isinstance(data, arrow.RecordBatch | arrow.RecordBatchReader):
        data = arrow.table(data)
    if isinstance(data, Mapping):
        return _from_mapping(data)
    try:
        if isinstance(data, np.ndarray):
            return Table(pd.DataFrame(data))
        frame = nw.from_native(data).lazy().collect()
    except (TypeError, ValueError) as error:
        raise DataError(f"data must be a data frame, or a dict of equally long columns: {error}") from None
    foreign = {name: frame.get_column(name).to_native() for name in frame.columns}
    return Table(pd.DataFrame(index=pd.RangeIndex(len(frame))), foreign=foreign)


def _from_mapping(data: Mapping[str, Any]) -> Table:
    # As objects, so that a None does not turn integers into floats.
    nested = {name: pd.Series(cells, dtype=object) for name, cells in data.items() if isinstance(cells, Mapping)}
    foreign = dict(data) | nested
    series = {name: values for name, values in foreign.items() if isinstance(values, pd.Series)}
    lengths = {name: len(values) for name, values in foreign.items() if is_vector(values)}
    index = next(iter(series.values())).index if series else None
    if index is not None and not all(values.index.equals(index) for values in series.values()):
        # The rule for a Series beside the data holds among a dict's Series too.
        if len(series) < len(lengths) or len(set(lengths.values())) > 1:
            raise DataError("The data's Series have different indexes. Join them in a data frame first.")
        table = Table(pd.DataFrame(index=index))
        foreign |= {name: table.aligned(values, f"The column {name!r}") for name, values in series.items()}
    counts = Counter(lengths.values())
    rows = counts.most_common(1)[0][0] if counts else min(len(foreign), 1)
    for name, length in lengths.items():
        if length != rows:
            raise DataError(
                f"data must be a data frame, or a dict of equally long columns: {name!r} has {length:,} values, "
                f"and others have {rows:,}."
            )
    return Table(pd.DataFrame(index=pd.RangeIndex(rows) if index is None else index), foreign=foreign)
