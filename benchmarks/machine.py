"""The hardware's name, and the memory that a call takes on it."""

import contextlib
import ctypes
import gc
import importlib.metadata
import platform
import re
import sys
import threading
import time
from pathlib import Path

import psutil

from eigenspan._backends import blas

_PACKAGES = (
    "numpy scipy scikit-learn torch cupy-cuda12x cupy-cuda13x faiss-cpu torch-pca "
    "scikit-learn-intelex cuml dask dask-ml flashlib triton polars pandas "
    "scanpy xeofs"
)


def _get_cuda_torch():
    """torch, if it is using a GPU."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def synchronize():
    if torch := _get_cuda_torch():
        torch.cuda.synchronize()


def get_hardware_name(device):
    if device == "cuda":
        import torch

        return torch.cuda.get_device_name()
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    kernel = blas.get_blas_architecture()
    return f"{name}, {psutil.cpu_count()} cores" + (f", {kernel} BLAS" if kernel else "")


def get_versions():
    actual = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            actual[package] = importlib.metadata.version(package)
    return actual


def release_memory():
    gc.collect()
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    if torch := _get_cuda_torch():
        torch.cuda.empty_cache()
        if "cupy" in sys.modules:
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


def _get_used_bytes():
    if (torch := _get_cuda_torch()) is None:
        return psutil.Process().memory_info().rss
    cupy = sys.modules.get("cupy")
    return torch.cuda.memory_reserved() + (
        cupy.get_default_memory_pool().total_bytes() if cupy else 0
    )


def measure_peak_memory(call):
    """A call's result, its seconds, and how far memory in use rose: the GPU's, if one is in use."""
    release_memory()
    samples, done = [_get_used_bytes()], threading.Event()

    def poll_memory():
        while not done.wait(0.003):
            samples.append(_get_used_bytes())

    watcher = threading.Thread(target=poll_memory)
    watcher.start()
    try:
        start = time.perf_counter()
        result = call()
        synchronize()
        seconds = time.perf_counter() - start
        samples.append(_get_used_bytes())
    finally:
        done.set()
        watcher.join()
    return result, seconds, max(samples) - samples[0]
