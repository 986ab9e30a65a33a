"""Builds a message, or the streaming events that describe it."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from warmchat.api.common.blocks import parts_of
from warmchat.protocol.messages import CallPiece
from warmchat.serving.model import LoadedModel
from warmchat.serving.updates import ReplyUpdate
from warmchat.serving.usage import TokenUsage
from warmchat.sessions.completions import Completion

Event = dict[str, Any]

SIGNATURE = "unsigned"  # clients drop a thinking block that has none


def _usage(usage: TokenUsage) -> dict[str, int]:
    return {
        "input_tokens": usage.computed_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


class MessageEvents:
    def __init__(self, completion: Completion, model: LoadedModel, *, shows_thinking: bool) -> None:
        self._completion, self._shows_thinking = completion, shows_thinking
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model.name}
        self._context = model.context
        self._index = -1
        self._block: dict[str, Any] = {}  # the open one, as it started

    def whole(self) -> dict[str, Any]:
        content: list[dict[str, Any]] = []
        for output in self._completion.outputs:
            assert output.end
            if output.reasoning and self._shows_thinking:
                content.append({"type": "thinking", "thinking": output.reasoning, "signature": SIGNATURE})
            if output.text:
                content.append({"type": "text", "text": output.text})
            for call in output.end.calls:
                name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return self._head | {"content": content, **self._stop(), "usage": _usage(self._completion.usage)}

    def start(self) -> Event:
        """How much of the prompt was cached is known only at the end, whose usage replaces this one."""
        usage = _usage(TokenUsage(self._completion.prompt_tokens))
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return {"type": "message_start", "message": self._head | empty}

    def on_update(self, update: ReplyUpdate) -> Iterator[Event]:
        for kind, part in parts_of(update, self._block.get("id")):
            if not isinstance(part, str):
                yield from self._call(part)
            elif kind == "text":
                yield from self._open({"type": "text", "text": ""})
                yield self._delta(type="text_delta", text=part)
            elif self._shows_thinking:
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
                yield self._delta(type="thinking_delta", thinking=part)

    def end(self) -> Iterator[Event]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._stop(), "usage": _usage(self._completion.usage)}
        yield {"type": "message_stop"}

    def _stop(self) -> dict[str, str | None]:
        end = self._completion.outputs[0].end if self._completion.outputs else None
        if not end or end.reason == "length":
            is_full = end and end.fills(self._context)
            return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens", "stop_sequence": None}
        if end.stop_string in (self._completion.options.stop or ()) and not end.calls:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        return {"stop_reason": "tool_use" if end.calls else "end_turn", "stop_sequence": None}

    def _call(self, piece: CallPiece) -> Iterator[Event]:
        yield from self._open({"type": "tool_use", "id": piece["id"], "name": piece["name"], "input": {}})
        yield self._delta(type="input_json_delta", partial_json=piece["arguments"])

    def _open(self, block: dict[str, Any]) -> Iterator[Event]:
        if block != self._block:
            yield from self._close()
            self._index, self._block = self._index + 1, block
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close(self) -> Iterator[Event]:
        if self._block.get("type") == "thinking":
            yield self._delta(type="signature_delta", signature=SIGNATURE)
        if self._block:
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, **delta: str) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}
