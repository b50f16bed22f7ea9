"""The text of a new ledger."""

from spendgate.budgets.limits import Limits
from spendgate.budgets.money import usd_text
from spendgate.ledger.cells import RATE_COLUMNS, TOKEN_COLUMNS, table_row

FORMAT = 1

CALL_COLUMNS = ("Step", "Time", "Label", "Model", "Note", *TOKEN_COLUMNS, *RATE_COLUMNS)
CALL_COLUMNS += ("Fee", "ModelCalls", "ToolCalls", "Cost")
CARD_COLUMNS = ("Model", "Input $/M", "Cache write $/M", "Cache read $/M", "Output $/M")
RUN_COLUMNS = ("Run", "Started", "Caps", "Calls", "Spent", "Breaches", "Ended", "Seal")
RUNS = "sealed_runs"

_PER_MILLION = " + ".join(f"{tokens} * {rate}" for tokens, rate in zip(TOKEN_COLUMNS, RATE_COLUMNS, strict=True))

# For each field of `Amount`: its total in sheet `calls`, that total's rule, and its cap in sheet `rates`.
TOTALS = ("spent", "tokens", "model_calls", "tool_calls")
TOTAL_RULES = ("SUM(Cost)", " + ".join(f"SUM({name})" for name in TOKEN_COLUMNS), "SUM(ModelCalls)", "SUM(ToolCalls)")
CAPS = ("budget", "max_tokens", "max_model_calls", "max_tool_calls")
COST_RULE = f"Cost precision 9 = CEILING(({_PER_MILLION}) / 1000000, 0.000000001) + Fee"
BREACH_ASSERT = "assert breaches <= accepted_breaches"


def total_rule(field: int) -> str:
    return f"{TOTALS[field]}{' precision 0' if field else ''} = {TOTAL_RULES[field]}"


def limit_assert(field: int) -> str:
    return f"assert {TOTALS[field]} <= rates.{CAPS[field]}"


def new_ledger(limits: Limits, *, sealed: bool) -> str:
    """An empty ledger. A `sealed` one has a place for its runs, and does not verify until one is entered."""
    caps = {
        field: usd_text(cap) if field == 0 else str(cap) for field, cap in enumerate(limits.caps) if cap is not None
    }
    params = [f"param {CAPS[f]} precision {len(cap.partition('.')[2])} = default {cap}" for f, cap in caps.items()]
    rules = [COST_RULE, "", *map(total_rule, range(4))]
    if 0 in caps:
        rules.append("remaining = rates.budget - spent")
    if caps:
        rules += ["", *map(limit_assert, caps)]
    return _paragraphs(
        "# Spend ledger",
        _marker(sealed),
        _summary(caps, limits.caps[0] or 0),
        "`spendgate check` on this file recomputes every figure from the rows below, and tests it against the caps.",
        *([_runs()] if sealed else []),
        "## Rates and caps",
        "Rates are US dollars per million tokens. The owner may change a cap between runs by editing its `default`.",
        _table(CARD_COLUMNS, CARD_COLUMNS[1:]),
        _block("rates", params),
        "## Calls",
        "Each row carries its own tokens and rates. Times are UTC. Rows are never edited: a correction is a new row.",
        _table(CALL_COLUMNS, CALL_COLUMNS[5:]),
        _block("calls", rules),
    )


def runs_section() -> str:
    """What the first run adds to the end of a document that it did not create."""
    return _paragraphs(_runs(), _marker(sealed=True))


def _runs() -> str:
    rules = ["param accepted_breaches precision 0 = default 0", "breaches precision 0 = SUM(Breaches)", BREACH_ASSERT]
    return _paragraphs(
        "## Runs",
        "Each run seals the rows and rules as it left them. A breach is a call billed above the worst case held for it.",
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


def _marker(sealed: bool) -> str:
    return f"<!--spendgate:format {FORMAT}{' sealed' if sealed else ''}-->"


def _anchor(text: str, name: str) -> str:
    return f"**{text}**<!--vmark={name}-->"


def _table(columns: tuple[str, ...], numeric: tuple[str, ...]) -> str:
    return table_row(columns) + "\n" + table_row(["--:" if name in numeric else "---" for name in columns])


def _block(sheet: str, lines: list[str]) -> str:
    return "\n".join([f"```vmark #{sheet}", *lines, "```"])


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(texts) + "\n"
