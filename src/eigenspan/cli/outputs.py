"""Output files: validation of their paths, and the writers of scores, loadings and the plot."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._utils import import_optional, print_note
from .arrays import densify
from .arrow import cast_to_string, make_array, make_string_array, pa, pc
from .cells import MISSING_TOKENS
from .dataset import Dataset
from .model import Model
from .table import Batch, Table, deduplicate_names

_PLOT_CELLS, _PLOT_ROWS = 2**24, 2**20  # A plot of more shows a random sample.
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".npy")
_SUFFIXES = {"--plot": (".png", ".svg", ".pdf", ".jpg"), "--save": ()}
# A spreadsheet evaluates a cell that starts like this, unless it is only a signed number.
_FORMULA = r"^(\s*[-+=@]|[\t\r])"
_SIGNED_NUMBER = r"^\s*[-+][\d.,]*([eE][-+]?\d+)?\s*$"


def check_paths(inputs: Sequence[Path], outputs: Mapping[str, Path | None]) -> None:
    if source := next((path for path in inputs if not path.is_file()), None):
        problem = "is a directory or a pipe, not a file" if source.exists() else "does not exist"
        raise ValueError(f"{str(source)!r} {problem}.")
    roles = dict.fromkeys(inputs, "an input")
    for option, path in ((option, path) for option, path in outputs.items() if path):
        suffixes = _SUFFIXES.get(option, _TABLE_SUFFIXES)
        if suffixes and path.suffix.lower() not in suffixes:
            raise ValueError(f"{option} {path}: the name must end in one of {', '.join(suffixes)}.")
        if path.exists() and not path.is_file():
            raise ValueError(f"{option} {path} is a directory or a device. Name a file.")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"{option} {path}: there is no writable directory {path.parent}.")
        for other, role in roles.items():
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise ValueError(f"{option} {path} would overwrite {role}. Choose another name.")
        roles[path] = f"the file of {option}"


def get_labels(path: Path | None, table: Table) -> list[str]:
    """Return the names of the labels that a file of scores can hold."""
    if (is_npy := path and path.suffix.lower() == ".npy") and table.labels:
        print_note(f"{path} holds the scores alone. To keep the labels, write .csv or .parquet.")
    return table.get_names(table.labels) if path and not is_npy else []


def write_scores(path: Path, model: Model, labels: list[str], source: Any, device: Any) -> None:
    def transform_batch(batch: Batch) -> tuple[np.ndarray, list]:
        usable_scores = model.transform(batch.values, device)
        # The output row of each data row. The rows in between are the file's empty rows.
        rows = np.cumsum(batch.n_empty_above + np.ones(len(batch.is_usable), int)) - 1
        scores = np.full((rows[-1] + 1, usable_scores.shape[1]), np.nan, usable_scores.dtype)
        scores[rows[batch.is_usable]] = usable_scores
        is_data = np.bincount(rows) > 0
        indices = make_array(np.cumsum(is_data) - 1, is_data)
        return scores, [array.take(indices) for array in batch.labels[: len(labels)]]

    _write_table(path, labels, model.score_names, map(transform_batch, source.iter_batches()))


def write_loadings(path: Path, model: Model) -> None:
    batch = model.get_attributes()["loadings"], [make_string_array(model.feature_names)]
    _write_table(path, ["feature"], model.component_names, iter([batch]))


def _write_table(path: Path, label_names: list[str], names: Any, batches: Iterator) -> None:
    """Write batches of (a matrix with NaN for empty cells, an Arrow array for each label)."""
    suffix, names = path.suffix.lower(), [*deduplicate_names(label_names, names), *names]
    with path.open("wb") as file:
        if suffix == ".npy":
            return _write_npy(file, (values for values, _ in batches))
        if is_text := suffix != ".parquet":
            names = _escape_formulas(make_string_array(names)).to_pylist()

        def convert_batch(values: np.ndarray, labels: Sequence[Any]) -> Any:
            labels = [_escape_formulas(cast_to_string(a)) for a in labels] if is_text else labels
            columns = [make_array(column, ~np.isnan(column)) for column in values.T]
            return pa.RecordBatch.from_arrays([*labels, *columns], names)

        first = next(records := itertools.starmap(convert_batch, batches))
        if is_text:
            csv = import_optional("pyarrow.csv", "cli")
            options = csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
            writer = csv.CSVWriter(file, first.schema, write_options=options)
        else:
            writer = import_optional("pyarrow.parquet", "cli").ParquetWriter(file, first.schema)
        with writer:
            for record in itertools.chain([first], records):
                writer.write(record)


def _write_npy(file: Any, blocks: Iterator[np.ndarray]) -> None:
    first = next(blocks)
    header, n_rows = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(first)), 0
    np.lib.format.write_array_header_1_0(file, header)
    for block in itertools.chain([first], blocks):
        file.write(block.tobytes())
        n_rows += len(block)
    file.seek(0)  # NumPy pads the header so that the row count can grow in place.
    np.lib.format.write_array_header_1_0(file, header | {"shape": (n_rows, first.shape[1])})


def _escape_formulas(cells: Any) -> Any:
    """Put an apostrophe before each cell that a spreadsheet would evaluate."""
    escaped = pc.replace_substring_regex(cells, _FORMULA, r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(cells, _SIGNED_NUMBER), cells, escaped)


def write_plot(path: Path, model: Model, dataset: Dataset, color: str | None) -> None:
    plot = import_optional("eigenspan.plot", "plot")
    n_panels = 3 if model.component_names[1:] else 1
    figure = import_optional("matplotlib.figure", "plot").Figure(
        (5.4 * n_panels, 5), layout="constrained"
    )
    axes = figure.subplots(1, n_panels, squeeze=False)[0]
    plot.scree(model.state, ax=axes[0])
    if n_panels == 1:
        print_note("The plot shows the scree alone: scores and a biplot need two components.")
    else:
        rows, colors = _sample_rows(dataset, color)
        plot.scores(model.state, rows, color=colors, color_title=color, ax=axes[1])
        plot.biplot(model.state, rows, color=colors, legend=False, ax=axes[2])
    figure.savefig(path, dpi=110)


def _sample_rows(dataset: Dataset, color: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the usable rows and their colors: all, or a random sample that fits in memory."""
    fraction = min(_PLOT_ROWS, _PLOT_CELLS // dataset.matrix.shape[1]) / dataset.reader.n_usable
    rng, blocks, cells = np.random.default_rng(0), [], []
    for values, labels, _, is_usable in dataset.iter_batches():
        blocks.append(densify(values[is_sampled := rng.random(values.shape[0]) < fraction]))
        if color:  # The last label.
            cells += cast_to_string(labels[-1]).filter(is_usable).filter(is_sampled).to_pylist()
    if fraction < 1:
        print_note(f"The plot shows a random {sum(map(len, blocks)):,} of the rows.")
    try:  # Numbers sort numerically and get a color bar.
        colors = np.array([None if str(c).lower() in MISSING_TOKENS else c for c in cells], float)
    except ValueError:
        colors = np.array([cell or None for cell in cells], object)
    return np.concatenate(blocks), colors if color else None
