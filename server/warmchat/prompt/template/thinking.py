"""Turns a reasoning effort into the arguments that one chat template takes."""

import re
from functools import cached_property
from typing import Any

from warmchat.prompt.template.samples import QUESTION, Render
from warmchat.protocol.options import Options

SWITCH = "enable_thinking"  # any template takes False for it, as the server closes a reasoning block that is left open
SWITCH_NAMES, EFFORT_NAMES = (SWITCH, "thinking"), ("reasoning_effort", "thinking_effort")
RANKS = {"none": 0, "no_think": 0, "minimal": 1, "low": 2, "medium": 3, "high": 4, "xhigh": 5, "max": 6}
# Templates' arguments for the reasoning of earlier turns, each with the value that keeps it.
HISTORY_NAMES = {
    **dict.fromkeys(("preserve_thinking", "preserved_thinking", "keep_past_thinking", "keep_reasoning"), True),
    **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), False),
}
USUAL_LEVELS = ("low", "medium", "high")


def is_switched_off(options: Options) -> bool:
    return (options.template_args or {}).get(SWITCH) is False


class ThinkingControls:
    def __init__(self, source: str, variables: set[str], render: Render) -> None:
        self._source, self._variables, self._render = source, variables, render
        self._effort_name = next((name for name in EFFORT_NAMES if name in variables), None)

    def for_switch(self, is_on: bool) -> dict[str, Any]:
        if is_on:
            return {self._switch_name: True} if self._switch_name else {}
        return {SWITCH: False, self._switch_name or SWITCH: False} | self._nearest_level("none")

    def for_effort(self, effort: str) -> dict[str, Any]:
        if effort == "none" or (effort == "minimal" and not self._effort_name):
            return self.for_switch(False)
        return self.for_switch(True) | self._nearest_level(effort)

    def for_history(self, *, keeps: bool) -> dict[str, Any]:
        return {name: value == keeps for name, value in HISTORY_NAMES.items() if name in self._variables}

    def _nearest_level(self, effort: str) -> dict[str, Any]:
        """The nearest level. A tie goes to the one further from medium. A level only the template knows is kept."""
        if not (self._effort_name and self._levels):
            return {}
        if effort not in RANKS:
            return {self._effort_name: effort}
        rank, middle = RANKS[effort], RANKS["medium"]
        levels = [level for level in self._levels if RANKS[level] or not rank] or self._levels
        return {self._effort_name: min(levels, key=lambda each: (abs(RANKS[each] - rank), -abs(RANKS[each] - middle)))}

    @cached_property
    def _switch_name(self) -> str | None:
        def has_effect(name: str) -> bool:
            return self._render([QUESTION], **{name: True}) != self._render([QUESTION], **{name: False})

        return next((name for name in SWITCH_NAMES if name in self._variables and has_effect(name)), None)

    @cached_property
    def _levels(self) -> list[str]:
        """Those that the template accepts. Some accept any word, so an unusual level must be named in the source."""
        assert self._effort_name
        named = [level for level in RANKS if level in USUAL_LEVELS or re.search(f"[\"']{level}[\"']", self._source)]
        arguments = self.for_switch(True)
        return [level for level in named if self._render([QUESTION], **arguments, **{self._effort_name: level})]
