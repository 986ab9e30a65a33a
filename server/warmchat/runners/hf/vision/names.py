"""Translates a tensor's name from one program's scheme to another's."""

import re
from collections.abc import Mapping


def renamed(name: str, replacements: Mapping[str, str]) -> str:
    """Apply each pattern's replacement in turn."""
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name
