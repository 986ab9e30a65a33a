"""The `compaction` item, which stands for a conversation's messages in a later request.

The specification calls its content encrypted. Here it is only encoded, as it holds nothing that its client did not
send or could not ask for.
"""

import base64
import json
import secrets
from collections.abc import Sequence
from typing import Any

from warmchat.api.common.errors import invalid
from warmchat.api.common.fields import RequestFields
from warmchat.protocol.codecs import cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message

PREFIX = "warmchat.1."
MAX_NESTING = 8


def compaction_item(messages: Sequence[Message]) -> dict[str, Any]:
    bodies = [{"role": message["role"], "content": message["content"]} for message in messages]
    content = PREFIX + base64.b64encode(json.dumps({"messages": bodies}, ensure_ascii=False).encode()).decode()
    return {"type": "compaction", "id": f"cmp_{secrets.token_hex(12)}", "encrypted_content": content}


def compacted_messages(item: RequestFields) -> list[dict[str, Any]]:
    """They are a client's input, and still to be validated."""
    version, content = item.require("encrypted_content", str)[: len(PREFIX)], item.given["encrypted_content"]
    try:
        if version == PREFIX:
            decoded = cleaned(json.loads(base64.b64decode(content[len(PREFIX) :], validate=True)), MAX_NESTING)
            return [{"role": each["role"], "content": each["content"]} for each in decoded["messages"]]
    except (ValueError, TypeError, KeyError, RecursionError, Refusal):
        pass
    raise invalid(item.name("encrypted_content"), "it was not made by this version of this server")
