"""Parsers that split a reply into content, reasoning and tool calls."""
