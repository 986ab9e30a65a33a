"""Reads the multi-token prediction layer of Qwen3.5 and Qwen3-Next as a model of one layer."""

import copy
import re
from dataclasses import replace
from pathlib import Path

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.draft_heads.weights import HeadConfig, HeadWeights
from warmchat.models.spec.draft_head import EMBEDDING_NORM, HIDDEN_NORM, INPUT_PROJECTION, MtpSpec
from warmchat.models.spec.families import model_spec
from warmchat.models.weights.config import HEAD
from warmchat.models.weights.formats import choose_reader
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.reader import GgufReader
from warmchat.models.weights.reader import Reader

SAFETENSORS_PREFIX = re.compile(r"(model\.)?mtp\.")
SAFETENSORS_NAMES = {
    "fc.": f"{INPUT_PROJECTION}.",
    "pre_fc_norm_embedding.": f"{EMBEDDING_NORM}.",
    "pre_fc_norm_hidden.": f"{HIDDEN_NORM}.",
    "norm.": "model.norm.",
    "layers.0.": "model.layers.0.",
}
GGUF_NAMES = {
    "nextn.eh_proj.weight": f"{INPUT_PROJECTION}.weight",
    "nextn.enorm.weight": f"{EMBEDDING_NORM}.weight",
    "nextn.hnorm.weight": f"{HIDDEN_NORM}.weight",
    "nextn.shared_head_norm.weight": "output_norm.weight",
}


class _MtpConfig(HeadConfig):
    def __init__(self, name: str, target: Checkpoint) -> None:
        layer, hidden = copy.deepcopy(target.config), target.config.hidden_size
        layer.num_hidden_layers, layer.layer_types = 1, ["full_attention"]
        norms = dict.fromkeys((f"{EMBEDDING_NORM}.weight", f"{HIDDEN_NORM}.weight"), (hidden,))
        shared = dict.fromkeys((HEAD, target.skeleton.embedding))
        super().__init__(name, layer, {f"{INPUT_PROJECTION}.weight": (hidden, 2 * hidden), **norms, **shared})

    def text_name(self, name: str) -> str | None:
        if not (prefix := SAFETENSORS_PREFIX.match(name)):
            return None
        rest = name[prefix.end() :]
        return next((new + rest[len(old) :] for old, new in SAFETENSORS_NAMES.items() if rest.startswith(old)), None)


def mtp_in_folder(name: str, folder: Path, target: Checkpoint) -> HeadWeights | None:
    """None if the checkpoint has none, as after fine-tuning with transformers."""
    reader = choose_reader(_MtpConfig(name, target), folder)
    return _weights(reader, target.fingerprint) if reader.tensor_files else None


def mtp_in_gguf(name: str, file: GgufFile, fingerprint: str, target: Checkpoint) -> HeadWeights | None:
    """The layer is the block after the model's own, in the model's file or alone in another."""
    if not file.get("nextn_predict_layers"):
        return None
    block = f"blk.{file.require('block_count') - file.require('nextn_predict_layers')}."
    parts = {key.removeprefix(block): entry for key, entry in file.tensors.items() if key.startswith(block)}
    tensors = {
        GGUF_NAMES.get(part, f"blk.0.{part}"): entry
        for part, entry in parts.items()
        if part in GGUF_NAMES or not part.startswith("nextn.")  # the rest are copies of the model's
    }
    if not tensors:
        return None
    return _weights(GgufReader(_MtpConfig(name, target), replace(file, tensors=tensors)), fingerprint)


def _weights(reader: Reader, fingerprint: str) -> HeadWeights:
    spec = model_spec(reader.config.text)
    return HeadWeights(reader.config.name, fingerprint, replace(spec, draft_head=MtpSpec(spec.hidden)), reader)
