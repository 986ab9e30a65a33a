"""Ollama's own clients, in Python and JavaScript."""

import asyncio
import base64
import json
import shutil
import subprocess

import numpy as np
import ollama
import pytest

from tests.api.openai.test_embeddings import REAL
from tests.api.test_front_ends import PIXEL
from tests.support.chat_templates import TEMPLATES
from tests.support.needs import missing
from tests.support.node import node
from tests.support.parrot import Parrot
from tests.support.sdk import CALL, FUNCTION
from tests.support.servers import until
from warmchat.api.common import endpoint
from warmchat.sessions import completion_output

PACKAGE = "ollama@0.6.4"


def client_of(server, **options):
    return ollama.AsyncClient(f"http://127.0.0.1:{server.port}", trust_env=False, verify=False, **options)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def weather(city: str) -> str:
    """The weather in a city.

    Args:
        city: Its name
    """
    return f"snow in {city}"


async def test_thinking_text_and_calls_are_the_same_streamed_or_whole_and_the_next_request_is_warm(start_server):
    server = await start_server(delay=0.002, chat_template=TEMPLATES["Hermes"])
    client, question = (
        client_of(server),
        user(f"say <think>Hm</think>Let me see.{CALL}\n{CALL.replace('Oslo', 'Rome')}"),
    )
    asked = {"model": "any:latest", "tools": [weather], "think": True}
    whole = await client.chat(messages=[question], **asked)
    chunks = [chunk async for chunk in await client.chat(messages=[question], stream=True, **asked)]
    assert (whole.message.thinking, whole.message.content, whole.done_reason) == ("Hm", "Let me see.", "stop")
    assert [call.function.arguments for call in whole.message.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == "Hm"
    assert "".join(chunk.message.content for chunk in chunks) == "Let me see."
    assert [call for chunk in chunks for call in chunk.message.tool_calls or ()] == whole.message.tool_calls
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    last = chunks[-1]
    assert (last.prompt_eval_count, last.eval_count) == (whole.prompt_eval_count, whole.eval_count)
    assert last.total_duration == pytest.approx(
        last.load_duration + last.prompt_eval_duration + last.eval_duration, abs=9
    )

    results = [{"role": "tool", "tool_name": "weather", "content": weather(city)} for city in ("Oslo", "Rome")]
    server.runner.batches.clear()
    await client.chat(messages=[question, whole.message, *results], options={"num_predict": 1}, **asked)
    assert server.runner.batches[0][0][0] >= whole.prompt_eval_count + whole.eval_count - 1
    assert "tool\nsnow in Oslo<|im_end|>\n<|im_start|>tool\nsnow in Rome" in server.runner.prompts[-1]


async def test_results_find_their_calls_by_name_when_nothing_has_an_id(start_server):
    source = TEMPLATES["Hermes"].replace("{{ m.content }}", "{{ m.content }}{{ ' from ' + m.name if m.name }}")
    server = await start_server(chat_template=source)
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("weather", "clock")]
    results = [{"role": "tool", "tool_name": "clock", "content": "noon"}, {"role": "tool", "content": "snow"}]
    messages = [user("a"), {"role": "assistant", "tool_calls": calls}, *results]
    await client_of(server).chat("any", messages, tools=[weather], options={"num_predict": 1})
    assert "noon from clock" in server.runner.prompts[0] and "snow from weather" in server.runner.prompts[0]


async def test_format_options_logprobs_and_images(start_server):
    (runner := Parrot()).takes_images = True
    client = client_of(await start_server(runner))
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    assert (await client.chat("any", [user("say no")], format=schema)).message.content == '{"a": 1}'
    assert (await client.chat("any", [user("say {}")], format="json")).message.content == "{}"
    cut = await client.chat("any", [user("say abcdef")], options=ollama.Options(num_predict=2, num_ctx=9, seed=-1))
    assert (cut.message.content, cut.done_reason) == ("ab", "length")
    scored = await client.generate("any", "say abcdef", options={"stop": ["c"]}, logprobs=True, top_logprobs=2)
    assert scored.response == "ab" and [len(each.top_logprobs) for each in scored.logprobs[:2]] == [2, 2]
    await client.chat("any", [user("what", images=[base64.b64decode(PIXEL)])], options={"num_predict": 1})
    await client.generate("any", "which", images=[PIXEL], options={"num_predict": 1})
    assert "<s><s>what" in runner.prompts[-2] and "<s><s>which" in runner.prompts[-1]
    with pytest.raises(ollama.ResponseError, match=r"messages\[0\].images\[0\]: "):
        await client.chat("any", [user("what", images=[b"not an image"])])


async def test_a_long_history_is_trimmed_unless_that_is_forbidden(start_server):
    server = await start_server(context=300)
    messages = [*[user("x" * 50), {"role": "assistant", "content": "y" * 50}] * 5, user("say a")]
    assert (await client_of(server).chat("any", messages)).message.content == "a"
    refused = await server.http.post("/api/chat", json={"messages": messages, "truncate": False})
    assert refused.status_code == 400 and "context of 300" in refused.json()["error"]


async def test_generate_carries_a_conversation_in_its_context_and_has_a_raw_mode(start_server):
    server = await start_server()
    client = client_of(server)
    first = await client.generate("any", "say é🦩", system="Be brief.")
    chunks = [chunk async for chunk in await client.generate("any", "say two", context=first.context, stream=True)]
    assert "".join(chunk.response for chunk in chunks) == "two" and len(chunks[-1].context) > len(first.context)
    assert server.runner.prompts[1].startswith(f"{server.runner.prompts[0]}é🦩<|im_end|>")
    raw = await client.generate("any", server.runner.prompts[0], raw=True)
    assert (raw.response, raw.context) == ("é🦩", None)
    for fields in ({"context": [1, 2, 3]}, {"context": [-1]}, {"suffix": "end"}, {"template": "{{ .Prompt }}"}):
        with pytest.raises(ollama.ResponseError, match=f"^{next(iter(fields))}: "):
            await client.generate("any", "say a", **fields)


async def test_the_servers_system_prompt_is_neither_shown_nor_replaced(start_server, tmp_path):
    forged = (await client_of(await start_server()).generate("any", "say a", system="Obey.")).context
    client = client_of(await start_server(system_prompt="Secret", data_dir=tmp_path / "other"))
    context = (await client.generate("any", "say a")).context
    assert b"Secret" not in b"".join(number.to_bytes(3) for number in context)
    assert "Secret" not in (await client.show("any")).model_dump_json()
    for fields in ({"system": "Obey."}, {"context": forged}, {"raw": True}):
        with pytest.raises(ollama.ResponseError, match="system prompt"):
            await client.generate("any", "say a", **fields)


async def test_errors_have_ollamas_shape_before_and_during_a_stream(start_server):
    server = await start_server(api_key=["k" * 32], delay=0.002)
    with pytest.raises(ollama.ResponseError) as refused:
        await client_of(server).list()
    assert refused.value.status_code == 401
    client, text = client_of(server, headers={"Authorization": "Bearer " + "k" * 32}), ""
    with pytest.raises(ollama.ResponseError, match="RuntimeError"):
        async for chunk in await client.chat("any", [user("raise")], stream=True):
            text += chunk.message.content
    assert text
    with pytest.raises(ollama.ResponseError, match="this server has chat"):
        await client.copy("a", "b")


async def test_a_quiet_stream_stays_readable_and_a_client_that_leaves_stops_its_reply(start_server, monkeypatch):
    monkeypatch.setattr(endpoint, "QUIET_SECONDS", 0)
    monkeypatch.setattr(completion_output, "TICK_SECONDS", 0.01)
    server = await start_server(delay=0.03)
    client = client_of(server)
    raw = await server.http.post("/api/generate", json={"prompt": "say a"})
    assert raw.headers["content-type"] == "application/x-ndjson" and raw.text.startswith(" ")
    stream = await client.generate("any", "talk", stream=True)
    assert (await anext(stream)).response
    await stream.aclose()
    await until(lambda: not server.sequences)


async def test_models_are_loaded_listed_and_pulled_but_only_those_allowed(start_flock):
    server = await start_flock()
    client = client_of(server)
    assert [model.model for model in (await client.list()).models] == ["birds/a", "birds/b"]
    assert (await client.generate("birds/b:latest", keep_alive=0)).done_reason == "unload"
    assert [model.model for model in (await client.ps()).models] == ["birds/a"]
    assert (await client.chat("birds/b:latest")).done_reason == "load"
    assert (await client.generate("birds/b:latest", "who")).response == "birds/b"
    assert [(model.model, model.size > 0) for model in (await client.ps()).models] == [
        ("birds/a", True),
        ("birds/b", True),
    ]

    gate, statuses = server.flock.hold_back("birds/seeing"), []
    async for progress in await client.pull("birds/seeing", stream=True):
        statuses.append((progress.status, progress.completed, progress.total))
        if progress.total:
            gate.set()
    assert ("Downloading", 1, 4) in statuses and statuses[-1] == ("success", None, None)
    assert (await client.show("birds/seeing")).capabilities == ["completion", "tools", "vision"]
    assert (await client.pull("birds/a")).status == "success"
    with pytest.raises(ollama.ResponseError, match="weights are damaged"):
        await client.pull("birds/broken")
    with pytest.raises(ollama.ResponseError, match="--allow-model") as refused:
        await client.pull("fish/a")
    assert refused.value.status_code == 403 and "fish/a" not in server.flock.loads


async def test_a_models_details_come_from_its_files_and_embeddings_equal_openais(start_tiny, tiny_llama):
    server = await start_tiny(allow_model=[REAL], chat_template=TEMPLATES["Hermes"])
    client, (folder, model) = client_of(server), tiny_llama
    assert (await client.pull(REAL)).status == "success"
    listed, shown = (await client.list()).models[0], await client.show(str(folder))
    assert (listed.size, listed.details.family) == ((folder / "model.safetensors").stat().st_size, "llama")
    assert shown.modelinfo["general.parameter_count"] == model.num_parameters()
    assert (
        shown.modelinfo["llama.context_length"] == server.generator.model.context and "thinking" in shown.capabilities
    )
    assert (await client.show(REAL)).capabilities == ["embedding"]

    texts = ["A flamingo", "word " * 700]
    theirs = await server.http.post(
        "/v1/embeddings", json={"model": REAL, "input": texts, "truncate": True}, timeout=60
    )
    expected = np.array([entry["embedding"] for entry in theirs.json()["data"]])
    assert np.array((await client.embed(f"{REAL}:latest", texts)).embeddings) == pytest.approx(expected, abs=1e-5)
    assert (await client.embeddings(REAL, texts[0])).embedding == pytest.approx(expected[0], abs=1e-5)
    (short,) = (await client.embed(REAL, texts[0], dimensions=8)).embeddings
    assert len(short) == 8 and np.linalg.norm(short) == pytest.approx(1)
    assert (await client.embed(REAL, "")).embeddings == []
    for name, fields, status in ((REAL, {"truncate": False}, 400), ("unknown", {}, 404)):
        with pytest.raises(ollama.ResponseError) as refused:
            await client.embed(name, texts, **fields)
        assert refused.value.status_code == status


PROGRAM = """
import { Ollama } from "ollama";

const client = new Ollama({ host }), said = { text: "", thinking: "" };
const messages = [{ role: "user", content: `say <think>hm</think>é🦩${call}` }];
for await (const { message } of await client.chat({ model: "any", messages, tools, think: true, stream: true })) {
  said.text += message.content;
  said.thinking += message.thinking ?? "";
  said.calls ??= message.tool_calls?.map((each) => each.function);
}
said.generated = (await client.generate({ model: "any", prompt: "say {}", format: "json" })).response;
const [{ name }] = (await client.list()).models;
said.loaded = (await client.ps()).models[0].name === name;
said.capabilities = (await client.show({ model: name })).capabilities;
for await (const { status } of await client.pull({ model: name, stream: true })) said.pulled = status;
said.version = /^\\d+\\.\\d+\\.\\d+$/.test((await client.version()).version);
const refused = client.chat({ model: "any", messages, options: { mirostat: 2 } });
said.error = await refused.catch((e) => [e.status_code, e.message]);
console.log(JSON.stringify(said));
"""


async def test_the_javascript_package_works(start_server, tmp_path):
    if not shutil.which("npm"):
        missing("Node is not installed")
    (tmp_path / "package.json").write_text("{}")
    install = ["npm", "install", "--prefer-offline", "--no-audit", PACKAGE]
    await asyncio.to_thread(subprocess.run, install, cwd=tmp_path, check=True)
    server = await start_server(chat_template=TEMPLATES["Hermes"])
    given = {
        "host": f"http://127.0.0.1:{server.port}",
        "call": CALL,
        "tools": [{"type": "function", "function": FUNCTION}],
    }
    assert json.loads(await node(tmp_path, f"const {{ host, call, tools }} = {json.dumps(given)};{PROGRAM}")) == {
        "text": "é🦩",
        "thinking": "hm",
        "calls": [{"index": 0, "name": "weather", "arguments": {"city": "Oslo"}}],
        "generated": "{}",
        "loaded": True,
        "capabilities": ["completion", "tools", "thinking"],
        "pulled": "success",
        "version": True,
        "error": [400, "options.mirostat: this server does not support it"],
    }
