"""What `serve` reads when it starts, and again on SIGHUP: keys, providers, prices and where alerts go."""

from collections.abc import Collection, Mapping
from datetime import UTC, date, datetime
from io import StringIO

from msgspec import Raw

from spendgate.budgets.text_files import read_text
from spendgate.errors import UsageError
from spendgate.gateway.service.cloud_accounts import upstreams_with_clouds
from spendgate.metering.pricing.table import saved_path
from spendgate.providers.config import MAX_BYTES
from spendgate.providers.upstreams import Upstreams


def served_upstreams(environ: Mapping[str, str], env_file: str | None, clouds: Collection[str]) -> Upstreams:
    upstreams = upstreams_with_clouds(with_env_file(environ, env_file), clouds)
    if not served_names(upstreams):
        raise UsageError(
            "there is no provider to serve; set a key, such as OPENAI_API_KEY or ANTHROPIC_API_KEY, or pass --cloud"
        )
    return upstreams


def saved_table() -> tuple[Raw, date | None]:
    """The price table that `prices --update` saved, and when; else JSON's null."""
    try:
        path = saved_path()
        return Raw(path.read_bytes()), datetime.fromtimestamp(path.stat().st_mtime, UTC).date()
    except OSError:
        return Raw(b"null"), None


def served_names(upstreams: Upstreams) -> list[str]:
    return [name for name, upstream in upstreams.items() if upstream.is_set_up]


def with_env_file(environ: Mapping[str, str], path: str | None) -> dict[str, str]:
    """The file's variables win, or a key could not be replaced. No message quotes the file, which holds keys."""
    if path is None:
        return dict(environ)
    from dotenv.parser import parse_stream

    text = read_text(path, MAX_BYTES, "check --env-file")
    variables = dict(environ)
    for binding in parse_stream(StringIO(text)):
        if binding.key and binding.value is not None and binding.key.isidentifier():
            variables[binding.key] = binding.value
        elif binding.error or binding.key:
            quoted = binding.original.string
            line = binding.original.line + quoted[: len(quoted) - len(quoted.lstrip())].count("\n")
            raise UsageError(f"{path}, line {line}: this is not NAME=VALUE; correct it, or start it with #")
    return variables
