"""Soft prompts: tables of embeddings that go before a prompt, from PEFT prompt-tuning adapters or from a request."""

import base64
import hashlib
import json
import re
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from warmchat.engine.placeholders import Layout, Placeholder, Rows, placeholder_ids
from warmchat.errors import StartupError, first_line
from warmchat.protocol.errors import bad_option
from warmchat.protocol.soft_table import SoftTable

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint

NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
WEIGHTS, CONFIG, TENSOR = "adapter_model.safetensors", "adapter_config.json", "prompt_embeddings"
PICKLES = (".bin", ".pt", ".pth", ".pkl")
LARGEST_VALUE = 10_000  # more could overflow float16, and leave NaN in pages that other sessions get next
PLACEHOLDER_TOKEN = 0  # any token will do, as its embedding is replaced


class Table:
    def __init__(self, rows: Rows) -> None:
        self.layout = Layout(len(rows))
        self._rows: Future[Rows] = Future()
        self._rows.set_result(rows)

    def rows(self) -> Future[Rows]:
        return self._rows


def _weights_file(path: Path) -> Path:
    file = path / WEIGHTS if path.is_dir() else path
    if file.suffix in PICKLES or (not file.exists() and (path / "adapter_model.bin").exists()):
        raise ValueError("pickled weights are not read: save the adapter with safe_serialization=True")
    if not file.is_file():
        raise ValueError(f"there is no file {file}")
    return file


def _adapter_config(weights: Path) -> dict[str, Any]:
    """The adapter's config, or {} if the weights file has none beside it."""
    file = weights.with_name(CONFIG)
    if not file.exists():
        return {}
    try:
        config = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {CONFIG}: {first_line(error)}") from error
    # P-tuning saves its encoder's output, which is a table of the same kind.
    if config.get("peft_type") not in ("PROMPT_TUNING", "P_TUNING"):
        raise ValueError(f"expected a PROMPT_TUNING adapter, got {config.get('peft_type')}")
    return config


def _tensor(weights: Path) -> Rows:
    try:
        with safe_open(weights, "pt") as tensors:  # NumPy has no bfloat16
            if (names := list(tensors.keys())) != [TENSOR]:
                other = min(set(names) - {TENSOR}, default="none")
                raise ValueError(f"expected only the tensor {TENSOR}, got {other}")
            tensor = tensors.get_tensor(TENSOR)
    except SafetensorError as error:
        raise ValueError(f"{weights.name} is not a whole safetensors file: {first_line(error)}") from error
    if not tensor.is_floating_point():
        raise ValueError(f"expected floating-point numbers, got {tensor.dtype}")
    rows: Rows = tensor.float().numpy().copy()  # not a view of a file that may be overwritten
    return rows


def embedding_width(checkpoint: "Checkpoint") -> int:
    text = checkpoint.config.get_text_config()
    return int(getattr(text, "word_embed_proj_dim", None) or getattr(text, "embedding_size", None) or text.hidden_size)


def _read(path: Path, checkpoint: "Checkpoint") -> Rows:
    weights = _weights_file(path)
    config, rows = _adapter_config(weights), _tensor(weights)
    width = embedding_width(checkpoint)
    if rows.ndim != 2 or not len(rows) or rows.shape[1] != width:
        raise ValueError(f"expected rows of width {width} for {checkpoint.name}, got a table of shape {rows.shape}")
    if not np.isfinite(rows).all():
        raise ValueError("the table holds NaN or infinity")
    # For an encoder-decoder model PEFT saves two tables end to end, and generates with the first alone.
    tables = config.get("num_transformer_submodules") or (2 if checkpoint.config.is_encoder_decoder else 1)
    if checkpoint.config.is_encoder_decoder and not config:
        raise ValueError(f"an encoder-decoder model needs {CONFIG} beside the table, to tell which rows are whose")
    count = config.get("num_virtual_tokens", len(rows))
    if not (isinstance(count, int) and tables in (1, 2) and count * tables == len(rows)):
        raise ValueError(f"{CONFIG} promises {tables} x {count} virtual tokens, but the table has {len(rows)} rows")
    if checkpoint.context and count >= checkpoint.context:
        raise ValueError(f"its {count} rows fill the model's context of {checkpoint.context}")
    return rows[:count]


def _placeholders(rows: Rows) -> dict[int, Placeholder]:
    table, digest = Table(rows), hashlib.sha256(b"soft prompt" + rows.tobytes()).digest()
    return {
        number: Placeholder(table, row, PLACEHOLDER_TOKEN)
        for row, number in enumerate(placeholder_ids(digest, len(rows)))
    }


def read_soft_table(table: SoftTable, width: int) -> dict[int, Placeholder]:
    """The placeholders of a request's table, which are those of the same table in a file. Raises `Refusal`."""
    if table["shape"][1] != width:
        raise bad_option("invalid", "soft_prompt.shape", f"expected rows of width {width}, got {table['shape'][1]}")
    try:
        rows = np.frombuffer(base64.b64decode(table["data"], validate=True), "<f4").reshape(table["shape"])
    except ValueError:
        raise bad_option("invalid", "soft_prompt.data", "expected base64") from None
    if not np.abs(rows).max() <= LARGEST_VALUE:
        reason = f"expected finite values from {-LARGEST_VALUE:,} to {LARGEST_VALUE:,}"
        raise bad_option("invalid", "soft_prompt.data", reason)
    return _placeholders(rows.astype(np.float32))


def load_soft_prompts(entries: list[str], checkpoint: "Checkpoint") -> dict[str, dict[int, Placeholder]]:
    """For each `NAME=PATH`, the placeholders of its virtual tokens, in order."""
    prompts: dict[str, dict[int, Placeholder]] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if not path or not NAME.fullmatch(name):
            raise StartupError(f"--soft-prompt: expected NAME=PATH with a name of A-Za-z0-9_.-, got {entry!r}")
        if name in prompts:
            raise StartupError(f"--soft-prompt: the name {name} is given twice")
        try:
            prompts[name] = _placeholders(_read(Path(path).expanduser(), checkpoint))
        except (OSError, ValueError) as error:
            raise StartupError(f"--soft-prompt {name}: {first_line(error)}") from error
    return prompts
