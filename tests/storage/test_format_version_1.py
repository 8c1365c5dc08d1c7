"""Files that commit 1791480 wrote. Every release must open them, so they are never regenerated."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eigenspan import PCA, Moments, load

from ..reference import assert_exact

DIRECTORY = Path(__file__).parent / "data" / "version-1"
X = np.array([[1, 2, 4], [2, 1, 8], [4, 5, 1], [7, 3, 2], [3, 9, 5], [6, 6, 9]], float)
X[:, 1] += 1000
WEIGHTS = [1, 2, 1, 1, 0.5, 1]
NAMES = ["width", "höhe", "depth"]


def load_fixture(name):
    return load(DIRECTORY / f"{name}.safetensors")


def assert_same_model(actual, expected, data, atol=1e-10):
    assert actual.get_params() == expected.get_params()
    assert actual.components_.dtype == expected.components_.dtype
    for name in ("explained_variance_ratio_", "mean_", "scale_", "noise_variance_", "n_samples_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=atol, err_msg=name)
    assert_allclose(actual.transform(data), expected.transform(data), atol=atol)


def test_moments():
    moments = load_fixture("moments")
    assert moments.count == 6
    assert_allclose(moments.mean, X.mean(axis=0), rtol=1e-14)
    moments.update(X[:2])
    assert_allclose(moments.covariance(), np.cov(np.r_[X, X[:2]].T), rtol=1e-12)


def test_empty_moments():
    moments = load_fixture("empty-moments")
    assert isinstance(moments, Moments) and moments.count == 0
    moments.update(X)
    assert_allclose(moments.covariance(), np.cov(X.T), rtol=1e-12)


def test_moments_of_a_singular_float32_covariance():
    assert PCA().fit(load_fixture("float32-covariance")).rank_ == 2


def test_unsolved_stream():
    pca = load_fixture("unsolved-stream")
    assert pca.n_samples_seen_ == 4
    assert_same_model(pca.partial_fit(X[4:]), PCA(0.7).fit(X), X)


def test_model_without_moments():
    pca = load_fixture("model")
    assert_same_model(pca, PCA(2).fit(X), X)
    with pytest.raises(ValueError, match="cannot continue"):
        pca.partial_fit(X)


def test_float32_zca_without_centering():
    data = X.astype(np.float32)
    expected = PCA(whiten="zca", center=False).fit(data)
    assert_same_model(load_fixture("float32-zca"), expected, data, atol=1e-5)


def test_named_columns():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=NAMES)
    pca = load_fixture("named-columns")
    assert list(pca.feature_names_in_) == NAMES
    assert_same_model(pca, PCA(standardize=True).fit(frame), frame)
    with pytest.raises(ValueError, match="order"):
        pca.transform(frame[NAMES[::-1]])


def test_solved_weighted_stream():
    pca = load_fixture("weighted-stream")
    expected = PCA(2, whiten=True, whiten_eps=0.01, standardize=True).fit(X, sample_weight=WEIGHTS)
    assert list(pca.feature_names_in_) == NAMES
    assert_same_model(pca, expected, X)
    assert_exact(pca.partial_fit(X[:2]), np.r_[X, X[:2]], [*WEIGHTS, 1, 1])


def test_module_state_dict():
    """A fitted module, one with an open stream, and an unfitted one."""
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    from eigenspan import nn

    data = torch.from_numpy(X).float()
    modules = torch.nn.ModuleList([nn.PCA(), nn.PCA(), nn.PCA()])
    modules.load_state_dict(load_file(DIRECTORY / "state-dict.safetensors"))
    assert (modules[0].n_components, modules[0].whiten, modules[0].standardize) == (2, True, True)
    expected = nn.PCA(2, whiten=True, standardize=True).fit(data)
    torch.testing.assert_close(modules[0](data), expected(data))
    torch.testing.assert_close(modules[1].partial_fit(data[4:])(data), nn.PCA(2).fit(data)(data))
    with pytest.raises(RuntimeError, match="not fitted"):
        modules[2](data)

    sized = torch.nn.ModuleList([nn.PCA(2, in_features=3) for _ in range(3)])
    sized.load_state_dict(load_file(DIRECTORY / "state-dict.safetensors"), strict=True)
    torch.testing.assert_close(sized[0](data), expected(data))
    torch.testing.assert_close(sized[1].partial_fit(data[4:])(data), modules[1](data))
