"""What a run's row in the table of runs records besides its spend. The run's seal covers all of it."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Literal

import msgspec

from spendgate.budgets.amounts import NOTHING, Amount, nano_up

Layer = Literal["base_url", "proxy", "fence", "client"]
"""A way in which calls reached the gateway. `client` is an instrumented client in Python."""


class _Fields(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored by name, so a field can be added without a new format."""


class BindingLimit(_Fields, frozen=True, kw_only=True):
    """What refused a call. `cap`, `left` and `needed` are in the limit's unit: nano-dollars, or a count."""

    limit: str  # A `Limit.setting`, "stop_at_usd", or the `limit` in a refusal's details, such as "assert".
    budget: str = ""  # The name of a budget other than the run's own.
    cap: int | None = None
    left: int | None = None
    needed: int | None = None
    resets: str = ""

    @classmethod
    def of(cls, details: Mapping[str, object], own_budget: str) -> "BindingLimit":
        """From the `details` of a refusal, whose dollars are decimals."""
        given = {name: details.get(name) for name in ("cap", "left", "needed")}
        amounts = {name: nano_up(n) if isinstance(n, Decimal) else n for name, n in given.items()}
        cap, left, needed = (n if isinstance(n, int) else None for n in amounts.values())
        limit, budget, resets = (str(details.get(name) or "") for name in ("limit", "budget", "resets"))
        if limit.startswith("max_") and cap is None:  # The limit had room, but the call had no price or no bound.
            limit, budget = "unmeterable", ""
        budget = "" if budget == own_budget else budget
        return cls(limit=limit, budget=budget, cap=cap, left=left, needed=needed, resets=resets)


class RunFacts(_Fields, frozen=True, kw_only=True):
    """What only the live run can know. Make a changed copy with `spendgate.budgets.value.replace`."""

    layers: tuple[Layer, ...] = ()  # Those that were on.
    no_fence_because: str = ""
    other_hosts: tuple[str, ...] = ()  # Contacted, and not metered.
    more_hosts: int = 0  # How many such hosts are not named above.
    refused_hosts: tuple[str, ...] = ()  # By `--only-host`.
    distrusting_hosts: tuple[str, ...] = ()  # Model hosts for which a client rejected the run's certificate.
    own_credentials: tuple[str, ...] = ()  # The providers or hosts to which a credential was forwarded as it came.
    refusals: int = 0
    bound: BindingLimit | None = None  # Of the last refusal.
    failures: int = 0  # Calls that could not be sent, for another reason than a limit.
    expired: bool = False  # The deadline ended the run.
    waited_calls: int = 0
    waited_s: float = 0.0  # The sum over those calls.
    stop_at_nano: int | None = None
    upstream_refused: int = 0  # By a spendgate gateway between this one and the provider.
    upstream_cut: int = 0
    tags: Mapping[str, str] = {}
    timezone: str = ""  # Of the named budget that an export is of. Its page shows local times.


class LimitRaise(_Fields, frozen=True, kw_only=True):
    """One limit that `spendgate raise` changed. `old` and `new` are text, such as `$2.00`."""

    setting: str  # A `Limit.setting`, or "deadline".
    old: str
    new: str
    who: str
    at: float


class RunDetails(_Fields, frozen=True, kw_only=True):
    """All that format 2 adds to a run's row."""

    first_row: int = 0  # How many rows the table of calls had when this row's run began.
    entries: int = 0
    spent: Amount = NOTHING
    allowance: Amount | None = None  # Only while the run is open.
    raises: tuple[LimitRaise, ...] = ()
    opening_params: tuple[tuple[str, str], ...] | None = None  # The document's settings before those raises.
    provider: str = ""  # Of all its calls, if they had the same one and the table has no place for it.
    facts: RunFacts = RunFacts()

    @classmethod
    def parse(cls, text: str) -> "RunDetails":
        """Raises `ValueError`."""
        return msgspec.json.decode(text, type=cls)
