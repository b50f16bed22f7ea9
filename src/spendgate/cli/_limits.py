"""The flags that set limits."""

import argparse

from spendgate.budgets.amounts import Limits, parse_count, parse_usd
from spendgate.budgets.durations import parse_duration


def add_limit_flags(parser: argparse.ArgumentParser, *, deadline: bool = False) -> None:
    parser.add_argument("--max-usd", metavar="USD", help="total cost in US dollars")
    parser.add_argument("--max-tokens", metavar="N", help="input plus output tokens")
    parser.add_argument("--max-model-calls", metavar="N", help="calls to a model, retries included")
    parser.add_argument("--max-tool-calls", metavar="N", help="tool calls that reach the agent")
    if deadline:
        parser.add_argument("--deadline", metavar="TIME", help="wall-clock time, such as 90s, 30m or 1h30m")
    parser.set_defaults(deadline=None)


def limits_from(args: argparse.Namespace) -> Limits:
    return Limits(
        None if args.max_usd is None else parse_usd(args.max_usd, "--max-usd"),
        None if args.max_tokens is None else parse_count(args.max_tokens, "--max-tokens"),
        None if args.max_model_calls is None else parse_count(args.max_model_calls, "--max-model-calls"),
        None if args.max_tool_calls is None else parse_count(args.max_tool_calls, "--max-tool-calls"),
        None if args.deadline is None else parse_duration(args.deadline),
    )
