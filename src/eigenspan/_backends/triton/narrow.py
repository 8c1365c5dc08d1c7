"""Converts and multiplies in one read, where one tile covers the whole product."""

from typing import Any

import torch
import triton
import triton.language as tl

from .launch import Device, Launch, launch, round_up
from .operands import Encoding, Slice, add_statistics, align, load_tile, round_stochastically

# Terms per program and launch, which limits the additions to a float32 accumulator.
_MAX_RUN_LENGTH = 2**15


@triton.jit(do_not_specialize=["first_term", "n_terms", "size", "run_length"])
def _narrow_kernel(
    values: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    sqrt_weights: tl.tensor,
    first_term: tl.tensor,
    n_terms: tl.tensor,
    size: tl.tensor,
    term_stride: tl.tensor,
    index_stride: tl.tensor,
    IS_GRAM: tl.constexpr,
    TERM_ALIGNMENT: tl.constexpr,
    INDEX_ALIGNMENT: tl.constexpr,
    statistics: tl.tensor,
    partials: tl.tensor,
    run_length: tl.tensor,
    ENCODING: tl.constexpr,
    CHAIN_STEPS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    n_terms, index_stride = align(n_terms, TERM_ALIGNMENT), align(index_stride, TERM_ALIGNMENT)
    size, term_stride = align(size, INDEX_ALIGNMENT), align(term_stride, INDEX_ALIGNMENT)
    run, indices = tl.program_id(0), tl.arange(0, TILE)
    values += indices.to(tl.int64)[None, :] * index_stride
    total, chain = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    sums, magnitudes = tl.zeros((STEP, TILE), tl.float32), tl.zeros((STEP, TILE), tl.float32)
    total_sums = tl.zeros((TILE,), tl.float64)
    begin = align(run * run_length, STEP)
    n_steps = tl.cdiv(tl.maximum(tl.minimum(run_length, n_terms - begin), 0), STEP)
    for step in range(n_steps):
        terms = begin + step * STEP + tl.arange(0, STEP)
        pointers = values + terms.to(tl.int64)[:, None] * term_stride
        tile, roots = load_tile(
            pointers, shift, scale, sqrt_weights, terms, indices, n_terms, size, IS_GRAM, tl.float32
        )
        sums += tile * roots
        if ENCODING == "stochastic":
            magnitudes = tl.maximum(magnitudes, tl.abs(tile))
            high = round_stochastically(tile, terms + first_term, indices)
        else:
            high = tile.to(values.dtype.element_ty if ENCODING == "none" else tl.float16)
        chain = tl.dot(high.T, high, chain)
        if ENCODING == "split":  # Symmetrizing turns this term into the two cross terms.
            chain = tl.dot(high.T, (2 * (tile - high.to(tl.float32))).to(tl.float16), chain)
        if (step % CHAIN_STEPS == CHAIN_STEPS - 1) | (step == n_steps - 1):
            total, chain = total + chain, chain * 0
            total_sums, sums = total_sums + tl.sum(sums, 0), tl.zeros_like(sums)
    targets = partials + (run * TILE + indices[:, None]) * TILE + indices[None, :]
    tl.atomic_add(targets, total.to(tl.float64), sem="relaxed")
    add_statistics(
        statistics + run * 3 * size + indices, indices < size, size, total_sums, magnitudes
    )


def _get_settings(device: Device, size: int) -> tuple[int, Launch]:
    tile_size = max(16, triton.next_power_of_2(size))
    return tile_size, device.settings.narrow_products[tile_size]


def get_max_length(device: Device, size: int) -> int:
    return _get_settings(device, size)[1].occupancy * device.n_multiprocessors * _MAX_RUN_LENGTH


class NarrowProduct:
    """Accumulates in float64."""

    def __init__(self, device: Device, first: Slice, encoding: Encoding) -> None:
        values, self._encoding = first.values, encoding
        tile_size, self._settings = _get_settings(device, values.shape[1])
        self._length = device.settings.accumulation_length // (2 if encoding == "split" else 1)
        n_runs = self._settings.occupancy * device.n_multiprocessors
        n_runs = min(n_runs, triton.cdiv(values.shape[0], self._length))
        self.statistics = values.new_zeros((n_runs, 3, values.shape[1]), dtype=torch.float64)
        self._partials = values.new_zeros((n_runs, tile_size, tile_size), dtype=torch.float64)

    def add(self, part: Slice) -> None:
        (n_runs, tile_size, _), step = self._partials.shape, self._settings.step
        launch(
            _narrow_kernel,
            n_runs,
            self._settings,
            *(*part.arguments, self.statistics, self._partials),
            round_up(triton.cdiv(part.values.shape[0], n_runs), step),
            ENCODING=self._encoding,
            CHAIN_STEPS=self._length // step,
            TILE=tile_size,
        )

    def finish(self) -> Any:
        size = self.statistics.shape[2]
        total = self._partials.sum(0)[:size, :size]
        return (total + total.T) / 2
