"""Delimited text files: from bytes to blocks of rows."""

import codecs
import contextlib
import csv
import io
import re
import statistics
from collections.abc import Iterator
from typing import Any

from .._utils import import_optional
from .blocks import RawBlock, join_cells, join_rows
from .cells import NUMBER_WITH_MARKS, SPREADSHEET_ERRORS, is_number_like
from .records import RecordTable

MAX_LINE_BYTES, BLOCK_BYTES = 2**23, 3 * 2**20
# Legacy code pages cannot be told apart from the few letters in a table of numbers.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DETECTION_OPTIONS = {"include_encodings": _ENCODINGS, "no_match_encoding": "latin-1"}
# Separators of several characters: the delimiter that replaces each, and how a line is split.
_PADDED_SEPARATORS: dict[str, tuple[bytes, Any]] = {
    "whitespace": (b" ", bytes.split),
    "aligned": (b"\t", re.compile(rb"[ \t]{2,}|\t").split),
}


class TextTable(RecordTable):
    def _open(self) -> str:
        csv.field_size_limit(MAX_LINE_BYTES)
        self._encoding = self.options.encoding
        sample = next((text for text in self._iter_text() if text.strip()), b"")
        lines = [line for line in sample.lstrip(b"\n").split(b"\n", 200)[:200] if line.strip()]
        self.separator = self.options.sep or _infer_separator(b"\n".join(lines).decode())
        self.has_quoted_row_names = any(line.startswith(b'"') for line in lines[-1:])
        self.parser_hint = f" If the separator is not {self.separator!r}, pass --sep or --skip."
        return f"encoding {self._encoding or 'utf-8'}, separator {self.separator!r}"

    def _iter_utf8(self) -> Iterator[bytes]:
        """Yield the decompressed file in chunks of UTF-8, and then a final newline."""
        xopen, decoder = import_optional("xopen", "cli").xopen, None
        try:
            with xopen(self.path.absolute(), "rb", threads=0) as file:
                while data := file.read(BLOCK_BYTES):
                    # ASCII says nothing about the encoding, so detection waits for other bytes.
                    if not self._encoding and (not data.isascii() or b"\0" in data):
                        detect = import_optional("chardet", "cli").detect
                        result = detect(data, max_bytes=len(data), **_DETECTION_OPTIONS)
                        self._encoding = result["encoding"] or "utf-8"
                        if not self._encoding.lower().startswith("utf"):
                            self.print_note(f"not UTF-8; assumed --encoding {self._encoding}")
                    if self._encoding and not decoder:
                        decoder = codecs.getincrementaldecoder(self._encoding)()
                    yield decoder.decode(data).removeprefix("\ufeff").encode() if decoder else data
            yield (decoder.decode(b"", final=True).encode() if decoder else b"") + b"\n"
        except (LookupError, UnicodeError) as error:
            raise self.make_error(f"{error}. Pass another --encoding.") from None
        except Exception as error:  # Each decompressor has its own exception types.
            raise self.make_error(f"it is truncated, corrupt or unreadable: {error}") from None

    def _iter_text(self) -> Iterator[bytes]:
        """Yield whole lines that end in LF, without comments and the lines of --skip."""
        remainder, n_to_skip, comment = b"", self.options.skip or 0, self.options.comment
        for chunk in self._iter_utf8():
            if len(remainder) + len(next(re.finditer(b"[^\r\n]*", chunk))[0]) > MAX_LINE_BYTES:
                raise self.make_error(f"a line exceeds the limit of {MAX_LINE_BYTES:,} bytes.")
            text = remainder + chunk
            end = 1 + max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1))  # Never within a CRLF.
            text, remainder = text[:end], text[end:]
            if b"\r" in text:
                text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if n_to_skip:
                *skipped, text = text.split(b"\n", n_to_skip)
                n_to_skip -= len(skipped)
            if comment and comment.encode() in text:
                protected = "|".join(['"[^"\n]*"', *map(re.escape, SPREADSHEET_ERRORS)])
                text = re.sub(f"(?i)({protected})|{re.escape(comment)}.*".encode(), rb"\1", text)
            yield text

    def _iter_blocks(self) -> Iterator[RawBlock]:
        pending = b""  # The lines of a row whose quoted cell continues in the next block.
        for text in self._iter_text():
            text, delimiter = _collapse_padding(pending + text, self.separator)
            # The csv module is slow, and is not needed if the quotes enclose no special character.
            end = re.escape(delimiter) + "\n"
            redundant_quotes = re.compile(f'"(?<![^{end}]")([^"{end}]*)"(?=[{end}])'.encode())
            unquoted = b"".join(redundant_quotes.split(text)) if b'"' in text else text
            if b'"' not in unquoted:
                yield unquoted, delimiter, "\n"
                continue
            if is_padded := delimiter != " ":
                text = re.sub(f'" +(?=[{end}])'.encode(), b'"', text)
            lines, rows, start = map(bytes.decode, stream := io.BytesIO(text)), [], 0
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
            with contextlib.suppress(csv.Error):  # The row that failed stays pending.
                for row in reader:
                    if _encloses_rows(row, text[start : stream.tell() - 1], delimiter):
                        break
                    rows.append(join_cells(row))
                    start = stream.tell()
            yield join_rows(rows)
            if (pending := text[start:]) and stream.read(1):  # The next block cannot complete it.
                break
        if line := pending.decode().partition("\n")[0][:80]:
            advice = 'Quote the whole cell, and write "" for each " in it.'
            raise self.make_error(f"the line {line!r} has an unmatched quotation mark. {advice}")


def _encloses_rows(row: list[str], source: bytes, delimiter: str) -> bool:
    """Test whether a quoted cell spans rows of the table, as it does between two stray quotes."""
    if b"\n" not in source:
        return False
    numeric = [j for j, cell in enumerate(row) if is_number_like(cell)]
    lines = (line.split(delimiter) for line in source.decode().split("\n"))
    return sum(len(c) == len(row) and any(is_number_like(c[j]) for j in numeric) for c in lines) > 1


def _collapse_padding(text: bytes, separator: str) -> tuple[bytes, str]:
    """Return the text with a one-character delimiter between its cells, and that delimiter."""
    if separator not in _PADDED_SEPARATORS:
        return text, separator
    mark, split = _PADDED_SEPARATORS[separator]
    return b"\n".join(mark.join(split(line.strip())) for line in text.split(b"\n")), mark.decode()


def _infer_separator(sample: str) -> str:
    """Choose the separator that isolates numbers and gives the most lines the same cell count."""
    sample = re.sub('"[^"]*"', lambda match: "0" if is_number_like(match[0]) else "x", sample)

    def compute_rank(separator: str) -> tuple[int, ...]:
        text, delimiter = _collapse_padding(sample.encode(), separator)
        counts = [line.count(delimiter) for line in text.decode().split("\n")]
        later_lines = text.decode().split("\n")[len(counts) // 2 :]
        if not (mode := statistics.mode(counts[len(counts) // 2 :])):
            return ()
        cells = [cell.strip() for line in later_lines for cell in line[:999].split(delimiter)]
        numbers = set(filter(re.compile(NUMBER_WITH_MARKS).fullmatch, cells))
        n_digits = sum(c.isdigit() for cell in cells if cell in numbers for c in cell)
        # What a wrong split leaves: "5 2" from decimal commas, or "a,1" from spaces in a label.
        remnant = r"\d[-+\de]*\s+-?\d+" if (is_punctuation := separator in ",;\t|") else ".*[,;|].*"
        n_remnants = sum(bool(re.fullmatch(remnant, c)) for c in cells if c not in numbers)
        is_plausible = n_digits > 0 and 2 * n_remnants < len(later_lines)
        return is_plausible, counts.count(mode), is_punctuation, n_digits, -cells.count("")

    return max([*",;\t| ", *_PADDED_SEPARATORS], key=compute_rank)
