"""`spendgate serve`: the gateway as a service."""

import os
import signal
import socket
from contextlib import suppress
from functools import partial

from spendgate.agent.hide_keys import hide_from_children
from spendgate.budgets.durations import parse_duration
from spendgate.budgets.store.url import lasting_store_url
from spendgate.cli._parser import Parser
from spendgate.cli._prices import add_price_flags, meter_from
from spendgate.errors import UsageError
from spendgate.gateway.loop import run_loop
from spendgate.gateway.service.app import Service
from spendgate.gateway.service.cloud_accounts import CLOUD_VARIABLES
from spendgate.gateway.service.setup import served_names, served_upstreams, with_env_file
from spendgate.gateway.service.uploads import DEFAULT_TOTAL_MB, LEAST_TOTAL_MB, BodyRoom
from spendgate.providers.served import PriceFlags

DEFAULT_PORT = 8787


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    grace_s, meter = parse_duration(args.grace).total_seconds(), meter_from(args, shared=True)
    if args.bodies_mb < LEAST_TOTAL_MB:
        raise UsageError(
            f"--bodies-mb must be at least {LEAST_TOTAL_MB}, so that a token has room for the largest body"
        )
    read = partial(served_upstreams, dict(os.environ), args.env_file, args.cloud)
    upstreams, flags = read(), PriceFlags(args.price, args.max_output, args.allow, args.service_tier)
    store = lasting_store_url(args.store or with_env_file({}, args.env_file).get("SPENDGATE_STORE"))
    hide_from_children(["SPENDGATE_STORE", *upstreams.held_keys])

    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the service can reload.

    async def serve(listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        greeting = (
            f"serving {', '.join(served_names(upstreams))} at http://{f'[{host}]' if ':' in host else host}:{port}"
        )
        await Service(store, upstreams, read, meter, flags, BodyRoom(args.bodies_mb), _tell).run(
            listener, grace_s, greeting
        )

    with _listen(args.host, args.port) as listener:
        run_loop(serve(listener))
    return 0


def _parser() -> Parser:
    parser = Parser(
        "spendgate serve",
        "Run the gateway as a service. It holds the providers' keys, read from the same variables as `run`;\n"
        "agents use a token from `spendgate token create` as their API key.\n"
        "It also answers /health, /metrics, /balance and /report, and writes one JSON line a call to stdout.\n"
        "SIGHUP reloads --env-file, config.toml and the price table.",
        "OPENAI_API_KEY=... spendgate serve --port 8787\n"
        "OPENAI_BASE_URL=http://127.0.0.1:8787/v1 OPENAI_API_KEY=$(spendgate token create team) python my_agent.py",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="0 takes any free one (default: %(default)s)")
    parser.add_argument("--store", metavar="URL", help="where budgets and tokens are kept")
    parser.add_argument("--env-file", metavar="FILE", help="keys as NAME=VALUE lines, which win over the environment")
    parser.add_argument(
        "--cloud",
        action="append",
        default=[],
        type=str.lower,
        choices=CLOUD_VARIABLES,
        metavar="NAME",
        help=f"serve one of {', '.join(CLOUD_VARIABLES)} on this machine's login; may be repeated",
    )
    parser.add_argument(
        "--grace", default="30s", metavar="TIME", help="how long calls may take to settle at shutdown (default: 30s)"
    )
    parser.add_argument(
        "--bodies-mb",
        type=int,
        default=DEFAULT_TOTAL_MB,
        metavar="MB",
        help="the total for request bodies in memory, of which one token may use half (default: %(default)s)",
    )
    add_price_flags(parser)
    return parser


def _listen(host: str, port: int) -> socket.socket:
    if not host or not 0 <= port <= 65535:  # An empty host, as from an unset variable, would mean every address.
        raise UsageError("give an address for --host, such as 127.0.0.1, and a number from 0 to 65535 for --port")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", "not an address").partition(" (while")[0]
        raise UsageError(f"cannot listen on {host!r} port {port} ({cause}); choose another --host or --port") from None


def _tell(message: str) -> None:
    with suppress(OSError):  # A closed or full stderr must not stop the service.
        os.write(2, os.fsencode(f"spendgate: {message}\n"))
