"""Read-ahead and cache reuse, through the real server."""

import asyncio

import pytest

from tests.support.parrot import Parrot
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.prompt.builder import PromptBuilder

REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | upper if m.role == 'assistant' else m.content }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}"
)
CLOSING = len("\x03\n\x02assistant\n")


@pytest.fixture
def start_warm(start_server):
    return lambda *arguments, **changes: start_server(
        *arguments, **{"no_read_ahead": False, "disk_cache": "64MB", **changes}
    )


def computed(reply):
    return reply["usage"]["prompt_tokens"] - reply["usage"]["cached_tokens"]


async def prefetched(server, wire):
    """Wait until every prefetch that the session wants has finished."""
    await wire.send("ping")
    await wire.expect("heartbeat")
    sessions = server.backend.sessions._open.values()
    await until(
        lambda: (
            not any(
                each.is_generating or (each._read_ahead._task and not each._read_ahead._task.done())
                for each in sessions
            )
        )
    )
    await until(lambda: server.generator.engine.is_idle)


async def test_an_unchanged_send_after_a_pause_needs_no_forward_pass(start_warm):
    server = await start_warm()
    wire = await Wire.open(server)
    await wire.turn("say one")
    for text in ("say t", "say twelve", "say tw", "say two"):
        await wire.send("prepare", content=text)
    await prefetched(server, wire)
    server.runner.batches.clear()
    reply = await wire.turn("say two", max_tokens=1)
    assert (reply["content"], computed(reply), server.runner.batches) == ("t", 0, [])


async def test_text_that_differs_from_what_was_prepared_is_still_answered_rightly(start_warm):
    server = await start_warm()
    wire = await Wire.open(server)
    await wire.send("prepare", content="say two")
    await prefetched(server, wire)
    reply = await wire.turn("say twins")
    assert (reply["content"], computed(reply)) == ("twins", len("ins") + CLOSING)


async def test_frames_that_queue_up_are_coalesced_before_tokenising(start_warm, monkeypatch):
    server, builds, build = await start_warm(), [], PromptBuilder.build
    monkeypatch.setattr(PromptBuilder, "build", lambda *arguments: builds.append(1) or build(*arguments))
    wire = await Wire.open(server)
    for length in range(1, 151):
        await wire.send("prepare", content="x" * length)
    await prefetched(server, wire)
    assert len(builds) < 15
    assert computed(await wire.turn("x" * 150)) == 0


async def test_unsent_text_reaches_no_store_disk_or_other_session(start_warm, tmp_path):
    server, secret = await start_warm(), "my secret is that I like pineapple on pizza"
    typist, other, watcher = await Wire.open(server), await Wire.open(server, "other"), await Wire.open(server)
    await typist.send("prepare", content=secret)
    await prefetched(server, typist)
    await watcher.send("ping")
    assert (await watcher.receive())["type"] == "heartbeat" and await server.stored("s") is None
    await asyncio.wrap_future(server.generator.engine.forget("flush"))
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]
    assert not any(b"pineapple" in path.read_bytes() for path in (tmp_path / "data").iterdir())
    assert (await other.turn(secret))["usage"]["cached_tokens"] == 0


async def test_a_bad_prepare_is_told_why_and_changes_nothing(start_warm):
    wire = await Wire.open(await start_warm(context=128))
    faults = {
        "invalid": {"contnet": "x"},
        "unknown_parent": {"content": "x", "parent": "p"},
        "context_overflow": {"content": "x" * 200},
    }
    for code, fields in faults.items():
        await wire.send("prepare", **fields)
        assert (await wire.expect("error"))["code"] == code
    assert (await wire.turn("say ok"))["content"] == "ok"


async def test_what_is_typed_during_a_reply_is_prefetched_once_it_ends(start_warm):
    server = await start_warm(delay=0.002)
    wire = await Wire.open(server)
    turn = await wire.start("talk", max_tokens=100)
    await wire.send("prepare", content="say next")
    await wire.done(turn)
    await prefetched(server, wire)
    assert computed(await wire.turn("say next")) == 0


async def test_idle_time_repairs_a_history_that_the_template_rewrites(start_warm):
    server = await start_warm(chat_template=REWRITING)
    wire = await Wire.open(server)
    await wire.turn("say a long reply", max_tokens=50)
    await prefetched(server, wire)
    assert computed(await wire.turn("say b")) == len("say b") + CLOSING
    assert "A LONG REPLY" in server.runner.prompts[-1]


async def test_idle_time_prefetches_a_trimmed_history(start_warm):
    server = await start_warm(context=400)
    wire, replies = await Wire.open(server), []
    for number in range(12):
        replies.append(await wire.turn(chr(97 + number), max_tokens=40))
        await prefetched(server, wire)
    assert replies[-1]["dropped"] and {computed(reply) for reply in replies[1:]} == {1 + CLOSING}


@pytest.mark.parametrize("disk", ["64MB", 0])
async def test_attaching_to_a_cold_session_warms_it_from_disk_or_else_by_prefetching(start_warm, disk):
    server = await start_warm(disk_cache=disk)
    await (await Wire.open(server)).turn("x" * 500)
    await server.stop()
    server = await start_warm(disk_cache=disk)
    wire = await Wire.open(server)
    await prefetched(server, wire)
    prefilled = sum(count for batch in server.runner.batches for _, count in batch)
    assert prefilled < 20 if disk else prefilled > 500
    assert computed(await wire.turn("say b")) == len("say b") + CLOSING


async def test_sessions_in_rotation_stay_warm_beyond_the_devices_memory(start_warm):
    server = await start_warm(kv_memory="1MB", context=512)
    for lap in range(2):
        for name in "abcdefghijkl":
            wire = await Wire.open(server, name)
            reply = await wire.turn("say again" if lap else name * 300)
            assert not lap or (reply["content"] == "again" and computed(reply) < 40)
            wire.drop()


async def test_the_servers_system_prompt_is_prefilled_once_for_everyone(start_warm):
    server = await start_warm(system_prompt="Be kind. " * 30, api_key=["ann=a", "bob=b"])
    for token in "ab":
        wire = await Wire.open(server, token=token)
        await prefetched(server, wire)
        assert computed(await wire.turn("say the same")) == len("say the same") + CLOSING


async def test_deleting_a_session_removes_its_files_for_every_model(start_warm, tmp_path):
    for fingerprint in ("one", "two"):
        (parrot := Parrot()).fingerprint = fingerprint
        server = await start_warm(parrot)
        await (await Wire.open(server)).turn("x" * 100)
        if fingerprint == "one":
            await server.stop()
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]
    await server.http.delete("/v1/sessions/s")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]


async def test_a_deletion_on_another_server_empties_this_ones_cache_too(start_warm, redis_server, tmp_path):
    here, there = [
        await start_warm(redis_url=redis_server.url, cache_dir=tmp_path / name) for name in ("here", "there")
    ]
    wire = await Wire.open(here)
    await wire.turn("x" * 100)
    await there.http.delete("/v1/sessions/s")
    assert (await wire.closed()).code == 4404
    await until(lambda: not here.cache.tiers.index.by_digest and not here.cache.device.index.by_digest)


async def test_a_stop_string_early_in_an_accepted_block_ends_text_scores_and_usage_there(start_warm):
    (parrot := Parrot()).token_cost = 0.02
    server = await start_warm(parrot)
    wire, replies = await Wire.open(server), []
    for drafts in (15, 0):
        options = {"stop": "jumps", "logprobs": 0, "draft_tokens": drafts}
        replies.append(
            reply := await wire.turn("say the quick brown fox jumps over it", max_tokens=99, options=options)
        )
        scores = [score for event in wire.events if event["turn"] == reply["turn"] for score in event.get("tokens", ())]
        assert wire.text(reply["turn"]) == reply["content"] == "the quick brown fox "
        assert len(scores) == reply["usage"]["completion_tokens"] == len("the quick brown fox jumps")
    assert replies[0]["usage"]["accepted_tokens"] > 10 and replies[1]["usage"]["proposed_tokens"] == 0
