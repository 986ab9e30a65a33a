"""A folder or file that cannot be served is refused with its own cause."""

import shutil

import pytest

from warmchat.errors import StartupError
from warmchat.models.files.locate import find_checkpoint


def refusal(path, **options):
    with pytest.raises(StartupError) as caught:
        find_checkpoint(str(path), lambda *_: None, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([], "neither a config.json nor weights"),
        (["config.json"], "a config.json but no weights"),
        (["config.json", "training_args.bin"], "a config.json but no weights"),
        (["config.json", "pytorch_model.bin"], "only pickled weights (pytorch_model.bin)"),
        (["model-Q4_K_M.gguf"], "model-Q4_K_M.gguf: it is not a GGUF file"),
        (["mmproj-F16.gguf"], "has mmproj-F16.gguf, which is not a language model"),
        (["model.safetensors"], "weights but no config.json"),
        (["params.json", "consolidated.safetensors"], "has consolidated.safetensors, but neither model.safetensors"),
        (["adapter_model.safetensors"], "but no adapter_config.json"),
        (["config.json", "model.safetensors.index.json"], "it has no weight_map"),
    ],
)
def test_a_folder_names_what_it_lacks(tmp_path, names, words):
    for name in names:
        (tmp_path / name).write_text("{}")
    assert words in refusal(tmp_path)


def test_a_missing_shard_is_named(tmp_path, tiny_llama):
    tiny_llama[1].save_pretrained(tmp_path, max_shard_size="500KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    shards[1].unlink()
    assert f"lacks 1 of its {len(shards)} shards, such as {shards[1].name}" in refusal(tmp_path)


def test_a_clone_made_without_git_lfs_is_recognised(tmp_path, tiny_llama):
    shutil.copy(tiny_llama[0] / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(tmp_path)


def test_a_file_is_not_looked_for_on_the_hub(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.gguf", "notes.txt"):
        (tmp_path / name).touch()
    assert "cannot read model.gguf: it is empty" in refusal("model.gguf")
    assert "'notes.txt' is a file: expected a folder" in refusal("notes.txt")
    assert f"give its folder, {tiny_llama[0]}" in refusal(tiny_llama[0] / "model.safetensors")


def test_a_folder_has_no_revisions(tiny_llama):
    assert "--revision applies to a Hugging Face name" in refusal(tiny_llama[0], revision="v1")
