"""`POST /v1/embeddings`."""

import base64
from functools import partial
from typing import Any

from warmchat.api.common.embeddings import Vector, embedded, for_vectors, input_texts
from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import invalid
from warmchat.api.common.fields import RequestFields


def _entries(vectors: list[Vector], encoding: str) -> list[Any]:
    entries = []
    for index, vector in enumerate(vectors):
        data = vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()
        entries.append({"object": "embedding", "index": index, "embedding": data})
    return entries


async def embed(api_call: ApiCall) -> dict[str, Any]:
    request = RequestFields(api_call.body)
    texts, encoding = input_texts(request.any("input")), request.take("encoding_format", str) or "float"
    if encoding not in ("float", "base64"):
        raise invalid("encoding_format", "expected float or base64")
    result = await embedded(api_call, request, texts, may_cut=bool(request.take("truncate", bool)))
    data = await for_vectors(api_call, result.vectors, partial(_entries, result.vectors, encoding))
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return {"object": "list", "data": data, "model": result.model, "usage": usage}
