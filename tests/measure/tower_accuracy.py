"""How far a trained tower's precision moves its embeddings, and the answers of the text model in float32.

python -m tests.measure.tower_accuracy IMAGE ... [--model MODEL] [--low-detail] [--precisions bfloat16 int8]

Each answer is transformers' greedy one from the tower in float32, and is then scored with the other embeddings.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.hf.vision.finding import open_vision

QUESTIONS = ("Describe this image in detail.", "Write out the text in this image.")
ANSWER_TOKENS = 48


def with_image(model, family, tokenizer, tokens, rows):
    embeddings = model.get_input_embeddings()(tokens)
    embeddings[tokens == tokenizer.convert_tokens_to_ids(family.image_token)] = rows
    return embeddings


def prompt_of(family, tokenizer, image, question, low_detail):
    tiles = family.tiles(*image.size, low_detail=low_detail)
    text = "".join(tile.label + family.image_token * tile.tokens for tile in tiles) + family.closing
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer(prompt.replace(family.marker, text), add_special_tokens=False, return_tensors="pt").input_ids


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--low-detail", action="store_true")
    parser.add_argument("--precisions", nargs="+", default=["int8"], help="the runner's, to compare with float32")
    arguments = parser.parse_args()
    precisions = "float32", *arguments.precisions
    folder = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors"]))
    checkpoint, tokenizer = Checkpoint(arguments.model, folder), AutoTokenizer.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    towers = {each: open_vision(checkpoint, SimpleNamespace(device="cpu", precision=each), None) for each in precisions}
    family, low_detail, found = towers["float32"].family, arguments.low_detail, defaultdict(lambda: defaultdict(list))
    for image in (Image.open(path).convert("RGB") for path in arguments.images):
        tiles = family.cut(image, low_detail=low_detail)
        rows = {name: torch.from_numpy(np.concatenate([*map(tower.embed, tiles)])) for name, tower in towers.items()}
        for name in arguments.precisions:
            found[name]["cosine"] += torch.cosine_similarity(rows[name], rows["float32"]).tolist()
        for question in QUESTIONS:
            prompt, logprobs = prompt_of(family, tokenizer, image, question, low_detail), {}
            given = with_image(model, family, tokenizer, prompt, rows["float32"])
            answer = model.generate(prompt, inputs_embeds=given, max_new_tokens=ANSWER_TOKENS, do_sample=False)
            for name in precisions:
                logits = model(inputs_embeds=with_image(model, family, tokenizer, answer[:, :-1], rows[name])).logits
                logprobs[name] = logits[0, prompt.shape[1] - 1 :].log_softmax(-1)
            exact = logprobs.pop("float32")
            for name, own in logprobs.items():
                found[name]["kl"] += (exact.exp() * (exact - own)).sum(-1).tolist()
                found[name]["same"] += (own.argmax(-1) == exact.argmax(-1)).tolist()
    print("tower | mean cosine | least cosine | answers' tokens | KL | same top token")
    for name, each in found.items():
        cosines = f"{np.mean(each['cosine']):.5f} | {min(each['cosine']):.4f}"
        print(f"{name} | {cosines} | {len(each['kl'])} | {np.mean(each['kl']):.5f} | {np.mean(each['same']):.1%}")


if __name__ == "__main__":
    main()
