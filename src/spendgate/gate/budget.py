"""The one kind of budget, and a call's hold on it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter, call
from types import MappingProxyType, UnionType
from typing import TYPE_CHECKING, Any, NamedTuple

from spendgate.budgets.admission import Balance
from spendgate.budgets.amounts import NOTHING, UNLIMITED, Amount, Caps, Limit, Limits
from spendgate.budgets.durations import format_duration, seconds_since_boot
from spendgate.budgets.records import Entry, Line, Outcome
from spendgate.budgets.value import replace
from spendgate.errors import BudgetExceeded, DeadlineExceeded, SpendgateError, UsageError

if TYPE_CHECKING:
    from spendgate.budgets.store.balances import StoredBudget
    from spendgate.budgets.store.store import Store
    from spendgate.budgets.store.tokens import Token
    from spendgate.budgets.store.transaction import Posting
    from spendgate.metering.pricing.price import Price

_LIMITS = tuple(Limit)

Policy = Callable[[Sequence[Entry]], str | None]
"""Given entries that might be added, the rule that they would break."""


class Left(NamedTuple):
    """How one limit of one budget stands."""

    budget: str
    limit: Limit
    cap: int
    spent: int
    held: int
    resets: str | None

    @property
    def room(self) -> int:
        """Negative where the cap has been passed or lowered."""
        return self.cap - self.spent - self.held

    @property
    def amount(self) -> int:
        """What is neither spent nor held."""
        return max(0, self.room)

    @property
    def share_spent(self) -> float:
        return self.spent / self.cap if self.cap else 1.0


class Budget(Balance):
    """That of a run, a block, a task or a token, a named budget, or a run's copy of one.

    A call under it is held against it and all its ancestors, or against none. Only the gate changes its figures. They
    are kept in this process, where nothing outside can raise a cap or lower the spend, unless it `is_named`.
    """

    # Where its calls are kept.
    store: "Store | None" = None  # Also the store of the budgets inside it.
    is_named = False  # Its caps and figures are the store's, read again for every decision.
    stored: "StoredBudget | None" = None  # That reading. None if the store has no such budget.
    journal_id: str | None = None  # The store keeps its calls under this id, so that a later process can go on.
    allowance: Caps | None = None  # The most that its ledger on disk says it can have spent.

    # What it asks of a call, beyond its caps.
    policy: Policy | None = None
    models: Sequence[str] | None = None  # The only ones allowed. A named budget's are in `stored`.
    token: "Token | None" = None  # Must be live whenever a call is admitted.
    token_has_ended = False
    stop_at_nano: int | None = None  # No call starts once this much is spent.
    waits_at_cap = False  # A call that has no room waits for a limit to be raised.
    withheld_tool_calls = 0  # Those that a reply was last denied.

    # What it gives a call. Of tags and the run's id, the innermost wins.
    prices: "Mapping[str, Price]" = MappingProxyType({})
    allowed: Mapping[str, int] = MappingProxyType({})  # Nano-dollars a call, for features that have no bound.
    tags: Mapping[str, str] = MappingProxyType({})
    run_id = ""

    # Why it admits nothing.
    stopped: BudgetExceeded | None = None  # For good: it has closed, or a provider billed past a hold.
    fault: SpendgateError | None = None  # For now: its ledger cannot be written.

    def __init__(
        self,
        name: str,
        limits: Limits = UNLIMITED,
        parents: Sequence["Budget"] = (),
        *,
        spent: Amount = NOTHING,
        steps: int | None = None,
        clock: Callable[[], float] = seconds_since_boot,
    ) -> None:
        """`steps` is the number of the last step so far. Without it, steps are numbered as its parent does."""
        super().__init__(name, limits.caps, spent)
        self.parents = tuple(parents)
        self.holds: dict[Hold, None] = {}
        self.listeners: Mapping[Callable[[Any], None], type | UnionType] = {}  # Replaced, as other threads read it.
        self.deadline = limits.deadline
        self.clock = clock
        self.expires = None if limits.deadline is None else clock() + limits.deadline.total_seconds()
        self.pid = os.getpid()
        self._step_offset = None if steps is None else steps - spent.model_calls

    @property
    def limits(self) -> Limits:
        return Limits.of(self.caps, self.deadline)

    @property
    def chain(self) -> tuple["Budget", ...]:
        """This budget and then its ancestors, each of them once."""
        if len(self.parents) <= 1:
            return (self, *self.parents[0].chain) if self.parents else (self,)
        return (self, *dict.fromkeys(each for parent in self.parents for each in parent.chain))

    @property
    def step(self) -> int:
        """The number that the next model call would have."""
        if self._step_offset is None and self.parents:
            return self.parents[0].step
        return (self._step_offset or 0) + self.spent.model_calls + self.held.model_calls + 1

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models

    def left(self, limit: Limit | None = None) -> Left | None:
        """The tightest limit along the chain, and whose it is: of this kind, or else of the kind that is most used."""
        if limit is None:
            return max(filter(None, map(self.left, _LIMITS)), key=attrgetter("share_spent"), default=None)
        tightest = None
        for each in self.chain:
            if (cap := each.caps[limit]) is not None:
                left = Left(each.name, limit, cap, each.spent[limit], max(0, each.held[limit]), each.resets)
                tightest = left if tightest is None or left.room < tightest.room else tightest
        return tightest

    def time_left(self) -> float | None:
        """Seconds until the nearest deadline along the chain; negative once it has passed."""
        return min((each.expires - each.clock() for each in self.chain if each.expires is not None), default=None)

    def expiry(self) -> DeadlineExceeded:
        """The error for the nearest deadline."""
        _, name, deadline = min(
            (each.expires - each.clock(), each.name, each.deadline)
            for each in self.chain
            if each.expires is not None and each.deadline is not None
        )
        return DeadlineExceeded(
            f"budget exhausted at step {self.step}: the deadline of {name!r}, {format_duration(deadline)}, has passed",
            {"budget": name, "limit": "deadline"},
        )

    def obstacle(self) -> SpendgateError | None:
        """What bars any call at all, whatever it would cost. Each caller gets an exception of its own."""
        for each in self.chain:
            if error := each.fault or each.stopped:
                return type(error)(error.message, error.details)
            if each.expires is not None and each.clock() >= each.expires:
                return each.expiry()
        return None

    def store_of_holds(self) -> "Store | None":
        """The store that must have each hold before its call is sent, if any must."""
        stores = {each.store for each in self.chain if each.is_named or each.journal_id}
        if len(stores) > 1:
            names = " and ".join(sorted(store.database.name for store in stores if store))
            raise UsageError(f"one call cannot be held in two stores, {names}; give these budgets the same store")
        return stores.pop() if stores else None

    def refuse_if_forked(self) -> None:
        if os.getpid() != self.pid:
            raise UsageError(
                "this budget was opened in another process, and a forked copy would spend it a second time; "
                "start each process outside the block, and open one there under a shared named budget (parent=NAME)"
            )

    def listen(self, listener: Callable[[Any], None], kinds: type | UnionType) -> None:
        """Have it told of these kinds of event, for this budget and those inside it."""
        self.listeners = {**self.listeners, listener: kinds}

    def stop_listening(self, listener: Callable[[Any], None]) -> None:
        self.listeners = {each: kinds for each, kinds in self.listeners.items() if each != listener}

    def publish(self, event: object) -> None:
        for each in self.chain:
            for listener, kinds in each.listeners.items():
                if isinstance(event, kinds):
                    listener(event)


class Hold:
    """A call's claim on each budget of `chain`, from the gate's grant to the one settlement that ends it.

    The call may be sent with an output limit of `limit`. `capped` has those of dollars and tokens that a budget limits.
    """

    def __init__(
        self,
        chain: Sequence[Budget],
        worst: Entry,
        limit: int,
        capped: Collection[Limit],
        release: Callable[["Hold", Entry, Amount], None],
    ) -> None:
        self.chain, self.worst, self.limit, self.capped, self._release = chain, worst, limit, capped, release
        self.amount = worst.amount
        self.entry: Entry | None = None  # Set by the settlement.
        self.released = False  # Every budget has been given that entry.
        self.tell: Callable[..., object] = call  # Runs the function that publishes its settlement, now or later.
        self.orphaned = False  # Its caller has hung up, and it is being read on to the usage.
        self.store: Store | None = None
        self.posting: Posting | None = None  # What that store has of it.
        is_free = not self.amount.nano_usd and Limit.TOKENS not in capped
        self.enforced_limit = limit if capped and not is_free else None  # None if no budget depends on the reply.

    def settle(self, outcome: Outcome, *, overrun: bool = False, tool_calls: int = 0) -> Entry:
        """Replace the hold by what happened. Only the first settlement counts, so any clean-up may call this.

        An `overrun` is a reply that was cut off for passing its limit: a breach, though its cost is not known.
        `tool_calls` are those in the reply that had no hold of their own, as no budget limits them.
        """
        if not self.released:
            worst, state = self.worst, outcome.state
            lines = worst.lines if state == "assumed" else outcome.lines
            entry = self.entry or replace(
                worst,
                lines=lines or (Line(worst.lines[0].model, worst.lines[0].rates),),
                state=state,
                tool_calls=worst.tool_calls + tool_calls,
                cut=outcome.hit_limit and worst.lowered_to is not None,
                request_id=outcome.request_id,
            )
            charged = NOTHING if entry.state == "unsent" else entry.amount
            is_breach = overrun and entry.state == "assumed"
            for each in self.capped:
                is_breach |= charged[each] > self.amount[each]
            self._release(self, replace(entry, breach=True) if is_breach else entry, charged)
        assert self.entry
        return self.entry
