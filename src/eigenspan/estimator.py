"""The scikit-learn estimator."""

import copy
import math
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError

from . import _fit, rotation, statistics
from ._backends import Array, get_backend
from ._core import row_functions
from ._core.affine import Whitening, compute_weight_and_bias
from ._core.model import PCAModel
from ._fit import FitState
from ._options import NO_WHITENING, FitOptions, parse_fit_options, parse_rule, parse_whitening
from ._sources import open_source
from ._sources.base import OpenOptions
from ._sources.opening import reject_tuple_of_arrays
from ._utils import round_if_integral

if TYPE_CHECKING:
    from .summary import Summary


class _FittedAttribute:
    """A result of the fit. Assigning it would not change `transform`, so that raises.

    A subclass may use the names that scikit-learn's PCA does not have for attributes of its own.
    """

    def __init__(self, get_value: Callable[[FitState], Any], is_extension: bool = False) -> None:
        self._get_value, self._is_extension = get_value, is_extension

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, pca: "PCA | None", owner: type | None = None) -> Any:
        if pca is None:
            return self
        if self._is_extension and self._name in vars(pca):
            return vars(pca)[self._name]
        return self._get_value(get_fit_state(pca))

    def __set__(self, pca: "PCA", value: Any) -> None:
        if not self._is_extension or type(pca) is PCA:
            raise AttributeError(
                f"{self._name} cannot be assigned. To flip a sign, drop a component or restore "
                "saved arrays, pass edited copies to PCA.from_components."
            )
        pca.__dict__[self._name] = value


def _export_array(derive: Callable[[PCAModel], Array], is_extension: bool = False) -> Any:
    return _FittedAttribute(lambda state: state.export(derive), is_extension)


def _get_sample_count(state: FitState) -> float:
    return round_if_integral(state.total_weight)


def _get_feature_names(state: FitState) -> Any:
    if state.schema.feature_names is None or not state.schema.has_string_names:
        raise AttributeError("feature_names_in_ exists only after a fit on named columns.")
    return np.array(state.schema.feature_names, dtype=object)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Exact principal component analysis, for any array on any device.

    A drop-in replacement for `sklearn.decomposition.PCA`. Results follow the input's library,
    device and dtype, and fitted attributes follow the fitted data's.

    Parameters
    ----------
    n_components : int, float, "mle", "kaiser" or None
        How many components to keep: that many, enough for that fraction of the variance, Minka's
        estimate, those above the mean eigenvalue, or min(n_samples, n_features).
    whiten : bool or "zca"
        Scale the scores to unit variance. "zca" then rotates them back to n_features columns.
    whiten_eps : float
        This fraction of the largest variance is added to each variance before whitening.
    whiten_power : float
        Whitening divides the scores by variance ** (whiten_power / 2), so 0.5 whitens halfway.
    standardize : bool
        Divide each column by its standard deviation (divisor n − 1) first. With `center=False`
        that is its root mean square, as in R's `prcomp`.
    center : bool
        Subtract the mean first. Otherwise `mean_` is 0 and the variances are σ²/(n − 1).
    feature_weight : array of shape (n_features,), optional
        Analyze √w·(X − mean) / scale. A weight of 0 drops a column, even if it holds NaN.
    missing : {"raise", "mean", "iterative"}
        What a missing cell becomes: an error, its column's observed mean, or the estimate of
        regularized iterative PCA, which needs an integer `n_components` and rereadable data.
    missing_values : float
        A value that marks a missing cell, as NaN, nulls and masks always do.
    device : {None, "cpu", "cuda", "cuda:N", "auto"}
        Where to compute. None computes where the data is; "cuda" sends host data through the GPU
        block by block; "auto" does so if there is one.
    copy, svd_solver, tol, iterated_power, n_oversamples, power_iteration_normalizer, random_state
        Accepted as in scikit-learn. Every result is exact, so they change nothing.

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
        Orthonormal rows. Like the variances, they describe (X − `mean_`) / `scale_`.
    explained_variance_ : array of shape (n_components,)
        Descending, and 0 for a null direction.
    explained_variance_ratio_ : array of shape (n_components,)
        Fractions of the total variance.
    singular_values_ : array of shape (n_components,)
        The square roots of the variances times n_samples − 1.
    loadings_ : array of shape (n_features, n_components)
        `components_.T * sqrt(explained_variance_)`.
    mean_ : array of shape (n_features,)
        Zeros if `center` is false.
    scale_ : array of shape (n_features,)
        The standard deviations if `standardize` is true. Otherwise 1, as for a constant column.
    noise_variance_ : float
        The residual variance, divided by n_features − n_components.
    n_components_ : int
        How many components were kept.
    rank_ : int
        How many of those are not null.
    n_samples_ : int or float
        The total weight of the rows.
    n_samples_seen_ : int or float
        The same, under IncrementalPCA's name.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : array of shape (n_features,)
        Only after a fit on a frame with named columns.
    n_iter_ : int
        Rounds of iterative imputation, or 0 if none was needed.
    solver_ : {"covariance", "gram", "matrix_free", "imported"}
        What computed the components.

    Examples
    --------
    >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
    >>> pca.components_
    array([[0.6, 0.8]])
    >>> pca.transform([[6, 8]])
    array([[5.]])
    """

    # With metadata routing, a pipeline's weights do not come here unless they are requested.
    __metadata_request__fit: ClassVar = {"sample_weight": False}
    __metadata_request__partial_fit: ClassVar = {"sample_weight": False}
    # Subclasses are free to use any other private name.
    _eigenspan_state: FitState | None = None

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        whiten: bool | str = False,
        whiten_eps: float = 0.0,
        whiten_power: float = 1.0,
        standardize: bool = False,
        center: bool = True,
        feature_weight: Any = None,
        missing: str = "raise",
        missing_values: float = math.nan,
        device: Any = None,
        copy: bool = True,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.whiten_eps = whiten_eps
        self.whiten_power = whiten_power
        self.standardize = standardize
        self.center = center
        self.feature_weight = feature_weight
        self.missing = missing
        self.missing_values = missing_values
        self.device = device
        self.copy = copy
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit afresh, and solve at once.

        Parameters
        ----------
        X : array, sparse matrix, frame, store or Dask array of shape (n_samples, n_features)
            Or an iterable of such batches, or a `Moments`.
        y : ignored
        sample_weight : array of shape (n_samples,), optional
            Frequencies: 2 is the row twice. A row of weight 0 may hold NaN.

        Returns
        -------
        self
        """
        options = _parse_options(self)
        self._eigenspan_state = _fit.fit(
            open_source(X, OpenOptions(sample_weight, self.device)), options
        )
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of any size. The result equals one `fit`, and is solved when first read.

        Several threads may call it at once.

        Parameters
        ----------
        X : as for `fit`, but not a tuple of arrays
        y : ignored
        sample_weight : array of shape (n_samples,), optional

        Returns
        -------
        self
        """
        reject_tuple_of_arrays(X, "partial_fit")
        options = _parse_options(self)
        source = open_source(X, OpenOptions(sample_weight, self.device))
        with self.__dict__.setdefault("_eigenspan_lock", threading.RLock()):
            self._eigenspan_state = _fit.partial_fit(self._eigenspan_state, source, options)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Call `fit` and then `transform`. X cannot be an iterable of batches or a `Moments`."""
        options = _parse_options(self)
        source = open_source(X, OpenOptions(sample_weight, self.device))
        source.check_has_rows("fit_transform")
        state = _fit.fit(source, options)
        scores = state.apply_to(row_functions.create_transform, source, get_whitening(self))
        self._eigenspan_state = state
        return scores

    def transform(self, X: Any) -> Array:
        """Project rows onto the components.

        Parameters
        ----------
        X : array, sparse matrix, frame, store or Dask array of shape (n_samples, n_features)

        Returns
        -------
        array of shape (n_samples, n_components), or (n_samples, n_features) for "zca"
        """
        return get_fit_state(self).apply(
            row_functions.create_transform, X, get_whitening(self), self.device
        )

    def inverse_transform(self, X: Any) -> Array:
        """Map scores back to rows, in the data's units.

        Parameters
        ----------
        X : array of the shape that `transform` returns

        Returns
        -------
        array of shape (n_samples, n_features)
        """
        return get_fit_state(self).apply(
            row_functions.create_inverse, X, get_whitening(self), self.device
        )

    def impute_missing(self, X: Any) -> Any:
        """Fill the missing cells, and leave the observed ones as they are.

        With `missing="mean"` they get the fitted means. Otherwise each row's are estimated from its
        observed cells.

        Parameters
        ----------
        X : as for `transform`

        Returns
        -------
        array of shape (n_samples, n_features)
            A SciPy sparse matrix stays one.

        Examples
        --------
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).impute_missing([[9, np.nan]])
        array([[ 9., 12.]])
        """
        return get_fit_state(self).impute(X, self.device)

    def score_samples(self, X: Any) -> Array:
        """Return each row's log-likelihood under probabilistic PCA, of shape (n_samples,)."""
        return get_fit_state(self).apply(
            row_functions.create_log_likelihood, X, NO_WHITENING, self.device
        )

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        scores: Any = self.score_samples(X)
        scores = scores.compute() if hasattr(scores, "compute") else scores
        backend = get_backend(scores).float64_backend
        return float(backend.xp.mean(backend.asarray(scores, "float64")))

    def reconstruction_error(self, X: Any) -> Array:
        """Return each row's sum of squared residuals in the data's units, of shape (n_samples,)."""
        return get_fit_state(self).apply(
            row_functions.create_reconstruction_error, X, NO_WHITENING, self.device
        )

    def hotelling_t2(self, X: Any) -> Array:
        """Return each row's sum of squared scores over variances, of shape (n_samples,).

        Null directions are skipped.
        """
        return get_fit_state(self).apply(
            row_functions.create_hotelling_t2, X, NO_WHITENING, self.device
        )

    def compute_squared_prediction_error(self, X: Any) -> Array:
        """Return each row's squared distance from the model (SPE, or Q), of shape (n_samples,).

        Unlike `reconstruction_error` it is in the scaled and weighted units, and it includes any
        distance along a null component.

        Examples
        --------
        >>> PCA(1).fit([[0, 0], [1, 0], [2, 0]]).compute_squared_prediction_error([[5, 3]])
        array([9.])
        """
        create = statistics.create_squared_prediction_error
        return get_fit_state(self).apply(create, X, NO_WHITENING, self.device)

    def compute_squared_cosines(self, X: Any) -> Array:
        """Return the fraction of each row's squared distance from the mean along each component.

        The shape is (n_samples, n_components). A row at the mean and a null component get 0.

        Examples
        --------
        >>> PCA(1).fit([[0, 0], [1, 0], [2, 0]]).compute_squared_cosines([[5, 3]])
        array([[0.64]])
        """
        create = statistics.create_squared_cosines
        return get_fit_state(self).apply(create, X, NO_WHITENING, self.device)

    def compute_contributions(self, X: Any) -> Array:
        """Return each row's fraction of each component's variance: (n_samples, n_components).

        Over the fitted rows, times their `sample_weight`, a column sums to 1 unless it is null.

        Examples
        --------
        >>> X = [[0, 0], [1, 0], [2, 0]]
        >>> PCA(1).fit(X).compute_contributions(X).ravel()
        array([0.5, 0. , 0.5])
        """
        create = statistics.create_contributions
        return get_fit_state(self).apply(create, X, NO_WHITENING, self.device)

    def compute_control_limits(self, alpha: float = 0.05) -> statistics.ControlLimits:
        """Return the limits of `hotelling_t2` and `compute_squared_prediction_error`.

        Parameters
        ----------
        alpha : float
            The probability that a new row of normally distributed data exceeds a limit.

        Returns
        -------
        named tuple of the floats `hotelling_t2` and `squared_prediction_error`

        Examples
        --------
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> round(PCA(2).fit(X).compute_control_limits().hotelling_t2, 2)
        6.3
        """
        return statistics.compute_control_limits(get_fit_state(self).model, alpha)

    def rotate_loadings(self, method: str = "varimax") -> rotation.RotatedLoadings:
        """Return `loadings_` rotated toward simple structure. The model does not change.

        Parameters
        ----------
        method : {"varimax", "promax"}
            Orthogonal, with Kaiser's normalization, or oblique, with the power 4.

        Returns
        -------
        named tuple
            `loadings` of shape (n_features, n_components), which is `loadings_ @ rotation`;
            `rotation`; and `variances`, the descending column sums of the squared loadings.

        Examples
        --------
        >>> pca = PCA().fit([[2, 2], [-2, -2], [1, -1], [-1, 1]])
        >>> pca.rotate_loadings().variances.round(3)
        array([3.333, 3.333])
        """
        state = get_fit_state(self)
        loadings, matrix, variances = rotation.rotate_loadings(state.model, method)
        return rotation.RotatedLoadings(
            state.convert(lambda _: loadings),
            state.convert(lambda _: matrix),
            state.convert(lambda _: variances),
        )

    def get_covariance(self) -> Array:
        """Return the covariance under probabilistic PCA, of shape (n_features, n_features)."""
        return get_fit_state(self).convert(PCAModel.compute_covariance)

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`. Raises ValueError if there is none."""
        return get_fit_state(self).convert(PCAModel.compute_precision)

    def as_affine(self) -> tuple[Array, Array]:
        """Return `weight` and `bias` such that `transform(X)` is `X @ weight.T + bias`.

        At a large offset, `transform` is more accurate than this form in float32.

        Returns
        -------
        weight : array of shape (n_outputs, n_features)
        bias : array of shape (n_outputs,)
        """
        state = get_fit_state(self)
        with state.model.backend.device_context():
            weight, bias = compute_weight_and_bias(state.model, get_whitening(self))
        return state.convert(lambda _: weight * 1), state.convert(lambda _: bias)

    def truncate(self, n_components: int | float) -> Self:
        """Return a smaller model, without fitting again.

        Parameters
        ----------
        n_components : int or float
            That many components, or enough for that fraction of the variance.
        """
        rule = parse_rule(n_components)
        if not isinstance(rule, int | float):
            raise ValueError(f"truncate takes an int or a variance fraction; got {rule!r}.")
        smaller = copy.copy(self)
        smaller.n_components, smaller._eigenspan_state = rule, get_fit_state(self).truncate(rule)
        return smaller

    @classmethod
    def from_components(
        cls, components: Any, mean: Any = None, explained_variance: Any = None, *, scale: Any = None
    ) -> Self:
        """Create a fitted model from arrays: to flip a sign, drop a component or restore a model.

        Results that need more than the arrays tell, such as `n_samples_`, raise ValueError.

        Parameters
        ----------
        components : array of shape (n_components, n_features)
            Orthonormal rows, in any order. The attributes follow its library, device and dtype.
        mean : array of shape (n_features,), optional
            Without it, rows are not centered.
        explained_variance : array of shape (n_components,), optional
            Needed for `set_params(whiten=True)`, `loadings_` and `hotelling_t2`.
        scale : array of shape (n_features,), optional
            What the centered columns are divided by: `scale_` of a standardized model.

        Returns
        -------
        PCA

        Examples
        --------
        >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> PCA.from_components(-pca.components_, pca.mean_).transform([[6, 8]])
        array([[-5.]])
        """
        from ._conversion import import_arrays

        state = import_arrays(components, mean, explained_variance, scale)
        return create_estimator(state, NO_WHITENING, cls)

    @classmethod
    def from_sklearn(cls, fitted: Any) -> Self:
        """Create a model that transforms as a fitted scikit-learn one does.

        Parameters
        ----------
        fitted : sklearn.decomposition.PCA, IncrementalPCA or TruncatedSVD
            Alone, or after a `StandardScaler` in a `Pipeline`.

        Returns
        -------
        PCA

        Examples
        --------
        >>> from sklearn import decomposition
        >>> PCA.from_sklearn(decomposition.PCA(1).fit([[0, 0], [3, 4], [6, 8]])).components_
        array([[0.6, 0.8]])
        """
        from ._conversion import import_sklearn

        return create_estimator(*import_sklearn(fitted), cls)

    def to_sklearn(self) -> Any:
        """Return plain scikit-learn objects with the same `transform`, for tools such as skl2onnx.

        Returns
        -------
        sklearn.decomposition.PCA
            Or a `Pipeline` around one, if the options need a selector, an imputer or a scaler.

        Raises
        ------
        ValueError
            For `missing="iterative"`.

        Examples
        --------
        >>> list(PCA(1, standardize=True).fit([[0, 0], [3, 4], [6, 9]]).to_sklearn().named_steps)
        ['standardscaler', 'pca']
        """
        from ._conversion import export_sklearn

        return export_sklearn(get_fit_state(self), get_whitening(self))

    def to_faiss(self, random_rotation: bool = False, seed: int = 0) -> Any:
        """Return `as_affine()` as a `faiss.LinearTransform`, for rows without missing cells.

        Parameters
        ----------
        random_rotation : bool
            Rotate the scores, which keeps their distances and evens out their variances.
        seed : int
            Of that rotation.

        Returns
        -------
        faiss.LinearTransform

        Examples
        --------
        >>> index = faiss.IndexPreTransform(pca.to_faiss(), faiss.IndexFlatL2(64))  # doctest: +SKIP
        """
        from ._conversion import export_faiss

        return export_faiss(get_fit_state(self), get_whitening(self), random_rotation, seed)

    def summary(self) -> "Summary":
        """Return a table of each component's variance, its fraction and its leading features."""
        from .summary import summarize

        return summarize(get_fit_state(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, and an open stream's moments, to a file that `eigenspan.load` reads.

        Parameters
        ----------
        path : str or path-like
        """
        from ._storage import save_fit

        save_fit(path, get_fit_state(self), get_whitening(self))

    components_ = _export_array(PCAModel.get_components)
    explained_variance_ = _export_array(PCAModel.get_variances)
    explained_variance_ratio_ = _export_array(PCAModel.compute_variance_ratios)
    singular_values_ = _export_array(PCAModel.compute_singular_values)
    mean_ = _export_array(PCAModel.get_mean)
    scale_ = _export_array(PCAModel.get_scale, is_extension=True)
    loadings_ = _export_array(PCAModel.compute_loadings, is_extension=True)
    noise_variance_ = _FittedAttribute(lambda state: state.model.compute_noise_variance())
    n_components_ = _FittedAttribute(lambda state: state.model.n_components)
    rank_ = _FittedAttribute(lambda state: state.model.rank, is_extension=True)
    solver_ = _FittedAttribute(lambda state: state.model.solver, is_extension=True)
    n_iter_ = _FittedAttribute(lambda state: state.model.n_iterations, is_extension=True)
    n_samples_ = _FittedAttribute(_get_sample_count)
    n_samples_seen_ = _FittedAttribute(_get_sample_count, is_extension=True)
    n_features_in_ = _FittedAttribute(lambda state: state.schema.n_features)
    feature_names_in_ = _FittedAttribute(_get_feature_names)

    @property
    def _n_features_out(self) -> int:
        return self.n_features_in_ if self.whiten == "zca" else self.n_components_

    def __copy__(self) -> Self:
        duplicate = type(self).__new__(type(self))
        duplicate.__dict__.update(vars(self))
        duplicate.__dict__.pop("_eigenspan_lock", None)
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        """The fit goes in its saved form, which holds no input row and no array on a device."""
        from ._storage import encode_fit

        attributes = dict(super().__getstate__())
        attributes.pop("_eigenspan_lock", None)
        if (state := attributes.get("_eigenspan_state")) is not None:
            backend = state.schema.output_backend
            content = np.frombuffer(encode_fit(state, NO_WHITENING), np.uint8)
            attributes["_eigenspan_state"] = content, backend and backend.prototype
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        from ._storage import decode_fit

        if attributes.get("_eigenspan_state") is not None:
            content, prototype = attributes["_eigenspan_state"]
            backend = None if prototype is None else get_backend(prototype)
            attributes = attributes | {
                "_eigenspan_state": decode_fit(content.tobytes(), backend)[0]
            }
        super().__setstate__(attributes)

    def __sklearn_is_fitted__(self) -> bool:
        return self._eigenspan_state is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "raise"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def get_fit_state(pca: PCA) -> FitState:
    if pca._eigenspan_state is None:
        raise NotFittedError("This PCA is not fitted yet. Call fit or partial_fit first.")
    return pca._eigenspan_state


def get_whitening(pca: PCA) -> Whitening:
    return parse_whitening(pca.whiten, pca.whiten_eps, pca.whiten_power)


def create_estimator(state: FitState, whitening: Whitening, cls: Any = PCA) -> Any:
    """An estimator around a fit that was loaded, or made by another front end."""
    rule, scaling, missing, marker, _ = state.options
    weights = scaling.feature_weights
    pca = cls(
        rule,
        whiten=whitening.mode,
        whiten_eps=whitening.eps,
        whiten_power=whitening.power,
        standardize=scaling.standardize,
        center=scaling.center,
        feature_weight=None if weights is None else np.array(weights),
        missing=missing,
        missing_values=math.nan if marker is None else marker,
    )
    pca._eigenspan_state = state
    return pca


def _parse_options(pca: PCA) -> FitOptions:
    get_whitening(pca)
    return parse_fit_options(
        pca.n_components,
        pca.standardize,
        pca.center,
        pca.feature_weight,
        pca.missing,
        pca.missing_values,
    )
