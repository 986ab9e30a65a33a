import itertools

import numpy as np
import pytest
import torch
import transformers as oracle
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tokenizers import byte_fallback, byte_level
from warmchat.constraints.logits_processor import OptionsProcessor
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.options import Options

END = 3


class Processors:
    def __init__(self, tokenizer):
        self.tokenizer, self.vocabulary, self.size = tokenizer, Vocabulary(tokenizer), tokenizer.get_vocab_size()
        self.logits = np.random.default_rng(0).normal(0, 3, self.size).astype(np.float32)
        self.logits.flags.writeable = False

    def ours(self, prompt, reply, **options):
        processor = OptionsProcessor(Options(**options), prompt, [END], self.vocabulary, self.size)
        return processor.edits(list(reply)).apply(self.logits)

    def theirs(self, tokens, *processors):
        scores = oracle.LogitsProcessorList(processors)(torch.tensor([tokens]), torch.tensor(self.logits)[None])
        return scores[0].numpy()

    def spellings(self, text):
        """Every sequence of tokens that adds `text` to a text."""
        start = self.tokenizer.encode("x", add_special_tokens=False).ids
        added = {token: self.tokenizer.decode([*start, token])[1:] for token in range(4, self.size)}
        for cuts in itertools.product([False, True], repeat=len(text) - 1):
            edges = [0, *(index + 1 for index, cut in enumerate(cuts) if cut), len(text)]
            pieces = [text[first:end] for first, end in itertools.pairwise(edges)]
            yield from map(list, itertools.product(*([t for t in added if added[t] == piece] for piece in pieces)))


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def processors(request):
    return Processors(request.param())


TOKENS = st.lists(st.integers(4, 40), min_size=1, max_size=12)


@settings(max_examples=40)
@given(TOKENS, TOKENS, st.sampled_from([0.5, 1.3]), st.integers(0, 14))
def test_bias_penalty_and_min_tokens_together_equal_transformers(processors, prompt, reply, penalty, min_tokens):
    options = {"logit_bias": {"5": -4.0, "20": 7.5}, "repetition_penalty": penalty, "min_tokens": min_tokens}
    expected = processors.theirs(
        prompt + reply,
        oracle.SequenceBiasLogitsProcessor([[[5], -4.0], [[20], 7.5]]),
        oracle.RepetitionPenaltyLogitsProcessor(penalty),
        oracle.MinNewTokensLengthLogitsProcessor(len(prompt), min_tokens, END),
    )
    np.testing.assert_allclose(processors.ours(prompt, reply, **options), expected, rtol=1e-6)


def test_presence_and_frequency_count_the_reply_only(processors):
    change = (
        processors.ours([9, 9, 10], [10, 11, 11, 11], presence_penalty=0.5, frequency_penalty=0.25) - processors.logits
    )
    assert np.flatnonzero(change).tolist() == [10, 11]
    assert change[[10, 11]] == pytest.approx([-0.75, -1.25], abs=1e-5)


@pytest.mark.parametrize("word", ["roof", " roof"])
def test_a_bad_word_is_banned_in_every_spelling_with_and_without_its_space(processors, word):
    spellings = [*processors.spellings("roof"), *processors.spellings(" roof")]
    assert max(map(len, spellings)) == 5
    banner = oracle.NoBadWordsLogitsProcessor(spellings)
    for tokens in {tuple(spelling[:end]) for spelling in spellings for end in range(len(spelling))}:
        context = [20, 20, *tokens]
        ours = processors.ours(context[:3], context[3:], bad_words=[word])
        np.testing.assert_array_equal(ours, processors.theirs(context, banner))


@pytest.mark.parametrize("bias", [-3.0, 3.0])
def test_a_word_bias_is_a_sequence_bias_that_also_covers_the_earlier_tokens_if_positive(processors, bias):
    start = processors.tokenizer.encode("\n", add_special_tokens=False).ids
    words = [
        processors.tokenizer.encode(f"\n{text}", add_special_tokens=False).ids for text in ("hellofox", " hellofox")
    ]
    words = [word[len(start) :] for word in words]
    assert min(map(len, words)) > 1
    entries = {tuple(word[:end]) for word in words for end in range(1 if bias > 0 else len(word), len(word) + 1)}
    biaser = oracle.SequenceBiasLogitsProcessor([[list(entry), bias] for entry in entries])
    for context in ([20, 20, *word[:end]] for word in words for end in range(len(word))):
        ours = processors.ours(context[:2], context[2:], word_bias={"hellofox": bias})
        np.testing.assert_allclose(ours, processors.theirs(context, biaser), rtol=1e-6)


WORDS = st.text("ab é🦩", min_size=1, max_size=6).filter(lambda word: word.strip(" "))


@settings(max_examples=60)
@given(st.dictionaries(WORDS, st.sampled_from([-3.0, 0.5, 2.0]), min_size=1, max_size=6), st.text("ab é🦩", max_size=6))
def test_word_biases_equal_a_sum_over_each_words_prefixes(processors, biases, text):
    vocabulary, expected = processors.vocabulary, np.zeros(processors.size)
    reply = vocabulary.encode(text)
    for word, bias in biases.items():
        whole = {tuple(vocabulary.encode(space + word.lstrip(" "))) for space in ("", " ")}
        shorter = {tokens[:end] for tokens in whole for end in range(1, len(tokens))} if bias > 0 else ()
        for *before, token in whole | {each for each in shorter if vocabulary.spell(each) != b" "}:
            if reply[len(reply) - len(before) :] == before:
                expected[token] += bias
    np.testing.assert_allclose(processors.ours([], reply, word_bias=biases) - processors.logits, expected, atol=1e-5)
