"""Reads a text file, and marks a document's text in a message."""

import io
import re
from typing import Literal

SAVE_AGAIN = "if it is text, save it as UTF-8, and if not, as a PDF"


class BadDocument(Exception):
    """The message names the cause and the remedy."""


def decoded(file: bytes) -> str:
    """With newlines as Unix writes them."""
    try:
        text = io.TextIOWrapper(io.BytesIO(file), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise BadDocument(f"it is neither a PDF nor text in UTF-8: {SAVE_AGAIN}") from None
    if "\0" in text:
        raise BadDocument(f"it holds NUL characters, as UTF-16 and binary files do: {SAVE_AGAIN}")
    if not text.strip():
        raise BadDocument("it is empty")
    return text


def marked(text: str, element: Literal["file", "search_result"] = "file", **attributes: str | None) -> str:
    """The form in which the model reads a document, and in which it is stored."""
    one_line = str.maketrans('"\n\r', "'  ")
    named = "".join(f' {name}="{value.translate(one_line)}"' for name, value in attributes.items() if value is not None)
    body = text.rstrip().lstrip("\n")
    return f"<{element}{named}>\n{body}\n</{element}>\n\n"


def first_attribute(marked_text: str) -> str:
    """The name of a marked file, or the source of a search result."""
    found = re.match(r'<\w+ \w+="([^"]*)"', marked_text)
    return found[1] if found else ""


def is_marked(text: str) -> bool:
    return text.endswith(("\n</file>\n\n", "\n</search_result>\n\n"))
