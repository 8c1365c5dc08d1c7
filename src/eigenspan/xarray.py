"""PCA of a labeled array of any dimensions: empirical orthogonal functions."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ._backends import HOST
from ._options import parse_fit_options
from ._sources import open_source
from ._sources.base import OpenOptions
from ._sources.observed import ObservedSource
from ._sources.validation import CellError
from ._utils import import_optional
from .estimator import PCA

__all__ = ["compute_pca"]

xr = import_optional("xarray", "xarray")

_MODE = "mode"
# Relative to the largest weight. The cosine of 90 degrees in float32 is -4e-8.
_MAX_NEGATIVE_ROUNDING = 1e-6


def compute_pca(
    data: Any,
    n_components: int | float | str | None,
    *,
    sample_dim: Hashable | Sequence[Hashable] = "time",
    feature_weight: Any = None,
    **options: Any,
) -> Any:
    """Fit a PCA whose rows lie along `sample_dim`, and whose columns are all the other cells.

    A cell that is missing in every sample, such as land in an ocean field, is left out.

    Parameters
    ----------
    data : DataArray
        In memory, or backed by Dask.
    n_components : as for `PCA`
    sample_dim : dimension name, or list of names
    feature_weight : DataArray or array that broadcasts against one sample, optional
        Weights of the cells' variances, such as `np.cos(np.deg2rad(data.lat))`.
    **options
        For `PCA`, such as `standardize`, `missing` or `device`.

    Returns
    -------
    Dataset
        In memory, with the coordinates of `data` and a dimension `mode` that counts from 1. It
        holds `components` (mode, ...), which are orthonormal and NaN in the cells that are always
        missing; `scores` (sample_dim, mode); `explained_variance`; and `explained_variance_ratio`.

    Examples
    --------
    >>> field = xr.DataArray([[0, 0, np.nan], [3, 4, np.nan], [6, 8, np.nan]], dims=("time", "x"))
    >>> compute_pca(field, 1).components.sel(mode=1).values
    array([0.6, 0.8, nan])
    """
    sample_dims, feature_dims = _split_dims(data, sample_dim)
    data = data.transpose(*sample_dims, *feature_dims)
    sample_shape, feature_shape = data.shape[: len(sample_dims)], data.shape[len(sample_dims) :]
    matrix = data.data.reshape(math.prod(sample_shape), math.prod(feature_shape))
    weights = _broadcast_weights(feature_weight, data, feature_dims)
    pca = PCA(n_components, **options).set_output(transform="default")
    if pca.whiten == "zca":
        raise ValueError('whiten="zca" gives no score per mode. Pass whiten=True.')
    marker = parse_fit_options(n_components, False, True, None, "mean", pca.missing_values).marker
    try:
        source = open_source(matrix, OpenOptions(device=pca.device))
        source = ObservedSource(source, marker, weights != 0)
        is_empty = source.observed.weights == 0
        if is_empty.all():
            raise ValueError("Every cell of data is missing.")
        if feature_weight is not None or is_empty.any():
            pca.feature_weight = np.where(is_empty, 0, weights)
        scores: Any = pca.fit_transform(source)
    except CellError as error:
        _, row, column, _ = error.args
        indices = np.unravel_index(row * len(weights) + int(column), data.shape)
        error.add_note(
            f"That is data.isel({dict(zip(data.dims, map(int, indices), strict=True))})."
        )
        raise
    scores = HOST.asarray(scores.compute() if hasattr(scores, "compute") else scores)
    components, n_modes = np.array(HOST.asarray(pca.components_)), scores.shape[1]
    components[:, is_empty] = np.nan
    variables = {
        "components": ((_MODE, *feature_dims), components.reshape(n_modes, *feature_shape)),
        "scores": ((*sample_dims, _MODE), scores.reshape(*sample_shape, n_modes)),
        "explained_variance": (_MODE, np.array(HOST.asarray(pca.explained_variance_))),
        "explained_variance_ratio": (_MODE, np.array(HOST.asarray(pca.explained_variance_ratio_))),
    }
    return xr.Dataset(variables, data.coords).assign_coords({_MODE: np.arange(1, n_modes + 1)})


def _split_dims(data: Any, sample_dim: Any) -> tuple[list[Hashable], list[Hashable]]:
    if not isinstance(data, xr.DataArray):
        raise TypeError(
            f"data must be a DataArray; got {type(data).__name__}. Of a Dataset, select one "
            "variable, or analyze all of them together with data.to_dataarray()."
        )
    sample_dims = list(sample_dim) if isinstance(sample_dim, list | tuple) else [sample_dim]
    if not sample_dims or not set(sample_dims) < set(data.dims):
        raise ValueError(
            f"sample_dim={sample_dim!r} must name some, but not all, of the dimensions {data.dims}."
        )
    if _MODE in data.dims or _MODE in data.coords:
        raise ValueError(f"data has a {_MODE!r}, which is a dimension of the result. Rename it.")
    return sample_dims, [dim for dim in data.dims if dim not in sample_dims]


def _broadcast_weights(weights: Any, data: Any, feature_dims: list[Hashable]) -> Any:
    """One float64 weight per column. A DataArray is matched by dimension names and labels."""
    sizes = {dim: data.sizes[dim] for dim in feature_dims}
    try:
        if isinstance(weights, xr.DataArray):
            weights = xr.align(data, weights, join="left", copy=False)[1].variable.set_dims(sizes)
            weights = weights.transpose(*feature_dims).to_numpy()
        weights = np.ma.filled(1.0 if weights is None else weights, 0)
        weights = np.broadcast_to(weights, tuple(sizes.values())).astype(np.float64).ravel()
    except ValueError as error:
        raise ValueError(f"feature_weight does not broadcast to {sizes}: {error}") from None
    tolerance = _MAX_NEGATIVE_ROUNDING * np.fmax.reduce(weights, initial=0)
    return np.where((weights < 0) & (weights >= -tolerance), 0, weights)
