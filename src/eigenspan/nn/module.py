"""`PCA`, the `torch.nn.Module`."""

import numbers
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from .. import _fit, _storage
from .._backends import Array
from .._core.affine import Whitening
from .._core.model import PCAModel
from .._dtypes import SINGLE_DTYPES, get_output_dtype
from .._fit import FitState
from .._options import FitOptions, parse_fit_options, parse_whitening
from .._sources import Source, open_source
from .._sources.base import OpenOptions
from .._sources.opening import reject_tuple_of_arrays
from . import affine, records
from .fit_buffers import FitBufferModule, disable_tracing
from .tensors import check_tensor, to_tensor

if TYPE_CHECKING:
    from ..estimator import PCA as Estimator

_SINGLE_DTYPES = frozenset(getattr(torch, name) for name in SINGLE_DTYPES)
# The weight, bias and shift of the inverse, unshifted and shifted maps, in float64 and float32.
_MAP_NAMES = tuple(
    tuple(tuple(name + suffix for name in names) for suffix in affine.SUFFIXES.values())
    for names in (
        ("inverse_weight", "inverse_bias"),
        ("forward_weight", "forward_unshifted_bias"),
        ("forward_weight", "forward_bias", "forward_shift"),
    )
)
_WHITENING_OPTIONS = ("whiten", "whiten_eps", "whiten_power")


def _tensor(derive: Callable[[PCAModel], Array], doc: str) -> property:
    return property(lambda self: self._export(derive), doc=doc)


class PCA(FitBufferModule):
    """Exact PCA as a layer for input of shape (..., d).

    The fit is held in buffers, so checkpoints, weight averaging and `DistributedDataParallel` carry
    it, and optimizers ignore it. Casting the module does not round it.

    Parameters
    ----------
    n_components : int, float, "mle", "kaiser" or None
    in_features : int, optional
        d. With it the buffers have their final shapes before the first fit, and are then updated
        in place. `n_components` must be an int, or None for d.
    whiten, whiten_eps, whiten_power, standardize, center
        As in `eigenspan.PCA`.
    device : {None, "cpu", "cuda", "cuda:N", "auto"}
        Where a fit computes. `to` moves the module.

    Examples
    --------
    >>> pca = PCA(1).fit(torch.tensor([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]]))
    >>> pca(torch.tensor([6.0, 8.0]))
    tensor([5.])
    """

    whiten: bool | str
    whiten_eps: float
    whiten_power: float

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        in_features: int | None = None,
        whiten: bool | str = False,
        whiten_eps: float = 0.0,
        whiten_power: float = 1.0,
        standardize: bool = False,
        center: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__(in_features)
        self.n_components, self.standardize, self.center = n_components, standardize, center
        self.device = device
        vars(self).update(whiten=whiten, whiten_eps=whiten_eps, whiten_power=whiten_power)
        self._parse_options()
        self._reset_buffers(whiten)

    @disable_tracing
    def fit(self, x: Any, *, sample_weight: Any = None) -> Self:
        """Fit afresh, and solve at once. No autograd graph is kept.

        Parameters
        ----------
        x : Tensor of shape (..., d), an iterable of such batches, or a `Moments`
        sample_weight : array that broadcasts to the shape (...), optional
            Frequencies, or a mask. A row of weight 0 may hold NaN.

        Returns
        -------
        self
        """
        options = self._parse_options()
        self._set_fit(_fit.fit(self._open(x, sample_weight), options), self._get_whitening())
        return self

    @disable_tracing
    def partial_fit(self, x: Any, *, sample_weight: Any = None) -> Self:
        """Add a batch of any size. The model is solved when it, or a buffer, is next read.

        Parameters
        ----------
        x, sample_weight : as for `fit`

        Returns
        -------
        self
        """
        reject_tuple_of_arrays(x, "partial_fit")
        options, source = self._parse_options(), self._open(x, sample_weight)
        with self._lock:
            earlier = self._stream or (self._get_fit()[0] if self._has_fit() else None)
            if (stream := _fit.partial_fit(earlier, source, options)) is not None:
                self._set_unsolved_fit(stream, self._get_whitening())
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Project rows onto the components.

        Parameters
        ----------
        x : Tensor of shape (..., d)

        Returns
        -------
        Tensor of shape (..., n_components), or (..., d) for "zca"
        """
        return self._map(x, True)

    def inverse(self, scores: Tensor) -> Tensor:
        """Map scores back to rows.

        Parameters
        ----------
        scores : Tensor of the shape that `forward` returns

        Returns
        -------
        Tensor of shape (..., d)
        """
        return self._map(scores, False)

    def _map(self, x: Tensor, is_forward: bool) -> Tensor:
        """Every value comes from a buffer, because other code writes to those without notice."""
        check_tensor(x)
        is_traced, dtype = torch.compiler.is_compiling(), x.dtype
        hints = self._hints if is_traced else self._read_hints()
        if not hints.is_fitted or self._buffers["hints"].dtype is not torch.float64:
            hints = self._require_hints()
        is_single = dtype in _SINGLE_DTYPES
        is_float32 = is_single and not (is_forward and hints.needs_float64)
        is_shifted = is_forward and (hints.needs_shift or is_traced)  # Graphs outlive hints.
        buffers, names = self._buffers, _MAP_NAMES[is_forward + is_shifted][is_float32]
        shift = buffers[names[2]] if is_shifted else None
        weight, bias = buffers[names[0]], buffers[names[1]]
        if x.ndim == 0 or x.shape[-1] != weight.shape[-1]:
            raise ValueError(
                f"PCA.{'forward' if is_forward else 'inverse'} got shape {tuple(x.shape)}, but "
                f"expects (..., {weight.shape[-1]}). Put the features on the last axis."
            )
        if self.in_features is not None and x.requires_grad:
            weight = weight.clone()  # The next fit may overwrite it before the backward pass.
        if not (x.is_cpu and bias.is_cpu) and x.device != bias.device:
            shift, weight, bias = affine.move_map(x, shift, weight, bias)
        result = affine.evaluate(x, shift, weight, bias)
        if not is_single:
            return result
        overflows = hints.scores_exceed_float16 if is_forward else hints.rows_exceed_float16
        if dtype is not self._dtype or (overflows and dtype is torch.float16):
            dtype = torch.float32
        return result if result.dtype is dtype else result.to(dtype)

    def to_linear(self) -> torch.nn.Linear:
        """Return a trainable `Linear` that computes `forward`, in the module's dtype.

        It multiplies before it centers, so it loses digits where the mean is much larger than the
        standard deviation.
        """
        dtype = torch.float64 if self._require_hints().is_float64_fit else torch.float32
        shift, weight, bias = (self._buffers[f"forward_{n}"] for n in ("shift", "weight", "bias"))
        layer = affine.create_linear(shift, weight, bias, self._dtype or dtype)
        return layer.to(self._get_device())

    def to_estimator(self) -> "Estimator":
        """Return an `eigenspan.PCA` with the same fit. Later calls on one leave the other as is."""
        from ..estimator import create_estimator

        estimator = create_estimator(*self._get_fit())
        estimator.device = self.device
        return estimator

    @classmethod
    def from_estimator(cls, estimator: "Estimator") -> Self:
        """Create a module with the fit and the options of an estimator.

        Parameters
        ----------
        estimator : eigenspan.PCA
            Fitted without `feature_weight`, `missing` and `missing_values`.

        Returns
        -------
        PCA
        """
        from ..estimator import PCA as Estimator
        from ..estimator import get_fit_state, get_whitening

        if not isinstance(estimator, Estimator):
            kind = type(estimator)
            raise TypeError(
                f"Expected an eigenspan.PCA, got {kind.__module__}.{kind.__name__}. Convert "
                "scikit-learn's with eigenspan.PCA.from_sklearn."
            )
        module = cls(device=estimator.device)
        return module._restore(get_fit_state(estimator), get_whitening(estimator))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the same file as `eigenspan.PCA.save`.

        Parameters
        ----------
        path : str or path-like
        """
        _storage.save_fit(path, *self._get_fit())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that this class saved, or an estimator that `from_estimator` accepts.

        Parameters
        ----------
        path : str or path-like

        Returns
        -------
        PCA
        """
        return cls()._restore(*_storage.load_fit(path))

    components_ = _tensor(PCAModel.get_components, "(n_components, d), orthonormal rows.")
    explained_variance_ = _tensor(
        PCAModel.get_variances, "(n_components,); 0 for a null direction."
    )
    explained_variance_ratio_ = _tensor(
        PCAModel.compute_variance_ratios, "(n_components,), fractions of the total variance."
    )
    mean_ = _tensor(PCAModel.get_mean, "(d,); zeros if `center` is false.")
    scale_ = _tensor(PCAModel.get_scale, "(d,); ones unless `standardize` is true.")

    @property
    def n_components_(self) -> int:
        """How many components were kept."""
        if not self._hints.is_fitted:
            self._require_hints()
        return len(self._buffers["variances"])

    @property
    def rank_(self) -> int:
        """How many of the kept components are not null."""
        return self._get_model().rank

    @disable_tracing
    def _export(self, derive: Callable[[PCAModel], Array]) -> Tensor:
        """A copy on the module's device, in the fitted data's dtype."""
        model = self._get_model()
        dtype = get_output_dtype(model.columns.input_dtype)
        return to_tensor(self._get_backend(), derive(model), dtype).clone()

    def _open(self, x: Any, sample_weight: Any) -> Source:
        return open_source(x, OpenOptions(sample_weight, self.device, pools_axes=True))

    def _get_whitening(self) -> Whitening:
        return parse_whitening(self.whiten, self.whiten_eps, self.whiten_power)

    def _parse_options(self) -> FitOptions:
        self._get_whitening()
        options = parse_fit_options(self.n_components, self.standardize, self.center)
        k, d = options.rule or 0, self.in_features
        if d is not None and not (isinstance(d, numbers.Integral) and d > 0):
            raise ValueError(f"in_features must be a positive int or None; got {d!r}.")
        if d is not None and not (isinstance(k, int) and k <= d):
            raise ValueError(
                f"in_features={d} fixes the shapes before a fit, so n_components must be None or "
                f"an int up to {d}; got {k!r}."
            )
        return options

    def _set_options(self, options: FitOptions, whitening: Whitening) -> None:
        self.n_components, scaling = options.rule, options.scaling
        self.center, self.standardize = scaling.center, scaling.standardize
        vars(self).update(zip(_WHITENING_OPTIONS, whitening, strict=True))

    def _reset_buffers(self, whiten: bool | str) -> None:
        d = self.in_features or 0
        k: Any = d if self.n_components is None or not d else self.n_components
        buffers = records.create_unfitted_buffers(k, d, whiten == "zca")
        for name, old in self._get_buffers().items():
            buffers[name] = old.new_zeros(buffers[name].shape)
        self._set_buffers(buffers)

    def _restore(self, state: FitState, whitening: Whitening) -> Self:
        if state.options.get_policy() or state.options.scaling.feature_weights is not None:
            raise ValueError(
                "eigenspan.nn.PCA does not support a fit with feature_weight, missing or "
                "missing_values. For rows without missing cells, copy the estimator's as_affine() "
                "into a torch.nn.Linear."
            )
        self._set_fit(state, whitening)
        self._set_options(state.options, whitening)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        packed = (
            None if prefix + "header" in state_dict else state_dict.get(prefix + "_extra_state")
        )
        if packed is not None and packed.dtype is not torch.float64:
            # The earlier format has this single entry: the bytes of a saved file, or none.
            source = PCA(self.n_components, in_features=self.in_features, whiten=self.whiten)
            if content := packed.to("cpu", torch.uint8).numpy().tobytes():
                source = PCA()._restore(*_storage.decode_fit(content, None))
            state_dict.update(source.state_dict(prefix=prefix))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _WHITENING_OPTIONS:
            options = (
                value if each == name else getattr(self, each) for each in _WHITENING_OPTIONS
            )
            whitening = parse_whitening(*options)
            state = self._get_fit()[0] if self._has_fit() else None
            if not self._read_hints().is_fitted:
                self._reset_buffers(whitening.mode)
            if state is not None:
                self._write_buffers(state, whitening)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        # Module's own would replace a property's AttributeError by one without the cause.
        attribute = getattr(type(self), name, None)
        return (
            attribute.__get__(self)
            if isinstance(attribute, property)
            else super().__getattr__(name)
        )

    def extra_repr(self) -> str:
        defaults = PCA.__init__.__kwdefaults__ or {}
        changed = [name for name in defaults if getattr(self, name) != defaults[name]]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in ("n_components", *changed))
