"""The array libraries and devices that the `backend` fixture runs a test on."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from eigenspan._backends import HOST, Backend, get_backend, registry

CPU = ["numpy", "numpy-readonly", "torch", "torch-as-gpu", "strict", "strict-no-float64", "jax"]
GPU = ["torch-cuda", "cupy"]
# Only for tests that name it: the GPU's Triton kernels, interpreted on CPU tensors.
INTERPRETER = "triton-interpreter"


class UnavailableError(Exception):
    pass


@dataclass
class Library:
    name: str
    convert: Callable
    has_float64: bool = True
    has_half: bool = True

    def array(self, values):
        """A NumPy array on this backend. Without float64, float64 values are rounded."""
        values = np.asarray(values)
        if not self.has_float64 and values.dtype == np.float64:
            values = values.astype(np.float32)
        return self.convert(values)

    def array_in(self, values, dtype):
        """The same in a dtype that NumPy may lack."""
        if hasattr(np, dtype):
            return self.array(values.astype(dtype))
        array = self.array(values.astype(np.float32))
        if self.backend.library == "torch":
            return array.to(getattr(_import_library("torch"), dtype))
        return array.astype(getattr(_import_library("ml_dtypes"), dtype))

    @property
    def backend(self):
        return get_backend(self.array(np.zeros(1, np.float32)))

    def holds(self, array):
        return get_backend(array) is self.backend


def to_numpy(array):
    return np.asarray(HOST.asarray(array) if hasattr(array, "shape") else array)


def _import_library(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnavailableError(f"{name} is not installed") from error


def _make_read_only(values):
    values = values.view()
    values.flags.writeable = False
    return values


def create_library(name, monkeypatch):
    if name.startswith("numpy"):
        return Library(name, _make_read_only if name == "numpy-readonly" else lambda values: values)
    if name.startswith("torch") or name == INTERPRETER:
        torch = _import_library("torch")
        if name == INTERPRETER:
            if not _import_library("triton").knobs.runtime.interpret:
                raise UnavailableError("Triton compiles for this machine's GPU")
            register_cpu_backend(monkeypatch, _get_interpreter_backend())
        if name == "torch-cuda" and not torch.cuda.is_available():
            raise UnavailableError("torch sees no CUDA device")
        if name == "torch-as-gpu":
            register_cpu_backend(monkeypatch, _get_emulated_cuda_backend())
        device = "cuda" if name == "torch-cuda" else "cpu"
        return Library(name, lambda values: torch.from_numpy(values.copy()).to(device))
    if name.startswith("strict"):
        xp = _import_library("array_api_strict")
        try:
            device = xp.Device("device1" if name == "strict" else "no_float64")
        except ValueError as error:
            raise UnavailableError("this device needs array-api-strict 2.6") from error
        return Library(name, lambda x: xp.asarray(x, device=device), name == "strict", False)
    if name == "jax":
        return Library(name, _import_library("jax.numpy").asarray, has_float64=False)
    cupy = _import_library("cupy")
    if not cupy.is_available():
        raise UnavailableError("CuPy sees no CUDA device")
    return Library(name, cupy.asarray)


def register_cpu_backend(monkeypatch, backend):
    """Make `backend` the one for CPU tensors."""
    monkeypatch.setitem(registry.BACKENDS, ("torch", backend.device), backend)
    monkeypatch.setattr(type(backend.prototype), "__array__", _refuse_implicit_conversion)


def _refuse_implicit_conversion(tensor, *args, **kwargs):
    raise TypeError("As on a GPU, a tensor cannot be mixed with NumPy arrays.")


def create_emulated_cuda_backend(capability=(9, 0)):
    """A GPU's code paths on CPU tensors. It checks their logic, and says nothing about CUDA."""
    from eigenspan._backends.torch import TorchCudaBackend

    class EmulatedCudaBackend(TorchCudaBackend):
        get_memory_bytes = Backend.get_memory_bytes
        upload_blocks = Backend.upload_blocks
        tensor_context = staticmethod(contextlib.nullcontext)

        @functools.cached_property
        def kernels(self):
            return self.create_kernels("cublas")

        def get_compute_capability(self):
            return capability

        def count_processors(self):
            return 4

        def to_numpy(self, array):
            return super().to_numpy(array).copy()

    return EmulatedCudaBackend(_import_library("torch").empty(0, device="cpu"), get_backend)


_get_emulated_cuda_backend = functools.cache(create_emulated_cuda_backend)


def create_triton_kernels(backend, capability=(9, 0)):
    """On a GPU, its own. The interpreter's time is per operation, so it gets longer steps."""
    from eigenspan._backends.triton.launch import Launch, get_launch_settings
    from eigenspan._backends.triton.table import TritonKernels

    settings, long = get_launch_settings(capability), Launch(256, 4, 1)
    if getattr(backend.device, "type", "cuda") == "cuda":
        own = get_launch_settings(backend.get_compute_capability())
        settings = own._replace(min_fixed_point_sizes=settings.min_fixed_point_sizes)
    else:
        settings = settings._replace(
            **dict.fromkeys(("product", "integer_product", "convert", "mirror"), long),
            narrow_products=dict.fromkeys(settings.narrow_products, long),
            affine=Launch(128, 4, 1),
            buffer_bytes=2**19,
        )
    return TritonKernels(backend, settings).create_table()


@functools.cache
def _get_interpreter_backend():
    backend = create_emulated_cuda_backend()
    backend.kernels = create_triton_kernels(backend)
    return backend
