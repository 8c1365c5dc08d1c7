"""The base of the modules whose buffers no cast may round."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from .._backends import get_backend


class ExactBufferModule(torch.nn.Module):
    """Its buffers follow the module to any device, but keep their dtypes."""

    def __init__(self) -> None:
        super().__init__()
        self._dtype: torch.dtype | None = None
        """What the module was last cast to."""
        self._aliases: dict[str, Tensor] = {}
        """Tensors that share the buffers' memory, and keep it when `buffer.data` is assigned."""

    def _set_buffers(self, buffers: dict[str, Any]) -> None:
        """Replace or add buffers. `forward` in another thread sees all of them change at once."""
        with torch.inference_mode(False):  # Inference tensors cannot take part in training.
            buffers = {name: t.clone() if t.is_inference() else t for name, t in buffers.items()}
            self._aliases = {name: tensor.detach() for name, tensor in buffers.items()}
        self._buffers = dict(self._buffers) | buffers

    def _get_buffers(self) -> dict[str, Tensor]:
        """This class's buffers, after undoing a cast that bypassed `_apply`, as FSDP's does."""
        buffers: dict[str, Any] = {name: self._buffers[name] for name in self._aliases}
        if any(buffers[name].dtype is not alias.dtype for name, alias in self._aliases.items()):
            self._undo_cast(buffers)
        return buffers

    @torch.compiler.disable(reason="Restoring the dtypes of buffers replaces their memory.")
    def _undo_cast(self, buffers: dict[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            exact = self._aliases[name].to(buffer.device)
            if exact.dtype is buffer.dtype:
                continue
            if exact.shape != buffer.shape or not torch.equal(exact.to(buffer.dtype), buffer):
                raise RuntimeError(
                    f"{type(self).__name__}.{name} was overwritten and cast to {buffer.dtype}, "
                    f"but needs {exact.dtype}. With FSDP, move the module to its device before "
                    "wrapping it, or leave MixedPrecision.buffer_dtype unset."
                )
            self._dtype, buffer.data = buffer.dtype, exact
        self._set_buffers(buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda` and `half`. Two empty tensors show what `fn` does to tensors."""
        buffers = self._get_buffers()
        device = min(buffers.values(), key=lambda buffer: buffer.is_cpu).device
        first, second = (
            fn(torch.empty(0, dtype=dtype, device=device))
            for dtype in (torch.float16, torch.float32)
        )
        if first.dtype == second.dtype:
            self._dtype = first.dtype
        supports_float64 = first.is_meta or get_backend(first).supports_float64

        def convert(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in buffers.values()):
                return fn(tensor)
            target = first.device if supports_float64 or tensor.dtype != torch.float64 else "cpu"
            if tensor.is_meta:
                return torch.zeros_like(tensor, device=target)
            return (
                tensor.share_memory_() if first.is_shared() and first.is_cpu else tensor.to(target)
            )

        super()._apply(convert, recurse)
        self._set_buffers(self._get_buffers())
        return self

    def _save_to_state_dict(self, *args: Any) -> None:
        self._get_buffers()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, buffer in self._get_buffers().items():
            if isinstance(value := state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = value.to(buffer.dtype)  # For assign=True.
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._set_buffers(self._get_buffers())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, Tensor) and name in self._aliases:
            self._aliases[name] = value.detach()

    def __getstate__(self) -> dict[str, Any]:
        names = dict.fromkeys(self._get_buffers())
        return super().__getstate__() | {"_aliases": names}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._set_buffers({name: self._buffers[name] for name in self._aliases})
