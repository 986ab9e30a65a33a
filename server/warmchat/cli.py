"""The command line. Each command imports what it needs, so `--help` and `chat` start without torch."""

import asyncio
import inspect
import io
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_origin

import typer
from pydantic import ValidationError

from warmchat.bundled import write_extension
from warmchat.errors import StartupError
from warmchat.settings import Settings

DEFAULT_URL = "ws://127.0.0.1:8000"
PULL_SETTINGS = (
    *("revision", "device", "precision", "kv_precision"),
    *("no_memory_check", "threads", "draft_model", "cache_dir"),
)
RUN_SETTINGS = (*PULL_SETTINGS, "context", "chat_template", "kv_memory", "allow_model", "data_dir")
STORE_SETTINGS = ("data_dir", "redis_url", "redis_prefix")
SCENARIO_FLAGS = ("scenario", "history", "reply_tokens", "prompts", "restart")
TRACE_FLAGS = ("trace_requests", "trace_block", "trace_rate", "trace_p99")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Url = Annotated[str, typer.Option(envvar="WARMCHAT_URL", help="The server's address.")]
Token = Annotated[str | None, typer.Option(envvar="WARMCHAT_TOKEN", help="An API key or JWT.")]


Session = Annotated[str | None, typer.Option(help="A session to open. By default, a new one.")]
System = Annotated[str | None, typer.Option(help="A system prompt.")]
TurnOptions = Annotated[str, typer.Option(help='Options for every turn, such as {"temperature": 0}.')]
Question = Annotated[str | None, typer.Argument(help="Answer only this, with any piped text as its context.")]
ModelName = Annotated[str, typer.Argument(help="A Hugging Face name, a folder or a GGUF file.")]


def _fail(message: object) -> NoReturn:
    print(f"warmchat: {''.join(c if c.isprintable() else ' ' for c in str(message))}", file=sys.stderr)
    raise typer.Exit(1)


def _refuse_flags(context: typer.Context, names: Iterable[str], why: str) -> None:
    """Fail if one of these was given, as it would have no effect."""
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            _fail(f"--{name.replace('_', '-')} {why}")


def _session_names(keys: Sequence[tuple[str, str]]) -> str:
    return ", ".join(map("/".join, keys[:10]))


def _setting_flags(names: Iterable[str]) -> list[inspect.Parameter]:
    """One flag for each of these settings. They arrive as text, and `Settings` checks them."""
    flags = []
    for name in names:
        field = Settings.model_fields[name]
        kind: Any = bool if field.annotation is bool else list[str] if get_origin(field.annotation) is list else str
        option = typer.Option(
            f"--{name.replace('_', '-')}",
            envvar=f"WARMCHAT_{name.upper()}",
            help=field.description,
            rich_help_panel=field.title,
            show_default=str(field.default) if field.default else False,
            show_envvar=False,
            metavar=None if kind is bool else "VALUE",
        )
        annotation = Annotated[kind | None, option]
        flags.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return flags


def _command_with(settings: Iterable[str]) -> Callable[[Callable[..., None]], None]:
    """Register a command whose `**given` takes the flags of these settings."""

    def register(command: Callable[..., None]) -> None:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *_setting_flags(settings)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command()(command)

    return register


@contextmanager
def _one_line_errors(other: type[Exception] = StartupError) -> Iterator[None]:
    try:
        yield
    except (StartupError, other) as error:
        _fail(error)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"warmchat {metadata.version('warmchat')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A chat server that keeps each session's KV cache warm."""


def parse_settings(given: dict[str, Any]) -> Settings:
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        flag = str(first["loc"][0]).replace("_", "-")
        raise StartupError(f"--{flag}: {first['msg'].removeprefix('Value error, ')}") from None


@_command_with(Settings.model_fields)
def serve(**given: Any) -> None:
    """Run the server. Each flag is also a variable: --kv-memory is WARMCHAT_KV_MEMORY."""
    with _one_line_errors():
        settings = parse_settings(given)
        from warmchat import serve as server
        from warmchat.app import create_app

        server.serve(create_app(settings), settings)


@app.command()
def chat(
    question: Question = None,
    url: Url = DEFAULT_URL,
    session: Session = None,
    token: Token = None,
    model: Annotated[str | None, typer.Option(help="One of the server's models.")] = None,
    assistant: Annotated[str | None, typer.Option(help="One of the server's assistants.")] = None,
    system: System = None,
    options: TurnOptions = "{}",
    read_ahead: Annotated[bool, typer.Option(help="Let the server prefill while you type.")] = True,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, and Ctrl-D leaves."""
    from warmchat.client import ChatError
    from warmchat.client.terminal_chat import ChatFlags, chat_in_terminal, parse_options

    with _one_line_errors(ChatError):
        command = "warmchat chat" if url == DEFAULT_URL else f"warmchat chat --url {shlex.quote(url)}"
        given = parse_options(options) | ({"model": model} if model else {})
        given |= {"assistant": assistant} if assistant else {}
        asyncio.run(chat_in_terminal(ChatFlags(url, command, session, token, system, given, read_ahead, question)))


@_command_with(RUN_SETTINGS)
def run(
    model: ModelName,
    question: Question = None,
    session: Session = None,
    system: System = None,
    options: TurnOptions = "{}",
    **given: Any,
) -> None:
    """Chat with a model, with no server to start. It is downloaded first if need be."""
    from warmchat.client import ChatError

    with _one_line_errors(ChatError):
        settings = parse_settings(given | {"model": model})
        from warmchat.client.terminal_chat import ChatFlags, parse_options
        from warmchat.commands import run as command

        folder = f" --data-dir {shlex.quote(given['data_dir'])}" if given["data_dir"] else ""
        flags = ChatFlags("", f"warmchat run{folder}", session, None, system, parse_options(options), True, question)
        command.run(settings, flags)


@_command_with(PULL_SETTINGS)
def pull(model: ModelName, **given: Any) -> None:
    """Download a model and pack its weights, so that its first use is quick."""
    with _one_line_errors():
        settings = parse_settings(given | {"model": model})
        from warmchat.commands import pull as command

        print(command.pull(settings))


@_command_with(("revision", "device", "precision", "cache_dir"))
def models(
    model: Annotated[str | None, typer.Argument(help="Say how this one would run. No weights are downloaded.")] = None,
    **given: Any,
) -> None:
    """List the models on disk, how each would run here, and a few that are worth getting."""
    with _one_line_errors():
        settings = parse_settings(given | {"model": model})
        if model is None:
            from warmchat.commands.model_list import list_models

            list_models(settings)
        else:
            from warmchat.commands.models import describe_model

            describe_model(settings)


@_command_with(["cache_dir"])
def packed(
    remove: Annotated[list[str] | None, typer.Option(metavar="MODEL", help="Remove its copies. Repeats.")] = None,
    remove_all: Annotated[bool, typer.Option("--remove-all", help="Remove every copy.")] = False,
    **given: Any,
) -> None:
    """List or remove the packed copies of models. The downloads that they were made from stay."""
    from warmchat.commands.packed import list_packed, remove_packed

    with _one_line_errors():
        cache_dir = parse_settings(given).cache_dir
        if remove or remove_all:
            remove_packed(cache_dir, None if remove_all else remove)
        else:
            list_packed(cache_dir)


@app.command()
def extension(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Write out the browser extension, ready to load unpacked."""
    with _one_line_errors():
        write_extension(folder.expanduser())
    print(f'Open chrome://extensions, turn on "Developer mode", choose "Load unpacked", and pick {folder.resolve()}')


@app.command()
def migrate(
    redis_url: Annotated[str, typer.Option(envvar="WARMCHAT_REDIS_URL", help="The Redis to copy them to.")],
    data_dir: Annotated[str | None, typer.Option(envvar="WARMCHAT_DATA_DIR", help="The server's data folder.")] = None,
    redis_prefix: Annotated[str | None, typer.Option(envvar="WARMCHAT_REDIS_PREFIX", help="As for serve.")] = None,
) -> None:
    """Copy a stopped server's sessions from SQLite into Redis. The SQLite file is kept."""
    from warmchat.store import migration

    with _one_line_errors():
        settings = parse_settings({"data_dir": data_dir, "redis_prefix": redis_prefix})
        tally = asyncio.run(migration.migrate(settings.data_dir, redis_url, settings.redis_prefix))
    print(f"{tally.copied} sessions copied, and {tally.already_there} were there already")
    if tally.different:
        names = _session_names(tally.different)
        _fail(f"{len(tally.different)} were left out, as Redis has different sessions with their names: {names}")
    if tally.damaged:
        names = _session_names(tally.damaged)
        _fail(f"{len(tally.damaged)} were left out, as they are damaged; export what is left of them: {names}")


@_command_with(STORE_SETTINGS)
def backup(file: Annotated[Path, typer.Argument(help="The file to write.")], **given: Any) -> None:
    """Write all sessions and usage to a file. The server can keep running."""
    from warmchat.commands.backup import back_up

    with _one_line_errors():
        count, damaged = asyncio.run(back_up(parse_settings(given), file.expanduser()))
    print(f"{count} sessions written to {file}")
    if damaged:
        names = _session_names(damaged)
        _fail(f"{len(damaged)} were left out, as they are damaged; export what is left of them: {names}")


@_command_with(STORE_SETTINGS)
def restore(file: Annotated[Path, typer.Argument(help="A file from warmchat backup.")], **given: Any) -> None:
    """Add a backup's sessions and usage to a store. Nothing is overwritten. With SQLite, stop the server first."""
    from warmchat.commands import restore as command

    with _one_line_errors():
        tally = asyncio.run(command.restore(parse_settings(given), file.expanduser()))
    print(f"{tally.copied} sessions restored, and {tally.already_there} were there already")
    if tally.different:
        names = _session_names(tally.different)
        _fail(f"{len(tally.different)} were left out, as the store has different sessions with their names: {names}")


@app.command()
def bench(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    token: Token = None,
    peer: Annotated[
        list[str] | None, typer.Option(help="An OpenAI-compatible server to compare with. Repeats.")
    ] = None,
    peer_model: Annotated[str | None, typer.Option(help="The model to ask peers for. By default, ours.")] = None,
    scenario: Annotated[
        list[str] | None,
        typer.Option(
            help="Repeats. By default short, long, many and busy; also typed, spoken, turns, typists, system, "
            "edit, evicted, restart, rotation, quote, chat, chat_hot, chat_long and chat_many."
        ),
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="By default 5 of each scenario, or 1 of a trace.")] = None,
    history: Annotated[int, typer.Option(min=100, help="Tokens of history in the long scenario.")] = 2000,
    reply_tokens: Annotated[int, typer.Option(min=4, help="Tokens in each reply.")] = 128,
    prompts: Annotated[
        Path | None, typer.Option(help="Open questions for the chat scenarios, one on each line.")
    ] = None,
    restart: Annotated[str | None, typer.Option(help="A shell command that restarts the server.")] = None,
    json: Annotated[Path | None, typer.Option(help="Also write every measurement to this file.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Replay this file of requests, in Mooncake's format.")] = None,
    trace_requests: Annotated[int, typer.Option(min=2, help="How many of its requests to replay.")] = 200,
    trace_block: Annotated[int, typer.Option(min=1, help="Tokens for each of its blocks of 512.")] = 32,
    trace_rate: Annotated[
        list[float] | None, typer.Option(help="Requests a second. Repeats. By default, a moderate load.")
    ] = None,
    trace_p99: Annotated[
        float | None, typer.Option(help="Find the highest rate with 99% of first tokens within these seconds.")
    ] = None,
) -> None:
    """Measure a running server, and any peers beside it, in alternating rounds."""
    from warmchat.bench.run import run_bench, run_trace
    from warmchat.bench.samples import Setup
    from warmchat.bench.targets import BenchError
    from warmchat.bench.trace.run import TraceSetup
    from warmchat.client import ChatError

    try:
        if trace:
            _refuse_flags(context, SCENARIO_FLAGS, "does not go with --trace")
            replay = TraceSetup(trace, trace_requests, trace_block, tuple(trace_rate or ()), trace_p99)
            asyncio.run(run_trace(url, token, peer or [], peer_model, rounds or 1, replay, json))
        else:
            _refuse_flags(context, TRACE_FLAGS, "needs --trace FILE")
            setup = Setup(history, reply_tokens, restart=restart)
            names = scenario or []
            asyncio.run(run_bench(url, token, peer or [], peer_model, names, rounds or 5, setup, json, prompts))
    except (BenchError, ChatError) as error:
        _fail(error)


def main() -> None:
    if sys.platform == "win32":  # a pipe or a file would get the system's code page, which lacks most characters
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
    app(prog_name="warmchat")
