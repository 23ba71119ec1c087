"""All state: the tables, the file store, and every transition between states."""
