"""Every exception that spendgate raises on purpose. Messages name the cause and the remedy, never a prompt or key."""


class SpendgateError(Exception):
    """The base of them all. `code` is stable; `details` holds what a program needs to react."""

    code = "internal"
    retryable = False

    def __init__(self, message: str, details: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.details = details or {}


class UsageError(SpendgateError, ValueError):
    """An argument, flag or setting that cannot be used as given."""

    code = "usage"


class LedgerError(SpendgateError):
    """A document that cannot be read, written or used as a ledger."""

    code = "ledger_error"


class StoreError(SpendgateError):
    """The store cannot be reached or written, so nothing is admitted."""

    code = "store_error"


class BudgetExceeded(SpendgateError):
    """A call was refused unsent because a limit has no room for it."""

    code = "budget_exceeded"


class Unmeterable(BudgetExceeded):
    """A call was refused unsent because its cost cannot be bounded."""

    code = "unmeterable"


class BadRequest(SpendgateError):
    """A request body that is malformed or too large to meter."""

    code = "bad_request"


class DeadlineExceeded(SpendgateError):
    """The run's time is up."""

    code = "deadline_exceeded"
