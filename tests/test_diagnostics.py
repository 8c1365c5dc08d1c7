import numpy as np
import pytest

from eigenspan import PCA

from .libraries import to_numpy
from .reference import generate_gaussian, generate_with_deviations

X = (generate_with_deviations(300, 6, [5, 4, 3, 2, 1, 0.5]) * [1, 2, 3, 1, 2, 3] + 50).astype(
    np.float32
)
NEW = (generate_gaussian(20, 6, seed=5) * 4 + 50).astype(np.float32)


def compute_by_definition(k, standardize):
    """The mean, scale, leading variances and axes (as columns), in float64."""
    data = X.astype(np.float64)
    scale = data.std(axis=0, ddof=1) if standardize else np.ones(6)
    variances, axes = np.linalg.eigh(np.cov((data / scale).T))
    return data.mean(axis=0), scale, variances[::-1][:k], axes[:, ::-1][:, :k]


@pytest.mark.parametrize("whiten", [False, True, "zca"])
@pytest.mark.parametrize("standardize", [False, True])
def test_row_diagnostics_match_their_definitions(backend, standardize, whiten):
    pca = PCA(3, standardize=standardize, whiten=whiten).fit(backend.array(X))
    mean, scale, variances, axes = compute_by_definition(3, standardize)
    scores = (NEW - mean) / scale @ axes
    rebuilt = scores @ axes.T * scale + mean
    for actual, expected in (
        (pca.hotelling_t2(backend.array(NEW)), (scores**2 / variances).sum(axis=1)),
        (pca.reconstruction_error(backend.array(NEW)), ((NEW - rebuilt) ** 2).sum(axis=1)),
    ):
        assert backend.holds(actual)
        np.testing.assert_allclose(to_numpy(actual), expected, rtol=1e-4)


def test_standardized_loadings_are_correlations_with_the_scores(backend):
    pca = PCA(3, standardize=True).fit(backend.array(X))
    scores = to_numpy(pca.transform(backend.array(X)))
    assert backend.holds(pca.loadings_)
    np.testing.assert_allclose(
        to_numpy(pca.loadings_), np.corrcoef(X.T, scores.T)[:6, 6:], atol=1e-5
    )


def test_a_complete_model_gives_the_covariance_and_mahalanobis_distances():
    data = X.astype(np.float64)
    pca, centered = PCA().fit(data), data - data.mean(axis=0)
    np.testing.assert_allclose(pca.loadings_ @ pca.loadings_.T, np.cov(data.T), rtol=1e-10)
    distances = np.sum(centered * np.linalg.solve(np.cov(data.T), centered.T).T, axis=1)
    np.testing.assert_allclose(pca.hotelling_t2(data), distances, rtol=1e-9)
    assert pca.reconstruction_error(data).max() < 1e-20


def test_null_directions_are_skipped():
    data = generate_with_deviations(100, 5, [3, 2])
    pca = PCA().fit(data)
    assert pca.hotelling_t2(data).sum() == pytest.approx(2 * 99)
    assert [bool(each.leading) for each in pca.summary().components] == [True] * 2 + [False] * 3


def test_the_summary_of_a_known_spectrum(backend):
    signs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1], [0, 0]], np.float32)
    data = signs * [2, 1] @ [[0.6, 0.8, 0], [0.8, -0.6, 0]]
    assert str(PCA(2).fit(backend.array(data)).summary()).splitlines() == [
        "PCA of 5 rows and 3 columns",
        "",
        "     variance   share  cumulative  leading features",
        "PC1    4.0000  80.00%      80.00%  +0.80 x1, +0.60 x0",
        "PC2    1.0000  20.00%     100.00%  +0.80 x0, -0.60 x1",
    ]


def test_names_stay_text_in_a_terminal_and_a_notebook():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X[:, :2], columns=["<b>bold</b>", "a\x1b[31m\nb"])
    summary = PCA(standardize=True).fit(frame).summary()
    assert "standardized" in repr(summary)
    assert "a\\x1b[31m\\nb" in repr(summary)
    assert "&lt;b&gt;bold" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()


def test_a_long_summary_is_truncated_only_when_printed():
    summary = PCA().fit(generate_gaussian(200, 100)).summary()
    lines = str(summary).splitlines()
    assert (len(lines), lines[-2], len(summary.components)) == (33, "...", 100)
    assert lines[-1].startswith("PC100")
    assert summary.components[-1].cumulative == pytest.approx(1)


def test_a_summary_without_variance_or_components():
    assert "0.00%" in str(PCA().fit(np.ones((4, 2))).summary())
    assert PCA(0).fit(X).summary().components == ()
