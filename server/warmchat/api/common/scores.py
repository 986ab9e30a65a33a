"""Logprobs in OpenAI's format, which Ollama shares."""

from collections.abc import Iterable
from typing import Any

from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.messages import Alternative, TokenScore


def logprobs_of(scores: Iterable[TokenScore], vocabulary: Vocabulary) -> list[dict[str, Any]]:
    def entry(score: Alternative) -> dict[str, Any]:
        token = score["id"]
        spelling = score["text"].encode() if vocabulary.is_silent(token) else vocabulary.bytes_after(token, token)
        return {"token": score["text"], "logprob": score["logprob"], "bytes": list(spelling)}

    return [entry(score) | {"top_logprobs": list(map(entry, score["top"]))} for score in scores]
