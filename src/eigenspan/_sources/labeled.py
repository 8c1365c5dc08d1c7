"""AnnData and xarray objects: the matrix that they hold, and the labels of its rows and columns."""

from dataclasses import dataclass
from typing import Any

from .base import ColumnNames


@dataclass(frozen=True)
class LabeledMatrix:
    values: Any
    """Anything that `open_source` takes."""
    row_labels: Any = None
    column_labels: Any = None
    """Both are pandas indexes."""

    def get_column_names(self) -> ColumnNames | tuple[()]:
        if self.column_labels is None:
            return ()
        labels = self.column_labels.to_numpy()
        names = tuple(map(str, labels))
        # AnnData numbers unnamed variables with strings.
        is_numbered = all(name == str(index) for index, name in enumerate(names))
        return names, not is_numbered and any(isinstance(label, str) for label in labels)


def unwrap_anndata(adata: Any, layer: str | None = None) -> LabeledMatrix:
    if not hasattr(adata, "var_names"):
        raise TypeError(f"Expected an AnnData, got {type(adata).__name__}.")
    if layer is not None and layer not in adata.layers:
        raise ValueError(f"layer={layer!r} is not one of the layers {list(adata.layers)}.")
    values = adata.X if layer is None else adata.layers[layer]
    if values is None:
        raise ValueError("This AnnData has no X. Pass a layer instead.")
    return LabeledMatrix(values, adata.obs_names, adata.var_names)


def unwrap_xarray(data: Any, pools_axes: bool) -> LabeledMatrix:
    if not hasattr(data, "ndim"):
        raise TypeError(f"Expected a DataArray, got a {type(data).__name__}. Select a variable.")
    if data.ndim > 2 and not pools_axes:
        raise ValueError(
            f"Expected a 2D DataArray of rows, got the dimensions {data.dims}. Use "
            "eigenspan.xarray.compute_pca, or stack the feature dimensions."
        )
    variable, indexes = getattr(data, "variable", data), getattr(data, "indexes", {})
    # `data` would load the whole of a file's variable, and no public attribute tells if it is one.
    is_on_disk = (
        data.ndim == 2 and data.chunks is None and not getattr(variable, "_in_memory", True)
    )
    labels = (indexes.get(dim) for dim in data.dims[:1] + data.dims[-1:])
    return LabeledMatrix(_VariableStore(variable) if is_on_disk else variable.data, *labels)


class _VariableStore:
    """A variable that xarray reads and decodes lazily."""

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        self.chunks = tuple(map(variable.encoding.get("preferred_chunks", {}).get, variable.dims))

    def __getitem__(self, index: tuple[slice, slice]) -> Any:
        return self._variable[index].to_numpy()
