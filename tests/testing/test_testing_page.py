"""The examples in docs/testing.md print what the page says."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=["bill", "script"])
def test_an_example_prints_what_it_says(example, capsys):
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"# > (.*)", example)
