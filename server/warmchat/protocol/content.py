"""Validates the content of a client's message: a string, or a list of text, image and file parts."""

import base64
from typing import Annotated, Any

from pydantic import PlainValidator

from warmchat.protocol.messages import File, FilePart, ImagePart, ImageUrl, TextPart
from warmchat.protocol.model import fault

LONGEST_FILE_NAME = 1024
SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}


def data_url(file: bytes) -> str:
    kind = next((kind for start, kind in SIGNATURES.items() if file.startswith(start)), "application/octet-stream")
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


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


def _file(part: dict[str, Any], place: str) -> FilePart:
    given = part.get("file")
    fields = {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else {}
    data, name = fields.get("file_data"), fields.get("filename", "")
    if "file_id" in fields or (isinstance(data, str) and data.startswith(("http://", "https://"))):
        raise fault("unsupported", f"{place}.file", "the server keeps no files and fetches no URLs: send file_data")
    if len(part) != 2 or not isinstance(data, str | bytes) or not fields.keys() <= {"file_data", "filename"}:
        raise fault("invalid", place, 'expected {"type": "file", "file": {"file_data": a data URL or bytes}}')
    if not isinstance(name, str) or len(name) > LONGEST_FILE_NAME:
        raise fault("invalid", f"{place}.file.filename", f"expected at most {LONGEST_FILE_NAME} characters")
    return {"type": "file", "file": File(file_data=data_url(data) if isinstance(data, bytes) else data, filename=name)}


def _part(part: Any, place: str) -> TextPart | ImagePart | FilePart:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "image_url":
        return _image(part, place)
    if kind == "file":
        return _file(part, place)
    if kind == "input_audio":
        raise fault("unsupported", place, "this server takes text, image and file parts only")
    if kind != "text" or len(part) != 2 or not isinstance(part.get("text"), str):
        raise fault("invalid", place, 'expected {"type": "text", "text": a string}, or an image_url or file part')
    return {"type": "text", "text": part["text"]}


def _checked(content: Any) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise fault("invalid", "", f"expected a string or a list of parts, got {type(content).__name__}")
    return [_part(part, str(index)) for index, part in enumerate(content)]


Content = Annotated[
    Any, PlainValidator(_checked, json_schema_input_type=str | list[TextPart | ImagePart | FilePart] | None)
]
