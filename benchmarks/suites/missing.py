"""Missing cells: mean imputation, iterative imputation, and genotypes in a Zarr store."""

import contextlib
import tempfile
from functools import partial

import numpy as np
import scipy.linalg

from eigenspan import PCA

from ..data import compute_reference_variances, create_variance_check, generate_power_law
from ..harness import OURS, Case
from ..peers import is_installed

_PANEL_WIDTH = 10_000


def _hide_cells(X, fraction):
    is_hidden = np.random.default_rng(1).random(X.shape, np.float32) < fraction
    return np.where(is_hidden, X.dtype.type(np.nan), X)


def _create_mean_case(settings):
    complete = generate_power_law(settings.rows(200_000, 3000), settings.columns(768))
    X = _hide_cells(complete, 0.05)
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0, dtype=np.float64).astype(X.dtype), X)
    return Case(
        {OURS: lambda: PCA(128, missing="mean").fit(X).explained_variance_},
        create_variance_check(compute_reference_variances(filled, 128)),
        target=1 / 1.5,
        against="complete data",
        lower_bounds={"complete data": lambda: PCA(128).fit(complete)},
    )


def _create_iterative_case(settings):
    """The error is how much the RMS error on the hidden cells exceeds statsmodels', relatively."""
    from statsmodels.multivariate.pca import PCA as StatsmodelsPCA

    rng, shape = np.random.default_rng(0), (settings.rows(20_000), 60 if settings.small else 500)
    scores = rng.standard_normal((shape[0], 10)) * np.geomspace(3, 0.5, 10)
    complete = scores @ rng.standard_normal((10, shape[1])) + rng.standard_normal(shape)
    X = _hide_cells(complete, 0.2)

    def impute_with_statsmodels(**options):
        pca = StatsmodelsPCA(X, 10, standardize=False, missing="fill-em", **options)
        return np.asarray(pca.projection)

    def compute_rms_error(imputed):
        return float(np.sqrt(np.mean((imputed - complete)[np.isnan(X)] ** 2)))

    peer_error = compute_rms_error(impute_with_statsmodels(method="eig"))
    return Case(
        {
            OURS: lambda: PCA(10, missing="iterative").fit(X).impute_missing(X),
            "statsmodels fill-em": impute_with_statsmodels,
            "statsmodels fill-em, eig": partial(impute_with_statsmodels, method="eig"),
        },
        lambda imputed: max(0.0, compute_rms_error(imputed) / peer_error - 1),
        target=5,
        against="statsmodels fill-em",
        notes={"statsmodels_rms_error": peer_error},
    )


def _generate_genotypes(n_rows, n_columns, seed):
    """Allele counts of 12 populations that have drifted apart; −1 in 3% of the cells."""
    rng = np.random.default_rng(seed)
    frequencies = rng.uniform(0.05, 0.5, n_columns) + rng.normal(0, 0.03, (12, n_columns))
    frequencies = frequencies.astype(np.float32)[np.arange(n_rows) % 12]
    first, second, missing = rng.random((3, n_rows, n_columns), np.float32)
    counts = (first < frequencies).astype(np.int8) + (second < frequencies)
    return np.where(missing < 0.03, np.int8(-1), counts)


def _impute_and_center(genotypes, dtype):
    values = genotypes.astype(dtype)
    values[genotypes < 0] = np.nan
    values -= np.nanmean(values, axis=0)
    return np.nan_to_num(values, copy=False)


def _fit_with_numpy(store, dtype):
    Y = _impute_and_center(store[:], dtype)
    values, vectors = np.linalg.eigh(Y @ Y.T)
    values, vectors = values[:-11:-1], vectors[:, :-11:-1]
    return values / (len(Y) - 1), (vectors / np.sqrt(values)).T @ Y


@contextlib.contextmanager
def _create_genotype_case(settings):
    import zarr

    n_rows, n_columns = (60, 2 * _PANEL_WIDTH) if settings.small else (2000, 300_000)
    gram = np.zeros((n_rows, n_rows))
    with tempfile.TemporaryDirectory() as directory:
        options = {"shape": (n_rows, n_columns), "chunks": (1000, _PANEL_WIDTH), "dtype": "int8"}
        store = zarr.create_array(directory, **options)
        for start in range(0, n_columns, _PANEL_WIDTH):
            panel = _generate_genotypes(n_rows, _PANEL_WIDTH, start)
            store[:, start : start + _PANEL_WIDTH] = panel
            panel = _impute_and_center(panel, np.float64)
            gram += panel @ panel.T
        expected = scipy.linalg.eigvalsh(gram)[:-11:-1] / (n_rows - 1)
        pca = PCA(10, missing="mean", missing_values=-1)
        yield Case(
            {
                OURS: lambda: pca.fit(store).explained_variance_,
                "NumPy impute + Gram": lambda: _fit_with_numpy(store, np.float64)[0],
                "NumPy impute + Gram, float32": lambda: _fit_with_numpy(store, np.float32)[0],
            },
            create_variance_check(expected),
            target=2,
            against="NumPy impute + Gram",
        )


def list_cases(settings):
    yield "mean, 200k × 768 with 5% missing, k=128", partial(_create_mean_case, settings)
    if is_installed("statsmodels"):
        name = "iterative, 20k × 500 with 20% missing, k=10"
        yield name, partial(_create_iterative_case, settings)
    if is_installed("zarr"):
        name = "2,000 × 300k int8 in Zarr with 3% missing, k=10"
        yield name, partial(_create_genotype_case, settings)
