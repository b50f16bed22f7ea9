"""What middleware and providers are told of a run."""

from datetime import datetime, timedelta
from typing import Any

from spendgate.budgets.amounts import Limits
from spendgate.gate.budget import Budget
from spendgate.harness.clock import Clock
from spendgate.harness.runs.state import Progress
from spendgate.harness.tasks.task import Task


class Envelope:
    """What middleware and providers are told of the run."""

    def __init__(self, progress: Progress, task: Task, budget: Budget, clock: Clock) -> None:
        self._progress, self._budget = progress, budget
        self.run_id, self.tenant, self.principal = progress.run_id, progress.tenant, progress.principal
        self.task, self.task_version = task.name, task.spec.version
        self.attributes = progress.attributes
        self.clock = clock

    @property
    def input(self) -> Any:
        return self._progress.input

    @property
    def budget(self) -> Limits:
        """What remains of the run's own limits."""
        seconds = self._budget.time_left()
        time_left = None if seconds is None else timedelta(seconds=max(0, seconds))
        return Limits.of(self._budget.unused, time_left)

    @property
    def deadline(self) -> datetime | None:
        seconds = self._budget.time_left()
        return None if seconds is None else self.clock.now() + timedelta(seconds=seconds)
