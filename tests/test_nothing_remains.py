"""Plants marked text through every route, removes it in every way, and looks for it everywhere."""

import asyncio
import json
import random
from contextlib import AsyncExitStack, suppress

import httpx
import pytest
import redis
from websockets.asyncio.client import connect

from tests.support.searchable import marks_in_bytes
from tests.support.servers import PATIENCE, ServerProcess
from tests.support.wire import Wire

FILLER = " and some more words, so that its page is full"


class Story:
    """Each request goes to a replica at random."""

    def __init__(self, replicas, http, folder, redis_server):
        self.replicas, self.http, self.folder, self.redis_server = replicas, http, folder, redis_server
        self.draw = random.Random(0)

    def mark(self, *groups):
        name = "".join(self.draw.choices("abcdefghijklmnop", k=8))
        for group in groups:
            group.add(name)
        return f"zq{name}"

    def text(self, *groups):
        return self.mark(*groups) + FILLER

    async def call(self, method, route, body=None, status=200):
        response = await self.http.request(method, self.draw.choice(self.replicas).http_url + route, json=body)
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def open(self, session):
        return Wire.open(self.draw.choice(self.replicas), session)

    async def ask_each(self, route):
        return {name for each in self.replicas for name in (await self.http.get(each.http_url + route)).json()}

    def stored(self):
        """In the data folder, the cache folder, the logs, Redis's files, and all that Redis can be asked for."""
        places = {}
        for path in [*self.folder.rglob("*"), *(self.redis_server.folder.rglob("*") if self.redis_server else ())]:
            with suppress(FileNotFoundError, IsADirectoryError):
                places[str(path)] = path.read_bytes() if path.name != "reserve" else b""
        if self.redis_server:
            with redis.Redis(host="127.0.0.1", port=self.redis_server.port) as client:
                places |= {key: client.dump(key) or b"" for key in client.scan_iter()}
                places["slow log"] = repr(client.slowlog_get(1000)).encode()
        return {name: place for place, data in places.items() for name in marks_in_bytes(data)}

    async def removes(self, marks, route, status=204):
        """The marks are found before the deletion, which shows that the searches work."""
        assert marks <= self.stored().keys() and marks & await self.ask_each("/memory")
        await self.call("DELETE", route, status=status)
        assert not {name: place for name, place in self.stored().items() if name in marks}
        assert not marks & await self.ask_each("/memory")
        await self.ask_each("/prompts")

    async def prompts_without(self, marks, but_with):
        prompted = await self.ask_each("/prompts")
        assert but_with <= prompted and not marks & (prompted | self.stored().keys())


@pytest.fixture
async def start_story(tmp_path, each_store, request):
    async with AsyncExitStack() as cleanup:

        async def start(*flags):
            redis_server = request.getfixturevalue("redis_server") if each_store else None
            if redis_server:
                redis_server.client.config_set("rdbcompression", "no", "slowlog-log-slower-than", 0, "save", "3600 1")
                flags += "--redis-url", redis_server.url
            replicas = [
                cleanup.enter_context(ServerProcess(tmp_path, *flags, module="tests.support.searchable"))
                for _ in range(2 if redis_server else 1)
            ]
            http = await cleanup.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=PATIENCE))
            return Story(replicas, http, tmp_path, redis_server)

        yield start


async def native_session(story):
    question, call, result, whole, kept = (set() for _ in range(5))
    wires = [await Wire.open(replica) for replica in story.replicas]
    tools = [{"type": "function", "function": {"name": "f", "description": story.mark(whole)}}]
    system = {"role": "system", "content": story.text(kept), "metadata": {"note": story.mark(whole)}}
    first = await wires[0].turn(
        messages=[system, {"role": "user", "content": story.text(question)}], options={"tools": tools}
    )
    function = {"name": "f", "arguments": json.dumps({"a": story.mark(call)})}
    calling = {"role": "assistant", "reasoning": story.text(call), "tool_calls": [{"id": "c", "function": function}]}
    called = await wires[-1].turn(messages=[{"role": "user", "content": "Call it."}, calling], reply=False)
    large = story.text(result) + " " * 70_000  # which is stored in another way than a small one
    answered = await wires[0].turn(messages=[{"role": "tool", "tool_call_id": "c", "content": large}], reply=False)
    await story.call("PATCH", f"/v1/sessions/s/messages/{first['id']}", {"summary": story.text(question)})
    await story.call("PATCH", f"/v1/sessions/s/messages/{answered['id']}", {"metadata": {"a": story.mark(whole)}})
    await story.call("PATCH", "/v1/sessions/s", {"metadata": {"a": story.mark(whole)}})
    await story.call("GET", f"/v1/sessions?q=zq{min(result)[:5]}")
    await story.call("GET", "/v1/sessions/s")

    for marks, message in ((result, answered["id"]), (question, first["parent"]), (call, called["id"])):
        await story.removes(marks, f"/v1/sessions/s/messages/{message}")
        await (await story.open("s")).turn("Go on.")
        await story.prompts_without(marks, but_with=kept)

    generated = set()
    await (await story.open("s")).turn(f"say {story.mark(generated, whole)}", options={"stop": [story.mark(whole)]})
    await story.call("PATCH", "/v1/sessions/s", {"title": story.mark(whole)})
    await story.call("POST", "/v1/sessions/s/fork", {"id": "fork"}, 201)
    await (await story.open("fork")).turn(story.text(whole))
    await story.call("DELETE", "/v1/sessions/fork", status=204)
    running = await story.open("s")
    schema = {"type": "object", "properties": {story.mark(whole): {"const": "x" * 3000}}, "required": []}
    await running.start(
        story.text(whole), max_tokens=3000, options={"bad_words": [story.mark(whole)], "json_schema": schema}
    )
    await running.expect("delta")
    await story.removes((whole | kept) & story.stored().keys(), "/v1/sessions/s")
    assert not (whole | kept) & (story.stored().keys() | await story.ask_each("/memory"))


async def responses(story):
    first_input, second, kept, unstored = set(), set(), set(), set()
    root = await story.call("POST", "/v1/responses", {"input": story.text(first_input), "max_output_tokens": 9})
    body = {
        "instructions": story.text(second),
        "metadata": {"a": story.mark(second)},
        "previous_response_id": root["id"],
    }
    session = f"/v1/sessions/resp-{root['id'][5:29]}"
    url = f"{story.draw.choice(story.replicas).url}/v1/responses"
    async with connect(url, proxy=None, compression=None) as socket:

        async def create(**fields):
            await socket.send(json.dumps({"type": "response.create", "max_output_tokens": 20, **fields}))
            while (event := json.loads(await socket.recv()))["type"] not in (
                "response.completed",
                "response.incomplete",
            ):
                assert event["type"] != "error", event
            return event["response"]

        branch = await create(input=f"say {story.mark(second)}", **body)
        await story.call("POST", "/v1/responses/compact", {"model": "m", "previous_response_id": branch["id"]})
        await story.removes(second, f"/v1/responses/{branch['id']}", 200)

        held = await create(input=story.text(kept, unstored), previous_response_id=root["id"], store=False)
        assert not unstored & story.stored().keys()
        erased = (await story.call("GET", session))["messages"][0]["id"]
        await story.removes(first_input, f"{session}/messages/{erased}")
        await create(input="Go on.", previous_response_id=held["id"])
        await story.prompts_without(first_input, but_with=kept)
        await story.removes(kept, session)


async def requests_that_store_nothing(story):
    marks = set()

    def messages():
        return [{"role": "user", "content": story.text(marks)}]

    for route, body in {
        "/v1/chat/completions": {"messages": messages(), "max_tokens": 5},
        "/v1/completions": {"prompt": story.text(marks)},
        "/v1/responses": {"input": story.text(marks), "store": False, "max_output_tokens": 5},
        "/v1/responses/compact": {"input": messages()},
        "/v1/messages": {"system": story.text(marks), "messages": messages(), "max_tokens": 5},
        "/v1/messages/count_tokens": {"messages": messages()},
        "/v1/tokenize": {"prompt": story.text(marks)},
    }.items():
        await story.call("POST", route, {"model": "m"} | body)
    await story.call("POST", "/v1/embeddings", {"model": "m", "input": story.text(marks)}, 404)
    await story.call("POST", "/v1/chat/completions", {"messages": messages(), "temperature": story.mark(marks)}, 400)
    wire = await story.open("typing")
    await wire.send("prepare", content=story.text(marks))
    await wire.send("check", turn="t", content=story.text(marks))
    await wire.expect("checked")
    await wire.refused(story.text(marks), parent="nothing")
    await asyncio.sleep(1)  # idle pages are written after half a second
    assert any(path.is_file() for path in (story.folder / "cache" / "kv").rglob("*"))
    assert marks & await story.ask_each("/memory"), "the search of memory finds text that is still cached"
    assert not marks & story.stored().keys()


async def test_removed_and_unstored_text_is_in_no_file_no_table_and_no_later_prompt(start_story):
    story = await start_story()
    await native_session(story)
    await responses(story)
    await requests_that_store_nothing(story)


async def test_an_expired_session_leaves_nothing(start_story):
    story, marks = await start_story("--session-ttl", "2s"), set()
    wire = await story.open("s")
    await wire.turn(f"say {story.mark(marks)}")
    assert marks <= story.stored().keys()
    assert (await wire.closed()).code == 4404
    async with asyncio.timeout(PATIENCE):  # no request waits for this deletion
        while marks & (story.stored().keys() | await story.ask_each("/memory")):
            await asyncio.sleep(0.1)
