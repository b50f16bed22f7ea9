"""What a reply says that it used, and what that costs."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from operator import attrgetter
from typing import Any, ClassVar

import msgspec

from spendgate.budgets.amounts import nano_up
from spendgate.budgets.records import Line, Rates
from spendgate.budgets.value import Value
from spendgate.metering.bodies import Json, as_object
from spendgate.metering.pricing.tariffs import Tariff

MAX_REPORTED_TOKENS = 10**10
MAX_REPORTED_USD = 10**6
HIDDEN = -1

WRITTEN = re.compile(rb'"(?:(?:content|text|thinking|arguments|delta)": ?"[^"]|tool_use"|functionCall")')

_COST_FIELDS = frozenset(("cost", "total_cost", "estimated_cost", "cost_in_usd_ticks"))

# Tokens with a rate of their own: a card's last six fields, and the column of `Rates` that each is a part of.
_counts_apart = attrgetter("long_written", "audio_input", "audio_read", "audio_output", "image_input", "image_output")
_COLUMNS_APART = (1, 0, 2, 3, 0, 3)


class TokenUsage(Value, frozen=True):
    """What one model reported, in one shape for every provider."""

    input: int  # All of it: the cached, written, audio and image tokens are parts of this.
    output: int  # All of it, reasoning included.
    read: int = 0
    written: int = 0
    long_written: int = 0  # Part of `written`.
    audio_input: int = 0  # Not cached.
    audio_read: int = 0  # Part of `read`.
    audio_output: int = 0
    image_input: int = 0  # Not cached.
    image_output: int = 0
    reasoning: int = 0  # Part of `output`, where the reply says.
    searches: int = 0
    search_nano: int = 0  # The fee for each, where it is above the one in the model's tariff.
    file_searches: int = 0
    model: str = ""  # An advisor or a fallback. Empty for the request's own model, or whichever answered for it.
    variant: str | None = None  # None where the reply does not say.
    percent: int = 100
    prompt: int | None = None  # The largest single prompt, where `input` sums several.

    def lines(self, model: str, tariff: Tariff, variant: str) -> list[Line]:
        """Raises `ValueError` if the parts are more than their totals."""
        card = tariff.card(variant, self.prompt or self.input, self.percent)
        rates = card.rates
        fee_nano = tariff.request_nano + self.file_searches * tariff.file_search_nano
        if self.searches:
            fee_nano += self.searches * max(self.search_nano, tariff.search_nano)
        counts = [self.input - self.read - self.written, self.written, self.read, self.output]
        lines = []
        apart = _counts_apart(self)
        for tokens, column, rate in zip(apart, _COLUMNS_APART, card[4:], strict=True) if any(apart) else ():
            if tokens and rate != rates[column]:
                counts[column] -= tokens
                own_rates = Rates._make(rate if at == column else rates[at] for at in range(4))
                lines.append(Line(model, own_rates, *(tokens * (at == column) for at in range(4))))
        if min(counts) < 0:
            raise ValueError("the usage contradicts itself")
        return [Line(model, rates, counts[0], counts[1], counts[2], counts[3], fee_nano), *lines]


def markers(*patterns: bytes) -> tuple[re.Pattern[bytes], ...]:
    """Kept apart because a pattern that starts with fixed bytes is found several times faster than a choice."""
    return tuple(map(re.compile, patterns))


def text_after(lead: bytes) -> re.Pattern[bytes]:
    """Finds the string that follows `lead`, once in a line: some servers repeat it under other names."""
    return re.compile(lead + rb'": ?"((?:[^"\\\n]++|\\.)++)".*')


class ReplyParser(ABC):
    """What one dialect has learnt from a reply so far."""

    MARKERS: tuple[re.Pattern[bytes], ...] = ()  # An event that matches none is relayed unparsed.
    TEXT: ClassVar[re.Pattern[bytes]]  # What the model writes, in a stream.

    complete = False  # The usage is final.
    rejected = False  # The provider turned the call down after its 200.
    hit_limit = False
    reply_id = ""
    model = ""  # The one that the reply names.
    reported_nano = 0  # The cost that the upstream reports. 0 where there is none.
    sample: Sequence[bytes] = ()  # The end of the reply, to tell whether the model wrote anything.

    def parse(self, payload: bytes) -> Any:
        try:
            return msgspec.json.decode(payload)
        except ValueError:
            # As lenient as clients are: NaN, half an emoji, a byte order mark.
            return json.loads(payload.decode("utf-8-sig", errors="replace"))

    def note_cost(self, usage: Json) -> None:
        """Keep the highest cost that the upstream has reported, in any of its spellings."""
        if _COST_FIELDS.isdisjoint(usage):
            return
        cost = usage.get("cost")
        if type(cost) is dict:
            cost = cost.get("total_cost") or cost.get("usd")
        nano_usd = reported_nano(cost or usage.get("total_cost") or usage.get("estimated_cost"))
        if usage.get("is_byok"):  # With the user's own key, OpenRouter's `cost` is only its fee.
            upstream_nano = reported_nano(as_object(usage.get("cost_details")).get("upstream_inference_cost"))
            nano_usd = nano_usd + upstream_nano if upstream_nano else 0
        ticks = usage.get("cost_in_usd_ticks")
        if type(ticks) is int and 0 < ticks <= MAX_REPORTED_USD * 10**10:
            nano_usd = max(nano_usd, -(-ticks // 10))
        self.reported_nano = max(self.reported_nano, nano_usd)

    @abstractmethod
    def whole(self, reply: Json) -> int:
        """Read an unstreamed reply, and return its number of tool calls."""

    def event(self, event: Json) -> int:
        """Read one event, and return how many tool calls it starts, or `HIDDEN` to keep it from the client."""
        return self.whole(event)

    def done(self) -> None:  # noqa: B027 - Only Chat has this event.
        """The stream said `[DONE]`."""

    def answering_model(self) -> str:
        """The model that answered in place of the request's own. A listed fallback is not one: it is held apart."""
        return self.model

    def running_output(self) -> int:
        """The output tokens reported so far, where a stream reports them as it goes."""
        return 0

    @abstractmethod
    def usages(self) -> list[TokenUsage]:
        """Raises `ValueError` if the usage is missing or makes no sense."""


def highest(earlier: Json, later: Json) -> Json:
    """Two reports of one attempt's usage, as one. The later never lowers a counter, nor empties a field."""
    if not earlier:
        return later
    merged = dict(earlier)
    for name, value in later.items():
        before: Any = merged.get(name)
        if value is None or value == before or value == []:
            continue
        if type(value) is dict and type(before) is dict:
            merged[name] = highest(before, value)
        elif type(value) not in (int, float) or type(before) not in (int, float) or value > before:
            merged[name] = value
    return merged


def tokens(usage: Json, name: str, required: bool = False) -> int:
    value = usage.get(name)
    if value is None and not required:
        return 0
    if type(value) is int and 0 <= value <= MAX_REPORTED_TOKENS:
        return value
    if type(value) is float and value.is_integer() and 0 <= value <= MAX_REPORTED_TOKENS:
        return int(value)
    raise ValueError(f"{name} is not a count")


def reported_nano(cost: object) -> int:
    """0 where there is none. A reported 0 is not believed, as proxies say that of any model they cannot price."""
    if not isinstance(cost, int | float | str):
        return 0
    try:
        usd = Decimal(f"{float(str(cost)):.12f}")  # Sheds the noise of the upstream's binary arithmetic.
        return nano_up(usd) if 0 < usd <= MAX_REPORTED_USD else 0
    except (ValueError, InvalidOperation):
        return 0
