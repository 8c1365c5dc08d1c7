"""The matrices that users read from moments."""

from .._backends import Array, NonFiniteError, get_backend
from .._dtypes import SINGLE_DTYPES
from . import planner
from .columns import Scaling, compute_column_transform
from .moments import MomentState, compute_moments
from .problem import Problem
from .solvers import covariance
from .source import BlockSource

# Relative to a product that is too small to plan: a smaller one takes no longer in float64.
_MIN_FLOAT32_OPERATIONS = 0.1


def _get_scatter(moments: MomentState) -> Array:
    assert moments.scatter is not None
    return moments.scatter


def compute_covariance(moments: MomentState) -> Array:
    return _get_scatter(moments) / (moments.total_weight - 1)


def compute_correlation(moments: MomentState) -> Array:
    columns = compute_column_transform(moments, Scaling(standardize=True))
    return covariance.compute_covariance(_get_scatter(moments) * 1, columns)


def compute_second_moment(moments: MomentState) -> Array:
    mean = get_backend(moments.scatter).asarray(moments.mean)
    return _get_scatter(moments) / moments.total_weight + mean[:, None] * mean


def compute_source_moments(source: BlockSource) -> MomentState:
    """For a covariance in the output dtype: from float32 products if those stay in range."""
    backend, (n_rows, n_features) = source.backend, source.shape
    min_operations = _MIN_FLOAT32_OPERATIONS * backend.tuning.small_operations
    is_faster = n_rows * n_features**2 > min_operations or not backend.supports_float64
    if source.schema.input_dtype in SINGLE_DTYPES and is_faster:
        kernel = planner.plan_unrounded_kernel(source)
        try:
            estimate = compute_moments(source, kernel)
            Problem(source, Scaling(standardize=True)).check_underflow(estimate)
            return estimate.moments
        except NonFiniteError:
            pass
    try:
        return compute_moments(source, backend.kernels.products[-1]).moments
    except NonFiniteError:
        source.raise_non_finite_error()
