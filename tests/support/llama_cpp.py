"""Runs llama.cpp's programs, as an oracle for GGUF files."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import numpy as np

from tests.support.needs import missing
from tests.support.redis_server import free_port

CONTEXT = 64  # llama-perplexity scores the second half of this many tokens
SCORED = slice(CONTEXT // 2, CONTEXT - 1)
RANGE = 16  # it stores no log-probability further than this below the best one


def require():
    for program in ("llama-quantize", "llama-perplexity", "llama-tokenize", "llama-server"):
        if not shutil.which(program):
            missing(f"{program} is not installed")


def _run(program, *arguments):
    result = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, errors="replace", timeout=120
    )
    assert result.returncode == 0, f"{program} ended with {result.returncode}: {result.stderr[-2000:]}"
    return result.stdout


@contextmanager
def server(path, *flags):
    """llama-server on loopback, as an HTTP client."""
    port, log = free_port(), path.with_suffix(".log")
    own = "--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 512, "--parallel", 1, "--device", "none"
    command = ["llama-server", "--model", path, *own, "--no-warmup", "--chat-template", "chatml", *flags]
    with (
        log.open("wb") as output,
        subprocess.Popen(list(map(str, command)), cwd=path.parent, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        try:
            while not _is_ready(http):
                assert process.poll() is None, log.read_text(errors="replace")
                time.sleep(0.05)
            yield http
        finally:
            process.kill()


def _is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def quantise(source, kind):
    """Write a file of this type, such as Q4_K_M, beside `source`."""
    target = source.with_name(f"{source.stem}-{kind}.gguf")
    _run("llama-quantize", source, target, kind, 2)
    return target


def tokenise(path, text):
    return json.loads(_run("llama-tokenize", "--model", path, "--file", _saved(path, text), "--ids", "--no-escape"))


def score(path, text):
    """The first CONTEXT tokens of a text at least twice that long, and the log-probabilities after each in SCORED."""
    saved = path.with_suffix(".scores")
    sizes = "--ctx-size", CONTEXT, "--batch-size", CONTEXT, "--chunks", 1, "--threads", 1
    flags = "--no-warmup", "--fit", "off", "--device", "none", "--save-all-logits", saved
    _run("llama-perplexity", "--model", path, "--file", _saved(path, text), *sizes, *flags)
    data = saved.read_bytes().removeprefix(b"_logits_")
    context, vocabulary, chunks, *tokens = np.frombuffer(data, "<i4", 3 + CONTEXT).tolist()
    assert (context, chunks) == (CONTEXT, 1)
    row = np.dtype([("step", "<f4"), ("lowest", "<f4"), ("levels", "<u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=4 * (3 + CONTEXT))
    return tokens, rows["lowest"][:, None] + rows["step"][:, None] * rows["levels"][:, :vocabulary]


def score_errors(logits, scores):
    """For each position, how far a text's logits are from what `score` gave, as a share of the scores' spread."""
    errors = []
    for ours, theirs in zip(logits[SCORED], scores, strict=True):
        kept = theirs > theirs.max() - RANGE + 0.01
        errors.append((ours - theirs)[kept].std() / theirs[kept].std())
    return np.array(errors)


def _saved(model_path, text):
    (path := model_path.with_suffix(".txt")).write_text(text, "utf-8")
    return path
