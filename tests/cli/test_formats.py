"""Binary input formats, compression and --transpose."""

import datetime
import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from eigenspan import PCA

from .helpers import (
    X,
    assert_variances,
    generate_normal,
    read_csv,
    write_csv,
    write_labeled_csv,
    write_text,
    write_workbook,
)


@pytest.mark.parametrize("dtype", ["float64", "float32", "int16", "bfloat16"])
def test_array_files(run, block_size, dtype):
    pytest.importorskip("ml_dtypes")
    values = X.astype(dtype)
    save_file({"rows": values}, "x.safetensors")
    np.save("x.npy", values.astype("float32") if dtype == "bfloat16" else values)
    for name in "x.safetensors", "x.npy":
        assert_variances(run.fit(name, "--scores", "s.npy"), values, rtol=1e-5)
        assert np.load("s.npy").dtype == (
            "float32" if dtype in ("float32", "bfloat16") else "float64"
        )
        assert_variances(
            run.fit(name, "--exclude", "x1", "--scores", "s.csv"), values[:, ::2], 1e-5
        )
        assert read_csv("s.csv")[0] == ["x1", "PC1", "PC2"]


def test_array_files_with_missing_values_or_invalid_content(run):
    np.save("nan.npy", np.vstack([X, [[1, np.nan, 2]]]))
    assert_variances(run.fit("nan.npy", "--scores", "s.npy"), X)
    assert np.isnan(np.load("s.npy")).all(axis=1).tolist() == [False] * 200 + [True]
    assert_variances(run.fit("nan.npy", "--rows", 50), X[:50])
    np.save("infinite.npy", np.vstack([X, [[1, np.inf, 2]]]))
    assert "row 201: column 'x1' holds infinity" in run.get_error("fit", "infinite.npy")
    np.save("cube.npy", X.reshape(2, 100, 3))
    assert "(2, 100, 3)" in run.get_error("fit", "cube.npy")
    np.save("objects.npy", X.astype(object))
    assert "cannot read a matrix of numbers" in run.get_error("fit", "objects.npy")
    save_file({"rows": X, "other": X[:5]}, "two.safetensors")
    assert "--tensor: other, rows" in run.get_error("fit", "two.safetensors")
    assert_variances(run.fit("two.safetensors", "--tensor", "rows"), X)


def test_parquet_keeps_its_index_and_labels(run, block_size):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(200) ** 2)
    frame = frame.assign(day=pd.Timestamp("2024-01-02"), tags=[["p", "q"]] * 200)
    frame.to_parquet("t.parquet")
    actual = run.fit("t.parquet", "--scores", "s.csv", "--color", "tags", "--plot", "p.svg")
    assert_variances(actual, X)
    assert "day (date)" in actual["notes"] and "(row index)" in actual["notes"]
    assert read_csv("s.csv")[3][1:3] == ["['p', 'q']", "4"]
    frame.astype({"b": str}).to_parquet("text.parquet")
    assert "column 'b' is stored as" in run.get_error("fit", "text.parquet")


def write_compressed(suffix):
    with pytest.importorskip("xopen").xopen(name := f"t.csv.{suffix}", "wb", threads=0) as file:
        file.write(b"a,b,c\n" + Path(write_csv("plain.csv", X[0], X[1:])).read_bytes() * 60)
    return Path(name)


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_truncated_compressed_file_is_an_error(run, suffix):
    data = (path := write_compressed(suffix)).read_bytes()
    assert_variances(run.fit(path), np.tile(X, (60, 1)))
    for length in len(data) // 2, len(data) - 1:
        path.write_bytes(data[:length])
        assert "truncated" in run.get_error("fit", path)


def test_gzip_checksum_is_verified(run):
    data = gzip.compress(Path(write_labeled_csv()).read_bytes(), compresslevel=0)
    changed = data.replace(str(X[7, 0]).encode(), str(X[7, 0]).encode()[::-1])
    assert len(changed) == len(data) and changed != data
    assert "corrupt" in run.get_error("fit", write_text(changed, "t.csv.gz"))


def test_workbook(run, block_size):
    day = datetime.date(2024, 1, 2)
    rows = [[None, f"r{i}", day, 7000 + i, *row] for i, row in enumerate(X.tolist())]
    header = [None, "name", "day", "code", "a", 2020, "c"]
    write_workbook("t.xlsx", Notes=[["Read me"]], Data=[[], ["Title"], [], header, *rows])
    actual = run.fit("t.xlsx", "--exclude", "code", "--scores", "s.csv")
    assert_variances(actual, X)
    assert actual["feature_names_in"] == ["a", "2020", "c"]
    assert "sheet 'Data' (--sheet selects among Notes, Data)" in actual["notes"]
    assert read_csv("s.csv")[1][-6:-3] == ["r0", "2024-01-02", "7000"]


def test_workbook_options_and_errors(run):
    european = [["a", "b"], ["1,5", 1.234], ["2,5", 4], ["0,25", 2.125], ["3,75", "#DIV/0!"]]
    write_workbook("t.xlsx", First=[["a", "b", "c"], *X.tolist()], Second=european)
    assert_variances(run.fit("t.xlsx"), X)
    assert_variances(run.fit("t.xlsx", "--skip", 11, "--rows", 20), X[10:30])
    assert_variances(
        run.fit("t.xlsx", "--sheet", "Second", "--decimal", ","),
        [[1.5, 1.234], [2.5, 4], [0.25, 2.125]],
    )
    assert "First, Second" in run.get_error("fit", "t.xlsx", "--sheet", "Third")
    write_text(Path("t.xlsx").read_bytes()[:-200], "cut.xlsx")
    assert "cannot be read as a workbook" in run.get_error("fit", "cut.xlsx")


def write_h5ad(matrix):
    anndata, pd = pytest.importorskip("anndata"), pytest.importorskip("pandas")
    n_rows, n_columns = matrix.shape

    def make_index(prefix, size):
        return pd.Index([f"{prefix}{i}" for i in range(size)], dtype=object)

    kinds = pd.Categorical.from_codes(np.arange(n_rows) % 2, make_index("type", 2))
    obs = pd.DataFrame({"kind": kinds, "depth": np.arange(n_rows)}, make_index("cell", n_rows))
    var = pd.DataFrame(index=make_index("gene", n_columns))
    anndata.AnnData(matrix, obs, var).write_h5ad("t.h5ad")
    return "t.h5ad"


@pytest.mark.parametrize("layout", ["dense", "csr", "csc"])
def test_h5ad(run, block_size, layout):
    from scipy import sparse

    values = np.where(generate_normal(200, 3, seed=1) > 0, X, 0)
    values[5, 1] = np.nan
    complete = np.delete(values, 5, axis=0)
    write_h5ad(values if layout == "dense" else sparse.csr_matrix(values).asformat(layout))
    actual = run.fit("t.h5ad", "--scores", "s.csv")
    assert_variances(actual, complete)
    assert actual["feature_names_in"] == ["gene0", "gene1", "gene2"]
    header, *rows = read_csv("s.csv")
    assert header[:4] == ["obs_names", "kind", "depth", "PC1"]
    assert rows.pop(5) == ["cell5", "type1", "5", "", "", ""]
    scores = np.array(rows)[:, 3:].astype(float)
    np.testing.assert_allclose(scores, PCA().fit_transform(complete), atol=1e-9)
    actual = run.fit("t.h5ad", "--exclude", "gene1", "--scores", "s.csv")
    assert_variances(actual, values[:, ::2])
    assert "annotation" in run.get_error("fit", "t.h5ad", "--columns", "gene0", "depth")


def test_sparse_h5ad_is_never_dense(run):
    from scipy import sparse

    scales = np.maximum(0.9 ** np.arange(5000), 1e-12)
    matrix = sparse.random(4000, 5000, 0.001, "csr", rng=0).multiply(scales).tocsr()
    write_h5ad(matrix)
    tracemalloc.start()
    try:
        actual = run.fit("t.h5ad", "-k", 2, "--exclude", "gene0", "--scores", "s.csv")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4000 * 5000 * 8 / 4
    expected = np.linalg.eigvalsh(np.cov(matrix[:, 1:300].toarray().T))[:-3:-1]
    np.testing.assert_allclose(actual["explained_variance"], expected, rtol=1e-8)
    run.fit(write_h5ad(matrix[:50, :9]), "--plot", "p.svg", "--color", "kind")
    assert "type1" in Path("p.svg").read_text()


def test_transpose(run, block_size):
    samples = [f"s{i}" for i in range(200)]
    rows = [[name, 1000, *column] for name, column in zip("abc", X.T.tolist(), strict=True)]
    write_csv("t.csv", ["gene", "length", *samples], rows)
    options = ["--transpose", "--exclude", "length"]
    actual = run.fit("t.csv", *options, "--scores", "s.csv", "--save", "m")
    assert_variances(actual, X)
    assert actual["feature_names_in"] == ["a", "b", "c"]
    header, *scores = read_csv("s.csv")
    assert header == ["sample", "PC1", "PC2", "PC3"] and [row[0] for row in scores] == samples
    write_csv("reordered.csv", ["gene", "length", *samples], rows[::-1])
    assert run("transform", "m", "reordered.csv", *options, "-o", "o.npy").status == 0
    np.testing.assert_allclose(np.load("o.npy"), PCA().fit_transform(X), atol=1e-9)
    assert_variances(run.fit("t.csv", "--transpose", "--columns", "s0:s49"), X[:50])


def test_transposed_matrices(run, block_size):
    from scipy import sparse

    values = X.copy()
    values[0, 1] = -999
    np.save("t.npy", values.T)
    for name in "t.npy", write_h5ad(sparse.csr_matrix(values.T)):
        assert_variances(run.fit(name, "--transpose", "--missing=-999"), X[1:])
