"""Tells the kinds of input apart."""

import collections
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .._backends import HOST, Backend, get_backend, get_library, resolve_device
from .._core.source import Schema, Weights
from .._dtypes import format_dtype
from . import validation
from .accumulator import SharedAccumulator
from .base import OpenOptions, Source
from .batches import BatchSource
from .chunked import ChunkedReader, MaskedSource, iterate_slabs
from .dense import DISK_COST, DenseSource
from .labeled import LabeledMatrix, unwrap_anndata, unwrap_xarray
from .observed import ObservedSource

_FRAME_PACKAGES = frozenset({"pandas", "polars", "pyarrow", "narwhals", "cudf", "modin"})
_SEQUENCE_TYPES = (list, tuple, collections.deque)


def open_source(data: Any, options: OpenOptions) -> Source:
    """Validate the user's data without reading it."""
    for is_match, open_match in _OPENERS:
        if is_match(data):
            return open_match(data, options)
    raise TypeError(
        "Expected an array, a frame, a store or an iterable of batches, got "
        f"{type(data).__name__}. Load the numbers first."
    )


def open_matrix(data: Any, options: OpenOptions) -> DenseSource:
    source = open_source(data, options)
    if not isinstance(source, DenseSource):
        raise TypeError(
            f"Expected one matrix, got {type(data).__name__}. Concatenate Dask arrays, and pass "
            "the result."
        )
    return source


def reject_tuple_of_arrays(data: Any, method: str) -> None:
    """A layer's outputs, such as (hidden, pooled), are not batches of the same rows."""
    if isinstance(data, tuple) and any(getattr(item, "shape", ()) for item in data):
        raise TypeError(
            f"{method} got a tuple of arrays, such as a layer's outputs or (features, labels). "
            "Pass the item that holds the rows or, if each item is a batch, pass list(X)."
        )


@functools.cache
def _get_packages(data_type: Any) -> frozenset[str]:
    return frozenset(base.__module__.partition(".")[0] for base in data_type.__mro__)


def _is_numpy_matrix(data: Any) -> bool:
    return type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind in "fiub"


def _is_array(data: Any) -> bool:
    if get_library(type(data)) is not None:
        return hasattr(data, "shape") or getattr(data, "is_nested", False)
    return validation.is_array(data) and not _is_dask(data)


def _is_dask(data: Any) -> bool:
    return "dask" in _get_packages(data.__class__)


def _is_frame(data: Any) -> bool:
    is_frame_package = not _FRAME_PACKAGES.isdisjoint(_get_packages(data.__class__))
    return is_frame_package and len(getattr(data, "shape", "nd")) == 2


def _is_store(data: Any) -> bool:
    has_dtype = isinstance(getattr(data, "dtype", None), np.dtype)
    return has_dtype and len(getattr(data, "shape", ())) >= 2 and hasattr(data, "__getitem__")


def _is_batches(data: Any) -> bool:
    if isinstance(data, _SEQUENCE_TYPES):
        first = data[0] if data else None
        first = first[0] if isinstance(first, list | tuple) and first else first
        return len(getattr(first, "shape", ())) >= 2
    is_excluded = isinstance(data, str | bytes | os.PathLike | Mapping) or hasattr(data, "shape")
    return isinstance(data, Iterable) and not is_excluded and not hasattr(data, "__array__")


def _is_convertible(data: Any) -> bool:
    return isinstance(data, (*_SEQUENCE_TYPES, memoryview)) or hasattr(data, "__array__")


@functools.lru_cache(maxsize=64, typed=True)
def _create_schema(n_features: int, dtype: Any, backend: Backend, *names: Any) -> Schema:
    validation.check_dtype(name := format_dtype(dtype))
    return Schema(n_features, name, backend, *names)


def _open_numpy_matrix(data: Any, options: OpenOptions) -> DenseSource:
    return DenseSource(data, *_describe(data, HOST, data.shape[:1], options))


def _open_array(data: Any, options: OpenOptions) -> DenseSource:
    backend, source_type, read_cost = get_backend(data), DenseSource, 0.0
    if backend is not HOST:
        data = backend.prepare_input(data)
    elif data.dtype.kind in "OUS":
        data = validation.to_numeric_array(data)
    if isinstance(data, np.ndarray):
        read_cost = DISK_COST if isinstance(data, np.memmap) else 0.0
        is_masked = type(data) is not np.ndarray and np.ma.is_masked(data)
        data, source_type = (data, MaskedSource) if is_masked else (np.asarray(data), DenseSource)
    leading, parts = tuple(data.shape[:-1]), None
    if len(leading) == 1:
        parts = backend.get_csr_parts(data)
    elif options.pools_axes and data.ndim:
        data = backend.xp.reshape(data, (math.prod(leading), data.shape[-1]))
    schema, weights, compute_backend = _describe(data, backend, leading, options)
    if parts is not None:
        from .sparse import open_sparse

        return open_sparse(data, parts, schema, weights, compute_backend)
    if backend is not HOST and backend.compute_backend is HOST and hasattr(np, schema.input_dtype):
        data = backend.to_numpy(data)
    return source_type(data, schema, weights, compute_backend, read_cost)


def _describe(
    data: Any, backend: Backend, leading: tuple[int, ...], options: OpenOptions
) -> tuple[Schema, Weights, Backend]:
    """The schema, the weights and the backend that computes."""
    (weights, device, _, names), shape = options, data.shape
    if len(shape) != 2 or not shape[1]:
        validation.check_shape(shape)
    schema = _create_schema(shape[1], data.dtype, backend, *names)
    backend = backend.compute_backend if device is None else resolve_device(device, backend)
    if weights is None:
        return schema, Weights(None, float(shape[0]), shape[0]), backend
    return schema, validation.validate_weights(weights, leading, backend), backend


def _open_reader(reader: Any, options: OpenOptions) -> DenseSource:
    return DenseSource(reader, *_describe(reader, HOST, reader.shape[:1], options), DISK_COST)


def _open_store(store: Any, options: OpenOptions) -> Source:
    if "anndata" in _get_packages(store.__class__) and hasattr(store, "group"):
        from .sparse_store import open_sparse_store

        return open_sparse_store(store, *_describe(store, HOST, store.shape[:1], options))
    if len(store.shape) == 2:
        return _open_reader(ChunkedReader(store), options)
    if not options.pools_axes:
        validation.check_shape(store.shape)
    if options.sample_weight is not None:  # Each slab takes a slice of the first axis.
        weights: Any = HOST.asarray(validation.to_weight_array(options.sample_weight))
        validation.check_weight_shape(weights.shape, tuple(store.shape[:-1]))
        options = options._replace(sample_weight=np.broadcast_to(weights, store.shape[:-1]))
    return _open_batches(iterate_slabs(store), options)


def _open_frame(frame: Any, options: OpenOptions) -> Source:
    from .dataframe import read_frame

    index = getattr(frame, "index", None)
    validation.check_label_order(index, options.sample_weight, "sample_weight", "index")
    values, names = read_frame(frame)
    return (_open_numpy_matrix if isinstance(values, np.ndarray) else _open_reader)(
        values, options._replace(names=names)
    )


def _open_labeled(matrix: LabeledMatrix, options: OpenOptions) -> Source:
    validation.check_label_order(matrix.row_labels, options.sample_weight, "sample_weight", "index")
    return open_source(matrix.values, options._replace(names=matrix.get_column_names()))


def _open_anndata(adata: Any, options: OpenOptions) -> Source:
    return _open_labeled(unwrap_anndata(adata), options)


def _open_xarray(data: Any, options: OpenOptions) -> Source:
    return _open_labeled(unwrap_xarray(data, options.pools_axes), options)


def _open_pydata_sparse(data: Any, options: OpenOptions) -> Source:
    validation.check_shape(data.shape)
    return _open_array(data.asformat("coo").to_scipy_sparse(), options)


def _open_dask(data: Any, options: OpenOptions) -> Source:
    from .dask import DaskSource

    return DaskSource(data, options, open_matrix)


def _open_batches(batches: Iterable[Any], options: OpenOptions) -> Source:
    return BatchSource(batches, options, open_matrix)


def _open_moments(moments: SharedAccumulator, options: OpenOptions) -> Source:
    if options.sample_weight is not None:
        raise ValueError("sample_weight cannot apply to Moments. Pass it to Moments.update.")
    return moments._get_snapshot()


_OPENERS: tuple[tuple[Callable[[Any], bool], Callable[[Any, OpenOptions], Source]], ...] = (
    (_is_numpy_matrix, _open_numpy_matrix),
    (lambda data: "sparse" in _get_packages(data.__class__), _open_pydata_sparse),
    (_is_array, _open_array),
    (lambda data: isinstance(data, SharedAccumulator), _open_moments),
    (_is_dask, _open_dask),
    (_is_frame, _open_frame),
    (
        lambda data: "anndata" in _get_packages(data.__class__) and hasattr(data, "var"),
        _open_anndata,
    ),
    (lambda data: "xarray" in _get_packages(data.__class__), _open_xarray),
    (lambda data: isinstance(data, LabeledMatrix), _open_labeled),
    (lambda data: isinstance(data, ObservedSource), lambda source, options: source),
    (_is_store, _open_store),
    (_is_batches, _open_batches),
    (
        _is_convertible,
        lambda data, options: _open_array(validation.to_numeric_array(data), options),
    ),
)
