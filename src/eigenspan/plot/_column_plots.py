"""Plots of the variances, and of the columns' loadings."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .._core.model import PCAModel, require_known
from .._fit import FitState
from .._utils import escape_text
from ..summary import get_feature_names
from ._inputs import (
    Axes,
    compute_scores,
    get_axes,
    get_fit_state,
    to_host,
    to_vector,
    validate_components,
)
from ._labels import (
    ARROW_COLOR,
    LITERAL_TEXT,
    NO_LABELS,
    Labels,
    draw_labels,
    format_component,
    get_font_size,
    label_axes,
    select_point_labels,
    set_literal_text,
)
from ._points import draw_legend, draw_points

_MAX_BARS = 60
_MAX_NAMED_TICKS = 24


def scree(pca: Any, *, ax: Axes = None) -> Axes:
    """Draw each component's fraction of the variance, and the cumulative fraction.

    Parameters
    ----------
    pca : fitted PCA
    ax : matplotlib Axes, optional

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> from eigenspan import PCA
    >>> len(scree(PCA().fit([[2, 0], [-2, 0], [0, 1], [0, -1]])).patches)
    2
    """
    fractions = to_host(get_fit_state(pca).model.compute_variance_ratios())
    numbers, ax = np.arange(1, len(fractions) + 1), get_axes(ax)
    if has_bars := len(fractions) <= _MAX_BARS:
        bars = ax.bar(numbers, fractions, label="each")
    else:
        bars = ax.stairs(fractions, np.arange(len(fractions) + 1) + 0.5, fill=True, label="each")
    marker = {"marker": "o" * has_bars, "markersize": 4 if len(fractions) <= 20 else 2}
    (curve,) = ax.plot(numbers, np.cumsum(fractions), "C1", label="cumulative", **marker)
    ax.set(xlabel="Component", ylabel="Explained variance", ylim=(0, 1.04))
    ax.set_xlim(0.4, len(fractions) + 0.6)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(handles=[curve, bars], frameon=False, fontsize=get_font_size(ax) + 1)
    return ax


def biplot(
    pca: Any,
    X: Any = None,
    color: Any = None,
    *,
    components: Sequence[int] = (0, 1),
    features: int = 12,
    names: Sequence[str] | None = None,
    legend: bool = True,
    labels: Any = None,
    ellipses: bool | float = False,
    ax: Axes = None,
    **marker_options: Any,
) -> Axes:
    """Draw the longest loadings as arrows, over the rows' scores at unit variance.

    Parameters
    ----------
    pca : fitted PCA
    X : anything that `transform` takes, of shape (n_samples, n_features), optional
        With it, the arrows are read on the top and right scales.
    color, components, labels, ellipses, ax, **marker_options
        As for `scores`.
    features : int
        The number of arrows.
    names : sequence of n_features str, optional
        Replaces the columns' names.
    legend : bool
        Whether to draw the legend or color bar.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> from eigenspan import PCA
    >>> X = [[2, 0], [-2, 0], [0, 1], [0, -1]]
    >>> biplot(PCA().fit(X), X, names=["width", "height"]).texts[-1].get_text()
    'height'
    """
    fit = get_fit_state(pca)
    pair = validate_components(fit, components)
    tips, names = _select_longest(fit, _get_loadings(fit, pair), features, names)
    max_length = float(np.hypot(*tips[0])) or 1.0
    points = None if X is None else compute_scores(fit, X, pair, whiten=True)
    point_labels = NO_LABELS if points is None else select_point_labels(labels, X, points)
    ax, limit, factor = get_axes(ax), 1.3 * max_length, 1.0
    label_axes(ax, fit, pair)
    if points is not None:
        draw_points(
            ax, points, color, marker_options, ellipses=ellipses, legend=legend, is_background=True
        )
        limit = 1.08 * float(np.abs(ax.dataLim.get_points()).clip(2.5).max()) if len(points) else 3
        factor = 0.72 * limit / max_length
        functions = (lambda value: value / factor, lambda value: value * factor)
        for axis in ax.secondary_xaxis("top", functions), ax.secondary_yaxis("right", functions):
            axis.tick_params(colors=ARROW_COLOR, labelsize=get_font_size(ax))
    ax.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal")
    draw_labels(ax, point_labels, Labels(factor * tips, names))
    return ax


def correlation_circle(
    pca: Any,
    *,
    components: Sequence[int] = (0, 1),
    features: int = 12,
    names: Sequence[str] | None = None,
    ax: Axes = None,
) -> Axes:
    """Draw each column's correlations with two components as an arrow in the unit circle.

    An arrow's squared length is the fraction of the column's variance that the two explain. The
    fit need not be standardized. With `center=False` the coordinates are cosines.

    Parameters
    ----------
    pca : fitted PCA
    components, features, names, ax
        As for `biplot`.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> from eigenspan import PCA
    >>> correlation_circle(PCA().fit([[2, 0], [-2, 0], [0, 1], [0, -1]])).get_ylabel()
    'PC2 (20.0%)'
    """
    fit = get_fit_state(pca)
    pair = validate_components(fit, components)
    deviations = np.sqrt(
        require_known(to_host(fit.model.columns.variances), "each column's variance")
    )
    correlations = _get_loadings(fit, pair) / np.where(deviations > 0, deviations, np.inf)[:, None]
    arrows, ax = _select_longest(fit, correlations, features, names), get_axes(ax)
    ax.add_patch(Circle((0, 0), 1, fill=False, color="0.6", linewidth=0.8))
    ticks, limits = np.linspace(-1, 1, 5), (-1.2, 1.2)
    ax.set(xticks=ticks, yticks=ticks, xlim=limits, ylim=limits, aspect="equal")
    label_axes(ax, fit, pair)
    draw_labels(ax, arrows=arrows)
    return ax


def loadings(
    pca: Any,
    positions: Any = None,
    *,
    components: Sequence[int] | None = None,
    ax: Axes = None,
    **line_options: Any,
) -> Axes:
    """Draw `loadings_` as one line per component, for ordered columns such as wavelengths.

    Parameters
    ----------
    pca : fitted PCA
    positions : array of shape (n_features,), optional
        The columns' coordinates. The default is their labels if those are numbers, and otherwise
        their indices.
    components : sequence of int, optional
        Counted from 0. The default is the first three.
    ax : matplotlib Axes, optional
    **line_options
        For `Axes.plot`.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> from eigenspan import PCA
    >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
    >>> loadings(pca, [400, 500]).lines[0].get_xydata().round(9).tolist()
    [[400.0, 3.0], [500.0, 4.0]]
    """
    fit = get_fit_state(pca)
    components = range(min(3, fit.model.n_components)) if components is None else components
    indices, n_features = validate_components(fit, components, False), fit.schema.n_features
    title, names, x = getattr(positions, "name", None), fit.schema.feature_names, None
    if positions is not None:
        x = to_vector(positions, "positions", n_features, "column")
        names, x = (tuple(map(str, x)), None) if x.dtype.kind in "OUS" else (None, x)
    if names is not None:
        with contextlib.suppress(ValueError):
            x, names = np.array(names, float), None
    ax, values = get_axes(ax), _get_loadings(fit, indices)
    lines = ax.plot(np.arange(n_features) if x is None else x, values, **line_options)
    if names is not None:
        ticks = range(0, n_features, -(-n_features // _MAX_NAMED_TICKS))
        texts = [escape_text(names[index], 16) for index in ticks]
        ax.set_xticks(ticks, texts, rotation=90, fontsize=get_font_size(ax), **LITERAL_TEXT)
    elif x is None:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.axhline(0, color="0.85", linewidth=0.8, zorder=-1)
    set_literal_text(ax.set_xlabel(""), title or "Column" * (names is None), 60)
    ax.set_ylabel("Loading")
    draw_legend(ax, lines, [format_component(fit, index) for index in indices], "", False)
    return ax


def _get_loadings(fit: FitState, indices: list[int]) -> np.ndarray:
    """NaN for a column of weight 0, which is not drawn."""
    values = to_host(fit.export(PCAModel.compute_loadings))[:, indices].astype(np.float64)
    if (weights := fit.model.columns.feature_weights) is not None:
        values[to_host(weights) == 0] = np.nan
    return values


def _select_longest(
    fit: FitState, vectors: np.ndarray, n_arrows: int, names: Sequence[str] | None
) -> Labels:
    names = get_feature_names(fit) if names is None else [str(name) for name in names]
    if len(names) != len(vectors):
        raise ValueError(f"Got {len(names)} names for {len(vectors)} columns. Pass one for each.")
    if n_arrows < 1:
        raise ValueError(f"features must be at least 1; got {n_arrows}.")
    lengths = np.hypot(*vectors.T)
    indices = np.argsort(-lengths, kind="stable")[: min(n_arrows, np.sum(lengths >= 0))]
    return Labels(vectors[indices], [names[index] for index in indices])
