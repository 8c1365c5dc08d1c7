"""A runner for the command line, writers for input files, and the NumPy reference."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import eigenspan


def generate_normal(n_rows, n_columns, seed=0):
    return np.random.default_rng(seed).standard_normal((n_rows, n_columns))


X = (generate_normal(200, 3) * [5, 2, 1] + [10, 0, 100]).round(4)


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Runner:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        from eigenspan.cli import main

        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_request:
            status = exit_request.code
        return Result(status, *self._capsys.readouterr())

    def fit(self, *arguments):
        """Return the JSON of a fit that must succeed, with standard error under "notes"."""
        result = self("fit", *arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out) | {"notes": result.err}

    def get_error(self, *arguments):
        result = self(*arguments)
        assert result.status != 0 and not result.out
        assert result.err.splitlines()[-1].startswith("Error: ")
        return result.err.splitlines()[-1]


def run_python(*arguments, **options):
    """Run a Python subprocess that imports the same eigenspan as the tests."""
    environment = os.environ | {"PYTHONPATH": str(Path(eigenspan.__file__).parents[1])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


def write_text(text, name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def write_csv(name, header, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return name


def write_labeled_csv(name="t.csv", values=X):
    rows = [[f"r{i}", *row, "ab"[i % 2]] for i, row in enumerate(values.tolist())]
    return write_csv(name, ["name", "a", "b", "c", "group"], rows)


def write_parquet(name, **columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), name)
    return name


def write_workbook(name, **sheets):
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(name)
    return name


def read_csv(name, **dialect):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))


def assert_variances(actual, values, rtol=1e-10):
    expected = np.linalg.eigvalsh(np.cov(np.asarray(values, float).T))[::-1]
    assert actual["n_samples"] == len(values)
    np.testing.assert_allclose(actual["explained_variance"], expected, rtol=rtol)
