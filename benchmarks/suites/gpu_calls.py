"""The calls and options on a GPU, beside the few lines of torch or CuPy that would replace them."""

from functools import partial

import torch

from eigenspan import PCA, covariance

from .. import tensors
from ..data import create_array_check
from ..harness import OURS, Case

SIZES = {"small": (20_000, 200, 10), "large": (2_000_000, 600, 48)}
PLAIN = "plain code"
_BATCH_ROWS = 8192


def _compute_variances(matrix, k, xp):
    return xp.flip(xp.linalg.eigh(matrix)[0], (0,))[:k]


def _bind_fits(X, k, xp):
    """By name: our call and the plain one."""
    weights = xp.arange(len(X)) % 3 + 1
    weights = weights.to(X.device) if xp is torch else weights
    batches = [X[start : start + _BATCH_ROWS] for start in range(0, len(X), _BATCH_ROWS)]

    def plain(count, matrix):
        return lambda: _compute_variances(matrix(), count, xp)

    def ours(count, sample_weight=None, **options):
        return lambda: PCA(count, **options).fit(X, None, sample_weight).explained_variance_

    def fit_stream():
        pca = PCA(k)
        for batch in batches:
            pca.partial_fit(batch)
        return pca.explained_variance_

    def sum_products():
        firsts = seconds = 0
        for batch in batches:
            batch = xp.asarray(batch, dtype=xp.float64)
            firsts, seconds = firsts + batch.sum(0), seconds + batch.T @ batch
        return (seconds - xp.outer(firsts, firsts) / len(X)) / (len(X) - 1)

    return {
        "fit": (ours(k), plain(k, lambda: tensors.compute_plain_covariance(X))),
        "fit, all components": (
            ours(None),
            plain(None, lambda: tensors.compute_plain_covariance(X)),
        ),
        "fit, standardized": (
            ours(k, standardize=True),
            plain(k, lambda: tensors.compute_plain_covariance(X / X.std(0))),
        ),
        "fit, weighted": (ours(k, weights), plain(k, lambda: xp.cov(X.T, fweights=weights))),
        "partial_fit": (fit_stream, plain(k, sum_products)),
    }


def _bind_maps(X, k, xp):
    pca = PCA(k).fit(X)
    mean, components, scores = pca.mean_, pca.components_, pca.transform(X)
    return {
        "covariance": (lambda: covariance(X), lambda: tensors.compute_plain_covariance(X)),
        "transform": (lambda: pca.transform(X), lambda: (X - mean) @ components.T),
        "inverse_transform": (
            lambda: pca.inverse_transform(scores),
            lambda: scores @ components + mean,
        ),
    }


def _create_case(settings, size, calls, name, dtype, library):
    rows, columns, k = size
    X = tensors.generate_power_law(
        settings.rows(rows), settings.columns(columns), dtype, settings.device
    )
    xp, check = (
        torch,
        create_array_check(
            calls(X.double(), k, torch)[name][1]()[: 1000 if calls is _bind_maps else k]
        ),
    )
    if library == "CuPy":
        import cupy as xp

        X = tensors.view_as_cupy(X)
    ours, plain = calls(X, k, xp)[name]
    length = 1000 if calls is _bind_maps else k
    target = 2 if name == "transform" and size == SIZES["large"] else 1
    return Case({OURS: ours, PLAIN: plain}, lambda result: check(result[:length]), target, PLAIN)


_FITS = ("fit", "fit, all components", "fit, standardized", "fit, weighted", "partial_fit")
CASES = [
    *((_bind_fits, name, torch.float32) for name in _FITS),
    (_bind_fits, "fit", torch.float64),
    *(
        (_bind_maps, name, torch.float32)
        for name in ("covariance", "transform", "inverse_transform")
    ),
]


def list_cases(settings):
    cupy = settings.device == "cuda" and tensors.is_installed("cupy")
    for label, size in SIZES.items():
        for library in ("torch", "CuPy")[: 1 + cupy]:
            for calls, name, dtype in CASES:
                title = f"{label}, {library}: {name}" + ", float64" * (dtype is torch.float64)
                yield title, partial(_create_case, settings, size, calls, name, dtype, library)
