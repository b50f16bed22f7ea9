"""Checks what a caller asks for, before any run exists."""

import os
from collections.abc import Mapping
from typing import Any

from spendgate.budgets.amounts import Limits
from spendgate.budgets.store.url import Location
from spendgate.budgets.tags import check_tags
from spendgate.clients.budget import budget as block
from spendgate.errors import UsageError
from spendgate.harness.app import App
from spendgate.harness.clock import Clock
from spendgate.harness.runs.context import ACTIVE
from spendgate.harness.runs.state import Progress
from spendgate.harness.values import (
    Principal,
    as_data,
    as_text,
)

Overrides = Mapping[str, object] | block | Limits | None


def as_principal(who: Principal | str) -> Principal:
    if not isinstance(who, Principal):
        return Principal(str(who))
    # Saved state reads back only text here, and an app's ids are often numbers.
    return Principal(str(who.id), tuple(as_text(as_data(role)) for role in who.roles), as_data(who.attrs))


def plan(
    app: App,
    clock: Clock,
    shared_parent: str | None,
    task: str | None,
    *,
    budget: Overrides = None,
    principal: Principal | str = "anonymous",
    tenant: str = "default",
    attributes: Mapping[str, Any] | None = None,
    ledger: Location | None = None,
    parent: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> Progress:
    """Everything about a run that can be refused before it exists."""
    if isinstance(budget, block):
        budget = budget.limits_for_a_run()
    limits = app.effective.run_budget(task, budget)
    if task is not None and (budget or ledger or parent or shared_parent):
        # A ledger or a shared budget may limit dollars, whatever the spec does.
        outside = ledger or parent or shared_parent
        app.check_runner(app.tasks[task], limits._replace(max_model_calls=1) if outside else limits)
    if not isinstance(parent, str | None):
        raise UsageError("`parent` is the name of a shared budget; to spend from a block, run inside it")
    return Progress(
        f"run_{os.urandom(12).hex()}",
        task,
        limits,
        clock.now(),
        as_principal(principal),
        str(tenant),
        dict(attributes or ()),
        None if ledger is None else os.path.abspath(ledger),
        tuple(name for name in (parent, shared_parent) if name is not None),
        tags=check_tags({} if tags is None else tags),
        on_behalf_of=outer.progress.requesters if (outer := ACTIVE.get()) else (),
    )
