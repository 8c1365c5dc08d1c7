"""JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from typing_extensions import override

from .base import Backend
from .settings import Result


def _is_x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def get_device_key(array: Any) -> Any:
    return array.device, _is_x64_enabled()


@functools.partial(jax.jit, donate_argnums=0)
def _set_rows(matrix: Any, start: int, rows: Any) -> Any:
    return jax.lax.dynamic_update_slice_in_dim(matrix, rows, start, axis=0)


class JaxBackend(Backend):
    library = "jax"

    def __init__(self, array: Any, get_backend: Callable[[Any], Backend]) -> None:
        super().__init__(array, get_backend)
        self.supports_float64 = _is_x64_enabled()

    @override
    def run_in_full_precision(self, function: Callable[..., Result], *args: Any) -> Result:
        with jax.default_matmul_precision("highest"):
            return super().run_in_full_precision(function, *args)

    @override
    def to_numpy(self, array: Any) -> Any:
        return np.asarray(array)

    @override
    def set_rows(self, matrix: Any, start: int, rows: Any) -> Any:
        return _set_rows(matrix, start, rows)
