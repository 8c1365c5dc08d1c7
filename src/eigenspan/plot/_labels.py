"""Text: axis labels, and labels of points and arrows that do not overlap."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.patheffects import withStroke
from matplotlib.text import Text

from .._fit import FitState
from .._utils import escape_text
from ._inputs import Axes, is_missing, to_vector

ARROW_COLOR = "#8b1a1a"
# The user's text is never parsed as a formula.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_POINT_LABELS = 200
# In inches. A journal's column is about 3.4 wide.
_NARROW_WIDTH = 3.2
# The offsets from its preferred position, in points, that are tried for a label.
_OFFSETS = np.arange(-90.0, 91, 2)


class Labels(NamedTuple):
    positions: np.ndarray
    """(n, 2), in data coordinates."""
    names: Sequence[str]


NO_LABELS = Labels(np.empty((0, 2)), ())


def is_narrow(ax: Axes) -> bool:
    return (
        ax.get_position(original=True).width * ax.figure.bbox.width < _NARROW_WIDTH * ax.figure.dpi
    )


def get_font_size(ax: Axes) -> float:
    return 7 if is_narrow(ax) else 9


def set_literal_text(text: Text, content: object, max_length: int = 28) -> None:
    text.set(text=escape_text(str(content), max_length), **LITERAL_TEXT)


def format_component(fit: FitState, index: int) -> str:
    if np.isnan(fit.model.total_variance):  # The model is from `from_components`.
        return f"PC{index + 1}"
    return f"PC{index + 1} ({fit.model.compute_variance_ratios()[index]:.1%})"


def label_axes(ax: Axes, fit: FitState, pair: Sequence[int]) -> None:
    ax.set(xlabel=format_component(fit, pair[0]), ylabel=format_component(fit, pair[1]))
    for draw_line in ax.axhline, ax.axvline:
        draw_line(0, color="0.85", linewidth=0.8, zorder=-1)


def select_point_labels(labels: Any, X: Any, points: np.ndarray) -> Labels:
    """Those that are not missing or empty, from the `labels` parameter."""
    if labels is None or labels is False:
        return NO_LABELS
    if labels is True:
        index: Any = getattr(X, "obs_names", getattr(X, "index", None))
        labels = list(map(str, index if hasattr(index, "shape") else range(len(points))))
    if isinstance(labels, list | tuple):
        labels = np.fromiter(labels, object)
    cells = to_vector(labels, "labels", len(points), "row").tolist()
    rows = [row for row, cell in enumerate(cells) if not is_missing(cell) and str(cell)]
    if len(rows) > _MAX_POINT_LABELS:
        raise ValueError(
            f"labels names {len(rows):,} rows, but a plot holds at most {_MAX_POINT_LABELS}. Pass "
            "None or an empty string for the other rows."
        )
    return Labels(points[rows], [str(cells[row]) for row in rows])


def draw_labels(
    ax: Axes,
    points: Labels = NO_LABELS,
    arrows: Labels = NO_LABELS,
    origin: Any = (0, 0),
    arrow_width: float = 1.1,
) -> None:
    """Draw the arrows and all labels. Call it last: positions depend on the limits and layout."""
    size = get_font_size(ax)
    arrow = {"arrowstyle": "-|>", "color": ARROW_COLOR, "linewidth": arrow_width * size / 9}
    for tip in arrows.positions:
        ax.annotate("", tip, origin, arrowprops=arrow | {"shrinkA": 0, "shrinkB": 0}, size=size + 1)
    texts = [_create_text(ax, *each, ARROW_COLOR, size) for each in zip(*arrows, strict=True)]
    texts += [_create_text(ax, *each, "0.15", size - 1) for each in zip(*points, strict=True)]
    if not texts:
        return
    if (engine := ax.figure.figure.get_layout_engine()) is not None:
        for _ in range(2):  # A fixed aspect or an outside legend takes a second round to settle.
            engine.execute(ax.figure.figure)
    ax.autoscale_view()
    ax.apply_aspect()
    _position_labels(ax, texts, np.asarray(origin), len(arrows.names))


def _create_text(ax: Axes, position: Any, name: str, color: str, size: float) -> Any:
    text = ax.annotate(
        "",
        position,
        (0, 0),
        textcoords="offset points",
        ha="center",
        va="center",
        color=color,
        fontsize=size,
        path_effects=[withStroke(linewidth=size / 4, foreground="white")],
        zorder=5,
        in_layout=False,
        bbox={"pad": 0, "visible": False},
        arrowprops={"arrowstyle": "-", "color": "0.45", "lw": 0.4, "shrinkA": 0, "shrinkB": 1},
    )
    set_literal_text(text, name)
    return text


def _position_labels(ax: Axes, texts: Sequence[Any], origin: np.ndarray, n_arrows: int) -> None:
    """Greedily, at the position of least cost. The first labels are of arrows. Units are points."""
    scale = 72 / ax.figure.dpi
    start, anchors = (ax.transData.transform(xy) * scale for xy in (origin, [t.xy for t in texts]))
    low, high = ax.bbox.get_points() * scale + [[2], [-2]]
    steps = np.linspace(0, 1, 24)[:, None, None]
    shafts = (start + (anchors[:n_arrows] - start) * steps).reshape(-1, 2)
    centers, half_sizes = np.full((2, len(texts), 2), np.nan)
    for index, (text, anchor) in enumerate(zip(texts, anchors, strict=True)):
        half_size = Text.get_window_extent(text).size * scale / 2 + [1.5, 0.25]
        direction = anchor - start if index < n_arrows else np.array([0.0, 1.0])
        preferred = anchor + direction * np.min((half_size + 2) / np.maximum(abs(direction), 1e-9))
        limits = low + half_size, high - half_size
        # The candidates are a grid, so distances are computed along each axis separately.
        grid = np.clip(np.clip(preferred, *limits) + _OFFSETS[:, None], *limits).T
        x, y = np.maximum(_get_distances(grid, anchors) - half_size[:, None, None], 0) ** 2
        squares = x[:, None, :] + y
        gap, nearest_gap = np.sqrt(squares[..., index]), np.sqrt(squares.min(axis=2))
        moves = np.hypot(*np.ix_(*(grid - preferred[:, None])))
        costs = gap + (0.3 if index < n_arrows else 0.05) * moves
        is_ambiguous = nearest_gap < gap - 1  # It could be taken for another anchor's label.
        costs += (25 if index < n_arrows else 8) * is_ambiguous
        costs += 100 * (nearest_gap < 1.5)  # It would hide a point or an arrowhead.
        costs += 55 * _find_overlaps(grid, shafts, half_size[None, :])
        costs += 1000 * _find_overlaps(grid, centers[:index], half_sizes[:index] + half_size)
        best = np.unravel_index(costs.argmin(), costs.shape)
        centers[index], half_sizes[index] = grid[[0, 1], best], half_size
        text.set_position(centers[index] - anchor)
        text.arrow_patch.set_visible(gap[best] > 4)


def _get_distances(grid: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Along x and y, of shape (2, len(_OFFSETS), len(points))."""
    return abs(grid[:, :, None] - points.T[:, None, :])


def _find_overlaps(grid: np.ndarray, centers: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Whether each candidate is within the limits of any center along both axes."""
    x, y = _get_distances(grid, centers) < limits.T[:, None, :]
    return x @ y.T
