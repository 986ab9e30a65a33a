"""Reads an architecture that only transformers' runners cover, with transformers' own GGUF mappings.

`from_pretrained(gguf_file=...)` would need the `accelerate` package and cannot read a split set, so the mappings are
applied here, one parameter at a time.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.modeling_gguf_pytorch_utils import (
    GGUF_TO_TRANSFORMERS_MAPPING,
    TENSOR_PROCESSORS,
    TensorProcessor,
    get_gguf_hf_weights_map,
    load_gguf_checkpoint,
)

from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.reference.skeleton import Skeleton
from warmchat.models.weights.gguf.blocks import NATIVE_TYPES, unpack
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.rope import rope_parameters

# Settings that transformers' older mapping leaves at the config's default, which is right for one model at most.
OMITTED_SETTINGS = {
    "falcon": {"attention.layer_norm_epsilon": "layer_norm_epsilon"},
    "gpt2": {"context_length": "n_positions", "feed_forward_length": "n_inner"},
    "nemotron": {"attention.layer_norm_epsilon": "norm_eps"},
    "qwen2moe": {
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    },
    "t5": {"decoder_block_count": "num_decoder_layers"},
}


def transformers_reads(architecture: str) -> bool:
    return bool(_mapped_keys(architecture))


def _mapped_keys(architecture: str) -> set[str]:
    """The architecture's own keys that transformers' mapping knows."""

    def letters(name: str) -> str:
        return name.replace("_", "").replace("-", "")  # llama.cpp's qwen2moe is transformers' qwen2_moe

    mappings: Any = GGUF_TO_TRANSFORMERS_MAPPING["config"]
    listed = {letters(name): keys for name, keys in mappings.items() if name not in ("general", "tokenizer")}
    return set(listed.get(letters(architecture), ()))


def config_fields(file: GgufFile) -> dict[str, Any]:
    fields: dict[str, Any] = load_gguf_checkpoint(str(file.paths[0]))["config"]
    file.read_keys.update(_mapped_keys(file.architecture))
    fields["tie_word_embeddings"] = "output.weight" not in file.tensors
    for key, name in OMITTED_SETTINGS.get(file.architecture, {}).items():
        if value := file.get(key):
            fields[name] = value
    if file.get("rope.freq_base"):
        fields.pop("rope_scaling", None)
        fields["rope_parameters"] = rope_parameters(file)
    if file.architecture in ("stablelm", "nemotron"):
        head_size = fields["hidden_size"] // fields["num_attention_heads"]
        fields["partial_rotary_factor"] = file.require("rope.dimension_count") / head_size
    return fields


class ProcessedWeights:
    """The mapping is a table of names and a `TensorProcessor`."""

    def __init__(self, file: GgufFile, config: Any, skeleton: Skeleton) -> None:
        self._file, self._config, self._skeleton = file, config, skeleton
        processor_class: Any = TENSOR_PROCESSORS.get(file.architecture, TensorProcessor)
        self._processor = processor_class(config.to_dict())

    @cached_property
    def _names(self) -> dict[str, str]:
        with torch.device("meta"):
            model = self._skeleton.model_class(self._config)
        names: dict[str, str] = get_gguf_hf_weights_map(model, self._processor)
        return names

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        sources = defaultdict(list)
        for source in self._file.tensors:
            # transformers holds a layer's experts in a parameter whose name has no suffix.
            if name := self._names.get(source) or self._names.get(source.removesuffix(".weight")):
                sources[name].append(source)
        return dict(sources)

    def tensor(self, name: str) -> torch.Tensor:
        return self._processed(name, self._file.read_floats)

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self.tensor(name)[rows]

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        """A processor only moves a matrix's rows. It is given their numbers in place of weights, which shows where."""
        sources = self.sources[name]
        (kind, shape), *others = {(self._file.tensors[each].type, self._file.shape(each)) for each in sources}
        if others or kind not in NATIVE_TYPES:
            return self.tensor(name)
        count = math.prod(shape[:-1])
        numbers = np.arange(len(sources) * count, dtype=np.float32).reshape(-1, *shape[:-1], 1)
        moved = self._processed(name, lambda source: numbers[sources.index(source)].repeat(shape[-1], axis=-1))
        order = moved[0] if name in self._skeleton.transposed else moved[..., 0]
        rows = np.concatenate([self._file.read_bytes(source).reshape(count, -1) for source in sources])
        return unpack(rows[order.flatten().long().numpy()], kind)

    def _processed(self, name: str, read: Callable[[str], NDArray[np.float32]]) -> torch.Tensor:
        made: dict[str, torch.Tensor] = {}  # where a processor puts a parameter that it builds itself
        for source in self.sources[name]:
            result = self._processor.process(
                weights=read(source),
                name=source,
                tensor_key_mapping=self._names,
                parsed_parameters={"tensors": made},
            )
            if result.name:
                made[name] = torch.from_numpy(np.ascontiguousarray(result.weights))
        shapes = self._skeleton.shapes | self._skeleton.buffers
        return made[name].reshape(shapes[name])  # ggml drops an axis of size one
