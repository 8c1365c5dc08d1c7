"""Number formats: inference of the decimal mark, and conversion of text cells to float64."""

import re
import shlex
from typing import Any

import numpy as np

from .arrow import make_array, match_cells, pa
from .cells import PLAIN_NUMBER, is_number_like
from .table import Table

_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,' ])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d*)?")
_NORMALIZATION = str.maketrans("−’\u00a0\u202f\u2009", "-'   ")
# The mark in 1.250 may be a decimal mark or group thousands. Any other number with a mark decides.
_AMBIGUOUS = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"
_EVIDENCE = r"[-+−]?([\d{1}'’\pZ]*[{0}]\d+([eE][-+]?\d+)?|\d+[{1}]\d\d\d?([{1}]\d+)+)"


class NumberParser:
    """Converts a cell to a number, to NaN if it is missing, or to infinity if it is invalid."""

    def __init__(self, table: Table, cells: Any) -> None:
        """Take the format from the options or `cells`. `is_final` is false if neither proves it."""
        decimal, thousands = table.options.decimal, table.options.thousands
        decimal, marks, self.is_final = decimal or {".": ","}.get(thousands), ".,' ", True
        if not decimal:
            proofs = (match_cells(cells, _EVIDENCE.format(*pair)) for pair in (".,", ",."))
            counts = (np.array([*proofs]) & ~match_cells(cells, _AMBIGUOUS)).sum(axis=1)
            decimal = "," if counts[1] > counts[0] and thousands != "," else "."
            marks = marks if np.count_nonzero(counts) == 1 else "' "
            self.is_final = bool(any(counts) or thousands or table.separator == ",")
        # Semicolons suggest decimal commas, and a format such as %.3f writes no bare integer.
        if not self.is_final and (table.separator == ";" or match_cells(cells, r"-?\d+").any()):
            decimal = ""
        self.decimal, self._thousands = decimal, set(thousands or marks) - set(decimal)
        self._table, self._is_explicit = table, bool(thousands)
        self._to_point = bytes.maketrans(b".,", bytes(b",."[m in self.decimal] for m in ".,"))

    def parse_cell(self, cell: str) -> float:
        if cell.strip().lower() in self._table.missing:
            return np.nan
        cell = cell.strip().translate(_NORMALIZATION)
        match = _GROUPED_NUMBER.fullmatch(cell)
        # Between commas, 25.461 may have a decimal point even if other columns have decimal commas.
        is_unclear = self._table.separator == "," and re.fullmatch(r"-?\d+\.\d{3}", cell)
        if match and match[1] in self._thousands and (self._is_explicit or not is_unclear):
            self._table.print_note(f"read {match[1]!r} as a thousands separator")
            cell = cell.replace(match[1], "")
        cell = cell.encode().translate(self._to_point).decode()
        return float(cell) if re.fullmatch(PLAIN_NUMBER, cell) else np.inf

    def parse_cells(self, tokens: Any, selection: Any) -> np.ndarray:
        """Apply `parse_cell` to `tokens[selection]`. Arrow converts the plain numbers."""
        _, offsets, text = tokens.buffers()
        offsets = np.frombuffer(offsets, np.int32, len(tokens) + 1)
        text = text if self.decimal == "." else text.to_pybytes().translate(self._to_point)
        # A final digit is a cheap test that excludes empty cells, NA, nan and inf.
        last_bytes = np.frombuffer(text, np.uint8).take(offsets[1:][selection] - 1)
        is_plain = np.zeros(len(tokens), bool)
        is_plain[selection] = last_bytes - ord("0") < 10
        try:
            numbers = make_array(offsets, is_plain, text).cast(pa.float64())
        except pa.ArrowInvalid:
            is_plain = match_cells(make_array(offsets, None, text), PLAIN_NUMBER)
            numbers = make_array(offsets, is_plain, text).cast(pa.float64())
        values = np.frombuffer(numbers.buffers()[1], np.float64, len(tokens))[selection].copy()
        if (is_other := ~is_plain[selection]).any():
            others = tokens.take(make_array(np.r_[selection][is_other])).dictionary_encode()
            parsed = np.array([self.parse_cell(cell) for cell in others.dictionary.to_pylist()])
            values[is_other] = parsed.take(np.from_dlpack(others.indices).astype(int))
        return values

    def explain_cell(self, cell: str, column: int) -> str:
        """Describe a cell that could not be parsed, and name the options that help."""
        name, mark = self._table.names[column], "," if "," in cell else "."
        exclude, problem = f"--exclude {shlex.quote(name)} to keep it as a label", "not a number"
        advice = f"Correct it, or pass --missing={shlex.quote(cell[:40])} for no value or {exclude}"
        if re.fullmatch(_AMBIGUOUS, cell):
            problem, decimal = f"where {mark!r} is ambiguous", ",." if self.is_final else mark
            advice = f"Pass --decimal {decimal} for a decimal mark or --thousands {mark} for groups"
        elif re.fullmatch(r"[-+−]?\d*[.,]\d+([eE][-+]?\d\d?)?", cell):
            advice = "Pass --decimal ,. to accept both a decimal comma and a decimal point"
        elif match := _GROUPED_NUMBER.fullmatch(cell.translate(_NORMALIZATION)):
            advice = f"Pass --thousands {shlex.quote(match[1])} if that mark groups thousands"
        elif is_number_like(cell):
            advice = f"Write the column as plain, finite numbers, or pass {exclude}"
        return f"column {name!r} holds {cell[:40]!r}, {problem}. {advice}."
