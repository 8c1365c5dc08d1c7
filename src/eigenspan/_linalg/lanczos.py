"""The top eigenpairs of a positive semidefinite operator, by block Lanczos with thick restarts."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._backends import HOST, Array, NonFiniteError
from .._dtypes import UNIT_ROUNDOFF
from . import costs
from .orthogonal import compute_inner_products, generate_start_vectors, orthonormalize_against
from .problem import (
    MISS_PROBABILITY,
    RESIDUAL_RTOL,
    Eigenpairs,
    EigenRequest,
    SymmetricOperator,
    bound_ritz_errors,
)

# About this many unit roundoffs of the largest eigenvalue remain in every residual.
RESIDUAL_FLOOR = 1 / 16
# Eigenvalues this close, relatively, may be copies of one another.
_CLUSTER_RTOL = 1e-3
# Fewer blocks than this say nothing about the spectrum.
_MIN_BLOCKS = 3
# The norm of the random part of a warm start's vectors.
_WARM_START_NOISE = 0.15

np = HOST.xp


def run_lanczos(
    operator: SymmetricOperator,
    request: EigenRequest,
    max_cost: float,
    approximate_matmat: Callable[[Array], Array] | None = None,
) -> Eigenpairs | None:
    """The eigenpairs, or None if they would cost more than `max_cost`.

    `approximate_matmat` is a cheap approximation of the operator, which improves the start block.
    """
    block_size = costs.get_lanczos_block_size(operator.backend.tuning, request.expected_count)
    while True:
        pairs = _BlockLanczos(operator, block_size, approximate_matmat).run(request, max_cost)
        # A block finds no more copies of an eigenvalue than it has vectors.
        if pairs is None or 2 * _count_largest_cluster(pairs.values) <= block_size:
            return pairs
        block_size = min(4 * block_size, 2 * pairs.values.shape[0])


def _count_largest_cluster(values: Array) -> int:
    """Among the values above the last, which a further copy of one of them would displace."""
    above = values[values > values[-1] * (1 + 1e-7)]
    ends = np.searchsorted(-values, -(1 - _CLUSTER_RTOL) * above, side="right")
    return int(np.max(ends - np.arange(above.shape[0]), initial=1))


def _get_min_overlap(n_vectors: int) -> float:
    """The norm that a fixed unit vector's products with random vectors exceed almost surely.

    Each product with a vector uniform on (−½, ½) has a density of at most √2 (Ball, 1986), so the
    probability of a ball of radius r is at most its volume times √2 per dimension.
    """
    log_unit_volume = n_vectors / 2 * math.log(math.pi) - math.lgamma(n_vectors / 2 + 1)
    return math.exp((math.log(MISS_PROBABILITY) - log_unit_volume) / n_vectors) / math.sqrt(2)


class _RitzPairs(NamedTuple):
    """On the host, with the trace scaled to 1."""

    values: Array
    rotation: Array
    """Row i holds the coordinates of Ritz vector i in the basis."""
    pending_products: Array
    """The inner products of the block that extends the basis."""


class _Restart(NamedTuple):
    rotation: Array
    discarded_values: Array
    discarded_residuals: Array
    """Column i holds the residual of a discarded Ritz vector, in the next block's coordinates."""


class _BlockLanczos:
    """A growing orthonormal basis Q, with the projected matrix Q·A·Qᵀ."""

    def __init__(
        self,
        operator: SymmetricOperator,
        block_size: int,
        approximate_matmat: Callable[[Array], Array] | None,
    ) -> None:
        self.operator, self.block_size = operator, block_size
        self.backend, self.dtype = backend, dtype = operator.backend, operator.dtype
        self.storage = backend.empty((0, operator.size), dtype)
        self.basis_size = 0
        self.projected_rows: list[Array] = []
        """Blocks of rows of the projected matrix, each as far as the diagonal."""
        self.restarts: list[_Restart] = []

        def generate_block(seed: int) -> Array:  # Its rows have norms near 1.
            values = generate_start_vectors(
                backend.float64_backend, block_size, operator.size, seed
            )
            return backend.asarray(values * math.sqrt(12 / operator.size), dtype)

        self.pending = generate_block(0)
        self.pending_products: Array | None = None
        self.noise = UNIT_ROUNDOFF[dtype] * self.pending
        self.random_scale = math.sqrt(12 / operator.size) / 1.5
        """The start block's random part over the block's norm, which is below 1.5 for noise."""
        if approximate_matmat is not None:
            block = generate_block(1)
            for _ in range(3):
                image = backend.asarray(approximate_matmat(block) / operator.trace, dtype)
                block = orthonormalize_against(backend, image + self.noise, None, self.noise)
            self.pending = block + _WARM_START_NOISE * self.pending
            self.random_scale *= 1.5 * _WARM_START_NOISE / (1 + 1.5 * _WARM_START_NOISE)

    def run(self, request: EigenRequest, max_cost: float) -> Eigenpairs | None:
        operator, block_size, tuning = self.operator, self.block_size, self.backend.tuning
        max_basis_size = costs.get_max_basis_size(request.expected_count, block_size)

        def estimate_step_cost(basis_size: int) -> float:
            return costs.estimate_lanczos_step_cost(
                tuning, operator.vector_cost, operator.size, basis_size, block_size
            )

        total_cost = cost_since_check = 0.0
        n_vectors = next_check = 0
        while self.basis_size + block_size <= operator.size:
            if n_vectors < _MIN_BLOCKS * block_size:
                # Idle BLAS threads busy-wait, and would slow the dense solver after a fallback.
                self.backend.run_with_serial_products(self._extend_basis, max_basis_size)
            else:
                self._extend_basis(max_basis_size)
            step_cost, n_vectors = estimate_step_cost(self.basis_size), n_vectors + block_size
            total_cost, cost_since_check = total_cost + step_cost, cost_since_check + step_cost
            check_cost = costs.estimate_dense_cost(
                tuning, self.basis_size, self.basis_size, "float64"
            )
            is_overdue = (
                cost_since_check > (12 if self.basis_size < max_basis_size else 1) * check_cost
            )
            if n_vectors < _MIN_BLOCKS * block_size or not (n_vectors >= next_check or is_overdue):
                continue
            total_cost, cost_since_check = total_cost + check_cost, 0.0

            ritz = self._compute_ritz_pairs()
            count = request.count_needed(ritz.values)
            # The residuals of a null space are rounding errors, and may never decrease.
            is_strict = n_vectors < 2 * costs.estimate_vector_count(count or n_vectors, block_size)
            pairs, n_converged = self._check_convergence(ritz, count, request.atol, is_strict)
            if pairs is not None:
                return pairs
            expected_count = count or self._extrapolate_count(ritz.values, request)
            is_flat = self._is_spectrum_flat(ritz.values, expected_count)
            n_remaining = (
                costs.estimate_vector_count(expected_count, block_size, is_flat) - n_vectors
            )
            remaining_cost = max(step_cost, estimate_step_cost(n_remaining // 2)) * n_remaining
            if remaining_cost / block_size > max_cost or total_cost > 1.5 * max_cost:
                return None
            # Each further eigenvalue takes two or three vectors, so check again no sooner.
            interval = int(block_size * check_cost / step_cost / 2)
            next_check = n_vectors + max(2 * (expected_count - n_converged), interval)
            if count is not None and self.basis_size >= costs.get_max_basis_size(count, block_size):
                self._restart(ritz, max(count + block_size, self.basis_size // 2))
        return None

    def _orthonormalize_pending(self) -> Array:
        basis = self.storage[: self.basis_size, :] if self.basis_size else None
        return orthonormalize_against(
            self.backend, self.pending, basis, self.noise, self.pending_products
        )

    def _extend_basis(self, max_basis_size: int) -> None:
        """Add the pending block to the basis, and make the new part of its image pending."""
        backend, operator, old_size = self.backend, self.operator, self.basis_size
        block, self.basis_size = self._orthonormalize_pending(), old_size + self.block_size
        if self.basis_size > self.storage.shape[0]:
            capacity = max(max_basis_size + self.block_size, self.basis_size + old_size // 2)
            storage = backend.empty((capacity, operator.size), self.dtype)
            self.storage = backend.set_rows(storage, 0, self.storage) if old_size else storage
        self.storage = backend.set_rows(self.storage, old_size, block)

        # With the trace scaled to 1, nothing leaves float32's range.
        image = backend.asarray(operator.matmat(block) / operator.trace, self.dtype)
        basis = self.storage[: self.basis_size, :]
        self.projected_rows.append(image @ basis.T)
        # With the noise, an exhausted Krylov space continues in new directions.
        self.noise = backend.xp.roll(self.noise, 1, axis=1)
        self.pending = image - self.projected_rows[-1] @ basis + self.noise / (3 * operator.size)
        self.pending_products = compute_inner_products(backend, self.pending)

    def _compute_ritz_pairs(self) -> _RitzPairs:
        backend, size = self.backend.float64_backend, self.basis_size
        xp, zeros = backend.xp, backend.full((size, size), 0.0)
        rows = backend.import_arrays(*self.projected_rows)
        padded = [
            xp.concat([each, zeros[: each.shape[0], each.shape[1] :]], axis=1) for each in rows
        ]
        backend = backend.for_matrix(size)
        lower, products = backend.import_arrays(xp.tril(xp.concat(padded)), self.pending_products)
        xp = backend.xp
        is_finite = xp.all(xp.isfinite(lower))  # `eigh` can fail on NaN, or ignore it.
        matrix = xp.where(is_finite, lower + xp.tril(lower, k=-1).T, xp.zeros_like(lower))
        values, rotation = backend.kernels.compute_top_eigenpairs(backend, matrix, size, None)
        ritz = _RitzPairs(*HOST.import_arrays(values, rotation, products))
        if not np.all(np.isfinite(ritz.pending_products)):
            raise NonFiniteError
        return ritz

    def _check_convergence(
        self, ritz: _RitzPairs, count: int | None, atol: float, is_strict: bool
    ) -> tuple[Eigenpairs | None, int]:
        """The result if there is one, and how many of the needed Ritz pairs have converged."""
        values, trace, roundoff = ritz.values, self.operator.trace, UNIT_ROUNDOFF[self.dtype]
        # Only the image of the last block has a part outside the basis.
        last = ritz.rotation[:, -self.block_size :]
        residual_norms = np.sqrt(abs(np.sum((last @ ritz.pending_products) * last, axis=1)))
        floor = roundoff * (RESIDUAL_FLOOR if is_strict else 4) * values[0]
        tolerances = np.maximum(RESIDUAL_RTOL[self.dtype] * values + floor, atol / trace - values)
        is_converged = residual_norms <= tolerances
        n_converged = int(np.count_nonzero(is_converged[:count]))
        if count is None or n_converged < count:
            return None, n_converged
        # Below 256 roundoffs, the Ritz values are too inaccurate for the caller to accept.
        threshold = max(values[count - 1] + tolerances[count - 1], 256 * roundoff * values[0])
        # The copies of an eigenvalue that were found use up as many of the random vectors.
        n_free = max(self.block_size // 2, self.block_size - _count_largest_cluster(values[:count]))
        overlap = self._bound_start_overlap(ritz, is_converged, float(threshold))
        if not overlap <= self.random_scale * _get_min_overlap(n_free):
            return None, n_converged
        next_value = float(np.max(values[~is_converged], initial=0))
        errors = bound_ritz_errors(values[:count], residual_norms[:count], next_value)
        vectors = self._rotate_basis(ritz.rotation[:count, :])
        # The Ritz values hold the top of the spectrum. The others are taken to be equal.
        n_others = max(1, self.operator.max_rank - values.shape[0])
        squares = float(values @ values + (1 - np.sum(values)) ** 2 / n_others) * trace * trace
        return Eigenpairs(values[:count] * trace, vectors, errors * trace, squares), count

    def _bound_start_overlap(
        self, ritz: _RitzPairs, is_converged: Array, threshold: float
    ) -> float:
        """Bound the start block's products with any missed eigenvector u above `threshold`.

        A Ritz pair (θ, y) with residual r has u·y = u·r / (λ − θ), and u is orthogonal to the
        converged ones. The start block is a combination of Ritz vectors, and all the residuals lie
        in one block, so the terms cancel as the iteration proceeds. A small residual alone does
        not show that nothing was missed; a bound that random vectors almost surely exceed does.
        """
        coordinates = np.eye(self.block_size)
        for rotation, discarded_values, discarded_residuals in self.restarts:
            rotated = rotation[:, : len(coordinates)] @ coordinates
            n_kept = -discarded_values.shape[0]
            discarded = rotated[n_kept:] / (threshold - discarded_values)[:, None]
            coordinates = np.concat([rotated[:n_kept], discarded_residuals @ discarded])
        rotated = ritz.rotation[:, : len(coordinates)] @ coordinates
        factors = np.where(is_converged, 0.0, 1 / (threshold - ritz.values))
        combination = ritz.rotation[:, -self.block_size :].T @ (factors[:, None] * rotated)
        return math.sqrt(abs(np.sum((ritz.pending_products @ combination) * combination)))

    def _count_reliable_values(self) -> int:
        """How many Ritz values are approximately right."""
        return max(2, self.basis_size // 6)

    def _extrapolate_count(self, values: Array, request: EigenRequest) -> int:
        """How many eigenpairs the request will need if the spectrum continues as a power law."""
        n_known = self._count_reliable_values()
        ratio = max(float(values[n_known - 1] / values[n_known // 2 - 1]), 1e-30)
        slope = math.log(ratio, n_known / (n_known // 2))
        tail = (np.arange(n_known + 1, request.max_count + 1) / n_known) ** slope
        count = request.count_needed(np.concat([values[:n_known], tail * values[n_known - 1]]))
        return max(count or request.max_count, self.basis_size)

    def _is_spectrum_flat(self, values: Array, count: int) -> bool:
        """Whether the needed eigenvalues reach into a bulk as narrow as that of pure noise."""
        n_known = min(count, self._count_reliable_values())
        n_others = max(1, self.operator.max_rank - n_known)
        mean_of_others = (1 - float(np.sum(values[:n_known]))) / n_others
        bulk_edge = (1 + math.sqrt(self.operator.aspect_ratio)) ** 2 * mean_of_others
        return bool(values[n_known - 1] < 1.2 * bulk_edge)

    def _rotate_basis(self, rotation: Array) -> Array:
        return self.backend.asarray(rotation, self.dtype) @ self.storage[: self.basis_size, :]

    def _restart(self, ritz: _RitzPairs, n_kept: int) -> None:
        """Shrink the basis to its leading Ritz vectors."""
        block = self._orthonormalize_pending()
        coupling = HOST.asarray(block @ self.pending.T, "float64")
        residuals = coupling @ ritz.rotation[n_kept:, -self.block_size :].T
        self.restarts.append(_Restart(ritz.rotation, ritz.values[n_kept:], residuals))
        kept = self._rotate_basis(ritz.rotation[:n_kept, :])
        self.storage, self.basis_size = self.backend.set_rows(self.storage, 0, kept), n_kept
        self.projected_rows = [np.eye(n_kept) * ritz.values[:n_kept]]
        self.pending, self.pending_products = block, None
