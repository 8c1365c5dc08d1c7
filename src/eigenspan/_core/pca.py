"""From data, or its moments, to a model."""

import functools
import math
import operator
from collections.abc import Callable, Iterable

from .._backends import HOST, Array, get_backend
from .._backends.kernels import Block
from .._dtypes import FLOAT32_RANGE, SINGLE_DTYPES, UNIT_ROUNDOFF
from .._linalg.orthogonal import complete_basis, normalize_signs, orthonormalize_cholesky
from .._linalg.problem import EigenRequest
from . import driver, error_bounds, noise, planner, sampling
from .columns import Scaling
from .error_bounds import Spectrum
from .model import PCAModel
from .moments import MomentState
from .problem import Problem
from .selection import ComponentSelection, Rule, select_components
from .solvers import covariance
from .solvers.solution import Solution
from .source import BlockSource, PassConfig

_PROBE_ELEMENTS = 2**20

np = HOST.xp

Solve = Callable[[Scaling, EigenRequest], Solution]


class UnresolvedError(ValueError):
    """Some of the requested variances are too small to compute beside the largest."""


def fit_source(source: BlockSource, rule: Rule, scaling: Scaling) -> PCAModel:
    backend, n_features = source.backend, source.shape[1]
    selection = select_components(rule, source.weights.total, n_features)

    def solve(scaling: Scaling, request: EigenRequest) -> Solution:
        if isinstance(rule, float) and request.rule is not None:
            request = sampling.estimate_count(source, scaling, request)
        return driver.solve_accurately(Problem(source, scaling), request)

    def probe_blocks(blocks: Iterable[Block]) -> Array:
        probes = (noise.compute_probe(backend, each, source.schema.input_dtype) for each in blocks)
        return functools.reduce(operator.add, probes)

    def compute_probe() -> Array:
        n_rows = max(4, min(noise.PROBE_ROWS, _PROBE_ELEMENTS // n_features))
        if not source.remote:
            return probe_blocks([source.sample_rows(n_rows)])
        config = PassConfig(
            "float64", max(n_rows, _PROBE_ELEMENTS // n_features), 0, densifies=True
        )
        return source.reduce_blocks(probe_blocks, operator.add, config)

    arguments = solve, compute_probe, selection, scaling
    if planner.prefers_serial_products(source.shape, selection.request.expected_count):
        return backend.run_in_full_precision(backend.run_with_serial_products, _fit, *arguments)
    return backend.run_in_full_precision(_fit, *arguments)


def fit_moments(moments: MomentState, rule: Rule, scaling: Scaling) -> PCAModel:
    selection = select_components(rule, moments.total_weight, moments.shift.shape[0])

    def solve(scaling: Scaling, request: EigenRequest) -> Solution:
        return covariance.solve_moments(moments, scaling, request, scaling.assumes_exact_values)

    with get_backend(moments.scatter).device_context():
        return _fit(solve, lambda: moments.probe, selection, scaling)


def is_single_pass_accurate(model: PCAModel) -> bool:
    """Whether the errors of the moments that it was solved from are within the tolerance."""
    columns, variances = model.columns, np.append(model.variances, model.residual_variance)
    rtol = error_bounds.get_tolerance(columns.input_dtype, "float64")
    max_scales = variances * (rtol / model.backend.kernels.products[-1].relative_error)
    if np.min(max_scales[variances > 0], initial=math.inf) >= columns.total_variance:
        return model.is_residual_resolved
    with model.backend.device_context():
        scales = error_bounds.project_column_variances(model.components, columns.variances)
    scales = np.append(scales := HOST.asarray(scales), columns.total_variance - np.sum(scales))
    return model.is_residual_resolved and not np.any((variances > 0) & (scales > max_scales))


def _fit(
    solve: Solve,
    get_probe: Callable[[], Array | None],
    selection: ComponentSelection,
    scaling: Scaling,
) -> PCAModel:
    """A direction is null only if it is below the noise floor and a probe of the rows agrees."""
    solution = solve(scaling, selection.request)
    if solution.spectrum.bounds is None:
        return _create_model(solution, solution.spectrum, selection)
    solution = _solve_past_noise(solve, scaling, solution, selection.request.max_count)
    statistics, spectrum = solution.statistics, _remove_null_directions(solution.spectrum)
    claims_null = (
        spectrum.residual_variance == 0 and spectrum.n_components < statistics.columns.max_rank
    )
    probe = get_probe() if claims_null else None
    if probe is None or error_bounds.is_probe_explained(statistics, spectrum, probe):
        return _create_model(solution, spectrum, selection)
    if not scaling.assumes_exact_values:  # A few huge rows have raised the floor for all the rest.
        return _fit(solve, get_probe, selection, scaling._replace(assumes_exact_values=True))
    if selection.request.rule is None and spectrum.n_components < selection.request.max_count:
        raise UnresolvedError(
            _describe_unresolved(spectrum.n_components, statistics.is_single_pass)
        )
    return _create_model(solution, spectrum, selection)._replace(is_residual_resolved=False)


def _describe_unresolved(n_resolved: int, is_single_pass: bool) -> str:
    cause = (
        "one pass over the rows cannot resolve them beside the largest"
        if is_single_pass
        else "they are below 1e-29 of the largest, which float64 cannot resolve"
    )
    remedy = "pass fit an array or a store" if is_single_pass else "set standardize=True"
    return (
        f"The data has variances beyond the first {n_resolved}, but {cause}. Usually a few rows "
        "hold huge values, such as a code for a missing value. Remove those, set n_components <= "
        f"{n_resolved}, or {remedy}."
    )


def _solve_past_noise(
    solve: Solve, scaling: Scaling, solution: Solution, max_count: int
) -> Solution:
    """The noise of columns at a large offset can outrank real directions in small columns."""
    while (bounds := solution.spectrum.bounds) is not None:
        count = solution.spectrum.n_components
        is_null = solution.spectrum.variances <= bounds.noise_floors
        n_real = count - int(np.count_nonzero(is_null[:-1]))
        if (
            is_null[-1]
            or n_real >= min(count, max_count)
            or count >= solution.statistics.columns.max_rank
        ):
            break
        solution = solve(scaling, EigenRequest(2 * count, 2 * count))
        if solution.spectrum.n_components <= count:
            break
    return solution


def _remove_null_directions(spectrum: Spectrum) -> Spectrum:
    values, vectors, residual, bounds = spectrum
    if bounds is None:
        return spectrum
    backend, is_real = get_backend(vectors), spectrum.variances > bounds.noise_floors
    indices = np.nonzero(is_real[:-1])[0]
    indices = indices[np.argsort(-values[indices], stable=True)]
    if not np.array_equal(indices, np.arange(values.shape[0])):
        vectors = backend.xp.take(vectors, backend.asarray(indices), axis=0)
    if indices.shape[0] and values[indices[-1]] < error_bounds.RESOLUTION * values[0]:
        # Part of such a vector was the rounding error of the dominant ones, and was projected out.
        vectors = orthonormalize_cholesky(backend, vectors)
    return Spectrum(values[indices], vectors, residual if is_real[-1] else 0.0, None)


def _create_model(
    solution: Solution, spectrum: Spectrum, selection: ComponentSelection
) -> PCAModel:
    columns, (variances, vectors, residual, _) = solution.statistics.columns, spectrum
    backend, (rank, n_features) = get_backend(vectors), vectors.shape
    count = selection.count_kept(variances, columns.total_weight, n_features)
    if count < rank:
        residual += float(np.sum(variances[count:]))
        variances, vectors = variances[:count], vectors[:count, :]
    if columns.n_varying < n_features:
        vectors = vectors * backend.xp.sign(backend.asarray(columns.inverse_scale))
    if columns.input_dtype in SINGLE_DTYPES and variances.shape[0]:
        check_float32_range(float(variances[-1]), float(variances[0]), "or pass standardize=True")
    vectors = normalize_signs(backend, vectors)
    if count > rank:
        variances = np.concat([variances, np.zeros(count - rank)])
        vectors = complete_basis(backend, vectors, count)
    # In C order, as after `load`, since the layout can change the last bit of a product.
    vectors = backend.xp.reshape(backend.xp.reshape(vectors, (count * n_features,)), vectors.shape)
    if (squared_norm := solution.squared_norm) is not None:
        squared_norm = squared_norm * (1 + 32 * UNIT_ROUNDOFF[solution.kernel.dtype])
    return PCAModel(
        vectors, variances, residual, columns, solution.solver, squared_norm=squared_norm
    )


def check_float32_range(smallest: float, largest: float, alternative: str) -> None:
    low, high = FLOAT32_RANGE
    if not low < smallest <= largest < high:
        raise ValueError(
            f"The variances run from {smallest:.1e} to {largest:.1e}, outside float32's range of "
            f"{low:.1e} to {high:.1e}. Rescale the data, convert it to float64, {alternative}."
        )
