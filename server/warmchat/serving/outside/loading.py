"""Loads the text side of `--model`, and connects to the engines of `--engine`. It must not import torch."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from warmchat.errors import StartupError
from warmchat.heap import release_freed_memory
from warmchat.models.progress import Progress
from warmchat.models.tokenizer.wrapper import WrappedTokenizer
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template.render import Template
from warmchat.serving.load.text import check_first_turn, text_fields
from warmchat.serving.outside.engine import OutsideEngine
from warmchat.serving.outside.link import KEY_VARIABLE
from warmchat.serving.outside.model import OutsideModel
from warmchat.serving.outside.pool import EnginePool
from warmchat.serving.outside.server import Needs
from warmchat.serving.parser_choice import describe_format
from warmchat.serving.pool.details import Details
from warmchat.settings import Settings

PROGRAM = ("-m", "warmchat.serving.outside.text_process")
LOCAL_FLAGS = (
    *("allow_model", "model_memory", "device", "precision", "threads", "soft_prompt", "image_tokens", "kv_memory"),
    *("host_cache", "disk_cache", "max_running", "step_tokens", "prefill_chunk", "draft_model", "without"),
    "kv_precision",
)


def load_outside_model(settings: Settings, progress: Progress) -> OutsideModel:
    _refuse_local_flags(settings)
    progress("Loading the tokenizer", 0, 0)
    text = _read_text(settings)
    fingerprint = hashlib.sha256(text["backend"].encode()).hexdigest()[:24]
    backend = Tokenizer.from_str(text.pop("backend"))
    tokenizer = WrappedTokenizer(backend, **text["settings"])
    template = Template(tokenizer, text["given_template"], preamble=text["preamble"])
    added = backend.get_added_tokens_decoder()
    controls = {each.content: token for token, each in added.items() if each.special and each.content in template.text}
    is_shared = settings.redis_url is not None and not settings.own_engine
    needs = Needs(settings.model, Vocabulary(backend), controls, settings.has_several_identities, is_shared)

    progress("Waiting for the engine", 0, 0)
    with ExitStack() as on_failure:
        pool = EnginePool(settings.engine, os.environ.get(KEY_VARIABLE), needs, settings.engine_wait)
        on_failure.callback((engine := OutsideEngine(pool)).close)
        kind, context = engine.run(pool.start(settings.context))
        token_count = max(backend.get_vocab_size(), max(added, default=0) + 1)
        no_images = MultimodalInputs(why_no_images="an outside engine is sent only token ids")
        fields = text_fields(settings, tokenizer, template, context, token_count, text["generation_config"], no_images)
        needs.vocabulary = fields["vocabulary"]
        model = OutsideModel(**fields, fingerprint=fingerprint, engine=engine, kind=kind)
        check_first_turn(model, settings.default_options)
        on_failure.pop_all()
    release_freed_memory()
    return replace(model, details=Details(format=kind.name), notes={"tool calls": describe_format(model)})


def _refuse_local_flags(settings: Settings) -> None:
    usual = Settings()
    for name in LOCAL_FLAGS:
        if getattr(settings, name) != getattr(usual, name):
            flag = name.replace("_", "-")
            raise StartupError(f"--{flag} is for a model that warmchat computes itself: with --engine, leave it out")


def _read_text(settings: Settings) -> dict[str, Any]:
    given = json.dumps([settings.model, settings.revision, settings.chat_template]).encode()
    result = subprocess.run([sys.executable, "-P", *PROGRAM], input=given, capture_output=True, check=False)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"cannot load the tokenizer of {settings.model}: {cause}")
    text: dict[str, Any] = json.loads(result.stdout.rstrip().rpartition(b"\n")[2])
    if "problem" in text:
        raise StartupError(text["problem"])
    return text
