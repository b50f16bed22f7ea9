"""A run as a document. `init`, `gate` and `record` are the commands of the same names."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spendgate.ledger.gating import Verdict, gate, init, record

__all__ = ["Verdict", "gate", "init", "record"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from spendgate.ledger import gating

    return getattr(gating, name)
