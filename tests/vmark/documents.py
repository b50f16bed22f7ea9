"""Small documents, written out or drawn at random."""

from spendgate.vmark import Evaluation, check, parse

BILL = """\
| Item  | Qty | Price |   Net |
|-------|----:|------:|------:|
| bolts |   4 |  2.50 | 10.00 |
| glue  |   2 |  3.25 |  6.50 |

```vmark #shop
param cap precision 2 = default 20.00
Net = Qty * Price
total = SUM(Net)
left = cap - total
assert total <= cap
```

Spent **$16.50**<!--vmark=shop.total-->, with **$3.50**<!--vmark=shop.left--> to go.
"""


def sheet(rules, *rows, head="A", id="s"):
    """A block, below a table if there are rows. Cells are separated by `|`."""
    lines = [head, "|".join("-" for _ in head.split("|")), *rows] if rows else []
    return "".join(f"| {line} |\n" for line in lines) + f"\n```vmark #{id}\n{rules}\n```\n\n"


def findings(text):
    return check(Evaluation(parse(text.encode())))


def problems(text):
    return [found for found in findings(text) if found.is_problem]


CELLS = [
    "1",
    "2.50",
    "-3",
    "0",
    "",
    "$4",
    "5 kg",
    "7%",
    "**8**",
    "`9`",
    "*1*",
    "2030-01-31",
    "31/01/2030",
    "é",
    "1,200",
]
ATOMS = [
    "A",
    "B",
    "x",
    "y",
    "2",
    "0",
    "0.5",
    "9999",
    "5%",
    "2030-01-31",
    '"a"',
    '"*"',
    '""',
    '"# b"',
    "SUM(A)",
    "MAX(C)",
]
FORMS = [
    *(f"({{}} {op} {{}})" for op in ["+", "-", "*", "/", "^", "<", "==", "and"]),
    *(f"{name}({{}}, {{}})" for name in ["ROUND", "MOD", "FLOOR", "CEILING", "EOMONTH"]),
    *["IF({} > 1, {}, {})", "PMT({}, {}, {})", "SQRT({})", "-{}", "|{}|", "NPV({}, A)", "IRR(B)", "AVG(C)"],
]


def expression(random, depth=2):
    if not depth or random.random() < 0.4:
        return random.choice(ATOMS)
    return random.choice(FORMS).format(*(expression(random, depth - 1) for _ in range(3)))


def drawn(random):
    """A document whose tool-owned text is column C and whatever stands between `⟦ ` and a comment."""
    pool = random.choice([CELLS[:4], CELLS])
    rows = [" | ".join(["k", *random.choices(pool, k=3), "z"]) for _ in range(random.choice([1, 2, 3, 50]))]
    rules = [f"{name}{random.choice(['', ' precision 2'])} = {expression(random)}" for name in "Cxy"]
    seeds = ["**0**", "`_`", "*$1*", "12", "2030-01-01", "**5%**", "$3", "_1_"]
    anchors = [f"⟦ {random.choice(seeds)}<!--vmark=s.{name}-->" for name in ("x", "y", "x|percent", "y|nbsp")]
    text = sheet("\n".join([*rules, f"assert {expression(random)}"]), *rows, head="K | A | B | C | Z")
    return (text + " and ".join(anchors) + "\n").replace("\n", random.choice(["\n", "\r\n"]))
