"""What a draft head drafts on our runners, and under transformers' candidate generators, which are the oracle."""

import random
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation.candidate_generator import (
    MTPCandidateGenerator,
    SinglePositionMultiTokenCandidateGenerator,
)

from tests.support.models import VOCABULARY
from warmchat.cache.types import StatePlan
from warmchat.runners.interface import HeadInput, Segment

TOKENS = random.Random(0).choices(range(4, VOCABULARY), k=300)  # more than a block of attention, and many windows
DRAFTED = 3


def greedy_drafts(runner, head, lengths, chunk=256):
    """The logits of each greedy draft token, for all the lengths in one batch. The newest token has no KV yet."""
    batch, rows = [], []
    for slot, length in enumerate(lengths):
        pages = range(10 * slot, 10 * slot + 10)
        for start in range(0, length - 1, chunk):
            end = min(start + chunk, length - 1)
            states = StatePlan(slot, {end: slot})
            output = runner.submit([Segment(TOKENS[start:end], start, pages, int(end == length - 1), states=states)])
            output.collect()
        batch.append(HeadInput(TOKENS[length - 1], output.hidden[0], length - 1, 0, pages, 0))
    for count in range(1, DRAFTED + 1):
        logits, hidden = head.step(batch, 1 << 20)
        batch = [
            x._replace(token=int(row.argmax()), hidden=h, drafted=count)
            for x, row, h in zip(batch, logits, hidden, strict=True)
        ]
        rows.append(logits)
    return np.stack(rows, axis=1)


@torch.no_grad()
def mtp_drafts(folder, length):
    """transformers drafts one token for each layer, so its layer is then given its own output."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    generator, ids = MTPCandidateGenerator(model, GenerationConfig(), {}), torch.tensor([TOKENS[:length]])
    own_hidden, rows = [], []
    generator.mtp_model.layers[0].register_forward_hook(lambda *given: own_hidden.append(given[-1][:, -1:]))
    outputs = model(ids[:, :-1], output_hidden_states=True, use_cache=False)
    for _ in range(DRAFTED):
        ids, logits = generator.get_candidates(
            ids, {"position_ids": torch.arange(ids.shape[1])[None]}, outputs, False, 0
        )
        outputs = replace(outputs, hidden_states=own_hidden[-1:])
        rows.append(logits[0, 0])
    return torch.stack(rows).numpy()


@torch.no_grad()
def assistant_drafts(model, assistant, length):
    assistant.generation_config.num_assistant_tokens, ids = DRAFTED, torch.tensor([TOKENS[:length]])
    config = GenerationConfig(max_length=1000)
    generator = SinglePositionMultiTokenCandidateGenerator(assistant, model.get_input_embeddings(), config)
    outputs = model(ids[:, :-1], use_cache=False, **generator.model_kwargs_overrides)
    return generator.get_candidates(ids, {}, outputs, False, 0)[1][0].numpy()
