"""A frame that is refused names its fault, changes nothing, and leaves the socket open."""

import json
import random

import msgpack
import pytest

from tests.support.wire import Wire

SEND = {"type": "send", "turn": "t", "content": "hi"}
TOOL, OTHER = ({"type": "function", "function": {"name": name}} for name in ("find", "fnid"))
LENIENT = {"not": {"type": "null"}, "x-guidance": {"lenient": True}}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


FAULTS = [
    ({"type": "sned"}, "bad_frame", "type", "did you mean 'send'"),
    ({"turn": "t"}, "bad_frame", "type", "expected one of"),
    ({"type": "hello"}, "bad_frame", "type", "first frame"),
    ({"type": "prepare", "reply": True}, "invalid", "reply", "unknown field"),
    ({"type": "cancel"}, "invalid", "turn", "required"),
    (SEND | {"turn": "a b"}, "invalid", "turn", "1 to 128"),
    (SEND | {"turn": "t\n"}, "invalid", "turn", "1 to 128"),
    (SEND | {"contnet": "hi"}, "invalid", "contnet", "did you mean 'content'"),
    (SEND | {"content": 5}, "invalid", "content", "got int"),
    (SEND | {"content": [{"type": "text"}]}, "invalid", "content.0", "expected"),
    (SEND | {"content": [{"type": "image_url"}]}, "invalid", "content.0", "a data URL"),
    (SEND | {"content": [{"type": "input_audio"}]}, "unsupported", "content.0", "text, image and file parts"),
    (SEND | {"content": [{"type": "file"}]}, "invalid", "content.0", "file_data"),
    (SEND | {"content": [{"type": "file", "file": {"file_id": "a"}}]}, "unsupported", "content.0.file", "no files"),
    (SEND | {"content": [image("data:,")]}, "unsupported", "content.0", "takes no images"),
    (SEND | {"content": [image("https://a.example/b.png")]}, "unsupported", "content.0.image_url.url", "no URLs"),
    (SEND | {"messages": []}, "invalid", "messages", "not both"),
    (SEND | {"content": None, "messages": [{"role": "robot", "content": ""}]}, "invalid", "messages.0.role", "'user'"),
    (SEND | {"content": None, "messages": [{"role": "user"}]}, "invalid", "messages.0.content", "required"),
    (SEND | {"content": None, "parent": "root"}, "invalid", "content", "nothing to reply to"),
    (SEND | {"content": None, "reply": False}, "invalid", "messages", "a message to add"),
    (SEND | {"parent": "missing"}, "unknown_parent", "parent", "no message"),
    (SEND | {"interrupt": 1}, "invalid", "interrupt", "boolean"),
    (SEND | {"options": []}, "invalid", "options", "an object"),
    (SEND | {"options": {"temprature": 1}}, "invalid", "options.temprature", "did you mean 'temperature'"),
    (SEND | {"options": {"temperature": -1}}, "invalid", "options.temperature", "greater"),
    (SEND | {"options": {"temperature": float("nan")}}, "invalid", "options.temperature", "finite"),
    (SEND | {"options": {"max_tokens": True}}, "invalid", "options.max_tokens", "integer"),
    (SEND | {"options": {"max_tokens": 0}}, "invalid", "options.max_tokens", "greater"),
    (SEND | {"options": {"top_p": 0}}, "invalid", "options.top_p", "greater"),
    (SEND | {"options": {"seed": 2**63}}, "invalid", "options.seed", "less"),
    (SEND | {"options": {"logprobs": 21}}, "invalid", "options.logprobs", "20"),
    (SEND | {"options": {"stop": ["ok", ""]}}, "invalid", "options.stop.1", "at least 1"),
    (SEND | {"options": {"beams": 2, "temperature": 1}}, "unsupported", "options.temperature", "does not sample"),
    (SEND | {"options": {"beams": 2, "logits": True}}, "unsupported", "options.logits", "with beams"),
    (SEND | {"options": {"length_penalty": 2}}, "unsupported", "options.length_penalty", "needs beams"),
    (SEND | {"options": {"min_tokens": 3, "max_tokens": 2}}, "invalid", "options.min_tokens", "more than"),
    (SEND | {"options": {"stop_token_ids": [260]}}, "invalid", "options.stop_token_ids", "no token 260"),
    (SEND | {"options": {"logit_bias": {"260": 1}}}, "invalid", "options.logit_bias", "no token 260"),
    (SEND | {"options": {"logit_bias": {"cat": 1}}}, "invalid", "options.logit_bias.cat", "word_bias"),
    (SEND | {"options": {"bad_words": [" "]}}, "invalid", "options.bad_words.0", "more than spaces"),
    (SEND | {"options": {"soft_prompt": "x"}}, "invalid", "options.soft_prompt", "--soft-prompt"),
    (SEND | {"options": {"template_args": {"x": 1}}}, "unsupported", "options.template_args.x", "no such"),
    (SEND | {"options": {"template_args": {"messages": []}}}, "unsupported", "options.template_args.messages", "no"),
    (SEND | {"options": {"tool_choice": "required"}}, "invalid", "options.tool_choice", "no tools"),
    (SEND | {"options": {"tool_choice": "f"}}, "invalid", "options.tool_choice", "expected auto"),
    (SEND | {"options": {"tools": [TOOL, TOOL]}}, "invalid", "options.tools.1.function.name", "two tools"),
    (SEND | {"options": {"tools": [TOOL], "tool_choice": OTHER}}, "invalid", "options.tool_choice", "'find'"),
    (SEND | {"options": {"json_schema": {}, "stop": "}"}}, "unsupported", "options.stop", "with json_schema"),
    (SEND | {"options": {"json_schema": {"uniqueItems": True}}}, "unsupported", "options.json_schema", "uniqueItems"),
    (SEND | {"options": {"json_schema": {"$ref": "a.json"}}}, "unsupported", "options.json_schema", "enforced"),
    (SEND | {"options": {"json_schema": {"enum": [2**60]}}}, "unsupported", "options.json_schema", "2^53"),
    (SEND | {"options": {"json_schema": LENIENT}}, "unsupported", "options.json_schema", "enforced"),
    (SEND | {"content": "x" * 5000}, "context_overflow", None, "5019 tokens, and the context of 4096"),
]
ODD = [None, True, 0, -1, 2**64 - 1, 1e308, float("inf"), "", "root", "\x00", "\ud83e", "x" * 300, [], {}, [[]], [None]]
ODD += [{"": {}}, {"type": []}, [{"role": {}}], [{"type": ["text"], "text": 1}], {"\ud83e": 1}]
BINARY_ODD = [b"bytes", msgpack.ExtType(5, b"x"), msgpack.Timestamp(1), {1: 2}, {b"key": 1}]


def encode(frame, binary):
    return msgpack.packb(frame, unicode_errors="surrogatepass") if binary else json.dumps(frame)


@pytest.mark.parametrize("binary", [False, True], ids=["json", "msgpack"])
async def test_each_fault_is_named(server, binary):
    wire = await Wire.open(server, binary=binary)
    await wire.turn("say one")
    before = await server.stored("s")
    for frame, code, field, words in FAULTS:
        await wire.socket.send(encode(frame, binary))
        error = await wire.receive()
        assert (error["code"], error.get("field")) == (code, field), frame
        assert words in error["message"]
        assert error.get("turn") == ("t" if frame.get("turn") == "t" else None)
    for data in ("[]", "{", "", "[" * 100_000, "1" * 5000, b"\xc1", b"\x91" * 5000, b"\xdd\xff\xff\xff\xff"):
        await wire.socket.send(data)
        assert (await wire.receive())["code"] == "bad_frame"
    assert await server.stored("s") == before
    assert (await wire.turn("say two", turn="t"))["content"] == "two"


def mutated(value, rng, odd):
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice(list(value))
        if rng.random() < 0.15:
            return {(name + "\ud83e" if name == key else name): item for name, item in value.items()}
        return value | {key: mutated(value[key], rng, odd)}
    if isinstance(value, list) and value and rng.random() < 0.8:
        return [mutated(value[0], rng, odd), *value[1:]]
    return rng.choice(odd)


@pytest.mark.parametrize("binary", [False, True], ids=["json", "msgpack"])
async def test_fuzzed_frames_never_crash_and_only_accepted_ones_change_the_session(start_server, binary):
    server, rng = await start_server(max_frame_rate=100_000), random.Random(binary)
    wire, accepted = await Wire.open(server, binary=binary), 0
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "assistant", "content": [{"type": "text", "text": "hi"}], "tool_calls": [call]}]
    messages.append({"role": "tool", "content": "result", "tool_call_id": "1"})
    options = {"max_tokens": 2, "stop": ["a"], "temperature": 1, "top_k": 2, "top_p": 0.5, "seed": 1, "logprobs": 1}
    for number in range(1500):
        frame = {"type": "send", "turn": f"t{number}", "parent": "root", "messages": messages, "options": options}
        data = encode(mutated(frame, rng, ODD + BINARY_ODD * binary), binary)
        if number % 3 == 0:
            at, junk = rng.randrange(len(data)), bytes([rng.randrange(256 if binary else 128)])
            data = data[:at] + (junk if binary else junk.decode()) + data[at + rng.choice([0, 1, 1, 999]) :]
        await wire.socket.send(data)
        while (answer := await wire.receive())["type"] not in ("error", "turn.done"):
            if answer["type"] == "turn.started":
                await wire.send("cancel", turn=answer["turn"])
        assert answer.get("code") != "internal", data
        accepted += answer["type"] == "turn.done"
    stored = await server.stored("s")
    assert 0 < accepted == len(stored.turns) < 500
    assert stored.events[-1].seq == len(wire.events)
