"""The symmetric product of an operand with itself, on the tiles on and above the diagonal."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import TILE_SIZE, Device, launch, round_up
from .operands import align

# Five pairs of int8 digits can be summed over this many terms without overflowing int32.
MAX_INTEGER_TERMS = 2**14
_MIN_SPLIT_TERMS = 1024
_MAX_PARTIAL_BYTES = 2**28


@triton.jit
def _load_operand(
    operand: tl.tuple,
    start: tl.tensor,
    first_index: tl.tensor,
    IS_TERM_MAJOR: tl.constexpr,
    USES_DESCRIPTORS: tl.constexpr,
    STEP: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """(STEP, TILE), with zeros outside the operand."""
    data, n_terms, width, stride = operand
    if USES_DESCRIPTORS:
        tile = (
            data.load([first_index, start]).T if IS_TERM_MAJOR else data.load([start, first_index])
        )
    else:
        terms, indices = start + tl.arange(0, STEP), first_index + tl.arange(0, TILE)
        ALIGNMENT: tl.constexpr = 128 // data.dtype.element_ty.primitive_bitwidth
        stride = align(stride, ALIGNMENT).to(tl.int64)
        if IS_TERM_MAJOR:
            mask = (indices < width)[:, None] & (terms < align(n_terms, ALIGNMENT))[None, :]
            tile = tl.load(data + indices[:, None] * stride + terms[None, :], mask, 0.0).T
        else:
            mask = (terms < n_terms)[:, None] & (indices < align(width, ALIGNMENT))[None, :]
            tile = tl.load(data + terms[:, None] * stride + indices[None, :], mask, 0.0)
    return tile


@triton.jit
def _add_tile(
    corner: tl.tensor, tile: tl.tensor, i: tl.tensor, j: tl.tensor, size: tl.tensor
) -> None:
    offsets = tl.arange(0, tile.shape[0])
    mask = (offsets < size - i)[:, None] & (offsets < size - j)[None, :]
    tl.atomic_add(corner + (offsets[:, None] * size + offsets[None, :]), tile, mask, sem="relaxed")


@triton.jit(do_not_specialize=["n_terms", "width", "stride", "n_tiles", "size", "run_length"])
def _product_kernel(
    data: tl.tensor,
    n_terms: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    tiles: tl.tensor,
    n_tiles: tl.tensor,
    partials: tl.tensor,
    size: tl.tensor,
    run_length: tl.tensor,
    IS_INTEGER: tl.constexpr,
    N_PARTS: tl.constexpr,
    CHAIN_STEPS: tl.constexpr,
    IS_TERM_MAJOR: tl.constexpr,
    USES_DESCRIPTORS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program adds `run_length` terms to one tile of one partial sum, which it alone writes."""
    run, tile = tl.program_id(0) // n_tiles, tl.program_id(0) % n_tiles
    i, j = tl.load(tiles + 2 * tile) * TILE, tl.load(tiles + 2 * tile + 1) * TILE
    operand, part_width = (data, n_terms, width, stride), align(width // N_PARTS, 64)
    begin = align(run * run_length, STEP)
    n_steps = tl.cdiv(tl.maximum(tl.minimum(run_length, n_terms - begin), 0), STEP)
    partials += (run * size + i).to(tl.int64) * size + j
    if IS_INTEGER:
        # The pairs of digits whose positions add up to `power` share one exact sum.
        factor = tl.full((), 1.0, tl.float64)
        for power in range(2 * N_PARTS - 1):
            first = tl.maximum(0, power - N_PARTS + 1)
            n_pairs = tl.minimum(power, N_PARTS - 1) - first + 1
            exact = tl.zeros((TILE, TILE), tl.int32)
            for step in range(n_pairs * n_steps):
                digit, start = first + step % n_pairs, begin + step // n_pairs * STEP
                left, right = i + digit * part_width, j + (power - digit) * part_width
                a = _load_operand(operand, start, left, True, USES_DESCRIPTORS, STEP, TILE)
                b = _load_operand(operand, start, right, True, USES_DESCRIPTORS, STEP, TILE)
                exact = tl.dot(a.T, b, exact, out_dtype=tl.int32)
            _add_tile(partials, exact.to(tl.float64) * factor, i, j, size)
            factor *= 256.0
    else:
        total, chain = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
        # Of two parts, the product of the low ones is below float32's rounding, and left out.
        N_PAIRS: tl.constexpr = 2 * N_PARTS - 1
        for step in range(N_PAIRS * n_steps):
            pair, start = step % N_PAIRS, begin + step // N_PAIRS * STEP
            left, right = i + pair % 2 * part_width, j + pair // 2 * part_width
            a = _load_operand(operand, start, left, IS_TERM_MAJOR, USES_DESCRIPTORS, STEP, TILE)
            b = _load_operand(operand, start, right, IS_TERM_MAJOR, USES_DESCRIPTORS, STEP, TILE)
            chain = tl.dot(a.T, b, chain)
            if step % CHAIN_STEPS == CHAIN_STEPS - 1:
                # Assigning zeros would compile to a select in every step, which waits for `dot`.
                total, chain = total + chain, chain * 0
        _add_tile(partials, (total + chain).to(tl.float64), i, j, size)


@triton.jit(do_not_specialize=["size"])
def _mirror_kernel(matrix: tl.tensor, size: tl.tensor, STEP: tl.constexpr) -> None:
    """Copies the upper triangle to the lower."""
    i, j = tl.program_id(0) // tl.cdiv(size, STEP), tl.program_id(0) % tl.cdiv(size, STEP)
    rows = (i * STEP + tl.arange(0, STEP)).to(tl.int64)[:, None]
    columns = (j * STEP + tl.arange(0, STEP)).to(tl.int64)[None, :]
    mask = (rows < columns) & (columns < size)
    tl.store(matrix + columns * size + rows, tl.load(matrix + rows * size + columns, mask), mask)


@functools.lru_cache(maxsize=32)
def _list_tiles(n_across: int, device: Any) -> Any:
    """In bands of eight tile rows, so that the programs that run together share operands in L2."""
    pairs = [(i, j) for i in range(n_across) for j in range(i, n_across)]
    pairs.sort(key=lambda pair: (pair[0] // 8, pair[1]))
    return torch.tensor(pairs, dtype=torch.int32, device=device)


def count_runs(device: Device, size: int, n_terms: float = math.inf) -> int:
    """Into how many runs to split the terms, so that the last wave of programs is nearly full."""
    n_across, n_slots = triton.cdiv(size, TILE_SIZE), device.n_multiprocessors
    n_tiles = n_across * (n_across + 1) // 2
    limit = min(3 * n_slots / n_tiles, n_terms / _MIN_SPLIT_TERMS, _MAX_PARTIAL_BYTES / 8 / size**2)
    return max(
        range(1, max(1, int(limit)) + 1),
        key=lambda count: count * n_tiles / round_up(count * n_tiles, n_slots) * 0.998**count,
    )


def to_operand(values: Any) -> Any:
    """Half-precision values in an aligned layout: as they are, or as a copy padded with zeros."""
    axis, (n_terms, size) = int(values.stride(1) == 1), values.shape
    is_dense = values.stride(axis) == 1 and values.stride(1 - axis) >= values.shape[axis]
    lengths = (values.data_ptr() // 2, values.shape[axis], values.stride(1 - axis))
    if is_dense and math.gcd(*lengths) % 8 == 0:
        return values
    shape = round_up(n_terms, 8), round_up(size, 8)
    padded = values.new_zeros(shape) if axis else values.new_zeros(shape[::-1]).T
    padded[:n_terms, :size] = values
    return padded


class SymmetricProduct:
    """Accumulates in float64."""

    def __init__(self, device: Device, values: Any, n_parts: int) -> None:
        (n_terms, size), self._settings, self._n_parts = values.shape, device.settings, n_parts
        shape = count_runs(device, size, n_terms), size, size
        self._partials = values.new_zeros(shape, dtype=torch.float64)
        self._tiles = _list_tiles(triton.cdiv(size, TILE_SIZE), values.device)

    def add(self, operand: Any) -> None:
        table, (n_runs, size, _) = self._settings, self._partials.shape
        is_integer, is_term_major = operand.dtype == torch.int8, operand.stride(1) != 1
        settings = table.integer_product if is_integer else table.product
        data = operand.T if is_term_major else operand
        stride, tile_shape = data.stride(0), [settings.step, TILE_SIZE]
        if table.uses_descriptors:
            data = TensorDescriptor.from_tensor(data, tile_shape[:: -1 if is_term_major else 1])
        launch(
            _product_kernel,
            n_runs * len(self._tiles),
            settings,
            *(data, *operand.shape, stride, self._tiles, len(self._tiles), self._partials, size),
            round_up(triton.cdiv(operand.shape[0], n_runs), settings.step),
            IS_INTEGER=is_integer,
            N_PARTS=self._n_parts,
            CHAIN_STEPS=table.accumulation_length // settings.step,
            IS_TERM_MAJOR=is_term_major,
            USES_DESCRIPTORS=table.uses_descriptors,
            TILE=TILE_SIZE,
        )

    def finish(self) -> Any:
        partials, settings = self._partials, self._settings.mirror
        matrix, size = partials[0] if len(partials) == 1 else partials.sum(0), partials.shape[1]
        launch(_mirror_kernel, triton.cdiv(size, settings.step) ** 2, settings, matrix, size)
        return matrix
