"""Every method and kind of input against the nearest peer, on shapes that nothing is tuned to."""

from functools import partial

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.preprocessing import StandardScaler

from eigenspan import PCA

from .. import data, methods
from ..harness import OURS, TOLERANCE, Case
from ..peers import SKLEARN, create_sklearn_peers, create_torch_peers, is_installed

SIZES = {"small": (700, 33, 4), "medium": (7000, 110, 12), "large": (90_000, 330, 24)}


def _create_case(X, k, reference, options=None, weights=None, peers=None):
    implementations = {
        OURS: lambda: PCA(k, **options or {}).fit(X, sample_weight=weights).explained_variance_
    }
    implementations |= peers or create_sklearn_peers(X, k)
    if peers is None and not sparse.issparse(X):
        implementations[f"{SKLEARN} full"] = lambda: (
            SklearnPCA(k, svd_solver="full").fit(X).explained_variance_
        )
    singular = np.linalg.svd(
        np.linalg.qr(reference - reference.mean(axis=0), "r"), compute_uv=False
    )
    error = data.create_variance_check(singular[:k] ** 2 / (len(reference) - 1))
    double = getattr(X, "dtype", None) == np.float64
    return Case(implementations, error, 1, tolerance=1e-8 if double else TOLERANCE)


def _compare_form(shape, k, form):
    X = data.generate_in_form(form, *shape)
    peers = (
        create_sklearn_peers(X, k) | create_torch_peers(X.numpy(), k) if form == "tensor" else None
    )
    reference = X.toarray() if sparse.issparse(X) else np.asarray(X)
    return _create_case(X, k, reference.astype(np.float64), peers=peers)


def _compare_all_components(shape):
    X = data.generate_power_law(*shape)
    return _create_case(X, None, X.astype(np.float64))


def _compare_standardized(shape, k):
    X = data.generate_power_law(*shape)

    def fit_pipeline():
        pca = SklearnPCA(k).fit(StandardScaler().fit_transform(X))
        return pca.explained_variance_ * (1 - 1 / len(X))

    reference = X / X.std(axis=0, ddof=1, dtype=np.float64)
    return _create_case(X, k, reference, {"standardize": True}, peers={SKLEARN: fit_pipeline})


def _compare_weighted(shape, k):
    X, weights = data.generate_power_law(*shape), np.arange(shape[0]) % 3
    peers = {"NumPy cov + eigh": lambda: np.linalg.eigh(np.cov(X.T, fweights=weights))[0][::-1]}
    return _create_case(X, k, X.repeat(weights, axis=0).astype(np.float64), None, weights, peers)


def _compare_sizes(settings, small, large):
    first, second = (
        data.generate_power_law(settings.rows(rows), settings.columns(width))
        for rows, width in (small, large)
    )
    lower_bounds = {
        "a tenth of the data, ten times": lambda: [PCA(24).fit(first) for _ in range(10)]
    }
    error = data.create_variance_check(data.compute_reference_variances(second, 24))
    return Case(
        {OURS: lambda: PCA(24).fit(second).explained_variance_},
        error,
        1,
        next(iter(lower_bounds)),
        lower_bounds,
    )


def list_cases(settings):
    forms = [form for form, (package, _) in data.FORMS.items() if is_installed(package)]
    for size, (rows, columns, k) in list(SIZES.items())[: 1 if settings.small else None]:
        shape = settings.rows(rows), settings.columns(columns)
        for form in forms:
            yield f"{size}: fit, {form}", partial(_compare_form, shape, k, form)
        yield f"{size}: fit, all components", partial(_compare_all_components, shape)
        yield f"{size}: fit, standardized", partial(_compare_standardized, shape, k)
        yield f"{size}: fit, weighted", partial(_compare_weighted, shape, k)
        for call, form in methods.CALLS:
            if form in forms:
                yield (
                    f"{size}: {call}, {form}",
                    partial(methods.create_call_case, shape, k, call, form),
                )
        for call in ("save", "load"):
            yield f"{size}: {call}", partial(methods.create_file_case, shape, k, call)
    yield "ten times the rows", partial(_compare_sizes, settings, (90_000, 330), (900_000, 330))
    yield "ten times the columns", partial(_compare_sizes, settings, (600, 40_000), (600, 400_000))
