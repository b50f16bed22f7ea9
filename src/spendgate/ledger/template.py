"""The text of a new ledger."""

from spendgate.budgets.limits import Limits
from spendgate.budgets.money import usd_text
from spendgate.ledger.cells import CALL_COLUMNS, CAPS, RATE_COLUMNS, TEXT_COLUMNS, TOKEN_COLUMNS, TOTALS, table_row
from spendgate.ledger.marker import RUNS, marker_text

CARD_COLUMNS = ("Model", "Input $/M", "Cache write $/M", "Cache read $/M", "Output $/M")
RUN_COLUMNS = ("Run", "Started", "Caps", "Calls", "Spent", "Breaches", "Ended", "Seal")

_PER_MILLION = " + ".join(f"{tokens} * {rate}" for tokens, rate in zip(TOKEN_COLUMNS, RATE_COLUMNS, strict=True))
_COST = f"Cost precision 9 = CEILING(({_PER_MILLION}) / 1000000, 0.000000001) + Fee"
_TOTALS = (
    "spent = SUM(Cost)",
    "tokens precision 0 = " + " + ".join(f"SUM({name})" for name in TOKEN_COLUMNS),
    "model_calls precision 0 = SUM(ModelCalls)",
    "tool_calls precision 0 = SUM(ToolCalls)",
)
_REMAINING = "remaining = rates.budget - spent"
_LIMITS = tuple(f"assert {total} <= rates.{cap}" for total, cap in zip(TOTALS, CAPS, strict=True))
_BREACHES = ("breaches precision 0 = SUM(Breaches)", "assert breaches <= accepted_breaches")


def standard_rules() -> list[tuple[str, str]]:
    """Every statement but the params that a new ledger may have, with its sheet."""
    return [("calls", rule) for rule in (_COST, *_TOTALS, _REMAINING, *_LIMITS)] + [(RUNS, rule) for rule in _BREACHES]


def new_ledger(limits: Limits, *, sealed: bool) -> str:
    """An empty ledger. A `sealed` one has a place for its runs, and does not verify until one is entered."""
    caps = {
        field: usd_text(cap) if field == 0 else str(cap) for field, cap in enumerate(limits.caps) if cap is not None
    }
    params = [f"param {CAPS[f]} precision {len(cap.partition('.')[2])} = default {cap}" for f, cap in caps.items()]
    rules = [_COST, "", *_TOTALS]
    if 0 in caps:
        rules.append(_REMAINING)
    if caps:
        rules += ["", *(_LIMITS[field] for field in caps)]
    return _paragraphs(
        "# Spend ledger",
        marker_text(sealed=sealed),
        _summary(caps, limits.caps[0] or 0),
        "`spendgate check` on this file recomputes every figure from the rows below, and tests it against the caps.",
        *([_runs()] if sealed else []),
        "## Rates and caps",
        "Rates are US dollars per million tokens. The owner may change a cap between runs by editing its `default`.",
        _table(CARD_COLUMNS, CARD_COLUMNS[1:]),
        _block("rates", params),
        "## Calls",
        "Each row carries its own tokens and rates. Times are UTC. Rows are never edited: a correction is a new row.",
        _table(CALL_COLUMNS, CALL_COLUMNS[len(TEXT_COLUMNS) :]),
        _block("calls", rules),
    )


def runs_section() -> str:
    """What the first run adds to the end of a document that it did not create."""
    return _paragraphs(_runs(), marker_text(sealed=True))


def _runs() -> str:
    rules = ["param accepted_breaches precision 0 = default 0", *_BREACHES]
    return _paragraphs(
        "## Runs",
        "Each run seals the rows and rules as it left them. A breach is a call billed above what was held for it.",
        _table(RUN_COLUMNS, ("Calls", "Spent", "Breaches")),
        _block(RUNS, rules),
    ).rstrip()


def _summary(caps: dict[int, str], budget_nano: int) -> str:
    spent = f"Spent {_anchor('$0.000000000', 'calls.spent')}"
    if 0 in caps:
        left = _anchor("$" + usd_text(budget_nano, 9), "calls.remaining")
        spent += f" of the {_anchor('$' + caps[0], 'rates.budget')} budget, leaving {left}."
    else:
        spent += ", with no dollar limit."
    counts = [
        f"{noun}: {_anchor('0', 'calls.' + TOTALS[field])}"
        + (f" of {_anchor(caps[field], 'rates.' + CAPS[field])}." if field in caps else ".")
        for field, noun in ((2, "Model calls"), (3, "Tool calls"), (1, "Tokens"))
    ]
    return "\n".join([spent, *counts])


def _anchor(text: str, name: str) -> str:
    return f"**{text}**<!--vmark={name}-->"


def _table(columns: tuple[str, ...], numeric: tuple[str, ...]) -> str:
    return table_row(columns) + "\n" + table_row(["--:" if name in numeric else "---" for name in columns])


def _block(sheet: str, lines: list[str]) -> str:
    return "\n".join([f"```vmark #{sheet}", *lines, "```"])


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(texts) + "\n"
