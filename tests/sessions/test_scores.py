import asyncio
import base64

import numpy as np
import pytest
import torch

from tests.support.parrot import Parrot
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.engine.scheduler import MAX_SCORED_TOKENS

QUESTION = "Rain falls on the old roof and runs into the street. " * 12
PROCESSED = {
    "temperature": 0.3,
    "top_k": 2,
    "seed": 1,
    "repetition_penalty": 2,
    "logit_bias": {"50": 3},
    "min_tokens": 8,
}


def scores_of(wire, turn):
    deltas = [event for event in wire.events if event["type"] == "delta" and event["turn"] == turn]
    return [score for delta in deltas for score in delta.get("tokens", ())]


async def logits_until_done(wire):
    frames = []
    while (frame := await wire.receive())["type"] != "turn.done":
        frames += [frame] * (frame["type"] == "logits")
    return frames


@pytest.mark.parametrize("binary", [False, True])
async def test_all_scores_are_the_models_own_warm_or_cold_whatever_the_options(start_tiny, tiny_llama, binary):
    server = await start_tiny()
    wire, watcher = await Wire.open(server, binary=binary), await Wire.open(server)
    for sampling in ({"temperature": 0}, PROCESSED):
        options = {"logprobs": 3, "prompt_logprobs": 3, "logits": True, "prompt_logits": True, **sampling}
        turn = await wire.start(QUESTION, parent="root", max_tokens=8, options=options)
        frames, done = await logits_until_done(wire), wire.events[-1]
        scores = done["prompt_logprobs"] + scores_of(wire, turn)
        assert len(done["prompt_logprobs"]) == done["message"]["usage"]["prompt_tokens"] > MAX_SCORED_TOKENS
        ids = [score["id"] for score in scores]
        with torch.no_grad():
            expected = tiny_llama[1](torch.tensor([ids])).logits[0, :-1]
        assert [(frame["position"], frame["id"]) for frame in frames] == list(enumerate(ids))[1:]
        data = b"".join(frame["data"] if binary else base64.b64decode(frame["data"]) for frame in frames)
        np.testing.assert_allclose(np.frombuffer(data, "<f4").reshape(expected.shape), expected, atol=1e-3)
        assert (scores[0]["logprob"], scores[0]["top"]) == (None, [])
        for score, row in zip(scores[1:], expected.log_softmax(-1), strict=True):
            assert score["logprob"] == pytest.approx(row[score["id"]].item(), abs=1e-3)
            assert [other["logprob"] for other in score["top"]] == pytest.approx(row.topk(3)[0].tolist(), abs=1e-3)
        assert await logits_until_done(watcher) == []
    resumed = await Wire.open(server, cursor=wire.events[-2]["cursor"])
    assert await logits_until_done(resumed) == []


async def test_a_tokens_score_is_the_same_when_it_is_later_part_of_a_prompt(start_tiny):
    wire = await Wire.open(await start_tiny(precision="int8"))
    question = await wire.turn("Hello", reply=False)
    letters = {str(token): 100 for token in (68, 70, 71)}  # which never merge, so the text gives the same tokens again
    turn = await wire.start(options={"logprobs": 2, "temperature": 1, "logit_bias": letters})
    reply = await wire.done(turn)
    assert reply["parent"] == question["id"]
    assert await wire.turn(reply=False, options={"prompt_logprobs": 2}) == reply
    assert wire.events[-1]["prompt_logprobs"][-20:] == scores_of(wire, turn)


async def test_speculation_changes_no_token_and_no_score_under_penalties(start_server):
    parrot = Parrot()
    parrot.token_cost = 0.01
    wire, said = await Wire.open(await start_server(parrot)), []
    for drafts in (0, 15):
        options = {"draft_tokens": drafts, "logprobs": 1, "frequency_penalty": 2, "presence_penalty": 2}
        turn = await wire.start("say " + "ab" * 40, parent="root", max_tokens=60, options=options)
        said.append((await wire.done(turn), scores_of(wire, turn)))
    (plain, plain_scores), (speculated, speculated_scores) = said
    assert speculated["usage"]["accepted_tokens"] > 10
    assert plain["content"].startswith("ab" * 19) and "ab" * 21 not in plain["content"]
    assert (speculated["content"], speculated_scores) == (plain["content"], plain_scores)


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "f"}}]])
async def test_prompt_scores_never_cover_the_servers_system_prompt(start_server, tools):
    late = "{% for m in messages | reverse %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    for index, template in enumerate([None, late + "<|im_start|>assistant\n"]):
        server = await start_server(system_prompt="QQQQ", chat_template=template)
        wire = await Wire.open(server, str(index))
        await wire.start("xyz", max_tokens=1, options={"prompt_logprobs": 0, "prompt_logits": True, "tools": tools})
        frames, scores = await logits_until_done(wire), wire.events[-1]["prompt_logprobs"]
        text = "".join(score["text"] for score in scores)
        assert "Q" not in text and ("xyz" in text) == (template is None)
        assert [frame["id"] for frame in frames] == [score["id"] for score in scores[1:]]
        await server.stop()


async def test_scoring_without_a_reply_can_be_cancelled_and_survives_a_restart(start_server):
    server = await start_server(delay=0.01)
    wire = await Wire.open(server)
    turn = await wire.start("x" * 3000, reply=False, options={"prompt_logprobs": 0})
    await wire.expect("status")
    assert (await wire.refused("more"))["code"] == "busy"
    await wire.send("cancel", turn=turn)
    assert (await wire.done(turn))["role"] == "user" and "prompt_logprobs" not in wire.events[-1]
    turn = await wire.start(reply=False, options={"prompt_logprobs": 0})
    cursor = (await wire.expect("turn.started"))["cursor"]
    await server.stop()
    wire = await Wire.open(await start_server(), cursor=cursor)
    assert len((await wire.expect("turn.done"))["prompt_logprobs"]) == 3019


async def test_logits_wait_for_their_reader_and_hold_up_nobody_else(start_server):
    parrot = Parrot()
    parrot.vocabulary = 200_000
    server = await start_server(parrot)
    slow, watcher = await Wire.open(server, binary=True), await Wire.open(server)
    slow.socket.transport.pause_reading()
    turn = await slow.start("go on", max_tokens=500, options={"logits": True})
    await until(lambda: any(not each.request.listener.has_room() for each in server.sequences))
    assert (await (await Wire.open(server, "other")).turn("say hi"))["content"] == "hi"
    await asyncio.sleep(0.1)
    await watcher.send("cancel", turn=turn)
    count = (await watcher.done(turn))["usage"]["completion_tokens"]
    slow.socket.transport.resume_reading()
    assert len(await logits_until_done(slow)) == count < 100
