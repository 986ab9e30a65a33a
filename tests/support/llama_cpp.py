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


class ServerProcess:
    """llama-server on loopback, which can be killed and started again on the same port."""

    def __init__(self, path, *flags, threads=1):
        self.port, self._folder = free_port(), path.parent
        self.url, self._log = f"http://127.0.0.1:{self.port}", path.with_suffix(f".{self.port}.log")
        own = "--host", "127.0.0.1", "--port", self.port, "--threads", threads, "--device", "none", "--no-warmup"
        self._command = list(map(str, ["llama-server", "--model", path, *own, "--chat-template", "chatml", *flags]))

    def start(self):
        with self._log.open("ab") as output:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=output, stderr=output)
        with httpx.Client(base_url=self.url, trust_env=False) as http:
            while not _is_ready(http):
                assert self._process.poll() is None, self._log.read_text(errors="replace")
                time.sleep(0.05)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


@contextmanager
def server(path, *flags):
    """A small llama-server, as an HTTP client."""
    with (
        ServerProcess(path, "--ctx-size", 512, "--parallel", 1, *flags) as process,
        httpx.Client(base_url=process.url, trust_env=False, timeout=60) as http,
    ):
        yield http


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
