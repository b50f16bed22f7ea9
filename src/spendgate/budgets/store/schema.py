"""The store's tables, and their version."""

from spendgate.budgets.store.database import Database
from spendgate.errors import StoreError

VERSION = 1
NAMESPACE = "spendgate"  # In PostgreSQL, the schema that keeps these tables apart from others'.

_AMOUNT = "nano_usd BIGINT NOT NULL, tokens BIGINT NOT NULL, model_calls BIGINT NOT NULL, tool_calls BIGINT NOT NULL"

_TABLES = {
    # Runs that have not closed, and their calls. A call in flight stands in the journal at its worst case.
    "runs": "id TEXT PRIMARY KEY, run_key TEXT NOT NULL UNIQUE, header TEXT NOT NULL, opening BYTEA",
    "journal": "run TEXT, call_id TEXT, entry TEXT NOT NULL, PRIMARY KEY (run, call_id)",
    # Named budgets as they stand, and every form that each has had. Removing one leaves its changes and calls.
    "budgets": """name TEXT PRIMARY KEY, parent TEXT, per TEXT, timezone TEXT NOT NULL,
        max_nano_usd BIGINT, max_tokens BIGINT, max_model_calls BIGINT, max_tool_calls BIGINT""",
    "changes": "budget TEXT, number BIGINT, change TEXT NOT NULL, PRIMARY KEY (budget, number)",
    "tokens": """digest TEXT PRIMARY KEY, budget TEXT NOT NULL, label TEXT NOT NULL,
        created DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION, revoked DOUBLE PRECISION""",
    # Their calls: `holds` until they settle, then `entries`. A hold whose owner's lease has ended counts as spent.
    "owners": "id TEXT PRIMARY KEY, lease_end DOUBLE PRECISION NOT NULL",
    "holds": f"""call_id TEXT, budget TEXT, period BIGINT NOT NULL, owner TEXT NOT NULL, {_AMOUNT},
        entry TEXT NOT NULL, PRIMARY KEY (call_id, budget)""",
    "entries": f"""budget TEXT, at DOUBLE PRECISION, call_id TEXT, {_AMOUNT},
        entry TEXT NOT NULL, PRIMARY KEY (budget, at, call_id)""",
    # Running totals of those two, so that a decision costs the same however many calls are recorded or in flight.
    "held": f"budget TEXT, period BIGINT, owner TEXT, {_AMOUNT}, PRIMARY KEY (budget, period, owner)",
    "spend": f"budget TEXT, period BIGINT, {_AMOUNT}, PRIMARY KEY (budget, period)",
}


def ensure_schema(database: Database) -> None:
    """Create the tables on first use, inside the caller's transaction, and refuse a store from a newer release."""
    # Looking first, unlike IF NOT EXISTS, needs no right to create anything.
    if database.remote:
        ((has_namespace, has_tables),) = database.execute(
            "SELECT to_regnamespace(?), to_regclass('spendgate_schema')", (NAMESPACE,)
        )
        if not has_namespace:
            database.execute(f"CREATE SCHEMA {NAMESPACE}")
    else:
        has_tables = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'spendgate_schema'")
    if not has_tables:
        for name, columns in _TABLES.items():
            clustered = "" if database.remote or name == "runs" else " WITHOUT ROWID"
            database.execute(f"CREATE TABLE {name} ({columns}){clustered}")
        database.execute("CREATE TABLE spendgate_schema (version INTEGER NOT NULL)")
        database.execute("INSERT INTO spendgate_schema VALUES (?)", (VERSION,))
    elif newer := database.execute("SELECT version FROM spendgate_schema WHERE version > ?", (VERSION,)):
        raise StoreError(
            f"the store {database.name} has format version {newer[0][0]}, and this spendgate reads up to "
            f"{VERSION}; upgrade spendgate, or name another store with --store"
        )
