"""`with spendgate.budget(...) as run:` caps a block of your own code."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Self, TypeVar

from spendgate.budgets.amounts import Amount, Limit, Limits, nano_up, parse_usd, to_usd
from spendgate.budgets.store.url import Location
from spendgate.budgets.tags import check_tags
from spendgate.clients.current import CURRENT, with_current
from spendgate.clients.off_loop import off_loop
from spendgate.errors import UsageError
from spendgate.gate.budget import Budget
from spendgate.gate.gate import GATE
from spendgate.gate.tools import ToolQuote, charge
from spendgate.metering.features import allowed_prices
from spendgate.metering.pricing.price import Price
from spendgate.runs.run import Run, open_run

Client = TypeVar("Client")
Dollars = Decimal | str | int | float

_SETTLE_S = 2.0  # How long a closing ledger waits for the usage of streams that are still being read.


class budget:  # Named like `open` or `contextlib.suppress`, for how it reads in a `with`.
    """Limits for the calls made in a block, through the clients that it instruments.

    A block inside another also spends from that one. `parent` names a shared budget to spend from as well, or gives
    the enclosing block where context does not carry it, as in a new thread. `prices` maps a model to its dollars per
    million tokens: `(input, output)`, then optionally cache read and cache write. No call starts once `stop_at_usd`
    is spent. `tags` are kept with each call. `allow` admits features that have no bound, each at a price a call.
    """

    def __init__(
        self,
        *,
        max_usd: Dollars | None = None,
        max_tokens: int | None = None,
        max_model_calls: int | None = None,
        max_tool_calls: int | None = None,
        deadline: str | float | timedelta | None = None,
        ledger: Location | None = None,
        parent: "str | budget | None" = None,
        store: Location | None = None,
        prices: Mapping[str, Sequence[Dollars]] | None = None,
        allow: Mapping[str, Dollars] | None = None,
        name: str | None = None,
        stop_at_usd: Dollars | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._limits = Limits.parse(max_usd, max_tokens, max_model_calls, max_tool_calls, deadline)
        self._ledger = ledger
        self._parent = parent
        self._store = store
        self._prices = {model: _price(model, rates) for model, rates in (prices or {}).items()}
        self._allowed = allowed_prices((allow or {}).items())
        self._stop_at = None if stop_at_usd is None else parse_usd(stop_at_usd, "stop_at_usd")
        self._tags = check_tags({} if tags is None else tags)
        self._name = name
        self._opened: Run | None = None
        self._outer: Budget | None = None

    def instrument(self, client: Client) -> Client:
        """A copy of an OpenAI, Anthropic or Gemini client whose every request is held against this budget."""
        from spendgate.clients import sdks  # Imported here, as only a client needs httpx2.

        return sdks.instrument(client, self._budget, sdks.default_meter())

    def tool_call(self, name: str = "", *, usd: Dollars = 0) -> None:
        """Count a tool call and its price before you make it. Raises `BudgetExceeded` if it does not fit.

        Tool calls in a model's reply are counted already; `spend` prices one of those.
        """
        charge(self._budget(), ToolQuote.of(1, name, nano_up(parse_usd(usd, "usd"))))

    def spend(self, usd: Dollars, name: str = "") -> None:
        """Charge a cost before you incur it, without counting a call. Raises `BudgetExceeded` if it does not fit."""
        charge(self._budget(), ToolQuote.of(0, name, nano_up(parse_usd(usd, "usd"))))

    @property
    def spent(self) -> Decimal:
        """Dollars charged so far, including what its ledger began with."""
        return to_usd(self._run.budget.spent.nano_usd)

    @property
    def remaining(self) -> Decimal | None:
        """Dollars neither spent nor held, under the tightest cap of this budget and all above it; None without one."""
        GATE.refresh(self._run.budget)
        left = self._run.budget.left(Limit.USD)
        return to_usd(left.amount) if left else None

    @property
    def used(self) -> Amount:
        """The counts so far: `.tokens`, `.model_calls` and `.tool_calls`."""
        return self._run.budget.spent

    @property
    def seal(self) -> str | None:
        """The ledger's digest, for `spendgate check --seal`; final once the block has ended."""
        return self._run.writer.ledger.digest if self._run.writer else None

    def limits_for_a_run(self) -> Limits:
        """Its limits, where it is given to `harness.run` as `budget=` instead of being entered."""
        others = self._opened, self._ledger, self._parent, self._store, self._prices, self._allowed, self._tags
        if any(others) or self._stop_at is not None:
            raise UsageError("`budget=` takes only the five limits; to spend from a block, run the task inside it")
        return self._limits

    def _open(self) -> Run:
        if self._opened:
            raise UsageError("a budget is entered once; call spendgate.budget(...) again for a new one")
        parent = self._parent._run.budget if isinstance(self._parent, budget) else CURRENT.get()
        run = open_run(
            self._limits,
            name=self._name or ("inner budget" if parent else "run"),
            ledger=self._ledger,
            store=self._store,
            shared=[self._parent] if isinstance(self._parent, str) else [],
            parents=[parent] if parent else [],
            stop_at=self._stop_at,
            tags=self._tags,
            unlimited=UsageError("a budget needs a limit, such as max_usd='0.50', or a ledger or parent that has one"),
        )
        run.budget.prices, run.budget.allowed = self._prices, self._allowed
        return run

    def _enter(self, run: Run) -> Self:
        self._opened, self._outer = run, CURRENT.get()
        CURRENT.set(run.budget)
        return self

    def __enter__(self) -> Self:
        return self._enter(self._open())

    def __exit__(self, *_: object) -> None:
        try:
            for pause_s in self._settling():
                time.sleep(pause_s)
        finally:
            self._leave()
            self._run.close()

    async def __aenter__(self) -> Self:
        uses_storage = self._ledger or self._store or isinstance(self._parent, str)
        return self._enter(await off_loop(self._open, undo=Run.close) if uses_storage else self._open())

    async def __aexit__(self, *_: object) -> None:
        try:
            for pause_s in self._settling():
                await asyncio.sleep(pause_s)
        finally:
            self._leave()
            if (run := self._run).writer or any(each.is_named or each.journal_id for each in run.budget.chain):
                await off_loop(run.close)
            else:
                run.close()

    @property
    def _run(self) -> Run:
        if self._opened is None:
            raise UsageError("this budget is not open yet; use it as `with spendgate.budget(...) as run:`")
        return self._opened

    def _budget(self) -> Budget:
        return with_current(self._run.budget)

    def _settling(self) -> Iterator[float]:
        run, give_up = self._run, time.monotonic() + _SETTLE_S
        while time.monotonic() < give_up and any(run.writer or hold.orphaned for hold in run.budget.holds.copy()):
            yield 0.002

    def _leave(self) -> None:
        if CURRENT.get() is self._run.budget:
            CURRENT.set(self._outer)


def _price(model: str, rates: Sequence[Dollars]) -> Price:
    if not isinstance(rates, tuple | list) or not 2 <= len(rates) <= 4:
        raise UsageError(f"the price of {model!r} must be (input, output) in dollars per million tokens; got {rates!r}")
    return Price.parse(*rates)
