"""Finding a model: its name, the Hub, folders on this machine, and its fingerprint."""
