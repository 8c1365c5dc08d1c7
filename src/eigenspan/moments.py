"""`Moments` and `covariance`."""

import math
import numbers
import os
from collections.abc import Callable
from typing import Any, Self

from ._backends import HOST, Array, Backend, get_backend
from ._core import matrices
from ._core.model import UnavailableError
from ._core.moments import MomentState, scale_moments
from ._core.pca import check_float32_range
from ._core.selection import check_total_weight
from ._dtypes import SINGLE_DTYPES, get_output_dtype
from ._sources import open_source
from ._sources.accumulator import MomentAccumulator, SharedAccumulator, can_merge
from ._sources.base import Consumer, OpenOptions
from ._sources.covariance import read_covariance
from ._sources.dense import DenseSource
from ._sources.opening import reject_tuple_of_arrays
from ._utils import disable_tracing, round_if_integral

_CONSUMER = Consumer("Moments")


class Moments(SharedAccumulator):
    """The count, mean and covariance of all the rows seen, in float64.

    Any split into batches, and any order of merging, gives the same result up to rounding.
    `PCA(k).fit(moments)` solves for any options without reading the data again.

    `a + b` holds the rows of both. `moments * factor` multiplies the weight of every row so far,
    and `moments *= factor` does so in place: before each `update`, that is exponential forgetting.
    `torch.compile` calls the methods without tracing them.

    Parameters
    ----------
    device : {None, "cpu", "cuda", "cuda:N", "auto"}
        Where to compute. None computes where the data is.

    Examples
    --------
    >>> moments = Moments.of([[0, 0], [1, 2]]) + Moments.of([[2, 4]])
    >>> moments.covariance()
    array([[1., 2.],
           [2., 4.]])
    >>> (moments * 0.5).count
    1.5
    """

    def __init__(self, device: Any = None) -> None:
        super().__init__()
        self.device = device

    @classmethod
    @disable_tracing
    def of(cls, X: Any, sample_weight: Any = None, device: Any = None) -> "Moments":
        """Compute the moments of some rows.

        Parameters
        ----------
        X : array of shape (..., n_features), or anything else that `PCA.fit` takes
        sample_weight : array that broadcasts to the shape (...), optional
            Frequencies, or a mask.
        device : {None, "cpu", "cuda", "cuda:N", "auto"}

        Returns
        -------
        Moments
        """
        result = cls(device)
        result._add(X, sample_weight)
        return result

    @classmethod
    @disable_tracing
    def from_covariance(cls, C: Any, count: float, mean: Any = None) -> "Moments":
        """Create the moments of rows whose covariance is known.

        Parameters
        ----------
        C : array or frame of shape (n_features, n_features)
            With divisor n − 1.
        count : float
            The number of rows, n.
        mean : array of shape (n_features,), optional
            Zeros by default.

        Returns
        -------
        Moments
        """
        return wrap_accumulator(read_covariance(C, count, mean), cls=cls)

    @disable_tracing
    def update(self, X: Any, sample_weight: Any = None) -> None:
        """Add rows. A bad batch raises and changes nothing, and no autograd graph is kept.

        Parameters
        ----------
        X : array of shape (..., n_features), or anything else that `PCA.fit` takes but a tuple
        sample_weight : array that broadcasts to the shape (...), optional
            Frequencies, or a mask. A row of weight 0 may hold NaN.
        """
        reject_tuple_of_arrays(X, "update")
        self._add(X, sample_weight)

    def _add(self, X: Any, sample_weight: Any) -> None:
        source = open_source(X, OpenOptions(sample_weight, self.device, pools_axes=True))
        with self._lock:
            self._accumulator = source.add_to(self._accumulator, _CONSUMER)

    @disable_tracing
    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        merged = other._get_snapshot().add_to(self._get_snapshot(), _CONSUMER)
        return wrap_accumulator(merged, self.device, type(self))

    @disable_tracing
    def __radd__(self, other: int) -> "Moments":
        """Lets `sum` start from 0."""
        return self + Moments() if isinstance(other, int) and other == 0 else NotImplemented

    @disable_tracing
    def __mul__(self, factor: float) -> "Moments":
        return self.__copy__().__imul__(factor)

    __rmul__ = __mul__

    @disable_tracing
    def __imul__(self, factor: float) -> Self:
        if not (isinstance(factor, numbers.Real) or getattr(factor, "shape", None) == ()):
            return NotImplemented
        if not 0 <= (factor := float(factor)) < math.inf:
            raise ValueError(f"factor must be finite and not negative; got {factor}.")
        with self._lock:
            schema, moments = self._get_snapshot()[:2]
            if moments is not None:
                with get_backend(moments.scatter).device_context():
                    moments = scale_moments(moments, factor)
                    if moments is not None and not can_merge(moments):
                        raise ValueError(
                            f"factor={factor:g} takes the sums of squares at count="
                            f"{self.count:g} outside the range of float64. Lower factor."
                        )
            self._accumulator = MomentAccumulator(schema, moments)
        return self

    @disable_tracing
    def __copy__(self) -> "Moments":
        return wrap_accumulator(self._get_snapshot(), self.device, type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        from ._storage import encode_moments

        accumulator = self._get_snapshot()
        backend = accumulator.schema and accumulator.schema.output_backend
        return _unpickle, (encode_moments(accumulator), backend, self.device, type(self))

    def __repr__(self) -> str:
        schema = self._accumulator.schema
        return f"Moments(count={self.count:g}, columns={schema and schema.n_features})"

    @property
    @disable_tracing
    def count(self) -> float:
        """The total weight: an int if it is a whole number."""
        return round_if_integral(self._accumulator.total_weight)

    @property
    @disable_tracing
    def mean(self) -> Array:
        """The mean, of shape (n_features,)."""
        try:
            return self._derive(lambda moments: moments.mean, needs_variance=False)
        except ValueError as error:
            raise UnavailableError(*error.args) from None

    @disable_tracing
    def covariance(self) -> Array:
        """Return the covariance with divisor n − 1, of shape (n_features, n_features)."""
        return self._derive(matrices.compute_covariance)

    @disable_tracing
    def correlation(self) -> Array:
        """Return the correlations, of shape (n_features, n_features); 0 for a constant column."""
        return self._derive(matrices.compute_correlation)

    @disable_tracing
    def second_moment(self) -> Array:
        """Return the mean of x·xᵀ with divisor n, of shape (n_features, n_features)."""
        return self._derive(matrices.compute_second_moment, needs_variance=False)

    @disable_tracing
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `eigenspan.load` reads. If that fails, an older file stays intact.

        Parameters
        ----------
        path : str or path-like
        """
        from ._storage import save_moments

        save_moments(path, self._get_snapshot())

    def _derive(self, derive: Callable[[MomentState], Array], needs_variance: bool = True) -> Array:
        accumulator = self._get_snapshot()
        moments = accumulator.require_moments(needs_variance)
        with get_backend(moments.scatter).device_context():
            return _get_output_backend(accumulator).float64_backend.asarray(derive(moments))


def wrap_accumulator(
    accumulator: MomentAccumulator, device: Any = None, cls: type[Moments] = Moments
) -> Moments:
    result = cls(device)
    result._accumulator = accumulator
    return result


def _unpickle(content: bytes, backend: Backend | None, device: Any, cls: type[Moments]) -> Moments:
    from ._storage import decode_record

    accumulator = decode_record(content, backend)
    assert isinstance(accumulator, MomentAccumulator)
    return wrap_accumulator(accumulator, device, cls)


def _get_output_backend(owner: Any) -> Backend:
    return owner.schema.output_backend or HOST


@disable_tracing
def covariance(X: Any, *, sample_weight: Any = None) -> Array:
    """Compute the covariance of the rows, with divisor n − 1.

    Parameters
    ----------
    X : array of shape (n_samples, n_features), or anything else that `PCA.fit` takes
    sample_weight : array of shape (n_samples,), optional
        Frequencies, or a mask.

    Returns
    -------
    array of shape (n_features, n_features)
        In X's library, device and dtype.

    Examples
    --------
    >>> covariance([[0, 0], [1, 2], [2, 4]])
    array([[1., 2.],
           [2., 4.]])
    """
    source = open_source(X, OpenOptions(sample_weight))
    owner: Any = source if isinstance(source, DenseSource) else None
    if owner is not None:
        check_total_weight(owner.weights.total)
        moments = owner.backend.run_in_full_precision(matrices.compute_source_moments, owner)
    else:
        owner = source.add_to(MomentAccumulator(), Consumer("covariance"))
        moments = owner.require_moments()
    with get_backend(moments.scatter).device_context():
        if moments.input_dtype in SINGLE_DTYPES:
            largest = float(get_backend(moments.squares).xp.max(moments.squares))
            if (largest := largest / (moments.total_weight - 1)) > 0:
                check_float32_range(largest, largest, "or use Moments.of(X).covariance()")
        matrix = matrices.compute_covariance(moments)
        return _get_output_backend(owner).asarray(matrix, get_output_dtype(moments.input_dtype))
