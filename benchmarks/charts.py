"""The charts in the README and the manual."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from .harness import OURS, TOLERANCE
from .suites import grid


def plot_speed_and_error(cases, baseline, hardware, path):
    figure = Figure((9.5, 1.3 + 0.22 * len(cases)), layout="constrained")
    speed, error = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    series = {
        baseline: (lambda case: baseline, "#e08214", "s"),
        "fastest exact peer": (lambda case: case["fastest_exact_peer"], "#555555", "x"),
        OURS: (lambda case: OURS, "#2166ac", "o"),
    }
    for label, (select, color, marker) in series.items():
        entries = [case["implementations"][select(case)] for case in cases.values()]
        style = {"color": color, "marker": marker, "linestyle": "none"}
        speed.plot([entry["ratio"] for entry in entries], list(cases), label=label, **style)
        errors = [np.nan if each["error"] is None else max(each["error"], 1e-9) for each in entries]
        error.plot(errors, list(cases), **style)
    speed.set(xlim=0, xlabel="time, as a multiple of eigenspan's")
    error.set(xscale="log", xlabel="largest relative error of a variance")
    error.axvline(TOLERANCE, color="#999999", linestyle="--", linewidth=1)
    speed.invert_yaxis()
    for axes in (speed, error):
        axes.grid(axis="y", color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.supxlabel(
        f"{hardware}. Left is better. Errors are clipped at 1e-9; the tolerance is dashed.", size=8
    )
    figure.savefig(path, dpi=100)


def plot_ratio_map(cases, path):
    figure = Figure((10, 3), layout="constrained")
    panels = [(spectrum, k) for spectrum in grid.SPECTRA for k in grid.COMPONENTS]
    for axes, panel in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        cells = [
            [cases[grid.format_name(*panel, n, d)]["ratio"] for d in grid.COLUMNS]
            for n in grid.ROWS
        ]
        ratios = np.array(cells, dtype=float)
        axes.imshow(ratios, cmap="RdBu", norm=LogNorm(1 / 8, 8))
        for (row, column), ratio in np.ndenumerate(ratios):
            text = "no exact\npeer" if np.isnan(ratio) else f"{ratio:.1f}×"
            color = "white" if abs(np.log(ratio)) > 1.3 else "black"
            axes.text(column, row, text, ha="center", va="center", color=color)
        axes.set_xticks(range(len(grid.COLUMNS)), [f"{d:,}" for d in grid.COLUMNS])
        axes.set_yticks(range(len(grid.ROWS)), [f"{n:,}" for n in grid.ROWS])
        axes.set(title="{} spectrum, k={}".format(*panel), xlabel="columns")
    figure.supylabel("rows", size=10)
    figure.savefig(path, dpi=100)
