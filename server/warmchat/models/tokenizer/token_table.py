"""The vocabulary in a GGUF's metadata: its tokens, which of them are special, and which end a reply."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import TokenType

from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.header import StringArray

# A file has one `eos_token_id`, where a model may have several. llama.cpp knows the others by their text.
END_OF_TURN = frozenset(
    {
        *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "[EOT]", "[EOS]", "[e~["),
        "<|ifm|im_end|>",
        "<｜end▁of▁sentence｜>",  # noqa: RUF001
    }
)
# Some converters type these as normal tokens, so that a template's markers would be split as if they were text.
CONTROLS = END_OF_TURN | {"<bos>", "<start_of_turn>", "<|turn>", "<|im_start|>"}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where a file does not give them


@dataclass(frozen=True)
class TokenTable:
    """It is large, so build it where it is needed and do not keep it."""

    tokens: list[str]
    types: list[int]  # a `TokenType` for each token
    metadata: dict[str, Any]

    def id_of(self, role: str) -> int | None:
        """The token that the file gives a role such as `bos`. Some files use an id out of range to mean none."""
        defaults = SENTENCEPIECE_IDS if self.metadata.get("tokenizer.ggml.model") == "llama" else {}
        default = defaults.get(role)
        if default is not None and self.types[default] not in (TokenType.CONTROL, TokenType.UNKNOWN):
            default = None
        token = self.metadata.get(f"tokenizer.ggml.{role}_token_id", default)
        return token if isinstance(token, int) and 0 <= token < len(self.tokens) else None

    def text_of(self, role: str) -> str | None:
        return None if (token := self.id_of(role)) is None else self.tokens[token]

    def end_tokens(self) -> set[int]:
        by_text = {
            text: token
            for token, (text, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            # In Qwen's and Gemma's vocabularies, `</s>` is only a closing HTML tag.
            if text in END_OF_TURN or (kind == TokenType.CONTROL and text == "</s>")
        }
        if "<|call|>" in by_text or "<|calls|>" in by_text:  # there, `<|end|>` closes one message of a longer reply
            by_text.pop("<|end|>", None)
        declared = (self.id_of(role) for role in ("eos", "eot", "eom"))
        listed = map(int, self.metadata.get("tokenizer.ggml.eos_token_ids", ()))  # only Ollama writes this
        in_range = (token for token in listed if 0 <= token < len(self.tokens))
        return {*by_text.values(), *in_range, *(token for token in declared if token is not None)}


def read_strings(file: GgufFile, key: str) -> list[str]:
    if not isinstance(strings := file.metadata.get(key), StringArray):
        raise ValueError(f"its metadata lacks {key}")
    return strings.read()


def read_token_table(file: GgufFile) -> TokenTable:
    tokens = read_strings(file, "tokenizer.ggml.tokens")
    types = file.metadata.get("tokenizer.ggml.token_type", np.full(len(tokens), TokenType.NORMAL))
    if len(types) != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens but {len(types)} token types")
    kinds = [
        TokenType.CONTROL if kind == TokenType.NORMAL and text in CONTROLS else kind
        for text, kind in zip(tokens, types.tolist(), strict=True)
    ]
    # Ollama's text-only Gemma 3 lists an image token that has no embedding, so it must stay plain text.
    if (table := file.tensors.get("token_embd.weight")) and TokenType.NORMAL not in kinds[table.shape[0] :]:
        tokens, kinds = tokens[: table.shape[0]], kinds[: table.shape[0]]
    return TokenTable(tokens, kinds, file.metadata)
