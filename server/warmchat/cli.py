"""The command line. Each command imports what it needs, so `--help` and `chat` start without torch."""

import asyncio
import inspect
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_origin

import typer
from pydantic import ValidationError

from warmchat.bundled import write_extension
from warmchat.errors import StartupError
from warmchat.settings import Settings

DEFAULT_URL = "ws://127.0.0.1:8000"

app = typer.Typer(
    help="A chat server that keeps each session's KV cache warm.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Url = Annotated[str, typer.Option(envvar="WARMCHAT_URL", help="The server's address.")]
Token = Annotated[str | None, typer.Option(envvar="WARMCHAT_TOKEN", help="An API key or JWT.")]


def _fail(message: object) -> NoReturn:
    print(f"warmchat: {''.join(c if c.isprintable() else ' ' for c in str(message))}", file=sys.stderr)
    raise typer.Exit(1)


def _setting_flags() -> list[inspect.Parameter]:
    """One flag for each setting. They arrive as text, and `Settings` checks them."""
    flags = []
    for name, field in Settings.model_fields.items():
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


def parse_settings(given: dict[str, Any]) -> Settings:
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        flag = str(first["loc"][0]).replace("_", "-")
        raise StartupError(f"--{flag}: {first['msg'].removeprefix('Value error, ')}") from None


def serve(**given: Any) -> None:
    """Run the server. Each flag is also a variable: --kv-memory is WARMCHAT_KV_MEMORY."""
    try:
        settings = parse_settings(given)
        from warmchat import serve as server
        from warmchat.app import create_app

        server.serve(create_app(settings), settings)
    except StartupError as error:
        _fail(error)


serve.__signature__ = inspect.Signature(_setting_flags())  # type: ignore[attr-defined]
serve.__annotations__ = {flag.name: flag.annotation for flag in _setting_flags()}
app.command()(serve)


@app.command()
def chat(
    url: Url = DEFAULT_URL,
    session: Annotated[str | None, typer.Option(help="A session to open. By default, a new one.")] = None,
    token: Token = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    options: Annotated[str, typer.Option(help='Options for every turn, such as {"temperature": 0}.')] = "{}",
    read_ahead: Annotated[bool, typer.Option(help="Let the server prefill while you type.")] = True,
) -> None:
    """Chat in the terminal. Ctrl-C stops a reply, and Ctrl-D leaves."""
    from warmchat.client import ChatError
    from warmchat.client.terminal import run_chat

    try:
        run_chat(url, session, token, system, options, read_ahead)
    except ChatError as error:
        _fail(error)


@app.command()
def extension(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Write out the browser extension, ready to load unpacked."""
    try:
        write_extension(folder.expanduser())
    except StartupError as error:
        _fail(error)
    print(f'Open chrome://extensions, turn on "Developer mode", choose "Load unpacked", and pick {folder.resolve()}')


@app.command()
def migrate(
    redis_url: Annotated[str, typer.Option(envvar="WARMCHAT_REDIS_URL", help="The Redis to copy them to.")],
    data_dir: Annotated[str | None, typer.Option(envvar="WARMCHAT_DATA_DIR", help="The server's data folder.")] = None,
    redis_prefix: Annotated[str | None, typer.Option(envvar="WARMCHAT_REDIS_PREFIX", help="As for serve.")] = None,
) -> None:
    """Copy a stopped server's sessions from SQLite into Redis. The SQLite file is kept."""
    from warmchat.store import migration

    try:
        settings = parse_settings({"data_dir": data_dir, "redis_prefix": redis_prefix})
        tally = asyncio.run(migration.migrate(settings.data_dir, redis_url, settings.redis_prefix))
    except StartupError as error:
        _fail(error)
    print(f"{tally.copied} sessions copied, and {tally.already_there} were there already")
    if tally.different:
        names = ", ".join(f"{key.owner}/{key.id}" for key in tally.different[:10])
        _fail(f"{len(tally.different)} were left out, as Redis has different sessions with their names: {names}")
    if tally.damaged:
        names = ", ".join(f"{key.owner}/{key.id}" for key in tally.damaged[:10])
        _fail(f"{len(tally.damaged)} were left out, as they are damaged; export what is left of them: {names}")


@app.command()
def bench(
    url: Url = DEFAULT_URL,
    token: Token = None,
    peer: Annotated[
        list[str] | None, typer.Option(help="An OpenAI-compatible server to compare with. Repeats.")
    ] = None,
    peer_model: Annotated[str | None, typer.Option(help="The model to ask peers for. By default, ours.")] = None,
    scenario: Annotated[
        list[str] | None,
        typer.Option(
            help="Repeats. By default short, long, many and busy; also typed, turns, typists, system, "
            "edit, evicted, restart, rotation, quote and chat."
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of each scenario.")] = 5,
    history: Annotated[int, typer.Option(min=100, help="Tokens of history in the long scenario.")] = 2000,
    reply_tokens: Annotated[int, typer.Option(min=4, help="Tokens in each reply.")] = 128,
    prompts: Annotated[Path | None, typer.Option(help="Prompts for the chat scenario, one on each line.")] = None,
    restart: Annotated[str | None, typer.Option(help="A shell command that restarts the server.")] = None,
    json: Annotated[Path | None, typer.Option(help="Also write every measurement to this file.")] = None,
) -> None:
    """Measure a running server, and any peers beside it, in alternating rounds."""
    from warmchat.bench.run import run_bench
    from warmchat.bench.samples import Setup
    from warmchat.bench.targets import BenchError
    from warmchat.client import ChatError

    try:
        setup = Setup(history, reply_tokens, restart=restart)
        asyncio.run(run_bench(url, token, peer or [], peer_model, scenario or [], rounds, setup, json, prompts))
    except (BenchError, ChatError) as error:
        _fail(error)


def main() -> None:
    app(prog_name="warmchat")
