"""Spreadsheet files. Their cells are read as text, so the rules for CSV apply to them."""

from collections.abc import Iterator

from .._utils import format_list, import_optional
from .blocks import RawBlock, join_cells, join_rows
from .cells import is_number_like
from .records import RecordTable
from .table import BATCH_CELLS


class WorkbookTable(RecordTable):
    def _open(self) -> str:
        calamine, requested = import_optional("python_calamine", "cli"), self.options.sheet
        try:
            with calamine.CalamineWorkbook.from_path(self.path) as workbook:
                names, skip = workbook.sheet_names, self.options.skip
                for name in (name for name in names if requested in (None, name)):
                    rows = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
                    self._rows = [[*map(self._format_cell, row)] for row in rows[skip:]]
                    if requested or any(sum(map(is_number_like, row)) > 1 for row in self._rows):
                        hint = f" (--sheet selects among {format_list(names)})" * (len(names) > 1)
                        return f"sheet {name!r}{hint}"
        except calamine.CalamineError as error:
            raise self.make_error(f"it cannot be read as a workbook: {error}") from None
        raise self.make_error(f"found no table. Pass --sheet with one of: {format_list(names)}.")

    def _iter_blocks(self) -> Iterator[RawBlock]:
        first = next((j for j, cells in enumerate(zip(*self._rows, strict=True)) if any(cells)), 0)
        step = 1 + BATCH_CELLS // max(map(len, self._rows), default=1)
        for start in range(0, len(self._rows), step):
            yield join_rows(join_cells(row[first:]) for row in self._rows[start : start + step])

    def _format_cell(self, cell: object) -> str:
        """Write a stored number with the decimal mark that the options give text cells."""
        mark = "," if self.options.decimal == "," or self.options.thousands == "." else "."
        return str(cell).removesuffix(".0").replace(".", mark) if type(cell) is float else str(cell)
