"""Inference of the title, the header and the column types from the first rows of a table."""

import re
import statistics
from collections.abc import Sequence

import numpy as np

from . import cells
from .cells import ColumnType, infer_column_type, is_counter, is_number_like, is_word
from .table import Table

Row = Sequence[str]


def infer_layout(rows: Sequence[Row], table: Table) -> tuple[int, int, list[str]]:
    """Set `table.types`. Return the numbers of title and header rows, and the names (or "")."""
    # Title and header rows may outnumber the data rows of a tiny table, so use the later rows.
    later_rows, options = rows[min(len(rows) // 2, 100) :][:50], table.options
    n_cells = statistics.mode(map(len, later_rows))
    types = [infer_column_type(get_column(later_rows, j), table.missing) for j in range(n_cells)]
    numeric = [j for j in range(n_cells) if types[j] is ColumnType.NUMBER]
    has_fixed_start = options.skip is not None or options.header == 0
    if n_titles := 0 if has_fixed_start else _count_title_rows(rows, numeric, table):
        table.print_note(f"skipped {n_titles} row(s) above the table: {format_row(rows[0])}")
    first_row, *body = rows[n_titles:]
    names, n_headers = _strip_comment_mark(first_row, n_cells), options.header
    if n_headers is None and not (n_headers := int(_is_header(names, body, numeric, table))):
        table.print_note("read the first row as data; pass --header 1 if it holds names")
    elif options.header is None and body and _is_units_row(body, numeric, table):
        table.print_note(f"skipped a row of units: {format_row(body[0])}")
        n_headers = 2
    if not (body := list(rows[n_titles + n_headers :][: options.rows])):
        raise table.make_error("there are no rows below the header.")
    names = names if n_headers else [""] * n_cells
    # R's write.table gives the row names no header cell. Decimal commas can give the same shape.
    is_short = min(map(len, body)) > len(names) and any(get_column(body, len(names)))
    is_safe = table.separator != "," or table.has_quoted_row_names
    if is_short and (is_safe or not all(map(may_have_split_number, body))):
        names.insert(0, "")
    while len(names) > 1 and not names[-1] and not any(get_column(body, len(names) - 1)):
        del names[-1]
    table.types = [infer_column_type(get_column(body, j), table.missing) for j in range(len(names))]
    for j in (j for j, kind in enumerate(table.types) if kind is ColumnType.NUMBER):
        table.types[j] = cells.refine_numeric_type(names[j], column := get_column(body, j))
        if j == 0 and not names[0] and (n_headers or (len(body) > 3 and is_counter(column))):
            table.types[j] = ColumnType.INDEX
    return n_titles, n_headers, names


def get_column(rows: Sequence[Row], index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row)]


def format_row(row: Row) -> str:
    return repr(", ".join(row[:30]).strip(", ")[:60])


def may_have_split_number(row: Row) -> bool:
    """Test whether adjacent cells may be one number with an unquoted comma, as in 1,500."""
    return bool(re.search(r"(^|,)[-+]?\d+,\d+(\.\d+)?(,|$)", ",".join(row)))


def _strip_comment_mark(row: Row, n_cells: int) -> list[str]:
    """Remove the prefix that `numpy.savetxt` puts before a header."""
    row = row[1:] if row[0] == "#" and len(row) > n_cells else row
    return [re.sub("^# (?!of )", "", row[0]), *row[1:]]


def _split_cells(row: Row, numeric: Sequence[int], table: Table) -> tuple[list[str], list[int]]:
    """Return the words in the numeric columns of `row`, and the columns where it has numbers."""
    words = [row[j] for j in numeric if j < len(row) and is_word(row[j], table.missing)]
    return words, [j for j in numeric if j < len(row) and is_number_like(row[j])]


def _count_title_rows(rows: Sequence[Row], numeric: Sequence[int], table: Table) -> int:
    """Find the header: the row above the data that best names the numeric columns."""
    n_cells = max(sum(map(bool, row)) for row in rows[len(rows) // 2 :])
    ranks: dict[int, tuple[int, ...]] = {}
    for index, row in enumerate(rows[:100]):
        is_comment = row[0].startswith("#") and is_word(row[0], table.missing)
        n_filled = sum(map(bool, row := _strip_comment_mark(row, n_cells)))
        (words, numbers), is_wide = _split_cells(row, numeric, table), 2 * n_filled > n_cells
        if is_comment and n_filled != n_cells:
            continue
        if numbers and not words and (is_wide or is_number_like(row[0])):
            return max(ranks, key=ranks.__getitem__, default=index)
        if words and (is_wide or len(words) == len(numeric)):
            n_names, is_in_width = len(set(words)), n_filled <= len(rows[-1])
            ranks[index] = is_in_width, n_names, not is_comment, n_filled * (n_names == 1)
    return max(ranks, key=ranks.__getitem__, default=0)


def _is_units_row(rows: Sequence[Row], numeric: Sequence[int], table: Table) -> bool:
    """Test whether `rows[0]` has no number, and mostly words that do not recur below it."""
    words, numbers = _split_cells(rows[0], numeric, table)
    units = [word for word in words if re.search(r"[^\W\d]|[-%°$€]", word)]
    recurs = any(not {*units}.isdisjoint(_split_cells(r, numeric, table)[0]) for r in rows[1:9])
    return 2 * len(units) >= max(1, len(numeric)) and not numbers and not recurs


def _is_header(row: Row, body: Sequence[Row], numeric: Sequence[int], table: Table) -> bool:
    """Test whether `row` holds names, which may be numbers. Raise if it could be either."""
    words, columns = _split_cells(row, numeric, table)
    if len(words) >= len(columns):
        return bool(words) or not numeric or not all(row)
    labels = [j for j in set(range(len(row))) - set(numeric) if row[j]]
    if not words and (not body or any(row[j] in get_column(body, j) for j in labels)):
        return False
    numbers = np.array([[_estimate_value(r[j : j + 1]) for j in columns] for r in (row, *body)])
    values, steps, has_corner = numbers[0], np.diff(numbers[0]), words or labels or not row[0]
    low, high = (f.reduce(numbers[1:], initial=np.nan) for f in (np.fmin, np.fmax))
    # Numeric names are a monotonic sequence, such as years, unlike the values below them.
    is_outlier = np.maximum(values - high, low - values) > 3 * (high - low)
    is_extreme = len(body) > 2 and 2 * is_outlier.sum() > len(columns)
    is_integral = np.all(values % 1 == 0) and np.all(np.any(numbers[1:] % 1 > 0, axis=0))
    is_monotonic = len(steps) > 0 and abs(np.sign(steps).sum()) == len(steps)
    is_regular = is_monotonic and len(steps) > 1 and np.allclose(steps, steps[0])
    is_default = is_counter(row, [0]) and (len(row) > 2 or is_integral)  # As in pandas.
    if is_default or (is_regular and (is_extreme or is_integral or words or not row[0])):
        return True
    if is_monotonic and is_extreme and (has_corner or len(steps) > 4):
        return True
    is_unusual = is_extreme or (is_integral and len(steps) > 1 and len(body) > 2)
    if words or not row[0] or is_regular or (is_unusual and (is_monotonic or has_corner)):
        advice = "Pass --header 1 if it holds names, or --header 0 if there is no header."
        raise table.make_error(f"the first row, {format_row(row)}, may be names or data. {advice}")
    return False


def _estimate_value(cell: Row) -> float:
    match = re.match(cells.PLAIN_NUMBER, "".join(cell).replace(",", "."))
    return min(max(float(match[0]), -1e300), 1e300) if match else np.nan
