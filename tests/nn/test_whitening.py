"""`eigenspan.nn.Whitening`."""

import copy
import runpy

import numpy as np
import pytest

import eigenspan

from ..libraries import to_numpy
from ..ranks import ROOT
from ..reference import (
    compute_reference_matrix,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)

torch = pytest.importorskip("torch")
nn, assert_close = eigenspan.nn, torch.testing.assert_close

pytestmark = pytest.mark.backends("torch", "torch-cuda")

CASES = {
    "offset": generate_power_law(60, 5) + 1e4,
    "graded": generate_with_deviations(60, 3, [100, 1, 0.01]),
    "fewer rows than features": 30 * generate_power_law(6, 20),
    "tied": 3 * np.linalg.qr(compute_reference_matrix(generate_gaussian(12, 4)))[0],
    "dead units": np.c_[generate_gaussian(9, 2), np.zeros((9, 2))],
}


def whiten(X, mean, covariance, eps=1e-5):
    values, vectors = np.linalg.eigh(covariance)
    return (X - mean) @ (vectors / np.sqrt(values + eps)) @ vectors.T


def compute_gradient(layer, x):
    x = x.detach().requires_grad_()
    weights = torch.from_numpy(generate_gaussian(*x.shape)[::-1].copy()).to(x)
    return torch.autograd.grad((layer(x).relu_() * weights).sum(), x)[0]


@pytest.fixture
def x(backend):
    return backend.array(generate_power_law(60, 5).astype(np.float32) + 3)


@pytest.mark.parametrize("name", CASES)
def test_training_output_and_gradient(backend, name):
    x = backend.array(CASES[name].astype(np.float32))
    X, layer = to_numpy(x).astype(float), nn.Whitening(x.shape[1]).to(x.device)
    expected = whiten(X, X.mean(axis=0), np.cov(X.T, bias=True))
    actual = layer(x.reshape(3, -1, x.shape[1]))
    assert actual.dtype == x.dtype
    np.testing.assert_allclose(to_numpy(actual).reshape(X.shape), expected, atol=1e-6)
    exact = compute_gradient(layer, x.double())
    assert (compute_gradient(layer, x) - exact).abs().max() < 1e-5 * exact.abs().max()


@pytest.mark.parametrize("name", ["offset", "tied", "dead units"])
def test_gradcheck(backend, name):
    x = backend.array(CASES[name][:12]).requires_grad_()
    assert torch.autograd.gradcheck(nn.Whitening(x.shape[1], eps=1e-3).to(x.device), x)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_are_those_of_batch_norm(x, momentum):
    layer = nn.Whitening(5, momentum=momentum).to(x.device)
    batch_norm = torch.nn.BatchNorm1d(5, momentum=momentum).to(x.device).double()
    assert torch.equal(layer.eval()(x), x)
    for batch in x.split(25):
        layer.train()(batch), batch_norm(batch.double())
        statistics = to_numpy(layer.running_mean), to_numpy(layer.running_covariance)
        expected = whiten(to_numpy(x), *statistics)
        np.testing.assert_allclose(to_numpy(layer.eval()(x)), expected, atol=1e-5)
    assert_close(layer.running_mean, batch_norm.running_mean)
    assert_close(layer.running_covariance.diagonal(), batch_norm.running_var)
    assert layer.num_batches_tracked == 3
    assert_close(layer.to_linear()(x), layer(x))
    assert_close(layer(x[0]), layer(x)[0])
    layer.reset_running_stats()
    assert torch.equal(layer(x), x)


def test_eval_follows_copied_buffers_and_is_differentiable(x):
    layer = nn.Whitening(5).to(x.device)
    with torch.inference_mode():
        follower = copy.deepcopy(layer).eval()
        follower(x)
    assert compute_gradient(follower, x).any()
    layer(x)
    for old, new in zip(follower.buffers(), layer.buffers(), strict=True):
        old.data.copy_(new)
    assert torch.equal(follower(x), layer.eval()(x))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_scaler_skips_a_step_that_is_not_finite(x, value):
    network = torch.nn.Sequential(torch.nn.Linear(5, 4), nn.Whitening(4)).to(x.device)
    optimizer, scaler = torch.optim.SGD(network.parameters()), torch.amp.GradScaler(x.device.type)
    before, x[3, 2] = copy.deepcopy(network.state_dict()), value
    output = network(x)
    scaler.scale(output.square().mean()).backward()
    scaler.step(optimizer)
    assert output.isnan().all()
    assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_autocast_and_casts_round_only_the_result(x):
    layer = nn.Whitening(5).to(x.device)
    cast, rounded = copy.deepcopy(layer).bfloat16(), x.bfloat16()
    expected, gradient = layer(rounded.float()), compute_gradient(copy.deepcopy(layer), x)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(cast(rounded), expected.bfloat16())
        assert_close(cast.state_dict(), layer.state_dict(), rtol=0, atol=0)
        assert torch.equal(compute_gradient(layer, x), gradient)


def test_a_step_reads_no_values():
    """Meta tensors have none."""
    layer, x = nn.Whitening(5, momentum=None).to("meta"), torch.empty(9, 5, device="meta")
    assert compute_gradient(layer, x).shape == (9, 5)


def test_compiles_to_one_graph(x):
    torch.compiler.reset()
    layer = nn.Whitening(5).to(x.device)
    duplicate = copy.deepcopy(layer)
    compiled = torch.compile(duplicate, backend="aot_eager", fullgraph=True)
    with torch.autocast(x.device.type):
        assert_close(compute_gradient(compiled, x), compute_gradient(layer, x))
    assert_close(duplicate.state_dict(), layer.state_dict())
    assert_close(compiled.eval()(x), layer.eval()(x))


def test_bad_input_and_options(x):
    for options in ({"num_features": 0}, {"momentum": 2}, {"eps": -1}, {"eps": "1"}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            nn.Whitening(**{"num_features": 5} | options)
    layer = nn.Whitening(5).to(x.device)
    for bad, message in (
        (x.T, r"\(\.\.\., 5\)"),
        (x.int(), "floating"),
        (x[:1], "at least 2 rows"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(bad)
    assert layer.num_batches_tracked == 0
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)


def test_the_digits_example():
    example = runpy.run_path(str(ROOT / "examples" / "train_whitening.py"))
    with torch.random.fork_rng([]):
        whitened, plain = (
            example["train_network"](layer, epoch_count=2)[-1]
            for layer in (nn.Whitening, torch.nn.Identity)
        )
    assert whitened > 0.8 > plain
