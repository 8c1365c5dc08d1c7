"""Regularized iterative PCA (Josse and Husson, 2016), as a fixed point of an `Imputer`.

The textbook loop alternates a PCA of the filled matrix with one update of the missing cells. Here a
round is one pass, which solves each row's cells for the current imputer and multiplies the filled
rows by a few vectors from the last rounds. The fixed point is the same.
"""

import math
from collections.abc import Iterator

from .._backends import HOST, Array
from .._backends.kernels import Block, BlockTransform, sum_partials, transform_block
from .._dtypes import EPSILON
from .._linalg.orthogonal import generate_start_vectors
from . import planner
from .columns import ColumnTransform, Scaling, compute_column_transform
from .imputation import MAX_SHRINKAGE_FACTOR, BlockFiller, Imputer, create_imputer, invert_nonzero
from .model import PCAModel
from .moments import MomentState
from .operators import CovarianceOperator, add_tuples
from .source import BlockSource, PassConfig

MAX_ITERATIONS = 500
# On the root mean square change of a round's fitted values, in deviations of their columns.
TOLERANCE = 1e-7
_N_OVERSAMPLES = 4
_HISTORY_LENGTH = 6

np = HOST.xp


def find_imputer(
    source: BlockSource, marker: float | None, scaling: Scaling, start: PCAModel
) -> tuple[Imputer, int, float]:
    """From the model of the mean-filled data: the imputer, its rounds, and its last change."""
    columns, count = start.columns, start.n_components
    imputer = create_imputer(columns, start.variances, start.components)
    if imputer.factors is None:
        return imputer, 1, 0.0
    extra = generate_start_vectors(HOST, _N_OVERSAMPLES, columns.n_features)
    basis = vectors = np.concat([HOST.asarray(start.components), extra])
    mixer = _AndersonMixer(imputer, HOST.asarray(columns.variances))
    for n_iterations in range(1, MAX_ITERATIONS + 1):  # noqa: B007
        basis = np.linalg.qr(basis.T)[0].T
        filler = BlockFiller(imputer, source.backend, "float64", marker)
        columns, images, products = _multiply_filled(source, filler, scaling, columns, basis)
        variances, eigenvectors = _approximate_eigenpairs(images, products)
        updated = create_imputer(
            columns, variances[:count], eigenvectors[:count], float(variances[count])
        )
        loadings = eigenvectors[:count] * np.sqrt(variances[:count, None])
        if (change := mixer.measure_change(imputer, updated, loadings)) <= TOLERANCE:
            break
        imputer = mixer.extrapolate(imputer, updated)
        # As in LOBPCG, the previous vectors add the direction in which the current ones move.
        previous, vectors = vectors, eigenvectors[: count + _N_OVERSAMPLES]
        basis = np.concat([vectors, previous])
    return updated, n_iterations, change


def _multiply_filled(
    source: BlockSource, filler: BlockFiller, scaling: Scaling, last: ColumnTransform, basis: Array
) -> tuple[ColumnTransform, Array, Array]:
    """The columns of the filled data, and B·C and B·C·Bᵀ on the host for the covariance C of its Y.

    B is `basis`, rescaled from the Y of the `last` columns to the new one.
    """
    operator = CovarianceOperator(source, last, "float64")
    backend, shift, (_, total_weight, n_rows) = operator.backend, operator.shift, source.weights
    affine = operator.create_score_map(basis)._replace(shift=None)

    def compute_partial(block: Block) -> tuple[Array, ...]:
        block = block._replace(values=backend.subtract(filler.fill(block.values), shift, "float64"))
        values, sqrt_weights = transform_block(backend, block, BlockTransform("float64"))
        sums = backend.sum_column_squares(values), backend.sum_columns(values, sqrt_weights)
        return *backend.kernels.apply_covariance(backend, block, affine), *sums

    def work(blocks: Iterator[Block]) -> tuple[Array, ...]:
        return sum_partials(backend, map(compute_partial, blocks))

    n_vectors, n_features = basis.shape
    length = planner.get_streaming_block_length(n_features)
    operations = filler.operations + 4 * n_vectors
    config = PassConfig("float64", length, operations, 12 * n_features, n_outputs=n_vectors)
    images, score_sums, squares, sums, shift_on_host = HOST.import_arrays(
        *source.reduce_blocks(work, add_tuples, config), shift
    )
    origin = np.zeros(n_features) if shift is None else shift_on_host
    residual, dtype = sums / total_weight, source.schema.input_dtype
    moments = MomentState(
        total_weight, n_rows, dtype, origin, residual, squares - sums * residual, None
    )
    columns = compute_column_transform(moments, scaling)
    images = images - score_sums[:, None] * columns.subtract_from_center(origin)
    images /= total_weight - 1
    return columns, columns.apply_scale(images), images @ last.apply_scale(basis).T


def _approximate_eigenpairs(images: Array, products: Array) -> tuple[Array, Array]:
    """Those of the Nyström approximation, which is exact for the eigenvectors that B spans."""
    values, rotation = np.linalg.eigh(products)
    values = np.maximum(values, 16 * EPSILON * values[-1])
    vectors, roots, _ = np.linalg.svd(images.T @ (rotation / np.sqrt(values)), full_matrices=False)
    return roots**2, vectors.T


class _AndersonMixer:
    """Extrapolates from the last rounds to the imputer with the least residual (Anderson, 1965)."""

    def __init__(self, origin: Imputer, variances: Array) -> None:
        self._origin, self._total_variance = origin, float(np.sum(variances))
        self._deviations = np.sqrt(variances + 1e-10 * self._total_variance)
        self._history: list[tuple[Array, Array]] = []
        """Pairs of an updated imputer and its residual, as vectors."""

    def measure_change(self, old: Imputer, new: Imputer, loadings: Array) -> float:
        changes = (loadings @ new.factors.T) @ new.factors - (
            loadings @ old.factors.T
        ) @ old.factors
        # A center at a large offset cannot settle within its own spacing.
        moves = np.maximum(abs(new.center - old.center) - 4 * EPSILON * abs(new.center), 0)
        squares = np.sum(changes**2, axis=0) + (moves * new.inverse_scale) ** 2
        return math.sqrt(np.mean(squares / self._deviations**2))

    def extrapolate(self, old: Imputer, new: Imputer) -> Imputer:
        # Only AᵀA matters, so the new factors are rotated onto the old ones.
        left, _, right = np.linalg.svd(old.factors @ new.factors.T)
        updated = self._pack(new._replace(factors=left @ right @ new.factors))
        residual = updated - self._pack(old)
        if self._history and np.linalg.norm(residual) > np.linalg.norm(self._history[-1][1]):
            self._history.clear()  # Otherwise it could converge to a saddle point.
        differences = [residual - each for _, each in self._history]
        products = np.array([[a @ b for a in differences] for b in [*differences, residual]])
        mixed = updated * 1
        if differences:
            coefficients = np.linalg.lstsq(products[:-1], products[-1], rcond=1e-12)[0]
            for coefficient, (earlier, _) in zip(coefficients, self._history, strict=True):
                mixed -= coefficient * (updated - earlier)
        self._history = [*self._history[1 - _HISTORY_LENGTH :], (updated, residual)]
        return self._unpack(mixed)

    def _pack(self, imputer: Imputer) -> Array:
        """As one vector whose parts have comparable norms."""
        center, inverse_scale, _ = self._origin
        offsets = (imputer.center - center) * inverse_scale / math.sqrt(self._total_variance)
        ratios = imputer.inverse_scale * invert_nonzero(inverse_scale)
        logs = np.log(np.where(ratios > 0, ratios, 1.0)) / math.sqrt(center.shape[0])
        return np.concat([offsets, logs, np.ravel(imputer.factors)])

    def _unpack(self, vector: Array) -> Imputer:
        center, inverse_scale, _ = self._origin
        rows = np.reshape(vector, (-1, center.shape[0]))
        center = center + rows[0] * invert_nonzero(inverse_scale) * math.sqrt(self._total_variance)
        inverse_scale = inverse_scale * np.exp(rows[1] * math.sqrt(center.shape[0]))
        shrinkage, rotation = np.linalg.eigh(rows[2:] @ rows[2:].T)
        limits = np.sqrt(MAX_SHRINKAGE_FACTOR / np.maximum(shrinkage, MAX_SHRINKAGE_FACTOR))
        return Imputer(center, inverse_scale, (rotation * limits) @ rotation.T @ rows[2:])
