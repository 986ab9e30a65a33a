"""Importing an exported session."""

import asyncio
import json

from tests.support.servers import REPOSITORY
from tests.support.wire import Wire

QUESTION = {"id": "q", "parent": "root", "role": "user", "content": "say hi"}
ANSWER = {"id": "a", "parent": "q", "role": "assistant", "content": "hi"}


def bring(server, document, name="copy"):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    return server.http.post(f"/v1/sessions/{name}/import", content=body, timeout=None)


async def exported(server, name):
    return (await server.http.get(f"/v1/sessions/{name}")).json() | {"id": None, "updated": None}


async def test_an_import_equals_its_export_and_can_be_searched_continued_forked_and_erased(start_server, each_store):
    server = await start_server(**each_store)
    wire = await Wire.open(server)
    tools = [{"type": "function", "function": {"name": "f"}}]
    first = await wire.turn("say Herons", options={"tools": tools, "seed": 1})
    await wire.turn(parent=first["parent"])  # an equal sibling
    secret = await wire.turn("A secret", parent=first["id"], reply=False)
    await server.http.delete(f"/v1/sessions/s/messages/{secret['id']}")
    await wire.turn("say Flamingos", parent=first["id"], max_tokens=3)
    await wire.turn("A secret", parent=first["id"], reply=False)
    await wire.turn("say Flamingos", parent=first["id"], reply=False)  # so that the head is not the last message
    await server.http.patch(f"/v1/sessions/s/messages/{first['id']}", json={"summary": "Birds", "metadata": {"a": 1}})
    await server.http.patch("/v1/sessions/s", json={"title": "Waders", "metadata": {"b": [2]}})
    original = await exported(server, "s")
    early = await Wire.open(server, "copy")

    response = await bring(server, original)
    assert (response.status_code, response.json()) == (201, (await server.http.get("/v1/sessions/copy/summary")).json())
    assert await exported(server, "copy") == original
    assert (await early.closed()).code == 1012
    assert (await bring(server, {"messages": [QUESTION]})).json()["code"] == "exists"

    assert {each["id"] for each in (await server.http.get("/v1/sessions?q=heron")).json()["sessions"]} == {"s", "copy"}
    copy = await Wire.open(server, "copy", cursor=early.ready["cursor"])
    assert copy.ready["messages"] == original["messages"]
    reply = await copy.turn()
    assert (reply["parent"], reply["content"]) == (original["head"], "Flamingos")
    assert (await server.http.post("/v1/sessions/copy/fork", json={})).status_code == 201
    assert (await server.http.delete(f"/v1/sessions/copy/messages/{first['id']}")).status_code == 204
    assert (await server.stored("copy")).messages[1]["erased"]


async def test_exports_of_earlier_releases_and_of_the_page_import(start_server):
    server = await start_server()
    for number in 1, 2:
        old = json.loads((REPOSITORY / f"tests/store/format_{number}/sqlite_export.json").read_bytes())
        page = {"format": "warmchat.chat", "version": 1} | old
        await bring(server, json.dumps(page, indent=2).replace("\n", "\r\n").encode("utf-8-sig"), f"s{number}")
        assert await exported(server, f"s{number}") == old | {"id": None, "updated": None}


async def test_of_two_large_imports_under_one_id_exactly_one_is_stored_whole(start_server, each_store):
    server = await start_server(**each_store)
    documents = [[QUESTION | {"id": f"{letter}{n}", "content": letter * 200} for n in range(600)] for letter in "xy"]
    responses = await asyncio.gather(*(bring(server, {"messages": each}) for each in documents))
    statuses = [each.status_code for each in responses]
    assert sorted(statuses) == [201, 409]
    stored = (await server.stored("copy")).messages
    assert [each["id"] for each in stored] == [each["id"] for each in documents[statuses.index(201)]]


async def test_a_running_reply_is_ended_and_a_missing_model_is_replaced(start_server):
    server = await start_server()
    messages = [QUESTION | {"options": {"model": "cats/c"}}, ANSWER | {"reason": None, "partial_calls": []}]
    assert (await bring(server, {"messages": messages})).json()["missing_models"] == ["cats/c"]
    wire = await Wire.open(server, "copy")
    assert wire.ready["messages"][1]["reason"] == "cancelled"
    assert (await wire.turn("say more"))["content"] == "more"


async def test_a_bad_export_is_refused_by_its_field_and_stores_nothing(start_server):
    server = await start_server(max_session="8KB", system_prompt="Be brief.")
    in_message = [
        ("parent", {"parent": "a"}),
        ("id", {"id": "q"}),
        ("id", {"id": "root"}),
        ("id", {"id": "a b"}),
        ("turn", {"turn": 7}),
        ("role", {"role": "robot"}),
        ("role", {"role": "system"}),
        ("content", {"content": 7}),
        ("content.0.image_url.url", {"content": [{"type": "image_url", "image_url": "cat.png"}]}),
        ("colour", {"colour": "red"}),
        ("reason", {"reason": "tired"}),
        ("reason", {"role": "user", "reason": None}),
        ("erased", {"erased": True}),
        ("summary", {"role": "user", "summary": "x"}),
        ("options.seed", {"options": {"seed": 1}}),
        ("usage.prompt_tokens", {"usage": {"prompt_tokens": 2**70}}),
        ("window.first", {"window": {"context": 8}}),
        ("window.last", {"window": {"context": 8, "first": "q", "last": "a"}}),
        ("timing.total_ms", {"timing": {"first_token_ms": None, "total_ms": float("nan")}}),
    ]
    faults = [(f"messages.1.{field}", {"messages": [QUESTION, ANSWER | change]}) for field, change in in_message]
    faults += [
        ("version", {"version": 2, "chats": []}),
        ("format", {"format": "other"}),
        ("head", {"head": "b"}),
        ("created", {"created": 1e18}),
        ("messages", {"messages": []}),
        ("messages.0", {"messages": ["hi"]}),
        ("messages.0", {"messages": [QUESTION | {"dropped": 2**70}]}),
        ("messages", {"messages": [QUESTION | {"content": "x" * 9000}]}),
    ]
    for field, change in faults:
        response = await bring(server, {"messages": [QUESTION]} | change)
        assert (response.status_code, response.json().get("field")) == (400, field), change
    for cause, body in ("UTF-8", b"\xff"), ("not valid JSON", b""), ("got list", b"[]"), ("is over", b" " * 17_000):
        assert cause in (await bring(server, body)).json()["message"]
    assert await server.backend.services.store.session_keys() == []
