"""Every field in the installed SDKs' request types has been decided on, and the server does as was decided.

When a new SDK fails this test, make its field work, or refuse it if it would change the answer. Then list it here.
A line names the end of a field's path: see `tests/support/request_types.py`.
"""

import base64

import pytest
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from ollama._types import ChatRequest, GenerateRequest
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from tests.api.test_front_ends import PIXEL, URL
from tests.support.parrot import Parrot
from tests.support.request_types import Walker, lookup
from tests.support.sdk_fields import FIELDS
from warmchat.api.openai.responses.compaction_item import compaction_item

FILE = base64.b64encode(b"text").decode()
USER = {"role": "user", "content": "say a"}
CALLED = [USER, {"type": "function_call", "call_id": "x", "name": "x", "arguments": "{}"}]
# By route: the request's type, and what a request needs beside the field that is tried.
ROUTES = {
    "/v1/chat/completions": (chat.CompletionCreateParamsNonStreaming, {"tools": [{"function": {"name": "x"}}]}),
    "/v1/completions": (completions.CompletionCreateParamsNonStreaming, {}),
    "/v1/responses": (ResponseCreateParamsNonStreaming, {"input": "say a", "tools": [{"name": "x"}], "store": False}),
    "/v1/messages": (MessageCreateParamsNonStreaming, {"tools": [{"name": "x"}]}),
    "/api/chat": (ChatRequest, {"messages": [USER]}),
    "/api/generate": (GenerateRequest, {"prompt": "say a"}),
}
# Values in place of the plain ones that a type suggests. `...` stands for further fields of an object.
SAMPLES = {
    "image_url url": URL,
    "<input_image> image_url": URL,
    "<input_image> ...": {"image_url": URL},
    "<image> source <base64> data": PIXEL,
    "file_data": FILE,
    "<file> file": {"file_data": FILE},
    "<file> file ...": {"file_data": FILE},
    "<input_file> ...": {"file_data": FILE},
    "<document> source <base64> data": FILE,
    "arguments": "{}",
    "allowed_tools tools": [{"type": "function", "function": {"name": "x"}}],
    "<allowed_tools> tools": [{"type": "function", "name": "x"}],
    "<compaction> encrypted_content": compaction_item([USER])["encrypted_content"],
    "reasoning mode": "standard",
    "reasoning experimental": {"persistent": {"deadline": "24h"}},
    "$ top_logprobs": 0,
}
OLLAMA_SAMPLES = {
    "images": [PIXEL],
    "$ messages": [USER],
    "messages role": "user",
    "tools type": "function",
    "tools ...": {"function": {"name": "x"}},
    "tools function ...": {"name": "x"},
    "$ raw": False,
    "$ context": [],
    "penalize_newline": False,
    **dict.fromkeys(("tfs_z", "typical_p"), 0.5),
}


@pytest.mark.parametrize("route", ROUTES)
async def test_each_field_is_classified_and_gets_the_answer_of_its_class(start_server, caplog, route):
    (runner := Parrot()).takes_images = True
    own_samples = OLLAMA_SAMPLES if route.startswith("/api") else {}
    server, (kind, base), classes = await start_server(runner), ROUTES[route], FIELDS[route]
    stored = (await server.http.post("/v1/responses", json={"input": "say a"})).json()
    samples = SAMPLES | {"$ previous_response_id": stored["id"], "<item_reference> id": stored["output"][0]["id"]}
    walker = Walker(
        samples | own_samples,
        lambda path: path[-1] == "images" or classes.get(lookup(classes, path), "works") != "works",
    )
    unclassified, wrong, used = set(), {}, set()
    for path, body in walker.walk(kind, ("$",)):
        if not (key := lookup(classes, path)):
            unclassified.add(" ".join(path))
            continue
        used.add(key)
        body = base | {"max_tokens": 1, "stream": False} | body
        if isinstance(body.get("input"), list):
            body["input"] = [*CALLED, *body["input"]]
        response = await server.http.post(route, json=body)
        if response.status_code != (400 if classes[key] == "refused" else 200):
            wrong[" ".join(path)] = response.text[:200]
    assert not (unclassified or wrong), "\n".join([*sorted(unclassified), *map(str, wrong.items())])
    assert classes.keys() - used == set(), "these are no longer in the SDK"
    assert [record.field for record in caplog.records if "unknown field" in record.message] == []
