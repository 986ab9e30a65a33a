"""What a `Segment` says of an image, on the CUDA runners, against transformers' text models."""

import numpy as np
import pytest
import torch

from tests.support.device import require_triton

require_triton()

from tests.support.cuda_runners import random_tokens, tiny_runner
from warmchat.cache.types import StatePlan
from warmchat.runners.interface import Segment

LENGTH, IMAGE = 26, range(3, 23)  # longer than the models' window; its first tokens are a grid of four by four
GRID = {at: (IMAGE.start, IMAGE.start + index // 4, IMAGE.start + index % 4) for index, at in enumerate(range(3, 19))}
TOKENS = random_tokens(LENGTH)


def embeddings_with_image(model):
    embeddings = model.get_input_embeddings()(torch.tensor([TOKENS])).detach()
    embeddings[0, IMAGE] = torch.randn(len(IMAGE), embeddings.shape[2]) * embeddings.std()
    return embeddings


def logits_in_two_steps(runner, rows, split, positions=None, spans=()):
    """`rows` and `positions` are by position. The first step comes after another sequence in its batch."""
    runner.open_cache(64 * runner.token_bytes + 4 * runner.state_bytes)
    logits, others = [], [Segment([5, 6], 0, [1], 0, states=StatePlan(1, {}))]
    for start, end in ((0, split), (split, LENGTH)):
        segment = Segment(TOKENS[start:end], start, [0], end - start, states=StatePlan(0, {end: 0}))
        segment.embeddings = {at - start: row.numpy() for at, row in rows.items() if start <= at < end}
        segment.axis_positions = {at - start: each for at, each in (positions or {}).items() if start <= at < end}
        segment.spans = [span for span in spans if start <= span.start < end]
        logits.append(runner.submit([*others, segment]).collect().copy())
        others = []
    return np.concatenate(logits)


def axis_position_ids():
    return torch.tensor([GRID.get(at, (at,) * 3) for at in range(LENGTH)]).T[:, None]


@torch.no_grad()
@pytest.mark.parametrize("is_fused", [True, False])
def test_an_image_has_three_axes_and_adds_its_deeper_rows_to_the_first_layers(tmp_path, is_fused):
    model, runner = tiny_runner(tmp_path, "qwen3_vl_text", is_fused=is_fused)
    embeddings, deep = embeddings_with_image(model), torch.randn(2, len(GRID), 128)
    rows = {at: embeddings[0, at] for at in IMAGE}  # those beyond the grid have one row, as a soft prompt's do
    rows |= {at: torch.cat([rows[at][None], deep[:, index]]) for index, at in enumerate(GRID)}
    is_image = torch.tensor([[at in GRID for at in range(LENGTH)]])
    given = {"position_ids": axis_position_ids(), "visual_pos_masks": is_image, "deepstack_visual_embeds": list(deep)}
    expected = model.lm_head(model.model(inputs_embeds=embeddings, **given).last_hidden_state)[0]
    np.testing.assert_allclose(logits_in_two_steps(runner, rows, 10, GRID), expected, atol=5e-4)


@torch.no_grad()
def test_an_indexers_group_that_two_steps_share_is_rotated_as_its_first_token_in_the_image(tmp_path):
    model, runner = tiny_runner(tmp_path, "qwen4_moe_text")
    embeddings = embeddings_with_image(model)
    given = {"position_ids": axis_position_ids(), "ple_input_ids": torch.tensor([TOKENS]), "use_cache": False}
    expected = model.lm_head(model.model(inputs_embeds=embeddings, **given).last_hidden_state)[0]
    rows = {at: embeddings[0, at] for at in IMAGE}
    np.testing.assert_allclose(logits_in_two_steps(runner, rows, 10, GRID), expected, atol=5e-4)


@torch.no_grad()
@pytest.mark.parametrize(
    ("architecture", "is_fused"), [("gemma3_text", True), ("gemma3_text", False), ("gemma4_text", True)]
)
def test_an_images_tokens_see_each_other_in_the_layers_that_allow_it(tmp_path, architecture, is_fused):
    in_full_layers = architecture == "gemma3_text"
    changes = {} if in_full_layers else {"use_bidirectional_attention": "vision"}
    model, runner = tiny_runner(tmp_path, architecture, is_fused=is_fused, **changes)
    embeddings, at = embeddings_with_image(model), torch.arange(LENGTH)
    distance, is_image = at[:, None] - at, (at >= IMAGE.start) & (at < IMAGE.stop)
    both_ways = (distance >= 0) | is_image[:, None] & is_image
    seen = {
        "full_attention": both_ways if in_full_layers else distance >= 0,
        "sliding_attention": both_ways & (distance < model.config.sliding_window),
    }
    given = {"attention_mask": {kind: each.float().log()[None, None] for kind, each in seen.items()}}
    if not in_full_layers:  # Gemma 4 looks an image's tokens up as padding in its table of per-layer embeddings
        padded = torch.tensor([TOKENS]).masked_fill(is_image, model.config.pad_token_id)
        given["per_layer_inputs"] = model.model.get_per_layer_inputs(padded, None)
    expected = model(inputs_embeds=embeddings, **given).logits[0]
    rows = {at: embeddings[0, at] for at in IMAGE}
    np.testing.assert_allclose(logits_in_two_steps(runner, rows, IMAGE.stop, spans=[IMAGE]), expected, atol=5e-4)


def test_several_rows_for_a_model_that_takes_one_are_refused(tmp_path):
    _, runner = tiny_runner(tmp_path, "llama")
    with pytest.raises(ValueError, match="takes one row for each placeholder"):
        logits_in_two_steps(runner, {0: torch.zeros(2, 128)}, 1)
