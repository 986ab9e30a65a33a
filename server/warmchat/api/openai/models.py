"""`GET /v1/models`."""

from typing import Any

from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import ApiError
from warmchat.protocol.events import ModelChoice


def _entry(choice: ModelChoice, kind: str) -> dict[str, Any]:
    """Anthropic's clients use this path too, so it also has their fields."""
    entry = {"id": choice["name"], "object": "model", "created": 0, "owned_by": "warmchat"}
    entry |= {"type": "model", "display_name": choice["name"], "lifecycle": "active"}
    entry |= {"created_at": "1970-01-01T00:00:00Z"}
    entry |= dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), choice["context"])
    return entry | {
        "kind": kind,
        "images": choice["images"],
        "loaded": choice["loaded"],
        "downloaded": choice["downloaded"],
    }


async def list_models(api_call: ApiCall) -> dict[str, Any]:
    backend = api_call.backend
    entries = [_entry(choice, "chat") for choice in await backend.catalogue.choices()]
    entries += [_entry(choice, "embedding") for choice in await backend.catalogue.choices(embedding=True)]
    if not (wanted := api_call.request.path_params.get("name")):
        ends = {"first_id": entries[0]["id"], "last_id": entries[-1]["id"]}
        return {"object": "list", "data": entries, "has_more": False, **ends}
    if wanted not in backend.models.allowed:
        raise ApiError(404, "model_not_found", "this server does not offer that model: see /v1/models", "model")
    return next((entry for entry in entries if entry["id"] == wanted), _entry(backend.catalogue.choice(wanted), "chat"))
