"""The table in a CSV file that a spreadsheet may have saved: under a title, with any separator, in any column order."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from spendgate.budgets.text_files import read_bytes
from spendgate.errors import UsageError

MAX_BYTES = 32 << 20
MAX_TITLE_LINES = 50

_SEPARATORS = ",;\t|"


class CsvTable(NamedTuple):
    path: str
    separator: str
    columns: list[str]  # As `column_name` spells them.
    text: str
    header_line: int

    def rows(self, wanted: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and its cells in these columns. A column that the file lacks gives empty cells."""
        if twice := [name for name in wanted if self.columns.count(name) > 1]:
            raise UsageError(f"{self.path} has two columns named {twice[0]}; delete the one that was added")
        width = len(self.columns)
        places = [self.columns.index(name) if name in self.columns else width for name in wanted]
        lines = islice(io.StringIO(self.text, newline=""), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        header = next(name for name in self.columns if name)
        header_place = self.columns.index(header)
        last = self.header_line
        try:
            for raw in reader:
                line, last = last + 1, self.header_line + reader.line_num
                cells = [cell.strip() for cell in raw]
                if any(cells[width:]):
                    raise self.error(
                        line, f"it has more cells than the header; put quotes around a cell with {self.separator!r}"
                    )
                if last > line and any(cell.count(self.separator) >= width - 1 for cell in cells):
                    raise self.error(line, "a quote is never closed, and swallows the rows after it; close it")
                cells = cells[:width] + [""] * (width + 1 - min(len(cells), width))
                if any(cells) and column_name(cells[header_place]) != header:  # Joined files repeat their header.
                    yield line, [cells[place] for place in places]
        except csv.Error as error:
            raise self.error(last + 1, f"{error}; download the export again") from None

    def error(self, line: int, cause: str) -> UsageError:
        return UsageError(f"{self.path}, line {line}: {cause}")


def column_name(text: str) -> str:
    """`Cost (USD)` is `cost_usd`."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))


def read_table(path: str, known_columns: Collection[str]) -> CsvTable | None:
    """The table whose header is the first line to name one of these columns, if there is such a line."""
    data = read_bytes(path, MAX_BYTES, "check its path", if_large="export fewer days at a time")
    text = data.decode("utf-8-sig", errors="replace")
    for number, line in enumerate(islice(io.StringIO(text, newline=""), MAX_TITLE_LINES), 1):
        separator = max(_SEPARATORS, key=line.count)
        columns = [column_name(cell) for cell in line[:10_000].split(separator)]
        if len(columns) > 1 and any(name in known_columns for name in columns):
            return CsvTable(path, separator, columns, text, number)
    return None
