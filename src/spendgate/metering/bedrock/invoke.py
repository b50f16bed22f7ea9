"""Bedrock's InvokeModel, whose body is in the format of the model's maker."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from spendgate.errors import Unmeterable
from spendgate.metering import bodies
from spendgate.metering.anthropic.messages import MessagesCall
from spendgate.metering.bedrock.common import BedrockCall, listed_id, model_id
from spendgate.metering.bedrock.converse import ConverseCall
from spendgate.metering.bedrock.frames import EVERY_FRAME
from spendgate.metering.bedrock.usage import PromptParser
from spendgate.metering.bodies import Json
from spendgate.metering.bounds.media import PromptFindings
from spendgate.metering.bounds.work import PricedWork, Work
from spendgate.metering.call import MeteredCall
from spendgate.metering.interface import ReplyReader, Request
from spendgate.metering.quote import MeterState
from spendgate.metering.replies import ReplyParser

DEFAULT_LIMIT = 512  # What Llama and Titan take where a body names none.

_CONFIG = "textGenerationConfig"
# The fields of a body that is only a prompt and its sampling.
_PLAIN_FIELDS = frozenset({
    "prompt", "inputText", "texts", _CONFIG, "max_gen_len", "max_tokens", "temperature", "top_p", "top_k", "stop",
    "dimensions", "normalize", "embeddingTypes", "input_type", "truncate", "embedding_types", "output_dimension",
})  # fmt: skip


class ClaudeInvokeCall(BedrockCall, MessagesCall):
    """Messages, with the model and the streaming in the path and the betas in the body."""

    def _read(self, fields: Json) -> None:
        self._long_context = "context-1m" in str(fields.get("anthropic_beta"))
        super()._read(fields)
        self._read_options()

    def _count(self) -> tuple[str, Json] | None:
        if super()._count() is None:
            return None
        body = base64.b64encode(bodies.encode(self._fields)).decode()
        return self._count_path(), {"input": {"invokeModel": {"body": body}}}

    def _parser(self) -> ReplyParser:
        parser = super()._parser()
        parser.MARKERS = EVERY_FRAME
        return parser


class _PromptCall(BedrockCall):
    """A body that holds one prompt, as Llama's does."""

    TURNS = "prompt"
    LIMIT = "max_gen_len"

    def _read(self, fields: Json) -> None:
        self._read_options()
        self._config = bodies.setting(fields, _CONFIG)
        if self._generates:
            self._own_limit = bodies.whole_number(self._config | fields, self.LIMIT)
        for name in fields.keys() - _PLAIN_FIELDS:
            self._no_bound(f"`{name[:60]}` in the model's own format", "Use Converse", feature="model_fields")

    def _longest_reply(self) -> int | None:
        return DEFAULT_LIMIT

    def _scan(self, turns: Any, found: PromptFindings) -> None:
        """A prompt is only text."""

    def _worst_work(self, input_tokens: int) -> list[PricedWork]:
        return [self._priced_work(self.model, self._tariff, Work(input_tokens, 0, 0, int(self._generates)))]

    def _edits(self, limit: int | None) -> Json:
        return self._limited(limit) if limit is not None and self._generates else {}

    def _limited(self, limit: int) -> Json:
        return {self.LIMIT: limit}

    def reader(self, status: int, headers: Mapping[str, str], limit: int | None) -> ReplyReader:
        self._reply_headers = headers
        return super().reader(status, headers, limit)

    def _parser(self) -> ReplyParser:
        return PromptParser(self._reply_headers, generates=self._generates)


class _MistralPromptCall(_PromptCall):
    LIMIT = "max_tokens"

    def _longest_reply(self) -> int | None:
        return BedrockCall._longest_reply(self)  # Its larger models default to their longest reply.


class _TitanPromptCall(_PromptCall):
    LIMIT = "maxTokenCount"

    def _limited(self, limit: int) -> Json:
        return {_CONFIG: self._config | {self.LIMIT: limit}}


class _TextEmbeddingCall(_PromptCall):
    _generates = False
    _own_limit = 0


_FORMATS: tuple[tuple[re.Pattern[str], type[BedrockCall]], ...] = (
    (re.compile("embed"), _TextEmbeddingCall),
    (re.compile("claude-(?!v2|instant)"), ClaudeInvokeCall),
    (re.compile("nova-(2-)?(micro|lite|pro|premier)"), ConverseCall),
    (re.compile("titan-text"), _TitanPromptCall),
    (re.compile("llama"), _PromptCall),
    (re.compile(r"mistral\."), _MistralPromptCall),
)


def invoke_call(request: Request, state: MeterState, model: str) -> MeteredCall:
    name = listed_id(request, model)
    for family, call_type in _FORMATS:
        if family.search(name):
            return call_type(request, state, model)
    if name.startswith("arn:"):
        advice = request.quirks.unpriced_advice
        raise Unmeterable(f"{model_id(model)!r} does not show its model, so its cost cannot be capped. {advice}")
    raise Unmeterable(f"InvokeModel is not metered in the format of {name!r}, so it was not sent. Use Converse")
