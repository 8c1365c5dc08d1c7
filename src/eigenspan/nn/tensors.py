"""What the modules and the function need to know about a tensor."""

from typing import Any, cast

import torch
from torch import Tensor

from .._backends import Backend, get_backend
from .._dtypes import get_dtype_name
from .._sources.validation import check_dtype


def check_tensor(x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"Expected a tensor, got {type(x).__name__}. Convert it with torch.as_tensor, or use "
            "eigenspan.PCA, which takes any array."
        )
    if x.layout is not torch.strided or type(x) is not Tensor:
        if not torch.compiler.is_compiling():
            get_backend(x).prepare_input(x)  # Explains nested tensors and DTensors.
        if x.layout is not torch.strided:
            raise ValueError(
                f"Expected a dense tensor, got a {x.layout} one. Convert it with to_dense(), or "
                "use eigenspan.PCA, which takes sparse matrices."
            )
    if x.is_complex():
        check_dtype(get_dtype_name(x))


def get_device_backend(device: torch.device) -> Backend:
    return get_backend(torch.empty(0, device=device))


def to_tensor(backend: Backend, array: Any, dtype: str | None = None) -> Tensor:
    """`backend.asarray`, typed for a backend of torch."""
    return cast(Tensor, backend.asarray(array, dtype))


def get_block_elements(x: Tensor) -> int:
    """How much of x to convert or shift at a time. On a CPU that much stays in the cache."""
    return 2**19 if x.is_cpu else 2**26
