"""The settings that NVIDIA's ModelOpt writes. Its older versions put them only in a file of their own."""

from pathlib import Path
from typing import Any

from warmchat.models.files.folder import read_json

METHOD, FILE = "modelopt", "hf_quant_config.json"
MIXED = "MIXED_PRECISION"


def complete_settings(config: Any, folder: Path) -> None:
    """If ModelOpt wrote this checkpoint, give `config` one flat `quantization_config` with all that it wrote."""
    own = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    if not isinstance(own := own or {}, dict) or not str(own.get("quant_method") or METHOD).lower().startswith(METHOD):
        return
    settings = _flat(read_json(folder / FILE)) | _flat(own)
    if "quant_algo" in settings:
        config.quantization_config = settings | {"quant_method": METHOD}


def algorithms(settings: dict[str, Any]) -> set[str]:
    """How the weights are quantised, such as NVFP4. It is empty if only the KV cache is."""
    layers = settings.get("quantized_layers")
    is_mixed = str(settings.get("quant_algo")).upper() == MIXED and isinstance(layers, dict)
    parts = layers.values() if is_mixed and layers else [settings]
    return {str(name).upper() for part in parts if isinstance(part, dict) and (name := part.get("quant_algo"))}


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    inner = settings.get("quantization")
    return inner if isinstance(inner, dict) else settings
