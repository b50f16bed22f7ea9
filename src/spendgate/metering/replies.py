"""Reading a reply: what it says that it used, and which tools it calls. `streams/` does so event by event."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, ClassVar

import msgspec

from spendgate.budgets.amounts import nano_up
from spendgate.budgets.records import ASSUMED, Outcome
from spendgate.budgets.value import replace
from spendgate.errors import SpendgateError
from spendgate.metering.bodies import Json, as_object, as_objects
from spendgate.metering.pricing.tariffs import TokenUsage

MAX_REPORTED_TOKENS = 10**10
MAX_REPORTED_USD = 10**6
MAX_REQUEST_ID_LENGTH = 200
HIDDEN = -1

WRITTEN = re.compile(rb'"(?:(?:content|text|thinking|arguments|delta)": ?"[^"]|tool_use"|functionCall")')

_COST_FIELDS = frozenset(("cost", "total_cost", "estimated_cost", "cost_in_usd_ticks"))
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")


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


def with_request_id(outcome: Outcome, headers: Mapping[str, str], reply_id: str = "") -> Outcome:
    """The provider's id for the request, or else the one for its reply."""
    for name in _REQUEST_ID_HEADERS:
        if name in headers:
            reply_id = headers[name]
            break
    return replace(outcome, request_id=reply_id[:MAX_REQUEST_ID_LENGTH]) if reply_id.isprintable() else outcome


class UnreadReader:
    """A reply whose outcome is known beforehand, relayed as it arrives."""

    streamed = True
    overrun = False
    refusal: SpendgateError | None = None
    pending_tool_calls = 0

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    def feed(self, chunk: bytes) -> bytes:
        return chunk

    def finish(self) -> bytes:
        return b""

    def release(self, refusal: SpendgateError | None) -> bytes:
        return b""


class ErrorReader(UnreadReader):
    """A reply that is not a success. It is relayed in one piece."""

    streamed = False

    def __init__(self, settle: Callable[[bytes], Outcome]) -> None:
        super().__init__(ASSUMED)
        self._settle = settle
        self._body = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        self._body += chunk
        return b""

    def finish(self) -> bytes:
        body = bytes(self._body)
        self.outcome = self._settle(body)
        return body


class WholeReader:
    """A reply that is relayed in one piece."""

    streamed = False

    def __init__(self, parser: ReplyParser, settle: Callable[[], Outcome]) -> None:
        self.overrun = False
        self.refusal: SpendgateError | None = None
        self.outcome = ASSUMED
        self.pending_tool_calls = 0
        self._parser, self._settle = parser, settle
        self._chunks: list[bytes] = []
        self._body = b""

    def feed(self, chunk: bytes) -> bytes:
        self._chunks.append(chunk)
        return b""

    def finish(self) -> bytes:
        self._body, self._chunks = b"".join(self._chunks), []
        self._parser.sample = (self._body,)
        try:
            self.pending_tool_calls = sum(map(self._parser.whole, as_objects(self._parser.parse(self._body))))
        except (ValueError, RecursionError):
            self._parser.complete = False
        self.outcome = self._settle()
        return b"" if self.pending_tool_calls else self._body

    def release(self, refusal: SpendgateError | None) -> bytes:
        self.pending_tool_calls, self.refusal = 0, refusal
        return b"" if refusal else self._body
