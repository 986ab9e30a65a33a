"""What each family's vision tower costs at its published size, with random weights: at the start, and for an image.

python -m tests.measure.images [--families gemma3 ...] [--size 1024x768] [--precision int8]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from tests.support.vision import noise
from warmchat.heap import release_freed_memory
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.hf.vision.finding import find_tower, open_vision
from warmchat.sizes import format_size

SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
# The tower's config, where it is not transformers' default, and the processor's settings.
FAMILIES = {
    "qwen3_5": ({}, {"patch_size": 16, "size": {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}}),
    "gemma3": (SIGLIP | {"image_size": 896, "patch_size": 14}, {"size": {"height": 896, "width": 896}}),
    "gemma4": ({}, {"max_soft_tokens": 280}),
    "gemma4_unified": ({}, {"max_soft_tokens": 280}),
}


def save_tower(folder, family):
    tower, settings = FAMILIES[family]
    AutoConfig.for_model(family, vision_config=tower).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    shapes = find_tower(Checkpoint(family, folder)).shapes
    weights = {name: torch.empty(shape, dtype=torch.bfloat16).normal_(std=0.02) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")


def resident():
    release_freed_memory()
    return psutil.Process().memory_info().rss


def measure(folder, image, precision):
    runner = SimpleNamespace(device="cpu", precision=precision, image_inputs=("axes", "spans", "deepstack"))
    before, started = resident(), time.perf_counter()
    vision = open_vision(Checkpoint(folder.name, folder), runner, None)
    opening, seconds = time.perf_counter() - started, []
    at_start = resident() - before
    for _ in range(2):
        started = time.perf_counter()
        rows = vision.embed(*vision.family.cut(image, low_detail=False))
        seconds.append(time.perf_counter() - started)
    memory = (format_size(max(0, size)) for size in (at_start, resident() - before, vision.size))
    return f"{opening:.2f} s", *memory, len(rows), *(f"{each:.1f} s" for each in seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--size", default="1024x768")
    parser.add_argument("--precision", default="int8", help="the runner's")
    arguments = parser.parse_args()
    image = noise(*map(int, arguments.size.split("x")))
    print("family | start | memory then | memory after an image | planned | tokens | first image | second image")
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            save_tower(Path(folder), family)
            print(family, *measure(Path(folder), image, arguments.precision), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
