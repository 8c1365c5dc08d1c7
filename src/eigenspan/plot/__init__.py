"""Plots of a fitted PCA. Each draws on the Axes that it is given, or a new one, and returns it."""

from .._utils import import_optional

import_optional("matplotlib", "plot")

from ._column_plots import biplot, correlation_circle, loadings, scree  # noqa: E402
from ._row_plots import axes, rgb, scores  # noqa: E402

__all__ = ["axes", "biplot", "correlation_circle", "loadings", "rgb", "scores", "scree"]
