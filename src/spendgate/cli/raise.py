"""`spendgate raise`: more room for a live run, or for a closed ledger."""

import os

from spendgate.budgets.amounts import nano_down, parse_usd
from spendgate.cli._limits import add_limit_flags, limits_from
from spendgate.cli._parser import Parser
from spendgate.errors import UsageError
from spendgate.runs import control
from spendgate.runs.ancestry import author, refuse_inside_a_run
from spendgate.runs.raising import RaiseRequest, raise_ledger
from spendgate.runs.run import store_for
from spendgate.runs.status_file import Status, live_runs
from spendgate.vmark.findings import printable

_PATIENCE_S = 60.0


def main(argv: list[str]) -> int:
    parser = Parser(
        "spendgate raise",
        "Raise limits of a live run, or of a closed ledger. Each figure is the new total, not an addition.\n"
        "A live run also takes the present caps of its shared budget. The ledger records who raised what, and when.",
        "spendgate raise --max-usd 5",
    )
    parser.add_argument("target", nargs="?", metavar="RUN", help="a run's id, or a ledger; by default the one live run")
    add_limit_flags(parser, deadline=True)
    parser.add_argument("--stop-at-usd", metavar="USD", help="the new stop; by default it rises as much as --max-usd")
    parser.add_argument("--code", default="", help="the code that the run showed, on systems that need one")
    args = parser.parse_args(argv)
    refuse_inside_a_run()
    stop_at = None if args.stop_at_usd is None else nano_down(parse_usd(args.stop_at_usd, "--stop-at-usd"))
    request = RaiseRequest(limits_from(args), stop_at, author(), args.code)
    runs = list(live_runs())
    if run := _named_run(args.target, runs):
        name, changes = f"run {run.run_id}", _raise_live(run, request)
    elif any(each.needs_code for each in runs):
        raise UsageError(
            "this system cannot tell an owner from a live run's agent, so no closed ledger is raised while a run is "
            f"live; wait for it to end, or edit the cap's `default` in {args.target}"
        )
    else:
        name, changes = args.target, raise_ledger(args.target, request, lambda: store_for([]))
    for change in changes or ["nothing to raise: its limits are as given already"]:
        print(printable(f"{name}: {change}"))
    return 0


def _named_run(target: str | None, runs: list[Status]) -> Status | None:
    """None if the target is a ledger that no live run has."""
    if target == "":
        raise UsageError("the name of the run is empty; give its id or its ledger, or leave it out")
    if target and os.path.lexists(target):
        return next((run for run in runs if run.ledger == os.path.realpath(target)), None)
    found = [run for run in runs if not target or run.run_id.startswith(target) or run.run_id.endswith(target)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{run.run_id} ({run.ledger})" for run in found or runs)
    if found:
        raise UsageError(f"{len(found)} live runs could be meant, so nothing was changed; name one of {listed}")
    if not target:
        raise UsageError("no run is live; to raise a closed ledger, name it: `spendgate raise LEDGER --max-usd 5`")
    raise UsageError(f"{target!r} is neither a live run nor a file; the live runs are: {listed or 'none'}")


def _raise_live(run: Status, request: RaiseRequest) -> list[str]:
    try:
        answer = control.ask(run.run_id, request, _PATIENCE_S)
    except FileNotFoundError:
        raise UsageError(
            f"{run.ledger} is open in a process that takes no raises, such as a Python block; raise it once it closes"
        ) from None
    except OSError as error:
        raise UsageError(f"run {run.run_id} did not answer ({error}); `spendgate status` shows its limits") from None
    if answer.error:
        raise UsageError(answer.error)
    return answer.changes
