"""Small tokenizers of each common kind, built on the spot."""

import re

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

CONTROLS = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "Rain falls on the old roof\n    and runs into the street.",
    "if n != 0 , stop . no no no",
    "hello hello, red blue sky! Yes! Done. ok more END",
    "system user assistant <|>_ the quick brown fox jumps over a lazy dog; é € 龘",
] * 3
WORDS = sorted({word for line in CORPUS for word in re.findall(r"[A-Za-z]+", line)})
LETTERS = sorted(set("".join(CORPUS)) - {" "})


def byte_level(size=340):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def bytes_only():
    """One token for each byte, so that a test can count tokens by eye."""
    return byte_level(size=0)


def byte_fallback():
    """Llama's kind: SentencePiece BPE with byte tokens, and a BOS in front."""
    merges = [(f"▁{word[:end]}", word[end]) for word in WORDS for end in range(len(word))]
    letters = [letter for letter in LETTERS if letter.isascii()]
    names = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", *letters, *map("".join, merges)]
    vocabulary = {name: number for number, name in enumerate(dict.fromkeys(names))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [*dict.fromkeys(merges), ("▁", "▁")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def unigram():
    """T5's kind, in which control tokens are also pieces, and here swallow the spaces after them, as Phi-3's do."""
    pieces = [(name, 0.0) for name in CONTROLS] + [(f"▁{word}", -2.0) for word in WORDS]
    tokenizer = Tokenizer(models.Unigram(pieces + [(letter, -5.0) for letter in ["▁", *LETTERS]], unk_id=0))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([AddedToken(name, rstrip=True, normalized=False) for name in CONTROLS])
    return tokenizer


def word_piece():
    tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece(cleanup=False)
    trainer = trainers.WordPieceTrainer(vocab_size=140, special_tokens=CONTROLS, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


KINDS = {kind.__name__: kind for kind in (byte_level, byte_fallback, unigram, word_piece)}


def for_transformers(tokenizer, template=CHATML):
    specials = {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **specials)
