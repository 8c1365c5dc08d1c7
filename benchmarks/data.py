"""Workloads, and their float64 variances."""

import importlib
from functools import partial

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from eigenspan._backends import HOST

_BLOCK_ELEMENTS = 2**24


def generate_power_law(rows, columns, decay=1.0, dtype=np.float32, offset=1.0):
    """Gaussian rows with variances i ** -decay in rotated directions.

    The means are normal, `offset` times as large as a column's deviation. The rotation is a cosine
    transform between random permutations and signs, which is quick at any width.
    """
    from scipy.fft import dct

    rng = np.random.default_rng(0)
    deviations = rng.permutation(np.arange(1, columns + 1) ** (-decay / 2)).astype(np.float32)
    signs = rng.choice([-1, 1], columns).astype(np.float32)
    mean = offset * np.sqrt(np.mean(deviations**2)) * rng.standard_normal(columns)
    X = np.empty((rows, columns), dtype)
    step = max(1, _BLOCK_ELEMENTS // columns)
    for start in range(0, rows, step):
        block = rng.standard_normal((min(step, rows - start), columns), np.float32) * deviations
        block = dct(block, norm="ortho", overwrite_x=True, workers=-1) * signs + mean
        if np.dtype(dtype) == np.uint8:
            block = np.clip(128 + 25 * block / np.sqrt(np.mean(deviations**2)), 0, 255).round()
        X[start : start + step] = block
    return X


def generate_sparse_power_law(rows, columns, density):
    """Like weighted word counts: positive entries, whose columns' variances fall as 1 / rank."""
    rng = np.random.default_rng(0)
    X = sparse.random_array((rows, columns), density=density, format="csr", rng=rng)
    X.data *= rng.permutation(np.arange(1, columns + 1) ** -0.5)[X.indices]
    return X.astype(np.float32)


def _generate_tensor(*shape):
    return importlib.import_module("torch").from_numpy(generate_power_law(*shape))


def _to_frame(library, X):
    frame = importlib.import_module(library).DataFrame
    return frame({f"x{index}": column for index, column in enumerate(X.T.copy())})


# By name: the package that it needs, and a function of rows and columns.
FORMS = {
    "NumPy": ("numpy", generate_power_law),
    "float64": ("numpy", partial(generate_power_law, dtype=np.float64)),
    "float16": ("numpy", partial(generate_power_law, dtype=np.float16)),
    "int64": ("numpy", lambda *shape: (generate_power_law(*shape) * 1000).astype(np.int64)),
    "Fortran order": ("numpy", lambda *shape: np.asfortranarray(generate_power_law(*shape))),
    "steep spectrum": ("numpy", partial(generate_power_law, decay=3)),
    "ill-conditioned float64": ("numpy", partial(generate_power_law, decay=8, dtype=np.float64)),
    "tensor": ("torch", _generate_tensor),
    "pandas": ("pandas", lambda *shape: _to_frame("pandas", generate_power_law(*shape))),
    "polars": ("polars", lambda *shape: _to_frame("polars", generate_power_law(*shape))),
    "sparse": ("scipy", partial(generate_sparse_power_law, density=0.04)),
    "sparse CSC": ("scipy", lambda *shape: generate_sparse_power_law(*shape, 0.04).tocsc()),
}


def generate_in_form(form, rows, columns):
    return FORMS[form][1](rows, columns)


def compute_reference_variances(X, count):
    """The leading variances of the stored data, from float64 arithmetic that is not ours."""
    rows, columns = X.shape
    if sparse.issparse(X):
        X = X.astype(np.float64)
        mean = X.mean(axis=0)
        operator = LinearOperator((columns,) * 2, lambda v: X.T @ (X @ v - mean @ v), dtype=float)
        return np.sort(eigsh(operator, count, tol=1e-10)[0])[::-1] / (rows - 1)
    mean = X.mean(axis=0, dtype=np.float64)
    size, length = min(X.shape), max(X.shape)
    if size > 5000 and count <= 100:
        Y = X - mean
        operator = LinearOperator((columns,) * 2, lambda v: Y.T @ (Y @ v), dtype=float)
        return np.sort(eigsh(operator, count, tol=1e-8)[0])[::-1] / (rows - 1)
    product, step = np.zeros((size, size)), max(size, _BLOCK_ELEMENTS // size)
    for start in range(0, length, step):
        span = slice(start, start + step)
        block = X[span] - mean if rows >= columns else (X[:, span] - mean[span]).T
        product += block.T @ block
    values = scipy.linalg.eigvalsh(product, subset_by_index=(size - min(count, size), size - 1))
    return values[::-1] / (rows - 1)


def create_variance_check(expected):
    """A function that gives the largest relative error of some leading variances."""

    def error(actual):
        actual = np.array(actual.tolist(), dtype=np.float64)[: len(expected)]
        reference = expected[: len(actual)]
        real = reference > 1e-12 * reference[0]
        return float(np.nan_to_num(np.max(np.abs(actual[real] / reference[real] - 1)), nan=1.0))

    return error


def create_array_check(expected):
    """A function that gives an array's largest error, relative to the largest expected entry."""
    expected = np.asarray(HOST.asarray(expected), np.float64)
    return lambda actual: float(
        np.abs(HOST.asarray(actual) - expected).max() / np.abs(expected).max()
    )
