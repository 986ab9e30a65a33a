"""The fused runner's logits do not depend on how, when or where they were computed."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.models import FAMILIES, VOCABULARY, open_runner, save_tiny_model
from tests.support.servers import REPOSITORY
from warmchat.runners.cpu.kernels import target
from warmchat.runners.interface import Segment

LENGTH = 600  # more than two blocks of attention
TOKENS = random.Random(0).choices(range(VOCABULARY), k=LENGTH)
PAGES = -(-LENGTH // target.PAGE)


def prefill(runner, sizes, pages=range(PAGES)):
    rows, start = [], 0
    while start < LENGTH:
        tokens = TOKENS[start : start + next(sizes)]
        rows.append(runner.submit([Segment(tokens, start, pages, len(tokens), runner.rope_variant(LENGTH))]).collect())
        start += len(tokens)
    return np.concatenate(rows)


def in_large_chunks(folder, threads=2):
    runner = open_runner(folder, "int8", threads)
    runner.open_cache(4096 * runner.token_bytes)
    return runner, prefill(runner, iter(lambda: 256, None))


def in_another_process(folder, **environment):
    program = (
        "import sys, numpy, pathlib; from tests.runners.cpu.test_exactness import in_large_chunks;"
        "numpy.save(sys.argv[1] + '/logits.npy', in_large_chunks(pathlib.Path(sys.argv[1]))[1])"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True, cwd=REPOSITORY, env=os.environ | environment)
    return np.load(folder / "logits.npy")


@pytest.fixture(scope="module", params=FAMILIES)
def fused(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save_tiny_model(folder, request.param)
    return folder, model, *in_large_chunks(folder)


def test_a_long_prompt_is_close_to_transformers_at_every_position(fused):
    _, model, _, logits = fused
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    assert ((logits - expected).std(axis=1) / expected.std(axis=1)).max() < 0.005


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
                batch.append(Segment(tokens, start, pages, 1, runner.rope_variant(LENGTH)))
                places[index] += len(tokens)
        assert (runner.submit(batch).collect() == expected[[segment.end - 1 for segment in batch]]).all()


@pytest.mark.parametrize("threads", [1, 5])
def test_the_number_of_threads_changes_nothing(fused, threads):
    folder, *_, expected = fused
    assert (in_large_chunks(folder, threads)[1] == expected).all()


def test_positions_beyond_a_sequences_pages_are_refused(fused):
    with pytest.raises(ValueError, match="beyond the sequence's pages"):
        fused[2].submit([Segment([1, 2], target.PAGE - 1, [0])])


@pytest.mark.long
def test_freshly_compiled_and_cached_kernels_agree_across_processes(tmp_path):
    save_tiny_model(tmp_path, "qwen3")
    fresh = in_another_process(tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "kernels"))
    assert list(tmp_path.glob("kernels/*/*run_step*.nbc"))
    assert (fresh == in_large_chunks(tmp_path)[1]).all()


@pytest.mark.skipif(not target.AVX512, reason="the other tests already run without AVX-512")
@pytest.mark.long
def test_the_avx2_kernels_agree_with_the_avx512_ones(tmp_path):
    save_tiny_model(tmp_path, "gemma2", attention_bias=True)
    narrow = in_another_process(tmp_path, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")
    assert len(list(tmp_path.glob("cache/packed/*-16-*"))) == 2  # the model and its miniature
    np.testing.assert_allclose(narrow, in_large_chunks(tmp_path)[1], atol=0.02)
