"""Gemini's embeddings: `embedContent`, `batchEmbedContents`, and Vertex's `predict`. They bill only input."""

from typing import Any

import msgspec

from spendgate.errors import BadRequest
from spendgate.metering import bodies
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.gemini.generate import GeminiCall
from spendgate.metering.gemini.usage import GeminiParser
from spendgate.metering.replies import ReplyParser, tokens

TASK_PROMPT_TOKENS = 16


class GeminiEmbeddingsCall(GeminiCall):
    _generates = False
    _own_limit = 0
    _choices = 0
    _thinks = False

    def _read(self, fields: Json) -> None:
        inputs = bodies.entries(fields, "requests") or bodies.entries(fields, "instances") or [fields]
        self._allowance = TASK_PROMPT_TOKENS * len(inputs)
        for each in inputs:
            if as_text(each.get("model")).rpartition("/")[2] not in ("", self.model):
                raise BadRequest(f"each input must be for the model in the path, {self.model!r}")
            self._scan(each.get("content"), self._found)
            if not each.keys().isdisjoint(("image", "video")):
                self._no_bound("an image or video in `instances`", "Use `embedContent`", "predict")

    def _window(self) -> None:
        return None  # It applies to each input apart, so it does not bound a batch.

    def _count(self) -> tuple[str, Json] | None:
        inputs = as_objects(bodies.decode(self._fields["requests"])) if "requests" in self._fields else []
        contents = [each.get("content") for each in inputs] or list(self._only(("content",)).values())
        if not (contents and self._found.media):
            return None
        return f"{self._request.path.rpartition(':')[0]}:countTokens", {"contents": contents}

    def _edits(self, limit: int | None) -> Json:
        return {}

    def _parser(self) -> ReplyParser:
        return _GeminiEmbeddingsParser(0, per_query=False)


class _GeminiEmbeddings(msgspec.Struct, rename="camel"):
    usage_metadata: Any = None
    predictions: Any = None


class _GeminiEmbeddingsParser(GeminiParser):
    def parse(self, payload: bytes) -> Any:
        reply = msgspec.json.decode(payload, type=_GeminiEmbeddings)  # Skips the vectors, except on Vertex.
        usage = as_object(reply.usage_metadata)
        if reply.predictions:
            embeddings = (as_object(each.get("embeddings")) for each in as_objects(reply.predictions))
            counts = (tokens(as_object(each.get("statistics")), "token_count", required=True) for each in embeddings)
            usage = {"promptTokenCount": sum(counts)}
        return {"usageMetadata": {"promptTokensDetails": usage.get("promptTokenDetails"), **usage}}
