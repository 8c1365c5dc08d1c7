import itertools

import numpy as np
import pytest

from eigenspan import PCA

from .libraries import to_numpy
from .reference import generate_gaussian, generate_with_deviations

matplotlib = pytest.importorskip("matplotlib")
plot = pytest.importorskip("eigenspan.plot")
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.text import Text  # noqa: E402

X = (generate_with_deviations(80, 5, [5, 3, 2, 1, 0.5]) + 10).astype(np.float32)
FITTED = PCA().fit(X)


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def get_labels(ax):
    return [text for text in ax.texts if text.get_text()]


def get_legend_names(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def assert_labels_are_legible(ax, n_labels):
    ax.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in get_labels(ax)]
    assert len(boxes) == n_labels
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert all(ax.bbox.contains(*corner) for box in boxes for corner in box.get_points())


def test_scree(backend, ax):
    pca = PCA(3).fit(backend.array(X))
    assert plot.scree(pca, ax=ax) is ax
    fractions = FITTED.explained_variance_ratio_[:3]
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], fractions, rtol=1e-5)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.cumsum(fractions), rtol=1e-5)


def test_a_new_axes_is_made_if_none_is_given():
    matplotlib.use("agg")
    ax = plot.scree(PCA().fit(generate_gaussian(100, 70)))
    assert len(ax.lines[0].get_ydata()) == 70
    matplotlib.pyplot.close(ax.figure)


def test_scores_are_unwhitened_and_colored_by_label(backend, ax):
    pca, labels = PCA(whiten="zca").fit(backend.array(X)), np.arange(80, dtype=np.int32) % 3
    assert plot.scores(pca, backend.array(X), backend.array(labels), components=(2, 0), ax=ax) is ax
    (points,) = ax.collections
    np.testing.assert_allclose(points.get_offsets(), FITTED.transform(X)[:, [2, 0]], atol=1e-4)
    colors = points.get_facecolors()[:, :3]
    assert get_legend_names(ax) == ["0", "1", "2"]
    keys = np.array([handle.get_color() for handle in ax.get_legend().legend_handles])
    np.testing.assert_allclose(colors, keys[labels])
    assert len(np.unique(keys, axis=0)) == 3
    assert ax.get_xlabel() == f"PC3 ({FITTED.explained_variance_ratio_[2]:.1%})"


def test_a_measurement_gets_a_color_bar(ax):
    plot.scores(FITTED, X, np.array([*X[1:, 0], np.nan]), color_title="depth", ax=ax)
    assert ax.get_legend() is None
    assert ax.figure.axes[1].get_ylabel() == "depth"


def test_missing_and_rare_labels_are_listed_in_the_legend(ax):
    plot.scores(FITTED, X, [None, float("nan"), *(f"n{i % 30}" for i in range(78))], ax=ax)
    assert get_legend_names(ax)[-1] == "(12 more, missing)"


def test_a_million_points_become_one_image(ax):
    sides = np.arange(1_000_000) % 2
    data = generate_gaussian(1_000_000, 2) + np.outer(sides, [20, 0])
    plot.scores(PCA().fit(data), data, sides, ax=ax)
    assert not ax.collections
    image = ax.images[0].get_array()
    for half, name in zip(np.split(image, 2, axis=1), ["tab:blue", "tab:orange"], strict=True):
        assert np.allclose(half[half[..., 3] > 0][:, :3], matplotlib.colors.to_rgb(name))
        assert np.count_nonzero(half[..., 3]) > 1000


def test_biplot_arrows_are_the_longest_loadings(backend, ax):
    pca = PCA().fit(backend.array(X))
    plot.biplot(pca, features=3, ax=ax)
    loadings = to_numpy(pca.loadings_)[:, :2]
    longest = np.argsort(-np.hypot(*loadings.T))[:3]
    assert [text.get_text() for text in get_labels(ax)] == [f"x{j}" for j in longest]
    np.testing.assert_allclose([text.xy for text in get_labels(ax)], loadings[longest], rtol=1e-5)


def test_biplot_labels_do_not_overlap_or_leave_the_axes(ax):
    data = generate_gaussian(100, 1) + 0.05 * generate_gaussian(100, 12, seed=1)
    names = [f"a rather long name {j}" for j in range(12)]
    plot.biplot(PCA().fit(data), data, names=names, ax=ax)
    assert_labels_are_legible(ax, 12)
    np.testing.assert_allclose(np.std(ax.collections[0].get_offsets(), axis=0, ddof=1), 1)


def test_names_and_labels_are_never_formulas(ax):
    names = ["$\\oops{$", "_hidden", "a\nb", "50% & up", "$5 to $6"]
    plot.biplot(FITTED, X, names * 16, names=names, ax=ax)
    ax.figure.draw_without_rendering()
    expected = {name.replace("\n", "\\n") for name in names}
    assert set(get_legend_names(ax)) == {text.get_text() for text in get_labels(ax)} == expected


@pytest.mark.parametrize("standardize", [False, True])
def test_axes_are_in_the_datas_units(backend, ax, standardize):
    data = X[:, :2] * np.float32([1, 7])
    plot.axes(PCA(standardize=standardize).fit(backend.array(data)), backend.array(data), ax=ax)
    vectors = (np.array([text.xy for text in get_labels(ax)]) - data.mean(axis=0)) / 2
    np.testing.assert_allclose(vectors.T @ vectors, np.cov(data.T), rtol=1e-4)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), data)


def test_columns_of_weight_zero_are_not_drawn(ax):
    pca = PCA(feature_weight=[1, 0, 4, 1, 1]).fit(np.where(np.arange(5) == 1, np.nan, X))
    assert np.isnan(plot.loadings(pca, ax=ax).lines[0].get_ydata()).tolist() == [0, 1, 0, 0, 0]
    tips = {text.get_text(): text.xy for text in get_labels(plot.correlation_circle(pca, ax=ax))}
    assert sorted(tips) == ["x0", "x2", "x3", "x4"]
    assert tips["x2"][0] == pytest.approx(np.corrcoef(X[:, 2], pca.transform(X)[:, 0])[0, 1])


def test_rgb_colors_patches_by_their_scores(backend, ax):
    tokens = X[:24].reshape(4, 6, 5)
    plot.rgb(backend.array(tokens), ax=ax)
    plot.rgb(backend.array(X[:24]), (4, 6), pca=FITTED, ax=ax)
    for image, pca in zip(ax.images, [PCA().fit(X[:24]), FITTED], strict=True):
        scores = pca.transform(X[:24])[:, :3] / np.sqrt(pca.explained_variance_[:3])
        expected = 1 / (1 + np.exp(-2 * scores))
        np.testing.assert_allclose(image.get_array(), expected.reshape(4, 6, 3), atol=1e-4)


@pytest.mark.backends("numpy", "torch", "torch-cuda", "cupy")
@pytest.mark.parametrize(("shape", "mask_shape"), [((4, 6, 5), (6,)), ((24, 5), (4, 6))])
def test_rgb_fits_the_unmasked_tokens(backend, ax, shape, mask_shape):
    mask = np.arange(24).reshape(4, 6) % 3 > 0
    tokens = np.where(mask.reshape(24, 1), X[:24], np.nan).reshape(shape)
    plot.rgb(backend.array(tokens), (4, 6), mask=backend.array(np.resize(mask, mask_shape)), ax=ax)
    image, scores = (
        ax.images[0].get_array(),
        PCA(3, whiten=True).fit_transform(X[:24][mask.ravel()]),
    )
    np.testing.assert_allclose(image[mask], 1 / (1 + np.exp(-2 * scores)), atol=1e-4)
    assert not image[~mask].any()


@pytest.mark.parametrize("draw", [plot.scores, plot.biplot])
def test_point_labels_and_legend_fit_a_narrow_figure(draw):
    frame = pytest.importorskip("pandas").DataFrame(X[:20], [f"${row}_$" for row in range(20)])
    ax = Figure((3.4, 3.4), layout="constrained").subplots()
    draw(FITTED, frame, ["control", "treated"] * 10, labels=True, ax=ax)
    assert_labels_are_legible(ax, 20 + 5 * (draw is plot.biplot))
    texts = get_labels(ax)[-20:]
    assert [text.get_text() for text in texts] == list(frame.index)
    np.testing.assert_allclose([text.xy for text in texts], ax.collections[0].get_offsets())
    box = ax.get_legend().get_window_extent()
    assert 0 <= box.y0 < box.y1 <= ax.xaxis.label.get_window_extent().y0


def test_rows_without_a_label_are_skipped(ax):
    plot.scores(FITTED, X[:4], labels=[None, "b", float("nan"), ""], ax=ax)
    assert [text.get_text() for text in get_labels(ax)] == ["b"]


def test_an_ellipse_covers_the_requested_fraction_of_its_group(ax):
    groups = np.append(np.arange(6000) % 2, [2, 2])
    data = generate_gaussian(6002, 2) @ [[3, 1], [0, 0.5]] + np.outer(groups, [0, 20])
    plot.scores(PCA().fit(data), data, groups, ellipses=0.8, ax=ax)
    points = ax.transData.transform(ax.collections[0].get_offsets())
    assert len(ax.patches) == 2
    for group, ellipse in enumerate(ax.patches):
        is_inside = ellipse.contains_points(points[groups == group], radius=0)
        assert is_inside.mean() == pytest.approx(0.8, abs=0.02)


def test_marker_options(ax):
    plot.scores(FITTED, X, X[:, 0], marker="x", s=7, lw=2, cmap="gray", vmax=X.min(), vmin=0, ax=ax)
    plot.biplot(FITTED, X, "red", alpha=1, edgecolors="k", ax=ax)
    first, second = ax.collections
    assert (list(first.get_sizes()), list(first.get_linewidths())) == ([7], [2])
    assert np.all(first.get_facecolors()[:, :3] == 1)
    assert np.all(second.get_facecolors() == (1, 0, 0, 1)) and second.get_linewidths()[0] > 0


def test_categories_keep_their_order(ax):
    labels = pytest.importorskip("pandas").Categorical(["10", "9"] * 40, ["9", "unused", "10"])
    assert get_legend_names(plot.scores(FITTED, X, labels, ax=ax)) == ["9", "10"]


@pytest.mark.parametrize("standardize", [False, True])
def test_correlation_circle(ax, standardize):
    data = np.column_stack([X, np.ones(80)])
    pca = PCA(3, standardize=standardize).fit(data)
    plot.correlation_circle(pca, components=(2, 0), ax=ax)
    tips = [text.xy for text in sorted(get_labels(ax), key=Text.get_text)]
    expected = np.corrcoef(X.T, pca.transform(data).T)[:5, [7, 5]]
    np.testing.assert_allclose(tips, [*expected, (0, 0)], atol=1e-9)


@pytest.mark.parametrize("columns", [[400, 410, 450, 500, 700], ["$a{$", "b", "c", "d", "e"]])
def test_loadings_as_lines(ax, columns):
    pca = PCA().fit(pytest.importorskip("pandas").DataFrame(X, columns=columns))
    plot.loadings(pca, components=[1, 4], linestyle=":", ax=ax).figure.draw_without_rendering()
    is_named = isinstance(columns[0], str)
    for line, index in zip(ax.lines, [1, 4], strict=False):
        np.testing.assert_array_equal(line.get_xdata(), range(5) if is_named else columns)
        np.testing.assert_allclose(line.get_ydata(), pca.loadings_[:, index])
        assert line.get_linestyle() == ":"
    assert ([text.get_text() for text in ax.get_xticklabels()] == columns) == is_named
    assert [name[:3] for name in get_legend_names(ax)] == ["PC2", "PC5"]


def test_tensors_that_need_grad_in_bfloat16(ax):
    torch = pytest.importorskip("torch")
    tokens = torch.from_numpy(X[:16]).bfloat16().requires_grad_()
    assert plot.rgb(tokens, ax=ax).images[0].get_array().shape == (4, 4, 3)
    assert len(plot.scores(FITTED, tokens, tokens[:, 0], ax=ax).collections[0].get_offsets()) == 16
    module = pytest.importorskip("eigenspan.nn").PCA(3).fit(tokens)
    with_module = plot.rgb(tokens, pca=module, ax=ax).images[1].get_array()
    np.testing.assert_allclose(with_module, ax.images[0].get_array(), atol=1e-5)


def test_frames_supply_names(ax):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X[:, :2], columns=["width", "height"])
    kinds = pd.Series(["a", "b"] * 40, name="kind", dtype="category")
    plot.axes(PCA().fit(frame), frame, kinds, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("width", "height")
    assert ax.get_legend().get_title().get_text() == "kind"


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: plot.scores(PCA(1).fit(X), X, ax=ax), "of the 1 that this PCA kept"),
        (lambda ax: plot.scores(FITTED, X, [1, 2], ax=ax), "one value per row"),
        (lambda ax: plot.biplot(FITTED, names="ab", ax=ax), "2 names for 5 columns"),
        (lambda ax: plot.axes(FITTED, ax=ax), "Use biplot"),
        (lambda ax: plot.rgb(X[:17], ax=ax), "Drop any class and register tokens"),
        (lambda ax: plot.rgb(X[:16], mask=[1, 0], ax=ax), "does not broadcast"),
        (lambda ax: plot.rgb(X[:16], mask=False, ax=ax), "3 unmasked tokens"),
        (lambda ax: plot.scores(FITTED, X, ellipses=95, ax=ax), "between 0 and 1"),
        (lambda ax: plot.scores(FITTED, X, X[:, 0], ellipses=True, ax=ax), "needs groups"),
        (lambda ax: plot.scores(FITTED, X.repeat(3, 0), labels=True, ax=ax), "at most 200"),
        (lambda ax: plot.loadings(FITTED, [1, 2], ax=ax), "one value per column"),
        (lambda ax: plot.scree(PCA(), ax=ax), "not fitted"),
    ],
)
def test_bad_requests(ax, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(ax)
