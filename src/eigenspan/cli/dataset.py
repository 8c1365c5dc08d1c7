"""The rows of all the input files as one rereadable matrix, with their labels."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._utils import import_optional
from .arrays import MatrixTable
from .arrow import cast_to_string, make_string_array
from .cells import ColumnType
from .reader import Reader
from .table import Batch, Table


def _open_temporary_file(owner: object) -> Any:
    """Return a file that stays in memory up to 32 MiB, and is deleted with `owner`."""
    weakref.finalize(owner, (file := tempfile.SpooledTemporaryFile(2**25)).close)  # noqa: SIM115
    return file


class Spool:
    """A matrix in a temporary file. It is read, not mapped, to stay out of resident memory."""

    def __init__(self, n_columns: int, dtype: np.dtype) -> None:
        self.shape, self.dtype, self._order = (0, n_columns), dtype, 1
        self._file, self._lock = _open_temporary_file(self), threading.Lock()

    def append(self, values: np.ndarray) -> None:
        try:
            self._file.write(np.ascontiguousarray(values, self.dtype))
        except OSError as error:
            raise OSError(f"Cannot write a temporary file: {error}. Change TMPDIR.") from None
        self.shape = (self.shape[0] + len(values), self.shape[1])

    def transpose(self) -> "Spool":
        """Swap the axes in place."""
        self.shape, self._order = self.shape[::-1], -self._order
        return self

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        shape, index = self.shape[:: self._order], index[:: self._order]  # As stored.
        rows, (start, stop, step) = range(shape[0])[index[0]], index[1].indices(shape[1])
        block = np.empty((len(rows), stop - start), self.dtype)
        is_contiguous = rows.step == 1 and stop - start == shape[1]
        with self._lock:
            for row, target in zip(rows, [block] if is_contiguous else block, strict=False):
                self._file.seek((row * shape[1] + start) * self.dtype.itemsize)
                self._file.readinto(target)
        return block[:, ::step] if self._order == 1 else block[:, ::step].T


class Dataset:
    def __init__(self, reader: Reader) -> None:
        table, *others = reader.tables
        self.reader, self.weights, options = reader, None, table.options
        # A memory map or an HDF5 dataset that needs no change is rereadable as it is.
        is_changed = others or options.missing or options.transpose or options.rows
        is_whole = table.features == [*range(table.types.count(ColumnType.NUMBER))]
        self._is_in_place = hasattr(table.matrix, "__array__") and is_whole and not is_changed
        is_sparse = any(hasattr(each.matrix, "nnz") for each in reader.tables)
        dtype = np.result_type(*(each.get_dtype() for each in reader.tables))
        self.matrix: Any = table.matrix if self._is_in_place else Spool(len(table.features), dtype)
        blocks: list[Any] = []
        self._file, self._label_types = _open_temporary_file(self), []
        for batch in reader.iter_batches():
            if not self._is_in_place:
                (blocks if is_sparse else self.matrix).append(batch.values)
            self._label_types.append([array.type for array in batch.labels])
            pickle.dump(batch._replace(values=None), self._file)
        if is_sparse:
            sparse = import_optional("scipy.sparse", "cli")
            self.matrix = sparse.vstack([*map(sparse.csr_array, blocks)], format="csr")
        elif self._is_in_place and reader.n_usable < reader.n_rows:
            self.weights = np.concatenate([batch.is_usable for batch in self.iter_batches()])

    def iter_batches(self) -> Iterator[Batch]:
        """Replay the reader's batches. A label whose type differs between files becomes text."""
        is_mixed = [len(set(types)) > 1 for types in zip(*self._label_types, strict=True)]
        stop = self._file.seek(0)
        for batch in (pickle.load(self._file) for _ in self._label_types):
            start, stop = stop, stop + np.count_nonzero(batch.is_usable | self._is_in_place)
            values = self.matrix[start:stop, :]
            values = values if self.weights is None else values[batch.is_usable]
            labels = [cast_to_string(a) if is_mixed[j] else a for j, a in enumerate(batch.labels)]
            yield batch._replace(values=values, labels=labels)


def transpose_table(table: Table) -> Table:
    """Turn the selected columns into rows. The first label column names the features."""
    ids = [j for j in table.labels if j == 0 or table.types[j] is not ColumnType.NUMBER]
    dataset = Dataset(Reader([table], table.get_names(ids[:1]), 0))
    arrays = [cast_to_string(array) for batch in dataset.iter_batches() for array in batch.labels]
    cells = [cell for array in arrays for cell in array.to_pylist()]
    matrix = stored.T.tocsr() if hasattr(stored := dataset.matrix, "nnz") else stored.transpose()
    names = [cell or f"x{j}" for j, cell in enumerate(cells)]
    labels = {"sample": make_string_array(table.get_names(table.features))}
    return MatrixTable(table.path, table.options, (matrix, names, labels))
