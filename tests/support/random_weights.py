"""A source of weights for any config, which makes them up as they are asked for."""

from functools import cached_property

import numpy as np
import torch

from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.models.reference.forward import model_without_weights
from warmchat.models.spec.families import model_spec
from warmchat.runners.cuda.fused.model import FusedModel
from warmchat.runners.cuda.fused.runner import FusedCudaRunner
from warmchat.runners.cuda.fused.weights import Weights

SPREAD = 0.02
FOUR_BITS = WeightFormat(4, 128, 128, zero=8)  # GPTQ's and AWQ's usual groups


class RandomWeights:
    def __init__(self, config, device, dtype, format=None):
        """With a `format`, the layers' matrices are quantised. The embeddings and the head never are."""
        self.config, self._device, self._dtype, self._format = config, device, dtype, format
        self._matrices = {}  # by shape

    @cached_property
    def tensor_files(self):
        return model_without_weights(self.config).state_dict()

    def tensor(self, name):
        return torch.ones(self.tensor_files[name].shape)

    def stored(self, name):
        shape = self.tensor_files[name].shape
        if not self._format or ".layers." not in name:
            return torch.empty(shape, device=self._device, dtype=self._dtype).normal_(std=SPREAD)
        if shape not in self._matrices:
            codes = np.random.default_rng(0).integers(1, 16, (shape[:-1].numel(), shape[-1]), np.uint8)
            scales = np.full((len(codes), shape[-1] // self._format.block), SPREAD / 4, np.float16)
            self._matrices[shape] = QuantisedMatrix(self._format, codes, scales)
        return self._matrices[shape]


def random_runner(config, device, precision, format=None):
    """With every fast part on."""
    place, dtype = torch.empty(0, device=device).device, getattr(torch, precision)
    weights = Weights(RandomWeights(config, place, dtype, format), model_spec(config), place, dtype)
    runner = FusedCudaRunner(FusedModel(weights, False, lambda *_: None), device, precision)
    for part in ("graphs", "sampling"):
        runner.switch(part, True)
    return runner
