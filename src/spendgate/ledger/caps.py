"""The caps that a document states: reading them, and raising them."""

from datetime import timedelta
from decimal import Decimal
from math import floor

from spendgate.budgets.amounts import MAX_COUNT, MAX_USD, Limit, Limits, usd_text
from spendgate.errors import LedgerError, UsageError
from spendgate.ledger.book import Book
from spendgate.ledger.cells import CAPS
from spendgate.ledger.facts import LimitRaise
from spendgate.ledger.seal import is_setting
from spendgate.vmark import Edit

_MAX_WHO_CHARS = 100


def document_limits(book: Book) -> Limits:
    usd = book.cap(Limit.USD)
    counts = {limit.setting: book.cap(limit) for limit in Limit if limit is not Limit.USD}
    return Limits(
        max_usd=None if usd is None else min(max(usd, Decimal(0)), Decimal(MAX_USD)),
        deadline=None,
        **{setting: None if n is None else min(max(floor(n), 0), MAX_COUNT) for setting, n in counts.items()},
    )


def raised(now: Limits, wanted: Limits, who: str, at: float) -> tuple[Limits, list[LimitRaise]]:
    """`now` with each limit that `wanted` sets, and the changes. Raises if one would be lowered, or is not set."""
    raises = []
    for setting, old, new in zip(Limits._fields, now, wanted, strict=True):
        if new is None or new == old:
            continue
        if old is None:
            raise UsageError(f"there is no {setting} to raise: it is unlimited")
        before, after = _text(now, setting), _text(wanted, setting)
        if getattr(wanted, setting) < old:
            raise UsageError(f"{setting} is {before} already, and `raise` cannot lower it to {after}")
        raises.append(LimitRaise(setting=setting, old=before, new=after, who=who[:_MAX_WHO_CHARS], at=at))
    return now._replace(**{each.setting: getattr(wanted, each.setting) for each in raises}), raises


def _text(limits: Limits, setting: str) -> str:
    value: Decimal | int | timedelta = getattr(limits, setting)
    return Limit.USD.text(limits.caps.nano_usd or 0) if isinstance(value, Decimal) else str(value)


def cap_edits(book: Book, wanted: Limits) -> list[Edit]:
    """What raises each cap of the document that is below the one wanted."""
    caps = zip(Limit, document_limits(book).caps, wanted.caps, strict=True)
    return [_cap_edit(book, limit, new) for limit, old, new in caps if old is not None and new and new > old]


def _cap_edit(book: Book, limit: Limit, cap: int) -> Edit:
    sheet, name = book.document.sheets["rates"], CAPS[limit]
    statement = sheet.scalars[name]
    digits = usd_text(cap, statement.precision or 0 if statement.kind == "param" else 2) if limit is Limit.USD else cap
    width = len(str(digits).partition(".")[2])
    line = f"param {name} precision {width} = default {digits}" if statement.kind == "param" else f"{name} = {digits}"
    source = statement.source.encode()
    for start, end in sheet.blocks if is_setting(statement) else ():
        for text in book.document.data[start:end].splitlines(keepends=True):
            if text.lstrip().startswith(source):
                at = start + text.index(source)
                return at, at + len(source), line.encode()
            start += len(text)
    raise LedgerError(f"rates.{name} in {book.name} is worked out by a formula; raise the `param` that it reads")
