"""The life of one call: count, admit, wait, settle, record."""
