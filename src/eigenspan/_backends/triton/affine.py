"""Subtracts, multiplies and adds the bias in one read, straight into the output."""

import math
from typing import Any

import triton
import triton.language as tl

from .launch import Device, get_alignments, launch, to_supported_dtype
from .operands import align

_TILE_ROWS = 128


@triton.jit(do_not_specialize=["n_rows", "n_inputs", "n_outputs"])
def _affine_kernel(
    values: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    n_rows: tl.tensor,
    n_inputs: tl.tensor,
    n_outputs: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    INPUT_ALIGNMENT: tl.constexpr,
    OUTPUT_ALIGNMENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    n_inputs, row_stride = align(n_inputs, INPUT_ALIGNMENT), align(row_stride, INPUT_ALIGNMENT)
    n_outputs = align(n_outputs, OUTPUT_ALIGNMENT)
    n_across = tl.cdiv(n_outputs, WIDTH)
    rows = ((tl.program_id(0) // n_across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    outputs = (tl.program_id(0) % n_across * WIDTH + tl.arange(0, WIDTH))[None, :]
    values += rows * row_stride
    weight += outputs.to(tl.int64) * n_inputs
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, n_inputs, STEP):
        inputs = start + tl.arange(0, STEP)
        is_input = inputs < n_inputs
        pointers = values + inputs.to(tl.int64)[None, :] * column_stride
        tile = tl.load(pointers, (rows < n_rows) & is_input[None, :], 0.0).to(tl.float32)
        if shift is not None:
            tile -= tl.load(shift + inputs, is_input, 0.0)[None, :]
        factor = tl.load(weight + inputs[:, None], is_input[:, None] & (outputs < n_outputs), 0.0)
        # Three TF32 products keep float32's digits. Triton adds each step to `total` in float32.
        total = tl.dot(tile, factor, total, input_precision="tf32x3")
    if bias is not None:
        total += tl.load(bias + outputs, outputs < n_outputs, 0.0)
    tl.store(output + rows * n_outputs + outputs, total, (rows < n_rows) & (outputs < n_outputs))


def write_affine(
    device: Device, values: Any, shift: Any, weight: Any, bias: Any, output: Any
) -> None:
    """`output = (values − shift) @ weight.T + bias`, where the shift and the bias may be None."""
    values, (n_rows, n_outputs) = to_supported_dtype(values), output.shape
    width = min(64, max(16, triton.next_power_of_2(n_outputs)))
    launch(
        _affine_kernel,
        triton.cdiv(n_rows, _TILE_ROWS) * triton.cdiv(n_outputs, width),
        device.settings.affine,
        values,
        *(None if each is None else each.contiguous() for each in (shift, weight, bias)),
        *(output, *values.shape, n_outputs, *values.stride()),
        INPUT_ALIGNMENT=get_alignments(values)[1],
        OUTPUT_ALIGNMENT=math.gcd(n_outputs, 4),
        HEIGHT=_TILE_ROWS,
        WIDTH=width,
    )
