"""What a call is charged: the values that metering makes, stores keep and ledgers print."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from spendgate.budgets.amounts import Amount
from spendgate.budgets.value import Value

State = Literal["settled", "assumed", "rejected", "unsent"]
"""How a call ended.

- `settled`: charged the usage that the provider reported.
- `assumed`: it may have been billed and no usage came back, so it is charged its whole hold.
- `rejected`: the provider turned it down. It is free, but counts as a model call.
- `unsent`: it never left. It is free, and counts as nothing.
"""


class Rates(NamedTuple):
    """Prices in nano-dollars per million tokens: $3 per million is 3_000_000_000."""

    input: int = 0
    cache_write: int = 0
    cache_read: int = 0
    output: int = 0


class Line(Value, frozen=True):
    """Tokens of one model at one set of rates: a row of a ledger. The four counts do not overlap.

    Most calls are one line. A second model, cache lifetime or medium adds another. `fee_nano` is whatever is not
    priced by the token: searches, a priced tool, or the difference to a cost that the upstream reported.
    """

    model: str
    rates: Rates = Rates()
    input_tokens: int = 0
    cache_write_tokens: int = 0
    cache_read_tokens: int = 0
    output_tokens: int = 0
    fee_nano: int = 0

    @property
    def counts(self) -> tuple[int, int, int, int]:
        """The tokens, in the order of `Rates`."""
        return self.input_tokens, self.cache_write_tokens, self.cache_read_tokens, self.output_tokens

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.cache_write_tokens + self.cache_read_tokens + self.output_tokens

    @property
    def nano_usd(self) -> int:
        """The line's cost, rounded up at the ninth decimal place."""
        fresh, written, read, output = self.rates
        per_million = fresh * self.input_tokens + output * self.output_tokens
        per_million += written * self.cache_write_tokens + read * self.cache_read_tokens
        return self.fee_nano - (-per_million // 1_000_000)


class Outcome(Value, frozen=True):
    """What became of a call, as far as its reply shows."""

    state: State
    lines: tuple[Line, ...] = ()  # Only a settled call has any.
    hit_limit: bool = False  # The reply stopped at its output limit.
    request_id: str = ""  # The provider's id for the request. Untrusted text.


ASSUMED = Outcome("assumed")
REJECTED = Outcome("rejected")
UNSENT = Outcome("unsent")

SUMMED = "several calls, summed"  # The label of an entry that stands for calls which are not listed one by one.
STORAGE = "storage"  # In place of the model, for an upload or a write to a stored conversation. It is no model call.


class Entry(Value, frozen=True):
    """The record of one model call, or of tool calls charged by themselves. It holds no prompt, reply or key."""

    step: int
    at: float  # When it was held, in seconds since the epoch.
    label: str  # The sub-agent, side call or tool; untrusted text, and often empty.
    lines: tuple[Line, ...]  # At least one. A rejected call has one of no tokens, which names the model.
    state: State = "settled"
    model_calls: int = 1
    tool_calls: int = 0
    lowered_to: int | None = None  # The output limit that we sent in place of the request's own.
    cut: bool = False  # The reply stopped at that lowered limit.
    breach: bool = False  # The provider billed more than was held.
    unpriced: bool = False  # No price is known, and no dollar limit applied.
    tags: Mapping[str, str] = {}  # Untrusted text.
    token: str = ""  # The id of the token that made the call, under `serve`.
    run: str = ""  # The id of the innermost run that made it.
    provider: str = ""
    request_id: str = ""  # The provider's own. Untrusted text.

    @property
    def steps(self) -> int:
        """How far it moves a ledger's step number on. Tool calls stand under the step that asked for them."""
        return self.model_calls or int(not self.tool_calls and self.lines[0].model == STORAGE)

    @property
    def amount(self) -> Amount:
        nano_usd = tokens = 0
        for line in self.lines:
            nano_usd += line.nano_usd
            tokens += line.tokens
        return Amount(nano_usd, tokens, self.model_calls, self.tool_calls)
