"""Other libraries' PCA on the CPU. Each implementation returns the variances that it computed."""

import importlib.util

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA as SklearnPCA

from eigenspan import PCA

from . import data
from .harness import OURS, Case

SKLEARN = "scikit-learn"
# A full `eigh` takes minutes beyond this size.
_LARGEST_EIGH = 4096


def is_installed(package):
    return importlib.util.find_spec(package) is not None


def _create_fit(kind, X, k, **options):
    return lambda: kind(k, **options).fit(X).explained_variance_


def _create_faiss_fit(X, k):
    import faiss

    def run():
        pca = faiss.PCAMatrix(X.shape[1], k)
        pca.max_points_per_d = len(X)  # Otherwise it fits on a sample.
        pca.train(np.ascontiguousarray(X, dtype=np.float32))
        values = faiss.vector_to_array(pca.eigenvalues)[:k]
        return values / (len(X) - 1)

    return run


def create_torch_peers(X, k):
    import torch

    tensor = torch.from_numpy(X)

    def to_float():
        return tensor if tensor.is_floating_point() else tensor.float()

    calls = {}
    if isinstance(k, int):
        calls["torch.pca_lowrank"] = lambda: torch.pca_lowrank(to_float(), k)[1] ** 2 / (len(X) - 1)
    if is_installed("torch_pca") and X.shape[1] <= _LARGEST_EIGH:
        from torch_pca import PCA as TorchPCA

        calls["torch-pca covariance_eigh"] = lambda: (
            TorchPCA(k, svd_solver="covariance_eigh").fit(to_float()).explained_variance_
        )
    return calls


def create_sklearn_peers(X, k):
    rows, columns = X.shape
    calls = {SKLEARN: _create_fit(SklearnPCA, X, k, random_state=0)}
    if columns <= _LARGEST_EIGH:
        calls["scikit-learn covariance_eigh"] = _create_fit(
            SklearnPCA, X, k, svd_solver="covariance_eigh"
        )
    if sparse.issparse(X):
        return calls  # Its default for sparse data is arpack.
    if isinstance(k, int) and k < min(X.shape) and (columns > 1000 or rows < 10 * columns):
        calls["scikit-learn arpack"] = _create_fit(
            SklearnPCA, X, k, svd_solver="arpack", random_state=0
        )
    if rows < columns and X.size <= 10**6:
        calls["scikit-learn full"] = _create_fit(SklearnPCA, X, k, svd_solver="full")
    return calls


def _create_other_peers(X, k):
    calls = {}
    if sparse.issparse(X):
        return calls
    if is_installed("faiss") and isinstance(k, int) and min(X.shape) <= 2048:
        calls["faiss"] = _create_faiss_fit(X, k)
    if is_installed("sklearnex") and X.shape[1] <= _LARGEST_EIGH:
        from sklearnex.decomposition import PCA as IntelPCA

        calls["scikit-learn-intelex"] = _create_fit(IntelPCA, X, k, svd_solver="covariance_eigh")
    return calls | (create_torch_peers(X, k) if is_installed("torch") else {})


def create_fit_case(X, k, target=None, *, against=SKLEARN, ours=None, every_peer=True):
    """`fit` by everyone. `ours` is the same data in another form, for eigenspan alone."""
    pca = PCA(k).fit(X)
    implementations = {
        OURS: _create_fit(PCA, X if ours is None else ours, k)
    } | create_sklearn_peers(X, k)
    lower_bounds = {}
    if every_peer:
        implementations |= _create_other_peers(X, k)
        if not sparse.issparse(X) and X.dtype.kind == "f" and min(X.shape) <= _LARGEST_EIGH:
            tall = X.shape[0] >= X.shape[1]
            lower_bounds = (
                {"bare X.T @ X": lambda: X.T @ X} if tall else {"bare X @ X.T": lambda: X @ X.T}
            )
    error = data.create_variance_check(data.compute_reference_variances(X, pca.n_components_))
    notes = {"solver": pca.solver_, "components": pca.n_components_}
    return Case(implementations, error, target, against, lower_bounds, notes)
