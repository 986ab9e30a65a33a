"""Tiny models of each family and each kind of checkpoint, against transformers' own forward pass on the CPU."""

import numpy as np
import pytest
import torch

from tests.support.device import DEVICE, DTYPES, require_triton

require_triton()

from tests.support.cuda_runners import check, fused_runner, random_tokens, tiny_runner
from tests.support.engines import Driver
from tests.support.formats import FORMATS, RandomlyQuantised
from tests.support.models import FAMILIES, HYBRIDS, MIXTURES, save_tiny_model
from warmchat.models.reference.forward import reference_logits
from warmchat.runners.probe import relative_errors

LONG_ROPE = "phi3 with LongRoPE"
# These have no part that another case lacks, so they run only on a GPU, which has the time.
REPEATS = ("qwen4_text", "qwen4_exp_text", "qwen3_vl_moe_text", "gemma4_unified_text") if DEVICE == "cpu" else ()
FUSED = [name for name in FAMILIES | MIXTURES | HYBRIDS if name not in (LONG_ROPE, *REPEATS)]
CASES = [(name, "fused") for name in FUSED] + [(name, "own") for name in ("gemma2", "gpt_oss", "gpt2")]
# The interpreter's time goes by the token. These prompts pass a page's end, Qwen2's window and YaRN's original length.
PROMPT_LENGTHS = dict.fromkeys(["llama", "gemma2", "qwen2", "ministral3", "olmo3"], 43) | {"phi3": 23}


@pytest.mark.parametrize(("architecture", "layers"), CASES)
def test_a_batch_and_a_follow_up_match_the_cold_forward_pass(tmp_path, architecture, layers):
    model, runner = tiny_runner(tmp_path, architecture, is_fused=layers == "fused")
    driver, prompts = Driver(runner, states=16), [random_tokens(PROMPT_LENGTHS.get(architecture, 19)), [7, 5]]
    turns = [driver.add(prompt, 3, str(index), logprobs=20) for index, prompt in enumerate(prompts)]
    driver.finish()
    prompts.append(prompts[0] + turns[0].tokens + [9, 8])
    turns.append(driver.run(prompts[-1], 2, "0", logprobs=20))
    assert turns[-1].cached == len(prompts[0]) + 2
    for prompt, turn in zip(prompts, turns, strict=True):
        check(model, prompt, turn)
    assert layers == "own" or all(runner.parts.values())


def test_index_keys_and_ngrams_come_back_from_disk_for_an_edited_prompt(tmp_path):
    pytest.importorskip("cryptography")
    from warmchat.cache.disk.files import PageFiles

    def with_disk():
        driver = Driver(runner, states=16)
        pages, states = driver.cache.memory, driver.cache.saved_states
        driver.cache.add_tiers(0, PageFiles(tmp_path / "kv", pages.layout, pages.page_bytes), 10, 64)
        states.add_tiers(0, PageFiles(tmp_path / "kv", states.memory.layout, states.memory.page_bytes), 10)
        return driver

    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
    model, runner = tiny_runner(tmp_path, "qwen4_moe_text", linear_num_value_heads=2, **layers)
    prompt, first = random_tokens(33), with_disk()
    first.run(prompt, 1)
    first.cache.close()
    edited, second = [*prompt[:32], 9, 8], with_disk()
    turn = second.run(edited, 2, logprobs=20)
    second.cache.close()
    assert turn.cached == 32
    check(model, edited, turn)


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused layers", "own layers"])
def test_both_long_rope_variants_share_a_batch(tmp_path, is_fused):
    model, runner = tiny_runner(tmp_path, LONG_ROPE, is_fused=is_fused, hidden_size=64)
    driver, prompts = Driver(runner), [random_tokens(34), random_tokens(5, seed=1)]
    turns = [driver.add(prompt, 3, str(len(prompt)), logprobs=20) for prompt in prompts]
    driver.finish()
    for prompt, turn in zip(prompts, turns, strict=True):
        check(model, prompt, turn)


def test_a_quantised_model_runs_in_graphs_on_its_own_codes(tmp_path):
    save_tiny_model(tmp_path, "llama biased", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    formats = tuple(FORMATS[name] for name in ("4 bits", "4 bits with both steps", "6 bits with signed steps"))
    checkpoint, prompt = RandomlyQuantised("tiny", tmp_path, formats=formats), random_tokens(6)
    runner = fused_runner(checkpoint, DTYPES[-1])
    turn = Driver(runner).run(prompt, 2, logits=True)
    expected = reference_logits(checkpoint.config, checkpoint.tensor, prompt + turn.tokens[:1], range(7))[-2:]
    errors = relative_errors(np.stack([choice.logits for choice in turn.choices]), expected)
    assert errors.max() < 5 * torch.finfo(getattr(torch, DTYPES[-1])).eps and len(runner._steps.replays) == 2
