"""What a run needs of a provider."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from spendgate.budgets.admission import Demand
from spendgate.budgets.records import Entry
from spendgate.gate.budget import Budget, Hold
from spendgate.harness.values import ModelRequest, ModelResponse


class Caller(Protocol):
    """The run that a call is made for."""

    @property
    def budget(self) -> Budget: ...

    @property
    def envelope(self) -> object: ...


OnHold = Callable[[Hold, Demand], None]


class Answered(NamedTuple):
    response: ModelResponse
    entry: Entry


class Backend(Protocol):
    def is_priced(self, model: str | None) -> bool:
        """Whether a call to this model could be held against `max_usd`."""

    async def complete(self, request: ModelRequest, caller: Caller, on_hold: OnHold) -> Answered:
        """Hold, send and settle. `on_hold` is told of each hold before its call is sent."""


def no_price(model: str | None) -> str:
    return (
        f"the model {model!r} has no price, so max_usd can't be kept; "
        "give its input_per_mtok and output_per_mtok under models.prices"
    )
