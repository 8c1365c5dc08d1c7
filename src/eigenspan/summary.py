"""A fit as a table, for a terminal or a notebook."""

import html
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._backends import HOST
from ._fit import FitState
from ._sources.validation import is_numbered
from ._utils import escape_text

_HEADINGS = ("", "variance", "share", "cumulative", "leading features")
_N_LEADING = 3
# A longer table shows its first rows and its last.
_MAX_ROWS = 30


class Component(NamedTuple):
    name: str
    variance: float
    share: float
    cumulative: float
    leading: tuple[tuple[str, float], ...]
    """The features with the largest weights, and those weights. Empty for a null direction."""


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table. `components` holds the same figures unrounded."""

    title: str
    components: tuple[Component, ...]

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._format_rows()]
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:4], widths[1:]), row[4]])
            for row in rows
        ]
        return "\n".join([self.title, "", *map(str.rstrip, lines)])

    def _repr_html_(self) -> str:
        def format_row(tag: str, cells: tuple[str, ...]) -> str:
            alignments = ("left", "right", "right", "right", "left")
            return "".join(
                f'<{tag} style="text-align: {alignment}">{html.escape(cell)}</{tag}>'
                for alignment, cell in zip(alignments, cells, strict=True)
            )

        body = "".join(f"<tr>{format_row('td', cells)}</tr>" for cells in self._format_rows())
        # The classes keep a notebook from reading a name between dollar signs as a formula.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{self.title}</caption>'
            f"<thead><tr>{format_row('th', _HEADINGS)}</tr></thead><tbody>{body}</tbody></table>"
        )

    def _format_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [
            (
                each.name,
                f"{each.variance:#.5g}".removesuffix(".") if each.variance else "0",
                f"{each.share:.2%}",
                f"{each.cumulative:.2%}",
                ", ".join(
                    f"{weight:+.2f} {escape_text(name, 32)}" for name, weight in each.leading
                ),
            )
            for each in self.components
        ]
        if len(rows) > _MAX_ROWS:
            rows[_MAX_ROWS - 2 : -1] = [("...", "", "", "", "")]
        return rows


def summarize(state: FitState) -> Summary:
    model, names, columns = state.model, get_feature_names(state), state.model.columns
    weights: Any = HOST.asarray(model.components)
    fractions: Any = model.compute_variance_ratios()
    components = []
    for index, cumulative in enumerate(np.cumsum(fractions).tolist()):
        variance, row = float(model.variances[index]), weights[index]
        leading = tuple((names[j], float(row[j])) for j in _find_leading(row)) if variance else ()
        components.append(
            Component(f"PC{index + 1}", variance, float(fractions[index]), cumulative, leading)
        )
    options = ", standardized" * (columns.scale is not None) + ", uncentered" * (not columns.center)
    rows = f"{columns.total_weight:,.12g} rows and " * (columns.total_weight > 0)  # Not if NaN.
    title = f"PCA of {rows}{model.n_features:,} columns{options}"
    return Summary(title, tuple(components))


def _find_leading(weights: np.ndarray) -> list[int]:
    """The largest weights, without those that print as 0.00. The first wins a near-tie."""
    magnitudes = np.round(np.abs(weights), 6)
    indices: list[int] = []
    while len(indices) < _N_LEADING and (not indices or magnitudes.max() >= 0.005):
        indices.append(int(magnitudes.argmax()))
        magnitudes[indices[-1]] = -1
    return indices


def get_feature_names(state: FitState) -> tuple[str, ...]:
    """A frame's labels, unless they only number the columns."""
    names, n_features = state.schema.feature_names, state.schema.n_features
    return create_default_names(n_features) if names is None or is_numbered(state.schema) else names


def create_default_names(n_features: int) -> tuple[str, ...]:
    """For columns that have none, as scikit-learn spells them."""
    return tuple(f"x{index}" for index in range(n_features))
