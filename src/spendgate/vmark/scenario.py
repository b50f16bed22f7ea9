"""A scenario: other values for a document's params, from a flat JSON object."""

import json
import re
from decimal import Decimal
from typing import NoReturn

from spendgate.errors import SpendgateError
from spendgate.vmark.document import Document
from spendgate.vmark.findings import Speller, counted
from spendgate.vmark.syntax import Statement
from spendgate.vmark.values import UNSIGNED, canonical, decimals, hundredfold

MAX_BYTES = 2**20


class ScenarioError(SpendgateError):
    code = "scenario"


class _Number(str):
    """A JSON number, as it was written."""


class _Pairs(list[tuple[str, object]]):
    """A JSON object, with any repeated keys."""


def read_scenario(data: bytes, name: str, document: Document) -> dict[str, Decimal]:
    """The overrides, by the id of their param."""
    if len(data) > MAX_BYTES:
        raise ScenarioError(f"scenario {name} is larger than {MAX_BYTES >> 20} MB; give only the params to change")
    try:
        pairs = json.loads(data, object_pairs_hook=_Pairs, parse_float=_Number, parse_int=_Number)
    except (ValueError, RecursionError) as error:
        raise ScenarioError(f"scenario {name} is not a JSON object: {error}") from None
    if not isinstance(pairs, _Pairs):
        raise ScenarioError(f"scenario {name} is not a JSON object")
    values: dict[str, Decimal] = {}
    by_id = {statement.id: statement for statement in document.statements if statement.kind == "param"}
    by_name: dict[str, list[Statement]] = {}
    for param in by_id.values():
        by_name.setdefault(param.name, []).append(param)
    for key, raw in pairs:
        found = [by_id[key]] if key in by_id else by_name.get(key, [])
        if len(found) != 1:
            _refuse_key(document, key, found)
        param = found[0]
        if param.id in values:
            raise ScenarioError(f"scenario key {key} is given twice")
        values[param.id] = _value(param, key, raw)
    return values


def _refuse_key(document: Document, key: str, found: list[Statement]) -> NoReturn:
    params = [statement for statement in document.statements if statement.kind == "param"]
    if found:
        raise ScenarioError(f"scenario key {key} is ambiguous: {', '.join(param.id for param in found)}")
    for sheet in (document.scope, *document.sheets.values()):
        bare = key.removeprefix(f"{sheet.id}.")
        if bare in sheet.scalars or bare in sheet.columns or bare in sheet.aliases:
            raise ScenarioError(f"scenario key {key} is a {'rule' if bare in sheet.scalars else 'column'}, not a param")
    closest = Speller().closest(key, [param.id if "." in key else param.name for param in params], 3)
    raise ScenarioError(f"scenario key {key} names no param" + (f"; did you mean {closest}?" if closest else ""))


def _value(param: Statement, key: str, raw: object) -> Decimal:
    ending = "(?:[eE][-+]?[0-9]{1,2})?" if isinstance(raw, _Number) else "%?"
    if not (isinstance(raw, str) and re.fullmatch(f"-?{UNSIGNED}{ending}", raw)):
        shown = raw if isinstance(raw, str) else "{…}" if isinstance(raw, _Pairs) else json.dumps(raw)
        raise ScenarioError(f"scenario value for {key} is not a number: {shown[:60]}")
    value = Decimal(raw.replace("%", "e-2"))
    if param.text.endswith("%") and not raw.endswith("%"):
        raise ScenarioError(
            f'{key} is a percent; write "{canonical(hundredfold(value) if abs(value) < 1 else value)}%"'
        )
    if param.precision is not None and decimals(value) > param.precision:
        needed = counted(decimals(value), "decimal")
        raise ScenarioError(f"scenario value for {key} has {needed}; {param.name} declares {param.precision}")
    return value
