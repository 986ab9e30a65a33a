"""The protocol as a JSON Schema: `python -m warmchat.protocol.schema`."""

import json
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from warmchat.protocol.events import HttpBody, ServerFrame
from warmchat.protocol.frames import TYPES, ClientFrame


class _Untitled(GenerateJsonSchema):
    """Omits field titles, because the TypeScript generator would make a named type for each one."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema() -> dict[str, Any]:
    kinds: dict[str, Any] = {"ClientFrame": ClientFrame, "ServerFrame": ServerFrame, "HttpBody": HttpBody}
    adapters: list[Any] = [(name, "validation", TypeAdapter(kind)) for name, kind in kinds.items()]
    unions, shared = TypeAdapter.json_schemas(adapters, schema_generator=_Untitled)
    definitions = shared["$defs"]
    for kind, model in TYPES.items():  # the models have no `type` field, as `parse_frame` removes it first
        frame = definitions[model.__name__]
        frame["properties"] = {"type": {"const": kind}, **frame["properties"]}
        frame["required"] = ["type", *frame.get("required", ())]
    return {"title": "Wire", "anyOf": [{"title": name, **union} for (name, _), union in unions.items()], **shared}


if __name__ == "__main__":
    print(json.dumps(schema(), indent=2))
