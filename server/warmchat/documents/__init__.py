"""Reads the text of the files that clients attach to messages."""
