"""The model names that clients may ask for."""

import re
from pathlib import PureWindowsPath

from warmchat.model_names import OLLAMA_PREFIX, is_ollama_name
from warmchat.protocol.errors import bad_option
from warmchat.protocol.model import suggestion
from warmchat.settings import Settings

WILDCARD = "*"
# A wildcard stays within one part of a name. It cannot begin that part with `.` or `~`, or a name could leave the
# folder that its pattern gives.
NAME_CHARACTERS, LEADING_DOT = r"[A-Za-z0-9_.:+-]*", r"(?!\.)"
LONGEST_NAME = 512


def _expression(pattern: str) -> re.Pattern[str]:
    def for_part(part: str) -> str:
        pieces = re.split(r"\*+", part)
        return (LEADING_DOT if len(pieces) > 1 else "") + NAME_CHARACTERS.join(map(re.escape, pieces))

    return re.compile("".join(map(for_part, re.split(r"([/\\])", pattern))))


def _anchor(name: str) -> str:
    """The drive and the root that a path starts with, on any system, or the prefix of Ollama's models."""
    return OLLAMA_PREFIX if is_ollama_name(name) else PureWindowsPath(name).anchor


class AllowedModels:
    def __init__(self, settings: Settings) -> None:
        self.default = settings.model
        self._of_assistants = {name: each.model for name, each in settings.named_assistants.items()}
        named = [name for name in settings.allow_model if WILDCARD not in name]
        self.names = list(dict.fromkeys([self.default, *named, *filter(None, self._of_assistants.values())]))
        self.patterns = [pattern for pattern in settings.allow_model if WILDCARD in pattern]
        self._expressions = list(map(_expression, self.patterns))

    def __contains__(self, name: object) -> bool:
        if name in self.names:
            return True
        if not isinstance(name, str) or len(name) > LONGEST_NAME or "" in name.split("/")[1:]:
            return False
        # Only an absolute pattern may match an absolute path. Otherwise `*/*` would match `/etc` and `C:/Users`.
        # Likewise, it must not match the private models in Ollama's folder.
        return any(
            expression.fullmatch(name) and _anchor(name) == _anchor(pattern) and name
            for pattern, expression in zip(self.patterns, self._expressions, strict=True)
        )

    def resolve(self, name: str | None) -> str:
        """The model that the option `model` names. Raises `Refusal`."""
        if name and name not in self:
            reason = f"this server does not offer {name[:128]!r} (--allow-model){suggestion(name, self.names)}"
            raise bad_option("invalid", "model", reason)
        return name or self.default

    def or_default(self, name: object) -> str:
        """The model that a request names, itself or by its assistant. Any other name stands for the default model."""
        if isinstance(name, str) and name in self._of_assistants:
            return self._of_assistants[name] or self.default
        return str(name) if name in self else self.default
