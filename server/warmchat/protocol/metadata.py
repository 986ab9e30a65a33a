"""An application's own small object on a session or a message. It never reaches a prompt."""

from typing import Annotated, Any

from pydantic import AfterValidator

from warmchat.protocol.codecs import JSON
from warmchat.protocol.model import fault
from warmchat.protocol.options import JsonObject

MAX_BYTES = 4096


def _small(metadata: dict[str, Any]) -> dict[str, Any]:
    if (size := len(str(JSON.encode(metadata)).encode())) > MAX_BYTES:
        raise fault("invalid", "", f"expected at most {MAX_BYTES} bytes as JSON, got {size}")
    return metadata


Metadata = Annotated[JsonObject, AfterValidator(_small)]
