"""The options that every front end shares, validated once."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from ._backends import HOST
from ._core.affine import Whitening
from ._core.columns import Scaling
from ._core.missing import CellPolicy
from ._core.selection import Rule
from ._core.source import Schema

_BOOLEAN_TYPES = (bool, np.bool_)
NO_WHITENING = Whitening()
_DEFAULT_SCALING = Scaling()


class FitOptions(NamedTuple):
    """What determines a model. Whitening and the device do not: they apply when it is used."""

    rule: Rule
    scaling: Scaling = _DEFAULT_SCALING
    missing: str = "raise"
    marker: float | None = None
    """`missing_values`, unless it is NaN."""
    weight_labels: tuple[str, ...] | None = None
    """The index of a `feature_weight` that is a pandas Series."""

    def get_policy(self) -> CellPolicy | None:
        """None if every cell counts as it is."""
        weights = self.scaling.feature_weights
        is_kept = None if weights is None or HOST.xp.all(weights) else weights > 0
        if self.missing == "raise" and self.marker is None and is_kept is None:
            return None
        return CellPolicy(self.missing, self.marker, is_kept)

    def check_schema(self, schema: Schema) -> None:
        """Raise unless the feature weights suit these columns."""
        weights, labels, names = (
            self.scaling.feature_weights,
            self.weight_labels,
            schema.feature_names,
        )
        if weights is None:
            return
        if weights.shape[0] != schema.n_features:
            raise ValueError(
                f"feature_weight has {weights.shape[0]} entries, but X has {schema.n_features} "
                "features. Pass one weight per column."
            )
        if labels and names and labels != names and set(labels) == set(names):
            raise ValueError(
                "feature_weight is a Series whose index is in another order than X.columns. Align "
                "it with feature_weight.loc[X.columns], or pass feature_weight.to_numpy() if its "
                "positions already match."
            )
        if isinstance(self.rule, int) and self.rule > (n_kept := HOST.xp.count_nonzero(weights)):
            raise ValueError(
                f"n_components={self.rule} must be between 0 and the {n_kept} columns whose "
                "feature_weight is positive. Lower n_components."
            )


def parse_fit_options(
    n_components: Any,
    standardize: Any,
    center: Any,
    feature_weight: Any = None,
    missing: Any = "raise",
    missing_values: Any = math.nan,
) -> FitOptions:
    scaling = _DEFAULT_SCALING
    if center is not True or standardize is not False:
        scaling = Scaling(_parse_flag("center", center), _parse_flag("standardize", standardize))
    rule, labels = parse_rule(n_components), None
    if feature_weight is not None:
        scaling = scaling._replace(feature_weights=parse_feature_weights(feature_weight))
        labels = tuple(map(str, feature_weight.index)) if hasattr(feature_weight, "iloc") else None
    if not isinstance(missing, str) or missing not in ("raise", "mean", "iterative"):
        raise ValueError(f"missing must be 'raise', 'mean' or 'iterative'; got {missing!r}.")
    if missing == "iterative" and not isinstance(rule, int):
        raise ValueError(
            "missing='iterative' needs an integer n_components, the rank of the imputation; got "
            f"{n_components!r}."
        )
    marker = None if missing_values is math.nan else _parse_marker(missing_values)
    return FitOptions(rule, scaling, missing, marker, labels)


def _parse_marker(value: Any) -> float | None:
    if not isinstance(value, numbers.Real) or math.isinf(value):
        raise ValueError(f"missing_values must be NaN or a finite number; got {value!r}.")
    return None if math.isnan(value) else float(value)


def parse_vector(values: Any, name: str) -> Any:
    """A float64 masked array on the host that shares no memory with `values`."""
    try:
        is_foreign = hasattr(values, "__dlpack__") and not hasattr(values, "to_numpy")
        array: Any = np.ma.asarray(HOST.asarray(values) if is_foreign else values)
        return array.astype(np.float64, casting="unsafe" if array.dtype == "O" else "same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None


def parse_feature_weights(values: Any) -> Any:
    """A masked weight is 0."""
    weights = np.asarray(parse_vector(values, "feature_weight").filled(0))
    if weights.ndim != 1:
        raise ValueError(
            f"feature_weight has shape {weights.shape}. Pass one weight per column, in a 1D array."
        )
    if (is_invalid := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ValueError(
            f"feature_weight is {weights[is_invalid][0]:g} at column {is_invalid.argmax()}. Make "
            "each weight finite and not negative; 0 drops a column."
        )
    if not weights.any():
        raise ValueError("feature_weight drops every column. Make at least one weight positive.")
    return weights


def parse_rule(n_components: Any) -> Rule:
    if type(n_components) is int and n_components >= 0:  # Checks against ABCs are slow.
        return n_components
    if n_components is None or (
        isinstance(n_components, str) and n_components in ("mle", "kaiser")
    ):
        return n_components
    if isinstance(n_components, numbers.Real) and not isinstance(n_components, bool):
        if isinstance(n_components, numbers.Integral) and int(n_components) >= 0:
            return int(n_components)
        if 0 < float(n_components) < 1:
            return float(n_components)
    raise ValueError(
        "n_components must be an int that is not negative, a variance fraction between 0 and 1, "
        f"'mle', 'kaiser' or None; got {n_components!r}."
    )


def parse_whitening(whiten: Any, whiten_eps: Any, whiten_power: Any = 1.0) -> Whitening:
    is_default = type(whiten_eps) is type(whiten_power) is float and whiten_power == 1
    if whiten is False and is_default and not whiten_eps:
        return NO_WHITENING
    if not isinstance(whiten, _BOOLEAN_TYPES) and not (isinstance(whiten, str) and whiten == "zca"):
        raise ValueError(f"whiten must be False, True or 'zca'; got {whiten!r}.")
    for name, value in ("whiten_eps", whiten_eps), ("whiten_power", whiten_power):
        if not isinstance(value, (float, numbers.Real)) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a number that is not negative; got {value!r}.")
    mode = whiten if isinstance(whiten, str) else bool(whiten)
    return Whitening(mode, float(whiten_eps), float(whiten_power))


def _parse_flag(name: str, value: Any) -> bool:
    if not isinstance(value, _BOOLEAN_TYPES):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)
