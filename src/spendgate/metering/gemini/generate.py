"""Gemini's generateContent: the request."""

import re
from typing import Any

from spendgate.errors import BadRequest
from spendgate.metering import bodies
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.bounds.media import PromptFindings
from spendgate.metering.bounds.work import (
    GEMINI_THINKING_FACTOR,
    SEARCH_RESULT_TOKENS,
    SERVER_PASSES,
    PricedWork,
    Work,
    lowered_budget,
)
from spendgate.metering.call import MeteredCall
from spendgate.metering.features import feature_name
from spendgate.metering.gemini.usage import GROUNDED_PROMPT_NANO, QUERY_NANO, GeminiParser, variant_of
from spendgate.metering.replies import ReplyParser
from spendgate.metering.streams.framing import Framing, JsonArray, ServerSentEvents

MAX_CANDIDATES = 1024
TOOL_PROMPT_TOKENS = 250
COMPUTER_USE_TOKENS = 8000
LEAST_THINKING_TOKENS = 512
MOST_THINKING_TOKENS = 32_768
SEARCH_QUERIES = 20  # A margin: a request cannot limit how often Gemini searches.

_TOOL_NAMES = {"functionDeclarations": "function", "googleSearchRetrieval": "google_search"}
_FILLS_WINDOW = ("url_context", "code_execution")  # They have no fee, and their results are billed as input.


def _camel(fields: Json) -> Json:
    """Google reads `max_output_tokens` as `maxOutputTokens`, and so must we."""
    if "_" not in "".join(fields):
        return fields
    renamed = {re.sub(r"_([a-z])", lambda found: found[1].upper(), name): value for name, value in fields.items()}
    if len(renamed) < len(fields):
        raise BadRequest("a field is given twice, in camelCase and in snake_case; send one")
    bodies.check_names(renamed.keys())
    return renamed


def check_no_camel_case(fields: Json) -> Json:
    """For an API that is written in snake_case, where Google may read camelCase as well."""
    if name := next((name for name in fields if name != name.lower()), None):
        raise BadRequest(f"`{name[:60]}` must be spelt in snake_case")
    return fields


class GeminiCall(MeteredCall):
    TURNS = "contents"
    COUNT_FIELD = "totalTokens"

    _budget: int | None = None
    _searches = False
    _result_tokens = 0  # What its server-side tools may add to the input.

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
        self._thinks = self._budget != 0 and not self._traits.never_reasons
        if (self._budget or 0) > 0:
            self._minimum = LEAST_THINKING_TOKENS + 1
        self._may_speak = bool(config.get("responseModalities"))
        self._counting = config.get("mediaResolution"), fields.get("cachedContent"), fields.get("continuationToken")

        headers = self._request.headers
        tier = bodies.word(fields, "serviceTier") or headers.get("x-vertex-ai-llm-shared-request-type", "")
        self._variant = variant_of(tier)
        self._priced(self.model, self._variant)
        if config.get("routingConfig") or config.get("modelSelectionConfig"):
            self._no_bound("a model that the server picks", "Name the model", "routing_config")
        if fields.get("cachedContent") or fields.get("continuationToken"):
            self._found.file("stored content")
            self._found.audio = self.offers_tools = True
        self._continuation = bool(fields.get("continuationToken"))
        tools = fields.get("tools")
        for tool in [tools] if type(tools) is dict else bodies.entries(fields, "tools"):
            for kind, value in _camel(tool).items():
                if value is not None:
                    self._read_tool(kind)
        self._scan(fields.get("systemInstruction"), self._found)

    def _read_tool(self, name: str) -> None:
        kind = _TOOL_NAMES.get(name) or feature_name(name)  # As the Interactions API spells it.
        if kind in ("function", "computer_use"):
            self.offers_tools = True
            self._allowance += COMPUTER_USE_TOKENS if kind == "computer_use" else TOOL_PROMPT_TOKENS
        elif kind in ("google_search", "file_search"):
            self._searches |= kind == "google_search"
            self._result_tokens += SEARCH_RESULT_TOKENS
        elif kind in _FILLS_WINDOW and kind not in self._state.prices.allowed and (window := self._window()):
            self._result_tokens += window
        else:
            self._no_bound(f"the server-side tool {name[:60]!r}, whose uses Gemini cannot limit,", feature=kind)

    @property
    def _bills_each_query(self) -> bool:
        return not self._traits.name.startswith(("gemini-1", "gemini-2"))

    def _scan(self, turns: Any, found: PromptFindings) -> None:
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

    def _scan_blob(self, blob: Json, found: PromptFindings) -> None:
        data = as_text(blob.get("data"))
        found.changeable |= not data
        if as_text(blob.get("mimeType")).startswith("image/"):
            found.image("gemini-", data)
        else:
            found.file("a PDF, audio, video or file", data)
            found.audio |= blob.get("mimeType") != "application/pdf"

    def _worst_work(self, input_tokens: int) -> list[PricedWork]:
        outputs = self._choices * (GEMINI_THINKING_FACTOR if self._thinks or self._result_tokens else 1)
        # A request that is sent as it came may have a thinking budget above its limit.
        beyond = min(max(0, (self._budget or 0) - self._requested), MOST_THINKING_TOKENS) * self._choices
        work = Work(input_tokens, 0, beyond, outputs)
        if self._result_tokens:
            queries, fee_nano = (SEARCH_QUERIES, QUERY_NANO) if self._bills_each_query else (1, GROUNDED_PROMPT_NANO)
            fees_nano = queries * max(fee_nano, self._tariff.search_nano) * self._searches
            read = (1 + SERVER_PASSES) * input_tokens + self._result_tokens
            work = Work(read * self._choices, self._choices, beyond, outputs, fees_nano * self._choices)
        return [self._priced_work(self.model, self._tariff, work)]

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

    def _parser(self) -> ReplyParser:
        return GeminiParser(self._choices, per_query=self._bills_each_query)
