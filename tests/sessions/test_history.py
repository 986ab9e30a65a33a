"""Forks, erasing, metadata and inline messages."""

import asyncio

import pytest

from tests.support.proxy import Proxy
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.client import ChatError, Sessions, connect
from warmchat.prompt.history import ERASED
from warmchat.store.interface import SessionKey

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CARD = "4111-1111-1111-1111"


async def code_of(call):
    with pytest.raises(ChatError) as raised:
        await call
    return raised.value.code


async def test_a_fork_keeps_the_path_and_its_options_and_starts_warm(server):
    wire, sessions = await Wire.open(server), Sessions(server.url)
    first = await wire.turn("say one", options={"tools": TOOLS})
    await wire.turn("say two")
    await sessions.set_metadata("s", {"ticket": 7})
    waiting = await Wire.open(server, "copy")
    assert (await sessions.fork("s", id="copy", at=first["id"]))["metadata"] == {"ticket": 7}
    assert (await waiting.expect("turn.done"))["message"] == first

    reply = await waiting.turn("say three")
    assert '"weather"' in server.runner.prompts[-1] and "two" not in server.runner.prompts[-1]
    assert reply["usage"]["cached_tokens"] >= first["usage"]["prompt_tokens"]
    whole = await sessions.fork("s")
    await sessions.delete("s")
    assert [each["content"] for each in (await sessions.get(whole["id"]))["messages"]] == [
        "say one",
        "one",
        "say two",
        "two",
    ]


async def test_a_fork_that_cannot_be_made_changes_nothing(start_server, each_store):
    server = await start_server(api_key=["ann=a", "bob=b"], **each_store)
    wire, ann = await Wire.open(server, token="a"), Sessions(server.url, token="a")
    first = await wire.turn("say one")
    await (await Wire.open(server, "taken", token="a")).turn("say other")
    server.runner.pause_at = 2
    turn = await wire.start("go on")
    await until(lambda: server.runner.paused)
    assert await code_of(ann.fork("s", id="new")) == "busy"
    assert await code_of(ann.fork("s", id="taken", at=first["id"])) == "exists"
    assert await code_of(ann.fork("s", id="new", at="nothing")) == "not_found"
    assert await code_of(ann.fork("s", id="a/b")) == "invalid"
    assert await code_of(Sessions(server.url, token="b").fork("s")) == "not_found"
    assert await code_of(Sessions(server.url, token="b").erase("s", first["id"])) == "not_found"
    server.runner.pause_at = None
    await wire.done(turn)
    assert len((await ann.list())["sessions"]) == 2 and len((await ann.get("taken"))["messages"]) == 2


async def test_an_edit_keeps_the_held_options_and_the_metadata(start_server):
    server = await start_server()
    async with connect(server.url) as chat:
        first = {"role": "user", "content": "say one", "metadata": {"page": 1}}
        await (await chat.send(messages=[first], options={"tools": TOOLS})).result()
        reply = await (await chat.edit(chat.history()[0]["id"], "say uno")).result()
        assert reply["content"] == "uno" and '"weather"' in server.runner.prompts[-1]
        assert len(chat.history()) == 2 and chat.history()[0]["metadata"] == {"page": 1}


def everything_stored(server, each_store, request):
    if not each_store:
        return b"".join(path.read_bytes() for path in server.backend.settings.data_dir.glob("sessions*"))
    redis_server = request.getfixturevalue("redis_server")
    redis_server.client.config_set("rdbcompression", "no")
    redis_server.client.save()
    return (redis_server.folder / "dump.rdb").read_bytes()


async def test_an_erased_message_is_gone_from_everywhere(start_server, each_store, request):
    server = await start_server(disk_cache="16MB", **each_store)
    sessions, kv = Sessions(server.url), server.backend.settings.cache_dir / "kv"
    async with connect(server.url, "s") as chat:
        options = {"max_tokens": 5}
        for text in (f"My card is {CARD}", "say thanks"):
            await (await chat.send(text, options=options)).result()
        secret, reply, *later = chat.history()
        await sessions.update_message("s", reply["id"], summary=f"The card is {CARD}.")
        await until(lambda: any(path.is_file() for path in kv.rglob("*")))
        assert CARD.encode() in everything_stored(server, each_store, request)

        for _ in range(2):
            await sessions.erase("s", secret["id"])
        await until(lambda: chat.history()[0].get("erased"))
        assert CARD not in str(chat.messages) and chat.history()[1:] == [reply, *later]
        assert CARD.encode() not in everything_stored(server, each_store, request)
        assert not any(path.is_file() for path in kv.rglob("*")) and not server.cache.device.index.nodes()
        assert (await sessions.list(q="4111"))["sessions"] == [] and (await sessions.get("s"))["title"] == "say thanks"
        await (await chat.send("say next")).result()
    assert CARD not in server.runner.prompts[-1] and ERASED in server.runner.prompts[-1]


async def test_erasing_stops_a_running_reply_and_a_resend_stays_a_duplicate(server):
    wire, sessions = await Wire.open(server), Sessions(server.url)
    frame = {"turn": "t", "content": CARD, "parent": "root", "options": {"max_tokens": 3000}}
    await wire.send("send", **frame)
    secret = (await wire.expect("turn.started"))["messages"][0]
    early = wire.events[0]["cursor"]
    await sessions.erase("s", secret["id"])
    assert (await wire.done("t"))["reason"] == "cancelled"
    await wire.send("send", **frame)
    assert (await wire.expect("error"))["code"] == "duplicate_turn"
    for cursor in ("0", early):
        ready = (await Wire.open(server, cursor=cursor)).ready
        assert not ready["resumed"] and CARD not in str(ready)


async def test_an_erased_call_keeps_its_place_but_not_its_arguments(server):
    wire = await Wire.open(server)
    call = {"id": "c", "function": {"name": "pay", "arguments": f'{{"card": "{CARD}"}}'}}
    messages = [{"role": "user", "content": "Pay."}, {"role": "assistant", "reasoning": CARD, "tool_calls": [call]}]
    last = await wire.turn(messages=messages, reply=False)
    await Sessions(server.url).erase("s", last["id"])
    await wire.turn(messages=[{"role": "tool", "tool_call_id": "c", "content": "paid"}])
    assert CARD not in str((await server.stored("s")).messages) + server.runner.prompts[-1]
    assert "pay" in server.runner.prompts[-1]


async def test_another_replica_forgets_an_erased_message(start_server, redis_server):
    here, there = [await start_server(redis_url=redis_server.url) for _ in range(2)]
    async with connect(there.url, session="s") as chat:
        reply = await (await chat.send(CARD)).result()
        await Sessions(here.url).erase("s", reply["parent"])
        await until(lambda: chat.messages[reply["parent"]].get("erased"))
        await until(lambda: not there.cache.device.index.nodes())
        await (await chat.send("say next")).result()
    assert CARD not in there.runner.prompts[-1]


async def test_metadata_is_kept_and_never_reaches_the_prompt(server):
    wire, sessions = await Wire.open(server), Sessions(server.url)
    question = {"role": "user", "content": "say hi", "metadata": {"source": "widget"}}
    reply = await wire.turn(messages=[question])
    assert (await sessions.update_message("s", reply["id"], metadata={"rating": 5}))["metadata"] == {"rating": 5}
    await sessions.set_metadata("s", {"ticket": "🦩"})
    await wire.turn(parent="root", messages=[question, {"role": "assistant", "content": "hi"}, question])
    stored = await sessions.get("s")
    assert [each.get("metadata") for each in stored["messages"]] == [
        question["metadata"],
        {"rating": 5},
        question["metadata"],
        None,
    ]
    assert stored["metadata"] == (await sessions.list())["sessions"][0]["metadata"] == {"ticket": "🦩"}
    assert not any(word in server.runner.prompts[-1] for word in ("widget", "rating", "ticket"))

    assert "metadata" not in await sessions.set_metadata("s", {}) and (await sessions.get("s"))["title"] == "say hi"
    assert await code_of(sessions.set_metadata("s", {"big": "x" * 5000})) == "invalid"
    assert await code_of(sessions.update_message("s", reply["parent"], summary="Not a reply.")) == "invalid"
    assert (await wire.refused(messages=[question | {"metadata": [1]}]))["field"] == "messages.0.metadata"


async def test_an_inline_passage_replaces_nothing_and_is_never_the_title(start_server):
    server = await start_server()
    wire = await Wire.open(server)
    passage = {"role": "system", "content": "PASSAGE", "inline": True, "ephemeral": True}
    note = {"role": "user", "content": "NOTE", "ephemeral": True}
    await wire.turn(messages=[{"role": "system", "content": "RULES"}, note, {"role": "user", "content": "say one"}])
    await wire.turn(messages=[passage, {"role": "user", "content": "say two"}])
    prompt = server.runner.prompts[-1]
    assert 0 < prompt.index("RULES") < prompt.index("one") < prompt.index("system\nPASSAGE") < prompt.index("two")
    await wire.turn("say three")
    assert "PASSAGE" not in server.runner.prompts[-1] and (await server.stored("s")).title == "say one"
    assert (await wire.refused(messages=[note | {"inline": True}]))["field"] == "messages.0.inline"


async def summarised(sessions, session="s"):
    return {each["id"] for each in (await sessions.get(session))["messages"] if "summary" in each}


async def test_erasing_removes_a_summary_that_a_sibling_branch_built_on_and_spares_an_earlier_one(server):
    wire, sessions = await Wire.open(server), Sessions(server.url)
    earlier = await wire.turn("say one")
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]}
    calling = await wire.turn(messages=[{"role": "user", "content": "Look it up."}, call], reply=False)
    secret = await wire.turn(messages=[{"role": "tool", "tool_call_id": "c", "content": CARD}], reply=False)
    await wire.turn(messages=[{"role": "tool", "tool_call_id": "c", "content": "none"}], parent=calling["id"])
    sibling = await wire.turn("say two")
    for message, text in ((earlier, "One."), (calling, CARD), (sibling, f"{CARD}, and two.")):
        await sessions.update_message("s", message["id"], summary=text)
    await sessions.erase("s", secret["id"])
    assert await summarised(sessions) == {earlier["id"]} and CARD not in repr(await server.stored("s"))


async def test_erasing_a_system_prompt_removes_the_summaries_that_were_written_under_it(server):
    wire, sessions = await Wire.open(server), Sessions(server.url)
    earlier = await wire.turn("say one")
    system = await wire.turn(messages=[{"role": "system", "content": CARD}], reply=False)
    await sessions.update_message("s", earlier["id"], summary=CARD)
    await sessions.erase("s", system["id"])
    assert not await summarised(sessions)


async def test_an_erase_answers_only_once_every_replica_has_forgotten(start_server, redis_server):
    here, there = [await start_server(redis_url=redis_server.url) for _ in range(2)]
    reply = await (await Wire.open(there)).turn(CARD)
    there.runner.pause_at = 1  # another session's step, which its engine must end first
    await (await Wire.open(there, "other")).start("go on")
    await until(lambda: there.runner.paused)
    erasing = asyncio.create_task(Sessions(here.url).erase("s", reply["parent"]))
    assert not (await asyncio.wait([erasing], timeout=0.7))[0]
    there.runner.pause_at = None
    await erasing
    assert CARD not in str(there.backend.sessions._open[SessionKey("default", "s")]._log.transcript.messages)


async def test_a_replica_that_was_cut_off_forgets_when_it_is_back(start_server, redis_server):
    async with Proxy(redis_server.port) as proxy:
        here = await start_server(redis_url=redis_server.url)
        there = await start_server(redis_url=proxy.url.replace("ws:", "redis:"))
        reply = await (await Wire.open(there)).turn(CARD)
        await until(there.cache.device.index.nodes)
        proxy.is_refusing = True
        proxy.cut()
        await Sessions(here.url).erase("s", reply["parent"])
        assert there.cache.device.index.nodes()
        proxy.is_refusing = False
        await until(lambda: not there.cache.device.index.nodes())
