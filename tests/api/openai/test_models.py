"""Choosing a model through OpenAI's and Anthropic's APIs."""

import json

import pytest
from websockets.asyncio.client import connect

WHO = [{"role": "user", "content": "who"}]
REQUESTS = {
    "/v1/chat/completions": {"messages": WHO},
    "/v1/responses": {"input": "who"},
    "/v1/messages": {"messages": WHO, "max_tokens": 20},
    "/v1/completions": {"prompt": "<|im_start|>user\nwho<|im_end|>\n<|im_start|>assistant\n"},
}


@pytest.mark.parametrize("route", REQUESTS)
async def test_an_allowed_name_gets_its_model_and_any_other_gets_the_default(start_flock, route):
    server = await start_flock(room=1)
    for asked, answering in (("birds/b", "birds/b"), ("gpt-4o", "birds/a"), (None, "birds/a"), ([], "birds/a")):
        body = (await server.http.post(route, json=REQUESTS[route] | {"model": asked})).json()
        assert body.pop("model") == answering and f'"{answering}"' in json.dumps(body)
    failed = await server.http.post(route, json=REQUESTS[route] | {"model": "birds/broken"})
    assert (failed.status_code, failed.json()["error"]["message"]) == (400, "model: its weights are damaged")


async def test_the_list_has_every_choice(start_flock):
    server = await start_flock()
    listed = (await server.http.get("/v1/models")).json()["data"]
    assert [(each["id"], each["loaded"], each["context_length"], each["images"]) for each in listed] == [
        ("birds/a", True, 4096, False),
        ("birds/b", False, None, False),
    ]
    statuses = [(await server.http.get(f"/v1/models/{name}")).status_code for name in ("birds/c", "cats/a")]
    assert statuses == [200, 404] and list(server.flock.loads) == ["birds/a"]


async def test_an_open_responses_socket_keeps_no_model_in_memory(start_flock):
    server = await start_flock(room=1)
    async with connect(f"{server.url}/v1/responses", proxy=None) as socket:
        previous = None
        for name in ("birds/b", "birds/c"):
            request = {"type": "response.create", "model": name, "input": "who", "previous_response_id": previous}
            await socket.send(json.dumps(request))
            while (event := json.loads(await socket.recv()))["type"] != "response.completed":
                pass
            previous = event["response"]["id"]
        assert list(server.flock.parrots) == ["birds/c"]
