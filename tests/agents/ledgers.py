"""Reads a ledger as a person would, with none of the product's code."""

from decimal import Decimal


def call_rows(ledger):
    lines = ledger.read_text().splitlines()
    table = lines[next(number for number, line in enumerate(lines) if line.startswith("| Step ")) :]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[: table.index("")])
    return [dict(zip(header, row, strict=True)) for row in rows]


def spent(ledger):
    return sum(Decimal(row["Cost"].lstrip("$")) for row in call_rows(ledger))
