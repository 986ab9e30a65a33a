"""A Llama-like checkpoint packed for the fused kernels, and its copy on disk."""

import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint, Progress
from warmchat.runners.cpu.kernels import target
from warmchat.runners.cpu.kernels.layout import Floats, Shape, aligned_zeros, interleave, pack_matrix
from warmchat.runners.cpu.support import fused_obstacle
from warmchat.runners.hf.internals import layerwise_logits, rotary_frequencies, windows
from warmchat.runners.probe import PROBE_LENGTH, probe_tokens

FORMAT = 1  # part of the folder's name, so each version only ever opens its own files
NO_WINDOW = 1 << 40
SLICE = 4096  # outputs packed at a time, which bounds the memory used


@dataclass(frozen=True)
class PackedModel:
    shape: Shape
    weights: NDArray[np.int8]
    embeddings: NDArray[np.float16]  # mapped from disk: a chat touches few rows
    small: dict[str, NDArray[Any]]  # see `_small_arrays`


def _shape(checkpoint: Checkpoint) -> Shape:
    config = checkpoint.config
    if reason := fused_obstacle(config):
        raise Unsuitable(reason)
    if any(name.endswith(("o_proj.bias", "down_proj.bias")) for name in checkpoint.tensor_files):
        raise Unsuitable("the fused kernels have no bias on the attention output or the MLP")
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if size % 32 or any(width % target.GROUP for width in (config.hidden_size, config.intermediate_size, heads * size)):
        raise Unsuitable(f"the fused kernels need widths in multiples of {target.GROUP}, and heads of 32")
    vocab = config.vocab_size + -config.vocab_size % target.PANEL
    layers, kv_heads = config.num_hidden_layers, config.num_key_value_heads
    return Shape(layers, config.hidden_size, heads, kv_heads, size, config.intermediate_size, vocab)


def _matrices(checkpoint: Checkpoint, layers: int, progress: Progress) -> Iterator[Floats]:
    def weight(name: str) -> Floats:
        return checkpoint.tensor(f"{name}.weight").numpy()

    for layer in range(layers):
        progress("Packing weights", layer, layers)
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        yield np.concatenate([weight(f"{attention}.{part}_proj") for part in "qkv"])
        yield weight(f"{attention}.o_proj")
        yield interleave(weight(f"{mlp}.gate_proj"), weight(f"{mlp}.up_proj"))
        yield weight(f"{mlp}.down_proj")
    yield weight("lm_head")


def _small_arrays(checkpoint: Checkpoint, layers: int) -> dict[str, NDArray[Any]]:
    def per_layer(*names: str) -> Floats:
        """The named vectors of every layer, end to end; empty if the model has none."""
        full = [f"model.layers.{layer}.{name}" for layer in range(layers) for name in names]
        if full[0] not in checkpoint.tensor_files:
            return np.zeros(0, np.float32)
        return np.concatenate([checkpoint.tensor(name).numpy() for name in full])

    config = checkpoint.config
    frequencies, rope_scale = rotary_frequencies(config)
    norms = per_layer("input_layernorm.weight", "post_attention_layernorm.weight")
    return {
        "norms": np.append(norms, checkpoint.tensor("model.norm.weight").numpy()).reshape(2 * layers + 1, -1),
        "qkv_bias": per_layer(*(f"self_attn.{part}_proj.bias" for part in "qkv")).reshape(layers, -1),
        "head_norms": per_layer("self_attn.q_norm.weight", "self_attn.k_norm.weight").reshape(2 * layers, -1),
        "windows": np.array([window or NO_WINDOW for window in windows(config)], np.int64),
        "frequencies": frequencies,
        "rope_scale": np.array(rope_scale),
        "epsilon": np.array(config.rms_norm_eps),
        "probe_logits": layerwise_logits(config, checkpoint.tensor, probe_tokens(config.vocab_size, PROBE_LENGTH)),
    }


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for name in ("weights.bin", "embeddings.npy", "small.npz"):
        sums[name] = 0
        with (folder / name).open("rb") as file:
            while piece := file.read(1 << 20):
                sums[name] = zlib.crc32(piece, sums[name])
    return sums


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "checksums.json").read_text()) == _checksums(folder))
    except (OSError, ValueError):
        return False


def _write(checkpoint: Checkpoint, shape: Shape, folder: Path, progress: Progress) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as temporary:
        draft = Path(temporary, "model")
        draft.mkdir()
        with (draft / "weights.bin").open("wb") as file:
            for matrix in _matrices(checkpoint, shape.layers, progress):
                for first in range(0, len(matrix), SLICE):
                    file.write(pack_matrix(matrix[first : first + SLICE]).data)
        progress("Checking weights", 0, 0)
        np.save(draft / "embeddings.npy", checkpoint.tensor("model.embed_tokens.weight").half().numpy())
        np.savez(draft / "small.npz", allow_pickle=False, **_small_arrays(checkpoint, shape.layers))
        (draft / "checksums.json").write_text(json.dumps(_checksums(draft)))
        if not _is_whole(folder):  # another server may have packed it meanwhile
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)


def load_packed(checkpoint: Checkpoint, cache_dir: Path, progress: Progress) -> PackedModel:
    """Read the packed model, packing it first if its copy is missing or damaged."""
    shape = _shape(checkpoint)
    folder = cache_dir / "packed" / f"v{FORMAT}-{checkpoint.fingerprint}-{target.PANEL}"
    if not _is_whole(folder):
        _write(checkpoint, shape, folder, progress)
    progress("Loading weights", 0, 0)
    # Copied, not mapped: on huge pages the weights stream faster.
    weights = aligned_zeros(((folder / "weights.bin").stat().st_size,), np.int8)
    with (folder / "weights.bin").open("rb") as file:
        file.readinto(weights.data)
    with np.load(folder / "small.npz") as small:
        return PackedModel(shape, weights, np.asarray(np.load(folder / "embeddings.npy", mmap_mode="r")), dict(small))
