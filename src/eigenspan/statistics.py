"""The textbook statistics of a fitted PCA, all in the units of Y, the centered and scaled data.

A null component is an arbitrary direction, so it counts as part of the residual.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._backends import HOST, Array, get_backend
from ._core.affine import BlockFormat, Whitening
from ._core.error_bounds import RESOLUTION
from ._core.model import PCAModel
from ._core.noise import compute_noise_variances
from ._core.row_functions import RowFunction, create_transform, reduce_residuals


class ControlLimits(NamedTuple):
    """The values that a new row from the fitted distribution exceeds with probability alpha."""

    hotelling_t2: float
    squared_prediction_error: float


def _reduce_rows(
    model: PCAModel, blocks: BlockFormat, reduce: Callable[[Array, Array], Array]
) -> RowFunction:
    """A function of each row's scores and its squared prediction error."""
    is_real = model.backend.asarray(HOST.xp.where(model.variances == 0, 0.0, 1.0))
    has_residual = float(model.rank < model.columns.n_kept)  # Otherwise it is only rounding.
    return reduce_residuals(
        model._replace(components=model.components * is_real[:, None]),
        blocks,
        lambda _: (
            lambda scores, residuals: reduce(
                scores, get_backend(residuals).sum_row_squares(residuals) * has_residual
            )
        ),
    )


def create_squared_prediction_error(
    model: PCAModel, _: Whitening, blocks: BlockFormat
) -> RowFunction:
    return _reduce_rows(model, blocks, lambda scores, errors: errors)


def create_squared_cosines(model: PCAModel, _: Whitening, blocks: BlockFormat) -> RowFunction:
    def compute_fractions(scores: Array, errors: Array) -> Array:
        backend = get_backend(scores)
        xp, squares = backend.xp, scores * scores
        totals = xp.sum(squares, axis=1) + xp.astype(errors, squares.dtype)
        return squares / xp.where(totals == 0, xp.ones_like(totals), totals)[:, None]

    return _reduce_rows(model, blocks, compute_fractions)._replace(n_outputs=model.n_components)


def create_contributions(model: PCAModel, _: Whitening, blocks: BlockFormat) -> RowFunction:
    whiten, divisor = (
        create_transform(model, Whitening(True), blocks),
        model.get_total_weight() - 1,
    )
    return whiten._replace(apply=lambda block: whiten.apply(block) ** 2 / divisor, is_fused=None)


def compute_control_limits(model: PCAModel, alpha: Any) -> ControlLimits:
    from scipy import stats

    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < 1:
        raise ValueError(f"alpha must be a probability between 0 and 1; got {alpha!r}.")
    model.compute_noise_variance()  # Raises if the residual variance is unknown.
    n, k, center = model.get_total_weight(), model.rank, model.columns.center
    # The scatter has n − center degrees of freedom. An estimated mean adds 1/n to a row's variance.
    n_degrees = n - center - k + 1
    t2_limit = math.inf if k else 0.0
    if k and n_degrees > 0:
        t2_limit = k * (n - 1) * (1 + center / n) / n_degrees * stats.f.isf(alpha, k, n_degrees)
    mean, n_degrees = _describe_prediction_error(model)
    return ControlLimits(
        float(t2_limit), float(mean * stats.chi2.isf(alpha, n_degrees) / n_degrees)
    )


def _describe_prediction_error(model: PCAModel) -> tuple[float, float]:
    """Its mean, and the degrees of freedom of the scaled χ² with its mean and variance (Box, 1954).

    With θᵢ the sum of the i-th powers of the residual eigenvalues, they are θ₁ and θ₁²/θ₂.
    """
    columns, total, residual = model.columns, model.total_variance, model.residual_variance
    if model.rank == columns.n_kept:
        return 0.0, 1.0
    if residual == 0:  # Only the rounding of the values and of the arithmetic remains.
        with columns.backend.device_context():
            noise = compute_noise_variances(
                *columns.get_center_and_variances(), columns.input_dtype
            )
            noise_trace = float(columns.backend.xp.sum(columns.scale_variances(noise)))
        return noise_trace + RESOLUTION**2 * columns.n_kept * total, 1.0
    # No residual eigenvalue exceeds the last kept one, which bounds θ₂ if it was not measured.
    fractions: Any = model.compute_variance_ratios()
    theta_1 = residual / total
    theta_2 = theta_1 * np.min(fractions, initial=theta_1)
    if (squared_norm := model.get_squared_norm()) is not None:
        theta_2 = min(theta_2, squared_norm / total / total - np.sum(fractions**2))
    return residual, theta_1**2 / max(theta_2, theta_1**2 / max(1, columns.max_rank - model.rank))
