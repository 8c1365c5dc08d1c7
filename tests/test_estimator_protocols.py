"""The estimator under others' protocols: routing, subclasses, pickles, threads."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import eigenspan
from eigenspan import PCA, Moments

from .libraries import to_numpy
from .reference import assert_exact, generate_gaussian, generate_power_law

X = generate_power_law(300, 6)
TORCH = ("torch", "torch-as-gpu", "torch-cuda")


def test_multiindex_columns_in_a_column_transformer():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]]))
    transformer = ColumnTransformer([("pca", PCA(2), [0, 1, 4])]).set_output(transform="pandas")
    assert_allclose(transformer.fit_transform(frame), PCA(2).fit_transform(X[:, [0, 1, 4]]))
    assert list(transformer.get_feature_names_out()) == ["pca__pca0", "pca__pca1"]


def test_metadata_routing():
    weights = np.arange(300) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        for pca, expected in (
            (PCA(2), None),
            (PCA(2).set_fit_request(sample_weight=True), weights),
        ):
            pipeline = make_pipeline(pca, Ridge().set_fit_request(sample_weight=True))
            assert_exact(pipeline.fit(X, X[:, 0], sample_weight=weights)[0], X, expected)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_skops(method):
    skops = pytest.importorskip("skops.io")
    pca = getattr(PCA(2, whiten=True), method)(X)
    content = skops.dumps(pca)
    assert skops.get_untrusted_types(data=content) == ["eigenspan.estimator.PCA"]
    assert_allclose(
        skops.loads(content, ["eigenspan.estimator.PCA"]).transform(X), pca.transform(X)
    )


def test_a_subclass_with_names_of_its_own():
    class WithLoadings(PCA):
        def fit(self, X, y=None):
            self._options, self._fitted = "mine", True
            return self._fit(X)

        def _fit(self, X):
            super().fit(X)
            self.loadings_ = self.components_ * 2
            return self

    pca = WithLoadings(2).fit(X).fit(X)
    assert_array_equal(pca.loadings_, 2 * pca.components_)
    assert_array_equal(pca.transform(X), PCA(2).fit_transform(X))


@pytest.mark.parametrize("n_rows", [0, 1, 2])
def test_introspection_of_a_stream_with_too_few_rows(n_rows):
    pca, module = PCA(3).partial_fit(X[:n_rows]), eigenspan.nn.PCA(3).partial_fit(X[:n_rows])
    assert "fit" in dir(pca) and "PCA" in pca._repr_html_()
    for model in (pca, module):
        assert not hasattr(model, "components_")
        with pytest.raises(ValueError, match="n_samples"):
            model.explained_variance_  # noqa: B018
    assert not hasattr(Moments(), "mean") and not hasattr(eigenspan.nn.PCA(), "mean_")


@pytest.mark.backends(*TORCH, "cupy", "strict")
def test_editing_an_attribute_cannot_make_it_disagree_with_transform(backend):
    data = backend.array(X)
    pca = PCA(2).fit(data)
    pca.components_[0, ...] *= -1
    pca.mean_[...] = 0
    expected = (X - to_numpy(pca.mean_)) @ to_numpy(pca.components_).T
    assert_allclose(to_numpy(pca.transform(data)), expected, atol=1e-12)
    with pytest.raises(AttributeError, match=r"PCA\.from_components"):
        pca.components_ = pca.components_


@pytest.mark.backends(*TORCH)
def test_an_attribute_first_read_in_inference_mode(backend):
    import torch

    x = backend.array(X)
    with torch.inference_mode():
        pca = PCA(2).fit(x)
        assert pca.components_.shape == (2, 6)
    (x.requires_grad_() @ pca.components_.T).sum().backward()
    assert_allclose(to_numpy(x.grad[0]), to_numpy(pca.components_).sum(axis=0))


@pytest.mark.backends(*TORCH)
def test_a_gradient_penalty_through_the_fit_raises(backend):
    import torch

    x = backend.array(X).requires_grad_()
    loss = eigenspan.nn.pca(x, 2).variances.sum() + x.square().sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("kind", ["estimator", "module"])
def test_partial_fit_from_eight_threads(kind):
    data = generate_power_law(30_000, 40)
    model = PCA(3) if kind == "estimator" else eigenspan.nn.PCA(3)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(model.partial_fit, np.split(data, 300)))
    pca = model if kind == "estimator" else model.to_estimator()
    assert pca.n_samples_seen_ == 30_000
    assert_exact(pca, data)


def count_leaked_values(content, values):
    return sum(value.tobytes() in content for value in values.ravel())


@pytest.mark.parametrize("create", [PCA, Moments, lambda: eigenspan.nn.PCA()])
def test_a_pickle_of_an_open_stream_holds_no_row(create):
    model = create()
    for batch in np.split(X, 10):
        (model.update if isinstance(model, Moments) else model.partial_fit)(batch)
    assert count_leaked_values(pickle.dumps(model), X) == 0


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_file_holds_no_row_after_a_sparse_mask(tmp_path, method):
    np.save(tmp_path / "X.npy", generate_gaussian(100_000, 8) + 100)
    data = np.load(tmp_path / "X.npy", mmap_mode="r")
    for seed in range(20):
        mask = np.random.default_rng(seed).random(len(data)) < 0.005
        getattr(PCA(2), method)(data[:] if seed % 2 else np.asarray(data), sample_weight=mask).save(
            tmp_path / "pca"
        )
        assert count_leaked_values((tmp_path / "pca").read_bytes(), data[mask]) == 0


@pytest.mark.backends("torch-as-gpu", "torch-cuda", "cupy")
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_pickle_of_host_data_fitted_on_a_device_needs_no_device(backend, method):
    class HostUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith(("torch", "cupy"))
            return super().find_class(module, name)

    data = generate_power_law(600, 300)
    pca = getattr(PCA(2, device=backend.backend), method)(data).set_params(device="auto")
    assert pca.components_.shape == (2, 300)
    assert_exact(HostUnpickler(io.BytesIO(pickle.dumps(pca))).load(), data)
