"""OpenAI's embeddings, which bill only input."""

from typing import Any

import msgspec

from spendgate.metering import bodies
from spendgate.metering.bodies import Json
from spendgate.metering.openai.common import OpenAICall, OpenAIParser
from spendgate.metering.pricing.tariffs import TokenUsage
from spendgate.metering.replies import ReplyParser


class EmbeddingsCall(OpenAICall):
    TURNS = "input"

    _generates = False
    _own_limit = 0
    _choices = 0

    def _read(self, fields: Json) -> None:
        self._read_common(fields)
        self._allowance = 8
        inputs = fields.get("input")
        for ids in (inputs, *inputs) if type(inputs) is list else ():
            if type(ids) is list and ids and all(type(token) is int for token in ids):
                self._found.extra_tokens += len(ids) + 2 - len(bodies.encode(ids))

    def _edits(self, limit: int | None) -> Json:
        return {}

    def _parser(self) -> ReplyParser:
        return _EmbeddingsParser(self)


class _Embeddings(msgspec.Struct):
    model: Any = None
    usage: Any = None


class _EmbeddingsParser(OpenAIParser):
    def parse(self, payload: bytes) -> Any:
        return msgspec.structs.asdict(msgspec.json.decode(payload, type=_Embeddings))  # Skips the vectors.

    def whole(self, reply: Json) -> int:
        self._note(reply)
        self.complete = True
        return 0

    def usages(self) -> list[TokenUsage]:
        name = "prompt_tokens" if "prompt_tokens" in self._usage else "total_tokens"
        return [self._read_usage(name, "completion_tokens", generates=False)]
