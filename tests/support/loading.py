"""Starts a model as the server does, and compares a runner with transformers."""

import json

import numpy as np
import psutil
import torch

from tests.support.engines import Driver
from tests.support.models import VOCABULARY
from warmchat.models.files.locate import find_checkpoint
from warmchat.serving.load.loading import load_model
from warmchat.serving.load.plan import check_fit, find_room, plan_models
from warmchat.settings import Settings


def find(name, **options):
    return find_checkpoint(str(name), lambda *_: None, **options)


def load(model, cache_dir, **changes):
    given = {"device": "cpu", "precision": "float32", "threads": 1, "kv_memory": "4MB", "disk_cache": 0}
    return load_model(Settings(model=str(model), cache_dir=cache_dir, **given | changes), lambda *_: None)


def check_memory(checkpoints, device, precision, without=()):
    settings = Settings(device=device, precision=precision, without=list(without))
    check_fit(plan_models(checkpoints, settings, find_room(settings)))


def assert_same_scores(runner, model, tolerance=2e-4):
    prompt = list(range(10, 60))
    turn = Driver(runner).run(prompt, 3, logprobs=VOCABULARY)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([prompt + turn.tokens[:-1]])).logits[0, -3:].log_softmax(-1)
    for choice, row in zip(turn.choices, expected, strict=True):
        tokens, scores = zip(*choice.alternatives, strict=True)
        np.testing.assert_allclose(scores, row[list(tokens)], atol=tolerance)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_free_memory(monkeypatch, size):
    memory = psutil.virtual_memory()._replace(available=int(size))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
