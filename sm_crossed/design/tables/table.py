"""The caller's data: a private copy of each column that a model uses, with rows known by position."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import field
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from ...support.errors import DataError
from ...support.types import Indices, Mask, record
from .columns import FLOAT_WHOLE_LIMIT, as_series, is_vector, plain
from .values import is_missing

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
            column = np.array(values, dtype=float) if _is_matrix(values) else plain(as_series(values))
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
        return as_series(stored).dtype if is_vector(stored) and not _is_matrix(stored) else None

    def to_frame(self) -> pd.DataFrame:
        """All the columns that can be read, matrices apart, for tools that want pandas."""
        added = {name: values for name, values in self._readable().items() if name not in self.frame.columns}
        return pd.concat([self.frame, pd.DataFrame(added, self.index)], axis=1) if added else self.frame

    def _readable(self) -> dict[str, Any]:
        table = self.copy()
        found = {}
        for name in dict.fromkeys([*self.frame.columns, *self.foreign, *self.columns]):
            try:
                if table[name].ndim == 1:
                    found[name] = table[name]
            except DataError:
                continue
        return found

    def has_rows_of(self, old: "Table") -> bool:
        """Whether each row's label still names the same row of `old`. Filtering or sorting can renumber them."""
        if not self.index.isin(old.index).all():
            return False
        if not (is_renumbered(self.index) and old.index.is_unique):
            return True
        places = old.index.get_indexer(self.index)
        theirs = old._readable()
        pairs = [
            (_hashes(values), _hashes(theirs[name][places]))
            for name, values in self._readable().items()
            if name in theirs
        ]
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
            if np.array_equal(namesake, by_label):
                return True
            if np.array_equal(namesake, by_position):
                return False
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
    if isinstance(index, pd.RangeIndex):
        return range(index.start, index.stop, index.step) == range(len(index))
    return bool(index.equals(pd.RangeIndex(len(index))))


def _is_matrix(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] > 1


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
    foreign = dict(data) | {
        name: pd.Series(cells, dtype=object) for name, cells in data.items() if isinstance(cells, Mapping)
    }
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
