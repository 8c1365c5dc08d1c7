"""Formats that hold one matrix: `.npy`, `.safetensors` and `.h5ad`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._dtypes import get_output_dtype
from .._utils import format_list, import_optional
from ..summary import create_default_names
from .arrow import make_array, pa
from .cells import ColumnType
from .table import BATCH_CELLS, Batch, Table, deduplicate_names


class MatrixTable(Table):
    """The columns of a matrix, followed by label columns."""

    def _read_header(self, contents: tuple = ()) -> None:
        """`contents` is the matrix, its column names and an Arrow array for each label name."""
        try:
            self.matrix, names, labels = contents or READERS[self.path.suffix.lower()](self)
            shape = getattr(self.matrix, "shape", None) or tuple(self.matrix.get_shape())
            if len(shape) != 2 or 0 in shape:
                raise ValueError(f"Expected rows and columns, but its shape is {shape}.")
            dtype = self.matrix[:1, :].dtype.name
        except Exception as error:  # Each library has its own exception types.
            raise self.make_error(f"cannot read a matrix of numbers. {error}") from None
        self.n_rows = shape[0] if contents else min(shape[0], self.options.rows or shape[0])
        self.has_names, self._labels = bool(names), dict(enumerate(labels.values(), shape[1]))
        self.names = deduplicate_names([*(names or create_default_names(shape[1])), *labels])
        self.types = [ColumnType.NUMBER] * shape[1] + [ColumnType.ANNOTATION] * len(labels)
        self.stored_dtypes = dict(enumerate([dtype] * shape[1] + ["an annotation"] * len(labels)))

    def iter_batches(self, labels: Sequence[int]) -> Iterator[Batch]:
        n_columns, dtype = self.types.count(ColumnType.NUMBER), self.get_dtype()
        row_size = self.matrix.nnz // self.n_rows if hasattr(self.matrix, "nnz") else n_columns
        columns = slice(None) if self.features == list(range(n_columns)) else self.features
        for start in range(0, self.n_rows, step := 64 + BATCH_CELLS // (1 + row_size)):
            block = self.matrix[(rows := slice(start, min(start + step, self.n_rows))), :]
            arrays = [self._get_label(block, rows, j) for j in labels]
            yield Batch(block[:, columns].astype(dtype, copy=False), arrays)

    def _get_label(self, block: Any, rows: slice, column: int) -> Any:
        if column in self._labels:
            return self._labels[column][rows]
        dtype = (cells := densify(block[:, [column]]).ravel()).dtype.name
        return make_array(cells.astype(dtype if "int" in dtype else get_output_dtype(dtype)))


def densify(block: Any) -> np.ndarray:
    return block.toarray() if hasattr(block, "nnz") else block


def _read_safetensors(table: Table) -> tuple:
    import_optional("ml_dtypes", "cli")  # Registers bfloat16 with NumPy.
    names = (file := import_optional("safetensors", "cli").safe_open(table.path, "numpy")).keys()
    if (name := table.options.tensor or (names[0] if len(names) == 1 else None)) not in names:
        raise ValueError(f"Choose one of its tensors with --tensor: {format_list(names)}.")
    return file.get_slice(name), (), {}


def _read_h5ad(table: Table) -> tuple:
    """Leave a dense X on disk, and load a sparse one. `read_h5ad` would load every layer too."""
    read = import_optional("anndata.io", "anndata").read_elem
    obs = read((file := import_optional("h5py", "anndata").File(table.path, "r"))["obs"])
    matrix = file["X"] if hasattr(file["X"], "shape") else read(file["X"]).tocsr()
    labels = {obs.index.name or "obs_names": obs.index, **dict(obs.items())}
    arrays = {name: pa.array(cells.to_numpy(), from_pandas=True) for name, cells in labels.items()}
    return matrix, list(read(file["var"]).index), arrays


READERS: dict[str, Any] = {
    ".npy": lambda table: (np.lib.format.open_memmap(table.path, mode="r"), (), {}),
    ".safetensors": _read_safetensors,
    ".h5ad": _read_h5ad,
}
