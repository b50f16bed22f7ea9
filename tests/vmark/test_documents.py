"""Sheets, cells, anchors, findings, limits and what `fmt` rewrites."""

import re
from random import Random

import pytest

from spendgate.vmark import MAX_BYTES, DocumentError, parse, repair
from tests.vmark.documents import BILL, drawn, findings, problems, sheet
from tests.vmark.fuzz import damaged, exercise

TABLE = "| A |\n|---|\n| 1 |\n"
MARKER = "<!--vmark:no-formulas-->\n"


def formatted(text, **options):
    return repair(parse(text.encode()), **options).data.decode()


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        (BILL, ""),
        (TABLE, "COVERAGE"),
        (MARKER + TABLE, ""),
        (MARKER + BILL, "COVERAGE"),
        ("> | A |\n> |-|\n\n> ```vmark\n> ?\n> ```\n\n````\n```vmark\n?\n```\n````\n`<!--vmark=a-->`", ""),
        ("```vmark\nassert 1 < 2\n```", "SHEET"),
        (sheet("x = 1", id="a-b"), "SHEET WARN"),
        (TABLE + "\nProse.\n" + sheet("assert 1 < 2"), "SHEET"),
        (TABLE + "\n# Heading\n" + sheet("assert 1 < 2"), ""),
        (sheet("assert 1 < 2", "1") * 2, "SHEET"),
        (sheet("assert 1 < 2", "1 | 2", head="A | A"), "DUP"),
        (sheet("assert COUNT(A) == 3", "gpt-4o", "o3", "gpt-4"), ""),
        (sheet("B = A", "$1 | 9", "2 | 9", head="A | B"), "UNIT"),
        (sheet("B = A", "1 | ", head="A | B"), "STALE"),
        (sheet("B = A", "1.00 | 1", "2 | 2.004", " | ", head="A | B"), ""),
        (sheet("B = A + 1", "1/2/2030 | x", head="A | B"), "DATE NOTE"),
        (sheet("A = A", "1"), "CYCLE"),
        (sheet("a = b + c\nb = b\nc = d\nd = c\nassert a > 0"), "NOTE CYCLE CYCLE"),
        (sheet("a = 1 / 0\nb = a\nassert b > 0"), "TYPE NOTE"),
        (sheet('"A" is a\nassert 1 < 2', "1"), "WARN"),
        (sheet("B = t.A", "1 | 1", head="A | B") + sheet("", "1", id="t"), "VECTOR"),
    ],
)
def test_findings(text, codes):
    assert " ".join(found.code for found in findings(text)) == codes


def anchored(prose, expression):
    return sheet(f"x = {expression}", "1") + re.sub(r"@(\|\w+)?", r"<!--vmark=s.x\1-->", prose)


@pytest.mark.parametrize(
    ("expression", "before", "after"),
    [
        ("1.50", "**_**@ *0*@ `?`@", "**1.50**@ *1.50*@ `1.50`@"),
        ("-1.50", "**$0**@ and **0**@", "**-$1.50**@ and **-$1.50**@"),
        ("1.50", "**0kg**@", "**1.50 kg**@"),
        ("1.50", "> - costs $7 @", "> - costs $1.50 @"),
        ("1.50", "**1.5**@ **1.504**@", "**1.5**@ **1.504**@"),
        ("2", "é **0**<!-- vmark = s.x -->", "é **2**<!-- vmark = s.x -->"),
        ("2030-05-06", "due 2030-01-01@", "due 2030-05-06@"),
        ('"paid"', "**due**@", "**paid**@"),
        ("0.125", "**0.125**@|percent", "**12.5%**@|percent"),
        ('"a b"', "**_**@|nbsp", "**a&nbsp;b**@|nbsp"),
    ],
)
def test_an_anchor_is_rewritten(expression, before, after):
    assert formatted(anchored(before, expression)) == anchored(after, expression)
    assert problems(anchored(after, expression)) == []


@pytest.mark.parametrize(
    ("expression", "prose", "expected"),
    [
        ("1", "**1** @", "ANCHOR no value to rewrite"),
        ("1", "@", "ANCHOR no value to rewrite"),
        ("1", "some@", "ANCHOR no number to rewrite"),
        ("1", "about 1,200@", "ANCHOR no number to rewrite"),
        ("2030-01-01", "soon@", "ANCHOR no date to rewrite"),
        ('"a"', "b@", "ANCHOR a string anchor cannot rewrite bare prose"),
        ('"<b>"', "**b**@", "ANCHOR the text"),
        ("1", "**1**<!--vmark=s.x%-->", "ANCHOR malformed anchor comment"),
        ("1", "**1**<!--vmark=s.y-->", "ANCHOR no scalar is named `s.y`"),
        ("1", "**1**<!--vmark=s.A-->", "ANCHOR `s.A` is a column"),
        ("1", "**1**@|big", "ANCHOR unknown display rule"),
        ("0.10", "10%@|percent", "ANCHOR a display rule needs"),
        ("0.1", "**1**@|percent", "PRECISION `percent` needs a width"),
        ("0.10", "**$1**@|percent", "UNIT a percent cannot"),
        ('"a"', "**1**@|percent", "TYPE `percent` needs a number"),
        ("1", "**1**@|nbsp", "TYPE `nbsp` needs a string"),
        ('"a"', "`a`@|nbsp", "ANCHOR `nbsp` cannot"),
        ("1 / 3", "**1**@", "PRECISION `1 / 3` has no derivable precision"),
        ("1", "\n" + sheet("y = SUM(A)", "**5**@", id="t"), "ANCHOR an anchor cannot rewrite a cell"),
    ],
)
def test_an_anchor_is_refused_and_left_alone(expression, prose, expected):
    text = anchored(prose, expression)
    [found] = problems(text)
    assert f"{found.code} {found.message}".startswith(expected)
    assert formatted(text) == text


@pytest.mark.parametrize(
    "text",
    [
        sheet("chart c as pie of A labelled A", "1"),
        sheet("x = 1") + "![c](c.svg)<!--vmark=s.c-->",
        sheet("x = 1", id="s from rows.csv"),
        *(
            sheet(f"param n precision 0 {domain} = default 2")
            for domain in ["in [1, 9)", "in {1, 2}", "natural", "∈ ℤ"]
        ),
        sheet("param n precision 0 in [0, 8] lattice 2 = default 4"),
        sheet("report gates"),
        sheet("x = 1", "1", head="Mass [kg]"),
        sheet("v [m/s] precision 1 = 3"),
        sheet("x = 3 [kg]"),
        "```vmark\n[N] = [kg⋅m/s^2]\n```",
        sheet("x = 1") + "**1**<!--vmark=s.x|unit-->",
        "<!--vmark:report #s gates-->",
    ],
)
def test_a_later_feature_is_named_as_unsupported(text):
    assert "UNSUPPORTED" in [found.code for found in problems(text)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("| 2 |  $0 |", "| 2 |  -$4 |"),
        ("| 2 | 0kg |", "| 2 | -4 kg |"),
        ("| 2 | **0** note | more |", "| 2 | **-4** note | more |"),
        ("| 2 |     |", "| 2 |  -4 |"),
        ("| 2 |", "| 2 | -4 |"),
        ("2", "2 | -4 |"),
    ],
)
@pytest.mark.parametrize("rows_above", [0, 200])
def test_a_cell_is_rewritten(before, after, rows_above):
    def document(row):
        return "| A | B |\n|-|-|\n" + f"{after}\n" * rows_above + f"{row}\n" + sheet("B = A * -2")

    assert formatted(document(before)) == document(after)


@pytest.mark.parametrize("row", ["| 7@ | 7@ | 7@ |", "7@|7@|7@", "  |7@ \\||7@|7@"])
def test_an_anchor_in_a_table_rewrites_only_cells_that_no_formula_uses(row):
    text = f"| K | A | Z |\n|-|-|-|\n{row}\n{row}\n".replace("@", "<!--vmark=s.x-->") + sheet("x = COUNT(A)")
    assert re.findall(r"(.)<!--", formatted(text)) == list("272272")


def test_skipping_the_rows_of_long_tables_changes_no_finding(monkeypatch):
    texts = [text for seed in range(400) if (text := damaged(seed).decode()).count("|") > 256]
    assert len(texts) > 50
    quick = [repr(findings(text)) for text in texts]
    monkeypatch.setattr("spendgate.vmark.markdown._row_runs", lambda data: [])
    assert [repr(findings(text)) for text in texts] == quick


def test_only_dates_with_one_reading_are_fixed():
    text = sheet("x = MAX(A)", "25.12.2030", "1/2/2030", "1/2/30")
    assert formatted(text) == text
    assert formatted(text, dates=True) == text.replace("25.12.2030", "2030-12-25")


def test_crlf_a_bom_and_blank_rows_survive():
    saved = "\ufeff" + BILL.replace("| glue", "| | | | |\n| glue").replace("\n", "\r\n")
    assert findings(saved) == []
    assert formatted(saved.replace("6.50", "7")) == saved


def unowned(data):
    text = re.sub(r"(?m)^(\| k (?:\|[^|]*){2}\|)[^|]*", r"\1", data.decode())
    return re.sub(r"⟦ .*?<!--", "", text)


@pytest.mark.parametrize("seed", range(150))
def test_fmt_is_idempotent_leaves_nothing_stale_and_touches_only_what_it_owns(seed):
    data = drawn(Random(seed)).encode()
    once = repair(parse(data)).data
    assert repair(parse(once)).data == once
    assert "STALE" not in [found.code for found in findings(once.decode())]
    assert unowned(once) == unowned(data)


def test_damaged_documents_settle_after_one_fmt():
    for seed in [*range(300), 3484]:
        once, twice = exercise(damaged(seed))
        assert once == twice, seed


@pytest.mark.parametrize(("opening", "closing"), [("(", ")"), ("-", ""), ("ABS(", ")"), ("1 + ", ""), ("1 ^ ", "")])
def test_expressions_nest_256_deep(opening, closing):
    assert problems(sheet(f"x = {opening * 255}1{closing * 255}")) == []
    [found] = problems(sheet(f"x = {opening * 5000}1{closing * 5000}"))
    assert found.message == "expression is nested more than 256 levels deep"


@pytest.mark.parametrize("unit", ["> ", "- ", "[", "*a ", "<!--", "`a", "1,"])
def test_deeply_nested_markdown_hides_nothing(unit):
    assert [found.code for found in problems(sheet("assert 1 > 2") + unit * 20_000)] == ["ASSERT"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bytes(MAX_BYTES + 1), "larger than 128 MB"),
        (lambda: b"word " * 300_000, "more than 1 MB of text"),
        (lambda: sheet("x = 1", *["1"] * 20_000, head="|".join(map(str, range(600)))).encode(), "10,000,000 cells"),
        (lambda: b"\ncaf\xe9", "line 2 is not UTF-8"),
        (lambda: BILL.encode("utf-16-le"), "NUL bytes"),
    ],
)
def test_a_file_is_refused(make, message):
    with pytest.raises(DocumentError, match=message):
        parse(make())


def test_npv_with_a_rate_for_each_row_is_limited():
    [found, *_] = problems(sheet("B precision 2 = NPV(A, A)", *map(str, range(1001)), head="A | B"))
    assert "limited to 1,000,000 rates times rows" in found.message
