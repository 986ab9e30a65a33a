"""The README and docs/: their snippets run as printed, and the frames, commands, files and links in them exist."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections import Counter
from urllib.parse import unquote, urlsplit

import jsonschema
import pytest
import typer
from markdown_it import MarkdownIt
from PIL import Image
from playwright.async_api import async_playwright, expect

from tests.support.browser import launch_options
from tests.support.needs import missing
from tests.support.node import node
from tests.support.parrot import Parrot
from tests.support.sdk import CALL
from tests.support.servers import PATIENCE, REPOSITORY
from tests.support.site import Site
from warmchat import cli
from warmchat.assistant_file import read_assistants
from warmchat.protocol.frames import parse_frame
from warmchat.protocol.schema import schema

README = REPOSITORY / "README.md"
PAGES = [README, REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
WEB = REPOSITORY / "web"
PRINTED_ADDRESS = "127.0.0.1:8000"
ANSWER = "Blue is the colour of a clear sky."
COMMANDS = typer.main.get_command(cli.app).commands

# Runs a snippet, and lets it connect only to the test's server, even if it relies on a default address.
LAUNCHER = """
import runpy, sys

def allow_only_the_server(event, arguments):
    if event == "socket.connect" and arguments[1] != ("127.0.0.1", int(sys.argv[1])):
        raise SystemExit(f"the snippet tried to connect to {arguments[1]}")

sys.addaudithook(allow_only_the_server)
runpy.run_path("snippet.py", run_name="__main__")
"""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inlines(page):
    return [child for block in blocks(page) for child in block.children or ()]


def fences(page, language):
    return [block for block in blocks(page) if block.type == "fence" and block.info == language]


def code_spans(page):
    return [inline.content for inline in inlines(page) if inline.type == "code_inline"]


def shell_lines(page):
    return [line for fence in fences(page, "sh") for line in fence.content.replace("\\\n", " ").splitlines()]


def snippets(language, keep=lambda source: True):
    return [
        pytest.param(fence.content, id=f"{page.name}:{fence.map[0] + 1}")
        for page in PAGES
        for fence in fences(page, language)
        if keep(fence.content)
    ]


def python_snippet(page_name, word):
    (source,) = [each.content for each in fences(REPOSITORY / "docs" / page_name, "python") if word in each.content]
    return source


# Snippets


class Assistant(Parrot):
    """Accepts images, calls the weather tool when it is asked about Oslo, and otherwise gives one fixed answer."""

    def __init__(self):
        super().__init__(delay=0.001)
        self.takes_images = True

    def reply_to(self, request):
        return CALL if request.endswith("Oslo?") else ANSWER


@pytest.fixture
async def docs_server(start_server):
    return await start_server(Assistant())


def with_address_of(server, source):
    assert ":8000" not in source.replace(PRINTED_ADDRESS, ""), f"write the server's address as {PRINTED_ADDRESS}"
    return source.replace(PRINTED_ADDRESS, f"127.0.0.1:{server.port}")


@pytest.fixture
def run_python(docs_server, tmp_path):
    """Runs a snippet in a process of its own, beside the image that the docs name. Returns its output."""
    Image.new("RGB", (8, 8)).save(tmp_path / "cat.jpg")
    environment = {name: value for name, value in os.environ.items() if not re.search("(?i)^WARMCHAT_|_proxy$", name)}
    environment |= {"XDG_DATA_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}

    async def run(source):
        (tmp_path / "snippet.py").write_text(with_address_of(docs_server, source))
        command = [sys.executable, "-c", LAUNCHER, str(docs_server.port)]
        result = await asyncio.to_thread(
            subprocess.run, command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=PATIENCE
        )
        assert result.returncode == 0 and "never awaited" not in result.stderr, result.stderr
        return result.stdout

    return run


async def stored_messages(server):
    sessions = (await server.http.get("/v1/sessions")).json()["sessions"]
    return [message for session in sessions for message in (await server.stored(session["id"])).messages]


async def assert_every_reply_finished(server):
    reasons = {message["reason"] for message in await stored_messages(server) if "reason" in message}
    assert not reasons & {None, "error"}


@pytest.mark.parametrize("source", snippets("python"))
async def test_a_python_snippet_runs_as_printed(source, docs_server, run_python):
    printed = await run_python(source)
    assert printed.strip() or "print(" not in source
    await assert_every_reply_finished(docs_server)


async def test_the_tools_snippet_answers_the_call_and_prints_the_next_reply(docs_server, run_python):
    assert await run_python(python_snippet("client.md", "tool_result")) == f"{ANSWER}\n"
    _, call, result, _ = await stored_messages(docs_server)
    assert result["tool_call_id"] == call["tool_calls"][0]["id"] and json.loads(result["content"])["city"] == "Oslo"


async def test_the_logits_snippet_prints_a_line_for_every_token_of_its_reply(docs_server, run_python):
    prompt_logprob, *lines = (await run_python(python_snippet("client.md", "on_logits"))).splitlines()
    usage = (await stored_messages(docs_server))[-1]["usage"]
    positions = range(usage["prompt_tokens"], usage["prompt_tokens"] + usage["completion_tokens"])
    assert float(prompt_logprob) < 0 and [int(line.split()[0]) for line in lines] == list(positions) != []


# A snippet that uses Chrome's extension API runs in a real extension, in tests/web/test_library.py.
@pytest.mark.parametrize("source", snippets("js", keep=lambda source: "chrome." not in source))
async def test_a_javascript_snippet_runs_as_printed(source, docs_server):
    if not (shutil.which("node") and (WEB / "client" / "dist").is_dir()):
        missing("the web code is not built, which needs Node")
    printed = await node(WEB, with_address_of(docs_server, source))
    assert ANSWER in printed.replace("\n", "")
    await assert_every_reply_finished(docs_server)


@pytest.mark.parametrize("source", snippets("toml", keep=lambda source: "system =" in source))
def test_an_assistants_file_is_accepted(source, tmp_path):
    (tmp_path / "assistants.toml").write_text(source)
    assert list(read_assistants(tmp_path / "assistants.toml")) == ["support"]


async def test_the_readmes_page_chats_with_the_readmes_assistant(start_server, tmp_path):
    (toml,), (html,) = fences(README, "toml"), fences(README, "html")
    (tmp_path / "assistants.toml").write_text(toml.content)
    system = read_assistants(tmp_path / "assistants.toml")["support"].system
    async with async_playwright() as playwright, await playwright.chromium.launch(**launch_options()) as browser:
        with Site(tmp_path) as site:
            origin = site.url.rstrip("/")
            server = await start_server(assistants=tmp_path / "assistants.toml", allow_origin=[origin])
            site.put("index.html", with_address_of(server, html.content))
            threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
            page = await browser.new_page()
            await page.goto(site.url)
            site.shutdown()
        for answer in ("We open at 9.", "Two days."):
            await page.get_by_role("textbox").fill(f"say {answer}")
            await page.keyboard.press("Enter")
            await expect(page.locator("output")).to_have_text(answer)
    assert system in server.runner.prompts[-1] and "We open at 9." in server.runner.prompts[-1]


# Example frames. In these, `…` in place of a field means that some fields are not shown.

ELIDED = "…"
EXAMPLE_FRAMES = [
    pytest.param(line[0], line[2:], id=f"{page.name}:{number}")
    for page in PAGES
    for number, line in enumerate(page.read_text().splitlines(), 1)
    if line.startswith(("→ {", "← {"))
]


def required_unless_elided(validator, names, instance, definition):
    if isinstance(instance, dict) and ELIDED not in instance:
        yield from jsonschema.Draft202012Validator.VALIDATORS["required"](validator, names, instance, definition)


def known_properties_only(validator, properties, instance, definition):
    yield from jsonschema.Draft202012Validator.VALIDATORS["properties"](validator, properties, instance, definition)
    if isinstance(instance, dict) and (unknown := instance.keys() - properties.keys() - {ELIDED}):
        yield jsonschema.ValidationError(f"unknown fields: {unknown}")


@pytest.fixture(scope="module")
def frame_validators():
    """By the arrow that marks a frame's direction."""
    keywords = {"required": required_unless_elided, "properties": known_properties_only}
    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, keywords)
    wire = schema()
    unions = {union["title"]: union | {"$defs": wire["$defs"]} for union in wire["anyOf"]}
    return {"→": validator(unions["ClientFrame"]), "←": validator(unions["ServerFrame"])}


@pytest.mark.parametrize(("arrow", "text"), EXAMPLE_FRAMES)
def test_an_example_frame_fits_the_protocols_models(arrow, text, frame_validators):
    text = re.sub(f"(?<=[{{,]){ELIDED}(?=[,}}])", f'"{ELIDED}":null', text)
    frame_validators[arrow].validate(json.loads(text))
    if arrow == "→":
        parse_frame(json.loads(text, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k != ELIDED}))


# Commands


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def flags_of(command):
    """The flags that its `--help` lists."""
    return {"--help", *(flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts))}


@each_page
def test_warmchat_accepts_the_command_lines(page):
    for line in shell_lines(page):
        words = shlex.split(line, comments=True)
        while words and re.match(r"\w+=", words[0]):  # a variable that is set for the command
            del words[0]
        if words[:2] == ["make", "serve"]:
            words = ["warmchat", "serve", *shlex.split("".join(words[2:]).removeprefix("ARGS="))]
        if words[:1] == ["warmchat"]:
            COMMANDS[words[1]].make_context(words[1], words[2:])  # parses the arguments, and runs nothing
    for span in code_spans(page):
        if mention := re.match(r"warmchat ([a-z]+)", span):
            assert flags_in(span) <= flags_of(COMMANDS[mention[1]]), span


def test_a_flag_that_is_named_by_itself_belongs_to_a_command():
    example = [sys.executable, REPOSITORY / "examples" / "assistant.py", "--help"]
    known = flags_in(subprocess.run(example, capture_output=True, text=True, check=True).stdout)
    known |= {"--scale", "--cache-ram"}  # Docker Compose's, and llama-server's
    known = known.union(*map(flags_of, COMMANDS.values()))
    pages = [page for page in PAGES if page.name != "performance.md"]  # that page gives other servers' flags
    named = [(page.name, span) for page in pages for span in code_spans(page) if span.startswith("--")]
    assert named and not [(name, span) for name, span in named if not flags_in(span) <= known]


@each_page
def test_the_make_targets_modules_and_files_that_a_page_names_exist(page):
    code = "\n".join([*code_spans(page), *shell_lines(page)])
    targets = re.findall(r"^([a-z-]+):", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make ([a-z-]+)", code, re.MULTILINE)) <= set(targets)

    modules = re.findall(r"-m ((?:tests|warmchat)(?:\.[a-z_]+)+)(?![\w.])", code)
    paths = [f"{module.replace('.', '/')}.py" for module in modules]
    paths += re.findall(r"(?<![\w/.-])(?:tests|docker|examples|server|web)/[\w/.-]*", code)
    paths += re.findall(r"^\w+/[\w/]+\.(?:py|lua)$", code, re.MULTILINE)  # these may be relative to the package
    roots = [REPOSITORY, REPOSITORY / "server", REPOSITORY / "server" / "warmchat"]
    assert not [path for path in paths if not any((root / path).exists() for root in roots)]


# Links


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    parsed, seen = blocks(page), Counter()
    for index, block in enumerate(parsed):
        if block.type == "heading_open":
            title = "".join(child.content for child in parsed[index + 1].children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


@each_page
def test_relative_links_and_their_anchors_resolve(page):
    broken = []
    for inline in inlines(page):
        link = urlsplit(inline.attrs.get("href") or inline.attrs.get("src") or "")
        if link.scheme or not (link.path or link.fragment):
            continue
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and unquote(link.fragment) not in anchors(target)):
            broken.append(link.geturl())
    assert not broken
