"""Images on a GGUF model, from an mmproj beside it or from the tower in an Ollama blob."""

import json

import numpy as np
import pytest
import torch
from gguf import TokenType

from tests.support.gguf_files import WIDTHS, write_gguf
from tests.support.gguf_hybrids import save_hybrid
from tests.support.image_models import ImageModel, Seeing, assert_sees_as_transformers
from tests.support.loading import find, load
from tests.support.models import open_as_stored
from tests.support.projectors import as_in_blob, as_mmproj
from tests.support.vision import noise
from warmchat.errors import Unsuitable
from warmchat.runners.hf.vision.projector import Projector
from warmchat.runners.hf.vision.sources import ProjectorTower
from warmchat.runners.hf.vision.tower import Vision

IMAGE = noise(90, 37)
MESSAGES = [["look at ", IMAGE, "the old roof"]]


def swapped(model):
    metadata, tensors = as_mmproj(model)
    other = {"up": "down", "down": "up"}
    names = {name: next((name.replace(a, b) for a, b in other.items() if f"ffn_{a}" in name), name) for name in tensors}
    return metadata, {names[name]: each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("family", "convert"),
    [
        *((family, as_mmproj) for family in ("qwen3_vl", "qwen4_moe", "gemma3", "gemma4", "gemma4_unified")),
        *((family, as_in_blob) for family in ("qwen3_vl", "qwen3_5", "gemma3")),
        ("gemma3", swapped),
    ],
)
def test_a_tower_gives_the_embeddings_of_the_model_that_it_was_converted_from(tmp_path, family, convert):
    model = ImageModel(tmp_path, family)
    path = write_gguf(tmp_path / "tower.gguf", "blob" if convert is as_in_blob else "clip", *convert(model.model))
    source = ProjectorTower(find(tmp_path), Projector(path))
    source.check_weights()
    images = source.family(source.config, source.text_config, source.processor_settings(), 140)
    rows = Vision(images, source, "cpu", "float32").embed(*images.cut(IMAGE, low_detail=False))
    inputs = model.processor.image_processor([IMAGE], return_tensors="pt")
    given = [inputs[name] for name in ("pixel_values", "image_grid_thw", "image_position_ids") if name in inputs]
    with torch.no_grad():
        output = model.model.model.get_image_features(*given, return_dict=True)
    expected = [output.pooler_output[0], *(each[0] for each in getattr(output, "deepstack_features", ()))]
    np.testing.assert_allclose(rows, torch.stack(expected, 1).squeeze(1), atol=1e-4)


def save_gguf(folder, family, text, *, in_blob=False, **metadata):
    """Write the text model and its tower, and return the former's path with the whole model."""
    model, path = ImageModel(folder / "whole", family, **WIDTHS), folder / "gguf" / "model.gguf"
    tokenizer = model.processor.tokenizer
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [TokenType.CONTROL if each in tokenizer.added_tokens_encoder else TokenType.NORMAL for each in tokens]
    merges = [" ".join(merge) for merge in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    fields = {"tokens": tokens, "token_type": list(map(int, kinds)), "merges": merges}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    metadata["tokenizer.chat_template"] = tokenizer.chat_template
    own, tower = as_in_blob(model.model) if in_blob else ({}, {})
    alone = save_hybrid(path, text, lambda tensors: tensors | tower, metadata=metadata | own)
    model.model.model.language_model.load_state_dict(alone.model.state_dict())
    model.model.lm_head.load_state_dict(alone.lm_head.state_dict())
    if not in_blob:
        write_gguf(path.with_name("mmproj-model.gguf"), "clip", *as_mmproj(model.model))
    return path, model


AXES = {"rope.dimension_sections": [14, 1, 1, 0]}


@pytest.mark.parametrize(
    ("family", "text", "settings"),
    [
        ("qwen3_5", "qwen3_5_text", AXES),
        ("qwen3_5", "qwen3_5_text", AXES | {"in_blob": True}),
        ("gemma4", "gemma4_text", {}),
        ("gemma4 with experts", "gemma4_text with experts", {}),
    ],
)
def test_a_gguf_model_sees_as_transformers_does(tmp_path, monkeypatch, family, text, settings):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    path, model = save_gguf(tmp_path, family, text, **settings)
    checkpoint = find(path)
    assert_sees_as_transformers(Seeing(checkpoint, open_as_stored(checkpoint), 140), model, MESSAGES, 0.03)


def test_another_projector_gives_an_image_other_ids_and_a_wrong_one_leaves_text_served(tmp_path):
    path, model = save_gguf(tmp_path, "qwen3_5", "qwen3_5_text", **AXES)
    runner, projector = open_as_stored(find(path)), path.with_name("mmproj-model.gguf")
    before, (metadata, tensors) = Seeing(find(path), runner).prompt(MESSAGES), as_mmproj(model.model)
    write_gguf(projector, "clip", metadata, tensors | {"mm.2.bias": tensors["mm.2.bias"] + 1})
    after = Seeing(find(path), runner).prompt(MESSAGES)
    assert {token for token in before.tokens if token < 0}.isdisjoint(after.tokens)

    write_gguf(projector, "clip", metadata | {"projector_type": "pixtral"}, tensors)
    with pytest.raises(Unsuitable, match="no 'pixtral' tower for a qwen3_5_text model"):
        Seeing(find(path), runner)
    write_gguf(projector, "clip", metadata, tensors | {"mm.2.weight": tensors["mm.2.weight"][:128]})
    note = load(path, tmp_path / "cache").notes["images"]
    assert note.startswith("off: the tower in mmproj-model.gguf cannot be used: it is another model's")
