"""`spendgate status`: the runs that are alive on this machine."""

import json
import os
import time
from contextlib import suppress

from spendgate.budgets.amounts import Amount, Limit, usd_text
from spendgate.cli._parser import Parser
from spendgate.gate.budget import Left
from spendgate.runs import control
from spendgate.runs.ancestry import lineage
from spendgate.runs.status_file import Status, live_runs

_PATIENCE_S = 0.3  # A run that is suspended does not answer, and its last status stands.
_CENT_NANO = 10**7


def main(argv: list[str]) -> int:
    parser = Parser(
        "spendgate status",
        "Show each live run's spent, held and left. Inside a run, --json and --line show that run alone.",
        "spendgate status --watch",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--watch", action="store_true", help="keep the view current until Ctrl-C")
    form.add_argument("--json", action="store_true", help="a list with an object for each run")
    form.add_argument("--line", action="store_true", help="one short line for each run, for a status bar")
    args = parser.parse_args(argv)
    if args.json:
        print(json.dumps([_data(status) for status in _own_or_all()], indent=2))
    elif args.line:
        print("\n".join(map(_line, _own_or_all())) or "no live runs")
    else:
        from spendgate.cli._status_view import show  # A status bar does not pay for importing rich.

        show(watch=args.watch)
    return 0


def _own_or_all() -> list[Status]:
    runs = list(live_runs())
    own = [run for run in runs if run.run_id == os.environ.get("SPENDGATE_RUN")]
    own = own or [run for pid in lineage(os.getpid()) for run in runs if run.pid == pid][:1]
    wanted = {run.run_id for run in own or runs}
    for run_id in wanted:
        with suppress(OSError):
            control.ask(run_id, None, _PATIENCE_S)
    return [run for run in live_runs() if run.run_id in wanted]


def _data(status: Status) -> dict[str, object]:
    """Dollars are strings, so that they stay exact."""
    binding = {left.limit: left for left in status.left}
    deadline, elapsed_s = status.limits.deadline, time.time() - status.started
    return {
        "run": status.run_id,
        "pid": status.pid,
        "ledger": status.ledger,
        "cap": _figures(*status.limits.caps),
        "spent": _figures(*status.spent),
        "held": _figures(*status.held),
        "left": _figures(*(binding[limit].amount if limit in binding else None for limit in Limit)),
        "left_in": {_KEYS[limit]: left.budget for limit, left in binding.items()},
        "stop_at_usd": None if status.stop_at_nano is None else usd_text(status.stop_at_nano),
        "seconds_left": None if deadline is None else max(0, round(deadline.total_seconds() - elapsed_s)),
        "waiting": status.waiting,
        "waiting_at_cap": status.waiting_at_cap,
    }


_KEYS = dict(zip(Limit, ("usd", *Amount._fields[1:]), strict=True))


def _figures(nano_usd: int | None, *counts: int | None) -> dict[str, object]:
    return dict(zip(_KEYS.values(), (None if nano_usd is None else usd_text(nano_usd), *counts), strict=True))


def _line(status: Status) -> str:
    parts = [f"{_cents(status.spent.nano_usd, up=True)} spent", *map(_left_text, status.left)]
    if status.stop_at_nano is not None:
        parts.append(f"stops at {_cents(status.stop_at_nano)}")
    return ", ".join(parts) + ", waiting at its cap" * bool(status.waiting_at_cap)


def _left_text(left: Left) -> str:
    whose = "" if left.budget == "run" else f" in {left.budget}"
    if left.limit is Limit.USD:
        return f"{_cents(left.amount)} left of {_cents(left.cap)}{whose}"
    return f"{left.amount:,} of {left.cap:,} {_KEYS[left.limit].replace('_', ' ')} left{whose}"


def _cents(nano: int, *, up: bool = False) -> str:
    """What is spent is rounded up, and what is left down."""
    return "$" + usd_text(nano + -nano % _CENT_NANO if up else nano - nano % _CENT_NANO)
