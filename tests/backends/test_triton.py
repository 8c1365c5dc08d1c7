"""What is particular to the Triton kernels. `test_kernels.py` checks their results."""

import functools
import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from eigenspan import PCA, Moments
from eigenspan._backends import cuda
from eigenspan._backends.kernels import Block, BlockTransform
from eigenspan._core import driver, single_pass

from ..libraries import (
    GPU,
    INTERPRETER,
    create_emulated_cuda_backend,
    create_triton_kernels,
    to_numpy,
)
from ..reference import assert_exact, generate_gaussian, generate_power_law

pytest.importorskip("triton")
pytestmark = pytest.mark.backends(INTERPRETER, *GPU)

# The limits per thread block, from NVIDIA's table of compute capabilities.
SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}

get_triton_kernels = functools.cache(create_triton_kernels)


@pytest.fixture
def triton_backend(backend, monkeypatch):
    """With Triton kernels, whichever kernels are the default."""
    monkeypatch.setattr(backend.backend, "kernels", get_triton_kernels(backend.backend))
    return backend


@pytest.fixture
def used_kernels(monkeypatch):
    """The names of the kernels that the driver tries."""
    names, solve = [], driver._solve_once

    def record(problem, request, kernel):
        names.append(kernel.name)
        return solve(problem, request, kernel)

    monkeypatch.setattr(driver, "_solve_once", record)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_every_kernel_compiles_within_the_shared_memory(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.backends.compile_triton", str(capability)]
    output = subprocess.check_output(command, env=environment, text=True)
    kernels = list(map(json.loads, output.splitlines()))
    sources = (Path(cuda.__file__).parent / "triton").glob("*.py")
    code = "".join(path.read_text("utf-8") for path in sources)
    assert {each["name"] for each in kernels} == set(re.findall(r"def (_\w+_kernel)\(", code))
    assert max(each["shared_bytes"] for each in kernels) <= SHARED_MEMORY_BYTES[capability]
    assert all(each["is_pipelined"] for each in kernels if each["name"] == "_product_kernel")


def multiply_stochastically(library, values, edges):
    backend, array = library.backend, library.array(values)
    blocks = (Block(array[start:stop], None, slice(start, stop)) for start, stop in edges)
    transform = BlockTransform("float32", None, backend.full(values.shape[1:], 1.0, "float32"))
    return to_numpy(backend.kernels.products[0].accumulate_moments(backend, blocks, transform)[0])


@pytest.mark.parametrize("size", [70, 130])
def test_stochastic_rounding_is_unbiased_and_independent_of_the_blocks(triton_backend, size):
    """Rounding to nearest would make every product 5e-4 too small."""
    values = np.full((1024, size), 1 + 2.0**-12, np.float32)
    whole = multiply_stochastically(triton_backend, values, [(0, 1024)])
    errors = whole / (1024 * float(values[0, 0]) ** 2) - 1
    assert abs(errors.mean()) < 2e-5
    # Independent errors have a deviation of 2⁻¹⁰·√(2·3/16/1024) = 1.9e-5.
    assert 1e-5 < errors.std() < 3e-5
    parts = multiply_stochastically(triton_backend, values, [(0, 640), (640, 1024)])
    assert_allclose(parts, whole, rtol=1e-5)


def generate_family(name, n_rows, n_columns):
    values = generate_power_law(n_rows, n_columns)
    values /= values.std()
    if name == "outlier":
        values[n_rows // 3, 5] = 1e3
    if name == "large columns":
        values[:, :3] *= 1e3
    transforms = {
        "binary": lambda: values > 0.5,
        "counts": lambda: np.random.default_rng(0).poisson(np.exp(values / 2)),
        "relu": lambda: np.maximum(values, 0),
        "log-normal": lambda: np.exp(1.5 * values),
        "repeated rows": lambda: values[np.arange(n_rows) % 40],
    }
    return transforms.get(name, lambda: values)().astype(np.float32)


FAMILIES = ["binary", "counts", "relu", "log-normal", "repeated rows", "outlier", "large columns"]


@pytest.mark.backends(INTERPRETER)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_contract_holds_on_hard_distributions(triton_backend, force_solver, family):
    force_solver("covariance")
    X = triton_backend.array(generate_family(family, 3000, 66))
    assert_exact(PCA(4).fit(X), X)


@pytest.mark.backends(*GPU)
@pytest.mark.parametrize("family", ["gaussian", *FAMILIES])
@pytest.mark.parametrize("shape", [(150_000, 24), (150_000, 100), (120_000, 300), (300, 120_000)])
def test_the_contract_holds_on_long_sums(triton_backend, force_solver, family, shape):
    force_solver("covariance" if shape[0] > shape[1] else "gram")
    values = generate_family(family, *shape)
    for dtype in ("float32", "bfloat16"):
        X = triton_backend.array_in(values, dtype)
        assert_exact(PCA(6).fit(X), X)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_one_product_serves_masks_and_escalates_on_an_outlier(
    triton_backend, force_solver, used_kernels, solver
):
    force_solver(solver)
    signs = np.sign(generate_gaussian(6000, 3)) * [3, 2, 1.5]
    values = (
        signs @ np.sign(generate_gaussian(3, 72, 1))
        + np.random.default_rng(0).random((6000, 72)) * 9
    )
    values = (values if solver == "covariance" else values.T).astype(np.float32)
    mask = np.arange(len(values)) % 12 > 0
    values[~mask] = np.nan
    X = triton_backend.array(values)
    assert_exact(PCA(2).fit(X, sample_weight=mask), X, mask)
    assert used_kernels == ["stochastic float16"]
    values[7, 7] = 2000
    X = triton_backend.array(values)
    assert_exact(PCA(2).fit(X, sample_weight=mask), X, mask)
    assert used_kernels[1:] == ["stochastic float16", "split float16"]


@pytest.fixture
def used_digits(triton_backend, monkeypatch, tune):
    """Makes streams use fixed point at any size, and records the bits of each product."""
    tune(small_operations=0, min_buffer_rows=1, buffer_elements=1)
    backend, bits, accumulate = triton_backend.backend, [], single_pass.accumulate_about_shift
    monkeypatch.setattr(backend, "kernels", get_triton_kernels(backend, (8, 9)))

    def record(source, kernel, *args):
        bits.append(kernel.fixed_point_bits)
        return accumulate(source, kernel, *args)

    monkeypatch.setattr(single_pass, "accumulate_about_shift", record)
    return bits


@pytest.mark.parametrize(("dtype", "expected_bits"), [("bfloat16", 22), ("float32", 30)])
def test_streams_in_fixed_point_keep_small_variances(
    triton_backend, used_digits, dtype, expected_bits
):
    values = generate_power_law(1000, 64, decay=1 if dtype == "bfloat16" else 5.5)
    values[:, 3] = 0.7
    X, weights = triton_backend.array_in(values, dtype), np.append(np.ones(600), np.arange(400) % 3)
    pca = PCA().partial_fit(X[:600]).partial_fit(X[600:], sample_weight=weights[600:])
    assert_exact(pca, X, weights)
    assert used_digits == [expected_bits] * 2


@pytest.mark.parametrize(("magnitude", "expected_bits"), [(1e3, [30]), (1e9, [])])
def test_a_huge_row_takes_more_digits_or_float64(
    triton_backend, used_digits, magnitude, expected_bits
):
    values = generate_gaussian(500, 64)
    values[0] *= magnitude
    X = triton_backend.array_in(values, "bfloat16")
    expected = np.cov(to_numpy(X).astype(np.float64).T)
    actual = to_numpy(Moments.of(X).covariance())
    assert_allclose(actual, expected, rtol=1e-12, atol=1e-7)
    assert used_digits == expected_bits


@pytest.mark.parametrize("columns", [slice(0, 300), slice(40, 90)])
def test_densify_csr(triton_backend, columns):
    matrix = scipy.sparse.random_array((20, 300), density=0.6, format="csr", rng=0)
    parts = map(triton_backend.array, (matrix.data, matrix.indices, matrix.indptr))
    backend = triton_backend.backend
    dense = backend.kernels.densify_csr(backend, *parts, columns)
    assert_array_equal(to_numpy(dense), matrix.toarray()[:, columns])


@pytest.mark.parametrize("failure", ["compilation", "wrong result"])
@pytest.mark.parametrize("first_call", ["fit", "transform"])
def test_a_failing_kernel_falls_back_to_cublas_with_one_warning(
    triton_backend, force_solver, monkeypatch, failure, first_call
):
    from eigenspan._backends.triton import affine, narrow

    class BrokenKernel:
        __name__ = "broken_kernel"

        def __getitem__(self, grid):
            if failure == "compilation":
                raise RuntimeError("Failed to find C compiler.")
            return lambda *args, **options: None

    backend = triton_backend.backend
    monkeypatch.setattr(backend, "kernels", create_triton_kernels(backend))
    monkeypatch.setattr(narrow, "_narrow_kernel", BrokenKernel())
    monkeypatch.setattr(affine, "_affine_kernel", BrokenKernel())
    values = generate_power_law(500, 20).astype(np.float32)
    X, expected = triton_backend.array(values), PCA(3).fit(values)
    force_solver("covariance")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            scores = (PCA(3).fit(X) if first_call == "fit" else expected).transform(X)
    assert ["uses cuBLAS" in str(each.message) for each in caught] == [True]
    assert_allclose(to_numpy(scores), expected.transform(values), atol=1e-4)


def test_the_environment_selects_the_kernels(monkeypatch):
    def list_kernels(name):
        backend = create_emulated_cuda_backend()
        monkeypatch.setenv("EIGENSPAN_KERNELS", name)
        return [kernel.name for kernel in cuda.CudaBackend.kernels.func(backend).products]

    assert list_kernels("triton")[0] == "stochastic float16"
    assert list_kernels("cublas")[0] == "split float16"
    assert list_kernels("") == list_kernels(cuda.DEFAULT_KERNELS)
    with pytest.raises(ValueError, match="EIGENSPAN_KERNELS must be"):
        list_kernels("fast")


@pytest.mark.backends("torch-cuda")
@pytest.mark.parametrize("shape", [(2**23 + 8, 264), (2**26, 40), (264, 2**23 + 8)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_more_than_two_billion_elements(triton_backend, shape, is_transposed):
    """Only the last rows and columns vary, so a 32-bit offset would miss them."""
    import torch

    if torch.cuda.mem_get_info()[0] < 8e9:
        pytest.skip("needs 8 GB of free device memory")
    X = torch.zeros(shape[:: -1 if is_transposed else 1], dtype=torch.int8, device="cuda")
    X = X.T if is_transposed else X
    corner = (generate_power_law(200, 30) * 20).astype(np.int8)
    X[-200:, -30:] = triton_backend.array(corner)
    pca = PCA(2, center=False).fit(X)
    _, singular_values, axes = np.linalg.svd(corner.astype(np.float64))
    assert_allclose(to_numpy(pca.singular_values_), singular_values[:2], rtol=1e-4)
    assert_allclose(abs(to_numpy(pca.transform(X)[-200:])), abs(corner @ axes[:2].T), atol=1e-2)
