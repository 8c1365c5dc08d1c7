"""`Whitening`: ZCA of each batch, differentiable through its mean and covariance."""

import copy
import math
import numbers
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import affine
from .buffers import ExactBufferModule
from .tensors import check_tensor

_MIN_SPLIT_SIZE = 128
# A float32 product errs by a few roundoffs of its columns' deviations: 1e-5 of the result's, if
# their variance is this multiple of the variance along an eigenvector.
_MAX_FLOAT32_VARIANCE_RATIO = 1e3


class Whitening(ExactBufferModule):
    """ZCA whitening of input of shape (..., d), with running statistics as in `BatchNorm`.

    In training it returns (x − μ)(C + eps·I)^(−1/2), from the batch's mean and covariance with
    divisor n. The gradient through both is exact, also where eigenvalues tie. In `eval()` it uses
    the running statistics, and is the identity before its first batch.

    Parameters
    ----------
    num_features : int
        d.
    momentum : float or None
        The weight of each batch in the running statistics. None weights all batches equally.
    eps : float
        Added to each eigenvalue of the covariance.
    process_group : torch.distributed.ProcessGroup, optional
        In training, the statistics cover the rows of all its ranks.

    Attributes
    ----------
    running_mean : Tensor of shape (d,)
    running_covariance : Tensor of shape (d, d)
        With divisor n − 1. Both stay in float64, and skip a batch that has NaN or infinity.
    num_batches_tracked : Tensor of shape ()

    Examples
    --------
    >>> x = torch.tensor([[3.0, 3.0], [-3.0, -3.0], [1.0, -1.0], [-1.0, 1.0]])
    >>> Whitening(2)(x).round(decimals=3)
    tensor([[ 1.,  1.],
            [-1., -1.],
            [ 1., -1.],
            [-1.,  1.]])
    """

    running_mean: Tensor
    running_covariance: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float | None = 0.1,
        eps: float = 1e-5,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        _check_options(num_features, momentum, eps)
        self.num_features, self.momentum, self.eps = int(num_features), momentum, float(eps)
        self.process_group = process_group
        self._cache: tuple[float, Tensor, Tensor] | None = None
        """An eps, a covariance and their whitening matrix."""
        self._set_buffers(
            {
                "running_mean": torch.zeros(num_features, dtype=torch.float64),
                "running_covariance": torch.eye(num_features, dtype=torch.float64),
                "num_batches_tracked": torch.zeros((), dtype=torch.long),
            }
        )

    def forward(self, x: Tensor) -> Tensor:
        """Whiten the rows of x. Every axis but the last counts as rows.

        Parameters
        ----------
        x : floating-point Tensor of shape (..., d)

        Returns
        -------
        Tensor of the same shape and dtype
        """
        check_tensor(x)
        if x.ndim == 0 or x.shape[-1] != self.num_features or not x.is_floating_point():
            raise ValueError(
                f"Whitening got {x.dtype} of shape {tuple(x.shape)}, but expects floating-point "
                f"input of shape (..., {self.num_features}). Put the features on the last axis."
            )
        mean, covariance, batch_count = self._get_buffers().values()
        rows = x.reshape(-1, self.num_features).to(mean.device)
        if not self.training:
            result = ((rows.double() - mean) @ self._get_running_matrix()).to(x.dtype)
            return result.to(x.device).reshape(x.shape)
        if self.process_group is None and len(rows) < 2:
            raise ValueError(
                f"Whitening needs at least 2 rows in training, but got shape {tuple(x.shape)}. "
                "Drop the last batch, or call eval()."
            )
        result, *statistics = _Whiten.apply(rows, self.eps, self.process_group)
        # Chosen on the device: a batch that `GradScaler` skips must not poison the statistics.
        is_valid = statistics[1].diagonal().sum().isfinite()
        batch_count += is_valid
        weight = 1 / batch_count.double().clamp(min=1) if self.momentum is None else self.momentum
        for running, current in zip((mean, covariance), statistics, strict=True):
            running.lerp_(torch.where(is_valid, current, running), weight)
        return result.to(x.device).reshape(x.shape)

    def reset_running_stats(self) -> None:
        """Forget all batches."""
        mean, covariance, batch_count = self._get_buffers().values()
        mean.zero_()
        covariance.zero_().fill_diagonal_(1)
        batch_count.zero_()

    def to_linear(self) -> torch.nn.Linear:
        """Return a trainable `Linear` that computes `forward` as in `eval()`, for deployment."""
        mean, weight = self._get_buffers()["running_mean"], self._get_running_matrix()
        return affine.create_linear(mean, weight, None, self._dtype or torch.float32)

    def _get_running_matrix(self) -> Tensor:
        covariance, cache = self.running_covariance, self._cache
        if torch.compiler.is_compiling():
            return self._compute_running_matrix()
        # By value, because averaging loops and broadcasts write to buffers without notice.
        is_comparable = cache and cache[0] == self.eps and cache[1].device == covariance.device
        if not (cache and is_comparable and torch.equal(cache[1], covariance)):
            with torch.inference_mode(False):
                cache = self._cache = self.eps, covariance.clone(), self._compute_running_matrix()
        return cache[2]

    def _compute_running_matrix(self) -> Tensor:
        covariance = self.running_covariance
        identity = torch.eye(self.num_features, dtype=covariance.dtype, device=covariance.device)
        is_initial = (covariance == identity).all() & (self.num_batches_tracked == 0)
        deviations, vectors = _decompose(covariance, self.eps)
        return torch.where(is_initial, identity, (vectors / deviations) @ vectors.T)

    def extra_repr(self) -> str:
        return f"{self.num_features}, momentum={self.momentum}, eps={self.eps}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Whitening":
        """A process group cannot be copied, so the copy shares it."""
        memo[id(self.process_group)] = self.process_group
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate


def _check_options(num_features: Any, momentum: Any, eps: Any) -> None:
    if not isinstance(num_features, numbers.Integral) or num_features < 1:
        raise ValueError(f"num_features must be a positive int; got {num_features!r}.")
    if not (momentum is None or (isinstance(momentum, numbers.Real) and 0 <= float(momentum) <= 1)):
        raise ValueError(f"momentum must be None or between 0 and 1; got {momentum!r}.")
    if not (isinstance(eps, numbers.Real) and 0 <= float(eps) < math.inf):
        raise ValueError(f"eps must be a number that is not negative; got {eps!r}.")


def _decompose(covariance: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """√(λ + eps) and the eigenvectors as columns. If `eigh` would raise, the former are NaN."""
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0.0, 0.0, 0.0))
    return (values.clamp(min=0) + (eps + 0 * covariance.diagonal().sum())).sqrt(), vectors


def _compute_scatter(centered: Tensor) -> Tensor:
    """centered.T @ centered. torch has no symmetric product, so a block is mirrored instead."""
    if (size := centered.shape[1]) < _MIN_SPLIT_SIZE or not centered.is_cpu:
        return centered.T @ centered
    left, right = centered[:, : size // 2], centered[:, size // 2 :]
    corner = left.T @ right
    upper, lower = (_compute_scatter(left), corner), (corner.T, _compute_scatter(right))
    return torch.cat([torch.cat(upper, dim=1), torch.cat(lower, dim=1)])


def _is_float32_accurate(variances: Tensor, deviations: Tensor, vectors: Tensor) -> bool:
    """For the product with the whitening matrix. False wherever checking would synchronize."""
    if torch.compiler.is_compiling() or not (vectors.is_cpu and affine.is_matmul_exact(vectors)):
        return False
    ratios = (variances @ vectors.square()) / deviations.square()
    return bool((ratios.max() < _MAX_FLOAT32_VARIANCE_RATIO) & (variances.max() < 1e20))


class _Whiten(torch.autograd.Function):
    """Returns the whitened rows, and the mean and unbiased covariance without a gradient.

    With Y the centered rows, C + eps·I = V·s²·Vᵀ and Z = Y·W, the derivative of W = V·s⁻¹·Vᵀ is
    (Vᵀ·dW·V)ᵢⱼ = −(Vᵀ·dC·V)ᵢⱼ / (sᵢ·sⱼ·(sᵢ + sⱼ)), by the Daleckii–Krein formula. It has no gap
    between eigenvalues in it. For the gradient G of Z, and M = Vᵀ·Yᵀ·G·V / n, that gives

        dX = (G − mean(G))·W − Y·V·A·Vᵀ,   Aᵢⱼ = (Mᵢⱼ + Mⱼᵢ) / (sᵢ·sⱼ·(sᵢ + sⱼ)).

    C and its eigenpairs are in float64. Where Y is ill-conditioned, the backward pass starts from
    Z, with Y·V = Z·V·s, so float32 still suffices for it. The exception is n ≤ d + 1, where the
    two terms cancel in every null direction.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, eps: float, group: Any) -> tuple[Tensor, ...]:
        centered = rows.to(torch.float64, copy=True)
        if group is None:
            mean, n_rows = centered.mean(dim=0), centered.new_full((), len(rows))
        else:
            sums = torch.cat([centered.sum(dim=0), centered.new_full((1,), len(rows))])
            dist.all_reduce(sums, group=group)
            mean, n_rows = sums[:-1] / sums[-1], sums[-1].clone()
        covariance = _compute_scatter(centered.sub_(mean)).div_(n_rows)
        if group is not None:
            dist.all_reduce(covariance, group=group)
        deviations, vectors = _decompose(covariance, eps)

        is_single = rows.dtype is not torch.float64 and len(rows) > len(mean) + 1
        if is_single and _is_float32_accurate(covariance.diagonal(), deviations, vectors):
            centered, vectors, deviations = centered.float(), vectors.float(), deviations.float()
        with affine.disable_autocast(rows):
            matrix = (vectors / deviations) @ vectors.T
            whitened = centered @ matrix
        ctx.group, ctx.saves_whitened = group, is_single and centered.dtype is torch.float64
        saved_rows = whitened.float() if ctx.saves_whitened else centered
        ctx.save_for_backward(saved_rows, matrix, vectors, deviations, n_rows)
        covariance = covariance * (n_rows / (n_rows - 1))
        ctx.mark_non_differentiable(mean, covariance)
        return whitened.to(rows.dtype), mean, covariance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "eigenspan.nn.Whitening has no second derivative in training mode, so it does not "
                "support create_graph=True. Call eval() on it for that pass."
            )
        saved = ctx.saved_tensors
        dtype = saved[0].dtype if affine.is_matmul_exact(gradient) else torch.float64
        incoming, rows, matrix, vectors, deviations, n_rows = (
            t.to(dtype) for t in (gradient, *saved)
        )
        with affine.disable_autocast(gradient):
            left = vectors * deviations if ctx.saves_whitened else vectors
            sums = torch.cat([left.T @ (rows.T @ incoming), incoming.sum(dim=0, keepdim=True)])
            if ctx.group is not None:  # In one dtype, whichever each rank computes in.
                dist.all_reduce(sums := sums.double(), group=ctx.group)
            means = (sums / n_rows).to(dtype)
            rotated = means[:-1] @ vectors
            rotated = (rotated + rotated.T) / (deviations + deviations[:, None])
            correction = (left / deviations) @ (rotated / deviations) @ vectors.T
            result = torch.addmm(means[-1] @ matrix, incoming, matrix, beta=-1)
            return result.addmm_(rows, correction, alpha=-1).to(gradient.dtype), None, None
