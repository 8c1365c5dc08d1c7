"""Sample-based estimates of a spectrum. They steer the work, and never decide a result."""

from .._backends import HOST, Array
from .._linalg.problem import EigenRequest
from . import planner
from .columns import Scaling
from .source import BlockSource

# Rows to sample, and the least fraction of the variance beyond the components that float32 needs.
# A short fit has less time for a sample, and less to lose by float64.
_LARGE_SAMPLE = (96, 2e-3)
_SMALL_SAMPLE = (32, 6e-3)
_MIN_LARGE_OPERATIONS = 200
# A sample of wider rows would take more memory than a block.
_MAX_FEATURES = 2**14

np = HOST.xp


def _count_operations(source: BlockSource) -> float:
    """As `planner.count_operations`, but 0 if a sample would mislead or cost a device read."""
    is_plain = source.weights.values is None and source.density is None and not source.remote
    return (
        planner.count_operations(source) if is_plain and source.backend.tuning.is_synchronous else 0
    )


def _compute_fractions(source: BlockSource, n_rows: int, scaling: Scaling) -> Array | None:
    """The fractions of the variance along a sample's principal directions, descending."""
    sample = HOST.asarray(source.sample_rows(n_rows).values, "float64")
    if scaling.center:
        sample = sample - np.mean(sample, axis=0)
    if scaling.standardize:
        sample = sample / (np.sqrt(HOST.sum_column_squares(sample)) + 1e-300)
    if scaling.feature_weights is not None:
        sample = sample * np.sqrt(scaling.feature_weights)
    products = HOST.compute_cross_products(sample.T)
    trace = np.linalg.trace(products)
    return np.linalg.eigvalsh(products / trace)[::-1] if 0 < trace < np.inf else None


def is_ill_conditioned(source: BlockSource, request: EigenRequest) -> bool:
    """Whether there is so little variance beyond the components that float32 would fail."""
    operations, n_features = _count_operations(source), source.shape[1]
    if operations < 3 or n_features > 4096:
        return False
    n_rows, min_fraction = _LARGE_SAMPLE if operations > _MIN_LARGE_OPERATIONS else _SMALL_SAMPLE
    # Products err in proportion to each column's own magnitude, so unequal scales do no harm.
    fractions = _compute_fractions(source, n_rows, Scaling(standardize=True))
    if fractions is None:
        return False
    count = min(request.expected_count, min(fractions.shape[0], n_features) // 2)
    return bool(np.sum(fractions[count:]) < min_fraction)


def estimate_count(source: BlockSource, scaling: Scaling, request: EigenRequest) -> EigenRequest:
    """The request, with a low estimate of how many components its variance fraction will need."""
    if _count_operations(source) <= _MIN_LARGE_OPERATIONS or source.shape[1] > _MAX_FEATURES:
        return request
    fractions = _compute_fractions(source, _LARGE_SAMPLE[0], scaling)
    if fractions is None:
        return request
    n_rows = fractions.shape[0]
    count = request.count_needed(fractions) or n_rows
    # The more of its own directions a sample needs, the more of the data's it has not seen.
    expected_count = min(request.max_count, count * n_rows // (n_rows + 1 - count))
    return request._replace(expected_count=expected_count)
