"""No drafter and no head start changes a bit of a reply, on the fused runner behind the real server."""

import asyncio

import pytest

from tests.support.cheap_drafts import cheap_steps
from tests.support.draft_heads import save_assistant, save_with_mtp
from tests.support.models import save_tiny_model
from tests.support.servers import ServerProcess, until
from tests.support.tokenizers import byte_fallback, for_transformers
from tests.support.wire import Wire
from warmchat.engine.head_start import MAX_TOKENS
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.serving.load import assembly
from warmchat.sessions.session_kv import cache_name
from warmchat.store.interface import SessionKey

DRAFTERS = ["another tokenizer", "another tokenizer on a hybrid", "prediction layer", "assistant"]
TEXT = "Rain falls on the old roof and runs into the street. " * 3
# So hot that the shared noise decides most tokens, as two random models agree on nothing else. No reply may end early.
SAMPLED = {"temperature": 4, "seed": 1, "logprobs": 2, "max_tokens": 90, "logit_bias": {"3": -100}}
VARIANTS = [
    {},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.1},
    {"json_schema": {"type": "string", "minLength": 200}},
    {"stop": ["e"], "min_tokens": 30},
]


@pytest.fixture(scope="module", params=DRAFTERS)
def models(request, tmp_path_factory):
    """The values of --model and --draft-model."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    if request.param == "prediction layer":
        return str(save_with_mtp(folder)), "auto"
    if request.param == "assistant":
        save_assistant(folder.with_name("tiny-assistant"), save_tiny_model(folder, "gemma4_text").config)
        return str(folder), "auto"
    save_tiny_model(folder, "qwen3_5_text" if "hybrid" in request.param else "gemma2")
    tokenizer = byte_fallback()
    save_tiny_model(draft := folder.with_name("draft"), "llama", vocab_size=tokenizer.get_vocab_size())
    for_transformers(tokenizer).save_pretrained(draft)
    return str(folder), str(draft)


@pytest.fixture
def start(start_tiny, models, monkeypatch, tmp_path):
    monkeypatch.setattr(assembly, "profile_steps", cheap_steps)

    async def start(is_drafting=True, **changes):
        own = {"draft_model": models[1]} if is_drafting else {"draft_model": "none", "data_dir": tmp_path / "plain"}
        return await start_tiny(model=models[0], precision="int8", **own | changes)

    return start


def scores(wire, reply):
    return [score for each in wire.events if each["turn"] == reply["turn"] for score in each.get("tokens", ())]


async def two_turns(server, session, options):
    wire = await Wire.open(server, session)
    replies = [await wire.turn(text, options=SAMPLED | options) for text in (TEXT, "Go on.")]
    return [(each["content"], scores(wire, each)) for each in replies], [each["usage"] for each in replies]


async def test_alone_or_batched_and_with_any_options(start, monkeypatch):
    leaves, move_kv = [], FusedRunner.move_kv
    monkeypatch.setattr(FusedRunner, "move_kv", lambda *given: leaves.append(move_kv(*given)))
    plain, server = await start(is_drafting=False), await start()
    expected = [(await two_turns(plain, str(n), each | {"draft_tokens": 0}))[0] for n, each in enumerate(VARIANTS)]
    alone = [await two_turns(server, f"alone{n}", each) for n, each in enumerate(VARIANTS)]
    batched = await asyncio.gather(*(two_turns(server, f"batched{n}", each) for n, each in enumerate(VARIANTS)))
    for turns in (alone, batched):
        assert [replies for replies, _ in turns] == expected
        assert sum(each["accepted_tokens"] for _, usages in turns for each in usages) > 40
    assert bool(leaves) != bool(server.cache.saved_states)


@pytest.mark.parametrize("options", VARIANTS[1:3])
async def test_begun_in_the_pause_and_then_typed_on(start, options):
    server, options = await start(no_read_ahead=False), SAMPLED | options
    wire, engine, name = await Wire.open(server), server.generator.engine, cache_name(SessionKey("default", "s"))

    async def pause_after(text):
        earlier = engine.head_start(name)
        await wire.send("prepare", content=text, options=options)
        await until(
            lambda: (ahead := engine.head_start(name)) not in (None, earlier) and len(ahead.choices) == MAX_TOKENS
        )

    await pause_after(TEXT)
    runner, starts = server.generator.model.runner, []
    submit = runner.submit
    runner.submit = lambda batch: starts.append(batch[0].start) or submit(batch)
    await pause_after(TEXT + "And then?")
    assert min(starts) > len(TEXT) / 4, "the reply's start has displaced what was read ahead"
    starts.clear()
    reply = await wire.turn(TEXT + "And then?", options=options)
    assert min(starts) == reply["usage"]["prompt_tokens"] + MAX_TOKENS - 1
    cold = await Wire.open(await start(is_drafting=False))
    expected = await cold.turn(TEXT + "And then?", options=options | {"draft_tokens": 0})
    assert (reply["content"], scores(wire, reply)) == (expected["content"], scores(cold, expected))


async def test_through_a_kill(start, models, tmp_path):
    options = SAMPLED | {"max_tokens": 700}
    expected = await (await Wire.open(await start(is_drafting=False))).turn(TEXT, options=options | {"draft_tokens": 0})
    flags = "--model", models[0], "--draft-model", models[1], "--device", "cpu", "--threads", 1
    with ServerProcess(tmp_path, *flags, module="tests.support.cheap_drafts") as server:
        wire = await Wire.open(server)
        turn = await wire.start(TEXT, options=options)
        await wire.expect("delta")
        server.kill()
        await wire.closed()
        assert wire.events[-1]["type"] == "delta"
        server.start()
        again = await Wire.open(server, cursor=wire.events[-1]["cursor"])
        reply = await again.done(turn)
    assert wire.text(turn) + again.text(turn) == expected["content"] and reply["usage"]["accepted_tokens"] > 20
