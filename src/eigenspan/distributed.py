"""Merging `Moments` across the ranks of `torch.distributed`, with SUM as the only collective."""

import ast
import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from ._backends import HOST, Backend, get_backend
from ._core.moments import MomentState, merge_row_counts
from ._core.source import Schema
from ._dtypes import promote_dtypes
from ._sources.accumulator import MomentAccumulator
from ._utils import disable_tracing, import_optional
from .moments import Moments, wrap_accumulator

torch = import_optional("torch", "torch")
dist = torch.distributed

__all__ = ["all_reduce"]

RankInfo = dict[str, Any]
Key = TypeVar("Key")


class _Part(NamedTuple):
    """One `Moments` of the call, for which some rank has rows."""

    ranks: list[RankInfo]
    schema: Schema
    local: MomentState | None


@overload
def all_reduce(moments: Moments, group: Any = None) -> Moments: ...
@overload
def all_reduce(moments: Mapping[Key, Moments], group: Any = None) -> dict[Key, Moments]: ...
@disable_tracing
def all_reduce(moments: Any, group: Any = None) -> Any:
    """Merge the moments of all the ranks' rows, in at most four collectives.

    Every rank of the group must call this, also one without rows. Unlike torch's `all_reduce` it
    leaves `moments` as it is, so it can be called again after more rows.

    Parameters
    ----------
    moments : Moments, or dict of Moments
        The keys of a dict are strings, numbers or tuples of those, in any order. A rank that lacks
        a key contributes no rows to it.
    group : torch.distributed.ProcessGroup, optional

    Returns
    -------
    Moments, or dict of Moments
        The same on every rank.

    Raises
    ------
    ValueError
        On every rank, if the ranks' columns differ.

    Examples
    --------
    >>> pca = PCA(64).fit(all_reduce(moments))  # doctest: +SKIP
    """
    is_mapping = isinstance(moments, Mapping)
    entries = {_format_key(key): moments[key] for key in moments} if is_mapping else {"": moments}
    for value in entries.values():
        if not isinstance(value, Moments):
            raise TypeError(
                f"all_reduce takes Moments or a dict of them, got {type(value).__name__}. "
                "Accumulate each rank's rows in Moments, reduce them, and fit a PCA on the result."
            )
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "all_reduce needs a process group. Call torch.distributed.init_process_group first."
        )
    if dist.get_rank(group) < 0:
        raise ValueError("This process is not in that group. Call all_reduce on its members only.")
    with torch.inference_mode(False):  # Gloo writes results from a thread of its own.
        merged = _reduce({key: value._get_snapshot() for key, value in entries.items()}, group)
    results = {
        key: wrap_accumulator(accumulator, entries[key].device if key in entries else None)
        for key, accumulator in merged.items()
    }
    return {ast.literal_eval(key): results[key] for key in results} if is_mapping else results[""]


def _format_key(key: Any) -> str:
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(key)) == key:
            return repr(key)
    raise TypeError(
        f"all_reduce matches keys across processes, so each must be a str, a Python number or a "
        f"tuple of those; got {type(key).__name__}. For layers, use their names."
    )


def _reduce(local: dict[str, MomentAccumulator], group: Any) -> dict[str, MomentAccumulator]:
    """The key of a lone `Moments` is the empty string."""
    backends = {key: each[0].output_backend for key, each in local.items() if each[0] and each[1]}
    communicator = _Communicator(group, next(filter(None, backends.values()), HOST))
    messages = communicator.exchange({key: _describe(each) for key, each in local.items()})
    if len({"" in message for message in messages}) > 1:
        raise ValueError("Some ranks passed a dict and others Moments. Pass the same kind on all.")
    no_rows = _describe(MomentAccumulator())
    keys = dict.fromkeys(key for message in messages for key in message)
    infos = {key: [message.get(key, no_rows) for message in messages] for key in keys}
    schemas = {key: _merge_schemas(key, ranks, backends.get(key)) for key, ranks in infos.items()}
    parts = {
        key: _Part(infos[key], schema, local[key].moments if key in local else None)
        for key, schema in schemas.items()
        if schema and any(rank["total_weight"] for rank in infos[key])
    }
    merged = dict(zip(parts, _merge_ranks(communicator, list(parts.values())), strict=True))
    return {key: MomentAccumulator(schema, merged.get(key)) for key, schema in schemas.items()}


class _Communicator:
    """A process group, and the device whose tensors it takes."""

    def __init__(self, group: Any, data_backend: Backend) -> None:
        self._group, self.rank, self._size = group, dist.get_rank(group), dist.get_world_size(group)
        # All ranks must use one backend, so the type of device cannot depend on a rank's data.
        types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        device = "cpu" if "cpu" in types else types[0]
        if device == "cuda" and data_backend.is_cuda and data_backend.library == "torch":
            device = data_backend.device
        self.backend = get_backend(torch.empty(0, device=device))

    def sum_ranks(self, array: Any) -> Any:
        """In place, if `array` is a contiguous tensor on the group's device."""
        tensor: Any = self.backend.asarray(array)
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, dist.ReduceOp.SUM, self._group)
        return tensor

    def stack_ranks(self, array: Any) -> Any:
        """Every rank's NumPy array, stacked. Adding zeros to a number keeps its bits."""
        stack = np.zeros((self._size, *array.shape), array.dtype)
        stack[self.rank] = array
        return HOST.asarray(self.sum_ranks(stack))

    def exchange(self, info: Any) -> list[Any]:
        """Every rank's `info`, which is sent as JSON."""
        text = json.dumps(info).encode()
        max_length = int(self.stack_ranks(np.array([len(text)], np.int64)).max())
        rows = self.stack_ranks(np.frombuffer(text.ljust(max_length), np.uint8))
        return [json.loads(row.tobytes()) for row in rows]


def _describe(local: MomentAccumulator) -> RankInfo:
    schema, moments = local[:2]
    info: RankInfo = {"n_features": schema and schema.n_features, "names": None, "total_weight": 0}
    if schema is not None and schema.feature_names is not None:
        info |= {"names": schema.feature_names, "has_string_names": schema.has_string_names}
    if schema is not None and moments is not None:
        backend = schema.output_backend or HOST
        info |= {
            "total_weight": moments.total_weight,
            "n_rows": moments.n_rows,
            "dtype": moments.input_dtype,
            "has_noise": moments.noise_sums is not None,
            "device": backend.device.type if backend.library == "torch" else None,
        }
    return info


def _merge_schemas(key: str, ranks: list[RankInfo], backend: Backend | None) -> Schema | None:
    columns = f"columns in moments[{key}]" if key else "columns"
    n_features = _get_common_value(ranks, "n_features", f"numbers of {columns}")
    if n_features is None:
        return None
    names = _get_common_value(ranks, "names", f"named {columns}")
    dtypes = [rank["dtype"] for rank in ranks if rank["total_weight"]]
    return Schema(
        n_features,
        functools.reduce(promote_dtypes, dtypes or ["float64"]),
        backend or _find_peer_backend(ranks),
        names and tuple(names),
        all(rank.get("has_string_names", True) for rank in ranks),
    )


def _get_common_value(ranks: list[RankInfo], key: str, description: str) -> Any:
    """The value that all the ranks share, apart from those that have none."""
    known = [(index, rank[key]) for index, rank in enumerate(ranks) if rank[key] is not None]
    for index, value in known:
        if value != known[0][1]:
            raise ValueError(
                f"The ranks have different {description}: rank {known[0][0]} has "
                f"{known[0][1]!r:.300}, and rank {index} has {value!r:.300}. Give every rank the "
                "same columns, in the same order."
            )
    return known[0][1] if known else None


def _find_peer_backend(ranks: list[RankInfo]) -> Backend:
    """For a rank without rows: tensors if the others have tensors, so that all run one program."""
    device = next((rank["device"] for rank in ranks if rank["total_weight"]), None)
    if device is None:
        return HOST
    is_cuda = device == "cuda" and torch.cuda.is_available()
    return get_backend(torch.empty(0, device="cuda" if is_cuda else "cpu"))


def _merge_ranks(communicator: _Communicator, parts: list[_Part]) -> Iterator[MomentState]:
    """Every rank finds the joint means from all the means. One SUM adds the scatters about them."""
    if not parts:
        return
    sizes = [part.schema.n_features for part in parts]
    vectors = communicator.stack_ranks(np.concat([_pack_vectors(part) for part in parts], axis=1))
    total: Any = communicator.backend.empty((sum(size**2 for size in sizes),), "float64")
    states = [
        _merge_part(communicator, part, rows, scatter.view(size, size))
        for part, size, rows, scatter in zip(
            parts,
            sizes,
            np.split(vectors, np.cumsum(sizes)[:-1], axis=2),
            total.split([size**2 for size in sizes]),
            strict=True,
        )
    ]
    communicator.sum_ranks(total)
    for (_, schema, _), size, state in zip(parts, sizes, states, strict=True):
        scatter: Any = state.scatter
        scatter.copy_(scatter + scatter.T).div_(2)  # A ring adds in another order for each chunk.
        compute = (schema.output_backend or HOST).compute_backend
        state = state._replace(squares=scatter.diagonal().clone())
        yield state.move_to(compute.for_vector(size), compute.for_matrix(size))


def _pack_vectors(part: _Part) -> Any:
    """The shift, mean residual, noise sums and probe, of shape (5, n_features)."""
    vectors = np.zeros((5, part.schema.n_features))
    if part.local is not None:
        local = part.local._replace(scatter=None).move_to(HOST, HOST)
        vectors[:3] = local.shift, local.mean_residual, local.compute_noise_sums()
        vectors[3:] = 0 if local.probe is None else local.probe
    return vectors


def _merge_part(
    communicator: _Communicator, part: _Part, vectors: Any, scatter: Any
) -> MomentState:
    """Writes this rank's term into `scatter`. The result is complete once that has been summed."""
    (ranks, schema, local), backend = part, communicator.backend
    weights = np.array([rank["total_weight"] for rank in ranks], np.float64)
    shift = vectors[np.argmax(weights), 0]
    offsets = (vectors[:, 0] - shift) + vectors[:, 1]
    mean_residual = np.sum((weights / weights.sum())[:, None] * offsets, axis=0)
    deviation = (offsets[communicator.rank] - mean_residual) * weights[communicator.rank] ** 0.5
    torch.outer(*[backend.asarray(deviation)] * 2, out=scatter)
    if local is not None:
        scatter += backend.asarray(local.scatter)
    filled = [rank for rank in ranks if rank["total_weight"]]
    has_noise = any(rank["has_noise"] or rank["dtype"] != filled[0]["dtype"] for rank in filled)
    counts = [(rank["total_weight"], rank["n_rows"]) for rank in filled]
    return MomentState(
        total_weight=float(weights.sum()),
        n_rows=merge_row_counts(counts, schema.n_features),
        input_dtype=schema.input_dtype,
        shift=shift,
        mean_residual=mean_residual,
        squares=scatter.diagonal(),
        scatter=scatter,
        noise_sums=vectors[:, 2].sum(axis=0) if has_noise else None,
        probe=probe if (probe := vectors[:, 3:].sum(axis=0)).any() else None,
    )
