"""What a document says about itself: which version of the ledger format it has, and whether a run has sealed it."""

from typing import NamedTuple

from spendgate.vmark import Document

FORMAT = 1
RUNS = "sealed_runs"

_OPENING = "<!--spendgate:format "


class Marker(NamedTuple):
    version: str | None  # None for a document that spendgate has neither created nor sealed.
    sealed: bool

    @property
    def objection(self) -> str | None:
        if self.version in (None, str(FORMAT)):
            return None
        return f"its ledger format is newer than {FORMAT}, the one that this version reads; upgrade spendgate"


def marker_text(*, sealed: bool) -> str:
    return f"{_OPENING}{FORMAT}{' sealed' if sealed else ''}-->"


def read_marker(document: Document) -> Marker:
    version, sealed = None, RUNS in document.sheets
    for element in document.elements:
        text = document.data[element.start : element.end].decode().strip() if element.kind == "HtmlBlock" else ""
        if text.startswith(_OPENING):
            found, _, flag = text.removeprefix(_OPENING).removesuffix("-->").strip().partition(" ")
            version = found if version in (None, str(FORMAT)) else version
            sealed |= flag == "sealed"
    return Marker(version, sealed)
