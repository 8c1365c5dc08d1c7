"""The container: float64 arrays and one JSON header, with a version and checksums."""

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from .._backends import HOST
from .atomic import PathLike, open_atomic_path

MAX_VERSION = 2
_METADATA_KEY = "eigenspan"


class Record(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, Any]


def _compute_header_checksum(header: dict[str, Any]) -> int:
    content = {key: value for key, value in header.items() if key != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _serialize(record: Record) -> tuple[dict[str, Any], dict[str, str]]:
    arrays = {
        name: np.ascontiguousarray(HOST.asarray(a), "<f8") for name, a in record.arrays.items()
    }
    checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
    checksums["header"] = _compute_header_checksum(record.header)
    return arrays, {
        _METADATA_KEY: json.dumps(record.header | {"crc32": checksums}, allow_nan=False)
    }


def write_file(path: PathLike, record: Record) -> None:
    arrays, metadata = _serialize(record)
    with open_atomic_path(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {os.fspath(path)!r}: {error}") from None


def write_bytes(record: Record) -> bytes:
    return safetensors.numpy.save(*_serialize(record))


class Section:
    """An object of the header, and the arrays that belong to it. Whatever is read is validated."""

    def __init__(self, values: Any, load_array: Callable[[str], Any], prefix: str = "") -> None:
        self._values, self._load_array, self._prefix = values, load_array, prefix

    def make_error(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{self._prefix}{key} must be {expected}")

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get_value(self, key: str, *types: type) -> Any:
        """An entry of one of these JSON types. A missing entry counts as null."""
        value = self._values.get(key)
        if type(value) not in types:
            raise self.make_error(key, " or ".join(each.__name__ for each in types))
        return value

    def get_flag(self, key: str) -> bool:
        """False if it is absent."""
        return bool(self.get_value(key, bool, type(None)))

    def get_integer(self, key: str, minimum: int, maximum: int = sys.maxsize) -> int:
        if not minimum <= (value := self.get_value(key, int)) <= maximum:
            raise self.make_error(key, f"between {minimum} and {maximum}")
        return value

    def get_number(self, key: str, minimum: float = 0.0) -> float:
        if not minimum <= (value := self.get_value(key, float, int)) <= sys.float_info.max:
            raise self.make_error(key, f"finite and at least {minimum:g}")
        return float(value)

    def get_section(self, key: str) -> "Section":
        return Section(self.get_value(key, dict), self._load_array, f"{key}.")

    def get_array(self, key: str, *shape: int, minimum: float = -sys.float_info.max) -> Any:
        array = self._load_array(self._prefix + key)
        if array.dtype != np.float64 or array.shape != shape:
            raise self.make_error(key, f"a float64 array of shape {shape}")
        if array.size and not minimum <= array.min() <= array.max() < np.inf:
            raise self.make_error(key, "free of NaN, infinity and values out of range")
        return array


class _UnknownFormatError(Exception):
    pass


@contextmanager
def _report_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _UnknownFormatError as error:
        raise ValueError(f"{name} {error}") from None
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(
            f"{name} is damaged, cut short or not an eigenspan file: {str(error)[:200]!r}. "
            "Copy it again, or save it again."
        ) from None


@contextmanager
def read_file(path: PathLike) -> Iterator[Section]:
    """Yield the header. A ValueError inside the block is reported as damage to this file."""
    with open(path, "rb"):  # Raises the usual errors, which name the file.
        pass
    with (
        _report_damage(repr(os.fspath(path))),
        safetensors.safe_open(os.fspath(path), "numpy") as file,
    ):
        yield _parse_header(file.metadata(), file.get_tensor)


@contextmanager
def read_bytes(content: bytes) -> Iterator[Section]:
    with _report_damage("The saved state"):
        arrays = safetensors.numpy.load(content)  # It does not return the metadata.
        table = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        yield _parse_header(table.get("__metadata__"), arrays.__getitem__)


@contextmanager
def read_arrays(header: str, arrays: dict[str, Any]) -> Iterator[Section]:
    with _report_damage("The saved state"):
        yield _parse_header({_METADATA_KEY: header}, arrays.__getitem__)


def _parse_header(metadata: dict[str, str] | None, get_tensor: Callable[[str], Any]) -> Section:
    text = (metadata or {}).get(_METADATA_KEY)
    if text is None:
        raise _UnknownFormatError(
            "is a safetensors file, but not one that PCA.save or Moments.save wrote. Open it with "
            "the library that did."
        )
    values = json.loads(text)
    if not isinstance(values, dict):
        raise ValueError("the header must be a JSON object")

    def load_array(name: str) -> Any:
        array = get_tensor(name)
        if name in checksums and zlib.crc32(array) != checksums[name]:
            raise ValueError(f"{name} does not match its checksum")
        return array

    header = Section(values, load_array)
    if (version := header.get_integer("version", 1)) > MAX_VERSION:
        raise _UnknownFormatError(
            f"has format version {version}, and this eigenspan reads up to version {MAX_VERSION}. "
            "Upgrade eigenspan."
        )
    checksums = header.get_value("crc32", dict, type(None)) or {}
    if "header" in checksums and checksums["header"] != _compute_header_checksum(values):
        raise ValueError("the header does not match its checksum")
    return header
