"""What the eigensolvers take and return."""

from collections.abc import Callable
from typing import NamedTuple

from .._backends import HOST, Array, Backend

MISS_PROBABILITY = 1e-9
# By the precision of the operator. A residual bounds its eigenvalue's error.
RESIDUAL_RTOL = {"float32": 5e-5, "float64": 1e-9}


class SymmetricOperator(NamedTuple):
    """A positive semidefinite operator."""

    matmat: Callable[[Array], Array]
    """Maps row vectors to their images."""
    size: int
    backend: Backend
    dtype: str
    trace: float
    vector_cost: float
    """Of applying it to one vector, in the units of `Tuning`."""
    max_rank: int
    aspect_ratio: float
    """If it is AᵀA, the shorter side of A over the longer. That sets the width of a noise bulk."""


class EigenRequest(NamedTuple):
    """Which of the largest eigenvalues to compute."""

    max_count: int
    expected_count: int
    rule: Callable[[Array], int] | None = None
    """How many are needed, from the leading ones as fractions of the trace. None: `max_count`."""
    n_oversamples: int = 0
    """Further ones, which separate the last needed one from the rest."""
    atol: float = 0.0
    """Eigenvalues below this need no accuracy."""

    def limit_count(self, bound: int) -> "EigenRequest":
        if self.max_count <= bound:
            return self
        return self._replace(max_count=bound, expected_count=min(bound, self.expected_count))

    def count_needed(self, fractions: Array) -> int | None:
        """How many of these leading eigenvalues are needed, or None if more are."""
        count = self.max_count if self.rule is None else min(self.max_count, self.rule(fractions))
        count += self.n_oversamples
        return count if count <= fractions.shape[0] else None


class Eigenpairs(NamedTuple):
    values: Array
    """Descending. They may still be on the device, and there may be more than were needed."""
    vectors: Array
    errors: Array | None = None
    """Bounds on the host, beyond a few roundoffs of the largest eigenvalue."""
    squared_norm: Array | float | None = None
    """The sum of the squares of all the eigenvalues, if it is known. It may be on the device."""


def bound_ritz_errors(values: Array, residual_norms: Array, next_value: float) -> Array:
    """An error is at most the residual norm, and its square over the gap to `next_value`."""
    return residual_norms**2 / HOST.xp.maximum(values - next_value, residual_norms + 1e-300)
