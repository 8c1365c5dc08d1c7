"""The partial eigensolver of NumPy matrices, on each of its methods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from eigenspan._backends import HOST, lapack

from ..reference import generate_rotation

SIZE = 150
RANKS = np.arange(1.0, SIZE + 1)


def create_matrix(values):
    basis = generate_rotation(len(values))
    return (basis * values) @ basis.T


MATRICES = {
    "power law": create_matrix(1 / RANKS),
    "graded": create_matrix(10 ** (-RANKS / 3)),
    "in threes": create_matrix(1 / ((RANKS + 2) // 3)),
    "nearly equal": create_matrix(1 - 3e-10 * RANKS),
    "identity": np.eye(SIZE),
    "diagonal": np.diag(np.random.default_rng(0).permutation(RANKS)),
    "unrelated blocks": block_diag(*(create_matrix(1 / RANKS[:50]) * s for s in (1, 1.001, 1e-9))),
    "rank 4": create_matrix(np.where(RANKS < 5, 1 / RANKS, 0)),
    "zero": np.zeros((SIZE, SIZE)),
}


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("count", [1, 9, 25, 60, 100])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float64, 1), (np.float64, 1e-280), (np.float64, 1e280), (np.float32, 1e-25)],
)
def test_leading_eigenpairs(name, count, dtype, scale):
    matrix = (MATRICES[name] * scale).astype(dtype)
    unscaled = matrix.astype(np.float64) / scale
    expected, eps = np.linalg.eigvalsh(unscaled)[::-1], np.finfo(dtype).eps
    for arguments in ((count, None), (SIZE, lambda values: count)):
        values, vectors = lapack.compute_top_eigenpairs(HOST, matrix, *arguments)
        values, vectors = values / scale, vectors.astype(np.float64)
        atol = 100 * eps * expected[0]
        assert_allclose(values, expected[:count], rtol=0, atol=atol)
        assert_allclose(vectors @ unscaled, values[:, None] * vectors, rtol=0, atol=atol)
        assert_allclose(vectors @ vectors.T, np.eye(count), rtol=0, atol=1000 * eps)
