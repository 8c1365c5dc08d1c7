"""Fits and moments as safetensors, in a file or in bytes. `docs/file-format.md` has the format."""

from .atomic import open_atomic_path
from .container import Record
from .records import (
    create_fit_record,
    create_moments_record,
    decode_arrays,
    decode_fit,
    decode_record,
    encode_fit,
    encode_moments,
    load_fit,
    load_record,
    save_fit,
    save_moments,
)

__all__ = [
    "Record",
    "create_fit_record",
    "create_moments_record",
    "decode_arrays",
    "decode_fit",
    "decode_record",
    "encode_fit",
    "encode_moments",
    "load_fit",
    "load_record",
    "open_atomic_path",
    "save_fit",
    "save_moments",
]
