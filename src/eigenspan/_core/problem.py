"""A PCA problem on data that can be read again, and the statistics of its columns."""

from typing import NamedTuple

from .._backends import Array, NonFiniteError
from .._backends.kernels import ProductKernel
from .._dtypes import EPSILON, SINGLE_DTYPES
from .columns import ColumnTransform, Scaling, compute_column_transform
from .moments import MomentEstimate, MomentState, compute_moments
from .operators import CovarianceOperator
from .source import BlockSource


class ColumnStatistics(NamedTuple):
    moments: MomentState
    columns: ColumnTransform
    scaling: Scaling
    is_single_pass: bool = False
    """Whether the moments are all that there is, so that their rounding errors are final."""

    def compute_noise_variances(self) -> Array:
        """What rounding the stored values adds to the variance of each column of Y."""
        moments = self.moments
        if self.scaling.assumes_exact_values:
            moments = moments._replace(input_dtype="float64", noise_sums=None)
        return self._to_variances_of_y(moments.compute_noise_sums())

    def compute_centered_variances(self) -> Array:
        return self._to_variances_of_y(abs(self.moments.squares))

    def _to_variances_of_y(self, sums: Array) -> Array:
        return self.columns.scale_variances(sums) / (self.moments.total_weight - 1)


class Problem:
    has_relative_errors = True
    """Whether the errors of its moments are relative to its own variances."""

    def __init__(self, source: BlockSource, scaling: Scaling) -> None:
        self.source, self.scaling = source, scaling
        self.density = source.density
        """For the planner."""
        self._diagonals: dict[str, MomentEstimate] = {}

    def compute_moments(self, kernel: ProductKernel, force_shift: bool) -> MomentEstimate:
        return compute_moments(self.source, kernel, force_shift=force_shift)

    def get_diagonal_moments(self, dtype: str) -> MomentEstimate:
        """The means and variances of the columns, computed at most once per precision."""
        if self.source.density is not None:
            dtype = "float64"  # Sparse columns are summed in float64 anyway.
        if dtype not in self._diagonals:
            kernel = self.source.backend.kernels.get_plain_product(dtype)
            self._diagonals[dtype] = compute_moments(self.source, kernel, diagonal=True)
        return self._diagonals[dtype]

    def create_operator(self, columns: ColumnTransform, dtype: str) -> CovarianceOperator:
        return CovarianceOperator(self.source, columns, dtype)

    def compute_statistics(self, estimate: MomentEstimate) -> ColumnStatistics:
        columns = compute_column_transform(estimate.moments, self.scaling)
        if estimate.kernel.dtype == "float32":
            self.check_underflow(estimate)
        return ColumnStatistics(estimate.moments, columns, self.scaling)

    def check_underflow(self, estimate: MomentEstimate) -> None:
        """Raise NonFiniteError if float32 products lost a column that matters.

        The error bounds cannot see that, because such a column looks constant.
        """
        moments, underflow = estimate.moments, estimate.underflow
        variances = moments.squares / moments.total_weight
        xp = self.source.backend.for_vector(variances.shape[0]).xp
        is_suspect = variances < underflow
        if moments.input_dtype not in SINGLE_DTYPES or not xp.any(is_suspect):
            return
        # Distinct float32 values near the mean are at least 2⁻²⁵ of it apart.
        is_suspect = is_suspect & ((2.0**-25 * moments.mean) ** 2 < underflow)
        if not self.scaling.standardize and self.scaling.feature_weights is None:
            # It matters only if float64 could resolve its error.
            resolution = (16 * EPSILON) ** 2 * xp.max(variances)
            is_suspect = is_suspect & (resolution < estimate.kernel.relative_error * underflow)
        if xp.any(is_suspect):
            exact = self.get_diagonal_moments("float64").moments.squares / moments.total_weight
            if xp.any(
                is_suspect & (abs(variances - exact) > estimate.kernel.relative_error * exact)
            ):
                raise NonFiniteError
