"""Fits of data that has dropped columns or missing cells, in terms of fits of complete data."""

import math
import warnings
from typing import Any

from ._backends import HOST
from ._core import iterative
from ._core.affine import BlockFormat
from ._core.columns import Scaling
from ._core.imputation import Imputer, create_imputer
from ._core.missing import CellPolicy, ObservedMeans
from ._core.model import PCAModel
from ._core.pca import fit_moments, fit_source
from ._core.row_functions import create_filler
from ._core.selection import Rule, select_components
from ._core.source import BlockSource
from ._sources.accumulator import MomentAccumulator
from ._sources.cached import cache_if_small
from ._sources.dense import DenseSource
from ._sources.encoder import StreamEncoder
from ._sources.prepared import FilledSource, SelectedSource, observe_source
from ._sources.validation import REPLACE_OR_DROP


def fit_blocks(source: BlockSource, rule: Rule, scaling: Scaling, policy: CellPolicy) -> PCAModel:
    kept, scaling = policy.get_kept_indices(source.shape[1]), _drop_zero_weights(scaling)
    select_components(rule, source.weights.total, kept.shape[0])  # Raises before the first pass.
    observed, marker = observe_source(source, policy), policy.get_marker(source.schema.input_dtype)
    selected = observed.select(kept)
    with source.backend.device_context():
        source = source if policy.is_kept is None else SelectedSource(source, kept)
        filled = source = cache_if_small(source)
        if has_missing := bool(HOST.xp.any(selected.missing_weights)):
            filled = FilledSource(source, Imputer(selected.means), marker)
        filled.diagonal_moments = selected.compute_filled_moments(filled)
        model = fit_source(filled, rule, scaling)
        if policy.missing == "iterative" and has_missing:
            model = _iterate(source, marker, scaling, model)
        elif policy.missing == "iterative":
            imputer = create_imputer(model.columns, model.variances, model.components)
            model = model._replace(imputer=imputer)
    return _complete_model(model, policy, observed)


def _iterate(
    source: BlockSource, marker: float | None, scaling: Scaling, start: PCAModel
) -> PCAModel:
    """The model is the exact PCA of the data as its own imputer fills it."""
    imputer, n_iterations, change = source.backend.run_with_serial_products(
        iterative.find_imputer, source, marker, scaling, start
    )
    if not change <= iterative.TOLERANCE:
        from sklearn.exceptions import ConvergenceWarning

        warnings.warn(
            f"missing='iterative' did not converge in {n_iterations} rounds: the last changed the "
            f"fitted values by {change:.1e} standard deviations. Lower n_components, or drop the "
            "rows and columns that are mostly missing.",
            ConvergenceWarning,
            stacklevel=6,
        )
    model = fit_source(FilledSource(source, imputer, marker), start.n_components, scaling)
    return model._replace(n_iterations=n_iterations, imputer=imputer)


def fit_stream(
    accumulator: MomentAccumulator, rule: Rule, scaling: Scaling, policy: CellPolicy
) -> PCAModel:
    moments, observed = StreamEncoder(policy).decode(accumulator)
    model = fit_moments(moments, rule, _drop_zero_weights(scaling))
    return _complete_model(model, policy, observed)


def _drop_zero_weights(scaling: Scaling) -> Scaling:
    weights = scaling.feature_weights
    return scaling if weights is None else scaling._replace(feature_weights=weights[weights > 0])


def _complete_model(model: PCAModel, policy: CellPolicy, observed: ObservedMeans) -> PCAModel:
    """From the model of the kept and filled columns, that of the input."""
    if HOST.xp.any(observed.missing_weights[policy.get_kept_indices(observed.means.shape[0])]):
        model = model._replace(n_iterations=max(1, model.n_iterations))
    if policy.is_kept is None:
        return model
    with model.backend.device_context():
        return model.insert_dropped_columns(policy.is_kept, observed.means)


def impute_sparse(matrix: Any, source: DenseSource, model: PCAModel, policy: CellPolicy) -> Any:
    """A SciPy matrix of the same class, with its stored missing cells filled."""
    from ._backends.scipy_sparse import create_csr_view, get_sparse_backend

    backend = get_sparse_backend(HOST)
    values, indices, pointers = HOST.get_csr_parts(matrix) or (None,) * 3
    block = create_csr_view(values, indices, pointers, matrix.shape[1])
    with model.backend.device_context():
        filler = create_filler(model, policy, BlockFormat(backend, source.schema.input_dtype, True))
        filled = filler.fill(block) if block.shape[0] else block
        if not backend.compute_magnitude_bound(filled) < math.inf:
            source.raise_non_finite_error(REPLACE_OR_DROP, policy)
    return type(matrix)(filled, copy=True)
