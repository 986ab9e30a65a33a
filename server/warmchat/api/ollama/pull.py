"""`POST /api/pull`, for the models that the operator allows."""

import asyncio
from typing import Any

from warmchat.api.common.endpoint import ApiCall, waited_for
from warmchat.api.common.errors import ApiError
from warmchat.api.common.fields import RequestFields
from warmchat.api.ollama.dialect import is_streamed
from warmchat.errors import StartupError
from warmchat.serving.pool.residency import STATUS_SECONDS, Claim


def _progress(claim: Claim[Any]) -> dict[str, Any]:
    stage, done, total = claim.resident.progress
    return {"status": stage} | ({"digest": stage, "completed": done, "total": total} if total else {})


async def _download(api_call: ApiCall, name: str, *, streams: bool) -> None:
    """It is done by loading the model, which refuses one that is too large before its weights are downloaded."""
    backend = api_call.backend
    try:
        is_embedding = await backend.catalogue.is_embedding(name)
    except StartupError:  # the load fails in the same way, with a message that is fit for a client
        is_embedding = False
    claim: Claim[Any] = backend.models.claim_embedder(name) if is_embedding else backend.models.claim(name)
    with claim:
        while streams and not claim.resident.settled.done():
            await api_call.event(_progress(claim))
            await asyncio.wait([claim.resident.settled], timeout=STATUS_SECONDS)
        await waited_for(claim)


async def pull(api_call: ApiCall) -> dict[str, Any] | None:
    backend, request = api_call.backend, RequestFields(api_call.body)
    name, streams = request.require("model", str), is_streamed(request)
    if name not in backend.models.allowed:
        reason = f"this server does not offer {name[:128]!r}: its operator can add it with --allow-model"
        raise ApiError(403, "forbidden", f"model: {reason}", "model")
    if name not in backend.models.facts and not (await backend.catalogue.details(name)).size:
        with backend.services.quota.request(api_call.owner):
            await _download(api_call, name, streams=streams)
    if not streams:
        return {"status": "success"}
    await api_call.event({"status": "success"})
    return None
