"""The GPU path: tensor cores, device reads, streams, and host data sent through the device."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eigenspan import PCA, Moments
from eigenspan._backends import HOST, Backend, cublas, registry, resolve_device, transfer
from eigenspan._backends.kernels import Block, BlockTransform

from ..libraries import GPU, create_emulated_cuda_backend, register_cpu_backend, to_numpy
from ..reference import (
    assert_exact,
    compute_reference_matrix,
    generate_gaussian,
    generate_power_law,
)

on_gpu_paths = pytest.mark.backends("torch-as-gpu", *GPU)


@pytest.fixture
def small_blocks(tune):
    tune(block_bytes=2**21)


@on_gpu_paths
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "uint8"])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("shape", [(6000, 520), (520, 6000)])
def test_tensor_core_products_meet_the_tolerance(
    backend, force_solver, small_blocks, dtype, offset, shape
):
    force_solver("covariance" if shape[0] > shape[1] else "gram")
    values = generate_power_law(*shape) + offset
    X = backend.array_in((values * 50).clip(0, 255) if dtype == "uint8" else values, dtype)
    assert_exact(PCA(20).fit(X), X)


@on_gpu_paths
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("magnitude", [2**11, 2**12, 2**13])
def test_outlier_at_the_start_of_each_accumulation(backend, force_solver, dtype, magnitude):
    """Tensor cores drop what is too small beside their running sum, so this is their worst case."""
    force_solver("covariance")
    values = generate_gaussian(8192, 256)
    values[::1024] = magnitude * np.sign(values[::1024, :1])
    X = backend.array((values / 64).astype(dtype))
    assert_exact(PCA(1).fit(X), X)


def generate_periodic_outliers(n_rows, n_features, period, magnitude):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], n_features).astype(np.float32)
    values = rng.standard_normal((n_rows, 1), np.float32) * signs
    values += rng.standard_normal((n_rows, n_features), np.float32) / 10
    values[::period] = magnitude * rng.standard_normal((n_rows // period, n_features))
    return values


@pytest.mark.backends(*GPU)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_truncation_bias_with_periodic_outliers(backend, force_solver, dtype, is_wide):
    force_solver("gram" if is_wide else "covariance")
    values = generate_periodic_outliers(2**18, 256, period=1024, magnitude=200).astype(dtype)
    Y = compute_reference_matrix(values := values.T if is_wide else values)
    expected = np.linalg.eigvalsh(Y @ Y.T if is_wide else Y.T @ Y)[:-3:-1]
    actual = PCA(2).fit(backend.array(values)).explained_variance_
    assert_allclose(to_numpy(actual), expected, rtol=1e-4)


@pytest.mark.parametrize("is_wide", [False, True])
def test_bias_along_small_norm_rows_is_detected(force_solver, monkeypatch, is_wide):
    """Truncation is emulated by a product that loses a thousandth of the small-norm rows."""
    torch, biased = pytest.importorskip("torch"), create_emulated_cuda_backend()
    multiply, _ = biased.compute_cross_products, biased.kernels

    def multiply_with_bias(block):
        norms, product = block.float().norm(dim=1), multiply(block)
        is_half = block.dtype == torch.float16
        return product - 1e-3 * is_half * multiply(block[norms < 4 * norms.median()])

    biased.compute_cross_products = multiply_with_bias
    register_cpu_backend(monkeypatch, biased)
    force_solver("gram" if is_wide else "covariance")
    values = generate_periodic_outliers(8192, 256, period=8, magnitude=10)
    X = torch.from_numpy(values.T if is_wide else values)
    assert_exact(PCA(1).fit(X), X)


@on_gpu_paths
@pytest.mark.parametrize("value", [1e6, 1e-7])
def test_values_outside_the_range_of_float16(backend, force_solver, value):
    force_solver("covariance")
    values = generate_power_law(3000, 260).astype(np.float32)
    values[:, 5] = 0
    values[1501, 5] = value
    X = backend.array(values)
    assert_exact(PCA(standardize=True).fit(X), X)


@pytest.mark.parametrize("fault", ["none", "inexact", "unsupported"])
def test_tensor_core_product_is_calibrated_before_use(fault):
    backend = create_emulated_cuda_backend()
    multiply = backend.multiply_stacks

    def multiply_with_fault(left, right):
        if fault == "unsupported" and left.itemsize == 2:
            raise RuntimeError("not implemented for 'Half'")
        return multiply(left, right) * (1 - 1e-3 * (fault == "inexact" and left.itemsize == 2))

    backend.multiply_stacks = multiply_with_fault
    names = [kernel.name for kernel in backend.kernels.products]
    assert (cublas.SPLIT_PRODUCT.name in names) == (fault == "none")


@contextlib.contextmanager
def count_device_reads(monkeypatch):
    """Of CPU tensors: the calls that would wait for a GPU."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    reads, to_array = [], torch.Tensor.numpy

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal"):
                reads.append(operation)
            return operation(*args, **(kwargs or {}))

    with monkeypatch.context() as patch, Counter():
        patch.setattr(torch.Tensor, "numpy", lambda x, **kw: reads.append(x) or to_array(x, **kw))
        yield reads


@pytest.mark.backends("torch-as-gpu")
@pytest.mark.parametrize("shape", [(500, 20), (2000, 300), (30_000, 200), (12_000, 300)])
@pytest.mark.parametrize(
    ("dtype", "options", "is_weighted"),
    [
        ("float32", {"n_components": 0.5}, False),
        ("float32", {"n_components": 0.5, "standardize": True}, True),
        ("bfloat16", {"n_components": "kaiser"}, False),
        ("float64", {"center": False}, False),
    ],
    ids=str,
)
def test_device_reads_of_a_dense_covariance_fit(
    backend, monkeypatch, tune, shape, dtype, options, is_weighted
):
    tune(iteration_cost=1e30)
    X = backend.array_in(generate_power_law(*shape, decay=0.5), dtype)
    weights = backend.array(np.arange(shape[0]) % 3) if is_weighted else None
    assert backend.backend.kernels  # The first use of a device calibrates it.
    with count_device_reads(monkeypatch) as reads:
        pca = PCA(**options).fit(X, sample_weight=weights)
    assert 1 <= len(reads) <= 3
    with count_device_reads(monkeypatch) as reads:
        pca.transform(X)
    assert len(reads) == 1


@pytest.mark.backends("torch-as-gpu")
@pytest.mark.parametrize("n_rows", [50, 3000])
def test_device_reads_of_partial_fit(backend, monkeypatch, tune, n_rows):
    tune(buffer_elements=0, min_buffer_rows=4096)
    X, pca = backend.array(generate_power_law(n_rows, 300).astype(np.float32)), PCA(3)
    pca.partial_fit(X)
    with count_device_reads(monkeypatch) as reads:
        pca.partial_fit(X)
    assert len(reads) == 1


@pytest.mark.backends("torch-as-gpu")
@pytest.mark.parametrize("name", ["covariance", "matrix_free"])
def test_an_iteration_reads_only_to_check_convergence(backend, monkeypatch, force_solver, name):
    force_solver(name)
    X, solves = backend.array(generate_power_law(3000, 900).astype(np.float32)), []
    table = backend.backend.kernels
    solve = table.compute_top_eigenpairs
    table = table._replace(compute_top_eigenpairs=lambda *a: solves.append(len(a[1])) or solve(*a))
    monkeypatch.setattr(backend.backend, "kernels", table)
    with count_device_reads(monkeypatch) as reads:
        PCA(6).fit(X)
    assert max(solves) < 900 and len(reads) <= 3 + len(solves)


@pytest.mark.backends("torch-cuda")
def test_no_product_kernel_waits_for_the_gpu(backend):
    import torch

    block = Block(
        backend.array(generate_gaussian(9000, 600).astype(np.float32)), None, slice(0, 9000)
    )
    for kernel in backend.backend.kernels.products:
        ones = backend.backend.full((600,), 1.0, kernel.dtype)
        arguments = (BlockTransform(kernel.dtype, ones * 0, ones),)
        kernel.accumulate_moments(backend.backend, iter([block]), *arguments)  # It may compile.
        torch.cuda.set_sync_debug_mode("error")
        try:
            products = kernel.accumulate_moments(backend.backend, iter([block] * 2), *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_allclose(to_numpy(products.cross_products.diagonal()), 18_000, rtol=0.1)


@pytest.mark.backends(*GPU)
def test_work_runs_on_the_current_stream(backend):
    values = generate_power_law(20_000, 300).astype(np.float32)
    if backend.name == "cupy":
        import cupy

        stream = cupy.cuda.Stream(non_blocking=True)
    else:
        import torch

        stream = torch.cuda.stream(torch.cuda.Stream())
    with stream:
        X = backend.array(values)
        for _ in range(200):
            X = -X
        assert_exact(PCA(5).fit(X), values)


@pytest.mark.backends("torch-as-gpu", "strict", *GPU)
@pytest.mark.parametrize("dtype", ["uint8", "float32", ">f4", "float64"])
@pytest.mark.parametrize("name", ["covariance", "gram", "matrix_free"])
def test_host_data_through_a_device(backend, small_blocks, force_solver, dtype, name):
    force_solver(name)
    values = (generate_power_law(1500, 700) * 100 + 100).clip(0, 255).astype(dtype)[::-1]
    pca = PCA(5, device=backend.backend)
    scores = pca.fit_transform(values, sample_weight=np.arange(1500) % 3)
    assert type(scores) is type(pca.components_) is np.ndarray
    assert_exact(pca, values, np.arange(1500) % 3)
    assert_allclose(scores, pca.set_params(device=None).transform(values), atol=1e-3)


@pytest.mark.backends("torch-cuda")
def test_pinned_host_data(backend, small_blocks):
    import torch

    X = torch.from_numpy(generate_power_law(20_000, 300).astype(np.float32)).pin_memory()
    assert_exact(PCA(5, device="cuda").fit(X), X)


@pytest.mark.backends("torch-as-gpu", "strict", *GPU)
@pytest.mark.parametrize("batch_size", [70, 5000])
def test_host_batches_through_a_device(backend, small_blocks, batch_size):
    values = generate_power_law(12_000, 300).astype(np.float32)
    moments = Moments.of(np.array_split(values, 12_000 // batch_size), device=backend.backend)
    assert_allclose(moments.covariance(), np.cov(values.T.astype(np.float64)), atol=1e-12)
    values[7777, 4] = np.nan
    with pytest.raises(ValueError, match="row 7777, column 4"):
        PCA(2, device=backend.backend).fit(values)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_staging_reuses_a_few_buffers_in_order(is_pinned):
    log, values = [], np.arange(950, dtype="i2" if is_pinned else ">i2").reshape(95, 10)
    values = values if is_pinned else values[:, ::-1]

    class Buffer:
        def __init__(self, size):
            self.memory = np.empty(size, np.uint8)
            log.append("new")

        def acquire_host_bytes(self):
            return self.memory

        def start_copy(self, pinned):
            log.append("copy")
            assert np.shares_memory(pinned, values) == is_pinned
            return pinned

        def release_device_bytes(self):
            log.append("release")

    blocks = (values[start : start + 10] for start in range(0, 95, 10))
    staged = transfer.stage_blocks(blocks, Buffer, lambda block: is_pinned)
    assert_array_equal(np.vstack([block.copy() for block in staged]), values)
    assert log == ["new", "new", "copy", "release", "new"] + ["copy", "release"] * 9


@pytest.mark.backends(*GPU)
def test_cuda_is_found_and_cpu_can_be_chosen(backend):
    assert resolve_device("auto", HOST).is_cuda
    X = backend.array(generate_power_law(500, 20))
    pca = PCA(3, device="cpu").fit(X)
    assert backend.holds(pca.transform(X))
    assert_exact(pca, X)


def test_missing_gpu(monkeypatch):
    X = generate_gaussian(50, 4)
    with pytest.raises(RuntimeError, match=r"device='cuda:99' needs an NVIDIA GPU.*device='auto'"):
        PCA(device="cuda:99").fit(X)

    def fail_to_import():
        raise ImportError

    for name in ("torch", "cupy"):
        monkeypatch.setitem(registry._LOADERS, name, fail_to_import)
    assert_exact(PCA(device="auto").fit(X), X)


@pytest.mark.backends("strict", "strict-no-float64", "jax")
def test_library_that_accumulates_sequentially(backend, monkeypatch, tune):
    row_counts = []

    def multiply_sequentially(self, left, right):
        row_counts.append(left.shape[0] * left.shape[1])
        terms = to_numpy(left)[..., :, None] * to_numpy(right)[..., None, :]
        return self.asarray(np.cumsum(terms, axis=1)[:, -1].copy())

    monkeypatch.setattr(Backend, "multiply_stacks", multiply_sequentially)
    tune(small_operations=0)
    X = (generate_gaussian(1_000_000, 3) * [3, 2, 1] + 300).astype(np.float32)
    assert_exact(PCA().fit(backend.array(X)), X)
    assert sum(row_counts) >= len(X)
