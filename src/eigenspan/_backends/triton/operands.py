"""Turns blocks into the operands of a symmetric product, in one read.

A product sums over *terms*, and has one row and column per *index*. For a covariance those are the
data's rows and columns, and for a Gram matrix its columns and rows.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl

from ..kernels import Block, BlockTransform
from .launch import Device, get_alignments, launch, round_up, to_supported_dtype

if TYPE_CHECKING:
    from ..cuda import CudaBackend

Encoding = Literal["none", "stochastic", "split", "digits"]
"""Of the operand: half precision as stored, one or two float16 parts, or int8 digits."""


class Slice(NamedTuple):
    """Some terms of Z, before the transform. Any of the vectors may be None."""

    values: Any
    """(terms, indices)."""
    shift: Any
    scale: Any
    sqrt_weights: Any
    first_term: int
    is_gram: bool

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The leading arguments of a kernel that calls `load_tile`."""
        sizes = (*self.values.shape, *self.values.stride())
        return *self[:5], *sizes, self.is_gram, *get_alignments(self.values)


def iterate_slices(
    backend: "CudaBackend",
    blocks: Iterator[Block],
    transform: BlockTransform,
    is_gram: bool,
    get_length: Callable[[Any], int],
) -> Iterator[Slice]:
    """Views of the blocks. None has more terms than `get_length` or, rounded up, than the first."""
    view, dtype = backend.view_as_tensor, getattr(torch, transform.dtype)
    vectors = [None if each is None else view(each).contiguous() for each in transform[1:]]
    length = 0
    for block in blocks:
        values = view(block.values).T if is_gram else view(block.values)
        weights = view(block.weights)
        length = length or min(get_length(values), round_up(values.shape[0], 128))
        for start in range(0, values.shape[0], length):
            span, first_term = slice(start, start + length), block.span.start + start
            columns = slice(first_term if is_gram else 0, None)
            shift, scale = (None if each is None else each[columns] for each in vectors)
            roots = None if weights is None else (weights if is_gram else weights[span]).sqrt()
            roots = None if roots is None else roots.to(dtype)
            yield Slice(to_supported_dtype(values[span]), shift, scale, roots, first_term, is_gram)


@triton.jit
def align(value: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """The same value, of which the compiler then knows that it is a multiple."""
    return value // ALIGNMENT * ALIGNMENT


@triton.jit
def _load_vector(
    vector: tl.tensor, positions: tl.tensor, length: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    return tl.expand_dims(tl.load(vector + positions, positions < length, 0.0), 1 - AXIS)


@triton.jit
def load_tile(
    pointers: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    sqrt_weights: tl.tensor,
    terms: tl.tensor,
    indices: tl.tensor,
    n_terms: tl.tensor,
    size: tl.tensor,
    IS_GRAM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """A tile of Z, with zeros outside the slice and in rows of weight 0, and its rows' √weights."""
    if IS_GRAM:
        rows, n_rows, columns, n_columns = indices, size, terms, n_terms
    else:
        rows, n_rows, columns, n_columns = terms, n_terms, indices, size
    ROW_AXIS: tl.constexpr = 1 if IS_GRAM else 0
    is_kept = (terms < n_terms)[:, None] & (indices < size)[None, :]
    tile = tl.load(pointers, is_kept, 0.0).to(DTYPE)
    if shift is not None:
        tile -= _load_vector(shift, columns, n_columns, 1 - ROW_AXIS)
    if scale is not None:
        tile *= _load_vector(scale, columns, n_columns, 1 - ROW_AXIS)
    roots = tl.full((1, 1), 1.0, DTYPE)
    if sqrt_weights is not None:
        roots = _load_vector(sqrt_weights, rows, n_rows, ROW_AXIS)
        tile *= roots
        is_kept &= roots > 0
    return tl.where(is_kept, tile, 0.0), roots


@triton.jit
def _hash(index: tl.tensor) -> tl.tensor:
    """MurmurHash3's finalizer, on a Weyl sequence."""
    value = index.to(tl.uint32) * 0x9E3779B1 + 0x7F4A7C15
    value = (value ^ (value >> 16)) * 0x85EBCA6B
    value = (value ^ (value >> 13)) * 0xC2B2AE35
    return value ^ (value >> 16)


@triton.jit
def round_stochastically(tile: tl.tensor, terms: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """To float16. The dither fills the 13 discarded bits, and depends only on the position."""
    dither = (_hash(terms)[:, None] * (_hash(indices + 0x40000000) | 1)[None, :]) >> 19
    bits = (tile.to(tl.uint32, bitcast=True) + dither) & 0xFFFFE000
    return bits.to(tl.float32, bitcast=True).to(tl.float16)


@triton.jit
def add_statistics(
    statistics: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    sums: tl.tensor,
    magnitudes: tl.tensor,
) -> None:
    """Each address belongs to one program, so the order of the additions is fixed."""
    tl.store(statistics, tl.load(statistics, mask) + sums, mask)
    largest = tl.max(magnitudes, 0).to(tl.float64)
    tl.store(statistics + stride, tl.maximum(tl.load(statistics + stride, mask), largest), mask)


@triton.jit(do_not_specialize=["first_term", "n_terms", "size", "run_length"])
def _convert_kernel(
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
    output: tl.tensor,
    output_term_stride: tl.tensor,
    output_index_stride: tl.tensor,
    run_length: tl.tensor,
    ENCODING: tl.constexpr,
    N_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program covers `run_length` terms of WIDTH indices."""
    DTYPE: tl.constexpr = tl.float64 if ENCODING == "digits" else tl.float32
    n_terms, index_stride = align(n_terms, TERM_ALIGNMENT), align(index_stride, TERM_ALIGNMENT)
    size, term_stride = align(size, INDEX_ALIGNMENT), align(term_stride, INDEX_ALIGNMENT)
    run, column = tl.program_id(0) // tl.cdiv(size, WIDTH), tl.program_id(0) % tl.cdiv(size, WIDTH)
    indices, padded_size = column * WIDTH + tl.arange(0, WIDTH), tl.cdiv(size, 64) * 64
    values += indices.to(tl.int64)[None, :] * index_stride
    sums = tl.zeros((STEP, WIDTH), DTYPE)
    squares, magnitudes = tl.zeros_like(sums), tl.zeros((STEP, WIDTH), tl.float32)
    begin = align(run * run_length, STEP)
    for start in range(begin, tl.minimum(begin + run_length, n_terms), STEP):
        terms = start + tl.arange(0, STEP)
        pointers = values + terms.to(tl.int64)[:, None] * term_stride
        tile, roots = load_tile(
            pointers, shift, scale, sqrt_weights, terms, indices, n_terms, size, IS_GRAM, DTYPE
        )
        if ENCODING == "none":
            squares += tile * tile
        else:
            targets = output + terms[:, None] * output_term_stride
            targets += indices[None, :] * output_index_stride
            mask = (terms < tl.cdiv(n_terms, 16) * 16)[:, None] & (indices < padded_size)[None, :]
        if ENCODING == "digits":
            biased = tile + 6755399441055744.0  # With 1.5·2⁵² added, the low bits are an integer.
            tile, integers = biased - 6755399441055744.0, biased.to(tl.int64, bitcast=True)
            for part in tl.static_range(N_PARTS):
                digits = integers.to(tl.int8)
                integers = (integers - digits) >> 8
                tl.store(targets + part * padded_size * output_index_stride, digits, mask)
        else:
            magnitudes = tl.maximum(magnitudes, tl.abs(tile))
        if ENCODING == "stochastic":
            tl.store(targets, round_stochastically(tile, terms + first_term, indices), mask)
        if ENCODING == "split":
            tl.store(targets, tile, mask)
            low = tile - tile.to(tl.float16).to(tl.float32)
            tl.store(targets + padded_size * output_index_stride, low, mask)
        sums += tile * roots
    statistics += run * 3 * size + indices
    add_statistics(statistics, indices < size, size, tl.sum(sums, 0), magnitudes)
    if ENCODING == "none":
        total = tl.load(statistics + 2 * size, indices < size) + tl.sum(squares, 0)
        tl.store(statistics + 2 * size, total, indices < size)


class Converter:
    """Encodes slices into one buffer, and accumulates the statistics of each index."""

    def __init__(self, device: Device, first: Slice, encoding: Encoding, n_parts: int) -> None:
        values, settings = first.values, device.settings.convert
        (n_terms, size), self._encoding, self._n_parts = values.shape, encoding, n_parts
        is_term_major = values.stride(0) < values.stride(1)
        self._width = min(128, max(16, triton.next_power_of_2(size)))
        if encoding == "digits":  # Integer tensor cores need contiguous terms.
            self._width, is_term_major = 32, True
        elif is_term_major:
            self._width = 16
        self._settings = settings._replace(step=settings.step * 128 // self._width)
        self._n_columns = triton.cdiv(size, self._width)
        n_runs = triton.cdiv(settings.occupancy * device.n_multiprocessors, self._n_columns)
        n_runs = min(n_runs, triton.cdiv(n_terms, 4 * self._settings.step))
        self.statistics = values.new_zeros((n_runs, 3, size), dtype=torch.float64)
        """For each run of terms: the sums, the largest magnitudes and the sums of squares."""
        self._buffer = None
        if encoding != "none":
            dtype = torch.int8 if encoding == "digits" else torch.float16
            shape = round_up(n_terms, 128), n_parts * round_up(size, 64)
            buffer = values.new_zeros(shape[::-1] if is_term_major else shape, dtype=dtype)
            self._buffer = buffer.T if is_term_major else buffer

    def convert(self, part: Slice) -> Any:
        """The operand: (terms, parts × indices), padded with zeros to 16 terms and 64 indices."""
        n_terms, n_runs, buffer = part.values.shape[0], self.statistics.shape[0], self._buffer
        launch(
            _convert_kernel,
            n_runs * self._n_columns,
            self._settings,
            *part.arguments,
            self.statistics,
            buffer,
            *((0, 0) if buffer is None else buffer.stride()),
            round_up(triton.cdiv(n_terms, n_runs), self._settings.step),
            ENCODING=self._encoding,
            N_PARTS=self._n_parts,
            WIDTH=self._width,
        )
        return None if buffer is None else buffer[: round_up(n_terms, 16)]
