"""Finds the backend of an array, or of the user's `device` option."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import array_api_compat
import numpy as np

from .base import Backend
from .numpy import NumPyBackend

_LIBRARIES_BY_PACKAGE = {
    "numpy": "numpy",
    "scipy": "scipy",
    "torch": "torch",
    "cupy": "cupy",
    "cupyx": "cupy",
    "jax": "jax",
    "jaxlib": "jax",
}


def _find_library(array_type: type) -> str | None:
    """The library that an array class belongs to, found without importing any."""
    packages = (base.__module__.partition(".")[0] for base in array_type.__mro__)
    return next(filter(None, map(_LIBRARIES_BY_PACKAGE.get, packages)), None)


get_library: Callable[[type], str | None] = functools.cache(_find_library)


class _Library(NamedTuple):
    get_device_key: Callable[[Any], Any]
    """A hashable value that differs between devices with different capabilities."""
    create_backend: Callable[[Any, Callable[[Any], Backend]], Backend]
    create_cuda_array: Callable[[int | None], Any] | None = None


def _load_torch() -> _Library:
    from . import torch

    return _Library(torch.get_device_key, torch.create_backend, torch.create_cuda_array)


def _load_cupy() -> _Library:
    from . import cupy

    return _Library(cupy.get_device_key, cupy.create_backend, cupy.create_cuda_array)


def _load_jax() -> _Library:
    from . import jax

    return _Library(jax.get_device_key, jax.JaxBackend)


_LOADERS: dict[str | None, Callable[[], _Library]] = {
    "torch": functools.cache(_load_torch),
    "cupy": functools.cache(_load_cupy),
    "jax": functools.cache(_load_jax),
    None: lambda: _Library(array_api_compat.device, Backend),
}
BACKENDS: dict[Any, Backend] = {}
"""By library and device key."""


def get_backend(array: Any) -> Backend:
    """The backend of a dense array, or of the dense arrays that a sparse one is made of."""
    array_type = array.__class__
    if array_type is np.ndarray or (name := get_library(array_type)) in ("numpy", "scipy"):
        return HOST
    library = _LOADERS[name]()
    key = (name or array_type, library.get_device_key(array))
    return BACKENDS.get(key) or BACKENDS.setdefault(key, library.create_backend(array, get_backend))


HOST: Backend = NumPyBackend(get_backend)


def resolve_device(device: Any, data_backend: Backend) -> Backend:
    """Where to compute, given the `device` option, which may be a `Backend`, and the data's."""
    if device is None:
        return data_backend.compute_backend
    if isinstance(device, Backend):
        return device
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda", "auto") or (index and not index.isdigit()):
        raise ValueError(f"device must be None, 'cpu', 'cuda', 'cuda:N' or 'auto'; got {device!r}.")
    if kind == "cpu":
        return HOST
    if data_backend.is_cuda and not index:
        return data_backend
    reasons = []
    for name in ("cupy", "torch") if data_backend.library == "cupy" else ("torch", "cupy"):
        try:
            create_cuda_array = _LOADERS[name]().create_cuda_array
            assert create_cuda_array is not None
            return get_backend(create_cuda_array(int(index) if index else None))
        except (ImportError, RuntimeError) as error:
            reasons.append(f"{name}: {error}")
    if kind == "auto":
        return data_backend.compute_backend
    raise RuntimeError(
        f"device={device!r} needs an NVIDIA GPU and a CUDA build of torch or CuPy "
        f"({'; '.join(reasons)}). Install one (pip install torch, or pip install cupy-cuda13x), "
        "or pass device='auto' to use the CPU where there is no GPU."
    )
