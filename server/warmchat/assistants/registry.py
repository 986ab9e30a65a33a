"""A server's named assistants, and what choosing one does to a turn's options."""

import asyncio
from typing import Any

from warmchat.assistant_file import Assistant
from warmchat.assistants.binding import Binding
from warmchat.assistants.toolbox import Toolbox
from warmchat.protocol.errors import bad_option
from warmchat.protocol.options import Options
from warmchat.settings import Settings


class Assistants:
    def __init__(self, settings: Settings) -> None:
        self._settings, self.by_name = settings, settings.named_assistants
        self._toolboxes = {name: Toolbox(name, each) for name, each in self.by_name.items() if each.mcp}

    def toolbox(self, name: str | None) -> Toolbox | None:
        """None unless the server runs this assistant's tools."""
        return self._toolboxes.get(name or "")

    def binding(self, name: str) -> Binding:
        assistant, settings = self.by_name[name], self._settings
        defaults = assistant.options.over(settings.default_options)
        return Binding(name, assistant, assistant.model or settings.model, defaults)

    def chosen(self, inherited: dict[str, Any]) -> Assistant | None:
        """The assistant that these held options name. Raises `Refusal`."""
        return self._settings.assistant(inherited.get("assistant"))

    def with_options(self, inherited: dict[str, Any]) -> dict[str, Any]:
        """The held options, with their assistant's options under them and its model over them."""
        if not (assistant := self.chosen(inherited)):
            return inherited
        return assistant.options.given() | inherited | ({"model": assistant.model} if assistant.model else {})

    async def with_tools(self, inherited: dict[str, Any], given: Options) -> dict[str, Any]:
        """Add the tools of their assistant's servers."""
        if not (toolbox := self.toolbox(inherited.get("assistant"))):
            return inherited
        if given.tools is not None:
            raise bad_option("unsupported", "tools", "this assistant has tools of its own, which the server runs")
        return inherited | {"tools": await toolbox.definitions()}

    async def list_tools(self) -> None:
        """Ahead of the first turn, so that it need not wait, and so that the log shows a fault at the start."""
        await asyncio.gather(*(toolbox.definitions() for toolbox in self._toolboxes.values()))

    async def close(self) -> None:
        await asyncio.gather(*(toolbox.close() for toolbox in self._toolboxes.values()))
