"""`make docs` writes docs/commands.md from the commands' own help."""

import io
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path

from spendgate.cli import COMMANDS, main

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
HEAD = """# Commands

This page is each command's `--help`. Exit code 0 means fine; 1 a finding, a failed assert or a refused row; and 2 that
the command could not run. [`run` has its own codes](run.md#the-receipt-and-the-exit-code).
"""


def help_of(*words):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main([*words, "--help"])
    return output.getvalue()


def helps():
    for command in COMMANDS:
        text = help_of(command)
        yield command, text
        for action in re.findall(r"^    ([a-z]+) ", text.partition("\noptions:")[0], re.MULTILINE):
            yield f"{command} {action}", help_of(command, action)


def page():
    return HEAD + "".join(f"\n## {name}\n\n```text\n{text}```\n" for name, text in helps())


if __name__ == "__main__":
    PAGE.write_text(page())
