"""What the requests of every API share: the worst case, and the ways to tighten it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec import Raw

from spendgate.budgets.admission import Demand
from spendgate.budgets.records import Line
from spendgate.budgets.value import replace
from spendgate.errors import BadRequest
from spendgate.metering import bodies
from spendgate.metering.bodies import Json, as_object, encode
from spendgate.metering.bounds.media import PromptFindings
from spendgate.metering.bounds.outlines import PromptFields
from spendgate.metering.bounds.prompt import FRAMING_TOKENS, PromptBound, PromptHistory
from spendgate.metering.bounds.work import (
    COMPACTION_PROMPT_TOKENS,
    OPEN_WEIGHT_ROUTER_PERCENT,
    REASONING_TOKENS,
    ROUTER_PERCENT,
    SEARCH_RESULT_TOKENS,
    SERVER_PASSES,
    PricedWork,
    ServerTool,
    Work,
    dearest_rates,
)
from spendgate.metering.features import UNSEEN_INPUT, feature_name, no_bound_text, no_price_text
from spendgate.metering.habits import HostHabits
from spendgate.metering.interface import Request
from spendgate.metering.models import UNLISTED_OUTPUT_TOKENS, traits
from spendgate.metering.pricing.book import MAX_OUTPUT_TOKENS, PriceBook
from spendgate.metering.pricing.tariffs import STANDARD, RateCard, Tariff
from spendgate.metering.replies import tokens

LONG_CONTEXT_TOKENS = 1_000_000


class MeterState:
    """What the calls of one meter have in common."""

    def __init__(self, prices: PriceBook, service_tier: str, habits: HostHabits) -> None:
        self.prices = prices
        self.service_tier = service_tier
        self.habits = habits
        self.history = PromptHistory()


class MeteredQuote(ABC):
    """A `Quote`. Each API's `_read` sets the attributes below; the rest is done here."""

    TURNS: ClassVar[str]  # The field that holds the conversation.
    COUNT_FIELD: ClassVar[str] = "input_tokens"
    COUNTS_AS_TEXT: ClassVar[bool] = False  # The count is of the request's JSON, and not of the prompt that it makes.

    label = ""
    streamed = False
    offers_tools = False
    _own_limit: int | None = None
    _minimum = 1
    _generates = True
    _choices = 1
    _least_uses = 1  # Of a server-side tool: the fewest that are held.
    _allowance = FRAMING_TOKENS  # Tokens that the provider adds to the prompt.
    _variant = STANDARD
    _long_context = False  # It asks for Claude's larger window.
    _may_speak = False  # The reply may be audio.
    _counting: object = None  # The settings that change how the same turns are counted.
    _continues = ""  # The id of a stored reply that this request goes on from.
    _stores = False
    _reasoning_tokens = REASONING_TOKENS  # The most that it may reason, where the output limit leaves that out.
    _unpriced: str | None = None
    _unbounded: str | None = None
    _features: frozenset[str] = frozenset()  # Those that it uses and `--allow` admits.

    def __init__(self, request: Request, state: MeterState, model: str = "") -> None:
        fields = self._parse(request.body)
        self.model = model or request.quirks.deployment or bodies.word(fields, "model") or self._unnamed_model(fields)
        if changes := state.habits.changes.get((request.base_url, self.model)):
            request = replace(request, quirks=replace(request.quirks, **changes))
        if request.uneditable:
            bodies.check_unique_keys(request.body)
        self._request, self._state = request if request.uneditable else replace(request, body=b""), state
        self._takes_limit = request.quirks.takes_limit and not request.uneditable
        self._traits = traits(request.quirks.models.get(self.model.lower(), self.model))
        self._tariff = self._priced(self.model)
        self._fields = {name: Raw(encode(value)) for name, value in fields.items()}
        self._found = PromptFindings()
        self._tools: list[ServerTool] = []
        self._read(fields)
        self._scan(fields.get(self.TURNS), self._found)

        size = sum(map(len, self._fields.values()))
        scope = encode((request.base_url, self.model, self._counting))
        prompt = PromptFields(scope, self._continues, self._fields, self.TURNS, size)
        allowance = self._allowance + request.quirks.hidden_prompt_tokens
        self._prompt = PromptBound(prompt, self._found, allowance, self._window, state.history)
        self._may_count = not request.uneditable
        self._price()

    @abstractmethod
    def _read(self, fields: Json) -> None:
        """Learn everything but the conversation from the request."""

    @abstractmethod
    def _scan(self, turns: Any, found: PromptFindings) -> None:
        """Look through messages, or blocks of them, for what their bytes do not bound."""

    @abstractmethod
    def _worst_work(self, input_tokens: int) -> list[PricedWork]:
        """All that may be billed for a prompt of this size."""

    def _parse(self, body: bytes) -> Json:
        return bodies.parse(body)

    def _unnamed_model(self, fields: Json) -> str:
        raise BadRequest("the request must name a `model`")

    def _count(self) -> tuple[str, Json] | None:
        return None

    def _only(self, names: Iterable[str]) -> Json:
        return {name: self._fields[name] for name in names if name in self._fields}

    # The bound

    def _tariff_of(self, model: str) -> Tariff:
        return self._state.prices.tariff(model, self._request.base_url, self._request.quirks)

    def _priced(self, model: str, variant: str = STANDARD) -> Tariff:
        tariff = self._tariff_of(model)
        if tariff.unpriced or (self._generates and not tariff.prices_output):
            self._no_price(model, f"the model {model!r}")
        elif not tariff.lists(variant):
            self._no_price(model, f"the tier {variant!r} of {model!r}")
        return tariff

    def _no_price(self, model: str, what: str, feature: str = "") -> None:
        """Refuse the call under a cap on dollars, unless `--allow` has a price for this `feature`."""
        if feature in self._state.prices.allowed:
            self._features |= {feature}
        elif not self._unpriced:
            self._unpriced = no_price_text(what, model, self._request.quirks, feature)

    def _no_bound(self, what: str, remedy: str = "Leave it out", feature: str = "") -> None:
        """Refuse the call under a cap on dollars or tokens, unless `--allow` has a price for this `feature`."""
        name = feature_name(feature)
        if name in self._state.prices.allowed:
            self._features |= {name}
        elif not self._unbounded:
            self._unbounded = no_bound_text(what, remedy, name)

    def _window(self) -> int | None:
        window = self._tariff.window or self._traits.window or self._state.prices.listed_window(self._traits.name)
        return max(window or 0, LONG_CONTEXT_TOKENS) if self._long_context else window

    def _longest_reply(self) -> int | None:
        return self._state.prices.max_output(self.model, self._request.quirks)

    def _unlimited_output(self, what: str) -> int:
        """The tokens to hold for output that no field limits."""
        longest = self._longest_reply()
        if longest is None:
            self._no_bound(what, f"Give the model's longest reply with `--max-output {self.model}=TOKENS`")
        return longest or UNLISTED_OUTPUT_TOKENS

    def _compaction(self, attempt: PricedWork, variant: str | None = None) -> PricedWork:
        """Before each pass the context may be read once more and summed up, at a length that no field limits."""
        work = attempt.work
        summaries = self._unlimited_output("compaction") * work.output_per_limit
        read = work.input + summaries + COMPACTION_PROMPT_TOKENS * work.output_per_limit
        tariff = self._tariff_of(attempt.model)
        return self._priced_work(attempt.model, tariff, Work(read, work.input_per_limit, summaries), variant)

    def _hold_percent(self, model: str) -> int:
        """The most that the model may be billed at, as a share of its listed rates."""
        quirks, percent = self._request.quirks, 100
        if quirks.router:
            percent = OPEN_WEIGHT_ROUTER_PERCENT if traits(model).open_weight else ROUTER_PERCENT
        elif "/" in model and not (quirks.listed or quirks.price_list):  # `vendor/model` is the mark of a router.
            percent = ROUTER_PERCENT
        return max(percent, quirks.markup_percent)

    def _priced_work(self, model: str, tariff: Tariff, work: Work, variant: str | None = None) -> PricedWork:
        variant = self._variant if variant is None else variant
        prompt_tokens = work.input + work.input_per_limit * self._requested
        card = tariff.dearest(variant, prompt_tokens, self._hold_percent(model))
        served_as, successor = self._request.quirks.served_as, self._traits.successor
        if (served_as or successor) and model == self.model and not tariff.is_users:
            for other in filter(None, (*served_as, successor)):
                dearer = self._tariff_of(other).dearest(variant, prompt_tokens, self._hold_percent(other))
                card = RateCard._make(map(max, card, dearer))
        found, family = self._found, self._traits if model == self.model else traits(model)
        if family.calls_beyond_limit and self.offers_tools:
            work = replace(work, output=work.output + REASONING_TOKENS * work.output_per_limit)
        elif (
            family.reasoning_beyond_limit or self._request.quirks.reasoning_beyond_limit
        ) and not family.never_reasons:
            work = replace(work, output=work.output + self._reasoning_tokens * work.output_per_limit)
        if tariff.request_nano:
            work = replace(work, fee_nano=work.fee_nano + tariff.request_nano)
        rates = dearest_rates(card, found.cache, found.audio, found.media, self._may_speak)
        return PricedWork(model, rates, work, card)

    def _features_nano(self) -> int:
        return sum(self._state.prices.allowed[name] for name in self._features)

    def _price(self) -> None:
        requested = self._own_limit
        if requested is None and self._takes_limit:
            requested = self._longest_reply() or UNLISTED_OUTPUT_TOKENS
        elif requested is None:
            requested = self._unlimited_output("a request to which no output limit can be added")
        self._requested = requested = min(requested, MAX_OUTPUT_TOKENS)
        prompt = self._prompt
        unseen = None  # A count may yet bound it, so it is kept apart from `_unbounded`.
        if prompt.tokens is None and UNSEEN_INPUT in self._state.prices.allowed:
            self._features |= {UNSEEN_INPUT}
        elif prompt.tokens is None:
            what = f"{self._found.unseen} sent to {self.model!r}"
            unseen = no_bound_text(what, "Send its content as text", UNSEEN_INPUT)
        input_tokens = prompt.visible_tokens if prompt.tokens is None else prompt.tokens
        self._worst = self._worst_work(input_tokens)
        if self._features:
            more = Work(
                SERVER_PASSES * input_tokens + SEARCH_RESULT_TOKENS, 0, 0, self._generates, self._features_nano()
            )
            self._worst.append(self._priced_work(self.model, self._tariff, more))
        self.demand = self._demand(self._unbounded or unseen)

    def _demand(self, unbounded: str | None) -> Demand:
        """The sum of all the work, as a function of the output limit."""
        fixed_nano = len(self._worst) - 1  # Each line is rounded up by itself.
        fixed_tokens = output_rate = outputs = 0
        for part in self._worst:
            work, reading, writing = part.work, part.rates.input, part.rates.output
            fixed_nano += work.fee_nano - (-(work.input * reading + work.output * writing) // 1_000_000)
            fixed_tokens += work.input + work.output
            output_rate += work.input_per_limit * reading + work.output_per_limit * writing
            outputs += work.input_per_limit + work.output_per_limit
        requested = self._requested
        minimum = min(self._minimum, requested) if self._takes_limit else requested
        note = "" if self._takes_limit else self._request.uneditable or "this host takes no output limit"
        return Demand(
            fixed_nano, fixed_tokens, output_rate, requested, outputs, minimum, self._unpriced, unbounded, note=note
        )

    def worst_case(self, limit: int) -> tuple[Line, ...]:
        lines = []
        for part in self._worst:
            work = part.work
            read, written = work.input + limit * work.input_per_limit, work.output + limit * work.output_per_limit
            lines.append(Line(part.model, part.rates, read, 0, 0, written, work.fee_nano))
        return tuple(lines)

    # Tightening it

    def recall(self) -> bool:
        if lowered := self._generates and self._prompt.recall(self._scan):
            self._price()
        return lowered

    def count_request(self) -> tuple[str, bytes] | None:
        if (
            self._may_count
            and not self._unbounded
            and self._state.history.can_count(self._request.base_url, self.model)
        ):
            count = self._count()
            return count and (count[0], encode(count[1]))
        return None

    def counted(self, status: int, body: bytes) -> None:
        self._may_count = False
        if status in (404, 405, 501):
            self._state.history.stop_counting(self._request.base_url, self.model)
        try:
            count = tokens(as_object(bodies.decode(body)), self.COUNT_FIELD) if status == 200 else 0
        except (ValueError, RecursionError):
            return
        if count and self._prompt.counted(count, as_text=self.COUNTS_AS_TEXT):
            self._price()

    def economise(self) -> bool:
        busiest = max(self._tools, key=lambda tool: tool.uses, default=None)
        if busiest is None or busiest.uses <= self._least_uses or not self._takes_limit:
            return False
        busiest.uses -= max(1, busiest.uses // 4)
        self._price()
        return True
