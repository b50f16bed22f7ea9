"""A table's cells, split once and read a column at a time."""

import re
from bisect import bisect_left
from functools import cached_property
from itertools import accumulate

from spendgate.vmark.findings import DocumentError
from spendgate.vmark.markdown import Span, may_hold_markup, text_span

MAX_CELLS = 10_000_000

# An escaped pipe is hidden behind a byte that UTF-8 never uses, so splitting is one call and offsets stay true.
_ESCAPED, _HIDDEN = b"\\|", b"\\\xff"


def cell_text(cell: str) -> str:
    """What formulas see of a cell's source."""
    source = cell.strip().encode()
    start, end = text_span(source)
    return source[start:end].decode().strip()


def is_one_cell(source: str) -> bool:
    return not re.search(r"(?<!\\)\||[\r\n]", source)


def _split(line: bytes) -> list[bytes]:
    return line.strip().removeprefix(b"|").removesuffix(b"|").split(b"|")


def _lead(line: bytes) -> int:
    """How many bytes stand before a row's first cell."""
    return len(line) - len(line.lstrip()) + line.lstrip().startswith(b"|")


def _hide_escapes(text: bytes) -> bytes:
    return text.replace(_ESCAPED, _HIDDEN) if b"\\" in text else text


def _decode(text: bytes) -> str:
    return text.replace(b"\xff", b"|").decode()


class Table:
    """`start` and `end` are byte offsets; `end` is after the last row's line break. Wholly blank rows do not count."""

    def __init__(self, data: bytes, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self._data = data
        header_end = data.index(b"\n", start)
        self._body_start = data.find(b"\n", header_end + 1, end) + 1 or end
        self.headers = [cell_text(_decode(cell)) for cell in _split(_hide_escapes(data[start:header_end]))]
        self._texts: dict[int, list[str]] = {}
        self._cell_edges: list[int] = []  # Of the line that `column_at` last looked at.
        self._stride = len(self.headers) + 1
        self._line_count = data.count(b"\n", self._body_start, end)
        if max(self._line_count * self._stride, data.count(b"|", start, end)) > MAX_CELLS:
            raise DocumentError(f"it has a table of more than {MAX_CELLS:,} cells; split it")

    def _body(self) -> bytes:
        return _hide_escapes(self._data[self._body_start : self.end])

    @cached_property
    def _cells(self) -> list[bytes]:
        """Row after row, each as one item of padding and then its cells. One more item of padding ends the list."""
        body = self._body()
        cells = body.split(b"|")
        is_regular = (
            len(cells) == self._line_count * self._stride + 1
            and not cells[0]
            and set(cells[self._stride :: self._stride]) <= {b"\n", b"\r\n"}
        )
        if is_regular and all(map(bytes.strip, cells[1 :: self._stride])):
            return cells
        cells, blanks = [b""], [b""] * self._stride
        for _, line in self._lines:
            cells += (_split(line)[: self._stride - 1] + blanks)[: self._stride]
        return cells

    @cached_property
    def _lines(self) -> list[tuple[int, bytes]]:
        """Each row's offset and source."""
        lines = self._body().split(b"\n")
        starts = accumulate((len(line) + 1 for line in lines), initial=self._body_start)
        return [(start, line) for start, line in zip(starts, lines, strict=False) if line.strip(b" \t\r|")]

    def __len__(self) -> int:
        return len(self._cells) // self._stride

    def sources(self, column: int) -> list[str]:
        """The column's cells as they stand in the file, trimmed."""
        cells = self._cells[column + 1 :: self._stride]
        return list(map(str.strip, _decode(b"\n".join(cells)).split("\n"))) if cells else []

    def texts(self, column: int) -> list[str]:
        """What formulas see of the column's cells. The list is shared: do not change it."""
        if column not in self._texts:
            texts = self.sources(column)
            if may_hold_markup("".join(texts).encode()):
                texts = list(map({source: cell_text(source) for source in set(texts)}.__getitem__, texts))
            self._texts[column] = texts
        return self._texts[column]

    def row_span(self, row: int) -> Span:
        start, line = self._lines[row]
        return start, start + len(line.rstrip())

    def cell_spans(self, row: int) -> list[Span]:
        """The cells that the row really has, with their padding."""
        start, line = self._lines[row]
        start += _lead(line)
        spans = []
        for cell in _split(line):
            spans.append((start, start + len(cell)))
            start += len(cell) + 1
        return spans

    def column_at(self, offset: int) -> int:
        """The line is split once, however many anchors it holds."""
        if not (self._cell_edges and self._cell_edges[0] < offset <= self._cell_edges[-1]):
            start = max(self._data.rfind(b"\n", 0, offset) + 1, self.start)
            line = _hide_escapes(self._data[start : self._data.find(b"\n", offset) + 1 or self.end])
            self._cell_edges = list(
                accumulate((len(cell) + 1 for cell in _split(line)), initial=start + _lead(line) - 1)
            )
        return bisect_left(self._cell_edges, offset) - 1
