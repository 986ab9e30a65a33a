"""Messages in, deltas out, with no session."""
