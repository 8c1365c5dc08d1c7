"""What the eigensolvers cost, in the units of `Tuning`."""

from .._backends.tuning import Tuning


def get_operation_cost(tuning: Tuning, dtype: str) -> float:
    return tuning.float64_cost if dtype == "float64" else 1


def get_lanczos_block_size(tuning: Tuning, count: int) -> int:
    """Small blocks need fewer vectors, and large ones fewer steps."""
    return next(size for max_count, size in tuning.lanczos_block_sizes if count <= max_count)


def estimate_vector_count(count: int, block_size: int, is_flat: bool = False) -> int:
    """How many vectors Lanczos takes on a power-law spectrum, or on that of pure noise."""
    return 10 * count + 45 * block_size if is_flat else 3 * count + 5 * block_size


def get_max_basis_size(count: int, block_size: int) -> int:
    return 3 * count + 12 * block_size


def get_subspace_size(count: int) -> int:
    return count + max(24, 3 * count // 4)


def estimate_dense_cost(tuning: Tuning, size: int, count: int, dtype: str) -> float:
    return get_operation_cost(tuning, dtype) * tuning.estimate_eigh_cost(size, count)


def estimate_matvec_cost(tuning: Tuning, size: int, dtype: str) -> float:
    """Of one vector of a block times a square matrix."""
    return 2.6 * size**2 * get_operation_cost(tuning, dtype)


def estimate_lanczos_step_cost(
    tuning: Tuning, vector_cost: float, size: int, basis_size: int, block_size: int
) -> float:
    """Of applying the operator to a block, and orthogonalizing the image against the basis."""
    orthogonalization = size * (14 * basis_size + 40 * block_size + 1000)
    return block_size * (vector_cost + orthogonalization) + tuning.iteration_cost


def estimate_lanczos_cost(
    tuning: Tuning, vector_cost: float, size: int, count: int, dtype: str
) -> float:
    block_size = get_lanczos_block_size(tuning, count)
    n_vectors = estimate_vector_count(count, block_size)
    step = estimate_lanczos_step_cost(tuning, vector_cost, size, n_vectors // 2, block_size)
    checks = 2 * estimate_dense_cost(tuning, n_vectors, n_vectors, dtype)
    return n_vectors / block_size * step + checks


def estimate_subspace_cost(tuning: Tuning, size: int, count: int, n_products: int = 12) -> float:
    """Of that many float64 products, a Cholesky QR after every third, and a Rayleigh–Ritz step."""
    block_size = get_subspace_size(count)
    per_vector = estimate_matvec_cost(tuning, size, "float64") + 4 * size * block_size
    products = n_products * (block_size * per_vector + tuning.iteration_cost / 12)
    return products + estimate_dense_cost(tuning, block_size, block_size, "float64")


def estimate_iterative_cost(tuning: Tuning, size: int, count: int, dtype: str) -> float:
    """For a matrix in memory. Lanczos takes fewer operations, but many more small steps."""
    if not tuning.is_synchronous:
        return estimate_subspace_cost(tuning, size, count)
    return estimate_lanczos_cost(
        tuning, estimate_matvec_cost(tuning, size, dtype), size, count, dtype
    )
