"""Downloads the tests' models and compiles code, which several workers would otherwise each do at once."""

import importlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.engines import Driver
from tests.support.models import SMALL_MODEL, open_runner, save_tiny_model
from warmchat.models.files.locate import find_checkpoint

MODELS = [SMALL_MODEL, "HuggingFaceTB/SmolVLM-256M-Instruct", "distilbert/distilgpt2"]
LIBRARIES = ["agents", "anthropic", "hypothesis", "playwright.async_api", "warmchat.serving.load.loading"]


def download():
    for name in MODELS:
        find_checkpoint(name, lambda *_: None)


def compile_kernels(folder):
    save_tiny_model(folder, "llama")
    Driver(open_runner(folder, "int8")).run([5, 6], 2, temperature=1.0)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool, tempfile.TemporaryDirectory() as folder:
        downloading = pool.submit(download)
        compile_kernels(Path(folder))
        downloading.result()
    for name in LIBRARIES:  # the first import writes their bytecode
        importlib.import_module(name)
