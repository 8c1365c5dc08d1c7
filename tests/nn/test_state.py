"""`nn.PCA` as ordinary module state: fixed shapes, averaging, copying and ONNX."""

import copy

import numpy as np
import pytest

import eigenspan

from ..reference import assert_exact, generate_power_law

torch = pytest.importorskip("torch")
nn, swa_utils, assert_close = eigenspan.nn, torch.optim.swa_utils, torch.testing.assert_close

X = torch.from_numpy(generate_power_law(200, 8)).float()
SHIFTED = X.flip(1) + 1e4


def create_network(**options):
    return torch.nn.Sequential(nn.PCA(3, in_features=8, **options), torch.nn.Linear(3, 2))


def get_shapes(module):
    return [(name, value.shape, value.dtype) for name, value in module.state_dict().items()]


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (3, {"standardize": True}),
        (3, {"whiten": "zca"}),
        (4, {"whiten": "zca"}),
        (None, {"center": False}),
        (0, {}),
    ],
)
def test_in_features_fixes_the_shapes(k, options):
    module = nn.PCA(k, in_features=8, **options)
    shapes, addresses = get_shapes(module), [buffer.data_ptr() for buffer in module.buffers()]
    assert get_shapes(module.partial_fit(X[:1])) == shapes
    assert get_shapes(module.partial_fit(X[1:].half())) == shapes
    assert get_shapes(module.fit(SHIFTED)) == shapes
    assert [buffer.data_ptr() for buffer in module.buffers()] == addresses
    assert torch.equal(module(X), nn.PCA(k, **options).fit(SHIFTED)(X))


def test_column_names_are_kept_unless_in_features_fixes_the_shapes():
    frame = pytest.importorskip("pandas").DataFrame(
        X.numpy(), columns=[c * 200 for c in "äbcdefgh"]
    )
    fresh, sized = nn.PCA(), nn.PCA(3, in_features=8)
    fresh.load_state_dict(nn.PCA(3).partial_fit(frame).state_dict())
    assert list(fresh.to_estimator().feature_names_in_) == list(frame.columns)
    assert get_shapes(sized) == get_shapes(sized.partial_fit(frame))


def test_many_features_reserve_no_square_matrix():
    sizes = [value.numel() for value in nn.PCA(2, in_features=10**5).state_dict().values()]
    assert max(sizes) == 2 * 10**5


def test_in_features_is_checked():
    for k, in_features in ((0.9, 8), ("mle", 8), (9, 8), (1, 0), (1, 2.5)):
        with pytest.raises(ValueError, match="in_features"):
            nn.PCA(k, in_features=in_features)
    module = nn.PCA(in_features=8).fit(X)
    before = module(X)
    with pytest.raises(ValueError, match="7 features, but in_features=8"):
        module.fit(X[:, :7])
    with pytest.raises(ValueError, match="needs at least 8 rows"):
        module.fit(X[:5])
    with pytest.raises(RuntimeError, match=r"size mismatch for components: .* \(3, 8\)"):
        module.load_state_dict(nn.PCA(3).fit(X).state_dict())
    assert torch.equal(module(X), before)


@pytest.mark.parametrize("in_features", [None, 8])
def test_a_refit_between_the_forward_and_backward_passes(in_features):
    module, x = nn.PCA(3, in_features=in_features).fit(X), X.clone().requires_grad_()
    expected, scores = module.components_.sum(0), module(x)
    (scores.sum() + module.fit(SHIFTED)(x).sum()).backward()
    assert_close(x.grad[0], expected + module.components_.sum(0))


def copy_data(target, source):
    """It does not advance the buffers' version counters."""
    for old, new in zip(target.buffers(), source.buffers(), strict=True):
        old.data.copy_(new)


def copy_state(target, source):
    for old, new in zip(target.state_dict().values(), source.state_dict().values(), strict=True):
        old.copy_(new)


def update_averaged_model(target, source):
    averaged = swa_utils.AveragedModel(target)
    averaged.module = target
    averaged.update_parameters(source)


@pytest.mark.parametrize("synchronize", [copy_data, copy_state, update_averaged_model])
def test_a_copy_of_the_buffers_follows_every_fit(synchronize):
    network = create_network(whiten=True)
    follower = copy.deepcopy(network)
    for method, rows in (("partial_fit", X[:50]), ("partial_fit", X[50:]), ("fit", SHIFTED)):
        getattr(network[0], method)(rows)
        synchronize(follower, network)
        assert torch.equal(follower(rows), network(rows))
        assert torch.equal(follower[0].components_, network[0].components_)


def test_without_in_features_a_copy_made_before_the_fit_raises():
    network = torch.nn.Sequential(nn.PCA(3))
    averaged = swa_utils.AveragedModel(network)
    network[0].fit(X)
    with pytest.raises(RuntimeError, match="must match the size"):
        averaged.update_parameters(network)


def test_averaging_one_fit_keeps_it():
    network = create_network()
    network[0].partial_fit(SHIFTED.double())
    average = swa_utils.get_ema_avg_fn(0.999)
    averaged = swa_utils.AveragedModel(network, avg_fn=average, use_buffers=True)
    for _ in range(20):
        averaged.update_parameters(network)
    assert_close(averaged.module[0](SHIFTED.double()), network[0](SHIFTED.double()))
    assert_exact(averaged.module[0].to_estimator(), SHIFTED.double())


def test_an_average_of_two_fits_is_the_average_of_their_maps():
    x = X - X.mean(dim=0)
    first, second = (nn.PCA(3, whiten=True).partial_fit(rows) for rows in (x[:99], x[99:]))
    expected, state = (first(X) + second(X)) / 2, second.state_dict()
    fresh = nn.PCA()
    fresh.load_state_dict(
        {key: (value + state[key]) / 2 for key, value in first.state_dict().items()}
    )
    for module in (fresh, copy.deepcopy(fresh), fresh.to_linear()):
        assert_close(module(X), expected)
    for call in (fresh.to_estimator, lambda: fresh.components_, lambda: fresh.partial_fit(X)):
        with pytest.raises(RuntimeError, match="average of different fits"):
            call()


def test_a_stream_is_saved_only_with_its_own_model():
    module, other = (nn.PCA(3).partial_fit(rows) for rows in (X, 2 * X))
    copy_data(module, other)
    with pytest.raises(ValueError, match="cannot continue"):
        module.to_estimator().partial_fit(X)


def test_transformers_checkpoints(tmp_path):
    """That library assigns each entry itself, in a model that it constructs on the meta device."""
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.network = create_network()
            self.post_init()

    model = Model(transformers.PretrainedConfig())
    model.network[0].partial_fit(SHIFTED[:100])
    model.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path, dtype=torch.bfloat16).network[0]
    for buffer in loaded.buffers():  # As FSDP casts them.
        buffer.data = buffer.bfloat16()
    assert torch.equal(loaded(SHIFTED), model.network[0](SHIFTED))
    assert_exact(loaded.partial_fit(SHIFTED[100:]).to_estimator(), SHIFTED)


def test_a_state_dict_without_the_buffers_leaves_the_fit():
    module = nn.PCA(3).fit(X)
    expected, extra_state = module(X), module.state_dict()["_extra_state"]
    assert "header" in module.load_state_dict({"_extra_state": extra_state}, False).missing_keys
    assert torch.equal(module(X), expected)


def test_a_state_dict_is_a_snapshot_without_in_features():
    module = nn.PCA(3).fit(X)
    expected, state = module(X), module.state_dict()
    module.fit(SHIFTED).load_state_dict(state)
    assert torch.equal(module(X), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_construction_on_the_meta_device(assign):
    source = create_network()
    source[0].partial_fit(X[:100])
    with torch.device("meta"):
        network = create_network()
    if not assign:
        with pytest.raises(RuntimeError, match="not fitted"):
            network.to_empty(device="cpu")(X)
    network.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(network(X), source(X))
    assert_exact(network[0].partial_fit(X[100:]).to_estimator(), X)
    assert network.to("meta")(X.to("meta")).shape == (200, 2)


def test_a_cast_that_cannot_be_undone_raises():
    module = nn.PCA(3).fit(X)
    for buffer, other in zip(module.buffers(), nn.PCA(3).fit(SHIFTED).buffers(), strict=True):
        buffer.data = other.bfloat16()
    with pytest.raises(RuntimeError, match=r"overwritten and cast to torch\.bfloat16"):
        module(X)


def test_functional_transforms_and_shared_memory():
    module, other = nn.PCA(3).fit(X), nn.PCA(3).fit(SHIFTED)
    assert_close(torch.vmap(torch.func.jacrev(module))(X)[0], module.components_)
    buffers = dict(other.named_buffers())
    assert torch.equal(torch.func.functional_call(module, buffers, SHIFTED), other(SHIFTED))
    assert all(buffer.is_shared() for buffer in module.share_memory().buffers())


def test_hints_that_are_out_of_date_cost_only_digits(monkeypatch):
    """On a GPU, a write through `data` is not noticed before the next `eval()`."""
    module, other = nn.PCA(3).fit(X - X.mean(dim=0)), nn.PCA(3).fit(X + 5)
    monkeypatch.setattr(module, "_read_hints", lambda: module._hints)
    copy_data(module, other)
    assert other._hints.needs_shift and not module._hints.needs_shift
    assert_close(module(X), other(X))


def test_a_compiled_graph_follows_copied_buffers():
    module, other = nn.PCA(3).fit(X - X.mean(dim=0)), nn.PCA(3).fit(SHIFTED)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_close(compiled(X), module(X))
    copy_data(module, other)
    assert_close(compiled(SHIFTED), other(SHIFTED))


def test_onnx_at_another_batch_size(tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    network, path = create_network(whiten=True), tmp_path / "network.onnx"
    network[0].partial_fit(SHIFTED)
    shapes = ({0: "batch"},)
    torch.onnx.export(network.eval(), (SHIFTED[:5],), path, dynamic_shapes=shapes, verbose=False)
    session = runtime.InferenceSession(path)
    (actual,) = session.run(None, {session.get_inputs()[0].name: SHIFTED.numpy()})
    np.testing.assert_allclose(actual, network(SHIFTED).detach(), atol=1e-5)
