"""Plots of the rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _fit
from .._backends import HOST
from .._core.affine import Whitening, compose_decoder
from .._core.row_functions import create_identity
from .._options import FitOptions
from .._sources import open_source
from .._sources.base import DEFAULT_OPEN_OPTIONS
from ..summary import get_feature_names
from ._inputs import Axes, compute_scores, get_axes, get_fit_state, to_host, validate_components
from ._labels import (
    Labels,
    draw_labels,
    format_component,
    label_axes,
    select_point_labels,
    set_literal_text,
)
from ._points import draw_points


def scores(
    pca: Any,
    X: Any,
    color: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    color_title: str | None = None,
    labels: Any = None,
    ellipses: bool | float = False,
    ax: Axes = None,
    **marker_options: Any,
) -> Axes:
    """Draw the rows of X on two components. The scores are never whitened.

    Parameters
    ----------
    pca : fitted PCA
    X : anything that `transform` takes, of shape (n_samples, n_features)
    color : array of shape (n_samples,) or matplotlib color, optional
        Labels get a legend, and measurements a color bar.
    components : pair of int
        Counted from 0.
    color_title : str, optional
        Of the legend or color bar. The default is the name of a Series.
    labels : array of shape (n_samples,) or True, optional
        Text for up to 200 points; None or "" skips a row. True uses the index of X.
    ellipses : bool or float
        Draw the ellipse that holds this fraction (0.95 for True) of a normal distribution with
        each group's mean and covariance. A group needs three rows.
    ax : matplotlib Axes, optional
    **marker_options
        For `Axes.scatter`. Without any but `cmap`, `norm`, `vmin` and `vmax`, more than 20,000
        rows are drawn as a density image.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> from eigenspan import PCA
    >>> X = [[2, 0], [-2, 0], [0, 1], [0, -1]]
    >>> scores(PCA().fit(X), X, labels=["a", "b", "c", "d"], marker="s").get_xlabel()
    'PC1 (80.0%)'
    """
    fit = get_fit_state(pca)
    points = compute_scores(fit, X, pair := validate_components(fit, components), whiten=False)
    point_labels, ax = select_point_labels(labels, X, points), get_axes(ax)
    label_axes(ax, fit, pair)
    options: Any = {"title": color_title, "ellipses": ellipses}
    draw_points(ax, points, color, marker_options, is_crowded=bool(point_labels.names), **options)
    if point_labels.names:
        ax.margins(0.1)
    draw_labels(ax, point_labels)
    return ax


def axes(
    pca: Any,
    X: Any = None,
    color: Any = None,
    *,
    deviations: float = 2.0,
    ax: Axes = None,
    **marker_options: Any,
) -> Axes:
    """Draw the principal axes of two columns as arrows from the mean, in the data's units.

    Parameters
    ----------
    pca : fitted PCA with two features
    X : array or frame of shape (n_samples, 2), optional
    color, ax, **marker_options
        As for `scores`.
    deviations : float
        The length of an arrow, in standard deviations.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> from eigenspan import PCA
    >>> axes(PCA().fit([[2, 0], [-2, 0], [0, 1], [0, -1]])).get_xlabel()
    'x0'
    """
    fit = get_fit_state(pca)
    if fit.schema.n_features != 2:
        raise ValueError(
            f"axes draws data with 2 columns, but this PCA has {fit.schema.n_features}. Use biplot."
        )
    mean = to_host(fit.model.get_mean())
    vectors = to_host(fit.convert(lambda model: compose_decoder(model, Whitening(True))[0])).T
    tips, ax = mean + deviations * vectors, get_axes(ax)
    for set_label, name in zip((ax.set_xlabel, ax.set_ylabel), get_feature_names(fit), strict=True):
        set_literal_text(set_label(""), name, 60)
    if X is not None:
        compute_scores(fit, X, [0], whiten=False)  # Validates the columns and the values.
        draw_points(
            ax, to_host(fit.apply(create_identity, X)), color, marker_options, is_background=True
        )
    ax.update_datalim([mean, *tips])
    ax.margins(0.12)
    ax.autoscale_view()
    # At this aspect the arrows are perpendicular, as they are in the units of Y.
    x_scale, y_scale = to_host(fit.model.columns.apply_scale(HOST.full((2,), 1.0)))
    ax.set_aspect(y_scale / x_scale if x_scale and y_scale else 1, adjustable="datalim")
    names = [format_component(fit, index) for index in range(len(tips))]
    draw_labels(ax, arrows=Labels(tips, names), origin=mean, arrow_width=2.0)
    return ax


def rgb(
    tokens: Any,
    grid: tuple[int, int] | None = None,
    *,
    pca: Any = None,
    mask: Any = None,
    ax: Axes = None,
) -> Axes:
    """Draw an image's patch tokens with their first three components as red, green and blue.

    Parameters
    ----------
    tokens : array of shape (height, width, d) or (height * width, d)
    grid : (height, width), optional
        For flat tokens of an image that is not square.
    pca : fitted PCA, optional
        Gives several images the same colors. The default is a fit of these tokens.
    mask : boolean array that broadcasts against `tokens.shape[:-1]`, or of shape `grid`, optional
        Tokens where it is false are left out of the fit, may hold NaN, and are drawn black.
    ax : matplotlib Axes, optional

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> tokens = np.random.default_rng(0).standard_normal((4, 6, 8))
    >>> rgb(tokens, mask=tokens[..., 0] > 0).images[0].get_array().shape
    (4, 6, 3)
    """
    shape = tuple(tokens.shape)
    if len(shape) not in (2, 3):
        raise ValueError(f"Expected the tokens of one image, but got shape {shape}.")
    n_tokens = math.prod(shape[:-1])
    if grid is None:
        grid = shape[:2] if len(shape) == 3 and shape[0] > 1 else (math.isqrt(n_tokens),) * 2
    if math.prod(grid) != n_tokens:
        raise ValueError(
            f"{n_tokens} tokens do not fill a grid of {grid[0]} × {grid[1]}. Drop any class and "
            "register tokens, or pass grid=(height, width)."
        )
    mask = to_host(True if mask is None else mask).astype(bool)
    try:
        mask = mask if mask.shape == tuple(grid) else np.broadcast_to(mask, shape[:-1])
    except ValueError:
        raise ValueError(
            f"mask of shape {mask.shape} does not broadcast to {shape[:-1]}."
        ) from None
    rows = to_host(tokens)[mask.reshape(shape[:-1])]
    if pca is None and len(rows) < 3:
        raise ValueError(f"rgb needs 3 unmasked tokens to fit 3 components; got {len(rows)}.")
    fit = get_fit_state(
        _fit.fit(open_source(rows, DEFAULT_OPEN_OPTIONS), FitOptions(3)) if pca is None else pca
    )
    if fit.model.n_components < 3:
        raise ValueError(f"rgb needs 3 components, but this PCA has {fit.model.n_components}.")
    image = np.zeros((*grid, 3))
    # A logistic function of the whitened scores, so that outliers do not compress the other colors.
    image[mask.reshape(grid)] = 0.5 + 0.5 * np.tanh(compute_scores(fit, rows, [0, 1, 2], True))
    ax = get_axes(ax)
    ax.imshow(image, interpolation="nearest")
    ax.set_axis_off()
    return ax
