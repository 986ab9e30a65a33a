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
from starlette.applications import Starlette
from uvicorn.server import HANDLED_SIGNALS

from warmchat.api.backend import Backend
from warmchat.api.socket_protocol import SocketProtocol
from warmchat.errors import StartupError
from warmchat.heap import freeze_libraries, release_after_growth, use_one_arena
from warmchat.logs import start_logging
from warmchat.progress_bar import progress_bar
from warmchat.settings import Settings

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 0.1
STOP_SECONDS = 2
STALLED_SECONDS = 60
# New objects between garbage collections. Loading and streaming make few cycles, and a search for them stops replies.
GC_THRESHOLD = 50_000
# How long a worker keeps the GIL from the engine and the event loop, each time that one of them wants it back.
SWITCH_SECONDS = 0.0005


def listen(settings: Settings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        # Python adds the address in brackets. `os.strerror` would not, but it knows none of Windows' socket errors.
        cause = "unknown host" if _is_unknown_host(error) else str(error.strerror).partition(" (")[0]
        raise StartupError(
            f"cannot listen on {settings.host}:{settings.port}: {cause}; choose another --port or --host"
        ) from None
    # asyncio sets this only on sockets created with IPPROTO_TCP. Without it, deltas wait for delayed ACKs.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # A closed socket keeps its unsent frames until the peer reads them, which a stalled one never does.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_SECONDS * 1000)
    return listener


def _is_unknown_host(error: OSError) -> bool:
    return error.errno in (socket.EAI_NONAME, socket.EAI_AGAIN) or (error.errno or 0) <= 0


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 open files is below --max-sockets."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = 10240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))


async def show_progress(backend: Backend, console: Console) -> None:
    with progress_bar(console) as show:
        while not backend.loading.done():
            show(*backend.first_model.progress)
            await asyncio.wait([backend.loading], timeout=PROGRESS_SECONDS)


async def _log_progress(backend: Backend) -> None:
    logged = ""
    while not backend.loading.done():
        if (stage := backend.first_model.progress[0]) != logged:
            log.info("%s", logged := stage)
        await asyncio.wait([backend.loading], timeout=PROGRESS_SECONDS)


def _other_models(backend: Backend) -> dict[str, str]:
    if not (names := backend.settings.allow_model):
        return {}
    return {"also": f"{', '.join(names)}, in {(backend.models.budget.known_total or 0) >> 20:,}MB for all"}


def _banner(backend: Backend, address: str) -> dict[str, str]:
    assert backend.first_model.service
    model = backend.first_model.service.model
    return {
        "model": model.name,
        **model.notes,
        **model.banner(),
        **_other_models(backend),
        "sessions": backend.services.store.description,
        "chat page": f"http://{address}/",
        "OpenAI API": f"http://{address}/v1",
        "Ollama API": f"http://{address}",
    }


async def _announce(backend: Backend, server: uvicorn.Server, listener: socket.socket, console: Console) -> None:
    is_json = backend.services.settings.log_format == "json"
    await (_log_progress(backend) if is_json else show_progress(backend, console))
    if backend.failed:
        server.should_exit = True
        return
    if not backend.settings.allow_model:  # otherwise it was done before the load
        freeze_libraries()
    backend.services.tasks.spawn(release_after_growth())
    host, port = listener.getsockname()[:2]
    address = f"{f'[{host}]' if ':' in host else host}:{port}"
    banner, ready = _banner(backend, address), f"warmchat is ready at ws://{address}"
    if is_json:
        log.info("%s", ready, extra={name.lower().replace(" ", "_"): value for name, value in banner.items()})
    else:
        print(*(f"  {name:<10} {value}" for name, value in banner.items()), ready, sep="\n", flush=True)


def uvicorn_config(app: Starlette, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan="off",  # entered by the caller, where a failure is one line and not a traceback
        log_config=None,
        access_log=False,  # query strings may hold tokens
        ws=SocketProtocol,
        ws_max_size=settings.max_frame,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=STOP_SECONDS,
    )


async def _run(app: Starlette, server: uvicorn.Server, listener: socket.socket, console: Console) -> None:
    for stop in HANDLED_SIGNALS:
        # uvicorn raises a signal again once it has stopped, which would otherwise cut the clean-up short.
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    async with app.router.lifespan_context(app):
        backend: Backend = app.state.backend
        announcer = asyncio.create_task(_announce(backend, server, listener, console))
        await server.serve([listener])
        announcer.cancel()
        if backend.failed:
            backend.loading.result()


def tune_process() -> None:
    _allow_many_sockets()
    use_one_arena()
    gc.set_threshold(GC_THRESHOLD)
    sys.setswitchinterval(SWITCH_SECONDS)


def _hide_torch() -> None:
    """transformers imports torch whenever it is installed, though a tokenizer has no use for its 300 MB."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def serve(app: Starlette, settings: Settings) -> None:
    console = Console(stderr=True)
    start_logging(settings.log_format, console)
    tune_process()
    if settings.engine:
        _hide_torch()
    server = uvicorn.Server(uvicorn_config(app, settings))
    try:
        with listen(settings) as listener, asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
            runner.run(_run(app, server, listener, console))
    except StartupError as error:
        if settings.log_format == "text":
            raise
        log.critical("%s", error)
        raise SystemExit(1) from None
    finally:
        gc.unfreeze()  # or Triton's bindings list their frozen objects as leaks at exit
