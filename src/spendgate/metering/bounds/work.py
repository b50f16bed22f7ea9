"""The parts of a worst case: the margins, and the work that tools and routers can add."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

from msgspec import Raw
from msgspec.structs import astuple

from spendgate.budgets.records import Rates
from spendgate.budgets.value import Value
from spendgate.metering.bodies import Json, as_object, decode
from spendgate.metering.bounds.media import LONG_CACHE, NO_CACHE
from spendgate.metering.pricing.tariffs import RateCard

# Margins, for what no provider documents a ceiling on. docs/costs.md gives the evidence for each.
SEARCH_RESULT_TOKENS = 32_000  # What one search adds.
REASONING_TOKENS = 32_000  # Where the output limit leaves reasoning out.
GEMINI_THINKING_FACTOR = 2  # Google does not promise that the output limit bounds thinking.
ROUTER_PERCENT = 125  # A router bills the rate of the host that it picks, which can be above the list price.
OPEN_WEIGHT_ROUTER_PERCENT = 400  # The list price of an open-weight model is that of its cheapest host.
SERVER_PASSES = 3  # How often the prompt is read again, for a tool whose uses cannot be limited.
COMPACTION_PROMPT_TOKENS = 2000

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


class PricedWork(Value, frozen=True):
    """One model's work, at the highest rates that it could be billed at."""

    model: str
    rates: Rates
    work: Work
    card: RateCard  # What `rates` were chosen from.


@dataclass(slots=True)
class ServerTool:
    """A tool that the provider runs, after which it calls the model again."""

    uses: int
    result_tokens: int
    fee_nano: int = 0


def allowed_uses(requested: int | None) -> int:
    return DEFAULT_TOOL_USES if requested is None else min(requested, MAX_TOOL_USES)


def tool_loop(input_tokens: int, tools: Sequence[ServerTool], least_passes: int = 1) -> Work:
    """Every pass may write up to the limit, and reads the prompt, the results so far and all earlier passes.

    A model that has no uses left may still try one more, and is called again with the error.
    """
    if not tools:
        return Work(input_tokens, 0, 0, 1)
    uses = sum(tool.uses for tool in tools)
    passes = max(uses + 2, least_passes)
    results_read = uses * (uses + 1) // 2 + (passes - 1 - uses) * uses
    return Work(
        input=passes * input_tokens + results_read * max(tool.result_tokens for tool in tools),
        input_per_limit=passes * (passes - 1) // 2,
        output_per_limit=passes,
        fee_nano=sum(tool.uses * tool.fee_nano for tool in tools),
    )


@lru_cache(maxsize=512)
def dearest_rates(card: RateCard, cache: int, has_audio: bool, has_images: bool, may_speak: bool) -> Rates:
    input_rate = max(
        card.input,
        card.cache_read,
        card.cache_write if cache != NO_CACHE else 0,
        card.long_write if cache == LONG_CACHE else 0,
        card.audio_input if has_audio else 0,
        card.image_input if has_images else 0,
    )
    output_rate = max(card.output, card.image_output, card.audio_output if may_speak else 0)
    return Rates(input_rate, card.cache_write, card.cache_read, output_rate)


def with_max_price(routing: Raw | None, worst: Sequence[PricedWork]) -> Json:
    """OpenRouter's `provider` setting, with no host allowed to charge more than is held."""
    given = as_object(decode(routing)) if routing else {}
    prices = dict(as_object(given.get("max_price")))
    for name, held_nano in (
        ("prompt", max(part.card.input for part in worst)),
        ("completion", max(part.card.output for part in worst)),
    ):
        held, own = Decimal(held_nano).scaleb(-9).normalize(), prices.get(name)
        own = bytes(own).decode() if isinstance(own, Raw) else str(own)
        if not (re.fullmatch(r"\d{1,9}(\.\d{1,30})?", own) and Decimal(own) <= held):
            prices[name] = Raw(f"{held:f}".encode())
    return given | {"max_price": prices}


def lowered_budget(budget: int, limit: int, least: int) -> int:
    """A thinking budget below `limit`. It moves in powers of two, because each change empties the prompt cache."""
    return budget if budget < limit else min(budget, max(least, 1 << max(0, (limit - 1).bit_length() - 1)))
