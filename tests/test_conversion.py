"""Models from arrays and from scikit-learn, and to scikit-learn, ONNX and Faiss."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import eigenspan
from eigenspan import PCA

from .libraries import to_numpy
from .reference import generate_power_law

X = generate_power_law(200, 8) * np.arange(1, 9) + 5
FITTED = PCA(4).fit(X)
EXPORTED_OPTIONS = [
    {},
    {"whiten": True},
    {"standardize": True, "center": False},
    {"whiten": True, "whiten_eps": 0.1, "whiten_power": 0.5},
    {"whiten": "zca", "standardize": True, "feature_weight": np.arange(8)},
    {"missing": "mean", "center": False},
    {"missing": "mean", "missing_values": -1, "feature_weight": np.arange(8)},
]


def create_rows(options, dtype):
    """With as many invalid cells as the options allow."""
    rows = X.astype(dtype)
    if "feature_weight" in options:
        rows[:, 0] = np.nan
    if "missing" in options:
        rows[::3, 2], rows[::7, 5] = options.get("missing_values", np.nan), np.nan
    return rows


@pytest.mark.backends("numpy", "torch-as-gpu", "strict-no-float64", "torch-cuda", "cupy")
def test_from_components_flips_drops_and_reorders(backend):
    data = backend.array((X + 1e3).astype(np.float32))
    pca, order = PCA(4, standardize=True, whiten=True).fit(data), [3, 1]
    components, variances = (to_numpy(a)[order] for a in (pca.components_, pca.explained_variance_))
    edited = PCA.from_components(backend.array(-components), pca.mean_, variances, scale=pca.scale_)
    scores = edited.set_params(whiten=True).transform(data)
    assert backend.holds(scores) and backend.holds(edited.components_)
    assert_allclose(to_numpy(scores), -to_numpy(pca.transform(data))[:, order], atol=2e-4)


@pytest.mark.parametrize("variances", [None, FITTED.explained_variance_[::-1]])
def test_from_components_copies_saves_and_truncates(variances, tmp_path):
    components, mean = FITTED.components_[::-1].copy(), FITTED.mean_ + 1e12
    pca, rows = PCA.from_components(components, mean, variances), X + 1e12
    expected = (rows - mean) @ components.T
    components[:] = mean[:] = 0
    pca.save(tmp_path / "model")
    for each in pca, eigenspan.load(tmp_path / "model"), pickle.loads(pickle.dumps(pca)):
        assert_allclose(each.transform(rows), expected, atol=1e-12)
        assert_allclose(each.truncate(2).transform(rows), expected[:, :2], atol=1e-12)
        assert hasattr(each, "explained_variance_") == (variances is not None)
        assert not hasattr(each, "n_samples_") and not hasattr(each, "explained_variance_ratio_")


def test_from_components_gives_what_its_arrays_determine():
    pca = PCA.from_components(FITTED.components_, FITTED.mean_, FITTED.explained_variance_)
    for name in "hotelling_t2", "reconstruction_error", "compute_squared_cosines":
        assert_allclose(getattr(pca, name)(X), getattr(FITTED, name)(X))
    assert_allclose(pca.transform(sparse.csr_array(X)), FITTED.transform(X))
    assert_allclose(pca.rotate_loadings().loadings, FITTED.rotate_loadings().loadings)
    full = PCA().fit(X)
    pca = PCA.from_components(full.components_, full.mean_, full.explained_variance_).truncate(4)
    assert_allclose(pca.score(X), FITTED.score(X))
    assert "PCA of 8 columns" in str(pca.summary())


@pytest.mark.parametrize(
    "call",
    [
        lambda pca: pca.set_params(whiten=True).transform(X),
        lambda pca: pca.hotelling_t2(X),
        lambda pca: pca.score(X),
        lambda pca: pca.get_covariance(),
        lambda pca: pca.impute_missing(X),
        lambda pca: pca.compute_contributions(X),
        lambda pca: pca.compute_control_limits(),
        lambda pca: pca.singular_values_,
        lambda pca: pca.loadings_,
        lambda pca: pca.truncate(0.5),
        lambda pca: pca.partial_fit(X),
    ],
)
def test_from_components_invents_no_statistic(call):
    with pytest.raises(ValueError, match=r"was not given|imported model"):
        call(PCA.from_components(FITTED.components_))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FITTED.components_.T,), "orthonormal rows"),
        ((FITTED.loadings_.T,), "orthonormal rows"),
        ((FITTED.components_ * np.nan,), "orthonormal rows"),
        ((FITTED.components_, np.zeros(3)), r"mean has shape \(3,\)"),
        ((FITTED.components_, None, [1, 1, -1, 1]), "explained_variance is -1 at index 2"),
    ],
)
def test_from_components_validates(arguments, message):
    with pytest.raises(ValueError, match=message):
        PCA.from_components(*arguments)


@pytest.mark.parametrize(
    "model",
    [
        decomposition.PCA(3, whiten=True),
        decomposition.IncrementalPCA(3, batch_size=50),
        decomposition.TruncatedSVD(3),
        make_pipeline(StandardScaler(), decomposition.PCA(3)),
        make_pipeline(StandardScaler(with_mean=False), decomposition.PCA(3)),
        make_pipeline(StandardScaler(with_std=False), decomposition.TruncatedSVD(3)),
    ],
)
def test_from_sklearn(model):
    frame = pd.DataFrame(X).add_prefix("c")
    pca, scores = PCA.from_sklearn(model.fit(frame)), model.transform(frame)
    assert_allclose(pca.transform(frame), scores, atol=1e-12)
    assert_allclose(pca.inverse_transform(scores), model.inverse_transform(scores))
    assert_array_equal(pca.feature_names_in_, frame.columns)
    if hasattr(model, "noise_variance_"):
        assert_allclose(pca.explained_variance_ratio_, model.explained_variance_ratio_)
        assert_allclose(pca.singular_values_, model.singular_values_)


def test_from_sklearn_rejects_what_it_cannot_reproduce():
    with pytest.raises(TypeError, match="MinMaxScaler"):
        PCA.from_sklearn(make_pipeline(MinMaxScaler(), decomposition.PCA()).fit(X))
    with pytest.raises(NotFittedError):
        PCA.from_sklearn(decomposition.PCA())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("options", EXPORTED_OPTIONS)
def test_to_sklearn(options, dtype):
    rows, atol = create_rows(options, dtype), 1e-10 if dtype == "float64" else 2e-5
    frame = pd.DataFrame(rows).add_prefix("c")
    pca = PCA(4, **options).fit(frame)
    exported, scores = pca.to_sklearn(), pca.transform(rows)
    assert b"eigenspan" not in pickle.dumps(exported)
    assert isinstance(exported, decomposition.PCA) == (options in ({}, {"whiten": True}))
    assert_allclose(exported.transform(frame), scores, atol=atol, strict=True)
    assert_array_equal(exported.get_feature_names_out(), pca.get_feature_names_out())
    if "missing" not in options:
        expected = pca.inverse_transform(scores)[:, 1:]
        assert_allclose(exported.inverse_transform(scores)[:, 1:], expected, atol=atol)


def test_to_sklearn_keeps_null_scores_at_zero_and_takes_sparse_rows():
    rows = np.column_stack([X, X[:, 0]])
    pca = PCA(whiten=True, standardize=True).fit(rows)
    assert_allclose(pca.to_sklearn().transform(sparse.csr_array(rows)), pca.transform(rows))


def test_exports_reject_imputation_that_they_cannot_express():
    with pytest.raises(ValueError, match="no transformer"):
        PCA(2, missing="iterative").fit(X).to_sklearn()
    with pytest.raises(ValueError, match="as a number"):
        PCA(2, missing="mean", missing_values=-1).fit(X).to_faiss()


@pytest.mark.parametrize("options", EXPORTED_OPTIONS)
def test_to_onnx(options):
    skl2onnx, runtime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    rows = create_rows(options, "float32")
    pca = PCA(4, **options).fit(rows)
    graph = skl2onnx.to_onnx(pca.to_sklearn(), rows[:1]).SerializeToString()
    (scores,) = runtime.InferenceSession(graph).run(None, {"X": rows})
    assert_allclose(scores, pca.transform(rows), atol=2e-5)


def test_to_faiss(tmp_path):
    faiss, rows = pytest.importorskip("faiss"), X.astype(np.float32)
    pca = PCA(4, whiten=True, standardize=True).fit(rows)
    index = faiss.IndexPreTransform(pca.to_faiss(), faiss.IndexFlatL2(4))
    index.add(rows)
    faiss.write_index(index, str(tmp_path / "index"))
    neighbors = faiss.read_index(str(tmp_path / "index")).search(rows, 1)[1]
    assert_array_equal(neighbors[:, 0], np.arange(200))
    assert_allclose(pca.to_faiss().apply(rows), pca.transform(rows), atol=2e-5)
    scores = FITTED.transform(X)
    first, again, other = (FITTED.to_faiss(True, seed).apply(rows) for seed in (0, 0, 1))
    assert_allclose(first @ first.T, scores @ scores.T, atol=1e-3)
    assert np.array_equal(first, again) and not np.allclose(first, other, atol=0.1)
    restored = FITTED.to_faiss(True).reverse_transform(first)
    assert_allclose(FITTED.transform(restored), scores, atol=1e-4)
