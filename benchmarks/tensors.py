"""Workloads made on the device, their float64 variances, and the peers that run there."""

import math

import torch

from eigenspan._backends import get_backend

from .harness import OURS
from .peers import is_installed

_BLOCK_ELEMENTS = 2**27


def generate_power_law(rows, columns, dtype, device):
    """As `data.generate_power_law`. The rotation is a Kronecker product, for speed."""
    generator = torch.Generator(device).manual_seed(0)

    def draw_normal(*shape):
        return torch.randn(shape, generator=generator, device=device)

    side = max(size for size in range(1, math.isqrt(columns) + 1) if columns % size == 0)
    left, right = (torch.linalg.qr(draw_normal(size, size))[0] for size in (side, columns // side))
    deviations = (torch.randperm(columns, generator=generator, device=device) + 1) ** -0.5
    mean = deviations.square().mean().sqrt() * draw_normal(columns)
    X = torch.empty((rows, columns), dtype=dtype, device=device)
    for block in X.split(max(1, _BLOCK_ELEMENTS // columns)):
        values = (draw_normal(*block.shape) * deviations).view(len(block), side, -1) @ right
        block.copy_((values.mT @ left).reshape(block.shape) + mean)
    return X


def _multiply_in_float64(X):
    """The covariance, or the Gram matrix if that is smaller, from float64 blocks."""
    tall = X.shape[0] >= X.shape[1]
    blocks = X.split(_BLOCK_ELEMENTS // min(X.shape), dim=0 if tall else 1)
    mean = sum(block.sum(0, dtype=torch.float64) for block in blocks) / len(X) if tall else None
    product = torch.zeros((min(X.shape),) * 2, dtype=torch.float64, device=X.device)
    for block in blocks:
        block = block.double()
        block = block - mean if tall else (block - block.mean(0)).T
        product.addmm_(block.T, block)
    return product.div_(len(X) - 1)


def compute_reference_variances(X, count):
    return torch.linalg.eigvalsh(_multiply_in_float64(X)).flip(0)[:count].cpu().numpy()


def view_as_cupy(X):
    """A CuPy view of a CUDA tensor, or None."""
    if not (X.is_cuda and is_installed("cupy")):
        return None
    import cupy

    if X.dtype != torch.bfloat16:
        return cupy.from_dlpack(X)
    if not is_installed("ml_dtypes"):
        return None
    import ml_dtypes

    return cupy.from_dlpack(X.view(torch.int16)).view(ml_dtypes.bfloat16)


def _fit_plainly(X, k, xp, to_float32):
    """What a user would write: center, multiply, `eigh`, and map back if the data is wide."""
    Y = to_float32(X)
    if Y is X:
        Y = X - X.mean(0)
    else:
        Y -= Y.mean(0)
    tall = X.shape[0] >= X.shape[1]
    values, vectors = xp.linalg.eigh(Y.T @ Y if tall else Y @ Y.T)
    if not tall:
        vectors = vectors[:, -k:].T @ Y
    return values[[-index for index in range(1, k + 1)]] / (len(X) - 1)


def _fit_scikit_learn(X, k):
    import sklearn
    from sklearn.decomposition import PCA

    with sklearn.config_context(array_api_dispatch=True):
        return PCA(k, svd_solver="covariance_eigh").fit(X.float()).explained_variance_


def _fit_flashlib(X, k):
    """It is approximate, and changes torch's settings."""
    n_threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    try:
        import flashlib

        variances = flashlib.PCA(k, tol=1e-3).fit(X).explained_variance_
        return variances.sort(descending=True)[0]
    finally:
        torch.set_num_threads(n_threads)
        torch.set_float32_matmul_precision(precision)


def bind_other_kernels(X, call):
    """By name: the call with the GPU kernels that `EIGENSPAN_KERNELS` does not select."""
    if not (X.is_cuda and is_installed("triton")):
        return {}
    backend = get_backend(X)
    selected = backend.kernels
    name = "cuBLAS" if selected.products[0].is_fused else "Triton"
    other = backend.create_kernels(name.lower())

    def call_with_other_kernels():
        backend.kernels = other
        try:
            return call()
        finally:
            backend.kernels = selected

    return {f"{OURS} with {name} kernels": call_with_other_kernels}


def create_peers(X, k):
    calls = {
        "torch cov + eigh": lambda: _fit_plainly(X, k, torch, torch.Tensor.float),
        "torch in float64 blocks": lambda: torch.linalg.eigh(_multiply_in_float64(X))[0].flip(0)[
            :k
        ],
    }
    if X.is_cuda and X.dtype == torch.float32 and is_installed("flashlib"):
        calls["flashlib, tol=1e-3"] = lambda: _fit_flashlib(X, k)
    if X.is_cuda and X.shape[0] >= X.shape[1]:
        calls["scikit-learn covariance_eigh"] = lambda: _fit_scikit_learn(X, k)
    if (view := view_as_cupy(X)) is not None:
        import cupy

        def to_float32(array):
            return array.astype(cupy.float32, copy=False)

        calls["CuPy cov + eigh"] = lambda: _fit_plainly(view, k, cupy, to_float32)
        if is_installed("cuml"):
            from cuml import PCA

            calls["cuML"] = lambda: PCA(n_components=k).fit(to_float32(view)).explained_variance_
    return calls


def compute_plain_covariance(X):
    Y = X - X.mean(0)
    return Y.T @ Y / (len(X) - 1)
