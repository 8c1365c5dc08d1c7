"""The values that missing cells get: a center, plus a regression on the row's observed cells."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._backends import HOST, Array, Backend
from .._backends.kernels import AffineMap
from .._dtypes import EPSILON
from .columns import ColumnTransform

# Shrinking by at least this keeps the system of a row with few observed cells solvable.
MAX_SHRINKAGE_FACTOR = 1 - 1e-11
_MAX_TABLE_ELEMENTS = 2**24

np = HOST.xp


class Imputer(NamedTuple):
    """Completes y = (x − center) · inverse_scale so that its missing cells equal those of y·AᵀA.

    With A = `factors`, those cells are z·A, where (I − A_M·A_Mᵀ)·zᵀ = A_O·y_Oᵀ for the missing
    columns M and the observed columns O. Without `factors` they are 0.
    """

    center: Array
    inverse_scale: Any = None
    factors: Any = None
    """(k, d), on the host: the components, each times the root of its shrinkage factor."""


def create_imputer(
    columns: ColumnTransform, variances: Array, components: Array, next_variance: float = math.inf
) -> Imputer:
    """Each component shrinks by 1 − σ²/λ, with the noise variance σ² of Josse and Husson (2016).

    σ² is at most `next_variance`, the largest variance that is left out.
    """
    count, n_rows, n_columns = variances.shape[0], columns.total_weight, columns.n_varying
    if not 0 < count < n_columns:  # Every completion would fit equally well.
        return Imputer(HOST.asarray(columns.mean))
    n_free, noise = n_rows - columns.center, 0.0
    if count < n_free:
        noise = max(columns.total_variance - float(np.sum(variances)), 0.0)
        noise *= n_rows * n_columns / min(n_columns, n_free)
        noise = min(noise / ((n_free - count) * (n_columns - count)), next_variance)
    noise += 64 * EPSILON * columns.total_variance
    shrinkage = np.clip(1 - noise / np.maximum(variances, noise), 0, MAX_SHRINKAGE_FACTOR)
    center, components = HOST.import_arrays(columns.subtract_from_center(None), components)
    inverse_scale = columns.apply_scale(np.ones(columns.n_features))
    return Imputer(center, inverse_scale, components * np.sqrt(shrinkage)[:, None])


class BlockFiller:
    """An `Imputer`, prepared to return blocks in `dtype`. Its regression is in float64."""

    def __init__(self, imputer: Imputer, backend: Backend, dtype: str, marker: float | None):
        self._backend, self._dtype, self._marker = backend.for_dtype(dtype), dtype, marker
        self._backend64 = backend = backend.for_dtype("float64")
        center, inverse_scale, factors = imputer
        self.n_factors = 0 if factors is None else factors.shape[0]
        if factors is None:
            self._center = self._backend.asarray(center, dtype)
            return
        self._center, self._factors, self._encoder, self._decoder = backend.import_arrays(
            center, factors, factors * inverse_scale, (factors * invert_nonzero(inverse_scale)).T
        )
        pairs, positions = np.triu_indices(self.n_factors), np.empty((self.n_factors,) * 2, int)
        positions[pairs] = positions.T[pairs] = np.arange(pairs[0].shape[0])
        self._pairs = [backend.asarray(each) for each in pairs]
        self._positions = backend.asarray(positions.ravel())

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_table"}

    @property
    def operations(self) -> float:
        """Per element of a block."""
        return 40 + (self.n_factors and 400 + 2 * self.n_factors**2)

    def fill(self, block: Array, span: slice = slice(None), latent: Array | None = None) -> Array:
        """A copy without missing cells. A block of some columns needs its rows' `latent`."""
        if not self.n_factors:
            return self._backend.fill_missing(block, self._marker, self._center[span])
        latent = self.compute_latent(block) if latent is None else latent
        decoder = AffineMap(self._dtype, None, (self._decoder[span, :],), self._center[span])
        return self._backend.fill_from_latent(block, self._marker, latent, decoder)

    def compute_latent(self, block: Array) -> Array:
        """The z of each row that has a missing cell. The other rows' are arbitrary."""
        n_rows, n_columns = block.shape
        max_elements = self._backend64.tuning.block_bytes // 16
        step = max(32, max_elements // max(n_columns, self.n_factors**2))
        parts = (block[start : min(start + step, n_rows), :] for start in range(0, n_rows, step))
        return self._backend64.xp.concat([*map(self._solve, parts)])

    def _solve(self, block: Array) -> Array:
        backend, xp, center = self._backend64, self._backend64.xp, self._center
        values = backend.subtract(block, None, "float64")
        shift = backend.restrict_shift(values, center)
        rows = backend.subtract(
            backend.fill_missing(values, self._marker, center), shift, "float64"
        )
        bias = self._encoder @ (-center if shift is None else shift - center)
        right_sides = backend.project(rows, self._encoder, bias)
        is_missing, positions = backend.find_missing(values, self._marker), None
        if backend.tuning.is_synchronous:  # Complete rows need no system.
            is_incomplete = backend.any_in_rows(is_missing)
            (indices,) = xp.nonzero(is_incomplete)
            if indices.shape[0] == 0:
                return right_sides
            if indices.shape[0] < block.shape[0]:
                counts = xp.cumulative_sum(xp.astype(is_incomplete, xp.int64))
                positions = counts - xp.sign(counts)
                is_missing = backend.take_rows(is_missing, indices)
                right_sides = xp.take(right_sides, indices, axis=0)
        indicators = backend.subtract(is_missing, None, "float64")
        tables = [self._table] if self._table is not None else self._iterate_tables()
        entries = xp.concat([backend.project(indicators, table) for table in tables], axis=1)
        shape = indicators.shape[0], self.n_factors, self.n_factors
        matrices = xp.reshape(xp.take(entries, self._positions, axis=1), shape)
        matrices = xp.eye(self.n_factors, dtype=xp.float64, device=backend.device) - matrices
        latent = xp.linalg.solve(matrices, right_sides[..., None])[..., 0]
        return latent if positions is None else xp.take(latent, positions, axis=0)

    def _iterate_tables(self) -> Iterator[Array]:
        """The elementwise products of each pair of factors, a bounded number at a time."""
        backend, n_pairs = self._backend64, self._pairs[0].shape[0]
        step = max(1, _MAX_TABLE_ELEMENTS // self._factors.shape[1])
        for start in range(0, n_pairs, step):
            span = slice(start, min(start + step, n_pairs))
            table, other = (backend.xp.take(self._factors, i[span], axis=0) for i in self._pairs)
            table *= other
            yield backend.prepare_vectors(table)

    @functools.cached_property
    def _table(self) -> Array | None:
        is_small = self._pairs[0].shape[0] * self._factors.shape[1] <= _MAX_TABLE_ELEMENTS
        return next(self._iterate_tables()) if is_small else None


def invert_nonzero(values: Array) -> Array:
    """On the host; 0 stays 0."""
    return 1 / np.where(values == 0, math.inf, values)
