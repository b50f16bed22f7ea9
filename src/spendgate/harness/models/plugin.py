"""Providers that are Python code, so that the harness makes their quote and prices their usage."""

from collections.abc import Callable
from typing import NamedTuple

from spendgate.budgets.admission import Demand
from spendgate.budgets.amounts import nano_up, parse_usd
from spendgate.budgets.records import ASSUMED, Line, Outcome, Rates
from spendgate.budgets.value import replace
from spendgate.clients.current import CURRENT, HELD_BY_CALLER
from spendgate.errors import InternalError
from spendgate.gate.gate import GATE
from spendgate.gate.prices import meter_for
from spendgate.harness.models.base import Answered, Caller, OnHold, no_price
from spendgate.harness.threads import call_app
from spendgate.harness.values import ModelRequest, ModelResponse, as_data, as_json
from spendgate.metering.bounds.prompt import FRAMING_TOKENS
from spendgate.metering.meter import Meter
from spendgate.metering.models import UNLISTED_OUTPUT_TOKENS
from spendgate.metering.openai.chat import TOOL_PROMPT_TOKENS
from spendgate.metering.pricing.tariffs import STANDARD, Tariff, at_reported_cost


class TokenQuote(NamedTuple):
    model: str
    rates: Rates
    demand: Demand
    fee_nano: int = 0
    label: str = ""
    answering_model: str | None = None  # Where it is known to differ from the one asked for.

    @classmethod
    def of(cls, model: str, rates: Rates | None, input_tokens: int, output_tokens: int) -> "TokenQuote":
        known = rates or Rates()
        fixed_nano = -(-input_tokens * known.input // 1_000_000)
        unpriced = None if rates else no_price(model)
        return cls(model, known, Demand(fixed_nano, input_tokens, known.output, output_tokens, unpriced=unpriced))

    def worst_case(self, limit: int) -> tuple[Line, ...]:
        model = self.answering_model or self.model
        return (Line(model, self.rates, self.demand.fixed_tokens, 0, 0, limit, self.fee_nano),)


def reported_nano(cost_usd: float) -> int:
    return nano_up(parse_usd(f"{cost_usd:.12f}", "a response's cost_usd"))  # Less the noise of binary arithmetic.


class PluginBackend:
    """A plugin's provider, or a client behind an adapter. It is trusted to keep to `request.max_tokens`."""

    def __init__(self, meter: Meter, generate: Callable[..., object]) -> None:
        self._meter = meter
        self._generate = generate

    def is_priced(self, model: str | None) -> bool:
        return self._meter.prices.rates(model or "") is not None

    async def complete(self, request: ModelRequest, caller: Caller, on_hold: OnHold) -> Answered:
        model = request.model or "unnamed"
        prices = meter_for(caller.budget, self._meter).prices
        tariff, input_tokens = prices.tariff(model), _input_bound(request)
        rates = None if tariff.unpriced else tariff.dearest(STANDARD, input_tokens).rates
        requested = request.max_tokens or prices.max_output(model) or UNLISTED_OUTPUT_TOKENS
        quote = TokenQuote.of(model, rates, input_tokens, requested)
        hold = await GATE.reserve(caller.budget, quote, alone=True)
        outer = HELD_BY_CALLER.set(CURRENT.get())
        try:
            on_hold(hold, quote.demand)
            limited = request.replace(max_tokens=hold.enforced_limit or request.max_tokens)
            response = await call_app(self._generate, limited, caller.envelope)
            if not isinstance(response, ModelResponse):
                raise InternalError(f"a provider must return a ModelResponse, not {type(response).__name__}")
            return Answered(response, hold.settle(self._outcome(model, tariff, response, hold.limit)))
        finally:
            hold.settle(ASSUMED)
            HELD_BY_CALLER.reset(outer)

    def _outcome(self, model: str, tariff: Tariff, response: ModelResponse, limit: int) -> Outcome:
        usage, hit_limit = response.usage, response.finish_reason in ("length", "max_tokens")
        if usage is None or min(usage.input_tokens, usage.output_tokens) < 0:
            return replace(ASSUMED, hit_limit=hit_limit)
        rates = tariff.card(STANDARD, usage.input_tokens).rates
        lines = [Line(model, rates, usage.input_tokens, 0, 0, usage.output_tokens)]
        if response.cost_usd:  # Zero is what many report for a model that they cannot price.
            lines = at_reported_cost(lines, reported_nano(response.cost_usd))
        return Outcome("settled", tuple(lines), hit_limit or usage.output_tokens >= limit)


def _input_bound(request: ModelRequest) -> int:
    """No token is shorter than a byte, and a message's framing is shorter than its JSON."""
    sent = as_json(as_data([request.messages, request.tools, request.output_schema]))
    hidden = TOOL_PROMPT_TOKENS if request.tools or request.output_schema else 0
    return len(sent.encode(errors="replace")) + FRAMING_TOKENS + hidden
