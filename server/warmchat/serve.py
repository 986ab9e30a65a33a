"""`warmchat serve`: runs the app under uvicorn, and tells the terminal how the start is going."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys

import uvicorn
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from starlette.applications import Starlette

from warmchat.api.backend import Backend
from warmchat.api.socket_protocol import SocketProtocol
from warmchat.errors import StartupError
from warmchat.heap import release_after_growth, use_one_arena
from warmchat.logs import start_logging
from warmchat.runners.interface import fast_parts
from warmchat.serving.model import LoadedModel
from warmchat.settings import Settings

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 0.1
STOP_SECONDS = 2
STALLED_SECONDS = 60
# New objects between garbage collections. Loading and streaming make few cycles, and a search for them stops replies.
GC_THRESHOLD = 50_000
# How long a worker keeps the GIL from the engine and the event loop, each time that one of them wants it back.
SWITCH_SECONDS = 0.0005


def _listen(settings: Settings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartupError(
            f"cannot listen on {settings.host}:{settings.port}: {cause}; choose another --port or --host"
        ) from None
    # asyncio sets this only on sockets created with IPPROTO_TCP. Without it, deltas wait for delayed ACKs.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # A closed socket keeps its unsent frames until the peer reads them, which a stalled one never does.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_SECONDS * 1000)
    return listener


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 open files is below --max-sockets."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = 10240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))


async def _show_progress(backend: Backend, console: Console) -> None:
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task, shown = None, ""
        while not backend.loading.done():
            stage, done, total = backend.progress
            if task is None or stage != shown:
                if task is not None:
                    bar.remove_task(task)
                if not console.is_terminal:
                    console.out(f"{stage}...", highlight=False)
                task, shown = bar.add_task(stage, total=None), stage
            bar.update(task, completed=done, total=total or None)
            await asyncio.wait([backend.loading], timeout=PROGRESS_SECONDS)


async def _log_progress(backend: Backend) -> None:
    logged = ""
    while not backend.loading.done():
        if (stage := backend.progress[0]) != logged:
            log.info("%s", logged := stage)
        await asyncio.wait([backend.loading], timeout=PROGRESS_SECONDS)


def _parts(parts: dict[str, bool]) -> dict[str, str]:
    return {"fast parts": ", ".join(f"{name} {'on' if on else 'off'}" for name, on in parts.items())} if parts else {}


def _tiers(model: LoadedModel) -> dict[str, str]:
    if not (memory := model.cache.memory):
        return {}
    size, page_bytes = memory.page_size, memory.page_bytes
    tiers = {f"{use.tier} cache": use.capacity for use in model.cache.usage() if use.tier != "device"}
    return {name: f"{pages * size:,} tokens ({pages * page_bytes >> 20:,}MB)" for name, pages in tiers.items() if pages}


def _states(model: LoadedModel) -> dict[str, str]:
    if not (checkpoints := model.cache.checkpoints):
        return {}
    slots = checkpoints.device.page_count
    return {"states": f"{slots:,} recurrent states ({slots * model.runner.state_bytes >> 20:,}MB)"}


def _batches(model: LoadedModel) -> str:
    tokens, chunk = model.runner.step_tokens, model.runner.shared_step_tokens
    return f"{min(model.max_running, tokens // 2)} replies, {tokens:,} tokens, prompts in {chunk:,} beside replies"


def _banner(backend: Backend, address: str) -> dict[str, str]:
    model, settings = backend.services.generator.model, backend.services.settings
    runner, capacity = model.runner, model.cache.capacity
    return {
        "model": model.name,
        **model.notes,
        "device": runner.device,
        "runner": runner.name,
        **_parts(fast_parts(runner)),
        "precision": runner.precision,
        "cache": f"{capacity:,} tokens ({capacity * runner.token_bytes >> 20:,}MB), context {model.context:,}",
        **_tiers(model),
        **_states(model),
        "batches": _batches(model),
        **({"draft": settings.draft_model} if settings.draft_model else {}),
        "sessions": backend.services.store.description,
        "chat page": f"http://{address}/",
        "OpenAI API": f"http://{address}/v1",
    }


async def _announce(backend: Backend, server: uvicorn.Server, listener: socket.socket, console: Console) -> None:
    is_json = backend.services.settings.log_format == "json"
    await (_log_progress(backend) if is_json else _show_progress(backend, console))
    if backend.failed:
        server.should_exit = True
        return
    # The libraries hold a million long-lived objects. Unless frozen, each full collection of them stalls every reply.
    gc.collect()
    gc.freeze()
    backend.services.tasks.spawn(release_after_growth())
    host, port = listener.getsockname()[:2]
    address = f"{f'[{host}]' if ':' in host else host}:{port}"
    banner, ready = _banner(backend, address), f"warmchat is ready at ws://{address}"
    if is_json:
        log.info("%s", ready, extra={name.lower().replace(" ", "_"): value for name, value in banner.items()})
    else:
        print(*(f"  {name:<10} {value}" for name, value in banner.items()), ready, sep="\n", flush=True)


async def _run(app: Starlette, settings: Settings, listener: socket.socket, console: Console) -> None:
    config = uvicorn.Config(
        app,
        lifespan="off",  # entered below instead, where a failure is one line and not a traceback
        log_config=None,
        access_log=False,  # query strings may hold tokens
        ws=SocketProtocol,
        ws_max_size=settings.max_frame,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=STOP_SECONDS,
    )
    server = uvicorn.Server(config)
    for stop in (signal.SIGINT, signal.SIGTERM):
        # uvicorn raises a signal again once it has stopped, which would otherwise cut the clean-up short.
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    async with app.router.lifespan_context(app):
        backend: Backend = app.state.backend
        announcer = asyncio.create_task(_announce(backend, server, listener, console))
        await server.serve([listener])
        announcer.cancel()
        if backend.failed:
            backend.loading.result()


def serve(app: Starlette, settings: Settings) -> None:
    console = Console(stderr=True)
    start_logging(settings.log_format, console)
    _allow_many_sockets()
    use_one_arena()
    gc.set_threshold(GC_THRESHOLD)
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        with _listen(settings) as listener:
            asyncio.run(_run(app, settings, listener, console))
    except StartupError as error:
        if settings.log_format == "text":
            raise
        log.critical("%s", error)
        raise SystemExit(1) from None
    finally:
        gc.unfreeze()  # or Triton's bindings list their frozen objects as leaks at exit
