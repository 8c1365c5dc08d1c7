"""Parquet files, whose columns have stored types."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._utils import import_optional
from .arrow import pa
from .cells import MISSING_TOKENS, ColumnType, infer_column_type, refine_numeric_type
from .table import BATCH_CELLS, Batch, Table, map_in_threads

_DTYPES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_DTYPES |= {f"decimal{n_bits}": "float64" for n_bits in (32, 64, 128, 256)}


class ParquetTable(Table):
    def _read_header(self) -> None:
        open_file = import_optional("pyarrow.parquet", "cli").ParquetFile
        try:  # Arrow would interpret some path strings as URLs.
            self._file = open_file(pa.OSFile(str(self.path)), buffer_size=2**16, pre_buffer=False)
            sample = next(self._file.iter_batches(2048))
        except (pa.ArrowException, OSError, StopIteration) as error:
            raise self.make_error(f"it has no rows or is not valid Parquet. {error}") from None
        self.names = sample.schema.names
        type_names = [str(stored).partition("(")[0] for stored in sample.schema.types]
        self.n_rows = min(n_rows := self._file.metadata.num_rows, self.options.rows or n_rows)
        if len(set(self.names)) < len(self.names):
            raise self.make_error("two of its columns have the same name. Rename one.")
        self.stored_dtypes = {j: _DTYPES.get(name, name) for j, name in enumerate(type_names)}
        index_names = (sample.schema.pandas_metadata or {}).get("index_columns", [])
        self.types = [_infer_type(name, sample, index_names) for name in self.names]

    def iter_batches(self, labels: Sequence[int]) -> Iterator[Batch]:
        features, n_rows = self.get_names(self.features), 0
        schema = pa.schema(dict.fromkeys(features, pa.type_for_alias(self.get_dtype())))

        def convert_batch(batch: Any) -> tuple[Any, list]:
            tensor = batch.select(features).cast(schema, safe=False).to_tensor(null_to_nan=True)
            return tensor.to_numpy(), [batch[self.names[j]] for j in labels]

        names = self.get_names({*self.features, *labels})
        batches = self._file.iter_batches(64 + BATCH_CELLS // len(names), columns=names)
        for values, arrays in map_in_threads(convert_batch, batches):
            if not (size := min(len(values), self.n_rows - n_rows)):
                return
            yield Batch(values[:size], [array[:size] for array in arrays])
            n_rows += size


def _infer_type(name: str, sample: Any, index_names: list) -> ColumnType:
    if name in index_names:
        return ColumnType.INDEX
    if pa.types.is_integer((column := sample[name]).type):
        return refine_numeric_type(name, [str(cell) for cell in column.drop_null().to_pylist()])
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return ColumnType.NUMBER
    if pa.types.is_temporal(column.type):
        return ColumnType.DATE
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return infer_column_type([cell or "" for cell in column.to_pylist()], MISSING_TOKENS)
    return ColumnType.TEXT if pa.types.is_dictionary(column.type) else ColumnType.OTHER
