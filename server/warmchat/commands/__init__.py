"""The commands that work with models on this machine: `run`, `pull`, `models` and `packed`."""
