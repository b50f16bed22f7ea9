"""YAML 1.2 files as trees whose every value remembers its file and line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from spendgate.budgets import text_files
from spendgate.errors import SpecError

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 48
MAX_VALUES = 20_000  # With every alias written out.

_WORDS = {"": None, "~": None} | {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
_ODD_SPACES = (("\t", "tab"), ("\xa0", "non-breaking space"))
_INTEGER = re.compile(r"[-+]?[0-9]{1,400}")
_PREFIXED = re.compile(r"0o[0-7]{1,400}|0x[0-9a-fA-F]{1,400}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")

Keys = tuple[str, ...]
"""A path into a spec. An item of a list that merges by id has the key `[id]`."""

SpecPath = tuple[str | int, ...]
"""A path as Pydantic gives it, where an item of a list is its index."""


@dataclass(eq=False)
class Layer:
    """One file of a spec. `name` is its file name, or `org://NAME@VERSION`."""

    name: str
    file: Path

    def __str__(self) -> str:
        return self.name


class Items(dict[str, "SpecNode"]):
    """A list that merges by id, keyed by `[id]`."""


@dataclass(frozen=True, slots=True)
class SpecNode:
    value: Any  # A scalar, a list of nodes, a dict of nodes, or `Items`.
    layer: Layer
    line: int

    @property
    def where(self) -> str:
        name, file = self.layer.name, self.layer.file
        return f"{name}, {file}:{self.line}" if name.startswith("org://") else f"{name}:{self.line}"

    def plain(self) -> Any:
        if isinstance(self.value, Items):
            return [item.plain() for item in self.value.values()]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def get(self, *keys: str) -> "SpecNode | None":
        node: SpecNode | None = self
        for key in keys:
            node = node.value.get(key) if node and isinstance(node.value, dict) else None
        return node

    def leaves(self, keys: Keys = ()) -> Iterator[tuple[Keys, "SpecNode"]]:
        """Every scalar, plain list and empty mapping below this node."""
        if isinstance(self.value, dict) and self.value:
            for key, item in self.value.items():
                yield from item.leaves((*keys, key))
        else:
            yield keys, self

    def problem(self, location: SpecPath, text: str) -> str:
        """`path: text (from file:line)`, naming the line of the deepest node that exists on the way to `location`."""
        node, keys = self, []
        for step in location:
            children = node.value
            if isinstance(step, int) and isinstance(children, Items):
                step = list(children)[step]
            keys.append(f"[{step}]" if isinstance(step, int) else step)
            if isinstance(children, list) and isinstance(step, int):
                node = children[step]
            elif isinstance(children, dict):
                node = children.get(step, node)
        return f"{dotted(tuple(keys)) or 'the document'}: {text} (from {node.where})"

    def error(self, location: SpecPath, text: str, kind: type[SpecError] = SpecError) -> SpecError:
        return kind(self.problem(location, text), {"path": dotted(tuple(map(str, location)))})


def dotted(keys: Keys) -> str:
    return "".join(key if key.startswith("[") else f".{key}" for key in keys).removeprefix(".")


def read_text(file: Path) -> str:
    return text_files.read_text(file, MAX_FILE_BYTES, "check its path", SpecError)


def read_yaml(layer: Layer) -> SpecNode:
    """Read a file that holds one mapping. An empty file is an empty one."""
    text = read_text(layer.file)
    try:
        documents = _Builder(layer, YAML(typ="safe", pure=True).parse(text)).documents()
    except MarkedYAMLError as error:
        if error.problem_mark is None:  # The parser leaves it out of this one error.
            where = f"{layer.file}:{error.context_mark.line + 1}"
            raise SpecError(f"{where}: this block of text follows a line of only spaces; remove that line") from None
        where = f"{layer.file}:{error.problem_mark.line + 1}:{error.problem_mark.column + 1}"
        raise SpecError(f"{where} is not valid YAML: {error.problem}{_hint(error, text)}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(f"{layer.file}:{line} holds the control character U+{error.character:04X}; remove it") from None
    except OverflowError:
        raise SpecError(f"{layer.file} is not valid YAML: a \\U escape names no character; correct it") from None
    except (YAMLError, AssertionError, ValueError) as error:  # The last two: a bad %YAML line, a bad \U escape.
        raise SpecError(f"{layer.file} is not valid YAML: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise SpecError(f"{documents[1].where} starts a second YAML document; keep one in each file")
    if documents and not isinstance(documents[0].value, dict):
        raise SpecError(f"{documents[0].where} must be a mapping of `key: value` lines")
    return documents[0] if documents else SpecNode({}, layer, 1)


def _hint(error: MarkedYAMLError, text: str) -> str:
    """What most likely causes a syntax error. An unclosed quote or bracket shows only on a later line."""
    line = error.problem_mark.line
    nearby = "".join(text.split("\n")[max(0, line - 1) : line + 1])
    if name := next((name for odd, name in _ODD_SPACES if odd in nearby), None):
        return f"; replace the {name} with plain spaces"
    if error.context_mark and error.context_mark.line < line:
        inside = re.sub(r"^while \w+ ", "", error.context)
        return f", in {inside} that starts at line {error.context_mark.line + 1}"
    if error.problem == "mapping values are not allowed here":
        return "; put the value in quotes if it holds `: `, or else check the indentation"
    return ""


class _Builder:
    """Builds from the parser's events, so that too many aliases or levels are refused before they are expanded."""

    def __init__(self, layer: Layer, stream: Iterator[Any]) -> None:
        self._layer = layer
        self._stream = stream
        self._anchors: dict[str, tuple[SpecNode, int, int]] = {}  # The node, its number of values, its height.
        self._values = 0
        self._deepest = 0

    def documents(self) -> list[SpecNode]:
        roots = (self._node(event, 1) for event in self._stream if isinstance(event, events.NodeEvent))
        return [root for root in roots if root.value is not None]

    def _node(self, event: Any, depth: int) -> SpecNode:
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} names no finished anchor; quote the value if it is text")
            node, values, height = self._anchors[event.anchor]
            self._count(event, values, depth + height)
            return node
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(event, 1, depth)
        node = SpecNode(self._value(event, depth), self._layer, event.start_mark.line + 1)
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - values_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"nesting is deeper than {MAX_DEPTH} levels; flatten it")
        if self._values > MAX_VALUES:
            raise self._error(
                event, f"the file expands to more than {MAX_VALUES:,} values; use fewer, or fewer aliases"
            )

    def _value(self, event: Any, depth: int) -> Any:
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(event, f"the tag {event.tag} is not supported; quote the value if it is text")
        if isinstance(event, events.ScalarEvent):
            self._count(event, len(event.value) // 100, depth)  # Or one long text could be aliased without end.
            return self._text(event) if event.style or event.tag else _scalar(event.value)
        if isinstance(event, events.SequenceStartEvent):
            return [self._node(item, depth + 1) for item in self._children()]
        return self._mapping(depth)

    def _mapping(self, depth: int) -> dict[str, SpecNode]:
        mapping: dict[str, SpecNode] = {}
        for key in self._children():
            if not isinstance(key, events.ScalarEvent):
                raise self._error(key, "a key must be plain text")
            if (name := self._text(key)).startswith("\xa0") and not key.style:
                raise self._error(key, "this key is indented with a non-breaking space; replace it with plain spaces")
            if name in mapping:
                raise self._error(key, f"the key {name!r} repeats line {mapping[name].line}; keep one")
            mapping[name] = replace(self._node(next(self._stream), depth + 1), line=key.start_mark.line + 1)
        if shared := mapping.pop("<<", None):
            for source in shared.value if isinstance(shared.value, list) else [shared]:
                if not isinstance(source.value, dict):
                    raise SpecError(f"{shared.where}: << takes a mapping or a list of mappings")
                mapping = source.value | mapping
        return mapping

    def _text(self, event: events.ScalarEvent) -> str:
        """JSON writes a character such as an emoji as two escapes, which the parser leaves as two halves."""
        text: str = event.value
        try:
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._error(event, "a \\u escape gives half of a character; write the character itself") from None

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _error(self, event: Any, text: str) -> SpecError:
        return SpecError(f"{self._layer.file}:{event.start_mark.line + 1}: {text}")


def _scalar(text: str) -> object:
    """The core schema: `no`, `on`, `1:30` and dates stay text."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _PREFIXED.fullmatch(text):
        return int(text, 0)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else text
