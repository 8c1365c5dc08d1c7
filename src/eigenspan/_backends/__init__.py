"""Everything that depends on an array library or a device.

`Backend` is the Array API reference. A library's module overrides what that library does faster,
and is imported when its first array is seen.
"""

from .array import Array, NonFiniteError
from .base import Backend
from .registry import HOST, get_backend, get_library, resolve_device

__all__ = [
    "HOST",
    "Array",
    "Backend",
    "NonFiniteError",
    "get_backend",
    "get_library",
    "resolve_device",
]
