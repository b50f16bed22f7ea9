"""Which failed calls are free. Any other may have been billed, and is charged its hold."""

import re

from spendgate.budgets.records import ASSUMED, REJECTED, Outcome
from spendgate.metering.bodies import as_object, as_text, decode

COST_NOTHING = "it cost nothing"  # Ends the message of a 502 for a call that a spendgate did not send.
WITHHELD = "the reply is withheld"  # Ends the error that a spendgate streams in place of a reply that was billed.
CUT = "spendgate cut "  # Begins the one that ends a reply which passed its limit.

# The server turned the call down, or a CDN in front of it could not connect.
_FREE_FAULTS = (500, 501, 503, 521, 522, 523, 525, 526, 529)
_UNFINISHED = re.compile(
    rf"time[d_ ]*out|deadline|broke off|status (?:408|499|502|504|52[04])|{CUT}|{WITHHELD}".encode(), re.IGNORECASE
)
_USAGE = re.compile(rb'"usage\w*": ?\{')


def failed_call(status: int, body: bytes, uncertain: tuple[int, ...], billed_errors: str) -> Outcome:
    """The outcome of a reply that is not a success. `uncertain` are the statuses under 500 that may follow work."""
    if status == 400 and billed_errors and re.search(billed_errors.encode(), body):
        return ASSUMED
    if status in _FREE_FAULTS or (300 <= status < 500 and status not in uncertain):
        return REJECTED
    try:
        reply = as_object(decode(body))
    except (ValueError, RecursionError):
        return ASSUMED
    message = as_text((as_object(reply.get("error")) or reply).get("message"))
    return REJECTED if message.endswith(COST_NOTHING) else ASSUMED


def is_rejection(event: bytes) -> bool:
    """Whether a stream that held only this event was turned down, rather than abandoned while the model worked."""
    try:
        fields = as_object(decode(event))
    except (ValueError, RecursionError):
        return False
    is_error = fields.get("error") or fields.get("type") in ("error", "response.failed")
    return bool(is_error) and not _UNFINISHED.search(event) and not _USAGE.search(event)
