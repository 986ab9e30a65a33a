"""`/v1/completions` and `/v1/tokenize`."""

import openai
import pytest

from tests.support.sdk import sdk

PROMPT = "<|im_start|>user\nsay <think>{}</think><|im_end|>\n<|im_start|>assistant\n"


async def test_a_raw_prompt_is_continued_with_no_template_and_no_parsing(start_server):
    server = await start_server()
    client, prompts = sdk(server), [PROMPT.format(word) for word in ("one", "two")]
    whole = await client.completions.create(model="any", prompt=prompts, n=2, max_tokens=40)
    expected = [f"<think>{word}</think>" for word in ("one", "one", "two", "two")]
    assert [(each.index, each.text, each.finish_reason) for each in whole.choices] == [
        (index, text, "stop") for index, text in enumerate(expected)
    ]
    tokens = (await server.http.post("/v1/tokenize", json={"prompt": prompts[0]})).json()["tokens"]
    assert whole.usage.prompt_tokens == 2 * len(tokens)
    client._strict_response_validation = False  # its type has no null for a chunk's `finish_reason`
    usage = {"include_usage": True}
    *chunks, last = [
        each
        async for each in await client.completions.create(model="", prompt=tokens, stream=True, stream_options=usage)
    ]
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0][:16]
    assert (chunks[-1].choices[0].finish_reason, last.usage.prompt_tokens_details.cached_tokens) == (
        "length",
        len(tokens) - 1,
    )


async def test_echo_scores_the_prompt_as_evaluation_harnesses_need(start_tiny):
    server = await start_tiny()

    async def scores(**fields):
        answer = await server.http.post("/v1/completions", json={"logprobs": 1, "temperature": 0} | fields)
        return answer.raise_for_status().json()["choices"][0]

    tokens = (await server.http.post("/v1/tokenize", json={"prompt": "hello red sky"})).json()["tokens"]
    echoed = await scores(prompt=tokens, echo=True, max_tokens=0)
    assert echoed["text"] == "".join(echoed["logprobs"]["tokens"]) == "hello red sky"
    forced = await scores(prompt=tokens[:-1], max_tokens=1, logit_bias={str(tokens[-1]): 100})
    first, *_, last = echoed["logprobs"]["token_logprobs"]
    assert first is None and last == pytest.approx(forced["logprobs"]["token_logprobs"][0], abs=1e-3)


async def test_bad_prompts_are_refused_and_the_servers_system_prompt_is_neither_skipped_nor_shown(start_server):
    server = await start_server()
    for fields in (
        {"prompt": [99999]},
        {"prompt": [-1]},
        {"prompt": ""},
        {"prompt": [1.5]},
        {"prompt": "a", "suffix": "b"},
    ):
        with pytest.raises(openai.BadRequestError) as refused:
            await sdk(server).completions.create(model="any", **fields)
        assert refused.value.param == list(fields)[-1]
    asked = {"messages": [{"role": "user", "content": "say hi"}]}
    counted = (await server.http.post("/v1/tokenize", json=asked)).json()
    usage = (await sdk(server).chat.completions.create(model="any", **asked)).usage
    assert counted["count"] == len(counted["tokens"]) == usage.prompt_tokens
    assert (await sdk(server).models.list()).data[0].context_length == counted["max_model_len"] == 4096
    await server.stop()
    server = await start_server(system_prompt="Secret")
    assert (await server.http.post("/v1/tokenize", json=asked)).json()["tokens"] is None
    with pytest.raises(openai.BadRequestError, match="sets a system prompt"):
        await sdk(server).completions.create(model="any", prompt="hi")
