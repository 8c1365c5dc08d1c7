"""PyTorch: `nn.PCA`, `nn.pca` and `nn.Whitening`, against plain torch code."""

from functools import partial

import numpy as np

from ..data import generate_power_law
from ..harness import OURS, Case
from ..peers import is_installed

LINEAR = "torch.nn.Linear"
SVD = "torch.linalg.svd"
EIGH = "float32 torch.linalg.eigh"


def _compare_forward(settings, rows, offset):
    import torch

    from eigenspan import nn

    rows = settings.rows(rows)
    X = generate_power_law(max(rows, 3000), settings.columns(768), offset=offset)
    X = torch.from_numpy(X).to(settings.device)
    module, x = nn.PCA(128).fit(X[:3000]), X[:rows]
    layer = module.to_linear().requires_grad_(False)
    expected = module(x[:1000].double())

    def error(scores):
        return float(((scores[:1000] - expected).abs() / module.explained_variance_.sqrt()).max())

    return Case({OURS: lambda: module(x), LINEAR: lambda: layer(x)}, error, 1 / 1.2, LINEAR)


def _generate_stack(settings, count, rows, columns, k):
    """The matrices, and a function for the relative error of their first k variances."""
    import torch

    count = 2 if settings.small else count
    X = generate_power_law(count * rows, columns).reshape(count, rows, columns)
    expected = np.linalg.svd(X - X.mean(axis=1, keepdims=True, dtype=float), compute_uv=False)
    expected = expected[:, :k] ** 2 / (rows - 1)

    def error(variances):
        return float(np.abs(variances.cpu().numpy() / expected - 1).max())

    return torch.from_numpy(X).to(settings.device), error


def _compare_batched(settings, count, rows, columns, k, target):
    import torch

    from eigenspan import nn

    x, error = _generate_stack(settings, count, rows, columns, k)

    def solve_with_eigh():
        """Of the covariance or the Gram matrix, whichever is smaller."""
        centered = x - x.mean(dim=1, keepdim=True)
        matrix = centered if rows < columns else centered.mT
        values, vectors = torch.linalg.eigh(matrix @ matrix.mT)
        return vectors[..., -k:].mT @ matrix, values[:, -k:].flip(1) / (rows - 1)

    implementations = {OURS: lambda: nn.pca(x, k).variances, EIGH: lambda: solve_with_eigh()[1]}
    return Case(implementations, error, target, EIGH)


def _compare_whitening(settings, rows, columns, target):
    import torch

    from eigenspan import nn

    rows, columns = (200, 16) if settings.small else (rows, columns)
    x = torch.from_numpy(generate_power_law(rows, columns)).to(settings.device).requires_grad_()
    incoming, layer = x.detach().flip(0).sin(), nn.Whitening(columns).to(x.device)
    running_mean, running_covariance = x.new_zeros(columns), x.new_zeros(columns, columns)

    def solve_with_eigh(x):
        mean = x.mean(dim=0)
        centered = x - mean
        covariance = centered.T @ centered / rows
        running_mean.lerp_(mean.detach().float(), 0.1)
        running_covariance.lerp_(covariance.detach().float(), 0.1)
        values, vectors = torch.linalg.eigh(covariance)
        return centered @ ((vectors * (values + 1e-5).rsqrt()) @ vectors.T)

    def step(whiten, x):
        output = whiten(x)
        return output.detach(), *torch.autograd.grad(output, x, incoming.to(x.dtype))

    def error(results):
        pairs = zip(results, expected, strict=True)
        return max(float((actual - each).abs().max() / each.abs().max()) for actual, each in pairs)

    expected = step(solve_with_eigh, x.double())
    return Case(
        {OURS: partial(step, layer, x), EIGH: partial(step, solve_with_eigh, x)},
        error,
        target,
        EIGH,
    )


def _compare_gradient(settings, count, rows, columns, k):
    import torch

    from eigenspan import nn

    x, error = _generate_stack(settings, count, rows, columns, k)
    x.requires_grad_()

    def solve_with_svd():
        left, singular, _ = torch.linalg.svd(x - x.mean(dim=1, keepdim=True), full_matrices=False)
        return left[..., :k] * singular[:, None, :k], singular[:, :k] ** 2 / (rows - 1)

    def solve_with_eigh():
        centered = x - x.mean(dim=1, keepdim=True)
        values, vectors = torch.linalg.eigh(centered.mT @ centered / (rows - 1))
        return centered @ vectors[..., -k:], values[:, -k:].flip(1)

    def ours():
        result = nn.pca(x, k)
        return result.scores, result.variances

    def step(decompose):
        scores, variances = decompose()
        torch.autograd.grad(scores.abs().mean() + variances.sum(), x)
        return variances.detach()

    implementations = {
        OURS: ours,
        SVD: solve_with_svd,
        "covariance, torch.linalg.eigh": solve_with_eigh,
    }
    return Case(
        {name: partial(step, call) for name, call in implementations.items()}, error, 2, SVD
    )


def list_cases(settings):
    if not is_installed("torch"):
        return
    for rows in (1, 100_000):
        name = f"forward of {rows:,} × 768, k=128"
        yield name, partial(_compare_forward, settings, rows, 1)
        yield f"near: {name}, at offset 1,000", partial(_compare_forward, settings, rows, 1000)
    for prefix, *shape in (("", 256, 1024, 64, 8), ("near: ", 64, 196, 384, 3)):
        name = "pca and its gradient, {} matrices of {:,} × {}, k={}".format(*shape)
        yield prefix + name, partial(_compare_gradient, settings, *shape)
    for *shape, target in ((8, 256, 384, 3, 1), (100_000, 32, 3, 3, None)):
        name = "pca, {:,} matrices of {} × {}, k={}".format(*shape)
        yield name, partial(_compare_batched, settings, *shape, target)
    for prefix, rows in (("", 4096), ("near: ", 1024)):
        for columns in (64, 256, 768):
            name = f"Whitening and its gradient, {rows:,} × {columns}"
            yield prefix + name, partial(_compare_whitening, settings, rows, columns, 1 / 1.2)
