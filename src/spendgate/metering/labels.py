"""The names that agents give their sub-agents and side calls."""

from collections.abc import Mapping

import msgspec

MAX_LABEL_LENGTH = 60


class _CodexTurn(msgspec.Struct):
    request_kind: str | None = None
    thread_source: str | None = None


def label_from(headers: Mapping[str, str]) -> str:
    if agent := headers.get("x-claude-code-agent-id"):
        label = f"agent {agent}"
    elif turn := headers.get("x-codex-turn-metadata"):
        label = _codex_label(turn)
    elif session := headers.get("x-opencode-session-id"):
        label = f"session {session[-8:]}"  # Each sub-agent has its own, and they differ at the end.
    else:
        return ""
    return "".join(filter(str.isprintable, label[:MAX_LABEL_LENGTH]))


def _codex_label(metadata: str) -> str:
    try:
        turn = msgspec.json.decode(metadata, type=_CodexTurn)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ""
    return " ".join(name for name in (turn.thread_source, turn.request_kind) if name and name not in ("user", "turn"))
