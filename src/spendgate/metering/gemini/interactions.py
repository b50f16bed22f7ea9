"""Gemini's Interactions API, which has the models and tools of `generateContent` under other names."""

from typing import Any

from spendgate.metering import bodies
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.bounds.media import LONG_CACHE, PromptFindings
from spendgate.metering.gemini.generate import GeminiCall, check_no_camel_case
from spendgate.metering.gemini.usage import GeminiParser, variant_of
from spendgate.metering.replies import ReplyParser, highest, markers, tokens
from spendgate.metering.streams.framing import Framing, ServerSentEvents

_MEDIA = ("image", "audio", "video", "document")
_UNBOUNDED_FIELDS = ("agent", "background", "environment")
# The counts of `generateContent`, by their names here.
_COUNTS = {
    "total_input_tokens": "promptTokenCount",
    "total_cached_tokens": "cachedContentTokenCount",
    "total_tool_use_tokens": "toolUsePromptTokenCount",
    "total_output_tokens": "candidatesTokenCount",
    "total_thought_tokens": "thoughtsTokenCount",
}
_SPLITS = {
    "input_tokens_by_modality": "promptTokensDetails",
    "cached_tokens_by_modality": "cacheTokensDetails",
    "output_tokens_by_modality": "candidatesTokensDetails",
}


class InteractionsCall(GeminiCall):
    TURNS = "input"

    def _parse(self, body: bytes) -> Json:
        self._spelling = {}
        return check_no_camel_case(bodies.parse(body))

    def _unnamed_model(self, fields: Json) -> str:
        return bodies.word(fields, "agent") or super()._unnamed_model(fields)

    def _read(self, fields: Json) -> None:
        self.streamed = bodies.flag(fields, "stream")
        self._config = check_no_camel_case(bodies.setting(fields, "generation_config"))
        self._own_limit = bodies.whole_number(self._config, "max_output_tokens")
        self._thinks = not self._traits.never_reasons
        self._may_speak = bool(fields.get("response_modalities") or fields.get("response_format"))
        self._continues = bodies.word(fields, "previous_interaction_id")
        self._stores = fields.get("store") is not False
        self._variant = variant_of(bodies.word(fields, "service_tier"))
        self._priced(self.model, self._variant)
        for name in _UNBOUNDED_FIELDS:
            if fields.get(name):
                self._no_bound(f"`{name}`", feature=name)
        if fields.get("cache_control"):
            self._found.cache = LONG_CACHE
            self._no_bound("`cache_control`, whose storage is billed by time,", feature="cache_control")
        if fields.get("cached_content") or fields.get("continuation_token"):
            self._found.file("stored content")
        # Earlier turns may have held audio, which has its own rate.
        self._found.audio = bool(self._continues or self._found.unseen)
        for tool in bodies.entries(fields, "tools"):
            self._read_tool(bodies.word(tool, "type"))

    def _scan(self, turns: Any, found: PromptFindings) -> None:
        for node in as_objects(turns):
            if node.get("type") in _MEDIA:
                mime_type = "image/" if node["type"] == "image" else node.get("mime_type")
                self._scan_blob({"data": node.get("data"), "mimeType": mime_type}, found)
            for name in ("content", "result"):
                self._scan(node.get(name), found)

    def _count(self) -> None:
        return None

    def _edits(self, limit: int | None) -> Json:
        return {} if limit is None else {"generation_config": self._config | {"max_output_tokens": limit}}

    def _framing(self) -> Framing | None:
        return ServerSentEvents() if self.streamed else None

    def _parser(self) -> ReplyParser:
        return _InteractionsParser(1, per_query=self._bills_each_query)


class _InteractionsParser(GeminiParser):
    MARKERS = markers(b'"interaction"', b'_call"')

    def whole(self, reply: Json) -> int:
        self.reply_id = as_text(reply.get("id")) or self.reply_id
        self.model = as_text(reply.get("model")) or self.model
        usage = as_object(reply.get("usage"))
        counts = {ours: usage.get(theirs) for theirs, ours in _COUNTS.items()}
        for theirs, ours in _SPLITS.items():
            counts[ours] = [
                {"modality": as_text(part.get("modality")).upper(), "tokenCount": part.get("tokens")}
                for part in as_objects(usage.get(theirs))
            ]
        self._usage = highest(self._usage, counts | {"serviceTier": reply.get("service_tier")})
        searches = (
            each for each in as_objects(usage.get("grounding_tool_count")) if each.get("type") == "google_search"
        )
        self._queries = max(self._queries, sum(tokens(each, "count") for each in searches))
        self.hit_limit = reply.get("status") == "incomplete"
        self.complete = bool(usage) and reply.get("status") != "in_progress"
        steps = as_objects(reply.get("steps") or reply.get("outputs"))
        return sum(step.get("type") == "function_call" for step in steps)

    def event(self, event: Json) -> int:
        if interaction := as_object(event.get("interaction")):
            self.whole(interaction)  # Any tool calls that it repeats were counted as they started.
        step = as_object(event.get("step") or event.get("content"))
        return step.get("type") == "function_call" and as_text(event.get("event_type")).endswith(".start")
