"""How each byte-level BPE vocabulary splits text before it merges. A GGUF names this in `tokenizer.ggml.pre`."""

from collections.abc import Collection
from dataclasses import dataclass

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignores_merges: bool = False  # a piece that is in the vocabulary is one token, even if no merges lead to it
    is_nfc: bool = False  # the original tokenizer normalises its text, which llama.cpp does not


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3, QWEN2, QWEN35, TEKKEN = (GGUF_PRE_TOKENIZER_SPLITS[name] for name in ("llama3", "qwen2", "qwen35", "tekken"))
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[一-龥ࠀ-一가-퟿]+", r"\p{N}")

# What transformers' table lacks, or has without its merge rule or normaliser.
NAMES = {
    PreTokenizer((GPT2,)): ("gpt-2", "phi-2", "jais", "trillion", "granite-docling", "gigachat", "mellum", "a.x-4.0"),
    PreTokenizer((GPT2,), is_nfc=True): ("mpt", "olmo"),
    PreTokenizer((r"\p{N}", GPT2)): ("smollm", "starcoder", "refact", "codeshell", "minerva-7b"),
    PreTokenizer((r"\p{N}", GPT2), is_nfc=True): ("command-r",),
    PreTokenizer((LLAMA3,), ignores_merges=True): (
        *("llama3", "llama-v3", "llama-bpe", "smaug-bpe"),
        *("falcon3", "falcon-h1", "midm-2.0", "lfm2", "glm4"),
    ),
    PreTokenizer((QWEN2,)): ("stablelm2",),
    PreTokenizer((QWEN2,), is_nfc=True): ("qwen2", "deepseek-r1-qwen"),
    PreTokenizer((QWEN35,), is_nfc=True): ("qwen35",),
    PreTokenizer((TEKKEN,), ignores_merges=True): ("tekken", "pixtral"),
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]")): ("falcon",),
    PreTokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+",)): ("bloom", "poro-chat", "gpt3-finnish"),  # noqa: RUF001
    PreTokenizer(DEEPSEEK3): ("deepseek-v3",),
    PreTokenizer(DEEPSEEK_CODER): ("deepseek-coder",),
}
PRE_TOKENIZERS = {
    **{name: PreTokenizer((pattern,)) for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()},
    **{name: pre_tokenizer for pre_tokenizer, names in NAMES.items() for name in names},
}
# The names under which llama.cpp starts a text with BOS, unless the file says otherwise.
ADDS_BOS = frozenset(
    {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2", "tekken", "pixtral"}
)

# Files from before 2024 name no pre-tokenizer, and Ollama writes "default" for any that it does not know.
BY_CONTROL_TOKENS = {
    ("<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"): "llama-bpe",
    ("[INST]", "[TOOL_CALLS]", "<SPECIAL_999>"): "tekken",
    ("<gh_stars>", "<jupyter_start>"): "starcoder",  # SmolLM and Granite 3 took their tokenizers from StarCoder
}
BY_ARCHITECTURE = {
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen4exp"), "qwen35"),
    **dict.fromkeys(("mistral3", "nemotron_h", "nemotron_h_moe"), "tekken"),
    **dict.fromkeys(("lfm2", "lfm2moe", "lfm3"), "lfm2"),
    **{name: name for name in ("bloom", "falcon")},
    "glm4moe": "glm4",
    "muse-glimmer": "llama4",
    "gpt-oss": "gpt-4o",
    "gpt2": "gpt-2",
    "olmo2": "dbrx",
    "smollm3": "smaug-bpe",
    "starcoder2": "starcoder",
}


def pre_tokenizer_name(given: str, architecture: str, tokens: Collection[str]) -> str:
    """A key of `PRE_TOKENIZERS`. Raises `ValueError` where that would be a guess, which would change the token ids."""
    if given in PRE_TOKENIZERS:
        return given
    if given not in ("default", ""):
        raise ValueError(
            f"its pre-tokenizer {given!r:.40} is unknown, so use the safetensors model that it was made from"
        )
    recognised = (name for controls, name in BY_CONTROL_TOKENS.items() if all(each in tokens for each in controls))
    if name := next(recognised, BY_ARCHITECTURE.get(architecture)):
        return name
    raise ValueError(
        "it does not name its pre-tokenizer in tokenizer.ggml.pre, and its vocabulary is not a known one: "
        "convert the model again with a current llama.cpp, or use the safetensors model"
    )
