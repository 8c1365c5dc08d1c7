"""Each call of the estimator, `Moments` and the module, beside the nearest calls of the peers."""

import contextlib
import os
import pickle
import tempfile
from functools import partial
from pathlib import Path

import joblib
import numpy as np
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.decomposition import IncrementalPCA

import eigenspan
from eigenspan import PCA, Moments

from . import data
from .harness import OURS, Case
from .peers import SKLEARN, is_installed

# IncrementalPCA takes too long beyond this.
_STREAMED_ROWS = 10_000
_BATCH_ROWS = 500


def _fit_models(X, k):
    """A model of X from each library that takes such data."""
    models = {OURS: PCA(k).fit(X), SKLEARN: SklearnPCA(k).fit(X)}
    if hasattr(X, "numpy") and is_installed("torch_pca"):
        from torch_pca import PCA as TorchPCA

        models["torch-pca"] = TorchPCA(k).fit(X)
    return models


def _bind_method(method, X, k):
    models = _fit_models(X, k)
    given = models[OURS].transform(X) if method == "inverse_transform" else X
    return {name: partial(getattr(model, method), given) for name, model in models.items()}


def _bind_hotelling_t2(X, k):
    ours, theirs = _fit_models(X, k).values()
    return {
        OURS: partial(ours.hotelling_t2, X),
        SKLEARN: lambda: theirs.transform(X) ** 2 @ (1 / theirs.explained_variance_),
    }


def _bind_reconstruction_error(X, k):
    ours, theirs = _fit_models(X, k).values()

    def compute_manually():
        rest = X - theirs.inverse_transform(theirs.transform(X))
        return np.einsum("ij,ij->i", rest, rest)

    return {OURS: partial(ours.reconstruction_error, X), SKLEARN: compute_manually}


def _bind_covariance(X, k):
    if isinstance(X, np.ndarray):
        peer = {"NumPy": lambda: np.cov(X, rowvar=False, dtype=X.dtype)}
    else:
        peer = {"torch": lambda: X.T.cov()}
    return {OURS: partial(eigenspan.covariance, X)} | peer


def _split_batches(X):
    return [X[start : start + _BATCH_ROWS] for start in range(0, len(X), _BATCH_ROWS)]


def _bind_partial_fit(X, k, estimator_type=PCA):
    batches = _split_batches(X[:_STREAMED_ROWS])

    def fit_batches(estimator_type):
        model = estimator_type(k)
        for batch in batches:
            model.partial_fit(batch)
        return model.components_

    return {
        OURS: partial(fit_batches, estimator_type),
        "IncrementalPCA": partial(fit_batches, IncrementalPCA),
    }


def _bind_moments_of(X, k):
    return {OURS: lambda: Moments.of(X).covariance(), "NumPy": lambda: np.cov(X, rowvar=False)}


def _bind_moments_update(X, k):
    batches = _split_batches(X)

    def ours():
        moments = Moments()
        for batch in batches:
            moments.update(batch)
        return moments.covariance()

    return {OURS: ours, "NumPy": lambda: np.cov(np.concatenate(batches), rowvar=False)}


def _bind_module(method, X, k):
    module, peers = eigenspan.nn.PCA(k).fit(X), _fit_models(X, k)
    del peers[OURS]
    ours, theirs, given = {
        "fit": (module.fit, "fit", X),
        "forward": (module, "transform", X),
        "inverse": (module.inverse, "inverse_transform", module(X)),
    }[method]
    calls = {name: partial(getattr(model, theirs), given) for name, model in peers.items()}
    return {OURS: partial(ours, given)} | calls


def _list_forms(method, *forms):
    return {(method, form): partial(_bind_method, method) for form in forms}


# By the call and the form of the data: a function of X and k that gives the implementations.
CALLS = {
    **_list_forms("fit_transform", "NumPy", "float64", "tensor", "pandas", "sparse"),
    **_list_forms("transform", "NumPy", "float64", "float16", "int64", "Fortran order"),
    **_list_forms("transform", "tensor", "pandas", "polars", "sparse"),
    **_list_forms("inverse_transform", "NumPy", "tensor"),
    **_list_forms("score_samples", "NumPy", "tensor"),
    ("hotelling_t2", "NumPy"): _bind_hotelling_t2,
    ("reconstruction_error", "NumPy"): _bind_reconstruction_error,
    ("partial_fit", "NumPy"): _bind_partial_fit,
    ("covariance", "NumPy"): _bind_covariance,
    ("covariance", "float64"): _bind_covariance,
    ("covariance", "tensor"): _bind_covariance,
    ("Moments.of", "NumPy"): _bind_moments_of,
    ("Moments.update", "NumPy"): _bind_moments_update,
    **{(f"nn.PCA.{m}", "tensor"): partial(_bind_module, m) for m in ("fit", "forward", "inverse")},
    ("nn.PCA.partial_fit", "tensor"): lambda X, k: _bind_partial_fit(X, k, eigenspan.nn.PCA),
}


def _compute_reference(call, X, k):
    """What the call should return, from scikit-learn's full SVD in float64."""
    rows = np.asarray(X.toarray() if hasattr(X, "toarray") else X).astype(np.float64)
    if call.startswith(("covariance", "Moments")):
        return np.cov(rows, rowvar=False)
    pca = SklearnPCA(k, svd_solver="full").fit(rows[:_STREAMED_ROWS] if "partial" in call else rows)
    scores = pca.transform(rows)
    references = {
        "partial_fit": lambda: pca.components_,
        ".fit": lambda: pca.components_,
        "inverse": lambda: pca.inverse_transform(scores),
        "score_samples": lambda: pca.score_samples(rows),
        "hotelling_t2": lambda: scores**2 @ (1 / pca.explained_variance_),
        "reconstruction_error": lambda: np.sum((rows - pca.inverse_transform(scores)) ** 2, axis=1),
    }
    return next((compute() for name, compute in references.items() if name in call), scores)


def create_call_case(shape, k, call, form):
    X = data.generate_in_form(form, *shape)
    check = data.create_array_check(_compute_reference(call, X, k))
    implementations = CALLS[call, form](X, k)
    return Case(
        implementations,
        lambda result: check(getattr(result, "components_", result)),
        1,
        checks_peers=False,
    )


def _write_durably(write, path):
    """What it takes for a crash to leave the old file or the new one, as `save` ensures."""
    with path.with_suffix(".new").open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".new").replace(path)


@contextlib.contextmanager
def create_file_case(shape, k, call):
    ours, theirs = _fit_models(data.generate_power_law(*shape), k).values()
    with tempfile.TemporaryDirectory() as directory:
        own, pickled, dumped = (Path(directory, name) for name in ("own", "pickled", "dumped"))
        saves = {
            OURS: partial(ours.save, own),
            "pickle, synced": partial(_write_durably, partial(pickle.dump, theirs), pickled),
            "pickle": lambda: pickled.write_bytes(pickle.dumps(theirs)),
            "joblib": partial(joblib.dump, theirs, dumped),
        }
        for save in saves.values():
            save()
        loads = {
            OURS: partial(eigenspan.load, own),
            "pickle": lambda: pickle.loads(pickled.read_bytes()),
            "joblib": partial(joblib.load, dumped),
        }
        check = data.create_array_check(ours.components_)
        implementations = saves if call == "save" else loads
        yield Case(
            implementations, lambda _: check(eigenspan.load(own).components_), 1, checks_peers=False
        )
