"""What the estimator, the module and the command line share: a fit's state, and its use on rows."""

import functools
from collections.abc import Callable
from typing import Any

from . import _incomplete
from ._backends import HOST, Array, Backend, get_library
from ._core import row_functions
from ._core.affine import BlockFormat, Whitening
from ._core.missing import DEFAULT_POLICY
from ._core.model import IMPORTED, PCAModel, UnavailableError
from ._core.pca import UnresolvedError, fit_moments, fit_source, is_single_pass_accurate
from ._core.row_functions import CreateRowFunction, RowFunction
from ._core.source import BlockSource, Schema
from ._dtypes import get_output_dtype
from ._options import NO_WHITENING, FitOptions
from ._sources import Source, open_source
from ._sources.accumulator import MomentAccumulator
from ._sources.base import DEFAULT_OPEN_OPTIONS, Consumer, OpenOptions
from ._sources.cached import cache_if_small
from ._sources.encoder import StreamEncoder
from ._sources.opening import open_matrix
from ._sources.validation import check_columns

_CONSUMER_NAME = "PCA"
_MAX_CACHE_ENTRIES = 32


class FitState:
    """A model, or the moments to solve one from when it is first read, or both."""

    def __init__(
        self,
        options: FitOptions,
        schema: Schema,
        model: PCAModel | None = None,
        accumulator: MomentAccumulator | None = None,
    ) -> None:
        self.options, self.schema, self.solved_model = options, schema, model
        self.output_backend: Backend = schema.output_backend or HOST
        self.accumulator = accumulator
        """Kept while the stream is open."""
        self._cache: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """For the workers that apply the model. Front ends pickle the saved form instead."""
        return FitState, (self.options, self.schema, self.model)

    @property
    def model(self) -> PCAModel:
        if self.solved_model is None:
            assert self.accumulator is not None
            self.accumulator = self.accumulator.flush()
            try:
                self.solved_model = _solve_stream(self.accumulator, self.options)
            except ValueError as error:
                raise UnavailableError(*error.args) from None
        return self.solved_model

    @property
    def total_weight(self) -> float:
        return self.accumulator.total_weight if self.accumulator else self.model.get_total_weight()

    def truncate(self, rule: int | float) -> "FitState":
        with self.model.backend.device_context():
            model = self.model.truncate(rule)
        return FitState(self.options._replace(rule=model.n_components), self.schema, model)

    def export(self, derive: Callable[[PCAModel], Array]) -> Any:
        """An array that follows from the model, in the fitted data's library, device and dtype.

        Writing to it cannot change the model: a NumPy array is read-only, and any other a copy.
        """
        array = self._cache.get(derive)
        if array is None:
            array = self.convert(derive)
            if self.output_backend is not HOST:
                return self.output_backend.copy(array)
            array = self._cache[derive] = array.view()
            array.flags.writeable = False
        return array

    def convert(self, derive: Callable[[PCAModel], Array]) -> Any:
        model = self.model
        with model.backend.device_context():
            dtype = get_output_dtype(model.columns.input_dtype)
            return self.output_backend.asarray(derive(model), dtype)

    def apply(
        self,
        create: CreateRowFunction,
        X: Any,
        whitening: Whitening = NO_WHITENING,
        device: Any = None,
    ) -> Any:
        """Apply a function of the model to the rows of X."""
        options = DEFAULT_OPEN_OPTIONS if device is None else OpenOptions(None, device)
        return self.apply_to(create, open_source(X, options), whitening)

    def impute(self, X: Any, device: Any) -> Any:
        """X with its missing cells filled. A SciPy matrix stays sparse."""
        if get_library(type(X)) != "scipy":
            return self.apply(row_functions.create_identity, X, NO_WHITENING, device)
        source = open_matrix(X, DEFAULT_OPEN_OPTIONS)
        check_columns(source.schema, self.schema, _CONSUMER_NAME)
        policy = (self.options.get_policy() or DEFAULT_POLICY).for_imputation()
        return _incomplete.impute_sparse(X, source, self.model, policy)

    def apply_to(self, create: CreateRowFunction, source: Source, whitening: Whitening) -> Any:
        return source.map_rows(functools.partial(self._get_row_function, create, whitening))

    def _get_row_function(
        self,
        create: CreateRowFunction,
        whitening: Whitening,
        schema: Schema,
        backend: Backend,
        is_sparse: bool,
    ) -> RowFunction:
        """Cached by the input's schema, which therefore is validated only once."""
        function = self._cache.get(key := (create, whitening, schema, backend, is_sparse))
        if function is not None:
            return function
        if create is not row_functions.create_inverse:
            check_columns(schema, self.schema, _CONSUMER_NAME)
        else:
            expected = (
                self.schema.n_features if whitening.mode == "zca" else self.model.n_components
            )
            if schema.n_features != expected:
                raise ValueError(
                    f"inverse_transform got {schema.n_features} columns, but expects {expected} "
                    "scores per row."
                )
        if len(self._cache) > _MAX_CACHE_ENTRIES:
            self._cache.clear()
        with self.model.backend.device_context(), backend.device_context():
            blocks = BlockFormat(backend, schema.input_dtype, is_sparse)
            function, policy = create(self.model, whitening, blocks), self.options.get_policy()
            if create is row_functions.create_identity:
                policy = (policy or DEFAULT_POLICY).for_imputation()
            if policy is not None and create is not row_functions.create_inverse:
                function = row_functions.apply_policy(function, self.model, policy, blocks)
        self._cache[key] = function
        return function


def _create_consumer(options: FitOptions) -> Consumer:
    rule, policy = options.rule, options.get_policy()
    if options.missing == "iterative":
        raise ValueError(
            "missing='iterative' reads the data many times, which batches, Moments and partial_fit "
            "do not allow. Pass fit an array, a store or a Dask array, or set missing='mean'."
        )
    return Consumer(
        _CONSUMER_NAME,
        None if rule in (None, "mle") else rule if isinstance(rule, int) else 0,
        None if options.scaling.feature_weights is None else options.check_schema,
        policy and StreamEncoder(policy),
    )


def fit(source: Source, options: FitOptions) -> FitState:
    """Solve at once."""
    policy = options.get_policy()
    blocks = source.get_block_source(options.missing == "iterative", policy)
    if blocks is not None:
        return FitState(options, blocks.schema, _solve_blocks(blocks, options))
    accumulator = source.add_to(MomentAccumulator(), _create_consumer(options)).flush()
    try:
        model = _solve_stream(accumulator, options)
    except UnresolvedError:
        if (blocks := source.get_block_source(True, policy)) is None:
            raise
    else:
        blocks = None if is_single_pass_accurate(model) else source.get_block_source(True, policy)
    if blocks is not None:
        model = _solve_blocks(blocks, options)
    assert accumulator.schema is not None
    return FitState(options, accumulator.schema, model, accumulator)


def _solve_blocks(source: BlockSource, options: FitOptions) -> PCAModel:
    options.check_schema(source.schema)
    if (policy := options.get_policy()) is None:
        return fit_source(cache_if_small(source), options.rule, options.scaling)
    return _incomplete.fit_blocks(source, options.rule, options.scaling, policy)


def _solve_stream(accumulator: MomentAccumulator, options: FitOptions) -> PCAModel:
    if (policy := options.get_policy()) is None:
        return fit_moments(accumulator.require_moments(), options.rule, options.scaling)
    return _incomplete.fit_stream(accumulator, options.rule, options.scaling, policy)


def partial_fit(earlier: FitState | None, source: Source, options: FitOptions) -> FitState | None:
    """Add rows without solving. `earlier` is not changed."""
    consumer, accumulator = _create_consumer(options), MomentAccumulator()
    if earlier is not None:
        accumulator = earlier.accumulator or _reopen(earlier)
        if consumer.check_schema is not None:
            consumer.check_schema(earlier.schema)
        if (policy := earlier.options.get_policy()) is not None:
            policy.check_unchanged(options.get_policy())
        if consumer.encoder is not None:
            accumulator = consumer.encoder.encode_complete(accumulator)
    accumulator = source.add_to(accumulator, consumer)
    schema = accumulator.schema
    return earlier if schema is None else FitState(options, schema, None, accumulator)


def _reopen(state: FitState) -> MomentAccumulator:
    model = state.model
    if model.solver == IMPORTED:
        raise ValueError("partial_fit cannot continue an imported model, which has no moments.")
    if model.n_iterations:
        raise ValueError(
            "partial_fit cannot continue: this model was fitted with imputed cells, and does not "
            "record which they were. Use partial_fit from the first batch on."
        )
    if not model.is_complete:
        raise ValueError(
            f"partial_fit cannot continue: this model kept only {model.n_components} components of "
            "its data. Use partial_fit from the first batch on, fit on Moments.of(X), or fit with "
            "n_components=None and truncate afterwards."
        )
    with model.backend.device_context():
        return MomentAccumulator(state.schema, model.compute_moments())
