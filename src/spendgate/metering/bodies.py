"""Request bodies. Each is decoded once and written afresh, so the provider reads exactly what was metered."""

import re
from typing import Any

import msgspec

from spendgate.errors import BadRequest
from spendgate.metering.interface import MAX_BODY_BYTES

Json = dict[str, Any]

MAX_VALUES = 4_000_000
MAX_SETTING_DEPTH = 100
MAX_NAME_LENGTH = 256

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode  # A float keeps its own digits.

_ESCAPE = re.compile(rb"(\\ud[89ab]..\\ud[c-f]..|\\[^u])|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


def parse(body: bytes) -> Json:
    """Decode a request. Of two equal keys the last wins, and the first is never sent on."""
    if len(body) > MAX_BODY_BYTES:
        raise BadRequest(f"the request body is over {MAX_BODY_BYTES >> 20} MB; send less", {"status": 413})
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise BadRequest(f"the request body has over {MAX_VALUES:,} values; send less", {"status": 413})
    try:
        try:
            fields = decode(body)
        except msgspec.DecodeError:
            # Agents in JavaScript cut tool output inside an emoji, which leaves half a surrogate pair.
            fields = decode(_ESCAPE.sub(lambda escape: escape[1] or rb"\ufffd", body))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"the request body must be JSON in UTF-8 ({error})") from None
    if not isinstance(fields, dict):
        raise BadRequest("the request body must be a JSON object")
    return fields


def whole_number(fields: Json, name: str, least: int = 1) -> int | None:
    """A count that the bound rests on. Servers differ on what `"9"`, `9.5`, `true` and `-1` mean, so none passes."""
    value = fields.get(name)
    if value is None or (type(value) is int and value >= least):
        return value
    raise BadRequest(f"`{name}` must be a whole number of at least {least}")


def flag(fields: Json, name: str) -> bool:
    value = fields.get(name)
    if value is None or type(value) is bool:
        return bool(value)
    raise BadRequest(f"`{name}` must be true or false")


def word(fields: Json, name: str) -> str:
    """A name, such as a model's or a tier's; empty if absent."""
    value = fields.get(name)
    if value is None or (type(value) is str and len(value) <= MAX_NAME_LENGTH and value.isprintable()):
        return value or ""
    raise BadRequest(f"`{name}` must be one line of text, of at most {MAX_NAME_LENGTH} characters")


def setting(fields: Json, name: str) -> Json:
    """An object that we may edit and so encode again; empty if absent."""
    value = fields.get(name)
    if value is None:
        return {}
    if type(value) is not dict:
        raise BadRequest(f"`{name}` must be an object")
    return shallow(value)


def shallow(value: Json) -> Json:
    """Refuse now what could be too deep to encode later, when money is already held."""
    level: list[Any] = [value]
    for _ in range(MAX_SETTING_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return value
    raise RecursionError


def entries(fields: Json, name: str) -> list[Json]:
    """A list of objects; empty if absent."""
    value = fields.get(name)
    if value is None or (type(value) is list and all(type(entry) is dict for entry in value)):
        return value or []
    raise BadRequest(f"`{name}` must be a list of objects")


def as_object(value: object) -> Json:
    """For parts whose shape is the provider's business: anything else reads as empty."""
    return value if type(value) is dict else {}


def as_objects(value: object) -> list[Json]:
    if type(value) is list:
        return [entry for entry in value if type(entry) is dict]
    return [value] if type(value) is dict else []


def as_text(value: object) -> str:
    return value if type(value) is str else ""
