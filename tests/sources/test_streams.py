"""partial_fit, and fit on iterables of batches."""

import copy
import itertools
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import eigenspan
from eigenspan import PCA, Moments
from eigenspan._sources import accumulator

from ..libraries import to_numpy
from ..reference import (
    assert_exact,
    compute_reference_matrix,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)


@pytest.fixture
def small_blocks(tune):
    """Buffers of 64 rows, so that small data has both buffered and unbuffered batches."""
    tune(buffer_elements=64, min_buffer_rows=64)


def iterate_batches(X, size):
    return (X[start : min(start + size, X.shape[0]), ...] for start in range(0, X.shape[0], size))


def fit_batches(pca, parts):
    for part in parts:
        pca.partial_fit(part)
    return pca


@pytest.mark.parametrize("size", [1, 20, 200])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_batch_size_equals_one_fit(backend, small_blocks, size, dtype):
    X = backend.array(generate_power_law(200, 6).astype(dtype))
    pca = fit_batches(PCA(3), iterate_batches(X, size))
    assert_exact(pca, X)
    assert backend.holds(pca.components_) and pca.components_.dtype == X.dtype
    assert pca.n_samples_seen_ == 200
    whole = PCA(3).fit(X)
    np.testing.assert_allclose(to_numpy(pca.transform(X)), to_numpy(whole.transform(X)), atol=1e-5)


@settings(max_examples=80)
@given(
    cuts=st.lists(st.integers(0, 300), max_size=12),
    kinds=st.lists(st.sampled_from(["dense", "sparse", "fortran", "list"]), min_size=1),
    offset=st.sampled_from([0, 1e4, 1.7e9]),
    weighted=st.booleans(),
    standardize=st.booleans(),
    reads=st.booleans(),
)
def test_any_split_equals_one_fit(small_blocks, cuts, kinds, offset, weighted, standardize, reads):
    convert = {
        "dense": np.array,
        "sparse": sparse.csc_array,
        "fortran": np.asfortranarray,
        "list": lambda part: part.tolist() or part,
    }
    X = generate_power_law(300, 5) + offset
    X = X[np.argsort(X[:, 0])]
    weights = np.random.default_rng(0).integers(0, 4, 300) / 2 if weighted else None
    pca, spans = PCA(4, standardize=standardize), itertools.pairwise([0, *sorted(cuts), 300])
    for (start, stop), kind in zip(spans, itertools.cycle(kinds)):
        part = None if weights is None else weights[start:stop]
        pca.partial_fit(convert[kind](X[start:stop]), sample_weight=part)
        if reads and stop > 20:
            assert pca.components_.shape == (4, 5)
    assert_exact(pca, X, weights)


@pytest.mark.parametrize("size", [7, 3000, 5000])
@pytest.mark.parametrize("offset", [1e6, 1.7e9, 1e12])
def test_float64_at_an_offset_with_drift(size, offset):
    X = generate_power_law(12_000, 130) + offset
    X[:, 0] += np.linspace(0, 50, len(X))
    assert_exact(PCA(10).fit(iterate_batches(X, size)), X)


@pytest.mark.parametrize("rule", [None, 2, 0.9, "mle", "kaiser"])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}])
def test_every_option(small_blocks, rule, options):
    X = generate_power_law(300, 8)
    pca = fit_batches(PCA(rule, **options), iterate_batches(X, 25))
    assert pca.n_components_ == PCA(rule, **options).fit(X).n_components_
    assert_exact(pca, X)


@pytest.mark.parametrize("k", [None, 3, 9])
def test_badly_scaled_columns_read_once(backend, small_blocks, k):
    X = backend.array(generate_power_law(400, 12) * np.logspace(-5, 6, 12)[::-1])
    assert_exact(PCA(k).fit(iterate_batches(X, 50)), X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("offset", [0, 100])
def test_null_directions_read_once(backend, small_blocks, dtype, offset):
    X = generate_with_deviations(300, 6, [3, 2, 1]) + offset
    X = backend.array(np.c_[X, np.full(300, 0.1)].astype(dtype))
    pca = PCA(whiten=True).fit(iterate_batches(X, 20))
    assert_exact(pca, X, rank=3)
    deviations = to_numpy(pca.transform(X)).std(axis=0, ddof=1)
    np.testing.assert_allclose(deviations, [1, 1, 1, 0, 0, 0, 0], atol=1e-4)


@pytest.mark.parametrize("value", [0.1, 7.0, 1e9 + 0.1])
@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_constant_data_has_no_variance(small_blocks, value, kind):
    pca = PCA(2, standardize=True).fit(iterate_batches(kind(np.full((300, 3), value)), 11))
    assert pca.rank_ == 0 and not pca.explained_variance_ratio_.any()


def test_fewer_rows_than_columns():
    X = generate_gaussian(6, 30)
    assert_exact(fit_batches(PCA(), iterate_batches(X, 1)), X)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "float16"])
def test_narrow_dtypes(backend, small_blocks, dtype):
    if dtype == "float16" and not backend.has_half:
        pytest.skip("no half precision")
    X = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 120, (200, 4))
    X = backend.array((X + 10**9 * (dtype == "int32")).astype(dtype))
    assert_exact(PCA(3).fit(iterate_batches(X, 20)), X)


@pytest.mark.parametrize("size", [1, 50, 3000])
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array])
def test_sparse_batches_with_a_column_of_years(size, kind):
    rows = 300 if size == 1 else 3000
    X = sparse.random_array((rows, 40), density=0.02, rng=0).toarray()
    X[:, 3] = np.random.default_rng(0).integers(2000, 2003, rows)
    X = X.astype(np.float32)
    assert_exact(PCA(5).fit(kind(part) for part in iterate_batches(X, size)), X)


def test_sparse_batches_are_not_made_dense():
    X = sparse.random_array((20_000, 500), density=0.002, rng=0, format="csr")
    moments = Moments.of(X[:2])
    tracemalloc.start()
    for part in iterate_batches(X, 1000):
        moments.update(part)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 500 * 8


@pytest.mark.parametrize("kind", ["numpy", "torch", "sparse"])
def test_a_reused_buffer(kind):
    X, weights = generate_power_law(200, 4), np.arange(200) % 3 + 0.5
    buffer, weight_buffer, pca = np.ones((20, 4)), np.empty(20), PCA(3)
    shown = buffer
    if kind == "torch":
        shown = pytest.importorskip("torch").from_numpy(buffer)
    elif kind == "sparse":
        shown = sparse.csr_array(buffer)
        buffer = shown.data.reshape(20, 4)
    for part, frequencies in zip(iterate_batches(X, 20), iterate_batches(weights, 20), strict=True):
        buffer[:], weight_buffer[:] = part, frequencies
        pca.partial_fit(shown, sample_weight=weight_buffer)
    buffer[:] = np.nan
    assert_exact(pca, X, weights)


def test_weights_span_the_batches(backend):
    X, weights = generate_power_law(100, 4), np.arange(100) % 3
    X[weights == 0] = np.nan
    X = backend.array(X)
    assert_exact(
        PCA(2).fit(iterate_batches(X, 25), sample_weight=backend.array(weights)), X, weights
    )


def test_one_weight_for_all_batches():
    X = generate_power_law(100, 4)
    assert_exact(PCA(2).fit(iterate_batches(X, 30), sample_weight=2), X, np.full(100, 2))


@pytest.mark.parametrize("length", [50, 101])
def test_too_few_or_too_many_weights(length):
    with pytest.raises(ValueError, match=f"sample_weight has {length} entries"):
        PCA(2).fit(iterate_batches(generate_gaussian(100, 4), 30), sample_weight=np.ones(length))


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:os.fork")
def test_data_loader(has_labels, workers):
    torch = pytest.importorskip("torch")
    X = torch.from_numpy(generate_power_law(100, 5)).float()
    data = torch.utils.data.TensorDataset(X, torch.arange(100)) if has_labels else X
    pca = PCA(3).fit(torch.utils.data.DataLoader(data, 33, shuffle=True, num_workers=workers))
    assert_exact(pca, X)
    assert isinstance(pca.components_, torch.Tensor)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (generate_gaussian(8, 4).tolist(), "list of 1D tensors"),
        ([{"text": row} for row in generate_gaussian(8, 4)], r"keys \['text'\]"),
        (generate_gaussian(8, 4)[:, 0], "Expected a 2D array"),
    ],
)
def test_data_loaders_that_yield_no_matrix(rows, message):
    loader = pytest.importorskip("torch.utils.data").DataLoader(rows, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        Moments.of(loader)


def test_other_kinds_of_batch():
    pd = pytest.importorskip("pandas")
    X = generate_power_law(60, 3)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    parts = [X[:0], [], (X[:10].tolist(), [0] * 10), frame[10:30], (X[30:50], None), list(X[50:])]
    pca = PCA(2).fit(iter(parts))
    assert_exact(pca, X)
    with pytest.raises(ValueError, match="another order"):
        pca.partial_fit(frame[["b", "a", "c"]])


def test_an_iterable_is_rejected_before_it_is_read():
    X = generate_gaussian(20, 3)
    parts = iterate_batches(X, 5)
    for call in (PCA(2).fit_transform, PCA(2).fit(X).transform):
        with pytest.raises(TypeError, match="read only once"):
            call(parts)
    assert len(list(parts)) == 4
    with pytest.raises(ValueError, match="exhausted iterator"):
        PCA(2).fit(parts)


def replace_cell(rows, value):
    X = generate_gaussian(rows, 4)
    X[2, 1] = value
    return X


@pytest.mark.parametrize(
    ("batch", "weights", "message"),
    [
        (replace_cell(5, np.nan), None, "NaN at row 2, column 1"),
        (replace_cell(500, np.nan), None, "NaN at row 2, column 1"),
        (replace_cell(5, -np.inf).astype(np.float32), None, "infinity at row 2, column 1"),
        (sparse.csr_array(replace_cell(5, np.nan)), None, "NaN at row 2, column 1"),
        (replace_cell(5, np.nan), [0, 0, 1, 1, 0], "NaN at row 2, column 1"),
        (replace_cell(5, 1e200), None, "outside the range"),
        (np.full((500, 4), 1e200), None, "outside the range"),
        (replace_cell(5, 1e50), np.full(5, 1e250), "outside the range"),
        (generate_gaussian(5, 3), None, "3 features"),
        (generate_gaussian(0, 3), None, "3 features"),
        (generate_gaussian(5, 4), [1, 1, -1, 1, 1], "sample_weight is -1 at row 2"),
        (generate_gaussian(5, 4) * 1j, None, "Complex"),
        (np.zeros(4), None, "Reshape"),
        ([generate_gaussian(5, 4), replace_cell(5, np.nan)], None, "NaN at row 7, column 1"),
    ],
)
def test_a_bad_batch_loses_nothing(small_blocks, batch, weights, message):
    X = generate_power_law(150, 4)
    pca = fit_batches(PCA(3), iterate_batches(X[:100], 10))
    with pytest.raises(ValueError, match=message):
        pca.partial_fit(batch, sample_weight=weights)
    assert pca.n_samples_seen_ == 100
    assert_exact(pca.partial_fit(X[100:]), X)


@pytest.mark.parametrize("rows", [5, 5000])
def test_a_bad_first_batch_fixes_no_width(backend, rows):
    pca, X = PCA(2), backend.array(generate_power_law(20, 3))
    with pytest.raises(ValueError, match="NaN at row 2"):
        pca.partial_fit(backend.array(replace_cell(rows, np.nan)))
    assert_exact(pca.partial_fit(X), X)


def test_an_interrupt_loses_nothing(small_blocks, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    X = generate_power_law(90, 4)
    pca = fit_batches(PCA(2), iterate_batches(X[:60], 30))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(accumulator, "compute_final_moments", interrupt)
        pca.partial_fit(X[60:])
    assert_exact(pca.partial_fit(X[60:]), X)


def test_reading_too_early_loses_nothing():
    X = generate_power_law(30, 5)
    pca = PCA(3).partial_fit(X[:0])
    for row, message in enumerate(["n_samples=0", "at least 2 rows", "n_components=3"]):
        with pytest.raises(ValueError, match=message):
            pca.transform(X)
        pca.partial_fit(X[row : row + 1])
    assert_exact(pca.partial_fit(X[3:]), X)


def test_too_wide_a_stream_is_rejected_at_once():
    with pytest.raises(MemoryError, match="3,000,000 columns"):
        PCA(1).partial_fit(np.zeros((1, 3_000_000), np.float32))


def save_and_load(pca, directory):
    pca.save(directory / "pca.safetensors")
    return eigenspan.load(directory / "pca.safetensors")


@pytest.mark.parametrize(
    "start",
    [
        lambda X, **options: PCA(3, **options).partial_fit(X),
        lambda X, **options: PCA(3, **options).fit(iterate_batches(X, 25)),
        lambda X, **options: PCA(3, **options).fit(Moments.of(X)),
        lambda X, **options: PCA(**options).fit(X),
    ],
    ids=["partial_fit", "batches", "Moments", "complete fit"],
)
@pytest.mark.parametrize("carry", [None, "pickle", "file"])
@pytest.mark.parametrize("options", [{}, {"standardize": True, "center": False}], ids=["", "raw"])
@pytest.mark.backends("numpy", "torch-as-gpu", "torch-cuda", "cupy")
def test_continuing(backend, tmp_path, start, carry, options):
    X = backend.array(generate_power_law(100, 5) + (0 if options else 1e7))
    pca = start(X[:50, :], **options)
    if carry is not None:
        pca = save_and_load(pca, tmp_path) if carry == "file" else pickle.loads(pickle.dumps(pca))
    assert_exact(pca.partial_fit(X[50:, :]), X)


def test_continuing_a_complete_fit_of_wide_data():
    X = generate_power_law(40, 12)
    assert_exact(PCA().fit(X[:5]).partial_fit(X[5:]), X)


def test_a_truncated_fit_cannot_continue(tmp_path):
    X = generate_power_law(50, 5)
    for pca in (
        PCA(2).fit(X),
        PCA().partial_fit(X).truncate(2),
        save_and_load(PCA(2).fit(X), tmp_path),
    ):
        with pytest.raises(ValueError, match="cannot continue"):
            pca.partial_fit(X)
        assert_exact(pca, X)


def test_fit_starts_afresh_and_options_may_change_between_batches():
    X = generate_power_law(80, 5)
    pca = PCA(2).partial_fit(generate_gaussian(9, 7)).fit([X[:40]])
    pca.set_params(n_components=4, standardize=True).partial_fit(X[40:])
    assert pca.n_components_ == 4
    assert_exact(pca, X)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(duplicate):
    X = generate_power_law(90, 4)
    first = PCA(2).partial_fit(X[:30])
    second = duplicate(first).partial_fit(X[60:])
    assert_exact(first.partial_fit(X[30:60]), X[:60])
    assert_exact(second, np.r_[X[:30], X[60:]])


@pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda")
def test_inference_mode_and_autocast(backend, small_blocks):
    import torch

    X = backend.array((generate_power_law(300, 5) + 10).astype(np.float32))
    pca = PCA(3, standardize=True)
    for index, part in enumerate(iterate_batches(X, 25)):
        with torch.inference_mode(index % 4 < 2), torch.autocast(X.device.type, torch.bfloat16):
            pca.partial_fit(part * torch.ones((), requires_grad=True))
            if index % 3 == 0:
                pca.transform(part)
    assert_exact(pca, X)


def test_the_same_batches_give_the_same_bits():
    X = generate_power_law(9000, 140).astype(np.float32)
    first, second = (PCA(5).fit(iterate_batches(X, 700)) for _ in range(2))
    np.testing.assert_array_equal(first.components_, second.components_)
    expected = np.linalg.svd(compute_reference_matrix(X), compute_uv=False)[:5] ** 2
    np.testing.assert_allclose(first.explained_variance_, expected, rtol=2e-7)


LONG_FITS = """
import numpy as np, eigenspan
from eigenspan._sources import progress

X = np.random.default_rng(0).random((20_000, 20))
eigenspan.Moments.of(iter([X, X]))
print("quick", flush=True, file=__import__("sys").stderr)
progress.DELAY_SECONDS = 0
eigenspan.Moments.of(iter([X, X]))
"""


def run_long_fits(stderr):
    paths = {"PYTHONPATH": str(Path(eigenspan.__file__).parents[1])}
    command = [sys.executable, "-c", LONG_FITS]
    return subprocess.run(command, stderr=stderr, env=os.environ | paths, check=True, timeout=120)


def test_only_a_long_fit_on_a_terminal_shows_a_bar():
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    try:
        termios.tcsetwinsize(terminal, (24, 80))
        run_long_fits(terminal)
        os.write(terminal, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)
    quick, long = shown.decode().split("\n")
    assert quick.strip() == "quick"
    assert "20.0k rows" in long and "%" not in long
    assert long.split("\r")[-2].isspace()  # The bar is wiped at the end.
    assert run_long_fits(subprocess.PIPE).stderr.strip() == b"quick"
