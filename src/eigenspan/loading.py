"""`load`."""

import os
from typing import TYPE_CHECKING

from ._sources.accumulator import MomentAccumulator
from .moments import Moments, wrap_accumulator

if TYPE_CHECKING:
    from .estimator import PCA


def load(path: str | os.PathLike[str]) -> "PCA | Moments":
    """Read a file that `PCA.save` or `Moments.save` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    PCA or Moments
        With NumPy arrays, wherever it was fitted.

    Raises
    ------
    ValueError
        If the file is damaged, foreign or of a newer format version.

    Examples
    --------
    >>> import eigenspan
    >>> eigenspan.Moments.of([[0, 1], [2, 5]]).save("moments.safetensors")
    >>> eigenspan.load("moments.safetensors").mean
    array([1., 3.])
    """
    from ._storage import load_record

    loaded = load_record(path)
    if isinstance(loaded, MomentAccumulator):
        return wrap_accumulator(loaded)
    from .estimator import create_estimator

    return create_estimator(*loaded)
