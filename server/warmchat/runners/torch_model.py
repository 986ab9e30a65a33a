"""What the packed and stock runners share: a transformers model, and the way tokens go in and logits come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

from warmchat.errors import StartupError, first_line
from warmchat.runners.checkpoint import Checkpoint
from warmchat.runners.interface import Segment


@dataclass(frozen=True, slots=True)
class DeviceLogits:
    rows: torch.Tensor

    def collect(self) -> NDArray[np.float32]:
        return self.rows.float().cpu().numpy()


def load_model(checkpoint: Checkpoint, device: str, precision: str) -> Any:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, dtype=getattr(torch, precision), trust_remote_code=False, output_loading_info=True
        )
        model, report = loaded
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"its weights lack {min(report['missing_keys'])}")
        return model.to(device).eval()
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise StartupError(f"cannot load {checkpoint.name}: {first_line(error)}") from error


def step_sizes(device: str) -> tuple[int, int]:
    """A runner's `step_tokens` and `shared_step_tokens`."""
    return (256, 32) if device == "cpu" else (2048, 512)


def model_inputs(model: Any, batch: Sequence[Segment]) -> dict[str, torch.Tensor]:
    """The batch as one row."""
    tokens: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    overrides: dict[int, NDArray[np.float32]] = {}
    for segment in batch:
        overrides.update({len(tokens) + index: vector for index, vector in segment.embeddings.items()})
        tokens += segment.tokens
        positions += range(segment.start, segment.end)
        wanted += range(len(tokens) - segment.logits, len(tokens))
    inputs = {
        "input_ids": torch.tensor([tokens], device=model.device),
        "position_ids": torch.tensor([positions], device=model.device),
        "logits_to_keep": torch.tensor(wanted, dtype=torch.long, device=model.device),
    }
    if overrides:
        embeddings = inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
        embeddings[0, list(overrides)] = torch.from_numpy(np.stack(list(overrides.values()))).to(embeddings)
    return inputs


@torch.inference_mode()
def cold_logits(model: Any, tokens: Sequence[int]) -> NDArray[np.float32]:
    return DeviceLogits(model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]).collect()
