"""A model's config and tensors as the runners see them: the text model, with any LoRA adapter merged in."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.models.files import folder as files
from warmchat.models.files.fingerprint import fingerprint_files
from warmchat.models.quantise.quantised import QuantisedMatrix, joined
from warmchat.models.reference.skeleton import Skeleton, build_skeleton
from warmchat.models.weights import experts, fp8, mxfp4, wrapped
from warmchat.models.weights.prequantised.grouped import GroupedMatrix
from warmchat.models.weights.prequantised.layouts import plain_name
from warmchat.models.weights.prequantised.scheme import Scheme, read_scheme
from warmchat.models.weights.prequantised.weights import PrequantisedWeights

if TYPE_CHECKING:
    from warmchat.models.weights.lora import Lora

log = logging.getLogger(__name__)

GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class SeparateAdapter:
    """An adapter that is not in its base model's folder."""

    folder: Path
    base_name: str


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path  # of the base model
    separate_adapter: SeparateAdapter | None = None
    cache_dir: Path | None = None  # where the files' hashes are remembered

    @cached_property
    def whole_config(self) -> Any:
        """config.json as it is, with the vision tower's settings if there is one."""
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # each family validates its fields in its own way
            raise StartupError(f"cannot read the config of {self.name}: {first_line(error)}") from error

    @property
    def is_wrapped(self) -> bool:
        return wrapped.is_wrapped(self.whole_config)

    @property
    def has_vision(self) -> bool:
        """Whether the server runs the checkpoint's vision tower."""
        return self.whole_config.model_type in wrapped.VISION_FAMILIES

    @property
    def can_generate(self) -> bool:
        """False for an encoder such as BERT, or a model of images or speech. It is a guess from the class's name."""
        names = self.whole_config.architectures or ["ForCausalLM"]
        return self.is_wrapped or any(name.endswith(GENERATING_CLASSES) for name in names)

    @cached_property
    def config(self) -> Any:
        """The config of the model that a runner runs."""
        if not self.lora:
            return self._base_config
        config = copy.deepcopy(self._base_config)
        config.get_text_config().vocab_size = self.lora.vocab_size
        if self.lora.unties_head:
            config.tie_word_embeddings = False
        return config

    @property
    def context(self) -> int | None:
        """The longest sequence that the model was made for, if its config says."""
        text = self.config.get_text_config()
        return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)

    @cached_property
    def skeleton(self) -> Skeleton:
        """The base model's parameters, with those of a vision tower that is run. It needs no weight files."""
        auto_class: Any = AutoModelForSeq2SeqLM if self._base_config.is_encoder_decoder else AutoModelForCausalLM
        try:
            if self.has_vision:
                return build_skeleton(AutoModelForImageTextToText, self._config_with_tower(), self._text_name)
            return build_skeleton(auto_class, self._base_config, self._text_name)
        except Exception as error:  # a family's code can fail in any way on a config that it was not written for
            raise StartupError(f"cannot load {self.name}: {first_line(error)}") from error

    @cached_property
    def adapter_folder(self) -> Path | None:
        """Where the adapter to merge is, if there is one. A soft prompt beside the weights is not one."""
        if self.separate_adapter:
            return self.separate_adapter.folder
        return self.folder if has_adapter(self.folder) else None

    @cached_property
    def lora(self) -> "Lora | None":
        if not self.adapter_folder:
            return None
        from warmchat.models.weights.lora import load_lora  # here, so that a runner can be loaded without pydantic

        with adapter_errors(self.name):
            if getattr(self._base_config, "quantization_config", None):
                raise ValueError("its base model is quantised, and merging needs unquantised weights")
            return load_lora(self.adapter_folder, self.skeleton, self._text_name)

    @property
    def folders(self) -> list[Path]:
        """Where to look for a tokenizer, chat template or generation config. An adapter's own comes first."""
        return [self.separate_adapter.folder, self.folder] if self.separate_adapter else [self.folder]

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the content of the config, the weights and the adapter, and on nothing else."""
        paths = [self.folder / files.CONFIG, *files.weight_files(self.folder)]
        if self.adapter_folder:
            paths += [self.adapter_folder / files.ADAPTER_CONFIG, self.adapter_folder / files.ADAPTER_WEIGHTS]
        return fingerprint_files(paths, self.cache_dir)

    @cached_property
    def tensor_files(self) -> dict[str, tuple[Path, str]]:
        """For each tensor of the text-only model, the file that holds its base value and its name in that file."""
        found = {name: (path, key) for key, path in self._stored_paths.items() if (name := self._tensor_name(key))}
        return found | self._adapted_tensor_files(found)

    @property
    def quantisation(self) -> str | None:
        """What users call the format of the stored weights, such as Q4_K_M or gptq-int4. It needs only the config.

        None for a float checkpoint.
        """
        if self._is_mxfp4:
            return mxfp4.METHOD
        if self._is_fp8:
            return fp8.LABEL
        return self._scheme.label if self._scheme else None

    @property
    def stored_bytes(self) -> int:
        """The size of the weights as they are stored. It is asked only of a checkpoint with a `quantisation`."""
        paths = files.weight_files(self.folder)
        if all(path.exists() for path in paths):
            return sum(path.stat().st_size for path in paths)
        return self._scheme.estimate_bytes(self.skeleton) if self._scheme else mxfp4.estimate_bytes(self.skeleton)

    @property
    def gpu_bytes(self) -> int:
        """Likewise, their size on a GPU, where every group of codes has an offset as well as a scale."""
        return int(self.stored_bytes * (5 / 4.25 if self._is_mxfp4 else 1.05))

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        """One tensor with its own integers and scales if a `WeightFormat` holds them, or else as its own floats."""
        if matrix := self._grouped_matrix(name):
            return matrix.as_quantised() or matrix.dequantise()
        parts = experts.part_names(name, self.tensor_files) if self._scheme else []
        quantised_experts = joined([self.stored(part) for names in parts for part in names])
        return quantised_experts or self._mxfp4_experts(name) or self._floats(name)

    def tokenizer(self) -> Any:
        """The tokenizer that lies in the same file as the weights, or None."""
        return None

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        """Some rows of an embedding table, which may be too large to hold in float32."""
        if name not in self.tensor_files or (self.lora and name in self.lora.patches) or self._grouped_matrix(name):
            return self.tensor(name)[rows]
        path, key = self.tensor_files[name]
        with files.open_weights(path) as tensors:
            table: torch.Tensor = tensors.get_slice(key)[rows]
        return self.tensor(name)[rows] if fp8.is_fp8(table) else table.float()

    def tensor(self, name: str) -> torch.Tensor:
        """One tensor in float32, with the adapter merged in. Nothing else is read, and nothing is kept."""
        return self._floats(name).float()

    def _floats(self, name: str) -> torch.Tensor:
        if name == "lm_head.weight" and name not in self.tensor_files and self.config.tie_word_embeddings:
            name = "model.embed_tokens.weight"
        if name not in self.tensor_files:
            if (assembled := experts.assemble(name, self.tensor_files, self._floats)) is not None:
                return assembled
            raise Unsuitable(f"the checkpoint has no tensor {name}")
        if self.lora and name in self.lora.patches:
            return self.lora.patches[name].apply(lambda: self.base_tensor(name).float())
        return self.base_tensor(name)

    def base_tensor(self, name: str) -> torch.Tensor:
        """One tensor in its own floats, without the adapter."""
        if matrix := self._grouped_matrix(name):
            # GPT-2's checkpoints leave out the first part of each name.
            is_transposed = any(name in (each, each.partition(".")[2]) for each in self.skeleton.transposed)
            return matrix.dequantise().T.contiguous() if is_transposed else matrix.dequantise()
        if packed := self._mxfp4_experts(name):
            return experts.as_parameter(name, packed.dequantise(), self.skeleton.shapes[name], is_transposed=True)
        path, key = self.tensor_files[name]
        tensor: torch.Tensor = files.read_tensor(path, key)
        return self._widened(key, tensor) if fp8.is_fp8(tensor) else tensor

    def _widened(self, key: str, weights: torch.Tensor) -> torch.Tensor:
        for scales in (key + ending for ending in fp8.WEIGHT_SCALES):
            if self._is_fp8 and scales in self._stored_paths:
                return fp8.widen(key, weights, files.read_tensor(self._stored_paths[scales], scales), self._base_config)
        raise StartupError(f"cannot load {self.name}: {key} is in FP8, but has no scales or no quantization_config")

    @cached_property
    def _stored_paths(self) -> dict[str, Path]:
        return files.stored_tensors(self.folder)

    @cached_property
    def _is_fp8(self) -> bool:
        return fp8.is_used_by(self._base_config)

    @property
    def _is_mxfp4(self) -> bool:
        return mxfp4.is_used_by(self._base_config)

    def _mxfp4_experts(self, name: str) -> QuantisedMatrix | None:
        if name not in self.tensor_files or not (key := self.tensor_files[name][1]).endswith(mxfp4.BLOCKS):
            return None
        return mxfp4.read_experts(self.folder, key)

    def _grouped_matrix(self, name: str) -> GroupedMatrix | None:
        if not self._prequantised or name not in self.tensor_files:
            return None
        _, key = self.tensor_files[name]
        return self._prequantised.matrix(key)

    @cached_property
    def _scheme(self) -> Scheme | None:
        settings = getattr(self._base_config, "quantization_config", None)
        if not settings or self._is_mxfp4 or self._is_fp8:
            return None
        try:
            return read_scheme(settings)
        except Unsuitable as error:
            advice = "use a 4-bit GGUF, GPTQ, AWQ or compressed-tensors checkpoint, or an unquantised one"
            raise StartupError(f"{self.name} is quantised with {error}, which is not supported: {advice}") from None

    @cached_property
    def _prequantised(self) -> PrequantisedWeights | None:
        if not self._scheme:
            return None
        weights = PrequantisedWeights(self.name, self._scheme, self._stored_paths)
        weights.check_parts()
        return weights

    @cached_property
    def _base_config(self) -> Any:
        if not self.is_wrapped:
            return self.whole_config
        names = [plain_name(key) or key for key in files.known_tensor_names(self.folder)]
        return wrapped.text_config(self.whole_config, names)

    def _config_with_tower(self) -> Any:
        config = copy.deepcopy(self.whole_config)
        config.tie_word_embeddings = self._base_config.tie_word_embeddings
        return config

    def _text_name(self, name: str) -> str | None:
        return wrapped.text_name(self.whole_config, name)

    def _tensor_name(self, key: str) -> str | None:
        if self._is_mxfp4:
            return None if key.endswith(mxfp4.SCALES) else key.removesuffix(mxfp4.BLOCKS)
        if self._is_fp8 and fp8.is_scale(key, self._stored_paths):
            return None
        name = plain_name(key) if self._scheme else key
        return self._text_name(name) if name else None

    def _adapted_tensor_files(self, found: dict[str, tuple[Path, str]]) -> dict[str, tuple[Path, str]]:
        """Where the base value of each parameter that the adapter changes is stored."""
        adapted = {}
        for name in self.lora.patches if self.lora else ():
            # A tied parameter is stored once, and GPT-2's checkpoints leave out the first part of each name.
            source = self.skeleton.tied.get(name, name)
            candidates = (name, name.partition(".")[2], source, source.partition(".")[2])
            if not (key := next((key for key in candidates if key in found), None)):
                raise StartupError(f"cannot merge the adapter of {self.name}: the base weights have no tensor {name}")
            adapted[name] = found[key]
        return adapted


@contextmanager
def adapter_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise StartupError(f"cannot merge the adapter of {name}: {error}") from error


def has_adapter(folder: Path) -> bool:
    names = files.file_names(folder)
    if files.ADAPTER_WEIGHTS in names and files.ADAPTER_CONFIG not in names:
        raise StartupError(
            f"{folder} has an {files.ADAPTER_WEIGHTS} but no {files.ADAPTER_CONFIG}: "
            "add the config to merge the adapter, or remove the adapter to serve the weights as they are"
        )
    if files.ADAPTER_CONFIG not in names or files.is_soft_prompt(folder):
        return False
    if not any(name.startswith("adapter_model.") for name in names):  # as after merging one into the weights
        log.warning(
            "No adapter is merged, as %s has an %s but no %s", folder, files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS
        )
        return False
    return True
