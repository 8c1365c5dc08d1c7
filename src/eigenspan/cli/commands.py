"""The commands."""

import json
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from .._backends import HOST, resolve_device
from .._storage import open_atomic_path
from .._utils import import_optional
from ..summary import create_default_names
from . import columns, outputs
from .arrays import READERS, MatrixTable
from .dataset import Dataset, transpose_table
from .model import Model
from .parquet import ParquetTable
from .reader import Reader
from .table import Table
from .text import TextTable
from .workbook import WorkbookTable

_TABLE_CLASSES: dict[str, type[Table]] = {".parquet": ParquetTable, ".pq": ParquetTable}
_TABLE_CLASSES |= dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], WorkbookTable)
_TABLE_CLASSES |= dict.fromkeys(READERS, MatrixTable)
_UNSUPPORTED_SUFFIXES = (".json", ".jsonl", ".npz", ".zip", ".pkl", ".pt", ".h5", ".feather")


def run_fit(args: Namespace) -> None:
    targets = {f"--{name}": getattr(args, name) for name in ("save", "scores", "loadings", "plot")}
    outputs.check_paths(args.files, targets)
    resolve_device(args.device, HOST)
    if args.impute == "iterative" and not isinstance(args.k, int):
        raise ValueError("--impute iterative needs an integer -k: the rank of the imputation.")
    if args.plot:
        import_optional("matplotlib", "plot")  # Fail before the fit, not after it.
    first, *_ = tables = [_open_table(path, args) for path in args.files]
    for table in tables:
        chosen, excluded = ((), ()) if args.transpose else (args.columns, args.exclude)
        columns.select_columns(table, chosen, excluded, args.color)
        columns.align_columns(first, table)
    columns.print_columns(first)
    names, labels = tuple(first.get_names(first.features)), outputs.get_labels(args.scores, first)
    color = [args.color] if args.plot and args.color else []
    dataset = Dataset(reader := Reader(tables, labels + color, 1 if args.impute else len(names)))
    reader.print_missing("Left out")
    if reader.n_usable < 2:
        advice = " Pass --impute, or --exclude columns." * int(reader.n_usable < reader.n_rows)
        raise ValueError(f"PCA needs at least 2 complete rows; found {reader.n_usable}.{advice}")
    if isinstance(args.k, int) and args.k > (max_k := min(reader.n_usable, len(names))):
        raise ValueError(f"-k {args.k} is too large: the data allows at most {max_k}.")
    has_names = first.has_names or names != create_default_names(len(names))
    model = Model.fit(dataset.matrix, dataset.weights, names if has_names else None, args)
    with ExitStack() as stack:  # No output gets its final name until all are complete.
        paths = {name: stack.enter_context(open_atomic_path(p)) for name, p in targets.items() if p}
        if args.scores:
            outputs.write_scores(paths["--scores"], model, labels, dataset, args.device)
        if args.loadings:
            outputs.write_loadings(paths["--loadings"], model)
        if args.plot:
            outputs.write_plot(paths["--plot"], model, dataset, args.color)
        if args.save:
            model.save(paths["--save"])
    _print_model(model, args.json)


def run_transform(args: Namespace) -> None:
    outputs.check_paths([args.model, args.file], {"-o": args.output})
    model, table = Model.load(args.model), _open_table(args.file, args)
    columns.select_model_columns(table, model, () if args.transpose else args.exclude)
    columns.print_columns(table)
    labels = outputs.get_labels(args.output, table)
    reader = Reader([table], labels, 1 if model.imputes else len(table.features))
    with open_atomic_path(args.output) as path:
        outputs.write_scores(path, model, labels, reader, args.device)
    reader.print_missing("The scores are empty for")


def run_show(args: Namespace) -> None:
    outputs.check_paths([args.model], {})
    _print_model(Model.load(args.model), args.json)


COMMANDS = {"fit": run_fit, "transform": run_transform, "show": run_show}


def _open_table(path: Path, args: Namespace) -> Table:
    if args.thousands and args.thousands in (args.decimal or ""):
        raise ValueError(f"--thousands {args.thousands} must differ from --decimal {args.decimal}.")
    if (suffix := path.suffix.lower()) in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{path}: {suffix} files are not read. Save it as CSV, Parquet or .npy.")
    table = _TABLE_CLASSES.get(suffix, TextTable)(path, args)
    if args.transpose:
        columns.select_columns(table, getattr(args, "columns", ()), args.exclude, None)
        columns.print_columns(table, "Columns read as samples")
    return transpose_table(table) if args.transpose else table


def _print_model(model: Model, as_json: bool) -> None:
    text = json.dumps(model.get_attributes(), default=np.ndarray.tolist) if as_json else str(model)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
