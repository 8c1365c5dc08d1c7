"""The command line against scikit-learn scripts, each timed as a whole process."""

import contextlib
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from ..data import compute_reference_variances, create_variance_check, generate_power_law
from ..harness import EXACT, OURS, Case

PEER = "pandas + scikit-learn"
# Its arguments: the library that reads and writes, the input, and any file for the scores.
_PEER_SCRIPT = """
import importlib, json, sys
from sklearn.decomposition import PCA
reader, path, *scores = sys.argv[1:]
library = importlib.import_module(reader)
X = getattr(library, "load" if reader == "numpy" else "read_" + path.rpartition(".")[2])(path)
pca = PCA(4).fit(X)
for output in scores:
    table = library.DataFrame(pca.transform(X))
    table.write_csv(output) if reader == "polars" else table.to_csv(output, index=False)
print(json.dumps({"explained_variance": pca.explained_variance_.tolist()}))
"""
_PARSE_SCRIPT = """
import sys, pyarrow.csv
pyarrow.csv.read_csv(sys.argv[1])
"""
# A child's peak memory starts from its parent's, so a small process starts the one to measure.
_PEAK_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""


def _run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout


def _get_variances(*arguments):
    return np.array(json.loads(_run_python(*arguments))["explained_variance"])


def _write_table(path, rows, columns, copies):
    """Write `copies` copies of the rows, and return the variances of the whole file."""
    X = generate_power_law(rows, columns).astype(np.float64).round(6)
    names = [f"x{j}" for j in range(columns)]
    if path.suffix == ".npy":
        np.save(path, np.tile(X, (copies, 1)))
    elif path.suffix == ".parquet":
        table = pa.table(list(X.T), names)
        with parquet.ParquetWriter(path, table.schema) as writer:
            for _ in range(copies):
                writer.write_table(table)
    else:
        text = "".join(",".join(map(repr, row)) + "\n" for row in X.tolist()).encode()
        with path.open("wb") as file:
            file.write(",".join(names).encode() + b"\n")
            for _ in range(copies):
                file.write(text)
    return compute_reference_variances(X, 4) * (rows - 1) * copies / (rows * copies - 1)


@contextlib.contextmanager
def _create_case(suffix, rows, columns, copies, target=1, against=EXACT, scores=False, **limits):
    with tempfile.TemporaryDirectory() as directory:
        path, output = Path(directory, f"table{suffix}"), [Path(directory, "scores.csv")] * scores
        expected = _write_table(path, rows, columns, copies)
        ours = ["-m", "eigenspan", "fit", path, "-k", "4", "--json"]
        ours += ["--scores", *output] * scores
        notes = {"file_megabytes": path.stat().st_size / 1e6, **limits}
        if sys.platform != "win32":
            peak = _run_python("-c", _PEAK_SCRIPT, sys.executable, *ours)
            notes["process_megabytes"] = int(peak) / 1e6
        implementations = {OURS: partial(_get_variances, *ours)} | {
            f"{reader} + scikit-learn": partial(
                _get_variances, "-c", _PEER_SCRIPT, reader, path, *output
            )
            for reader in (["numpy"] if suffix == ".npy" else ["pandas", "polars"])
        }
        lower_bounds = {"Arrow parsing the file": partial(_run_python, "-c", _PARSE_SCRIPT, path)}
        lower_bounds = lower_bounds if suffix == ".csv" else {}
        yield Case(
            implementations, create_variance_check(expected), target, against, lower_bounds, notes
        )


def list_cases(settings):
    rows, copies = (1000, 3) if settings.small else (50_000, 68)
    scored = partial(_create_case, rows=rows, columns=20, copies=min(copies, 20), scores=True)
    yield "CSV of 1M × 20, with scores", partial(scored, ".csv")
    if settings.small:  # Each further case would start several more processes.
        return
    large = partial(_create_case, ".csv", rows, 32, copies, 2, PEER, target_megabytes=600)
    yield "1 GB CSV, 32 columns", large
    yield "CSV of 50 rows", partial(_create_case, ".csv", 50, 4, 1, target_seconds=0.6)
    yield "CSV of 20k × 1,500", partial(_create_case, ".csv", 5000, 1500, 4)
    yield "Parquet of 1M × 20, with scores", partial(scored, ".parquet")
    yield "Parquet of 3.4M × 32", partial(_create_case, ".parquet", rows, 32, copies)
    yield ".npy of 3.4M × 32", partial(_create_case, ".npy", rows, 32, copies)
