"""Mean KL from float32: `python -m tests.measure.accuracy QUESTIONS.jsonl [MODEL [CANDIDATE ...]]`.

Each line has `turns`, a list of user messages. The model answers them, and every position of the conversation counts.
A candidate is a precision, or a GGUF file of the same model. The default is `int8`.
End it with `+kv8` for `--kv-precision int8`.
"""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.engines import Driver
from warmchat.cache.types import CacheKey
from warmchat.runners.interface import Segment
from warmchat.serving.load.loading import load_model
from warmchat.settings import DEFAULT_MODEL, Settings

REPLY_TOKENS = 64


def open_candidate(model, candidate):
    weights = candidate.removesuffix("+kv8")
    choice = {"model": weights} if weights.endswith(".gguf") else {"model": model, "precision": weights}
    settings = Settings(device="cpu", kv_precision="auto" if weights == candidate else "int8", **choice)
    return closing(load_model(settings, lambda *_: None).runner)


def converse(driver, tokenizer, turns):
    history = []
    for turn in turns:
        history.append({"role": "user", "content": turn})
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
        reply = driver.run(prompt, REPLY_TOKENS, temperature=0.7).tokens
        reply = reply[: reply.index(tokenizer.eos_token_id)] if tokenizer.eos_token_id in reply else reply
        history.append({"role": "assistant", "content": tokenizer.decode(reply)})
    return tokenizer.apply_chat_template(history)["input_ids"]


def write_conversations(path, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    with open_candidate(model, "int8") as runner:
        driver = Driver(runner, 8192)
        return [converse(driver, tokenizer, json.loads(line)["turns"]) for line in Path(path).read_text().splitlines()]


@torch.no_grad()
def save_references(model, conversations, folder):
    """They wait on disk, so that only one model is in memory at a time."""
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for index, tokens in enumerate(conversations):
        torch.save(reference(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1), folder / str(index))


def all_logits(driver, tokens):
    allocation = driver.cache.acquire(tokens, CacheKey(b"cold", ""))
    chunks = [(tokens[start : start + 256], start) for start in range(0, len(tokens), 256)]
    rows = [
        driver.runner.submit([Segment(chunk, start, allocation.pages, len(chunk))]).collect() for chunk, start in chunks
    ]
    driver.cache.release(allocation, [])
    return torch.cat([torch.from_numpy(row) for row in rows])


def compare(model, candidate, conversations, folder):
    divergences, agreements = [], []
    with open_candidate(model, candidate) as runner:
        driver = Driver(runner, 8192)
        for index, tokens in enumerate(conversations):
            ours, exact = all_logits(driver, tokens).log_softmax(-1), torch.load(folder / str(index))
            divergences.append((exact.exp() * (exact - ours)).sum(-1))
            agreements.append(exact.argmax(-1) == ours.argmax(-1))
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float()
    print(
        f"{candidate}, {len(divergence)} positions: mean KL {divergence.mean():.5f}, "
        f"99th percentile {divergence.quantile(0.99):.4f}, same top token at {agreement.mean():.1%}"
    )


def main(path, model=DEFAULT_MODEL, *candidates):
    conversations = write_conversations(path, model)
    with tempfile.TemporaryDirectory() as name:
        save_references(model, conversations, Path(name))
        for candidate in candidates or ["int8"]:
            compare(model, candidate, conversations, Path(name))


if __name__ == "__main__":
    main(*sys.argv[1:])
