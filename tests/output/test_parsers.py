import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.replies import parsed
from tests.support.tokenizers import bytes_only, for_transformers
from warmchat.output.formats.known import HERMES
from warmchat.output.parsers.reply import ReplyParser
from warmchat.output.parsers.transformers_parser import TransformersParser
from warmchat.protocol.tools import Tool

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [Tool.parse({"function": {"name": "look", "parameters": {"properties": PROPERTIES}}})]
CALL = '<tool_call>\n{"name": "look", "arguments": {"city": "Oslo"}}\n</tool_call>'
OSLO = ("look", {"city": "Oslo"})
ELEMENTS = "<function=look>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n7\n</parameter>\n</function>"


def hermes(position="leniently", start="undecided"):
    return ReplyParser(HERMES, TOOLS, position, start)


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
        ('{"name": "look", "parameters": {}} is a call', ('{"name": "look", "parameters": {}} is a call', "", [])),
        ('<tool_call>{"arguments": {"city": "Oslo"}, "name": "look"}</tool_call>', ("", "", [OSLO])),
        ('<tool_call>[{"name": "look"}, {"name": "look"}]</tool_call>', ("", "", [("look", {})] * 2)),
        (CALL.replace("Oslo", "\\ud83e\\udda9\\n\\d"), ("", "", [("look", {"city": "🦩\n\\d"})])),
        (CALL.replace('"Oslo"', "[" * 40), (CALL.replace('"Oslo"', "[" * 40), "", [])),
        (f"<think>I will look.\n{CALL}\n", ("", "I will look.", [OSLO])),
        (f"<think>{CALL} would do", ("", f"{CALL} would do", [])),
        (f"<think>Like {CALL[:50]}</think>No", ("No", f"Like {CALL[:50]}", [])),
        ('{"name": "Ada"}', ('{"name": "Ada"}', "", [])),
        (f"<tool_call>\n{ELEMENTS}\n</tool_call>", ("", "", [("look", {"city": "7", "days": 7})])),
    ],
)
def test_a_reply_is_parsed_the_same_however_it_is_chunked(reply, expected):
    for size in (1, 2, 3, 7, len(reply)):
        pieces = [reply[start : start + size] for start in range(0, len(reply), size)]
        assert parsed(hermes(), pieces) == expected


def test_a_call_that_is_cut_off_is_dropped_and_never_shown():
    for end in range(2, len(CALL)):
        assert parsed(hermes(), ["Wait. ", CALL[:end]], is_complete=False) == ("Wait.", "", [])
    assert parsed(hermes(), [CALL, "\n<"], is_complete=False) == ("", "", [OSLO])
    assert parsed(hermes(), ['{"name": "look", "par'], is_complete=False) == ("", "", [])
    assert parsed(hermes("only"), "<", is_complete=False) == ("", "", [])
    assert parsed(hermes(), "1 <", is_complete=False) == ("1 <", "", [])


@pytest.mark.parametrize(
    "text", ["A <tool_call>{oops}</tool_call> and", "A <tool_call> is", '{"name": "Bob", "a": "look']
)
def test_what_is_plainly_no_call_is_released_at_once(text):
    parser = hermes()
    assert "".join(parser.push(character).text for character in text) == text


def test_without_tools_or_inside_json_a_call_is_text():
    assert parsed(hermes("nowhere"), CALL) == (CALL, "", [])
    assert parsed(hermes("first"), f'["{CALL}"]') == (f'["{CALL}"]', "", [])
    assert parsed(hermes("first"), CALL + CALL) == ("", "", [OSLO, OSLO])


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
        tokenizer.get_response_parser(RESPONSE_TEMPLATE, prefix=prefix),
        RESPONSE_TEMPLATE,
        ["<s>", "<unk>"],
        may_call=True,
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
