"""Rewrites the manual's and the README's figures from the records in `benchmarks/results`.

python -m benchmarks.publish RECORD.json

A figure stands between `<!-- name -->` and `<!-- end -->`.
"""

import json
import re
import statistics
import sys
from pathlib import Path

from . import charts
from .harness import EXACT, OURS
from .peers import SKLEARN
from .suites.interfaces import SIZES

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
PLAIN_TORCH = "torch cov + eigh"


def _format_time(entry):
    seconds = entry["seconds"]
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def _format_ratio(value):
    return "–" if value is None else f"{value:.2f}×" if value < 10 else f"{value:.1f}×"


def _format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n\n"


def _format_peer(entry):
    if "ratio" not in entry:
        return "–"
    error = "" if entry["error"] is None else f", error {entry['error']:.0e}"
    return _format_ratio(entry["ratio"]) + error


def _format_fits(cases, baseline, has_cupy=False):
    rows = []
    for name, case in cases.items():
        entries, peer = case["implementations"], case["fastest_exact_peer"]
        ours, ratio = entries[OURS], _format_ratio(case["ratio_to_fastest_exact_peer"])
        row = [name, _format_time(ours), f"{ours['error']:.0e}", f"{ours['megabytes']:.0f}"]
        row += [f"{ratio} {peer}" if peer else "none is exact", _format_peer(entries[baseline])]
        cupy = entries.get(f"{OURS} on CuPy", {})
        rows.append(row + [_format_time(cupy) if "seconds" in cupy else "–"] * has_cupy)
    header = ["workload", "time", "error", "MB", f"against the {EXACT}", f"against {baseline}"]
    return _format_table(header + ["time on CuPy"] * has_cupy, rows)


def _format_comparisons(cases):
    rows = []
    for name, case in cases.items():
        ours = case["implementations"][OURS]
        megabytes = case.get("process_megabytes", ours["megabytes"])
        against = case["fastest_exact_peer"] if case["against"] == EXACT else case["against"]
        cells = _format_time(ours), f"{megabytes:.0f}", _format_ratio(case["ratio"]), against
        rows.append([name, *cells])
    return _format_table(["workload", "time", "MB", "speed", "against"], rows)


def _format_calls(cases, format_column=str):
    """Of the cases named "column: row"."""
    rows = {}
    for title, case in cases.items():
        column, _, name = title.partition(": ")
        if name:
            time = _format_time(case["implementations"][OURS])
            rows.setdefault(name, {})[column] = f"{time}, {_format_ratio(case['ratio'])}"
    columns = list(next(iter(rows.values())))
    cells = [[name, *(row.get(each, "–") for each in columns)] for name, row in rows.items()]
    return _format_table(["call", *map(format_column, columns)], cells)


def _summarize_headline(cases, baseline, hardware, chart_name):
    """The cases marked "near" only show whether the tuning is specific to the others."""
    headline = {name: case for name, case in cases.items() if not name.startswith("near:")}
    charts.plot_speed_and_error(headline, baseline, hardware, IMAGES / chart_name)
    ratios = [case["ratio_to_fastest_exact_peer"] for case in headline.values()]
    return (
        f"{statistics.geometric_mean(ratios):.1f}× the speed of the fastest exact peer, as a "
        f"geometric mean over {len(ratios)} workloads ({hardware})"
    )


def _create_cpu_figures(suites, hardware):
    charts.plot_ratio_map(suites["grid"], IMAGES / "grid.png")
    scaling = {name: case for name, case in suites["interfaces"].items() if ": " not in name}
    fits = suites["tall"] | suites["shapes"]
    return {
        "cpu-mean": _summarize_headline(fits, SKLEARN, hardware, "speed.png"),
        "fits": _format_fits(fits, SKLEARN),
        "interfaces": _format_calls(
            suites["interfaces"], lambda size: "{:,} × {:,}, k={}".format(*SIZES[size])
        ),
        "streams": _format_comparisons(suites["streams"] | scaling),
        "fields": _format_comparisons(suites["fields"] | suites["missing"]),
        **{name: _format_comparisons(suites[name]) for name in ("nn", "cli")},
    }


def _create_gpu_figures(suites, hardware):
    fits = {name: case for name, case in suites["gpu"].items() if case["against"] == EXACT}
    others = {name: case for name, case in suites["gpu"].items() if name not in fits}
    return {
        "gpu-mean": _summarize_headline(fits, PLAIN_TORCH, hardware, "gpu-speed.png"),
        "fits": _format_fits(fits, PLAIN_TORCH, has_cupy=True),
        "others": _format_comparisons(others),
        "calls": _format_calls(suites["gpu_calls"]),
    }


def _replace_figures(page, figures):
    def replace(match):
        return f"<!-- {match[1]} -->{figures.get(match[1], match[2])}<!-- end -->"

    text = re.sub(r"(?s)<!-- ([\w-]+) -->(.*?)<!-- end -->", replace, page.read_text("utf-8"))
    page.write_text(text, "utf-8")


def main(path):
    record = json.loads(Path(path).read_text())
    is_gpu = "gpu" in record["suites"]
    suites = {name: suite["cases"] for name, suite in record["suites"].items()}
    figures = (_create_gpu_figures if is_gpu else _create_cpu_figures)(suites, record["hardware"])
    versions = record["suites"]["gpu" if is_gpu else "tall"]["versions"]
    figures["versions"] = ", ".join(map(" ".join, versions.items()))
    for page in ("README.md", "docs/gpu-benchmarks.md" if is_gpu else "docs/benchmarks.md"):
        _replace_figures(ROOT / page, figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
