"""What can be wrong with a document."""

import re
from collections.abc import Iterable

from spendgate.errors import LedgerError

ADVICE = ("WARN", "NOTE")


class DocumentError(LedgerError):
    """Bytes that cannot be read as a document at all, or a row that cannot be added to one."""


class Finding:
    """One problem, or one piece of advice. `Finding("SEAL", "a message")` is all that other packages need.

    `row` is the row's label. `details` has the keys that `--json` prints.
    """

    __slots__ = ("code", "details", "name", "row", "sheet")

    def __init__(
        self, code: str, message: str = "", sheet: str = "", name: str = "", row: str | None = None, **details: object
    ) -> None:
        self.code = code
        self.sheet = sheet
        self.name = name
        self.row = row
        self.details = {"message": message, **details} if message else details

    @property
    def message(self) -> str:
        return str(self.details.get("message", ""))

    @property
    def is_problem(self) -> bool:
        return self.code not in ADVICE

    def __repr__(self) -> str:
        return f"Finding({self.code} {self.sheet}.{self.name} {self.row or ''} {self.details})"


def unsupported(feature: str, sheet: str = "", name: str = "") -> Finding:
    return Finding("UNSUPPORTED", f"{feature} are not supported, so this is not checked", sheet, name)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(line: str) -> str:
    """With every character that could drive a terminal, or reorder the line, spelt as its JSON escape."""
    if line.isprintable():
        return line
    unsafe = r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: f"\\u{ord(found[0]):04x}", line)


class Speller:
    """Answers "did you mean" until its effort is spent, so that thousands of unknown names cannot take minutes."""

    def __init__(self) -> None:
        self._effort_left = 500_000

    def closest(self, word: str, candidates: Iterable[str], within: int | None = None) -> str | None:
        ranked = []
        for candidate in candidates:
            self._effort_left -= (len(word) + 1) * (len(candidate) + 1)
            if self._effort_left < 0:
                return None
            distance = _levenshtein(word, candidate)
            if within is None or distance <= within:
                differs = (at for at, pair in enumerate(zip(word, candidate, strict=False)) if pair[0] != pair[1])
                ranked.append((distance, -next(differs, min(len(word), len(candidate))), candidate))
        return min(ranked)[2] if ranked else None


def _levenshtein(first: str, second: str) -> int:
    above = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        row = [i]
        for j, b in enumerate(second):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
        above = row
    return above[-1]
