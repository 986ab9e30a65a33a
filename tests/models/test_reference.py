"""The streamed forward pass gives transformers' logits, without ever holding the whole output head."""

import numpy as np
import pytest
import torch

from tests.support.models import save_tiny_model
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.reference.forward import reference_logits

TOKENS = [3, 17, 5, 40, 8]


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_the_head_is_read_in_parts(tmp_path, architecture, is_tied):
    model = save_tiny_model(tmp_path, architecture, tie_word_embeddings=is_tied)
    checkpoint, lengths = Checkpoint("tiny", tmp_path), []
    read_whole = checkpoint.reader.read

    def read(name):
        lengths.append(len(tensor := read_whole(name)))
        return tensor

    checkpoint.reader.read = read
    rows = checkpoint.table_rows
    logits = reference_logits(checkpoint.config, checkpoint.tensor, TOKENS, range(5), rows, read_head_rows=rows)
    with torch.no_grad():
        np.testing.assert_allclose(logits, model(torch.tensor([TOKENS])).logits[0], atol=1e-4)
    assert lengths and model.config.vocab_size not in lengths
