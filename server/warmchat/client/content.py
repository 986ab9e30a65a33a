"""Builds image parts and tool results to pass to `Chat.send`."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from warmchat.protocol.content import data_url
from warmchat.protocol.messages import ImagePart


def image_part(image: bytes | str | PathLike[str]) -> ImagePart:
    """Build a content part from the bytes or the path of a PNG, JPEG, WebP or GIF file."""
    data = Path(image).read_bytes() if isinstance(image, str | PathLike) else bytes(image)
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def tool_result(call: Mapping[str, Any], result: object) -> dict[str, str]:
    """Build the message that answers one of a reply's `tool_calls`. A result that is not a string is sent as JSON."""
    content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return {"role": "tool", "tool_call_id": call["id"], "content": content}
