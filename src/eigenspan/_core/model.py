"""A fitted PCA: a few immutable arrays, and what follows from them."""

from typing import Any, NamedTuple

from .._backends import HOST, Array, Backend, get_backend
from .columns import ColumnTransform
from .imputation import Imputer
from .moments import MomentState
from .selection import count_for_fraction

IMPORTED = "imported"
"""The `solver` of a model that was not fitted here. The statistics that it lacks are NaN."""

np = HOST.xp


class UnavailableError(ValueError, AttributeError):
    """A result does not exist for this data. As an AttributeError, it lets `hasattr` say so."""


def require_known(value: Any, description: str) -> Any:
    """A number or a host array, unless an imported model lacks it."""
    if np.any(np.isnan(value)):
        raise UnavailableError(
            f"This needs {description}, which from_components or from_sklearn was not given."
        )
    return value


class PCAModel(NamedTuple):
    components: Array
    """(k, d), orthonormal rows."""
    variances: Array
    """(k,), on the host; exactly 0 for a null direction."""
    residual_variance: float
    """In all the other directions."""
    columns: ColumnTransform
    solver: str
    is_residual_resolved: bool = True
    """If not, `residual_variance` is 0, but the true one is only too small to compute."""
    n_iterations: int = 0
    """Rounds of imputation; 0 if no cell was missing."""
    imputer: Imputer | None = None
    """Of missing="iterative". It keeps its rank when the model is truncated."""
    squared_norm: Array | float | None = None
    """The sum of the squares of all the variances, kept or not, plus its error. None if unknown."""

    @property
    def backend(self) -> Backend:
        return get_backend(self.components)

    @property
    def n_components(self) -> int:
        return self.components.shape[0]

    @property
    def n_features(self) -> int:
        return self.components.shape[1]

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.variances))

    @property
    def total_variance(self) -> float:
        return float(np.sum(self.variances)) + self.residual_variance

    @property
    def is_complete(self) -> bool:
        """Whether every component was kept, so that the model holds all of the data's moments."""
        spans_rows = self.n_components >= int(self.columns.total_weight)
        is_square = self.n_components == self.columns.n_kept
        return is_square or (spans_rows and self.residual_variance == 0)

    def get_components(self) -> Array:
        return self.components

    def get_variances(self) -> Array:
        is_known = self.solver != IMPORTED
        return self.variances if is_known else require_known(self.variances, "explained_variance")

    def get_total_weight(self) -> float:
        return require_known(self.columns.total_weight, "the number of fitted rows")

    def get_mean(self) -> Array:
        mean = self.columns.mean
        return mean if self.columns.center else self.columns.backend.xp.zeros_like(mean)

    def get_scale(self) -> Array:
        columns = self.columns
        return (
            columns.backend.xp.ones_like(columns.mean) if columns.scale is None else columns.scale
        )

    def get_squared_norm(self) -> float | None:
        """Read from its device. None if it is unknown, or outside float64's range."""
        value = 0.0 if self.squared_norm is None else float(self.squared_norm)
        return value if 1e-290 < value < 1e308 else None

    def compute_variance_ratios(self) -> Array:
        return self.variances / (require_known(self.total_variance, "the total variance") or 1.0)

    def compute_singular_values(self) -> Array:
        return np.sqrt(self.get_variances()) * (self.get_total_weight() - 1) ** 0.5

    def compute_loadings(self) -> Array:
        return self.components.T * self.backend.asarray(np.sqrt(self.get_variances()))

    def compute_noise_variance(self) -> float:
        """The residual variance per remaining direction, as in Tipping and Bishop (1999)."""
        if not self.is_residual_resolved:
            raise UnavailableError(
                f"The variance beyond the first {self.rank} components is not 0, but too small "
                "beside them to be resolved. Remove any rows of huge values or, if the rows were "
                "read in one pass, pass fit an array or a store."
            )
        require_known(self.total_variance, "the total variance")
        return self.residual_variance / max(1, self.columns.n_kept - self.n_components)

    def move_to(self, backend: Backend) -> "PCAModel":
        return self._replace(components=backend.float64_backend.asarray(self.components))

    def insert_dropped_columns(self, is_kept: Array, means: Array) -> "PCAModel":
        """From a model of the kept columns, that of all. Both vectors span all, on the host."""
        columns, indices = self.columns, np.maximum(np.cumulative_sum(is_kept) - 1, 0)

        def expand(array: Array | None, default: Array | float = 0.0) -> Any:
            if array is None:
                return None
            backend = get_backend(array)
            expanded = backend.xp.take(array, backend.asarray(indices), axis=array.ndim - 1)
            defaults = backend.asarray(default + np.zeros(is_kept.shape))
            return backend.xp.where(backend.asarray(is_kept), expanded, defaults)

        columns = columns._replace(
            mean=expand(columns.mean, means),
            scale=expand(columns.scale, 1.0),
            mean_residual=expand(columns.mean_residual),
            inverse_scale=expand(columns.inverse_scale),
            variances=expand(columns.variances),
            feature_weights=expand(columns.feature_weights),
        )
        imputer = self.imputer and Imputer(
            expand(self.imputer[0], means), *map(expand, self.imputer[1:])
        )
        return self._replace(components=expand(self.components), columns=columns, imputer=imputer)

    def truncate(self, rule: int | float) -> "PCAModel":
        """Keep that many components, or enough for that fraction of the variance."""
        count = int(rule)
        if isinstance(rule, float):
            max_count = max(1, self.rank) if self.residual_variance == 0 else self.columns.n_kept
            count = min(max_count, count_for_fraction(self.compute_variance_ratios(), rule))
        if count > self.n_components:
            fraction = float(np.sum(self.variances)) / (self.total_variance or 1.0)
            raise ValueError(
                f"Cannot truncate to {rule}: the model has {self.n_components} components"
                + f", with {fraction:.2%} of the variance" * (fraction >= 0)
                + ". Fit again with more."
            )
        return self._replace(
            components=self.backend.copy(self.components[:count, :]),
            variances=self.variances[:count],
            residual_variance=self.residual_variance + float(np.sum(self.variances[count:])),
            is_residual_resolved=self.is_residual_resolved or count < self.rank,
        )

    def compute_covariance(self) -> Array:
        """Of X, under probabilistic PCA."""
        noise = self.compute_noise_variance()
        return self._compose_matrix(self.variances - noise, noise, 1)

    def compute_precision(self) -> Array:
        self.check_invertible("get_precision")
        is_partial = self.n_components < self.columns.n_kept
        inverse_noise = 1 / self.compute_noise_variance() if is_partial else 0
        return self._compose_matrix(1 / self.variances - inverse_noise, inverse_noise, -1)

    def check_invertible(self, method: str) -> None:
        rank = np.count_nonzero(self.get_variances())
        is_partial = self.n_components < self.columns.n_kept
        if rank < self.n_components or (is_partial and self.compute_noise_variance() == 0):
            raise ValueError(
                f"{method} needs an invertible covariance, but the data spans only {self.rank} of "
                f"its {self.columns.n_kept} dimensions. Keep fewer than {self.rank} components, or "
                "drop the redundant columns."
            )

    def compute_moments(self) -> MomentState:
        """The moments that a complete model was solved from."""
        columns, backend = self.columns, self.backend
        scatter = self._compose_matrix(self.variances * (columns.total_weight - 1), 0.0, 1)
        if not columns.center:
            mean = backend.asarray(columns.mean)
            if columns.feature_weights is not None:
                mean = mean * backend.xp.sign(backend.asarray(columns.feature_weights))
            scatter = backend.add_outer(scatter, -columns.total_weight * mean, mean)
        squares = columns.backend.asarray(backend.copy_diagonal(scatter))
        return MomentState(*columns[1:6], squares, scatter)

    def _compose_matrix(self, eigenvalues: Array, diagonal: float, scale_power: int) -> Array:
        """Wᵀ·diag(eigenvalues)·W + diagonal·I, with a power of the scale on both sides."""
        backend, xp = self.backend, self.backend.xp
        matrix = (self.components.T * backend.asarray(eigenvalues)) @ self.components
        if diagonal:
            matrix += diagonal * xp.eye(self.n_features, dtype=xp.float64, device=backend.device)
        if (factors := self.columns.compute_unit_factors(scale_power)) is None:
            return matrix
        factors = backend.asarray(factors)
        return matrix * factors * factors[:, None]
