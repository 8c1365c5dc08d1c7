"""What every solver returns."""

from typing import NamedTuple

from ..._backends import HOST, Array
from ..._backends.kernels import ProductKernel
from ..._linalg.problem import Eigenpairs, EigenRequest
from ..error_bounds import ErrorScales, Spectrum, build_spectrum, get_tolerance
from ..planner import SolverName
from ..problem import ColumnStatistics


class Solution(NamedTuple):
    solver: SolverName
    kernel: ProductKernel
    statistics: ColumnStatistics
    spectrum: Spectrum
    diagonal: tuple[Array, Array] | None = None
    """Of the symmetric product, and the mean squares that its errors scale with."""
    squared_norm: Array | float | None = None
    """As in `Eigenpairs`."""

    @property
    def rtol(self) -> float:
        return get_tolerance(self.statistics.columns.input_dtype, self.kernel.dtype)


def solve_without_components(
    solver: SolverName, kernel: ProductKernel, statistics: ColumnStatistics
) -> Solution:
    columns, empty = statistics.columns, HOST.full((0,), 0.0)
    pairs = Eigenpairs(empty, columns.backend.full((0, columns.n_features), 0.0))
    scales = ErrorScales(kernel, empty, columns.total_variance)
    spectrum = build_spectrum(statistics, pairs, EigenRequest(0, 0), scales)
    return Solution(solver, kernel, statistics, spectrum)
