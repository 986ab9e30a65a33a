"""Long text that a schema forces."""

import json

import numpy as np
import pytest

from tests.support.tokenizers import byte_fallback, byte_level
from warmchat.constraints.grammar import GrammarCompiler
from warmchat.constraints.lark import json_expression
from warmchat.constraints.schemas import obstacle
from warmchat.output.vocabulary import Vocabulary

END = 3
TEXT = "the quick é fox, " * 400


@pytest.fixture(params=[byte_level, byte_fallback])
def vocabulary(request):
    return Vocabulary(request.param())


def compiled(vocabulary, schema, opening=""):
    compiler = GrammarCompiler(vocabulary, len(vocabulary.spellings), [END])
    return compiler.compile(f'start: " "? {json_expression(schema)}', opening)


def follow(grammar, reply):
    """Take the last allowed token until the reply may end."""
    while not (allowed := np.unpackbits(grammar.allowed(reply), bitorder="little"))[END]:
        reply = [*reply, int(np.flatnonzero(allowed)[-1])]
    return reply


def test_long_fixed_text_is_tokenised_a_little_at_a_time_and_as_a_whole_text_is(vocabulary, monkeypatch):
    grammar, expected = compiled(vocabulary, {"const": TEXT}), vocabulary.encode(f'"{TEXT}"')
    lengths, encode = [], vocabulary.encode
    monkeypatch.setattr(vocabulary, "encode", lambda text: lengths.append(len(text)) or encode(text))
    assert follow(grammar, expected[:1]) == expected
    assert 0 < max(lengths) < len(TEXT) / 10


def test_long_fixed_text_may_end_inside_a_character(vocabulary):
    choices = [f"{TEXT}{last}" for last in "😀😁"]
    reply = follow(compiled(vocabulary, {"enum": choices}), [])
    assert json.loads(vocabulary.spell(reply)) in choices


def test_a_long_opening_is_followed_to_its_end(vocabulary):
    reply = follow(compiled(vocabulary, {"const": TEXT}, f'"{TEXT[:-30]}'), [])
    assert vocabulary.spell(reply).decode() == f'{TEXT[-30:]}"'


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {f"p{n}": {"const": "a" * 100} for n in range(500)}},
        {"type": "array", "items": {"enum": ["a" * 100, "b" * 100]}, "minItems": 500},
        {"type": "array", "items": {"anyOf": [{"const": "a" * 100}, {"$ref": "#"}, {"type": "null"}]}, "minItems": 500},
    ],
    ids=["optional", "enum", "alternatives"],
)
def test_text_that_leaves_a_choice_does_not_add_up(schema):
    assert obstacle(schema) is None
