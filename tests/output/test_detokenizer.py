import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.models import SMALL_MODEL
from tests.support.tokenizers import KINDS, byte_fallback, byte_level
from warmchat.output.detokenizer import Detokenizer
from warmchat.output.stops import StopFilter
from warmchat.output.vocabulary import Vocabulary


def deltas(tokenizer, tokens, stops=(), **options):
    detokenizer, pieces = Detokenizer(Vocabulary(tokenizer), stops, **options), []
    for token in tokens:
        pieces.append(detokenizer.push(token).text)
        if detokenizer.stopped:
            break
    return [piece for piece in [*pieces, detokenizer.finish().text] if piece]


def until_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return text


def byte_tokens(tokenizer, data):
    return [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in data]


@pytest.fixture(scope="module", params=[*KINDS, SMALL_MODEL, "google/flan-t5-small"])
def tokenizer(request):
    if request.param in KINDS:
        return KINDS[request.param]()
    return AutoTokenizer.from_pretrained(request.param).backend_tokenizer


@given(data=st.data())
def test_joined_deltas_equal_a_one_shot_decode(tokenizer, data):
    size = tokenizer.get_vocab_size()
    token = st.integers(0, min(size, 400)) | st.integers(0, size + 2)
    runs = token.map(lambda token: [token])
    if tokenizer.token_to_id("<0x00>"):
        # Its one-shot decode spoils a whole run of bytes for one bad byte, which the test below holds to be wrong.
        whole = st.characters(codec="utf-8").map(lambda character: byte_tokens(tokenizer, character.encode()))
        runs = runs.filter(lambda run: not (tokenizer.id_to_token(run[0]) or "").startswith("<0x")) | whole
    # The last word settles any unfinished character.
    tokens = [*itertools.chain(*data.draw(st.lists(runs, max_size=25))), *tokenizer.encode("ok").ids]
    text = tokenizer.decode(tokens)
    excerpts = st.tuples(st.integers(0, len(text) - 1), st.integers(1, 6)).map(lambda at: text[at[0] :][: at[1]])
    stops = data.draw(st.lists(excerpts | excerpts.map(lambda stop: stop + "#") | st.text(min_size=1), max_size=3))
    assert "".join(deltas(tokenizer, tokens, stops)) == until_stop(text, stops)


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=6), max_size=3))
def test_overlapping_stop_strings_are_found_however_the_text_is_cut(pieces, stops):
    stop_filter = StopFilter(stops)
    released = [stop_filter.push(piece) for piece in pieces if not stop_filter.found]
    assert "".join(released) + stop_filter.flush() == until_stop("".join(pieces), stops)


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
@pytest.mark.parametrize(
    "text", ["Rain falls on the old roof\n    and runs", "龘 🦩", "if n != 0 , stop .", "no no no", "a\ufffdb"]
)
def test_text_arrives_unchanged(kind, text):
    assert "".join(deltas(kind(), kind().encode(text).ids)) == text


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_a_character_cut_short_is_dropped(kind):
    assert "".join(deltas(kind(), kind().encode("龘 🦩").ids[:-1])) == "龘 "


def test_one_bad_byte_spoils_only_itself():
    tokenizer = byte_fallback()
    tokens = [*byte_tokens(tokenizer, b"\xe2\x82\xac\x80"), *map(tokenizer.token_to_id, "ok")]
    assert deltas(tokenizer, tokens) == ["€", "\ufffd", "o", "k"]


def test_special_tokens_and_end_tokens_add_nothing():
    tokenizer = byte_level()
    tokens = tokenizer.encode("Done.<|im_end|><s>!").ids
    assert "".join(deltas(tokenizer, tokens, end_tokens=tokens[-1:])) == "Done."


def test_a_continued_reply_keeps_its_first_space():
    tokenizer = byte_fallback()
    rain, falls = map(tokenizer.token_to_id, ("▁Rain", "▁falls"))
    assert deltas(tokenizer, [falls], after=rain) == [" falls"]


@pytest.mark.parametrize(
    ("stop", "pieces", "released"),
    [
        ("<END>", ["ok <", "EN", "D> more"], ["ok ", "", "", ""]),
        ("blue sky", ["red ", "blue"], ["red ", "", "blue"]),
        ("\n", ["Yes", "!\n"], ["Yes", "!", ""]),
    ],
)
def test_only_what_may_be_a_stop_string_is_held_and_it_is_released_once(stop, pieces, released):
    stop_filter = StopFilter([stop])
    assert [*map(stop_filter.push, pieces), stop_filter.flush()] == released
    assert stop_filter.flush() == ""


def test_the_work_for_a_token_does_not_grow_with_the_reply():
    tokenizer, decoded = byte_fallback(), []
    vocabulary = Vocabulary(tokenizer)
    vocabulary._decode = lambda tokens: decoded.append(len(tokens)) or tokenizer.decode(tokens)
    detokenizer = Detokenizer(vocabulary, ["no no no yes"])
    for _ in range(2000):
        detokenizer.push(tokenizer.token_to_id("▁no"))
    assert max(decoded) == 2
    assert detokenizer.finish().text == "no no no"
