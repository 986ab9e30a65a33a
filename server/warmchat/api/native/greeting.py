"""What `ready` tells a client about the server."""

from warmchat.api.backend import Backend
from warmchat.assistants.binding import Binding
from warmchat.protocol.codecs import Frame


async def server_fields(backend: Backend, binding: Binding | None) -> Frame:
    """A bound client is told only of its own assistant, and of that one's model."""
    model, settings = backend.models.default, backend.settings
    limits = {"context": model.context, "frame_bytes": settings.max_frame, "session_bytes": settings.max_session}
    limits |= {
        "frames_per_second": settings.max_frame_rate,
        "turns": settings.max_turns,
        "file_bytes": settings.max_file,
    }
    fields: Frame = {
        "model": model.name,
        "limits": limits,
        "defaults": model.defaults.given(),
        "fixed_system": settings.system_prompt is not None,
        "images": model.images,
        "soft_prompts": model.soft_prompts,
        "models": await backend.catalogue.choices(),
        "model_patterns": backend.models.allowed.patterns,
    }
    if not binding:
        return fields | ({"assistants": list(settings.named_assistants)} if settings.named_assistants else {})
    own, allowed = (
        next(each for each in fields["models"] if each["name"] == binding.model),
        binding.assistant.client_options,
    )
    return fields | {
        "model": binding.model,
        "limits": limits | {"context": own["context"] or model.context},
        "defaults": {
            name: value for name, value in binding.defaults.over(model.defaults).given().items() if name in allowed
        },
        "fixed_system": True,
        "images": own["images"],
        "soft_prompts": [],
        "models": [own],
        "model_patterns": [],
        "assistants": [binding.name],
        "assistant": binding.name,
        "client_options": allowed,
    }
