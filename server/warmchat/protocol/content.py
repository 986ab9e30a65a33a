"""Validates the content of a client's message: a string, or a list of text and image parts."""

import base64
from typing import Annotated, Any

from pydantic import PlainValidator

from warmchat.protocol.messages import ImagePart, ImageUrl, TextPart
from warmchat.protocol.model import fault

SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}


def data_url(image: bytes) -> str:
    kind = next((kind for start, kind in SIGNATURES.items() if image.startswith(start)), "application/octet-stream")
    return f"data:{kind};base64,{base64.b64encode(image).decode()}"


def _image(part: dict[str, Any], place: str) -> ImagePart:
    image = part.get("image_url")
    fields = image if isinstance(image, dict) else {"url": image}
    url = fields.get("url")
    if len(part) != 2 or not isinstance(url, str | bytes) or not fields.keys() <= {"url", "detail"}:
        raise fault("invalid", place, 'expected {"type": "image_url", "image_url": {"url": a data URL or bytes}}')
    if fields.get("detail") not in (None, "auto", "low", "high", "original"):
        raise fault("invalid", f"{place}.image_url.detail", "expected auto, low, high or original")
    if isinstance(url, str) and url[:5].lower() != "data:":
        raise fault("unsupported", f"{place}.image_url.url", "the server fetches no URLs: send a data URL")
    kept = ImageUrl(url=data_url(url) if isinstance(url, bytes) else url)
    if fields.get("detail") == "low":
        kept["detail"] = "low"
    return {"type": "image_url", "image_url": kept}


def _part(part: Any, place: str) -> TextPart | ImagePart:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "image_url":
        return _image(part, place)
    if kind in ("input_audio", "file"):
        raise fault("unsupported", place, "this server takes text and image parts only")
    if kind != "text" or len(part) != 2 or not isinstance(part.get("text"), str):
        raise fault("invalid", place, 'expected {"type": "text", "text": a string}, or an image_url part')
    return {"type": "text", "text": part["text"]}


def _checked(content: Any) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise fault("invalid", "", f"expected a string or a list of parts, got {type(content).__name__}")
    return [_part(part, str(index)) for index, part in enumerate(content)]


Content = Annotated[Any, PlainValidator(_checked, json_schema_input_type=str | list[TextPart | ImagePart] | None)]
