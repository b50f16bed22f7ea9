"""The providers that need no configuration. A compatible host is one `_compatible` entry."""

from collections.abc import Mapping

from spendgate.budgets.value import replace
from spendgate.metering.quirks import UNLISTED, Quirks
from spendgate.providers.clouds.aws import AWS
from spendgate.providers.clouds.azure import AZURE
from spendgate.providers.clouds.vertex import GOOGLE_CLOUD
from spendgate.providers.provider import AS_SENT, BEARER, Provider

# Segments that start with a letter or digit and hold no `%` or `;`, so that no server resolves them to another path.
_BELOW = r"(/\w[\w.@:=-]*)*/?"


def _compatible(
    name: str,
    url: str,
    quirks: Quirks,
    *,
    prefix: str = "",
    keys: tuple[str, ...] | None = None,
    hosts: Mapping[str, Quirks | None] = {},
    sdk_path: str = "",
    free_paths: str = "",
) -> Provider:
    """A host with OpenAI's API. Its variables are PREFIX_BASE_URL, PREFIX_API_BASE and, by default, PREFIX_API_KEY."""
    prefix = prefix or name.upper()
    key_variables = dict.fromkeys((f"{prefix}_API_KEY",) if keys is None else keys, AS_SENT)
    url_variables = (f"{prefix}_BASE_URL", f"{prefix}_API_BASE")
    return Provider(name, "openai", url, url_variables, key_variables, quirks, hosts, sdk_path, free_paths)


def _unmeterable(name: str, host: str, advice: str, free_paths: str = "") -> Provider:
    return Provider(name, "openai", "", other_hosts={host: None}, free_paths=free_paths, unmeterable=advice)


_OPENAI = Quirks(price_list="openai", is_openai=True, limit_field="max_completion_tokens")
_MISTRAL = Quirks(price_list="mistral", takes_stream_options=False, standard_tier="standard_only")
_MISTRAL_REGION = replace(_MISTRAL, price_percent=110)
_OTHER_PROVIDER = "Use a provider that `spendgate providers` lists as metered"

BUILT_IN: tuple[Provider, ...] = (
    Provider(
        "openai",
        "openai",
        "https://api.openai.com/v1",
        ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        {"OPENAI_API_KEY": BEARER, "CODEX_API_KEY": BEARER},
        _OPENAI,
        {"*.api.openai.com": replace(_OPENAI, regional=True)},
    ),
    Provider(
        "anthropic",
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        {"ANTHROPIC_API_KEY": "x-api-key", "ANTHROPIC_AUTH_TOKEN": BEARER},
        Quirks(price_list="anthropic"),
        # Claude Code's settings, feature flags, telemetry and login.
        free_paths=rf"GET /(api|mcp-registry|v1/mcp_servers){_BELOW}"
        rf"|POST /(api/(claude_cli\w*|claude_code\w*|directory|eval|event_logging|oauth)|v1/oauth){_BELOW}",
    ),
    Provider(
        "gemini",
        "gemini",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE"),
        dict.fromkeys(("GOOGLE_API_KEY", "GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"), "x-goog-api-key"),
        Quirks(price_list="google"),
    ),
    _compatible(
        "openrouter",
        "https://openrouter.ai/api/v1",
        Quirks(price_list="openrouter", router=True, takes_max_price=True),
        hosts={"*.openrouter.ai": None},
        free_paths=rf"GET /api/v1/(key|auth/key|credits|generation|providers|models){_BELOW}",
    ),
    # Where Codex spends a ChatGPT login. There is no key for it.
    Provider(
        "chatgpt",
        "openai",
        "https://chatgpt.com/backend-api/codex",
        ("SPENDGATE_CHATGPT_URL",),
        quirks=Quirks(price_list="openai", is_openai=True, takes_limit=False),
        other_hosts={"*.chatgpt.com": None},  # A workspace can have a backend of its own.
        # Its account, apps, plugins and telemetry. A task in OpenAI's cloud is not among them.
        free_paths=rf"GET {_BELOW}|(POST|DELETE) /backend-api/(ps|connectors|plugins){_BELOW}"
        rf"|POST /(backend-api/(codex/analytics-events|wham/(statsig|usage))|otlp){_BELOW}"
        r"|POST /v1/(initialize|rgstr|sdk_exception)",
    ),
    _compatible("deepseek", "https://api.deepseek.com", Quirks(price_list="deepseek"), free_paths="GET /user/balance"),
    _compatible(
        "groq",
        "https://api.groq.com/openai/v1",
        Quirks(price_list="groq", limit_field="max_completion_tokens", max_output=8192),
        sdk_path="/openai/v1",
    ),
    _compatible(
        "mistral",
        "https://api.mistral.ai/v1",
        _MISTRAL,
        hosts={"api.eu.mistral.ai": _MISTRAL_REGION, "api.us.mistral.ai": _MISTRAL_REGION},
    ),
    _compatible("codestral", "https://codestral.mistral.ai/v1", _MISTRAL),
    _compatible(
        "xai",
        "https://api.x.ai/v1",
        Quirks(price_list="x-ai", limit_field="max_completion_tokens", reasoning_beyond_limit=True),
        hosts={"*.api.x.ai": None},
    ),
    _compatible(
        "together",
        "https://api.together.ai/v1",
        Quirks(price_list="together"),
        keys=("TOGETHER_API_KEY", "TOGETHERAI_API_KEY", "TOGETHER_AI_API_KEY"),
        hosts={"api.together.xyz": None},
        sdk_path="/v1",
    ),
    _compatible(
        "fireworks",
        "https://api.fireworks.ai/inference/v1",
        Quirks(price_list="fireworks"),
        keys=("FIREWORKS_API_KEY", "FIREWORKS_AI_API_KEY"),
        sdk_path="/v1",
    ),
    _compatible(
        "cerebras",
        "https://api.cerebras.ai/v1",
        Quirks(price_list="cerebras", limit_field="max_completion_tokens"),
        sdk_path="/v1",
        free_paths="GET /v1/tcp_warming",
    ),
    _compatible(
        "moonshot", "https://api.moonshot.ai/v1", Quirks(price_list="moonshotai"), hosts={"api.moonshot.cn": None}
    ),
    _compatible("zai", "https://api.z.ai/api/paas/v4", Quirks(price_list="zai")),
    _compatible("zhipu", "https://open.bigmodel.cn/api/paas/v4", Quirks(price_list="zhipuai")),
    _compatible("minimax", "https://api.minimax.io/v1", Quirks(price_list="minimax"), hosts={"api.minimaxi.com": None}),
    _compatible(
        "alibaba",
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        Quirks(reasoning_beyond_limit=True),
        prefix="DASHSCOPE",
        keys=("DASHSCOPE_API_KEY", "ALIBABA_API_KEY"),
        hosts={"dashscope.aliyuncs.com": None, "*.dashscope.aliyuncs.com": None, "*.maas.aliyuncs.com": None},
    ),
    _compatible(
        "perplexity",
        "https://api.perplexity.ai",
        Quirks(price_list="perplexity", reasoning_beyond_limit=True),
        keys=("PERPLEXITY_API_KEY", "PERPLEXITYAI_API_KEY"),
    ),
    # HF_TOKEN and VERCEL_OIDC_TOKEN also open services that are not models, so the program keeps them.
    _compatible("huggingface", "https://router.huggingface.co/v1", Quirks(router=True), keys=()),
    _compatible(
        "vercel",
        "https://ai-gateway.vercel.sh/v1",
        Quirks(router=True),
        prefix="VERCEL_AI_GATEWAY",
        keys=("AI_GATEWAY_API_KEY", "VERCEL_AI_GATEWAY_API_KEY"),
    ),
    _compatible(
        "cohere",
        "https://api.cohere.ai/compatibility/v1",
        Quirks(price_list="cohere"),
        keys=("CO_API_KEY", "COHERE_API_KEY"),
        hosts={"api.cohere.com": None},
    )._replace(url_variables=()),  # Its clients read them for Cohere's own API, which is not metered.
    _compatible("deepinfra", "https://api.deepinfra.com/v1/openai", Quirks()),
    _compatible("sambanova", "https://api.sambanova.ai/v1", Quirks()),
    _compatible(
        "nebius",
        "https://api.studio.nebius.ai/v1",
        Quirks(),
        hosts={"api.studio.nebius.com": None, "api.tokenfactory.nebius.com": None},
    ),
    _compatible("novita", "https://api.novita.ai/v3/openai", Quirks(price_list="novita")),
    _compatible("baseten", "https://inference.baseten.co/v1", Quirks(price_list="baseten")),
    _compatible("ai21", "https://api.ai21.com/studio/v1", Quirks()),
    _compatible("nvidia", "https://integrate.api.nvidia.com/v1", Quirks(), prefix="NVIDIA_NIM"),
    _compatible("venice", "https://api.venice.ai/api/v1", Quirks(hidden_prompt_tokens=2000)),
    _compatible("requesty", "https://router.requesty.ai/v1", Quirks(router=True)),
    _compatible("portkey", "https://api.portkey.ai/v1", Quirks(router=True), keys=()),  # Its key has its own header.
    _compatible("opencode", "https://opencode.ai/zen/v1", Quirks(), free_paths=f"GET {_BELOW}"),
    _compatible("cline", "https://api.cline.bot/api/v1", Quirks(router=True), free_paths=f"GET {_BELOW}"),
    # LiteLLM's names for a server of the user's own.
    _compatible("litellm", "", UNLISTED, prefix="LITELLM_PROXY"),
    _compatible("openai-like", "", UNLISTED, prefix="OPENAI_LIKE"),
    Provider(
        "copilot",
        "openai",
        "https://api.githubcopilot.com",
        quirks=Quirks(price_list="github-copilot"),
        other_hosts={"api.*.githubcopilot.com": None},
        free_paths=rf"(GET|POST|DELETE) /mcp{_BELOW}",  # GitHub's own MCP server.
    ),
    *AWS,
    *AZURE,
    *GOOGLE_CLOUD,
    _unmeterable(
        "google-login",
        "cloudcode-pa.googleapis.com",
        "Export GEMINI_API_KEY, which Gemini CLI then uses in place of its Google login",
    )._replace(url_variables=("CODE_ASSIST_ENDPOINT",)),
    _unmeterable("replicate", "api.replicate.com", _OTHER_PROVIDER, rf"GET {_BELOW}"),
    _unmeterable("cursor", "api*.cursor.sh", _OTHER_PROVIDER),
)
BY_NAME = {provider.name: provider for provider in BUILT_IN}
