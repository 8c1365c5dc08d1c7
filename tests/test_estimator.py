"""The estimator as a drop-in for scikit-learn's, and its own options."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from eigenspan import PCA, covariance, load

from .libraries import to_numpy
from .reference import assert_exact, generate_gaussian, generate_power_law, generate_with_deviations

X = generate_power_law(300, 12) * np.linspace(1, 4, 12) + 5
ARRAYS = [
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
]


@parametrize_with_checks([PCA(), PCA(whiten=True, standardize=True)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_takes_every_argument_of_scikit_learn():
    ours = inspect.signature(PCA).parameters
    for name, parameter in inspect.signature(SklearnPCA).parameters.items():
        assert ours[name].default == parameter.default
    expected = PCA(3).fit_transform(X)
    assert_array_equal(PCA(3, svd_solver="randomized", random_state=1).fit_transform(X), expected)


@pytest.mark.parametrize("n_components", [None, 0, 4, np.int64(4), 0.8, "mle"])
@pytest.mark.parametrize("whiten", [False, True])
def test_equals_scikit_learn(n_components, whiten):
    ours = PCA(n_components, whiten=whiten).fit(X)
    theirs = SklearnPCA(n_components, whiten=whiten, svd_solver="full").fit(X)
    for name in [*ARRAYS, "noise_variance_", "n_components_", "n_samples_", "n_features_in_"]:
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10, err_msg=name)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    scores = ours.transform(X)
    assert_allclose(scores, theirs.transform(X), atol=1e-9)
    if n_components != 0 and not whiten:
        assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores))
        assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-10)
        assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-9)
        assert_allclose(ours.score_samples(X), theirs.score_samples(X))


@pytest.mark.parametrize("seed", range(8))
def test_mle_equals_scikit_learn(seed):
    data = generate_with_deviations(60 + 40 * seed, 15, np.linspace(2, 0.2, 2 + seed), seed)
    data += 0.3 * generate_gaussian(*data.shape, seed=99)
    assert PCA("mle").fit(data).n_components_ == SklearnPCA("mle").fit(data).n_components_


def test_kaiser_keeps_what_is_above_the_mean():
    pca = PCA("kaiser", standardize=True).fit(X)
    assert pca.n_components_ == np.sum(np.linalg.eigvalsh(np.corrcoef(X.T)) > 1)
    assert_exact(pca, X)


def test_pipeline_grid_search_and_set_output():
    digits, labels = load_digits(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(PCA(), NearestCentroid())
    search = GridSearchCV(pipeline, {"pca__n_components": [2, 30]}, cv=3).fit(digits, labels)
    assert search.best_params_ == {"pca__n_components": 30}
    frame = clone(PCA(2).set_output(transform="pandas")).fit_transform(digits[5:])
    assert list(frame.columns) == ["pca0", "pca1"]
    assert frame.index[0] == 5
    assert_exact(PCA().fit(digits), digits.to_numpy())


def test_pickle(backend):
    data = backend.array(X)
    pca = PCA(3, whiten=True).fit(data)
    scores = to_numpy(pca.transform(data))
    again = pickle.loads(pickle.dumps(pca))
    assert backend.holds(again.components_)
    assert_array_equal(to_numpy(again.transform(data)), scores)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_follow_the_input(backend, dtype):
    values = X.astype(dtype)
    data = backend.array(values)
    pca, on_host = PCA(3).fit(data), PCA(3).fit(values)
    results = [getattr(pca, name) for name in [*ARRAYS, "scale_", "loadings_"]]
    results += [pca.get_covariance(), pca.get_precision(), *pca.as_affine(), covariance(data)]
    for model in (pca, on_host):
        results += [model.inverse_transform(model.transform(data)), model.score_samples(data)]
    for result in results:
        assert backend.holds(result)
        assert result.dtype == data.dtype
    scores = pca.transform(values)
    assert (type(scores), scores.dtype) == (np.ndarray, dtype)
    assert_allclose(scores, on_host.transform(values), atol=1e-4)
    assert_array_equal(to_numpy(data), values.astype(to_numpy(data).dtype))


@pytest.mark.parametrize("whiten", [False, True, "zca"])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
@pytest.mark.parametrize("k", [3, 12])
def test_affine_form_and_inverse(backend, whiten, options, k):
    data = backend.array(X)
    pca = PCA(k, whiten=whiten, whiten_eps=0.01, **options).fit(data)
    scores = pca.transform(data)
    weight, bias = map(to_numpy, pca.as_affine())
    assert_allclose(to_numpy(scores), X @ weight.T + bias, atol=1e-4)
    assert scores.shape[1] == len(pca.get_feature_names_out()) == (12 if whiten == "zca" else k)
    mean, scale, axes = map(to_numpy, (pca.mean_, pca.scale_, pca.components_))
    expected = (X - mean) / scale @ axes.T @ axes * scale + mean
    assert_allclose(to_numpy(pca.inverse_transform(scores)), expected, atol=1e-4)


def test_zca_is_the_symmetric_whitening():
    pca = PCA(whiten="zca").fit(X)
    weight, _ = pca.as_affine()
    assert_allclose(weight, weight.T, atol=1e-12)
    assert_allclose(np.cov(pca.transform(X).T), np.eye(12), atol=1e-10)


def test_whiten_eps_is_relative_to_the_largest_variance():
    pca = PCA(whiten=True, whiten_eps=0.1).fit(X)
    variances = pca.explained_variance_
    assert_allclose(pca.transform(X).var(0, ddof=1), variances / (variances + 0.1 * variances[0]))


def test_whitening_can_change_after_the_fit():
    pca = PCA(3).fit(X)
    pca.transform(X)
    assert_allclose(pca.set_params(whiten=True).transform(X).var(0, ddof=1), 1)


@pytest.mark.parametrize("k", [4, 12])
def test_score_is_in_the_units_of_the_data(k):
    pca = PCA(k, standardize=True).fit(X)
    expected = multivariate_normal(pca.mean_, pca.get_covariance()).logpdf(X)
    assert_allclose(pca.score_samples(X), expected)
    assert_allclose(pca.get_precision() @ pca.get_covariance(), np.eye(12), atol=1e-10)


@pytest.mark.parametrize("k", [3, 6])
def test_a_singular_model_has_no_score(k):
    data = generate_with_deviations(100, 6, [3, 2, 1])
    pca = PCA(k).fit(data)
    for call in (pca.get_precision, lambda: pca.score(data)):
        with pytest.raises(ValueError, match="spans only 3 of its 6"):
            call()


def test_weights_are_frequencies(backend, solver):
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    values = np.where(weights[:, None] > 0, X, np.nan)
    pca = PCA(standardize=True).fit(backend.array(values), sample_weight=backend.array(weights))
    assert pca.n_samples_ == weights.sum()
    assert_exact(pca, to_numpy(backend.array(X)).repeat(weights, axis=0))


def test_a_row_of_weight_zero_still_gets_its_scores():
    data, pca = np.tile(X, (200, 1)), PCA(3)
    scores = pca.fit_transform(data, sample_weight=np.arange(len(data)) % 2)
    assert_array_equal(scores, pca.transform(data))


def test_many_null_components_are_completed_without_factoring_them(monkeypatch):
    sizes, factor = [0], np.linalg.qr
    monkeypatch.setattr(np.linalg, "qr", lambda matrix: sizes.append(matrix.size) or factor(matrix))
    pca = PCA().fit(generate_gaussian(50, 900), sample_weight=np.full(50, 100))
    assert (pca.n_components_, pca.rank_) == (900, 49) and max(sizes) <= 50 * 900
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(900), atol=1e-13)


def test_all_components_of_weighted_wide_data():
    data = generate_gaussian(5, 30)
    pca = PCA().fit(data, sample_weight=np.full(5, 2))
    assert (pca.n_components_, pca.rank_) == (10, 4)
    assert_exact(pca, data.repeat(2, axis=0), rank=4)


@pytest.mark.parametrize("rule", [2, 0.7])
def test_truncate_equals_a_smaller_fit(backend, rule):
    data = backend.array(X)
    whole = PCA(8, whiten=True).fit(data)
    smaller, expected = whole.truncate(rule), PCA(rule, whiten=True).fit(data)
    assert (whole.n_components_, smaller.get_params()) == (8, expected.get_params())
    assert_exact(smaller, data)
    assert_allclose(
        to_numpy(smaller.transform(data)), to_numpy(expected.transform(data)), atol=1e-4
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_covariance(backend, solver, dtype):
    data, weights = backend.array((X + 1e4).astype(dtype)), np.arange(300) % 3
    expected = np.cov(to_numpy(data).astype(np.float64).T, fweights=weights)
    assert_allclose(to_numpy(covariance(data, sample_weight=weights)), expected, atol=3e-6)


def test_attributes_cannot_be_changed_unnoticed():
    pca = PCA(2).fit(X)
    with pytest.raises(ValueError, match="read-only"):
        pca.components_[0] *= -1
    with pytest.raises(AttributeError):
        pca.mean_ = np.zeros(12)


def replace_cell(row, column, value, dtype=object):
    result = X.astype(dtype)
    result[row, column] = value
    return result


BAD_DATA = {
    "NaN at row 7, column 3": replace_cell(7, 3, None),
    "masked value at row 2, column 1": np.ma.masked_invalid(replace_cell(2, 1, np.nan, float)),
    "Complex data": X + 1j,
    "'n/a'.* at row 4, column 5": replace_cell(4, 5, "n/a").tolist(),
    "dtype datetime64": np.zeros((9, 12), "datetime64[D]"),
    "n_samples=0": X[:0],
    "n_samples=1": X[:1],
    "0 feature": X[:, :0],
    r"shape \(12,\).*Reshape": X[0],
    r"shape \(3, 100, 12\)": X.reshape(3, 100, 12),
    "same number of values": [[1, 2], [3]],
    "n_components=3 must be between 0 and .*=2": X[:, :2],
}
BAD_WEIGHTS = {
    "-1 at row 5": np.where(np.arange(300) == 5, -1, 1),
    "nan at row 0": np.full(300, np.nan),
    r"shape \(299,\)": np.ones(299),
    "rescale": np.full(300, 1 / 300),
}
BAD_CALLS = [(message, data, None) for message, data in BAD_DATA.items()]
BAD_CALLS += [(message, X, weights) for message, weights in BAD_WEIGHTS.items()]


@pytest.mark.parametrize(("message", "data", "weights"), BAD_CALLS, ids=[*BAD_DATA, *BAD_WEIGHTS])
def test_bad_input_is_named_and_changes_nothing(message, data, weights):
    pca = PCA(3).fit(X)
    before = pca.transform(X)
    for method in (pca.fit, pca.fit_transform):
        with pytest.raises(ValueError, match=message):
            method(data, sample_weight=weights)
    assert_array_equal(pca.transform(X), before)


@pytest.mark.parametrize(
    "options",
    [{"n_components": value} for value in (-1, 1.0, 2.5, True, "all", np.nan)]
    + [{"whiten": "pca"}, {"whiten_eps": -1}, {"center": "no"}, {"device": "tpu"}],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PCA(**options).fit(X)


def test_other_misuse():
    pca = PCA(3).fit(X)
    with pytest.raises(ValueError, match="X has 5 features, but PCA is expecting 12"):
        pca.transform(X[:, :5])
    with pytest.raises(ValueError, match="expects 3 scores"):
        pca.inverse_transform(X)
    for rule in (4, 0.999):
        with pytest.raises(ValueError, match="has 3 components"):
            pca.truncate(rule)
    with pytest.raises(TypeError, match="got str"):
        pca.fit("table.csv")
    with pytest.raises(NotFittedError):
        PCA().transform(X)


def test_importing_loads_no_framework():
    code = "import sys, eigenspan; assert not {'sklearn', 'torch', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("whiten", [True, "zca"])
def test_whiten_power(whiten, tmp_path):
    pca, plain = PCA(4, whiten=whiten, whiten_eps=0.1, whiten_power=0.5).fit(X), PCA(4).fit(X)
    variances = plain.explained_variance_
    expected = plain.transform(X) / (variances + 0.1 * variances[0]) ** 0.25
    expected = expected @ plain.components_ if whiten == "zca" else expected
    pca.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").transform(X), expected, atol=1e-10)
    assert_allclose(pca.inverse_transform(expected), plain.inverse_transform(plain.transform(X)))
    assert_allclose(pca.hotelling_t2(X), plain.hotelling_t2(X))
    with pytest.raises(ValueError, match="whiten_power must be"):
        PCA(whiten=whiten, whiten_power=-0.5).fit(X)
