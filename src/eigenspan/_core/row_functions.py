"""The row-by-row functions of a model, each prepared once for a format of blocks."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .._backends import HOST, Array, get_backend
from .._backends.kernels import AffineMap
from .._dtypes import get_output_dtype
from . import affine
from .affine import BlockFormat, Whitening
from .imputation import BlockFiller, Imputer, create_imputer
from .missing import DEFAULT_POLICY, CellPolicy
from .model import PCAModel, require_known

np = HOST.xp


class RowFunction(NamedTuple):
    apply: Callable[[Array], Array]
    n_outputs: int | None
    """Columns of its result; None for one number per row."""
    dtype: str
    """Of its arithmetic."""
    operations: float
    """Per element of its input."""
    densifies: bool = False
    is_fused: Callable[[], bool] | None = None
    """Whether it allocates nothing but its result, with the backend's current kernels."""
    policy: CellPolicy = DEFAULT_POLICY
    """Which cells of its input may be NaN or infinite."""


CreateRowFunction = Callable[[PCAModel, Whitening, BlockFormat], RowFunction]


def _evaluate(affine_map: AffineMap, blocks: BlockFormat) -> RowFunction:
    backend = blocks.backend.for_dtype(affine_map.dtype)
    n_outputs, n_inputs = affine_map.factors[-1].shape[0], affine_map.factors[0].shape[1]
    operations = 2 * sum(math.prod(each.shape) for each in affine_map.factors) / max(1, n_inputs)

    def is_fused() -> bool:
        return backend.kernels.is_affine_fused(blocks.input_dtype, affine_map)

    def apply(block: Array) -> Array:
        return backend.kernels.apply_affine(backend, block, affine_map)

    return RowFunction(apply, n_outputs, affine_map.dtype, operations, is_fused=is_fused)


def create_transform(model: PCAModel, whitening: Whitening, blocks: BlockFormat) -> RowFunction:
    dtype = affine.choose_score_dtype(model, blocks.input_dtype)
    return _evaluate(affine.create_encoder(model, whitening, blocks, dtype), blocks)


def create_inverse(model: PCAModel, whitening: Whitening, blocks: BlockFormat) -> RowFunction:
    dtype = get_output_dtype(blocks.input_dtype)
    return _evaluate(affine.create_decoder(model, whitening, blocks.backend, dtype), blocks)


def create_filler(model: PCAModel, policy: CellPolicy, blocks: BlockFormat) -> BlockFiller:
    """Under "raise" it turns the marker into NaN, which then fails the check of the result."""
    imputer = model.imputer or Imputer(model.columns.mean)
    if policy.missing == "raise":
        imputer = Imputer(model.columns.mean * math.nan)
    elif policy.missing == "iterative" and model.imputer is None:
        require_known(model.total_variance + model.get_total_weight(), "the total variance")
        imputer = create_imputer(model.columns, model.variances, model.components)
    marker = policy.get_marker(blocks.input_dtype, blocks.is_sparse)
    return BlockFiller(imputer, blocks.backend, get_output_dtype(blocks.input_dtype), marker)


def apply_policy(
    function: RowFunction, model: PCAModel, policy: CellPolicy, blocks: BlockFormat
) -> RowFunction:
    """The function of rows whose dropped columns are zeroed, and whose missing cells are filled."""
    backend, filler = blocks.backend, create_filler(model, policy, blocks)
    is_kept = None if policy.is_kept is None else backend.asarray(policy.is_kept)
    needs_fill = policy.missing != "raise" or policy.marker is not None

    def apply(block: Array) -> Array:
        if is_kept is not None:
            block = backend.zero_masked_columns(block, is_kept)
        return function.apply(filler.fill(block) if needs_fill else block)

    operations = function.operations + filler.operations
    return function._replace(apply=apply, operations=operations, is_fused=None, policy=policy)


def create_identity(model: PCAModel, _: Whitening, blocks: BlockFormat) -> RowFunction:
    """For `apply_policy` to fill."""
    dtype = get_output_dtype(blocks.input_dtype)
    return RowFunction(blocks.backend.to_dense, model.n_features, dtype, 0, densifies=True)


def create_hotelling_t2(model: PCAModel, _: Whitening, blocks: BlockFormat) -> RowFunction:
    whiten = create_transform(model, Whitening(True), blocks)
    backend = blocks.backend.for_dtype(whiten.dtype)
    return whiten._replace(
        apply=lambda block: backend.sum_row_squares(whiten.apply(block)),
        n_outputs=None,
        is_fused=None,
    )


def reduce_residuals(
    model: PCAModel,
    blocks: BlockFormat,
    create_reduction: Callable[[Callable[[Array], Array]], Callable[[Array, Array], Array]],
) -> RowFunction:
    """A function of the scores and of what they leave of Y, made from a converter of constants."""
    dtype = affine.choose_score_dtype(model, blocks.input_dtype, with_residual=True)
    backend = blocks.backend.for_dtype(dtype)
    convert = functools.partial(backend.asarray, dtype=dtype)
    shift, remaining = affine.choose_model_shift(model, blocks, dtype)
    remaining = convert(remaining)
    components = convert(model.components)
    reduce = create_reduction(convert)
    factors = model.columns.compute_unit_factors(-1)
    inverse_scale = None if factors is None else convert(factors)

    def apply(block: Array) -> Array:
        rows = backend.to_dense(backend.subtract(block, shift, dtype)) - remaining
        if inverse_scale is not None:
            rows *= inverse_scale
        scores = backend.project(rows, components)
        rows -= scores @ components
        return reduce(scores, rows)

    return RowFunction(apply, None, dtype, 4 * model.n_components + 20, densifies=True)


def create_reconstruction_error(model: PCAModel, _: Whitening, blocks: BlockFormat) -> RowFunction:
    def create_reduction(convert: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
        factors = model.columns.compute_unit_factors(1)
        scale = None if factors is None else convert(factors)
        return lambda scores, residuals: _sum_squares(
            residuals if scale is None else residuals * scale
        )

    return reduce_residuals(model, blocks, create_reduction)


def create_log_likelihood(
    model: PCAModel, whitening: Whitening, blocks: BlockFormat
) -> RowFunction:
    """Under probabilistic PCA, in X's units."""
    model.check_invertible("score")
    n_kept = model.columns.n_kept
    constant = float(np.sum(np.log(model.variances))) + n_kept * math.log(2 * math.pi)
    if (factors := model.columns.compute_unit_factors(1)) is not None:
        factors = HOST.asarray(factors)
        constant += 2 * float(np.sum(np.log(factors[factors > 0])))
    n_others = n_kept - model.n_components
    if n_others == 0:
        distance = create_hotelling_t2(model, whitening, blocks)
        return distance._replace(apply=lambda block: -(distance.apply(block) + constant) / 2)
    noise = model.compute_noise_variance()
    constant += n_others * math.log(noise)

    def create_reduction(convert: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
        precisions = convert(1 / model.variances)
        return lambda scores, residuals: (
            -((scores * scores) @ precisions + _sum_squares(residuals) / noise + constant) / 2
        )

    return reduce_residuals(model, blocks, create_reduction)


def _sum_squares(rows: Array) -> Array:
    return get_backend(rows).sum_row_squares(rows)
