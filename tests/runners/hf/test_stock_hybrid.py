"""Recurrent models on transformers' own code get saved states, sharing and tiers too."""

import random

import pytest

from tests.runners.test_architectures import Subject
from tests.support.engines import Driver
from tests.support.models import VOCABULARY
from warmchat.cache.disk.files import PageFiles

PROMPT = random.Random(0).choices(range(4, VOCABULARY), k=110)
BOUNDARIES = {"boundaries": (40, 70, 105)}


@pytest.fixture(scope="module", params=["qwen3_5_text", "lfm2", "granitemoehybrid with Mamba", "nemotron_h", "mamba2"])
def subject(request, tmp_path_factory):
    subject = Subject(tmp_path_factory.mktemp("model"), request.param, "stock", is_paged=True)
    subject.tolerance = 2e-3  # transformers scans in chunks, so its own sums depend on where a prompt is cut
    return subject


def test_a_follow_up_an_edit_and_another_session_resume_and_match_cold(subject):
    driver = Driver(subject.runner, states=12)
    first = subject.turn(driver, PROMPT, **BOUNDARIES)
    assert subject.turn(driver, [*PROMPT, *first.tokens, 5, 6], **BOUNDARIES).cached == 113
    assert subject.turn(driver, [*PROMPT[:80], 2, 2], **BOUNDARIES).cached == 64
    assert subject.turn(driver, [*PROMPT[:45], 2], session="other").cached == 32


def test_typing_after_a_pause_keeps_what_was_read_ahead(subject):
    driver = Driver(subject.runner, states=12)
    for typed, whole in [(PROMPT[:50], False), ([*PROMPT[:50], 2, 2], True), (PROMPT[:55], False)]:
        driver.prefetch(typed, whole=whole)
        driver.finish()
    assert subject.turn(driver, PROMPT).cached == 55


def test_a_restart_resumes_from_disk(subject, tmp_path):
    cached = []
    for _ in range(2):
        driver = Driver(subject.runner, states=12)
        pages, states = (
            PageFiles(tmp_path, each.layout, each.page_bytes)
            for each in (driver.cache.memory, driver.cache.saved_states.memory)
        )
        driver.cache.add_tiers(0, pages, 100, 128)
        driver.cache.saved_states.add_tiers(0, states, 100)
        cached.append(subject.turn(driver, PROMPT, **BOUNDARIES).cached)
        driver.cache.close()
    assert cached == [0, 96]
