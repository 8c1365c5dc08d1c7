"""The constants that the planner needs to know about a kind of device.

A cost is the number of float32 operations of a large product that take the same time. The CPU's
costs were fitted on two cores with AVX2, and the GPU's on an H100. They are constants, so that no
result depends on a timing.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple


class Tuning(NamedTuple):
    is_synchronous: bool
    """Whether reading a value back is free, so that an algorithm may branch on it."""
    small_operations: float
    """A product of fewer operations costs less than planning it. It is computed in float64."""
    float64_cost: float
    """Of an operation in float64."""
    symmetric_product_cost: float
    """Of one term of a float32 symmetric product."""
    conversion_cost: float
    """Of preparing one element for that product."""
    accumulation_cost: float
    """Of summing and finalizing one entry of that product."""
    read_cost: float
    """Of reading one float32 element twice, for a product with a block of vectors."""
    iteration_cost: float
    """The fixed cost of one step of an iterative eigensolver."""
    estimate_eigh_cost: Callable[[int, int], float]
    """From the size of the matrix and the number of eigenpairs."""
    lanczos_block_sizes: tuple[tuple[int, int], ...]
    """Pairs of a number of eigenpairs and the block size for up to that many."""
    block_bytes: int
    """Of a block of data, after conversion."""
    max_block_length: int | None
    """Rows in a block. None means the length at which the pass's data stays in the CPU's cache."""
    buffer_elements: int
    """Small batches are concatenated up to this size before they are multiplied."""
    min_buffer_rows: int = 4096
    """Or this many rows, which pay for adding a d × d product to the sums."""
    min_rounded_terms: int = 2**16
    """A shorter sum seldom averages out the errors of stochastic rounding."""
    max_host_matrix_size: int = 0
    """A symmetric matrix up to this size is decomposed faster on the host."""
    max_host_vector_size: int = 0
    """Per-column vectors up to this size are processed faster on the host."""
    max_eigh_size: int = sys.maxsize
    """A larger matrix is decomposed on the host."""
    min_scipy_size: int = 0
    """A smaller matrix is decomposed by NumPy, which saves importing SciPy."""


def _estimate_lapack_cost(size: int, count: int) -> float:
    return (4 * size + 6 * count + 2500 + 2500 * (10 * count > size)) * size**2


def _estimate_cusolver_cost(size: int, count: int) -> float:
    return 5e8 * size + 60 * size**3


CPU = Tuning(
    is_synchronous=True,
    small_operations=2e7,
    float64_cost=2,
    symmetric_product_cost=1.05,
    conversion_cost=0,
    accumulation_cost=1500,
    read_cost=26,
    iteration_cost=1e8,
    estimate_eigh_cost=_estimate_lapack_cost,
    lanczos_block_sizes=((10, 8), (64, 16), (sys.maxsize, 32)),
    block_bytes=2**23,
    max_block_length=None,
    buffer_elements=2**19,
)
# An unknown library may add a block's partial products sequentially, which limits the length.
PORTABLE = CPU._replace(block_bytes=3 * 2**27, max_block_length=2**18)
GPU = Tuning(
    is_synchronous=False,
    small_operations=1e9,
    float64_cost=1,
    symmetric_product_cost=0.4,
    conversion_cost=500,
    accumulation_cost=0,
    read_cost=130,
    iteration_cost=6e10,
    estimate_eigh_cost=_estimate_cusolver_cost,
    lanczos_block_sizes=((128, 32), (sys.maxsize, 64)),
    block_bytes=3 * 2**27,
    max_block_length=sys.maxsize,
    buffer_elements=2**26,
    max_host_matrix_size=224,
    max_host_vector_size=2**15,
    max_eigh_size=25_000,  # cuSOLVER fails on larger matrices.
)
