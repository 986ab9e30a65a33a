"""Reads a trace in Mooncake's format: a JSON object on each line, with hashes of a prompt's blocks and no text."""

import math
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from warmchat.bench.targets import BenchError

BLOCK_TOKENS = 512


class TracedRequest(BaseModel, frozen=True):
    timestamp: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    input_length: Annotated[int, Field(ge=1, lt=2**31)]
    output_length: Annotated[int, Field(ge=0, lt=2**31)]
    hash_ids: tuple[int, ...]  # prompts that begin with the same ids begin with the same blocks


def read_trace(path: Path) -> list[TracedRequest]:
    """Its requests, in order of arrival."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise BenchError(f"--trace: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise BenchError(f"--trace: {path}, line {number}: expected UTF-8 text") from None
    requests = [_parse(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    if len({request.timestamp for request in requests}) < 2:
        raise BenchError(f"--trace: {path} has no request rate, as that needs requests at two or more timestamps")
    return sorted(requests, key=lambda request: request.timestamp)


def _parse(line: str, place: str) -> TracedRequest:
    try:
        request = TracedRequest.model_validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        if field := ".".join(map(str, first["loc"])):
            got = "" if first["type"] == "missing" else f", got {first['input']!r:.40}"
            raise BenchError(f"--trace: {place}: {field}: {first['msg']}{got}") from None
        cause = first["msg"].replace("line 1 column", "column")
        raise BenchError(f"--trace: {place}: expected one JSON object on each line. {cause}") from None
    blocks = math.ceil(request.input_length / BLOCK_TOKENS)
    if len(request.hash_ids) != blocks:
        raise BenchError(
            f"--trace: {place}: hash_ids: expected {blocks}, one for each {BLOCK_TOKENS} tokens of an input_length of "
            f"{request.input_length}, got {len(request.hash_ids)}"
        )
    return request
