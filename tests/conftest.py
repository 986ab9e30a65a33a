import threading

import pytest
from huggingface_hub import constants, hf_api
from hypothesis import settings

from tests.support.flock import FLAGS, SIZE, Flock
from tests.support.hub import Hub
from tests.support.needs import missing
from tests.support.redis_server import RedisServer
from tests.support.starter import server_starter

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def no_ollama_models(tmp_path_factory):
    """Keeps the developer's own out of every list of models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        yield


@pytest.fixture
def redis_server(tmp_path_factory):
    if not RedisServer.program:
        missing("redis-server is not installed")
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture(params=["sqlite", "redis"])
def each_store(request):
    """The settings that select each store."""
    return {"redis_url": request.getfixturevalue("redis_server").url} if request.param == "redis" else {}


@pytest.fixture
async def start_server(tmp_path, caplog):
    async with server_starter(tmp_path, caplog) as start:
        yield start


@pytest.fixture
async def server(start_server, each_store):
    """A server on each store, slow enough for a test to act in the middle of a reply."""
    return await start_server(delay=0.001, **each_store)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hugging Face Hub on loopback, which the real client talks to."""
    with Hub() as hub:
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def start_flock(start_server, hub):
    """Starts a server with memory for `room` parrots. It looks their configs up on the empty hub."""

    async def start(room=100, delay=0.0, **changes):
        flock = Flock(delay)
        server = await start_server(load=flock.load, model_memory=room * SIZE, **FLAGS | changes)
        await server.backend.loading
        server.flock = flock
        return server

    return start


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Its folder, and the model as transformers runs it."""
    from tests.support.models import save_tiny_model  # which imports torch

    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder, "llama")


@pytest.fixture
def start_tiny(start_server, tiny_llama):
    from warmchat.serving.load.loading import load_model

    async def start(**changes):
        given = {"model": str(tiny_llama[0]), "precision": "float32", "device": "cpu", "threads": 1}
        server = await start_server(load=load_model, **given | changes)
        await server.backend.loading
        return server

    return start
