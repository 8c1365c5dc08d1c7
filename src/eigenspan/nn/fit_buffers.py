"""The base of `PCA`, which keeps a fit and a module's buffers in step.

The buffers are authoritative, because averaging loops, broadcasts and checkpoint loaders write to
them without notice. A stream's moments are extra state and no buffer, so that each rank keeps its
own and `DistributedDataParallel` does not broadcast a d × d matrix at every step.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._backends import HOST, Backend, get_backend
from .._core.affine import Whitening
from .._core.model import PCAModel, UnavailableError
from .._fit import FitState
from .._options import FitOptions
from .._sources.accumulator import MomentAccumulator
from . import records
from .affine import SUFFIXES, Hints
from .buffers import ExactBufferModule
from .tensors import get_device_backend

# Up to this `in_features`, a state_dict has room for the d × d moments of a stream: 134 MB.
_MAX_RESERVED_FEATURES = 4096
_UNSOLVED_MESSAGE = (
    "eigenspan.nn.PCA cannot solve, or examine a new fit, inside a traced graph. After partial_fit "
    "or copying buffers, call eval()."
)

disable_tracing = torch.compiler.disable(reason="Fitting a PCA runs outside compiled graphs.")


class _NotFittedError(RuntimeError, AttributeError):
    pass


class HeldFit(NamedTuple):
    state: FitState
    whitening: Whitening
    header: Tensor
    """The buffers hold this fit for as long as they hold this header."""


class _UnsolvedBuffers(dict[str, Any]):
    """A module's buffers after `partial_fit`. Reading one solves, and replaces this dict.

    A parent module's `buffers()` reads its children's dicts without calling any of their methods.
    """

    def __init__(self, module: "FitBufferModule", whitening: Whitening) -> None:
        super().__init__(dict.items(module._buffers))
        self._module: Any = weakref.ref(module)
        self.whitening = whitening

    def __getitem__(self, name: str) -> Any:
        return dict.__getitem__(self._get_solved(), name)

    def items(self) -> Any:
        return dict.items(self._get_solved())

    def _get_solved(self) -> dict[str, Any]:
        # If the compiler's own reads solved, it would recompile after every `partial_fit`.
        return self if torch.compiler.is_compiling() else self._module()._solve()


class FitBufferModule(ExactBufferModule):
    _buffers: dict[str, Any]

    def __init__(self, in_features: int | None) -> None:
        super().__init__()
        self.in_features = in_features
        self._lock = threading.RLock()
        self._stream: FitState | None = None
        """The rows that this module has seen, while it can take more."""
        self._held: HeldFit | None = None
        self._hints = Hints()
        self._hints_key: Any = None

    # From a fit to the buffers.

    def _set_fit(self, state: FitState, whitening: Whitening) -> None:
        with self._lock:
            if state.solved_model is not None:
                self._get_model(state)  # It may not suit `in_features`.
            state = self._accept(state)
            self._write_buffers(state, whitening)
            self._stream = state if state.accumulator else None

    def _set_unsolved_fit(self, state: FitState, whitening: Whitening) -> None:
        self._stream = self._accept(state)
        self._hints, self._hints_key = Hints(), None
        self._buffers = _UnsolvedBuffers(self, whitening)

    def _accept(self, state: FitState) -> FitState:
        """Check a new fit's columns, and move a module from the CPU to the data's device."""
        schema, accumulator, backend = state.schema, state.accumulator, state.output_backend
        if self.in_features not in (None, schema.n_features):
            raise ValueError(
                f"The data has {schema.n_features} features, but in_features={self.in_features}. "
                "Put the features on the last axis."
            )
        device = backend.device if backend.library == "torch" else torch.device("cpu")
        if self._get_device() != device and self._get_device().type in ("cpu", "meta"):
            self.to_empty(device=device, recurse=False)  # It keeps the values of these buffers.
        if self.in_features is None or schema.feature_names is None:
            return state
        schema = schema._replace(feature_names=None)  # They would change the header's length.
        accumulator = accumulator and accumulator._replace(schema=schema)
        return FitState(state.options, schema, state.solved_model, accumulator)

    def _solve(self) -> dict[str, Any]:
        with self._lock:
            if isinstance(self._buffers, _UnsolvedBuffers) and self._stream:
                self._write_buffers(self._stream, self._buffers.whitening)
            return self._buffers

    def _write_buffers(self, state: FitState, whitening: Whitening) -> None:
        model = None
        with contextlib.suppress(UnavailableError):  # Too few rows, which `forward` will say.
            model = self._get_model(state)
        closed = FitState(state.options, state.schema, model)
        values = records.encode_fit(closed, whitening, self._get_backend(torch.float64))
        self._buffers = dict(dict.items(self._buffers))
        buffers = self._get_buffers()
        for name, old in buffers.items():
            value = values[name] if name in values else torch.zeros_like(old)
            if self.in_features is not None and old.shape == value.shape:
                old.copy_(value)
            else:
                buffers[name] = value.to(old, copy=True, memory_format=torch.contiguous_format)
        self._set_buffers(buffers)
        self._set_held(HeldFit(state, whitening, buffers["header"].clone()))

    def _set_held(self, held: HeldFit | None) -> None:
        self._held, self._hints_key = held, None
        self._read_hints()

    # From the buffers to a fit.

    def _get_device(self) -> torch.device:
        return dict.__getitem__(self._buffers, "inverse_bias_float32").device

    def _get_backend(self, dtype: torch.dtype = torch.float32) -> Backend:
        """Of the buffers of this dtype."""
        backend = get_device_backend(self._get_device())
        is_supported = dtype is torch.float32 or backend.supports_float64
        return backend if is_supported else get_device_backend(torch.device("cpu"))

    def _read_hints(self) -> Hints:
        """Reading a GPU's memory synchronizes, so there only after a write that autograd sees."""
        buffer = self._buffers["hints"]
        try:
            key = buffer.tolist() if buffer.is_cpu else (buffer.data_ptr(), buffer._version)
            if key != self._hints_key:
                self._hints, self._hints_key = Hints(*map(bool, buffer.tolist())), key
        except RuntimeError:  # A meta tensor, or one that `torch.func` wraps, has no values.
            pass
        return self._hints

    @torch.compiler.disable(reason=_UNSOLVED_MESSAGE)
    def _require_hints(self) -> Hints:
        if torch.compiler.is_exporting():
            raise RuntimeError(_UNSOLVED_MESSAGE)
        self._solve()
        self._get_buffers()
        self._hints_key = None
        if not self._read_hints().is_fitted:
            self._get_model()  # Raises the cause.
            raise _NotFittedError("This PCA's buffers are incomplete. Copy all of them, or fit it.")
        return self._hints

    def _has_fit(self) -> bool:
        return records.read_header(self._buffers["header"]) != ""

    @disable_tracing
    def _get_fit(self) -> tuple[FitState, Whitening]:
        with self._lock:
            header, held = self._solve()["header"], self._held
            if not (held and header.device == held.header.device and header.equal(held.header)):
                held = self._held = self._decode(self._get_buffers())
            return held[:2]

    def _decode(self, tensors: dict[str, Tensor]) -> HeldFit:
        if not (header := records.read_header(tensors["header"])):
            raise _NotFittedError(
                "This PCA is not fitted yet. Call fit, partial_fit or load_state_dict first."
                if header is not None
                else "This PCA's buffers are an average of different fits, which has only forward, "
                "inverse and to_linear. Copy the buffers without averaging them, or call fit."
            )
        state, whitening = records.decode_fit(header, tensors, self._get_backend())
        stream, model = self._stream and self._stream.accumulator, state.solved_model
        if stream and stream.schema and (model is None or _is_solved_from(model, stream)):
            state = FitState(state.options, stream.schema, model, stream)
        return HeldFit(state, whitening, tensors["header"].clone())

    def _get_model(self, state: FitState | None = None) -> PCAModel:
        """By default, the one in the buffers."""
        state = state or self._get_fit()[0]
        model, d = state.model, self.in_features
        if d is not None and state.options.rule is None and model.n_components < model.n_features:
            raise UnavailableError(
                f"in_features={d} with n_components=None needs at least {d} rows, but got "
                f"n_samples={state.total_weight:g}. Set n_components."
            )
        return model

    def _encode_stream(self, n_features: int | None = None) -> Tensor:
        """Without a stream, zeros for `n_features` if that is given."""
        stream, backend = self._stream, self._get_backend(torch.float64)
        if stream is not None:
            return records.encode_stream(stream.accumulator, stream.schema.n_features, backend)
        if n_features is not None:
            return records.encode_stream(None, n_features, backend)
        return torch.empty(0, dtype=torch.float64, device=backend.device)

    # The protocol of `torch.nn.Module`.

    def train(self, mode: bool = True) -> Self:
        """Leaving training mode solves for the batches so far, so that the module can be traced."""
        if not mode:
            self._set_held(self._held)
        return super().train(mode)

    def get_extra_state(self) -> Tensor:
        if (self.in_features or 0) > _MAX_RESERVED_FEATURES:
            return self._buffers["header"].new_empty(0)
        return self._encode_stream(self.in_features)

    def set_extra_state(self, vector: Tensor) -> None:
        if vector.dtype is torch.uint8:
            raise RuntimeError(
                "This checkpoint holds a PCA in the earlier format, which only load_state_dict "
                "converts. Load it that way once, and save it again."
            )
        is_meta = self._get_device().type == "meta"
        backend = get_backend(vector) if is_meta and not vector.is_meta else self._get_backend()
        stream, self._held = records.decode_stream(vector, backend), None
        schema = stream and stream.schema
        self._stream = FitState(FitOptions(None), schema, None, stream) if schema else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = self._get_device()
        super()._apply(fn, recurse)
        if self._get_device() != device:
            self.set_extra_state(self._encode_stream())
            self._set_held(None)
        return self

    def _save_to_state_dict(self, *args: Any) -> None:
        with self._lock:
            super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        buffers, error_messages = self._get_buffers(), args[-1]
        if not all(prefix + name in state_dict for name in buffers):
            return super()._load_from_state_dict(state_dict, prefix, *args)
        tensors = {name: state_dict[prefix + name] for name in buffers}
        for name, value in tensors.items():
            if value.dtype not in SUFFIXES:
                return error_messages.append(
                    f"{prefix}{name} was cast to {value.dtype}, which rounded the fit. Cast the "
                    "module instead of its state_dict."
                )
            if self.in_features is not None and value.shape != buffers[name].shape:
                return error_messages.append(
                    f"size mismatch for {prefix}{name}: the checkpoint has {tuple(value.shape)}, "
                    f"but {self} has {tuple(buffers[name].shape)}."
                )
        if self._get_device().type == "meta":
            self.to_empty(device=tensors["header"].device, recurse=False)
        if records.read_header(tensors["header"]):
            state, whitening, _ = self._decode(tensors)  # Raises before anything has changed.
            self._set_options(state.options, whitening)
        if self.in_features is None:
            buffers = self._get_buffers()
            self._set_buffers({key: t.new_empty(tensors[key].shape) for key, t in buffers.items()})
        self._stream = None
        super()._load_from_state_dict(state_dict, prefix, *args)
        return self._set_held(None)

    def _set_options(self, options: FitOptions, whitening: Whitening) -> None:
        """Adopt those of a loaded fit."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """The stream goes in its saved form, which holds no input row."""
        with self._lock:
            cleared = dict.fromkeys(("_lock", "_held", "_hints", "_hints_key"))
            return super().__getstate__() | cleared | {"_stream": self._encode_stream()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes | {"_lock": threading.RLock(), "_hints": Hints()})
        self.set_extra_state(attributes["_stream"])
        self._set_held(None)


def _is_solved_from(model: PCAModel, stream: MomentAccumulator) -> bool:
    """Not so if the buffers were copied from a module with another stream."""
    moments, columns = stream.flush().moments, model.columns
    if moments is None or moments.total_weight != columns.total_weight:
        return False
    return HOST.xp.array_equal(*HOST.import_arrays(moments.mean, columns.mean))
