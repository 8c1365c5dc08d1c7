"""Times the implementations of one case, in repetitions, and reports them."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .machine import measure_peak_memory, release_memory, synchronize

OURS = "eigenspan"
EXACT = "fastest exact peer"
SLOWEST_BOUND = "slowest lower bound"
COPY = "as many bytes at copy speed"
TOLERANCE = 1e-4


@dataclass
class Settings:
    device: str = "cpu"
    small: bool = False
    """Shrink every workload, to check that the benchmark itself runs."""
    repetitions: int = 5

    def rows(self, rows, least=300):
        return min(rows, max(least, rows // 2000)) if self.small else rows

    def columns(self, columns):
        return min(columns, 288) if self.small else columns


@dataclass
class Case:
    implementations: dict[str, Callable[[], object]]
    """By name. Ratios are to `OURS`. Those whose names do not start with it are peers."""
    error: Callable[[object], float]
    """Of what an implementation returns, against float64."""
    target: float | None = None
    """Our speed, as a multiple of `against`'s."""
    against: str = EXACT
    lower_bounds: dict[str, Callable[[], object]] = field(default_factory=dict)
    """Not peers: bare operations that bound the time."""
    notes: dict[str, object] = field(default_factory=dict)
    tolerance: float = TOLERANCE
    """The error up to which a peer is exact."""
    checks_peers: bool = True
    """If not, every peer counts as exact."""


def _measure_seconds(call, repeats=1):
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def run(case, settings):
    """A first call gives error and memory. The time is the median of the later repetitions."""
    calls, entries, repetitions = case.implementations | case.lower_bounds, {}, {}
    for name, call in calls.items():
        try:
            result, seconds, memory = measure_peak_memory(call)
            is_checked = name.startswith(OURS) or (
                case.checks_peers and name in case.implementations
            )
            error = case.error(result) if is_checked else None
            del result
        except Exception as failure:
            if name == OURS:
                raise
            entries[name] = {"failed": f"{type(failure).__name__}: {failure}"[:160]}
            continue
        entries[name] = {"seconds": seconds, "error": error, "megabytes": memory / 1e6}
        repetitions[name] = []
    n_repetitions = (
        0 if settings.small else 1 if settings.device == "cuda" else settings.repetitions
    )
    for repetition in range(n_repetitions):
        for name, times in repetitions.items():
            entry = entries[name]
            # Slow implementations get fewer repetitions, and the slowest only their first call.
            if name != OURS and entry["seconds"] * (repetition + 1) > 4:
                continue
            if repetition and entry["seconds"] > 6 * entries[OURS]["seconds"]:
                continue
            if name == OURS and repetition >= 3 and entry["seconds"] > 1:
                continue
            if settings.device == "cuda":
                # Each library caches freed memory. The first call after a release reallocates it.
                release_memory()
            else:
                time.sleep(0.12)  # Another library's idle threads spin for this long.
            span = 0.08 if settings.device == "cpu" else 0.3
            if settings.device == "cuda" or entry["seconds"] < span:
                entry["seconds"] = min(entry["seconds"], _measure_seconds(calls[name]))
            repeats = max(1, int(span / entry["seconds"]))
            times.append(_measure_seconds(calls[name], repeats))
            entry["seconds"] = statistics.median(times)
    return _summarize(case, entries)


def _summarize(case, entries):
    ours = entries[OURS]["seconds"]
    for entry in entries.values():
        if "seconds" in entry:
            entry["ratio"] = entry["seconds"] / ours
    exact = {
        name: entry["ratio"]
        for name, entry in entries.items()
        if name in case.implementations
        and not name.startswith(OURS)
        and "ratio" in entry
        and (entry["error"] or 0) <= case.tolerance
    }
    fastest = min(exact, key=exact.get, default=None)
    slowest = max(case.lower_bounds, key=lambda name: entries[name].get("seconds", 0), default=None)
    against = {EXACT: fastest, SLOWEST_BOUND: slowest}.get(case.against, case.against)
    return {
        "implementations": entries,
        "fastest_exact_peer": fastest,
        "ratio_to_fastest_exact_peer": exact.get(fastest),
        "against": case.against,
        "target": case.target,
        "ratio": entries.get(against, {}).get("ratio"),
        **case.notes,
    }


def report(name, result):
    print(f"\n{name}")
    for who, entry in result["implementations"].items():
        if "failed" in entry:
            print(f"  {who:<36} {entry['failed']}")
            continue
        error = "" if entry["error"] is None else f"error {entry['error']:.0e}"
        print(
            f"  {who:<36}{entry['seconds'] * 1e3:>11.3f} ms {entry['ratio']:>7.2f}×"
            f"{entry['megabytes']:>8.0f} MB  {error}"
        )
    if result["target"] and result["ratio"]:
        verdict = "met" if result["ratio"] >= result["target"] else "MISSED"
        ratio, against, target = (result[key] for key in ("ratio", "against", "target"))
        print(f"  {verdict}: {ratio:.2f}× {against}, target {target:.3g}×")
