"""Where holds are made durable: one set of SQL, on SQLite or PostgreSQL."""
