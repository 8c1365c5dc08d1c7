"""The data without its dominant components: the last precision level.

A covariance resolves variances only to a fraction of the largest. Once the dominant components are
projected out of the rows, they add no error to the trailing ones, and any solver can find those.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NoReturn

from typing_extensions import override

from .._backends import HOST, Array, get_backend
from .._backends.kernels import Block, ProductKernel
from .._backends.settings import Result
from .._dtypes import EPSILON
from .._linalg.orthogonal import generate_start_vectors, orthonormalize_cholesky, project_out
from . import planner
from .columns import ColumnTransform, Scaling
from .error_bounds import RESOLUTION, Spectrum
from .moments import MomentEstimate, MomentState
from .operators import CovarianceOperator
from .problem import Problem
from .source import PassConfig, Schema

_N_TRACE_VECTORS = 8
_PANEL_WIDTH = 64

np = HOST.xp


def separate_components(
    operator: CovarianceOperator, spectrum: Spectrum, n_dominant: int
) -> tuple[Array, Array | None]:
    """The dominant vectors, and the trailing ones if they are fewer and span the rest.

    A covariance's eigenvectors leak dominant variance into trailing directions. One product with
    the data, from whichever side has fewer vectors, measures that, and a small rotation removes it.
    """
    backend = operator.float64_backend
    vectors = backend.asarray(spectrum.eigenvectors)
    dominant, trailing = vectors[:n_dominant, :], vectors[n_dominant:, :]
    if 0 < trailing.shape[0] < n_dominant and _spans_varying_columns(vectors, operator.columns):
        leak = operator.matmat(trailing) @ dominant.T
        leak = leak / backend.asarray(spectrum.eigenvalues[:n_dominant])
        return (
            orthonormalize_cholesky(backend, dominant + leak.T @ trailing),
            orthonormalize_cholesky(backend, trailing - leak @ dominant),
        )
    if n_dominant == 0:
        return dominant, None
    return backend.xp.linalg.qr(operator.matmat(dominant).T)[0].T, None


def _spans_varying_columns(vectors: Array, columns: ColumnTransform) -> bool:
    """An eigensolver may return a constant column's axis for a direction that it cannot resolve."""
    backend = get_backend(vectors)
    if columns.inverse_scale is not None:
        vectors = vectors * backend.xp.sign(backend.asarray(columns.inverse_scale))
    return abs(float(backend.xp.sum(vectors * vectors)) - columns.n_varying) < 1e-11


def create_deflated_problem(
    operator: CovarianceOperator, dominant: Array, trailing: Array | None, null_variance: float
) -> Problem:
    """A total variance below `null_variance` need not be computed accurately."""
    source = DeflatedSource(operator, dominant, trailing)
    if operator.source.density is not None and trailing is None:
        source.read_cost = operator.source.read_cost  # Its products read the original rows.
        return _SparseDeflatedProblem(source, operator, dominant, null_variance)
    return Problem(source, Scaling(operator.columns.center))


class DeflatedSource:
    """Y less its part along `dominant`, in the coordinates of `trailing` if that is given."""

    density: float | None = None
    diagonal_moments: MomentState | None = None

    def __init__(
        self, operator: CovarianceOperator, dominant: Array, trailing: Array | None
    ) -> None:
        self._operator, self._dominant, self._trailing = operator, dominant, trailing
        self._source = source = operator.source
        self.shape = source.shape if trailing is None else (source.shape[0], trailing.shape[0])
        self.schema = Schema(self.shape[1], "float64", source.schema.output_backend)
        self.backend, self.weights = operator.float64_backend, source.weights
        # However few its columns are, each row is computed from a whole row of the data.
        row_cost = source.shape[1] * (source.read_cost + 100 + 8 * dominant.shape[0])
        self.read_cost = row_cost / self.shape[1]
        self.remote = source.remote
        self._score_map = None if trailing is None else operator.create_score_map(trailing)

    @cached_property
    def _scores(self) -> Array:
        vectors = self._dominant if self._trailing is None else self._trailing
        return self._operator.compute_scores(vectors)

    def _deflate(self, block: Block, axis: int) -> Block:
        backend = self._operator.backend
        if self._score_map is not None:
            values = backend.kernels.apply_affine(backend, block.values, self._score_map)
        elif axis == 0:
            values = project_out(self._operator.densify(block, axis), self._dominant)
        else:
            values = self._operator.densify(block, axis)
            values = values - self._scores @ self._dominant[:, block.span]
        return block._replace(values=values)

    def sample_rows(self, n_rows: int) -> Block:
        return self._deflate(self._source.sample_rows(n_rows), 0)

    def reduce_blocks(
        self,
        work: Callable[[Iterator[Block]], Result],
        merge: Callable[[Result, Result], Result],
        config: PassConfig,
    ) -> Result:
        length = config.block_length
        if config.axis == 1:
            scores = self._scores  # A pass of its own, before any worker needs it.
            if self._trailing is not None:
                return work(iter([Block(scores, self.weights.values, slice(0, self.shape[1]))]))
        if self._trailing is not None:
            length = min(
                length, max(256, planner.get_streaming_block_length(self._source.shape[1]))
            )
        return self._source.reduce_blocks(
            lambda blocks: work(self._deflate(block, config.axis) for block in blocks),
            merge,
            config._replace(
                block_length=length,
                operations=config.operations + 100,
                densifies=self._trailing is None,
                n_outputs=max(config.n_outputs, self.shape[1] * (self._trailing is not None)),
                is_fused=False,
            ),
        )

    def raise_non_finite_error(self) -> NoReturn:
        self._source.raise_non_finite_error()


class _DeflatedOperator(CovarianceOperator):
    """Projects the vectors instead of the rows, which is as accurate and keeps the rows sparse."""

    def __init__(self, operator: CovarianceOperator, dominant: Array) -> None:
        vars(self).update(vars(operator))
        self._dominant = dominant
        self.mean_squares = operator.get_mean_squares()

    @override
    def get_mean_squares(self) -> Array:
        return self.mean_squares

    @override
    def matmat(self, vectors: Array, sample: Block | None = None) -> Array:
        vectors = project_out(project_out(vectors, self._dominant), self._dominant)
        return project_out(super().matmat(vectors), self._dominant)

    @override
    def compute_variances_along(self, vectors: Array) -> Array:
        vectors = project_out(project_out(vectors, self._dominant), self._dominant)
        return super().compute_variances_along(vectors)


class _SparseDeflatedProblem(Problem):
    """Its moments and products cost in proportion to the stored entries."""

    has_relative_errors = False

    def __init__(
        self,
        source: DeflatedSource,
        operator: CovarianceOperator,
        dominant: Array,
        null_variance: float,
    ) -> None:
        super().__init__(source, Scaling(operator.columns.center))
        self.density = operator.source.density
        self._original, self._operator = operator, _DeflatedOperator(operator, dominant)
        self._dominant, self._null_variance = dominant, null_variance

    def _apply_to_axes(self, function: Callable[[Array], Array], indices: Array) -> Array:
        def apply(panel: Array) -> Array:
            return function((panel[:, None] == np.arange(self.source.shape[1])).astype(np.float64))

        starts = range(0, indices.shape[0], _PANEL_WIDTH)
        return np.concat([apply(indices[start : start + _PANEL_WIDTH]) for start in starts])

    @cached_property
    def _variances(self) -> Array:
        """The diagonal of P·C·P. Only a column whose terms cancel takes a product of its own."""
        dominant, original = self._dominant, self._original.columns.variances
        n_features, is_varying = original.shape[0], original > 0
        vectors = generate_start_vectors(HOST, _N_TRACE_VECTORS, n_features)
        trace = 12 * float(np.mean(self._operator.compute_variances_along(vectors)))
        if trace < self._null_variance / 4:
            return is_varying * (trace / n_features)
        images = self._original.matmat(dominant) if dominant.shape[0] else dominant
        explained = np.sum((2 * images - (images @ dominant.T) @ dominant) * dominant, axis=0)
        variances = np.maximum(original - explained, EPSILON**2 * original)
        allowed_error = max(1e-10 * trace, RESOLUTION / 8 * (trace * np.sum(original)) ** 0.5)
        order = np.argsort(original)
        inexact = order[32 * EPSILON * np.cumulative_sum(original[order]) > allowed_error]
        if inexact.shape[0]:
            exact = self._apply_to_axes(self._operator.compute_variances_along, inexact)
            variances[inexact] = np.maximum(exact, EPSILON**2 * original[inexact])
        return variances

    def _create_estimate(self, variances: Array, scatter: Array | None) -> MomentEstimate:
        columns, zeros = self._original.columns, np.zeros_like(variances)
        squares = variances * (columns.total_weight - 1)
        moments = MomentState(*columns[1:3], "float64", zeros, zeros, squares, scatter)
        # An image is a sum of products of the original columns and the deflated scores.
        error_scales = np.sqrt(abs(variances)) * np.sqrt(self._original.get_mean_squares()) / 16
        return MomentEstimate(moments, HOST.kernels.products[-1], error_scales)

    @override
    def get_diagonal_moments(self, dtype: str) -> MomentEstimate:
        return self._create_estimate(self._variances, None)

    @override
    def compute_moments(self, kernel: ProductKernel, force_shift: bool) -> MomentEstimate:
        matrix = self._apply_to_axes(self._operator.matmat, np.arange(self.source.shape[1]))
        scatter = (matrix + matrix.T) * ((self.source.weights.total - 1) / 2)
        return self._create_estimate(HOST.copy_diagonal(matrix), scatter)

    @override
    def create_operator(self, columns: ColumnTransform, dtype: str) -> CovarianceOperator:
        self._operator.mean_squares = columns.variances
        return self._operator
