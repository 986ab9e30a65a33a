"""The fused runner's logits do not depend on how, when or where they were computed."""

import itertools
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.formats import FORMATS, RandomlyQuantised, format_named, simulate
from tests.support.models import (
    FAMILIES,
    HYBRIDS,
    MIXTURES,
    REPRESENTATIVES,
    VOCABULARY,
    open_as_stored,
    open_runner,
    open_unquantised,
    save_tiny_model,
)
from tests.support.servers import REPOSITORY
from warmchat.cache.types import StatePlan
from warmchat.models.quantise.int8 import quantise_int8
from warmchat.models.reference.forward import reference_logits
from warmchat.runners.cpu.kernels import target
from warmchat.runners.interface import Segment
from warmchat.runners.probe import relative_errors

LENGTH = 600  # more than two blocks of attention
TOKENS = random.Random(0).choices(range(VOCABULARY), k=LENGTH)
PAGES = -(-LENGTH // target.PAGE)


def segment(runner, tokens, start, pages, logits, slot=0):
    states = StatePlan(slot, {start + len(tokens): slot})
    return Segment(tokens, start, pages, logits, runner.rope_variant(LENGTH), states=states)


def prefill(runner, sizes, pages=range(PAGES)):
    rows, start = [], 0
    while start < LENGTH:
        tokens = TOKENS[start : start + next(sizes)]
        rows.append(runner.submit([segment(runner, tokens, start, pages, len(tokens))]).collect())
        start += len(tokens)
    return np.concatenate(rows)


def in_large_chunks(runner):
    runner.open_cache(8192 * runner.token_bytes + 10 * runner.state_bytes)
    return prefill(runner, iter(lambda: 256, None))


def in_any_chunks(runner):
    """The logits, which must be the same for large chunks and for a mix of sizes."""
    logits = in_large_chunks(runner)
    assert (prefill(runner, itertools.cycle([1, 2, 13, 70])) == logits).all()
    return logits


@torch.no_grad()
def torch_logits(model):
    return model(torch.tensor([TOKENS])).logits[0].numpy()


def assert_only_rounding_differs(logits, simulated, exact):
    ours, unavoidable = relative_errors(logits, exact), relative_errors(simulated, exact)
    assert ours.mean() == pytest.approx(unavoidable.mean(), rel=0.1)
    assert ours.max() < 2 * unavoidable.max()


def open_random(folder, formats, has_input_orders=False, architecture="llama biased"):
    save_tiny_model(folder, architecture, hidden_size=256, intermediate_size=512, num_attention_heads=8)
    checkpoint = RandomlyQuantised("random", folder, formats=tuple(formats), has_input_orders=has_input_orders)
    return checkpoint, partial(open_as_stored, checkpoint)


def in_another_process(folder, opener, **environment):
    program = (
        f"import sys, numpy, pathlib; from tests.runners.cpu.test_exactness import in_large_chunks, {opener};"
        f"numpy.save(sys.argv[1] + '/logits.npy', in_large_chunks({opener}(pathlib.Path(sys.argv[1]))))"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True, cwd=REPOSITORY, env=os.environ | environment)
    return np.load(folder / "logits.npy")


@pytest.fixture(scope="module", params=[*REPRESENTATIVES, *FORMATS])
def fused(request, tmp_path_factory):
    """Each kind of layer at int8, and one family in each format."""
    folder = tmp_path_factory.mktemp("model")
    if request.param in REPRESENTATIVES:
        save_tiny_model(folder, request.param)
        reopen = partial(open_runner, folder, "int8")
    else:
        _, reopen = open_random(folder, [FORMATS[request.param]])
    runner = reopen(2)
    return reopen, runner, in_large_chunks(runner)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_prompt_is_close_to_transformers_at_every_position(tmp_path, family):
    expected = torch_logits(model := save_tiny_model(tmp_path, family))
    assert relative_errors(in_large_chunks(open_unquantised(tmp_path)), expected).max() < 0.005
    weights = model.state_dict()
    simulated = torch_logits(simulate(model, lambda name: quantise_int8(weights[name])))
    assert_only_rounding_differs(in_any_chunks(open_runner(tmp_path, "int8")), simulated, expected)


@pytest.mark.parametrize("family", [*MIXTURES, *HYBRIDS])
def test_experts_and_recurrent_layers_are_close_to_transformers(tmp_path, family):
    """Rounding the KV turns a close choice of experts now and then, so a few positions may be far off."""
    expected = torch_logits(save_tiny_model(tmp_path, family))
    errors = relative_errors(in_large_chunks(open_unquantised(tmp_path)), expected)
    assert np.median(errors) < 0.002 and np.quantile(errors, 0.95) < 0.01
    int8, int4 = (
        np.median(relative_errors(in_any_chunks(open_runner(tmp_path, each)), expected)) for each in ("int8", "int4")
    )
    assert int8 < 0.1 and int8 < int4 < 0.35


@pytest.mark.parametrize("has_input_orders", [False, True])
@pytest.mark.parametrize("architecture", ["llama biased", "phi3 with LongRoPE"])  # the second has joined projections
def test_each_matrix_can_have_a_format_and_an_input_order_of_its_own(tmp_path, architecture, has_input_orders):
    checkpoint, reopen = open_random(tmp_path, FORMATS.values(), has_input_orders, architecture)
    expected = reference_logits(checkpoint.config, checkpoint.tensor, TOKENS, range(LENGTH))
    simulated = torch_logits(simulate(AutoModelForCausalLM.from_pretrained(tmp_path), checkpoint.stored))
    assert_only_rounding_differs(in_large_chunks(reopen()), simulated, expected)


def test_narrow_codes_and_grids_give_the_same_bits_in_any_chunks(tmp_path):
    """Only a chunk of several tiles is multiplied as a band."""
    formats = map(format_named, ("Q2_K", "Q3_K", "IQ2_XXS", "IQ3_S"))
    checkpoint, reopen = open_random(tmp_path, formats)
    expected = reference_logits(checkpoint.config, checkpoint.tensor, TOKENS, range(LENGTH))
    assert np.median(relative_errors(in_any_chunks(reopen()), expected)) < 0.05


def test_chunking_and_page_placement_change_nothing(fused):
    *_, runner, expected = fused
    rng = random.Random(1)
    assert (prefill(runner, iter(lambda: 1, None)) == expected).all()
    assert (prefill(runner, iter(lambda: rng.randint(1, 70), None), rng.sample(range(128), PAGES)) == expected).all()


def test_batching_changes_nothing(fused):
    *_, runner, expected = fused
    rng, places = random.Random(2), [0] * 5
    while min(places) < LENGTH:
        batch = []
        for index, start in enumerate(places):
            if tokens := TOKENS[start : start + rng.choice([1, 1, 2, 13, 50])]:
                pages = range(index * PAGES, (index + 1) * PAGES)
                batch.append(segment(runner, tokens, start, pages, 1, slot=index))
                places[index] += len(tokens)
        assert (runner.submit(batch).collect() == expected[[each.end - 1 for each in batch]]).all()


def test_a_leaf_and_the_tokens_after_it_come_out_as_if_it_had_been_the_draft_token(fused):
    *_, runner, expected = fused
    rng, pages, start, steps_with_leaves = random.Random(3), range(PAGES), 0, 0
    while start < LENGTH - 30:
        depth, count = rng.randint(1, 4), rng.choice([5, 6, 23])
        if not runner.takes_leaves(start, start + count + 3):
            runner.submit([segment(runner, TOKENS[start : start + 1], start, pages, 0)])
            start += 1
            continue
        wrong = [(token + 1) % VOCABULARY for token in TOKENS[start + depth : start + count]]
        tokens = [*TOKENS[start : start + depth], *wrong, 7, TOKENS[start + depth], 9]
        tree = replace(segment(runner, tokens, start, pages, len(tokens)), leaves=[start + 5, start + depth, start + 1])
        logits = runner.submit([tree]).collect()
        assert (logits[[*range(depth), -2]] == expected[start : start + depth + 1]).all()
        runner.move_kv(pages, tree.end - 2, start + depth)
        start, steps_with_leaves = start + depth + 1, steps_with_leaves + 1
    assert (steps_with_leaves > 100) == (not runner.state_bytes)


@pytest.mark.parametrize("threads", [1, 5])
def test_the_number_of_threads_changes_nothing(fused, threads):
    reopen, _, expected = fused
    assert (in_large_chunks(reopen(threads)) == expected).all()


def test_positions_beyond_a_sequences_pages_are_refused(fused):
    with pytest.raises(ValueError, match="beyond the sequence's pages"):
        fused[1].submit([Segment([1, 2], target.PAGE - 1, [0])])


@pytest.mark.long
def test_freshly_compiled_and_cached_kernels_agree_across_processes(tmp_path):
    save_tiny_model(tmp_path, "qwen3")
    fresh = in_another_process(tmp_path, "open_runner", NUMBA_CACHE_DIR=str(tmp_path / "kernels"))
    assert list(tmp_path.glob("kernels/*/*run_step*.nbc"))
    assert (fresh == in_large_chunks(open_runner(tmp_path, "int8"))).all()


@pytest.mark.skipif(target.LANES != 16, reason="the other tests already run without AVX-512")
@pytest.mark.long
def test_the_avx2_kernels_agree_with_the_avx512_ones(tmp_path):
    save_tiny_model(tmp_path, "gemma2", attention_bias=True)
    narrow = in_another_process(
        tmp_path, "open_unquantised", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c"
    )
    assert len(list(tmp_path.glob("cache/packed/*-16-*"))) == 2  # the model and its miniature
    np.testing.assert_allclose(narrow, in_large_chunks(open_unquantised(tmp_path)), atol=0.02)


@pytest.mark.skipif(target.LANES != 16, reason="the other tests already run without AVX-512")
@pytest.mark.long
def test_the_avx2_kernels_run_experts_and_recurrent_layers(tmp_path):
    expected = torch_logits(save_tiny_model(tmp_path, "granitemoehybrid with experts"))
    narrow = in_another_process(
        tmp_path, "open_unquantised", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c"
    )
    assert np.median(relative_errors(narrow, expected)) < 0.002
