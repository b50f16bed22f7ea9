"""`spendgate budget`: budgets shared across runs, people and machines."""

import argparse
import json
import sys
from collections.abc import Sequence
from datetime import date
from typing import get_args

from spendgate.bookkeeping.changes import amount_text, change_text, described, described_changes, moment_text
from spendgate.bookkeeping.days import parse_span
from spendgate.bookkeeping.named_budgets import as_budgets
from spendgate.bookkeeping.settings import BudgetOptions, change_budget
from spendgate.budgets.amounts import Amount, Limit, dollars, nano_down, parse_usd, usd_text
from spendgate.budgets.periods import Per
from spendgate.budgets.store import admin
from spendgate.budgets.store.archive import archive_calls
from spendgate.budgets.store.balances import BudgetSettings, StoredBudget
from spendgate.budgets.store.connections import open_store
from spendgate.budgets.store.credits import credit_budget
from spendgate.budgets.store.history import read_history
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.url import lasting_store_url
from spendgate.cli._limits import add_limit_flags
from spendgate.cli._parser import Parser
from spendgate.cli._tables import print_table
from spendgate.errors import UsageError
from spendgate.gate.budget import Budget
from spendgate.runs.ancestry import author, refuse_inside_a_run

_NONE = "none"
_DAY_S = 86_400


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    code: int = args.act(open_store(lasting_store_url(args.store)), args)
    return code


def _parser() -> Parser:
    parser = Parser(
        "spendgate budget",
        "Named budgets, which any number of runs and gateways spend from together.",
        "spendgate budget set daily --max-usd 20 --per day --timezone Europe/Paris\n"
        "spendgate run --budget daily -- python my_agent.py",
    )
    set_, list_, show, credit, remove, export, archive = add_actions(
        parser,
        ("set", "create a budget, or change only what is given; `none` clears a setting", "daily --max-usd 30"),
        ("list", "show every budget's spend against its limits", ""),
        ("show", "show one budget's balance and changes", "daily"),
        ("credit", "give money back, as a new entry", "daily 0.82 --why 'assumed, but never billed'"),
        ("remove", "stop spending from a budget and revoke its tokens; its record is kept", "daily"),
        ("export", "write a period as a ledger; exit code 1 if that cannot pass `check`", "daily > today.md"),
        ("archive", "move every budget's old calls to a file; their totals stay", "2025.jsonl --until 2025-12"),
    )
    for action, act in ((set_, _set), (show, _show), (credit, _credit), (remove, _remove), (export, _export)):
        action.set_defaults(act=act)
        action.add_argument("name", metavar="NAME")
    list_.set_defaults(act=_list)
    archive.set_defaults(act=_archive)
    periods = [*get_args(Per), _NONE]
    add_limit_flags(set_)
    set_.add_argument("--per", type=str.lower, choices=periods, help="start afresh this often")
    set_.add_argument(
        "--timezone", metavar="ZONE", help="whose midnight starts a period (default: the parent's, or UTC)"
    )
    set_.add_argument("--parent", metavar="NAME", help="also count calls against this (default for A/B: A)")
    set_.add_argument("--models", metavar="NAME,…", help="allow only these, here and below; * stands for any text")
    set_.add_argument("--child-max-usd", metavar="USD", help="each new child's limit; NAME/ANY then needs no set-up")
    for limit in (Limit.TOKENS, Limit.MODEL_CALLS, Limit.TOOL_CALLS):
        set_.add_argument(f"--child-{limit.setting.replace('_', '-')}", metavar="N", help="likewise")
    set_.add_argument("--child-per", type=str.lower, choices=periods, help="each new child's period")
    credit.add_argument("usd", metavar="USD", help="at most what it has spent in its current period")
    credit.add_argument("--why", metavar="TEXT", required=True, help="the reason, for the record")
    archive.add_argument("file", metavar="FILE", help="a new file, which gets a line of JSON for each call")
    archive.add_argument("--until", metavar="WHEN", required=True, help="the last month or day to move, in UTC")
    for action in (list_, show):
        action.add_argument("--json", action="store_true", help="print JSON")
    export.add_argument("--period", metavar="DATE", help="a day in the period, such as 2026-03-29 (default: today)")
    return parser


def add_actions(parser: Parser, *actions: tuple[str, str, str]) -> list[argparse.ArgumentParser]:
    """Subcommands, each from its name, summary and example arguments. `--store` may stand before or after them."""
    about_store = "a SQLite file or postgresql://… (default: SPENDGATE_STORE, else the state folder)"
    parser.add_argument("--store", metavar="URL", help=about_store)
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)
    added = []
    for name, summary, example in actions:
        action = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            example=f"{parser.prog} {name} {example}",
        )
        action.add_argument("--store", metavar="URL", default=argparse.SUPPRESS, help=about_store)
        added.append(action)
    return list(added)


def _set(store: Store, args: argparse.Namespace) -> int:
    refuse_inside_a_run()
    texts = {name: text for name in BudgetOptions.__annotations__ if (text := getattr(args, name)) is not None}
    given = {name: None if text.lower() == _NONE else text for name, text in texts.items()}
    with store.transaction() as transaction:
        before, after = change_budget(transaction, args.name, given, author())
        budget = transaction.lineages([args.name])[args.name]
    resets = f", until {budget.period.resets}" if budget.period.resets else ""
    print(f"{args.name}: {change_text(before, after)}\nspent: {_spent_text(budget)}{resets}")
    return 0


def _list(store: Store, args: argparse.Namespace) -> int:
    with store.transaction() as transaction:
        settings = admin.all_budgets(transaction)
        budgets = transaction.lineages(settings)
    linked = as_budgets(budgets)
    if args.json:
        print(json.dumps([_data(linked[name], settings[name]) for name in settings], indent=2))
    elif settings:
        rows = [("BUDGET", "SPENT", "LEFT", "PER", "RESETS", "PARENT")]
        for name, each in settings.items():
            figures = _spent_text(budgets[name]), _left_text(linked[name], Limit.USD)
            rows.append((name, *figures, each.per or "-", budgets[name].period.resets or "-", each.parent or "-"))
        print_table(rows)
    else:
        print(f"no budgets in {store.database.name}; `spendgate budget set NAME --max-usd 20` creates one")
    return 0


def _show(store: Store, args: argparse.Namespace) -> int:
    with store.transaction() as transaction:
        settings = admin.require_budget(transaction, args.name)
        line = transaction.lineages([args.name])
        changes = list(described_changes(admin.changes(transaction, args.name)))
    budget, linked = line[args.name], as_budgets(line)[args.name]
    if args.json:
        record = [{"at": moment_text(change.at), "by": change.by, "change": text} for change, text in changes]
        print(json.dumps(_data(linked, settings) | {"changes": record}, indent=2))
        return 0
    print(f"{args.name}: " + (f"per {settings.per}, resets {budget.period.resets}" if settings.per else "never resets"))
    rows: list[Sequence[str]] = [("", "CAP", "SPENT", "HELD", "LEFT")]
    balance = budget.balance
    for limit in Limit:
        figures = [amount_text(limit, each[limit]) for each in (balance.caps, balance.spent, balance.held)]
        rows.append((limit.setting, *figures, _left_text(linked, limit)))
    print_table(rows, "  ")
    if budget.models:
        print(f"models: {', '.join(budget.models)}")
    if settings.child_defaults:
        defaults = {name: text for name, text in described(settings).items() if name.startswith("child_")}
        texts = [f"{name.removeprefix('child_')} {text}" for name, text in defaults.items() if text != _NONE]
        print(f"each new child: {', '.join(texts)}")
    while budget.parent:
        budget = line[budget.parent]
        models = f"; models: {', '.join(budget.models)}" if budget.models else ""
        print(f"within {budget.balance.name}: {_spent_text(budget)} spent{models}")
    print("changes:")
    print_table([(moment_text(change.at), change.by, text) for change, text in changes], "  ")
    return 0


def _credit(store: Store, args: argparse.Namespace) -> int:
    refuse_inside_a_run()
    nano_usd = nano_down(parse_usd(args.usd, "a credit"))
    with store.transaction() as transaction:
        credited = credit_budget(transaction, args.name, nano_usd, args.why, author())
        line = transaction.lineages([args.name])
    for name in credited:
        print(f"{name}: credited {dollars(nano_usd)}; spent: {_spent_text(line[name])}")
    for name in sorted(line.keys() - credited):
        print(f"{name}: not credited, since {args.name} has spent less than that under it in its current period")
    return 0


def _archive(store: Store, args: argparse.Namespace) -> int:
    from spendgate.bookkeeping.leftovers import forget_finished_journals

    refuse_inside_a_run()
    until = parse_span(None, args.until, "UTC").end
    if until % _DAY_S:
        raise UsageError(f"--until takes a whole month or day, such as 2025-12 or 2025-12-31; got {args.until!r}")
    count = archive_calls(store, until, args.file)
    print(f"moved {count:,} calls from before {moment_text(until)} to {args.file}; their totals stay in the store")
    if journals := forget_finished_journals(store):
        print(f"cleared the journals that killed runs had left ({journals})")
    return 0


def _remove(store: Store, args: argparse.Namespace) -> int:
    refuse_inside_a_run()
    with store.transaction() as transaction:
        revoked = admin.remove_budget(transaction, args.name, author())
    tokens = f", and its tokens revoked ({revoked})" if revoked else ""
    print(f"{args.name}: removed{tokens}; its record is kept for `export`, and resumes if it is set again")
    return 0


def _export(store: Store, args: argparse.Namespace) -> int:
    from spendgate.bookkeeping.export import export

    try:
        day = None if args.period is None else date.fromisoformat(args.period)
    except ValueError:
        raise UsageError(f"--period takes a day in the period, such as 2026-03-29; got {args.period!r}") from None
    ledger, notes, faults = export(read_history(store, args.name, day))
    sys.stdout.buffer.writelines(ledger)
    for message in (*notes, *(f"this ledger will not pass `check`: {fault}" for fault in faults)):
        print(f"spendgate: {message}", file=sys.stderr)
    return 1 if faults else 0


def _left_text(budget: Budget, limit: Limit) -> str:
    if (left := budget.left(limit)) is None:
        return "-"
    return amount_text(limit, left.amount) + ("" if left.budget == budget.name else f" (in {left.budget})")


def _spent_text(budget: StoredBudget) -> str:
    parts = []
    for limit in Limit:
        cap, spent = budget.balance.caps[limit], budget.balance.spent[limit]
        if cap is not None or limit is Limit.USD:
            unit = "" if limit is Limit.USD else limit.setting.removeprefix("max").replace("_", " ")
            parts.append(amount_text(limit, spent) + ("" if cap is None else f" of {amount_text(limit, cap)}") + unit)
    return ", ".join(parts)


def _data(budget: Budget, settings: BudgetSettings) -> dict[str, object]:
    """Ready for JSON. Dollars are strings, so that they stay exact."""

    def named(figures: Sequence[int | None]) -> dict[str, object]:
        nano_usd, *counts = figures
        usd = None if nano_usd is None else usd_text(nano_usd)
        return {"usd": usd, **dict(zip(Amount._fields[1:], counts, strict=True))}

    child = settings.child_defaults
    return {
        "budget": budget.name,
        "resets": budget.resets,
        "cap": named(budget.caps),
        "spent": named(budget.spent),
        "held": named(budget.held),
        "left": named([left.amount if (left := budget.left(limit)) else None for limit in Limit]),
        "per": settings.per,
        "timezone": settings.timezone,
        "parent": settings.parent,
        "models": settings.models,
        "child_defaults": child and named(child.caps) | {"per": child.per},
    }
