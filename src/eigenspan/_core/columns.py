"""The single definition of Y, the centered and scaled data."""

from typing import NamedTuple

from .._backends import Array, Backend, get_backend
from .._dtypes import FLOAT_FORMATS, get_output_dtype
from .moments import MomentState, split_mean

# Squares below this have lost digits to float64's underflow.
_MIN_VARIANCE = 1e-290


class Scaling(NamedTuple):
    center: bool = True
    standardize: bool = False
    assumes_exact_values: bool = False
    """Whether to disregard the noise of the input dtype, because it does not explain the data."""
    feature_weights: Array | None = None
    """Float64, on the host. A solver sees only positive ones: the other columns are dropped."""


class ColumnTransform(NamedTuple):
    """Y = (X − mean) · inverse_scale, where the mean counts as 0 unless `center` is true."""

    center: bool
    total_weight: float
    n_rows: int
    """Of nonzero weight."""
    input_dtype: str
    mean: Array
    mean_residual: Array
    """What rounding `mean` to float64 left over."""
    scale: Array | None
    """The standard deviations, if the data is standardized; 1 for a constant column."""
    inverse_scale: Array | None
    """√feature_weights / scale, but 0 for a constant column. None if every entry is 1."""
    variances: Array
    """Of Y, about 0."""
    total_variance: float
    n_varying: int
    """Columns that are neither constant nor dropped."""
    feature_weights: Array | None = None

    @property
    def backend(self) -> Backend:
        return get_backend(self.mean)

    @property
    def n_features(self) -> int:
        return self.mean.shape[0]

    @property
    def n_kept(self) -> int:
        """Columns of nonzero feature weight: the dimension of Y."""
        weights = self.feature_weights
        return self.n_features if weights is None else int(self.backend.xp.count_nonzero(weights))

    @property
    def max_rank(self) -> int:
        return min(self.n_varying, self.n_rows - self.center)

    def compute_unit_factors(self, power: int) -> Array | None:
        """A power of scale / √feature_weights: 1 converts Y to X's units, and −1 converts back.

        A dropped column gets 0 and, unlike in `inverse_scale`, a constant one does not. None
        stands for ones.
        """
        scale, weights = self.scale, self.feature_weights
        if weights is None:
            return None if scale is None else scale**power
        is_kept = self.backend.xp.sign(weights)
        return (
            is_kept * ((1 if scale is None else scale) / (weights + (1 - is_kept)) ** 0.5) ** power
        )

    def apply_scale(self, values: Array) -> Array:
        """From X's units to Y's, along the last axis, on the backend of `values`."""
        if self.inverse_scale is None:
            return values
        return values * get_backend(values).asarray(self.inverse_scale)

    def scale_variances(self, variances: Array) -> Array:
        if self.inverse_scale is None:
            return variances
        return variances * self.inverse_scale * self.inverse_scale

    def subtract_from_center(self, shift: Array | None) -> Array:
        """The part of the center that remains in rows from which `shift` was subtracted."""
        backend = self.backend
        (shift,) = backend.import_arrays(shift)
        if shift is None:
            shift = backend.xp.zeros_like(self.mean)
        return (self.mean - shift) + self.mean_residual if self.center else -shift

    def get_center_and_variances(self) -> tuple[Array, Array]:
        """In X's units, from which a shift is chosen."""
        center, factors = self.subtract_from_center(None), self.compute_unit_factors(1)
        if factors is None:
            return center, self.variances
        return center * self.backend.xp.sign(factors), self.variances * factors * factors


def compute_column_transform(moments: MomentState, scaling: Scaling) -> ColumnTransform:
    xp, total_weight = get_backend(moments.shift).xp, moments.total_weight
    mean, mean_residual = split_mean(moments.shift, moments.mean_residual)
    mean_squares, variances = mean * mean, abs(moments.squares) / (total_weight - 1)
    if not scaling.center:
        variances = variances + mean_squares * (total_weight / (total_weight - 1))

    # Standardizing would turn a column that varies only in its last bit into a feature. Unscaled,
    # it may be part of one, so only the error in a constant column's variance is ignored.
    epsilon = FLOAT_FORMATS[get_output_dtype(moments.input_dtype)].epsilon
    thresholds = mean_squares * (epsilon**2 / 4 * (1 if scaling.standardize else 1e-12))
    is_varying = variances > thresholds + _MIN_VARIANCE
    n_varying, total_variance = int(xp.count_nonzero(is_varying)), float(xp.sum(variances))
    if n_varying < mean.shape[0] or not total_variance < 1 / _MIN_VARIANCE:
        _check_range(variances, mean)
    scale = inverse_scale = None
    weights = scaling.feature_weights
    if scaling.standardize or n_varying < mean.shape[0] or weights is not None:
        inverse_scale = xp.astype(is_varying, xp.float64)
        if scaling.standardize:
            scale = xp.where(is_varying, xp.sqrt(variances), xp.ones_like(variances))
            inverse_scale = inverse_scale / scale
        if weights is not None:
            weights = get_backend(mean).asarray(weights)
            inverse_scale = inverse_scale * xp.sqrt(weights)
        variances = variances * inverse_scale * inverse_scale
        total_variance = float(xp.sum(variances))
        if weights is not None and n_varying and not _MIN_VARIANCE < total_variance < 1e290:
            raise ValueError(
                "feature_weight takes the variances outside the range that float64 can work in, "
                "1e-290 to 1e290. Divide it by its mean."
            )
    return ColumnTransform(
        scaling.center,
        *moments[:3],
        mean,
        mean_residual,
        scale,
        inverse_scale,
        variances,
        total_variance,
        n_varying,
        weights,
    )


def _check_range(variances: Array, mean: Array) -> None:
    xp = get_backend(mean).xp
    is_nonzero = (mean != 0) | (variances != 0)
    is_tiny = (variances <= _MIN_VARIANCE) & is_nonzero & (abs(mean) < 1e-125)
    is_outside = is_tiny | ~(variances < 1 / _MIN_VARIANCE)
    if xp.any(is_outside):
        raise ValueError(
            f"Column {int(xp.nonzero(is_outside)[0][0])} has a variance outside the range that "
            "float64 can work in, 1e-290 to 1e290. Rescale the data."
        )
