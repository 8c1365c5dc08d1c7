"""A bounded copy of sparse rows that cost more to fetch than to multiply."""

import operator
from collections.abc import Iterator
from typing import Any

from .._core.source import BlockSource, PassConfig

# 134 MB in float32. The matrix-free solver makes twenty passes or more.
MAX_CACHED_ENTRIES = 2**24


def cache_if_small(source: BlockSource) -> BlockSource:
    """In memory, if it is a sparse file or a selection of sparse columns with few entries."""
    if source.density is None or source.remote or not source.read_cost:
        return source
    if source.density * source.shape[0] * source.shape[1] > MAX_CACHED_ENTRIES:
        return source
    from scipy.sparse import vstack

    from .sparse import SparseSource

    counts: list[int] = []

    def collect(blocks: Iterator[Any]) -> list[Any]:
        parts = []
        for block in blocks:
            counts.append(block.values.nnz)
            if sum(counts) > MAX_CACHED_ENTRIES:  # A selection's density is only an estimate.
                break
            parts.append(block.values)
        return parts

    parts = source.reduce_blocks(collect, operator.add, PassConfig("float64", 4096, 20))
    if sum(counts) > MAX_CACHED_ENTRIES:
        return source
    return SparseSource(vstack(parts, format="csr"), source.schema, source.weights)
