"""`--draft-model auto`, with tiny models in the place of both."""

import asyncio
import logging
import threading
import time

import pytest

from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.serving.load import draft, runner_loading
from warmchat.serving.load.draft import AUTO_BYTES


@pytest.fixture
def start_auto(start_tiny, tiny_llama, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "warmchat")
    monkeypatch.setattr(draft, "AUTO_DRAFT_MODEL", str(tiny_llama[0]))
    monkeypatch.setattr(draft, "MIN_TARGET_BYTES", 0)
    monkeypatch.setattr(draft, "MAX_STEP_COST", 1000)
    return lambda **changes: start_tiny(**{"precision": "int8"} | changes)


async def test_it_loads_once_the_server_is_ready_and_changes_no_reply(start_auto, monkeypatch, caplog):
    gate, find = threading.Event(), runner_loading.find_checkpoint
    monkeypatch.setattr(runner_loading, "find_checkpoint", lambda *given, **more: gate.wait() and find(*given, **more))
    server = await start_auto(model_memory="1GB")
    wire, options = await Wire.open(server), {"temperature": 1, "seed": 1}
    try:
        before = await wire.turn("hello", options=options)
    finally:
        gate.set()
    await until(lambda: "The draft model is ready" in caplog.text)
    assert "loading in the background" in server.generator.model.notes["draft"]
    assert server.backend.first_model.memory > AUTO_BYTES
    assert (await wire.turn("hello", parent="root", options=options))["content"] == before["content"]


@pytest.mark.parametrize("changes", [{"draft_model": "none"}, {"precision": "float32"}, {"model_memory": "100MB"}])
async def test_it_is_not_loaded_if_it_is_switched_off_cannot_gain_or_has_no_room(start_auto, changes):
    assert not (await start_auto(**changes)).generator.model.load_draft


async def test_a_small_model_gets_none(start_tiny):
    assert not (await start_tiny(precision="int8")).generator.model.load_draft


@pytest.mark.parametrize(
    ("setting", "value", "logged"),
    [("AUTO_DRAFT_MODEL", "owner/absent", "n-gram lookup alone"), ("MAX_STEP_COST", 0, "is not used")],
)
async def test_the_server_goes_on_without_one_that_is_missing_or_slow(
    start_auto, hub, monkeypatch, caplog, setting, value, logged
):
    monkeypatch.setattr(draft, setting, value)
    server = await start_auto()
    await until(lambda: logged in caplog.text)
    assert (await (await Wire.open(server)).turn("hello"))["reason"] in ("stop", "length")


async def test_closing_waits_for_the_load_to_stop(start_auto, monkeypatch):
    stages = []

    def slow_load(target, settings, device_turn, progress):
        stages.append("working")
        try:
            while True:
                time.sleep(0.3)
                progress("Packing", 0, 0)
        finally:
            stages.append("stopped")

    monkeypatch.setattr(draft, "load_auto_draft", slow_load)
    server = await start_auto()
    await until(lambda: stages)
    await asyncio.to_thread(server.generator.close)
    assert stages == ["working", "stopped"]
