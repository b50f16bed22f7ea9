"""`scripted`: replies written in the spec, for working offline. It knows each call's tokens exactly."""

import re
import threading
from itertools import count
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from spendgate.budgets.amounts import nano_up
from spendgate.budgets.records import REJECTED, Outcome, Rates
from spendgate.budgets.value import replace
from spendgate.errors import ProviderError
from spendgate.gate.gate import GATE
from spendgate.gate.prices import meter_for
from spendgate.harness.models.base import Answered, Caller, OnHold
from spendgate.harness.models.plugin import TokenQuote
from spendgate.harness.spec.schema import Count, Strict, Usd
from spendgate.harness.values import Message, ModelRequest, ModelResponse, ToolCall, Usage, as_data, as_json
from spendgate.metering.meter import Meter
from spendgate.metering.pricing.book import PriceBook

CHARACTERS_PER_TOKEN = 4


class _ToolCallSpec(Strict):
    name: str
    arguments: dict[str, Any] = Field(default={})
    id: str | None = None


class _UsageSpec(Strict):
    input_tokens: Count = 0
    output_tokens: Count = 0


class _ReplySpec(Strict):
    text: str | None = None
    output: Any = None
    tool_calls: list[_ToolCallSpec] = Field(default=[])
    usage: _UsageSpec | None = None
    cost_usd: Usd | None = None
    model: str | None = None
    chunks: list[str] = Field(default=[])
    finish_reason: str | None = None
    fail: str | bool = False


def _as_reply(value: object) -> object:
    if isinstance(value, int | float | list):
        raise ValueError("a reply is text or a mapping; put it in quotes, or under `output`")
    return {"text": value} if isinstance(value, str) else value


def _as_pattern(value: object) -> object:
    try:
        return re.compile(value) if isinstance(value, str) else value
    except (re.error, OverflowError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


_ReplyOrText = Annotated[_ReplySpec, BeforeValidator(_as_reply)]


class _ReplyRule(Strict):
    contains: str | None = None
    matches: Annotated[re.Pattern[str] | None, BeforeValidator(_as_pattern)] = None
    role: str | None = None
    times: int | None = Field(None, gt=0)
    reply: _ReplyOrText

    def fits(self, message: Message) -> bool:
        return (
            self.role in (None, message.role)
            and (self.contains is None or self.contains.casefold() in message.content.casefold())
            and (self.matches is None or bool(self.matches.search(message.content)))
        )


class ScriptedSettings(Strict):
    replies: list[_ReplyOrText] = Field(default=[])
    rules: list[_ReplyRule] = Field(default=[])
    repeat_last: bool = True
    model: str | None = None  # It arrives in the request, like `models.default`.

    @model_validator(mode="after")
    def _has_a_script(self) -> Self:
        if not self.replies and not self.rules:
            raise ValueError("the scripted provider needs `replies` or `rules`")
        return self


def _tokens(characters: int) -> int:
    return -(-characters // CHARACTERS_PER_TOKEN)


class Scripted:
    def __init__(self, settings: ScriptedSettings, meter: Meter) -> None:
        self._settings = settings
        self._meter = meter
        self._uses = [0] * (len(settings.rules) + 1)  # Of each rule, and last of the list of replies.
        self._lock = threading.Lock()
        self._call_numbers = count(1)
        self._replies = [*settings.replies, *(rule.reply for rule in settings.rules)]
        self._texts = {id(reply): _text(reply) for reply in self._replies}

    def is_priced(self, model: str | None) -> bool:
        prices = self._meter.prices
        return all(reply.fail or reply.cost_usd is not None or _rates(prices, reply, model) for reply in self._replies)

    async def complete(self, request: ModelRequest, caller: Caller, on_hold: OnHold) -> Answered:
        source, reply = self._take(request.messages[-1] if request.messages else Message("user"))
        text = self._texts.get(id(reply), "")
        if reply.usage:
            usage = Usage(reply.usage.input_tokens, reply.usage.output_tokens)
        else:
            usage = Usage(_tokens(sum(len(message.content) for message in request.messages)), _tokens(len(text)))
        quote = self._quote(request, reply, usage, meter_for(caller.budget, self._meter).prices)
        quote = quote._replace(model=request.model or "scripted", answering_model=reply.model)
        try:
            hold = await GATE.reserve(caller.budget, quote, alone=True)
        except BaseException:
            with self._lock:
                self._uses[source] -= 1  # A call that was never made does not move the script on.
            raise
        try:
            on_hold(hold, quote.demand)
        finally:
            cut = hold.limit < usage.output_tokens
            entry = hold.settle(REJECTED if reply.fail else Outcome("settled", hold.worst.lines, cut))
        if reply.fail:
            raise ProviderError("the script failed this call" if reply.fail is True else reply.fail)
        if cut:
            text = text[: hold.limit * CHARACTERS_PER_TOKEN]
            return Answered(ModelResponse(reply.model or quote.model, text, finish_reason="length"), entry)
        calls = tuple(map(self._tool_call, reply.tool_calls))
        output = None if reply.output is None else as_data(reply.output)  # A copy, which the caller may change.
        cost_usd = None if reply.cost_usd is None else float(reply.cost_usd)
        finish_reason = reply.finish_reason or ("tool_calls" if calls else "stop")
        return Answered(
            ModelResponse(reply.model or quote.model, text, calls, output, usage, cost_usd, finish_reason), entry
        )

    def _tool_call(self, call: _ToolCallSpec) -> ToolCall:
        return ToolCall(call.id or f"call_{next(self._call_numbers)}", call.name, as_data(call.arguments))

    def _take(self, last: Message) -> tuple[int, _ReplySpec]:
        settings, uses = self._settings, self._uses
        with self._lock:
            for index, rule in enumerate(settings.rules):
                if (rule.times is None or uses[index] < rule.times) and rule.fits(last):
                    uses[index] += 1
                    return index, rule.reply
            uses[-1] += 1
            if uses[-1] <= len(settings.replies) or (settings.repeat_last and settings.replies):
                return -1, settings.replies[min(uses[-1], len(settings.replies)) - 1]
        return -1, _ReplySpec(fail="the script has no reply for this call; add one to models.replies")

    def _quote(self, request: ModelRequest, reply: _ReplySpec, usage: Usage, prices: PriceBook) -> TokenQuote:
        model = reply.model or request.model or "scripted"
        output_tokens = min(usage.output_tokens, request.max_tokens or usage.output_tokens)
        if reply.cost_usd is None and not reply.fail:
            return TokenQuote.of(model, _rates(prices, reply, request.model), usage.input_tokens, output_tokens)
        fee_nano = nano_up(reply.cost_usd) if reply.cost_usd else 0
        quote = TokenQuote.of(model, Rates(), usage.input_tokens, output_tokens)
        return quote._replace(demand=replace(quote.demand, fixed_nano=fee_nano), fee_nano=fee_nano)


def _rates(prices: PriceBook, reply: _ReplySpec, model: str | None) -> Rates | None:
    return prices.rates(reply.model or model or "scripted") or (prices.rates(model) if model else None)


def _text(reply: _ReplySpec) -> str:
    if reply.text is not None:
        return reply.text
    return "".join(reply.chunks) if reply.output is None else as_json(reply.output)
