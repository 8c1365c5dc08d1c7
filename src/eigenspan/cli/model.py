"""A fitted PCA, as the commands use it."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from .. import _fit
from .._core.affine import Whitening
from .._core.model import PCAModel
from .._core.row_functions import create_transform
from .._options import parse_fit_options
from .._sources import open_source
from .._sources.base import OpenOptions
from .._storage import load_fit, save_fit
from .._utils import print_note, round_if_integral
from ..summary import get_feature_names, summarize

_ARRAYS = {
    "explained_variance": PCAModel.get_variances,
    "explained_variance_ratio": PCAModel.compute_variance_ratios,
    "singular_values": PCAModel.compute_singular_values,
    "components": PCAModel.get_components,
    "loadings": PCAModel.compute_loadings,
    "mean": PCAModel.get_mean,
    "scale": PCAModel.get_scale,
}


class Model:
    """`eigenspan.plot` accepts `state`."""

    def __init__(self, state: _fit.FitState, whitening: Whitening) -> None:
        self.state, self._whitening = state, whitening
        self.feature_names = get_feature_names(state)
        self.has_names = self.feature_names is state.schema.feature_names
        self.component_names = [f"PC{index + 1}" for index in range(state.model.n_components)]
        self.score_names = self.feature_names if whitening.mode == "zca" else self.component_names
        self.imputes = state.options.missing != "raise"

    @classmethod
    def fit(cls, matrix: Any, weights: Any, names: tuple | None, args: Namespace) -> "Model":
        """Fit an array, a sparse matrix or a store, with the parsed options of `eigenspan fit`."""
        options = parse_fit_options(args.k, args.standardize, True, missing=args.impute or "raise")
        with warnings.catch_warnings(record=True) as caught:
            state = _fit.fit(open_source(matrix, OpenOptions(weights, args.device)), options)
        for warning in caught:
            print_note(f"Warning: {warning.message}")
        schema = state.schema._replace(feature_names=names)
        return cls(_fit.FitState(options, schema, state.model), Whitening(args.whiten))

    @classmethod
    def load(cls, path: Path) -> "Model":
        return cls(*load_fit(path))

    def save(self, path: Path) -> None:
        save_fit(path, self.state, self._whitening)

    def transform(self, values: Any, device: str | None) -> Any:
        return self.state.apply(create_transform, values, self._whitening, device)

    def __str__(self) -> str:
        return str(summarize(self.state))

    def get_attributes(self) -> dict[str, Any]:
        """Return the estimator's attributes, keyed without the trailing underscore."""
        model = self.state.model
        return {
            "n_samples": round_if_integral(model.get_total_weight()),
            "n_features_in": model.n_features,
            "n_components": model.n_components,
            "rank": model.rank,
            "solver": model.solver,
            "feature_names_in": self.feature_names,
            "noise_variance": model.compute_noise_variance()
            if model.is_residual_resolved
            else None,
        } | {key: self.state.export(derive) for key, derive in _ARRAYS.items()}
