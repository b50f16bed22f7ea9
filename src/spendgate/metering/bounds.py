"""The arithmetic of a worst case."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import astuple

from spendgate.budgets.records import Line, Rates
from spendgate.budgets.value import Value

SEARCH_RESULT_TOKENS = 32_000  # A margin: no provider documents a ceiling on what one search adds.
ROUTER_PERCENT = 125  # A margin: a router bills the rate of the host that it picks, which can be above the list price.
DEFAULT_TOOL_USES = 10
MAX_TOOL_USES = 100


class Work(Value, frozen=True):
    """Tokens that one model may be billed for, some fixed and some for each token of the output limit."""

    input: int
    input_per_limit: int = 0
    output: int = 0
    output_per_limit: int = 0
    fee_nano: int = 0

    def times(self, factor: int) -> "Work":
        return Work(*(amount * factor for amount in astuple(self)))


class Leg(Value, frozen=True):
    """That work at its dearest rates."""

    model: str
    rates: Rates
    work: Work

    def line(self, limit: int) -> Line:
        work = self.work
        read, written = work.input + limit * work.input_per_limit, work.output + limit * work.output_per_limit
        return Line(self.model, self.rates, read, 0, 0, written, work.fee_nano)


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
