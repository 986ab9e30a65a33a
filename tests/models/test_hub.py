"""Downloads from a Hub on loopback, through the real client."""

import shutil

import pytest
from huggingface_hub import constants

from tests.support.loading import edit_json, load, set_free_memory
from tests.support.lora import Adapter
from tests.support.models import save_tiny_model
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.locate import fetch_config, find_checkpoint, open_downloaded
from warmchat.models.tokenizer.loading import load_tokenizer

NAME = "owner/tiny"


@pytest.fixture
def source(tmp_path):
    save_tiny_model(tmp_path / "source", "llama")
    return tmp_path / "source"


@pytest.fixture
def hub(hub, source):
    hub.publish(NAME, source)
    return hub


def find(name=NAME, **options):
    return find_checkpoint(name, lambda *_: None, **options)


def weights_downloaded(hub):
    return [file for file in hub.downloads if file.endswith((".safetensors", ".bin"))]


def test_only_what_is_needed_is_downloaded(hub, source, tiny_llama):
    (source / "model.safetensors").unlink()
    tiny_llama[1].save_pretrained(source, max_shard_size="500KB")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    needed = {str(path.relative_to(source)) for path in source.rglob("*.*")}
    (source / "onnx").mkdir()
    for extra in ("consolidated.safetensors", "model_old.safetensors", "pytorch_model.bin", "onnx/config.json"):
        (source / extra).write_text(extra)
    hub.publish(NAME, source)
    assert load_tokenizer(find()).chat_template["tool_use"] == "{{ tools }}"
    assert set(hub.downloads) == needed


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_complete_cache_needs_no_network(hub, has_listing):
    folder = find().folder
    if not has_listing:
        shutil.rmtree(folder.parent.parent / "trees")
    hub.requests.clear()
    assert (find().folder, hub.requests) == (folder, [])


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("file", ["tokenizer.json", "config.json", "chat_template.jinja", "generation_config.json"])
def test_an_incomplete_cache_is_completed_from_its_own_commit(hub, source, file, has_listing):
    folder = find().folder
    (folder / file).resolve().unlink()
    (folder / file).unlink()
    if not has_listing:
        shutil.rmtree(folder.parent.parent / "trees")
    save_tiny_model(source, "qwen2")
    hub.publish(NAME, source)
    hub.downloads.clear()
    assert (find().folder, hub.downloads, (folder / file).exists()) == (folder, [file], True)


@pytest.mark.parametrize("has_listing", [True, False])
def test_without_the_hub_an_incomplete_cache_is_used_only_if_its_replies_would_be_right(
    hub, source, monkeypatch, has_listing
):
    (source / "train_results.json").write_text("{}")
    hub.publish(NAME, source)
    folder = find().folder
    hub.outage = 500
    (folder / "train_results.json").unlink()
    if not has_listing:
        shutil.rmtree(folder.parent.parent / "trees")
    assert find().folder == folder
    (folder / "generation_config.json").unlink()  # which has the end tokens
    with pytest.raises(StartupError, match=r"500.*the cache lacks generation_config\.json"):
        find()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"cannot download 'owner/tiny': .*500"):
        find()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="not fully downloaded, and HF_HUB_OFFLINE is set"):
        find()


def test_a_revision_pins_the_weights(hub, source, tmp_path):
    first, commit = Checkpoint("first", source).fingerprint, hub.publish(NAME, source, "v1")
    save_tiny_model(source, "qwen2")
    hub.publish(NAME, source)
    assert find().fingerprint == Checkpoint("second", source).fingerprint != first
    assert load(NAME, tmp_path / "cache", revision="v1").fingerprint == first
    hub.requests.clear()
    assert ({find(revision=revision).fingerprint for revision in ("v1", commit)}, hub.requests) == ({first}, [])


@pytest.mark.parametrize(
    ("name", "revision", "gated", "words"),
    [
        ("owner/typo", None, None, "'owner/typo' was not found on Hugging Face"),
        (NAME, "v9", None, "has no revision 'v9'"),
        (NAME, "0" * 40, None, "has no revision '0000"),
        (NAME, None, 401, "is gated: accept its licence at http.*/owner/tiny, and set HF_TOKEN"),
        (NAME, None, 403, "has no access yet: accept its licence at http.*/owner/tiny"),
    ],
)
def test_a_wrong_name_a_wrong_revision_and_a_licence_are_told_apart(hub, name, revision, gated, words):
    hub.gated[NAME] = gated
    with pytest.raises(StartupError, match=words):
        find(name, revision=revision)


def test_a_repository_with_only_pickles_is_refused_before_any_download(hub, source):
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    hub.publish(NAME, source)
    with pytest.raises(StartupError, match="only pickled weights"):
        find()
    assert hub.downloads == []


def test_a_model_too_big_for_memory_is_refused_before_its_weights_are_downloaded(hub, source, tmp_path, monkeypatch):
    edit_json(source / "config.json", hidden_size=8192, intermediate_size=28672, num_hidden_layers=80)
    hub.publish(NAME, source)
    set_free_memory(monkeypatch, 1 << 30)
    with pytest.raises(StartupError, match=r"owner/tiny does not fit in memory: it needs \d+\.\dGB at float32"):
        load(NAME, tmp_path / "cache")
    assert weights_downloaded(hub) == []


def test_a_draft_model_that_would_not_fit_is_not_downloaded(hub, source, tmp_path, monkeypatch):
    set_free_memory(monkeypatch, 1.5 * (source / "model.safetensors").stat().st_size)
    with pytest.raises(StartupError, match=r"with the draft model owner/tiny does not fit.* without --draft-model"):
        load(source, tmp_path / "cache", draft_model=NAME)
    assert weights_downloaded(hub) == []


def test_a_disk_too_small_is_found_before_the_download(hub, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=512 << 10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(StartupError, match=r"needs 1\.1MB of disk, but .*hub has 512KB free"):
        find()
    assert weights_downloaded(hub) == []


def test_an_adapter_brings_its_base_at_the_revision_that_it_names(hub, source, tmp_path):
    adapter = Adapter(save_tiny_model(source, "qwen2")).add_lora("q_proj")
    hub.publish(NAME, source, "v2")
    hub.publish("owner/adapter", adapter.save(tmp_path / "adapter", NAME, revision="v2"))
    merged = find("owner/adapter")
    assert merged.fingerprint == Checkpoint("beside", adapter.save(source, NAME, revision="v2")).fingerprint
    hub.requests.clear()
    assert (find("owner/adapter"), hub.requests) == (merged, [])
    with pytest.raises(StartupError, match="needs its base model: model 'owner/gone' was not found"):
        find(str(adapter.save(tmp_path / "adapter", "owner/gone")))


@pytest.mark.parametrize("name", [NAME, "owner/adapter"])
def test_a_model_can_be_looked_at_without_downloading_its_weights(hub, source, tmp_path, name):
    model = save_tiny_model(source, "llama")
    hub.publish(NAME, source)
    hub.publish("owner/adapter", Adapter(model).add_lora("q_proj").save(tmp_path / "adapter", NAME))
    assert (open_downloaded(name), hub.requests) == (None, [])
    assert fetch_config(name).context == model.config.max_position_embeddings
    hub.requests.clear()
    assert (open_downloaded(name), hub.requests) == (None, []) and "model.safetensors" not in hub.downloads
    assert find(name) == open_downloaded(name)


def test_an_adapter_beside_the_weights_is_downloaded_with_them(hub, source, tmp_path):
    Adapter(save_tiny_model(source, "llama")).add_lora("q_proj").save(source, "owner/gone")
    hub.publish(NAME, source)
    assert load(NAME, tmp_path / "cache").fingerprint == Checkpoint("local", source).fingerprint
    assert weights_downloaded(hub) == ["adapter_model.safetensors", "model.safetensors"]


def test_either_blob_layout_and_a_copy_have_one_fingerprint(hub, source, tmp_path):
    fingerprints = {Checkpoint("source", source).fingerprint, find().fingerprint}
    blob, shared = (find().folder / "model.safetensors").resolve(), tmp_path / "hub/blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    shutil.move(blob, shared)
    blob.symlink_to(shared)
    copy = shutil.copytree(find().folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert len(fingerprints | {find().fingerprint, find(str(copy)).fingerprint}) == 1
