"""Gemini's generateContent, plain and streamed."""

import re
from typing import Any

from spendgate.errors import BadRequest
from spendgate.metering import bodies
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.bounds import Leg, Work
from spendgate.metering.call import Call, lowered_budget
from spendgate.metering.framing import Framing, JsonArray, ServerSentEvents
from spendgate.metering.media import Findings
from spendgate.metering.readers import Tally, markers, text_after, tokens
from spendgate.metering.tariffs import STANDARD, Usage

MAX_CANDIDATES = 1024
TOOL_PROMPT_TOKENS = 250
COMPUTER_USE_TOKENS = 8000
LEAST_THINKING_TOKENS = 512
MOST_THINKING_TOKENS = 32_768
THINKING_FACTOR = 2  # A margin: Google does not promise that `maxOutputTokens` bounds thinking.

_UNTHINKING = ("gemini-1", "gemini-2.0", "gemma-3")
_TRAFFIC_TIERS = {"ON_DEMAND": "standard", "ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}


def _camel(fields: Json) -> Json:
    """Google reads `max_output_tokens` as `maxOutputTokens`, and so must we."""
    if "_" not in "".join(fields):
        return fields
    renamed = {re.sub(r"_([a-z])", lambda found: found[1].upper(), name): value for name, value in fields.items()}
    if len(renamed) < len(fields):
        raise BadRequest("a field is given twice, in camelCase and in snake_case; send one")
    return renamed


def _variant(tier: str) -> str:
    tier = tier.lower().removeprefix("service_tier_")
    return STANDARD if tier in ("standard", "unspecified") else tier


class GeminiCall(Call):
    TURNS = "contents"
    COUNT_FIELD = "totalTokens"

    def _parse(self, body: bytes) -> Json:
        fields = bodies.parse(body)
        self._spelling = dict(zip(renamed := _camel(fields), fields, strict=True))
        return renamed

    def _read(self, fields: Json) -> None:
        self.streamed = self._request.path.endswith(":streamGenerateContent")
        self._config = config = _camel(bodies.setting(fields, "generationConfig"))
        self._own_limit = bodies.whole_number(config, "maxOutputTokens")
        self._choices = bodies.whole_number(config, "candidateCount") or 1
        if self._choices > MAX_CANDIDATES:
            raise BadRequest(f"`candidateCount` must be at most {MAX_CANDIDATES}")
        self._thinking = _camel(bodies.setting(config, "thinkingConfig"))
        self._budget = bodies.whole_number(self._thinking, "thinkingBudget", -1)
        self._thinks = self._budget != 0 and not self._traits.name.startswith(_UNTHINKING)
        if (self._budget or 0) > 0:
            self._minimum = LEAST_THINKING_TOKENS + 1
        self._dear_output = bool(config.get("responseModalities"))
        self._counting = config.get("mediaResolution"), fields.get("cachedContent"), fields.get("continuationToken")

        headers = self._request.headers
        tier = bodies.word(fields, "serviceTier") or headers.get("x-vertex-ai-llm-shared-request-type", "")
        self._variant = _variant(tier)
        self._priced(self.model, self._variant)
        if config.get("routingConfig") or config.get("modelSelectionConfig"):
            self._no_bound("a model that the server picks", "Name the model")
        if fields.get("cachedContent") or fields.get("continuationToken"):
            self._found.file("stored content")
            self._found.audio = self.offers_tools = True
        self._continuation = bool(fields.get("continuationToken"))
        tools = fields.get("tools")
        for tool in [tools] if type(tools) is dict else bodies.entries(fields, "tools"):
            self._read_tool(_camel(tool))
        self._scan(fields.get("systemInstruction"), self._found)

    def _read_tool(self, tool: Json) -> None:
        for kind, value in tool.items():
            if kind in ("functionDeclarations", "computerUse"):
                self.offers_tools = True
                self._allowance += COMPUTER_USE_TOKENS if kind == "computerUse" else TOOL_PROMPT_TOKENS
            elif value is not None:
                self._no_bound(f"the server-side tool {kind[:60]!r}, whose uses Gemini cannot limit,")

    def _scan(self, turns: Any, found: Findings) -> None:
        for node in as_objects(turns):
            if len(node) == 1 and "text" in node:
                continue
            if len(node) == 2 and "role" in node and "parts" in node:
                self._scan(node["parts"], found)
                continue
            part = _camel(node)
            for name in ("inlineData", "fileData"):
                for blob in as_objects(part.get(name)):
                    self._scan_blob(_camel(blob), found)
            if "parts" in part:
                self._scan(part["parts"], found)
            if response := as_object(part.get("functionResponse")):
                self._scan(response.get("parts"), found)

    def _scan_blob(self, blob: Json, found: Findings) -> None:
        data = as_text(blob.get("data"))
        found.changeable |= not data
        if as_text(blob.get("mimeType")).startswith("image/"):
            found.image("gemini-", data)
        else:
            found.file("a PDF, audio, video or file", data)
            found.audio |= blob.get("mimeType") != "application/pdf"

    def _legs_for(self, input_tokens: int) -> list[Leg]:
        outputs = self._choices * (THINKING_FACTOR if self._thinks else 1)
        # A request that is sent as it came may have a thinking budget above its limit.
        beyond = min(max(0, (self._budget or 0) - self._requested), MOST_THINKING_TOKENS) * self._choices
        return [self._leg(self.model, self._tariff, Work(input_tokens, 0, beyond, outputs))]

    def _count(self) -> tuple[str, Json] | None:
        if self._continuation:
            return None
        path = f"{self._request.path.rpartition(':')[0]}:countTokens"
        fields = self._only(("contents", "systemInstruction", "tools", "generationConfig"))
        if "/publishers/" in path:  # Vertex takes the fields as they are, and cannot count a cache.
            return None if "cachedContent" in self._fields else (path, fields)
        fields |= self._only(("toolConfig", "cachedContent"))
        return path, {"generateContentRequest": {"model": f"models/{self.model}", **fields}}

    def _edits(self, limit: int | None) -> Json:
        if limit is None or limit == self._own_limit:
            return {}
        config = self._config | {"maxOutputTokens": limit}
        if self._budget and self._budget > 0:
            budget = lowered_budget(self._budget, limit, LEAST_THINKING_TOKENS)
            config["thinkingConfig"] = self._thinking | {"thinkingBudget": budget}
        return {"generationConfig": config}

    def _spelt(self, fields: Json) -> Json:
        return {self._spelling.get(name, name): value for name, value in fields.items()}

    def _framing(self) -> Framing | None:
        if "alt=sse" in self._request.query:
            return ServerSentEvents()
        return JsonArray() if self.streamed else None

    def _tally(self) -> Tally:
        return _GeminiTally(self._choices, per_query=not self._traits.name.startswith(("gemini-1", "gemini-2")))


class _GeminiTally(Tally):
    MARKERS = markers(b"{")  # Every chunk carries running totals.
    TEXT = text_after(b'"text')

    def __init__(self, candidates: int, *, per_query: bool) -> None:
        self._unfinished, self._per_query = candidates, per_query
        self._usage: Json = {}
        self._queries = 0
        self._has_content = False

    def whole(self, reply: Json) -> int:
        tool_calls = self.event(reply)
        self.complete = True
        return tool_calls

    def event(self, event: Json) -> int:
        tool_calls = 0
        for candidate in as_objects(event.get("candidates")):
            self._has_content = True
            if reason := candidate.get("finishReason"):
                self._unfinished -= 1
                self.hit_limit |= reason == "MAX_TOKENS"
            if grounding := candidate.get("groundingMetadata"):
                queries = as_object(grounding).get("webSearchQueries")
                self._queries = max(self._queries, len(queries) if type(queries) is list else 0)
            for part in as_objects(as_object(candidate.get("content")).get("parts")):
                if "functionCall" in part:  # A call whose arguments are streamed has its name only on the first part.
                    tool_calls += bool(as_object(part["functionCall"]).get("name"))
        usage = as_object(event.get("usageMetadata"))
        if "promptTokenCount" in usage or "candidatesTokenCount" in usage:  # On Vertex, some chunks have no counts.
            self._usage |= usage
            blocked = "promptFeedback" in event and as_object(event["promptFeedback"]).get("blockReason")
            self.complete = self._unfinished <= 0 or bool(blocked)
        if "error" in event and not self._has_content:
            self.complete = True
        return tool_calls

    def running_output(self) -> int:
        answer, thoughts = self._usage.get("candidatesTokenCount", 0), self._usage.get("thoughtsTokenCount", 0)
        return answer + thoughts if type(answer) is int and type(thoughts) is int else 0

    def usages(self) -> list[Usage]:
        usage = self._usage
        prompt = tokens(usage, "promptTokenCount")
        if not prompt:
            raise ValueError("no usage")
        audio_read = self._of("cacheTokensDetails", "AUDIO")
        pictures = self._of("promptTokensDetails", "IMAGE", "VIDEO") - self._of("cacheTokensDetails", "IMAGE", "VIDEO")
        tier = as_text(usage.get("serviceTier")) or _TRAFFIC_TIERS.get(as_text(usage.get("trafficType")))
        return [
            Usage(
                prompt + tokens(usage, "toolUsePromptTokenCount"),
                tokens(usage, "candidatesTokenCount") + tokens(usage, "thoughtsTokenCount"),
                read=tokens(usage, "cachedContentTokenCount"),
                audio_input=max(0, self._of("promptTokensDetails", "AUDIO") - audio_read),
                audio_read=audio_read,
                audio_output=self._of("candidatesTokensDetails", "AUDIO"),
                image_input=max(0, pictures),
                image_output=self._of("candidatesTokensDetails", "IMAGE"),
                searches=self._queries if self._per_query else min(self._queries, 1),
                variant=_variant(tier) if tier else None,
                prompt=prompt,
            )
        ]

    def _of(self, details: str, *modalities: str) -> int:
        parts = as_objects(self._usage.get(details))
        return sum(tokens(part, "tokenCount") for part in parts if part.get("modality") in modalities)
