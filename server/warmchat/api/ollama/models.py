"""`/api/tags`, `/api/ps` and `/api/show`."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.common.endpoint import ApiCall
from warmchat.protocol.events import ModelChoice
from warmchat.serving.pool.details import Details

NEVER = "2200-01-01T00:00:00Z"  # a model stays loaded until its memory is needed


def _parameter_size(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M" if count else ""


def _description(details: Details) -> dict[str, Any]:
    fields = {
        "parent_model": "",
        "format": details.format,
        "family": details.family,
        "families": [details.family],
        "parameter_size": _parameter_size(details.parameters),
        "quantization_level": details.quantisation,
    }
    modified = datetime.fromtimestamp(round(details.modified), UTC).isoformat().replace("+00:00", "Z")
    return {"modified_at": modified, "details": fields}


async def _entry(backend: Backend, name: str) -> dict[str, Any]:
    """Clients use `digest` as a key. It is not a hash of the weights, which would have to be read for that."""
    details = await backend.catalogue.details(name)
    digest = hashlib.sha256(f"{name} {details.size} {details.modified}".encode()).hexdigest()
    return {"name": name, "model": name, "size": details.size, "digest": digest, **_description(details)}


async def _choices(backend: Backend) -> list[ModelChoice]:
    return [*await backend.catalogue.choices(), *await backend.catalogue.choices(embedding=True)]


async def tags(api_call: ApiCall) -> dict[str, Any]:
    return {"models": [await _entry(api_call.backend, choice["name"]) for choice in await _choices(api_call.backend)]}


async def running(api_call: ApiCall) -> dict[str, Any]:
    backend, entries = api_call.backend, []
    for choice in await _choices(backend):
        if choice["loaded"]:
            name = choice["name"]
            size, facts = backend.models.memory_of(name), backend.models.facts.get(name)
            on_gpu = size if facts and facts.running["device"] != "cpu" else 0
            figures = {"size": size, "size_vram": on_gpu, "context_length": choice["context"] or 0, "expires_at": NEVER}
            entries.append(await _entry(backend, name) | figures)
    return {"models": entries}


async def show(api_call: ApiCall) -> dict[str, Any]:
    """It describes the model that a chat with this name would get."""
    backend = api_call.backend
    name = backend.models.allowed.or_default(api_call.body.get("model"))
    if any(choice["name"] == name for choice in await backend.catalogue.choices(embedding=True)):
        capabilities = ["embedding"]
    else:
        optional = {
            "vision": backend.catalogue.choice(name)["images"],
            "thinking": await backend.catalogue.reasons(name),
        }
        capabilities = ["completion", "tools", *(each for each, has_it in optional.items() if has_it)]
    details = await backend.catalogue.details(name)
    family = details.family or "unknown"
    info = {
        "general.architecture": family,
        "general.basename": name.rpartition("/")[2],
        "general.parameter_count": details.parameters,
        f"{family}.context_length": backend.catalogue.choice(name)["context"],
        f"{family}.embedding_length": details.width,
    }
    texts = dict.fromkeys(("modelfile", "parameters", "template"), "")
    return texts | _description(details) | {"model_info": info, "capabilities": capabilities}
