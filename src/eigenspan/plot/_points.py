"""Rows as markers or a density image, with their legend and group ellipses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.cbook import normalize_kwargs
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse

from ._colors import Coloring, assign_colors
from ._inputs import Axes
from ._labels import get_font_size, is_narrow, set_literal_text

# More points than this become an image with `_IMAGE_SIZE` pixels on each side.
_MAX_MARKERS = 20_000
_IMAGE_SIZE = 300
_DEFAULT_COVERAGE = 0.95


def draw_points(
    ax: Axes,
    points: np.ndarray,
    color: Any,
    marker_options: dict[str, Any],
    *,
    title: str | None = None,
    ellipses: bool | float = False,
    legend: bool = True,
    is_background: bool = False,
    is_crowded: bool = False,
) -> None:
    """The legend goes outside the Axes if they hold a background, or `is_crowded` is true.

    The label of the x axis must be set, since a legend below it needs its size.
    """
    n_points, options = len(points), normalize_kwargs(marker_options, PathCollection)
    scale_options = {key: options.pop(key, None) for key in ("cmap", "norm", "vmin", "vmax")}
    coloring = assign_colors(options.pop("c", color), n_points, **scale_options)
    if ellipses is not False:
        _draw_ellipses(ax, points, coloring, _DEFAULT_COVERAGE if ellipses is True else ellipses)
    if n_points > _MAX_MARKERS and not options:
        _draw_density(ax, points, coloring.colors)
    else:
        defaults = {
            "s": np.clip(12_000 / max(1, n_points), 3, 26) * (0.5 if is_narrow(ax) else 1),
            "alpha": (0.85 if n_points <= 1000 else 0.55) * (0.6 if is_background else 1),
            "linewidth": 0.8 if options.keys() & {"marker", "edgecolor"} else 0,
            "facecolor": coloring.colors,
            "rasterized": n_points > _MAX_MARKERS,
        }
        ax.scatter(*points.T, **defaults | options)
    title = str(title or getattr(color, "name", None) or "")
    if legend and coloring.scale is not None:
        below = {"location": "bottom", "aspect": 30, "shrink": 0.8} if is_narrow(ax) else {}
        bar = ax.figure.colorbar(coloring.scale, ax=ax, **below)
        bar.ax.tick_params(labelsize=get_font_size(ax))
        set_literal_text(bar.long_axis.set_label_text("", size=get_font_size(ax)), title, 50)
    elif legend and coloring.legend:
        marker = options.get("marker", "o")
        handles = [Line2D([], [], color=each, marker=marker, ls="") for _, each in coloring.legend]
        is_crowded = is_crowded or is_background or n_points > _MAX_MARKERS
        draw_legend(ax, handles, [name for name, _ in coloring.legend], title, is_crowded)


def draw_legend(
    ax: Axes, handles: Sequence[Any], names: Sequence[str], title: str, is_crowded: bool
) -> None:
    """Inside the Axes if there is room, otherwise below narrow ones and beside wide ones."""
    size = get_font_size(ax)
    options: dict[str, Any] = {"fontsize": size, "title_fontsize": size, "handletextpad": 0.4}
    if is_narrow(ax) and ax.figure.figure.get_layout_engine() is not None:
        entry_width = size * (2.6 + 0.6 * min(28, max(map(len, names))))
        n_columns = max(1, int(0.85 * ax.bbox.width * 72 / ax.figure.dpi / entry_width + 0.5))
        padding = (
            (ax.bbox.y0 - (ax.xaxis.get_tightbbox() or ax.bbox).y0) * 72 / ax.figure.dpi / size
        )
        options |= {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": padding}
        options |= {"ncols": n_columns, "frameon": False, "columnspacing": 1, "handlelength": 1.2}
    elif is_crowded or len(names) > 6:
        options |= {"loc": "upper left", "bbox_to_anchor": (1.1, 1), "frameon": False}
    legend = ax.legend(handles, ["?"] * len(names), title="?" * bool(title), **options)
    for text, content in zip([legend.get_title(), *legend.texts], [title, *names], strict=True):
        set_literal_text(text, content)


def _draw_ellipses(ax: Axes, points: np.ndarray, coloring: Coloring, coverage: float) -> None:
    """Each holds the fraction `coverage` of the normal distribution that is fitted to its group."""
    if not 0 < coverage < 1:
        raise ValueError(
            f"ellipses must be a bool or a fraction between 0 and 1; got {coverage!r}."
        )
    if coloring.scale is not None:
        raise ValueError("ellipses needs groups, but color is continuous. Pass labels as strings.")
    for mask in coloring.groups:
        if np.count_nonzero(mask) < 3:
            continue
        variances, vectors = np.linalg.eigh(np.cov(points[mask].T))
        # The quantile of a chi-squared distribution with two degrees of freedom.
        height, width = 2 * np.sqrt(-2 * math.log1p(-coverage) * abs(variances))
        angle, color = math.degrees(math.atan2(*vectors[::-1, 1])), coloring.colors[mask.argmax()]
        style: Any = {"edgecolor": color, "facecolor": (*color, 0.08), "zorder": 0.5}
        center = points[mask].mean(axis=0, dtype=np.float64)
        ax.add_patch(Ellipse(center, width, height, angle=angle, **style))


def _draw_density(ax: Axes, points: np.ndarray, point_colors: np.ndarray) -> None:
    """Each pixel has the mean color of its points, and an opacity that grows with their number."""
    x, y = (np.asarray(each, np.float64) for each in points.T)
    left, right, bottom, top = extent = (*_get_padded_range(x), *_get_padded_range(y))
    columns = ((x - left) * (_IMAGE_SIZE / (right - left))).astype(np.intp)
    pixels = ((y - bottom) * (_IMAGE_SIZE / (top - bottom))).astype(np.intp) * _IMAGE_SIZE + columns
    counts = np.bincount(pixels, minlength=_IMAGE_SIZE**2)
    sums = [np.bincount(pixels, each, _IMAGE_SIZE**2) for each in point_colors.T]
    opacity = np.where(counts, 0.35 + 0.65 * np.log1p(counts) / np.log1p(counts.max()), 0)
    image = np.stack([*(sums / np.maximum(counts, 1)), opacity], axis=1).clip(0, 1)
    image = image.reshape(_IMAGE_SIZE, _IMAGE_SIZE, 4)
    ax.imshow(image, extent=extent, origin="lower", aspect="auto", interpolation="nearest")
    ax.autoscale_view()  # Includes the ellipses.


def _get_padded_range(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    margin = 0.04 * (high - low) or max(1.0, abs(low))
    return low - margin, high + margin
