"""Large matrices on a GPU, as tensors and as CuPy arrays, the most important first."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from eigenspan import PCA

from .. import tensors
from ..data import create_variance_check
from ..harness import COPY, OURS, SLOWEST_BOUND, Case

# name, rows, columns, components, dtype, target
WORKLOADS = [
    ("10M × 768, k=128", 10_000_000, 768, 128, torch.float32, 9),
    ("2M × 4,096, k=256", 2_000_000, 4096, 256, torch.float32, 12),
    ("200k × 16,384, k=100", 200_000, 16_384, 100, torch.float32, 20),
    ("4,096 × 1M, k=50", 4096, 1_000_000, 50, torch.float32, 9),
    ("10M × 768 float16, k=128", 10_000_000, 768, 128, torch.float16, 13),
    ("10M × 768 bfloat16, k=128", 10_000_000, 768, 128, torch.bfloat16, 13),
    ("2M × 4,096 float16, k=256", 2_000_000, 4096, 256, torch.float16, 13),
    ("2M × 4,096 bfloat16, k=256", 2_000_000, 4096, 256, torch.bfloat16, 13),
    ("near: 3M × 1,000, k=40", 3_000_000, 1000, 40, torch.float32, 7),
    ("near: 100k × 512, k=32", 100_000, 512, 32, torch.float32, 2),
]
PLAIN_FIT = "the plain fit"
_BATCH_ROWS = 8192


def _create_fit(X, k, sample_weight=None, **options):
    return lambda: PCA(k, **options).fit(X, sample_weight=sample_weight).explained_variance_


def _generate(settings, rows, columns, k, dtype=torch.float32):
    shape = settings.rows(rows), settings.columns(columns)
    X = tensors.generate_power_law(*shape, dtype, settings.device)
    return X, create_variance_check(tensors.compute_reference_variances(X, k))


def _create_variants(X, create_call):
    """Our call on tensors, on CuPy arrays, and with the kernels that are not selected."""
    calls = {OURS: create_call(X)}
    if (view := tensors.view_as_cupy(X)) is not None:
        calls[f"{OURS} on CuPy"] = create_call(view)
    return calls | tensors.bind_other_kernels(X, calls[OURS])


def _compare_with_peers(settings, rows, columns, k, dtype, target):
    X, error = _generate(settings, rows, columns, k, dtype)
    calls = _create_variants(X, partial(_create_fit, k=k)) | tensors.create_peers(X, k)
    return Case(calls, error, target, notes={"solver": PCA(k).fit(X).solver_})


def _compare_with_plain_fit(settings, rows, columns, k, option):
    X = tensors.generate_power_law(
        settings.rows(rows), settings.columns(columns), torch.float32, settings.device
    )
    if option == "mask":
        mask = torch.arange(len(X), device=X.device) < 0.9 * len(X)
        call, reference = _create_fit(X, k, mask), X[: int(mask.sum())]
    else:
        call, reference = _create_fit(X, k, standardize=True), X / X.std(0)
    error = create_variance_check(tensors.compute_reference_variances(reference, k))
    return Case({OURS: call}, error, 0.8, PLAIN_FIT, {PLAIN_FIT: _create_fit(X, k)})


def _compare_with_copy(settings, rows, columns):
    X, error = _generate(settings, rows, columns, 8)
    blocks = X[: len(X) // 2].split(2**28 // columns)
    target = torch.empty_like(blocks[0])

    def copy():  # Reads half as many bytes as X has, and writes as many.
        for block in blocks:
            target[: len(block)].copy_(block)

    return Case(_create_variants(X, partial(_create_fit, k=8)), error, 0.6, COPY, {COPY: copy})


def _compare_stream(settings, n_batches, columns, dtype, target):
    X, error = _generate(settings, n_batches * _BATCH_ROWS, columns, 48, dtype)

    def create_stream(X):
        def fit_stream():
            pca = PCA(48)
            for start in range(0, len(X), _BATCH_ROWS):
                pca.partial_fit(X[start : start + _BATCH_ROWS])
            return pca.explained_variance_

        return fit_stream

    def sum_products():
        sums, products = (X.new_zeros(X.shape[1:] * n, dtype=torch.float32) for n in (1, 2))
        for batch in X.split(_BATCH_ROWS):
            batch = batch.float()
            sums += batch.sum(0)
            products.addmm_(batch.T, batch)
        products.addr_(sums, sums, alpha=-1 / len(X))
        return torch.linalg.eigh(products / (len(X) - 1))[0].flip(0)[:48]

    name = "a float32 addmm_ loop"
    return Case(_create_variants(X, create_stream) | {name: sum_products}, error, target, name)


def _compare_sparse(settings):
    X = tensors.generate_power_law(
        settings.rows(1_000_000), settings.columns(2000), torch.float32, settings.device
    )
    X = X.sub_(X[:4096].quantile(0.93, dim=0)).relu_()
    error, name = create_variance_check(tensors.compute_reference_variances(X, 50)), "the dense fit"
    return Case(
        {OURS: _create_fit(X.to_sparse_csr(), 50)}, error, 0.7, name, {name: _create_fit(X, 50)}
    )


def _compare_from_host(settings, is_pinned):
    on_device, error = _generate(settings, 6_500_000, 768, 128)
    X = torch.empty(on_device.shape, pin_memory=is_pinned and on_device.is_cuda).copy_(on_device)
    blocks = X.split(2**16)
    staging = torch.empty(blocks[0].shape, pin_memory=on_device.is_cuda)
    target = torch.empty_like(staging, device=settings.device)

    def copy_to_device():
        for block in blocks:
            source = block if is_pinned else staging[: len(block)]
            target[: len(block)].copy_(source, non_blocking=True)

    def copy_within_host():
        n_threads = torch.get_num_threads()
        with ThreadPoolExecutor(n_threads) as pool:
            for block in blocks:
                pair = (each.numpy() for each in (staging[: len(block)], block))
                list(pool.map(np.copyto, *(np.array_split(each, n_threads) for each in pair)))

    bounds = {"pinned copy to the device": copy_to_device}
    bounds |= {} if is_pinned else {"copy within the host": copy_within_host}
    calls = {OURS: _create_fit(X, 128, device=settings.device)}
    return Case(calls, error, 0.85, SLOWEST_BOUND, bounds)


def list_cases(settings):
    for name, *workload in WORKLOADS:
        yield name, partial(_compare_with_peers, settings, *workload)
    for name, *shape, _, _ in (WORKLOADS[0], WORKLOADS[3]):
        for option in ("mask", "standardize"):
            yield f"{option}: {name}", partial(_compare_with_plain_fit, settings, *shape, option)
    yield "200M × 32, k=8", partial(_compare_with_copy, settings, 200_000_000, 32)
    yield "30M × 128, k=8", partial(_compare_with_copy, settings, 30_000_000, 128)
    yield "stream: 2M × 600", partial(_compare_stream, settings, 256, 600, torch.float32, 1.5)
    yield (
        "stream: 1M × 4,096 bfloat16",
        partial(_compare_stream, settings, 128, 4096, torch.bfloat16, 3),
    )
    yield "CSR 1M × 2,000 at 7%, k=50", partial(_compare_sparse, settings)
    yield "20 GB of pinned host memory", partial(_compare_from_host, settings, True)
    yield "20 GB from the host, d=768, k=128", partial(_compare_from_host, settings, False)
