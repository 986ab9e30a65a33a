"""On a CPU, pages are written to disk between replies."""

import asyncio

import pytest

from tests.support.engines import Replica
from tests.support.pools import page_files
from tests.support.scripted import ScriptedRunner
from tests.support.servers import until
from warmchat.cache import tiers


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an engine, on which one session's reply has just ended and another's is running."""
    monkeypatch.setattr(tiers, "DISK_DELAY_SECONDS", 0)
    replicas = []

    def start(limit=3600, device="cpu"):
        monkeypatch.setattr(tiers, "POSTPONED_DISK_DELAY_SECONDS", limit)
        runner = ScriptedRunner()
        runner.device = device
        replicas.append(replica := Replica(tmp_path, runner, tokens=4096))
        running = replica.add([1], 500, "running")
        replica.step_until(replica.add(range(100, 140), 2, "ended"), 2)
        replica.step()
        return replica, running

    yield start
    replicas.pop().engine.close()


async def test_a_write_waits_until_no_reply_is_running(start, tmp_path):
    replica, running = start()
    await asyncio.sleep(0.2)
    assert not running.reason and not page_files(tmp_path)
    replica.finish()
    await until(lambda: any(path.parent.name == "ended" for path in page_files(tmp_path)))


@pytest.mark.parametrize("options", [{"limit": 0.05}, {"device": "cuda"}], ids=["after the limit", "beside a GPU"])
async def test_a_write_goes_ahead_during_a_reply(start, tmp_path, options):
    _, running = start(**options)
    await until(lambda: page_files(tmp_path))
    assert not running.reason


def test_a_deletion_does_not_wait_for_a_reply(start, tmp_path):
    replica, running = start()
    replica.flush()
    assert page_files(tmp_path)
    replica.forget("ended")
    assert not running.reason and not page_files(tmp_path)
