"""The decisions about size and cost, as pure functions."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from .._backends.blas import MIN_THREADED_SIZE
from .._backends.kernels import KernelTable, ProductKernel
from .._backends.tuning import Tuning
from .._dtypes import FLOAT32_EXACT_DTYPES
from .._linalg import costs
from .source import BlockSource, PassConfig

SolverName = Literal["covariance", "gram", "matrix_free"]
_DIRECT_SOLVERS: tuple[SolverName, ...] = ("covariance", "gram")

# The iteration must promise this much of a saving, since it falls back on a flat spectrum.
_MAX_ITERATIVE_COST_RATIO = 0.75
# A matrix-free fit takes longer than the sum of its terms: 1.1 to 1.5 times, near the switch.
_MATRIX_FREE_OVERHEAD = 1.15
# Below this size an eigensolve takes a few milliseconds, so repeating it costs little.
_MIN_EIGENSOLVER_BOUND_SIZE = 200
# Operations on the components that pay for waking BLAS's own threads.
_MIN_THREADED_OPERATIONS = 4e8
# Operations that pay for starting a worker thread.
_WORKER_OPERATIONS = 1.2e7
# Bytes of state that one worker, and all of them together, may hold.
_MAX_STATE_BYTES = 2**28
_MAX_TOTAL_STATE_BYTES = 2**30
# If memory allows fewer workers than this, BLAS's own threads are faster.
_MIN_WORKERS_ON_MANY_CORES = 16
# Up to this many operations per element, a pass spends much of its time outside BLAS.
_MAX_LIGHT_OPERATIONS = 100
_MAX_RANGES_PER_WORKER = 12
_MIN_BLOCKS_PER_RANGE = 2
# The state of a finished range is held until the earlier ranges have finished.
_MAX_PENDING_STATE_BYTES = 2**24
_SPARSE_BLOCK_ENTRIES = 2**20
# Memory is not checked for a problem that needs less than this.
NEGLIGIBLE_BYTES = 2**26


class ProblemSpec(NamedTuple):
    n_rows: int
    n_features: int
    n_components: int
    tuning: Tuning
    dtype: str = "float32"
    """Of the products."""
    density: float | None = None
    read_cost: float = 0.0
    memory_bytes: float = math.inf
    pass_bytes: tuple[float, float] = (0.0, 0.0)
    """As in `RemoteInfo`."""
    has_sparse_blocks: bool = True
    """False for deflated sparse data, of which only the products with vectors stay sparse."""


class Plan(NamedTuple):
    solver: SolverName
    fallback: SolverName | None = None
    """The direct solver that the matrix-free one falls back to."""
    fallback_cost: float = math.inf


def count_operations(source: BlockSource) -> float:
    """Of the smaller symmetric product, in multiples of a product that is too small to plan."""
    n_rows, n_features = source.shape
    return n_rows * n_features * min(source.shape) / max(1, source.backend.tuning.small_operations)


def is_small_product(source: BlockSource, kernel: ProductKernel) -> bool:
    """Whether the data is one block, whose product costs little beside planning a pass."""
    n_rows, n_features = source.shape
    operations = n_rows * n_features * (max(n_features, 64) + source.read_cost)
    if operations >= source.backend.tuning.small_operations or source.density is not None:
        return False
    is_plain = not kernel.uses_tensor_cores and not kernel.is_fused and not source.remote
    return is_plain and (
        kernel.dtype == "float64" or n_rows <= get_product_block_length(n_features, "float32")
    )


def is_small_and_tall(shape: tuple[int, int], tuning: Tuning) -> bool:
    """If so, no solver is faster than the covariance in float64."""
    return shape[1] <= shape[0] and shape[0] * shape[1] ** 2 < tuning.small_operations


def _is_eigensolver_bound(shape: tuple[int, int], count: int, tuning: Tuning) -> bool:
    """Whether float32 products would save under a tenth of the time of a second eigensolve."""
    size = min(shape)
    is_dense = tuning.is_synchronous and 4 * count > size >= _MIN_EIGENSOLVER_BOUND_SIZE
    saving = shape[0] * shape[1] * size * tuning.symmetric_product_cost
    return is_dense and 10 * saving < costs.estimate_dense_cost(tuning, size, count, "float64")


def plan_precisions(source: BlockSource, count: int) -> list[ProductKernel]:
    """The kernels to try in turn, for about `count` components."""
    table: KernelTable = source.backend.kernels
    # Where the product is a small part of a fit, float64 costs little on a device that has it.
    prefers_float64 = source.backend.supports_float64 and (
        count_operations(source) < 1
        or _is_eigensolver_bound(source.shape, count, source.backend.tuning)
    )
    # A failed float32 attempt would double the passes over a remote source.
    if prefers_float64 or source.remote or source.schema.input_dtype not in FLOAT32_EXACT_DTYPES:
        return [table.products[-1]]
    size, is_weighted = min(source.shape), source.weights.values is not None
    *single, double = (k for k in table.products if not k.explain_unsupported(size, is_weighted))
    if max(source.shape) < source.backend.tuning.min_rounded_terms:
        single = [kernel for kernel in single if not kernel.rounding_step]
    # A kernel that does not round is as accurate as those after it in float32, and faster.
    n_rounding = sum(kernel.rounding_step > 0 for kernel in single)
    return [*single[: n_rounding + 1], double]


def plan_unrounded_kernel(source: BlockSource) -> ProductKernel:
    """The fastest float32 kernel for a covariance whose errors are not checked afterward."""
    for kernel in source.backend.kernels.products:
        if not (
            kernel.rounding_step
            or kernel.explain_unsupported(source.shape[1], source.weights.values is not None)
        ):
            break
    return kernel


def prefers_serial_products(shape: tuple[int, int], n_components: int) -> bool:
    """Whether the matrices between the passes are too small to pay for BLAS's own threads."""
    is_light = n_components**2 * shape[1] < _MIN_THREADED_OPERATIONS
    return is_light and shape[0] * shape[1] > 2**15 and min(shape) < MIN_THREADED_SIZE


def describe_problem(
    source: BlockSource, count: int, dtype: str, density: float | None
) -> ProblemSpec:
    (n_rows, n_features), backend = source.shape, source.backend.for_dtype(dtype)
    is_large = 40 * min(n_rows, n_features) * n_features > NEGLIGIBLE_BYTES
    memory_bytes = backend.get_memory_bytes() if is_large or source.remote else math.inf
    sizes = n_rows, n_features, max(1, min(count, n_rows))
    spec = ProblemSpec(*sizes, backend.tuning, dtype, density, source.read_cost, memory_bytes)
    if density is not None and source.density is None:
        spec = spec._replace(has_sparse_blocks=False)
    return spec._replace(pass_bytes=source.remote.pass_bytes) if source.remote else spec


@functools.lru_cache(maxsize=64)  # Cross-validation repeats a shape.
def create_plan(spec: ProblemSpec) -> Plan:
    """The cheapest solver that fits in memory. Raises MemoryError if none does.

    Every cost is continuous in the problem's size, so two solvers take about as long where the
    choice switches between them.
    """
    n_rows, n_features, n_components, tuning = spec[:4]
    direct = [(estimate_cost(spec, name), name) for name in _DIRECT_SOLVERS if _fits(spec, name)]
    direct_cost, solver = min(direct, default=(math.inf, None))
    block_size = costs.get_lanczos_block_size(tuning, n_components)
    if (
        2 * costs.estimate_vector_count(n_components, block_size) <= min(n_rows, n_features)
        and _fits(spec, "matrix_free")
        and estimate_cost(spec, "matrix_free") < _MAX_ITERATIVE_COST_RATIO * direct_cost
    ):
        matvec_cost = costs.estimate_matvec_cost(tuning, n_features, spec.dtype)
        if solver == "covariance" and estimate_vector_cost(spec) < matvec_cost:
            # The same iteration is slower on the covariance, which pays only for a dense solver.
            direct_cost += costs.estimate_dense_cost(tuning, n_features, n_components, spec.dtype)
        return Plan("matrix_free", solver, direct_cost)
    if solver is None:
        raise make_memory_error(spec)
    return Plan(solver)


def estimate_vector_cost(spec: ProblemSpec) -> float:
    """Of multiplying one vector by the data and by its transpose."""
    n_elements = spec.n_rows * spec.n_features
    operation_cost = costs.get_operation_cost(spec.tuning, spec.dtype)
    block_size = costs.get_lanczos_block_size(spec.tuning, spec.n_components)
    if spec.density is not None:
        element_cost = 70 * operation_cost * spec.density + spec.read_cost / block_size
        return n_elements * element_cost + 200 * (spec.n_rows + spec.n_features)
    read_cost = spec.tuning.read_cost * operation_cost + spec.read_cost
    return n_elements * (4 * operation_cost + read_cost / block_size)


def estimate_cost(spec: ProblemSpec, solver: SolverName) -> float:
    n_rows, n_features, count, tuning, dtype, density, read_cost = spec[:7]
    n_elements, vector_cost = n_rows * n_features, estimate_vector_cost(spec)
    statistics_cost = n_elements * ((40 if density is None else 1000 * density) + read_cost)
    if solver == "matrix_free":
        lanczos_cost = costs.estimate_lanczos_cost(tuning, vector_cost, n_features, count, dtype)
        return _MATRIX_FREE_OVERHEAD * (statistics_cost + lanczos_cost)
    size = n_features if solver == "covariance" else n_rows
    term_cost = tuning.symmetric_product_cost if dtype == "float32" else 1.05 * tuning.float64_cost
    if density is not None and spec.has_sparse_blocks:
        term_cost = min(term_cost, 1500 * density**2)
    elif density is not None and solver == "covariance":  # It takes one product for each axis.
        term_cost = vector_cost / n_elements
    total = n_elements * (term_cost * size + tuning.conversion_cost + read_cost)
    total += tuning.accumulation_cost * size**2
    if solver == "gram":
        total += statistics_cost + n_elements * read_cost
        total += count * (vector_cost / 2 + 8 * count * n_features)
    return total + min(
        costs.estimate_iterative_cost(tuning, size, count, dtype),
        costs.estimate_dense_cost(tuning, size, count, dtype),
    )


def estimate_memory_bytes(spec: ProblemSpec, solver: SolverName) -> float:
    """Of the solver's own matrices, and of the data that its passes hold."""
    component_bytes = 32 * spec.n_components * spec.n_features + spec.pass_bytes[solver == "gram"]
    if solver == "matrix_free":
        block_size = costs.get_lanczos_block_size(spec.tuning, spec.n_components)
        n_vectors = costs.get_max_basis_size(spec.n_components, block_size) + 8 * block_size
        return component_bytes + 8 * spec.n_features * n_vectors
    size = spec.n_features if solver == "covariance" else spec.n_rows
    # A complete `eigh` holds a copy, the eigenvectors and twice as much workspace.
    return component_bytes + 8 * size**2 * (3 if 8 * spec.n_components < size else 5)


def _fits(spec: ProblemSpec, solver: SolverName) -> bool:
    return estimate_memory_bytes(spec, solver) <= 0.9 * spec.memory_bytes


def make_memory_error(spec: ProblemSpec) -> MemoryError:
    solver: SolverName = "covariance" if spec.n_features <= spec.n_rows else "gram"
    smaller = spec
    while smaller.n_components and not (_fits(smaller, solver) or _fits(smaller, "matrix_free")):
        smaller = smaller._replace(n_components=smaller.n_components * 3 // 4)
    count = smaller.n_components
    return MemoryError(
        f"{spec.n_components:,} components of a {spec.n_rows:,} × {spec.n_features:,} matrix need "
        f"{estimate_memory_bytes(spec, solver) / 1e9:,.1f} GB of working memory, and this device "
        f"has {spec.memory_bytes / 1e9:,.1f} GB. "
        + (f"n_components={count} would fit." if count else "Use fewer columns.")
    )


def get_product_block_length(size: int, dtype: str) -> int:
    """Rows in a block whose symmetric product is formed.

    A narrow block stays in the cache. A wide one needs enough rows to pay for adding its product.
    """
    if size < 64:
        return get_streaming_block_length(size)
    return 4096 if size <= 2048 or dtype == "float64" else 8192


def get_streaming_block_length(size: int) -> int:
    """Rows in a block that is used for little more than reading it."""
    return max(32, min(4096, 2**19 // size), 2**18 // max(size, 8) // 1024 * 1024)


def is_one_block(tuning: Tuning, n_elements: int, operations: float) -> bool:
    """Whether a function of rows is applied to all of them at once."""
    if tuning.max_block_length is not None:
        return 8 * n_elements <= tuning.block_bytes
    return 8 * n_elements <= tuning.block_bytes and operations < 2 * _WORKER_OPERATIONS


def plan_block_length(
    tuning: Tuning, config: PassConfig, shape: tuple[int, int], density: float | None
) -> int:
    """Rows or columns in a block."""
    n_across = shape[1 - config.axis]
    if density is not None:
        if config.densifies:
            return max(1, min(config.block_length, 2**22 // n_across))
        # A slice of columns costs a sweep of the whole matrix, so there are few of them.
        column_entries = config.axis * density * shape[0] * shape[1] / 8
        n_entries = max(_SPARSE_BLOCK_ENTRIES, config.state_bytes // 8, column_entries)
        length = int(n_entries / max(1.0, density * n_across))
        return max(1, min(length, 2**17, 2**22 // max(1, config.n_outputs)))
    row_bytes = max(n_across, config.n_outputs) * (8 if config.dtype == "float64" else 4)
    if tuning.max_block_length is None:
        block_bytes = max(tuning.block_bytes, 8 * config.state_bytes)
        return min(config.block_length, max(8, block_bytes // row_bytes))
    length = min(tuning.block_bytes // row_bytes, tuning.max_block_length)
    return length // 2048 * 2048 or max(1, length)


def plan_worker_count(
    config: PassConfig,
    shape: tuple[int, int],
    density: float | None,
    get_limit: Callable[[bool], int],
) -> int:
    """`get_limit` is `Backend.get_worker_limit`."""
    operations = shape[0] * shape[1] * config.operations
    is_sparse = density is not None and not config.densifies
    if is_sparse:  # A sparse operation takes as long as 20 dense ones.
        operations *= min(1.0, 20 * (density or 0))
    if operations < 2 * _WORKER_OPERATIONS or config.state_bytes > _MAX_STATE_BYTES:
        return 1
    limit = get_limit(config.operations > _MAX_LIGHT_OPERATIONS and not is_sparse)
    memory_limit = _MAX_TOTAL_STATE_BYTES // max(1, config.state_bytes)
    if memory_limit < min(limit, _MIN_WORKERS_ON_MANY_CORES):
        return 1
    n_useful = min(operations / _WORKER_OPERATIONS, shape[config.axis] / 64)
    return max(1, min(limit, memory_limit, int(n_useful)))


def plan_range_length(
    config: PassConfig, size: int, block_length: int, n_workers: int, has_random_access: bool
) -> int:
    """Rows or columns in one task of a pass.

    With several tasks per worker, a laptop's fast cores take more of them than its slow ones. A
    store gets one, since it decodes the chunks at the edges of a range twice.
    """
    n_blocks = size // block_length
    n_ranges = min(_MAX_RANGES_PER_WORKER, n_blocks // (n_workers * _MIN_BLOCKS_PER_RANGE))
    is_divisible = has_random_access and config.state_bytes <= _MAX_PENDING_STATE_BYTES
    if n_workers == 1 or n_ranges < 3 or not is_divisible:
        return math.ceil(size / n_workers)
    return n_blocks // (n_workers * n_ranges) * block_length
