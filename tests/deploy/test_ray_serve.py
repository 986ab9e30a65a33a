from importlib.util import find_spec

import pytest

from tests.support.haproxy import HaProxy
from tests.support.needs import missing
from tests.support.ray_cluster import can_isolate, run_isolated
from tests.support.redis_server import RedisServer


@pytest.mark.long
def test_ray_serve_keeps_sessions_in_place_and_replies_whole(tmp_path):
    if not (find_spec("ray") and HaProxy.program and RedisServer.program):
        missing("the ray extra, haproxy or redis-server is not installed")
    if not can_isolate():
        missing("`unshare` and `ip` cannot make a network namespace here")
    assert run_isolated("tests.deploy.ray_story", tmp_path).returncode == 0
