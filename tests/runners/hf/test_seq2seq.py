"""Encoder-decoder models, against transformers' `generate()` and its plain forward pass."""

import gc
import logging
import random

import numpy as np
import pytest
import torch

from tests.support.engines import Driver
from tests.support.models import open_runner
from tests.support.seq2seq import ARCHITECTURES, save_tiny_seq2seq
from warmchat.cache.types import CacheKey
from warmchat.errors import StartupError
from warmchat.runners.hf import seq2seq
from warmchat.runners.interface import Segment


class Subject:
    def __init__(self, folder, architecture):
        self.model, _ = save_tiny_seq2seq(folder, architecture)
        self.runner = open_runner(folder)
        self.runner.step_tokens, self.runner.shared_step_tokens = 24, 8
        self.boundary = self.model.config.vocab_size
        self.start = {"t5": [0], "bart": [3, 1]}[architecture]

    def tokens(self, count, seed=0):
        return random.Random(seed).choices(range(4, self.boundary), k=count)

    @torch.no_grad()
    def cold(self, source, target, **inputs):
        inputs = inputs or {"input_ids": torch.tensor([source])}
        return self.model(**inputs, decoder_input_ids=torch.tensor([self.start + target]), use_cache=False).logits[0]

    def check(self, turn, source, opening=()):
        assert (turn.reason, turn.cached) == ("length", 0)
        expected = self.cold(source, [*opening, *turn.tokens[:-1]])[-len(turn.tokens) :].log_softmax(-1)
        for choice, row in zip(turn.choices, expected, strict=True):
            tokens, scores = zip(*choice.alternatives, strict=True)
            np.testing.assert_allclose(scores, row[list(tokens)], atol=2e-4)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def subject(request, tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("model"), request.param)


def tensor_bytes():
    gc.collect()
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("length", [1, 23, 24, 60])
def test_a_greedy_reply_equals_generate_wherever_the_chunks_end(subject, length):
    source = subject.tokens(length)
    generated = subject.model.generate(torch.tensor([source]), max_new_tokens=8)[0, len(subject.start) :].tolist()
    turn = Driver(subject.runner).run([*source, subject.boundary], len(generated), logprobs=20)
    assert turn.tokens == generated
    subject.check(turn, source)


def test_turns_with_openings_in_one_batch_do_not_affect_each_other(subject):
    driver = Driver(subject.runner)
    cases = [
        (subject.tokens(source, source), subject.tokens(opening)) for source, opening in ((3, 0), (9, 40), (50, 2))
    ]
    turns = [driver.add([*case[0], subject.boundary, *case[1]], 4, str(case), logprobs=20) for case in cases]
    driver.finish()
    for turn, case in zip(turns, cases, strict=True):
        subject.check(turn, *case)


def test_a_session_reuses_nothing_even_for_the_same_prompt(subject):
    driver, source = Driver(subject.runner), subject.tokens(30)
    for each in (source, source, [*source, 5, 6]):
        subject.check(driver.run([*each, subject.boundary], 3, logprobs=20), each)


def test_embeddings_replace_the_encoders_own_in_any_chunk(subject):
    source, table = subject.tokens(12), subject.model.get_encoder().get_input_embeddings()
    pages = Driver(subject.runner).cache.acquire([*source, subject.boundary], CacheKey(b"", "s")).pages
    with torch.no_grad():
        embeddings = table(torch.tensor([source]))
    embeddings[0, [1, 7]] = vectors = torch.randn(2, 32)
    subject.runner.submit([Segment(source[:5], 0, pages, 0, embeddings={1: vectors[0].numpy()})])
    rest = Segment([*source[5:], subject.boundary], 5, pages, embeddings={2: vectors[1].numpy()})
    expected = subject.cold(source, [], inputs_embeds=embeddings)[-1:]
    np.testing.assert_allclose(subject.runner.submit([rest]).collect(), expected, atol=2e-4)


def test_a_fork_goes_its_own_way_and_outlives_its_source(subject):
    runner, source = subject.runner, subject.tokens(10)
    cache, prompt = Driver(runner).cache, [*source, subject.boundary, 7]
    allocation = cache.acquire(prompt, CacheKey(b"", "s"))
    runner.submit([Segment(prompt, 0, allocation.pages)])
    twin = cache.fork(allocation, 12)
    rows = runner.submit([Segment([8], 12, allocation.pages), Segment([9], 12, twin.pages)]).collect()
    cache.release(allocation, [*prompt, 8])
    rows = [*rows, *runner.submit([Segment([5], 13, twin.pages)]).collect()]
    expected = [subject.cold(source, target)[-1] for target in ([7, 8], [7, 9], [7, 9, 5])]
    np.testing.assert_allclose(rows, expected, atol=2e-4)


def test_memory_is_as_accounted_and_is_shared_by_forks_and_freed_at_the_end(tmp_path):
    subject = Subject(tmp_path, "t5")
    runner, prompt = subject.runner, [*subject.tokens(150), subject.boundary, *subject.tokens(20)]
    cache, before = Driver(runner).cache, tensor_bytes()
    allocation = cache.acquire(prompt, CacheKey(b"", "s"))
    runner.submit([Segment(prompt, 0, allocation.pages)])
    accounted, twin = cache.allocated * runner.token_bytes, cache.fork(allocation, len(prompt))
    assert 0.9 * accounted < tensor_bytes() - before <= accounted
    cache.release(allocation, prompt)
    cache.release(twin, prompt)
    assert tensor_bytes() == before


@pytest.mark.parametrize(
    ("failure", "reason"), [(ZeroDivisionError(), "error"), (torch.OutOfMemoryError("out of memory"), "length")]
)
def test_a_forward_pass_that_raises_halfway_leaves_nothing_half_written(tmp_path, failure, reason):
    subject, failures = Subject(tmp_path, "t5"), iter([False, False, True])

    def fail_once(*_):
        if next(failures, False):
            raise failure

    subject.runner._model.decoder.block[1].register_forward_pre_hook(fail_once)
    driver, source = Driver(subject.runner), subject.tokens(30)
    first, second = (driver.run([*source, subject.boundary], 5, logprobs=20) for _ in range(2))
    subject.check(second, source)
    assert (first.reason, first.tokens) == (reason, second.tokens[: len(first.tokens)])
    assert driver.cache.allocated == 0


def test_auto_is_float32_on_a_cpu_without_a_warning_and_int8_is_refused(tmp_path, caplog):
    save_tiny_seq2seq(tmp_path, "t5")
    runner = open_runner(tmp_path)
    assert (runner.name, runner.precision) == ("stock", "float32")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with pytest.raises(StartupError, match=r"--precision int8 .* encoder-decoder"):
        open_runner(tmp_path, "int8")


def test_a_runner_that_disagrees_with_the_plain_forward_pass_does_not_start(tmp_path, monkeypatch):
    save_tiny_seq2seq(tmp_path, "t5")
    monkeypatch.setattr(seq2seq, "model_input", lambda _model, ids, _batch: {"input_ids": ids.flip(1)[:, :9]})
    with pytest.raises(StartupError, match="differ from the stock forward pass"):
        open_runner(tmp_path)
