"""Untrusted text into a table cell and back, and the names that spendgate knows in a ledger."""

import re
from collections.abc import Sequence

TOKEN_COLUMNS = ("InputTok", "CacheWriteTok", "CacheReadTok", "OutputTok")  # In the order of `Rates`.
RATE_COLUMNS = ("InCostPerM", "CacheWritePerM", "CacheReadPerM", "OutCostPerM")
TEXT_COLUMNS = ("Step", "Time", "Label", "Model", "Note")
CALL_COLUMNS = (*TEXT_COLUMNS, *TOKEN_COLUMNS, *RATE_COLUMNS, "Fee", "ModelCalls", "ToolCalls", "Cost")
AMOUNT_COLUMNS = (*TOKEN_COLUMNS, "ModelCalls", "ToolCalls", "Cost")  # Those that count against a limit.
TIME_FORMAT = "%Y-%m-%d %H:%M:%S"

# For each field of `Amount`: its total in sheet `calls`, and its cap in sheet `rates`.
TOTALS = ("spent", "tokens", "model_calls", "tool_calls")
CAPS = ("budget", "max_tokens", "max_model_calls", "max_tool_calls")

_GUARD = "<!---->"
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\\": "&#92;"}
# Patterns are compiled on first use: `gate` starts before every tool call, and mostly needs none of them.
_MARKUP = r"[&<>\\|`*\[\]~]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
_DECORATED = r"-?\s*(?:[^\d\s.%-]+\s*)?-?\d+(?:\.\d+)?\s*[^\d\s.%-]*"


def one_line(text: str) -> str:
    """Without line breaks, terminal escapes, direction overrides or anything else that does not print."""
    return (text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)).strip()


def escape(text: str) -> str:
    """A cell that shows this text, and is never markup."""
    text = one_line(text)
    if text.replace("-", "").replace(" ", "").isalnum() or text.replace(".", "").isdigit():
        return text
    return re.sub(_MARKUP, lambda found: _ENTITIES.get(found[0], "\\" + found[0]), text)


def as_word(cell: str) -> str:
    """VisiMark reads `gpt-4o` as -4 with two units, and fails the column. An empty comment in front keeps it text."""
    return _GUARD + cell if not cell.isdigit() and re.fullmatch(_DECORATED, cell) else cell


def unescape(cell: str) -> str:
    from html import unescape as decode_entities

    return one_line(decode_entities(re.sub(r"\\([!-/:-@\[-`{-~])", r"\1", cell.removeprefix(_GUARD))))


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
