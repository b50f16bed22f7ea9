"""The store's tables, and their version."""

from spendgate.budgets.store.database import Database
from spendgate.errors import StoreError

VERSION = 1

_AMOUNT = "nano_usd BIGINT NOT NULL, tokens BIGINT NOT NULL, model_calls BIGINT NOT NULL, tool_calls BIGINT NOT NULL"

_TABLES = {
    # Runs that have not closed, and their calls. A call in flight stands in the journal at its worst case.
    "runs": "id TEXT PRIMARY KEY, run_key TEXT NOT NULL UNIQUE, header TEXT NOT NULL, opening BYTEA",
    "journal": "run TEXT, call_id TEXT, entry TEXT NOT NULL, PRIMARY KEY (run, call_id)",
    # Named budgets. A hold whose owner has stopped renewing its lease counts as spent.
    "budgets": """name TEXT PRIMARY KEY, parent TEXT, per TEXT, timezone TEXT NOT NULL,
        max_nano_usd BIGINT, max_tokens BIGINT, max_model_calls BIGINT, max_tool_calls BIGINT""",
    "owners": "id TEXT PRIMARY KEY, lease_end DOUBLE PRECISION NOT NULL",
    "holds": f"""budget TEXT, call_id TEXT, period BIGINT NOT NULL, owner TEXT NOT NULL, {_AMOUNT},
        entry TEXT NOT NULL, PRIMARY KEY (budget, call_id)""",
    "entries": "budget TEXT, period BIGINT, call_id TEXT, entry TEXT NOT NULL, PRIMARY KEY (budget, period, call_id)",
    "spend": f"budget TEXT, period BIGINT, {_AMOUNT}, PRIMARY KEY (budget, period)",
}


def ensure_schema(database: Database) -> None:
    """Create the tables on first use, inside the caller's transaction, and refuse a store from a newer release."""
    database.execute("CREATE TABLE IF NOT EXISTS spendgate_schema (version INTEGER NOT NULL)")
    versions = database.execute("SELECT version FROM spendgate_schema")
    if not versions:
        for name, columns in _TABLES.items():
            clustered = "" if database.remote or name == "runs" else " WITHOUT ROWID"
            database.execute(f"CREATE TABLE {name} ({columns}){clustered}")
        database.execute("INSERT INTO spendgate_schema VALUES (?)", (VERSION,))
    elif versions[0][0] > VERSION:
        raise StoreError(
            f"the store {database.name} has format version {versions[0][0]}, and this spendgate reads up to "
            f"{VERSION}; upgrade spendgate, or name another store with --store"
        )
