"""A model's rates at one moment, by service tier and prompt size, and what a call's usage costs at them."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import NamedTuple

from spendgate.budgets.records import Line, Rates
from spendgate.budgets.value import Value, replace

STANDARD = ""
ANY_VARIANT = "*"

# List prices, for a model whose own entry names none.
SEARCH_NANO = 10_000_000
FILE_SEARCH_NANO = 2_500_000


class RateCard(NamedTuple):
    """Nano-dollars per million tokens. The first four fields are a `Rates`."""

    input: int
    cache_write: int
    cache_read: int
    output: int
    long_write: int  # A cache entry that lives for hours.
    audio_input: int
    audio_read: int
    audio_output: int
    image_input: int
    image_output: int

    @classmethod
    def flat(cls, rates: Rates) -> "RateCard":
        fresh, write, read, output = rates
        return cls(fresh, write, read, output, write, fresh, read, output, fresh, output)

    @property
    def rates(self) -> Rates:
        return Rates(*self[:4])

    def scaled(self, percent: int) -> "RateCard":
        return self if percent == 100 else RateCard._make(-(-rate * percent // 100) for rate in self)


Steps = tuple[tuple[int, RateCard], ...]
"""Cards by prompt size, ascending. Once a prompt is above a step's figure, every token pays that step's card."""


class Tariff(Value, frozen=True):
    source: str
    variants: Mapping[str, Steps]  # By service tier or speed.
    complete: bool = False  # No tier, region or medium changes these rates.
    is_users: bool = False  # The user gave them.
    unpriced: bool = False
    prices_output: bool = True
    prices_audio: bool = True
    window: int | None = None
    request_nano: int = 0
    search_nano: int = SEARCH_NANO
    file_search_nano: int = FILE_SEARCH_NANO
    upcoming: "Tariff | None" = None  # Rates that start soon, and that a call which waits its turn may meet.

    def lists(self, variant: str) -> bool:
        # Flex is a discount, so the standard rates bound it.
        return self.complete or variant in self.variants or variant in ("flex", ANY_VARIANT)

    def card(self, variant: str, prompt_tokens: int, percent: int = 100) -> RateCard:
        """The rates that a finished call pays. A tier that is not listed pays the dearest that is."""
        if self.complete:
            return self.variants[STANDARD][0][1]
        steps = self.variants.get(variant) or (self.variants[STANDARD] if variant == "flex" else None)
        if steps is None:
            return self.dearest(ANY_VARIANT, prompt_tokens, percent)
        return steps[bisect_left(steps, (prompt_tokens,)) - 1][1].scaled(percent)

    def dearest(self, variant: str, prompt_tokens: int, percent: int = 100) -> RateCard:
        """The most that a prompt of up to this size can pay. A provider may serve any tier as the standard one."""
        steps = self.variants[STANDARD]
        if variant != STANDARD:
            steps += sum(self.variants.values(), ()) if variant == ANY_VARIANT else self.variants.get(variant, ())
        if len(steps) == 1 and not self.upcoming:
            return steps[0][1] if self.complete or percent == 100 else steps[0][1].scaled(percent)
        cards = [card for above, card in steps if prompt_tokens > above]
        if self.upcoming:
            cards.append(self.upcoming.dearest(variant, prompt_tokens))
        card = cards[0] if len(cards) == 1 else RateCard._make(map(max, *cards))
        return card if self.complete else card.scaled(percent)

    def is_dearer_than(self, other: "Tariff") -> bool:
        """Whether any standard rate is higher, for a short prompt or for the longest."""
        ours, theirs = self.variants[STANDARD], other.variants[STANDARD]
        return any(map(int.__gt__, ours[0][1] + ours[-1][1], theirs[0][1] + theirs[-1][1]))

    def at_least(self, floor: RateCard) -> "Tariff":
        """This tariff with every rate raised to the floor's."""
        return self._with_cards(lambda card: RateCard._make(map(max, card, floor)))

    def scaled(self, percent: int) -> "Tariff":
        return self if percent == 100 else self._with_cards(lambda card: card.scaled(percent))

    def _with_cards(self, change: Callable[[RateCard], RateCard]) -> "Tariff":
        variants = {
            variant: tuple((above, change(card)) for above, card in steps) for variant, steps in self.variants.items()
        }
        return replace(self, variants=variants, upcoming=self.upcoming and self.upcoming._with_cards(change))


def flat_tariff(source: str, rates: Rates) -> Tariff:
    return Tariff(source, {STANDARD: ((-1, RateCard.flat(rates)),)}, complete=True)


UNPRICED = replace(flat_tariff("nowhere", Rates()), unpriced=True, search_nano=0, file_search_nano=0)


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


def at_reported_cost(lines: list[Line], nano_usd: int) -> list[Line]:
    """The same tokens, costing what the upstream says that they cost."""
    if sum(line.nano_usd for line in lines) > nano_usd:
        lines = [replace(line, rates=Rates(), fee_nano=0) for line in lines]  # A ledger has no negative amounts.
    rest_nano = nano_usd - sum(line.nano_usd for line in lines)
    return [replace(lines[0], fee_nano=lines[0].fee_nano + rest_nano), *lines[1:]]
