"""How each byte-level BPE vocabulary splits text before it merges. A GGUF names this in `tokenizer.ggml.pre`."""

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
