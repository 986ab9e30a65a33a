"""Prompt-tuning adapters, laid out as PEFT's `save_pretrained` lays them out."""

import json

from safetensors.torch import save_file


def save_adapter(folder, table, tensor="prompt_embeddings", **changes):
    folder.mkdir()
    save_file({tensor: table}, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",
        "num_virtual_tokens": len(table),
        "num_transformer_submodules": 1,
        "token_dim": table.shape[-1],
    }
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    return folder
