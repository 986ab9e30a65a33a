"""Each layout of a page holds its tokens, no more, and brings them back exactly."""

import random

import pytest

from tests.support.models import VOCABULARY, open_as_stored, open_runner, save_tiny_model
from warmchat.cache.types import StatePlan
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.cpu.kernels.target import PAGE
from warmchat.runners.interface import Segment

LAYOUTS = ["llama", "qwen3 with heads of 48", "glm4_moe_lite", "deepseek_v3 with whole queries", "qwen4_moe_text"]
TOKENS = random.Random(0).choices(range(4, VOCABULARY), k=4 * PAGE)


def opened(runner):
    return runner.open_cache(16 * PAGE * runner.token_bytes + 8 * runner.state_bytes)


def extend(runner, start, end, pages=range(4)):
    return runner.submit([Segment(TOKENS[start:end], start, pages, states=StatePlan(0, {end: 0}))]).collect()


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize(("count", "has_int8_kv"), [(1, False), (16, False), (22, False), (21, True)])
def test_an_exported_page_has_no_trace_of_later_tokens_and_resumes_exactly(tmp_path, family, count, has_int8_kv):
    save_tiny_model(tmp_path, family)
    runner, length = open_as_stored(Checkpoint(tmp_path.name, tmp_path), 1, has_int8_kv), 2 * PAGE + count
    cache = opened(runner)
    extend(runner, 0, length)
    never_extended = cache.memory.host_bytes(2).copy()
    state = cache.saved_states.memory.export(0, PAGE) if runner.state_bytes else None
    expected = extend(runner, length, len(TOKENS))
    pages = [cache.memory.export(page, PAGE if page < 2 else count) for page in range(3)]
    assert (pages[2] == never_extended).all() and (cache.memory.host_bytes(2) != never_extended).any()

    cache, places = opened(runner), [7, 3, 5, 1]
    for page, data in zip(places, pages, strict=False):
        cache.memory.load(page, data)
    if runner.state_bytes:
        cache.saved_states.memory.load(0, state)
    assert (extend(runner, length, len(TOKENS), places) == expected).all()


def test_latent_attention_keeps_one_latent_and_one_rotated_key_for_each_token(tmp_path):
    config = save_tiny_model(tmp_path, "glm4_moe_lite").config
    halves = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim + 2)  # each has a scale
    assert open_runner(tmp_path, "int8", threads=1).token_bytes == 2 * halves
