"""What `explain` prints: each sheet's inputs, rules and order of evaluation."""

from collections.abc import Iterator, Sequence
from typing import Any

from spendgate.errors import UsageError
from spendgate.vmark.document import Document, Sheet
from spendgate.vmark.evaluation import Evaluation
from spendgate.vmark.listing import aligned
from spendgate.vmark.syntax import Statement

Json = dict[str, Any]


def explain(document: Document, wanted: Sequence[str] = ()) -> Json:
    """In the shape that `--json` prints. `wanted` holds sheet ids; none means all."""
    for id in wanted:
        if id not in document.sheets:
            raise UsageError(f"no sheet #{id}")
    evaluation = Evaluation(document)
    orders: dict[str, list[str]] = {}
    for statement in document.order:
        if statement.kind != "assert":
            orders.setdefault(statement.sheet, []).append(statement.name)
    sheets = [sheet for id, sheet in document.sheets.items() if id in wanted or not wanted]
    return {
        "documentScope": [{"name": each.name, "rule": each.text} for each in document.scope.of_kind("scalar")],
        **_params("documentScopeParams", document.scope),
        "sheets": [_sheet(evaluation, sheet, orders.get(sheet.id, [])) for sheet in sheets],
    }


def as_lines(explanation: Json) -> Iterator[str]:
    scope, params = explanation["documentScope"], explanation.get("documentScopeParams", [])
    if scope or params:
        yield "document scope"
        yield from (f"  {binding['name']} = {binding['rule']}" for binding in scope)
        yield from _section("params", _param_rows(params))
        yield ""
    for sheet in explanation["sheets"]:
        yield f"#{sheet['id']}" + ("" if sheet["hasTable"] else "  (no table)")
        if sheet["inputs"]:
            yield f"  inputs:  {', '.join(sheet['inputs'])}"
        yield from _section("aliases", [[f'{each["symbol"]} → "{each["header"]}"'] for each in sheet["aliases"]])
        for kind in ("rules", "scalars"):
            yield from _section(kind, [_binding_row(binding) for binding in sheet[kind]])
        yield from _section("params", _param_rows(sheet.get("params", [])))
        if sheet["order"]:
            yield f"  order:   {' → '.join(sheet['order'])}"
        yield from _section("assertions", [[text] for text in sheet["assertions"]])
        yield ""


def _sheet(evaluation: Evaluation, sheet: Sheet, order: list[str]) -> Json:
    return {
        "id": sheet.id,
        "hasTable": sheet.table is not None,
        "inputs": [name for name, column in sheet.columns.items() if not column.rule],
        "aliases": [{"symbol": symbol, "header": column.name} for symbol, column in sheet.aliases.items()],
        "rules": [_binding(evaluation, rule) for rule in sheet.of_kind("rule")],
        "scalars": [_binding(evaluation, scalar) for scalar in sheet.of_kind("scalar")],
        **_params("params", sheet),
        "order": order,
        "assertions": [statement.text or statement.source for statement in sheet.of_kind("assert")],
        "charts": [],
    }


def _binding(evaluation: Evaluation, statement: Statement) -> Json:
    fields: Json = {"name": statement.name, "rule": statement.text}
    if statement.precision is not None:
        fields |= {"precision": statement.precision, "precisionFrom": "declared"}
    elif (width := evaluation.widths[statement]) is not None:
        fields |= {"precision": width, "precisionFrom": "derived"}
    return fields


def _params(key: str, sheet: Sheet) -> Json:
    params = [{"name": each.name, "precision": each.precision, "default": each.text} for each in sheet.of_kind("param")]
    return {key: params} if params else {}


def _binding_row(binding: Json) -> list[str]:
    note = [f"precision {binding['precision']} ({binding['precisionFrom']})"] if "precision" in binding else []
    return [f"{binding['name']} = {binding['rule']}", *note]


def _param_rows(params: list[Json]) -> list[list[str]]:
    return [
        [
            each["name"],
            "" if each["precision"] is None else f"precision {each['precision']}",
            f"default {each['default']}",
        ]
        for each in params
    ]


def _section(title: str, rows: list[list[str]]) -> list[str]:
    return [f"  {title}:", *(f"    {line}" for line in aligned(rows, 3))] if rows else []
