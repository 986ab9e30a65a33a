import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tokenizers import bytes_only, for_transformers
from warmchat.output.parsers.tags import TagParser
from warmchat.output.parsers.transformers_parser import TransformersParser
from warmchat.protocol.tools import Tool

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [Tool.parse({"function": {"name": "look", "parameters": {"properties": PROPERTIES}}})]
CALL = '<tool_call>\n{"name": "look", "arguments": {"city": "Oslo"}}\n</tool_call>'
OSLO = ("look", {"city": "Oslo"})
ELEMENTS = "<function=look>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n7\n</parameter>\n</function>"


def parsed(parser, pieces, is_complete=True):
    said = [*map(parser.push, pieces), parser.finish(is_complete=is_complete)]
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in parser.calls]
    return "".join(piece.text for piece in said), "".join(piece.reasoning for piece in said), calls


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" plain \n", (" plain \n", "", [])),
        ("\n<think>\na < b\n</think>\n\nYes ", ("Yes ", "a < b", [])),
        ("<think>cut </thi", ("", "cut </thi", [])),
        ("<thin", ("<thin", "", [])),
        ("Write <think> here", ("Write <think> here", "", [])),
        (f"<think>{CALL}</think>No", ("No", CALL, [])),
        (f"Let me see.\n{CALL}\n{CALL}\n", ("Let me see.", "", [OSLO, OSLO])),
        (f"{CALL} Done", (" Done", "", [OSLO])),
        (CALL.removesuffix("</tool_call>"), ("", "", [OSLO])),
        (CALL.replace("Oslo", "</tool_call>"), ("", "", [("look", {"city": "</tool_call>"})])),
        (CALL.replace("Oslo", "\\ud83e"), ("", "", [("look", {"city": "\ufffd"})])),
        ("a <tool_call>{oops}</tool_call> b", ("a <tool_call>{oops}</tool_call> b", "", [])),
        (CALL.replace('"Oslo"', "NaN"), (CALL.replace('"Oslo"', "NaN"), "", [])),
        (f"<tool_call>{{oops}}</tool_call> {CALL}", ("<tool_call>{oops}</tool_call>", "", [OSLO])),
        (f"Use <tool_call> so: {CALL}", ("Use <tool_call> so:", "", [OSLO])),
        ("1 <tool", ("1 <tool", "", [])),
        ('{"name": "look", "parameters": {"city": "Oslo"}}', ("", "", [OSLO])),
        (' [{"name": "look", "arguments": "{\\"city\\": \\"Oslo\\"}"}]', ("", "", [OSLO])),
        ('{"name": "Ada"}', ('{"name": "Ada"}', "", [])),
        (f"<tool_call>\n{ELEMENTS}\n</tool_call>", ("", "", [("look", {"city": "7", "days": 7})])),
    ],
)
def test_a_reply_is_parsed_the_same_however_it_is_chunked(reply, expected):
    for size in (1, 2, 3, 7, len(reply)):
        pieces = [reply[start : start + size] for start in range(0, len(reply), size)]
        assert parsed(TagParser(TOOLS, "bare"), pieces) == expected


def test_a_call_that_is_cut_off_is_dropped_and_never_shown():
    for end in range(2, len(CALL)):
        assert parsed(TagParser(TOOLS, "bare"), ["Wait. ", CALL[:end]], is_complete=False) == ("Wait.", "", [])
    assert parsed(TagParser(TOOLS, "bare"), [CALL, "\n<"], is_complete=False) == ("", "", [OSLO])
    assert parsed(TagParser(TOOLS, "bare"), ['{"name": "look", "par'], is_complete=False) == ("", "", [])
    assert parsed(TagParser(TOOLS, "only"), "<", is_complete=False) == ("", "", [])
    assert parsed(TagParser(TOOLS, "bare"), "1 <", is_complete=False) == ("1 <", "", [])


@pytest.mark.parametrize(
    "text", ["A <tool_call>{oops}</tool_call> and", "A <tool_call> is", '{"name": "Bob", "a": "look']
)
def test_what_is_plainly_no_call_is_released_at_once(text):
    parser = TagParser(TOOLS, "bare")
    assert "".join(parser.push(character).text for character in text) == text


def test_without_tools_or_inside_json_a_call_is_text():
    assert parsed(TagParser(), CALL) == (CALL, "", [])
    assert parsed(TagParser(TOOLS, "first"), f'["{CALL}"]') == (f'["{CALL}"]', "", [])
    assert parsed(TagParser(TOOLS, "first"), CALL + CALL) == ("", "", [OSLO, OSLO])


RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "[muse]", "close": "[/muse]"},
        "tool_calls": {
            "open_pattern": r"<s>(?P<name>\w+)",
            "close": "<unk>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}


@pytest.fixture(scope="module")
def tokenizer():
    return for_transformers(bytes_only())


def transformers_parser(tokenizer, prefix):
    return TransformersParser(
        tokenizer.get_response_parser(RESPONSE_TEMPLATE, prefix=prefix), ["<s>", "<unk>"], may_call=True
    )


@settings(max_examples=50)
@given(st.text("ab [\n", max_size=6), st.text("ab [\n", max_size=6), st.integers(0, 2), st.booleans())
def test_a_response_template_streams_as_transformers_parses_it_whole(tokenizer, thought, text, calls, opened):
    prefix = "<|im_start|>assistant\n" + "[muse]" * opened
    pieces = [*"[muse]" * (not opened), *thought, *"[/muse]", *text, *["<s>", *'look{"city": "Oslo"}', "<unk>"] * calls]
    whole = tokenizer.parse_response("".join(pieces), RESPONSE_TEMPLATE, prefix=prefix)
    expected = [(call["function"]["name"], call["function"]["arguments"]) for call in whole.get("tool_calls", ())]
    assert parsed(transformers_parser(tokenizer, prefix), pieces) == (
        whole.get("content", ""),
        whole.get("thinking", ""),
        expected,
    )


def test_a_malformed_call_under_a_response_template_is_kept_as_text(tokenizer):
    assert parsed(transformers_parser(tokenizer, ""), ["<s>", "look", "{oops", "<unk>", " more"]) == (
        "{oops more",
        "",
        [],
    )
