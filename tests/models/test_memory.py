"""Free memory inside a container, and the refusal of a model that cannot fit."""

import json

import psutil
import pytest
import torch

from tests.support.device import require_triton
from tests.support.loading import check_memory, edit_json, load, set_free_memory
from tests.support.models import save_tiny_model
from tests.support.prequantised import Quantiser, save_tiny_quantised
from warmchat.errors import StartupError, Unsuitable
from warmchat.models import memory
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.locate import find_checkpoint
from warmchat.models.memory import free_host_memory
from warmchat.runners import choice, selection
from warmchat.serving.load.weight_memory import HEADROOM, needed_bytes, weight_bytes

GB = 1 << 30
V2 = ("cgroup2 cgroup2 rw", "0::", "memory.max", "memory.current", "", "max")
V1 = ("cgroup cgroup rw,memory", "4:memory:", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63 - 4096)
# Llama 3.1 8B, which has 8.03 billion parameters, 0.53 billion of them in its embedding table.
EIGHT_B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("root", "groups", "free"),
    [
        ("/", {"pod/app": (None, 3, 0)}, 16),
        ("/", {"pod/app": (64, 3, 0)}, 16),
        ("/", {"pod/app": (8, 3, 0)}, 5),
        ("/", {"pod/app": (8, 8, 6)}, 6),
        ("/", {"pod/app": (8, 9, 0)}, 0),
        ("/", {"pod/app": (8, 1, 0), "pod": (10, 8, 0), "other": (1, 1, 0)}, 2),
        ("/", {"pod/app": (None, 1, 0), "": (4, 1, 0)}, 3),
        ("/pod/app", {"": (4, 1, 0)}, 3),
        ("/pod", {"app": (4, 1, 0)}, 3),
    ],
)
def test_free_memory_is_the_least_that_any_enclosing_group_has_left(tmp_path, monkeypatch, version, root, groups, free):
    filesystem, membership, limit_file, usage_file, prefix, unlimited = version
    set_free_memory(monkeypatch, 16 * GB)
    (tmp_path / "cgroup").write_text(f"5:cpu,cpuacct:/other\n{membership}/pod/app\n")
    mounts = f"1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {root} {tmp_path}/groups rw shared:9 - {filesystem}\n"
    (tmp_path / "mountinfo").write_text(mounts)
    for path, (limit, usage, cache) in groups.items():
        (group := tmp_path / "groups" / path).mkdir(parents=True, exist_ok=True)
        (group / limit_file).write_text(f"{limit * GB if limit else unlimited}\n")
        (group / usage_file).write_text(f"{usage * GB}\n")
        half = cache * GB // 2
        (group / "memory.stat").write_text(f"shmem {GB}\n{prefix}active_file {half}\n{prefix}inactive_file {half}\n")
    assert free_host_memory(tmp_path) == free * GB


def test_the_default_kv_pool_takes_half_of_what_the_container_has_left(tmp_path, monkeypatch, tiny_llama):
    (tmp_path / "memory.max").write_text(str(GB + (8 << 20)))
    (tmp_path / "memory.current").write_text(str(GB))
    monkeypatch.setattr(memory, "_memory_cgroups", lambda _: [(tmp_path, memory.CGROUP_V2)])
    model = load(tiny_llama[0], tmp_path / "cache", kv_memory=None)
    assert model.cache.capacity * model.runner.token_bytes == pytest.approx(4 << 20, rel=0.02)


def test_without_control_groups_the_machines_memory_counts(tmp_path, monkeypatch):
    set_free_memory(monkeypatch, GB)
    assert free_host_memory(tmp_path) == GB


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "gpt_oss"])
def test_the_estimate_is_what_transformers_holds(tmp_path, architecture):
    model = save_tiny_model(tmp_path, architecture)
    assert weight_bytes(Checkpoint("tiny", tmp_path), "float32") == sum(each.nbytes for each in model.parameters())


def test_gptq_counts_as_floats_when_it_is_dequantised(tmp_path):
    floats = sum(each.nbytes for each in save_tiny_quantised(tmp_path).parameters())
    assert weight_bytes(Checkpoint("tiny", tmp_path), "float32") == floats


def test_a_tensor_can_be_read_from_a_file_that_is_larger_than_memory(tmp_path):
    save_tiny_model(tmp_path, "llama")
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    spans = {"small": (0, 4), "huge": (4, 4 + size)}
    header = json.dumps(
        {
            name: {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
            for name, (start, end) in spans.items()
        }
    ).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + bytes([1, 2, 3, 4]))
        file.truncate(file.tell() + size)  # sparse, so it takes no disk
    assert find_checkpoint(str(tmp_path), lambda *_: None).tensor("small").tolist() == [1, 2, 3, 4]
    (tmp_path / "model.safetensors").unlink()


@pytest.fixture
def big(tmp_path):
    """Only its config is that large, so a test that tried to load it would fail in another way."""
    save_tiny_model(tmp_path, "llama")
    edit_json(tmp_path / "config.json", **EIGHT_B)
    return tmp_path


@pytest.mark.parametrize(
    ("precision", "free", "words"),
    [
        ("float32", 10, "needs 32.9GB at float32, and 10.0GB is free; it would fit with --precision int8, in 7.9GB"),
        ("auto", 4, "needs 4.7GB at int4, and 4.0GB is free; about 6.9B parameters would fit at int4, .* has 8.0B"),
        ("bfloat16", 4, "needs 16.5GB at bfloat16, and 4.0GB is free; about 6.9B parameters would fit at int4"),
        ("int8", 6, "needs 7.9GB at int8, and 6.0GB is free; it would fit with --precision int4, in 4.7GB"),
    ],
)
def test_the_refusal_says_what_is_needed_what_is_free_and_what_would_fit(big, monkeypatch, precision, free, words):
    set_free_memory(monkeypatch, free * GB)
    with pytest.raises(StartupError, match=words):
        load(big, big / "cache", precision=precision)


@pytest.mark.parametrize("known_from_config", [True, False])
def test_the_fall_back_from_int8_is_checked_too(big, monkeypatch, known_from_config):
    def fail_check(*_):
        raise Unsuitable("its logits differ")

    set_free_memory(monkeypatch, 20 * GB)
    monkeypatch.setattr(selection, "load_fused_runner", fail_check)
    if known_from_config:
        monkeypatch.setattr(choice, "fused_obstacle", lambda _: "this CPU is too old")
    with pytest.raises(StartupError, match=r"needs 32\.9GB at float32.*would fit with --precision bfloat16"):
        load(big, big / "cache", precision="auto")


@pytest.mark.parametrize(
    ("precision", "device_free", "words"),
    [
        ("auto", 8, "on cuda: it needs 16.5GB at bfloat16, and 8.0GB is free; about 3.9B parameters"),
        ("float32", 24, "would fit with --precision bfloat16"),
        ("float16", 24, "needs 15.0GB of host memory on its way to cuda"),  # for transformers' own layers
    ],
)
def test_on_cuda_the_devices_memory_counts(big, monkeypatch, precision, device_free, words):
    set_free_memory(monkeypatch, 4 * GB)
    pretend_cuda(monkeypatch, device_free)
    with pytest.raises(StartupError, match=words):
        check_memory([Checkpoint("big", big)], "cuda", precision, ["layers"])


def pretend_cuda(monkeypatch, free_gb):
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gb * GB, 24 * GB))


def test_on_cuda_a_quantised_model_counts_at_its_own_size_and_needs_no_host_memory(big, monkeypatch):
    require_triton()
    set_free_memory(monkeypatch, GB)
    edit_json(big / "config.json", quantization_config=Quantiser(group_size=128).settings)
    (big / "model.safetensors").unlink()
    pretend_cuda(monkeypatch, 8)
    check_memory([Checkpoint("big", big)], "cuda", "auto")
    pretend_cuda(monkeypatch, 5)
    with pytest.raises(StartupError, match=r"on cuda: it needs 6\.\dGB"):
        check_memory([Checkpoint("big", big)], "cuda", "auto")


def test_on_cuda_the_expansion_of_a_latent_counts_in_floats(tmp_path, monkeypatch):
    require_triton()
    pretend_cuda(monkeypatch, 8)
    model = save_tiny_model(tmp_path, "deepseek_v3")
    values = sum(each.numel() for name, each in model.named_parameters() if "kv_b_proj" in name)
    edit_json(tmp_path / "config.json", quantization_config=Quantiser(group_size=32).settings)
    (tmp_path / "model.safetensors").unlink()
    half, full = (
        needed_bytes(choice.best_choice(Checkpoint("tiny", tmp_path), "cuda", each)) for each in ("float16", "float32")
    )
    assert values and full - half == pytest.approx(HEADROOM * 2 * values, abs=3)


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    pretend_cuda(monkeypatch, 8)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    with pytest.raises(StartupError, match="--device cuda: The NVIDIA driver on your system is too old"):
        selection.resolve_device("cuda")


def test_the_check_can_be_switched_off(tmp_path, monkeypatch, tiny_llama):
    set_free_memory(monkeypatch, 100_000)
    with pytest.raises(StartupError, match="--no-memory-check"):
        load(tiny_llama[0], tmp_path)
    assert load(tiny_llama[0], tmp_path, no_memory_check=True, kv_memory="1MB").runner.name == "packed"


def test_packing_a_large_vocabulary_counts(big):
    edit_json(big / "config.json", num_hidden_layers=1)
    assert weight_bytes(Checkpoint("big", big), "int8") == 6 * 128256 * 4096


def test_a_config_whose_dtype_is_not_a_float_can_be_measured(tmp_path):
    model = save_tiny_model(tmp_path, "llama")
    edit_json(tmp_path / "config.json", dtype="int8")
    assert weight_bytes(Checkpoint("tiny", tmp_path), "float32") == sum(each.nbytes for each in model.parameters())
