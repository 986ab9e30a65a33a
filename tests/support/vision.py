"""A tiny random vision model with transformers' own processor, and images to show it."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3ImageProcessorPil, Idefics3Processor

from tests.support.models import SIZES
from tests.support.tokenizers import byte_level, for_transformers

TILE, TILE_ROWS, FULL_SIZE = 32, 4, 96
GRID = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_vision_model(folder, family="idefics3", tower_changes=None, **changes):
    """Write a checkpoint, and return the model and the processor as transformers runs them."""
    torch.manual_seed(0)
    tokenizer = for_transformers(byte_level(), TEMPLATE)
    tokenizer.add_tokens(["<global-img>", *GRID], special_tokens=True)
    images = Idefics3ImageProcessorPil(size={"longest_edge": FULL_SIZE}, max_image_size={"longest_edge": TILE})
    processor = Idefics3Processor(images, tokenizer, image_seq_len=TILE_ROWS, chat_template=TEMPLATE)
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        family,
        text_config=SIZES | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=tower | {"image_size": TILE, "patch_size": 8} | (tower_changes or {}),
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        scale_factor=2,
        **changes,
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def counted(monkeypatch, owner, name):
    """A list that grows with each call of a method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or method(*arguments))
    return calls


def scores(wire, reply):
    deltas = [event for event in wire.events if event["type"] == "delta" and event["turn"] == reply["turn"]]
    return [(token["id"], token["logprob"]) for event in deltas for token in event.get("tokens", ())]


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url_of(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"
