"""The admission rule: one pure function, for every budget, store and way in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spendgate.budgets.amounts import NO_CAPS, NOTHING, Amount, Caps, Limit
from spendgate.budgets.value import Value, replace

GENEROUS_TOKENS = 16_384
SHARED_CEILING_TOKENS = 32_000
PARALLEL_CALLS = 6  # An agent and five sub-agents.
FLOOR_TOKENS = 1024  # Smaller replies get cut inside tool calls, which sends agents into loops.


class Demand(Value, frozen=True):
    """A call's worst case, as a straight line in its output limit."""

    fixed_nano: int  # Input at its dearest rate, fees, and output that no limit governs.
    fixed_tokens: int
    output_rate: int  # Nano-dollars per million tokens *of the limit*, so already times `outputs`.
    requested: int  # The request's own output limit, else the model's maximum. 0 where there is no output.
    outputs: int = 1  # How many times the limit can be billed: `n`, or the passes of a server-side loop.
    minimum: int = 1  # The lowest limit that the provider takes for this request. `requested` if it cannot be lowered.
    unpriced: str | None = None  # Why dollars cannot be bounded, with the remedy. NoRoom under `max_usd`.
    unbounded: str | None = None  # Why tokens cannot be bounded either. NoRoom under `max_usd` or `max_tokens`.
    model_calls: int = 1
    tool_calls: int = 0
    note: str = ""  # Why its limit cannot be lowered, for the refusal of a call that does not fit.

    def at(self, limit: int) -> Amount:
        nano_usd = self.fixed_nano - (-limit * self.output_rate // 1_000_000)
        return Amount(nano_usd, self.fixed_tokens + limit * self.outputs, self.model_calls, self.tool_calls)

    def floor(self, alone: bool) -> int:
        """The lowest limit worth sending."""
        return min(self.requested, self.minimum if alone else max(self.minimum, FLOOR_TOKENS))

    def with_generous_minimum(self) -> "Demand":
        """The same call, if it would rather wait than be lowered below a generous reply."""
        return replace(self, minimum=max(self.minimum, min(self.requested, GENEROUS_TOKENS)))


@dataclass(eq=False)
class Balance:
    """One budget's caps, and what counts against them. Those of a `Budget` are guarded by the gate's lock."""

    name: str
    caps: Caps
    spent: Amount = NOTHING
    held: Amount = NOTHING
    resets: str | None = None  # When a periodic budget starts afresh, as a person reads it.

    @property
    def unused(self) -> Caps:
        """What each of its own caps has left once holds are counted; never negative."""
        return self.caps.less(self.spent.plus(self.held))


class Granted(Value, frozen=True):
    limit: int


class Wait(NamedTuple):
    """Calls in flight hold what this one needs. `short` has the positions of the balances that it waits on."""

    short: tuple[int, ...]


class NoRoom(NamedTuple):
    balance: Balance
    limit: Limit
    needed: int
    reason: str | None = None  # Set where the call has no bound at all.


def decide(
    balances: Sequence[Balance], demand: Demand, *, may_wait: bool = True, alone: bool = False, parallel: bool = False
) -> Granted | Wait | NoRoom:
    """Choose an output limit whose worst case fits every balance.

    A call that runs `alone` may take all the room. Where the room is meant for `parallel` calls, one gets a limit above
    the shared ceiling only if several like it would fit.
    """
    requested = demand.requested
    room = requested
    for balance in balances:
        if balance.caps == NO_CAPS:
            continue
        if (demand.unpriced or demand.unbounded) and (reason := _no_bound(balance.caps, demand)):
            return NoRoom(balance, Limit.TOKENS if balance.caps.nano_usd is None else Limit.USD, 0, reason)
        # Holds count as spent, or two concurrent calls could both claim the last dollar.
        room = min(room, _room(balance.caps, balance.spent.plus(balance.held), demand))
    if room == requested:
        if parallel and not alone and not _fits_several(balances, demand):
            return Granted(min(requested, max(SHARED_CEILING_TOKENS, demand.minimum)))
        return Granted(requested)

    floor = demand.floor(alone)
    generous = max(floor, min(requested, GENEROUS_TOKENS))
    if room >= generous:
        return Granted(room if alone else max(generous, min(room // 2, SHARED_CEILING_TOKENS)))

    if may_wait:
        # Settling gives back money and tokens, but a call in flight stays a call.
        later = [_room(b.caps, b.spent.plus(b.held._replace(nano_usd=0, tokens=0)), demand) for b in balances]
        if min(later) >= floor and min(later) > room:
            rooms = (_room(b.caps, b.spent.plus(b.held), demand) for b in balances)
            return Wait(tuple(position for position, each in enumerate(rooms) if each < generous))
    if room >= floor:
        return Granted(room)

    needed = demand.at(floor)
    return next(
        NoRoom(balance, limit, needed[limit])
        for with_holds in (False, True)  # Name a budget that is really spent ahead of one that is only busy.
        for balance in balances
        for limit in (Limit.MODEL_CALLS, Limit.TOOL_CALLS, Limit.TOKENS, Limit.USD)
        if _exceeds(balance.caps[limit], balance.spent[limit] + with_holds * balance.held[limit], needed[limit])
    )


def is_cramped(verdict: Granted | Wait | NoRoom, demand: Demand, *, any_limit: bool = False) -> bool:
    """Whether the verdict leaves no room for a generous reply, so that a tighter bound is worth its price.

    No bound helps a call that is out of calls, unless `any_limit` says that the limit stands for a ledger's assert.
    """
    if isinstance(verdict, NoRoom):
        return any_limit or verdict.limit in (Limit.USD, Limit.TOKENS)
    return isinstance(verdict, Wait) or verdict.limit < min(demand.requested, GENEROUS_TOKENS)


def _no_bound(caps: Caps, demand: Demand) -> str | None:
    if caps.nano_usd is not None:
        return demand.unpriced or demand.unbounded
    return None if caps.tokens is None else demand.unbounded


def _fits_several(balances: Sequence[Balance], demand: Demand) -> bool:
    needed_nano = PARALLEL_CALLS * demand.at(demand.requested).nano_usd
    return all(each.unused.nano_usd is None or each.unused.nano_usd >= needed_nano for each in balances)


def _exceeds(cap: int | None, used: int, needed: int) -> bool:
    return cap is not None and needed > 0 and used + needed > cap


def _room(caps: Caps, used: Amount, demand: Demand) -> int:
    """The largest output limit that fits, up to the requested one; negative if even none does."""
    if _exceeds(caps.model_calls, used.model_calls, demand.model_calls):
        return -1
    if _exceeds(caps.tool_calls, used.tool_calls, demand.tool_calls):
        return -1
    room = demand.requested
    if caps.nano_usd is not None:
        room = _within(room, caps.nano_usd - used.nano_usd, demand.fixed_nano, demand.output_rate)
    if caps.tokens is not None:
        room = _within(room, caps.tokens - used.tokens, demand.fixed_tokens, demand.outputs * 1_000_000)
    return room


def _within(room: int, left: int, fixed: int, per_million: int) -> int:
    """`room`, cut down to what one cap has left."""
    left = max(0, left)  # What is free still fits under a cap that has been passed.
    if fixed > left:
        return -1
    return min(room, (left - fixed) * 1_000_000 // per_million) if per_million else room
