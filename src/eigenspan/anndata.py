"""PCA of an AnnData, stored where scanpy expects it."""

from typing import Any

import numpy as np

from ._backends import HOST
from ._options import parse_feature_weights
from ._sources.labeled import unwrap_anndata
from ._sources.validation import check_label_order
from .estimator import PCA

__all__ = ["compute_pca"]


def compute_pca(
    adata: Any,
    n_comps: int | float | str | None = 50,
    *,
    layer: str | None = None,
    mask_var: Any = None,
    **options: Any,
) -> PCA:
    """Fit a PCA, and write the slots that `scanpy.pp.pca` writes.

    They are `obsm["X_pca"]` of shape (n_obs, n_comps), `varm["PCs"]` of shape (n_vars, n_comps)
    with zeros for the masked variables, and `uns["pca"]`. A failed call writes nothing.

    Parameters
    ----------
    adata : AnnData
        Its matrix may be dense or sparse, in memory, backed, or a Dask array.
    n_comps : int, or any other `n_components` of `PCA`
    layer : str, optional
        Analyze this layer instead of `X`.
    mask_var : str, boolean array of shape (n_vars,) or False, optional
        The variables to use, or a column of `adata.var` that selects them. The default is
        "highly_variable" if that column exists, as in scanpy. False uses all variables.
    **options
        For `PCA`, such as `standardize`, `feature_weight` or `device`.

    Returns
    -------
    PCA
        The fitted model, whose `transform` takes other cells with the same variables.

    Examples
    --------
    >>> from anndata import AnnData
    >>> adata = AnnData(np.array([[0.0, 0], [3, 4], [6, 8]]))
    >>> pca = compute_pca(adata, 1)
    >>> adata.obsm["X_pca"].round(9).tolist()
    [[-5.0], [0.0], [5.0]]
    """
    matrix = unwrap_anndata(adata, layer)
    if mask_var is None and "highly_variable" in adata.var.columns:
        mask_var = "highly_variable"
    if mask_var is False:
        mask_var = None
    pca = PCA(n_comps, **options).set_output(transform="default")
    if pca.whiten == "zca":
        raise ValueError('whiten="zca" gives no score per component. Pass whiten=True.')
    if mask_var is not None:
        mask = _get_mask(adata, mask_var, pca.feature_weight)
        mask_var = mask_var if isinstance(mask_var, str) else np.array(mask_var)
        pca.feature_weight = mask
    scores: Any = pca.fit_transform(matrix)
    scores = HOST.asarray(scores.compute() if hasattr(scores, "compute") else scores)

    parameters = {
        "zero_center": bool(pca.center),
        "use_highly_variable": isinstance(mask_var, str) and mask_var == "highly_variable",
        "mask_var": mask_var,
    }
    adata.obsm["X_pca"] = scores
    adata.varm["PCs"] = np.array(HOST.asarray(pca.components_).T, order="C")
    adata.uns["pca"] = {
        "params": parameters if layer is None else parameters | {"layer": layer},
        "variance": np.array(HOST.asarray(pca.explained_variance_)),
        "variance_ratio": np.array(HOST.asarray(pca.explained_variance_ratio_)),
    }
    return pca


def _get_mask(adata: Any, mask_var: Any, weights: Any) -> Any:
    """As feature weights, times `weights` if there are any."""
    if isinstance(mask_var, str):
        if mask_var not in adata.var.columns:
            raise ValueError(f"mask_var={mask_var!r} is not a column of adata.var.")
        mask_var = adata.var[mask_var]
    for parameter, vector in ("mask_var", mask_var), ("feature_weight", weights):
        check_label_order(adata.var_names, vector, parameter, "var_names")
    mask = np.asarray(mask_var)
    if mask.dtype != bool or mask.shape != (adata.n_vars,) or not mask.any():
        raise ValueError(
            f"mask_var must hold {adata.n_vars} booleans, one per variable, and not all False; got "
            f"dtype {mask.dtype} and shape {mask.shape}."
        )
    weights = np.ones(mask.shape) if weights is None else parse_feature_weights(weights)
    return weights * mask if weights.shape == mask.shape else weights  # `fit` rejects the latter.
