import os
import subprocess
import sys

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from tests.support.models import open_runner, save_tiny_model
from tests.support.servers import REPOSITORY
from warmchat.errors import StartupError
from warmchat.models.reference.miniature import Miniature
from warmchat.runners.cpu import packed_weights, packing
from warmchat.runners.interface import Segment


def logits_of(folder):
    runner = open_runner(folder, "int8")
    runner.open_cache(1 << 20)
    return runner.submit([Segment([5, 6, 7], 0, [0])]).collect()


def packed_copies(folder):
    return [each for each in folder.glob("cache/packed/*/") if "miniature" not in each.name]


@pytest.fixture
def packings(tmp_path, monkeypatch):
    """One entry for each time that the model in `tmp_path` is packed."""
    save_tiny_model(tmp_path, "llama")
    sources, write = [], packing.write_packed

    def counted(weights, *arguments):
        if not isinstance(weights.source, Miniature):
            sources.append(weights.source)
        write(weights, *arguments)

    monkeypatch.setattr(packing, "write_packed", counted)
    return sources


@pytest.mark.parametrize("name", packing.FILES)
def test_packed_weights_are_reused_unless_damaged(tmp_path, packings, name):
    expected = logits_of(tmp_path)
    assert (logits_of(tmp_path) == expected).all() and len(packings) == 1
    file = packed_copies(tmp_path)[0] / name
    *start, last = file.read_bytes()
    file.write_bytes(bytes([*start, last ^ 1]))
    assert (logits_of(tmp_path) == expected).all() and len(packings) == 2


def test_changed_weights_are_packed_again(tmp_path, packings):
    before = logits_of(tmp_path)
    save_tiny_model(tmp_path, "llama", initializer_range=0.11)
    assert (logits_of(tmp_path) != before).any() and len(packings) == 2


def test_a_changed_packer_packs_again_and_old_copies_go_after_a_day(tmp_path, packings, monkeypatch):
    logits_of(tmp_path)
    monkeypatch.setattr(packed_weights, "PACKER_SOURCES", (*packed_weights.PACKER_SOURCES, REPOSITORY / "README.md"))
    (tmp_path / "cache/packed/v1-0123-32").mkdir()
    logits_of(tmp_path)
    assert (len(packings), len(packed_copies(tmp_path))) == (2, 3)
    for folder in packed_copies(tmp_path):
        os.utime(folder, (0, 0))
    logits_of(tmp_path)
    assert (len(packings), len(packed_copies(tmp_path))) == (2, 1)


@pytest.mark.long
def test_what_a_kill_while_packing_leaves_is_removed_unless_another_server_is_packing(tmp_path, packings):
    logits_of(tmp_path)
    (other := tmp_path / "other").mkdir()
    save_tiny_model(other, "qwen2")
    (other / "cache").symlink_to(tmp_path / "cache")
    program = (
        "import os, pathlib, sys; from tests.support.models import open_runner;"
        "from warmchat.runners.cpu import packing; packing.pack_matrix = lambda *_: os.kill(os.getpid(), 9);"
        "open_runner(pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", program, other], cwd=REPOSITORY, env=os.environ).returncode == -9
    (left,) = tmp_path.glob("cache/packed/partial-*")
    with FileLock(tmp_path / "cache/packed" / packed_weights.LOCK):
        logits_of(tmp_path)
    assert left.exists()
    logits_of(tmp_path)
    assert not left.exists()


def test_a_tensor_of_another_shape_than_the_config_gives_never_reaches_the_kernels(tmp_path):
    save_tiny_model(tmp_path, "llama")
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.down_proj.weight"
    tensors = {each: tensor.clone() for each, tensor in tensors.items()} | {name: tensors[name][:64].clone()}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"{name} does not have the shape"):
        open_runner(tmp_path, "int8")
