"""A source whose missing cells are counted before the options of its fit are chosen."""

from typing import Any

from .._core.missing import DEFAULT_POLICY, CellPolicy
from .._core.selection import check_total_weight
from .._core.source import BlockSource
from .base import Source
from .prepared import observe_source, validate_observed


class ObservedSource:
    """A fit reuses its pass, which is the one that a fit with dropped columns begins with."""

    def __init__(self, source: Source, marker: float | None, is_kept: Any) -> None:
        """`source` must be rereadable. Columns where `is_kept` is false may hold anything."""
        policy = CellPolicy("mean", marker, is_kept)
        blocks: Any = source.get_block_source(True, policy)
        check_total_weight(blocks.weights.total)
        blocks.observed = observe_source(blocks, policy)
        self._blocks, self.observed = blocks, blocks.observed
        self.add_to, self.map_rows = source.add_to, source.map_rows
        self.check_has_rows = source.check_has_rows

    def get_block_source(self, is_required: bool = False, policy: Any = None) -> BlockSource:
        validate_observed(self._blocks, self.observed, policy or DEFAULT_POLICY)
        return self._blocks
