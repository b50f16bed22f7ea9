"""OpenAI Chat Completions, and the servers that imitate it."""

from spendgate.budgets.value import replace
from spendgate.errors import BadRequest
from spendgate.metering import bodies
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.bounds.work import SEARCH_RESULT_TOKENS, Work, lowered_budget
from spendgate.metering.openai.common import PREVIEW_SEARCH_NANO, OpenAICall, OpenAIParser
from spendgate.metering.pricing.book import MAX_OUTPUT_TOKENS
from spendgate.metering.pricing.tariffs import TokenUsage
from spendgate.metering.replies import HIDDEN, ReplyParser, markers, text_after

MAX_CHOICES = 1024
TOOL_PROMPT_TOKENS = 1000  # The model behind a compatible server may be Claude.
LEAST_THINKING_TOKENS = 1024

_LIMITS = ("max_tokens", "max_completion_tokens")
_THINKING_BUDGETS = (("thinking", "budget_tokens"), ("reasoning", "max_tokens"))  # LiteLLM's, and OpenRouter's.
_EVERY_EVENT = markers(b"{", rb"DONE\]")
# Some servers let one of the others win.
_ALL_LIMITS = frozenset((*_LIMITS, "n_predict", "max_new_tokens", "max_output_tokens"))


class ChatCall(OpenAICall):
    TURNS = "messages"
    COUNTS_AS_TEXT = True
    LEAST_LIMIT = 1

    _answers = 1  # The choices that the reply shows, where `best_of` makes more.
    search_nano = 0

    def _read(self, fields: Json) -> None:
        self._read_common(fields)
        self._read_tier(fields)
        self._read_limits(fields)
        if "n" in fields or "best_of" in fields:
            self._answers = bodies.whole_number(fields, "n") or 1
            self._choices = max(self._answers, bodies.whole_number(fields, "best_of") or 1)
        if self._choices > MAX_CHOICES:
            raise BadRequest(f"`n` must be at most {MAX_CHOICES}")
        self._predicted = len(self._fields["prediction"]) if fields.get("prediction") else 0
        self._stream_options = bodies.setting(fields, "stream_options")
        if fields.get("audio") or fields.get("modalities") not in (None, ["text"]):
            self._may_speak = True
            self._takes_audio(self._found)
        tools = bodies.entries(fields, "tools")
        self.offers_tools = bool(tools or fields.get("functions"))
        if self.offers_tools or fields.get("response_format"):
            self._allowance += TOOL_PROMPT_TOKENS // 4 if self._is_openai else TOOL_PROMPT_TOKENS
        for tool in tools:
            if mark := tool.get("cache_control"):
                self._found.cache_mark(mark)
            if tool.get("type") not in ("function", "custom") and "function" not in tool:
                self._server_side(bodies.word(tool, "type"))
            elif tool.get("type") == "builtin_function":  # Moonshot's search has the shape of a function.
                self._server_side("builtin_function")
        if self._traits.searches or fields.get("web_search_options") is not None:
            self._read_search()

    def _server_side(self, kind: str) -> None:
        self._no_bound(f"the server-side tool {kind!r}", feature=kind)

    def _read_search(self) -> None:
        if self._traits.searches or self._is_openai:
            if not self._tariff.request_nano:  # Else the fee for each request is for the search.
                is_preview = not self._traits.name.startswith("gpt-5")
                self.search_nano = PREVIEW_SEARCH_NANO if is_preview else self._tariff.search_nano
        else:  # A proxy turns it into the model's own search tool, with uses that we cannot limit.
            self._no_bound(f"`web_search_options` on {self.model!r}", feature="web_search_options")

    def _read_limits(self, fields: Json) -> None:
        self._limits = {}
        for name in _ALL_LIMITS.intersection(fields):
            if (limit := bodies.whole_number(fields, name, self.LEAST_LIMIT)) is not None:
                self._limits[name] = limit
                if name in _LIMITS or self._request.uneditable:
                    self._own_limit = max(self._own_limit or 0, limit)  # Servers differ on which of the two wins.
        if "min_tokens" in fields:
            self._minimum = max(self._minimum, bodies.whole_number(fields, "min_tokens", 0) or 0)
        # `enable_thinking` and `thinking_budget` are Alibaba's. Grok, Gemini and Sonar reason on regardless.
        takes_switches = self._traits.open_weight
        if fields.get("reasoning_effort") == "none" or (takes_switches and fields.get("enable_thinking") is False):
            self._reasoning_tokens = 0
        elif takes_switches and "thinking_budget" in fields:  # It is apart from the limit.
            budget = bodies.whole_number(fields, "thinking_budget", -1) or 0
            self._reasoning_tokens = min(budget, MAX_OUTPUT_TOKENS) if budget > 0 else self._reasoning_tokens
        self._budgets = []
        for name, key in _THINKING_BUDGETS:
            if name in fields and type(fields[name]) is dict and bodies.whole_number(fields[name], key, 0):
                self._budgets.append((name, key, bodies.setting(fields, name)))
                self._minimum = max(self._minimum, LEAST_THINKING_TOKENS + 1)

    def _work(self, input_tokens: int) -> Work:
        outputs = self._choices * self._thinking_factor
        if self.search_nano:
            input_tokens += SEARCH_RESULT_TOKENS
        # Rejected predictions are billed as output, and it is not promised that the limit stops them.
        return Work(input_tokens, 0, self._predicted * self._choices, outputs, self.search_nano)

    def _count(self) -> tuple[str, Json] | None:
        """Chat has no counting endpoint, so the one for Responses counts the request's JSON as plain text."""
        quirks, found = self._request.quirks, self._found
        if found.media or found.audio or not (quirks.is_openai or (self._is_openai and not quirks.listed)):
            return None
        return "/responses/input_tokens", {"model": self.model, "input": bodies.as_json_string(self._fields)}

    def _limit_field(self) -> str:
        # OpenAI's reasoning models refuse the old name; Ollama ignores the new one, and Mistral refuses it.
        return self._request.quirks.limit_field or ("max_completion_tokens" if self._is_openai else "max_tokens")

    def _edits(self, limit: int | None) -> Json:
        edits = self._tier_edits(limit)
        if self._adds_usage:
            edits["stream_options"] = self._stream_options | {"include_usage": True}
        if limit is None:
            return edits
        for name, own_limit in self._limits.items():
            edits[name] = min(own_limit, limit)
        if self._own_limit is None:
            edits[self._limit_field()] = limit
        for name, key, thinking in self._budgets:
            edits[name] = thinking | {key: lowered_budget(thinking[key], limit, LEAST_THINKING_TOKENS)}
        return edits

    @property
    def _adds_usage(self) -> bool:
        may_ask = self._request.quirks.takes_stream_options and not self._request.uneditable
        return self.streamed and may_ask and self._stream_options.get("include_usage") is not True

    def _parser(self) -> ReplyParser:
        return ChatParser(self, self._answers, hides_usage=self._adds_usage)


class ChatParser(OpenAIParser):
    MARKERS = markers(rb'_(?:tokens"|calls?"|reason": ?")', b'error"', rb"DONE\]")
    TEXT = text_after(rb'"(?:content|reasoning_content|reasoning|arguments)')

    def __init__(self, call: ChatCall, choices: int, *, hides_usage: bool) -> None:
        super().__init__(call)
        self._unfinished, self._hides_usage = choices, hides_usage
        self._search_nano, self._one_choice = call.search_nano, choices == 1
        self._failed = self._outdated = False
        self._tool_ids: dict[tuple[str, str], str] = {}

    def whole(self, reply: Json) -> int:
        self._note(reply)
        self.complete = True
        tool_calls = 0
        for choice in as_objects(reply.get("choices")):
            self.hit_limit |= choice.get("finish_reason") == "length"
            message = as_object(choice.get("message"))
            if self._one_choice and "usage" in choice:
                self._note_usage(choice["usage"])
            tool_calls += len(as_objects(message.get("tool_calls"))) or bool(message.get("function_call"))
        return tool_calls

    def event(self, event: Json) -> int:
        self._note(event)
        self._failed |= bool(event.get("error"))
        choices = as_objects(event.get("choices"))
        tool_calls = 0
        # Groq and Moonshot report it unasked, each in a place of its own.
        has_usage = "x_groq" in event and self._note_usage(as_object(event["x_groq"]).get("usage"))
        has_usage |= bool(event.get("usage"))
        for choice in choices:
            if "usage" in choice and self._one_choice:
                has_usage |= self._note_usage(choice["usage"])
            if reason := choice.get("finish_reason"):
                self._unfinished -= 1
                self.hit_limit |= reason == "length"
            delta = as_object(choice.get("delta"))
            if self._usage:
                self._outdated |= any(value for name, value in delta.items() if name != "role") or bool(
                    choice.get("text")
                )
            for call in as_objects(delta.get("tool_calls") or delta.get("function_call")):
                tool_calls += self._starts(call, str(choice.get("index")))
        if not has_usage:
            return tool_calls
        # Some servers repeat a running usage on every chunk, so it is final only once the choices have ended.
        self.complete = self._unfinished <= 0 or self._failed
        self._outdated = False
        if not self.complete:
            self.MARKERS = _EVERY_EVENT  # Anything written from here on is missing from this usage.
        return HIDDEN if self._hides_usage and not choices and not event.get("error") else tool_calls

    def _starts(self, call: Json, choice: str) -> bool:
        """Most servers number their calls. Some give all the same number, and tell them apart by id."""
        key, call_id = (choice, str(call.get("index"))), as_text(call.get("id"))
        known = self._tool_ids.get(key)
        named = bool(as_object(call.get("function")).get("name"))
        if known is not None and not (named and (call_id != known if call_id else "index" not in call)):
            return False
        self._tool_ids[key] = call_id
        return True

    def done(self) -> None:
        self.complete |= not (self._failed or self._outdated)

    def running_output(self) -> int:
        output = self._usage.get("completion_tokens")
        return output if type(output) is int else 0

    def usages(self) -> list[TokenUsage]:
        usage = self._read_usage("prompt_tokens", "completion_tokens")
        return [replace(usage, searches=1, search_nano=self._search_nano) if self._search_nano else usage]
