"""Builds a response object, and the streaming events that describe it."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from warmchat.api.common.blocks import is_whole, parts_of
from warmchat.api.common.errors import ApiError
from warmchat.api.common.scores import logprobs_of
from warmchat.api.openai.tools import CustomInput, ToolCatalog
from warmchat.protocol.messages import CallPiece, TokenScore
from warmchat.serving.model import LoadedModel
from warmchat.serving.updates import ReplyUpdate
from warmchat.serving.usage import TokenUsage
from warmchat.sessions.chains import PREFIX, ResponseId
from warmchat.sessions.completions import Completion

Event = dict[str, Any]

INCOMPLETE_REASONS = {"length": "max_output_tokens", "cancelled": "steered"}


def usage_fields(usage: TokenUsage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.computed_tokens},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }


class ResponseEvents:
    """Send each event before taking the next, because events refer to parts of the response that later change."""

    def __init__(
        self,
        response_id: ResponseId,
        echo: dict[str, Any],
        catalog: ToolCatalog,
        completion: Completion,
        model: LoadedModel,
    ) -> None:
        options = completion.options
        self._completion, self._vocabulary = completion, model.vocabulary
        self._catalog = catalog
        self._arguments, self._input = "", CustomInput()  # of the call that is being written
        self.is_finished = False
        self._sequence_numbers = itertools.count()
        self._output: list[dict[str, Any]] = []
        self._current_item: dict[str, Any] | None = None
        self._scores: list[TokenScore] = []  # of text that is still held back
        self.response: dict[str, Any] = {
            "id": str(response_id),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage", "reasoning", "max_tool_calls")),
            "background": False,
            "service_tier": "default",
            "temperature": options.temperature or 0,
            "top_p": options.top_p or 1,
            "presence_penalty": options.presence_penalty or 0,
            "frequency_penalty": options.frequency_penalty or 0,
            "top_logprobs": options.logprobs or 0,
            "max_output_tokens": options.max_tokens,
            "parallel_tool_calls": options.parallel_tool_calls is not False,
            **echo,
        }

    def begin(self) -> Iterator[Event]:
        yield self.event("created", response=self.response)
        yield self.event("in_progress", response=self.response)

    def on_update(self, update: ReplyUpdate) -> Iterator[Event]:
        self._scores += update.scores
        for kind, part in parts_of(update, (self._current_item and self._current_item.get("call_id")) or None):
            if isinstance(part, str):
                yield from self._append_text("message" if kind == "text" else kind, part)
            else:
                yield from self._append_call(part)
        if end := update.end:
            if not end.calls and end.reason == "stop" and all(item["type"] != "message" for item in self._output):
                yield from self._open_item("message")
            yield from self._close_item("completed" if end.reason == "stop" else "incomplete")

    def interrupt(self) -> None:
        """End the response now, unless it has begun its calls."""
        if not any("call_id" in item for item in self._output):
            self._completion.interrupt()

    def finish(self) -> None:
        usage, self.is_finished = self._completion.usage, True
        ends = (output.end.reason for output in self._completion.outputs if output.end)
        reason = INCOMPLETE_REASONS.get(next(ends, "stop"))
        self._output[:] = [item for item in self._output if "call_id" not in item or item["status"] == "completed"]
        self.response |= {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "completed_at": None if reason else int(time.time()),
            "usage": usage_fields(usage),
        }

    def release(self) -> None:
        """Let go of the model and the text, which may be unloaded or erased while a socket remembers this response."""
        calls = [item for item in self._output if "call_id" in item]
        outline = [{name: call[name] for name in ("type", "call_id", "name")} for call in calls]
        self.is_finished, self.response = True, {"id": self.response["id"], "output": outline}
        del self._completion, self._vocabulary, self._catalog
        del self._output, self._current_item, self._arguments, self._input, self._scores

    def last(self) -> Event:
        return self.event(self.response["status"], response=self.response)

    def fail(self, error: ApiError) -> Iterator[Event]:
        """The SDKs read an error's fields from the event itself, and the specification has them under `error`."""
        fields, self.is_finished = error.fields(), True
        yield fields | {
            "type": "error",
            "sequence_number": self.next_number(),
            "status": error.status,
            "error": fields,
        }
        if self._current_item:
            self._current_item["status"] = "incomplete"
        cause = {"code": "server_error", "message": str(error)}
        self.response |= {"status": "failed", "error": cause, "completed_at": None, "incomplete_details": None}
        yield self.last()

    def next_number(self) -> int:
        return next(self._sequence_numbers)

    def event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": self.next_number(), **fields}

    def _item_event(self, kind: str, **fields: Any) -> Event:
        return self.event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _add_item(self, prefix: str, **fields: Any) -> Event:
        """An item's id contains its response's id, so that an `item_reference` can be resolved."""
        index = len(self._output)
        item = {"id": f"{prefix}_{self.response['id'].removeprefix(PREFIX)}_{index}", "status": "in_progress", **fields}
        self._output.append(item)
        return self.event("output_item.added", output_index=index, item=item)

    def _finish_item(self, status: str) -> Event:
        self._output[-1]["status"] = status
        return self.event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _open_item(self, kind: str) -> Iterator[Event]:
        if self._current_item and self._current_item["type"] == kind:
            return
        yield from self._close_item("completed")
        part: dict[str, Any]
        if kind == "message":
            yield self._add_item("msg", type=kind, role="assistant", content=[])
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            yield self._add_item("rs", type=kind, summary=[], content=[])
            part = {"type": "reasoning_text", "text": ""}
        self._current_item = self._output[-1]
        self._current_item["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _append_text(self, kind: str, text: str) -> Iterator[Event]:
        yield from self._open_item(kind)
        part, scores = self._output[-1]["content"][0], {}
        part["text"] += text
        if kind == "message":
            scores["logprobs"], self._scores = logprobs_of(self._scores, self._vocabulary), []
            part["logprobs"] += scores["logprobs"]
        yield self._item_event(f"{part['type']}.delta", content_index=0, delta=text, **scores)

    def _close_item(self, status: str) -> Iterator[Event]:
        if not self._current_item:
            return
        if "call_id" in self._current_item:
            yield from self._close_call()
            return
        part, self._current_item = self._current_item["content"][0], None
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._item_event(f"{part['type']}.done", content_index=0, **whole)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._finish_item(status)

    def _append_call(self, piece: CallPiece) -> Iterator[Event]:
        tool = self._catalog[piece["name"]]
        if not self._current_item or self._current_item.get("call_id") != piece["id"]:
            yield from self._close_item("completed")
            names = {"call_id": piece["id"], "name": tool.name}
            names |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.is_custom:
                yield self._add_item("ctc", type="custom_tool_call", input="", **names)
            else:
                yield self._add_item("fc", type="function_call", arguments="", **names)
            self._current_item, self._arguments, self._input = self._output[-1], "", CustomInput()
        self._arguments += piece["arguments"]
        item = self._current_item
        if not tool.is_custom:
            item["arguments"] = self._arguments
            yield self._item_event("function_call_arguments.delta", delta=piece["arguments"])
        elif text := self._input.push(piece["arguments"]):
            item["input"] += text
            yield self._item_event("custom_tool_call_input.delta", delta=text)

    def _close_call(self) -> Iterator[Event]:
        """Agents run a call when its item is done, so one that was dropped never is."""
        item, self._current_item = self._output[-1], None
        if not is_whole(self._arguments):
            item["status"] = "incomplete"
            return
        if "input" in item:
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        else:
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        yield self._finish_item("completed")
