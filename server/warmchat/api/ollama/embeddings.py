"""`POST /api/embed`, and the older `POST /api/embeddings`."""

import time
from typing import Any

from warmchat.api.common.embeddings import embedded, for_vectors, input_texts
from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.fields import RequestFields
from warmchat.api.ollama.dialect import nanoseconds


def _fields(api_call: ApiCall) -> RequestFields:
    request = RequestFields(api_call.body)
    request.any("options")  # which concern only sampling and loading
    return request


async def embed(api_call: ApiCall) -> dict[str, Any]:
    """Without input, it only loads the model."""
    request, arrived = _fields(api_call), time.monotonic()
    given = request.any("input")
    texts = [] if given in (None, "", []) else input_texts(given)
    result = await embedded(api_call, request, texts, may_cut=request.take("truncate", bool) is not False, is_unit=True)
    vectors = await for_vectors(api_call, result.vectors, lambda: [each.tolist() for each in result.vectors])
    duration = nanoseconds(time.monotonic() - arrived)
    return {
        "model": result.model,
        "embeddings": vectors,
        "total_duration": duration,
        "prompt_eval_count": result.tokens,
    }


async def embed_one(api_call: ApiCall) -> dict[str, Any]:
    request = _fields(api_call)
    text = request.take("prompt", str)
    result = await embedded(api_call, request, [text] if text else [], may_cut=True)
    return {"embedding": result.vectors[0].tolist() if text else []}
