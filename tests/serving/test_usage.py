"""Every API reports the same usage. The parrot has one token for each byte, so the right counts are known."""

from tests.support.parrot import Parrot
from tests.support.servers import scrape
from tests.support.wire import Wire
from warmchat.serving.usage import UsageCounter

REASONING = "<think>" + "one-two-" * 6
REPLY = REASONING + "</think>" + "three four " * 4
REQUEST = f"say {REPLY}"
PROMPT_TOKENS = len(f"<user\n{REQUEST}>\n<assistant\n")  # `<` and `>` stand for the template's control tokens
COMPLETION_TOKENS = len(REPLY) + 1  # with the end token
MESSAGES = [{"role": "user", "content": REQUEST}]


async def post(server, path, **body):
    return (await server.http.post(path, json=body)).raise_for_status().json()


async def token_metrics(server):
    found = await scrape(server)
    return {kind: found[f"{kind}_tokens_total"] for kind in ("reused", "computed", "generated", "proposed", "accepted")}


async def test_the_native_protocol_chat_completions_responses_and_metrics_agree_on_one_reply(start_server, tmp_path):
    async def warm_server(name):
        """Each API gets a server of its own, with the same part of the prompt cached."""
        (runner := Parrot()).token_cost = 0.01
        server = await start_server(runner, data_dir=tmp_path / name)
        await post(server, "/v1/chat/completions", messages=[{"role": "user", "content": REQUEST[:50]}], max_tokens=1)
        return server, await token_metrics(server)

    servers = [await warm_server(name) for name in ("native", "chat", "responses")]
    (native_server, _), (chat_server, _), (responses_server, _) = servers
    native = (await (await Wire.open(native_server)).turn(REQUEST, max_tokens=500))["usage"]
    chat = (await post(chat_server, "/v1/chat/completions", messages=MESSAGES, max_tokens=500))["usage"]
    response = await post(responses_server, "/v1/responses", input=REQUEST, max_output_tokens=500)

    cached = native["cached_tokens"]
    assert (native["prompt_tokens"], native["completion_tokens"]) == (PROMPT_TOKENS, COMPLETION_TOKENS)
    assert 0 < cached < PROMPT_TOKENS and 0 < native["accepted_tokens"] <= native["proposed_tokens"]
    assert chat == {
        "prompt_tokens": PROMPT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens": COMPLETION_TOKENS,
        "completion_tokens_details": {"reasoning_tokens": len(REASONING)},
        "total_tokens": PROMPT_TOKENS + COMPLETION_TOKENS,
    }
    assert response["usage"] == {
        "input_tokens": PROMPT_TOKENS,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": PROMPT_TOKENS - cached},
        "output_tokens": COMPLETION_TOKENS,
        "output_tokens_details": {"reasoning_tokens": len(REASONING)},
        "total_tokens": PROMPT_TOKENS + COMPLETION_TOKENS,
    }
    [session] = (await responses_server.http.get("/v1/sessions")).json()["sessions"]
    assert (await responses_server.stored(session["id"])).meta.usage == native
    for server, before in servers:
        assert {kind: count - before[kind] for kind, count in (await token_metrics(server)).items()} == {
            "reused": cached,
            "computed": PROMPT_TOKENS - cached,
            "generated": COMPLETION_TOKENS,
            "proposed": native["proposed_tokens"],
            "accepted": native["accepted_tokens"],
        }


async def test_several_choices_count_their_prompt_once(start_server):
    usage = (await post(await start_server(), "/v1/chat/completions", messages=MESSAGES, n=3))["usage"]
    assert usage == {
        "prompt_tokens": PROMPT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens": 3 * COMPLETION_TOKENS,
        "completion_tokens_details": {"reasoning_tokens": 3 * len(REASONING)},
        "total_tokens": PROMPT_TOKENS + 3 * COMPLETION_TOKENS,
    }


async def test_a_prompt_only_request_counts_its_prompt_and_no_completion(start_server):
    server = await start_server()
    usage = (await post(server, "/v1/responses", input=REQUEST, generate=False))["usage"]
    assert (usage["input_tokens"], usage["output_tokens"], usage["total_tokens"]) == (PROMPT_TOKENS, 0, PROMPT_TOKENS)
    found = await token_metrics(server)
    assert (found["computed"], found["generated"]) == (PROMPT_TOKENS, 0)


async def test_a_resumed_reply_counts_all_its_tokens_and_the_metrics_only_the_new_ones(start_server, monkeypatch):
    first = await start_server(delay=0.005)
    wire = await Wire.open(first)
    turn = await wire.start(f"{REQUEST}{'x' * 1000}", max_tokens=2000)
    while not (await wire.expect("delta"))["text"]:  # the reasoning is stored once content follows it
        pass
    await first.stop()

    usages, finish = [], UsageCounter.finish
    monkeypatch.setattr(UsageCounter, "finish", lambda *given: usages.append(finish(*given)) or usages[-1])
    second = await start_server()
    await wire.closed()
    message = await (await Wire.open(second, cursor=wire.events[-1]["cursor"])).done(turn)
    assert message["usage"]["prompt_tokens"] == PROMPT_TOKENS + 1000
    assert message["usage"]["completion_tokens"] == COMPLETION_TOKENS + 1000
    assert usages[0].reasoning_tokens == len(REASONING)  # which the native protocol does not show
    replayed = len(REASONING + "</think>" + wire.text(turn))
    assert 0 < (await token_metrics(second))["generated"] <= COMPLETION_TOKENS + 1000 - replayed
