"""Changes to a document's bytes that leave every other byte alone."""

from collections.abc import Iterable, Mapping

from spendgate.vmark.markdown import text_span
from spendgate.vmark.table import Table, cell_text

Edit = tuple[int, int, bytes]
"""Put these bytes in place of `data[start:end]`."""


def apply_edits(data: bytes, edits: Iterable[Edit]) -> bytes:
    pieces: list[bytes | memoryview] = []
    view, at = memoryview(data), 0
    for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
        pieces += [view[at:start], text]
        at = end
    return b"".join([*pieces, view[at:]])


def row_edits(data: bytes, table: Table, row: int, texts: Mapping[int, str]) -> list[Edit]:
    """Give cells of one row, by column index, new text. A short row gains the cells that it needs."""
    spans = table.cell_spans(row)
    edits = [_cell_edit(data, *spans[index], text) for index, text in texts.items() if index < len(spans)]
    start, end = table.row_span(row)
    # With no pipe in front, the text could start some other kind of block.
    if 0 in texts and b"|" not in data[start : spans[0][0]] and not texts[0][:1].isdigit():
        edits.insert(0, (spans[0][0], spans[0][0], b"| "))
    if max(texts) >= len(spans):
        missing = "".join(f" {texts.get(index, '')} |" for index in range(len(spans), max(texts) + 1))
        edits.append((end, end, (missing if spans[-1][1] < end else " |" + missing).encode()))
    return edits


def _cell_edit(data: bytes, start: int, end: int, text: str) -> Edit:
    cell = data[start:end].decode()
    if not cell.strip():  # The text takes the place of padding, where there is enough.
        end -= cell.endswith(" ") and len(cell) > 1
        return max(end - len(text), start + cell.startswith(" ")) if cell.isascii() else end, end, text.encode()
    start += len(cell.encode()) - len(cell.lstrip().encode())
    source = cell.strip().encode()
    first, last = text_span(source)
    if last < len(source) and cell_text(source[:first].decode() + text + source[last:].decode()) != text:
        first, last = 0, len(source)  # The markup would no longer end the new text.
    return start + first, start + last, text.encode()
