"""Session storage: one interface, with a SQLite and a Redis implementation."""
