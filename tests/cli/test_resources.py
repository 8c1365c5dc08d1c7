"""Limits, memory, start-up imports, and independence from the size of a file."""

import json
import sys

import numpy as np
import pytest

from .helpers import generate_normal, run_python, write_csv, write_labeled_csv

# Runs the command line in a grandchild, because a child inherits the peak memory of pytest.
MEASURE = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
status = subprocess.run([sys.executable, "-m", "eigenspan", *sys.argv[1:]]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1000)
sys.exit(status)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux resource limits")


def run_with_limits(*arguments):
    process = run_python("-c", MEASURE, *arguments, timeout=60)
    return process, int(process.stdout.splitlines()[-1])


@linux_only
def test_memory_of_a_wide_table(run):
    values = generate_normal(20, 20_000).round().astype(int)
    write_csv("t.csv", [f"g{j}" for j in range(20_000)], values)
    process, megabytes = run_with_limits("fit", "t.csv", "-k", 2, "--json")
    expected = np.linalg.svd(values - values.mean(axis=0), compute_uv=False)[:2] ** 2 / 19
    actual = json.loads(process.stdout.splitlines()[0])["explained_variance"]
    np.testing.assert_allclose(actual, expected, rtol=1e-10)
    assert megabytes < 200


@linux_only
@pytest.mark.parametrize(
    ("prefix", "unit", "count", "cause"),
    [
        (b"", b",", 48_000, "no rows"),
        (b"", b"1,", 500_001, "limit of 500,000 columns"),
        (b"", b"1", 2**27, "limit of 8,388,608 bytes"),
        (b'a,b\n1,2\n"', b"3,4\n", 2**25, "quotation mark"),
    ],
)
def test_oversized_input_is_rejected_quickly(run, prefix, unit, count, cause):
    with pytest.importorskip("xopen").xopen("t.csv.gz", "wb", threads=0) as file:
        file.write(prefix + unit * count)
    process, megabytes = run_with_limits("fit", "t.csv.gz")
    assert process.returncode == 1 and cause in process.stderr
    assert megabytes < 400


def test_large_file_with_an_extreme_row_keeps_every_component(run):
    pa, pa_csv = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.csv")
    values = (generate_normal(530_000, 8) * np.arange(10, 90, 10)).round().astype(int)
    values[1000] = 99_999_999_999
    table = pa.table(list(values.T), list("abcdefgh"))
    pa_csv.write_csv(table, "t.csv")
    pytest.importorskip("pyarrow.parquet").write_table(table, "t.parquet")
    expected = np.linalg.svd(values - values.mean(axis=0), compute_uv=False) ** 2 / 529_999
    for name in "t.csv", "t.parquet":
        np.testing.assert_allclose(run.fit(name)["explained_variance"], expected, rtol=1e-8)


def test_spool_returns_any_block_of_rows_or_columns():
    from eigenspan.cli.dataset import Spool

    spool, values = Spool(7, np.dtype("float32")), generate_normal(30, 7).astype(np.float32)
    for block in np.array_split(values, 4):
        spool.append(block)
    for expected in values, values.T:
        for index in np.s_[2:5, :], np.s_[:, 3:6], np.s_[4:99, :], np.s_[3:3, :], np.s_[1::3, :]:
            np.testing.assert_array_equal(spool[index], expected[index])
        spool.transpose()


@pytest.mark.parametrize("name", ["t.csv", "x.npy"])
def test_small_fit_imports_no_heavy_package(run, name):
    write_labeled_csv()
    np.save("x.npy", generate_normal(200, 60))
    options = ["-k", 2, "--save", "m", "--scores", "s.csv", "--loadings", "l.csv"]
    process = run_python("-X", "importtime", "-m", "eigenspan", "fit", name, *options, check=True)
    lines = process.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "PC2" in process.stdout and "pyarrow" in imported
    assert not imported & {"sklearn", "torch", "pandas", "scipy", "matplotlib", "chardet"}


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("t.csv", 1)])
def test_missing_extra_is_one_line_and_help_works(argument, status):
    code = "import sys; sys.modules['pyarrow'] = None"
    code += "; from eigenspan.cli import main; sys.exit(main())"
    process = run_python("-c", code, "fit", argument)
    assert process.returncode == status
    assert len(process.stderr.splitlines()) == process.stderr.count('".[cli]"') == status
