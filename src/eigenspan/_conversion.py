"""Models from plain arrays and from scikit-learn, and to scikit-learn and Faiss."""

import math
from typing import Any

import numpy as np
from sklearn import decomposition
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

from ._backends import HOST
from ._core.affine import Whitening, compute_weight_and_bias, compute_whitening_divisors
from ._core.columns import ColumnTransform, Scaling
from ._core.model import IMPORTED, PCAModel
from ._dtypes import get_output_dtype
from ._fit import FitState
from ._options import FitOptions, parse_vector
from ._sources.base import DEFAULT_OPEN_OPTIONS
from ._sources.opening import open_matrix
from ._utils import import_optional, round_if_integral

# Admits arrays that were saved in float16.
_ORTHONORMALITY_ATOL = 1e-3


def import_arrays(
    components: Any,
    mean: Any,
    variances: Any,
    scale: Any,
    residual_variance: float = math.nan,
    n_samples: float = math.nan,
) -> FitState:
    """What the arguments do not determine is NaN in the model."""
    source = open_matrix(components, DEFAULT_OPEN_OPTIONS)
    (count, n_features), schema = source.shape, source.schema
    block = source.backend.to_dense(source.read_block(slice(0, count)))
    vectors = np.array(HOST.asarray(block, "float64"), order="C")
    with HOST.device_context():
        is_orthonormal = count <= n_features and np.all(
            abs(vectors @ vectors.T - np.eye(count)) < _ORTHONORMALITY_ATOL
        )
    if not is_orthonormal:
        raise ValueError(
            f"components must have orthonormal rows, but those of this {count} × {n_features} "
            "matrix are not. Pass components_, of shape (n_components, n_features), and not its "
            "transpose, loadings or a whitening matrix."
        )
    center = mean is not None
    mean = _read_vector(mean, "mean", n_features, -math.inf) if center else np.zeros(n_features)
    if variances is not None:
        variances = _read_vector(variances, "explained_variance", count, 0.0)
    if scale is not None:
        scale = _read_vector(scale, "scale", n_features, 1e-300)
    variances = np.full(count, math.nan) if variances is None else variances
    residual_variance = 0.0 if count == n_features else residual_variance
    backend = source.backend.float64_backend
    mean, zeros, unknown, scale = backend.for_vector(n_features).import_arrays(
        mean, np.zeros(n_features), np.full(n_features, math.nan), scale
    )
    columns = ColumnTransform(
        center=center,
        total_weight=n_samples,
        n_rows=count + 1 if math.isnan(n_samples) else int(n_samples),
        input_dtype=schema.input_dtype,
        mean=mean,
        mean_residual=zeros,
        scale=scale,
        inverse_scale=None if scale is None else 1 / scale,
        variances=unknown,
        total_variance=float(np.sum(variances)) + residual_variance,
        n_varying=n_features,
    )
    model = PCAModel(backend.asarray(vectors), variances, residual_variance, columns, IMPORTED)
    return FitState(FitOptions(count, Scaling(center, scale is not None)), schema, model)


def _read_vector(values: Any, name: str, size: int, minimum: float) -> Any:
    vector = parse_vector(values, name).filled(math.nan)
    if vector.shape != (size,):
        raise ValueError(f"{name} has shape {vector.shape}, but components needs ({size},).")
    if not np.all(is_valid := np.isfinite(vector) & (vector >= minimum)):
        rule = "" if minimum < 0 else " and positive" if minimum else " and not negative"
        index = is_valid.argmin()
        raise ValueError(f"{name} is {vector[index]:g} at index {index}. It must be finite{rule}.")
    return vector


def import_sklearn(fitted: Any) -> tuple[FitState, Whitening]:
    *scalers, pca = [step for _, step in fitted.steps] if isinstance(fitted, Pipeline) else [fitted]
    kinds = decomposition.PCA | decomposition.IncrementalPCA | decomposition.TruncatedSVD
    if not isinstance(pca, kinds) or [*map(type, scalers)] not in ([], [StandardScaler]):
        raise TypeError(
            "from_sklearn takes scikit-learn's PCA, IncrementalPCA or TruncatedSVD, alone or after "
            f"a StandardScaler in a Pipeline; got {fitted!r:.200}."
        )
    check_is_fitted(pca)
    mean, scale = getattr(pca, "mean_", None), None
    statistics: tuple[float, ...] = ()
    variances = None  # TruncatedSVD's are about the scores' mean, and not of its own model.
    if mean is not None:
        mean, variances, ratios = HOST.import_arrays(
            mean, pca.explained_variance_, pca.explained_variance_ratio_
        )
        n_samples = float(getattr(pca, "n_samples_", None) or pca.n_samples_seen_)
        residual = float(pca.noise_variance_) * (min(n_samples, len(mean)) - len(variances))
        if isinstance(pca, decomposition.IncrementalPCA):  # Its noise is that of the last batch.
            residual = np.sum(variances) * (1 / np.sum(ratios) - 1) if np.any(variances) else 0.0
        statistics = max(float(residual), 0.0), n_samples
    for scaler in scalers:
        offset, scale = scaler.mean_ if scaler.with_mean else None, scaler.scale_
        if mean is not None:
            offset = (0 if offset is None else offset) + mean * (1 if scale is None else scale)
        mean = offset
    state = import_arrays(pca.components_, mean, variances, scale, *statistics)
    if (names := getattr(fitted, "feature_names_in_", None)) is not None:
        state.schema = state.schema._replace(feature_names=tuple(names))
    return state, Whitening(bool(getattr(pca, "whiten", False)))


def export_sklearn(state: FitState, whitening: Whitening) -> Any:
    model, options, schema = state.model, state.options, state.schema
    if options.missing == "iterative":
        raise ValueError(
            "scikit-learn has no transformer for missing='iterative'. For rows without missing "
            "cells, export PCA(n_components).fit(pca.impute_missing(X))."
        )
    dtype, columns = get_output_dtype(model.columns.input_dtype), model.columns
    with model.backend.device_context():
        components, mean, fills, factors, weights = HOST.import_arrays(
            model.components,
            model.get_mean(),
            columns.mean,
            columns.compute_unit_factors(1),
            columns.feature_weights,
        )
    steps, kept = [], slice(None) if weights is None else weights > 0
    if weights is not None and not weights.all():
        steps.append(_create_step(VarianceThreshold(), len(weights), variances_=weights))
    components, mean, n_kept = components[:, kept], mean[kept], columns.n_kept
    if options.missing == "mean":
        for marker in [math.nan] + [options.marker] * (options.marker is not None):
            imputer = SimpleImputer(missing_values=marker).fit(
                np.full((1, n_kept), marker == 0, dtype)
            )
            steps.append(_create_step(imputer, n_kept, statistics_=fills[kept].astype(dtype)))
    if factors is not None:  # The PCA centers, so that sparse input stays sparse.
        steps.append(_create_scaler(factors[kept]))
        mean = mean / factors[kept]
    steps += _create_projection(model, whitening, components.astype(dtype), mean.astype(dtype))
    if whitening.mode == "zca":
        axes = np.array(HOST.asarray(model.components).T, dtype)
        steps.append(
            _create_pca(axes, np.zeros(model.n_components, dtype), np.ones(len(axes), dtype))
        )
    if schema.feature_names is not None and schema.has_string_names:
        steps[0].feature_names_in_ = np.array(schema.feature_names, dtype=object)
    return steps[0] if len(steps) == 1 else make_pipeline(*steps)


def _create_projection(
    model: PCAModel, whitening: Whitening, components: Any, mean: Any
) -> list[Any]:
    """The PCA, and a scaler if scikit-learn's own whitening would differ."""
    dtype, variances = components.dtype, np.asarray(model.variances)
    pca = _create_pca(components, mean, variances.astype(dtype))
    pca.explained_variance_ratio_ = (variances / (model.total_variance or 1.0)).astype(dtype)
    pca.singular_values_ = np.sqrt(variances * (model.columns.total_weight - 1)).astype(dtype)
    pca.noise_variance_ = model.residual_variance / max(1, len(mean) - len(variances))
    if not math.isnan(model.columns.total_weight):
        pca.n_samples_ = round_if_integral(model.columns.total_weight)
    if not whitening.mode:
        return [pca]
    divisors: Any = compute_whitening_divisors(model, whitening)
    if whitening[1:] == Whitening()[1:] and np.all(divisors > np.finfo(dtype).eps):
        return [pca.set_params(whiten=True)]
    components[divisors == 0] = 0
    return [pca, _create_scaler(np.where(divisors > 0, divisors, 1.0))]


def _create_step(step: Any, n_features: int, **attributes: Any) -> Any:
    vars(step).update(attributes, n_features_in_=n_features)
    return step


def _create_scaler(scale: Any) -> Any:
    attributes = {"scale_": scale, "var_": scale**2, "mean_": None}
    return _create_step(StandardScaler(with_mean=False), len(scale), **attributes)


def _create_pca(components: Any, mean: Any, variances: Any) -> Any:
    count, attributes = len(components), {"mean_": mean, "explained_variance_": variances}
    return _create_step(
        decomposition.PCA(count),
        len(mean),
        components_=components,
        n_components_=count,
        **attributes,
    )


def export_faiss(state: FitState, whitening: Whitening, random_rotation: bool, seed: Any) -> Any:
    if state.options.marker is not None:
        raise ValueError(
            f"A faiss.LinearTransform would read missing_values={state.options.marker:g} as a "
            "number. Export PCA(n_components).fit(pca.impute_missing(X)), and give it imputed rows."
        )
    faiss = import_optional("faiss", "faiss")
    with state.model.backend.device_context():
        weight, bias = HOST.import_arrays(*compute_weight_and_bias(state.model, whitening))
    if random_rotation:
        gaussian = np.random.default_rng(seed).standard_normal((len(bias), len(bias)))
        rotation, triangle = np.linalg.qr(gaussian)
        rotation *= np.sign(triangle.diagonal())  # Then it is uniformly distributed.
        weight, bias = rotation @ weight, rotation @ bias
    transform = faiss.LinearTransform(weight.shape[1], weight.shape[0], True)
    for array, vector in (weight, transform.A), (bias, transform.b):
        faiss.copy_array_to_vector(np.ravel(array).astype(np.float32), vector)
    transform.is_trained = True
    transform.set_is_orthonormal()
    return transform
