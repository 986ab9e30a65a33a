"""The ways to name a GGUF, and the errors for files that cannot be used."""

import shutil

import numpy as np
import pytest

from tests.support.gguf_files import save_tiny_gguf, write_gguf
from tests.support.loading import assert_same_scores, find, load, set_free_memory
from tests.support.models import open_runner
from warmchat.errors import StartupError
from warmchat.models.files.on_disk import downloaded_names

REPOSITORY = "owner/tiny-GGUF"


def gguf_string(text):
    return len(text).to_bytes(8, "little") + text.encode()


@pytest.fixture
def folder(tmp_path):
    """As people publish them: several quantisations, a split set in a folder of its own, and an image projector."""
    folder = tmp_path / "files"
    for tag, kind in {"Q4_K_M": "Q4_K", "Q4_K_S": "Q4_K", "BF16": "BF16", "F16": "F16"}.items():
        save_tiny_gguf(folder / f"tiny-{tag}.gguf", kinds=[kind])
    save_tiny_gguf(tmp_path / "Q8_0/tiny-Q8_0.gguf", kinds=["Q8_0"], split_max_tensors=20)
    shutil.move(tmp_path / "Q8_0", folder)
    (folder / "mmproj-F16.gguf").write_bytes(b"GGUF")
    return folder


def test_a_file_its_folder_and_a_copy_with_no_suffix_are_one_model(tmp_path):
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf")
    blob = shutil.copy(path, tmp_path / "sha256-0123")
    assert len({find(name).fingerprint for name in (path, path.parent, blob)}) == 1


def test_any_part_names_a_split_set(tmp_path):
    model = save_tiny_gguf(tmp_path / "files/tiny.gguf", split_max_tensors=12)
    first, second, third = sorted((tmp_path / "files").iterdir())
    assert_same_scores(open_runner(second, "float32"), model)
    third.unlink()
    with pytest.raises(StartupError, match=r"lacks 1 of its 3 parts, such as 'tiny-00003-of-00003\.gguf'"):
        find(first)


def test_a_tag_chooses_among_a_folders_files(folder):
    for tag in ("f16", "BF16", "Q4_K_S", "tiny-Q4_K_M.gguf"):
        assert (
            find(f"{folder}:{tag}")
            .container.weight_paths[0]
            .name.lower()
            .count(f"-{tag.lower().removeprefix('tiny-')}")
            == 1
        )
    assert len(find(f"{folder}:Q8_0").container.weight_paths) == 2
    with pytest.raises(StartupError, match=r"several GGUF files: add :TAG .*'BF16', 'F16', 'Q4_K_M', 'Q4_K_S'$"):
        find(folder)
    with pytest.raises(StartupError, match=r"no GGUF file for 'Q4_K': it has .*'Q4_K_M'"):
        find(f"{folder}:Q4_K")


@pytest.mark.parametrize(
    ("tag", "downloads"),
    [
        (":F16", ["tiny-F16.gguf"]),
        ("", ["tiny-Q4_K_M.gguf"]),
        (":q8_0", [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]),
    ],
)
def test_only_the_chosen_file_is_downloaded_and_only_once(hub, folder, tmp_path, tag, downloads):
    hub.publish(REPOSITORY, folder)
    fingerprint = load(REPOSITORY + tag, tmp_path / "cache").fingerprint
    assert hub.downloads == downloads
    hub.requests.clear()
    assert (find(REPOSITORY + tag).fingerprint, hub.requests) == (fingerprint, [])


def test_a_file_larger_than_memory_is_not_downloaded(hub, folder, tmp_path, monkeypatch):
    hub.publish(REPOSITORY, folder)
    set_free_memory(monkeypatch, 100_000)
    with pytest.raises(StartupError, match=r"does not fit in memory: its weights are .* choose a smaller quantisation"):
        load(f"{REPOSITORY}:Q4_K_M", tmp_path / "cache")
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-100], "it is truncated, with [0-9,]+ of its [0-9,]+ bytes"),
        (lambda content: content[:1000], "truncated or damaged in its header"),
        (lambda content: content[:24] + bytes(len(content) - 24), "truncated or damaged in its header"),
        (lambda content: content[:8] + b"\xff" * 16 + content[24:], "damaged"),
        (lambda content: b"", "it is empty"),
        (lambda content: b"<html>Not found</html>", "it is not a GGUF file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (lambda content: b"GGUF\x09" + content[5:], "GGUF version 9: expected version 2 or 3"),
        (lambda content: b"GGUF\0\0\0\3" + content[8:], "big-endian"),
        (lambda content: content.replace(b"llama", b"\x1b[2Jx"), r"architecture '\\x1b\[2Jx' cannot be read"),
        (lambda content: content.replace(*map(gguf_string, ("llama", "chatglm"))) + bytes(32), "cannot be read"),
    ],
)
def test_a_damaged_or_unknown_file_gets_one_clear_line(tmp_path, damage, words):
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=words) as refusal:
        load(path, tmp_path / "cache")
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"metadata": {"block_count": None}}, "its metadata lacks llama.block_count"),
        ({"metadata": {"expert_count": 8}}, "a llama model with experts"),
        ({"metadata": {"general.type": "adapter"}}, "it is a LoRA adapter"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "its pre-tokenizer 'new' is unknown"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "it lacks the tensor blk.1.ffn_up.weight"),
        ({"tensors": {"output_norm.weight": np.ones(8, np.float32)}}, r"has the shape \(8,\), but .* \(256,\)"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(8, np.float32)}}, "no place for its tensor 'blk.0.attn_sinks"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, changes, words):
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf", **changes)
    with pytest.raises(StartupError, match=words):
        load(path, tmp_path / "cache")


@pytest.mark.parametrize("prefix", ["mtp-", "eagle3-", "dflash-", "dspark-", "MTP-"])
def test_a_draft_head_is_passed_over_and_refused_if_asked_for(tmp_path, prefix):
    save_tiny_gguf(model := tmp_path / "files/tiny-MTP-Q8_0.gguf")
    head = shutil.copy(model, model.with_name(f"{prefix}tiny-Q8_0.gguf"))
    assert find(model.parent).container.weight_paths == find(f"{model.parent}:Q8_0").container.weight_paths == (model,)
    for name in (head, f"{model.parent}:{head.name}"):
        with pytest.raises(StartupError, match="a draft head for speculative decoding"):
            find(name)
    model.unlink()
    for name in (model.parent, f"{model.parent}:Q8_0"):
        with pytest.raises(StartupError, match=f"has only '?{head.name}.* a draft head"):
            find(name)


def test_a_draft_head_is_neither_downloaded_nor_listed(hub, tmp_path):
    save_tiny_gguf(model := tmp_path / "files/tiny-Q8_0.gguf")
    head = shutil.copy(model, model.with_name("mtp-tiny-Q4_K_M.gguf"))
    hub.publish(REPOSITORY, model.parent)
    downloaded = find(REPOSITORY).container.weight_paths[0]
    with pytest.raises(StartupError, match=r"a draft head .* one of 'Q8_0'"):
        find(f"{REPOSITORY}:Q4_K_M")
    shutil.copy(head, downloaded.parent)
    assert list(downloaded_names()) == [f"{REPOSITORY}:Q8_0"]
    model.unlink()
    hub.publish("owner/heads", head.parent)
    with pytest.raises(StartupError, match=r"has only mtp-tiny-Q4_K_M\.gguf, a draft head"):
        find("owner/heads")
    assert hub.downloads == [model.name]


@pytest.mark.parametrize(("architecture", "block"), [("eagle3", 0), ("dflash", 0), ("qwen35", 24)])
def test_a_draft_head_under_any_name_is_refused(tmp_path, architecture, block):
    tensors = {name: np.ones((4, 4), np.float32) for name in ("token_embd.weight", f"blk.{block}.attn_q.weight")}
    metadata = {"block_count": block + 1, "nextn_predict_layers": 1 if block else None}
    with pytest.raises(StartupError, match="it is a draft head"):
        find(write_gguf(tmp_path / "sha256-0123", architecture, metadata, tensors))
