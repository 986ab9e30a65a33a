"""Each family's markup: found from a template, parsed, and enforced."""

import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.measure.templates import CALLS, problem_with, written_reply
from tests.support.chat_templates import JSON, TEMPLATES, template
from tests.support.replies import FORECAST, QUESTION, TOOLS, TemplateKit, calling, parsed, results_of, wander
from warmchat.constraints.tool_grammar import structured_reply, text_and_calls
from warmchat.output.formats.known import DEEPSEEK_R1, HARMONY, KNOWN_FORMATS, MINIMAX_M3, QWEN_CODER
from warmchat.output.parsers.reply import ReplyParser
from warmchat.protocol.options import Options
from warmchat.protocol.tools import Tool

each_format = pytest.mark.parametrize("format", KNOWN_FORMATS, ids=lambda format: format.name)
PLAIN = {"thinking": False, "may_think": False, "parallel": False}
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]


@pytest.fixture(scope="module", params=TEMPLATES)
def kit(request):
    kit = TemplateKit(TEMPLATES[request.param])
    assert kit.template.own_format.name == request.param
    return kit


def kit_of(format):
    kit = TemplateKit(TEMPLATES["Hermes"])
    kit.template.format = format
    return kit


def test_a_templates_own_reply_is_parsed_at_every_cut_and_its_history_is_kept_whole(kit):
    assert problem_with(kit) is None


def test_a_reply_that_is_cut_off_anywhere_shows_no_markup_and_makes_only_whole_calls(kit):
    calls = CALLS[: 1 if kit.template.format.calls.is_single else 2]
    reply, start, _ = written_reply(kit, calls)
    for end in range(reply.index("forecast") + len("forecast") + 2, len(reply)):
        text, _, made = parsed(kit.parser(start), [reply[:end]], is_complete=False)
        assert (text, made) == ("", calls[: len(made)])


def test_a_string_argument_streams_while_it_is_written(kit):
    reply, start, _ = written_reply(kit, CALLS[:1])
    (piece,) = kit.parser(start).push(reply[: reply.index("Paulo")]).calls
    assert (piece["name"], piece["arguments"]) == ("forecast", '{"city": "São ')


def test_strict_tools_allow_text_and_valid_calls_and_nothing_else(kit):
    format = kit.template.format
    strict, forbidden = (Options.parse({"tools": STRICT, "tool_choice": choice}) for choice in ("auto", "none"))
    call = wander(
        kit, structured_reply(format, Options(tool_choice="required").over(strict), **PLAIN), random.Random(1)
    )
    grammar = text_and_calls(format, strict)
    assert kit.allows(grammar, "No call <here> [at all]") and kit.allows(grammar, call.strip())
    assert not kit.allows(grammar, call.strip().replace("forecast", "forecost").replace("clock", "click"))
    assert kit.allows(text_and_calls(format, forbidden), "No") and not kit.allows(
        text_and_calls(format, forbidden), call
    )


@each_format
def test_whatever_the_grammar_allows_after_reasoning_is_parsed_as_valid_calls(format):
    kit, options = kit_of(format), Options.parse({"tools": TOOLS[:1], "tool_choice": "required"})
    grammar = structured_reply(format, options, thinking=True, may_think=True, parallel=True)
    for seed in range(2):
        parser = ReplyParser(format, options.tools, "only", "reasoning")
        text, _, calls = parsed(parser, wander(kit, grammar, random.Random(seed)))
        assert text == "" and calls
        for _, arguments in calls:
            jsonschema.validate(arguments, FORECAST)


@each_format
def test_a_json_answer_is_parsed_without_its_framing(format):
    kit, options = kit_of(format), Options(json_schema={"const": [1]})
    reply = wander(kit, structured_reply(format, options, **PLAIN | {"thinking": True}), random.Random(0))
    assert parsed(ReplyParser(format, start="reasoning"), reply)[0] == "[1]"


@each_format
@settings(max_examples=25)
@given(st.data())
def test_any_jumble_of_markup_is_parsed_the_same_however_it_is_chunked(format, data):
    markup = format.text.replace("$name", "forecast").replace("$key", "city").replace("$", "").split("\0")
    words = st.sampled_from([*filter(None, markup), "{", "}", '"', "\\", "a", "7", " ", "\n", ",", '{"city": "x"}'])
    pieces, is_complete = data.draw(st.lists(words, max_size=12)), data.draw(st.booleans())
    results = [
        parsed(ReplyParser(format, list(map(Tool.parse, TOOLS)), "leniently"), chunks, is_complete)
        for chunks in (["".join(pieces)], pieces, "".join(pieces))
    ]
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "string"}, "10115", "10115"),
        ({"type": "string"}, "true", "true"),
        ({"type": "integer"}, "many", "many"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "10115", "10115"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"oneOf": [{"type": "boolean"}, {"type": "string"}]}, "False", False),
        ({"type": ["number", "string"]}, "7", 7),
        ({"type": ["number", "string"]}, "7 days", "7 days"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"$ref": "#/properties/value"}, "[1]", [1]),
        ({"type": "array"}, "[{'a': None}]", [{"a": None}]),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
    ],
)
def test_an_argument_in_tags_is_typed_by_its_schema(schema, text, value):
    parameters = {"properties": {"value": schema}, "$defs": {"code": {"type": "string"}}}
    parser = ReplyParser(QWEN_CODER, [Tool.parse({"function": {"name": "f", "parameters": parameters}})], "anywhere")
    reply = f"<tool_call>\n<function=f>\n<parameter=value>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert json.dumps(parsed(parser, reply)[2]) == json.dumps([("f", {"value": value})])


def test_nested_elements_become_arrays_and_objects():
    tags = '<tool_call>\n~<invoke name="forecast">~<stops>~<item>~<at>7~</at>~<hours>7~</hours>~</item>~</stops>'
    reply = f"~{tags}~</invoke>\n~</tool_call>".replace("~", "]<]minimax[>[")
    parser = ReplyParser(MINIMAX_M3, list(map(Tool.parse, TOOLS)), "anywhere")
    assert parsed(parser, reply)[2] == [("forecast", {"stops": [{"at": "7", "hours": 7}]})]


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.clock <|constrain|>json",
        "<|channel|>analysis to=functions.clock code",
        " to=functions.clock<|channel|>commentary",
    ],
)
def test_harmony_has_a_preamble_and_several_ways_to_address_a_tool(head):
    messages = ["<|channel|>analysis<|message|>Hm", "<|channel|>commentary<|message|>Looking.", head + "<|message|>{}"]
    reply = "<|end|><|start|>assistant".join(messages)
    assert parsed(ReplyParser(HARMONY, position="anywhere"), reply) == ("Looking.", "Hm", [("clock", {})])


def test_a_continued_reply_begins_inside_its_formats_framing():
    assert (
        TemplateKit(TEMPLATES["Harmony"]).prompt([QUESTION], "It").endswith("assistant\n<|channel|>final<|message|>It")
    )


def test_calls_are_written_in_the_markup_that_a_template_asks_for_but_cannot_write():
    kit = TemplateKit("List of tools: {{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}")
    reply = calling([("forecast", {"city": "Oslo", "exact": True})])
    assert '<|tool_call_start|>[forecast(city="Oslo", exact=True)]' in kit.prompt([QUESTION, reply, *results_of(reply)])


def test_tools_are_described_in_the_markup_of_a_template_that_has_no_place_for_them():
    kit = TemplateKit(TEMPLATES["DeepSeek V3.1"].replace("tools or ()", "()"))
    assert "<the tool's name><｜tool▁sep｜><a JSON object>" in kit.prompt([QUESTION])  # noqa: RUF001


def test_an_unknown_markup_is_not_mistaken_for_a_known_one():
    assert TemplateKit(template("<call>{{ f.name }} {{ f.arguments | tojson }}</call>")).template.own_format is None


R1_CALL = DEEPSEEK_R1.calls.head.replace("$name", "{{ f.name }}") + JSON + DEEPSEEK_R1.calls.tail
R1 = {name: getattr(DEEPSEEK_R1.calls, name) for name in ("before", "between", "after")}
LISTING = "{% for t in tools or () %}{{ t.function.name + ': ' + t.function.description + '; ' }}{% endfor %}"
ODD_TEMPLATES = {
    "calls only if the content is None": (
        "DeepSeek R1",
        template(R1_CALL, **R1)
        .replace(LISTING, "")
        .replace("if m.tool_calls", "if m.content is none and m.tool_calls"),
    ),
    "calls only without text, and a generator for tojson": (
        "DeepSeek R1",
        template(R1_CALL, **R1)
        .replace(LISTING, "{{ (tools or []) | map(attribute='function') | tojson }}")
        .replace("if m.tool_calls", "if not m.content and m.tool_calls"),
    ),
    "tools as text": (
        "FireFunction",
        template("{{ f | tojson }}", before=" functools[", between=", ", after="]").replace(
            LISTING, "{{ 'Use ' + functions + ' on ' + datetime }}"
        ),
    ),
    "a prompt that begins the reply": (
        "Functionary 3.2",
        template(
            ">>>{{ f.name }}\n{{ f.arguments | tojson }}",
            content="{{ '>>>all\n' if m.role == 'assistant' and m.content }}{{ m.content }}",
            field="none",
        )
        + "{{ '>>>' if add_generation_prompt }}",
    ),
}


@pytest.mark.parametrize("habit", ODD_TEMPLATES)
def test_a_template_with_an_odd_habit_has_its_own_format_and_loses_no_call(habit):
    name, source = ODD_TEMPLATES[habit]
    kit, reply = TemplateKit(source), calling(CALLS[:1], content="One moment.")
    assert kit.template.own_format.name == name and problem_with(kit) is None
    prompt = kit.prompt([QUESTION, reply, *results_of(reply)])
    assert "The weather" in prompt and "One moment." in prompt and "Paulo" in prompt


@pytest.mark.parametrize("markup", ["{}", "<tool_call>\n{}\n</tool_call>"])
def test_a_call_with_one_brace_too_many_is_made(markup):
    reply = markup.format('{"name": "forecast", "arguments": {"city": "Oslo"}}}')
    assert parsed(TemplateKit(TEMPLATES["Hermes"]).parser(), reply) == ("", "", [("forecast", {"city": "Oslo"})])


def test_bare_calls_where_the_format_has_markup_count_only_if_the_reply_has_nothing_else():
    kit, call = TemplateKit(TEMPLATES["Hermes"]), '{"name": "clock", "arguments": {}}'
    assert parsed(kit.parser(), f"{call}\n{call}</tool_call>\n<tool_call>{call}</tool_call>") == (
        "",
        "",
        [("clock", {})] * 3,
    )
    assert parsed(kit.parser(), call[:-3], is_complete=False) == ("", "", [])
    parser, quoting = kit.parser(), f"{call} is how to call it."
    deltas = [*map(parser.push, quoting), parser.finish(is_complete=True)]
    assert "".join(delta.text for delta in deltas) == quoting
    assert not any(delta.calls for delta in deltas)  # some agents run even a call whose JSON is unfinished


def test_functionary_tells_its_text_from_calls_and_from_pythons_prompt():
    kit, text = TemplateKit(ODD_TEMPLATES["a prompt that begins the reply"][1]), "Try\n>>> all([])\nTrue"
    reply = f">>>all\n{text}>>>clock\n{{}}>>>allocate\n{{}}"
    assert kit.prompt([QUESTION]).endswith("assistant\n")
    assert parsed(kit.parser(), reply) == (text, "", [("clock", {}), ("allocate", {})])
    for choice in ("auto", "none"):
        grammar = text_and_calls(kit.template.format, Options.parse({"tools": STRICT, "tool_choice": choice}))
        assert kit.allows(grammar, ">>>all\nYes") and not kit.allows(grammar, ">>>all\nYes>>>click\n{}")
        assert kit.allows(grammar, ">>>all\nYes>>>clock\n{}") == (choice == "auto")
