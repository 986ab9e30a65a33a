"""A soft prompt that comes with a request, as a table of embeddings."""

import base64
from typing import Annotated, Any

from pydantic import PlainValidator
from typing_extensions import TypedDict

from warmchat.protocol.model import fault

LONGEST_NAME = 128
FLOAT_BYTES = 4


class SoftTable(TypedDict):
    shape: list[int]  # rows and width
    data: str | bytes  # little-endian float32 values; always stored in base64


def _checked(given: Any) -> Any:
    """The values are checked when a prompt is built, on a worker and against the model."""
    if isinstance(given, str) and len(given) <= LONGEST_NAME:
        return given
    if not isinstance(given, dict) or given.keys() != {"shape", "data"}:
        raise fault("invalid", "", f"expected a name of at most {LONGEST_NAME} characters, or {{shape, data}}")
    shape, data = given["shape"], given["data"]
    if not (isinstance(shape, list) and len(shape) == 2 and all(type(n) is int and 0 < n < 2**31 for n in shape)):
        raise fault("invalid", "shape", "expected [rows, width], each 1 or more")
    if not isinstance(data, str | bytes):
        raise fault("invalid", "data", "expected bytes, or base64 in JSON")
    size = len(data) if isinstance(data, bytes) else len(data) * 3 // 4 - data[-2:].count("=")
    if size != (expected := FLOAT_BYTES * shape[0] * shape[1]):
        raise fault("invalid", "data", f"expected {expected} bytes of float32 for this shape, got {size}")
    return SoftTable(shape=shape, data=base64.b64encode(data).decode() if isinstance(data, bytes) else data)


SoftPrompt = Annotated[Any, PlainValidator(_checked, json_schema_input_type=str | SoftTable | None)]
