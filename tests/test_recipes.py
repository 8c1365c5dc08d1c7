"""The results of docs/recipes.md, against their definitions. The other recipes assert their own."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg
from scipy.spatial.distance import cdist

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


@pytest.fixture(scope="module")
def results():
    namespace = {}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.S | re.M):
        if "import torch" not in code:
            exec(code, namespace)
    return namespace


def test_mahalanobis_distance_and_inverse_square_root(results):
    X, Y = results["X"], results["Y"]
    precision = np.linalg.inv(np.cov(X.T))
    expected = cdist(Y, X.mean(axis=0, keepdims=True), "mahalanobis", VI=precision)[:, 0]
    assert_allclose(results["distances"], expected)
    assert_allclose(results["inverse_root"], linalg.sqrtm(precision), atol=1e-9)


def test_frechet_distance(results):
    X, Y = results["X"], results["Y"]
    a, b = np.cov(X.T), np.cov(Y.T)
    expected = np.sum((X.mean(0) - Y.mean(0)) ** 2) + np.trace(a + b - 2 * linalg.sqrtm(a @ b))
    assert_allclose(results["frechet_distance"], expected)
    assert_allclose(results["compute_frechet_distance"](X[:5], X[:5] + 1), 8)


def test_cka_and_svcca(results):
    centered = [results[name] - results[name].mean(axis=0) for name in "XY"]
    first, second = (rows @ rows.T for rows in centered)
    expected = np.sum(first * second) / np.linalg.norm(first) / np.linalg.norm(second)
    assert_allclose(results["linear_cka"], expected)
    bases = [
        left[:, : np.sum(np.cumsum(values**2) <= 0.99 * np.sum(values**2)) + 1]
        for left, values, _ in (np.linalg.svd(rows, full_matrices=False) for rows in centered)
    ]
    assert_allclose(results["svcca"], np.cos(linalg.subspace_angles(*bases)).mean())


def test_concept_erasure(results):
    X, erased, labels = results["X"], results["erased"], results["labels"]
    for label in range(3):
        assert_allclose(erased[labels == label].mean(axis=0), X.mean(axis=0), atol=1e-10)
    assert np.linalg.matrix_rank(X - erased, tol=1e-8) == 2
