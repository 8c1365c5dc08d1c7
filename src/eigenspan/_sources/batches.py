"""An iterable of batches, which is read once."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import array_api_compat

from .accumulator import MomentAccumulator
from .base import Consumer, GetRowFunction, OpenOptions
from .dense import DenseSource
from .progress import report_progress
from .validation import add_error_location, check_shape, to_numeric_array, to_weight_array

OpenMatrix = Callable[[Any, OpenOptions], DenseSource]


class BatchSource:
    """Of a batch that is a tuple, as a DataLoader yields, the first item counts."""

    def __init__(
        self, batches: Iterable[Any], options: OpenOptions, open_matrix: OpenMatrix
    ) -> None:
        self._batches, self._options, self._open_matrix = batches, options, open_matrix

    def get_block_source(self, is_required: bool = False, policy: Any = None) -> None:
        return None

    def add_to(self, accumulator: MomentAccumulator, consumer: Consumer) -> MomentAccumulator:
        weights, n_items, n_rows = self._options.sample_weight, 0, 0
        # A pandas Series keeps its index, to be checked against each frame's.
        if weights is not None and not hasattr(weights, "iloc"):
            weights = to_weight_array(weights)
        shape, weights = getattr(weights, "shape", ()), getattr(weights, "iloc", weights)
        with report_progress(None) as advance:
            for index, batch in enumerate(self._batches):
                if isinstance(batch, list | tuple) and not batch:
                    continue
                try:
                    batch = _select_features(batch)
                    span = slice(n_items, n_items + int(batch.shape[0]))
                    if shape and span.stop > shape[0]:
                        raise _make_length_error(shape[0], f"at least {span.stop}")
                    part = weights[(span, ...) if len(shape) > 1 else span] if shape else weights
                    source = self._open_matrix(batch, self._options._replace(sample_weight=part))
                    accumulator = accumulator.add_batch(source, consumer)
                except (TypeError, ValueError) as error:
                    location = f"batch {index} (counting from 0)"
                    raise add_error_location(error, n_rows, location) from None
                n_items, n_rows = span.stop, n_rows + source.shape[0]
                advance(source.shape[0])
        if shape and n_items != shape[0]:
            raise _make_length_error(shape[0], str(n_items))
        return accumulator

    def check_has_rows(self, method: str) -> NoReturn:
        raise TypeError(
            f"{method} needs an array, but got an iterable of batches, which is read only once. "
            f"Call fit on the iterable, then {method.removeprefix('fit_')} on each batch."
        )

    def map_rows(self, get_function: GetRowFunction) -> NoReturn:
        self.check_has_rows("transform")


def _make_length_error(n_weights: int, n_rows: str) -> ValueError:
    return ValueError(
        f"sample_weight has {n_weights} entries, but the batches have {n_rows} rows. Pass one "
        "weight per row."
    )


def _select_features(batch: Any) -> Any:
    """The part of a batch that holds its rows. It has a shape of two or more dimensions."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch is a mapping with the keys {list(batch)[:8]}. Select the features: "
            "(batch[key] for batch in batches)."
        )
    if isinstance(batch, list | tuple):
        first = batch[0]
        if len(getattr(first, "shape", ())) >= 2 or (
            isinstance(batch, tuple) and _is_nested(first)
        ):
            batch = first
        elif array_api_compat.is_torch_array(first):
            raise TypeError(
                "A batch is a list of 1D tensors, which may be rows or, from a DataLoader, "
                "columns. Stack them, or make the dataset return each row as one tensor."
            )
    if not hasattr(batch, "shape"):
        batch = to_numeric_array(batch)
    if len(batch.shape) < 2:
        check_shape(batch.shape)
    return batch


def _is_nested(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], list | tuple)
