"""What `spendgate run --config` takes from a harness.yaml."""

import os
from typing import NamedTuple

from spendgate.budgets.amounts import Limits
from spendgate.harness.spec.effective import load_spec
from spendgate.metering.pricing.price import Price


class RunSettings(NamedTuple):
    limits: Limits  # Those of `per_run`.
    prices: dict[str, Price]  # By model and by alias.
    models: list[str] | None  # The only ones allowed.
    note: str | None  # For the user, about a safeguard that only tasks have.


def run_settings(path: str | os.PathLike[str]) -> RunSettings:
    """None of the app's modules is imported."""
    spec = load_spec(path)
    middleware = ", ".join(item.use for item in spec.spec.middleware if item.enabled)
    note = f"the middleware in {path} ({middleware}) runs only in its tasks, so it will not see this program's calls"
    return RunSettings(spec.run_budget(None), spec.prices, spec.allowed_models, note if middleware else None)
