"""Reads a text file that a person wrote, up to a size."""

from pathlib import Path

from spendgate.errors import SpendgateError, UsageError

_SHORTEN = "check that it is the right file, or shorten it"


def read_bytes(
    path: str | Path, max_bytes: int, remedy: str, kind: type[SpendgateError] = UsageError, if_large: str = _SHORTEN
) -> bytes:
    """`remedy` is for a file that cannot be read. The error's `__cause__` is then the `OSError`."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise kind(f"cannot read {path or 'an empty path'}: {error.strerror}; {remedy}") from error
    if len(data) > max_bytes:
        size = f"{max_bytes >> 20} MB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise kind(f"{path}: it is larger than {size}; {if_large}")
    return data


def read_text(path: str | Path, max_bytes: int, remedy: str, kind: type[SpendgateError] = UsageError) -> str:
    """UTF-8 without its byte order mark, and with `\\n` for each line ending. No message quotes the content."""
    data = read_bytes(path, max_bytes, remedy, kind)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise kind(f"{path}:{line} is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise kind(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
