"""Exact PCA on any array, on any device, at any size."""

import importlib
from typing import TYPE_CHECKING, Any

from .loading import load
from .moments import Moments, covariance

if TYPE_CHECKING:
    from .estimator import PCA

__all__ = ["PCA", "Moments", "covariance", "load"]


def __getattr__(name: str) -> Any:
    # These load scikit-learn, torch or matplotlib, which take a second to import.
    if name == "PCA":
        from .estimator import PCA

        return PCA
    if name in ("anndata", "distributed", "nn", "plot", "xarray"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
