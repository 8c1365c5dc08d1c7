"""Measures the rounding errors that the constants of the error bounds must cover.

python -m benchmarks.calibrate [--device cuda]
"""

import argparse

import numpy as np

from eigenspan._backends import HOST, resolve_device
from eigenspan._core import moments
from eigenspan._core.columns import Scaling
from eigenspan._core.problem import Problem
from eigenspan._core.solvers import matrix_free
from eigenspan._dtypes import UNIT_ROUNDOFF
from eigenspan._linalg.problem import EigenRequest
from eigenspan._sources import open_source
from eigenspan._sources.base import OpenOptions

from .data import generate_power_law

ROUNDOFF = UNIT_ROUNDOFF["float32"]


def generate_inputs(n_rows, n_features):
    rng, X = np.random.default_rng(0), generate_power_law(n_rows, n_features)
    yield "continuous", X
    yield "steep", generate_power_law(n_rows, n_features, decay=2)
    yield "ReLU", np.maximum(X, 0)
    yield "binary", np.float32(0.1) * (rng.random(X.shape) < 0.3)
    yield "one-hot", 0.7 * np.eye(n_features, dtype="f4")[rng.zipf(1.3, n_rows) % n_features]
    yield "repeated rows", np.tile(X[:50], (n_rows // 50, 1))


def measure_products(source, exact):
    """In unit roundoffs: each float32 kernel's largest error, beside its stated bound."""
    for kernel in source.backend.kernels.products[:-1]:
        if not kernel.explain_unsupported(source.shape[1], False):
            state = moments.compute_moments(source, kernel).moments
            norms = np.sqrt(
                np.diagonal(exact) + len(source.data) * HOST.asarray(state.mean_residual) ** 2
            )
            errors = abs(HOST.asarray(state.scatter) - exact) / (np.outer(norms, norms) + 1e-300)
            measured, bound = errors.max() / ROUNDOFF, kernel.relative_error / ROUNDOFF
            yield f"{kernel.name} {measured:.0f} of {bound:.0f}"


def measure_iteration(source, exact, count=10):
    """In unit roundoffs: the errors of the matrix-free solver's last eigenvalue and sum."""
    expected = np.linalg.eigvalsh(exact)[: -count - 1 : -1] / (len(source.data) - 1)
    request = EigenRequest(count, count)
    solution = matrix_free.solve(Problem(source, Scaling()), request, "float32", 1, np.inf)
    errors = solution.spectrum.eigenvalues - expected
    yield f"last eigenvalue {abs(errors[-1]) / expected[0] / ROUNDOFF:.2f} of the largest"
    yield f"sum {abs(errors.sum()) / expected.sum() / ROUNDOFF:.0f}"


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.calibrate")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args(arguments)
    backend = resolve_device(options.device, HOST)
    for name, X in generate_inputs(options.rows, 384):
        source = open_source(backend.asarray(X), OpenOptions())
        exact = np.cov(X.T.astype(np.float64)) * (len(X) - 1)
        results = measure_products(source, exact), measure_iteration(source, exact)
        print(f"{name}: {', '.join(backend.run_in_full_precision(sum, map(list, results), []))}")


if __name__ == "__main__":
    main()
