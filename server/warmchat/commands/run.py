"""`warmchat run`: a terminal chat with a private server in the same process."""

import asyncio
import gc
import logging
import secrets
import shlex
import socket
import tempfile
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

import uvicorn
from filelock import FileLock, Timeout
from rich.console import Console

from warmchat.app import create_app
from warmchat.client.terminal_chat import ChatFlags, chat_in_terminal
from warmchat.errors import StartupError
from warmchat.logs import start_logging
from warmchat.serve import listen, show_progress, tune_process, uvicorn_config
from warmchat.settings import Settings

ANY_HUB_MODEL = "*/*"


class _QuietServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Install no signal handlers, so that Ctrl-C reaches the chat and does not stop the server."""
        return nullcontext()


def _data_folder(settings: Settings, cleanup: ExitStack) -> Path | None:
    """Lock a data folder apart from `warmchat serve`'s, so that both can run. None if another `run` holds it."""
    folder = settings.data_dir / "run"
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        cleanup.enter_context(FileLock(settings.data_dir / "run.lock", blocking=False))
    except Timeout:
        return None
    except OSError as error:
        raise StartupError(f"--data-dir: cannot use {settings.data_dir}: {error.strerror}") from None
    return folder


async def _chat(settings: Settings, listener: socket.socket, flags: ChatFlags, console: Console) -> None:
    app = create_app(settings)
    server = _QuietServer(uvicorn_config(app, settings))
    async with app.router.lifespan_context(app):
        await show_progress(app.state.backend, console)
        await app.state.backend.loading
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await chat_in_terminal(flags)
        finally:
            server.should_exit = True
            await serving


def run(settings: Settings, flags: ChatFlags) -> None:
    console = Console(stderr=True)
    start_logging("text", console)
    logging.getLogger("warmchat").setLevel(logging.WARNING)
    tune_process()
    with ExitStack() as cleanup:
        command = f"{flags.command} {shlex.quote(settings.model)}"
        if not (folder := _data_folder(settings, cleanup)):
            if flags.session:
                raise StartupError("--session: another warmchat run has the stored chats open; leave that one first")
            console.out("Another warmchat run is open, so this chat will not be kept.", highlight=False)
            folder, command = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), ""
        key = secrets.token_hex(16)  # other users of this machine can reach the port
        own = {"data_dir": folder, "port": 0, "api_key": [f"default={key}"]}
        settings = settings.model_copy(update=own | {"allow_model": [*settings.allow_model, ANY_HUB_MODEL]})
        listener = cleanup.enter_context(listen(settings))
        url, options = f"ws://127.0.0.1:{listener.getsockname()[1]}", {"model": settings.model} | flags.options
        flags = replace(flags, url=url, token=key, options=options, command=command)
        cleanup.callback(gc.unfreeze)  # otherwise Triton's bindings report frozen objects as leaks at exit
        asyncio.run(_chat(settings, listener, flags, console))
