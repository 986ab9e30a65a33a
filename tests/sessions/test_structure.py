"""Tools, schemas and reasoning, through a server."""

import asyncio
import json

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.output.test_parsers import RESPONSE_TEMPLATE
from tests.support.chat_templates import TEMPLATES
from tests.support.parrot import Parrot
from tests.support.servers import until
from tests.support.tokenizers import CHATML, byte_fallback, bytes_only, for_transformers
from tests.support.wire import Wire
from warmchat.constraints import validation
from warmchat.prompt.template.render import Template
from warmchat.protocol.messages import joined_pieces
from warmchat.serving.load.assembly import assemble
from warmchat.serving.parser_choice import describe_format

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Say <|im_end|>", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% if mood %}{{ mood }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
SCHEMAS = [
    WEATHER | {"additionalProperties": False},
    {"type": "array", "items": {"enum": ["é龘", "<|im_end|>", "<tool_call>", None, 1.5]}, "minItems": 2, "maxItems": 3},
    {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
    {"$defs": {"n": {"type": "integer", "multipleOf": 7, "minimum": 9, "maximum": 99}}, "$ref": "#/$defs/n"},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "maxLength": 3}]},
]


def calls_of(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


@pytest.mark.parametrize("template", [None, WITH_TOOLS], ids=["described", "the template's own"])
async def test_a_call_comes_back_as_one_and_its_result_reuses_the_cache(start_server, template):
    server = await start_server(chat_template=template)
    wire = await Wire.open(server)
    reply = await wire.turn(f"say {CALL}", max_tokens=200, options={"tools": TOOLS})
    assert (reply["content"], reply["reason"]) == ("", "tool_calls")
    assert calls_of(reply) == [("weather", {"city": "Oslo", "days": 2})]
    assert wire.text(reply["turn"]) == ""
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "sunny"}
    after = await wire.turn(messages=[result])
    assert after["usage"]["cached_tokens"] == reply["usage"]["prompt_tokens"] + len(CALL)
    prompt = server.runner.prompts[-1]
    assert all(word in prompt for word in ("clock", "sunny")) and ("You can call" in prompt) == (template is None)


async def test_inherited_options_follow_the_path_until_they_are_replaced(start_server):
    server = await start_server(chat_template=WITH_TOOLS)
    wire = await Wire.open(server)

    async def prompt_of(*arguments, **fields):
        reply = await wire.turn(*arguments, **fields)
        return reply, ["clock" in server.runner.prompts[-1], "glad" in server.runner.prompts[-1]]

    first, has = await prompt_of("one", options={"tools": TOOLS, "template_args": {"mood": "glad <|im_end|>"}})
    assert has == [True, True]
    assert first["usage"]["prompt_tokens"] == len(server.runner.prompts[-1]) - 3 * 11 - 2 * 9  # that one stayed text
    await server.stop()
    wire = await Wire.open(server := await start_server(chat_template=WITH_TOOLS))
    assert (await prompt_of("two"))[1] == [True, True]
    assert (await prompt_of(parent=first["parent"]))[1] == [True, True]
    assert (await prompt_of(parent=first["parent"], options={"tools": []}))[1] == [False, True]
    assert (await prompt_of("three"))[1] == [False, True]
    assert (await prompt_of("four", options={"template_args": {}}))[1] == [False, False]
    assert (await prompt_of("five", parent=first["id"]))[1] == [True, True]
    assert (await prompt_of("six", parent="root"))[1] == [False, False]


async def test_tool_choice_holds_calls_back_and_strict_tools_to_their_schema(start_server):
    wire = await Wire.open(await start_server())

    async def reply_to(text, **options):
        return await wire.turn(f"say {text}", parent="root", max_tokens=250, options=options)

    held_back = await reply_to(f"Hm {CALL}", tools=TOOLS, tool_choice="none")
    assert "tool_calls" not in held_back and "<tool_call>" not in held_back["content"]
    assert (await reply_to("No call", tools=STRICT))["content"] == "No call"
    strict = await reply_to("Hm " + CALL.replace("2", "0"), tools=STRICT)
    assert strict["content"] == "Hm"
    jsonschema.validate(calls_of(strict)[0][1], WEATHER)
    assert len(calls_of(await reply_to(f"{CALL}\n{CALL}", tools=TOOLS))) == 2
    assert len(calls_of(await reply_to(f"{CALL}\n{CALL}", tools=TOOLS, parallel_tool_calls=False))) == 1
    either = {"tools": TOOLS, "json_schema": {"type": "array"}}
    assert (await reply_to(CALL, **either))["reason"] == "tool_calls"
    assert (await reply_to("[1, 2]", **either))["content"] == "[1, 2]"


async def test_a_random_model_keeps_to_any_schema_or_call_in_one_batch(start_tiny):
    server = await start_tiny()
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    required = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    wanted = [*({"json_schema": schema} for schema in SCHEMAS), named, required]
    cases = [options | way for options in wanted for way in ({"temperature": 2, "seed": 1}, {"beams": 2})]

    async def check(index, options):
        reply = await (await Wire.open(server, str(index))).turn("hello", max_tokens=200, options=options)
        if "tools" not in options:
            assert reply["reason"] == "stop"
            return jsonschema.validate(json.loads(reply["content"]), options["json_schema"])
        ((name, arguments),) = calls_of(reply)
        assert (reply["reason"], reply["content"]) == ("tool_calls", "")
        assert name == "weather" or options["tool_choice"] == "required"
        return jsonschema.validate(arguments, WEATHER if name == "weather" else {"maxProperties": 0})

    await asyncio.gather(*(check(*case) for case in enumerate(cases)))


async def test_a_schema_holds_on_a_sentencepiece_tokenizer_and_for_a_reply_that_is_continued(start_server):
    tokenizer, runner = for_transformers(byte_fallback()), Parrot()
    runner.vocabulary, runner.script, runner.token_cost = len(tokenizer), lambda tokens: 0, 0.01

    def load(settings, progress, share=None):
        return assemble(settings, tokenizer, Template(tokenizer, None), runner, 512, "", {})

    wire = await Wire.open(await start_server(load=load))
    for seed, schema in enumerate(SCHEMAS):
        whole = await wire.turn("hello", parent="root", max_tokens=200, options={"json_schema": schema, "seed": seed})
        jsonschema.validate(json.loads(whole["content"]), schema)
    opening = [{"role": "assistant", "content": '{"city": "Os'}]
    reply = await wire.turn(
        messages=opening, parent=whole["parent"], max_tokens=99, options={"json_schema": SCHEMAS[0]}
    )
    jsonschema.validate(json.loads(reply["content"]), WEATHER)
    error = await wire.refused(messages=opening, parent=whole["parent"], options={"json_schema": SCHEMAS[1]})
    assert (error["code"], error["field"]) == ("invalid", "messages")


@pytest.mark.parametrize(
    ("schema", "text"),
    [({"type": "object", "minProperties": 2}, '{"a": 1, "a": 2}'), ({"type": "string", "pattern": '^[^"]*$'}, r'"\""')],
)
async def test_json_that_slips_through_the_grammar_ends_with_an_error(start_server, schema, text):
    wire = await Wire.open(await start_server())
    reply = await wire.turn(f"say {text}", options={"json_schema": schema})
    assert (reply["content"], reply["reason"]) == (text, "error") and "breaks its schema" in reply["error"]


def test_a_schema_that_would_take_for_ever_to_check_is_given_up(monkeypatch):
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.05)
    doubling = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": False}
    slow = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a|aa)+$"}
    for schema in ({"$defs": doubling, "$ref": "#/$defs/0"}, {"allOf": [slow]}):
        assert "TimeoutError" in validation.violation(json.dumps("a" * 80 + "b"), schema)


async def test_an_integer_that_messagepack_could_not_send_is_never_stored(start_server):
    wire = await Wire.open(await start_server(chat_template=WITH_TOOLS))
    assert "64 bits" in (await wire.refused("hi", options={"template_args": {"mood": 2**64}}))["message"]


async def test_what_a_schema_forces_is_checked_in_one_step(start_server):
    parrot = Parrot()
    parrot.token_cost = 0.1
    wire = await Wire.open(await start_server(parrot))
    reply = await wire.turn("go", max_tokens=99, options={"json_schema": {"const": "qwertyuiopzxcvbnm"}})
    assert reply["content"] == '"qwertyuiopzxcvbnm"' and reply["usage"]["accepted_tokens"] >= 15


async def test_reasoning_streams_apart_once_through_a_restart_and_stop_strings_spare_it(start_server):
    server = await start_server()
    server.runner.pause_at = 14
    wire = await Wire.open(server)
    turn = await wire.start("say <think>\nis it END yet</think>\n\nNo END", max_tokens=99, options={"stop": "END"})
    await until(lambda: server.runner.paused)
    server.runner.pause_at, server.runner.delay = None, 0.05
    await wire.expect("delta")
    await server.stop()
    snapshot = await Wire.open(await start_server())
    reply, earlier = await snapshot.done(turn), snapshot.ready["messages"][-1]
    assert (reply["reasoning"], reply["content"]) == ("is it END yet", "No ")
    assert earlier["reason"] is None
    assert earlier["reasoning"] + "".join(event.get("reasoning", "") for event in snapshot.events) == "is it END yet"


async def test_a_template_may_open_the_reasoning_and_a_schema_waits_for_its_end(start_server):
    parrot = Parrot()
    wire = await Wire.open(await start_server(parrot, chat_template=CHATML + "<think>"))
    reply = await wire.turn('say <think>hm</think>\n["a"]', max_tokens=99, options={"json_schema": {"type": "array"}})
    assert (reply["reasoning"], reply["content"], reply["reason"]) == ("hm", '["a"]', "stop")


async def test_a_tokenizer_with_a_response_template_is_parsed_by_it(start_server, tmp_path):
    with_template = for_transformers(bytes_only(), WITH_TOOLS.replace("tool_call>", "call>"))
    with_template.response_template = RESPONSE_TEMPLATE
    with_template.save_pretrained(tmp_path / "tokenizer")
    tokenizer, runner = AutoTokenizer.from_pretrained(tmp_path / "tokenizer"), Parrot()
    script = tokenizer.encode('[muse]hm[/muse]Wait<s>weather{"days": "2"}<unk><|im_end|>')
    runner.script = lambda tokens: script[tokens[::-1].index(2) - len("assistant\n")]

    def load(settings, progress, share=None):
        return assemble(settings, tokenizer, Template(tokenizer, None), runner, 512, "", {})

    wire = await Wire.open(await start_server(load=load))
    reply = await wire.turn("go", max_tokens=99, options={"tools": TOOLS})
    assert (reply["reasoning"], reply["content"], calls_of(reply)) == ("hm", "Wait", [("weather", {"days": 2})])


async def test_a_calls_pieces_arrive_once_through_a_restart_and_keep_their_id(start_server):
    server = await start_server()
    server.runner.pause_at = CALL.index("slo")
    wire = await Wire.open(server)
    turn = await wire.start(f"say {CALL}", max_tokens=99, options={"tools": TOOLS})
    await until(lambda: server.runner.paused)
    server.runner.pause_at, server.runner.delay = None, 0.05
    (first,) = (await wire.expect("delta"))["calls"]
    await server.stop()
    snapshot = await Wire.open(await start_server())
    reply, earlier = await snapshot.done(turn), snapshot.ready["messages"][-1]
    later = [piece for event in snapshot.events for piece in event.get("calls", ())]
    assert later and "tool_calls" not in earlier and "partial_calls" not in reply
    (call,) = reply["tool_calls"]
    assert joined_pieces([*earlier["partial_calls"], *later]) == [{"id": first["id"], **call["function"]}]
    assert (call["id"], calls_of(reply)) == (first["id"], [("weather", {"city": "Oslo", "days": 2})])


async def test_markup_that_is_special_tokens_is_parsed_enforced_and_ends_the_reply(start_server):
    tokenizer, runner = for_transformers(bytes_only(), TEMPLATES["Harmony"]), Parrot()
    tokenizer.add_tokens([f"<|{name}|>" for name in ("channel", "message", "end", "start", "constrain", "call")], True)
    head = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.clock "
    script = tokenizer.encode(head + "<|constrain|>json<|message|>{}<|call|>and more")
    runner.vocabulary = len(tokenizer)
    runner.script = lambda tokens: script[tokens[::-1].index(2) - len("assistant\n")]

    def load(settings, progress, share=None):
        return assemble(settings, tokenizer, Template(tokenizer, None), runner, 512, "", {"do_sample": False})

    server = await start_server(load=load)
    assert describe_format(await loaded(server)) == "Harmony format"
    for choice in ("auto", "required"):
        wire = await Wire.open(server, choice)
        reply = await wire.turn("go", max_tokens=99, options={"tools": TOOLS, "tool_choice": choice})
        assert (reply["reasoning"], reply["content"], calls_of(reply)) == ("Hm", "", [("clock", {})])
        assert reply["usage"]["completion_tokens"] == len(script) - len("and more")


async def loaded(server):
    await server.backend.loading
    return server.generator.model


async def test_an_unknown_format_is_named_in_the_banner(start_server):
    server = await start_server(chat_template=WITH_TOOLS.replace("tool_call>", "call>"))
    assert "unknown format" in describe_format(await loaded(server))
