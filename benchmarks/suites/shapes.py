"""Many columns, wide data and sparse data, where peers turn to approximations."""

from functools import partial

from ..data import generate_power_law, generate_sparse_power_law
from ..peers import create_fit_case

# name, rows, columns, components, target, density
WORKLOADS = [
    ("50k × 2,048, k=50", 50_000, 2048, 50, 2.5, None),
    ("20k × 4,096, k=256", 20_000, 4096, 256, 2.5, None),
    ("20k × 4,096, k=5", 20_000, 4096, 5, 4, None),
    ("1,000 × 50,000, k=50", 1000, 50_000, 50, 3, None),
    ("10k × 20k, k=20", 10_000, 20_000, 20, 2.5, None),
    ("20k × 2,048, 90% of the variance", 20_000, 2048, 0.9, 6, None),
    ("sparse 100k × 2,000 at 5%, k=50", 100_000, 2000, 50, 2.5, 0.05),
    ("sparse 50k × 30k at 0.2%, k=50", 50_000, 30_000, 50, 1.5, 0.002),
]


def _compare_fits(settings, rows, columns, k, target, density):
    shape = settings.rows(rows), settings.columns(columns)
    return create_fit_case(
        generate_power_law(*shape)
        if density is None
        else generate_sparse_power_law(*shape, density),
        k,
        target,
    )


def list_cases(settings):
    for name, *workload in WORKLOADS:
        yield name, partial(_compare_fits, settings, *workload)
