"""`spendgate run`: a program under a hard cap."""

import argparse
import os
import shutil
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

from spendgate.agent.supervisor import RETRYING_S, Ending, Supervisor
from spendgate.agent.watchdog import Watchdog
from spendgate.budgets.amounts import parse_usd
from spendgate.budgets.folders import state_folder
from spendgate.cli._limits import add_limit_flags, limits_from
from spendgate.cli._network import add_network_flags, network_from
from spendgate.cli._parser import Parser
from spendgate.cli._prices import add_price_flags, meter_from
from spendgate.cli._tags import run_tags
from spendgate.errors import SpendgateError, StoreError, UsageError
from spendgate.metering.pricing.price import Price
from spendgate.providers.upstreams import read_upstreams
from spendgate.runs.run import Run, new_run_id, open_run, store_for

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store

_NO_LIMIT = "a run needs a limit: add one such as --max-usd 2, or a --ledger or --budget that has one"


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    command = _command(args.command)
    for flag in ("ledger", "budget", "store", "config", "server"):
        if getattr(args, flag) == "":  # Usually a shell variable that is not set.
            raise UsageError(f"--{flag} is empty; give it a value, or leave it out")
    limits = limits_from(args)
    prices: dict[str, Price] = {}
    models = None
    if args.config:
        from spendgate.harness.config import run_settings

        configured, prices, models, note = run_settings(args.config)
        if note:
            _tell(note)
        limits = limits.tightest(configured)
    run_id, network, tags = new_run_id(), network_from(args), run_tags(args.tag)
    if args.server:
        from spendgate.cli._server import through_server

        meter, upstreams = through_server(args, prices, command, run_id, tags, _tell)
    else:
        meter, upstreams = meter_from(args, prices), read_upstreams(os.environ, command)
    run = open_run(
        limits,
        ledger=state_folder() / "ledgers" / f"{run_id}.md" if args.ledger is None else args.ledger,
        store=_checked_store(args.store) if args.store else None,
        shared=[args.budget] if args.budget else [],
        run_id=run_id,
        pin=True,
        stop_at=None if args.stop_at_usd is None else parse_usd(args.stop_at_usd, "--stop-at-usd"),
        tags=tags,
        unlimited=None if args.server else UsageError(_NO_LIMIT),
    )
    run.budget.models, run.budget.waits_at_cap = models, args.at_cap == "wait"
    assert run.writer
    if run.writer.recovery_note:
        _tell(run.writer.recovery_note)
    watchdog = Watchdog(run.writer, run_id)
    try:
        ending = Supervisor(run, _tell).supervise(command, upstreams, meter, watchdog, network)
    finally:
        failure = _close(run)
        watchdog.dismiss()
    from spendgate.cli._receipt import RunOutcome, receipt  # Only now, so that the program starts sooner.

    retried = f"the program was ended after retrying refused calls for {RETRYING_S:.0f} s"
    upstream_said = run.upstream_reason and f"the gateway upstream said: {run.upstream_reason}"
    outcome = RunOutcome(
        path=run.writer.path,
        data=b"".join(run.writer.ledger.render()),
        stop=run.breach or (run.budget.expiry() if ending.expired else run.last_refusal),
        last_failure=run.last_failure,
        close_failure=failure,
        asked=limits,
        flags=[flag for flag in ("config", "store") if getattr(args, flag)],
        notes=list(filter(None, (upstream_said, retried * ending.ended_for_retrying, meter.prices.stale_note()))),
    )
    _tell(receipt(outcome))
    if ending.interrupted:
        # Without us, Ctrl-C would also have reached the script that started the child.
        os.killpg(0, signal.SIGINT)
    return _exit_code(run, ending, failure)


def _parser() -> Parser:
    parser = Parser(
        "spendgate run",
        "Run a program so that it cannot spend past its limits, and leave a ledger that proves it.\n"
        "Exit code: the program's own; 3 if a limit interfered; 124 at the deadline; 2 if it could not start.",
        "spendgate run --max-usd 2 --deadline 30m -- python my_agent.py",
        usage="%(prog)s [options] -- COMMAND [ARG ...]",
    )
    add_limit_flags(parser, deadline=True)
    parser.add_argument(
        "--stop-at-usd", metavar="USD", help="start no call once this is spent; calls in flight may use up to --max-usd"
    )
    parser.add_argument(
        "--at-cap",
        choices=("refuse", "wait"),
        default="refuse",
        help="refuse a call that has no room (the default), or let it wait for `spendgate raise`",
    )
    parser.add_argument("--tag", action="append", default=[], metavar="KEY=VALUE", help="keep this with each call")
    parser.add_argument(
        "--ledger", metavar="FILE", help="write here; an existing ledger goes on from its spend and cap"
    )
    parser.add_argument("--budget", metavar="NAME", help="also spend from this shared budget")
    parser.add_argument("--store", metavar="URL", help="where shared budgets are kept")
    parser.add_argument("--server", metavar="URL", help="spend through this `spendgate serve`, with SPENDGATE_TOKEN")
    parser.add_argument("--config", metavar="FILE", help="take limits, prices and allowed models from a harness.yaml")
    add_price_flags(parser)
    add_network_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _command(words: list[str]) -> list[str]:
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise UsageError("there is no command to run; put it after `--`, as in `spendgate run --max-usd 2 -- claude`")
    if shutil.which(command[0]) is None:
        raise UsageError(f"cannot find a program named {command[0]!r}; check its spelling, PATH and permissions")
    return command


def _checked_store(url: str) -> "Store":
    store = store_for([], url)
    store.read("SELECT 1")
    return store


def _close(run: Run) -> SpendgateError | None:
    try:
        run.close()
    except StoreError as error:
        _tell(f"the last settlements did not reach the store, so there those calls stay charged in full: {error}")
    except SpendgateError as error:
        return error
    return None


def _exit_code(run: Run, ending: Ending, failure: SpendgateError | None) -> int:
    if ending.expired:
        return 124
    was_cut = (run.writer and run.writer.ledger.cut) or run.facts.upstream_cut
    if run.facts.refusals or run.facts.upstream_refused or was_cut or run.breach:
        return 3
    return ending.code or (2 if failure else 0)


def _tell(message: str) -> None:
    with suppress(OSError):  # Straight to the descriptor: a closed or full stderr must not stop the run.
        os.write(2, os.fsencode(f"spendgate: {message}\n"))
