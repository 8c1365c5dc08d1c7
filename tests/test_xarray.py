"""DataArrays as input, and `compute_pca` on fields."""

import collections

import numpy as np
import pytest

from eigenspan import PCA

from .reference import assert_exact, generate_power_law

xr = pytest.importorskip("xarray")
compute_pca = pytest.importorskip("eigenspan.xarray").compute_pca

X = generate_power_law(24, 300) + 280
LATITUDES = np.linspace(-90, 90, 15, dtype=np.float32)
IS_LAND = np.arange(300).reshape(15, 20) % 7 < 2
FIELD = xr.DataArray(
    np.where(IS_LAND, np.nan, X.reshape(24, 15, 20)),
    {"time": np.arange(24) + 2000, "lat": LATITUDES, "lon": np.arange(20) * 18.0},
).assign_coords(basin=(("lat", "lon"), 1 * IS_LAND), depth=5.0)
TABLE = xr.DataArray(X, {"time": FIELD.time, "station": np.arange(300) / 2})


def make_lazy(data, chunks, counts):
    def count(chunk, block_id=None):
        counts[block_id] += 1
        return chunk

    pytest.importorskip("dask")
    array = data.chunk(chunks).data
    return data.copy(data=array.map_blocks(count, meta=array._meta))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_fit_and_transform(is_lazy):
    counts = collections.Counter()
    table = make_lazy(TABLE, {"time": 10}, counts) if is_lazy else TABLE
    pca = PCA(3).fit(table)
    scores = pca.transform(table)
    assert set(counts.values()) == ({3} if is_lazy else set())
    assert_exact(pca, X)
    np.testing.assert_allclose(np.asarray(scores), pca.transform(X), atol=1e-10)
    with pytest.raises(ValueError, match="In another order"):
        pca.transform(table[:, ::-1])


def test_variable_of_a_file_is_not_loaded(tmp_path):
    pytest.importorskip("netCDF4")
    TABLE.rename("height").to_netcdf(tmp_path / "table.nc")
    with xr.open_dataarray(tmp_path / "table.nc") as table:
        assert_exact(PCA(3).fit(table), X)
        assert not table.variable._in_memory


@pytest.mark.parametrize("chunks", [None, {"time": 10}, {"lat": 4, "lon": 7}], ids=str)
def test_field_with_land_and_latitude_weights(chunks):
    counts, weights = collections.Counter(), np.cos(np.deg2rad(FIELD.lat))
    assert weights.min() < 0
    field = FIELD.transpose("lat", "time", "lon")
    result = compute_pca(
        make_lazy(field, chunks, counts) if chunks else field, 3, feature_weight=weights[::-1]
    )
    Y = (FIELD * np.sqrt(weights.clip(0).astype(float))).to_numpy()[:, ~IS_LAND]
    expected = PCA(3).fit(Y)
    assert set(counts.values()) == ({4} if chunks else set())  # The last is for the scores.
    assert (result.components.dims, result.scores.dims) == (
        ("mode", "lat", "lon"),
        ("time", "mode"),
    )
    assert result.drop_vars("mode").coords.identical(FIELD.coords)
    assert result.mode.values.tolist() == [1, 2, 3] and not result.chunks
    assert np.all(result.components.isnull() == IS_LAND)
    np.testing.assert_allclose(
        result.components.values[:, ~IS_LAND], expected.components_, atol=1e-9
    )
    np.testing.assert_allclose(result.scores, expected.transform(Y), atol=1e-9)
    np.testing.assert_allclose(result.explained_variance, expected.explained_variance_)
    np.testing.assert_allclose(result.explained_variance_ratio, expected.explained_variance_ratio_)


def test_several_sample_dimensions():
    field = xr.DataArray(X.reshape(4, 6, 300), dims=("member", "year", "cell"))
    result = compute_pca(field, 0.5, sample_dim=["member", "year"], whiten=True)
    expected = PCA(0.5, whiten=True).fit_transform(X)
    np.testing.assert_allclose(result.scores, expected.reshape(4, 6, -1), atol=1e-9)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("marker", [np.nan, -999.0])
def test_cell_that_is_sometimes_missing(is_lazy, marker):
    field = FIELD.copy()
    field[0, 4, 1] = np.nan
    filled, field = field.fillna(field.mean("time")), field.fillna(marker)
    field = make_lazy(field, {"time": 10}, collections.Counter()) if is_lazy else field
    with pytest.raises(ValueError, match="NaN at row 0") as error:
        compute_pca(field, 2, missing_values=marker)
    assert "{'time': 0, 'lat': 4, 'lon': 1}" in error.value.__notes__[-1]
    result = compute_pca(field, 2, missing="mean", missing_values=marker)
    xr.testing.assert_allclose(result, compute_pca(filled, 2), atol=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PCA().fit(FIELD), "eigenspan.xarray.compute_pca"),
        (lambda: PCA().fit(FIELD.to_dataset(name="sst")), "Select a variable"),
        (lambda: compute_pca(FIELD.to_dataset(name="sst"), 2), "to_dataarray"),
        (lambda: compute_pca(FIELD, 2, sample_dim="year"), "sample_dim='year'"),
        (lambda: compute_pca(FIELD, 2, feature_weight=FIELD.time), "does not broadcast"),
        (lambda: compute_pca(FIELD, 2, feature_weight=LATITUDES), "does not broadcast"),
        (lambda: compute_pca(FIELD, 2, feature_weight=FIELD.lon[1:]), "feature_weight is nan"),
        (lambda: compute_pca(FIELD[:0], 2), "n_samples=0"),
        (lambda: compute_pca(FIELD * np.nan, 2), "Every cell"),
        (lambda: compute_pca(FIELD.rename(lon="mode"), 2), "Rename"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_matches_eofs_on_pacific_sst():
    examples = pytest.importorskip("eofs.examples")
    sst = xr.load_dataset(examples.example_data_path("sst_ndjfm_anom.nc")).sst.astype(float)
    weights = np.cos(np.deg2rad(sst.latitude.astype(float)))
    solver = pytest.importorskip("eofs.xarray").Eof(sst, weights=np.sqrt(weights.values)[:, None])
    result, patterns = compute_pca(sst, 10, feature_weight=weights), solver.eofs(neofs=10).values
    signs = np.sign(np.nansum(patterns * result.components.values, axis=(1, 2)))
    assert np.isnan(patterns).any()
    np.testing.assert_allclose(result.components * signs[:, None, None], patterns, atol=1e-10)
    np.testing.assert_allclose(result.scores * signs, solver.pcs(npcs=10), atol=1e-9)
    np.testing.assert_allclose(result.explained_variance, solver.eigenvalues(10), rtol=1e-10)
    np.testing.assert_allclose(result.explained_variance_ratio, solver.varianceFraction(10))
