import datetime
import decimal
import tracemalloc

import numpy as np
import pytest

from eigenspan import PCA, Moments
from eigenspan._sources import dataframe

from ..reference import assert_exact, generate_gaussian

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])


def _create_chunked_table(table):
    return pa.concat_tables([table[:7], table[7:7], table[7:40], table[40:]])


MAKERS = {
    "pandas": pd.DataFrame,
    "pandas-columns": lambda columns: pd.DataFrame(columns, copy=False),
    "pandas-nullable": lambda columns: pd.DataFrame({k: pd.array(v) for k, v in columns.items()}),
    "pandas-arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars-chunks": lambda columns: pl.from_arrow(
        _create_chunked_table(pa.table(columns)), rechunk=False
    ),
    "arrow": pa.table,
    "arrow-chunks": lambda columns: _create_chunked_table(pa.table(columns)),
    "arrow-batch": pa.record_batch,
}
FROM_ARROW = {
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "arrow": lambda table: table,
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


@pytest.fixture(params=FROM_ARROW)
def convert(request):
    return FROM_ARROW[request.param]


@pytest.fixture(params=["whole", "in blocks"])
def size(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(dataframe, "MAX_CONVERTED_ELEMENTS", 0)


def get_columns(X):
    return {f"c{j}": np.ascontiguousarray(column) for j, column in enumerate(X.T)}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_frame_keeps_its_precision_and_names(make, size, solver, dtype):
    X = (generate_gaussian(90, 4) * [4, 3, 2, 1] + 100).astype(dtype)
    frame = make(get_columns(X))
    pca = PCA(3).fit(frame)
    assert_exact(pca, X)
    assert pca.feature_names_in_.tolist() == ["c0", "c1", "c2", "c3"]
    scores = pca.transform(frame)
    assert type(scores) is np.ndarray
    assert scores.dtype == pca.components_.dtype == dtype
    np.testing.assert_allclose(scores, pca.transform(X), atol=1e-5)


def test_any_slice_of_a_chunked_column(monkeypatch):
    monkeypatch.setattr(dataframe, "MAX_CONVERTED_ELEMENTS", 0)
    X = generate_gaussian(50, 2)
    store = dataframe.read_frame(MAKERS["arrow-chunks"](get_columns(X)))[0]
    for rows in np.s_[0:0, 0:7, 7:7, 6:8, 7:40, 3:50:4, 39:, 50:]:
        np.testing.assert_array_equal(store[rows, :], X[rows])


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        (["float32", "int16", "bool"], "float32"),
        (["float16", "uint8"], "float32"),
        (["float32", "int32"], "float64"),
        (["float32", "float64"], "float64"),
        (["int8", "bool"], "float64"),
        (["int64", "uint64"], "float64"),
    ],
)
def test_mixed_types_are_held_exactly(make, size, types, expected):
    values = np.random.default_rng(0).integers(0, 9, (len(types), 60))
    columns = {kind: column.astype(kind) for kind, column in zip(types, values, strict=True)}
    if make is MAKERS["pandas-nullable"] and "float16" in types:
        pytest.skip("pandas has no nullable float16")
    pca = PCA().fit(make(columns))
    assert pca.components_.dtype == expected
    assert_exact(pca, np.array(list(columns.values()), expected).T)


def test_decimals_are_numbers(convert, size):
    X = generate_gaussian(30, 2).round(3)
    table = pa.table({"a": [decimal.Decimal(str(x)) for x in X[:, 0]], "b": X[:, 1]})
    assert_exact(PCA().fit(convert(table)), X)


def test_sparse_pandas_columns():
    X = generate_gaussian(30, 3).clip(0)
    assert_exact(PCA().fit(pd.DataFrame(X).astype(pd.SparseDtype(float, 0.0))), X)


@pytest.mark.parametrize(
    "cells", [[1.5, 2.5, None, 0.5], [1, 2, None, 4], [True, False, None, True]]
)
def test_a_null_is_named_unless_its_row_has_no_weight(convert, size, cells):
    table = pa.table({"a": [1.0, 5.0, 2.0, 3.0], "b": cells})
    for frame in convert(table), table.to_pandas().convert_dtypes():
        with pytest.raises(ValueError, match=r"NaN at row 2, column 1 \('b'\)"):
            PCA().fit(frame)
        pca = PCA().fit(frame, sample_weight=[1, 1, 0, 1])
        assert_exact(pca, np.array([[1, cells[0]], [5, cells[1]], [3, cells[3]]], float))


def test_columns_that_are_not_numbers_are_all_named(convert):
    table = pa.table(
        {
            "size": [1.0, 2.0],
            "codes": ["1", "2021_03"],
            "day": [datetime.date(2020, 1, 1)] * 2,
            "wait": [datetime.timedelta(1)] * 2,
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "vector": [[1.0], [2.0]],
        }
    )
    for frame in convert(table), table.to_pandas():
        with pytest.raises(ValueError, match=r"numbers: 'codes'.*'day'.*'wait'.*'kind'.*'vector'"):
            PCA().fit(frame)


@pytest.mark.parametrize("cells", [pd.Categorical([1, 2, 3]), [1j, 2, 3]])
def test_numbered_categories_and_complex_numbers_are_rejected(cells):
    with pytest.raises(ValueError, match="not numbers: 'odd'"):
        PCA().fit(pd.DataFrame({"odd": cells, "b": [1.0, 2.0, 4.0]}))


def test_repeated_names_are_rejected():
    X = generate_gaussian(5, 3)
    for frame in pd.DataFrame(X, columns=list("aba")), pa.table(list(X.T), names=list("aba")):
        with pytest.raises(ValueError, match="names repeat: 'a'"):
            PCA().fit(frame)


def test_transform_needs_the_same_columns_in_the_same_order(make):
    a, b, c = generate_gaussian(3, 50)
    pca = PCA().fit(make({"a": a, "b": b, "c": c}))
    with pytest.raises(ValueError, match="In another order: 'b', 'a'"):
        pca.transform(make({"b": b, "a": a, "c": c}))
    with pytest.raises(ValueError, match=r"Unseen: 'z'\. Missing: 'c'"):
        pca.transform(make({"a": a, "b": b, "z": c}))


def test_numbered_columns_have_no_names_and_mixed_ones_are_checked():
    frame = pd.DataFrame(generate_gaussian(9, 2))
    assert not hasattr(PCA().fit(frame), "feature_names_in_")
    frame.columns = ["a", 2020]
    with pytest.raises(ValueError, match="another order"):
        PCA().fit(frame).transform(frame[[2020, "a"]])


def test_frames_as_batches(make):
    X = generate_gaussian(200, 3)
    batches = (make(get_columns(part)) for part in np.split(X, 4))
    np.testing.assert_allclose(Moments.of(batches).covariance(), np.cov(X.T), rtol=1e-12)


def test_lazy_and_empty_frames():
    with pytest.raises(TypeError, match="collect"):
        PCA().fit(pl.LazyFrame({"a": [1.0, 2.0]}))
    for empty in pd.DataFrame(index=range(3)), pl.DataFrame():
        with pytest.raises(ValueError, match="0 feature"):
            PCA().fit(empty)


def test_a_large_frame_is_not_copied(make):
    X = generate_gaussian(400_000, 16)
    frame, expected = make(get_columns(X)), PCA(2).fit(X).explained_variance_
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        store = dataframe.read_frame(frame)[0]
        held = pa.total_allocated_bytes() - before
        pca = PCA(2).fit(frame)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert store.shape == X.shape
    assert peak + held < X.nbytes / 3
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-10)
