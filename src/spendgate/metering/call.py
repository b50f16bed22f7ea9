"""What the calls of every API share once they are held: the body to send, and the charge for the reply."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from spendgate.budgets.records import ASSUMED, REJECTED, Line, Outcome
from spendgate.budgets.value import replace
from spendgate.metering.bodies import MAX_NAME_LENGTH, Json, encode
from spendgate.metering.bounds.work import with_max_price
from spendgate.metering.failures import failed_call
from spendgate.metering.habits import Amendment, amendment
from spendgate.metering.interface import ReplyReader
from spendgate.metering.pricing.book import MAX_OUTPUT_TOKENS
from spendgate.metering.pricing.tariffs import Tariff, TokenUsage, at_reported_cost
from spendgate.metering.quote import MeteredQuote
from spendgate.metering.refusals import stream_error
from spendgate.metering.replies import WRITTEN, ErrorReader, ReplyParser, WholeReader, reported_nano, with_request_id
from spendgate.metering.streams.framing import Framing, ServerSentEvents
from spendgate.metering.streams.readers import MislabelledReader, StreamReader

MAX_AMENDMENTS = 4


class MeteredCall(MeteredQuote):
    """A `ModelCall`."""

    UNCERTAIN_STATUSES: ClassVar[tuple[int, ...]] = (408, 499)  # Those under 500 that may follow billed work.

    _ceiling = MAX_OUTPUT_TOKENS  # Lowered when the host rejects the limit that we added.
    _amendments: tuple[Amendment, ...] = ()
    _last_edits: Json = {}  # noqa: RUF012 - It is replaced, never changed.
    _last_limit: int | None = None

    @abstractmethod
    def _edits(self, limit: int | None) -> Json:
        """The fields to replace."""

    @abstractmethod
    def _parser(self) -> ReplyParser: ...

    def _framing(self) -> Framing | None:
        """How the reply that was asked for is cut into events."""
        return ServerSentEvents() if self.streamed else None

    # Sending

    def body(self, limit: int | None) -> bytes:
        self._tariff = self._tariff_of(self.model)  # It may have waited.
        if self._request.uneditable:
            return self._request.body
        limit = min(limit, self._ceiling) if limit is not None and self._takes_limit else None
        edits = self._edits(limit)
        if limit is not None and self._request.quirks.takes_max_price:
            edits["provider"] = with_max_price(self._fields.get("provider"), self._worst)
        self._last_edits, self._last_limit = edits, limit
        return encode(self._spelt(self._fields | edits))

    def amend(self, status: int, body: bytes) -> bool:
        is_free = status in (400, 413, 422) and self._failure(status, body) == REJECTED
        if not is_free or len(self._amendments) == MAX_AMENDMENTS:
            return False
        added = frozenset(self._last_edits).difference(self._fields)
        change = amendment(body, added, self._last_limit if self._own_limit is None else None)
        if change is None or (change.limit is not None and change.limit < self._minimum):
            return False
        if "takes_limit" in change.quirks:
            if self._tools or self._last_limit != self._state.prices.max_output(self.model):
                return False  # Its own worst case is more than is held.
            self._takes_limit = False
        self._amendments += (change,)
        self._ceiling = change.limit or self._ceiling
        self._request = replace(self._request, quirks=replace(self._request.quirks, **change.quirks))
        return True

    def _spelt(self, fields: Json) -> Json:
        """The fields under the names that the request gave them."""
        return fields

    # Settling

    def reader(self, status: int, headers: Mapping[str, str], limit: int | None) -> ReplyReader:
        if not 200 <= status < 300:
            return ErrorReader(lambda body: with_request_id(self._failure(status, body), headers))
        for change in self._amendments:  # Only now, as an error can quote whatever a client put in its request.
            self._state.habits.learn(self._request, self.model, **change.quirks)
        parser, framing = self._parser(), self._framing()
        settle = partial(self._settle, parser, headers, limit)
        wrong_type = "json" if isinstance(framing, ServerSentEvents) else "event-stream"
        is_mislabelled = wrong_type in headers.get("content-type", "").lower()
        if (is_mislabelled or not framing) and (cost := headers.get("x-litellm-response-cost")):
            parser.reported_nano = reported_nano(cost)  # It is not known when a stream starts.
        if not (framing or is_mislabelled):
            return WholeReader(parser, settle)
        error_event = partial(stream_error, self._request.api, self._request.path)
        held = () if limit is None else self.worst_case(limit)
        if framing and not is_mislabelled:
            return StreamReader(parser, settle, framing, error_event, held)
        events = StreamReader(parser, settle, ServerSentEvents(), error_event, held)
        return MislabelledReader(WholeReader(parser, settle), events, error_event)

    def _failure(self, status: int, body: bytes) -> Outcome:
        return failed_call(status, body, self.UNCERTAIN_STATUSES, self._request.quirks.billed_errors)

    def _settle(self, parser: ReplyParser, headers: Mapping[str, str], limit: int | None) -> Outcome:
        # Ahead of the usage, so that a reply which has none still raises the holds of later calls.
        model, tariff = self._answering(headers.get("x-ms-served-model") or parser.answering_model())
        if parser.rejected:
            outcome = REJECTED
        elif parser.complete and (lines := self._charge(parser, model, tariff, limit)):
            outcome = Outcome("settled", tuple(lines), parser.hit_limit)
        else:
            outcome = ASSUMED
        return with_request_id(outcome, headers, parser.reply_id)

    def _charge(self, parser: ReplyParser, model: str, tariff: Tariff, limit: int | None) -> list[Line]:
        """Empty if the reply does not show what the call cost."""
        lines: list[Line] = []
        try:
            usages = parser.usages()
            output_tokens = 0
            for usage in usages:
                own = self._tariff_of(usage.model) if usage.model else tariff
                if own.unpriced and not self._unpriced:
                    raise ValueError("a model without a price took part")
                variant = self._variant if usage.variant is None else usage.variant
                lines += usage.lines(usage.model or model, own, variant)
                output_tokens += usage.output
            if self._generates and not output_tokens and any(map(WRITTEN.search, parser.sample)):
                raise ValueError("the model wrote something, and the usage says that it did not")
            self._learn(usages, output_tokens, parser.reply_id, limit)
        except ValueError:
            if not parser.reported_nano:
                return []
        lines = lines or [Line(model)]
        if (cost_nano := parser.reported_nano) and model == self.model:
            self._learn_markup(lines, cost_nano)
        if self._features:  # A reported cost includes them, but the user's price is still the least that is charged.
            cost_nano = max(cost_nano, sum(line.nano_usd for line in lines) + self._features_nano())
        return at_reported_cost(lines, cost_nano) if cost_nano else lines

    def _answering(self, answered: str) -> tuple[str, Tariff]:
        """The model and tariff to charge. Later calls are held at that tariff if any of its rates is higher."""
        request, own = self._request, self._tariff
        if answered in ("", self.model) or own.is_users:
            return self.model, own
        answered = answered[:MAX_NAME_LENGTH]
        model, tariff = self._state.prices.answering(self.model, own, answered, request.base_url, request.quirks)
        if tariff is not own and tariff.is_dearer_than(own):
            self._state.habits.learn_served_as(request, self.model, model)
        return model, tariff

    def _learn_markup(self, lines: list[Line], reported_nano: int) -> None:
        """Hold later calls at higher rates, if a call of plain tokens cost more than they do at the held rates."""
        held = self._worst[0]
        if len(self._worst) > 1 or held.work.fee_nano or self._tools or self._request.quirks.takes_max_price:
            return
        output_tokens = sum(line.output_tokens for line in lines)
        input_tokens = sum(line.tokens for line in lines) - output_tokens
        at_held_rates = Line(self.model, held.rates, input_tokens, output_tokens=output_tokens).nano_usd
        if 0 < at_held_rates < reported_nano - 1:  # A reported cost is rounded up.
            percent = -(-self._hold_percent(self.model) * reported_nano // at_held_rates)
            self._state.habits.learn_markup(self._request, self.model, percent)

    def _learn(self, usages: list[TokenUsage], output_tokens: int, reply_id: str, limit: int | None) -> None:
        """Keep what the usage shows of this prompt and this host, for the bounds of later calls."""
        input_tokens = reasoning_tokens = 0
        for usage in usages:
            if usage.model:  # Another model counts in other tokens.
                return
            input_tokens += usage.input
            reasoning_tokens += usage.reasoning
        if self._generates and input_tokens:
            self._prompt.learn(input_tokens, output_tokens, reply_id if self._stores else "")
        if limit and output_tokens - reasoning_tokens <= limit * self.demand.outputs < output_tokens:
            self._state.habits.learn(self._request, self.model, reasoning_beyond_limit=True)
        excess_tokens, counted = input_tokens - self.demand.fixed_tokens, self._prompt.counted_tokens
        if excess_tokens > 0 and counted and input_tokens > counted:
            # Some proxies count with another model's tokenizer.
            self._state.history.stop_counting(self._request.base_url, self.model)
        elif excess_tokens > 0 and not (self._features or self._tools or self._found.media):
            self._state.habits.learn_hidden_prompt(self._request, self.model, excess_tokens)
