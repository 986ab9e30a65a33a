"""Embedding models on the fused kernels, against sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.support.models import open_runner
from tests.support.sentence_models import cosines, save_sentence_model
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.cpu.kernels.step import run_step
from warmchat.runners.hf.sentence_encoder import SentenceEncoder, can_fuse

TEXTS = ["a", "A flamingo stands on one leg.", "padding <|im_end|> within", "word " * 70]
WIDE = {"hidden_size": 64, "intermediate_size": 100}


def load(folder, threads=2):
    checkpoint = Checkpoint("tiny", folder)
    return SentenceEncoder.load(checkpoint, "cpu", threads, may_fuse=can_fuse(checkpoint, "cpu", "auto"))


def encode(encoder, texts):
    return encoder.encode([each.tokens for each in encoder.tokenize(texts, "")], "")


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta", "camembert"])
def test_each_family_keeps_the_librarys_vectors(tmp_path, family):
    folder = save_sentence_model(tmp_path, "mean", family=family, changes=WIDE | {"hidden_dim": 100})
    assert (encoder := load(folder)).is_fused
    assert cosines(encode(encoder, TEXTS), SentenceTransformer(str(folder), device="cpu").encode(TEXTS)).min() > 0.9995


@pytest.mark.parametrize(
    ("family", "changes", "logged"),
    [
        ("bert", WIDE | {"is_decoder": True}, "a cosine of only"),  # whose causal mask only the check notices
        ("bert", WIDE | {"hidden_act": "relu"}, "its activation"),
        ("bert", {"hidden_size": 96}, "its width"),
        ("mpnet", WIDE, ""),
    ],
)
def test_any_other_model_runs_on_floats(tmp_path, caplog, family, changes, logged):
    folder = save_sentence_model(tmp_path, "mean", family=family, changes=changes)
    with caplog.at_level("INFO", "warmchat"):
        encoder = load(folder)
    assert not encoder.is_fused and logged in caplog.text
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(encode(encoder, TEXTS), expected, atol=1e-4)


def test_a_vector_is_bit_identical_in_any_batch_and_on_any_threads(tmp_path):
    folder = save_sentence_model(tmp_path, "mean", changes=WIDE)
    one, three = load(folder, 1), load(folder, 3)
    alone = np.concatenate([encode(one, [text]) for text in TEXTS])
    for copies in (1, 30):  # the latter does not fit in the memory that is kept
        assert (encode(three, TEXTS * copies) == np.tile(alone, (copies, 1))).all()


def test_it_shares_the_chat_models_compiled_step(tmp_path, tiny_llama):
    open_runner(tiny_llama[0], "int8")
    assert load(save_sentence_model(tmp_path, "mean", changes=WIDE)).is_fused
    assert len(run_step.signatures) == 1
