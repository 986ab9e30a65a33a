"""What chat front ends send, in each dialect that has a way to say it."""

import json

import pytest

from tests.support.chat_templates import TEMPLATES
from tests.support.parrot import Parrot
from tests.support.sdk import FUNCTION, sdk
from tests.support.servers import until
from tests.support.thinker import ANSWER, Thinker
from tests.support.wire import Wire
from warmchat.serving.generator import Generator
from warmchat.sessions import follow_ups

CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
PIXEL = "R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
URL = f"data:image/gif;base64,{PIXEL}"


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


async def post(server, route, *messages, **fields):
    body = {"input" if route == RESPONSES else "messages": list(messages), "stream": False, "max_tokens": 300}
    return await server.http.post(route, json=body | fields)


async def ask(server, route, *messages, **fields):
    response = await post(server, route, *messages, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def text_of(route, answer):
    return {
        CHAT: lambda: answer["choices"][0]["message"]["content"],
        RESPONSES: lambda: answer["output"][-1]["content"][0]["text"],
        MESSAGES: lambda: answer["content"][-1]["text"],
        OLLAMA: lambda: answer["message"]["content"],
    }[route]()


@pytest.fixture
def started(monkeypatch):
    """The options of each reply that is started."""
    options, start = [], Generator.start
    monkeypatch.setattr(
        Generator, "start", lambda self, job, *a, **k: options.append(job.options) or start(self, job, *a, **k)
    )
    return options


each_route = pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES, OLLAMA])


@each_route
async def test_every_name_for_a_budget_is_one(start_server, route):
    server = await start_server(Thinker(thought="a"))
    names = ("reasoning_tokens", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget_tokens")
    nested = [{"thinking": {"type": "enabled", "budget_tokens": 20}}, {"reasoning": {"max_tokens": 20}}]
    for fields in (*({name: 20, "think": True} for name in names), *nested):
        answer = await ask(server, route, user("think"), **fields)
        assert text_of(route, answer) == ANSWER and f'"{"a" * 13}"' in json.dumps(answer), fields
    assert text_of(route, await ask(server, route, user("think"), thinking_budget_tokens=-1)) == ANSWER


@each_route
async def test_a_seed_of_minus_one_is_random_even_with_a_default_seed(start_server, started, route):
    server = await start_server(default_options={"seed": 1})
    for seed in (-1, -1, 7):
        await ask(server, route, user("say a"), seed=seed)
    first, second, third = (options.seed for options in started)
    assert len({first, second, -1, 1}) == 4 and third == 7


@pytest.mark.parametrize("route", [CHAT, MESSAGES, OLLAMA])
@pytest.mark.parametrize("fields", [{"continue_final_message": True}, {"add_generation_prompt": False}], ids=str)
async def test_a_last_message_is_continued_when_asked(start_server, route, fields):
    server = await start_server()
    assert text_of(route, await ask(server, route, user("say Once upon"), assistant("Once"), **fields)) == " upon"
    refused = await post(server, route, user("say Once upon"), **fields)
    assert refused.status_code == 400 and f"{next(iter(fields))}: there is no reply to continue" in refused.text


STOPS = ["", *(f"\nName {number}:" for number in range(40))]
ROLE_PLAY = {
    "temperature": 0.7,
    "top_p": 0.5,
    "top_k": 40,
    "min_p": 0,
    "seed": -1,
    "sampler_seed": -1,
    "max_new_tokens": 9,
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z", "guidance_scale", "rep_pen_slope", "smoothing_curve"), 1),
    **dict.fromkeys(
        ("top_a", "skew", "smoothing_factor", "mirostat", "mirostat_mode", "min_tokens", "rep_pen_range"), 0
    ),
    **dict.fromkeys(("repetition_penalty", "rep_pen", "repeat_penalty"), 1.2),
    **dict.fromkeys(("grammar", "grammar_string", "negative_prompt", "custom_token_bans"), ""),
    "stop": STOPS,
    "stopping_strings": STOPS,
    "repeat_last_n": 0,
    "repetition_penalty_range": 0,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "logit_bias": [],
    "dry_multiplier": 0.8,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_sequence_breakers": '["\\n", ":"]',
    "xtc_probability": 0.5,
    "xtc_threshold": 0.1,
    "banned_strings": [],
    "truncation_length": 8192,
    "num_ctx": 8192,
    "ban_eos_token": False,
    "ignore_eos": False,
    "add_bos_token": True,
    "skip_special_tokens": True,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
}


async def test_a_role_play_front_ends_defaults_are_all_understood(start_server, started, caplog):
    server = await start_server()
    await ask(server, CHAT, user("talk"), **ROLE_PLAY)
    await ask(server, OLLAMA, user("talk"), options=ROLE_PLAY, max_tokens=None)
    (await server.http.post("/v1/completions", json=ROLE_PLAY | {"prompt": "Once"})).raise_for_status()
    assert len(started) == 3 and "unknown field" not in caplog.text
    for options in started:
        assert (len(options.stop), options.dry_sequence_breakers, options.xtc_probability) == (40, ["\n", ":"], 0.5)
        assert (options.temperature_last, options.penalty_last_n, options.max_tokens) == (True, -1, 9)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": ""}, {"stop": []}),
        (
            {"logit_bias": [[5, 2], [6, False], ["cat", -1]]},
            {"logit_bias": {"5": 2, "6": -100}, "word_bias": {"cat": -1}},
        ),
        ({"repeat_last_n": 64}, {"penalty_last_n": 64}),
        ({"do_sample": False, "temperature": 2}, {"temperature": 0}),
        ({"seed": 5, "sampler_seed": -1}, {"seed": 5}),
        ({"min_p": 0.1, "sampler_order": [6, 0, 1, 3, 4, 2, 5]}, {"temperature_last": True}),
        ({"top_p": 0.5, "sampler_priority": ["temperature", "top_p", "top_k"]}, {"temperature_last": None}),
    ],
    ids=str,
)
async def test_other_servers_values_are_translated(start_server, started, fields, expected):
    await ask(await start_server(), CHAT, user("say a"), **fields)
    assert {name: getattr(started[0], name) for name in expected} == expected


@each_route
async def test_ignore_eos_runs_a_reply_to_its_limit(start_server, started, route):
    server = await start_server()
    assert text_of(route, await ask(server, route, user("say a"), ignore_eos=False)) == "a"
    answer = await ask(server, route, user("say a"), ignore_eos=True, logit_bias={"70": 1}, max_tokens=9)
    assert len(text_of(route, answer)) == 9 and started[1].logit_bias["70"] == 1


@each_route
async def test_a_field_that_would_change_the_answer_and_does_not_work_is_refused(start_server, route):
    server = await start_server()
    for fields in (
        {"mirostat_mode": 2},
        {"tfs_z": 0.9},
        {"top_n_sigma": 1},
        {"dynamic_temperature": True},
        {"banned_strings": ["a"]},
        {"samplers": ["top_p", "top_k"], "top_k": 3, "top_p": 0.5},
        {"samplers": ["top_k"], "min_p": 0.5},
    ):
        for sent in (fields, {"options": fields}):
            response = await post(server, route, user("say a"), **sent)
            assert response.status_code == 400 and f"{next(iter(fields))}: " in response.text, sent


@pytest.mark.parametrize(("route", "kind"), [(CHAT, "text"), (RESPONSES, "input_text")])
async def test_text_parts_are_lines(start_server, route, kind):
    server = await start_server()
    await ask(server, route, user([{"type": kind, "text": text} for text in ("one", "two")]), max_tokens=1)
    assert "user\none\ntwo<|im_end|>" in server.runner.prompts[0]


WITH_IMAGE = {
    CHAT: user([{"type": "image_url", "image_url": {"url": URL}}]),
    RESPONSES: user([{"type": "input_image", "image_url": URL}]),
    MESSAGES: user([{"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": PIXEL}}]),
    OLLAMA: user("", images=[PIXEL]),
}


@each_route
async def test_a_text_model_sees_a_mark_for_an_earlier_image_and_refuses_the_newest(start_server, route):
    server, image = await start_server(), WITH_IMAGE[route]
    for between in ([assistant("A dot.")], []):
        assert text_of(route, await ask(server, route, image, *between, user("say a"))) == "a"
        assert "user\n[image]<|im_end|>" in server.runner.prompts[-1]
    refused = await post(server, route, image, assistant("A dot."), image)
    assert refused.status_code == 400 and "[2]." in refused.text and "takes no images" in refused.text


async def test_so_it_does_in_a_history_that_a_native_client_keeps(start_server):
    wire = await Wire.open(await start_server())
    assert (await wire.turn(messages=[WITH_IMAGE[CHAT], assistant("A dot."), user("say a")]))["content"] == "a"


@each_route
async def test_the_next_request_finds_the_last_reply_read_ahead_without_its_reasoning(start_server, route):
    server, question = await start_server(no_read_ahead=False), user("say <think>Hm</think>Yes, it is.")
    await ask(server, route, question, think=True)
    computed = len(server.runner.batches)
    await until(lambda: len(server.runner.batches) > computed and not server.generator.engine.load.foreground)
    server.runner.batches.clear()
    await ask(server, route, question, assistant("Yes, it is."), user("Why?"), max_tokens=1, think=True)
    assert server.runner.batches[0][0][1] == len("Why?") + server.generator.model.prompts.closing_tokens


async def test_a_response_that_is_deleted_at_once_is_not_read_ahead_afterwards(start_server, monkeypatch):
    monkeypatch.setattr(follow_ups, "AFTER_REPLY_SECONDS", 600)
    server = await start_server(no_read_ahead=False)
    answer, waiting = await ask(server, RESPONSES, user("say a")), server.backend.services.follow_ups._waiting
    assert waiting
    (await server.http.delete(f"{RESPONSES}/{answer['id']}")).raise_for_status()
    assert not waiting


async def test_the_order_of_tools_does_not_change_the_prompt(start_server):
    server = await start_server(chat_template=TEMPLATES["Hermes"])
    tools = [{"type": "function", "function": FUNCTION | {"name": name}} for name in ("weather", "clock", "mail")]
    await ask(server, CHAT, user("say a"), tools=tools)
    usage = (await ask(server, CHAT, user("say a"), tools=tools[::-1]))["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


WRITTEN = '{"unit": "C", "city": "Oslo", "days": 2.0}'
RESENT = {"city": "Oslo", "days": 2, "unit": "C"}
CALLING = user(f'say <tool_call>\n{{"name": "weather", "arguments": {WRITTEN}}}\n</tool_call>')
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    OLLAMA: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}],
}


def call_and_result(route, arguments, call_id="own"):
    text = json.dumps(arguments, separators=(",", ":"))
    return {
        CHAT: [
            assistant(
                None,
                tool_calls=[{"id": call_id, "type": "function", "function": {"name": "weather", "arguments": text}}],
            ),
            {"role": "tool", "tool_call_id": call_id, "content": "snow"},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": text},
            {"type": "function_call_output", "call_id": call_id, "output": "snow"},
        ],
        MESSAGES: [
            assistant([{"type": "tool_use", "id": call_id, "name": "weather", "input": arguments}]),
            user([{"type": "tool_result", "tool_use_id": call_id, "content": "snow"}]),
        ],
        OLLAMA: [
            assistant("", tool_calls=[{"function": {"name": "weather", "arguments": arguments}}]),
            {"role": "tool", "tool_name": "weather", "content": "snow"},
        ],
    }[route]


@each_route
async def test_our_call_is_prompted_as_it_was_written_and_any_other_as_it_was_sent(start_server, route):
    server = await start_server(chat_template=TEMPLATES["Hermes"])

    async def replayed(arguments):
        await ask(server, route, CALLING, *call_and_result(route, arguments), tools=TOOLS[route], max_tokens=1)
        return server.runner.prompts[-1].partition("assistant\n")[2]

    assert json.dumps(RESENT) in await replayed(RESENT)
    await ask(server, route, CALLING, tools=TOOLS[route])
    assert WRITTEN in await replayed(RESENT)
    for other in (RESENT | {"days": 3}, RESENT | {"days": "2"}):
        assert json.dumps(other) in await replayed(other)


async def test_how_a_call_was_written_is_not_shared_between_identities(start_server):
    server = await start_server(chat_template=TEMPLATES["Hermes"], api_key=["ann=" + "a" * 32, "bob=" + "b" * 32])
    server.http.headers["Authorization"] = "Bearer " + "a" * 32
    await ask(server, CHAT, CALLING, tools=TOOLS[CHAT])
    server.http.headers["Authorization"] = "Bearer " + "b" * 32
    await ask(server, CHAT, CALLING, *call_and_result(CHAT, RESENT), tools=TOOLS[CHAT], max_tokens=1)
    assert json.dumps(RESENT) in server.runner.prompts[-1]


async def test_a_native_history_with_a_rewritten_call_reuses_the_stored_reply(start_server):
    wire = await Wire.open(await start_server(chat_template=TEMPLATES["Hermes"]))
    reply = await wire.turn(messages=[CALLING], max_tokens=300, options={"tools": TOOLS[CHAT]})
    await wire.turn(messages=[CALLING, *call_and_result(CHAT, RESENT, reply["tool_calls"][0]["id"])], parent="root")
    started = [event for event in wire.events if event["type"] == "turn.started"][-1]
    assert started["messages"][0]["parent"] == reply["id"]


PATCH = {"name": "patch", "description": "Edits a file"}
PATCHING = user('say <tool_call>\n{"name": "patch", "arguments": {"input": "a \\"b\\"\\nc"}}\n</tool_call>')


async def test_chat_completions_have_custom_tools(start_server):
    server = await start_server(delay=0.002, chat_template=TEMPLATES["Hermes"])
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: /.+/"}}
    asked = {"tools": [{"type": "custom", "custom": PATCH | {"format": grammar}}]}
    choice = {"type": "custom", "custom": {"name": "patch"}}
    whole = await sdk(server).chat.completions.create(model="any", messages=[PATCHING], tool_choice=choice, **asked)
    (call,) = whole.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", 'a "b"\nc')
    assert "start: /.+/" in server.runner.prompts[0]

    lines = (await post(server, CHAT, PATCHING, stream=True, **asked)).text.split("\n\n")[:-2]
    deltas = [json.loads(line.removeprefix("data: "))["choices"][0]["delta"] for line in lines]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    assert pieces[0]["type"] == "custom" and "".join(each["custom"]["input"] for each in pieces) == call.custom.input

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    usage = (await ask(server, CHAT, PATCHING, whole.choices[0].message.to_dict(), result, max_tokens=1, **asked))[
        "usage"
    ]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= whole.usage.total_tokens - 1


async def test_additional_tools_hold_for_the_rest_of_a_stored_chain(start_server):
    server = await start_server(chat_template=TEMPLATES["Hermes"])
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", **PATCH}]}
    answer = await ask(server, RESPONSES, added, user("say a"), tools=TOOLS[RESPONSES])
    assert "patch: Edits a file; weather: " in server.runner.prompts[0]
    for _ in range(2):
        answer = await ask(server, RESPONSES, PATCHING, previous_response_id=answer["id"])
        assert (answer["output"][0]["type"], answer["output"][0]["input"]) == ("custom_tool_call", 'a "b"\nc')
        assert server.runner.prompts[-1].startswith("patch: Edits a file; <|im_start|>")


@pytest.mark.parametrize(
    ("condition", "by_context"),
    [
        ("m.reasoning_content", {"auto": True, "current_turn": False, "all_turns": True}),
        ("m.reasoning_content and preserve_thinking", {"auto": False, "current_turn": False, "all_turns": True}),
    ],
)
async def test_the_reasoning_context_decides_on_earlier_turns_reasoning(start_server, condition, by_context):
    server = await start_server(chat_template=TEMPLATES["Hermes"].replace("if m.reasoning_content", f"if {condition}"))
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "OLD"}]}
    for context, is_kept in by_context.items():
        await ask(server, RESPONSES, user("a"), thought, assistant("b"), user("say c"), reasoning={"context": context})
        assert ("OLD" in server.runner.prompts[-1]) == is_kept, context


async def test_messages_tells_a_full_context_from_its_token_limit(start_server):
    server = await start_server(Parrot(), context=100)
    reasons = [(await ask(server, MESSAGES, user("talk"), max_tokens=most))["stop_reason"] for most in (5, 500)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]
