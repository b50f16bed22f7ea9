"""The live runs as bars, for a terminal."""

import time
from collections.abc import Iterator
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from spendgate.budgets.amounts import Limit, dollars
from spendgate.budgets.durations import format_duration
from spendgate.runs.status_file import Status, live_runs

_BAR_WIDTH = 24
_UNITS = {Limit.USD: "", Limit.TOKENS: " tokens", Limit.MODEL_CALLS: " model calls", Limit.TOOL_CALLS: " tool calls"}


def show(*, watch: bool) -> None:
    console = Console(highlight=False, soft_wrap=True)
    if not watch:
        console.print(_view())
        return
    with Live(console=console, auto_refresh=False, transient=not console.is_terminal) as live:
        shown = None
        while True:
            view = _view()
            if console.is_terminal:
                live.update(view, refresh=True)
            elif view.renderables != shown:
                console.print(view)
            shown = view.renderables
            time.sleep(0.5)


def _view() -> Group:
    lines = [line for status in live_runs() for line in _lines(status)]
    return Group(*lines or [Text("no live runs")])


def _lines(status: Status) -> Iterator[Text]:
    elapsed = timedelta(seconds=max(0, int(time.time() - status.started)))
    deadline = "" if status.limits.deadline is None else f" of {format_duration(status.limits.deadline)}"
    calls = f"{status.spent.model_calls} calls, {status.held.model_calls} in flight, {status.waiting} waiting"
    calls += " for a raise" * bool(status.waiting_at_cap)
    yield Text.assemble((status.ledger, "bold"))
    yield Text(f"  run {status.run_id}, pid {status.pid}, {format_duration(elapsed)}{deadline}, {calls}")
    if not any(left.limit is Limit.USD for left in status.left):
        yield Text(f"  {_cents(status.spent.nano_usd)} spent, {_cents(status.held.nano_usd)} held")
    for left in status.left:
        show = _cents if left.limit is Limit.USD else "{:,}".format
        figures = f"{show(left.spent)} spent, {show(left.held)} held, {show(left.amount)} left of {show(left.cap)}"
        whose = "" if left.budget == "run" else f" in {left.budget}"
        yield Text.assemble("  ", _bar(left.cap, left.spent, left.held), f"  {figures}{_UNITS[left.limit]}{whose}")


def _cents(nano: int) -> str:
    return dollars(round(nano, -5))


def _bar(cap: int, spent: int, held: int) -> Text:
    full, busy = (min(_BAR_WIDTH, round(_BAR_WIDTH * n / cap)) if cap else _BAR_WIDTH for n in (spent, spent + held))
    return Text.assemble(("█" * full, "green"), ("▒" * (busy - full), "yellow"), ("░" * (_BAR_WIDTH - busy), "dim"))
