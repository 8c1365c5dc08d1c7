"""The launch settings of each architecture, and the one function that launches a kernel."""

import math
from typing import Any, NamedTuple

import torch

from ..._dtypes import get_dtype_name
from ..array import KernelError

TILE_SIZE = 128
"""Of the square tiles of a symmetric product."""


class Launch(NamedTuple):
    step: int
    """Terms of the sum that one iteration of the kernel's loop covers."""
    num_warps: int
    num_stages: int
    occupancy: int = 1
    """Programs per multiprocessor."""


class LaunchSettings(NamedTuple):
    product: Launch
    integer_product: Launch
    narrow_products: dict[int, Launch]
    """By the size of the tile."""
    affine: Launch
    accumulation_length: int
    """Terms after which a tensor-core accumulator, which truncates, is added to a float32 one."""
    uses_descriptors: bool
    """Whether operands are loaded by the tensor memory accelerator."""
    max_affine_width: float
    """An affine map with more inputs and outputs than this is faster in plain float32."""
    min_fixed_point_sizes: dict[int, int]
    """By the number of digits: from which size they are faster than a float64 product."""
    convert: Launch = Launch(step=16, num_warps=4, num_stages=1, occupancy=16)
    mirror: Launch = Launch(step=32, num_warps=4, num_stages=1)
    buffer_bytes: int = 2**29
    """Of converted operands."""


# GeForce and workstation GPUs have 99 kB of shared memory, and float64 at 1/64 of float32's rate.
_CONSUMER = LaunchSettings(
    product=Launch(32, 8, 4),
    integer_product=Launch(64, 8, 4),
    narrow_products={16: Launch(128, 2, 3, 4), 32: Launch(128, 4, 3, 2), 64: Launch(64, 4, 3, 2),
                     128: Launch(32, 8, 3)},
    affine=Launch(32, 8, 2),
    accumulation_length=512,
    uses_descriptors=False,
    max_affine_width=32,
    min_fixed_point_sizes={3: 64, 4: 64, 5: 64},
)  # fmt: skip
_A100 = _CONSUMER._replace(
    product=Launch(64, 8, 4),
    integer_product=Launch(128, 8, 4),
    affine=Launch(32, 8, 3),
    max_affine_width=math.inf,
    min_fixed_point_sizes={3: 384, 4: 384, 5: 1024},
)
_HOPPER = _A100._replace(
    product=Launch(64, 8, 5),
    narrow_products={16: Launch(128, 2, 3, 8), 32: Launch(128, 4, 3, 4), 64: Launch(64, 4, 3, 3),
                     128: Launch(64, 8, 3)},
    accumulation_length=1024,
    uses_descriptors=True,
    min_fixed_point_sizes={3: 1024, 4: 2048},
)  # fmt: skip
_SETTINGS_BY_CAPABILITY = {(8, 0): _A100, (9, 0): _HOPPER, (10, 0): _HOPPER}


class Device(NamedTuple):
    settings: LaunchSettings
    n_multiprocessors: int


def get_launch_settings(capability: tuple[int, int]) -> LaunchSettings:
    return _SETTINGS_BY_CAPABILITY.get(capability, _CONSUMER)


def launch(kernel: Any, n_programs: int, settings: Launch, *args: Any, **constants: Any) -> None:
    options = {"num_warps": settings.num_warps, "num_stages": settings.num_stages}
    try:
        kernel[(n_programs,)](*args, STEP=settings.step, **constants, **options)
    except Exception as error:  # From Triton, ptxas, the C compiler or the driver.
        reason = f"{type(error).__name__}: {str(error)[-200:]}"
        raise KernelError(f"{kernel.__name__} failed with {reason}") from error


def is_supported_dtype(name: str) -> bool:
    """Not every architecture can load float8."""
    return not name.startswith("float8")


def to_supported_dtype(values: Any) -> Any:
    if values.dtype == torch.bool:
        return values.view(torch.uint8)
    return values if is_supported_dtype(get_dtype_name(values)) else values.bfloat16()


def get_alignments(matrix: Any) -> tuple[int, int]:
    """Per axis: if it is contiguous, a power of two that divides its length and the other stride.

    The compiler vectorizes loads only where it knows that, and by itself it sees only 16.
    """
    (n_rows, n_columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    if column_stride == 1:
        return 1, math.gcd(n_columns, row_stride, 8)
    return math.gcd(n_rows, column_stride, 8) if row_stride == 1 else 1, 1


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
