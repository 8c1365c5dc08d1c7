"""`eigenspan.nn.pca`."""

import numpy as np
import pytest

import eigenspan

from ..libraries import to_numpy
from ..reference import (
    compute_reference_matrix,
    generate_gaussian,
    generate_power_law,
    generate_rotation,
    generate_with_deviations,
)

torch = pytest.importorskip("torch")
nn = eigenspan.nn

pytestmark = pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda")

B = generate_gaussian(1000, 3) * [3, 2, 1]
LAYER_NORM = (lambda G: (G - G.mean(1, keepdims=True)) / G.std(1, keepdims=True))(
    generate_gaussian(200, 6)
)

# The data, its dtype, and how many directions are real.
CASES = {
    "tall": (generate_power_law(100, 7), "float32", 7),
    "wide": (generate_power_law(6, 30), "float64", 5),
    "partial eigensolver": (generate_power_law(45, 60), "float32", 44),
    "partial eigensolver, constant": (np.full((50, 45), 0.1), "float64", 0),
    "offset": (B + 1e4, "float32", 3),
    "timestamps": (B + np.array([1.7e9, 0, 0]), "float64", 3),
    "rotated scales": (generate_with_deviations(2000, 3, [1e4, 1, 0.1]), "float32", 3),
    "graded": (generate_with_deviations(500, 3, [1e6, 1, 1e-2]), "float64", 3),
    "graded and wide": (generate_with_deviations(5, 40, [1e6, 1, 1e-2]), "float64", 3),
    "huge": (B * 1e18, "float32", 3),
    "tiny": (B * 1e-18, "float32", 3),
    "beyond float32": (B * 1e100, "float64", 3),
    "float16": (generate_gaussian(200, 4) * 100, "float16", 4),
    "bfloat16": (generate_power_law(200, 6), "bfloat16", 6),
    "int8": (np.abs(B).round() % 3, "int8", 3),
    "rank 3 of 6": (generate_with_deviations(100, 6, [3, 2, 1]), "float32", 3),
    "rank 2 at an offset": (generate_with_deviations(100, 4, [3, 2]) + 1e4, "float32", 2),
    "layer norm": (LAYER_NORM, "float32", 5),
    "constant": (np.full((20, 3), 0.1), "float64", 0),
}


def compute_loss(result):
    """Depends on all four results, and on every component differently."""
    generator = torch.Generator().manual_seed(0)
    return sum(
        (part * torch.randn(part.shape, generator=generator).to(part)).sum() for part in result
    )


def compute_gradient(x, k, loss=compute_loss):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(nn.pca(x, k)), x)[0]


@pytest.mark.parametrize("name", CASES)
def test_meets_the_contract(backend, name):
    X, dtype, rank = CASES[name]
    x = backend.array(X).to(getattr(torch, dtype))
    spectrum = np.linalg.svd(compute_reference_matrix(x), compute_uv=False) ** 2
    spectrum[rank:] = 0
    wide = dtype in ("float64", "int8")
    for k in (2, None):
        result, estimator = nn.pca(x, k), eigenspan.PCA(k).fit(x)
        assert {part.dtype for part in result} == {torch.float64 if wide else torch.float32}
        scores, components, variances, mean = (to_numpy(part).astype(float) for part in result)
        np.testing.assert_allclose(variances, spectrum[:k], rtol=1e-8 if wide else 1e-4)
        np.testing.assert_allclose(components, to_numpy(estimator.components_), atol=1e-5)
        np.testing.assert_allclose(mean, to_numpy(estimator.mean_), rtol=1e-6)
        real = variances > 0
        expected = to_numpy(estimator.transform(x))
        assert np.all(np.abs(scores - expected)[:, real] <= 1e-4 * np.sqrt(variances[real]))


def test_each_matrix_of_a_batch_is_independent(backend, monkeypatch):
    monkeypatch.setattr(nn.functional, "get_block_elements", lambda x: 4 * 20 * 5)
    X = generate_gaussian(120, 5).reshape(2, 3, 20, 5) * np.logspace(-9, 9, 6).reshape(2, 3, 1, 1)
    X[1, 1, :, 1:] = 0
    x = backend.array(X)

    def loss(result):
        return result.scores.abs().sum() + result.components.sum()

    together, gradients = nn.pca(x, 2), compute_gradient(x, 2, loss)
    assert [part.shape[2:] for part in together] == [(20, 2), (2, 5), (2,), (5,)]
    assert together.variances[1, 1, 1] == 0
    for index in np.ndindex(2, 3):
        alone = (*nn.pca(x[index], 2), compute_gradient(x[index], 2, loss))
        for part, expected in zip((*together, gradients), alone, strict=True):
            assert (part[index] - expected).abs().max() <= 1e-10 * expected.abs().max()
    assert np.array_equal(to_numpy(x), X)


def test_signs_survive_a_near_tie(backend):
    X = compute_reference_matrix(generate_with_deviations(50, 2, [2, 1]), standardize=True).astype(
        np.float32
    )
    components = nn.pca(backend.array(np.stack([X, X[::-1], -X])), 2).components
    assert torch.all(components[:, :, 0] > 0)


@pytest.mark.parametrize(
    ("shape", "k"),
    [((2, 7, 4), 2), ((7, 4), 4), ((2, 4, 7), 2), ((4, 7), 3), ((4, 4), 1), ((5, 1), 1)],
)
def test_gradcheck(backend, shape, k):
    x = backend.array(np.random.default_rng(0).standard_normal(shape) + 3).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: tuple(nn.pca(x, k)), x)


@pytest.mark.parametrize("shape", [(12, 5), (5, 12)])
def test_the_core_gives_the_same_gradient(backend, shape, monkeypatch):
    x = backend.array(generate_power_law(*shape))
    expected = compute_gradient(x, 2)
    monkeypatch.setattr(nn.batched, "_is_verified", lambda stack, smallest, *_: smallest < 0)
    torch.testing.assert_close(compute_gradient(x, 2), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("rows", [10, 3])
def test_gradient_is_right_when_discarded_eigenvalues_tie(backend, rows):
    x = backend.array(np.hstack([B[:rows], np.zeros((rows, 2))])).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: tuple(nn.pca(x, 1)), x)


def test_gradient_of_a_subspace_loss_is_right_when_kept_eigenvalues_tie(backend):
    orthonormal = np.linalg.qr(compute_reference_matrix(generate_gaussian(12, 4)))[0]
    x = backend.array((orthonormal * [3, 3, 1, 1]) @ generate_rotation(4)).requires_grad_()

    def projection(x):
        result = nn.pca(x, 2)
        return result.scores @ result.components

    assert torch.autograd.gradcheck(projection, x)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("int8", "float16")])
def test_gradient_is_finite_with_every_component(backend, name):
    X, dtype, _ = CASES[name]
    x = backend.array(X).to(getattr(torch, dtype))
    actual = compute_gradient(x, None)
    assert actual.dtype == x.dtype and actual.isfinite().all()


def test_gradient_does_not_depend_on_an_offset(backend):
    x = backend.array((B + 1e5).astype(np.float32))
    torch.testing.assert_close(
        compute_gradient(x, 2), compute_gradient(x.double() - 1e5, 2).float()
    )


@pytest.mark.parametrize(
    ("shape", "k"), [((12, 5), 2), ((7, 12), 2), ((7, 12), None), ((50, 60), 3)]
)
def test_a_mask_equals_selecting_the_rows(backend, shape, k):
    """The last matrix has two rows, which may be fewer than k."""
    X = generate_power_law(3 * shape[0], shape[1]).reshape(3, *shape) + 1e6
    mask = np.arange(shape[0]) >= np.array([[0], [3], [shape[0] - 2]])
    X[~mask] = np.nan
    x = backend.array(X)
    result = nn.pca(x, k, mask=backend.array(mask))
    for index, selected in enumerate(torch.from_numpy(mask)):
        scores, components, variances, mean = (part[index] for part in result)
        count = min(len(variances), int(selected.sum()) - 1)
        actual = scores[selected, :count], components[:count], variances[:count], mean
        torch.testing.assert_close(actual, tuple(nn.pca(x[index, selected], count)))
        assert not scores[~selected].any() and not variances[count:].any()
        torch.testing.assert_close(components @ components.T, torch.eye(len(variances)).to(x))


@pytest.mark.parametrize("shape", [(7, 3), (6, 8)])
@pytest.mark.parametrize("is_batched", [True, False])
def test_gradcheck_with_a_mask(backend, shape, is_batched, monkeypatch):
    if not is_batched:
        monkeypatch.setattr(nn.batched, "_is_verified", lambda stack, smallest, *_: smallest < 0)
    X = generate_gaussian(2 * shape[0], shape[1]).reshape(2, *shape)
    mask = np.arange(shape[0]) % [[3], [5]] > 0
    x = backend.array(np.where(mask[..., None], X, np.nan)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: tuple(nn.pca(x, 2, mask=mask)), x, fast_mode=True)
    scores = nn.pca(x, 2, mask=mask).scores
    (actual,) = torch.autograd.grad(scores.abs().sqrt().sum(), x)  # Not finite at a score of 0.
    assert actual.isfinite().all() and not actual[torch.from_numpy(~mask)].any()


def test_a_mask_broadcasts_and_may_hold_integers(backend):
    x, mask = backend.array(generate_gaussian(30, 4).reshape(2, 3, 5, 4)), [0, 1, 1, 1, 1]
    for each in (mask, np.array([mask] * 3, float), torch.tensor([[mask]] * 2)):
        torch.testing.assert_close(nn.pca(x, 2, mask=each)[1:], nn.pca(x[:, :, 1:], 2)[1:])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[1, 1, 1], [0, 1, 0]], r"In x\[1\]: .* 2 rows, but mask selects 1"),
        ([[0, 0, 0], [0, 1, 1]], r"In x\[0\]: .* 2 rows, but mask selects 0"),
        ([1, 0, 1], r"In x\[1\]: .* NaN at row 2, column 0"),
        ([1, 1], r"shape \(2,\), which does not broadcast to x.shape\[:-1\] = \(2, 3\)"),
        ([0, 0, -np.inf], "only booleans, or 0 and 1; got -inf"),
        (["a", "b", "c"], "Expected numbers"),
    ],
)
def test_bad_mask(backend, mask, message):
    X = generate_gaussian(6, 2).reshape(2, 3, 2)
    X[1, 2, 0] = np.nan
    with pytest.raises(ValueError, match=message):
        nn.pca(backend.array(X), 1, mask=mask)


def test_no_matrices_and_no_components(backend):
    assert nn.pca(backend.array(np.zeros((0, 5, 3))), 2).scores.shape == (0, 5, 2)
    x = backend.array(B)
    assert nn.pca(x, 0).components.shape == (0, 3)
    torch.testing.assert_close(
        compute_gradient(x, 0, lambda result: result.mean.sum()), x * 0 + 1e-3
    )


def test_runs_inside_a_compiled_function(backend):
    x = backend.array(B)
    variances = torch.compile(lambda x: nn.pca(2 * x, 2).variances / 4, backend="eager")(x)
    torch.testing.assert_close(variances, nn.pca(x, 2).variances)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
def test_a_bad_value_is_located(backend, value, name, shape):
    X = generate_gaussian(6, 36).reshape(2, 3, *shape)
    X[1, 2, 3, 1] = value
    with pytest.raises(ValueError, match=rf"In x\[1, 2\]: .* {name} at row 3, column 1\. Replace"):
        nn.pca(backend.array(X), 2)
    with pytest.raises(ValueError, match=f"^The input has {name} at row 3, column 1"):
        nn.pca(backend.array(X[1, 2]), 2)


@pytest.mark.parametrize(
    ("X", "k", "message"),
    [
        (B[0], 1, r"shape \(\.\.\., n, d\)"),
        (B[:1], 1, "at least 2 rows"),
        (B[:, :0], 0, "0 feature"),
        (B, 4, "between 0 and min"),
        (B, -1, "not negative"),
        (B, 0.9, "an int or None"),
        (B * 1j, 1, "Complex"),
        ((B * 1e25).astype(np.float32), 1, "outside float32's range"),
    ],
)
def test_bad_input(backend, X, k, message):
    with pytest.raises(ValueError, match=message):
        nn.pca(backend.array(X), k)
