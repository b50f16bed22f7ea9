"""What the gate tells the listeners of every budget in a call's chain. It never holds its lock while it does."""

from spendgate.budgets.records import Entry
from spendgate.budgets.value import Value
from spendgate.errors import BudgetExceeded, SpendgateError
from spendgate.gate.budget import Hold


class Held(Value, frozen=True):
    """A call has its hold. It is sent only after every listener has returned."""

    hold: Hold


class Waited(Value, frozen=True):
    """A call that had to wait has its hold."""

    seconds: float
    at_cap: bool  # For a limit to be raised, and not only for calls in flight.


class Settled(Value, frozen=True):
    """A hold has been replaced by its entry. If its caller left at once, there may be no `Held` before this."""

    hold: Hold
    entry: Entry


class Refused(Value, frozen=True):
    """A call was turned away unsent: by a limit, or by a fault such as a store that is down."""

    error: SpendgateError


class StoppedUpstream(Value, frozen=True):
    """A spendgate gateway nearer the provider refused a call, or cut its reply. It follows the call's `Settled`."""

    cut: bool
    reason: str  # That gateway's words, if it gave any.


class WaitingAtCap(Value, frozen=True):
    """A call waits for a limit to be raised, in place of this refusal."""

    error: BudgetExceeded


class LimitsChanged(Value, frozen=True):
    budget: str
