"""`ollama:NAME:TAG` opens a model in Ollama's folder, with what its Modelfile set."""

import hashlib
import json
import re
from datetime import date

import pytest

from tests.models.gguf.test_projector import save_gemma, save_projector
from tests.support.gguf_files import save_tiny_gguf
from tests.support.loading import find, load
from tests.support.models import CONTEXT, save_tiny_model
from tests.support.tokenizers import CHATML
from warmchat.errors import StartupError
from warmchat.models.files.on_disk import downloaded_names
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.messages import Message
from warmchat.protocol.options import Options
from warmchat.serving.pool.allowed import AllowedModels
from warmchat.settings import Settings

LIBRARY = "registry.ollama.ai/library"
NO_JINJA = {"tokenizer.chat_template": None}


@pytest.fixture
def create(tmp_path, monkeypatch):
    """Writes a manifest and its blobs. A layer is a file's path, a text, or what goes into JSON."""
    monkeypatch.setenv("OLLAMA_MODELS", str(folder := tmp_path / "ollama"))
    (folder / "blobs").mkdir(parents=True)
    save_tiny_gguf(tiny := tmp_path / "files/tiny.gguf")

    def blob(value):
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        content = value.read_bytes() if hasattr(value, "read_bytes") else text.encode()
        digest = hashlib.sha256(content).hexdigest()
        (folder / f"blobs/sha256-{digest}").write_bytes(content)
        return {"digest": f"sha256:{digest}", "size": len(content)}

    def create(place=f"{LIBRARY}/tiny/latest", config=(), **layers):
        given = {kind: value for kind, value in ({"model": tiny} | layers).items() if value is not None}
        listed = [{"mediaType": f"application/vnd.ollama.image.{kind}", **blob(given[kind])} for kind in given]
        (path := folder / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"schemaVersion": 2, "config": blob(dict(config)), "layers": listed}))
        return path

    return create


def test_a_name_has_ollamas_default_host_namespace_and_tag(create):
    places = {
        f"{LIBRARY}/tiny/latest": ["tiny:latest", "tiny", "library/tiny", "Tiny:LATEST"],
        f"{LIBRARY}/tiny/1.5b": ["tiny:1.5b", f"{LIBRARY}/tiny:1.5b"],
        "registry.ollama.ai/ada/tiny/latest": ["ada/tiny:latest", "ada/tiny"],
        "hf.co/ada/tiny-GGUF/Q8_0": ["hf.co/ada/tiny-GGUF:Q8_0", "https://hf.co/ada/tiny-gguf:q8_0"],
    }
    for place in places:
        create(place, system=place)
    for place, names in places.items():
        assert {find(f"ollama:{name}").container.preamble[0]["content"] for name in names} == {place}
    assert {f"ollama:{names[0]}" for names in places.values()} <= set(downloaded_names())


def test_the_users_folder_is_the_default(create, tmp_path, monkeypatch):
    create()
    (tmp_path / ".ollama").mkdir()
    (tmp_path / "ollama").rename(tmp_path / ".ollama/models")
    with pytest.raises(StartupError, match=r"Ollama has no models in .*ollama: set OLLAMA_MODELS"):
        find("ollama:tiny")
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert find("ollama:tiny").config.model_type == "llama"


@pytest.mark.parametrize(
    ("name", "layers", "words"),
    [
        ("tiny:9b", {}, "run ollama pull tiny:9b, or choose from 'ollama:tiny:latest'"),
        ("../../tiny", {}, "is not a name of Ollama's"),
        ("tiny", {"adapter": "weights"}, "has a LoRA adapter"),
        ("tiny", {"model": None}, "runs in Ollama's cloud"),
        ("tiny", {"model": None, "tensor": "weights"}, "Ollama's MLX engine"),
    ],
)
def test_what_cannot_be_opened_is_refused_with_the_reason(create, name, layers, words):
    create(**layers)
    with pytest.raises(StartupError, match=words):
        find(f"ollama:{name}")


def test_a_damaged_manifest_opens_nothing(create, tmp_path):
    manifest = create(params={"temperature": 0})
    next(blob for blob in (tmp_path / "ollama/blobs").iterdir() if blob.read_bytes().startswith(b'{"temp')).unlink()
    with pytest.raises(StartupError, match=r"lacks .*sha256-.*: run ollama pull tiny$"):
        find("ollama:tiny")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "../../files/tiny.gguf"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    with pytest.raises(StartupError, match="a SHA-256 digest"):
        find("ollama:tiny")


def test_the_modelfiles_parameters_are_defaults_that_flags_override(create, tmp_path, caplog):
    given = {"temperature": 0.2, "top_k": 20, "repeat_penalty": 1.1, "num_predict": -1, "num_ctx": 300, "num_gpu": 9}
    create(params=given | {"stop": ["<|im_start|>", "User:"], "mirostat": 2, "typical_p": 1, "top_p": 7})
    model = load("ollama:tiny", tmp_path / "cache")
    expected = {"temperature": 0.2, "top_k": 20, "repetition_penalty": 1.1, "penalty_last_n": 64, "stop": ["User:"]}
    assert model.defaults.given() == expected | {"draft_tokens": 15}
    assert (model.context, model.end_tokens) == (300, {2, 3})
    ignored = [record.getMessage()[:33] for record in caplog.records if "Ignoring" in record.message]
    assert ignored == ["Ignoring the parameter 'mirostat'", "Ignoring 7 in the model's paramet"]
    flagged = load("ollama:tiny", tmp_path / "cache", context=200, default_options={"temperature": 1})
    assert (flagged.context, flagged.defaults.temperature, flagged.defaults.top_k) == (200, 1, 20)
    create(params={"num_ctx": 10**6})
    assert load("ollama:tiny", tmp_path / "cache").context == CONTEXT


def test_a_chat_opens_with_the_modelfiles_messages_and_may_replace_its_system_prompt(create, tmp_path):
    create(system="Be Mario.", messages=[{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}])
    prompts = load("ollama:tiny", tmp_path / "cache").prompts

    def contents(*messages):
        path = [Message(id=text, parent="", turn="", role=role, content=text) for role, text in messages]
        prompt = prompts.build(path, Options(), date.today(), TokenizerCache())
        return re.findall(r"(\w+)\n(.*)<\|im_end\|>", prompt.text)

    rest = [("user", "2+2?"), ("assistant", "4"), ("user", "Hi")]
    assert contents(("user", "Hi")) == [("system", "Be Mario."), *rest]
    assert contents(("system", "Be Luigi."), ("user", "Hi")) == [("system", "Be Luigi."), *rest]


def test_the_projector_is_a_layer_of_its_own(create, tmp_path):
    create(model=save_gemma(tmp_path / "gemma/model"), projector=(projector := save_projector(tmp_path / "gemma/eye")))
    assert find("ollama:tiny").container.projector.read_bytes() == projector.read_bytes()


@pytest.mark.parametrize("sign", [{"template": "[INST] {{ .Prompt }} [/INST]"}, {"config": {"renderer": "gemma"}}])
def test_a_chat_model_without_jinja_is_told_whose_template_to_take(create, tmp_path, sign):
    save_gemma(path := tmp_path / "gemma/base", metadata=NO_JINJA | {"general.name": "base"})
    create(model=path, **sign)
    with pytest.raises(StartupError, match=r"Ollama's own kind cannot be run.*--chat-template google/gemma-3-4b-it"):
        load("ollama:tiny", tmp_path / "cache")


def test_the_template_may_be_another_models_and_is_downloaded_once(create, hub, tmp_path):
    save_tiny_gguf(path := tmp_path / "bare/model", metadata=NO_JINJA)
    create(model=path, template="{{ .System }} {{ .Prompt }}")
    save_tiny_model(original := tmp_path / "original", "llama")
    hub.publish("ada/tiny", original)
    for source in (str(original), "ada/tiny", "ada/tiny"):
        hub.requests.clear()
        assert load("ollama:tiny", tmp_path / "cache", chat_template=source).prompts.template.source == CHATML
    assert (sorted(hub.downloads), hub.requests) == (["chat_template.jinja", "tokenizer_config.json"], [])
    with pytest.raises(StartupError, match=r"--chat-template: ada/typo is not a file, and .* was not found"):
        load("ollama:tiny", tmp_path / "cache", chat_template="ada/typo")


def test_only_a_pattern_that_names_ollama_offers_its_models():
    assert "ollama:ada/tiny" not in AllowedModels(Settings(allow_model=["*/*"]))
    assert "ollama:tiny" not in AllowedModels(Settings(allow_model=["*"]))
    assert "ollama:tiny:1b" in AllowedModels(Settings(allow_model=["ollama:*"]))
