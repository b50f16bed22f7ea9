"""The lines of a `vmark` block: statements and their expressions."""

import re
from decimal import Decimal
from typing import Any

from spendgate.vmark.values import ISO_DATE, MAX_WRITTEN_DIGITS, Fault, decimals, read_date, read_number

MAX_DEPTH = 256
MAX_PRECISION = 18

IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = rf'{ISO_DATE}(?![0-9])|[0-9]+(?:\.[0-9]+)?%?|{IDENTIFIER}(?:\.{IDENTIFIER})?|"[^"]*"|[=!<>]=|\[[^][]*\]|#.*|\S'
_RESERVED = frozenset(["and", "or", "not", "is", "assert", "chart", "precision", "true", "false"])
_SPELLINGS = {"Σ": "SUM", "∑": "SUM", "√": "SQRT", "⋅": "*"}
_BRACKETS = {"|": ("|", "ABS"), "⌊": ("⌋", "FLOOR"), "⌈": ("⌉", "CEILING")}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_POWER = {"or": 1, "and": 2, **dict.fromkeys(COMPARISONS, 4), "+": 5, "-": 5, "*": 6, "/": 6, "^": 8}
_PREFIXES = {"not": ("not", 3), "-": ("negate", 7)}
_DOMAIN_WORDS = ("in", "∈", "integer", "natural", "positive", "lattice")
_TOO_DEEP = f"expression is nested more than {MAX_DEPTH} levels deep"


class BadSyntax(Exception):
    pass


class Expr:
    """A node of an expression. `op` is "literal", "name", "call", "negate" or an operator's symbol.

    `value` is the literal, the name or the function's name. A name has its `offset` in the statement's `text`, and,
    once resolved, its `target`: a `Column` or a `Statement`.
    """

    __slots__ = ("args", "depth", "offset", "op", "target", "value", "width")

    def __init__(self, op: str, *args: "Expr", value: Any = None, width: int | None = None, offset: int = 0) -> None:
        self.op = op
        self.args = args
        self.value = value
        self.width = width
        self.offset = offset
        self.target: Any = None
        self.depth: int = 1 + max((arg.depth for arg in args), default=0)
        if self.depth > MAX_DEPTH:
            raise BadSyntax(_TOO_DEEP)

    def walk(self) -> list["Expr"]:
        """Every node, operands before their operator."""
        found, pending = [], [self]
        while pending:
            found.append(pending.pop())
            pending += found[-1].args
        return found[::-1]


class Statement:
    """One line. `kind` is "rule" (a column's), "scalar", "param", "assert" or "alias".

    `source` is the line without its comment and `text` is its expression as written. A rule's `name` is its column's
    header, and an alias has its header in `header`. `reads` holds the `Column`s and `Statement`s that it names.
    `fault` is set if it can never be evaluated.
    """

    def __init__(self, sheet: str, source: str) -> None:
        self.sheet = sheet
        self.source = source
        self.kind = "scalar"
        self.name = ""
        self.header: str | None = None
        self.precision: int | None = None
        self.text = ""
        self.expr = Expr("literal", value="")
        self.nodes: list[Expr] = []
        self.reads: list[Any] = []
        self.fault: Fault | None = None
        self.unsupported = ""

    @property
    def id(self) -> str:
        return f"{self.sheet}.{self.name}" if self.sheet else self.name


def parse_line(sheet: str, line: str) -> Statement | None:
    """None for a line with nothing on it. A line that does not parse has its `fault` set."""
    tokens = [token for token in re.finditer(_TOKEN, line) if not token[0].startswith("#")]
    if not tokens:
        return None
    statement = Statement(sheet, line[tokens[0].start() : tokens[-1].end()])
    try:
        _Parser(statement, tokens).parse()
    except BadSyntax as error:
        statement.fault = Fault(str(error))
    else:
        statement.nodes = statement.expr.walk()
    return statement


def _is_name(word: str) -> bool:
    return word.isascii() and word.isidentifier() and word not in _RESERVED


def _is_quoted(word: str) -> bool:
    return len(word) > 1 and word[0] == '"'


class _Parser:
    def __init__(self, statement: Statement, tokens: list[re.Match[str]]) -> None:
        self._statement = statement
        self._line, self._end = tokens[0].string, tokens[-1].end()
        bare = [token for token in tokens if not (token[0][0] == "[" and len(token[0]) > 1)]
        if len(bare) < len(tokens):
            statement.unsupported = "units"
        self._words = [_SPELLINGS.get(token[0], token[0]) for token in bare] + ["", ""]
        self._starts = [token.start() for token in bare] + [self._end] * 2
        self._at = 0
        self._text_start = 0

    def _take(self) -> str:
        word = self._words[self._at]
        self._at += bool(word)
        return word

    def _accept(self, word: str) -> bool:
        found = self._words[self._at] == word
        self._at += found
        return found

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise self._unexpected(self._words[self._at], f"`{word}`" if word else "the end of the line")

    def _unexpected(self, word: str, wanted: str) -> BadSyntax:
        if word == ",":
            return BadSyntax(f"expected {wanted}, found `,`; numbers take no thousands separator or decimal comma")
        return BadSyntax(f"expected {wanted}, found {f'`{word[:40]}`' if word else 'the end of the line'}")

    def _name(self) -> str:
        if not _is_name(word := self._take()):
            raise BadSyntax(f"`{word}` is a reserved word") if word in _RESERVED else self._unexpected(word, "a name")
        return word

    def parse(self) -> None:
        statement, (first, second) = self._statement, self._words[:2]
        if first in ("chart", "report") and _is_name(second):
            statement.unsupported, statement.name = f"{first}s", second
            raise BadSyntax
        if self._accept("assert"):
            statement.kind = "assert"
            self._body()
        elif first == "param" and _is_name(second):
            self._param()
        elif _is_quoted(first) and second == "is":
            self._at = 2
            statement.kind, statement.header, statement.name = "alias", first[1:-1], self._name()
            self._expect("")
        else:
            if _is_quoted(first):
                statement.header = statement.name = self._take()[1:-1]
            else:
                statement.name = self._name()
            self._precision()
            self._expect("=")
            self._body()

    def _precision(self) -> None:
        if self._accept("precision"):
            word = self._take()
            if not (word.isascii() and word.isdigit() and len(word) < 9 and int(word) <= MAX_PRECISION):
                raise BadSyntax(f"precision must be a whole number from 0 to {MAX_PRECISION}")
            self._statement.precision = int(word)

    def _param(self) -> None:
        statement = self._statement
        self._at = 1
        statement.kind, statement.name = "param", self._name()
        self._precision()
        if self._words[self._at] in _DOMAIN_WORDS and "=" in self._words:
            statement.unsupported = "param lattices" if "lattice" in self._words else "param domains"
            self._at = self._words.index("=")
        self._expect("=")
        self._expect("default")
        self._body()
        literal = statement.expr.args[0] if statement.expr.op == "negate" else statement.expr
        if not isinstance(literal.value, Decimal) or "(" in statement.text:
            raise BadSyntax("a param's default must be a number or a percent")
        if literal is not statement.expr:
            statement.expr = Expr("literal", value=literal.value.copy_negate())

    def _body(self) -> None:
        self._text_start = self._starts[self._at]
        self._statement.text = self._line[self._text_start : self._end]
        self._statement.expr = self._expression(0, 1)
        self._expect("")

    def _expression(self, floor: int, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            raise BadSyntax(_TOO_DEEP)
        left = self._operand(depth)
        while (power := _POWER.get(self._words[self._at], 0)) > floor:
            op = self._take()
            if op in COMPARISONS and left.op in COMPARISONS:
                raise BadSyntax("comparisons do not chain; join them with `and`")
            left = Expr(op, left, self._expression(power - (op == "^"), depth + 1))
        return left

    def _operand(self, depth: int) -> Expr:
        offset = self._starts[self._at] - self._text_start
        word = self._take()
        if word in _PREFIXES:
            op, power = _PREFIXES[word]
            return Expr(op, self._expression(power, depth + 1))
        if word == "(":
            inner = self._expression(0, depth + 1)
            self._expect(")")
            return inner
        if word in _BRACKETS:
            closer, function = _BRACKETS[word]
            args = [self._expression(0, depth + 1)] + ([] if word == "|" else [_literal("1")])
            self._expect(closer)
            return Expr("call", *args, value=function)
        if _is_quoted(word) or "0" <= word[:1] <= "9":
            # `ROUND(x * 10,2)` has two arguments, but in `IF(c, 1,200)` nobody can tell.
            if re.match(r"[0-9]{1,3},[0-9]{3}(?![0-9])", self._statement.text[offset : offset + 8]):
                raise BadSyntax("numbers take no thousands separator; between arguments, put a space after the comma")
            return _literal(word)
        if not all(map(_is_name, word.split("."))):
            raise self._unexpected(word, "a value")
        if not self._accept("("):
            return Expr("name", value=word, offset=offset)
        args = []
        while not self._accept(")"):
            if args and not self._accept(","):
                raise self._unexpected(self._words[self._at], "`,` or `)`")
            args.append(self._expression(0, depth + 1))
        return Expr("call", *args, value=word)


def _literal(word: str) -> Expr:
    if _is_quoted(word):
        return Expr("literal", value=word[1:-1])
    if "-" in word:
        return Expr("literal", value=read_date(word) or Fault(f"{word} is not a date in the calendar", "DATE"))
    if not (number := read_number(word)):
        raise BadSyntax(f"a number may have at most {MAX_WRITTEN_DIGITS} digits on either side of its point")
    return Expr("literal", value=number.value, width=decimals(number.value) if number.is_percent else number.width)
