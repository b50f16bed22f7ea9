"""Which providers reject the gateway's own key, as their answers to calls show."""

import re
import time
from collections.abc import Callable

from aiohttp import web

from spendgate.metering.bodies import Json, as_object, as_objects, as_text, decode

_REPEAT_S = 600.0  # How often the operator is told about the same provider.
_LONGEST_ERROR_BYTES = 65_536  # A longer one repeats the request, and is not worth decoding on the event loop.
_CODES = ("insufficient_quota", "invalid_api_key", "account_deactivated")  # OpenAI's.
_REASONS = ("API_KEY_INVALID", "API_KEY_EXPIRED")  # Google's.
# Anthropic's. Its message about a field of the request starts with the client's name for it, and a colon.
_NO_CREDIT = re.compile(r"Your credit balance is too low[^:]*")


class KeyHealth:
    def __init__(self, report: Callable[[str, str], None]) -> None:
        """`report` takes a provider's name and a sentence about it."""
        self.rejected: set[str] = set()
        self._report = report
        self._reported_at: dict[str, float] = {}

    def answered(self, provider: str, answer: web.StreamResponse) -> None:
        """Given the answer to a call that was sent. A key counts as rejected until a call on it succeeds."""
        if answer.status < 300:
            self.rejected.discard(provider)
        elif answer.status in (401, 402) or any(map(_blames_the_key, _errors(answer))):
            self.rejected.add(provider)
            if time.monotonic() - self._reported_at.get(provider, -_REPEAT_S) >= _REPEAT_S:
                self._reported_at[provider] = time.monotonic()
                self._report(
                    provider,
                    f"{provider} rejects this gateway's key (status {answer.status}), so its calls fail; "
                    "check the account, or put a new key in --env-file and send SIGHUP",
                )

    def forget(self, provider: str) -> None:
        """Its key has been replaced."""
        self.rejected.discard(provider)
        self._reported_at.pop(provider, None)


def _errors(answer: web.StreamResponse) -> list[Json]:
    """The `error` at the top of the body. Google puts that of a stream in a list."""
    body = answer.body if isinstance(answer, web.Response) else None
    if not isinstance(body, bytes) or len(body) > _LONGEST_ERROR_BYTES:
        return []
    try:
        return [as_object(reply.get("error")) for reply in as_objects(decode(body))]
    except (ValueError, RecursionError):
        return []


def _blames_the_key(error: Json) -> bool:
    """Only the provider's own fields count, as any other part of an error may repeat what a client sent."""
    return (
        as_text(error.get("code")) in _CODES
        or any(as_text(detail.get("reason")) in _REASONS for detail in as_objects(error.get("details")))
        or bool(_NO_CREDIT.fullmatch(as_text(error.get("message"))))
    )
