"""The reported sizes of earlier requests, so that a request which extends one is bounded only on what is new."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from threading import Lock
from typing import Any, NamedTuple

from msgspec import Raw

from spendgate.budgets.value import Value
from spendgate.metering.bodies import decode, encode
from spendgate.metering.recent import Recent

MAX_UNREAD_BYTES = 8 * 1024 * 1024
MAX_UNREAD_PROMPTS = 256
MAX_PARTS = 256
DIGEST_BYTES = 16

_MAY_OMIT_INPUT = ("tool_choice", "toolConfig", "truncate_prompt_tokens")  # With these, a server may bill less of it.
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")


class Prompt(Value, frozen=True):
    scope: bytes  # Whatever changes how the same turns are counted: host, model, some settings.
    continues: str  # The stored reply that it goes on from.
    fields: Mapping[str, Raw]
    turns_field: str
    size: int


class Outline(NamedTuple):
    """A prompt, normalised. Turns must extend in order; the other parts (tools, system text) may come in any."""

    turns: list[Any]
    sizes: list[int]
    digests: list[bytes]  # Of each prefix of the turns.
    parts: list[tuple[bytes, int]]  # Digest and size.


class Extension(NamedTuple):
    known_tokens: int
    new_turns: list[Any]
    new_turn_bytes: int
    new_part_bytes: int


class History:
    """Normalising costs more than the rest of a call, so a prompt stays unread until some call is short of room."""

    def __init__(self) -> None:
        self._sizes: Recent[bytes, tuple[int, bytes]] = Recent(2048)
        self._unread: deque[tuple[Prompt, int]] = deque()
        self._unread_bytes = 0
        self._lock = Lock()

    def remember(self, prompt: Prompt, tokens: int, known: Outline | None = None) -> None:
        if known is not None:
            if known.digests:
                parts = b"".join(digest for digest, _ in known.parts[:MAX_PARTS])
                self._sizes.put(known.digests[-1], (tokens, parts))
            return
        with self._lock:
            self._unread.append((prompt, tokens))
            self._unread_bytes += prompt.size
            while self._unread_bytes > MAX_UNREAD_BYTES or len(self._unread) > MAX_UNREAD_PROMPTS:
                self._unread_bytes -= self._unread.popleft()[0].size

    def extension(self, new: Outline) -> Extension | None:
        """What this prompt adds to the longest earlier one that it extends."""
        with self._lock:
            unread, self._unread, self._unread_bytes = self._unread, deque(), 0
            for prompt, tokens in unread:
                self.remember(prompt, tokens, outline(prompt))
        for shared in range(len(new.digests), 0, -1):
            if earlier := self._sizes.get(new.digests[shared - 1]):
                tokens, parts = earlier
                had = Counter(parts[at : at + DIGEST_BYTES] for at in range(0, len(parts), DIGEST_BYTES))
                new_part_bytes = 0
                for digest, size in new.parts:
                    had[digest] -= 1
                    new_part_bytes += size if had[digest] < 0 else 0
                return Extension(tokens, new.turns[shared:], sum(new.sizes[shared:]), new_part_bytes)
        return None


def outline(prompt: Prompt) -> Outline:
    result = Outline([], [], [], [])
    omitted = encode((prompt.continues, {name: prompt.fields.get(name) for name in _MAY_OMIT_INPUT}))
    chain = blake2b(prompt.scope + omitted, digest_size=DIGEST_BYTES)
    try:
        for name, raw in prompt.fields.items():
            value = decode(raw)
            if name == prompt.turns_field:
                for turn in _flattened(value):
                    chain.update(text := encode(turn))
                    result.turns.append(turn)
                    result.sizes.append(len(text))
                    result.digests.append(chain.digest())
            elif type(value) in (str, list, dict):
                for part in _blocks(value):
                    text = encode((name, part))
                    result.parts.append((blake2b(text, digest_size=DIGEST_BYTES).digest(), len(text)))
    except RecursionError:
        return Outline([], [], [], [])
    return result


def _flattened(turns: Any) -> Iterator[Any]:
    """Each message's envelope and then its blocks, so that a block added to the last message is an extension too."""
    for turn in turns if type(turns) is list else [turns]:
        key = "parts" if type(turn) is dict and "parts" in turn else "content"
        if type(turn) is dict and type(turn.get(key)) in (str, list):
            yield _normal({**turn, key: None})
            yield from _blocks(turn[key])
        else:
            yield _normal(turn)


def _blocks(content: Any) -> list[Any]:
    # Agents turn a string into one text block while a cache marker rests on it, and back again afterwards.
    if type(content) is str:
        return [{"text": content, "type": "text"}]
    return [_normal(block) for block in (content if type(content) is list else [content])]


def _normal(block: Any) -> Any:
    if type(block) is not dict:
        return block
    normal = {key: block[key] for key in sorted(block) if key not in _CACHE_MARKS}
    if type(normal.get("content")) in (str, list):
        normal["content"] = _blocks(normal["content"])
    return normal
