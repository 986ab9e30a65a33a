"""What can be checked of the images and the Compose file with no Docker engine."""

import asyncio
import json
import re
import sys

import pytest
import yaml

from tests.support.redis_server import free_port
from tests.support.servers import REPOSITORY
from warmchat.api.auth import Auth
from warmchat.serving.outside.link import KEY_VARIABLE
from warmchat.settings import Settings

DOCKER = REPOSITORY / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text().replace("\\\n", " ")
COMPOSE = yaml.safe_load((DOCKER / "compose.yaml").read_text())


def instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)


@pytest.mark.parametrize("path", sorted(DOCKER.iterdir()), ids=lambda path: path.name)
def test_every_variable_is_a_setting(path):
    used = set(re.findall(r"WARMCHAT_(\w+)", path.read_text())) - {"SKIP_WEB"}  # the build's own
    used -= {KEY_VARIABLE.removeprefix("WARMCHAT_")}  # which has no flag
    assert {name.lower() for name in used} <= set(Settings.model_fields)


def test_composes_replicas_have_valid_settings_with_redis_and_auth():
    variables = dict(pair.split("=") for line in instructions("ENV") for pair in line.split())
    variables |= COMPOSE["services"]["replica"]["environment"]
    given = {
        name.removeprefix("WARMCHAT_").lower(): re.sub(r"\$\{.*?}", "secret", value)
        for name, value in variables.items()
        if name.startswith("WARMCHAT_") and value
    }
    settings = Settings(**given | {"api_key": given["api_key"].split()})
    assert settings.redis_url == "redis://:secret@redis:6379/0" and Auth(settings).required
    assert COMPOSE["services"]["proxy"]["environment"]["PROXY_REPLICAS"] == f"replica:{settings.port}"


def test_the_vllm_file_gives_both_sides_one_key_and_publishes_only_warmchat():
    services = yaml.safe_load((DOCKER / "compose.vllm.yaml").read_text())["services"]
    ours, engine = services["warmchat"]["environment"], services["vllm"]
    settings = Settings(engine=[ours["WARMCHAT_ENGINE"]], engine_wait=ours["WARMCHAT_ENGINE_WAIT"])
    assert settings.engine == ["http://vllm:8000"] and "ports" not in engine
    assert ours[KEY_VARIABLE].partition(":")[0] + "}" == engine["environment"]["VLLM_API_KEY"]


def test_all_that_the_build_copies_exists_and_is_let_into_its_context():
    sources = {name.rstrip("/") for line in instructions("COPY") if "--from" not in line for name in line.split()[:-1]}
    assert all((REPOSITORY / name).exists() for name in sources)
    assert sources == set(re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE))


async def test_the_health_check_passes_only_on_a_server_that_works(start_server, tmp_path):
    def fail(settings, progress, share=None):
        raise RuntimeError("scripted failure")

    async def check(port):
        [line] = instructions("HEALTHCHECK")
        _, *arguments = json.loads(line.partition("CMD ")[2])
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, env={"WARMCHAT_PORT": str(port)})
        return await process.wait()

    well, failed = await start_server(), await start_server(load=fail, data_dir=tmp_path / "other")
    await asyncio.wait([failed.backend.loading])
    assert [await check(port) for port in (well.port, failed.port, free_port())] == [0, 1, 1]
