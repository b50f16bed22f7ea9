"""The text of a new ledger."""

from spendgate.budgets.amounts import Limit, Limits, dollars, usd_text
from spendgate.ledger import overview
from spendgate.ledger.cells import CALL_COLUMNS, CAPS, RATE_COLUMNS, TEXT_COLUMNS, TOKEN_COLUMNS, TOTALS
from spendgate.ledger.marker import RUNS, marker_text
from spendgate.ledger.overview import table_row

CARD_COLUMNS = ("Model", "Input $/M", "Cache write $/M", "Cache read $/M", "Output $/M")
RUN_COLUMNS = ("Run", "Started", "Caps", "Calls", "Spent", "Breaches", "Ended", "Seal")
_RUN_CHARS = {"Run": 22, "Started": 19}

_PER_MILLION = " + ".join(f"{tokens} * {rate}" for tokens, rate in zip(TOKEN_COLUMNS, RATE_COLUMNS, strict=True))
_COST = f"Cost precision 9 = CEILING(({_PER_MILLION}) / 1000000, 0.000000001) + Fee"
_TOTALS = (
    "spent = SUM(Cost)",
    "spent_to_cent = CEILING(spent, 0.01)",
    "tokens precision 0 = " + " + ".join(f"SUM({name})" for name in TOKEN_COLUMNS),
    "model_calls precision 0 = SUM(ModelCalls)",
    "tool_calls precision 0 = SUM(ToolCalls)",
)
_REMAINING = ("remaining = rates.budget - spent", "left_to_cent = FLOOR(remaining, 0.01)")
_ASSERTS = {limit: f"assert {TOTALS[limit]} <= rates.{CAPS[limit]}" for limit in Limit}
_BREACHES = ("breaches precision 0 = SUM(Breaches)", "assert breaches <= accepted_breaches")
_NOUNS = {Limit.MODEL_CALLS: "Model calls", Limit.TOOL_CALLS: "Tool calls", Limit.TOKENS: "Tokens"}


def standard_rules() -> list[tuple[str, str]]:
    """Every statement but the params that a new ledger may have, with its sheet."""
    calls = (_COST, *_TOTALS, *_REMAINING, *_ASSERTS.values())
    return [("calls", rule) for rule in calls] + [(RUNS, rule) for rule in _BREACHES]


def new_ledger(limits: Limits, *, sealed: bool) -> str:
    """An empty ledger. A `sealed` one has a place for its runs, and does not verify until one is entered."""
    caps = {limit: cap for limit, cap in zip(Limit, limits.caps, strict=True) if cap is not None}
    digits = {limit: usd_text(cap) if limit is Limit.USD else str(cap) for limit, cap in caps.items()}
    params = [f"param {CAPS[limit]} precision {len(n.partition('.')[2])} = default {n}" for limit, n in digits.items()]
    rules = [_COST, "", *_TOTALS, *(_REMAINING if Limit.USD in caps else ())]
    if caps:
        rules += ["", *(_ASSERTS[limit] for limit in caps)]
    return _paragraphs(
        "# Spend ledger",
        marker_text(sealed=sealed),
        _headline(limits.caps.nano_usd),
        overview.MARK,
        overview.by_model_table(),
        _exact_totals(caps),
        "`spendgate check` on this file recomputes every figure from the rows below, and gives the verdict.",
        *([_runs()] if sealed else []),
        "## Rates and caps",
        "Rates are US dollars per million tokens. The owner changes a cap with `spendgate raise`.",
        _table(CARD_COLUMNS, CARD_COLUMNS[1:]),
        _block("rates", params),
        "## Calls",
        "Each row carries its own tokens and rates. Times are UTC. Rows are never edited: a correction is a new row.",
        _table(CALL_COLUMNS, tuple(name for name in CALL_COLUMNS if name not in TEXT_COLUMNS)),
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
        _table(
            tuple(name + overview.header_padding(name, _RUN_CHARS.get(name, 0)) for name in RUN_COLUMNS),
            ("Calls", "Spent", "Breaches"),
        ),
        _block(RUNS, rules),
    ).rstrip()


def _headline(cap_nano: int | None) -> str:
    spent = f"Spent {_anchor('$0.00', 'calls.spent_to_cent')}"
    if cap_nano is None:
        return f"{spent}, with no dollar limit."
    left = _anchor(dollars(cap_nano - cap_nano % 10**7), "calls.left_to_cent")
    return f"{spent} of the {_anchor(dollars(cap_nano), 'rates.budget')} cap, leaving {left}."


def _exact_totals(caps: dict[Limit, int]) -> str:
    exact = f"Spent {_anchor('$0.000000000', 'calls.spent')} exactly"
    if Limit.USD in caps:
        exact += f", leaving {_anchor('$' + usd_text(caps[Limit.USD], 9), 'calls.remaining')}"
    counts = [
        f"{noun}: {_anchor('0', 'calls.' + TOTALS[limit])}"
        + (f" of {_anchor(str(caps[limit]), 'rates.' + CAPS[limit])}." if limit in caps else ".")
        for limit, noun in _NOUNS.items()
    ]
    return "\n".join([f"{exact}.", *counts])


def _anchor(text: str, name: str) -> str:
    return f"**{text}**<!--vmark={name}-->"


def _table(columns: tuple[str, ...], numeric: tuple[str, ...]) -> str:
    return table_row(columns) + "\n" + table_row(["--:" if name in numeric else ":--" for name in columns])


def _block(sheet: str, lines: list[str]) -> str:
    return "\n".join([f"```vmark #{sheet}", *lines, "```"])


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(texts) + "\n"
