"""Mean KL of the default precision from float32: `python -m tests.measure.accuracy QUESTIONS.jsonl [MODEL]`.

Each line has `turns`, a list of user messages. The model answers them, and every position of the conversation counts.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.engines import Driver
from warmchat.cache.interface import CacheKey
from warmchat.runners.interface import Segment
from warmchat.serving.loading import load_model
from warmchat.settings import DEFAULT_MODEL, Settings

REPLY_TOKENS = 64


def converse(driver, tokenizer, turns):
    history = []
    for turn in turns:
        history.append({"role": "user", "content": turn})
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
        reply = driver.run(prompt, REPLY_TOKENS, temperature=0.7).tokens
        reply = reply[: reply.index(tokenizer.eos_token_id)] if tokenizer.eos_token_id in reply else reply
        history.append({"role": "assistant", "content": tokenizer.decode(reply)})
    return tokenizer.apply_chat_template(history)["input_ids"]


def all_logits(driver, tokens):
    allocation = driver.cache.acquire(tokens, CacheKey(b"cold", ""))
    chunks = [(tokens[start : start + 256], start) for start in range(0, len(tokens), 256)]
    rows = [
        driver.runner.submit([Segment(chunk, start, allocation.pages, len(chunk))]).collect() for chunk, start in chunks
    ]
    driver.cache.release(allocation, [])
    return torch.cat([torch.from_numpy(row) for row in rows])


@torch.no_grad()
def main(path, model=DEFAULT_MODEL):
    settings = Settings(device="cpu", model=model)
    driver = Driver(load_model(settings, lambda *_: None).runner, 8192)
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    reference = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    divergences, agreements = [], []
    for line in Path(path).read_text().splitlines():
        tokens = converse(driver, tokenizer, json.loads(line)["turns"])
        ours = all_logits(driver, tokens).log_softmax(-1)
        exact = reference(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        divergences.append((exact.exp() * (exact - ours)).sum(-1))
        agreements.append(exact.argmax(-1) == ours.argmax(-1))
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float()
    print(
        f"{len(divergence)} positions: mean KL {divergence.mean():.5f}, 99th percentile {divergence.quantile(0.99):.4f}"
    )
    print(f"same top token at {agreement.mean():.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
