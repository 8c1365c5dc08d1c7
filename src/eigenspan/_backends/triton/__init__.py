"""The block kernels as fused Triton kernels, for tensors and for CuPy arrays viewed as tensors."""
