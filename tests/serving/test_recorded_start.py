"""A later start takes what the first one found out, unless anything has changed that could change that."""

import os
import time
from pathlib import Path

import psutil
import pytest
from PIL import Image

from tests.support.draft_heads import save_assistant, save_with_mtp
from tests.support.gguf_files import save_tiny_gguf
from tests.support.gguf_hybrids import save_hybrid
from tests.support.image_models import ImageModel, content_of
from tests.support.loading import edit_json, find, set_free_memory
from tests.support.models import save_tiny_model
from tests.support.servers import ServerProcess, until
from tests.support.wire import Wire
from warmchat import app
from warmchat.commands import pull
from warmchat.errors import StartupError
from warmchat.models.files import fingerprint, versions
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.serving.load import draft, loading, record_key, recorded_start, runner_loading
from warmchat.serving.load.recorded_start import load_recorded
from warmchat.settings import Settings

SAMPLED = {"temperature": 1, "seed": 1, "logprobs": 3, "max_tokens": 12}
PICTURE = Image.radial_gradient("L").convert("RGB").resize((40, 24))


def save(kind, folder):
    """Returns the value of --model."""
    if kind == "gguf":
        folder.mkdir()
        save_tiny_gguf(folder / "tiny.gguf")
        return folder / "tiny.gguf"
    if kind == "qwen4 gguf":
        folder.mkdir()
        save_hybrid(folder / "tiny.gguf", "qwen4_moe_text")
        return folder / "tiny.gguf"
    if kind == "prediction layer":
        return save_with_mtp(folder)
    if kind == "assistant":
        save_assistant(folder.with_name("tiny-assistant"), save_tiny_model(folder, "gemma4_text").config)
    elif kind == "images":
        ImageModel(folder, "qwen3_5")
    else:
        save_tiny_model(folder, kind)
    return folder


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLE_SECONDS", 0)


@pytest.fixture
def start(start_server, tmp_path, settled):
    async def start(model, **changes):
        given = {"model": str(model), "device": "cpu", "threads": 1, "data_dir": tmp_path / f"data{time.time_ns()}"}
        server = await start_server(load=app._load_model, **given | changes)
        await server.backend.loading
        return server

    return start


def forbid_checkpoints(monkeypatch):
    for module in (loading, runner_loading):
        monkeypatch.setattr(module, "find_checkpoint", None)


async def what_it_does(server, content):
    wire, model = await Wire.open(server), server.generator.model
    reply = await wire.turn(content, options=SAMPLED)
    scores = [score for event in wire.events for score in event.get("tokens", ())]
    details = await server.backend.catalogue.details(model.name)
    assert scores and details.parameters
    return (
        reply["content"],
        reply["usage"]["prompt_tokens"],
        scores,
        model.notes,
        model.banner(),
        details,
        model.defaults,
    )


@pytest.mark.parametrize(
    "kind",
    ["gguf", "gemma2", "granitemoehybrid", "qwen4_moe_text", "qwen4 gguf", "prediction layer", "assistant", "images"],
)
async def test_a_later_start_serves_the_same_model_without_its_checkpoint(start, tmp_path, monkeypatch, kind):
    model, content = save(kind, tmp_path / "tiny"), content_of([PICTURE, "What?"]) if kind == "images" else "Hello"
    first = await what_it_does(await start(model), content)
    forbid_checkpoints(monkeypatch)
    later = await start(model)
    assert await what_it_does(later, content) == first
    assert bool(later.generator.model.head) == (kind in ("prediction layer", "assistant"))


async def test_the_automatic_draft_model_has_a_record_of_its_own(start, tmp_path, monkeypatch):
    model = save("llama", tmp_path / "tiny")
    for name, value in {"AUTO_DRAFT_MODEL": str(model), "MIN_TARGET_BYTES": 0, "MAX_STEP_COST": 1000}.items():
        monkeypatch.setattr(draft, name, value)
    for _ in range(2):
        server = await start(model)
        await until(lambda server=server: server.generator._draft)
        assert server.generator._draft.runner.precision == "int4"
        forbid_checkpoints(monkeypatch)


async def test_an_image_is_refused_if_the_files_have_changed_since_the_start(start, tmp_path):
    await start(model := save("images", tmp_path / "tiny"))
    wire = await Wire.open(await start(model))
    edit_json(model / "config.json", changed=True)
    assert "restart the server" in (await wire.refused(content_of([PICTURE])))["message"]
    assert (await wire.turn("Hello", options=SAMPLED))["reason"] != "error"


class Recorded:
    """A tiny model that has been loaded once."""

    def __init__(self, folder):
        self.model, self.cache = save("llama", folder / "tiny"), folder / "cache"
        self.close(loading.load_model(self.settings(), lambda *_: None))
        (self.record,) = self.cache.glob("packed/*/start-*")

    def settings(self, **changes):
        given = {"device": "cpu", "threads": 1, "kv_memory": "4MB", "disk_cache": 0, "cache_dir": self.cache}
        return Settings(model=str(self.model), **given | changes)

    def close(self, model):
        if model:
            model.cache.close()
            model.runner.close()
        return model

    def again(self, **changes):
        return self.close(load_recorded(self.settings(**changes), lambda *_: None, None))


@pytest.fixture
def recorded(tmp_path, settled):
    recorded = Recorded(tmp_path)
    assert recorded.again()
    return recorded


def flip_a_bit(path):
    """In place, and with its modification time put back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "weights": lambda each, _: flip_a_bit(each.model / "model.safetensors"),
    "a new template": lambda each, _: (
        (each.model / "additional_chat_templates").mkdir()
        or (each.model / "additional_chat_templates" / "tool_use.jinja").write_text("{{ messages }}")
    ),
    "sampling defaults": lambda each, _: edit_json(each.model / "generation_config.json", top_k=3),
    "packed weights": lambda each, _: flip_a_bit(each.record.with_name("weights.bin")),
    "a packed file that is gone": lambda each, _: each.record.with_name("vectors.npy").unlink(),
    "the record": lambda each, _: flip_a_bit(each.record),
    "a record that is cut short": lambda each, _: os.truncate(each.record, 100),
    "the code": lambda each, patch: patch.setattr(versions, "PACKAGE", Path(__file__).parent),
    "a library": lambda _, patch: patch.setattr(versions.metadata, "version", lambda _: "99"),
    "the CPU": lambda _, patch: patch.setattr(record_key, "HOST", "another"),
    "too little memory": lambda _, patch: set_free_memory(patch, 1000),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_voids_the_record(recorded, monkeypatch, change):
    CHANGES[change](recorded, monkeypatch)
    assert not recorded.again()


def test_only_the_flags_that_decide_what_is_loaded_void_it(recorded):
    assert recorded.again(context=64, system_prompt="Be brief.", chat_template="plain").context == 64
    for changes in ({"precision": "float32"}, {"threads": 2}, {"device": "cuda"}, {"draft_model": str(recorded.model)}):
        assert not recorded.again(**changes)


def test_int8_kv_has_its_own_record_and_kv_files_and_twice_the_tokens(recorded):
    assert not recorded.again(kv_precision="int8")
    first = recorded.close(loading.load_model(recorded.settings(kv_precision="int8"), lambda *_: None)).cache
    usual, later = recorded.again().cache, recorded.again(kv_precision="int8").cache
    assert later.memory.layout == first.memory.layout != usual.memory.layout
    assert later.capacity == first.capacity == pytest.approx(2 * usual.capacity, rel=0.07)
    with pytest.raises(StartupError, match=r"--kv-precision int8 needs .* fused CPU runner, but .* in float32"):
        loading.load_model(recorded.settings(kv_precision="int8", precision="float32"), lambda *_: None)


def test_a_load_that_warns_is_not_recorded_and_neither_are_files_that_may_still_change(tmp_path, monkeypatch, caplog):
    save_tiny_gguf(model := save("gguf", tmp_path / "tiny"), kinds=("Q8_0",))
    for seconds, precision in ((3600, "auto"), (0, "int4")):
        monkeypatch.setattr(fingerprint, "SETTLE_SECONDS", seconds)
        given = Settings(model=str(model), device="cpu", precision=precision, cache_dir=tmp_path, kv_memory="4MB")
        Recorded.close(None, loading.load_model(given, lambda *_: None))
    assert "already quantised" in caplog.text and not list(tmp_path.glob("packed/*/start-*"))


def test_the_start_after_a_pull_is_a_later_one(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLE_SECONDS", 3600)
    monkeypatch.setattr(pull, "start_logging", lambda *_: None)
    for name, value in {"AUTO_DRAFT_MODEL": "org/draft", "MIN_TARGET_BYTES": 0, "MAX_STEP_COST": 1000}.items():
        monkeypatch.setattr(draft, name, value)
    for name in ("org/tiny", "org/draft"):
        hub.publish(name, save("llama", tmp_path / name))
    settings = Settings(model="org/tiny", device="cpu", threads=1, cache_dir=tmp_path / "cache")
    pull.pull(settings)
    forbid_checkpoints(monkeypatch)
    model = load_recorded(settings, lambda *_: None, None)
    model.load_draft(lambda *_: None).close()
    assert Recorded.close(None, model).prompts.template.source == load_tokenizer(find("org/tiny")).chat_template


def test_costs_that_were_measured_on_a_busy_machine_are_measured_again(recorded, monkeypatch):
    before = recorded.record.read_bytes()
    monkeypatch.setattr(recorded_start, "time_one_token", lambda *_: 1000.0)
    assert recorded.again().step_time == 1000 and recorded.record.read_bytes() == before
    monkeypatch.setattr(recorded_start, "time_one_token", lambda *_: 0.0)
    assert recorded.again().step_time > 0 and recorded.record.read_bytes() != before


@pytest.mark.long
async def test_a_later_start_of_the_real_server_never_loads_torch(tmp_path):
    model = save("qwen4_moe_text", tmp_path / "tiny")  # which also reads rows from its own files
    time.sleep(fingerprint.SETTLE_SECONDS)
    flags, has_torch = ("--model", model, "--device", "cpu"), []
    for fresh_starts in (0, 1):
        with ServerProcess(tmp_path, *flags, fresh_starts=fresh_starts) as server:
            wire = await Wire.open(server)
            assert (await wire.turn("Hello", options=SAMPLED | {"json_schema": {"type": "string"}}))[
                "reason"
            ] != "error"
            has_torch.append(any("libtorch" in each.path for each in psutil.Process(server.process.pid).memory_maps()))
    assert has_torch == [True, False]
