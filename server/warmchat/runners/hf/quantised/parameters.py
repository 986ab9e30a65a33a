"""Reads a transformers model's parameters from a checkpoint one at a time, with that library's own renamings."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.quantise.quantised import QuantisedMatrix, joined

# Conversions that only put whole rows end to end, which can be done to quantised rows too. Each step has its axis.
JOINS = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)], [(Concatenate, 0)])


@dataclass
class _Conversion:
    """Makes one parameter or several from stored tensors, such as a layer's experts from each one's matrices."""

    converter: Any
    first_target: str
    sources: dict[str, list[str]] = field(default_factory=partial(defaultdict, list))  # by the pattern that they match


class Parameters:
    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint, self._model = checkpoint, model
        self._renamed: dict[str, str] = {}
        self._converted: dict[str, _Conversion] = {}
        # A GGUF's reader gives the parameters as the model runs them.
        transforms = [] if checkpoint.model_file else get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        known, prefix = model.state_dict(), model.base_model_prefix
        for source in sorted(checkpoint.tensor_files, key=dot_natural_key):
            name, pattern = rename_source_key(source, renamings, converters, prefix, known)
            if name not in known:
                name, pattern = rename_source_key(source, [], [], prefix, known)
            if pattern is None:
                # A tensor that an adapter changes is listed under its stored name too, where it is unchanged.
                if self._renamed.get(name) != name:
                    self._renamed[name] = source
            else:
                self._add_source(name, next(each for each in converters if pattern in each.source_patterns))
                self._converted[name].sources[pattern].append(source)

    def floats(self, name: str) -> torch.Tensor:
        """In the type that it is stored in. Raises `Unsuitable` if the checkpoint lacks it."""
        name = self._stored_under(name)
        read = self._checkpoint.reader.floats
        if not (conversion := self._converted.get(name)):
            return read(self._renamed.get(name, name))
        converter = copy.deepcopy(conversion.converter)
        for pattern, sources in conversion.sources.items():
            for source in sources:
                converter.add_tensor(conversion.first_target, source, pattern, partial(read, source))
        made = converter.convert(conversion.first_target, model=self._model, config=self._model.config)[name]
        tensor: torch.Tensor = made[0] if isinstance(made, list) else made
        return tensor

    def quantised(self, name: str) -> QuantisedMatrix | None:
        """As `Checkpoint.stored` gives it. None if it is stored as floats, or if transformers rearranges its values."""
        name = self._stored_under(name)
        if not (conversion := self._converted.get(name)):
            stored = self._checkpoint.stored(self._renamed.get(name, name))
            return stored if isinstance(stored, QuantisedMatrix) else None
        converter = conversion.converter
        if [(type(step), getattr(step, "dim", None)) for step in converter.operations] not in JOINS:
            return None
        each_expert = zip(*(conversion.sources[pattern] for pattern in converter.source_patterns), strict=True)
        return joined([self._checkpoint.stored(source) for sources in each_expert for source in sources])

    def _add_source(self, name: str, converter: Any) -> None:
        if name not in self._converted:
            first = converter.target_patterns[0]
            targets = [name.replace(first, target) for target in converter.target_patterns]
            self._converted |= dict.fromkeys(targets, _Conversion(converter, name))

    def _stored_under(self, name: str) -> str:
        """Tied parameters may be stored under any one of their names."""
        tied = self._checkpoint.skeleton.tied
        first = tied.get(name, name)
        names = (name, first, *(other for other in tied if tied[other] == first))
        if found := next((each for each in names if each in self._renamed or each in self._converted), None):
            return found
        raise Unsuitable(f"its weights lack {name}")
