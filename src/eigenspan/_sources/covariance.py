"""A covariance matrix that the user already has."""

import math
from typing import Any

import numpy as np

from .._backends import HOST, Array, get_backend
from .._core.moments import MomentState
from .._core.selection import check_total_weight
from .._core.source import Schema
from .._dtypes import SINGLE_DTYPES, UNIT_ROUNDOFF, get_dtype_name
from . import validation
from .accumulator import MomentAccumulator, can_merge


def read_covariance(matrix: Any, count: float, mean: Any) -> MomentAccumulator:
    names: tuple[Any, ...] = ()
    if hasattr(matrix, "columns"):
        from .dataframe import read_frame

        validation.check_label_order(matrix.columns, mean, "mean", "columns")
        matrix, names = read_frame(matrix)
        matrix = matrix[:, :]
    matrix = _to_array(matrix)
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        raise ValueError(f"A covariance must be square, got shape {tuple(matrix.shape)}.")
    if not math.isfinite(count):
        raise ValueError(f"count must be the number of rows, got {count}.")
    check_total_weight(count)
    size, dtype, backend = matrix.shape[0], get_dtype_name(matrix), get_backend(matrix)
    matrix, mean = HOST.import_arrays(matrix, np.zeros(size) if mean is None else _to_array(mean))
    if mean.shape != (size,):
        raise ValueError(f"mean must have shape ({size},), got {mean.shape}.")
    if not (np.isfinite(matrix).all() and np.isfinite(mean).all()):
        raise ValueError("The covariance or the mean has NaN or infinity. Replace them.")
    with HOST.device_context():
        _check_semidefinite(matrix, 1e-5 if dtype in SINGLE_DTYPES else 1e-7)
        scatter = (matrix + matrix.T) * ((count - 1) / 2)
        vectors: tuple[Any, Any, Any] = mean.copy(), np.zeros(size), HOST.copy_diagonal(scatter)
        moments = MomentState(float(count), math.ceil(count), dtype, *vectors, scatter)
        if not can_merge(moments):
            raise ValueError(
                "The covariance or the mean, times count, is outside the range of float64. "
                "Rescale them."
            )
        if dtype in SINGLE_DTYPES:  # The norm of a matrix of independent rounding errors.
            moments = moments.add_relative_noise(UNIT_ROUNDOFF["float32"] * math.sqrt(size))
    compute_backend = backend.compute_backend
    moments = moments.move_to(compute_backend.for_vector(size), compute_backend.for_matrix(size))
    return MomentAccumulator(Schema(size, dtype, backend, *names), moments)


def _to_array(values: Any) -> Array:
    is_array = validation.is_array(values)
    array = (
        get_backend(values).prepare_input(values)
        if is_array
        else validation.to_numeric_array(values)
    )
    validation.check_dtype(get_dtype_name(array))
    return array


def _check_semidefinite(matrix: Any, rtol: float) -> None:
    variances = np.diagonal(matrix)
    deviations = np.sqrt(np.where(variances != 0, np.abs(variances), 1.0))
    scaled = matrix / deviations / deviations[:, None]
    if np.max(np.abs(scaled - scaled.T)) > rtol:
        raise ValueError("A covariance must be symmetric. Pass the whole matrix, not one triangle.")
    np.fill_diagonal(scaled, np.diagonal(scaled) + rtol * len(scaled))
    try:
        np.linalg.cholesky(scaled)
    except np.linalg.LinAlgError:
        raise ValueError(
            "A covariance cannot have a negative eigenvalue. One computed over pairwise complete "
            "rows can: compute it from the same rows for every column."
        ) from None
