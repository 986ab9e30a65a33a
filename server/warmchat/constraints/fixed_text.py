"""Limits the text that a schema leaves no choice in. llguidance walks all of it at once, on the engine's thread."""

import json
import re
from typing import Any

MAX_FIXED_BYTES = 8192
PATTERN_PART = re.compile(r"\\[pPx]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\{(\d{1,30})(?:,\d*)?\}|.", re.DOTALL)


def has_long_fixed_text(schema: Any) -> bool:
    if isinstance(schema, list):
        return any(map(has_long_fixed_text, schema))
    if not isinstance(schema, dict):
        return False
    literals = [schema.get("const"), *(schema["enum"] if isinstance(schema.get("enum"), list) else ())]
    if isinstance(schema.get("properties"), dict):
        literals += schema["properties"]
    if any(len(json.dumps(each, ensure_ascii=False).encode()) > MAX_FIXED_BYTES for each in literals):
        return True
    if isinstance(schema.get("pattern"), str) and _shortest_match(schema["pattern"]) > MAX_FIXED_BYTES:
        return True
    return any(map(has_long_fixed_text, schema.values()))


def _shortest_match(pattern: str) -> int:
    """In characters, counting each group's longest alternative."""
    groups: list[tuple[int, int]] = []  # for each open one, the two lengths below as they were outside it
    longest = length = last = 0  # of the earlier alternatives, of this one, and of its last item
    for part in PATTERN_PART.finditer(pattern):
        if part[1]:
            length, last = length + last * (int(part[1]) - 1), last * int(part[1])
        elif part[0] == "(":
            groups.append((longest, length))
            longest = length = 0
        elif part[0] == ")" and groups:
            last = max(longest, length)
            longest, length = groups.pop()
            length += last
        elif part[0] == "|":
            longest, length = max(longest, length), 0
        elif part[0] not in "^$?*+":
            length, last = length + 1, 1
        if length > MAX_FIXED_BYTES:
            break
    return max(longest, length)
