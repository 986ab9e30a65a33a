"""Makes any text safe to print."""

import re

# Characters that are unsafe to print: control characters other than tab and newline, and bidi overrides.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    return CONTROLS.sub(lambda match: "" if match[0] == "\r" else ascii(match[0])[1:-1], text)
