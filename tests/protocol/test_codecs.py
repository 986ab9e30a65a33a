"""A client's large JSON frame, which has a parser of its own."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmchat.protocol.codecs import JSON, MAX_UNINTERRUPTED
from warmchat.protocol.errors import Refusal

MAX_VALUES, PADDING = 200_000, " " * MAX_UNINTERRUPTED
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
DOCUMENTS = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=20)


@settings(max_examples=50, deadline=None)
@given(DOCUMENTS, st.booleans())
def test_it_is_read_as_json_loads_reads_it(document, is_escaped):
    text = json.dumps({"a": document}, ensure_ascii=is_escaped)
    assert repr(JSON.decode(text + PADDING, MAX_VALUES)) == repr(json.loads(text))


@pytest.mark.parametrize(
    "value", ["1\u0662", "1.\u0662", "01", "[1,]", '"\n"', '"\\x"', "1}{", "", "9" * 5000, "[" * 5000], ids=range(10)
)
def test_what_is_not_json_is_a_bad_frame(value):
    with pytest.raises(Refusal) as refusal:
        JSON.decode(f'{{"a": {value}}}{PADDING}', MAX_VALUES)
    assert refusal.value.code == "bad_frame"


def test_other_threads_can_run_between_its_values():
    """The GIL can change hands at each call of a Python function."""
    text, events = json.dumps({str(number): "x" for number in range(30_000)}), []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        JSON.decode(text, MAX_VALUES)
    finally:
        sys.setprofile(None)
    assert events.count("call") >= 30_000
