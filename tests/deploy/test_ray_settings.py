import pytest
import yaml

from tests.support.ray_cluster import CONFIG
from warmchat.app import create_app
from warmchat.errors import StartupError
from warmchat.ray_serve.configuring import replica_settings

REDIS = {"WARMCHAT_REDIS_URL": "redis://127.0.0.1:1/0"}


def test_the_file_wins_over_variables_which_win_over_the_assigned_cpus():
    variables = REDIS | {"WARMCHAT_LEASE": "9s", "WARMCHAT_API_KEY": "a=1 b=2", "WARMCHAT_JWT_SECRET": ""}
    settings = replica_settings({"lease": "2s"}, variables | {"WARMCHAT_NO_READ_AHEAD": "1"}, "0.0.0.0", 3.0)
    assert (settings.lease, settings.api_key, settings.jwt_secret) == (2, ["a=1", "b=2"], None)
    assert (settings.no_read_ahead, settings.threads) == (True, 3)
    assert replica_settings({}, REDIS | {"WARMCHAT_THREADS": "5"}, "0.0.0.0", 3.0).threads == 5
    assert replica_settings({"redis_url": "redis://127.0.0.1:1/0"}, {}, "0.0.0.0", 0.5).threads == 1


@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        ({}, {}, "WARMCHAT_REDIS_URL"),
        ({"host": "127.0.0.1"}, REDIS, "under http_options"),
        ({"kv_memory": "much"}, REDIS, "kv-memory: expected a size"),
        ({"api_key": ["a=1"]}, REDIS, "set it as WARMCHAT_API_KEY"),
        ({"jwt_secret": "s" * 32}, REDIS, "set it as WARMCHAT_JWT_SECRET"),
        ({"redis_url": "redis://:secret@127.0.0.1:1/0"}, {}, "set it as WARMCHAT_REDIS_URL"),
        ({"modle": "x"}, REDIS, "modle"),
    ],
)
def test_a_fault_in_the_settings_is_named(arguments, variables, complaint):
    with pytest.raises(StartupError, match=complaint):
        replica_settings(arguments, variables, "0.0.0.0", 1)


def test_the_shipped_file_needs_auth_whatever_host_a_variable_names():
    config = yaml.safe_load(CONFIG.read_text())
    arguments, host = config["applications"][0]["args"], config["http_options"]["host"]
    with pytest.raises(StartupError, match="open to other machines"):
        create_app(replica_settings(arguments, REDIS | {"WARMCHAT_HOST": "127.0.0.1"}, host, 1))
