"""save and load."""

import json
import os
import pickle
import re
import signal
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import eigenspan
from eigenspan import PCA, Moments, _storage, load

from ..libraries import to_numpy
from ..reference import (
    assert_exact,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)

# Written by the first release. Every later one must open it, so it is never written again.
VERSION_1 = Path(__file__).parent / "data" / "version-1" / "weighted-stream.safetensors"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same_record(actual, expected):
    """Of a model or of moments, whose two-term mean may be split differently."""
    for name, value in expected._asdict().items():
        if hasattr(value, "_asdict"):
            assert_same_record(getattr(actual, name), value)
        elif name not in ("shift", "mean_residual", "inverse_scale", "total_variance"):
            np.testing.assert_array_equal(getattr(actual, name), to_numpy(value), name)
    if hasattr(expected, "mean_residual"):
        parts = [
            [
                to_numpy(getattr(e, n))
                for n in ("shift" if hasattr(e, "shift") else "mean", "mean_residual")
            ]
            for e in (actual, expected)
        ]
        np.testing.assert_allclose(
            (parts[0][0] - parts[1][0]) + parts[0][1], parts[1][1], atol=1e-18
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_model_round_trips_as_numpy(backend, path, dtype):
    X = (generate_power_law(60, 5) + 1e4).astype(dtype)
    pca = PCA(3, standardize=True).fit([backend.array(X)])
    pca.save(path)
    loaded = load(path)
    assert isinstance(loaded.components_, np.ndarray)
    assert_same_record(loaded._eigenspan_state.model, pca._eigenspan_state.model)
    assert_same_record(
        loaded._eigenspan_state.accumulator.flush().moments,
        pca._eigenspan_state.accumulator.flush().moments,
    )
    assert backend.holds(loaded.transform(backend.array(X)))


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": 0},
        {"n_components": np.int64(2), "whiten": "zca", "whiten_eps": 0.1},
        {"n_components": 0.9, "center": False},
        {"n_components": "mle", "whiten": True},
        {"n_components": "kaiser", "standardize": True},
        {},
    ],
)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_options_and_results_survive(path, solver, options, method):
    X = np.asfortranarray(np.c_[generate_with_deviations(40, 5, [3, 2, 1]), np.ones(40)])
    pca = getattr(PCA(**options), method)(X)
    pca.save(str(path))
    loaded = load(str(path))
    assert loaded.get_params() == pca.get_params()
    assert (loaded.solver_, loaded.rank_) == (pca.solver_, pca.rank_)
    np.testing.assert_allclose(loaded.transform(X), pca.transform(X), atol=1e-13)


def test_feature_names_with_special_characters(path):
    names = ['"', "a\nb", "名", "\x00", ""]
    frame = pytest.importorskip("pandas").DataFrame(generate_gaussian(9, 5), columns=names)
    Moments.of(frame).save(path)
    assert list(PCA().fit(load(path)).feature_names_in_) == names


@pytest.mark.parametrize("rows", [None, 0, 1, 20])
@pytest.mark.parametrize("kind", ["moments", "pca"])
def test_a_stream_resumes_at_any_point(path, rows, kind):
    X = generate_power_law(40, 4) + 1.7e9
    if kind == "pca":
        PCA(3).partial_fit(X[: rows or 0]).save(path)
        pca = load(path).partial_fit(X[rows:])
    else:
        (Moments() if rows is None else Moments.of(X[:rows])).save(path)
        moments = load(path)
        moments.update(X[rows:])
        pca = PCA(3).fit(moments)
    assert_exact(pca, X)


def test_a_variance_rounded_below_zero_is_accepted(path, force_solver):
    force_solver("covariance")
    X = np.c_[generate_power_law(200, 3), np.full((200, 8), np.arange(1, 9) / 7)].astype(np.float32)
    pca = PCA(center=False).fit(X[:150]).partial_fit(X[150:])
    assert pca._eigenspan_state.accumulator.flush().moments.squares.min() < 0
    pca.save(path)
    np.testing.assert_array_equal(load(path).explained_variance_, pca.explained_variance_)


def test_given_moments_keep_their_rounding(path):
    matrix = np.cov(generate_with_deviations(50, 6, [3, 2, 1]).T).astype(np.float32)
    given = Moments.from_covariance(matrix, 49.5)
    given.save(path)
    assert_same_record(load(path)._get_snapshot().moments, given._get_snapshot().moments)


def test_saving_again_gives_the_same_bytes(path):
    load(VERSION_1).save(path)
    first = path.read_bytes()
    loaded = load(path)
    path.write_bytes(b"")  # Nothing may still be mapped from the file.
    loaded.save(path)
    assert path.read_bytes() == first


def test_files_need_neither_torch_nor_scikit_learn(path):
    code = (
        "import sys, eigenspan._storage as s; s.save_fit(sys.argv[2], *s.load_fit(sys.argv[1]))\n"
        "assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    paths = {"PYTHONPATH": str(Path(eigenspan.__file__).parents[1])}
    command = [sys.executable, "-c", code, VERSION_1, path]
    subprocess.run(command, env=os.environ | paths, check=True, timeout=120)
    assert load(path).n_components_ == 2


def test_load_fit_rejects_moments(path):
    Moments.of(generate_gaussian(5, 2)).save(path)
    with pytest.raises(ValueError, match=r"model\.safetensors' holds Moments"):
        _storage.load_fit(path)


@posix
def test_permissions_and_links(path, tmp_path):
    pca, link = load(VERSION_1), tmp_path / "latest"
    (tmp_path / "plain").touch()
    pca.save(path)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    pca.truncate(1).save(link)
    assert link.is_symlink() and load(path).n_components_ == 1
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@posix
def test_a_full_disk_leaves_the_old_file_whole(path):
    import resource

    Moments.of(generate_gaussian(5, 2)).save(path)
    old, large = path.read_bytes(), Moments.of(generate_gaussian(5, 1500))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.safetensors"):
            large.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupt_leaves_the_old_file_whole(path):
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), _storage.open_atomic_path(path) as temporary:
        assert temporary.name == path.name
        temporary.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_paths_that_cannot_be_used(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.model"):
        Moments().save(tmp_path / "absent" / "model")
    with pytest.raises(OSError, match="directory"):
        Moments().save(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")


def assert_refused(path, message=""):
    with pytest.raises(ValueError, match=f"{re.escape(path.name)}.*{message}"):
        load(path)


def test_a_file_truncated_at_any_byte(path):
    content = VERSION_1.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        assert_refused(path, "cut short")


def test_a_flipped_bit_in_any_array(path):
    content = VERSION_1.read_bytes()
    for position in range(8 + int.from_bytes(content[:8], "little"), len(content), 8):
        damaged = bytearray(content)
        damaged[position] ^= 1
        path.write_bytes(damaged)
        assert_refused(path, "checksum")


def test_foreign_files(path):
    for content in (pickle.dumps(PCA()), b"a,b\n1,2\n3,4\n", b"\xff" * 100):
        path.write_bytes(content)
        assert_refused(path, "not an eigenspan file")
    safetensors.numpy.save_file({"weight": np.eye(2)}, path)
    assert_refused(path, "not one that PCA.save")


def version_1():
    """The header without its checksums, and the arrays."""
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        header = json.loads(file.metadata()["eigenspan"])
    del header["crc32"]
    return header, safetensors.numpy.load_file(VERSION_1)


def write(path, header, arrays):
    safetensors.numpy.save_file(arrays, path, {"eigenspan": json.dumps(header)})


def test_a_newer_file(path):
    write(path, {"version": 3}, {})
    assert_refused(path, "version 3.*Upgrade")


def test_unknown_entries_are_ignored(path):
    header, arrays = version_1()
    write(path, header | {"note": "x"}, arrays | {"extra": np.ones(2, np.int8)})
    assert load(path).n_components_ == 2


@pytest.mark.parametrize("text", ["", "[]", "{", "{}", "[" * 100_000, "9" * 9000], ids=len)
def test_a_header_that_is_no_object(path, text):
    safetensors.numpy.save_file({}, path, {"eigenspan": text})
    assert_refused(path, "damaged")


@pytest.mark.parametrize(
    "bad",
    [-1, float("nan"), float("inf"), [1], {"a": 1}, -(10**400), 10**400],
    ids=lambda bad: str(bad)[:9],
)
def test_any_bad_entry_of_the_header(path, bad):
    header, arrays = version_1()
    for section in (header, header["options"], header["model"], header["moments"]):
        for key, good in section.items():
            section[key] = bad
            write(path, header, arrays)
            assert_refused(path)
            section[key] = good


@pytest.mark.parametrize(
    "damage",
    [
        lambda array: None,
        lambda array: array[:-1],
        lambda array: array[None],
        lambda array: array.astype(np.float32),
        lambda array: array * np.nan,
        lambda array: array + np.inf,
    ],
    ids=["missing", "short", "deep", "float32", "NaN", "infinite"],
)
def test_any_bad_array(path, damage):
    header, arrays = version_1()
    for name, array in arrays.items():
        changed = arrays | {name: damage(array)}
        write(path, header, {key: each for key, each in changed.items() if each is not None})
        assert_refused(path, name)


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("model.components", 2),
        ("model.variances", -1),
        ("model.variances", [1, 100]),
        ("model.scale", 0),
        ("moments.scatter", -1),
        ("moments.origin", 1e300),
    ],
)
def test_impossible_values(path, name, factor):
    header, arrays = version_1()
    write(path, header, arrays | {name: arrays[name] * factor})
    assert_refused(path, name.partition(".")[0])


@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({"whiten": True, "standardize": True}, 1),
        ({"whiten": True, "whiten_power": 0.5}, 2),
        ({"feature_weight": [1, 2, 3]}, 2),
        ({"missing": "mean"}, 2),
        ({"missing_values": 0}, 2),
        (None, 2),
    ],
)
def test_version_2_marks_what_a_reader_of_version_1_would_misread(path, options, version):
    X = generate_gaussian(20, 3)
    (PCA.from_components(np.eye(3)) if options is None else PCA(**options).fit(X)).save(path)
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["eigenspan"])["version"] == version


@pytest.mark.parametrize(
    ("missing", "name", "factor"),
    [
        ("iterative", "imputer.factors", 1.1),
        ("iterative", "options.feature_weight", -1),
        ("mean", "encoding.missing_weight", 0),
    ],
)
def test_impossible_values_of_version_2(path, missing, name, factor):
    X = generate_with_deviations(20, 3, [9, 1, 1])
    X[0, 0] = np.nan
    PCA(1, missing=missing, feature_weight=[1, 2, 3]).fit([X] if missing == "mean" else X).save(
        path
    )
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["eigenspan"]) | {"crc32": None}
    arrays = safetensors.numpy.load_file(path)
    write(path, header, arrays | {name: arrays[name] * factor})
    assert_refused(path, "damaged")


def test_huge_declared_sizes_allocate_nothing(path):
    header, arrays = version_1()
    header |= {"features": 10**9, "feature_names": None}
    huge = {"dtype": "F64", "shape": [10**9], "data_offsets": [0, 8 * 10**9]}
    table = json.dumps({"__metadata__": {"eigenspan": json.dumps(header)}, "moments.origin": huge})
    tracemalloc.start()
    try:
        write(path, header, arrays)
        assert_refused(path, "shape")
        for length in (len(table), 2**62):
            path.write_bytes(length.to_bytes(8, "little") + table.encode())
            assert_refused(path, "damaged")
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_flipped_bit_in_the_header_changes_no_result(path):
    X = generate_power_law(40, 3)
    pca = PCA(2, whiten=True, whiten_eps=0.01, standardize=True).fit([X])
    pca.save(path)
    content = path.read_bytes()
    for bit in range(8 * (8 + int.from_bytes(content[:8], "little"))):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            state, whitening = _storage.decode_fit(bytes(damaged), None)
        except ValueError:
            continue
        assert _storage.encode_fit(state, whitening) == content, bit


def test_saving_where_chmod_is_denied(path, monkeypatch):
    def raise_permission_error(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(os, "chmod", raise_permission_error)
    for count in (5, 6):
        Moments.of(generate_gaussian(count, 2)).save(path)
        assert load(path).count == count


@pytest.mark.skipif(getattr(os, "geteuid", lambda: 1)() != 0, reason="only root can change owners")
def test_saving_over_another_users_file_keeps_its_owner(path):
    path.touch()
    os.chown(path, 1234, 5678)
    Moments.of(generate_gaussian(5, 2)).save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
