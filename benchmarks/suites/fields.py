"""Single-cell counts against scanpy, and a climate field against xeofs."""

import contextlib
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

import eigenspan

from ..data import compute_reference_variances, create_variance_check, generate_power_law
from ..harness import OURS, Case
from ..peers import is_installed

_SCANPY, _XEOFS = "scanpy.pp.pca", "xeofs"


def _generate_cells(n_cells, n_genes, density=0.07):
    """Log-transformed Poisson counts, whose log rates have 60 factors of decreasing strength."""
    rng = np.random.default_rng(0)
    programs = rng.standard_normal((60, n_genes)) * 0.35 * np.arange(1, 61)[:, None] ** -0.4
    baselines = rng.standard_normal(n_genes)

    def generate_rates(n_rows):
        return np.exp(rng.standard_normal((n_rows, 60)) @ programs + baselines)

    sample, depth = generate_rates(300), density
    for _ in range(20):
        depth *= density / np.mean(-np.expm1(-depth * sample))
    lengths = np.diff([*range(0, n_cells, 5000), n_cells])
    counts = [sparse.csr_matrix(rng.poisson(depth * generate_rates(n))) for n in lengths]
    return sparse.vstack(counts).astype(np.float32).log1p()


@contextlib.contextmanager
def _create_cell_case(settings, is_backed):
    import anndata
    import pandas as pd

    X = _generate_cells(settings.rows(100_000), settings.columns(2000))
    # Some releases of anndata cannot write the default strings of pandas 3.
    indexes = (pd.Index(map(str, range(size)), dtype=object) for size in X.shape)
    loaded = anndata.AnnData(X, *(pd.DataFrame(index=index) for index in indexes))

    def run(compute_pca, adata):
        compute_pca(adata, 50)
        return adata.uns["pca"]["variance"]

    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        adata = loaded
        if is_backed:
            loaded.write_h5ad(path := Path(directory, "cells.h5ad"))
            adata = anndata.read_h5ad(path, backed="r")
            stack.callback(adata.file.close)
        implementations = {OURS: partial(run, eigenspan.anndata.compute_pca, adata)}
        if is_installed("scanpy"):  # It takes no backed matrix, and gets the loaded one.
            import scanpy

            implementations[_SCANPY] = partial(run, scanpy.pp.pca, loaded)
        error = create_variance_check(compute_reference_variances(sparse.csr_array(X), 50))
        yield Case(implementations, error, 3, _SCANPY)


def _create_field_case(settings):
    import xarray as xr

    n_times, n_latitudes, n_longitudes = (48, 15, 30) if settings.small else (720, 150, 300)
    latitudes = np.linspace(-80, 80, n_latitudes)
    longitudes = np.linspace(0, 360, n_longitudes, endpoint=False)
    X = 280 + 50 * generate_power_law(n_times, n_latitudes * n_longitudes)
    is_land = np.outer(np.cos(latitudes / 15), np.sin(longitudes / 25)).ravel() > 0.25
    X[:, is_land] = np.nan
    coordinates = {"time": np.arange(n_times), "lat": latitudes, "lon": longitudes}
    field = xr.DataArray(X.reshape(n_times, n_latitudes, -1), coordinates).chunk(time=60)
    weights = np.cos(np.deg2rad(field.lat))

    def run_eigenspan():
        return eigenspan.xarray.compute_pca(field, 10, feature_weight=weights).explained_variance

    def run_xeofs():
        import xeofs

        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model = xeofs.single.EOF(10, use_coslat=True, random_state=0).fit(field, "time")
            model.components().compute(), model.scores().compute()
        return model.explained_variance()

    implementations = {OURS: run_eigenspan} | ({_XEOFS: run_xeofs} if is_installed("xeofs") else {})
    Y = (X * np.sqrt(weights.to_numpy()).repeat(n_longitudes))[:, ~is_land]
    check = create_variance_check(compute_reference_variances(Y, 10))
    return Case(implementations, lambda variances: check(variances.to_numpy()), 4, _XEOFS)


def list_cases(settings):
    if is_installed("anndata"):
        for name, is_backed in ("in memory", False), ("backed", True):
            create_case = partial(_create_cell_case, settings, is_backed)
            yield f"100k cells × 2,000 genes at 7%, {name}, k=50", create_case
    if is_installed("xarray") and is_installed("dask"):
        yield "720 × 45,000 Dask field with land, k=10", partial(_create_field_case, settings)
