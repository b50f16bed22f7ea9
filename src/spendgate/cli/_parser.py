"""The argument parser that every command shares."""

import argparse
import re
from typing import Any, NoReturn

from spendgate.errors import UsageError


class Parser(argparse.ArgumentParser):
    """Reports a bad argument as one line with exit code 2, and ends its help with an example."""

    def __init__(self, prog: str, description: str = "", example: str = "", **options: Any) -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog="example:\n  " + example.replace("\n", "\n  ") if example else None,
            # A fixed width spares argparse the import of shutil, which `gate` would pay on every start.
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=100, max_help_position=32),
            allow_abbrev=False,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(://[^:/\s]*:)\S*(?=@)|(password=)[^\s&']*", r"\1\2***", message)  # A misplaced store URL.
        raise UsageError(f"{message}; see `{self.prog} --help`")
