"""Every way to move a conversation on, and how much of the cache each reuses."""

import time
from datetime import date

import pytest

from tests.support.wire import Wire

OPENING = len("\x02user\n")  # a control token is one token


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content):
    return {"role": "assistant", "content": content}


def added(wire):
    return next(event for event in reversed(wire.events) if event["type"] == "turn.started")["messages"]


def prompt(server):
    """The last prompt, as `role:text|...`."""
    return server.runner.prompts[-1].replace("<|im_start|>", "").replace("<|im_end|>\n", "|").replace("\n", ":")


def cached(reply):
    return reply["usage"]["cached_tokens"]


def computed(reply):
    """Every token of the turn but the last, which was only chosen."""
    return reply["usage"]["prompt_tokens"] + reply["usage"]["completion_tokens"] - 1


@pytest.fixture
async def wire(server):
    return await Wire.open(server)


async def test_a_newer_system_message_replaces_the_older_and_goes_first(server, wire):
    await wire.turn(messages=[{"role": "system", "content": "Be kind"}, user("say a")])
    reply = await wire.turn(messages=[{"role": "developer", "content": "Be brief"}, user("say b")])
    assert prompt(server) == "system:Be brief|user:say a|assistant:a|user:say b|assistant:"
    assert cached(reply) == len("\x02system\nBe ")


async def test_tool_results_follow_their_call(server, wire):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "say sunny"}]}
    reply = await wire.turn(messages=[user("?"), {"role": "assistant", "content": None, "tool_calls": [call]}, result])
    assert (added(wire)[1]["tool_calls"], reply["content"]) == ([call], "sunny")


async def test_history_kept_in_the_client_is_not_stored_again(server, wire):
    first = await wire.turn(messages=[user("say one")], parent="root")
    second = await wire.turn(messages=[user("say one"), first, user("say two")], parent="root")
    assert [(message["parent"], message["content"]) for message in added(wire)[:-1]] == [(first["id"], "say two")]
    assert (cached(second), len((await server.stored("s")).messages)) == (computed(first), 4)


async def test_an_edit_branches_and_both_branches_stay_warm(server, wire):
    first = await wire.turn("say one")
    second = await wire.turn("say two apples")
    edited = await wire.turn("say two pears", parent=first["id"])
    assert prompt(server) == "user:say one|assistant:one|user:say two pears|assistant:"
    assert cached(edited) == computed(first) + 2 + OPENING + len("say two ")
    assert cached(await wire.turn("say back", parent=second["id"])) == computed(second)


async def test_regenerating_makes_a_sibling(wire):
    first = await wire.turn("talk")
    again = await wire.turn(parent=first["parent"])
    assert (again["parent"], again["content"], len(added(wire))) == (first["parent"], first["content"], 1)
    assert cached(again) == again["usage"]["prompt_tokens"] - 1


async def test_a_continued_reply_is_a_sibling_that_begins_with_its_text(wire):
    cut = await wire.turn("say one two three", max_tokens=5)
    whole = await wire.turn(turn="more")
    assert (added(wire)[0]["content"], wire.text("more"), whole["content"]) == ("one t", "wo three", "one two three")
    assert (whole["parent"], cached(whole)) == (cut["parent"], computed(cut))


async def test_a_reply_can_be_started_with_given_words(wire):
    reply = await wire.turn(messages=[user("say one two"), assistant("ONE")])
    assert (reply["content"], reply["parent"]) == ("ONE two", added(wire)[0]["id"])


async def test_imported_history_gets_no_reply(server, wire):
    last = await wire.turn(messages=[user("q"), assistant("a")], reply=False)
    assert (last, server.runner.batches) == (added(wire)[1], [])
    await wire.turn("say hi")
    assert prompt(server) == "user:q|assistant:a|user:say hi|assistant:"


async def test_a_second_send_is_busy_unless_it_interrupts(server, wire):
    first = await wire.start("talk", max_tokens=3000)
    assert (await wire.refused("too soon"))["code"] == "busy"
    assert (await wire.refused("x" * 5000, interrupt=True))["code"] == "context_overflow"
    await wire.expect("delta")
    second = await wire.start("say sorry", interrupt=True)
    cut, reply = await wire.done(first), await wire.done(second)
    assert (cut["reason"], reply["content"], cached(reply)) == ("cancelled", "sorry", computed(cut))
    assert prompt(server) == f"user:talk|assistant:{cut['content']}|user:say sorry|assistant:"


async def test_only_what_the_listener_heard_is_kept(server, wire):
    turn = await wire.start("talk", max_tokens=3000)
    while len(wire.text(turn)) < 10:
        await wire.receive()
    heard, question = wire.text(turn)[:5], added(wire)[0]
    reply = await wire.turn(messages=[assistant(heard), user("say ok")], parent=question["id"], interrupt=True)
    assert prompt(server) == f"user:talk|assistant:{heard}|user:say ok|assistant:"
    assert cached(reply) == len("\x02user\ntalk\x03\n\x02assistant\n") + 5


async def test_a_repeated_turn_generates_nothing_and_is_checked_before_busy_and_interrupt(server, wire):
    send = {"turn": "once", "max_tokens": 300, "interrupt": True}
    await wire.start("talk", **send)
    repeat = await wire.refused("talk", **send)
    assert (repeat["code"], repeat["turn"], repeat["message_id"]) == ("duplicate_turn", "once", added(wire)[-1]["id"])
    assert (await wire.refused("other", **send)).items() >= {"code": "invalid", "field": "turn"}.items()
    assert (await wire.done("once"))["reason"] == "length"
    assert (await wire.refused("talk", **send))["code"] == "duplicate_turn"
    assert len(server.runner.prompts) == 1


async def test_an_ephemeral_message_is_stored_and_leaves_the_prompt(server, wire):
    first = await wire.turn("say a")
    await wire.turn(messages=[user("notes", ephemeral=True), user("say b")])
    reply = await wire.turn("say c")
    assert prompt(server) == "user:say a|assistant:a|user:say b|assistant:b|user:say c|assistant:"
    assert cached(reply) == computed(first) + 2 + OPENING
    assert (await server.stored("s")).messages[2]["ephemeral"] is True


async def test_the_servers_system_prompt_cannot_be_read_or_replaced(start_server):
    server = await start_server(system_prompt="tulip")
    wire = await Wire.open(server)
    await wire.turn("say a")
    assert prompt(server) == "system:tulip|user:say a|assistant:"
    assert (await wire.refused(messages=[{"role": "system", "content": "x"}]))["field"] == "messages.0.role"
    assert "tulip" not in f"{wire.events} {(await server.http.get('/v1/sessions/s')).text}"


async def test_a_conversation_outgrows_the_context_and_most_turns_still_hit_the_cache(start_server):
    server = await start_server(context=1024)
    wire = await Wire.open(server)
    replies = [await wire.turn(f"question {number}", max_tokens=10) for number in range(80)]
    assert all(reply["reason"] == "length" and len(reply["content"]) == 10 for reply in replies)
    assert replies[-1]["dropped"] > 100
    assert sum(reply["usage"]["prompt_tokens"] - cached(reply) > 40 for reply in replies) <= 8
    assert len((await server.stored("s")).messages) == 160
    assert (await wire.refused("more", options={"overflow": "error"}))["code"] == "context_overflow"


async def test_the_date_in_a_template_is_the_sessions_even_after_midnight(start_server, monkeypatch):
    template = "{{ strftime_now('%F') }}<|im_start|>{{ messages[0].content }}<|im_start|>assistant\n{{ '' }}"
    server = await start_server(chat_template=template)
    wire, today, now = await Wire.open(server), date.today(), time.time
    await wire.turn("hi")
    monkeypatch.setattr(time, "time", lambda: now() + 86400)
    await wire.turn("again")
    assert [text[:10] for text in server.runner.prompts] == [today.isoformat()] * 2


async def test_a_template_that_rewrites_history_reuses_up_to_the_first_difference(start_server):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | replace('k', 'K') }}<|im_end|>\n{% endfor %}"
    )
    server = await start_server(chat_template=template + "<|im_start|>assistant\n{{ '' }}")
    wire = await Wire.open(server)
    first = await wire.turn(messages=[user("say one"), assistant("ok ok")], max_tokens=1)
    assert cached(await wire.turn("say two")) == first["usage"]["prompt_tokens"] - len("k ok")
    assert prompt(server) == "user:say one|assistant:oK oK|user:say two|assistant:"


async def test_a_send_right_after_a_cancel_is_not_busy(wire):
    await wire.send("cancel", turn=await wire.start("talk", max_tokens=3000))
    assert (await wire.turn("say next"))["content"] == "next"


async def test_a_send_is_carried_out_whole_when_its_socket_closes_at_once(server, wire):
    leaving = await Wire.open(server)
    await leaving.start("talk", max_tokens=3000)
    await leaving.expect("delta")
    turn = await leaving.start("say last words", interrupt=True)
    await leaving.socket.close()
    assert (await wire.done(turn))["content"] == "last words"


async def test_a_long_title_ends_with_a_whole_word(server, wire):
    await wire.turn("seventeen " * 3 + "eighteen " * 5)
    assert (await server.stored("s")).title == "seventeen " * 3 + "eighteen eighteen eighteen"


async def test_the_title_waits_for_the_first_user_message(server, wire):
    await wire.turn(messages=[{"role": "system", "content": "rules"}], reply=False)
    await wire.turn("say a")
    assert (await server.stored("s")).title == "say a"
