"""Tall data: the covariance solver, with shapes near the headline ones."""

from functools import partial

import numpy as np
from sklearn.decomposition import PCA as SklearnPCA

from eigenspan import PCA

from ..data import create_array_check, generate_power_law
from ..harness import OURS, Case
from ..peers import SKLEARN, create_fit_case, is_installed

# name, rows, columns, components, target, options of the data
WORKLOADS = [
    ("4M × 32, k=8", 4_000_000, 32, 8, 3, {}),
    ("500k × 256, k=32", 500_000, 256, 32, 1.6, {}),
    ("200k × 768, k=128", 200_000, 768, 128, 1.25, {}),
    ("100k × 768 uint8, k=128", 100_000, 768, 128, 2, {"dtype": np.uint8}),
    ("1,000 × 20, k=5", 1000, 20, 5, 3, {}),
    ("near: 3M × 41, k=6", 3_000_000, 41, 6, 3, {}),
    ("near: 350k × 300, k=40", 350_000, 300, 40, 1.6, {}),
    ("near: 150k × 900, k=100", 150_000, 900, 100, 1.25, {}),
    ("near: 1,500 × 13, k=3", 1500, 13, 3, 3, {}),
    ("near: 500k × 256 at offset 1,000, k=32", 500_000, 256, 32, 1.6, {"offset": 1000}),
]


def _compare_fits(settings, rows, columns, k, target, options):
    return create_fit_case(
        generate_power_law(settings.rows(rows, 3000), settings.columns(columns), **options),
        k,
        target,
    )


def _compare_tensor_fit(settings):
    import torch

    X = generate_power_law(settings.rows(200_000, 3000), settings.columns(768))
    return create_fit_case(X, 128, 1, ours=torch.from_numpy(X), every_peer=False)


def _compare_one_row():
    X = generate_power_law(8000, 768)
    ours, theirs, row = PCA(128).fit(X), SklearnPCA(128).fit(X), X[:1]
    weight, bias = ours.as_affine()
    return Case(
        {OURS: lambda: ours.transform(row), SKLEARN: lambda: theirs.transform(row)},
        create_array_check((row - ours.mean_.astype(float)) @ ours.components_.T),
        target=6,
        checks_peers=False,
        against=SKLEARN,
        lower_bounds={"bare arithmetic": lambda: row @ weight.T + bias},
    )


def list_cases(settings):
    for name, *workload in WORKLOADS:
        yield name, partial(_compare_fits, settings, *workload)
    yield "transform of one row, d=768", _compare_one_row
    if is_installed("torch"):
        yield "200k × 768 as a CPU tensor, k=128", partial(_compare_tensor_fit, settings)
