"""Missing values: their markers, empty rows and --impute."""

import numpy as np
import pytest

from .helpers import (
    X,
    assert_variances,
    generate_normal,
    read_csv,
    write_csv,
    write_labeled_csv,
    write_parquet,
    write_text,
    write_workbook,
)


def write_table(suffix, values):
    name = f"t.{suffix}"
    if suffix == "npy":
        np.save(name, values)
    elif suffix == "parquet":
        write_parquet(name, a=values[:, 0], b=values[:, 1].astype(float), c=values[:, 2])
    elif suffix == "xlsx":
        write_workbook(name, Data=[list("abc"), *values.tolist()])
    else:
        write_csv(name, "abc", values.tolist())
    return name


@pytest.mark.parametrize("suffix", ["csv", "npy", "parquet", "xlsx"])
@pytest.mark.parametrize("marker", ["-999", "-9.99e2", "-999.9"])
def test_numeric_marker_matches_by_value(run, suffix, marker):
    values = X.copy()
    values[0, 0] = float(marker)
    assert_variances(run.fit(write_table(suffix, values), f"--missing={marker}"), X[1:])


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_numeric_marker_matches_as_float32_stores_it(run, suffix):
    values = X.astype(np.float32)
    values[0, 0] = -999.9
    assert_variances(run.fit(write_table(suffix, values), "--missing=-999.9"), values[1:], 1e-5)


def test_numeric_marker_is_not_rounded_for_float64(run):
    assert run.fit(write_text("a,b\n1e8,1\n3,4\n5,7\n"), "--missing=99999999")["n_samples"] == 3


@pytest.mark.parametrize("marker", ["-99,9", "-99.9"])
def test_numeric_marker_with_decimal_commas(run, marker):
    write_text("a;b\n1,5;2\n-99,90;3\n2,5;7\n4;1\n")
    assert_variances(run.fit("t.csv", f"--missing={marker}"), [[1.5, 2], [2.5, 7], [4, 1]])


def test_spreadsheet_error_is_not_a_comment(run):
    write_text('# note\na,b,n\n1,2,x # why\n#N/A,3,y\n4,#n/a,z\n5,9,"#1"\n2,2,w\n')
    actual = run.fit("t.csv", "--comment", "#", "--scores", "s.csv")
    assert_variances(actual, [[1, 2], [5, 9], [2, 2]])
    assert [row[0] for row in read_csv("s.csv")[1:]] == ["x", "y", "z", "#1", "w"]


def test_empty_rows_keep_scores_aligned(run, block_size):
    rows = [[f"r{i}", *row] for i, row in enumerate(X.tolist())]
    rows[100:100] = [[""] * 4] * 150
    rows.insert(3, [""] * 4)
    write_csv("t.csv", "nabc", [*rows, [], *[[""] * 4] * 5])
    assert_variances(run.fit("t.csv", "--scores", "s.csv", "--save", "m"), X)
    assert run("transform", "m", "t.csv", "-o", "o.csv").status == 0
    for name in "s.csv", "o.csv":
        scores = read_csv(name)[1:]
        assert [row[0] for row in scores] == [row[0] for row in rows]
        assert [bool(row[1]) for row in scores] == [bool(row[0]) for row in rows]
    assert_variances(run.fit("t.csv", "--rows", 120), X[:120])


def remove_cells(values):
    incomplete = values.copy()
    rows = np.arange(0, len(values), 5)
    incomplete[rows, rows % values.shape[1]] = np.nan
    return incomplete


def assert_scores(name, values, n_components, atol):
    left, singular, _ = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    actual, expected = np.load(name), (left * singular)[:, :n_components]
    np.testing.assert_allclose(actual * np.sign((actual * expected).sum(0)), expected, atol=atol)


@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_impute_mean(run, suffix):
    incomplete = remove_cells(X)
    filled = np.where(np.isnan(incomplete), np.nanmean(incomplete, axis=0), incomplete)
    name = write_table(suffix, incomplete)
    actual = run.fit(name, "--impute", "mean", "--scores", "s.npy", "--save", "m")
    assert_variances(actual, filled)
    assert "Imputed 40 of 200 rows" in actual["notes"] and "Left out" not in actual["notes"]
    result = run("transform", "m", name, "-o", "o.npy")
    assert result.status == 0 and "Imputed 40 of 200 rows" in result.err
    for output in "s.npy", "o.npy":
        assert_scores(output, filled, 3, atol=1e-9)


def test_impute_iterative_recovers_a_low_rank_table(run):
    values = generate_normal(200, 2) * [3, 1] @ generate_normal(2, 12, seed=1) + 5
    write_csv("t.csv", [f"f{j}" for j in range(12)], remove_cells(values))
    actual = run.fit("t.csv", "--impute", "iterative", "-k", 2, "--scores", "s.npy", "--save", "m")
    expected = np.linalg.eigvalsh(np.cov(values.T))[:-3:-1]
    np.testing.assert_allclose(actual["explained_variance"], expected, rtol=1e-4)
    assert run("transform", "m", "t.csv", "-o", "o.npy").status == 0
    for output in "s.npy", "o.npy":
        assert_scores(output, values, 2, atol=1e-3)


def test_impute_leaves_out_a_row_without_values(run):
    values = np.vstack([remove_cells(X), np.full(3, np.nan)])
    options = ["--impute", "mean", "--scores", "s.npy", "--plot", "p.png", "--color", "group"]
    actual = run.fit(write_labeled_csv(values=values), *options)
    assert actual["n_samples"] == 200 and "Left out 1 of 201" in actual["notes"]
    assert np.isnan(np.load("s.npy")).any(axis=1).tolist() == [False] * 200 + [True]


def test_impute_iterative_reports_that_it_did_not_converge(run, monkeypatch):
    monkeypatch.setattr("eigenspan._core.iterative.MAX_ITERATIONS", 1)
    name = write_table("csv", remove_cells(X))
    actual = run.fit(name, "--impute", "iterative", "-k", 2, "--plot", "p.png")
    assert "\nWarning: missing='iterative' did not converge" in actual["notes"]
