"""What a message inherits from its path, remembered so that a turn need not go through a long conversation."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from warmchat.protocol.messages import ROOT, Message
from warmchat.protocol.transcript import Transcript


@dataclass(frozen=True, slots=True)
class Inheritance:
    options: dict[str, Any] = field(default_factory=dict)  # the held ones, but for `soft_prompt`
    # Each with the option `model` as it stood, the newest last. A soft prompt means nothing to another model.
    soft_prompts: dict[str, Any] = field(default_factory=dict)
    system: str | None = None  # the id of the message that is the system prompt

    def after(self, messages: Iterable[Message]) -> "Inheritance":
        result = self
        for message in messages:
            if "options" in message:
                options, soft_prompts = result.options | message["options"], dict(result.soft_prompts)
                if "soft_prompt" in options:
                    soft_prompts.pop(model := options.get("model", ""), None)
                    soft_prompts[model] = options.pop("soft_prompt")
                result = replace(result, options=options, soft_prompts=soft_prompts)
            if message["role"] == "system" and not (message.get("ephemeral") or message.get("inline")):
                result = replace(result, system=message["id"])
        return result

    def held(self, default_model: str, model: str | None = None) -> dict[str, Any]:
        """The options for a turn on `model`, or on the path's own."""
        model = (self.options.get("model") if model is None else model) or default_model
        own = [value for name, value in self.soft_prompts.items() if (name or default_model) == model]
        return self.options | ({"soft_prompt": own[-1]} if own else {})


class Inheritances:
    """Any thread may use it. What it remembers never changes, as a message keeps its role and its options."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._known = {ROOT: Inheritance()}

    def at(self, name: str) -> Inheritance:
        """With what that message itself sets."""
        unknown = []
        while name not in self._known:
            unknown.append(self._transcript.messages[name])
            name = unknown[-1]["parent"]
        inheritance = self._known[name]
        for message in reversed(unknown):
            inheritance = self._known[message["id"]] = inheritance.after([message])
        return inheritance
