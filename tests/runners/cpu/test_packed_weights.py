import ast
import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from tests.support.models import open_runner, save_tiny_model
from tests.support.servers import REPOSITORY
from warmchat.errors import StartupError
from warmchat.models.quantise.int8 import quantise_int8
from warmchat.models.reference.miniature import Miniature
from warmchat.runners.cpu import packed_weights, packing, quantising, sources
from warmchat.runners.cpu.kernels.jit import SOURCE_DIGEST
from warmchat.runners.cpu.packed_copies import list_copies
from warmchat.runners.cpu.packed_model import FILES
from warmchat.runners.cpu.pages import KV_DIGEST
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
    packed, write = [], packing.write_packed

    def counted(weights, *arguments):
        if not isinstance(weights.source, Miniature):
            packed.append(weights.source)
        write(weights, *arguments)

    monkeypatch.setattr(packing, "write_packed", counted)
    return packed


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package's source, which the digests read in place of the real one."""
    copy = shutil.copytree(
        sources.PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("static", "__pycache__")
    )
    monkeypatch.setattr(sources, "PACKAGE", copy)
    return copy


def add_code(*paths):
    assert paths
    for path in paths:
        path.write_text(path.read_text() + "\nEDITED = True\n")


def digests():
    return {name: sources.source_digest(getattr(sources, name)) for name in ("PACKER", "KERNELS", "KV")}


def kv_layout(folder):
    return open_runner(folder, "int8").open_cache(1 << 20).memory.layout


@pytest.mark.parametrize("name", FILES)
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
    monkeypatch.setattr(packed_weights, "PACKER_DIGEST", "another")
    logits_of(tmp_path)
    assert (len(packings), len(packed_copies(tmp_path))) == (2, 2)
    for folder in packed_copies(tmp_path):
        os.utime(folder, (0, 0))
    logits_of(tmp_path)
    assert (len(packings), len(packed_copies(tmp_path))) == (2, 1)


def test_chats_stay_warm_unless_the_packed_bytes_change(tmp_path, packings, monkeypatch):
    before = kv_layout(tmp_path)
    monkeypatch.setattr(packed_weights, "PACKER_DIGEST", "gives the same bytes")
    assert kv_layout(tmp_path) == before and len(packings) == 2
    monkeypatch.setattr(packed_weights, "PACKER_DIGEST", "gives other bytes")
    monkeypatch.setattr(quantising, "quantise_int8", lambda weights: quantise_int8(weights * 1.01))
    assert kv_layout(tmp_path) != before


def test_an_edit_elsewhere_changes_no_digest(package):
    elsewhere = ["models/files/*.py", "models/spec/families/*.py", "models/tokenizer*.py", "models/tokenizer/*.py"]
    elsewhere += ["models/memory*.py", "models/reference/pretrained.py", "runners/hf/*.py", "runners/cpu/support.py"]
    add_code(*sources.source_files(elsewhere))
    assert digests() == {"PACKER": packed_weights.PACKER_DIGEST, "KERNELS": SOURCE_DIGEST, "KV": KV_DIGEST}


def test_comments_docstrings_and_formatting_change_no_digest(package):
    before = digests()
    for path in (package / "runners/cpu").rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                node.body[0].value.value = "Other words."
        path.write_text(f"# A new comment.\n{ast.unparse(tree)}")
    assert digests() == before


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("models/checkpoint.py", {"PACKER"}),
        ("models/quantise/int8.py", {"PACKER"}),
        ("models/quantise/calibration.txt", {"PACKER"}),
        ("models/weights/gguf/blocks.py", {"PACKER"}),
        ("models/reference/forward.py", {"PACKER"}),
        ("models/spec/model.py", {"PACKER", "KV"}),
        ("runners/cpu/attention_plan.py", {"KV"}),
        ("runners/cpu/kernels/recurrent.py", {"KERNELS"}),
        ("runners/cpu/kernels/tiles/layout.py", {"PACKER", "KERNELS"}),
    ],
)
def test_an_edit_changes_the_digests_of_what_it_decides(package, name, changed):
    before = digests()
    add_code(package / name)
    assert {each for each, digest in digests().items() if digest != before[each]} == changed


def test_every_pattern_matches_a_file():
    patterns = sources.PACKER + sources.KERNELS + sources.KV + sources.TOWER
    assert not [each for each in patterns if not sources.source_files([each])]


def imported_files(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("warmchat."):
            module = node.module.removeprefix("warmchat.").replace(".", "/")
            yield from sources.source_files([f"{module}.py", *(f"{module}/{each.name}.py" for each in node.names)])


def test_what_the_packer_imports_is_hashed_unless_it_is_known_to_decide_no_bytes():
    harmless = [
        "errors.py",
        "sizes.py",
        "models/progress.py",
        "models/files/*.py",
        "cache/*.py",
        "runners/interface.py",
    ]
    harmless += ["models/tokenizer*.py", "models/tokenizer/*.py"]  # another tokenisation calibrates just as well
    harmless += [
        "runners/cpu/packed_model.py",
        "runners/cpu/sources.py",
        "runners/cpu/kernels/**/*.py",
    ]  # types, and constants hashed as data
    harmless += ["models/spec/families/__init__.py"]  # what it gives is the spec, or decides only if a model loads
    hashed = set(sources.source_files(sources.PACKER))
    imported = {each for path in hashed if path.suffix == ".py" for each in imported_files(path)}
    assert sources.PACKAGE / "runners/cpu/panels.py" in imported
    assert imported - hashed <= set(sources.source_files(harmless))


def test_a_copy_is_listed_even_if_the_load_that_packed_it_failed(tmp_path, packings, monkeypatch):
    open_packed = packed_weights.open_packed

    def fail_for_the_model(*given):
        if packings:
            raise KeyboardInterrupt
        return open_packed(*given)

    monkeypatch.setattr(packed_weights, "open_packed", fail_for_the_model)
    with pytest.raises(KeyboardInterrupt):
        logits_of(tmp_path)
    assert [(each.model, each.precision) for each in list_copies(tmp_path / "cache")] == [(tmp_path.name, "int8")]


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
