"""all_reduce, over real process groups on the loopback interface."""

import os
import pickle
import socket
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import eigenspan
from eigenspan import PCA, Moments

from .libraries import to_numpy
from .ranks import ENVIRONMENT, ROOT, run_ranks
from .reference import assert_exact, compute_reference_matrix, generate_power_law

torch = pytest.importorskip("torch")
dist = torch.distributed
if not (dist.is_available() and sys.platform == "linux"):
    pytest.skip("needs torch.distributed on Linux", allow_module_level=True)

RANKS = 3
X = generate_power_law(300, 7) + 1.7e9
X = X[np.argsort(X[:, 0])]
WEIGHTS = np.arange(300) % 4 / 2


def create_named_moments(rows, names):
    import pandas

    return Moments.of(pandas.DataFrame(rows, columns=list(names)))


def reduce_all_cases(rank, directory):
    """What each process runs. A case gives its result, or the error that it raised."""
    pair, rank_rows = dist.new_group([0, 2]), slice(*[(0, 40), (40, 299), (299, 300)][rank])
    rounded = np.eye(7, dtype=np.float32)
    cases = {
        "uneven": lambda: Moments.of(X[rank_rows]),
        "weighted": lambda: Moments.of(torch.from_numpy(X[rank_rows]), WEIGHTS[rank_rows]),
        "widths": lambda: Moments.of(X[:, : 5 + rank]) if rank else Moments(),
        "names": lambda: create_named_moments(X[:, :2], "ba" if rank == 2 else "ab"),
        "one named": lambda: create_named_moments(X, "abcdefg") if rank == 1 else Moments(),
        "rounded": lambda: Moments.from_covariance(rounded, 9) if rank == 1 else Moments.of(X),
        "no rows": lambda: Moments.of(X[:0]) if rank else Moments(),
        "nothing": Moments,
        "empty dict": dict,
        "dict widths": lambda: {"a": Moments.of(X), "b": Moments.of(X[:, : 5 + rank])},
        "kinds": lambda: Moments.of(X) if rank else {},
    }
    results = {}
    for name, make in cases.items():
        own = make()
        before = pickle.dumps(own)
        try:
            with torch.inference_mode(name == "weighted"):
                results[name] = eigenspan.distributed.all_reduce(own)
        except ValueError as error:
            results[name] = error
        assert pickle.dumps(own) == before
    layers = {
        "all": Moments.of(X[rank_rows]),
        ("rank", rank): Moments.of(torch.from_numpy(X[:, : 2 + rank])),
        0: Moments(),
        "forgetting": Moments.of(X[rank_rows, :3]) * 0.5**rank,
    }
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
        results["dict"] = eigenspan.distributed.all_reduce(
            dict([*layers.items()][:: rank - 1 or 1])
        )
    results["collective count"] = collective.call_count
    if rank != 1:
        own = Moments() if rank == 0 else Moments.of(torch.from_numpy(X))
        results["pair"] = eigenspan.distributed.all_reduce(own, pair)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case, the ranks' results."""
    pytest.importorskip("pandas")
    ranks = run_ranks(reduce_all_cases, RANKS, tmp_path_factory.mktemp("ranks"), ["pandas"])
    return {name: [rank[name] for rank in ranks if name in rank] for name in ranks[0]}


@pytest.mark.parametrize(
    ("case", "weights"), [("uneven", None), ("weighted", WEIGHTS), ("pair", None)]
)
def test_every_rank_gets_the_same_exact_moments(results, case, weights):
    first, Y = results[case][0], compute_reference_matrix(X, weights)
    assert len(results[case]) == (2 if case == "pair" else RANKS)
    np.testing.assert_allclose(first.covariance(), Y.T @ Y, atol=1e-14)
    np.testing.assert_allclose(first.mean, np.average(X, 0, weights), rtol=1e-14)
    for moments in results[case]:
        assert isinstance(moments.mean, np.ndarray if case == "uneven" else torch.Tensor)
        np.testing.assert_array_equal(moments.covariance().T, first.covariance())
        np.testing.assert_array_equal(moments.mean, first.mean)
        assert_exact(PCA(5).fit(moments), X, weights)


def test_a_dict_is_merged_by_key_in_four_collectives(results):
    assert results["collective count"] == [4] * RANKS and results["empty dict"] == [{}] * RANKS
    for merged in results["dict"]:
        assert list(merged) == list(results["dict"][0]) and len(merged) == 3 + RANKS
        assert merged[0].count == 0
        assert_exact(PCA(5).fit(merged["all"]), X)
        weights = np.repeat([1, 0.5, 0.25], [40, 259, 1])
        assert_exact(PCA().fit(merged["forgetting"]), X[:, :3], weights)
        for rank in range(RANKS):
            assert isinstance(merged["rank", rank].mean, torch.Tensor)
            assert_exact(PCA().fit(merged["rank", rank]), X[:, : 2 + rank])


def test_merged_moments_take_more_rows(results):
    more = np.r_[X, X[:50]]
    assert_exact(PCA(5).fit(results["uneven"][2]).partial_fit(X[:50]), more)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("widths", "rank 1 has 6, and rank 2 has 7"),
        ("names", "rank 2 has ['b', 'a']"),
        ("dict widths", "columns in moments['b']: rank 0 has 5"),
        ("kinds", "Some ranks passed a dict"),
    ],
)
def test_every_rank_raises_if_the_columns_differ(results, case, message):
    for error in results[case]:
        assert isinstance(error, ValueError) and message in str(error)


def test_names_and_precision_reach_every_rank(results):
    for moments in results["one named"]:
        assert "".join(PCA(1).fit(moments).feature_names_in_) == "abcdefg"
    local = Moments.of(X) + Moments.from_covariance(np.eye(7, dtype=np.float32), 9) + Moments.of(X)
    expected = local._get_snapshot().moments.noise_sums
    for moments in results["rounded"]:
        actual = moments._get_snapshot().moments
        assert (actual.input_dtype, actual.n_rows) == ("float64", 609)
        np.testing.assert_allclose(actual.noise_sums, expected, rtol=1e-12)


def test_no_rank_has_rows(results):
    assert set(map(repr, results["no rows"])) == {"Moments(count=0, columns=7)"}
    assert set(map(repr, results["nothing"])) == {"Moments(count=0, columns=None)"}


def test_misuse():
    with pytest.raises(RuntimeError, match="init_process_group"):
        eigenspan.distributed.all_reduce(Moments())
    with pytest.raises(TypeError, match="takes Moments or a dict of them, got PCA"):
        eigenspan.distributed.all_reduce({"layer": PCA()})
    with pytest.raises(TypeError, match=r"got ReLU\. For layers, use their names"):
        eigenspan.distributed.all_reduce({torch.nn.ReLU(): Moments()})


@pytest.mark.gpu
@pytest.mark.skipif(
    not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a GPU and NCCL"
)
def test_nccl_with_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for rows in (torch.from_numpy(X).cuda(), X):
            own = Moments.of(rows)
            merged = eigenspan.distributed.all_reduce(own)
            assert merged.mean.device == rows.device
            np.testing.assert_allclose(to_numpy(merged.covariance()), to_numpy(own.covariance()))
            assert_exact(PCA(5).fit(merged), X)
        assert eigenspan.distributed.all_reduce(Moments()).count == 0
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_the_torchrun_example(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script, output = ROOT / "examples" / "torchrun_pca.py", tmp_path / "pca.safetensors"
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, output]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, timeout=180)

    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        hidden = torch.nn.functional.gelu(torch.nn.Linear(16, 64)(torch.randn(1001, 32, 16)))
    pca, expected = eigenspan.load(output), PCA(16).fit(hidden.reshape(-1, 64))
    assert pca.n_samples_ == 1001 * 32
    np.testing.assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-4)
