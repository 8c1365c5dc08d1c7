"""Classification of text cells, and of columns by their cells."""

import re
from collections.abc import Sequence
from enum import StrEnum

PLAIN_NUMBER = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
NUMBER_WITH_MARKS = r"[-+−]?([\d.,'’]|\s\d{3})*(\d|\s\d{3})([eE][-+]?\d+)?"
SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!")
MISSING_TOKENS = {"", "na", "n/a", "nan", "-nan", "null", "none", "<na>", *SPREADSHEET_ERRORS}

_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}([ T].*)?|\d\d?:\d\d(:[\d.]+)?")
# A superset of the parsable numbers: with any marks, a currency, a bound or a unit.
_NUMBER_LIKE = re.compile(
    r"""(?:[-+−–(<>≤≥~='"\s]|[A-Z]{0,2}[$€£¥₹]|(?:USD|EUR|GBP|CHF)\s)*
        [.,]?\d[\d.,'’\s]*(?:[eEdD][-+−]?\d+)?
        (?:[-)"*%‰$€£¥₹\s]|°[CF]?|(?<=\s)[^\W\d]{1,3}(?:/\w{1,3})?$|(?:[kmµ]?g|[kcm]?m|m[lL]|m?s)$)*
      | [-+]?(?i:inf|infinity)""",
    re.VERBOSE,
)
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__|\.\.\.1|rownames")
_COUNTER_NAME = re.compile(r"index|idx|id|row|row_?(id|nr|number)|level_0|no\.?|#", re.IGNORECASE)
_DATE_NAME = re.compile(r"(.*[ _])?(date|datetime|timestamp)([ _].*)?|data|datum|fecha", re.I)
# A spreadsheet's day number, YYYYMMDD, or a Unix time.
_SERIAL_DATE = re.compile(r"\d{5,}([.,]\d+)?")


class ColumnType(StrEnum):
    NUMBER = "numbers"  # Or mostly numbers: any other cell in a feature column is an error.
    TEXT = "text"
    DATE = "date"
    INDEX = "row index"
    EMPTY = "empty"
    OTHER = "not a number type"
    ANNOTATION = "annotation"


def is_number_like(cell: str) -> bool:
    return len(cell) < 100 and bool(_NUMBER_LIKE.fullmatch(cell)) and not _DATE.fullmatch(cell)


def is_word(cell: str, missing_tokens: set[str]) -> bool:
    return cell.lower() not in missing_tokens and not is_number_like(cell)


def is_counter(cells: Sequence[str], starts: Sequence[int] = (0, 1)) -> bool:
    return any(all(cell == str(n) for n, cell in enumerate(cells, start)) for start in starts)


def infer_column_type(cells: Sequence[str], missing_tokens: set[str]) -> ColumnType:
    present = [cell for cell in cells if cell.lower() not in missing_tokens]
    if not present:
        return ColumnType.EMPTY
    words = [cell for cell in present if not is_number_like(cell)]
    # One unrecognized token for a missing value may fill most of a numeric column.
    if 2 * len(words) <= len(present) or len(set(present)) > 3 * len(set(words)):
        return ColumnType.NUMBER
    n_dates = sum(bool(_DATE.fullmatch(word)) for word in words)
    return ColumnType.DATE if 2 * n_dates > len(words) else ColumnType.TEXT


def refine_numeric_type(name: str, cells: Sequence[str]) -> ColumnType:
    """Recognize row indexes and serial dates, which are numeric too, by the column's name."""
    if _INDEX_NAME.fullmatch(name) or (_COUNTER_NAME.fullmatch(name) and is_counter(cells)):
        return ColumnType.INDEX
    if _DATE_NAME.fullmatch(name) and all(map(_SERIAL_DATE.fullmatch, filter(None, cells))):
        return ColumnType.DATE
    return ColumnType.NUMBER
