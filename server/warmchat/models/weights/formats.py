"""Reads a folder's config, and chooses the reader for the format that it names."""

from functools import partial
from pathlib import Path

from transformers import AutoConfig

from warmchat.errors import StartupError, first_line
from warmchat.models.weights import fp4, fp8, modelopt, mxfp4
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.prequantised.reader import PrequantisedReader
from warmchat.models.weights.reader import Reader
from warmchat.models.weights.safetensors import SafetensorsReader, known_keys


def read_config(name: str, folder: Path) -> ModelConfig:
    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each family validates its fields in its own way
        raise StartupError(f"cannot read the config of {name}: {first_line(error)}") from error
    modelopt.complete_settings(whole, folder)
    return ModelConfig(name, whole, partial(known_keys, folder))


def choose_reader(config: ModelConfig, folder: Path) -> Reader:
    """It needs no weight files. Raises `StartupError` for a quantisation that no reader covers."""
    if not config.quantization_config:
        return SafetensorsReader(config, folder)
    if mxfp4.is_used_by(config):
        return mxfp4.Mxfp4Reader(config, folder, mxfp4.METHOD)
    if fp8.is_used_by(config):
        return fp8.Fp8Reader(config, folder, fp8.LABEL)
    if label := fp4.label_of(config):
        return fp4.Fp4Reader(config, folder, label)
    return PrequantisedReader(config, folder)
