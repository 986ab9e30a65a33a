"""Lists the source files that each cache on disk depends on, and hashes them.

A cache's name includes such a digest, so a change to that code rebuilds the cache, and nobody keeps a format number
by hand. The patterns are relative to the package's folder.
"""

import ast
from collections.abc import Iterable
from pathlib import Path

import xxhash

PACKAGE = Path(__file__).parents[2]

# What is compiled. The code has the constants built in that the kernels import from the other files.
KERNELS = (
    "runners/cpu/kernels/**/*.py",
    "models/quantise/grids.py",
    "models/quantise/weight_format.py",
    "models/spec/feed_forward.py",
    "runners/batch.py",
)

# What decides the packed bytes. The families are left out, as the spec that they make is hashed as data.
PACKER = (
    "models/checkpoint.py",
    "models/draft_heads/*.py",
    "models/quantise/*.py",
    "models/quantise/calibration.txt",
    "models/spec/*.py",  # the methods that derive tensors' names and shapes from that data
    "models/torch_threads.py",
    "models/weights/**/*.py",
    "runners/cpu/*program.py",
    "runners/cpu/emitter.py",
    "runners/cpu/packing.py",
    "runners/cpu/pages.py",
    "runners/cpu/panels.py",
    "runners/cpu/quantising.py",
    "runners/cpu/states.py",
    "runners/cpu/kernels/operations.py",
    "runners/cpu/kernels/tiles/layout.py",
    # The logits for the start-up check are stored with the weights.
    "models/reference/forward.py",
    "models/reference/miniature.py",
    "models/reference/skeleton.py",
    "models/reference/text_only.py",
    "runners/miniature_probe.py",
    "runners/probe.py",
)

# What decides the bytes of KV pages and recurrent states, besides the kernels, the spec and the packed weights.
KV = (
    "models/quantise/weight_format.py",
    "models/spec/*.py",
    "models/weights/disk_table.py",
    "models/weights/ngram_hashes.py",
    "runners/cpu/attention_plan.py",
    "runners/cpu/compiled_model.py",
    "runners/cpu/draft_heads.py",
    "runners/cpu/embeddings.py",
    "runners/cpu/layer_inputs.py",
    "runners/cpu/pages.py",
    "runners/cpu/program.py",
    "runners/cpu/rope_tables.py",
    "runners/cpu/runner.py",
    "runners/cpu/states.py",
)

# What decides an image's embeddings from a fused tower, and so the ids under which its KV is stored.
TOWER = (*KERNELS, "models/quantise/int8.py", "runners/cpu/encoders/*.py", "runners/hf/vision/fused_layers.py")


def source_files(patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in PACKAGE.glob(pattern)})


def source_digest(patterns: Iterable[str]) -> str:
    """Python files are hashed as syntax trees, so comments, docstrings and formatting do not count."""
    digest = xxhash.xxh3_64()
    for path in source_files(patterns):
        content = path.read_bytes()
        digest.update(_code(content).encode() if path.suffix == ".py" else content)
    return digest.hexdigest()


def _code(source: bytes) -> str:
    tree = ast.parse(source)
    _remove_docstrings(tree)
    return ast.unparse(tree)


def _remove_docstrings(node: ast.AST) -> None:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        if ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
        for child in node.body:
            _remove_docstrings(child)
