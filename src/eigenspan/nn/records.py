"""The records of `_storage` as tensors of fixed shapes: named ones for a fit, one for its stream.

Every tensor is floating-point, the header's characters too: averaging loops multiply each entry of
a module's state by a fraction, which would truncate integers.
"""

import json
import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _storage
from .._backends import HOST, Backend
from .._core.affine import Whitening
from .._fit import FitState
from .._sources.accumulator import MomentAccumulator
from . import affine
from .tensors import to_tensor

Shapes = dict[str, tuple[int, ...]]

# A header is padded to a multiple of this length. Only column names can exceed it.
_HEADER_LENGTH = 1024
# The characters of a header that was averaged with itself are this close to integers.
_MAX_CHARACTER_ERROR = 1e-4


def _get_model_shapes(k: int, d: int) -> Shapes:
    vectors = dict.fromkeys(("origin", "offset", "scale", "column_variances"), (d,))
    return {"header": (_HEADER_LENGTH,), "components": (k, d), "variances": (k,), **vectors}


def _get_stream_shapes(d: int) -> Shapes:
    return {
        "scatter": (d, d),
        "probe": (2, d),
        **dict.fromkeys(("origin", "offset", "noise"), (d,)),
    }


def create_unfitted_buffers(k: int, d: int, is_zca: bool) -> dict[str, Tensor]:
    """Zeros on the default device, in the shapes of a fit with k components of d features."""
    shapes = _get_model_shapes(k, d) | {"hints": (len(affine.Hints._fields),)}
    buffers = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    for dtype, suffix in affine.SUFFIXES.items():
        for name, shape in affine.get_map_shapes(k, d, is_zca).items():
            buffers[name + suffix] = torch.zeros(shape, dtype=dtype)
    return buffers


def encode_fit(state: FitState, whitening: Whitening, backend: Backend) -> dict[str, Tensor]:
    """The buffers that a fit without a stream fills: only the header if it has no model."""
    model = state.solved_model
    record = _storage.create_fit_record(state, whitening)
    tensors = _flatten(record, _compute_checksum(record.arrays.values()), backend)
    if model is None:
        return tensors
    with model.backend.device_context():
        tensors["scale"] = to_tensor(backend, model.get_scale())
        hints = torch.tensor(affine.compute_hints(model, whitening), device="cpu")
        return tensors | affine.create_maps(model, whitening, backend) | {"hints": hints}


def encode_stream(stream: MomentAccumulator | None, d: int, backend: Backend) -> Tensor:
    """d, the arrays and the header in one vector. Zeros stand for whatever is absent."""
    tensors, first = {}, torch.full((1,), d, dtype=torch.float64, device=backend.device)
    if stream is not None:
        record = _storage.create_moments_record(stream)
        # Two rows of the scatter tell streams apart, and let the matrix stay on its device.
        rows = (each[:2, :] if each.ndim == 2 else each for each in record.arrays.values())
        tensors = _flatten(record, _compute_checksum(rows), backend)
    parts = [
        tensors[name].flatten() if name in tensors else first.new_zeros(math.prod(shape))
        for name, shape in (_get_stream_shapes(d) | {"header": (_HEADER_LENGTH,)}).items()
    ]
    return torch.cat([first, *parts])


def read_header(tensor: Tensor) -> str | None:
    """The JSON text: empty before a fit, and None in an average of different fits."""
    if tensor.is_meta:
        return ""
    values = tensor.double().numpy(force=True)
    codes = np.rint(values)
    if not np.all(abs(values - codes) < _MAX_CHARACTER_ERROR):
        return None
    return codes.astype(np.uint8).tobytes().rstrip(b"\0").decode("latin-1")


def decode_fit(
    header: str, tensors: dict[str, Tensor], backend: Backend
) -> tuple[FitState, Whitening]:
    arrays = {f"model.{name}": _copy_to_host(tensors[name]) for name in _get_model_shapes(0, 0)}
    loaded = _storage.decode_arrays(header, arrays, backend)
    assert not isinstance(loaded, MomentAccumulator)
    return loaded


def decode_stream(vector: Tensor, backend: Backend) -> MomentAccumulator | None:
    """None for zeros, for an average of different streams, and after a cast."""
    if vector.is_meta or not vector.numel() or vector.dtype is not torch.float64:
        return None
    shapes = _get_stream_shapes(round(float(vector[0])))
    sizes = [math.prod(shape) for shape in shapes.values()]
    if not (header := read_header(vector[1 + sum(sizes) :])):
        return None
    arrays = {
        f"moments.{name}": _copy_to_host(part).reshape(shapes[name])
        for name, part in zip(shapes, vector[1 : 1 + sum(sizes)].split(sizes), strict=True)
    }
    loaded = _storage.decode_arrays(header, arrays, backend)
    assert isinstance(loaded, MomentAccumulator)
    return loaded


def _flatten(record: _storage.Record, checksum: int, backend: Backend) -> dict[str, Tensor]:
    """The checksum makes the headers of different fits differ."""
    text = json.dumps(record.header | {"checksum": checksum}).encode()
    codes = np.frombuffer(text + bytes(-len(text) % _HEADER_LENGTH), np.uint8)
    arrays = {name.partition(".")[2]: array for name, array in record.arrays.items()}
    return {
        name: to_tensor(backend, array)
        for name, array in (arrays | {"header": codes.astype(np.float64)}).items()
    }


def _compute_checksum(arrays: Any) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(HOST.asarray(array)).data, checksum)
    return checksum


def _copy_to_host(tensor: Tensor) -> Any:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()
