"""Rotations of the loadings toward simple structure. They run on the host, in float64."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from ._backends import HOST
from ._core.model import PCAModel
from ._linalg.orthogonal import normalize_signs

_MAX_ITERATIONS = 20_000
_N_GRADIENT_ITERATIONS = 30
# Per row. The gain of a rotation is quadratic in its angle, so that is then about 1e-7.
_MIN_GAIN = 1e-14
_PROMAX_POWER = 4
# Loadings below this fraction of their column's deviation are rounding errors without a direction.
_MIN_RELATIVE_NORM = 1e-6


class RotatedLoadings(NamedTuple):
    """The rotated components are in descending order of `variances`."""

    loadings: Any
    """(n_features, n_components): `loadings_ @ rotation`."""
    rotation: Any
    """(n_components, n_components). It is orthogonal for varimax."""
    variances: Any
    """(n_components,): the column sums of the squared loadings."""


def rotate_loadings(model: PCAModel, method: str) -> RotatedLoadings:
    """Null components stay as they are."""
    if not isinstance(method, str) or method not in ("varimax", "promax"):
        raise ValueError(f"method must be 'varimax' or 'promax'; got {method!r}.")
    with model.backend.device_context():
        loadings, variances = HOST.import_arrays(model.compute_loadings(), model.columns.variances)
    rotation, rank = np.eye(model.n_components), model.rank
    if rank > 1:
        real = loadings[:, :rank]
        norms = np.linalg.norm(real, axis=1)
        has_direction = norms > _MIN_RELATIVE_NORM * np.fmax(np.sqrt(variances), norms)
        # Kaiser's normalization gives every column of the data the same weight.
        matrix = _compute_varimax(real[has_direction] / norms[has_direction, None])
        if method == "promax":
            matrix = matrix @ _compute_promax(real @ matrix)
        matrix = matrix[:, np.argsort(-np.linalg.norm(real @ matrix, axis=0), stable=True)]
        rotated = (real @ matrix).T
        signs = np.sign(np.sum(rotated * normalize_signs(HOST, rotated.copy()), axis=1))
        rotation[:rank, :rank] = matrix * signs
    loadings = loadings @ rotation
    return RotatedLoadings(loadings, rotation, np.sum(loadings * loadings, axis=0))


def _compute_varimax(loadings: Any) -> Any:
    """The orthogonal matrix that maximizes the variance of each column's squares.

    The usual iteration, which takes the polar factor of the gradient, selects a maximum. It can
    oscillate, crawl or rest at a minimum, so the optimal angles of pairs of columns finish the job.
    """
    n_rows, identity = len(loadings), np.eye(loadings.shape[1])
    current, step_size = _evaluate_varimax(loadings, identity), 1.0
    for iteration in range(_MAX_ITERATIONS):
        rotation, rotated, squares, criterion = current
        products, cubes = rotated.T @ rotated, rotated.T @ (rotated * squares)
        sums, fourths = np.diag(products), np.diag(cubes)
        # Turning columns x and y by φ gains Re(z·(exp(−4iφ) − 1))/4, where z = Σw² − (Σw)²/n and
        # w = (x + iy)². The best angle is arg(z)/4.
        z = fourths[:, None] + fourths - 6 * (squares.T @ squares) + 4j * (cubes.T - cubes)
        z -= (sums[:, None] - sums + 2j * products) ** 2 / n_rows
        gains, angles = np.triu(abs(z) - z.real, 1) / 4, np.triu(np.angle(z), 1) / 4
        best_pair = np.unravel_index(gains.argmax(), gains.shape)
        if gains[best_pair] <= _MIN_GAIN * n_rows:
            return rotation
        if iteration < _N_GRADIENT_ITERATIONS:
            step = cubes - products * sums / n_rows
        else:
            step = identity + step_size * (angles.T - angles)
        current = _evaluate_varimax(loadings, rotation @ step)
        if current[3] - criterion > gains[best_pair]:
            step_size = min(2.0, 1.25 * step_size)
            continue
        step, step_size = np.zeros_like(identity), max(step_size / 2, 1 / len(identity))
        step[best_pair] = np.tan(angles[best_pair])
        current = _evaluate_varimax(loadings, rotation @ (identity + step.T - step))
    from sklearn.exceptions import ConvergenceWarning

    message = f"Varimax did not converge in {_MAX_ITERATIONS} iterations. Rotate fewer components."
    warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return current[0]


def _evaluate_varimax(loadings: Any, matrix: Any) -> tuple[Any, Any, Any, float]:
    """The rotation nearest to `matrix`, the rotated loadings, their squares and the criterion."""
    left, _, right = np.linalg.svd(matrix)
    rotated = loadings @ (rotation := left @ right)
    squares = rotated * rotated
    sums = np.ones(len(squares)) @ squares
    return rotation, rotated, squares, np.vdot(squares, squares) - sums @ sums / len(squares)


def _compute_promax(loadings: Any) -> Any:
    """The least-squares map of varimax loadings onto their powers, for factors of variance 1."""
    scales = np.max(abs(loadings), axis=0)  # The result does not depend on the targets' scales.
    scaled = loadings / scales
    matrix = np.linalg.lstsq(scaled, scaled * abs(scaled) ** (_PROMAX_POWER - 1))[0]
    matrix *= scales[0] / scales[:, None]
    return matrix * np.linalg.norm(np.linalg.inv(matrix), axis=1)
