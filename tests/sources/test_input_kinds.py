"""Inputs that must give the result of a plain array, or an error whose advice can be followed."""

import collections
import decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import eigenspan
from eigenspan import PCA, Moments, covariance, load

from ..reference import assert_exact, generate_power_law

pd, pl, pa, torch = map(pytest.importorskip, ["pandas", "polars", "pyarrow", "torch"])

X = (generate_power_law(40, 3) * 10).round(2)
WEIGHTS = np.arange(40) % 3


def create_decimal_table(decimal_type):
    columns = [pa.array([decimal.Decimal(f"{x:.2f}") for x in each], decimal_type) for each in X.T]
    return pa.table(columns, names=list("abc"))


CONVERSIONS = {
    "object frame": lambda: pd.DataFrame(X).astype(object),
    "string frame": lambda: pd.DataFrame(X).astype(str),
    "polars strings": lambda: pl.DataFrame(X).cast(pl.String),
    "string array": lambda: X.astype(str),
    "bytes array": lambda: X.astype(bytes),
    "string lists": lambda: X.astype(str).tolist(),
    "deque of arrays": lambda: collections.deque(X),
    "deque of lists": lambda: collections.deque(X.tolist()),
    "deque of batches": lambda: collections.deque(np.split(X, 4)),
    "decimal64": lambda: create_decimal_table(pa.decimal64(12, 2)),
    "decimal256": lambda: create_decimal_table(pa.decimal256(50, 2)),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_numbers_in_another_container(name):
    assert_exact(PCA().fit(CONVERSIONS[name]()), X)


@pytest.mark.parametrize("kind", ["masked", "dask", "series", "object"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_weights_in_another_container(kind, is_stream):
    weights = {
        "masked": lambda: np.ma.array(WEIGHTS + 7 * (WEIGHTS == 0), mask=WEIGHTS == 0),
        "dask": lambda: pytest.importorskip("dask.array").from_array(WEIGHTS, 7),
        "series": lambda: pd.Series(WEIGHTS),
        "object": lambda: WEIGHTS.astype(object),
    }[kind]()
    assert_exact(PCA().fit(np.split(X, 4) if is_stream else X, sample_weight=weights), X, WEIGHTS)


@pytest.mark.backends("torch", "torch-as-gpu", "torch-cuda")
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "float8_e5m2"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_dtypes_that_torch_barely_supports(backend, tune, dtype):
    tune(small_operations=0)
    dense = backend.array_in(abs(X).round(), dtype)
    values = dense.double().cpu().numpy()
    assert_exact(PCA().fit(dense, sample_weight=WEIGHTS), values, WEIGHTS)
    assert_exact(PCA().partial_fit(dense, sample_weight=WEIGHTS), values, WEIGHTS)
    indices = torch.cartesian_prod(torch.arange(40), torch.arange(3)).T.to(dense.device)
    assert_exact(PCA().fit(torch.sparse_coo_tensor(indices, dense.flatten(), (40, 3))), values)
    if dtype == "uint16":
        assert_exact(
            PCA(device=backend.backend).fit(sparse.csr_array(values.astype(dtype))), values
        )


@pytest.mark.parametrize(
    "labels", [[0, 1, 2], [400.5, 401.0, 401.5], [("a", 1), ("a", 2), ("b", 1)]], ids=str
)
def test_reordered_columns_with_labels_that_are_not_strings(tmp_path, labels):
    frame = pd.DataFrame(X, columns=pd.Index(labels))
    PCA().partial_fit(frame).save(tmp_path / "pca")
    for pca in (PCA().fit(frame), load(tmp_path / "pca")):
        assert not hasattr(pca, "feature_names_in_")
        assert_allclose(pca.transform(frame), pca.transform(pd.DataFrame(X)))
        for method in (pca.transform, pca.partial_fit):
            with pytest.raises(ValueError, match="another order"):
                method(frame.iloc[:, ::-1])


def test_a_series_in_another_order_than_its_frame():
    frame, weights = pd.DataFrame(X, columns=list("abc")), pd.Series(WEIGHTS)
    for data in (frame, [frame]):
        with pytest.raises(ValueError, match=r"another order.*sample_weight.loc\[X.index\]"):
            PCA().fit(data, sample_weight=weights[::-1])
    assert_exact(PCA().fit(frame, sample_weight=weights[::-1].loc[frame.index]), X, WEIGHTS)
    assert_exact(PCA().fit(frame.set_axis(range(100, 140)), sample_weight=weights), X, WEIGHTS)
    with pytest.raises(ValueError, match="mean is a Series whose index is in another order"):
        Moments.from_covariance(frame.cov(), 40, frame.mean()[::-1])


@pytest.mark.parametrize("dtype", ["f4", "i2", "packed"])
@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_a_masked_netcdf_cell_is_nan(tmp_path, dtype):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "data.nc", "w") as dataset:
        dimensions = [dataset.createDimension(*each) for each in (("time", 40), ("site", 3))]
        variable = dataset.createVariable(
            "x", dtype.replace("packed", "i2"), dimensions, fill_value=-999
        )
        if dtype == "packed":
            variable.scale_factor, variable.add_offset = 0.01, 1e7
        variable[:] = np.ma.array(X + 1e7 * (dtype == "packed"), mask=np.arange(120) == 11)
        for method in (PCA().fit, PCA().partial_fit, PCA().fit(X).transform):
            with pytest.raises(ValueError, match="NaN at row 3, column 2"):
                method(variable)
        assert_exact(PCA().fit(variable, sample_weight=WEIGHTS), variable[:].data, WEIGHTS)


def test_a_list_of_masked_rows():
    rows = list(np.ma.array(X, mask=np.arange(120) == 11))
    with pytest.raises(ValueError, match="masked value at row 3, column 2"):
        PCA().fit(rows)


def test_labels_are_not_taken_for_weights():
    x, module = torch.from_numpy(X), eigenspan.nn.PCA(1)
    for method in (module.fit, module.partial_fit, covariance):
        with pytest.raises(TypeError, match="positional"):
            method(x, torch.from_numpy(WEIGHTS))


@pytest.mark.parametrize("second_shape", [(4, 3), (4,), (4, 10, 3)])
def test_a_tuple_of_layer_outputs_is_not_pooled(second_shape):
    hidden = torch.from_numpy(X)
    for method in (Moments().update, PCA().partial_fit, eigenspan.nn.PCA().partial_fit):
        with pytest.raises(TypeError, match="tuple of arrays"):
            method((hidden, torch.ones(second_shape)))
    assert_exact(PCA().fit(hidden.split(16)), X)
    assert_exact(PCA().partial_fit(list(hidden.split(16))), X)
    assert_exact(PCA().partial_fit(tuple(map(tuple, X))), X)


def test_advice_for_a_nested_tensor():
    nested = torch.nested.nested_tensor(
        list(torch.from_numpy(X).split([15, 25])), layout=torch.jagged
    )
    for method in (PCA().fit, Moments().update, eigenspan.nn.pca, eigenspan.nn.PCA().fit(X)):
        with pytest.raises(TypeError, match=r"torch.cat\(x.unbind\(\)\)"):
            method(nested)
    assert_exact(PCA().fit(torch.cat(nested.unbind())), X)


def test_advice_for_a_dtensor(tmp_path, monkeypatch):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        x = DTensor.from_local(torch.from_numpy(X), init_device_mesh("cpu", (1,)), [Shard(0)])
        for method in (PCA().fit, Moments().update, eigenspan.nn.pca):
            with pytest.raises(TypeError, match=r"x.full_tensor\(\)"):
                method(x)
        assert_exact(PCA().fit(x.full_tensor()), X)
    finally:
        torch.distributed.destroy_process_group()


def test_advice_fits_the_input():
    with pytest.raises(ValueError, match=r"reshape\(len\(X\), -1\) if each X\[i\] is one sample"):
        PCA().fit(X.reshape(10, 4, 3))
    with pytest.raises(ValueError, match="For complex PCA, take the SVD"):
        PCA().fit(X * 1j)
    with pytest.raises(ValueError, match=r"row 0, column 1.*Drop that column"):
        PCA().fit(np.where(np.arange(3) == 1, np.nan, X))
    values = np.where(np.arange(120).reshape(40, 3) == 10, np.nan, X)
    for call in (PCA().fit(X).transform, lambda X: PCA().fit_transform(X, sample_weight=WEIGHTS)):
        with pytest.raises(ValueError, match="NaN at row 3, column 1") as error:
            call(values)
        assert "weight" not in str(error.value)


def test_an_unknown_object_is_rejected_without_reading_it():
    class Container:
        shape = (10**9, 5)

        def __len__(self):
            return self.shape[0]

        def __getitem__(self, index):
            pytest.fail("it was read")

    with pytest.raises(TypeError, match="got Container"):
        PCA().fit(Container())


def test_loaded_moments_follow_the_rows_that_are_added(backend, tmp_path):
    Moments.of(X[:20]).save(tmp_path / "moments")
    moments = load(tmp_path / "moments")
    assert isinstance(moments.mean, np.ndarray)
    moments.update(backend.array(X[20:].astype(np.float32)))
    assert backend.holds(PCA(2).fit(moments).components_)


@pytest.mark.parametrize("attributes", [{}, {"shape": (10**6, 50)}])
def test_unknown_object_is_rejected_without_reading_it(attributes):
    methods = {"__len__": lambda self: 10**6, "__getitem__": lambda *_: pytest.fail("It was read.")}
    with pytest.raises(TypeError, match="got Container"):
        PCA(2).fit(type("Container", (), methods | attributes)())
