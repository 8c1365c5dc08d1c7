"""`eigenspan.nn.PCA`."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest

import eigenspan

from ..libraries import to_numpy
from ..reference import (
    assert_exact,
    generate_gaussian,
    generate_power_law,
    generate_with_deviations,
)

torch = pytest.importorskip("torch")
nn = eigenspan.nn

pytestmark = pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda")

OPTIONS = [
    {"n_components": 3},
    {"n_components": 0.9, "whiten": True, "whiten_eps": 0.01, "whiten_power": 0.5},
    {"n_components": 2, "whiten": "zca", "standardize": True},
    {"n_components": None, "whiten": "zca"},
    {"n_components": 4, "center": False},
]


@pytest.fixture
def x(backend):
    return backend.array((generate_power_law(300, 8) + 100).astype(np.float32))


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), rtol=tolerance, atol=tolerance)


def compute_exact_scores(x, k):
    X = to_numpy(x).astype(np.float64)
    return eigenspan.PCA(k).fit_transform(X)


def save_and_load(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_agrees_with_the_estimator(backend, options, dtype):
    rows = backend.array((20 * generate_power_law(300, 8)).astype(dtype))
    estimator = eigenspan.PCA(**options).fit(rows)
    module = nn.PCA(**options).fit(rows.reshape(3, 10, 10, 8))
    scores, expected = module(rows.reshape(30, 10, 8)), estimator.transform(rows)
    assert (scores.shape, scores.dtype) == ((30, 10, expected.shape[1]), expected.dtype)
    tolerance = 2e-5 if dtype == np.float32 else 1e-10
    close(scores.flatten(0, 1), expected, tolerance)
    close(module(rows[0]), expected[0], tolerance)
    close(module.inverse(scores).flatten(0, 1), estimator.inverse_transform(expected), tolerance)
    for name in (
        "components_",
        "explained_variance_",
        "explained_variance_ratio_",
        "mean_",
        "scale_",
    ):
        assert torch.equal(getattr(module, name), getattr(estimator, name))
    assert (module.n_components_, module.rank_) == (estimator.n_components_, estimator.rank_)


def test_batches_and_masks_equal_one_fit_and_keep_no_graph(x):
    mask = torch.arange(300, device=x.device).reshape(30, 10) % 7 > 0
    tokens = x.reshape(30, 10, 8).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    streamed = nn.PCA(3)
    for batch, keep in zip((tokens * 1).split(1), mask.split(1), strict=True):
        streamed.partial_fit(batch, sample_weight=keep)
    moments = eigenspan.Moments.of(tokens, mask)
    for module in (streamed, nn.PCA(3).fit(tokens * 1, sample_weight=mask), nn.PCA(3).fit(moments)):
        assert_exact(module.to_estimator(), x[mask.flatten()])
        assert not module(x).requires_grad
        assert not list(module.parameters())


def test_partial_fit_solves_once_per_use(x, monkeypatch):
    solves, solve = [], eigenspan._fit.fit_moments
    monkeypatch.setattr(eigenspan._fit, "fit_moments", lambda *a: solves.append(1) or solve(*a))
    module = nn.PCA(3).partial_fit(x[:1]).partial_fit(x[1:100])
    torch.nn.Sequential(module).zero_grad()
    assert not solves
    close(module(x[:100]), compute_exact_scores(x[:100], 3))
    module.inverse(module(x))
    assert len(solves) == 1
    close(module.partial_fit(x[100:])(x), compute_exact_scores(x, 3))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_forward_and_inverse_pass_gradcheck(x, options):
    module = nn.PCA(**options).fit(x)
    rows = x[:2].double().requires_grad_()
    assert torch.autograd.gradcheck(module, rows)
    assert torch.autograd.gradcheck(module.inverse, module(rows).detach().requires_grad_())


@pytest.mark.parametrize(("offset", "dtype"), [(1e5, np.float32), (1.7e9, np.float64)])
def test_forward_knows_the_mean_to_better_than_the_dtype(backend, offset, dtype):
    rows = backend.array((generate_gaussian(1000, 3) * [3, 2, 1] + offset).astype(dtype))
    module, near_zero = nn.PCA(3).fit(rows), (rows - offset).double()
    expected = (near_zero - near_zero.mean(dim=0)) @ module.components_.double().T
    close(module(rows), expected, 20 * np.finfo(dtype).eps)


def test_trailing_components_beside_dominant_ones_are_whitened_accurately(backend):
    rows = backend.array(generate_with_deviations(2000, 3, [1e4, 1, 0.1]).astype(np.float32))
    scores = nn.PCA(whiten=True).fit(rows)(rows)
    assert scores.dtype == torch.float32
    close(torch.cov(scores.double().T), np.eye(3))


def test_input_larger_than_a_block(x, monkeypatch):
    monkeypatch.setattr(nn.affine, "get_block_elements", lambda x: 64)
    module = nn.PCA(3).fit(x)
    close(module(x.expand(5, 300, 8)), module(x).expand(5, 300, 3))
    assert module(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_changes_the_output_dtype_and_not_the_fit(x, dtype):
    module = nn.PCA(3).fit(x)
    before, rounded = module(x), x.to(dtype)
    assert module(rounded).dtype == torch.promote_types(dtype, torch.float32)
    network = torch.nn.Sequential(module, torch.nn.Linear(3, 1, device=x.device)).to(dtype)
    assert network(rounded).dtype == module.inverse(module(rounded)).dtype == dtype
    close(module(rounded), module(rounded.double()), torch.finfo(dtype).eps)
    assert torch.equal(module(x), before)
    assert torch.equal(network.float()[0](x), before)


def test_half_with_a_mean_beyond_its_range(backend):
    rows = backend.array((generate_gaussian(1000, 3) * [3, 2, 1] + 1e5).astype(np.float32))
    module = nn.PCA(3).fit(rows).half()
    close(module(rows), compute_exact_scores(rows, 3))
    close(module.inverse(module(rows).half()), rows, 2e-7)
    with pytest.raises(ValueError, match=r"outside the range of torch\.float16"):
        module.to_linear()


def test_moves_between_devices(x):
    module = nn.PCA(3).partial_fit(x[:100].cpu()).to(x.device).partial_fit(x[100:])
    assert module.components_.device == x.device
    close(module(x), compute_exact_scores(x, 3))
    close(module(x.cpu()), compute_exact_scores(x, 3))
    assert module.cpu().components_.is_cpu
    close(module(x.cpu()), compute_exact_scores(x, 3))
    assert module.to("meta")(x.to("meta")).shape == (300, 3)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_state_dict_loads_into_a_fresh_module(x, options):
    network = torch.nn.Sequential(nn.PCA(**options).fit(x))
    fresh = torch.nn.Sequential(nn.PCA()).to(x.device)
    state = save_and_load(network.state_dict(), weights_only=True, map_location=x.device)
    fresh.load_state_dict(state)
    close(fresh(x), network(x), 1e-6)
    assert repr(fresh) == repr(network)


def test_state_dict_of_a_stream_continues_from_a_safetensors_checkpoint(x):
    from safetensors.torch import load, save

    fresh = nn.PCA()
    fresh.load_state_dict(load(save(nn.PCA(3).partial_fit(x[:1]).state_dict())))
    assert_exact(fresh.partial_fit(x[1:]).to_estimator(), x)


def test_state_dict_that_is_unfitted_or_damaged(x):
    module = nn.PCA(3).fit(x)
    before = module(x)
    state = nn.PCA(2).fit(x).state_dict()
    with pytest.raises(ValueError, match="damaged"):
        module.load_state_dict(state | {"components": state["components"][:, :-1]})
    with pytest.raises(RuntimeError, match=r"was cast to torch\.bfloat16"):
        module.load_state_dict({key: value.bfloat16() for key, value in state.items()})
    assert torch.equal(module(x), before)
    module.load_state_dict(nn.PCA(3).state_dict())
    with pytest.raises(RuntimeError, match="not fitted"):
        module(x)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda module: save_and_load(module, weights_only=False),
        lambda module: nn.PCA.from_estimator(module.to_estimator()),
    ],
    ids=["deepcopy", "torch.save", "estimator"],
)
def test_a_copy_is_independent(x, duplicate):
    module = nn.PCA(3).partial_fit(x[:100])
    assert_exact(duplicate(module).partial_fit(x[100:]).to_estimator(), x)
    assert_exact(module.to_estimator(), x[:100])
    assert torch.equal(duplicate(module.eval())(x), module(x))


def test_files_are_the_estimators(x, tmp_path):
    module, path = nn.PCA(3, whiten=True).fit(x), tmp_path / "pca.safetensors"
    module.save(path)
    estimator = eigenspan.load(path)
    close(estimator.transform(x), module(x))
    estimator.truncate(2).save(path)
    close(nn.PCA.load(path)(x), module(x)[:, :2])


def test_a_model_from_components_survives_a_state_dict(x):
    fitted, fresh = eigenspan.PCA(3).fit(x), nn.PCA().to(x.device)
    estimator = eigenspan.PCA.from_components(-fitted.components_.flip(0), fitted.mean_)
    fresh.load_state_dict(nn.PCA.from_estimator(estimator).state_dict())
    close(fresh(x), estimator.transform(x))
    close(fresh.components_, estimator.components_)


@pytest.mark.parametrize(
    "options", [{"feature_weight": np.arange(1, 9)}, {"missing": "mean"}, {"missing_values": -1}]
)
def test_fits_with_options_of_the_estimator_alone_are_rejected(x, options, tmp_path):
    estimator = eigenspan.PCA(3, **options).fit(x)
    estimator.save(path := tmp_path / "pca.safetensors")
    for convert, argument in ((nn.PCA.from_estimator, estimator), (nn.PCA.load, path)):
        with pytest.raises(ValueError, match="does not support a fit with feature_weight, missing"):
            convert(argument)


def test_a_fit_in_inference_mode_can_be_trained_through(x):
    with torch.inference_mode():
        module = nn.PCA(3).partial_fit(x[:100] * 1)
        module(x)
    rows = x.clone().requires_grad_()
    module.inverse(module(rows)).sum().backward()
    close(rows.grad[0], (module.components_.T @ module.components_).sum(0))
    assert_exact(module.partial_fit(x[100:]).to_estimator(), x)


def test_whitening_can_change_after_the_fit(x):
    module = nn.PCA(3).fit(x)
    module.whiten = True
    close(module(x).var(dim=0), np.ones(3))


def test_attributes_and_linear_are_copies(x):
    module = nn.PCA(3).fit(x.double())
    module.components_.zero_()
    module.to_linear().weight.detach().zero_()
    assert_exact(module.to_estimator(), x.double())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_to_linear(x, options):
    rows = x - 100
    module = nn.PCA(**options).fit(rows)
    layer = module.to_linear()
    assert type(layer) is torch.nn.Linear and layer.weight.requires_grad
    close(layer(rows), module(rows))
    close(module.double().to_linear()(rows.double()), module(rows.double()), 1e-12)


class RoundTrip(torch.nn.Module):
    def __init__(self, pca):
        super().__init__()
        self.pca = pca

    def forward(self, x):
        scores = self.pca(x)
        return scores, self.pca.inverse(scores)


@pytest.fixture
def compiled():
    """Traces the forward and the backward graph, but generates no code, which takes long."""
    torch.compiler.reset()
    return lambda module, **options: torch.compile(module, backend="aot_eager", **options)


def test_compiles_to_one_graph_that_follows_a_refit(x, compiled):
    network = RoundTrip(nn.PCA(3).fit(x[:100]))
    fast, rows = compiled(network, fullgraph=True), x.clone().requires_grad_()
    torch.testing.assert_close(fast(rows), network(rows))
    torch.testing.assert_close(fast(x.int()), network(x.int()))
    network.pca.fit(x)
    with torch.autocast(x.device.type):
        close(fast(rows)[0], compute_exact_scores(x, 3))
    close(torch.autograd.grad(fast(rows)[0].sum(), rows)[0][0], network.pca.components_.sum(0))


def test_tracing_an_unsolved_stream(x, compiled):
    module = nn.PCA(3).partial_fit(x[:100])
    with pytest.raises(Exception, match=r"call eval\(\)"):
        compiled(module, fullgraph=True)(x)
    close(compiled(module)(x[:100]), compute_exact_scores(x[:100], 3))
    close(
        torch.export.export(module.partial_fit(x[100:]), (x,)).module()(x),
        compute_exact_scores(x, 3),
    )


def test_partial_fit_in_a_compiled_function_does_not_recompile_it(x, compiled):
    module = nn.PCA(3, in_features=8)
    step = compiled(lambda batch: module.partial_fit(batch)(batch + 0))
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        scores = [step(batch) for batch in x.split(50)]
    close(scores[-1], compute_exact_scores(x, 3)[-50:])


@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_any_number_of_rows(x, strict):
    network = RoundTrip(nn.PCA(3, whiten="zca").partial_fit(x)).eval()
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(network, (x[:5],), dynamic_shapes=shapes, strict=strict)
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    buffer.seek(0)
    torch.testing.assert_close(torch.export.load(buffer).module()(x), network(x))


def test_errors_say_what_to_do_and_change_nothing(x):
    with pytest.raises(ValueError, match="whiten must be"):
        nn.PCA(whiten="yes")
    with pytest.raises(ValueError, match="at least 2 rows"):
        nn.PCA(1).partial_fit(x[:1]).eval()(x)
    with pytest.raises(TypeError, match=r"Expected an eigenspan\.PCA"):
        nn.PCA.from_estimator(torch.nn.Identity())
    module = nn.PCA(3).partial_fit(x)
    before, bad = module(x), x.clone()
    bad[7, 2] = torch.nan
    for call, argument, error, message in [
        (module.fit, bad, ValueError, "NaN at row 7, column 2"),
        (module.partial_fit, bad, ValueError, "NaN at row 7, column 2"),
        (module, x[:, :1], ValueError, r"shape \(300, 1\), but expects \(\.\.\., 8\)"),
        (module.inverse, x, ValueError, r"expects \(\.\.\., 3\)"),
        (module, to_numpy(x), TypeError, "Expected a tensor, got ndarray"),
        (module, x.to_sparse(), ValueError, "dense tensor"),
        (module, x * 1j, ValueError, "Complex"),
    ]:
        with pytest.raises(error, match=message):
            call(argument)
    assert torch.equal(module(x), before)
    assert module(bad).isnan().any(dim=1).nonzero().tolist() == [[7]]


def test_scikit_learn_is_loaded_only_for_the_estimator():
    code = (
        "import sys, torch, eigenspan.nn as nn; x = torch.randn(9, 3); m = nn.PCA(2).fit(x); "
        "m(x); m.load_state_dict(m.state_dict()); nn.pca(x, 2); print('sklearn' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
