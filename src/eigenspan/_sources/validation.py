"""The errors for bad input: what came, where, and what to do."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import array_api_compat
import numpy as np

from .._backends import HOST, Backend, get_backend
from .._core.source import Schema, Weights
from .._dtypes import get_dtype_name
from .._utils import format_list

_NUMERIC_PREFIXES = ("float", "bfloat", "int", "uint", "bool", "longdouble")
REPLACE_OR_DROP = "Replace it with a number, or drop the row."


class CellError(ValueError):
    """A value that cannot be used. Whoever knows where its batch began can renumber its row."""

    def __init__(self, value: str, row: int, column: str, advice: str) -> None:
        super().__init__(value, row, column, advice)

    def __str__(self) -> str:
        return "The input has {} at row {}, column {}. {}".format(*self.args)

    def shift_row(self, n_rows: int) -> "CellError":
        value, row, column, advice = self.args
        return CellError(value, row + n_rows, column, advice)

    def shift_column(self, n_columns: int) -> "CellError":
        """For columns without names."""
        value, row, column, advice = self.args
        return CellError(value, row, str(int(column) + n_columns), advice)


def add_error_location(error: Exception, first_row: float, part: str) -> Exception:
    """The error of a part of the data, in terms of the whole. An unknown `first_row` is NaN."""
    if isinstance(error, CellError) and not math.isnan(first_row):
        error = error.shift_row(int(first_row))
        error.add_note(f"That row is in {part}.")
    else:
        error.add_note(f"This is about {part}. A row number counts from the start of that.")
    return error


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) != 2:
        advice = (
            "Reshape your data with X.reshape(-1, 1) if it is one feature, or X.reshape(1, -1) if "
            "it is one row."
            if len(shape) < 2
            else "Reshape your data with X.reshape(len(X), -1) if each X[i] is one sample, such as "
            "an image, or X.reshape(-1, X.shape[-1]) if only the last axis holds features."
        )
        raise ValueError(f"Expected a 2D array of rows, got shape {tuple(shape)}. {advice}")
    if shape[1] == 0:
        raise ValueError(
            f"Found an array with 0 feature(s) (shape={tuple(shape)}) while a minimum of 1 is "
            "required. Check which columns were selected."
        )


def check_dtype(name: str) -> None:
    if name.startswith(_NUMERIC_PREFIXES):
        return
    if name.startswith("complex"):
        raise ValueError(
            f"Complex data not supported: got {name}. If the imaginary parts are 0, pass X.real. "
            "For complex PCA, take the SVD of X - X.mean(0) instead."
        )
    raise ValueError(f"Expected numbers, got dtype {name}. Convert or drop text and dates.")


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) or array_api_compat.is_array_api_obj(data)


def parse_number(value: Any) -> float:
    """Of an object or a numeral; NaN for None. Unlike `float`, it does not read 2021_03."""
    if isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real):
        check_dtype("complex")
    if isinstance(value, str | bytes) and "_" in str(value):
        raise ValueError(value)
    return math.nan if value is None or value is np.ma.masked else float(value)


def to_numeric_array(data: Any) -> Any:
    """A NumPy array from a nested sequence, or from anything else that NumPy can read."""
    has_masks = isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data))
    try:
        array = np.ma.asarray(data) if has_masks else np.asanyarray(data)
    except ValueError as error:
        raise ValueError(f"Every row must have the same number of values: {error}") from None
    if array.dtype.kind not in "OUS" or array.ndim != 2:
        return array
    result = np.empty(array.shape)
    cells: Any = np.ma.asarray(data, dtype=object).filled(np.nan)
    for row, column in np.ndindex(cells.shape):
        value = cells[row, column]
        try:
            result[row, column] = parse_number(value)
        except ValueError:
            if not isinstance(value, str | bytes):
                raise
            text = f"the string {value[:40]!r}, which is not a number,"
            raise CellError(text, row, str(column), REPLACE_OR_DROP) from None
    return result


def to_weight_array(weights: Any) -> Any:
    """An array in memory. A masked weight is 0."""
    if hasattr(weights, "compute"):
        weights = weights.compute()
    if np.ma.isMaskedArray(weights):
        return weights.filled(0)
    return get_backend(weights).prepare_input(weights) if is_array(weights) else np.asarray(weights)


def check_weight_shape(given: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `given` broadcasts to `shape`."""
    sizes = zip(given[::-1], shape[::-1], strict=False)
    if len(given) > len(shape) or any(a not in (1, b) for a, b in sizes):
        raise ValueError(
            f"sample_weight has shape {given}, but the data has {shape} rows. Pass one weight per "
            "row."
        )


def validate_weights(weights: Any, shape: tuple[int, ...], backend: Backend) -> Weights:
    """Frequencies that broadcast against `shape`, flattened to float64, after one device read."""
    n_rows = math.prod(shape)
    weights, backend = to_weight_array(weights), backend.float64_backend
    if get_dtype_name(weights) == "object":
        weights = weights.astype(np.float64)
    check_dtype(get_dtype_name(weights))
    given, xp = tuple(weights.shape), backend.xp
    if given != (n_rows,):
        check_weight_shape(given, shape)
    with backend.device_context():
        weights = backend.asarray(weights, "float64")
        if given != (n_rows,):
            weights = xp.reshape(backend.copy(xp.broadcast_to(weights, shape)), (n_rows,))
        signs = xp.sign(weights)
        sums = HOST.import_arrays(xp.sum(weights), xp.sum(signs), xp.sum(abs(signs)))
        total, n_positive, n_nonzero = map(float, sums)
        if not math.isfinite(total) or n_positive != n_nonzero:
            row = int(xp.argmin(xp.astype((weights >= 0) & xp.isfinite(weights), xp.int8)))
            raise ValueError(
                f"sample_weight is {float(weights[row]):g} at row {row}. Weights are frequencies: "
                "make each finite and not negative."
            )
        return Weights(weights, total, int(n_nonzero))


def check_label_order(labels: Any, vector: Any, parameter: str, axis_name: str) -> None:
    """A pandas Series is used by position, so it must not hold `labels` in another order."""
    index: Any = getattr(vector, "index", None)
    if not (hasattr(labels, "equals") and hasattr(index, "equals") and len(labels) == len(index)):
        return
    if not index.equals(labels) and index.isin(labels).all():
        raise ValueError(
            f"{parameter} is a Series whose index is in another order than X.{axis_name}. Align "
            f"it with {parameter}.loc[X.{axis_name}], or pass {parameter}.to_numpy() if its "
            "positions already match."
        )


def check_columns(actual: Schema, expected: Schema, consumer: str) -> None:
    """Later data must have the columns of the data that came first."""
    names, known = actual.feature_names, expected.feature_names
    if names is not None and known is not None and names != known:
        unseen, missing = set(names).difference(known), set(known).difference(names)
        # Columns that are only numbered 0, 1, 2, ... match any labels, but not a permutation.
        if not (unseen or missing) or not (is_numbered(actual) or is_numbered(expected)):
            differences = [
                f"{kind}: {_quote([name for name in each if name in subset])}"
                for kind, each, subset in (("Unseen", names, unseen), ("Missing", known, missing))
                if subset
            ]
            moved = [name for name, other in zip(names, known, strict=False) if name != other]
            raise ValueError(
                "The feature names should match those that were passed during fit. "
                f"{'. '.join(differences) or f'In another order: {_quote(moved)}'}. "
                f"Select the columns {_quote(known)}, in that order."
            )
    if actual.n_features != expected.n_features:
        raise ValueError(
            f"X has {actual.n_features} features, but {consumer} is expecting "
            f"{expected.n_features} features as input. Pass the same columns as before."
        )


def is_numbered(schema: Schema) -> bool:
    positions = tuple(map(str, range(schema.n_features)))
    return not schema.has_string_names and schema.feature_names == positions


def _quote(names: Sequence[str]) -> str:
    return format_list(list(map(repr, names)), 8)
