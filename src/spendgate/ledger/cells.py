"""Untrusted text into a table cell and back, and the names that spendgate knows in a ledger."""

import re
from functools import lru_cache

TOKEN_COLUMNS = ("InputTok", "CacheWriteTok", "CacheReadTok", "OutputTok")  # In the order of `Rates`.
RATE_COLUMNS = ("InCostPerM", "CacheWritePerM", "CacheReadPerM", "OutCostPerM")
_NUMBER_COLUMNS = (*TOKEN_COLUMNS, *RATE_COLUMNS, "Fee", "ModelCalls", "ToolCalls")
CALL_COLUMNS = ("Step", "Cost", "Model", "Time", "Label", "Note", *_NUMBER_COLUMNS, "Provider")
FORMAT_1_COLUMNS = ("Step", "Time", "Label", "Model", "Note", *_NUMBER_COLUMNS, "Cost")
TEXT_COLUMNS = ("Step", "Model", "Time", "Label", "Note", "Provider")
COUNT_COLUMNS = (*TOKEN_COLUMNS, "ModelCalls", "ToolCalls")
AMOUNT_COLUMNS = (*COUNT_COLUMNS, "Cost")  # Those that count against a limit.
MAX_NAME_CHARS = 200
TIME_FORMAT = "%Y-%m-%d %H:%M:%S"

# For each `Limit`: its total in sheet `calls`, and its cap in sheet `rates`.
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


@lru_cache(maxsize=4096)
def unescape(cell: str) -> str:
    from html import unescape as decode_entities

    return one_line(decode_entities(re.sub(r"\\([!-/:-@\[-`{-~])", r"\1", cell.removeprefix(_GUARD))))


def cell_name(cell: str) -> str:
    """The text that a cell shows, without the comment in which a run keeps more about the call."""
    return unescape(cell.partition("<!--{")[0])


def ambiguous_count(text: str) -> str | None:
    """Why a number of tokens or calls cannot be read, if a formula may take it for a thousandth of what it means."""
    if text.endswith(("k", "K", "M")) and re.fullmatch(r"-?[0-9.]+\s*.", text):
        return f'"{text}", which is ambiguous: a formula ignores its {text[-1]}; write the count in full'
    if "." not in text or not re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", text):
        return None
    return (
        f'"{text}", which is ambiguous: its point could separate thousands or decimals; '
        f"write {text.replace('.', '')} or {text.rstrip('0').rstrip('.') if text.endswith('0') else text + '0'}"
    )
