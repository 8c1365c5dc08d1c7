"""Converts and validates the arguments that the plots share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends import HOST, get_backend
from .._core.affine import Whitening
from .._core.row_functions import create_transform
from .._fit import FitState
from .._sources.validation import is_array

Axes = Any


def to_host(values: Any) -> np.ndarray:
    if is_array(values) and not hasattr(values, "compute"):
        return np.asarray(HOST.asarray(get_backend(values).prepare_input(values)))
    return np.asarray(values)


def get_axes(ax: Axes) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Selects a GUI backend, which a given Axes does not need.

    return pyplot.subplots(layout="constrained")[1]


def get_fit_state(pca: Any) -> FitState:
    if isinstance(pca, FitState):
        return pca
    if hasattr(pca, "to_estimator"):  # An `nn.PCA`.
        pca = pca.to_estimator()
    if not hasattr(pca, "_eigenspan_state"):
        raise TypeError(f"Expected a fitted eigenspan.PCA, got {type(pca).__name__}.")
    if pca._eigenspan_state is None:
        pca.components_  # noqa: B018  It raises the front end's own error.
    return pca._eigenspan_state


def validate_components(
    fit: FitState, components: Sequence[int], is_pair: bool = True
) -> list[int]:
    indices, n_components = list(components), fit.model.n_components
    has_length = len(indices) == 2 if is_pair else bool(indices)
    if not (has_length and all(0 <= index < n_components for index in indices)):
        raise ValueError(
            f"Cannot draw components {tuple(indices)}: pass {'two' if is_pair else 'some'}, "
            f"counted from 0, of the {n_components} that this PCA kept."
        )
    return indices


def to_vector(values: Any, parameter: str, length: int, item: str) -> np.ndarray:
    vector = to_host(values)
    if vector.shape != (length,):
        raise ValueError(
            f"{parameter} has shape {vector.shape}, but there are {length} {item}s. Pass one value "
            f"per {item}."
        )
    return vector


def is_missing(cell: Any) -> bool:
    return cell is None or (not isinstance(cell, str) and str(cell) in ("nan", "<NA>", "NaT"))


def compute_scores(fit: FitState, X: Any, components: list[int], whiten: bool) -> np.ndarray:
    scores = fit.apply(create_transform, X, Whitening(whiten))
    return to_host(scores)[:, components]
