"""NumPy as an Array API namespace, without the Python wrappers around its most-used reductions.

Those take a tenth of the time of a 1,000 × 20 fit. Each replacement gives NumPy's own result.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np


def _create_reduction(ufunc: Any) -> Any:
    def reduce(array: Any, axis: int | None = None, keepdims: bool = False, **options: Any) -> Any:
        return ufunc.reduce(array, axis, None, None, keepdims, **options)

    return reduce


REPLACEMENTS = {
    "sum": _create_reduction(np.add),
    "max": _create_reduction(np.maximum),
    "any": _create_reduction(np.logical_or),
    "all": _create_reduction(np.logical_and),
    "argmax": np.ndarray.argmax,
}
namespace: Any = SimpleNamespace(**vars(np) | REPLACEMENTS)
