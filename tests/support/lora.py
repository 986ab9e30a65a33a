"""Random LoRA adapters in PEFT's format. The oracle runs them beside the base's layers, and merges nothing."""

import json

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D


class Adapter:
    """Changes `model` in place, and collects the tensors that PEFT would save."""

    def __init__(self, model):
        self.model, self.tensors = model, {}
        self._random = torch.Generator().manual_seed(1)

    def noise(self, *shape):
        return torch.randn(shape, generator=self._random) * 0.1

    def add_lora(self, suffixes, rank=4, scale=2.0, dora=False, bias=False):
        for name, module in self.model.named_modules():
            if name.endswith(suffixes):
                self._add_to(name, module, rank, scale, dora, bias)
        return self

    def _add_to(self, name, module, rank, scale, dora, bias):
        is_table = isinstance(module, torch.nn.Embedding)
        weight = (module.weight.T if is_table or isinstance(module, Conv1D) else module.weight).detach()
        down, up = self.noise(rank, weight.shape[1]), self.noise(len(weight), rank)
        parts = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        self.tensors |= {f"{name}.{parts[0]}": down, f"{name}.{parts[1]}": up}
        gain, offset = 1, 0
        if dora:
            gain = 1 + self.noise(len(weight))
            self.tensors[f"{name}.lora_magnitude_vector"] = gain * (weight + scale * up @ down).norm(dim=1)
        if bias:
            offset = self.tensors[f"{name}.lora_B.bias"] = self.noise(len(weight))

        def add_branch(_, inputs, output):
            hidden = down.T[inputs[0]] * getattr(module, "embed_scale", 1) if is_table else inputs[0] @ down.T
            own_bias = 0 if getattr(module, "bias", None) is None else module.bias
            return gain * (output - own_bias + scale * (hidden @ up.T + offset)) + own_bias

        module.register_forward_hook(add_branch)

    def retrain(self, name, saved_as=None):
        """Give a parameter a new value of its own, which no longer follows any that it was tied to."""
        module, _, attribute = name.rpartition(".")
        old = self.model.get_parameter(name).detach()
        self.tensors[saved_as or name] = new = old + self.noise(*old.shape)
        setattr(self.model.get_submodule(module), attribute, torch.nn.Parameter(new))
        return self

    def save(self, folder, base=None, **settings):
        folder.mkdir(exist_ok=True)
        tensors = {f"base_model.model.{name}": tensor.detach().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": base and str(base)}
        (folder / "adapter_config.json").write_text(json.dumps(config | settings))
        return folder
