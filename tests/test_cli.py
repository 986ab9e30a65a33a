"""A start that cannot work says why in one line."""

import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.support.models import save_tiny_model
from tests.support.redis_server import free_port
from tests.support.servers import REPOSITORY
from warmchat import cli, serve
from warmchat.errors import StartupError
from warmchat.serving import local_model
from warmchat.serving.load.loading import load_model
from warmchat.settings import Settings


def only_complaint(tmp_path, *flags, **environment):
    command = [sys.executable, "-m", "warmchat", "serve", "--port", "0", "--data-dir", tmp_path, *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)
    (line,) = (line for line in result.stderr.splitlines() if not line.endswith("..."))
    assert (result.returncode, result.stdout) == (1, "")
    return line


def test_a_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use; choose another --port" in only_complaint(tmp_path, "--port", taken.getsockname()[1])


def test_an_unreachable_redis(tmp_path):
    port = free_port()
    assert f"cannot use Redis, 127.0.0.1:{port}" in only_complaint(tmp_path, "--redis-url", f"redis://127.0.0.1:{port}")


def test_a_wrong_model_name(tmp_path):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        line = only_complaint(tmp_path, "--model", "no/such", HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}")
        hub.shutdown()
    assert "'no/such' was not found on Hugging Face" in line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kv-memory", "lots"], "--kv-memory: expected a size"),
        (["--precision", "int3"], "--precision: Input should be 'auto'"),
        (["--port", "http"], "--port: Input should be a valid integer"),
        (["--allow-origin", "example.com"], "--allow-origin: expected an origin"),
        (["--default-options", '{"temp": 1}'], "did you mean 'temperature'"),
        (["--host", "192.0.2.1"], "--no-auth"),
    ],
)
def test_a_bad_flag_is_named(flags, words):
    result = CliRunner().invoke(cli.app, ["serve", *flags])
    assert (result.exit_code, result.output.count("\n"), words in result.output) == (1, 1, True)


def test_each_flag_is_also_a_variable_and_the_flag_wins(monkeypatch):
    served = []
    monkeypatch.setattr(serve, "serve", lambda app, settings: served.append(settings))
    variables = {"WARMCHAT_KV_MEMORY": "1.5GB", "WARMCHAT_PORT": "1", "WARMCHAT_API_KEY": "ann=a bob=b"}
    CliRunner().invoke(cli.app, ["serve", "--port", "2", "--session-ttl", "2h"], env=variables)
    CliRunner().invoke(cli.app, ["serve"], env={"WARMCHAT_NO_AUTH": "1"})
    assert served == [
        Settings(kv_memory=3 << 29, port=2, api_key=["ann=a", "bob=b"], session_ttl=7200),
        Settings(no_auth=True),
    ]


def test_the_docs_list_every_flag():
    documented = set(re.findall(r"^\| `--([a-z-]+)`", (REPOSITORY / "docs/server.md").read_text(), re.MULTILINE))
    assert documented == {name.replace("_", "-") for name in Settings.model_fields}


@pytest.fixture
def load_tiny(tmp_path):
    save_tiny_model(tmp_path, "llama")
    defaults = {"model": str(tmp_path), "device": "cpu", "cache_dir": tmp_path / "cache"}
    return lambda **changes: load_model(Settings(**defaults | changes), lambda *_: None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "./no/such/folder"}, "neither a folder nor"),
        ({"context": 5000}, "more than the 1024 tokens"),
        ({"context": 1000, "kv_memory": "64KB"}, "holds only 96 tokens: a context of 1000 needs --kv-memory 1MB"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"chat_template": "{{ broken"}, "chat template refused"),
    ],
)
def test_settings_that_do_not_fit_the_model(load_tiny, changes, words):
    with pytest.raises(StartupError, match=words):
        load_tiny(**changes)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "generation_config.json"])
def test_a_damaged_model_file_is_a_startup_error(load_tiny, tmp_path, name):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:50])
    with pytest.raises(StartupError, match=tmp_path.name):
        load_tiny()


def test_missing_weights_are_never_made_up(load_tiny, tmp_path):
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"lack model\.layers\.1\.mlp\.up_proj"):
        load_tiny()


def test_a_small_pool_cuts_the_context_and_says_so(load_tiny, caplog):
    assert load_tiny(kv_memory="64KB").context == 96
    assert "context is cut to the 96 tokens" in caplog.text


def test_the_models_generation_config_gives_defaults_under_the_servers(load_tiny, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "eos_token_id": [7, 8]}')
    model = load_tiny(default_options={"top_k": 5})
    assert (model.defaults.given(), model.end_tokens) == (
        {"temperature": 0.6, "top_k": 5, "draft_tokens": 15},
        {3, 7, 8},
    )


@pytest.mark.parametrize(("system", "says_so"), [("darwin", True), ("linux", False)])
async def test_only_on_a_mac_the_banner_says_that_the_gpu_is_not_in_use(start_server, monkeypatch, system, says_so):
    server = await start_server()
    monkeypatch.setattr(local_model, "sys", SimpleNamespace(platform=system))
    assert ("not in use" in serve._banner(server.backend, "here").get("GPU", "")) == says_so
