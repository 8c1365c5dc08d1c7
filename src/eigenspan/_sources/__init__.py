"""Turns whatever a user passes into something that the core can read. Input is validated here."""

from .base import Source
from .opening import open_source

__all__ = ["Source", "open_source"]
