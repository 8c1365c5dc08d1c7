"""Assignment of a table's columns to features and labels."""

import difflib
import re
from collections.abc import Sequence

from .._utils import format_list, print_note
from .cells import ColumnType
from .model import Model
from .table import Table

Names = Sequence[str]


def select_columns(table: Table, columns: Names, exclude: Names, color: str | None) -> None:
    """Select `columns` as features or, by default, the numeric columns other than `color`."""
    excluded = set(_resolve_names(table, exclude, "--exclude"))
    color_index = color and _find_column(table, color, "--color")
    table.features = [j for j in _resolve_names(table, columns, "--columns") if j not in excluded]
    if not columns:
        candidates = [j for j in range(len(table.names)) if j not in excluded and j != color_index]
        table.features = [j for j in candidates if table.types[j] is ColumnType.NUMBER]
        table.text_columns = [j for j in candidates if table.types[j] is ColumnType.TEXT]
    if not table.features:
        names = format_list(table.names, 8)
        raise table.make_error(f"no column of numbers is left among {names}.{table.parser_hint}")


def select_model_columns(table: Table, model: Model, exclude: Names) -> None:
    """Select the model's features: by name if both sides have names, and otherwise by position."""
    names, absent = model.feature_names, sorted(set(model.feature_names) - set(table.names))
    # A model of some of the columns of a headerless file has generated names, such as x1 and x3.
    is_unnamed = len(absent) == len(names) and all(re.fullmatch(r"x\d+", name) for name in names)
    if model.has_names and table.has_names and not is_unnamed:
        if listing := format_list([*map(repr, absent)]):
            raise table.make_error(f"the model needs the columns {listing}.{table.parser_hint}")
        table.features = table.find_columns(names)
        return
    select_columns(table, (), exclude, None)
    if not table.has_names and not exclude and len(names) == len(table.names):
        table.features = list(range(len(names)))  # Even a first column that counts the rows.
    if len(table.features) != len(names):
        counts = f"{len(table.features):,} columns of numbers, but the model takes {len(names):,}"
        raise table.make_error(f"it has {counts}. Leave any others out with --exclude.")


def align_columns(first: Table, other: Table) -> None:
    """Put the features of `other` in the order of those of `first`."""
    names, different = first.get_names(first.features), set(first.names) ^ set(other.names)
    if different := different or set(names) ^ set(other.get_names(other.features)):
        listing, advice = format_list(sorted(map(repr, different))), "Use the same columns in each."
        raise other.make_error(f"it differs from {first.path} in {listing}. {advice}")
    other.features = other.find_columns(names)


def print_columns(table: Table, title: str = "Columns used") -> None:
    print_note(f"{title} ({len(table.features):,}): {format_list(table.get_names(table.features))}")
    labels = [(table.names[j], table.types[j]) for j in table.labels]
    # The labels that were inferred come first, and their list is never truncated.
    inferred = [f"{name} ({kind})" for name, kind in labels if kind is not ColumnType.NUMBER]
    excluded = [f"{name} (not chosen)" for name, kind in labels if kind is ColumnType.NUMBER]
    if listing := format_list(inferred + excluded, len(inferred) + 20):
        print_note(f"Labels ({len(labels):,}): {listing}")


def _resolve_names(table: Table, requests: Names, option: str) -> list[int]:
    """Resolve each request: a name, or a comma-separated list of names and FIRST:LAST ranges."""
    indices: list[int] = []
    for request in requests:
        for part in [request] if request in table.names else request.split(","):
            ends = [part] if part.strip() in table.names else part.split(":", 1)
            bounds = [_find_column(table, end.strip(), option) for end in ends]
            indices += range(min(bounds), max(bounds) + 1)
    return list(dict.fromkeys(indices))


def _find_column(table: Table, name: str, option: str) -> int:
    if name in table.names:
        return table.names.index(name)
    hint = f"It has {format_list(table.names)}.{table.parser_hint}"
    if similar := difflib.get_close_matches(name, table.names, 1):
        hint = f"Did you mean {similar[0]!r}?"
    raise table.make_error(f"there is no column {name!r} for {option}. {hint}")
