"""Rebuilds a model's tokenizer and chat template from a GGUF's metadata.

transformers' converter is used only for the kinds that are not built here. For BPE it would split by GPT-2's pattern
where it does not know the right one, drop control tokens that are not ASCII, and add tokens that the model lacks.
"""

import re

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.tokenization_utils_base import generate_merges

from warmchat.models.tokenizer.pre_tokenizers import ADDS_BOS, PRE_TOKENIZERS, PreTokenizer, pre_tokenizer_name
from warmchat.models.tokenizer.token_table import TokenTable, read_strings, read_token_table
from warmchat.models.tokenizer.wrapper import WrappedTokenizer
from warmchat.models.weights.gguf.file import GgufFile

SPACE = "▁"  # as SentencePiece spells it
PADDING = re.compile(r"\[PAD\d+\]")  # the converter's name for a row of the embedding table that no token has
MERGES = "tokenizer.ggml.merges"
TEMPLATE = "tokenizer.chat_template"
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def build_tokenizer(file: GgufFile) -> WrappedTokenizer:
    table, kind = read_token_table(file), file.metadata.get("tokenizer.ggml.model")
    if kind == "gpt2":
        name = pre_tokenizer_name(str(file.metadata.get("tokenizer.ggml.pre", "")), file.architecture, table.tokens)
        backend = _byte_level(file, table, PRE_TOKENIZERS[name])
        adds_bos = _flag(file, "add_bos_token", name in ADDS_BOS)
    elif kind in ("llama", "gemma4"):
        backend = _sentencepiece(file, table)
        # Gemma 4 needs its BOS, though its first files say that it has none.
        adds_bos = _flag(file, "add_bos_token", True) or file.architecture == "gemma4"
    else:
        architecture, fields, _ = get_gguf_tokenizer(str(file.paths[0]))
        backend, _ = convert_gguf_tokenizer(architecture, fields)
        adds_bos = _flag(file, "add_bos_token", False)
    return WrappedTokenizer(
        backend,
        chat_template=_chat_template(file),
        add_bos_token=bool(table.text_of("bos") and adds_bos),
        add_eos_token=bool(table.text_of("eos") and _flag(file, "add_eos_token", kind == "t5")),
        **{name: table.text_of(role) for name, role in ROLES.items()},
    )


def _flag(file: GgufFile, name: str, default: bool) -> bool:
    return bool(file.metadata.get(f"tokenizer.ggml.{name}", default))


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    """The file's template, or its templates by name if it has several."""
    prefix = f"{TEMPLATE}."
    named = {key.removeprefix(prefix): str(text) for key, text in file.metadata.items() if key.startswith(prefix)}
    if not (default := file.metadata.get(TEMPLATE)):
        return None
    return named | {"default": str(default)} if named else str(default)


def _byte_level(file: GgufFile, table: TokenTable, rules: PreTokenizer) -> Tokenizer:
    vocabulary = _vocabulary(table.tokens, table)
    backend = Tokenizer(models.BPE(vocabulary, _listed_merges(file), ignore_merges=rules.ignores_merges))
    if _flag(file, "normalizer.nfc", rules.is_nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    backend.add_tokens(
        [AddedToken(text, special=special, normalized=False) for text, special in _added(table.tokens, table)]
    )
    return backend


def _sentencepiece(file: GgufFile, table: TokenTable) -> Tokenizer:
    # The converter spells user-defined tokens, such as Gemma's runs of spaces, with real spaces.
    tokens = [text.replace(" ", SPACE) if not text.strip(" ") else text for text in table.tokens]
    vocabulary = _vocabulary(tokens, table)
    merges = _listed_merges(file) if MERGES in file.metadata else _implied_merges(vocabulary, table)
    unknown = table.text_of("unknown")
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = _prepend_scheme(file)
    adds_space = scheme != "never"
    is_phi3 = file.architecture == "phi3"  # it drops the whitespace after a control token, and starts the text anew
    if not adds_space:
        backend.normalizer = normalizers.Replace(" ", SPACE)
    elif is_phi3:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence([*decoding, decoders.Strip(" ", 1, 0)] if adds_space else decoding)
    backend.add_tokens(
        [
            AddedToken(
                text,
                special=special,
                normalized=not adds_space and SPACE in text and not special,  # so that it matches spaces
                rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, special in _added(tokens, table)
        ]
    )
    return backend


def _prepend_scheme(file: GgufFile) -> str:
    """Where a space is put before text: "never", at the "first" position, or "always", after control tokens too.

    The last is llama.cpp's way, and how Llama 2 and its fine-tunes were trained. No Gemma adds a space, though
    Ollama's files do not say so.
    """
    is_gemma = file.architecture.startswith("gemma")
    if not _flag(file, "add_space_prefix", not is_gemma):
        return "never"
    return str(file.metadata.get("tokenizer.ggml.metaspace.prepend_scheme", "always"))


def _vocabulary(tokens: list[str], table: TokenTable) -> dict[str, int]:
    return {
        text: token
        for token, (text, kind) in enumerate(zip(tokens, table.types, strict=True))
        if kind == TokenType.NORMAL or not PADDING.fullmatch(text)
    }


def _added(tokens: list[str], table: TokenTable) -> list[tuple[str, bool]]:
    """The tokens that are matched whole in a text, each with whether it is special."""
    special_types, ends = (TokenType.CONTROL, TokenType.UNKNOWN), table.end_tokens()
    return [
        (text, kind in special_types or token in ends)
        for token, (text, kind) in enumerate(zip(tokens, table.types, strict=True))
        if (kind in special_types or kind == TokenType.USER_DEFINED) and not PADDING.fullmatch(text)
    ]


def _listed_merges(file: GgufFile) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ")) for merge in read_strings(file, MERGES)]


def _implied_merges(vocabulary: dict[str, int], table: TokenTable) -> list[tuple[str, str]]:
    """SentencePiece has no list of merges: it joins whichever two neighbours make the token with the best score."""
    scores = table.metadata.get("tokenizer.ggml.scores")
    ordinary = {text: token for text, token in vocabulary.items() if table.types[token] == TokenType.NORMAL}
    # A file that was converted from a tokenizer.json has one score for all its tokens, which are in merge order.
    if scores is None or len(set(scores[list(ordinary.values())].tolist())) == 1:
        ranks = {text: float(-token) for text, token in ordinary.items()}
    else:
        ranks = {text: float(scores[token]) for text, token in ordinary.items()}
    merges: list[tuple[str, str]] = generate_merges(vocabulary, ranks)
    return merges
