import random

import pytest
import torch

from tests.support.engines import Driver
from tests.support.models import VOCABULARY, open_runner, save_tiny_model
from tests.support.scripted import ScriptedRunner
from warmchat.engine.beams import BeamSearch
from warmchat.runners.interface import OutOfMemory

ENDS = list(range(3, 30))  # several, or a random model would hardly ever end a reply


def prompt(seed, length=40):
    return random.Random(seed).choices(range(30, VOCABULARY), k=length)


def generated(model, tokens, count, **options):
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": ENDS, "use_cache": False} | options
    return model.generate(torch.tensor([tokens]), **options)[0, len(tokens) :].tolist()


@pytest.fixture(scope="module")
def llama(tiny_llama):
    return tiny_llama[1], open_runner(tiny_llama[0], "float32", threads=1)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_searches_in_one_batch_equal_generate(architecture, tmp_path):
    model = save_tiny_model(tmp_path, architecture)
    driver = Driver(open_runner(tmp_path, "float32", threads=1))
    cases = [(2, 1.0), (3, 0.0), (4, 2.0), (5, -0.5), (4, 1.0), (3, 0.7)]
    searches = [
        driver.add(prompt(seed), 14, str(seed), ends=ENDS, search=BeamSearch(*case)) for seed, case in enumerate(cases)
    ]
    plain = driver.run(prompt(9), 14, ends=ENDS)
    for seed, ((beams, penalty), search) in enumerate(zip(cases, searches, strict=True)):
        assert search.tokens == generated(model, prompt(seed), 14, num_beams=beams, length_penalty=penalty)
    assert {search.reason for search in searches} == {"stop", "length"}
    assert plain.tokens == generated(model, prompt(9), 14)
    assert driver.cache.allocated == 0


def test_beams_share_pages_stream_what_they_agree_on_and_leave_the_winner_warm(llama):
    model, runner = llama
    driver, tokens = Driver(runner), prompt(1, 300)
    search, held, emitted = driver.add(tokens, 30, search=BeamSearch(4, 1), logprobs=0), [], []
    while driver.step():
        held.append(driver.cache.allocated)
        emitted.append(len(search.tokens))
    assert max(held) < 2 * len(tokens)
    assert 0 < emitted[-2] < emitted[-1] == 30
    with torch.no_grad():
        scores = model(torch.tensor([tokens + search.tokens])).logits[0, len(tokens) - 1 : -1].log_softmax(-1)
    expected = scores[range(30), search.tokens].tolist()
    assert [choice.logprob for choice in search.choices] == pytest.approx(expected, abs=1e-3)
    following = [*tokens, *search.tokens, 20, 21]
    follow_up = driver.run(following, 5, ends=ENDS)
    assert follow_up.cached == len(following) - 3
    assert follow_up.tokens == generated(model, following, 5)


def test_a_cancelled_search_keeps_what_was_agreed_and_frees_its_pages(llama):
    driver = Driver(llama[1])
    whole = driver.run(prompt(2), 40, "a", search=BeamSearch(3, 1))
    search = driver.add(prompt(2), 40, "b", search=BeamSearch(3, 1))
    while not search.tokens:
        driver.step()
    search.criterion.interrupt()
    driver.step()
    assert (search.reason, driver.cache.allocated) == ("cancelled", 0)
    assert search.tokens == whole.tokens[: len(search.tokens)] != whole.tokens


def test_a_search_that_is_run_again_emits_only_the_rest(llama):
    driver = Driver(llama[1])
    whole = driver.run(prompt(3), 20, search=BeamSearch(3, 1)).tokens
    assert driver.run(prompt(3), 20, search=BeamSearch(3, 1, emitted=whole[:7])).tokens == whole[7:]
    contradicted = driver.run(prompt(3), 20, search=BeamSearch(3, 1, emitted=[whole[0] + 1]))
    assert (contradicted.tokens, contradicted.reason) == ([], "cancelled")


def test_searches_that_evict_each_other_still_equal_generate(llama):
    model, runner = llama
    driver = Driver(runner, tokens=8 * runner.open_cache(1 << 20).memory.page_size)
    searches = [driver.add(prompt(seed), 12, str(seed), ends=ENDS, search=BeamSearch(4, 1)) for seed in range(3)]
    driver.finish()
    assert [each.tokens for each in searches] == [generated(model, prompt(seed), 12, num_beams=4) for seed in range(3)]
    assert driver.cache.allocated == 0


def test_a_search_that_cannot_fit_even_alone_ends_at_its_length(llama):
    driver = Driver(llama[1], tokens=128)
    search = driver.run(prompt(4), 40, search=BeamSearch(16, 1))
    assert search.reason == "length" and 0 < len(search.tokens) < 40
    assert driver.cache.allocated == 0


def test_a_search_whose_step_never_fits_ends_with_an_error():
    class Small(ScriptedRunner):
        def submit(self, batch):
            if len(batch) > 3:
                raise OutOfMemory("scripted")
            return super().submit(batch)

    assert Driver(Small()).run(range(10), 40, search=BeamSearch(4, 1)).reason == "error"
