"""From one label or number per row to colors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgb

from ._inputs import is_missing, to_vector

_MAX_CLASSES = 18
# Up to this many distinct integers are classes, not a continuous scale.
_MAX_INTEGER_CLASSES = 10
_GRAY = (0.6, 0.6, 0.6)


class Coloring(NamedTuple):
    colors: np.ndarray
    """(n_rows, 3)."""
    legend: Sequence[tuple[str, Any]] = ()
    """A name and a color for each entry."""
    groups: Sequence[np.ndarray] = ()
    """A boolean mask of the rows of each class that has a color of its own."""
    scale: ScalarMappable | None = None


def assign_colors(
    color: Any, n_rows: int, cmap: Any = None, norm: Any = None, vmin: Any = None, vmax: Any = None
) -> Coloring:
    """The optional parameters are those of `Axes.scatter`."""
    if color is None or (isinstance(color, str) and matplotlib.colors.is_color_like(color)):
        colors = np.broadcast_to(to_rgb(color or "C0"), (n_rows, 3))
        return Coloring(colors, groups=[np.ones(n_rows, bool)])
    labels = to_vector(color, "color", n_rows, "row")
    categories = getattr(getattr(color, "dtype", None), "categories", None)
    if labels.dtype.kind in "fiu" and categories is None:
        is_known = np.isfinite(labels)
        values = np.unique(labels[is_known])
        if len(values) > _MAX_INTEGER_CLASSES or np.any(values % 1):
            scale = ScalarMappable(norm, cmap)
            scale.set_clim(vmin, vmax)
            scale.norm.autoscale_None(values)
            colors = np.where(is_known[:, None], scale.to_rgba(labels)[:, :3], _GRAY)
            return Coloring(colors, scale=scale)
        codes = np.where(is_known, np.searchsorted(values, labels), len(values))
        return _color_classes(codes, [str(int(value)) for value in values], cmap)
    cells = labels.tolist()
    present = {cell for cell in set(cells) if not is_missing(cell)}
    classes = sorted(present, key=str) if categories is None else list(categories)
    indices = {
        cell: index for index, cell in enumerate(each for each in classes if each in present)
    }
    codes = np.fromiter((indices.get(cell, len(indices)) for cell in cells), np.intp, n_rows)
    return _color_classes(codes, list(map(str, indices)), cmap)


def _color_classes(codes: np.ndarray, names: Sequence[str], cmap: Any) -> Coloring:
    """The most frequent classes get a color each. The code `len(names)` is a missing label."""
    counts = np.bincount(codes, minlength=len(names) + 1)
    shown = np.sort(np.argsort(-counts[:-1], kind="stable")[:_MAX_CLASSES])
    palette = np.tile(_GRAY, (len(counts), 1))
    palette[shown] = _create_palette(len(shown), cmap)
    legend = [(names[index], palette[index]) for index in shown]
    others = [f"{len(names) - len(shown):,} more"] * (len(shown) < len(names))
    if others := others + ["missing"] * bool(counts[-1]):
        legend.append((f"({', '.join(others)})", _GRAY))
    return Coloring(palette[codes], legend, [codes == index for index in shown])


def _create_palette(n_colors: int, cmap: Any) -> np.ndarray:
    if cmap is None:
        # tab20 pairs each saturated color with a pale one. Its grays are kept for the other rows.
        pairs = np.delete(matplotlib.colormaps["tab20"](np.arange(20).reshape(10, 2)), 7, axis=0)
        return np.concatenate([pairs[:, 0], pairs[:, 1]])[:n_colors, :3]
    colormap = matplotlib.colormaps.get_cmap(cmap)
    is_qualitative = n_colors <= colormap.N <= 20
    return colormap(np.arange(n_colors) if is_qualitative else np.linspace(0, 1, n_colors))[:, :3]
