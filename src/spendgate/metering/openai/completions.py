"""OpenAI's legacy Completions, and Mistral's fill-in-the-middle, which has the same fields."""

from spendgate.metering.bodies import Json
from spendgate.metering.openai.chat import ChatCall, ChatParser
from spendgate.metering.replies import ReplyParser, text_after

OPENAI_DEFAULT_LIMIT = 16


class CompletionsCall(ChatCall):
    TURNS = "prompt"
    LEAST_LIMIT = 0  # With `echo`, it scores the prompt and writes nothing.

    def _read(self, fields: Json) -> None:
        super()._read(fields)
        prompts = fields.get("prompt")
        if type(prompts) is list and any(type(prompt) is not int for prompt in prompts):  # Not one list of token ids.
            self._choices *= len(prompts)
            self._answers *= len(prompts)
        if self._own_limit is None and self._is_openai and self._takes_limit:
            self._own_limit = self._limits["max_tokens"] = OPENAI_DEFAULT_LIMIT
        self._names_tier = ""  # The endpoint has no tiers.

    def _limit_field(self) -> str:
        return "max_tokens"

    def _count(self) -> None:
        return None

    def _parser(self) -> ReplyParser:
        return _CompletionsParser(self, self._answers, hides_usage=self._adds_usage)


class _CompletionsParser(ChatParser):
    TEXT = text_after(b'"text')
