"""Resolves the names in every expression, and puts the statements in the order of evaluation."""

from heapq import heappop, heappush
from itertools import chain

from spendgate.vmark.document import Column, Document, Sheet
from spendgate.vmark.findings import Finding, Speller
from spendgate.vmark.functions import ARITY, REDUCES
from spendgate.vmark.syntax import Expr, Statement
from spendgate.vmark.values import Fault


def link(document: Document) -> None:
    ranked = [
        statement
        for sheet in (document.scope, *document.sheets.values())
        for kinds in (("rule",), ("scalar", "param"), ("assert",))
        for statement in sheet.of_kind(*kinds)
    ]
    speller = Speller()
    used: set[tuple[str, str]] = set()
    for statement in ranked:
        sheet = document.sheets.get(statement.sheet, document.scope)
        names = [node for node in statement.nodes if node.op == "name"]
        for node in names:
            node.target = _look_up(document, sheet, node.value)
            if node.target:
                used.add((node.target.sheet, node.value.rpartition(".")[2]))
        statement.reads = list(dict.fromkeys(node.target for node in names if node.target))
        _mark_columns(statement)
        if not statement.fault:
            _check_calls(document, statement, speller)
        if not statement.fault:
            _check_names(document, sheet, statement, names, speller)
    named = (s for s in document.statements if s.sheet and s.kind in ("scalar", "param", "alias"))
    document.unread = [statement for statement in named if (statement.sheet, statement.name) not in used]
    document.order = _order(document, ranked)


def dependencies(statement: Statement) -> list[Statement]:
    return [found for read in statement.reads if (found := read.rule if isinstance(read, Column) else read)]


def reduced(node: Expr) -> Expr | None:
    """The column argument, if this is a call of a reduce."""
    return node.args[-1] if node.op == "call" and node.value in REDUCES and node.args else None


def _look_up(document: Document, sheet: Sheet, name: str) -> Column | Statement | None:
    qualifier, _, bare = name.rpartition(".")
    home = document.sheets.get(qualifier) if qualifier else sheet
    found = home and (home.aliases.get(bare) or home.columns.get(bare) or home.scalars.get(bare))
    return found or document.scope.scalars.get(name)


def _mark_columns(statement: Statement) -> None:
    as_text: set[Expr] = set()
    for node in statement.nodes:
        has_string = any(arg.op == "literal" and isinstance(arg.value, str) for arg in node.args)
        if (node.op in ("==", "!=") and has_string) or (node.op == "call" and node.value == "COUNT"):
            as_text.update(node.args)
    for node in statement.nodes:
        if isinstance(node.target, Column):
            node.target.is_read = True
            node.target.is_text &= node in as_text


def _suggestion(word: str | None) -> dict[str, str]:
    return {"suggestion": word} if word else {}


def _check_calls(document: Document, statement: Statement, speller: Speller) -> None:
    for node in statement.nodes:
        if node.op != "call":
            continue
        name, column = node.value, reduced(node)
        if name not in ARITY:
            hint = _suggestion(speller.closest(name, ARITY, 2))
            document.report(statement, "TYPE", f"unknown function `{name}`", **hint)
        elif len(node.args) != ARITY[name]:
            plural = "s" * (ARITY[name] != 1)
            document.report(statement, "TYPE", f"{name}() takes {ARITY[name]} argument{plural}, got {len(node.args)}")
        elif column and column.op != "name":
            document.report(statement, "TYPE", f"{name}() takes a column reference, not an expression")
        elif column and isinstance(column.target, Statement):
            document.report(statement, "TYPE", f"{name}() takes a column, and `{column.value}` is a single value")
        if statement.fault:
            return


def _check_names(document: Document, sheet: Sheet, statement: Statement, names: list[Expr], speller: Speller) -> None:
    for name in dict.fromkeys(node.value for node in names if not node.target):
        qualifier, dot, bare = name.rpartition(".")
        if home := document.sheets.get(qualifier) if dot else sheet:
            nearby = chain(home.aliases, home.columns, home.scalars, () if dot else document.scope.scalars)
            hint = (closest := speller.closest(bare, nearby)) and qualifier + dot + closest
        else:
            hint = (closest := speller.closest(qualifier, document.sheets)) and closest + dot + bare
        document.report(statement, "UNDEF", f"unknown name `{name}`", **_suggestion(hint))
    if statement.fault:
        return
    whole = set(map(reduced, statement.nodes))
    loose = (node for node in names if isinstance(node.target, Column) and node not in whole)
    for name in dict.fromkeys(n.value for n in loose if statement.kind != "rule" or n.target.sheet != sheet.id):
        document.report(statement, "VECTOR", f"`{name}` is a column, not a value.", suggestion=f"SUM({name})")


def _order(document: Document, ranked: list[Statement]) -> list[Statement]:
    """Always the lowest-ranked statement that is ready. When none is, a cycle is reported and its members fail."""
    rank = {statement: index for index, statement in enumerate(ranked)}
    waits = [{rank[needed] for needed in dependencies(statement)} for statement in ranked]
    readers: list[list[int]] = [[] for _ in ranked]
    for index, needs in enumerate(waits):
        for needed in needs:
            readers[needed].append(index)
    ready = [index for index, needs in enumerate(waits) if not needs]
    order: list[Statement] = []
    stuck = 0
    trail: dict[int, int] = {}
    while len(order) < len(ranked):
        if not ready:
            while not waits[stuck]:
                stuck += 1
            cycle = _cycle_behind(stuck, waits, trail)
            path = [ranked[index].id for index in (*cycle, cycle[0])]
            document.findings.append(
                Finding("CYCLE", "", ranked[cycle[0]].sheet, ranked[cycle[0]].name, cyclePath=path)
            )
            fault = Fault("", "CYCLE", cause=f"{path[0]} depends on itself")
            for index in cycle:
                ranked[index].fault, waits[index] = fault, set()
                heappush(ready, index)
        done = heappop(ready)
        order.append(ranked[done])
        for reader in readers[done]:
            if done in waits[reader]:
                waits[reader].remove(done)
                if not waits[reader]:
                    heappush(ready, reader)
    return order


def _cycle_behind(index: int, waits: list[set[int]], trail: dict[int, int]) -> list[int]:
    """From its lowest-ranked member, through the statements that read it.

    The walk resumes where the last `trail` still waits, so a long chain is not walked again for each cycle behind it.
    """
    while trail:
        if waits[last := trail.popitem()[0]]:
            index = last
            break
    while index not in trail:
        trail[index] = len(trail)
        index = min(waits[index])
    cycle = [trail.popitem()[0] for _ in range(len(trail) - trail[index])]
    first = cycle.index(min(cycle))
    return cycle[first:] + cycle[:first]
