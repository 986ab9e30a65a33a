"""What is sent to vLLM, and how its answers are read. The stand-in answers in the shapes that vLLM 0.32 gave."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.serving.outside.test_outside_replies import END, SCHEMA, TOKENIZER, prompt_of, scores_of
from tests.support.wire import Wire

REPLY = '{"sky": "red", "rain": true, "n": 10}'


class StandIn(BaseHTTPRequestHandler):
    """Writes REPLY, and has cached a prompt if it has seen it with the same salt."""

    def do_GET(self):
        card = {"id": "tiny", "owned_by": "vllm", "max_model_len": 512}
        self.answer(*((200, json.dumps({"data": [card]})) if self.path == "/v1/models" else (404, "{}")))

    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/tokenize":
            return self.answer(200, json.dumps({"tokens": TOKENIZER.encode(call["prompt"]).ids}))
        keys = [(each["cache_salt"], each["prompt"]) for each in self.server.calls]
        usage = {"prompt_tokens_details": {"cached_tokens": 8 * ((call["cache_salt"], call["prompt"]) in keys)}}
        self.server.calls.append(call)
        tokens = [*TOKENIZER.encode(REPLY).ids, END][: call["max_tokens"]]
        events = [{"choices": [self.choice(token, call)]} for token in tokens]
        events[-1]["choices"][0]["finish_reason"] = "stop" if tokens[-1] == END else "length"
        lines = [*map(json.dumps, [*events, {"choices": [], "usage": usage}]), "[DONE]"]
        return self.answer(200, "".join(f"data: {line}\n\n" for line in lines))

    def choice(self, token, call):
        scores = {"token_logprobs": [-2.0], "top_logprobs": [{f"token_id:{token}": -2.0, "token_id:9": -1.0}]}
        return {"text": "", "token_ids": [token], "logprobs": None if call["logprobs"] is None else scores}

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
async def vllm():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        await asyncio.to_thread(server.shutdown)


async def test_options_take_vllms_names(vllm, start_over):
    wire = await Wire.open(await start_over(vllm.url))
    same = {"temperature": 0.5, "top_p": 0.9, "min_p": 0.1, "presence_penalty": 1, "logprobs": 1}
    options = same | {"top_k": 0, "logit_bias": {"7": 3}, "json_schema": SCHEMA}
    message = await wire.done(turn := await wire.start("hello", max_tokens=99, options=options))
    assert (message["content"], message["reason"]) == (REPLY, "stop")
    call = vllm.calls[-1]
    assert call.items() >= (same | {"top_k": -1, "logit_bias": {"7": 3}, "max_tokens": 99}).items()
    assert call["response_format"]["json_schema"]["schema"] == SCHEMA and END in call["stop_token_ids"]
    first = scores_of(wire, turn)[0]
    assert (first["logprob"], [top["id"] for top in first["top"]]) == (-2, [9])


async def test_each_identity_has_its_own_salt(vllm, start_over):
    server, counts = await start_over(vllm.url, api_key=["ann=a", "bob=b"]), []
    for session, token in enumerate("aba"):
        message = await (await Wire.open(server, str(session), token=token)).turn("hello", max_tokens=99)
        counts.append(message["usage"]["cached_tokens"])
    assert counts == [0, 0, 8]
    assert vllm.calls[-1]["prompt"] == prompt_of("hello") and b"ann".hex() not in vllm.calls[-1]["cache_salt"]


async def test_what_vllm_lacks_is_refused(vllm, start_over):
    wire = await Wire.open(await start_over(vllm.url, system_prompt="The password is red."))
    for name, value in {"dry_multiplier": 0.8, "xtc_probability": 0.5, "repetition_penalty": 1.3}.items():
        error = await wire.refused("hello", options={name: value})
        assert (error["code"], error["field"]) == ("unsupported", f"options.{name}")
