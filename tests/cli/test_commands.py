"""The commands, their options and their outputs."""

import json

import numpy as np
import pytest

import eigenspan
from eigenspan import PCA

from .helpers import (
    X,
    assert_variances,
    generate_normal,
    read_csv,
    write_csv,
    write_labeled_csv,
    write_parquet,
)


def test_json_holds_the_estimators_attributes(run, block_size):
    actual = run.fit(write_labeled_csv(), "-k", 0.9, "--standardize")
    assert actual.pop("notes").splitlines() == [
        "Columns used (3): a, b, c",
        "Labels (2): name (text), group (text)",
        "t.csv: read with encoding utf-8, separator ',', decimal mark '.', a header",
    ]
    assert actual.pop("feature_names_in") == ["a", "b", "c"]
    pca = PCA(0.9, standardize=True).fit(X)
    assert actual.pop("solver") == pca.solver_
    for key, value in actual.items():
        np.testing.assert_allclose(value, getattr(pca, f"{key}_"), rtol=1e-9, atol=1e-12)


def test_scores_line_up_with_rows_that_have_missing_values(run, block_size):
    values = X.copy()
    values[3, 1] = values[70:140] = np.nan
    complete = ~np.isnan(values).any(axis=1)
    actual = run.fit(write_labeled_csv(values=values), "--scores", "s.tsv", "--whiten")
    assert_variances(actual, X[complete])
    assert "Left out 71 of 200 rows with missing values (b: 71, a: 70, c: 70)" in actual["notes"]
    header, *rows = read_csv("s.tsv", delimiter="\t")
    assert header == ["name", "group", "PC1", "PC2", "PC3"]
    assert [row[0] for row in rows] == [f"r{i}" for i in range(200)]
    assert rows[3][2:] == ["", "", ""]
    scores = np.array(rows)[complete, 2:].astype(float)
    np.testing.assert_allclose(scores, PCA(whiten=True).fit_transform(X[complete]), atol=1e-9)


def test_save_show_and_transform(run, block_size):
    fitted = run(
        "fit", write_labeled_csv(), "-k", 2, "--whiten", "--save", "m", "--scores", "s.npy"
    )
    assert run("show", "m").out == fitted.out
    assert json.loads(run("show", "m", "--json").out)["n_components"] == 2
    expected = eigenspan.load("m").transform(X)
    np.testing.assert_allclose(np.load("s.npy"), expected, atol=1e-12)

    write_csv("new.csv", ["c", "extra", "b", "a"], [[c, 7, b, a] for a, b, c in X[:1]])
    assert run("transform", "m", "new.csv", "-o", "o.parquet").status == 0
    (row,) = pytest.importorskip("pyarrow.parquet").read_table("o.parquet").to_pylist()
    assert row.pop("extra") == "7"
    np.testing.assert_allclose(list(row.values()), expected[0])
    write_csv("less.csv", ["a", "b"], X[:, :2])
    assert "needs the columns 'c'" in run.get_error("transform", "m", "less.csv", "-o", "o.csv")


def test_several_files_are_matched_by_name(run, block_size):
    write_csv("one.csv", "abc", X[:90])
    write_parquet("two.parquet", c=X[90:, 2], b=X[90:, 1], a=X[90:, 0])
    assert_variances(run.fit("one.csv", "two.parquet"), X)
    write_csv("other.csv", "abd", X)
    assert "differs from one.csv in 'c', 'd'" in run.get_error("fit", "one.csv", "other.csv")


def test_a_wide_table_needs_no_covariance(run, block_size):
    values = generate_normal(20, 3000).round(3)
    actual = run.fit(write_csv("w.csv", [f"g{j}" for j in range(3000)], values), "-k", 2)
    assert actual["solver"] != "covariance"
    np.testing.assert_allclose(actual["explained_variance"], PCA(2).fit(values).explained_variance_)


def test_color_column_is_a_label_unless_selected(run, tmp_path):
    actual = run.fit(write_labeled_csv(), "--color", "c", "--plot", "p.png")
    assert actual["feature_names_in"] == ["a", "b"] and "c (not chosen)" in actual["notes"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert run.fit("t.csv", "--color", "c", "--columns", "a:c")["n_features_in"] == 3
    assert "scree alone" in run.fit("t.csv", "-k", 1, "--plot", "p.png")["notes"]


def test_names_and_labels_stay_text(run):
    labels = ["=1+1", "@home", "-5", "+a", "NA", "'-5", "007", 'say "hi",\nthen go', "$\\frac$"]
    names = ["=name", 'it\'s "a"', "\x1b[31m$b^$", "PC1"]
    write_csv(
        "t.csv", names, [[label, a, b, "x"] for label, (a, b, _) in zip(labels, X, strict=False)]
    )
    result = run("fit", "t.csv", "--scores", "s.csv", "--plot", "p.png", "--color", "=name")
    assert result.status == 0 and "\x1b" not in result.out + result.err
    assert 'it\'s "a"' in result.out
    header, *rows = read_csv("s.csv")
    assert header == ["'=name", "PC1_2", "PC1", "PC2"]
    assert [row[0] for row in rows] == ["'=1+1", "'@home", "-5", "'+a", *labels[4:]]


@pytest.mark.parametrize(
    "name", ["t*.csv", "t[1].csv", "t?.csv", "it's.csv", "a=1/t.csv", "~/t.csv", "x:/t.csv", "-"]
)
def test_file_name_is_not_a_pattern_or_url(run, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write_labeled_csv("t1.csv", X[:50])
    assert_variances(run.fit(write_labeled_csv(name)), X)


def test_no_output_overwrites_an_input_or_another_output(run, tmp_path):
    before = (tmp_path / write_labeled_csv()).read_bytes()
    (tmp_path / "link.csv").symlink_to("t.csv")
    (tmp_path / "hard.csv").hardlink_to("t.csv")
    for name in "t.csv", "link.csv", "hard.csv", tmp_path / "t.csv":
        for option in "--scores", "--save":
            assert "would overwrite an input" in run.get_error("fit", "t.csv", option, name)
    assert "would overwrite" in run.get_error(
        "fit", "t.csv", "--scores", "o.csv", "--save", "o.csv"
    )
    run.fit("t.csv", "--save", "m.npy")
    assert "would overwrite" in run.get_error("transform", "m.npy", "t.csv", "-o", "m.npy")
    assert (tmp_path / "t.csv").read_bytes() == before


def test_a_failure_leaves_the_outputs_as_they_were(run, tmp_path, block_size):
    run.fit(write_labeled_csv(), "--save", "m")
    write_csv("bad.csv", "abc", [*X, [1, "oops", 2]])
    (tmp_path / "o.csv").write_text("earlier")
    assert "row 201" in run.get_error("transform", "m", "bad.csv", "-o", "o.csv")
    assert (tmp_path / "o.csv").read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"t.csv", "m", "bad.csv", "o.csv"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit nowhere.csv", "'nowhere.csv' does not exist"),
        ("fit .", "is a directory"),
        ("fit t.csv -k 9", "at most 3"),
        ("fit t.csv -k 0", "integer >= 1"),
        ("fit t.csv -k 1.5", "fraction below 1"),
        ("fit t.csv --columns grup", "Did you mean 'group'?"),
        ("fit t.csv --columns group", "holds 'a', not a number"),
        ("fit t.csv --exclude a b c", "no column of numbers"),
        ("fit t.csv --rows 1", "at least 2 complete rows"),
        ("fit t.csv --scores s.xlsx", "must end in"),
        ("fit t.csv --plot nowhere/p.png", "no writable directory"),
        ("fit t.csv --device tpu", "device must be"),
        ("fit t.csv --encoding klingon", "another --encoding"),
        ("fit t.csv --decimal . --thousands .", "must differ from --decimal"),
        ("fit t.csv --impute iterative -k 0.9", "needs an integer -k"),
        ("fit t.csv --impute median", "invalid choice"),
        ("fit t.csv --loadings t.csv", "would overwrite an input"),
        ("fit t.csv --sep ab", "one character"),
        ("show t.csv", "t.csv"),
        ("fit", "required: FILE"),
    ],
)
def test_errors_are_one_line(run, arguments, message):
    write_labeled_csv()
    assert message in run.get_error(*arguments.split())


@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_loadings(run, suffix):
    run.fit(write_labeled_csv(), "-k", 2, "--loadings", f"l.{suffix}")
    if suffix == "csv":
        header, *rows = read_csv("l.csv")
        assert header == ["feature", "PC1", "PC2"] and [row[0] for row in rows] == ["a", "b", "c"]
    actual = np.load("l.npy") if suffix == "npy" else np.array(rows)[:, 1:].astype(float)
    variances, vectors = np.linalg.eigh(np.cov(X.T))
    expected = (vectors * np.sqrt(variances))[:, :0:-1]
    np.testing.assert_allclose(actual, expected * np.sign(actual[0] / expected[0]), rtol=1e-9)


def test_headerless_file_keeps_its_column_names(run):
    np.savetxt("t.csv", np.c_[X[:, 0] ** 2, X], delimiter=",")
    actual = run.fit("t.csv", "--exclude", "x0", "--save", "m", "--scores", "fit.npy")
    assert actual["feature_names_in"] == ["x1", "x2", "x3"]
    assert "x3" in run("show", "m").out and "x0" not in run("show", "m").out
    np.save("x.npy", X)
    for arguments in ["t.csv", "--exclude", "x0"], ["x.npy"], [write_csv("n.csv", "abc", X)]:
        assert run("transform", "m", *arguments, "-o", "o.npy").status == 0
        np.testing.assert_allclose(np.load("o.npy"), np.load("fit.npy"), atol=1e-12)
    assert "the model takes 3" in run.get_error("transform", "m", "t.csv", "-o", "o.npy")


def test_transform_by_position_accepts_a_feature_that_counts_the_rows(run):
    values = np.c_[np.arange(200), X]
    np.save("x.npy", values)
    np.savetxt("t.csv", values, delimiter=",", fmt="%.10g")
    run.fit("x.npy", "--save", "m", "--scores", "fit.npy")
    assert run("transform", "m", "t.csv", "-o", "o.npy").status == 0
    np.testing.assert_allclose(np.load("o.npy"), np.load("fit.npy"), atol=1e-12)


@pytest.mark.parametrize("output", ["s.csv", "s.parquet"])
def test_labels_of_different_types_are_preserved(run, output):
    write_parquet("1.parquet", code=np.float32([0.5, 1.5]), a=X[:2, 0], b=X[:2, 1])
    write_parquet("2.parquet", code=[123456789, 7], a=X[2:4, 0], b=X[2:4, 1])
    write_csv("3.csv", ["code", "a", "b"], [["001", *X[4, :2]], ["002", *X[5, :2]]])
    run.fit("1.parquet", "2.parquet", "3.csv", "--exclude", "code", "--scores", output)
    if output == "s.csv":
        labels = [row[0] for row in read_csv(output)[1:]]
    else:
        labels = pytest.importorskip("pyarrow.parquet").read_table(output)["code"].to_pylist()
    assert labels == ["0.5", "1.5", "123456789", "7", "001", "002"]
