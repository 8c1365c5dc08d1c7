"""The modules under DDP, FSDP and distributed checkpoints, in one launch of two processes."""

import copy
import sys
import traceback
import warnings

import pytest

import eigenspan

from ..ranks import run_ranks
from ..reference import assert_exact, generate_power_law

torch = pytest.importorskip("torch")
dist, nn, assert_close = torch.distributed, eigenspan.nn, torch.testing.assert_close
if not (dist.is_available() and sys.platform == "linux"):
    pytest.skip("needs torch.distributed on Linux", allow_module_level=True)

X = torch.from_numpy(generate_power_law(40, 8)).float() + 30


def create_network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        nn.PCA(4, in_features=8, whiten=True), torch.nn.Linear(4, 4), nn.Whitening(4)
    )


def check_ddp_broadcasts_the_fit(rank, directory):
    network = create_network()
    if rank == 0:
        network[0].fit(X - 30)
    parallel = torch.nn.parallel.DistributedDataParallel(network)
    assert torch.equal(network[0](X), create_network()[0].fit(X - 30)(X))
    network[0].fit([X[rank::2]])
    for count in (1, 2):  # Each rank continues its own stream, and that of rank 0 is used.
        network[0].partial_fit(X[rank::2])
        parallel(X).square().sum().backward()
        assert_exact(network[0].to_estimator(), X[::2].repeat(count + 1, 1))


def check_distributed_checkpoint(rank, directory):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    network, fresh = (fully_shard(create_network(), mesh=create_mesh()) for _ in range(2))
    network[0].partial_fit(X[:20])
    network(X).sum().backward()
    checkpoint.save(get_model_state_dict(network), checkpoint_id=directory / "checkpoint")
    state = get_model_state_dict(fresh)
    checkpoint.load(state, checkpoint_id=directory / "checkpoint")
    set_model_state_dict(fresh, state)
    assert torch.equal(fresh.eval()(X), network.eval()(X))
    assert_exact(fresh[0].partial_fit(X[20:]).to_estimator(), X)


def create_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def assert_bfloat16_training_keeps_the_fit(wrap):
    network, reference = create_network(), create_network()
    network[0].fit(X), reference[0].fit(X)
    sharded = wrap(network)
    output = sharded(X)
    output.float().square().sum().backward()
    assert torch.equal(output, reference.bfloat16()(X.bfloat16()))
    state = sharded.state_dict()
    for name, expected in reference.named_buffers():
        assert_close(state[name], expected, rtol=0, atol=0)


def check_fully_shard_with_bfloat16(rank, directory):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def wrap(network):
        network[0].bfloat16()
        policy = MixedPrecisionPolicy(torch.bfloat16)
        return fully_shard(network, mesh=create_mesh(), mp_policy=policy)

    assert_bfloat16_training_keeps_the_fit(wrap)


def check_fsdp_with_bfloat16_buffers(rank, directory):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    policy = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    assert_bfloat16_training_keeps_the_fit(
        lambda network: FullyShardedDataParallel(
            network, device_id=torch.device("cpu"), mixed_precision=policy
        )
    )


def check_whitening_covers_all_ranks(rank, directory):
    alone, shared = nn.Whitening(8), copy.deepcopy(nn.Whitening(8, process_group=dist.group.WORLD))
    compiled = torch.compile(shared, backend="eager", fullgraph=True)
    for boundary, layer in ((1, shared), (0, shared), (15, compiled)):
        span = slice(boundary, None) if rank else slice(boundary)
        x, part = X.clone().requires_grad_(), X[span].clone().requires_grad_()
        expected, actual = alone(x), layer(part)
        expected.exp().sum().backward(), actual.exp().sum().backward()
        assert_close((actual, part.grad), (expected[span], x.grad[span]), rtol=1e-4, atol=1e-4)
        assert_close(shared.state_dict(), alone.state_dict())


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def run_checks(rank, directory):
    warnings.simplefilter("ignore", FutureWarning)
    failures = dict.fromkeys(CHECKS)
    for name in CHECKS:
        try:
            globals()[name](rank, directory)
        except Exception:
            failures[name] = traceback.format_exc()
    return failures


@pytest.mark.slow
def test_two_ranks(tmp_path):
    """One test, so that no other pytest worker launches the processes again."""
    ranks = run_ranks(run_checks, 2, tmp_path, ["torch.distributed.checkpoint.state_dict"])
    assert ranks == [dict.fromkeys(CHECKS)] * 2, "\n".join(
        failure for failures in ranks for failure in failures.values() if failure
    )
