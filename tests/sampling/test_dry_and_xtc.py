"""DRY and XTC, against the probabilities that llama.cpp's server has left after its own."""

import random

import numpy as np
import pytest

from tests.support import llama_cpp
from tests.support.gguf_files import save_tiny_gguf
from tests.support.parrot import Parrot
from tests.support.tokenizers import byte_level
from tests.support.wire import Wire
from warmchat.constraints.logits_processor import OptionsProcessor
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.options import Options
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose, logit_floor
from warmchat.sampling.xtc import excluded_tokens

PIECES = [" the", " quick", " fox", " dog", "\n", ":", " ok", " no", "*", "a", "b", " hello,"]
VOCABULARY = Vocabulary(byte_level())


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    llama_cpp.require()
    save_tiny_gguf(path := tmp_path_factory.mktemp("oracle") / "files/tiny.gguf")
    with llama_cpp.server(path) as http:

        def probabilities(tokens, **samplers):
            plain = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "cache_prompt": False}
            asked = {"prompt": tokens, "n_predict": 1, "n_probs": 1000, "post_sampling_probs": True}
            whole_character = {"logit_bias": [[token, False] for token in range(340) if not is_ascii(token)]}
            answer = http.post("/completion", json=plain | asked | whole_character | samplers).raise_for_status().json()
            row = np.zeros(340)
            for each in answer["completion_probabilities"][0]["top_probs"]:
                row[each["id"]] = each["prob"]
            return row

        yield probabilities


def is_ascii(token):
    return VOCABULARY.spell([token]).isascii() and not VOCABULARY.is_silent(token)


def repetitive(rng):
    phrase, pieces = rng.choices(PIECES, k=rng.randint(3, 12)), []
    while len(pieces) < 40:
        pieces += rng.choice([phrase, phrase[1:], rng.choices(PIECES, k=2)])
    return [token for piece in pieces + phrase[: rng.randint(1, len(phrase))] for token in VOCABULARY.encode(piece)]


def logits_of(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities).astype(np.float32)


def softmax(logits):
    return (weights := np.exp(logits.astype(np.float64) - logits.max())) / weights.sum()


def test_dry_gives_llama_cpps_probabilities(oracle):
    rng, changed = random.Random(0), 0
    for _ in range(60):
        tokens = repetitive(rng)
        settings = {
            "dry_multiplier": rng.choice([0.3, 0.8]),
            "dry_base": rng.choice([1.0, 1.2, 1.75]),
            "dry_allowed_length": rng.choice([1, 2, 4]),
            "dry_penalty_last_n": rng.choice([20, 500]),
            "dry_sequence_breakers": rng.choice([["\n", ":", '"', "*"], ["ab", "k n"], ["dog"], ["?"]]),
        }
        logits, cut = logits_of(before := oracle(tokens)), rng.randrange(len(tokens))
        edits = OptionsProcessor(Options(**settings), tokens[:cut], [], VOCABULARY, 340).edits(tokens[cut:])
        expected = oracle(tokens, **settings)
        assert softmax(edits.apply(logits)) == pytest.approx(expected, rel=1e-3, abs=1e-9), (tokens, settings)
        changed += before != pytest.approx(expected, rel=1e-2)
    assert changed > 20


def test_xtc_leaves_the_tokens_that_llama_cpp_leaves(oracle):
    rng, changed = random.Random(1), 0
    for _ in range(40):
        tokens = repetitive(rng)
        settings = {"xtc_probability": 1.0, "xtc_threshold": rng.choice([0.01, 0.03, 0.1, 0.6]), "temperature": 0.8}
        settings |= rng.choice([{}, {"top_k": 8}, {"min_p": 0.3}, {"top_k": 20, "top_p": 0.7}])
        logits, sampling = logits_of(oracle(tokens)), SamplingParams(**settings, temperature_last=True)
        floor = logit_floor(logits, float(logits.max()), sampling)
        left = np.where(logits >= floor, logits, -np.inf)
        left[excluded := excluded_tokens(logits, floor, sampling, 0)] = -np.inf
        assert softmax(left / 0.8) == pytest.approx(oracle(tokens, **settings), rel=1e-3, abs=1e-9), settings
        changed += bool(excluded)
    assert changed > 10


@pytest.mark.parametrize("temperature", [0, 1])
def test_xtc_strikes_as_often_as_asked_and_goes_only_by_the_seed_and_position(temperature):
    logits = np.log(np.array([0.8, 0.19, 0.01], np.float32))
    logits.flags.writeable = False
    sampling = SamplingParams(temperature, xtc_probability=0.3, seed=-5)
    tokens = [choose(logits, sampling, position).token for position in range(3000)]
    assert tokens.count(0) / 3000 == pytest.approx(0.7 * (0.8 if temperature else 1), abs=0.03)
    assert [choose(logits, sampling, position).token for position in reversed(range(3000))] == tokens[::-1]


@pytest.mark.parametrize(("last_n", "prompt", "counts"), [(0, [], {}), (2, [], {7: 2}), (4, [6], {7: 2, 8: 1})])
def test_penalties_look_only_as_far_back_as_asked(last_n, prompt, counts):
    options = Options(repetition_penalty=2.0, frequency_penalty=1.0, penalty_last_n=last_n)
    edits = OptionsProcessor(options, [5, 6], [], VOCABULARY, 340).edits([8, 7, 7])
    assert sorted(edits.repeated) == [*prompt, *counts]
    assert dict(zip(edits.counted, edits.deductions, strict=True)) == counts


class Teller(Parrot):
    def reply_to(self, request):
        return "swordfish"


async def test_dry_counts_the_conversation_but_not_the_servers_system_prompt(start_server):
    wire = await Wire.open(await start_server(Teller(), system_prompt="The word is swordfish"))
    options = {"dry_multiplier": 100, "dry_allowed_length": 5}
    assert (await wire.turn("What is it?", options=options))["content"] == "swordfish"
    again = (await wire.turn("Once more?", options=options))["content"]
    assert again.startswith("sword") and not again.startswith("swordf")
