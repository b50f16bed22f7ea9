"""Gemini's generateContent: the reply."""

from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.pricing.tariffs import STANDARD, TokenUsage
from spendgate.metering.replies import ReplyParser, highest, markers, text_after, tokens

# Search fees, for a model whose price names none.
QUERY_NANO = 14_000_000
GROUNDED_PROMPT_NANO = 35_000_000  # Before Gemini 3, one fee covers all the queries of a call.

_TRAFFIC_TIERS = {"ON_DEMAND": "standard", "ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}


def variant_of(tier: str) -> str:
    tier = tier.lower().removeprefix("service_tier_")
    return STANDARD if tier in ("standard", "unspecified") else tier


class GeminiParser(ReplyParser):
    MARKERS = markers(b"{")  # Every chunk carries running totals.
    TEXT = text_after(b'"text')

    def __init__(self, candidates: int, *, per_query: bool) -> None:
        self._unfinished, self._per_query = candidates, per_query
        self._usage: Json = {}
        self._queries = 0
        self._query_texts: set[tuple[int, str]] = set()  # With the place of the candidate that made each.
        self._has_content = False

    def whole(self, reply: Json) -> int:
        tool_calls = self.event(reply)
        self.complete = True
        return tool_calls

    def event(self, event: Json) -> int:
        tool_calls = 0
        for at, candidate in enumerate(as_objects(event.get("candidates"))):
            self._has_content = True
            if reason := candidate.get("finishReason"):
                self._unfinished -= 1
                self.hit_limit |= reason == "MAX_TOKENS"
            if grounding := candidate.get("groundingMetadata"):
                self._note_queries(as_object(grounding), at)
            for part in as_objects(as_object(candidate.get("content")).get("parts")):
                if "functionCall" in part:  # A call whose arguments are streamed has its name only on the first part.
                    tool_calls += bool(as_object(part["functionCall"]).get("name"))
        self.model = as_text(event.get("modelVersion")) or self.model
        self.reply_id = as_text(event.get("responseId")) or self.reply_id
        usage = as_object(event.get("usageMetadata"))
        if "promptTokenCount" in usage or "candidatesTokenCount" in usage:  # On Vertex, some chunks have no counts.
            self._usage = highest(self._usage, usage)
            blocked = "promptFeedback" in event and as_object(event["promptFeedback"]).get("blockReason")
            self.complete = self._unfinished <= 0 or bool(blocked)
        if "error" in event and not self._has_content:
            self.complete = True
        return tool_calls

    def _note_queries(self, grounding: Json, candidate: int) -> None:
        """Each distinct query is billed. A chunk may repeat the earlier ones, or name only its own."""
        for name in ("webSearchQueries", "imageSearchQueries"):
            if type(queries := grounding.get(name)) is list:
                self._query_texts.update((candidate, query) for query in map(as_text, queries) if query)
        self._queries = len(self._query_texts)

    def running_output(self) -> int:
        answer, thoughts = self._usage.get("candidatesTokenCount", 0), self._usage.get("thoughtsTokenCount", 0)
        return answer + thoughts if type(answer) is int and type(thoughts) is int else 0

    def usages(self) -> list[TokenUsage]:
        usage = self._usage
        prompt = tokens(usage, "promptTokenCount")
        self.note_cost(usage)
        if not prompt:
            raise ValueError("no usage")
        audio_read = self._of("cacheTokensDetails", "AUDIO")
        pictures = self._of("promptTokensDetails", "IMAGE", "VIDEO") - self._of("cacheTokensDetails", "IMAGE", "VIDEO")
        tier = as_text(usage.get("serviceTier")) or _TRAFFIC_TIERS.get(as_text(usage.get("trafficType")))
        return [
            TokenUsage(
                prompt + tokens(usage, "toolUsePromptTokenCount"),
                tokens(usage, "candidatesTokenCount") + tokens(usage, "thoughtsTokenCount"),
                read=tokens(usage, "cachedContentTokenCount"),
                audio_input=max(0, self._of("promptTokensDetails", "AUDIO") - audio_read),
                audio_read=audio_read,
                audio_output=self._of("candidatesTokensDetails", "AUDIO"),
                image_input=max(0, pictures),
                image_output=self._of("candidatesTokensDetails", "IMAGE"),
                searches=self._queries if self._per_query else min(self._queries, 1),
                search_nano=QUERY_NANO if self._per_query else GROUNDED_PROMPT_NANO,
                variant=variant_of(tier) if tier else None,
                prompt=prompt,
            )
        ]

    def _of(self, details: str, *modalities: str) -> int:
        parts = as_objects(self._usage.get(details))
        return sum(tokens(part, "tokenCount") for part in parts if part.get("modality") in modalities)
