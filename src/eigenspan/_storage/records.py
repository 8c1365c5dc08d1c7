"""What goes where in a file.

Every stored name is spelled out, so that renaming a field in the code cannot change the format.
"""

import math
import os
import sys
from typing import Any

import numpy as np

from .._backends import HOST, Backend
from .._core.affine import Whitening
from .._core.columns import ColumnTransform
from .._core.imputation import Imputer
from .._core.missing import ObservedMeans
from .._core.model import IMPORTED, PCAModel
from .._core.moments import MomentState, split_mean
from .._core.source import Schema
from .._fit import FitState
from .._options import NO_WHITENING, FitOptions, parse_fit_options, parse_whitening
from .._sources.accumulator import MomentAccumulator, can_merge
from .._sources.encoder import Encoding, StreamEncoder
from .._sources.validation import check_dtype
from . import container
from .atomic import PathLike
from .container import Record, Section

Loaded = MomentAccumulator | tuple[FitState, Whitening]

_NULL = type(None)
# A reader of version 1 would misread a file with any of these.
_VERSION_2_ENTRIES = {
    "moments": ("noise",),
    "options": ("feature_weight", "whiten_power", "missing", "missing_values"),
    "model": ("unknown",),
}
# What is stored for a statistic that an imported model lacks.
_PLACEHOLDERS = {"count": 2.0, "leftover": 0.0, "variances": 1.0, "column_variances": 1.0}


def save_moments(path: PathLike, accumulator: MomentAccumulator) -> None:
    container.write_file(path, create_moments_record(accumulator))


def encode_moments(accumulator: MomentAccumulator) -> bytes:
    return container.write_bytes(create_moments_record(accumulator))


def save_fit(path: PathLike, state: FitState, whitening: Whitening) -> None:
    container.write_file(path, create_fit_record(state, whitening))


def encode_fit(state: FitState, whitening: Whitening) -> bytes:
    return container.write_bytes(create_fit_record(state, whitening))


def load_record(path: PathLike) -> Loaded:
    """What `save_moments` or `save_fit` was given, as NumPy arrays."""
    with container.read_file(path) as header:
        return _read_record(header, None)


def decode_record(content: bytes, output_backend: Backend | None) -> Loaded:
    with container.read_bytes(content) as header:
        return _read_record(header, output_backend)


def decode_arrays(header: str, arrays: dict[str, Any], output_backend: Backend | None) -> Loaded:
    """From a record's header as JSON, and its arrays."""
    with container.read_arrays(header, arrays) as section:
        return _read_record(section, output_backend)


def load_fit(path: PathLike) -> tuple[FitState, Whitening]:
    return _require_fit(load_record(path), repr(os.fspath(path)))


def decode_fit(content: bytes, output_backend: Backend | None) -> tuple[FitState, Whitening]:
    return _require_fit(decode_record(content, output_backend), "The saved state")


def _require_fit(loaded: Loaded, name: str) -> tuple[FitState, Whitening]:
    if isinstance(loaded, MomentAccumulator):
        raise ValueError(
            f"{name} holds Moments, not a fitted PCA. Make one with "
            "PCA(k).fit(eigenspan.load(path)), and save that."
        )
    return loaded


def create_moments_record(accumulator: MomentAccumulator) -> Record:
    return _create_record("moments", accumulator.schema, {"moments": _store_moments(accumulator)})


def create_fit_record(state: FitState, whitening: Whitening) -> Record:
    """With the model if it has been solved, and the moments if the stream is open."""
    rule, scaling, missing, marker, _ = state.options
    options = {
        "n_components": rule,
        "center": scaling.center,
        "standardize": scaling.standardize,
        "whiten": whitening.mode,
        "whiten_eps": whitening.eps,
        "whiten_power": None if whitening.power == 1 else whitening.power,
        "has_feature_weight": scaling.feature_weights is not None or None,
        "feature_weight": scaling.feature_weights,
        "missing": None if missing == "raise" else missing,
        "missing_values": marker,
    }
    sections = {
        "options": options,
        "model": _store_model(state.solved_model),
        "imputer": _store_imputer(state.solved_model and state.solved_model.imputer),
        "moments": _store_moments(state.accumulator),
        "encoding": _store_encoding(state.accumulator and state.accumulator.encoding),
    }
    return _create_record("pca", state.schema, sections)


def _create_record(kind: str, schema: Schema | None, sections: dict[str, Any]) -> Record:
    """A section's arrays become tensors named `section.key`, and the rest goes in the header."""
    header: dict[str, Any] = {"version": 1, "kind": kind, "features": None, "feature_names": None}
    if schema is not None:
        header["features"] = schema.n_features
        header["feature_names" if schema.has_string_names else "feature_labels"] = (
            schema.feature_names
        )
    arrays = {}
    for section, entries in sections.items():
        if entries is not None:
            header[section] = {}
            for key, value in entries.items():
                if getattr(value, "ndim", 0):
                    arrays[f"{section}.{key}"] = value
                elif value is not None or key == "n_components":
                    header[section][key] = value
            if any(entries.get(key) is not None for key in _VERSION_2_ENTRIES.get(section, ())):
                header["version"] = 2
    return Record(header, arrays)


def _read_record(header: Section, output_backend: Backend | None) -> Loaded:
    kind = header.get_value("kind", str)
    if kind not in ("pca", "moments"):
        raise header.make_error("kind", "pca or moments")
    if kind == "moments" and not header.has("features") and not header.has("moments"):
        return MomentAccumulator()
    n_features = header.get_integer("features", 1)
    options, whitening = FitOptions(None), NO_WHITENING
    model = moments = encoding = None
    if kind == "pca":
        options, whitening = _read_options(header.get_section("options"), n_features)
        if header.has("model"):
            model = _read_model(header.get_section("model"), n_features, options)
            if header.has("imputer"):
                imputer = _read_imputer(header.get_section("imputer"), n_features)
                model = model._replace(imputer=imputer)
    if header.has("moments"):
        n_columns = n_features
        if (policy := options.get_policy()) is not None:
            encoding = _read_encoding(header.get_section("encoding"), n_features)
            n_columns = sum(map(len, StreamEncoder(policy).get_columns(encoding)))
        moments = _read_moments(header.get_section("moments"), n_columns)
    statistics = moments or (model and model.columns)
    dtype = statistics.input_dtype if statistics else "float64"
    schema = Schema(n_features, dtype, output_backend, *_read_names(header, n_features))
    accumulator = MomentAccumulator(schema, moments, None, encoding)
    if kind == "moments":
        return accumulator
    is_open = moments is not None or model is None
    return FitState(options, schema, model, accumulator if is_open else None), whitening


def _read_options(stored: Section, n_features: int) -> tuple[FitOptions, Whitening]:
    rule = stored.get_value("n_components", int, float, str, _NULL)
    has_weights, has_marker = stored.get_flag("has_feature_weight"), stored.has("missing_values")
    options = parse_fit_options(
        stored.get_integer("n_components", 0) if isinstance(rule, int) else rule,
        stored.get_value("standardize", bool),
        stored.get_value("center", bool),
        stored.get_array("feature_weight", n_features) if has_weights else None,
        stored.get_value("missing", str) if stored.has("missing") else "raise",
        stored.get_number("missing_values", -sys.float_info.max) if has_marker else math.nan,
    )
    return options, parse_whitening(
        stored.get_value("whiten", bool, str),
        stored.get_number("whiten_eps"),
        stored.get_number("whiten_power") if stored.has("whiten_power") else 1.0,
    )


def _read_names(header: Section, n_features: int) -> tuple[tuple[str, ...] | None, bool]:
    key = "feature_labels" if header.has("feature_labels") else "feature_names"
    names = header.get_value(key, list, _NULL)
    if names is not None and (
        len(names) != n_features or not all(isinstance(n, str) for n in names)
    ):
        raise header.make_error(key, f"{n_features} strings")
    return None if names is None else tuple(names), key == "feature_names"


def _store_mean(total_weight: float, n_rows: int, dtype: str, *mean_parts: Any) -> dict[str, Any]:
    origin, offset = split_mean(*HOST.import_arrays(*mean_parts))
    return {
        "count": float(total_weight),
        "rows": int(n_rows),
        "dtype": dtype,
        "origin": origin,
        "offset": offset,
    }


def _read_mean(
    stored: Section, n_features: int, min_weight: float
) -> tuple[float, int, str, Any, Any]:
    check_dtype(dtype := stored.get_value("dtype", str))
    mean, residual = split_mean(
        *(stored.get_array(key, n_features) for key in ("origin", "offset"))
    )
    return (
        stored.get_number("count", min_weight),
        stored.get_integer("rows", 1),
        dtype,
        mean,
        residual,
    )


def _store_moments(accumulator: MomentAccumulator | None) -> dict[str, Any] | None:
    moments = None if accumulator is None else accumulator.flush().moments
    if moments is None:
        return None
    return _store_mean(*moments[:5]) | {
        "rounding": 0.0,
        "scatter": moments.scatter,
        "has_noise": moments.noise_sums is not None or None,
        "noise": moments.noise_sums,
        "has_probe": moments.probe is not None or None,
        "probe": moments.probe,
    }


def _read_moments(stored: Section, n_features: int) -> MomentState:
    scatter = stored.get_array("scatter", n_features, n_features)
    with HOST.device_context():
        moments = MomentState(
            *_read_mean(stored, n_features, math.ulp(0)),
            squares=HOST.copy_diagonal(scatter),
            scatter=scatter,
            noise_sums=stored.get_array("noise", n_features, minimum=0)
            if stored.get_flag("has_noise")
            else None,
            probe=stored.get_array("probe", 2, n_features)
            if stored.get_flag("has_probe")
            else None,
        )
        # Rounding can leave a constant column's sum of squares just below zero.
        minimum = -1e-3 * (moments.total_weight * moments.shift**2 + np.max(scatter.diagonal()))
        if not can_merge(moments) or np.any(scatter.diagonal() < minimum):
            raise ValueError("moments has a negative variance, or values near float64's limit")
        rounding = stored.get_number("rounding")
        return moments.add_relative_noise(rounding) if rounding else moments


def _store_encoding(encoding: Encoding | None) -> dict[str, Any] | None:
    return encoding and {
        "observed_weight": encoding.observed.weights,
        "missing_weight": encoding.observed.missing_weights,
        "mean": encoding.observed.means,
        "fill": encoding.fills,
        "fill_weight": encoding.fill_weights,
    }


def _read_encoding(stored: Section, n_features: int) -> Encoding:
    weights, missing_weights, fill_weights = (
        stored.get_array(key, n_features, minimum=0)
        for key in ("observed_weight", "missing_weight", "fill_weight")
    )
    observed = ObservedMeans(weights, missing_weights, stored.get_array("mean", n_features))
    return Encoding(observed, stored.get_array("fill", n_features), fill_weights)


def _store_imputer(imputer: Imputer | None) -> dict[str, Any] | None:
    return imputer and {
        "size": 0 if imputer.factors is None else imputer.factors.shape[0],
        "center": imputer.center,
        "inverse_scale": imputer.inverse_scale,
        "factors": imputer.factors,
    }


def _read_imputer(stored: Section, n_features: int) -> Imputer:
    center, size = stored.get_array("center", n_features), stored.get_integer("size", 0, n_features)
    if size == 0:
        return Imputer(center)
    factors = stored.get_array("factors", size, n_features)
    if not (np.max(np.abs(factors)) < 1 and np.linalg.eigvalsh(factors @ factors.T)[-1] < 1):
        raise stored.make_error("factors", "a matrix whose singular values are below 1")
    return Imputer(center, stored.get_array("inverse_scale", n_features, minimum=0), factors)


def _store_model(model: PCAModel | None) -> dict[str, Any] | None:
    if model is None:
        return None
    columns = model.columns
    entries: dict[str, Any] = _store_mean(*columns[1:6]) | {
        "size": model.n_components,
        "leftover": float(model.residual_variance),
        "leftover_unresolved": not model.is_residual_resolved or None,
        "center": columns.center,
        "standardize": columns.scale is not None,
        "solver": model.solver,
        "iterations": model.n_iterations or None,
        "squared_norm": model.get_squared_norm(),
        "components": model.components,
        "variances": model.variances,
        "column_variances": columns.variances,
        "scale": columns.scale,
    }
    if model.solver == IMPORTED:
        entries["column_variances"] = HOST.asarray(columns.variances)
        entries["unknown"] = [key for key in _PLACEHOLDERS if np.isnan(entries[key]).any()]
        entries |= {
            key: np.nan_to_num(entries[key], nan=_PLACEHOLDERS[key]) for key in entries["unknown"]
        }
    return entries


def _restore_unknown(model: PCAModel, keys: list[Any]) -> PCAModel:
    factors = {key: math.nan if key in keys else 1.0 for key in _PLACEHOLDERS}
    model = model._replace(
        variances=model.variances * factors["variances"],
        residual_variance=model.residual_variance * factors["leftover"],
    )
    columns = model.columns._replace(
        total_weight=model.columns.total_weight * factors["count"],
        variances=model.columns.variances * factors["column_variances"],
        total_variance=model.total_variance,
    )
    return model._replace(columns=columns)


def _read_model(stored: Section, n_features: int, options: FitOptions) -> PCAModel:
    n_components = stored.get_integer("size", 0, n_features)
    components = stored.get_array("components", n_components, n_features)
    if not np.all(np.abs(np.einsum("ij,ij->i", components, components) - 1) < 1e-3):
        raise stored.make_error("components", "rows of length 1")
    variances = stored.get_array("variances", n_components, minimum=0)
    if np.any(variances[1:] > variances[:-1]) and not stored.has("unknown"):
        raise stored.make_error("variances", "in descending order")
    is_scaled = stored.get_value("standardize", bool)
    scale = stored.get_array("scale", n_features, minimum=1e-300) if is_scaled else None
    column_variances = stored.get_array("column_variances", n_features, minimum=0)
    weights = options.scaling.feature_weights
    roots = np.sign(column_variances) * (1 if weights is None else weights**0.5)
    columns = ColumnTransform(
        stored.get_value("center", bool),
        *_read_mean(stored, n_features, 1.5),
        scale=scale,
        inverse_scale=roots / (1 if scale is None else scale),
        variances=column_variances,
        total_variance=float(np.sum(column_variances)),
        n_varying=int(np.count_nonzero(column_variances)),
        feature_weights=weights,
    )
    residual, solver = stored.get_number("leftover"), stored.get_value("solver", str)
    is_resolved = not stored.get_flag("leftover_unresolved")
    n_iterations = stored.get_integer("iterations", 0) if stored.has("iterations") else 0
    model = PCAModel(components, variances, residual, columns, solver, is_resolved, n_iterations)
    if stored.has("unknown"):
        model = _restore_unknown(model, stored.get_value("unknown", list))
    has_norm = stored.has("squared_norm")
    return model._replace(squared_norm=stored.get_number("squared_norm") if has_norm else None)
