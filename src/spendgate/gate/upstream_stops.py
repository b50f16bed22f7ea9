"""How a gateway tells a run behind it that it refused a call or cut a reply, and how that run reads it."""

from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote, unquote

import msgspec

from spendgate.budgets.records import Line, Outcome
from spendgate.budgets.value import replace
from spendgate.gate.events import StoppedUpstream
from spendgate.metering.bodies import as_object, as_text, decode
from spendgate.metering.failures import CUT

REFUSED = "x-spendgate-refused"  # Why, percent-encoded.
BILLED = "x-spendgate-billed"  # What a reply that it withheld had cost.
LOWERED = "x-spendgate-lowered"  # Of the output limit: "yes", "no", or "maybe" for a stream that began while it waited.
TAIL_BYTES = 8192  # Enough for the error that ends a stream, which may have its message twice.

_LONGEST_REASON = 600
_REFUSAL = ("budget exhausted at step ", "refused at step ")
# What precedes the payload of our exception frame for Bedrock. No JSON has these bytes.
_EXCEPTION = b"\x07\x00\x09exception"
_CHECKSUM_BYTES = 4


def refusal_headers(reason: str, billed: tuple[Line, ...] = ()) -> dict[str, str]:
    headers = {REFUSED: quote(reason[:_LONGEST_REASON], safe=" $'(),;:/", errors="replace")}
    return headers | {BILLED: quote(msgspec.json.encode(billed))} if billed else headers


def read_stop(
    headers: Mapping[str, str], tail: bytes, outcome: Outcome, limit: int
) -> tuple[StoppedUpstream | None, Outcome]:
    """What the upstream did to a call that we sent with this output limit, and the outcome in that light."""
    if REFUSED in headers:
        with suppress(KeyError, msgspec.DecodeError):
            lines = msgspec.json.decode(unquote(headers[BILLED]), type=tuple[Line, ...])
            if lines and all(min(*line.counts, *line.rates, line.nano_usd) >= 0 for line in lines):
                outcome = Outcome("settled", lines)
        return StoppedUpstream(False, unquote(headers[REFUSED])[:_LONGEST_REASON]), outcome
    lowered, message = headers[LOWERED], _last_error(tail)
    if message.startswith((*_REFUSAL, CUT)):
        return StoppedUpstream(message.startswith(CUT), message[:_LONGEST_REASON]), outcome
    is_short = sum(line.output_tokens for line in outcome.lines) < limit
    if outcome.hit_limit and (lowered == "yes" or (lowered == "maybe" and is_short)):
        return StoppedUpstream(True, ""), replace(outcome, hit_limit=False)  # It did not reach our own limit.
    return None, outcome


def _last_error(tail: bytes) -> str:
    """The message of the `error` at the top of a stream's last event. What a model writes is never at the top."""
    if _EXCEPTION in tail:
        event = tail.rpartition(_EXCEPTION)[2][:-_CHECKSUM_BYTES]
    elif tail.endswith(b"]"):  # Gemini's array. An error inside an element is followed by more, and does not decode.
        event = tail[tail.rfind(b'{"error":') : -1]
    else:
        event = tail.rstrip().rpartition(b"\n")[2].removeprefix(b"data:")
    try:
        return as_text(as_object(as_object(decode(event)).get("error")).get("message"))
    except (ValueError, RecursionError):
        return ""
