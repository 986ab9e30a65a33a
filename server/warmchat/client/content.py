"""Builds image and file parts, soft prompts and tool results to pass to `Chat.send`."""

import json
import struct
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from warmchat.client.errors import ChatError
from warmchat.protocol.content import data_url
from warmchat.protocol.messages import FilePart, ImagePart
from warmchat.protocol.soft_table import SoftTable


def image_part(image: bytes | str | PathLike[str]) -> ImagePart:
    """Build a content part from the bytes or the path of a PNG, JPEG, WebP or GIF file."""
    data = Path(image).read_bytes() if isinstance(image, str | PathLike) else bytes(image)
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def file_part(file: bytes | str | PathLike[str], name: str | None = None) -> FilePart:
    """Build a content part from the bytes or the path of a PDF or a text file. The server reads its text."""
    if isinstance(file, str | PathLike):
        return file_part(Path(file).read_bytes(), name or Path(file).name)
    return {"type": "file", "file": {"file_data": data_url(bytes(file)), "filename": name or ""}}


def soft_table(rows: Iterable[Iterable[float]]) -> SoftTable:
    """Build a value for the option `soft_prompt` from rows of embeddings, such as a NumPy array's."""
    table = [list(row) for row in rows]
    if len({len(row) for row in table}) != 1:
        raise ChatError("invalid", "expected one or more rows of one width", field="options.soft_prompt")
    packer = struct.Struct(f"<{len(table[0])}f")
    return {"shape": [len(table), len(table[0])], "data": b"".join(packer.pack(*row) for row in table)}


def tool_result(call: Mapping[str, Any], result: object) -> dict[str, str]:
    """Build the message that answers one of a reply's `tool_calls`. A result that is not a string is sent as JSON."""
    content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return {"role": "tool", "tool_call_id": call["id"], "content": content}
