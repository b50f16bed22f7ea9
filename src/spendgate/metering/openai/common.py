"""What OpenAI's endpoints share, with the servers that imitate them."""

import re
from functools import lru_cache
from typing import Any

from spendgate.metering import bodies
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.bounds.media import AUDIO_BASE64_PER_TOKEN, LONG_CACHE, SHORT_CACHE, PromptFindings
from spendgate.metering.bounds.work import GEMINI_THINKING_FACTOR, PricedWork, Work
from spendgate.metering.call import MeteredCall
from spendgate.metering.models import traits
from spendgate.metering.pricing.tariffs import ANY_VARIANT, STANDARD, TokenUsage
from spendgate.metering.replies import ReplyParser, highest, tokens

MAX_FALLBACKS = 16
LEAST_REASONING_TOKENS = 128  # A reasoning model may answer a smaller limit with a 400.
PREVIEW_SEARCH_NANO = 25_000_000
MISTRAL_STANDARD_TIER = "standard_only"

_TIERS = dict.fromkeys(("default", "standard", "standard_only", "on_demand"), STANDARD) | {"auto": ANY_VARIANT}
_TEXT_BLOCKS = ("text", "input_text", "output_text")
_REFERENCES = frozenset(
    ("file", "file_id", "file_url", "file_data", "document_url", "video_url", "audio_url", "input_audio", "source")
)
# Fields of compatible servers that add work, or change the request after we have read it.
_UNBOUNDED_FIELDS = frozenset({
    "plugins", "preset", "extra_body", "chat_template", "prompt_id", "search_parameters", "search_settings",
    "enable_search", "enable_code_interpreter", "compound_custom", "safety_model", "guardrails", "agent_count",
    "deferred", "venice_parameters", "providerOptions", "data_sources", "dataSources", "agent", "agent_reference",
})  # fmt: skip
_FALLBACK_FIELDS = frozenset(("models", "fallbacks", "context_window_fallbacks", "content_policy_fallbacks"))
_OTHER_NAMES = {
    "prompt_tokens": ("input_tokens", "output_tokens"),
    "input_tokens": ("prompt_tokens", "completion_tokens"),
}
_CACHED_COUNTS = ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens")  # DeepSeek, Moonshot, Mistral.
_UNBOUNDED_MODELS = re.compile(r":(online)|@(preset)/|(deep-research)|(?:^|/)(compound)|(multi-agent)")


def _adds_work(name: str, value: object) -> bool:
    """Whether one of `_UNBOUNDED_FIELDS` is switched on."""
    settings = as_object(value)
    if name == "venice_parameters":
        return any(
            settings.get(key) not in (None, False, "off")
            for key in ("enable_web_search", "enable_web_scraping", "enable_x_search", "character_slug")
        )
    if name == "providerOptions":  # Vercel's gateway takes fallback models here.
        return bool(as_object(settings.get("gateway")).get("models"))
    if name == "plugins" and type(value) is list:
        return any(as_object(plugin).get("enabled") is not False for plugin in value)
    if name == "search_parameters" and type(value) is dict:
        return settings.get("mode") != "off"
    return bool(value)


@lru_cache(maxsize=512)
def _unbounded_feature(model: str) -> str:
    found = _UNBOUNDED_MODELS.search(model.lower())
    return found[found.lastindex or 0] if found else ""


class OpenAICall(MeteredCall):
    _names_tier = ""  # The tier that we write in.
    fallbacks: tuple[str, ...] = ()

    def _read_common(self, fields: Json) -> None:
        self._is_openai = self._request.quirks.is_openai or self._traits.openai
        if self._traits.reasons:
            self._minimum = LEAST_REASONING_TOKENS
        self.streamed = bodies.flag(fields, "stream")
        for name in () if _UNBOUNDED_FIELDS.isdisjoint(fields) else fields:
            if name in _UNBOUNDED_FIELDS and _adds_work(name, fields[name]):
                self._no_bound(f"`{name}`", feature=name)
        if not _FALLBACK_FIELDS.isdisjoint(fields):
            self._read_fallbacks(fields)
        for model in (self.model, *self.fallbacks):
            if feature := _unbounded_feature(model):
                self._no_bound(f"the searches or tools that {model!r} runs unasked", "Use another model", feature)

    def _read_tier(self, fields: Json) -> None:
        tier, standard_tier = bodies.word(fields, "service_tier"), self._request.quirks.standard_tier
        is_mistral = "stral" in self._traits.name
        if is_mistral and not (self._request.quirks.listed or self._traits.open_weight):
            standard_tier = MISTRAL_STANDARD_TIER
        if tier == "auto" and (standard_tier or is_mistral):
            self._variant = tier  # At Mistral it asks for priority, whose price is not listed.
        elif tier not in ("", "auto"):
            self._variant = _TIERS.get(tier, tier)
        elif self._is_openai and self._takes_limit and self._request.quirks.takes_service_tier:
            # Left to the account, the tier could be any. Other servers have no such setting, and may reject the field.
            tier = self._state.service_tier
            self._variant, self._names_tier = _TIERS.get(tier, tier), "" if tier == "auto" else tier
        else:
            self._names_tier = standard_tier
        if self._variant != STANDARD:
            self._priced(self.model, self._variant)
        # Newer models write to the cache unasked, and proxies add markers of their own.
        self._found.cache = SHORT_CACHE
        if options := fields.get("prompt_cache_options") or fields.get("cache_control"):
            self._found.cache_mark(options)

    def _read_fallbacks(self, fields: Json) -> None:
        for name in sorted(_FALLBACK_FIELDS):
            if not (models := fields.get(name)):
                continue
            if type(models) is list and len(models) <= MAX_FALLBACKS and all(type(model) is str for model in models):
                named = [bodies.word({name: model}, name) for model in models]
                self.fallbacks += tuple(model for model in named if model != self.model)
            else:
                self._no_bound(f"`{name}` in this form", f"List up to {MAX_FALLBACKS} model names", name)

    def _tier_edits(self, limit: int | None) -> Json:
        tier = self._names_tier if self._request.quirks.takes_service_tier else ""
        return {"service_tier": tier} if tier and (limit is not None or self._variant != STANDARD) else {}

    @property
    def _thinking_factor(self) -> int:
        thinks = self._reasoning_tokens and not self._traits.never_reasons
        return GEMINI_THINKING_FACTOR if thinks and self._traits.name.startswith("gemini-") else 1

    def _work(self, input_tokens: int) -> Work:
        return Work(input_tokens, 0, 0, self._choices)

    def _worst_work(self, input_tokens: int) -> list[PricedWork]:
        worst = [self._priced_work(self.model, self._tariff, self._work(input_tokens))]
        for model in self.fallbacks:  # A failed attempt may be billed too, and each model has its own tokenizer.
            work = self._work(max(input_tokens, self._prompt.visible_tokens))
            worst.append(self._priced_work(model, self._priced(model, self._variant), work))
        return worst

    def fallback_named(self, reported: str) -> str:
        """The listed fallback that a reply names, or the dearest if its name has no price. Empty for any other."""
        name = traits(reported[: bodies.MAX_NAME_LENGTH]).name
        if name == self._traits.name:
            return ""
        if model := next((model for model in self.fallbacks if traits(model).name == name), None):
            return model
        if reported and not self._tariff_of(reported[: bodies.MAX_NAME_LENGTH]).unpriced:
            return ""
        return max(self._worst, key=lambda part: part.rates.output).model

    @property
    def caches_long(self) -> bool:
        return self._found.cache == LONG_CACHE

    def _scan(self, turns: Any, found: PromptFindings) -> None:
        for node in as_objects(turns):
            if len(node) == 2 and type(node.get("content")) is str and "role" in node:
                continue  # Most messages are plain text.
            bodies.check_names(node)
            if mark := node.get("cache_control") or node.get("prompt_cache_breakpoint"):
                found.cache_mark(mark)
            kind = node.get("type")
            if kind in _TEXT_BLOCKS and "role" not in node:
                continue
            self._scan_node(as_text(kind), node, found)
            for content in (node.get("content"), node.get("output")):
                if type(content) in (list, dict):
                    self._scan(content, found)

    def _scan_node(self, kind: str, node: Json, found: PromptFindings) -> None:
        if kind in ("image_url", "input_image", "computer_screenshot") or "image_url" in node:
            image = node.get("image_url")
            url = as_text(image.get("url") if type(image) is dict else image)
            inline = url if url.startswith("data:") else ""
            if inline and not inline.startswith("data:image/"):  # Proxies take PDFs and video this way.
                found.file("a file", inline)
            else:
                detail = as_object(image).get("detail") or node.get("detail")
                found.image(self._traits.name, inline.partition(",")[2], detail)
            found.changeable |= bool(url) and not inline
        elif kind == "input_audio" and (sound := as_text(as_object(node.get("input_audio")).get("data"))):
            self._takes_audio(found)
            if as_object(node["input_audio"]).get("format") in ("wav", "mp3"):
                found.extra_tokens += len(sound) // AUDIO_BASE64_PER_TOKEN + 32 - len(sound)
            else:
                found.file("audio", sound)
        elif node.get("audio") or "audio" in kind:
            self._takes_audio(found)
            found.file("stored audio")
        elif not _REFERENCES.isdisjoint(node):
            found.file("a file", as_text((as_object(node.get("file")) or node).get("file_data")))
            found.audio = True
            found.changeable |= any(name.endswith("_url") for name in node)

    def _takes_audio(self, found: PromptFindings) -> None:
        found.audio = True
        if self._is_openai and not self._tariff.prices_audio:
            self._no_price(self.model, f"audio on {self.model!r}", feature="audio")


class OpenAIParser(ReplyParser):
    def __init__(self, call: OpenAICall) -> None:
        self._call = call
        self._usage: Json = {}
        self._tier: object = None

    def _note(self, reply: Json) -> None:
        self._tier = reply.get("service_tier") or self._tier
        if type(model := reply.get("model")) is str and model:
            self.model = model
        if type(reply_id := reply.get("id")) is str and reply_id:
            self.reply_id = reply_id
        if "cost" in reply:  # Venice puts it beside the usage.
            self.note_cost(reply)
        if usage := reply.get("usage"):
            self._note_usage(usage)

    def _note_usage(self, report: object) -> bool:
        if usage := as_object(report):
            self._usage = highest(self._usage, usage)
            self.note_cost(usage)
        return bool(usage)

    def _fallback(self) -> str:
        return self._call.fallback_named(self.model) if self._call.fallbacks else ""

    def answering_model(self) -> str:
        return "" if self._fallback() else self.model

    def _read_usage(self, input_name: str, output_name: str, *, generates: bool = True) -> TokenUsage:
        usage, call = self._usage, self._call
        if input_name not in usage:  # Some servers answer one API with the other's names.
            input_name, output_name = _OTHER_NAMES.get(input_name, (input_name, output_name))
        input_tokens = tokens(usage, input_name)
        if not input_tokens and not self.reported_nano:
            raise ValueError("some servers fill the usage with zeros")
        # Some servers leave reasoning out of the output, but not out of the total.
        output_tokens = max(tokens(usage, output_name, generates), tokens(usage, "total_tokens") - input_tokens)
        taken, made = as_object(usage.get(f"{input_name}_details")), as_object(usage.get(f"{output_name}_details"))
        read = tokens(taken, "cached_tokens")
        if "cached_tokens" not in taken:
            read = tokens(usage, next(filter(usage.get, _CACHED_COUNTS), ""))
        written = tokens(taken, "cache_write_tokens")
        if not written and ("cache_creation_input_tokens" in usage or "cache_creation_input_tokens" in taken):
            written = max(tokens(usage, "cache_creation_input_tokens"), tokens(taken, "cache_creation_input_tokens"))
        long_written = written if call.caches_long else 0
        if split := as_object(taken.get("cache_write_tokens_details") or taken.get("cache_creation_token_details")):
            long_written = tokens(split, "ttl_12h_tokens") + tokens(split, "ephemeral_1h_input_tokens")
        audio = tokens(taken, "audio_tokens")
        tier = as_text(self._tier or usage.get("service_tier"))
        return TokenUsage(
            input_tokens,
            output_tokens,
            read,
            written,
            long_written,
            audio_input=audio and min(audio, max(0, input_tokens - read - written)),
            audio_output=tokens(made, "audio_tokens"),
            image_output=tokens(made, "image_tokens"),
            reasoning=tokens(made, "reasoning_tokens"),
            model=self._fallback(),
            variant=_TIERS.get(tier, tier) if tier not in ("", "auto") else None,
        )
