"""The arithmetic of a worst case."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spendgate.budgets.records import Line, Rates

SEARCH_RESULT_TOKENS = 32_000  # A margin: no provider documents a ceiling on what one search adds.
ROUTER_PERCENT = 125  # A margin: a router bills the rate of the host that it picks, which can be above the list price.
DEFAULT_TOOL_USES = 10
MAX_TOOL_USES = 100


class Work(NamedTuple):
    """Tokens that one model may be billed for, some fixed and some for each token of the output limit."""

    input: int
    input_per_limit: int = 0
    output: int = 0
    output_per_limit: int = 0
    fee_nano: int = 0

    def times(self, factor: int) -> "Work":
        return Work._make(amount * factor for amount in self)


class Leg(NamedTuple):
    """That work at its dearest rates."""

    model: str
    rates: Rates
    work: Work

    def line(self, limit: int) -> Line:
        fixed_input, input_per_limit, fixed_output, output_per_limit, fee_nano = self.work
        input_tokens, output_tokens = fixed_input + limit * input_per_limit, fixed_output + limit * output_per_limit
        return Line(self.model, self.rates, input_tokens, 0, 0, output_tokens, fee_nano)


@dataclass(slots=True)
class ServerTool:
    """A tool that the provider runs, after which it calls the model again."""

    uses: int
    result_tokens: int
    fee_nano: int = 0


def allowed_uses(requested: int | None) -> int:
    return DEFAULT_TOOL_USES if requested is None else min(requested, MAX_TOOL_USES)


def tool_loop(input_tokens: int, tools: Sequence[ServerTool], least_passes: int = 1) -> Work:
    """Every pass may write up to the limit, and reads the prompt, the results so far and all earlier passes."""
    if not tools:
        return Work(input_tokens, 0, 0, 1)
    uses = sum(tool.uses for tool in tools)
    passes = max(uses + 1, least_passes)
    results_read = uses * (uses + 1) // 2 + (passes - 1 - uses) * uses
    return Work(
        input=passes * input_tokens + results_read * max(tool.result_tokens for tool in tools),
        input_per_limit=passes * (passes - 1) // 2,
        output_per_limit=passes,
        fee_nano=sum(tool.uses * tool.fee_nano for tool in tools),
    )
