"""Compiles every Triton kernel for one architecture without a GPU, and prints what each needs.

python -m tests.backends.compile_triton 90 [--all]
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from eigenspan._backends.kernels import AffineMap, Block, BlockTransform
from eigenspan._backends.triton.table import TritonKernels

from ..libraries import create_emulated_cuda_backend


def describe_kernel(compiled):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "name": compiled.name,
        "shared_bytes": compiled.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "is_pipelined": "cp.async" in compiled.asm["ptx"],
    }


def compile_instead_of_launching(capability):
    target, seen = GPUTarget("cuda", capability, 32), set()
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=int, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)

    def bind_grid(kernel, grid):
        def compile_kernel(*args, **options):
            compiled = kernel.run(*args, grid=grid, warmup=True, **options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                print(json.dumps(describe_kernel(compiled) | options), flush=True)

        return compile_kernel

    triton.runtime.JITFunction.__getitem__ = bind_grid
    TritonKernels._check_once = lambda *args: None  # Nothing runs, so there is nothing to check.


def run_product(backend, kernel, values, is_gram=False, is_weighted=False, is_scaled=True):
    weights = torch.ones(len(values), dtype=torch.float64) if is_weighted else None
    vector = backend.full(values.shape[1:], 1.0, kernel.dtype) if is_scaled else None
    accumulate = kernel.accumulate_gram if is_gram else kernel.accumulate_moments
    block = Block(values, weights, slice(0, values.shape[is_gram]))
    accumulate(backend, iter([block]), BlockTransform(kernel.dtype, vector, vector))


def main(capability, includes_variants):
    compile_instead_of_launching(capability)
    backend = create_emulated_cuda_backend(divmod(capability, 10))
    table, values = backend.create_kernels("triton"), torch.zeros(30_000, 600)
    stochastic, split, single, _ = table.products
    run_product(backend, stochastic, values)
    run_product(backend, split, values[:, :128])
    run_product(backend, table.fixed_point_products[-1], values)
    affine = AffineMap("float32", values[0], (values[:32],), values[0, :32])
    table.apply_affine(backend, values, affine)
    table.densify_csr(backend, values[0], torch.arange(600), torch.arange(601), slice(0, 600))
    if not includes_variants:
        return
    run_product(backend, split, values, is_weighted=True)
    run_product(backend, stochastic, values[:600], is_gram=True, is_weighted=True)
    run_product(backend, stochastic, values.bfloat16(), is_scaled=False)
    run_product(backend, single._replace(accumulate_moments=single.accumulate_squares), values)
    run_product(backend, stochastic, values[:, :128].contiguous(), is_weighted=True)
    run_product(backend, split, values[:100].bfloat16(), is_gram=True, is_scaled=False)
    for size in (7, 32, 40):
        run_product(backend, split, values[:, :size].contiguous())
    table.apply_affine(backend, values.to(torch.uint8).T.contiguous().T, affine)


if __name__ == "__main__":
    main(int(sys.argv[1]), "--all" in sys.argv)
